"""The three kinds of `X`: arrays, a dataset with rows to index, and a stream."""

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from netwrap._data.batch import Batch
from netwrap._data.columns import (
    NUMPY_FLOATS,
    Column,
    as_column,
    check_finite,
    column_names,
    take,
    without_index,
)
from netwrap._data.graphs import as_graphs, graph_collater, is_graph
from netwrap._data.loaders import Loader, OrderedLoader
from netwrap._data.rows import Rows, is_dataset, is_record, map_fields, same_count
from netwrap._data.sequences import TARGET_KEYS, Collate, Padded, are_records, length_of
from netwrap._data.tables.encoding import TableEncoding
from netwrap._utils.nested import PerRow, leaves, map_leaves, map_tensors
from netwrap._utils.types import Nested, Params, UserData

# The `loader__` settings that choose, order or collate rows, which netwrap applies itself.
_ROW_OPTIONS = ("collate_fn", "sampler", "batch_sampler", "drop_last", "generator", "in_order")

_FORMS_OF_ITEMS = (
    "A dataset's item must be x, (x, y), (x, y, weight) with a float weight, (x, y, index), or a "
    "dict."
)
_NEST = "Nest several inputs: ((a, b), y)."
_ROWS_FOR_INDEX = 128  # that tell an index from labels and whole-number weights


@dataclass(frozen=True)
class Reader:
    """The settings under which a fit reads data; prediction keeps them."""

    dtype: torch.dtype
    allow_nan: bool = False
    loader: Params = field(default_factory=dict)  # the `loader__` parameters
    inputs_are_targets: bool = False  # as for a generative model
    table: TableEncoding | None = None  # for a module that asks for a table
    marks_padding: bool = False  # whether the loss skips the label `IGNORED`
    lists_records: bool = False  # whether items with a dict of arrays as target are left unstacked
    lists_inputs: bool = False  # whether a list of arrays reaches the module as one
    rows_are_nodes: bool = False  # of graphs
    shuffles: bool = True  # the graphs of such rows

    @property
    def worker_options(self) -> Params:
        """The `loader__` settings that do not choose, order or collate rows."""
        return {key: value for key, value in self.loader.items() if key not in _ROW_OPTIONS}

    def read(self, X: UserData) -> "Inputs":
        """Wrap `X` without copying it."""
        if isinstance(X, np.ndarray) or self.table:
            return Arrays(X, self)
        if isinstance(X, Rows):
            X = X.data
        if isinstance(X, DataLoader | IterableDataset):
            return Stream(X, self)
        if self.rows_are_nodes:  # a graph's nodes cannot be taken one by one
            return Stream(X if is_dataset(X) else as_graphs(X), self)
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

    def clean(self, data: Nested, name: str = "X") -> Nested:
        """Check and cast the floats of a batch that user code has collated."""

        def clean_leaf(leaf: Nested) -> Nested:
            if is_graph(leaf):
                return copy.copy(leaf).apply(clean_leaf)  # `apply` works in place
            if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
                leaf = torch.tensor(leaf)
            values = leaf.data if isinstance(leaf, PackedSequence) else leaf
            if not isinstance(values, torch.Tensor) or not values.is_floating_point():
                return leaf
            if values.layout == torch.strided:
                check_finite(values.detach(), name, self.dtype, self.allow_nan)
            return leaf.to(self.dtype)

        return map_leaves(clean_leaf, self._with_marked_padding(data))

    def unpack(self, collated: Nested, n_rows: int | None = None) -> Batch:
        """Split a dataset's batch into inputs, raw targets and weights."""
        collated = self._with_marked_padding(collated)
        X = collated
        y: Nested = None
        weight = None
        index = None
        if is_graph(collated):
            y = getattr(collated, "y", None)
            n_rows = (
                collated.num_nodes if self.rows_are_nodes else getattr(collated, "num_graphs", 1)
            )
        elif isinstance(collated, Mapping):
            target_key = next((key for key in TARGET_KEYS if key in collated), None)
            X = {key: value for key, value in collated.items() if key != target_key}
            y = collated.get(target_key)
        elif isinstance(collated, list | tuple) and not isinstance(collated, PackedSequence):
            X, y, weight = (*collated, None, None)[:3]  # the last two are optional
            if _could_be_index(weight):
                index = weight
                weight = None
            if len(collated) > 3 or not (weight is None or _could_be_weights(weight)):
                raise ValueError(f"{_FORMS_OF_ITEMS} This one has {len(collated)} entries. {_NEST}")
            if self.lists_records and are_records(y):
                y = PerRow(y)
                if isinstance(X, list | tuple):
                    X = PerRow(X)
        X = self.clean(X)
        if not n_rows:
            n_rows = _count_rows(X, y)
        return Batch(X, X if self.inputs_are_targets else y, weight, n_rows, index=index)

    def _with_marked_padding(self, collated: Nested) -> Nested:
        if not isinstance(collated, Padded):
            return collated
        return collated.with_ignored_padding() if self.marks_padding else dict(collated)


class Arrays:
    """An array-like, or a dict or tuple of them."""

    def __init__(self, X: UserData, reader: Reader) -> None:
        self.original = X
        self.reader = reader
        self.collate: Collate | None = reader.loader.get("collate_fn")
        # `_read_field` fills these three.
        self.row_shapes: list[tuple[int, ...]] = []
        self.on_disk = False
        self._row_counts: list[int] = []

        data = X
        if reader.table:
            data = tuple(reader.table.transform(X, NUMPY_FLOATS[reader.dtype]))
        self.columns: Nested = map_fields(self._read_field, data)  # nested as `data` is
        self.n_rows = same_count(self._row_counts, "The fields of X")
        self.is_single = hasattr(self.columns, "shape") and not reader.lists_inputs

        # A table's encoding checks names itself, and a plain array has none.
        self.frame_columns: dict[str, list[str]] = {}
        if not reader.table and self.columns is not X:
            self.frame_columns = dict(_frame_columns(X, ""))

    def _read_field(self, value: UserData) -> Column | None:
        if value is None:
            return None
        is_listed = self.reader.lists_inputs and isinstance(value, list)
        column = as_column(value, "X", collated=is_listed or self.collate is not None)
        check_finite(column, "X", self.reader.dtype, self.reader.allow_nan)
        if isinstance(value, np.memmap):
            self.on_disk = True
        self._row_counts.append(column.shape[0])
        self.row_shapes.append(tuple(column.shape[1:]))
        return column

    def __len__(self) -> int:
        return self.n_rows

    @property
    def row_size(self) -> int | None:
        """The numbers in a row; `None` if batches cannot be cut from a larger block."""
        if self.collate is not None or self.reader.lists_inputs:
            return None
        return sum(map(math.prod, self.row_shapes))

    def take(self, rows: np.ndarray) -> Batch:
        """Copy rows into a batch."""
        return Batch(self.inputs(rows), None, None, len(rows))

    def inputs(self, rows: np.ndarray | slice) -> Nested:
        """Copy rows into the module's input."""
        if self.collate is None:
            return self._parts(rows)
        return self.reader.clean(self.collate(self.items(rows)))

    def items(self, rows: np.ndarray | slice) -> list[Nested]:
        """List rows one by one, as a `collate_fn` takes them."""
        parts = self._parts(rows)
        n_rows = len(leaves(parts)[0])
        return [
            map_leaves(lambda part, row=row: None if part is None else part[row], parts)
            for row in range(n_rows)
        ]

    def _parts(self, rows: np.ndarray | slice) -> Nested:
        def part_of(column: Column | None) -> Nested:
            if column is None:
                return None
            if self.collate is not None and column.dtype == object:  # it gets them as they came
                return column[rows]
            return take(column, rows, self.reader.dtype)

        return map_leaves(part_of, self.columns)


class Items:
    """A dataset with rows to index. Its items and its length are never cached."""

    row_size = None  # as in `Arrays`

    def __init__(self, dataset: UserData, reader: Reader) -> None:
        self.original = dataset
        self.reader = reader
        self.has_weights = False  # whether the items that were read last came with weights

    def __len__(self) -> int:
        return len(self.original)

    @property
    def tensors(self) -> tuple[torch.Tensor, ...]:
        """The tensors from which rows are taken without any code of the user's, if they are."""
        if type(self.original) is TensorDataset and self.reader.loader.get("collate_fn") is None:
            return tuple(self.original.tensors)
        return ()

    def take(self, rows: np.ndarray) -> Batch:
        """Collate rows into a batch, with the dataset's raw targets."""
        dataset = self.original
        collate = self.reader.loader.get("collate_fn")
        if self.tensors:
            collated = dataset[torch.from_numpy(rows)]  # in one call for each tensor
        else:
            if getattr(dataset, "__getitems__", None):
                items = dataset.__getitems__(rows.tolist())
            else:
                items = [dataset[row] for row in rows.tolist()]
            collated = self._default_collate(items) if collate is None else collate(items)
        batch = self.reader.unpack(collated, len(rows))
        self.has_weights = batch.weight is not None
        return batch

    def _default_collate(self, items: list[Nested]) -> Nested:
        first = items[0]
        if self.reader.lists_records and type(first) is tuple:
            target = first[1]
            if isinstance(target, Mapping) and length_of(target) is not None:
                return tuple(zip(*items, strict=True))  # as in detection, nothing is stacked
        collate_graphs = graph_collater(first)
        return default_collate(items) if collate_graphs is None else collate_graphs(items)


class Stream:
    """An `IterableDataset` of rows, or a `DataLoader` of ready batches.

    It may be readable only once, so a batch that was looked at is kept for the next pass.
    """

    def __init__(self, data: UserData, reader: Reader) -> None:
        self.original = data
        self.reader = reader
        self._rest: Iterator[Batch] | None = None  # of a training pass that has begun
        self._rest_is_whole = False  # whether that pass was only peeked at
        self._ordered: OrderedLoader | None = None  # kept for its workers, if they persist
        self._peeked_in_order: Iterator[Batch] | None = None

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
        batches = self._rest
        self._rest = None
        count = 0
        if batches is not None:
            for batch in itertools.islice(batches, limit):
                count += 1
                yield batch
        # The rest of an earlier pass is filled up from a new one. A whole pass is an epoch.
        is_short = limit is not None and count < limit and not self._rest_is_whole
        if batches is None or is_short:
            before_pass()
            batches = self._unpacked(self._loader(batch_size))
            yield from itertools.islice(batches, None if limit is None else limit - count)
        self._rest = batches if limit else None
        self._rest_is_whole = False

    def scan(self, batch_size: int | None) -> Iterator[Batch]:
        """Make a pass beside the training passes."""
        loader = self._loader(batch_size)
        if isinstance(loader.dataset, IterableDataset):
            return self._unpacked(loader)
        return self._unpacked(OrderedLoader(loader, batch_size).batches(any_order=True))

    def peek(self, batch_size: int | None) -> Batch | None:
        """Read the first batch, and keep it for the next pass."""
        if self._rest is not None and self._rest_is_whole:
            batches = self._rest
        else:
            batches = self._unpacked(self._loader(batch_size))
        first = next(batches, None)
        # A loader of a map-style dataset can start again, and may reuse its iterator to do so.
        if first is not None and isinstance(self._loader(batch_size).dataset, IterableDataset):
            self._rest = itertools.chain([first], batches)
            self._rest_is_whole = True
        return first

    def peek_in_order(self, batch_size: int | None, *, any_order: bool) -> Batch | None:
        """Read the first batch of `in_order`, and keep it for its next call."""
        batches = self.in_order(batch_size, any_order=any_order)
        first = next(batches, None)
        self._peeked_in_order = None if first is None else itertools.chain([first], batches)
        return first

    def in_order(self, batch_size: int | None, *, any_order: bool) -> Iterator[Batch]:
        """Yield every row once and in order, whatever the loader's settings."""
        peeked = self._peeked_in_order
        if peeked is not None:
            self._peeked_in_order = None
            yield from peeked
            return
        ordered = self._ordered
        if ordered is None:
            ordered = OrderedLoader(self._loader(batch_size), batch_size)
        self._ordered = ordered if ordered.loader.persistent_workers else None
        yield from self._unpacked(ordered.batches(any_order=any_order))

    def close(self) -> None:
        """Let go of the workers."""
        self._ordered = None
        self._rest = None

    def _unpacked(self, batches: Iterable[Nested]) -> Iterator[Batch]:
        options = loader_options(self)
        is_stacked = options.get("collate_fn", default_collate) is default_collate
        if is_stacked or options.get("num_workers"):  # either makes new tensors
            return map(self.reader.unpack, batches)
        # The user's code may fill its tensors again, and a batch can outlive the next read.
        return (map_tensors(torch.clone, self.reader.unpack(batch)) for batch in batches)

    def _loader(self, batch_size: int | None) -> Loader:
        if isinstance(self.original, DataLoader):
            return self.original
        if self.reader.rows_are_nodes and not isinstance(self.original, IterableDataset):
            graphs = self.original
            if graphs is None:
                raise ValueError("The net was fitted on the nodes of graphs, but X is no graph.")
            options = {"collate_fn": graph_collater(graphs[0]), **self.reader.loader}
            shuffle = self.reader.shuffles and "sampler" not in options
            return DataLoader(graphs, batch_size or len(graphs), shuffle, **options)
        if batch_size is None:
            raise ValueError(
                "batch_size=None means all rows, which a stream cannot give. If the dataset "
                "yields whole batches, pass DataLoader(dataset, batch_size=None)."
            )
        return DataLoader(self.original, batch_size=batch_size, **self.reader.loader)


Inputs = Arrays | Items | Stream


def loader_options(inputs: Inputs) -> Params:
    """Return the arguments of the user's `DataLoader`, or else the `loader__` parameters."""
    given = inputs.original
    return vars(given) if isinstance(given, DataLoader) else inputs.reader.loader


def has_iterable_dataset(inputs: Inputs) -> bool:
    """Tell whether the rows come from an `IterableDataset`, which may be readable only once."""
    given = inputs.original
    return isinstance(getattr(given, "dataset", given), IterableDataset)


def _frame_columns(data: UserData, path: str) -> Iterator[tuple[str, list[str]]]:
    """Yield the path and the text column names of each frame in `data`."""
    if names := column_names(without_index(data)):
        yield path, [name for name in names if isinstance(name, str)]
    elif is_record(data):
        fields = data.items() if isinstance(data, Mapping) else enumerate(data)
        for key, value in fields:
            yield from _frame_columns(value, f"{path}[{key!r}]")


def check_index(inputs: Inputs, first: Batch, *, is_read: bool) -> None:
    """Refuse a third entry of whole numbers that may be weights or targets, and no index.

    Unless it `is_read` by the user's loss, which may take any ids, it must be a position.
    """
    index = first.index
    if index is None:
        return
    fewest = len(index) / 2  # a loader may draw a row twice
    if isinstance(inputs, Items):
        rows = np.unique(np.linspace(0, len(inputs) - 1, _ROWS_FOR_INDEX, dtype=int))
        index = inputs.take(rows).index
        fewest = len(rows) / 2 if is_read else len(rows)
    assert index is not None
    dataset = inputs.original
    while hasattr(dataset, "dataset"):  # of a loader or a subset
        dataset = dataset.dataset
    is_beyond = isinstance(dataset, Sized) and index.max() >= len(dataset)
    if len(index.unique()) < fewest or (is_beyond and not is_read):
        raise ValueError(
            f"{_FORMS_OF_ITEMS} This one has 3 entries, of which the last are whole numbers that "
            f"repeat or exceed the dataset's length, as no index does. Make weights floats. {_NEST}"
        )


def _could_be_index(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim == 1 and value.dtype == torch.int64


def _could_be_weights(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim == 1 and value.is_floating_point()


def _count_rows(X: Nested, y: Nested) -> int:
    # A list of tensors holds several targets. Any other list holds a target for each row.
    if isinstance(y, PerRow) or (isinstance(y, list) and not torch.is_tensor(y[0])):
        return len(y)
    for leaf in leaves(y) + leaves(X):
        if isinstance(leaf, PackedSequence):
            return int(leaf.batch_sizes[0])
        if getattr(leaf, "ndim", 0):
            return len(leaf)
    raise ValueError("Cannot count the rows of a batch that holds no tensor.")
