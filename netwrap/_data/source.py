"""Inputs joined with their targets and weights."""

import copy
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Protocol, Self

import numpy as np
import torch

from netwrap._data.batch import Batch
from netwrap._data.columns import check_finite, is_dense, put_on, take, to_numpy
from netwrap._data.inputs import Arrays, Inputs, Items, Stream
from netwrap._data.rows import same_count
from netwrap._data.samplers import SamplerEpochs
from netwrap._utils.nested import leaves, map_leaves


class Encoder(Protocol):
    """What a source needs of a task."""

    def encode(self, y: Any) -> Any: ...

    def class_weights(self, encoded: Any) -> np.ndarray | None: ...

    def counted_rows(self, y: Any) -> np.ndarray | None: ...

    def without_padding(self, X: Mapping[str, Any], y: Any) -> Any: ...


class Source:
    """The rows of one fit, validation or prediction.

    `y` and `weight` are columns aligned with `inputs`. Where `y` is `None`, a dataset's own
    targets are encoded batch by batch; without an `encoder` they are dropped.
    """

    weighs_classes = True

    def __init__(
        self,
        inputs: Inputs,
        encoder: Encoder | None = None,
        y: Any = None,
        sample_weight: np.ndarray | None = None,
    ) -> None:
        self.inputs, self.encoder = inputs, encoder
        self.raw_y, self.sample_weight = y, sample_weight
        self.y = None if y is None or encoder is None else encoder.encode(y)
        self.weight = self._weigh(self.y, sample_weight)
        self.scanned_y: Any = None  # a dataset's encoded targets, if a pass has read them all
        self.loaders: dict[Any, Any] = {}  # whose workers persist between passes
        self.sampler_epochs = SamplerEpochs()
        self.scanned: tuple[Any, np.ndarray | None] = (None, None)  # as read, with their weights
        self._rows: np.ndarray | None = None
        self._grown_from: int | None = None
        self._check_aligned()
        self.leave_out_ignored(y)

    def leave_out_ignored(self, y: Any) -> None:
        """Drop the rows whose label in `y` is ignored. In a stream, they get the weight 0."""
        if y is None or self.encoder is None or isinstance(self.inputs, Stream):
            return
        if (is_counted := self.encoder.counted_rows(y)) is not None:
            self._rows = np.flatnonzero(is_counted)

    def encode_again(self) -> None:
        """Follow a change of the targets' scale or of the class weights."""
        if self.encoder is None:
            return
        if self.raw_y is not None:
            self.y = self.encoder.encode(self.raw_y)
            self.weight = self._weigh(self.y, self.sample_weight)
        elif self.scanned[0] is not None:
            self.scanned_y = self.encoder.encode(self.scanned[0])

    @property
    def all_y(self) -> Any:
        """The encoded targets of all rows of `inputs`, if they are known."""
        return self.scanned_y if self.y is None else self.y

    def subset(self, rows: np.ndarray, *, grows: bool = False) -> Self:
        """Keep some rows, without copying them; with `grows`, also those a dataset gains."""
        part = copy.copy(self)
        part._rows, part._grown_from = rows, self.n_all() if grows else None
        part.loaders = {}
        return part

    def close(self) -> None:
        """End the workers that persist between passes, and leave the samplers as they came."""
        self.sampler_epochs.restore()
        self.loaders.clear()
        if isinstance(self.inputs, Stream):
            self.inputs.close()

    def without_class_weights(self) -> Self:
        """Leave class weights out of the batches of a dataset that yields its own targets."""
        twin = copy.copy(self)
        twin.weighs_classes = False
        return twin

    def resident(self, device: torch.device, room: int) -> Self:
        """Keep the columns on `device` if they are dense and take at most `room` bytes."""
        inputs = self.inputs
        if not isinstance(inputs, Arrays) or inputs.collate or inputs.reader.worker_options:
            return self
        columns = (inputs.columns, self.y, self.weight)
        if not all(
            isinstance(x, np.ndarray | torch.Tensor) and is_dense(x) for x in leaves(columns)
        ):
            return self
        if inputs.on_disk or sum(x.nbytes for x in leaves(columns)) > room:
            return self
        twin, inputs = copy.copy(self), copy.copy(inputs)
        dtype = inputs.reader.dtype
        moved = map_leaves(lambda x: None if x is None else put_on(device, x, dtype), columns)
        twin.inputs, (inputs.columns, twin.y, twin.weight) = inputs, moved
        return twin

    def on_columns_of(self, other: "Source") -> Self:
        """Read these rows from `other`, a resident twin of the source that both were split from."""
        twin = copy.copy(self)
        twin.inputs, twin.y, twin.weight = other.inputs, other.y, other.weight
        return twin

    def rows(self) -> np.ndarray:
        """List the positions in `inputs` that belong to this source now."""
        n_all = self.n_all()
        if self._rows is None:
            return np.arange(n_all)
        if self._grown_from is None or self._grown_from == n_all:
            return self._rows
        return np.concatenate([self._rows[self._rows < n_all], np.arange(self._grown_from, n_all)])

    @property
    def row_size(self) -> int | None:
        """The numbers in a row; `None` if batches cannot be cut from a larger block."""
        size = getattr(self.inputs, "row_size", None)
        if not all(map(is_dense, leaves(self.y))):
            return None
        return size and size + sum(math.prod(column.shape[1:]) for column in leaves(self.y))

    def take(self, rows: np.ndarray) -> Batch:
        """Copy the rows at these positions in `inputs` into a batch."""
        assert not isinstance(self.inputs, Stream)
        batch = self.inputs.take(rows)
        if self.y is None:
            batch = self.encode(batch)
        else:
            y = self._without_padding(batch.X, self.take_from(self.y, rows))
            batch = Batch(batch.X, y, batch.weight, batch.n_rows)
        if self.weight is None:
            return batch
        weight = self.take_from(self.weight, rows)
        if batch.weight is not None:
            weight *= batch.weight
        return dataclasses.replace(batch, weight=weight)

    def encode(self, batch: Batch) -> Batch:
        """Encode the targets and weights that came with a dataset's batch."""
        if self.encoder is None:
            return Batch(batch.X, None, None, batch.n_rows)
        y = None if batch.y is None else self.encoder.encode(batch.y)
        weight = as_weights(batch.weight, all_zero_ok=True)
        if y is not None and (is_counted := self.encoder.counted_rows(batch.y)) is not None:
            weight = is_counted * (1.0 if weight is None else weight)
        weight = self.take_from(self._weigh(y, weight), slice(None))
        y = self._without_padding(batch.X, self.take_from(y, slice(None)))
        return Batch(batch.X, y, weight, batch.n_rows)

    def _without_padding(self, X: Any, y: Any) -> Any:
        if self.encoder is None or not isinstance(X, Mapping):
            return y
        return self.encoder.without_padding(X, y)

    def take_from(self, columns: Any, rows: np.ndarray | slice) -> Any:
        """Copy rows of nested columns into tensors."""
        dtype = self.inputs.reader.dtype
        return map_leaves(lambda x: None if x is None else take(x, rows, dtype), columns)

    def _weigh(self, y: Any, weight: np.ndarray | None) -> np.ndarray | None:
        for column in leaves(y):
            check_finite(column, "y", self.inputs.reader.dtype, self.inputs.reader.allow_nan)
        if y is None or self.encoder is None or not self.weighs_classes:
            return weight
        by_class = self.encoder.class_weights(y)
        if by_class is None or weight is None:
            return weight if by_class is None else by_class
        return by_class * weight

    def n_all(self) -> int:
        """Count the rows of `inputs`, also those that are not this source's."""
        assert not isinstance(self.inputs, Stream)
        if isinstance(self.inputs, Items):
            self._check_aligned()
        return len(self.inputs)

    def _check_aligned(self) -> None:
        if self.y is not None or self.weight is not None:
            check_aligned(self.inputs, self.y, self.weight)


def check_aligned(inputs: Inputs, y: Any, weight: np.ndarray | None) -> None:
    """Refuse targets or weights that do not have one entry per row of `inputs`."""
    counts = [column.shape[0] for column in leaves((y, weight))]
    if not isinstance(inputs, Stream):
        same_count([len(inputs), *counts], "X, y and sample_weight")
    elif counts:
        raise ValueError(
            f"A {type(inputs.original).__name__} must yield its own targets and weights, as "
            "(x, y) or (x, y, weight); they cannot be passed beside it."
        )


def as_weights(weight: Any, *, all_zero_ok: bool = False) -> np.ndarray | None:
    """Check sample weights."""
    if weight is None:
        return None
    array = to_numpy(weight).astype(np.float64, copy=False)
    if array.ndim != 1:
        raise ValueError(f"sample_weight must have one number per row, got shape {array.shape}.")
    check_finite(array, "sample_weight", torch.float32 if all_zero_ok else torch.float64)
    if (array < 0).any():
        raise ValueError("Negative values in sample_weight: weights must be 0 or more.")
    if not all_zero_ok and not array.any():
        raise ValueError("Sample weights must contain at least one non-zero number.")
    # Only their ratios count, and single precision must hold their sums.
    return array if all_zero_ok or 1e-9 < array.max() < 1e18 else array / array.max()
