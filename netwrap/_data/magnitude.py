"""Noticing rows that have missed the scaling that the training rows went through."""

import math
from typing import Any

import numpy as np
import torch

from netwrap._data.source import Source
from netwrap._utils.errors import warn
from netwrap._utils.nested import leaves

_SUSPECT_RATIO = 4
_SAMPLE_SIZE = 2**18  # numbers


def warn_of_other_scale(train: Source, other: Source, name: str, advice: str) -> None:
    """Warn if the values of two sets of arrays differ severalfold in size."""
    if not (train.row_size and other.row_size):
        return
    sizes = _magnitude(train), _magnitude(other)
    if max(sizes) > _SUSPECT_RATIO * min(sizes):
        warn(
            f"The values of X have a mean size of {sizes[0]:.3g}, and those of {name} "
            f"{sizes[1]:.3g}. Transform {name} as X is: {advice}."
        )


def warn_of_other_targets(train: Source, valid: Source) -> None:
    """Warn if most targets of `valid` are several times the training targets' range away."""
    pair: list[Any] = [train.y, valid.y]
    if not all(isinstance(y, np.ndarray) and y.dtype.kind == "f" and y.size > 20 for y in pair):
        return
    known, other = (y[:: math.ceil(y.size / _SAMPLE_SIZE)] for y in pair)
    if 0 < _SUSPECT_RATIO * np.ptp(known) < np.median(np.abs(other - known.mean())):
        warn(
            "y_val lies far outside the range of y. Transform y_val as y is: a "
            "TransformedTargetRegressor does not, so use valid_split inside one."
        )


def _magnitude(source: Source) -> float:
    rows = source.rows()
    sample = source.take(rows[:: math.ceil(len(rows) * (source.row_size or 1) / _SAMPLE_SIZE)]).X
    values = torch.cat([x.cpu().double().flatten() for x in leaves(sample)])
    return float(values.abs().nan_to_num(math.nan, math.nan).nanmean())
