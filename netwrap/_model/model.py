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
from netwrap._data.features import Features
from netwrap._data.inputs import Arrays, Inputs, Reader
from netwrap._data.schema import Schema
from netwrap._data.source import Source, as_weights
from netwrap._history.history import History
from netwrap._model import inference, probing
from netwrap._model.chunking import compare_chunks
from netwrap._model.components import build_all
from netwrap._model.config import Config, differences
from netwrap._model.means import EpochMeans, Observer, Output, as_output
from netwrap._model.optimizers import build_optimizer, match_parameters
from netwrap._model.runtime import Runtime
from netwrap._model.trials import undisturbed
from netwrap._model.validation import Validation, current_observers
from netwrap._tasks.general import Task
from netwrap._tasks.loss import Loss
from netwrap._utils.params import with_prefix


@dataclass
class Progress:
    """How far training has come."""

    seed: int
    step: int = 0
    stopped: bool = False
    restored_epoch: int | None = None  # whose weights the modules hold, if not the last one's
    scalers: dict[str, dict[str, Any]] = field(default_factory=dict)  # loss scales, by optimizer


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
    is_main: bool = True  # false on the other workers of a distributed fit
    known: tuple[Any, inference.Outputs] | None = None  # rows whose outputs validation has kept

    def __post_init__(self) -> None:
        self.loss = Loss(self.components.get("criterion"))
        self._take(self.config, self.runtime)

    @classmethod
    def build(cls, config: Config, runtime: Runtime, task: Task, schema: Schema, seed: int) -> Self:
        """Build the components. Optimizers follow once lazy modules have their parameters."""
        components = build_all(config.recipes, schema, task)
        features = Features(config.estimator_type.__name__)
        model = cls(config, runtime, task, schema, features, Progress(seed), components)
        for name, module in model.modules.items():
            runtime.adopt(name, module)
        model.eval()
        task.read_criterion(model.loss)
        return model

    def view(self, known: tuple[Any, inference.Outputs] | None = None) -> Self:
        """Return a model with the same parts, in which one can be replaced."""
        twin = copy.copy(self)
        twin.components, twin.optimizers = dict(self.components), dict(self.optimizers)
        twin.known = known or self.known
        return twin

    def snapshot(self, *, with_callbacks: bool = False) -> Self:
        """Return a copy in eval mode, which stays as the model is now."""
        shared = [self.config, self.reader, *([] if with_callbacks else self.callbacks.values())]
        twin = copy.deepcopy(self, {id(each): each for each in shared})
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
            self.optimizers[name] = part
            return
        self.components[name] = part
        kept = self.schema.row_wise_outputs and name != "module"
        self.schema = dataclasses.replace(self.schema, row_wise_outputs=kept, row_wise_loss=False)
        if isinstance(part, nn.Module):
            self.runtime.adopt(name, part)
        self.__post_init__()
        self.optimizers.pop(self.config.recipes[name].optimizer or "", None)
        self.add_optimizers()

    def continue_with(self, config: Config, runtime: Runtime) -> None:
        """Take over the changed parameters that a continued fit can, and refuse the others."""
        refused = config.refused_changes(self.config)
        refused += ["precision"] if runtime.dtype != self.runtime.dtype else []
        if refused:
            raise ValueError(
                f"{', '.join(refused)} changed since the last fit, which a continued fit cannot "
                "take over. Call fit with warm_start=False to start again."
            )
        for name in self.optimizers:
            self.retune(name, self.config.optimizer_settings(name), config)
        self.move(runtime.device)
        self._take(config, runtime)
        self.task.read_criterion(self.loss)
        self.progress.stopped, self.progress.restored_epoch = False, None

    def move(self, device: torch.device) -> None:
        """Go on on another device."""
        if device != self.runtime.device:
            for module in self.modules.values():
                module.to(device)
            for optimizer in self.optimizers.values():
                optimizer.load_state_dict(optimizer.state_dict())  # follows the parameters
            self.runtime = dataclasses.replace(self.runtime, device=device)

    def _take(self, config: Config, runtime: Runtime) -> None:
        self.config, self.reader = config, reader_for(config, runtime, self.task)
        self.runtime = runtime.feeding(self.components["module"], config.input_dtype, self.schema)

    def _new_optimizer(self, name: str, config: Config) -> Optimizer:
        trained = self.trained_by()
        groups = [(match_parameters(trained, p), rest) for p, rest in config.param_groups or ()]
        spec, modules = config.params.get(name, Adam), list(self.trained_by(name).values())
        return build_optimizer(name, spec, config.optimizer_settings(name), modules, groups)

    # Modes

    def train(self) -> None:
        """Put the modules that are trained in training mode."""
        for name, module in self.modules.items():
            if not module.training and self.config.recipes[name].optimizer is not None:
                module.train()

    def eval(self) -> None:
        """Put all modules in eval mode."""
        for module in self.modules.values():
            module.eval()

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Run in eval mode without gradients, then give every layer its mode back."""
        training = [module for module in self.modules.values() if module.training]
        others = [part for module in training for part in module.modules() if not part.training]
        for module in training:
            module.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for module in training:
                module.train()
            for part in others:
                part.training = False

    # Predicting

    def read(self, X: Any, reader: Reader | None = None) -> Inputs:
        """Wrap `X`, and check it against the first fit's input."""
        flattens = self.config.params["module"] is None
        is_table = self.runtime.integers != "index"
        return self.features.read(X, reader or self.reader, self.schema, flattens, is_table)

    def inspect(
        self, source: Source, first: Batch | None = None, get_loss: Callable[..., Any] | None = None
    ) -> tuple[Batch, Any]:
        """Run a few rows, to learn what the output means and how much memory it takes."""
        batch = self.runtime.place(probing.first_batch(source, self.config.batch_size, first))
        if type(self.task) is Task and self.config.overrides("compute_loss", "train_step"):
            return batch, None  # the user's step may call the module in its own way
        module, task, default = self.components["module"], self.task, self.task.default_criterion()
        with self.runtime.autocast():
            output, size = probing.inspect(module, batch, task, self.loss, self.runtime.device)
        recipe = self.config.recipes["criterion"]
        if recipe.spec is None and task.default_criterion() is not default:
            self.replace("criterion", task.default_criterion()(**recipe.settings))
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

    def outputs(self, X: Any) -> inference.Outputs:
        """Run the module on `X`, a chunk at a time."""
        if self.known is not None and X is self.known[0]:
            return self.known[1]
        data = X if isinstance(X, Source) else self.read(X)
        inputs = data.inputs if isinstance(data, Source) else data
        if not self.task.knows_output:  # built by `initialize` without rows
            self.inspect(Source(inputs))
        return self.run(data, self.chunk_rows(inputs))

    def run(self, data: Inputs | Source, size: int | None) -> inference.Outputs:
        """Run the module on rows that are read and checked."""
        return inference.outputs(self.components["module"], data, size, self.runtime)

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
        inputs = self.read(X)
        if y is None and isinstance(inputs, Arrays) and self.config.requires_y:
            raise ValueError("These rows came without targets: pass y (or y_val beside X_val).")
        return Source(inputs, self.task, y, as_weights(sample_weight))

    def total_weight(self, batch: Batch) -> float | torch.Tensor:
        """Return the share of a batch among others."""
        return self.loss.total_weight(batch, self.task.plain_labels)

    def compute_loss(self, batch: Batch) -> Output:
        """Run the module and the criterion."""
        y_pred = inference.call(self.components["module"], self.task.module_input(batch))
        return {**as_output(self.task.loss(self.loss, y_pred, batch)), "y_pred": y_pred}

    def valid_epoch(
        self, batches: Iterable[Batch], step: Callable[[Batch], Any] | None = None
    ) -> dict[str, float]:
        """Return the means of `step`, by default of `compute_loss`."""
        means, observers = EpochMeans(self.loss), current_observers()
        step = functools.partial(inference.with_gradients_if_needed, step or self.compute_loss)
        return means.over(step, batches, self.total_weight, observers)

    def evaluate(
        self,
        validation: Validation,
        valid_epoch: Callable[[Iterable[Batch]], dict[str, float]] | None = None,
        predictor: Callable[["Model"], Any] = lambda model: model,
        observers: Sequence[Observer] = (),
    ) -> dict[str, float]:
        """Return the means and scores of one pass. Scorers get the `predictor` of a model."""
        size = self.chunk_rows(validation.source.inputs, for_loss=True)
        batches = validation.batches(size, self.runtime)
        with self.evaluating():
            with self.runtime.autocast(), validation.observed(observers):
                means = dict((valid_epoch or self.valid_epoch)(batches))
            return means | validation.scores(lambda known: predictor(self.view(known)))


def reader_for(config: Config, runtime: Runtime, task: Task) -> Reader:
    """Return the settings under which data is read."""
    loader = with_prefix(config.params, "loader")
    return Reader(runtime.dtype, config.allow_nan, loader, task.kind == "generation")
