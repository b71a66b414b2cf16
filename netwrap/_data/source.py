"""Inputs joined with their targets and weights."""

import copy
import dataclasses
import math
from collections.abc import Hashable, Mapping
from typing import Protocol, Self

import numpy as np
import torch

from netwrap._data.arguments import as_weights, checked_groups
from netwrap._data.batch import Batch
from netwrap._data.columns import check_finite, is_dense, put_on, take
from netwrap._data.inputs import Arrays, Inputs, Items, Stream
from netwrap._data.loaders import Loader, SamplerEpochs
from netwrap._data.rows import same_count
from netwrap._utils.nested import leaves, map_leaves
from netwrap._utils.types import Nested, UserData


class Encoder(Protocol):
    """What a source needs of a task."""

    def encode(self, y: UserData) -> Nested: ...

    def class_weights(self, encoded: Nested) -> np.ndarray | None: ...

    def counted_rows(self, y: UserData) -> np.ndarray | None: ...

    def without_padding(self, X: Mapping[str, Nested], y: Nested) -> Nested: ...


class Source:
    """The rows of one fit, validation or prediction.

    `y` and `weight` are columns aligned with `inputs`. Where `y` is `None`, the targets that a
    dataset yields are encoded batch by batch; without an `encoder` they are dropped.
    """

    def __init__(
        self,
        inputs: Inputs,
        encoder: Encoder | None = None,
        y: UserData = None,
        sample_weight: np.ndarray | None = None,
    ) -> None:
        self.inputs = inputs
        self.encoder = encoder
        self.raw_y = y
        self.sample_weight = sample_weight
        self.weighs_classes = True
        self.y: Nested = None if y is None or encoder is None else encoder.encode(y)
        self.weight = self._weigh(self.y, sample_weight)  # sample weights times class weights

        # If a pass has read all of a dataset's targets: as read, with their weights; and encoded.
        self.scanned: tuple[Nested, np.ndarray | None] = (None, None)
        self.scanned_y: Nested = None

        self.groups: np.ndarray | None = None  # each row's code, if a group shares a batch
        self.loaders: dict[Hashable, Loader] = {}  # whose workers persist between passes
        self.sampler_epochs = SamplerEpochs()
        self._rows: np.ndarray | None = None  # positions in `inputs`; `None` for all
        self._grown_from: int | None = None  # rows from this position on belong to it too
        self._check_aligned()
        self.leave_out_ignored(y)

    # Which rows it has

    def n_all(self) -> int:
        """Count the rows of `inputs`, also those that are not this source's."""
        assert not isinstance(self.inputs, Stream)
        if isinstance(self.inputs, Items):  # a dataset's length may have changed
            self._check_aligned()
        return len(self.inputs)

    def rows(self) -> np.ndarray:
        """List the positions in `inputs` that belong to this source at present."""
        n_all = self.n_all()
        if self._rows is None:
            return np.arange(n_all)
        if self._grown_from is None or self._grown_from == n_all:
            return self._rows
        remaining = self._rows[self._rows < n_all]
        gained = np.arange(self._grown_from, n_all)
        return np.concatenate([remaining, gained])

    def batch_by(self, groups: UserData) -> None:
        """Let the rows of each of the user's `groups` share a batch."""
        options = self.inputs.reader.loader
        has_sampler = any(options.get(name) is not None for name in ("sampler", "batch_sampler"))
        if isinstance(self.inputs, Stream) or has_sampler:
            raise ValueError(
                "batch_groups=True makes the batches, and so does a stream, a DataLoader or a "
                "sampler. Use only one of them."
            )
        _, self.groups = np.unique(checked_groups(groups, self.n_all()), return_inverse=True)

    def rows_by_group(self) -> list[np.ndarray]:
        """List this source's rows for each of its `groups`, in the order of their codes."""
        assert self.groups is not None
        rows = self.rows()
        rows = rows[np.argsort(self.groups[rows], kind="stable")]
        return np.split(rows, 1 + np.flatnonzero(np.diff(self.groups[rows])))

    def in_order_of_groups(self) -> Self:
        """List the rows as they are batched, so that scorers can pair them with their outputs."""
        return self if self.groups is None else self.subset(np.concatenate(self.rows_by_group()))

    def subset(self, rows: np.ndarray, *, grows: bool = False) -> Self:
        """Keep some rows, without copying them; with `grows`, also those a dataset gains."""
        part = copy.copy(self)
        part._rows = rows
        part._grown_from = self.n_all() if grows else None
        part.loaders = {}
        return part

    def leave_out_ignored(self, y: UserData) -> None:
        """Drop the rows whose label in `y` is ignored. In a stream, they get the weight 0."""
        if y is None or self.encoder is None or isinstance(self.inputs, Stream):
            return
        is_counted = self.encoder.counted_rows(y)
        if is_counted is not None:
            self._rows = np.flatnonzero(is_counted)

    def _check_aligned(self) -> None:
        if self.y is not None or self.weight is not None:
            check_aligned(self.inputs, self.y, self.weight)

    # Targets and weights

    @property
    def all_y(self) -> Nested:
        """The encoded targets of all rows of `inputs`, if they are known."""
        return self.scanned_y if self.y is None else self.y

    def encode_again(self) -> None:
        """Follow a change of the targets' scale or of the class weights."""
        if self.encoder is None:
            return
        scanned_y, _ = self.scanned
        if self.raw_y is not None:
            self.y = self.encoder.encode(self.raw_y)
            self.weight = self._weigh(self.y, self.sample_weight)
        elif scanned_y is not None:
            self.scanned_y = self.encoder.encode(scanned_y)

    def without_class_weights(self) -> Self:
        """Leave class weights out of the batches of a dataset that yields its targets."""
        unweighted = copy.copy(self)
        unweighted.weighs_classes = False
        return unweighted

    def _weigh(self, y: Nested, weight: np.ndarray | None) -> np.ndarray | None:
        """Check encoded targets, and multiply `weight` by the weights of their classes."""
        reader = self.inputs.reader
        for column in leaves(y):
            check_finite(column, "y", reader.dtype, reader.allow_nan)
        if y is None or self.encoder is None or not self.weighs_classes:
            return weight
        by_class = self.encoder.class_weights(y)
        if by_class is None:
            return weight
        return by_class if weight is None else by_class * weight

    # Batches

    @property
    def row_size(self) -> int | None:
        """The numbers in a row of dense arrays; `None` for other data."""
        input_size = getattr(self.inputs, "row_size", None)
        targets = leaves(self.y)
        if not all(map(is_dense, targets)):
            return None
        if not input_size:
            return input_size
        return input_size + sum(math.prod(column.shape[1:]) for column in targets)

    @property
    def block_row_size(self) -> int | None:
        """The numbers in a row; `None` if batches cannot be cut from a larger block."""
        if not isinstance(self.inputs, Items):
            return self.row_size
        columns = [*self.inputs.tensors, *leaves(self.y)]
        if not self.inputs.tensors or not all(map(is_dense, columns)):
            return None
        return sum(math.prod(column.shape[1:]) for column in columns)

    def take(self, rows: np.ndarray) -> Batch:
        """Copy the rows at these positions in `inputs` into a batch."""
        assert not isinstance(self.inputs, Stream)
        batch = self.inputs.take(rows)
        if self.y is None:
            batch = self.encode(batch)
        else:
            y = self._without_padding(batch.X, self.take_from(self.y, rows))
            batch = Batch(batch.X, y, batch.weight, batch.n_rows, index=batch.index)
        if self.groups is not None:
            batch = dataclasses.replace(batch, groups=torch.from_numpy(self.groups[rows]))
        if self.weight is None:
            return batch
        weight = self.take_from(self.weight, rows)
        if batch.weight is not None:  # a dataset has yielded weights too
            weight *= batch.weight
        return dataclasses.replace(batch, weight=weight)

    def take_from(self, columns: Nested, rows: np.ndarray | slice) -> Nested:
        """Copy rows of nested columns into tensors."""
        dtype = self.inputs.reader.dtype
        return map_leaves(lambda x: None if x is None else take(x, rows, dtype), columns)

    def encode(self, batch: Batch) -> Batch:
        """Encode the targets and weights that came with a dataset's batch."""
        if self.encoder is None:
            return Batch(batch.X, None, None, batch.n_rows)
        y = None if batch.y is None else self.encoder.encode(batch.y)
        weight = as_weights(batch.weight, all_zero_ok=True)
        is_counted = None if y is None else self.encoder.counted_rows(batch.y)
        if is_counted is not None:
            weight = is_counted * (1.0 if weight is None else weight)
        all_rows = slice(None)
        batch_weight = self.take_from(self._weigh(y, weight), all_rows)
        batch_y = self._without_padding(batch.X, self.take_from(y, all_rows))
        return Batch(batch.X, batch_y, batch_weight, batch.n_rows, index=batch.index)

    def _without_padding(self, X: Nested, y: Nested) -> Nested:
        if self.encoder is None or not isinstance(X, Mapping):  # only a dict has a mask
            return y
        return self.encoder.without_padding(X, y)

    # Devices and workers

    def resident(self, device: torch.device, room: int) -> Self:
        """Keep the columns on `device` if they are dense and take at most `room` bytes."""
        inputs = self.inputs
        if not isinstance(inputs, Arrays) or inputs.collate or inputs.reader.worker_options:
            return self
        columns = (inputs.columns, self.y, self.weight)
        flat = leaves(columns)
        if not all(isinstance(x, np.ndarray | torch.Tensor) and is_dense(x) for x in flat):
            return self
        if inputs.on_disk or sum(x.nbytes for x in flat) > room:
            return self
        dtype = inputs.reader.dtype
        X, y, weight = map_leaves(
            lambda x: None if x is None else put_on(device, x, dtype), columns
        )
        moved_inputs = copy.copy(inputs)
        moved_inputs.columns = X
        moved = copy.copy(self)
        moved.inputs = moved_inputs
        moved.y = y
        moved.weight = weight
        return moved

    def on_columns_of(self, other: "Source") -> Self:
        """Read these rows from `other`, a resident copy of the source that both were split from."""
        moved = copy.copy(self)
        moved.inputs = other.inputs
        moved.y = other.y
        moved.weight = other.weight
        return moved

    def close(self) -> None:
        """End the workers that persist between passes, and leave the samplers as they came."""
        self.sampler_epochs.restore()
        self.loaders.clear()
        if isinstance(self.inputs, Stream):
            self.inputs.close()


def check_aligned(inputs: Inputs, y: Nested, weight: np.ndarray | None) -> None:
    """Refuse targets or weights that do not have one entry per row of `inputs`."""
    counts = [column.shape[0] for column in leaves((y, weight))]
    if not isinstance(inputs, Stream):
        same_count([len(inputs), *counts], "X, y and sample_weight")
    elif counts and inputs.reader.rows_are_nodes:
        raise ValueError("Nodes take no sample_weight. Use class_weight, or a loss of your own.")
    elif counts:
        raise ValueError(
            f"A {type(inputs.original).__name__} must yield its own targets and weights, as "
            "(x, y) or (x, y, weight); they cannot be passed beside it."
        )


class Joined(Source):
    """The rows of `first` and of `second`, shuffled and batched as one. Neither is copied.

    Row `i` of `second` has the negative position `~i`, which stays valid when a dataset in `first`
    grows.
    """

    def __init__(self, first: Source, second: Source) -> None:
        if first.groups is not None:
            raise ValueError("Further rows belong to no group. Set batch_groups=False.")
        vars(self).update(vars(first))  # in all but its rows, it stands in for `first`
        self.first = first
        self.second = second
        self.loaders = {}

    def close(self) -> None:
        super().close()
        self.first.close()

    def rows(self) -> np.ndarray:
        return np.concatenate([self.first.rows(), ~self.second.rows()])

    @property
    def row_size(self) -> int | None:
        size = self.first.row_size
        return size if size == self.second.row_size else None

    def take(self, rows: np.ndarray) -> Batch:
        in_second = rows < 0
        if not in_second.any():
            return self.first.take(rows)
        if in_second.all():
            return self.second.take(~rows)
        first_rows = rows[~in_second]
        second_rows = ~rows[in_second]
        first = self.first.take(first_rows)
        second = self.second.take(second_rows)
        # For each of `rows`, its place when those of `first` come before those of `second`.
        order = np.argsort(np.argsort(in_second, kind="stable"))

        weight = None
        if first.weight is not None or second.weight is not None:
            weight = _interleave(self._weight_of(first), self._weight_of(second), order)

        reader = self.inputs.reader
        collate = reader.loader.get("collate_fn")
        first_inputs = self.first.inputs
        second_inputs = self.second.inputs
        if collate and isinstance(first_inputs, Arrays) and isinstance(second_inputs, Arrays):
            # Sequences must be padded or packed together.
            items = first_inputs.items(first_rows) + second_inputs.items(second_rows)
            X = reader.clean(collate([items[place] for place in order]))
        else:
            X = _interleave(first.X, second.X, order)
        return Batch(X, _interleave(first.y, second.y, order), weight, len(rows))

    def _weight_of(self, batch: Batch) -> torch.Tensor:
        if batch.weight is None:
            return torch.ones(batch.n_rows, dtype=self.inputs.reader.dtype)
        return batch.weight


def _interleave(first: Nested, second: Nested, order: np.ndarray) -> Nested:
    """Join the rows of two equally nested parts, and put them in `order`."""

    def join(a: object, b: object) -> torch.Tensor | None:
        if a is None and b is None:
            return None
        if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
            raise _mismatch_error(first, second)
        if a.shape[1:] != b.shape[1:] or len(a) + len(b) != len(order):
            raise _mismatch_error(first, second)
        return torch.cat([a, b.to(a.device)])[torch.from_numpy(order)]

    if len(leaves(first)) != len(leaves(second)):
        raise _mismatch_error(first, second)
    try:
        return map_leaves(join, first, second)
    except (LookupError, TypeError) as error:  # they are nested differently
        raise _mismatch_error(first, second) from error


def _mismatch_error(first: Nested, second: Nested) -> ValueError:
    def describe(leaf: object) -> object:
        return getattr(leaf, "shape", type(leaf).__name__)

    return ValueError(
        "Unlabeled rows must have the fields and shapes of the labelled ones to share a batch, "
        f"but the parts are {map_leaves(describe, first)} and {map_leaves(describe, second)}. "
        "Pass sequences of unequal length as lists, not as datasets."
    )
