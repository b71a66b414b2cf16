"""Everything that a fit builds and a later call needs."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import nn
from torch.optim import Adam, Optimizer

from netwrap._data.batch import Batch
from netwrap._data.casts import Casts
from netwrap._data.features import Features
from netwrap._data.inputs import Arrays, Inputs, Reader, Stream
from netwrap._data.lengths import labels_follow_rows, row_lengths
from netwrap._data.schema import Schema
from netwrap._data.source import Source, as_weights
from netwrap._data.tables.encoding import TableEncoding
from netwrap._data.targets import Labels
from netwrap._history.history import History
from netwrap._model import attributes, inference, probing
from netwrap._model.chunking import compare_chunks
from netwrap._model.components import build_all
from netwrap._model.config import Config, differences
from netwrap._model.copying import copy_instance
from netwrap._model.dropout import WithDropout
from netwrap._model.integers import casts_for, find_casts
from netwrap._model.means import Observer, Output, as_output, epoch_means
from netwrap._model.modes import (
    EvalMode,
    ModeLock,
    Modes,
    chosen_modes,
    is_frozen,
    layers_of,
    set_modes,
)
from netwrap._model.module_loss import ModuleLoss
from netwrap._model.optimizers import build_optimizer, follow, match_parameters
from netwrap._model.runtime import Runtime
from netwrap._model.trials import undisturbed
from netwrap._model.validation import Validation, current_observers
from netwrap._tasks.general import Task
from netwrap._tasks.heads import HeadLosses, are_heads
from netwrap._tasks.loss import Loss
from netwrap._utils.nested import map_tensors
from netwrap._utils.params import with_prefix


@dataclass
class Progress:
    """How far training has come."""

    seed: int
    step: int = 0
    stopped: bool = False
    restored_epoch: int | None = None  # whose weights the modules hold, if not the last one's
    scalers: dict[str, dict[str, Any]] = field(default_factory=dict)  # loss scales, by optimizer
    needs_cpu: bool = False  # whether the first step failed on the GPU that "auto" took


@dataclass(eq=False)
class Model:
    """The fitted state of an estimator, whose public attributes are views of it."""

    config: Config  # as of the last fit
    runtime: Runtime
    task: Task
    schema: Schema
    features: Features
    progress: Progress
    components: dict[str, Any]
    optimizers: dict[str, Optimizer] = field(default_factory=dict)
    callbacks: dict[str, Any] = field(default_factory=dict)  # they belong to a layer above
    history: History = field(default_factory=History)
    chosen_modes: Modes = field(default_factory=dict)  # of the layers that came frozen
    built: dict[str, Any] = field(default_factory=dict)  # each component's first attributes
    is_main: bool = True  # false on the other workers of a distributed fit
    known: tuple[Any, inference.Outputs] | None = None  # rows whose outputs validation has kept

    def __post_init__(self) -> None:
        self._take(self.config, self.runtime)
        self.lock = ModeLock()
        # What each optimizer was last given, which it may have taken only a part of.
        self._covered = {name: self._parameters(name) for name in self.optimizers}

    @classmethod
    def build(cls, config: Config, runtime: Runtime, task: Task, schema: Schema, seed: int) -> Self:
        """Build the components. Optimizers follow once lazy modules have their parameters."""
        components = build_all(config.recipes, schema, task)
        components = {name: runtime.adopt(name, part) for name, part in components.items()}
        features = Features(config.estimator_type.__name__)
        model = cls(config, runtime, task, schema, features, Progress(seed), components)
        for module in model.trained_by().values():
            model.chosen_modes |= chosen_modes(module)
        model.eval()
        task.read_criterion(model.loss)
        model.built = {name: attributes.outline(part) for name, part in components.items()}
        return model

    def view(self) -> Self:
        """Return a model with the same parts, in which one can be replaced."""
        twin = copy.copy(self)
        twin.components, twin.optimizers = dict(self.components), dict(self.optimizers)
        return twin

    def lent(self, known: tuple[Any, inference.Outputs] | None = None) -> Self:
        """Return a view to predict with inside `evaluating`, also in other threads."""
        twin = self.view()
        twin.lock, twin.known = ModeLock(), known or self.known
        return twin

    def snapshot(self, *, with_callbacks: bool = False) -> Self:
        """Return a copy in eval mode, which stays as the model is now."""
        shared = [self.config, self.reader, *([] if with_callbacks else self.callbacks.values())]
        twin = copy_instance(self, shared)
        twin.eval()
        return twin

    # Parts

    @property
    def modules(self) -> dict[str, nn.Module]:
        """The components that are modules."""
        return {name: part for name, part in self.components.items() if isinstance(part, nn.Module)}

    def trained_by(self, *optimizers: str | None) -> dict[str, nn.Module]:
        """Return the modules of these optimizers; by default, of all."""
        owners = {name: self.config.recipes[name].optimizer for name in self.modules}
        wanted = optimizers or {*owners.values()} - {None}
        return {name: self.components[name] for name, owner in owners.items() if owner in wanted}

    def add_optimizers(self) -> None:
        """Give each group of components its optimizer, and freeze those that have none."""
        for name, module in self.modules.items():
            optimizer = self.config.recipes[name].optimizer
            if optimizer is None:
                module.requires_grad_(False)
            elif optimizer not in self.optimizers:
                self.optimizers[optimizer] = self._new_optimizer(optimizer, self.config)
                self._covered[optimizer] = self._parameters(optimizer)

    def follow_modules(self, *, may_drop: bool = False) -> None:
        """Let the optimizers train the layers that the user has put in since, and drop the old.

        With `may_drop`, one that cannot, as of a quantized module, is left to `add_optimizers`.
        """
        for name, optimizer in list(self.optimizers.items()):
            before, now = self._covered[name], self._parameters(name)
            if now != before:
                for key, module in self.trained_by(name).items():
                    self.runtime.adopt(key, module)
                try:
                    fresh = self._new_optimizer(name, self.config)
                    follow(optimizer, fresh, before - now, now - before)
                except ValueError:
                    if not may_drop:
                        raise
                    del self.optimizers[name]
                self._covered[name] = now

    def retune(self, name: str, before: dict[str, Any], config: Config) -> None:
        """Pass an optimizer the settings in `config` that differ from `before`."""
        if changed := differences(before, config.optimizer_settings(name)):
            # A new optimizer checks the values, and knows the defaults of those that were unset.
            optimizer, fresh = self.optimizers[name], self._new_optimizer(name, config)
            for group, wanted in zip(optimizer.param_groups, fresh.param_groups, strict=False):
                group.update({key: wanted[key] for key in changed if key in wanted})
            optimizer.defaults.update(fresh.defaults)

    def replace(self, name: str, part: Any) -> None:
        """Put the user's own component or optimizer in place of the one that was built."""
        if name not in self.config.recipes:
            self.optimizers[name], self._covered[name] = part, self._parameters(name)
            self.optimizers = {k: each for k, each in self.optimizers.items() if each is not None}
            return
        self.components[name] = self.runtime.adopt(name, part)
        self.loss, self.task = self._new_loss(), copy.copy(self.task)
        self.task.read_criterion(self.loss)
        self.schema = dataclasses.replace(self.schema, row_wise_loss=False, is_probed=False)
        if name == "module":  # its output may mean something else
            self.task.forget_output(self.config.params)
            self.schema.row_wise_outputs, self.schema.casts = False, None
        self._take(self.config, self.runtime)
        layers = set(layers_of(self.modules.values()))
        kept = {layer: mode for layer, mode in self.chosen_modes.items() if layer in layers}
        self.chosen_modes = kept | (chosen_modes(part) if isinstance(part, nn.Module) else {})
        with contextlib.suppress(ValueError):  # a continued fit says it
            self.add_optimizers()
        self.follow_modules(may_drop=True)

    def continue_with(self, config: Config, runtime: Runtime) -> None:
        """Take over the changed parameters that a continued fit can, and refuse the others."""
        refused = config.refused_changes(self.config)
        refused += ["precision"] if runtime.dtype != self.runtime.dtype else []
        if refused:
            raise ValueError(
                f"{', '.join(refused)} changed since the last fit, which a continued fit cannot "
                "take over. Call fit with warm_start=False to start again."
            )
        self.follow_modules()
        self.add_optimizers()
        for name in self.optimizers:
            self.retune(name, self.config.optimizer_settings(name), config)
        self.move(runtime.device)
        self._take(config, runtime)
        self.task.read_criterion(self.loss)
        self.progress.stopped, self.progress.restored_epoch = False, None

    def move(self, device: torch.device) -> None:
        """Go on on another device."""
        if device != self.runtime.device:
            runtime = self.runtime = dataclasses.replace(self.runtime, device=device)
            self.components = {k: runtime.adopt(k, part) for k, part in self.components.items()}
            self.loss = self._new_loss()
            for optimizer in self.optimizers.values():
                optimizer.load_state_dict(optimizer.state_dict())  # follows the parameters

    def take_table(self, encoding: TableEncoding) -> None:
        """Read tables with another encoding of the same layout."""
        self.schema.table = encoding.state()
        self._take(self.config, self.runtime)

    def _parameters(self, optimizer: str) -> set[nn.Parameter]:
        return {p for module in self.trained_by(optimizer).values() for p in module.parameters()}

    def _take(self, config: Config, runtime: Runtime) -> None:
        self.config = config
        self.loss = self._new_loss()
        self.reader = reader_for(config, runtime, self.task, self.schema.encoding)
        casts = casts_for(self.components["module"], config.input_dtype, self.schema)
        self.runtime = dataclasses.replace(runtime, casts=casts)

    def _new_loss(self) -> Loss:
        criterion: Any = self.components.get("criterion")
        if isinstance(criterion, str):
            module, known = self.components["module"], vars(self).get("loss")
            is_same = isinstance(known, ModuleLoss) and known.module is module
            return known if known and is_same else ModuleLoss(module, self.task.kind != "general")
        if are_heads(criterion):
            return HeadLosses(criterion, self.config.later["loss_weights"])
        return Loss(criterion)

    def _new_optimizer(self, name: str, config: Config) -> Optimizer:
        trained = self.trained_by()
        groups = [(match_parameters(trained, p), rest) for p, rest in config.param_groups or ()]
        spec, modules = config.params.get(name, Adam), list(self.trained_by(name).values())
        return build_optimizer(name, spec, config.optimizer_settings(name), modules, groups)

    # Modes

    def frozen_modes(self) -> Modes:
        """Return the modes that frozen layers keep in a fit: eval, unless they came otherwise."""
        modules, chosen = self.trained_by().values(), self.chosen_modes
        if not chosen and all(p.requires_grad for module in modules for p in module.parameters()):
            return {}
        layers = (x for x in layers_of(modules) if x in chosen or any(True for _ in x.parameters()))
        return {layer: chosen.get(layer, layer.training) for layer in layers if is_frozen(layer)}

    def train(self, frozen: Modes) -> Modes:
        """Put the trained modules in training mode. Return what is still `frozen`."""
        still = {layer: mode for layer, mode in frozen.items() if is_frozen(layer)}
        for name, part in self.components.items():
            is_due = len(still) < len(frozen) or not getattr(part, "training", True)
            if is_due and isinstance(part, nn.Module) and self.config.recipes[name].optimizer:
                part.train()
        set_modes(still)
        return still

    def eval(self) -> None:
        """Put all modules in eval mode."""
        for module in self.modules.values():
            module.eval()

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Run in eval mode without gradients, then give every layer its mode back."""
        with EvalMode(self.modules.values(), self.lock), torch.no_grad():
            yield

    # Predicting

    def read(self, X: Any, reader: Reader | None = None) -> Inputs:
        """Wrap `X`, and check it against the first fit's input."""
        flattens = self.config.params["module"] is None
        is_table = self.runtime.casts.rule != "index" or self.schema.has_floats
        reader = reader or self.reader
        if self.task.listed and isinstance(X, list) and not self.schema.probed_shapes:
            reader = dataclasses.replace(reader, loader=reader.worker_options)  # it collated items
        return self.features.read(X, reader, self.schema, flattens, is_table)

    def resolve_casts(self, batch: Batch, step: Callable[[Batch], Any] | None = None) -> None:
        """Find the types in which the module, or the user's own `step`, takes whole numbers."""

        def run(casts: Casts) -> None:
            runtime = dataclasses.replace(self.runtime, casts=casts)
            placed = runtime.place(map_tensors(torch.clone, batch))  # it may work in place
            with (
                undisturbed(self.modules.values(), runtime.device),
                torch.no_grad(),
                runtime.autocast(),
            ):
                if step:
                    step(placed)
                else:
                    inference.call(self.components["module"], self.task.module_input(placed))

        if self.config.input_dtype == "auto" and self.schema.casts is None:
            must_run = not self.config.overrides("compute_loss", "train_step")
            if casts := find_casts(run, batch.X, must_run=must_run):
                self.schema.casts = casts.rule, casts.by_field
                self.runtime = dataclasses.replace(self.runtime, casts=casts)

    def inspect(
        self,
        source: Source,
        first: Batch | None = None,
        step: Callable[[Batch], Any] | None = None,
        get_loss: Callable[..., Any] | None = None,
    ) -> tuple[Batch, Any]:
        """Run a few rows, to learn what the output means and how much memory it takes.

        The modules must be in eval mode.
        """
        batch = probing.first_batch(source, self.config.batch_size, first)
        self.resolve_casts(batch, step or (self.output_for if self.task.is_in_module else None))
        batch = self.runtime.place(batch)
        if isinstance(self.loss, ModuleLoss):
            self.loss.learn(batch)
        is_own = self.task.is_in_module or self.config.overrides("compute_loss", "train_step")
        if self.task.kind == "general" and is_own:
            self.schema.is_probed = True
            return batch, None  # the user's step may call the module in its own way
        module, task, default = self.components["module"], self.task, self.task.default_criterion()
        with self.runtime.autocast():
            output, size = probing.inspect(module, batch, task, self.loss, self.runtime.device)
        recipe = self.config.recipes["criterion"]
        if recipe.spec is None and task.default_criterion() is not default:
            self.replace("criterion", task.default_criterion()(**recipe.settings))
        self.schema.is_probed = True
        if size is not None:
            input_bytes = (source.row_size or 0) * self.runtime.dtype.itemsize
            self.schema.activation_bytes = size // batch.n_rows + input_bytes
        if size is not None and source.row_size:
            self._compare_chunks(source, get_loss)
        return batch, output

    def _compare_chunks(self, source: Source, get_loss: Callable[..., Any] | None) -> None:
        """Learn whether `predict_batch_size="auto"` may grow."""
        module, loss, config = self.components["module"], self.loss, self.config
        is_torchs = (loss.kind and loss.is_torchs) or loss.criterion is None
        is_mean = bool(is_torchs) and not config.overrides("get_loss")
        outputs = losses = is_mean and probing.is_plain_mlp(module)
        if not outputs:
            with undisturbed(self.modules.values(), self.runtime.device):
                get_loss = None if is_mean else get_loss
                outputs, losses = compare_chunks(module, source, self.task, self.runtime, get_loss)
        is_stock = not config.overrides("compute_loss", "valid_step")
        self.schema.row_wise_outputs = outputs
        self.schema.row_wise_loss = outputs and (is_mean or losses) and is_stock

    def outputs(self, X: Any, dropout: bool = False) -> inference.Outputs:
        """Run the module on `X`, a chunk at a time."""
        if self.known is not None and X is self.known[0] and not dropout:
            return self.known[1]
        data = X if isinstance(X, Source) else self.read(X)
        inputs = data.inputs if isinstance(data, Source) else data
        if not (self.task.knows_output and (self.schema.is_probed or self.schema.casts)):
            first = self._peek(inputs, any_order=False)  # the module has seen no rows yet
            with self.evaluating():
                if self.task.knows_output:
                    self.resolve_casts(first)
                else:
                    self.inspect(Source(inputs), first)
        return self.run(data, self.chunk_rows(inputs), dropout)

    def _peek(self, inputs: Inputs, *, any_order: bool) -> Batch:
        """Return a few rows, of which the coming pass loses none."""
        size, first = self.chunk_rows(inputs), None
        if isinstance(inputs, Stream):
            first = inputs.peek_in_order(size, any_order=any_order)
        return first or probing.first_rows(inputs, self.config.batch_size)

    def run(
        self, data: Inputs | Source, size: int | None, dropout: bool = False
    ) -> inference.Outputs:
        """Run the module on rows that are read and checked."""
        module = WithDropout(self.components["module"]) if dropout else self.components["module"]
        outputs = inference.outputs(module, data, size, self.runtime, self.lock)
        if self.task.is_in_module:  # its losses are no predictions
            chunks = (
                (map_tensors(lambda x: x if x.ndim else None, x), n) for x, n in outputs.chunks
            )
            outputs = outputs._replace(chunks=chunks)
        if not (self.task.ragged or self.task.listed):
            return outputs
        rows = (data.inputs, data.rows()) if isinstance(data, Source) else (data, None)
        lengths = functools.partial(row_lengths, *rows) if self.task.ragged else None
        return outputs._replace(lengths=lengths, listed=self.task.listed)

    def predict(self, X: Any) -> Any:
        """Return what the task makes of the module's outputs."""
        return self.outputs(X).join(self.task.predictions)

    def chunk_rows(self, inputs: Inputs, for_loss: bool = False) -> int | None:
        """Resolve `predict_batch_size` for `inputs`."""
        config = self.config
        return self.schema.chunk_rows(
            inputs, config.predict_batch_size, config.batch_size, for_loss
        )

    # Evaluating

    def source(self, X: Any, y: Any, sample_weight: Any) -> Source:
        """Read rows to measure the model on."""
        inputs = X if isinstance(X, Inputs) else self.read(X)
        if y is None and isinstance(inputs, Arrays) and self.config.requires_y:
            raise ValueError("These rows came without targets: pass y (or y_val beside X_val).")
        source = Source(inputs, self.task, y, as_weights(sample_weight))
        if type(source.y) is Labels:
            labels_follow_rows(inputs, source.y, None, must=not self.task.is_in_module)
        return source

    def total_weight(self, batch: Batch) -> float | torch.Tensor:
        """Return the share of a batch among others."""
        return self.task.total_weight(self.loss, batch)

    def output_for(self, batch: Batch) -> Any:
        """Run the module on a batch, as the loss needs it."""
        if type(self.loss) is ModuleLoss:
            return self.loss.output(batch)
        return inference.call(self.components["module"], self.task.module_input(batch))

    def loss_of(self, y_pred: Any, batch: Batch) -> Any:
        """Return the loss of the module's output."""
        if type(self.loss) is ModuleLoss:
            return self.loss.of(y_pred, batch)
        return self.task.loss(self.loss, y_pred, batch)

    def compute_loss(self, batch: Batch) -> Output:
        """Run the module and the criterion."""
        y_pred = self.output_for(batch)
        return self.step_output(self.loss_of(y_pred, batch), y_pred)

    def step_output(self, loss: Any, y_pred: Any) -> Output:
        """Join a loss's entries and the output, which a module's own loss may have to amend."""
        entries, is_own = as_output(loss), type(self.loss) is ModuleLoss
        return {"y_pred": y_pred, **entries} if is_own else {**entries, "y_pred": y_pred}

    def valid_epoch(
        self, batches: Iterable[Batch], step: Callable[[Batch], Any] | None = None
    ) -> dict[str, float]:
        """Return the means of `step`, by default of `compute_loss`."""
        step = functools.partial(inference.with_gradients_if_needed, step or self.compute_loss)
        steps = ((batch, step(batch)) for batch in batches)
        return epoch_means(steps, self.loss, self.total_weight, current_observers())

    def evaluate(
        self,
        validation: Validation,
        valid_epoch: Callable[[Iterable[Batch]], dict[str, float]] | None = None,
        predictor: Callable[["Model"], Any] = lambda model: model,
        observers: Sequence[Observer] = (),
    ) -> dict[str, float]:
        """Return the means and scores of one pass. Scorers get the `predictor` of a model."""
        if not (self.schema.is_probed or self.config.overrides("valid_step", "valid_epoch")):
            source = validation.source
            with self.evaluating():
                self.inspect(source, self._peek(source.inputs, any_order=True))
        size = self.chunk_rows(validation.source.inputs, for_loss=True)
        batches = validation.batches(size, self.runtime)
        with self.evaluating():
            with self.runtime.autocast(), validation.observed(observers):
                means = dict((valid_epoch or self.valid_epoch)(batches))
            return means | validation.scores(lambda known: predictor(self.lent(known)))


def reader_for(config: Config, runtime: Runtime, task: Task, table: TableEncoding | None) -> Reader:
    """Return the settings under which data is read."""
    loader = with_prefix(config.params, "loader")
    is_generated, lists = task.kind == "generation", (task.is_in_module, task.listed)
    return Reader(
        runtime.dtype, config.allow_nan, loader, is_generated, table, task.skips_padding, *lists
    )
