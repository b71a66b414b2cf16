"""The three kinds of `X`: arrays, a dataset with rows to index, and a stream."""

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from netwrap._data.batch import Batch
from netwrap._data.columns import (
    NUMPY_FLOATS,
    as_column,
    check_finite,
    column_names,
    take,
    without_index,
)
from netwrap._data.graphs import as_graphs, graph_collater, is_graph
from netwrap._data.ordered import Ordered
from netwrap._data.rows import Rows, is_dataset, is_record, map_fields, same_count
from netwrap._data.sequences import Padded
from netwrap._data.tables.encoding import TableEncoding
from netwrap._data.targets import TARGET_KEYS, are_records, length_of
from netwrap._utils.nested import PerRow, leaves, map_leaves, map_tensors


@dataclass(frozen=True)
class Reader:
    """The settings under which a fit reads data; prediction keeps them."""

    dtype: torch.dtype
    allow_nan: bool = False
    loader: Mapping[str, Any] = field(default_factory=dict)
    inputs_are_targets: bool = False  # as for a generative model
    table: TableEncoding | None = None  # for a module that asks for a table
    marks_padding: bool = False  # whether the loss skips the label `IGNORED`
    lists_records: bool = False  # whether items with a dict of arrays as target are left unstacked
    lists_inputs: bool = False  # whether a list of arrays reaches the module as one

    @property
    def worker_options(self) -> dict[str, Any]:
        """The `loader__` settings that do not choose, order or collate rows."""
        own = ("collate_fn", "sampler", "batch_sampler", "drop_last", "generator", "in_order")
        return {key: value for key, value in self.loader.items() if key not in own}

    def read(self, X: Any) -> "Inputs":
        """Wrap `X` without copying it."""
        if isinstance(X, np.ndarray) or self.table:
            return Arrays(X, self)
        if isinstance(X, Rows):
            X = X.data
        if isinstance(X, DataLoader | IterableDataset):
            return Stream(X, self)
        if is_dataset(X):
            return Items(X, self)
        if graphs := as_graphs(X):
            return Items(graphs, self)
        if isinstance(X, Iterator):
            raise TypeError(
                "X is an iterator, which runs only once. Wrap it in an IterableDataset."
            )
        if X is None:
            raise ValueError("X is None; expected an array, a frame, a dict or a dataset.")
        return Arrays(X, self)

    def clean(self, data: Any, name: str = "X") -> Any:
        """Check and cast the floats of a batch that user code has collated."""

        def clean_leaf(leaf: Any) -> Any:
            if is_graph(leaf):
                return copy.copy(leaf).apply(clean_leaf)
            if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
                leaf = torch.tensor(leaf)
            values = leaf.data if isinstance(leaf, PackedSequence) else leaf
            if not isinstance(values, torch.Tensor) or not values.is_floating_point():
                return leaf
            if values.layout == torch.strided:
                check_finite(values.detach(), name, self.dtype, self.allow_nan)
            return leaf.to(self.dtype)

        return map_leaves(clean_leaf, self._marked(data))

    def _marked(self, collated: Any) -> Any:
        if not isinstance(collated, Padded):
            return collated
        return collated.with_ignored_padding() if self.marks_padding else dict(collated)

    def unpack(self, collated: Any, n_rows: int | None = None) -> Batch:
        """Split a dataset's batch into inputs, raw targets and weights."""
        X: Any
        y: Any = None
        weight = None
        collated = self._marked(collated)
        if is_graph(collated):
            X, y, n_rows = (
                collated,
                getattr(collated, "y", None),
                getattr(collated, "num_graphs", 1),
            )
        elif isinstance(collated, Mapping):
            key = next((key for key in TARGET_KEYS if key in collated), None)
            X, y = {k: v for k, v in collated.items() if k != key}, collated.get(key)
        elif isinstance(collated, list | tuple) and not isinstance(collated, PackedSequence):
            X, y, weight = (*collated, None, None)[:3]
            if len(collated) > 3 or not (weight is None or _could_be_weights(weight)):
                raise ValueError(
                    "A dataset's item must be x, (x, y), (x, y, weight) with a float weight, or a "
                    f"dict; this one has {len(collated)} entries. Nest several inputs: ((a, b), y)."
                )
            if self.lists_records and are_records(y):
                X, y = PerRow(X) if isinstance(X, list | tuple) else X, PerRow(y)
        else:
            X = collated
        X = self.clean(X)
        return Batch(X, X if self.inputs_are_targets else y, weight, n_rows or _count_rows(X, y))


class Arrays:
    """An array-like, or a dict or tuple of them."""

    def __init__(self, X: Any, reader: Reader) -> None:
        self.original, self.reader = X, reader
        self.collate = reader.loader.get("collate_fn")
        self.row_shapes: list[tuple[int, ...]] = []
        self.on_disk = False
        self._counts: list[int] = []
        encoded = reader.table and reader.table.transform(X, NUMPY_FLOATS[reader.dtype])
        self.columns = map_fields(self._read_field, encoded or X)
        self.n_rows = same_count(self._counts, "The fields of X")
        self.frame_columns = {} if encoded or self.columns is X else dict(_frame_columns(X, ""))
        self.is_single = hasattr(self.columns, "shape") and not reader.lists_inputs

    def _read_field(self, value: Any) -> Any:
        if value is None:
            return None
        is_listed = self.reader.lists_inputs and isinstance(value, list)
        column = as_column(value, "X", collated=is_listed or self.collate is not None)
        check_finite(column, "X", self.reader.dtype, self.reader.allow_nan)
        self.on_disk |= isinstance(value, np.memmap)
        self._counts.append(column.shape[0])
        self.row_shapes.append(tuple(column.shape[1:]))
        return column

    def __len__(self) -> int:
        return self.n_rows

    @property
    def row_size(self) -> int | None:
        """The numbers in a row; `None` if batches cannot be cut from a larger block."""
        is_even = not (self.collate or self.reader.lists_inputs)
        return sum(map(math.prod, self.row_shapes)) if is_even else None

    def take(self, rows: np.ndarray) -> Batch:
        """Copy rows into a batch."""
        return Batch(self.inputs(rows), None, None, len(rows))

    def inputs(self, rows: np.ndarray | slice) -> Any:
        """Copy rows into the module's input."""
        if self.collate is None:
            return self._parts(rows)
        return self.reader.clean(self.collate(self.items(rows)))

    def items(self, rows: np.ndarray | slice) -> list[Any]:
        """List rows one by one, as a `collate_fn` takes them."""
        parts = self._parts(rows)
        return [
            map_leaves(lambda x, row=row: None if x is None else x[row], parts)
            for row in range(len(leaves(parts)[0]))
        ]

    def _parts(self, rows: np.ndarray | slice) -> Any:
        def part(column: Any) -> Any:
            if column is None:
                return None
            is_raw = self.collate and column.dtype == object
            return column[rows] if is_raw else take(column, rows, self.reader.dtype)

        return map_leaves(part, self.columns)


class Items:
    """A dataset with rows to index. Its items and its length are never cached."""

    row_size = None
    has_weights = False  # whether the items that were read last came with weights

    def __init__(self, dataset: Any, reader: Reader) -> None:
        self.original, self.reader = dataset, reader

    def __len__(self) -> int:
        return len(self.original)

    def take(self, rows: np.ndarray) -> Batch:
        """Collate rows into a batch, with the dataset's raw targets."""
        dataset, collate = self.original, self.reader.loader.get("collate_fn")
        if type(dataset) is TensorDataset and collate is None:
            collated = dataset[torch.from_numpy(rows)]
        elif getattr(dataset, "__getitems__", None):
            collated = (collate or self._collate)(dataset.__getitems__(rows.tolist()))
        else:
            collated = (collate or self._collate)([dataset[row] for row in rows.tolist()])
        batch = self.reader.unpack(collated, len(rows))
        self.has_weights = batch.weight is not None
        return batch

    def _collate(self, items: Any) -> Any:
        first = items[0]
        target = first[1] if self.reader.lists_records and type(first) is tuple else None
        if isinstance(target, Mapping) and length_of(target) is not None:
            return tuple(zip(*items, strict=True))
        return (graph_collater(first) or default_collate)(items)


class Stream:
    """An `IterableDataset` of rows, or a `DataLoader` of ready batches."""

    def __init__(self, data: Any, reader: Reader) -> None:
        self.original, self.reader = data, reader
        self._started: Iterator[Batch] | None = None  # the rest of a pass
        self._peeked = False  # whether that rest is still a whole pass
        self._ordered: Ordered | None = None  # kept for its workers, if they persist
        self._ahead: Iterator[Batch] | None = None  # a pass `in_order` that was looked at

    def n_batches(self, batch_size: int | None) -> int | None:
        """Count the batches of one pass, if the stream knows its length."""
        try:
            return len(self._loader(batch_size))
        except TypeError:
            return None

    def epoch(
        self, batch_size: int | None, limit: int | None, before_pass: Callable[[], None]
    ) -> Iterator[Batch]:
        """Yield an epoch's batches. After an epoch that `limit` cut short, the next goes on."""
        batches, self._started = self._started, None
        count = 0
        for count, batch in enumerate(itertools.islice(batches or (), limit), 1):  # noqa: B007
            yield batch
        if batches is None or (limit and count < limit and not self._peeked):
            before_pass()
            batches = self._unpacked(self._loader(batch_size))
            yield from itertools.islice(batches, limit and limit - count)
        self._started, self._peeked = batches if limit else None, False

    def scan(self, batch_size: int | None) -> Iterator[Batch]:
        """Make a pass beside the training passes."""
        loader = self._loader(batch_size)
        if isinstance(loader.dataset, IterableDataset):
            return self._unpacked(loader)
        return self._unpacked(Ordered(loader, batch_size).batches(any_order=True))

    def peek(self, batch_size: int | None) -> Batch | None:
        """Read the first batch, and keep it for the next pass."""
        batches = self._started if self._peeked else None
        batches = batches or self._unpacked(self._loader(batch_size))
        first = next(batches, None)
        # A loader of a map-style dataset can start again, and may reuse its iterator to do so.
        if first is not None and isinstance(self._loader(batch_size).dataset, IterableDataset):
            self._started, self._peeked = itertools.chain([first], batches), True
        return first

    def peek_in_order(self, batch_size: int | None, *, any_order: bool) -> Batch | None:
        """Read the first batch of `in_order`, and keep it for its next call."""
        batches = self.in_order(batch_size, any_order=any_order)
        first = next(batches, None)
        self._ahead = None if first is None else itertools.chain([first], batches)
        return first

    def in_order(self, batch_size: int | None, *, any_order: bool) -> Iterator[Batch]:
        """Yield every row once and in order, whatever the loader's settings."""
        if ahead := self._ahead:
            self._ahead = None
            yield from ahead
            return
        ordered = self._ordered or Ordered(self._loader(batch_size), batch_size)
        self._ordered = ordered if ordered.loader.persistent_workers else None
        yield from self._unpacked(ordered.batches(any_order=any_order))

    def close(self) -> None:
        """Let go of the workers."""
        self._ordered = self._started = None

    def _unpacked(self, batches: Iterable[Any]) -> Iterator[Batch]:
        """Copy tensors that the user's code may fill again: a batch can outlive the next read."""
        options = loader_options(self)
        is_stacked = options.get("collate_fn", default_collate) is default_collate
        if is_stacked or options.get("num_workers"):
            return map(self.reader.unpack, batches)
        return (map_tensors(torch.clone, self.reader.unpack(batch)) for batch in batches)

    def _loader(self, batch_size: int | None) -> DataLoader[Any]:
        if isinstance(self.original, DataLoader):
            return self.original
        if batch_size is None:
            raise ValueError(
                "batch_size=None means all rows, which a stream cannot give. If the dataset "
                "yields whole batches, pass DataLoader(dataset, batch_size=None)."
            )
        return DataLoader(self.original, batch_size=batch_size, **self.reader.loader)


Inputs = Arrays | Items | Stream


def loader_options(inputs: Inputs) -> Mapping[str, Any]:
    """Return the arguments of the user's `DataLoader`, or else the `loader__` parameters."""
    given = inputs.original
    return vars(given) if isinstance(given, DataLoader) else inputs.reader.loader


def _frame_columns(data: Any, path: str) -> Iterator[tuple[str, list[str]]]:
    """Yield the path and the text column names of each frame in `data`."""
    if names := column_names(without_index(data)):
        yield path, [name for name in names if isinstance(name, str)]
    elif is_record(data):
        for key, value in data.items() if isinstance(data, Mapping) else enumerate(data):
            yield from _frame_columns(value, f"{path}[{key!r}]")


def _could_be_weights(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim == 1 and value.is_floating_point()


def _count_rows(X: Any, y: Any) -> int:
    if isinstance(y, PerRow) or (isinstance(y, list) and not torch.is_tensor(y[0])):
        return len(y)
    for leaf in leaves(y) + leaves(X):
        if isinstance(leaf, PackedSequence):
            return int(leaf.batch_sizes[0])
        if getattr(leaf, "ndim", 0):
            return len(leaf)
    raise ValueError("Cannot count the rows of a batch that holds no tensor.")
