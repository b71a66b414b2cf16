"""Everything that a fit builds and a later call needs."""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import nn
from torch.optim import Adam, Optimizer

from netwrap._data.casts import Casts
from netwrap._data.features import Features
from netwrap._data.inputs import Reader
from netwrap._data.schema import Schema
from netwrap._data.tables.encoding import TableEncoding
from netwrap._history.history import History
from netwrap._model import attributes, inference
from netwrap._model.components import build_all
from netwrap._model.config import Config, differences
from netwrap._model.copying import copy_instance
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
from netwrap._model.optimizers import (
    build_optimizer,
    follow,
    has_modes,
    match_parameters,
    parameters_of,
    requiring_gradients,
    take_in,
)
from netwrap._model.recurrent import flatten_rnns
from netwrap._model.runtime import Runtime
from netwrap._model.trials import preserved_weights
from netwrap._tasks.general import Task
from netwrap._tasks.heads import HeadLosses, are_heads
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
    calibrated_on: float = math.inf  # a checksum of the held-out targets, if none was trained on
    splits_at_random: bool = False  # whatever the rows look like, as in formats 1 and 2
    weights_seen: tuple[float, float] = (0.0, 0.0)  # the sum and count of training weights


@dataclass(eq=False)
class Parts:
    """A model's components and optimizers, kept in step with each other and with its settings."""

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
        self._covered: dict[str, set[nn.Parameter]] = {}
        self._left_frozen: dict[str, list[nn.Parameter]] = {}  # those that it left, being frozen
        for name in self.optimizers:
            self._note_parameters(name)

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
        flatten_rnns(twin.modules.values(), twin.runtime.device)
        twin.eval()
        return twin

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
                self._note_parameters(optimizer)

    def follow_modules(self, *, may_drop: bool = False) -> None:
        """Let the optimizers train the layers that the user has put in since, and drop the old.

        With `may_drop`, one that cannot, as of a quantized module, is left to `add_optimizers`.
        """
        with contextlib.suppress(ValueError):  # the next step says it
            self.follow_thawing()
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
                fresh = self._new_optimizer(name, self.config)
            take_in(optimizer, fresh, offered - held)
        self._left_frozen[name] = [p for p in self._left_frozen[name] if p not in offered]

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
            self.optimizers = {k: each for k, each in self.optimizers.items() if each is not None}
            self._note_parameters(name)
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

    def _note_parameters(self, name: str) -> None:
        self._covered[name] = self._parameters(name)
        held = parameters_of(self.optimizers[name]) if name in self.optimizers else []
        left = self._covered[name].difference(held)
        self._left_frozen[name] = [p for p in left if not p.requires_grad]

    def _take(self, config: Config, runtime: Runtime) -> None:
        self.config = config
        self.loss = self._new_loss()
        self.reader = reader_for(config, runtime, self.task, self.schema.encoding)
        casts = _casts_for(self.components["module"], config.input_dtype, self.schema)
        self.runtime = dataclasses.replace(runtime, casts=casts)

    def _new_loss(self) -> Loss:
        criterion: Any = self.components.get("criterion")
        if isinstance(criterion, str):
            module, known = self.components["module"], vars(self).get("loss")
            is_same = isinstance(known, ModuleLoss) and known.module is module
            return known if known and is_same else ModuleLoss(module, self.task.kind != "general")
        if are_heads(criterion):
            is_own = self.config.overrides("get_loss", "compute_loss", "train_step", "valid_step")
            return HeadLosses(criterion, self.config.later["loss_weights"], not is_own)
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
        for layer in still:
            # A layer of transformers checkpoints only in training mode. Its parts keep theirs.
            if getattr(layer, "gradient_checkpointing", False) is True:
                layer.training = True
        return still

    @contextlib.contextmanager
    def as_in_a_step(self) -> Iterator[None]:
        """Give modules in eval mode the modes of a step, for a trial that changes no weight."""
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
        return [optimizer for optimizer in self.optimizers.values() if has_modes(optimizer)]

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


def reader_for(config: Config, runtime: Runtime, task: Task, table: TableEncoding | None) -> Reader:
    """Return the settings under which data is read."""
    loader = with_prefix(config.params, "loader")
    is_generated, lists = task.kind == "generation", (task.is_in_module, task.listed)
    return Reader(
        runtime.dtype, config.allow_nan, loader, is_generated, table, task.skips_padding, *lists
    )


def _casts_for(module: nn.Module, input_dtype: str, schema: Schema) -> Casts:
    """Resolve `input_dtype`."""
    if input_dtype != "auto":
        return Casts(input_dtype)
    if schema.casts is not None:
        return Casts(*schema.casts)
    # The module has not run on rows, or is from a file of format 1, which holds no finding.
    embeds = any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in module.modules())
    return Casts("index" if embeds and not schema.has_floats else "fields")
