"""Softmax over a short last axis.

torch vectorizes along the last axis, and has a slow loop for one that fills no vector. With that
axis first, it vectorizes across the rows instead.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from netwrap._kernels.conditions import is_replaceable

VECTOR_LENGTH = 16  # floats in the widest vectors
_FEWEST_ELEMENTS = 2**11  # that repay moving the axis and back


def _with_axis_first(
    function: Callable[[Tensor, int], Tensor],
    input: Tensor,
    dim: int | None = None,
    *others: object,
    _stacklevel: object = None,
    dtype: torch.dtype | None = None,
) -> Tensor | None:
    if others or not _has_short_rows(input) or dim not in (-1, input.ndim - 1):
        return None
    if dtype not in (None, input.dtype) or not is_replaceable(input):
        return None
    return function(input.movedim(-1, 0), 0).movedim(0, -1).contiguous()


softmax = functools.partial(_with_axis_first, torch.softmax)
log_softmax = functools.partial(_with_axis_first, torch.log_softmax)


def cross_entropy(
    input: Tensor, target: Tensor, label_smoothing: float = 0.0, **options: object
) -> Tensor | None:
    """Replace `F.cross_entropy`, for one label a row."""
    if label_smoothing or input.ndim != 2 or target.ndim != 1:
        return None
    log_probabilities = log_softmax(input, 1)
    if log_probabilities is None:
        return None
    return F.nll_loss(log_probabilities, target, **options)  # type: ignore[arg-type]


def _has_short_rows(x: object) -> bool:
    if not isinstance(x, Tensor) or x.is_nested:
        return False
    return x.numel() >= _FEWEST_ELEMENTS and x.shape[-1] < VECTOR_LENGTH
