"""Layers for sequences, run on images of height one, as only those have channels-last kernels."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional as F

Size: TypeAlias = int | Sequence[int]


def _conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    pad = padding if isinstance(padding, str) else _pair(0, padding)
    images = _as_images(input).contiguous(memory_format=torch.channels_last)
    filters = weight.unsqueeze(2)
    result = F.conv2d(images, filters, bias, _pair(1, stride), pad, _pair(1, dilation), groups)
    return _as_sequences(result)


def _max_pool1d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,  # with it, torch calls another function
) -> Tensor:
    sizes = (_pair(1, kernel_size), _pair(1, stride or kernel_size))
    result = F.max_pool2d(
        _as_images(input), *sizes, _pair(0, padding), _pair(1, dilation), ceil_mode
    )
    return _as_sequences(result)


def _batch_norm(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return _as_sequences(F.batch_norm(_as_images(input), *args, **kwargs))


def _pair(height: int, width: Size) -> list[int]:
    return [height, *width] if isinstance(width, Sequence) else [height, width]


def _as_images(sequences: Tensor) -> Tensor:
    return sequences.unsqueeze(2)


def _as_sequences(images: Tensor) -> Tensor:
    """Drop the height of a fresh result. To autograd that is no view, so it may get new memory."""
    n_rows, n_channels, _, length = images.shape
    return torch.ops.aten._unsafe_view(images, [n_rows, n_channels, length])


AS_IMAGES: dict[object, Callable[..., Tensor]] = {
    F.conv1d: _conv1d,
    F.max_pool1d: _max_pool1d,
    F.batch_norm: _batch_norm,
}
