"""Convolutions in channels-last layout, which a CPU runs faster, unseen by the user's code."""

from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from netwrap._data.inputs import Stream
from netwrap._model.inference import call, first_batch
from netwrap._model.snapshot import ignoring_errors, preserved_state
from netwrap._training.state import FitState
from netwrap._utils.nested import leaves

_SMALLEST = 2**12  # numbers in a row of a convolution's output, from which the layout gains
# These give the same values in any layout, draw no random numbers, and make no views.
_ANY_LAYOUT = {
    *(F.conv2d, F.batch_norm, F.max_pool2d, F.avg_pool2d, F.adaptive_avg_pool2d),
    *(F.relu, F.relu6, F.leaky_relu, F.elu, F.gelu, F.silu, F.hardtanh, F.hardswish),
    *(torch.relu, torch.relu_, torch.sigmoid, torch.tanh, torch.add, torch.mul),
    *(Tensor.relu, Tensor.relu_, Tensor.add, Tensor.add_, Tensor.mul),
    *(F.interpolate, torch.cat, Tensor.size, Tensor.dim),
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
}


class ChannelsLast(TorchFunctionMode):
    """Gives a convolution its input channels-last, and keeps that layout through known functions.

    Any other function, such as `view` or dropout, finds its tensors contiguous again.
    """

    def __init__(self) -> None:
        super().__init__()
        self.is_used = False
        self._changed = WeakIdKeyDictionary()

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func not in _ANY_LAYOUT:
            self.restore(leaves((args, kwargs)))
            return func(*args, **kwargs)
        converts = func is F.conv2d and self._gains(*args)
        if converts:
            self.is_used = True
            args = (args[0].to(memory_format=torch.channels_last), *args[1:])
        result = func(*args, **kwargs)
        is_new = type(result) is Tensor and not any(result is each for each in args)
        if is_new and (converts or any(map(self._is_changed, leaves((args, kwargs))))):
            self._changed[result] = None
        return result

    def restore(self, values: list[object] | None = None) -> None:
        """Make tensors contiguous in place; by default all that someone still holds."""
        for tensor in filter(self._is_changed, list(self._changed) if values is None else values):
            del self._changed[tensor]
            tensor.data = tensor.data.contiguous()
            if values is not None and tensor.grad_fn is not None:  # mixed layouts are slow
                tensor.grad_fn.register_prehook(_channels_last)

    def _is_changed(self, value: object) -> TypeGuard[Tensor]:
        return type(value) is Tensor and value in self._changed

    def _gains(self, images: object = None, weight: object = None, *_: object) -> bool:
        if type(images) is not Tensor or images.ndim != 4 or not isinstance(weight, Tensor):
            return False
        # A layout that the user chose stays.
        is_usual = weight.is_contiguous() and (images.is_contiguous() or self._is_changed(images))
        size = len(weight) * images.shape[2] * images.shape[3]
        return is_usual and images.dtype == torch.float32 and size >= _SMALLEST


def _channels_last(grads: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    converted = []
    for grad in grads:
        if grad is not None and grad.ndim == 4:
            grad = grad.contiguous(memory_format=torch.channels_last)
        converted.append(grad)
    return tuple(converted)


def channels_last_for(fit: FitState) -> ChannelsLast | None:
    """Return the mode if the module trains in it, by a dry run on a few rows that times nothing."""
    model = fit.model
    runtime = model.runtime
    is_plain = runtime.device.type == "cpu" and not runtime.mixed_dtype and not model.config.compile
    may_be_images = len(model.schema.row_shape or ()) >= 2
    if not (is_plain and may_be_images and len(model.optimizers) == 1):
        return None
    if isinstance(fit.whole.inputs, Stream) and fit.first is None:
        return None  # a look at its rows would take them from the fit
    mode = ChannelsLast()
    module = model.components["module"]
    with ignoring_errors(), preserved_state([module], runtime.device), model.evaluating():
        batch = runtime.place(first_batch(fit.whole, 2, fit.first))
        with model.as_in_a_step(), torch.enable_grad():
            with mode:
                outputs = leaves(call(module, batch.X))
            sums = [x.sum() for x in outputs if getattr(x, "requires_grad", False)]
            # A backward pass of the user's own may not take the layout.
            trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
            torch.autograd.grad(sums, trained, allow_unused=True)
        return mode if mode.is_used else None
    return None
