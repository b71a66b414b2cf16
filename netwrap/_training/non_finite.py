"""Saying in which step and in which layer a loss stopped being finite.

A healthy fit pays only for one look at each loss, before the update. So when that look fails, the
evidence is still there. Weights that are not finite show which gradients were not, one step
earlier. If all are finite, the batch is run again to see where its values go wrong.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from netwrap._checks.dry_run import Call, WatchCalls, tensors_in
from netwrap._data.batch import Batch
from netwrap._data.batches import in_order
from netwrap._data.inputs import Stream
from netwrap._model.model import Model
from netwrap._model.snapshot import ignoring_errors, preserved_state
from netwrap._training.state import FitState, LossFunction
from netwrap._utils.errors import NonFiniteLossError
from netwrap._utils.nested import leaves, map_tensors
from netwrap._utils.types import Nested

_MOST_BATCHES = 64  # of a stream, that are searched for NaN
_GROWTH = 100  # of the loss since the first step, from which training has diverged
_HUGE = 1e4  # a weight that no healthy net has

_DIVERGED = "Lower lr, scale the inputs and targets, or set clip_grad_norm."
_NO_DERIVATIVE = (
    "The loss was finite then, so a lower rate will not help. Look at what is computed from that "
    "layer's output: sqrt, log, pow, acos, std, a norm and a division have no finite gradient at 0 "
    "or at the end of their range, also in the unused branch of torch.where. Add a small constant "
    "there. torch.autograd.set_detect_anomaly(True) names the operation."
)
_OUT_OF_RANGE = (
    "The weights are of ordinary size, so a lower rate may not help: keep that function's "
    "argument in its range, as with clamp or a small constant. If it has overflowed, lower lr or "
    "scale the inputs and targets."
)


class LossWatch:
    """Looks at each training loss, where that costs no waiting."""

    def __init__(self, fit: FitState) -> None:
        self._fit = fit
        # An error on one worker would leave the others waiting.
        self._is_on = fit.model.runtime.device.type == "cpu" and fit.workers.count == 1
        self._first: float | None = None
        self._last = 0.0

    def check(
        self, loss: Tensor, loss_fn: LossFunction, batch: Batch, is_updated: bool = False
    ) -> None:
        """Raise if `loss` is not finite. `is_updated` says that the weights have taken it in."""
        if not self._is_on:
            return
        value = loss.item()
        if not math.isfinite(value):
            raise self._error(value, loss_fn, batch, is_updated)
        self._last = value
        if self._first is None:
            self._first = value

    def check_gradients(
        self, parameters: list[Tensor], loss_fn: LossFunction, batch: Batch
    ) -> None:
        """Raise for a NaN, before an optimizer that mixes the layers spreads it over all."""
        grads = (parameter.grad for parameter in parameters if parameter.grad is not None)
        if not self._is_on or not any(grad.detach().sum().isnan() for grad in grads):
            return
        model = self._fit.model
        trace = _Trace(model)
        trace.run(self._fit, loss_fn, batch)
        layer = _last_spoiled_layer(model, trace.order, in_gradients=True)
        if layer is not None:
            start = f"A gradient is NaN in epoch {len(model.history)}."
            step = model.progress.step + 1
            raise _gradient_error(self._fit, start, step, layer, _has_huge_weights(model))

    def _error(
        self, value: float, loss_fn: LossFunction, batch: Batch, is_updated: bool
    ) -> NonFiniteLossError:
        fit = self._fit
        model = fit.model
        step = model.progress.step + 1
        start = f"The training loss is {value} in epoch {len(model.history)}, at step {step}."
        if is_updated:
            remedy = f"With compile=False, this error names the layer. {_DIVERGED}"
            return NonFiniteLossError(f"{start} {_remedy(fit, remedy)}", step=step)

        trace = _Trace(model)
        trace.run(fit, loss_fn, batch)
        has_grown = abs(self._last) > _GROWTH * max(abs(self._first or 0.0), 1.0)
        has_diverged = has_grown or _has_huge_weights(model)
        if (layer := _last_spoiled_layer(model, trace.order)) is not None:
            return _gradient_error(fit, start, step - 1, layer, has_diverged)
        found = trace.nan or trace.infinity
        if found is None:  # other random numbers may have been drawn
            return NonFiniteLossError(f"{start} {_remedy(fit, _DIVERGED)}", step=step)
        where = "the loss" if found.layer is None else _describe(model, found.layer)
        cause = f"The first values that are not finite come from {found.function}, in {where}."
        remedy = _remedy(fit, _DIVERGED if has_diverged else _OUT_OF_RANGE)
        layer_name = None if found.layer is None else _names(model)[found.layer]
        return NonFiniteLossError(f"{start} {cause} {remedy}", step=step, layer=layer_name)


def error_of_epoch(fit: FitState, kind: str, loss: float) -> NonFiniteLossError:
    """Make the error for an epoch's mean loss, in "training" or in "validation"."""
    model = fit.model
    start = f"The {kind} loss is {loss} in epoch {len(model.history)}."
    if kind == "validation" and (error := _error_of_last_step(fit, start)):
        return error
    remedy = _DIVERGED
    if kind == "training":
        remedy += " A single fit with device='cpu' names the step and the layer."
    return NonFiniteLossError(f"{start} {_remedy(fit, remedy)}")


@contextlib.contextmanager
def explaining_refused_values(fit: FitState) -> Iterator[None]:
    """Find the cause where a distribution refuses the NaN from spoiled weights."""
    try:
        yield
    except ValueError as error:
        model = fit.model
        if type(error) is not ValueError or _last_spoiled_layer(model, []) is None:
            raise
        start = f"The weights are not finite in epoch {len(model.history)}."
        if not model.progress.step or (explained := _error_of_last_step(fit, start)) is None:
            raise
        raise explained from error


def check_weights(fit: FitState) -> None:
    """Refuse weights that the last step broke."""
    parameters = (p for module in fit.model.modules.values() for p in module.parameters())
    if any(parameter.detach().sum().isnan() for parameter in parameters):
        start = "The last step made the weights NaN."
        raise _error_of_last_step(fit, start) or NonFiniteLossError(f"{start} {_DIVERGED}")


def _error_of_last_step(fit: FitState, start: str) -> NonFiniteLossError | None:
    model = fit.model
    trace = _Trace(model)
    with ignoring_errors():
        batch = next(in_order(fit.source, fit.batching.size, model.runtime.place))
        trace.run(fit, fit.host.steps.compute_loss, batch)
    layer = _last_spoiled_layer(model, trace.order)
    if layer is None:
        return None
    return _gradient_error(fit, start, model.progress.step, layer, _has_huge_weights(model))


def _gradient_error(
    fit: FitState, start: str, step: int, layer: nn.Module, has_diverged: bool
) -> NonFiniteLossError:
    cause = (
        f"Going backwards in step {step}, the first gradient that was not finite is that of "
        f"{_describe(fit.model, layer)}."
    )
    remedy = _remedy(fit, _DIVERGED if has_diverged else _NO_DERIVATIVE)
    return NonFiniteLossError(
        f"{start} {cause} {remedy}", step=step, layer=_names(fit.model)[layer]
    )


# The evidence


class _Finding(NamedTuple):
    function: str
    layer: nn.Module | None  # the innermost that was running


class _Trace:
    """Runs a batch, and notes the order of the layers and the first values that are not finite."""

    def __init__(self, model: Model) -> None:
        self.layers = [x for x in _names(model) if not isinstance(x, torch.jit.ScriptModule)]
        self.order: list[nn.Module] = []  # in which the layers returned
        self.nan: _Finding | None = None
        self.infinity: _Finding | None = None  # which a mask may hold on purpose
        self._running: list[nn.Module] = []

    def run(self, fit: FitState, loss_fn: LossFunction, batch: Batch) -> None:
        model = fit.model
        restoring = preserved_state(model.modules.values(), model.runtime.device, fit.host.steps)
        with ignoring_errors(), contextlib.ExitStack() as hooks:
            for layer in self.layers:
                hooks.enter_context(layer.register_forward_pre_hook(self._enter))
                hooks.enter_context(layer.register_forward_hook(self._leave))
            batch = map_tensors(torch.clone, batch)
            with restoring, model.runtime.autocast(), WatchCalls(self._note):
                loss_fn(batch)

    def _enter(self, layer: nn.Module, inputs: Nested) -> None:
        self._running.append(layer)

    def _leave(self, layer: nn.Module, inputs: Nested, output: Nested) -> None:
        self.order.append(self._running.pop())

    def _note(self, seen: Call) -> None:
        if self.nan or seen.name.startswith(("empty", "new_empty", "__get")):
            return
        finding = _Finding(seen.name.strip("_"), self._running[-1] if self._running else None)
        for result in tensors_in(seen.result):
            if result.is_floating_point() and result.layout is torch.strided:
                if result.isnan().any():
                    self.nan = finding
                elif self.infinity is None and result.isinf().any():
                    self.infinity = finding


def _names(model: Model) -> dict[nn.Module, str]:
    """Name the trained layers as `param_groups` does."""
    names: dict[nn.Module, str] = {}
    for component, module in model.trained_by().items():
        for name, layer in module.named_modules(prefix="" if component == "module" else component):
            names.setdefault(layer, name or component)
    return names


def _describe(model: Model, layer: nn.Module) -> str:
    return f"the layer {_names(model)[layer]!r} ({type(layer).__name__})"


def _last_spoiled_layer(
    model: Model, order: list[nn.Module], *, in_gradients: bool = False
) -> nn.Module | None:
    """A gradient that is not finite spreads towards the input, so the last such layer is first."""
    # A parent may use a layer's weights without calling it.
    layers = [*(layer for layer in _names(model) if layer not in order), *order]
    for layer in reversed(layers):
        weights = [x for x in layer.parameters(recurse=False) if x.is_floating_point()]
        values = [x.grad for x in weights if x.grad is not None] if in_gradients else weights
        if not all(each.to_dense().isfinite().all() for each in values):
            return layer
    return None


def _has_huge_weights(model: Model) -> bool:
    weights = (p for module in model.trained_by().values() for p in module.parameters())
    return any((weight.abs() > _HUGE).any() for weight in weights if weight.is_floating_point())


def _remedy(fit: FitState, usual: str) -> str:
    """Name the NaN in the data as the cause of a NaN in training; if there is none, the `usual`."""
    if not fit.model.config.allow_nan:
        return usual
    for source in fit.sources():
        batches = in_order(source, fit.batching.size, lambda batch: batch)
        limit = _MOST_BATCHES if isinstance(source.inputs, Stream) else None
        with ignoring_errors():
            for batch in itertools.islice(batches, limit):
                if _has_nan(batch.X):
                    return (
                        "With allow_nan=True, NaN in X reached the module, which must replace it "
                        "before its first layer; the built-in MLP does not. Impute it, as with "
                        "SimpleImputer, or use a module that calls torch.nan_to_num."
                    )
                if _has_nan(batch.y):
                    return (
                        "With allow_nan=True, NaN in y reached the loss. Drop those rows, or use "
                        "a criterion that selects the known targets before it computes with them."
                    )
    return usual


def _has_nan(data: Nested) -> bool:
    return any(isinstance(x, torch.Tensor) and bool(x.isnan().any()) for x in leaves(data))
