"""A few real rows, run through the module and the loss before they train or predict."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn

from netwrap._checks.watching import (
    Call,
    HiddenWeights,
    WatchCalls,
    graph_behind,
    tensors_in,
    weights_behind,
)
from netwrap._data.batch import Batch
from netwrap._data.source import Source
from netwrap._model.inference import call, with_gradients_if_needed
from netwrap._model.means import as_output
from netwrap._model.model import Model
from netwrap._model.probing import first_batch, first_rows
from netwrap._model.trials import ignoring_faults, under_stress, undisturbed
from netwrap._modules.mlp import MLP
from netwrap._tasks.general import Task
from netwrap._tasks.loss import Loss, main_output
from netwrap._tasks.probabilities import Traits
from netwrap._tasks.shapes import Broadcasts, with_row_axis
from netwrap._utils.nested import leaves, map_leaves, map_tensors

_ROW_WISE = (nn.Linear, nn.Dropout, nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid)
_TAKE_LOGITS = {
    "cross_entropy",
    "nll_loss",
    "binary_cross_entropy_with_logits",
    "softmax",
    "log_softmax",
    "sigmoid",
    "log_sigmoid",
}


class LossSteps(Protocol):
    """The steps that have no side effects, and that users may have overridden."""

    def get_loss(self, y_pred: Any, batch: Batch) -> Any: ...
    def compute_loss(self, batch: Batch) -> dict[str, Any]: ...


@dataclass
class Head:
    """An output with its task and its loss. Most modules have one."""

    task: Task
    loss: Loss
    output: Any
    y: Any
    trials: Callable[[bool], Iterator[torch.Tensor]]  # as `DryRun.trials`
    traits: Traits = Traits()


@dataclass
class TrainingPass:
    """What one forward pass and its loss showed in training mode. It holds no autograd graph."""

    output: Any = None
    unregistered: list[nn.Parameter] = field(default_factory=list)  # weights behind the output
    cut_off: list[nn.Parameter] = field(default_factory=list)  # by a reentrant checkpoint
    trains_other_output: bool = False  # than the one that predictions come from
    broadcast: list[torch.Size] = field(default_factory=list)  # shapes of an output and a target
    treats_output_as_logits: bool = False
    ignored: set[int] = field(default_factory=set)  # each `ignore_index` inside the loss


class DryRun:
    """Runs each pass when it is first asked for, and shares its results among the checks.

    No pass leaves a trace, none needs more memory than a step, and all run on the user's own rows.
    The modules must be in eval mode.
    """

    output: Any = None  # in eval mode; `None` if only the user's own step can call the module

    def __init__(
        self,
        model: Model,
        source: Source,
        first: Batch | None = None,
        steps: LossSteps | None = None,
        *,
        trains: bool = False,
        shows_targets: bool = False,
    ) -> None:
        self.model = model
        self.source = source
        self.steps = steps
        self.trains = trains
        self.shows_targets = shows_targets  # whether a callback of the user's will see batches
        self.module: nn.Module = model.components["module"]
        self.heads: list[Head] = []
        self.activation_bytes = 0
        self.sequence_shapes: dict[nn.Module, torch.Size] = {}  # see `watching_sequences`
        self._first = first or first_rows(source.inputs, model.config.batch_size)
        self.rows = self._read()

    def _read(self) -> Batch:
        source = self.source
        if source.row_size:
            return source.take(spread_rows(source, self._first.n_rows))
        return first_batch(source, self.model.config.batch_size, self._first)

    def encode_again(self) -> None:
        """Follow a repair that has changed how the task encodes targets."""
        self.source.encode_again()
        self.rows = self._read()

    @property
    def batch(self) -> Batch:
        """A new copy of the rows on the device, as a module may change its input in place."""
        return self.model.runtime.place(map_tensors(torch.clone, self.rows))

    @functools.cached_property
    def is_plain_mlp(self) -> bool:
        """Whether the module is known to treat each row alone, and to end in a linear layer."""
        layers = list(self.module.children())
        if type(self.module) is not MLP or not layers or type(layers[-1]) is not nn.Linear:
            return False
        return all(type(layer) in _ROW_WISE for layer in layers)

    @property
    def has_stock_loss(self) -> bool:
        """Whether the loss is the task's own, or one of torch's criteria that netwrap knows."""
        loss = self.model.loss
        is_known = loss.criterion is None or bool(loss.kind and loss.is_torchs)
        return is_known and not self.model.config.overrides("get_loss")

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        """Run users' code without gradients, and give it its state back."""
        model = self.model
        others = [self.steps] if self.steps else []
        restoring = undisturbed(model.modules.values(), model.runtime.device, *others)
        with restoring, torch.no_grad(), model.runtime.autocast():
            yield

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        """Run `undisturbed`, and end in silence on an error: a check that cannot run passes."""
        with ignoring_faults(), self.undisturbed():
            yield

    def forward(self, batch: Batch) -> Any:
        """Return the module's output, with an axis of rows even for a single one."""
        X = self.model.task.module_input(batch)
        output = with_gradients_if_needed(call, self.module, X)
        return map_leaves(with_row_axis, output) if batch.n_rows == 1 else output

    def look(self) -> None:
        """Run the rows in eval mode. An error here is the module's own, and propagates."""

        def count_bytes(seen: Call) -> None:
            tensors = (x for x in tensors_in(seen.result) if type(x) is torch.Tensor)
            self.activation_bytes += sum(x.numel() * x.element_size() for x in tensors)

        batch = self.batch
        if self.is_plain_mlp:  # it has no state to protect, which would cost more than its pass
            protected: Any = self.model.runtime.autocast()
        else:
            protected = self.undisturbed()
        sequences = watching_sequences(self.module, self.sequence_shapes)
        with protected, torch.no_grad(), sequences, WatchCalls(count_bytes):
            self.output = self.forward(batch)

    def trials(self, main: Callable[[Any], torch.Tensor], training: bool) -> Iterator[torch.Tensor]:
        """Yield the `main` part of the output, then that under other weights, as far as asked."""
        if self.is_plain_mlp:
            return
        output = self.training_pass.output if training else None
        first = main(self.output if output is None else output)
        if not first.isnan().any():
            yield first
        batch = self.batch
        others = under_stress(self.module, self.model.task.module_input(batch), main)
        while True:
            values = None
            mode = contextlib.nullcontext() if output is None else self.model.as_in_a_step()
            with self.trial(), mode:
                values = next(others, None)
            if values is None:
                return
            yield with_row_axis(values) if batch.n_rows == 1 else values

    @functools.cached_property
    def training_pass(self) -> TrainingPass:
        """Run the first half of a step: the module and the loss, with autograd but no backward.

        It runs in training mode, as only there does a module checkpoint its activations.
        A backward pass would call the user's gradient hooks, and fill the weights' `grad`.
        """
        found = TrainingPass()
        model = self.model
        is_known = self.is_plain_mlp and self.has_stock_loss
        if is_known or (model.task.kind == "general" and model.config.overrides("train_step")):
            return found
        with self.trial(), model.as_in_a_step(), torch.enable_grad():
            batch = self.batch
            output = self._watch_module(batch, found)
            if self.steps and not (self.has_stock_loss or model.config.overrides("compute_loss")):
                self._watch_loss(self.steps, output, batch, found)
        return found

    def _watch_module(self, batch: Batch, found: TrainingPass) -> Any:
        model = self.model
        registered = {p for module in model.modules.values() for p in module.parameters()}
        hidden = HiddenWeights()
        with WatchCalls(hidden):
            if self.steps and model.config.overrides("compute_loss"):
                output = as_output(self.steps.compute_loss(batch)).get("y_pred")
            else:
                output = model.output_for(batch)
        hidden.finish()
        found.cut_off = [weight for weight in hidden.cut_off if weight in registered]
        for tensor in filter(torch.is_tensor, leaves(output)):
            found.unregistered += weights_behind(tensor) - registered
        if not model.config.overrides("compute_loss"):  # else it may not be the module's output
            detached = map_tensors(torch.Tensor.detach, output)
            found.output = map_leaves(with_row_axis, detached) if batch.n_rows == 1 else detached
        return output

    def _watch_loss(self, steps: LossSteps, output: Any, batch: Batch, found: TrainingPass) -> None:
        first = next(filter(torch.is_tensor, leaves(output)), None)

        def note(seen: Call) -> None:
            if seen.name in _TAKE_LOGITS and seen.args and first is not None:
                found.treats_output_as_logits |= seen.args[0].data_ptr() == first.data_ptr()
            if "ignore_index" in seen.kwargs:
                found.ignored.add(seen.kwargs["ignore_index"])

        broadcasts = Broadcasts()
        loss = None
        with ignoring_faults(), broadcasts, WatchCalls(note):
            loss = as_output(steps.get_loss(output, batch))["loss"]
        target_shapes = [getattr(y, "shape", None) for y in leaves(batch.y)]
        for pair in broadcasts.found:
            # All pairs of outputs, or of targets, are what a ranking loss means to compare.
            fixed = [x.shape for x in pair if not x.requires_grad]
            if len(fixed) == 1 and fixed[0] in target_shapes:
                found.broadcast = [x.shape for x in pair]
        if loss is not None:
            found.trains_other_output = _trains_other_output(loss, output)


def spread_rows(source: Source, count: int) -> np.ndarray:
    """Pick rows from all over the data, as the first ones of a sorted table are alike."""
    rows = source.rows()
    count = min(count, len(rows))
    return rows[np.arange(count) * (len(rows) // count)]


@contextlib.contextmanager
def watching_sequences(module: nn.Module, shapes: dict[nn.Module, torch.Size]) -> Iterator[None]:
    """Note the shape of the sequences that each recurrent or attention layer mixes."""

    def note(layer: nn.Module, args: tuple[Any, ...]) -> None:
        position = 0 if isinstance(layer, nn.RNNBase) else 1  # attention mixes its keys
        if len(args) > position and isinstance(args[position], torch.Tensor):
            shapes[layer] = args[position].shape

    with contextlib.ExitStack() as hooks:
        for layer in module.modules():
            if isinstance(layer, nn.RNNBase | nn.MultiheadAttention):
                hooks.enter_context(layer.register_forward_pre_hook(note))
        yield


def _trains_other_output(loss: torch.Tensor, output: Any) -> bool:
    """Tell whether the loss passes over the main output, for one that other weights compute."""
    main = main_output(output)
    outputs = [x for x in leaves(output) if torch.is_tensor(x) and x.grad_fn is not None]
    if main.grad_fn is None or len(outputs) < 2:
        return False
    reached = graph_behind(loss, ends={x.grad_fn for x in outputs if x.grad_fn})
    used = [x for x in outputs if x.grad_fn in reached]
    weights = weights_behind(main)
    if any(weights_behind(x) == weights for x in used):  # as logits beside their softmax
        return False
    return not weights <= weights_behind(loss)
