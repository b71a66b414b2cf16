"""Rows that a callback adds to those that `fit` got."""

import math
from collections.abc import Iterator

import numpy as np
import torch

from netwrap._checks.catalog import refuse
from netwrap._data.batches import in_order
from netwrap._data.inputs import Stream
from netwrap._data.source import Joined, Source
from netwrap._model.model import Model
from netwrap._model.validation import Validation
from netwrap._utils.nested import leaves
from netwrap._utils.types import UserData

_LARGEST_RATIO = 4  # between the sizes of the values in the fit's own rows and in those added
_SAMPLE_SIZE = 2**18  # numbers
_ROWS_READ_AT_ONCE = 256


class ExtraRows:
    """`X`, read once, beside the fit's `own` training rows."""

    def __init__(
        self, model: Model, own: Source, validation: Validation | None, X: UserData, name: str
    ) -> None:
        if isinstance(own.inputs, Stream):
            raise ValueError("One cannot add rows to a stream or DataLoader. Pass a Dataset as X.")
        for option in ("sampler", "batch_sampler"):
            if model.reader.loader.get(option) is not None:
                raise ValueError(
                    f"loader__{option} draws from X alone, so further rows would never be used. "
                    "Drop it; class_weight can balance the classes."
                )
        self.X = X
        self.own = own
        self.task = model.task
        self.inputs = model.reader.read(X)
        if isinstance(self.inputs, Stream) or not len(self.inputs):
            raise ValueError(f"{name} needs rows to index: at least one, and not in a stream.")
        # One batch of both kinds shows now what would otherwise fail in a late epoch.
        added = Source(self.inputs)
        one_of_each = np.array([own.rows()[0], ~0])  # `Joined` numbers the added rows ~0, ~1, ...
        Joined(Source(own.inputs), added).take(one_of_each)
        _check_scale(model, own, added, name)
        self._held_out = _copies(validation.source, added) if validation else []

    def joined(self, y: UserData, rows: UserData) -> tuple[Source, np.ndarray]:
        """Return all training rows, and those of `X` that are among them."""
        everything = Source(self.inputs).rows()
        wanted = everything if rows is None else everything[rows]
        used = np.setdiff1d(wanted, self._held_out)
        if not len(used):
            return self.own, used
        weight = None
        if self.own.sample_weight is not None:
            # The mean, so that the scale of sample_weight has no effect, as everywhere else.
            weight = self.own.sample_weight[self.own.rows()].mean().repeat(len(everything))
        added = Source(self.inputs, self.task, y, weight).subset(used)
        return Joined(self.own, added), used


def _check_scale(model: Model, own: Source, added: Source, name: str) -> None:
    """Refuse added rows that have missed the scaling of the others, if both are plain arrays."""
    if not (own.row_size and added.row_size):
        return
    usual = _typical_size(own)
    found = _typical_size(added)
    if 0 < _LARGEST_RATIO * min(usual, found) < max(usual, found):
        refuse(
            model.config.params,
            "extra_rows_scale",
            f"The values of X have a typical size of {usual:.3g}, and those of {name} "
            f"{found:.3g}. Transform {name} as X is: a Pipeline does not do that.",
        )


def _typical_size(source: Source) -> float:
    """Return the median of the rows' mean absolute values, which outliers do not move."""
    rows = source.rows()
    stride = math.ceil(len(rows) * (source.row_size or 1) / _SAMPLE_SIZE)
    sample = source.take(rows[::stride])
    values = torch.cat([x.cpu().double().reshape(sample.n_rows, -1) for x in leaves(sample.X)], 1)
    return float(values.abs().nanmean(1).nanmedian())


def _copies(valid: Source, added: Source) -> list[int]:
    """List the rows of `added` that are also in `valid`, if both are plain arrays."""
    if not (valid.row_size and added.row_size):
        return []
    held_out = set(_fingerprints(valid))
    return [row for row, each in enumerate(_fingerprints(added)) if each in held_out]


def _fingerprints(source: Source) -> Iterator[int]:
    for batch in in_order(source, _ROWS_READ_AT_ONCE, lambda batch: batch):
        fields = [x.cpu().double().numpy() for x in leaves(batch.X)]
        for row in zip(*fields, strict=True):
            yield sum(hash(field.tobytes()) for field in row)  # a dict's order does not count
