"""Convolutions in channels-last layout, which a CPU runs faster, unseen by the user's code."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from netwrap._kernels import one_axis
from netwrap._kernels.conditions import are_ordinary
from netwrap._kernels.dropout import is_replaced
from netwrap._utils.nested import leaves, map_leaves

# Numbers in a row of a convolution's output, from which the layout is used.
_SMALLEST = 2**8
_SMALLEST_WITH_TORCHS_KERNELS = 2**12
# These give the same values in any layout, draw no random numbers, and make no views.
_ANY_LAYOUT = {
    *(F.conv2d, F.batch_norm, F.max_pool2d, F.avg_pool2d, F.adaptive_avg_pool2d),
    *(F.relu, F.relu6, F.leaky_relu, F.elu, F.gelu, F.silu, F.hardtanh, F.hardswish),
    *(torch.relu, torch.relu_, torch.sigmoid, torch.tanh, torch.add, torch.mul),
    *(Tensor.relu, Tensor.relu_, Tensor.add, Tensor.mul),
    *(F.interpolate, torch.cat, Tensor.size, Tensor.dim),
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
}


class ChannelsLast(TorchFunctionMode):
    """Gives a convolution its input channels-last, and keeps that layout through known functions.

    Any other function, such as `view`, finds its tensors contiguous again. With `cheaper_kernels`,
    which says that their mode is on too, it also takes small images, sequences and dropout.
    """

    def __init__(self, *, cheaper_kernels: bool) -> None:
        super().__init__()
        self.is_used = False
        self._cheaper_kernels = cheaper_kernels
        self._changed = WeakIdKeyDictionary()

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        converts = func in (F.conv1d, F.conv2d) and self._gains(func, *args)
        as_images = func in one_axis.AS_IMAGES and (converts or self._is_changed_sequence(*args))
        changed = list(filter(self._is_changed, leaves((args, kwargs))))
        if not (converts or changed):
            return func(*args, **kwargs)
        if not (as_images or self._keeps_layout(func, args, kwargs)):
            for tensor in changed:
                self._hand_over(tensor)
            return func(*args, **kwargs)

        self.is_used = True
        args, kwargs = map_leaves(self._with_usual_gradient, (tuple(args), kwargs))
        if as_images:
            func = one_axis.AS_IMAGES[func]
        elif converts:
            args = (args[0].to(memory_format=torch.channels_last), *args[1:])
        result = func(*args, **kwargs)
        if type(result) is Tensor and not any(result is each for each in args):
            self._changed[result] = None
        return result

    def restore(self) -> None:
        """Make all tensors that someone still holds contiguous, after the backward pass."""
        for tensor in list(self._changed):
            tensor.data = tensor.data.contiguous()
        self._changed.clear()

    def _hand_over(self, tensor: Tensor) -> None:
        """Make a tensor contiguous in place, for a function that may rely on that."""
        if tensor not in self._changed:  # it is passed twice
            return
        del self._changed[tensor]
        tensor.data = tensor.data.contiguous()
        if tensor.grad_fn is not None:  # mixed layouts are slow
            tensor.grad_fn.register_prehook(_channels_last)

    def _with_usual_gradient(self, value: Any) -> Any:
        """Keep a channels-last gradient from a weight, or from an input of the usual layout.

        Users call `view` on gradients. And torch's BatchNorm gives wrong results for a contiguous
        input with such a gradient, if an axis has length one.
        """
        if not isinstance(value, Tensor) or self._is_changed(value):
            return value
        if value.ndim < 3 or not (value.requires_grad and torch.is_grad_enabled()):
            return value
        alias = value.view_as(value)
        assert alias.grad_fn is not None
        alias.grad_fn.register_prehook(_contiguous)
        return alias

    def _keeps_layout(self, func: object, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        if func is Tensor.add_:
            return self._is_changed(args[0])  # else the result is a tensor of the user's layout
        if func is F.dropout:  # only netwrap's own masks do not depend on the layout
            return self._cheaper_kernels and is_replaced(*args, **kwargs)
        return func in _ANY_LAYOUT

    def _is_changed(self, value: object) -> TypeGuard[Tensor]:
        return type(value) is Tensor and value in self._changed

    def _is_changed_sequence(self, first: object = None, *_: object) -> bool:
        return self._is_changed(first) and first.ndim == 3

    def _gains(self, func: object, x: object = None, weight: object = None, *_: object) -> bool:
        if type(x) is not Tensor or not isinstance(weight, Tensor) or x.dtype != torch.float32:
            return False
        if not weight.is_contiguous():  # a layout that the user chose stays
            return False
        # For one row, torch cannot tell the layouts apart by their strides, and mixes them up.
        if not are_ordinary(x, weight) or len(x) < 2:
            return False
        size = len(weight) * math.prod(x.shape[2:])
        if func is F.conv1d:  # its result is contiguous, whatever its input is
            return self._cheaper_kernels and x.ndim == 3 and size >= _SMALLEST
        smallest = _SMALLEST if self._cheaper_kernels else _SMALLEST_WITH_TORCHS_KERNELS
        return x.ndim == 4 and (x.is_contiguous() or self._is_changed(x)) and size >= smallest


def _channels_last(grads: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    converted = []
    for grad in grads:
        if grad is not None and grad.ndim == 4:
            grad = grad.contiguous(memory_format=torch.channels_last)
        elif grad is not None and grad.ndim == 3:
            grad = grad.mT.contiguous().mT
        converted.append(grad)
    return tuple(converted)


def _contiguous(grads: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return tuple(None if grad is None else grad.contiguous() for grad in grads)
