"""Everything that a fit builds and a later call needs."""

import contextlib
import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypedDict

import torch
from torch import nn
from torch.optim import Adam, Optimizer

from netwrap._data.arguments import as_weights
from netwrap._data.batch import Batch, Casts
from netwrap._data.columns import column_names
from netwrap._data.features import Features
from netwrap._data.inputs import Arrays, Inputs, Items, Reader
from netwrap._data.padding import PADDED, labels_follow_rows, row_lengths
from netwrap._data.schema import Schema
from netwrap._data.sequences import Labels
from netwrap._data.source import Source
from netwrap._data.tables.encoding import TableEncoding
from netwrap._history.history import History
from netwrap._model import attributes, inference
from netwrap._model.combined import parts_of
from netwrap._model.components import build_all
from netwrap._model.config import Config, differences
from netwrap._model.copying import copy_instance
from netwrap._model.means import EpochMeans, Observer, Output, StepResult, as_output
from netwrap._model.modes import (
    IN_VALIDATION,
    EvalMode,
    ModeLock,
    Modes,
    WithDropout,
    chosen_modes,
    is_frozen,
    layers_of,
    set_modes,
)
from netwrap._model.module_loss import ModuleLoss
from netwrap._model.optimizer_building import Group, build_optimizer
from netwrap._model.optimizers import (
    add_thawed_parameters,
    exchange_parameters,
    has_modes,
    match_parameters,
    parameters_of,
    requiring_gradients,
)
from netwrap._model.runtime import Runtime, flatten_rnns
from netwrap._model.snapshot import preserved_weights
from netwrap._model.validation import Validation, current_observers
from netwrap._tasks.general import Task, scan_targets
from netwrap._tasks.heads import HeadLosses, are_heads
from netwrap._tasks.likelihood import mean_as_y_pred
from netwrap._tasks.loss import Loss
from netwrap._utils.nested import map_tensors, to_device
from netwrap._utils.params import with_prefix
from netwrap._utils.types import Nested, Params, State, UserData

# Validation rows with the outputs that validation has kept, so that scorers need no second pass.
KnownOutputs = tuple[object, inference.Outputs]


class Plan(TypedDict):
    """How the steps of a fit ran."""

    how: str
    why: str  # what kept them from a faster way


@dataclass
class Progress:
    """How far training has come."""

    seed: int
    step: int = 0
    stopped: bool = False
    restored_epoch: int | None = None  # whose weights the modules hold, if not the last one's
    scalers: dict[str, State] = field(default_factory=dict)  # loss scales, by optimizer
    calibrated_on: float = math.inf  # a checksum of the held-out targets, if none was trained on
    splits_at_random: bool = False  # whatever the rows look like; only old files set it
    weights_seen: tuple[float, float] = (0.0, 0.0)  # the sum and count of training weights
    plan: Plan | None = None  # of the last fit
    # By optimizer: the steps that would repay compiling, and the shapes of their batches.
    break_even: dict[str, tuple[float, str]] = field(default_factory=dict)
    uses_kernels: bool | None = None  # whether its first step had any use for cheaper ones


@dataclass(eq=False)
class Model:
    """The fitted state of an estimator, whose public attributes are views of it.

    It keeps its components and optimizers in step with each other and with its settings, and it
    predicts and evaluates by itself.
    """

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
    known: KnownOutputs | None = None

    def __post_init__(self) -> None:
        self._apply_settings(self.config, self.runtime)
        self.lock = ModeLock()
        # What each optimizer was last given, which it may have taken only a part of.
        self._covered: dict[str, set[nn.Parameter]] = {}
        self._left_frozen: dict[str, list[nn.Parameter]] = {}  # those that it left, being frozen
        for name in self.optimizers:
            self._note_parameters(name)

    # Building and copying

    @classmethod
    def build(cls, config: Config, runtime: Runtime, task: Task, schema: Schema, seed: int) -> Self:
        """Build the components. Optimizers follow once lazy modules have their parameters."""
        components = build_all(config.recipes, schema, task)
        components = {name: runtime.adopt(name, part) for name, part in components.items()}
        features = Features(config.estimator_type.__name__)
        model = cls(config, runtime, task, schema, features, Progress(seed), components)
        flatten_rnns(model.modules.values(), runtime.device)
        for module in model.trained_by().values():
            model.chosen_modes |= chosen_modes(module)
        model.eval()
        task.read_criterion(model.loss)
        model.built = {name: attributes.outline(part) for name, part in components.items()}
        return model

    def view(self) -> Self:
        """Return a model with the same parts, in which one can be replaced."""
        twin = copy.copy(self)
        twin.components = dict(self.components)
        twin.optimizers = dict(self.optimizers)
        return twin

    def unlocked_view(self, known: KnownOutputs | None = None) -> Self:
        """Return a view to predict with inside `evaluating`, also in other threads."""
        twin = self.view()
        twin.lock = ModeLock()
        if known is not None:
            twin.known = known
        return twin

    def snapshot(self, *, with_callbacks: bool = False) -> Self:
        """Return a copy in eval mode, which stays as the model is now."""
        shared: list[object] = [self.config, self.reader]
        if not with_callbacks:
            shared += self.callbacks.values()
        twin = copy_instance(self, shared)
        flatten_rnns(twin.modules.values(), twin.runtime.device)
        twin.eval()
        return twin

    @property
    def modules(self) -> dict[str, nn.Module]:
        """The components that are modules."""
        return {name: part for name, part in self.components.items() if isinstance(part, nn.Module)}

    def trained_by(self, *optimizers: str | None) -> dict[str, nn.Module]:
        """Return the modules of these optimizers; by default, of all."""
        trained = {}
        for name, module in self.modules.items():
            optimizer = self.config.recipes[name].optimizer
            is_wanted = optimizer in optimizers if optimizers else optimizer is not None
            if is_wanted:
                trained[name] = module
        return trained

    # Keeping the optimizers in step with the modules

    def add_optimizers(self) -> None:
        """Give each group of components its optimizer, and freeze those that have none."""
        for name, module in self.modules.items():
            optimizer = self.config.recipes[name].optimizer
            if optimizer is None:
                module.requires_grad_(False)
            elif optimizer not in self.optimizers:
                self.optimizers[optimizer] = self.new_optimizer(optimizer, self.config)
                self._note_parameters(optimizer)

    def follow_modules(self, *, may_drop: bool = False) -> None:
        """Let the optimizers train the layers that the user has put in since, and drop the old.

        With `may_drop`, one that cannot, as of a quantized module, is left to `add_optimizers`.
        """
        with contextlib.suppress(ValueError):  # the next step says it
            self.follow_thawing()
        for name, optimizer in list(self.optimizers.items()):
            before = self._covered[name]
            now = self._parameters(name)
            if now == before:
                continue
            for key, module in self.trained_by(name).items():
                self.runtime.adopt(key, module)
            try:
                fresh = self.new_optimizer(name, self.config)
                exchange_parameters(optimizer, fresh, before - now, now - before)
            except ValueError:
                if not may_drop:
                    raise
                del self.optimizers[name]
            self._note_parameters(name)

    def follow_thawing(self) -> None:
        """Give an optimizer the parameters that it left out as frozen, once they have thawed."""
        for name, left in self._left_frozen.items():
            if left and name in self.optimizers and any(p.requires_grad for p in left):
                self.offer_parameters(name, [p for p in left if p.requires_grad])

    def offer_parameters(self, name: str, parameters: Iterable[nn.Parameter]) -> None:
        """Let an optimizer take in those that it would have taken, had they not been frozen."""
        optimizer = self.optimizers[name]
        offered = set(parameters)
        held = set(parameters_of(optimizer))
        if offered - held:
            with requiring_gradients(held | offered):
                fresh = self.new_optimizer(name, self.config)
            add_thawed_parameters(optimizer, fresh, offered - held)
        self._left_frozen[name] = [p for p in self._left_frozen[name] if p not in offered]

    def retune(self, name: str, before: Params, config: Config) -> None:
        """Pass an optimizer the settings in `config` that differ from `before`."""
        changed = differences(before, config.optimizer_settings(name))
        if not changed:
            return
        # A new optimizer checks the values, and knows the defaults of those that were unset.
        fresh = self.new_optimizer(name, config)
        optimizer = self.optimizers[name]
        for group, wanted in zip(optimizer.param_groups, fresh.param_groups, strict=False):
            group.update({key: wanted[key] for key in changed if key in wanted})
        optimizer.defaults.update(fresh.defaults)

    # Changes after a fit

    def replace(self, name: str, part: Any) -> None:
        """Put the user's own component or optimizer in place of the one that was built."""
        if name not in self.config.recipes:
            optimizers = {**self.optimizers, name: part}  # `None` removes one
            self.optimizers = {k: each for k, each in optimizers.items() if each is not None}
            self._note_parameters(name)
            return
        self.components[name] = self.runtime.adopt(name, part)
        self.loss = self._new_loss()
        self.task = copy.copy(self.task)  # a view of the model shares the old one
        self.task.read_criterion(self.loss)
        self.schema = dataclasses.replace(self.schema, row_wise_loss=False, is_probed=False)
        if name == "module":  # its output may mean something else
            self.task.forget_output(self.config.params)
            self.schema.row_wise_outputs = False
            self.schema.casts = None
            self.schema.ragged_outputs = None
        self._apply_settings(self.config, self.runtime)
        layers = set(layers_of(self.modules.values()))
        self.chosen_modes = {x: mode for x, mode in self.chosen_modes.items() if x in layers}
        if isinstance(part, nn.Module):
            self.chosen_modes |= chosen_modes(part)
        with contextlib.suppress(ValueError):  # a continued fit says it
            self.add_optimizers()
        self.follow_modules(may_drop=True)

    def continue_with(self, config: Config, runtime: Runtime) -> None:
        """Take over the changed parameters that a continued fit can, and refuse the others."""
        names = {recipe.optimizer for recipe in config.recipes.values() if recipe.optimizer}
        changed = config.refused_changes(self.config)
        refused = [name for name in changed if name not in (*names, "param_groups")]
        if runtime.dtype != self.runtime.dtype:
            refused.append("precision")
        if refused:
            raise ValueError(
                f"{', '.join(refused)} changed since the last fit, which a continued fit cannot "
                "take over. Call fit with warm_start=False to start again."
            )
        # Another optimizer, or other groups, start afresh on the present weights.
        replaced = names if "param_groups" in changed else names.intersection(changed)
        fresh = {
            name: self.new_optimizer(name, config) for name in replaced if self.trained_by(name)
        }
        self.follow_modules()
        self.add_optimizers()
        for name in self.optimizers.keys() - fresh.keys():
            self.retune(name, self.config.optimizer_settings(name), config)
        for name, optimizer in fresh.items():
            self.optimizers[name] = optimizer
            self._note_parameters(name)
        self.move(runtime.device)
        self._apply_settings(config, runtime)
        self.task.read_criterion(self.loss)
        self.progress.stopped = False
        self.progress.restored_epoch = None

    def move(self, device: torch.device) -> None:
        """Go on on another device."""
        if device == self.runtime.device:
            return
        self.runtime = dataclasses.replace(self.runtime, device=device)
        self.components = {k: self.runtime.adopt(k, part) for k, part in self.components.items()}
        self.loss = self._new_loss()
        for optimizer in self.optimizers.values():
            optimizer.load_state_dict(optimizer.state_dict())  # follows the parameters

    def take_table(self, encoding: TableEncoding) -> None:
        """Read tables with another encoding of the same layout."""
        self.schema.table = encoding.state()
        self._apply_settings(self.config, self.runtime)

    def _parameters(self, optimizer: str) -> set[nn.Parameter]:
        return {p for module in self.trained_by(optimizer).values() for p in module.parameters()}

    def _note_parameters(self, name: str) -> None:
        self._covered[name] = self._parameters(name)
        held = parameters_of(self.optimizers[name]) if name in self.optimizers else []
        left = self._covered[name].difference(held)
        self._left_frozen[name] = [p for p in left if not p.requires_grad]

    def _apply_settings(self, config: Config, runtime: Runtime) -> None:
        self.config = config
        self.loss = self._new_loss()
        self.reader = reader_for(
            config, runtime, self.task, self.schema.encoding, self.schema.rows_are_nodes
        )
        casts = _casts_for(self.components["module"], config.input_dtype, self.schema)
        self.runtime = dataclasses.replace(runtime, casts=casts)

    def _new_loss(self) -> Loss:
        criterion: Any = self.components.get("criterion")
        if isinstance(criterion, str):  # "module"
            module = self.components["module"]
            present = getattr(self, "loss", None)
            if isinstance(present, ModuleLoss) and present.module is module:
                return present  # with what it has found out about the module
            return ModuleLoss(module, self.task.kind != "general")
        if are_heads(criterion):
            is_stock = self.config.has_stock_loss and not self.config.overrides("valid_step")
            return HeadLosses(criterion, self.config.loss_weights, is_stock)
        return Loss(criterion)

    def new_optimizer(self, name: str, config: Config) -> Optimizer:
        """Build an optimizer for the present modules, without keeping it."""
        trained = self.trained_by()
        groups = [
            Group(match_parameters(trained, pattern), options)
            for pattern, options in config.param_groups or ()
        ]
        spec = config.params.get(name, Adam)
        modules = list(self.trained_by(name).values())
        settings = config.optimizer_settings(name)
        return build_optimizer(name, spec, settings, modules, groups, config.lr)

    # Modes

    def frozen_modes(self) -> Modes:
        """Return the modes that frozen layers keep in a fit: eval, unless they came otherwise."""
        modules = self.trained_by().values()
        all_train = all(p.requires_grad for module in modules for p in module.parameters())
        if all_train and not self.chosen_modes:
            return {}
        modes = {}
        for layer in layers_of(modules):
            has_parameters = next(layer.parameters(), None) is not None
            if (has_parameters or layer in self.chosen_modes) and is_frozen(layer):
                modes[layer] = self.chosen_modes.get(layer, layer.training)
        return modes

    def train(self, frozen: Modes) -> Modes:
        """Put the trained modules in training mode. Return what is still `frozen`."""
        still = {layer: mode for layer, mode in frozen.items() if is_frozen(layer)}
        has_thawed = len(still) < len(frozen)
        for name, part in self.components.items():
            is_trained = isinstance(part, nn.Module) and self.config.recipes[name].optimizer
            if is_trained and (has_thawed or not part.training):
                part.train()
        set_modes(still)
        for layer in still:
            # A layer of transformers checkpoints only in training mode. Its parts keep theirs.
            if getattr(layer, "gradient_checkpointing", False) is True:
                layer.training = True
        return still

    @contextlib.contextmanager
    def as_in_a_step(self) -> Iterator[None]:
        """Give modules in eval mode the modes of a step, for a dry run that changes no weight."""
        with preserved_weights(self.modules.values()):
            try:
                self.train(self.frozen_modes())
                yield
            finally:
                self.eval()

    def eval(self) -> None:
        """Put all modules in eval mode."""
        for module in self.modules.values():
            module.eval()

    def optimizers_with_modes(self) -> list[Any]:
        """List the optimizers whose `train` and `eval` move the weights."""
        parts = (part for optimizer in self.optimizers.values() for part in parts_of(optimizer))
        return list(filter(has_modes, parts))

    def train_optimizers(self) -> None:
        """Move to the weights that the optimizers step at. Predicting still uses the others."""
        self.lock.stepping[:] = self.optimizers_with_modes()
        for optimizer in self.lock.stepping:
            optimizer.train()

    def eval_optimizers(self) -> None:
        """Move to the weights that are validated, stored and returned."""
        self.lock.stepping.clear()
        for optimizer in self.optimizers_with_modes():
            optimizer.eval()

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Run in eval mode without gradients, then give every layer its mode back."""
        with EvalMode(self.modules.values(), self.lock), torch.no_grad():
            yield

    # Predicting

    def read(self, X: UserData, reader: Reader | None = None) -> Inputs:
        """Wrap `X`, and check it against the first fit's input."""
        flattens = self.config.params["module"] is None
        is_table = self.runtime.casts.rule != "index" or self.schema.has_floats
        if reader is None:
            reader = self.reader
        if self.task.listed and isinstance(X, list) and not self.schema.probed_shapes:
            reader = dataclasses.replace(reader, loader=reader.worker_options)  # it collated items
        return self.features.read(X, reader, self.schema, flattens, is_table)

    def outputs(self, X: UserData, dropout: bool = False) -> inference.Outputs:
        """Run the module on `X`, a chunk at a time."""
        data = X if isinstance(X, Source | Inputs) else self.read(X)
        inputs = data.inputs if isinstance(data, Source) else data
        return self.run(data, self.chunk_rows(inputs), dropout)

    def run(
        self, data: Inputs | Source, size: int | None, dropout: bool = False
    ) -> inference.Outputs:
        """Run the module on rows that are read and checked."""
        module = self.components["module"]
        if dropout:
            module = WithDropout(module)
        outputs = inference.outputs(module, data, size, self.runtime, self.lock, self.config.params)
        if self.task.is_in_module:
            chunks = ((_without_losses(output), n_rows) for output, n_rows in outputs.chunks)
            outputs = outputs._replace(chunks=chunks)
        if self.task.ragged or self.schema.ragged_outputs:
            if isinstance(data, Source):
                lengths = functools.partial(row_lengths, data.inputs, data.rows())
            else:
                lengths = functools.partial(row_lengths, data, None)
            outputs = outputs._replace(lengths=lengths, layout=self.schema.ragged_outputs or PADDED)
        if self.task.listed:
            outputs = outputs._replace(listed=True)
        return outputs

    def method_outputs(
        self, X: UserData, method: str, arguments: Params, dropout: bool
    ) -> inference.Outputs:
        """Call any method of the module on `X`, which may be unlike the inputs of `forward`."""
        inputs = self.read(X) if column_names(X) else self.reader.read(X)
        runtime = self.runtime
        if runtime.casts.rule_of(None, None) == "codes" and not self.schema.has_floats:
            runtime = dataclasses.replace(runtime, casts=Casts("index"))  # a decoder takes floats
        arguments = to_device(dict(arguments), runtime.device)
        module: nn.Module = inference.Method(self.components["module"], method, arguments)
        if dropout:
            module = WithDropout(module)
        # The dry run has measured only the memory that `forward` needs.
        size = self.schema.chunk_rows(None, self.config.predict_batch_size, self.config.batch_size)
        outputs = inference.outputs(module, inputs, size, runtime, self.lock, self.config.params)
        return outputs._replace(of_method=True)

    def predict(self, X: UserData) -> Nested:
        """Return what the task makes of the module's outputs."""
        return self.outputs(X).join(self.task.predictions)

    def chunk_rows(self, inputs: Inputs, for_loss: bool = False) -> int | None:
        """Resolve `predict_batch_size` for `inputs`."""
        config = self.config
        return self.schema.chunk_rows(
            inputs, config.predict_batch_size, config.batch_size, for_loss
        )

    # Evaluating

    def source(self, X: UserData, y: UserData, sample_weight: UserData) -> Source:
        """Read rows to measure the model on."""
        inputs = X if isinstance(X, Inputs) else self.read(X)
        if y is None and isinstance(inputs, Arrays) and self.config.requires_y:
            raise ValueError("These rows came without targets: pass y (or y_val beside X_val).")
        source = Source(inputs, self.task, y, as_weights(sample_weight))
        if y is None and self.task.ignores_rows and isinstance(inputs, Items):
            labels, _ = scan_targets(inputs, self.task, self.config.batch_size, None)
            source.leave_out_ignored(labels)
        if type(source.y) is Labels:
            labels_follow_rows(inputs, source.y, None, must=not self.task.is_in_module)
        return source

    def total_weight(self, batch: Batch) -> float | torch.Tensor:
        """Return the share of a batch among others."""
        return self.task.total_weight(self.loss, batch)

    def output_for(self, batch: Batch) -> Nested:
        """Run the module on a batch, as the loss needs it."""
        if type(self.loss) is ModuleLoss:
            return self.loss.output(batch)
        return inference.call(self.components["module"], self.task.module_input(batch))

    def loss_of(self, y_pred: Nested, batch: Batch) -> StepResult:
        """Return the loss of the module's output."""
        if type(self.loss) is ModuleLoss:
            return self.loss.of(y_pred, batch)
        loss = self.loss if batch.groups is None else self.loss.given_groups(batch.groups)
        return self.task.loss(loss, y_pred, batch)

    def compute_loss(self, batch: Batch) -> Output:
        """Run the module and the criterion."""
        y_pred = self.output_for(batch)
        return self.step_output(self.loss_of(y_pred, batch), y_pred)

    def step_output(self, loss: StepResult, y_pred: Nested) -> Output:
        """Join a loss's entries and the output, which a module's own loss may have to amend."""
        entries = as_output(loss)
        if type(self.loss) is ModuleLoss:
            return {"y_pred": y_pred, **entries}
        if self.task.gives_distribution:  # which is no tensor, and would hold on to its graph
            return {**entries, **mean_as_y_pred(y_pred)}
        return {**entries, "y_pred": y_pred}

    def valid_epoch(
        self, batches: Iterable[Batch], step: Callable[[Batch], StepResult] | None = None
    ) -> dict[str, float]:
        """Return the means of `step`, by default of `compute_loss`."""
        means = EpochMeans(self.loss)
        observers = current_observers()
        for batch in batches:
            output = as_output(self.measure(step or self.compute_loss, batch))
            means.add(batch, output, self.total_weight(batch))
            for observe in observers:
                observe(batch, output)
        return means.compute()

    def measure(self, step: Callable[[Batch], StepResult], batch: Batch) -> StepResult:
        """Take a step of validation, also without the dropout that ignores eval mode."""
        return IN_VALIDATION.run(
            self.components["module"],
            functools.partial(inference.with_gradients_if_needed, step),
            batch,
            self.runtime.device,
            self.config.params,
            may_repeat=not self.config.overrides("valid_step"),  # which may have side effects
        )

    def evaluate(
        self,
        validation: Validation,
        valid_epoch: Callable[[Iterable[Batch]], dict[str, float]] | None = None,
        predictor: Callable[["Model"], object] = lambda model: model,
        observers: Sequence[Observer] = (),
    ) -> dict[str, float]:
        """Return the means and scores of one pass. Scorers get the `predictor` of a model."""
        size = self.chunk_rows(validation.source.inputs, for_loss=True)
        batches = validation.batches(size, self.runtime)
        with self.evaluating():
            with self.runtime.autocast(), validation.observed(observers):
                means = dict((valid_epoch or self.valid_epoch)(batches))
            return means | validation.scores(lambda known: predictor(self.unlocked_view(known)))


def reader_for(
    config: Config, runtime: Runtime, task: Task, table: TableEncoding | None, rows_are_nodes: bool
) -> Reader:
    """Return the settings under which data is read."""
    loader = with_prefix(config.params, "loader")
    is_generated = task.kind == "generation"
    return Reader(
        runtime.dtype,
        config.allow_nan,
        loader,
        is_generated,
        table,
        task.skips_padding,
        task.is_in_module,
        task.listed,
        rows_are_nodes,
        config.shuffle,
    )


def _without_losses(output: Nested) -> Nested:
    """Drop the scalars from the output of a module that computes its own loss."""
    return map_tensors(lambda tensor: tensor if tensor.ndim else None, output)


def _casts_for(module: nn.Module, input_dtype: str, schema: Schema) -> Casts:
    """Resolve `input_dtype`."""
    if input_dtype != "auto":
        return Casts(input_dtype)
    if schema.casts is not None:
        return Casts(*schema.casts)
    # No dry run has found out what the module takes.
    embeds = any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in module.modules())
    return Casts("index" if embeds and not schema.has_floats else "fields")
