"""A few real rows, run through the module and the loss before they train or predict.

It sees what users' code does by its torch calls, and by the autograd graph that they leave.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import nn
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from netwrap._data.batch import Batch
from netwrap._data.source import Source
from netwrap._model.inference import call, first_batch, first_rows, with_gradients_if_needed
from netwrap._model.means import as_output
from netwrap._model.model import Model
from netwrap._model.perturbation import under_stress
from netwrap._model.snapshot import ignoring_errors, preserved_state
from netwrap._modules.mlp import MLP
from netwrap._tasks.general import Task
from netwrap._tasks.loss import Loss, main_output
from netwrap._tasks.outputs import Broadcasts, Traits, with_row_axis
from netwrap._utils.nested import leaves, map_leaves, map_tensors
from netwrap._utils.types import Nested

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

    def get_loss(self, y_pred: Nested, batch: Batch) -> Nested: ...
    def compute_loss(self, batch: Batch) -> Mapping[str, Nested]: ...


@dataclass
class Head:
    """An output with its task and its loss. Most modules have one."""

    task: Task
    loss: Loss
    output: Nested
    y: Nested
    # `DryRun.perturbed_outputs` for this head. It takes whether to run in training mode.
    perturbed_outputs: Callable[[bool], Iterator[torch.Tensor]]
    traits: Traits = Traits()


@dataclass
class TrainingPass:
    """What one forward pass and its loss showed in training mode. It holds no autograd graph."""

    output: Nested = None
    unregistered: list[nn.Parameter] = field(default_factory=list)  # weights behind the output
    cut_off: list[nn.Parameter] = field(default_factory=list)  # by a reentrant checkpoint
    trains_other_output: bool = False  # than the one that predictions come from
    broadcast: list[torch.Size] = field(default_factory=list)  # shapes of an output and a target
    treats_output_as_logits: bool = False
    ignored: set[int] = field(default_factory=set)  # each `ignore_index` inside the loss


class DryRun:
    """Runs each pass when it is first asked for, and shares its results among the checks.

    No pass leaves a trace, none needs more memory than a step, and all run on the user's rows.
    The modules must be in eval mode.
    """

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
        self.heads: list[Head] = []  # `infer` finds them

        # `look` fills these three. It is not called if only the user's step can call the module.
        self.output: Nested = None  # in eval mode
        self.activation_bytes = 0
        self.sequence_shapes: dict[nn.Module, torch.Size] = {}  # see `watching_sequences`

        if first is None:
            first = first_rows(source.inputs, model.config.batch_size)
        self._first = first
        self.rows = self._read()  # encoded, and not yet on the device

    def _read(self) -> Batch:
        source = self.source
        if source.row_size:  # arrays, of which any rows are as cheap as the first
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
        """Whether the loss is the task's default, or one of torch's criteria that netwrap knows."""
        loss = self.model.loss
        is_known = loss.criterion is None or bool(loss.kind and loss.is_torchs)
        return is_known and not self.model.config.overrides("get_loss")

    @contextlib.contextmanager
    def isolated(self) -> Iterator[None]:
        """Run users' code without gradients, and give it its state back."""
        model = self.model
        others = [self.steps] if self.steps else []
        restoring = preserved_state(model.modules.values(), model.runtime.device, *others)
        with restoring, torch.no_grad(), model.runtime.autocast():
            yield

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Run `isolated`, and leave the block on an error: a check that cannot run passes."""
        with ignoring_errors(), self.isolated():
            yield

    def forward(self, batch: Batch) -> Nested:
        """Return the module's output, with an axis of rows even for a single one."""
        X = self.model.task.module_input(batch)
        output = with_gradients_if_needed(call, self.module, X)
        return _with_row_axis(output, batch)

    def look(self) -> None:
        """Run the rows in eval mode. An error here is a fault of the module, and propagates."""

        def count_bytes(seen: Call) -> None:
            for result in tensors_in(seen.result):
                if type(result) is torch.Tensor:  # no weight
                    self.activation_bytes += result.numel() * result.element_size()

        batch = self.batch
        # A plain MLP has no state to protect, and isolating it would cost more than its pass.
        context = self.model.runtime.autocast() if self.is_plain_mlp else self.isolated()
        sequences = watching_sequences(self.module, self.sequence_shapes)
        with context, torch.no_grad(), sequences, WatchCalls(count_bytes):
            self.output = self.forward(batch)

    def perturbed_outputs(
        self, main: Callable[[Nested], torch.Tensor], training: bool
    ) -> Iterator[torch.Tensor]:
        """Yield the `main` part of the output, then that under other weights, as far as asked."""
        if self.is_plain_mlp:  # a linear layer is known to reach every value
            return
        training_output = self.training_pass.output if training else None
        in_training_mode = training_output is not None
        unperturbed = main(training_output if in_training_mode else self.output)
        if not unperturbed.isnan().any():
            yield unperturbed
        batch = self.batch
        perturbed = under_stress(self.module, self.model.task.module_input(batch), main)
        while True:
            # Each pass is isolated by itself, as the caller's code runs between them.
            values = None
            mode = self.model.as_in_a_step() if in_training_mode else contextlib.nullcontext()
            with self.attempt(), mode:
                values = next(perturbed, None)
            if values is None:
                return
            yield _with_row_axis(values, batch)

    @functools.cached_property
    def training_pass(self) -> TrainingPass:
        """Run the first half of a step: the module and the loss, with autograd but no backward.

        It runs in training mode, as only there does a module checkpoint its activations.
        A backward pass would call the user's gradient hooks, and fill the weights' `grad`.
        """
        found = TrainingPass()
        model = self.model
        if self.is_plain_mlp and self.has_stock_loss:
            return found
        if model.task.kind == "general" and model.config.overrides("train_step"):
            return found  # only that step knows how to call the module
        has_users_loss = not (self.has_stock_loss or model.config.overrides("compute_loss"))
        with self.attempt(), model.as_in_a_step(), torch.enable_grad():
            batch = self.batch
            output = self._watch_module(batch, found)
            if self.steps and has_users_loss:
                _watch_loss(self.steps, output, batch, found)
        return found

    def _watch_module(self, batch: Batch, found: TrainingPass) -> Nested:
        """Return the module's output with its graph, and note its weights in `found`."""
        model = self.model
        has_users_step = model.config.overrides("compute_loss")
        registered = {p for module in model.modules.values() for p in module.parameters()}
        hidden = _HiddenWeights()
        with WatchCalls(hidden):
            if self.steps and has_users_step:
                output = as_output(self.steps.compute_loss(batch)).get("y_pred")
            else:
                output = model.output_for(batch)
        hidden.finish()
        found.cut_off = [weight for weight in hidden.cut_off if weight in registered]
        for tensor in filter(torch.is_tensor, leaves(output)):
            found.unregistered += _weights_behind(tensor) - registered
        if not has_users_step:  # whose `y_pred` may not be the module's output
            found.output = _with_row_axis(map_tensors(torch.Tensor.detach, output), batch)
        return output


def spread_rows(source: Source, count: int) -> np.ndarray:
    """Pick rows from all over the data, as the first ones of a sorted table are alike."""
    if source.groups is not None:  # a loss may need several rows of one group
        return np.concatenate(source.rows_by_group()[:count])[:count]
    rows = source.rows()
    count = min(count, len(rows))
    return rows[np.arange(count) * (len(rows) // count)]


def _with_row_axis(output: Nested, batch: Batch) -> Nested:
    return map_leaves(with_row_axis, output) if batch.n_rows == 1 else output


def _watch_loss(steps: LossSteps, output: Nested, batch: Batch, found: TrainingPass) -> None:
    """Run the user's loss, and note in `found` what it does with the output and the targets."""
    first_output = next(filter(torch.is_tensor, leaves(output)), None)

    def note(seen: Call) -> None:
        takes_logits = seen.name in _TAKE_LOGITS and len(seen.args) > 0
        if takes_logits and first_output is not None:
            is_the_output = seen.args[0].data_ptr() == first_output.data_ptr()
            if is_the_output:
                found.treats_output_as_logits = True
        if "ignore_index" in seen.kwargs:
            found.ignored.add(seen.kwargs["ignore_index"])

    broadcasts = Broadcasts()
    loss = None
    with ignoring_errors(), broadcasts, WatchCalls(note):
        loss = as_output(steps.get_loss(output, batch))["loss"]
    target_shapes = [getattr(y, "shape", None) for y in leaves(batch.y)]
    for pair in broadcasts.found:
        # All pairs of outputs, or of targets, are what a ranking loss means to compare.
        constant_shapes = [x.shape for x in pair if not x.requires_grad]
        if len(constant_shapes) == 1 and constant_shapes[0] in target_shapes:
            found.broadcast = [x.shape for x in pair]
    if loss is not None:
        found.trains_other_output = _trains_other_output(loss, output)


# Watching calls


class Call(NamedTuple):
    """One call of a torch function."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: object


class WatchCalls(TorchFunctionMode):
    """Tells `listener` of each torch call inside it."""

    def __init__(self, listener: Callable[[Call], None]) -> None:
        super().__init__()
        self.listener = listener

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Collection[type],
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if kwargs is None:
            kwargs = {}
        result = func(*args, **kwargs)
        self.listener(Call(getattr(func, "__name__", ""), args, kwargs, result))
        return result


def tensors_in(values: object) -> Iterator[torch.Tensor]:
    """Yield the tensors among a call's arguments or results."""
    if isinstance(values, torch.Tensor):
        yield values
    elif isinstance(values, list | tuple):
        for value in values:
            yield from tensors_in(value)


@contextlib.contextmanager
def watching_sequences(module: nn.Module, shapes: dict[nn.Module, torch.Size]) -> Iterator[None]:
    """Note in `shapes` the shape of the sequences that each recurrent or attention layer mixes."""

    def note(layer: nn.Module, args: tuple[object, ...]) -> None:
        position = 0 if isinstance(layer, nn.RNNBase) else 1  # attention mixes its keys
        sequences = args[position] if len(args) > position else None
        if isinstance(sequences, torch.Tensor):
            shapes[layer] = sequences.shape

    with contextlib.ExitStack() as hooks:
        for layer in module.modules():
            if isinstance(layer, nn.RNNBase | nn.MultiheadAttention):
                hooks.enter_context(layer.register_forward_pre_hook(note))
        yield


class _HiddenWeights:
    """A listener that finds weights inside an `autograd.Function` that has no backward pass.

    Autograd is off inside such a function, as in a reentrant checkpoint. It gets a backward pass
    only if one of its inputs requires a gradient; the weights that it uses do not count. Weights
    under the user's `no_grad` are left alone, as they are meant to get no gradient.
    """

    def __init__(self) -> None:
        self.cut_off: list[nn.Parameter] = []
        self._autograd_is_on = True  # after the last call
        # Of the function that is running:
        self._is_inside = False
        self._weights: list[nn.Parameter] = []
        self._results: list[weakref.ref[torch.Tensor]] = []

    def __call__(self, seen: Call) -> None:
        was_on = self._autograd_is_on
        self._autograd_is_on = torch.is_grad_enabled() or torch.is_inference_mode_enabled()
        if self._autograd_is_on:
            self.finish()
        elif was_on and "set_grad_enabled" not in seen.name:  # nobody has switched it off
            self._is_inside = True
        if not self._is_inside or seen.name == "__get__":  # which only reads an attribute
            return
        for argument in tensors_in(seen.args):
            if isinstance(argument, nn.Parameter) and argument.requires_grad:
                self._weights.append(argument)
        for result in tensors_in(seen.result):
            if not result.requires_grad:
                self._results.append(weakref.ref(result))

    def finish(self) -> None:
        """Judge the function that has just returned: autograd marks its outputs afterwards."""
        results = [reference() for reference in self._results]
        has_backward = any(result is not None and result.requires_grad for result in results)
        if not has_backward:
            self.cut_off += self._weights
        self._is_inside = False
        self._weights = []
        self._results = []


# Reading the autograd graph


def _graph_behind(tensor: torch.Tensor, ends: Collection[Node] = ()) -> set[Node]:
    """Return the nodes that a gradient of `tensor` would pass. It stops at `ends`."""
    pending = [tensor.grad_fn] if tensor.grad_fn else []
    seen = set(pending)
    while pending:
        node = pending.pop()
        if node in ends:
            continue
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                pending.append(earlier)
    return seen


def _weights_behind(tensor: torch.Tensor) -> set[nn.Parameter]:
    """Return the parameters that `tensor` would give a gradient."""
    variables = (getattr(node, "variable", None) for node in _graph_behind(tensor))
    return {variable for variable in variables if isinstance(variable, nn.Parameter)}


def _trains_other_output(loss: torch.Tensor, output: Nested) -> bool:
    """Tell whether the loss passes over the main output, for one that other weights compute."""
    main = main_output(output)
    outputs = [x for x in leaves(output) if torch.is_tensor(x) and x.grad_fn is not None]
    if main.grad_fn is None or len(outputs) < 2:
        return False
    reached = _graph_behind(loss, ends={x.grad_fn for x in outputs if x.grad_fn})
    used = [x for x in outputs if x.grad_fn in reached]
    main_weights = _weights_behind(main)
    if any(_weights_behind(x) == main_weights for x in used):  # as logits beside their softmax
        return False
    return not main_weights <= _weights_behind(loss)
