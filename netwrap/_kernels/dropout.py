"""Dropout from 16-bit random integers. torch spends 64 bits and a slow loop on each element."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from netwrap._kernels.conditions import is_replaceable

FEWEST_ELEMENTS = 2**12  # below, torch's one kernel is as fast as these several
_LEVELS = 2**16
_PER_DRAW = 4  # integers of 16 bits in one of 64


def dropout(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor | None:
    """Replace `F.dropout`."""
    if not is_replaced(input, p, training):
        return None
    factors = factors_like(input, p)
    return input.mul_(factors) if inplace else input * factors


def is_replaced(
    input: object, p: object = 0.5, training: bool = True, inplace: bool = False
) -> bool:
    """Tell whether `dropout` takes a call."""
    if not (training and isinstance(p, float) and 0 < p < 1 and isinstance(input, Tensor)):
        return False
    return input.numel() >= FEWEST_ELEMENTS and is_replaceable(input)


def factors_like(x: Tensor, p: float) -> Tensor:
    """Draw what dropout multiplies `x` by: 0, or 1 / (1 - p).

    The draws follow the order of the axes, so that the layout of `x` changes no result.
    """
    if has_torch_function((x,)):  # a pack draws for each of its members
        return handle_torch_function(factors_like, (x,), x, p)
    factors = torch.empty_like(x).copy_(draw_levels(x.shape))
    return factors.ge_(lowest_kept_level(p)).mul_(1 / (1 - p))


def draw_levels(shape: Sequence[int], generator: torch.Generator | None = None) -> Tensor:
    """Draw uniform 16-bit integers, by default from torch's global generator."""
    count = math.prod(shape)
    draws = torch.empty(math.ceil(count / _PER_DRAW), dtype=torch.int64, device="cpu")
    draws.random_(torch.iinfo(torch.int64).min, None, generator=generator)
    return draws.view(torch.int16)[:count].view(*shape)


def lowest_kept_level(p: float) -> int:
    """Return the level below which an element is dropped. The rate is exact to 1 in 65,536."""
    n_dropped = min(max(round(p * _LEVELS), 1), _LEVELS - 1)
    return torch.iinfo(torch.int16).min + n_dropped
