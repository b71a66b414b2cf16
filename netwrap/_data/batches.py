"""Cutting a source into batches, and loading them.

Two kinds of processes appear here. `Workers` are those of a distributed fit, each of which gets a
share of every batch. A `DataLoader`'s processes, for `loader__num_workers`, only read rows.
"""

import copy
import dataclasses
import io
import itertools
import mmap
import operator
import os
import pickle
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, RandomSampler, get_worker_info

from netwrap._data.batch import DEFAULT_BATCH_SIZE, Batch
from netwrap._data.inputs import Stream, loader_options
from netwrap._data.source import Source
from netwrap._utils.nested import concatenate, leaves, map_leaves, map_tensors
from netwrap._utils.types import Nested, Params
from netwrap._utils.workers import ALONE, Workers

Place: TypeAlias = Callable[[Batch], Batch]  # moves a batch to the device

# Rows are gathered a block at a time and batches are views of it: indexing once for many
# batches is what makes a step cheap, and the bound keeps memory flat.
_BLOCK_SIZE = 2**18  # numbers
_FEWEST_ROWS = 2  # in a worker's share, as BatchNorm cannot train on one


# Choosing the rows of each batch


@dataclass(frozen=True)
class Batching:
    """How training rows are grouped."""

    size: int | None  # `None` for all rows
    shuffle: bool
    limit: int | None  # batches in an epoch
    join_lone_row: bool  # BatchNorm cannot train on one row
    # The samplers that the user's functions have made. They draw positions among the training rows.
    made: Params = dataclasses.field(default_factory=dict)

    def epoch(
        self,
        source: Source,
        rng: np.random.Generator,
        place: Place,
        workers: Workers,
        number: int | None = None,
    ) -> Iterator[Batch]:
        """Yield this worker's share of each training batch. Epochs have a `number` from 0."""
        inputs = source.inputs

        def set_epoch() -> None:
            if number is not None and (options := {**loader_options(inputs), **self.made}):
                source.sampler_epochs.set(options, number)

        if not isinstance(inputs, Stream):
            set_epoch()
            indices = workers.from_main(self.batch_indices(source, rng))
            return _load(source, indices, place, workers)
        raw = inputs.epoch(self.size, self.limit, before_pass=set_epoch)
        batches: Iterator[Batch] = map(source.encode, raw)
        if self.join_lone_row:
            batches = _join_lone_rows(batches)
        return _share_stream(batches, place, workers)

    def batch_indices(self, source: Source, rng: np.random.Generator) -> list[np.ndarray]:
        """List the rows of each batch of one epoch."""
        rows = source.rows()
        options = {**source.inputs.reader.loader, **self.made}
        if source.groups is not None:
            return self._batches_of_groups(source, rng)[: self.limit]
        as_rows = _among_rows_of if self.made else _only_rows_of
        batch_sampler = options.get("batch_sampler")
        if batch_sampler is not None:
            # Each is copied, as a sampler may fill one list again and again.
            drawn = [list(batch) for batch in itertools.islice(batch_sampler, self.limit)]
            return [batch for batch in as_rows(source, drawn) if len(batch)]

        sampler = options.get("sampler")
        if sampler is not None:
            if getattr(sampler, "generator", None) is not None:  # the fit's seed rules instead
                sampler = copy.copy(sampler)
                sampler.generator = None
            (rows,) = as_rows(source, [sampler])
        elif self.shuffle:
            rows = rng.permutation(rows)

        size = self.size if self.size else max(len(rows), 1)
        indices = cut(rows, size)
        if options.get("drop_last") and indices and len(indices[-1]) < size:
            indices.pop()
        if self.join_lone_row and size > 1 and len(indices) > 1 and len(indices[-1]) == 1:
            indices.pop()
            indices[-1] = rows[-(size + 1) :]
        return indices[: self.limit]

    def _batches_of_groups(self, source: Source, rng: np.random.Generator) -> list[np.ndarray]:
        groups = source.rows_by_group()
        if self.shuffle:
            groups = [groups[position] for position in rng.permutation(len(groups))]
        drops_last = bool(source.inputs.reader.loader.get("drop_last"))
        indices = _cut_groups(groups, self.size, drops_last)
        if self.join_lone_row and len(indices) > 1 and len(indices[-1]) == 1:
            indices[-2:] = [np.concatenate(indices[-2:])]
        return indices

    def count(self, source: Source) -> int | None:
        """Count the batches of an epoch, if that is known."""
        if not isinstance(source.inputs, Stream):
            return len(self.batch_indices(source, np.random.default_rng(0)))
        bounds = [n for n in (source.inputs.n_batches(self.size), self.limit) if n is not None]
        return min(bounds, default=None)

    def overruled(self, source: Source) -> list[str]:
        """Name the parameters that ask for other batches than a loader or batch sampler makes."""
        given = source.inputs.original
        options = source.inputs.reader.loader
        names = []
        if isinstance(given, DataLoader):
            for name, value in options.items():
                if value != getattr(given, name, None):
                    names.append(f"loader__{name}")
            if not self.shuffle and isinstance(given.sampler, RandomSampler):
                names.append("shuffle")
            # Without a batch sampler, the loader's sampler may hand the dataset whole batches.
            batcher = given.sampler if given.batch_sampler is None else given.batch_sampler
        elif options.get("batch_sampler") is not None:
            batcher = self.made.get("batch_sampler", options["batch_sampler"])
        else:
            return []
        if self.size not in (DEFAULT_BATCH_SIZE, getattr(batcher, "batch_size", None)):
            names.append("batch_size")
        return names


def in_order(
    source: Source, size: int | None, place: Place, workers: Workers = ALONE
) -> Iterator[Batch]:
    """Yield every row once and in order."""
    if isinstance(source.inputs, Stream):
        # Rows that come with their targets are measured in any order.
        batches = source.inputs.in_order(size, any_order=source.encoder is not None)
        return _share_stream(map(source.encode, batches), place, workers)
    if source.groups is not None:
        return _load(source, _cut_groups(source.rows_by_group(), size), place, workers)
    rows = source.rows()
    if not size:
        size = max(len(rows), 1)
    return _load(source, cut(rows, size), place, workers)


def cut(rows: np.ndarray, size: int) -> list[np.ndarray]:
    """Cut `rows` into batches of `size`."""
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _cut_groups(
    groups: list[np.ndarray], size: int | None, drop_last: bool = False
) -> list[np.ndarray]:
    """Join as many whole groups as have `size` rows on average, so that epochs are equally long."""
    mean_size = sum(map(len, groups)) / len(groups)
    count = max(1, int(size / mean_size)) if size else len(groups)
    stop = len(groups) - len(groups) % count if drop_last else len(groups)
    return [np.concatenate(groups[start : start + count]) for start in range(0, stop, count)]


def _among_rows_of(source: Source, draws: Iterable[Iterable[int]]) -> list[np.ndarray]:
    """Turn positions among the source's rows into positions in X."""
    rows = source.rows()
    drawn = [np.fromiter(draw, np.int64) for draw in draws]
    if any(positions.max(initial=0) >= len(rows) for positions in drawn):
        raise ValueError(
            f"The sampler draws rows beyond the {len(rows)} that train. Let its function take "
            "their number from its argument `dataset`, `y` or `groups`."
        )
    return [rows[positions] for positions in drawn]


def _only_rows_of(source: Source, draws: Iterable[Iterable[int]]) -> list[np.ndarray]:
    """Drop from each draw the rows that are held out: a sampler draws from all of X."""
    n_all = source.n_all()
    is_in_source = np.zeros(n_all, bool)
    is_in_source[source.rows()] = True
    drawn = [np.fromiter(draw, np.int64) for draw in draws]
    if any(rows.max(initial=0) >= n_all for rows in drawn):
        raise ValueError(
            f"The sampler draws rows beyond the {n_all} of X, so it was made for other data. "
            "To follow the rows into cross-validation folds, pass a function that makes the "
            "sampler from any of the arguments `dataset`, `y` and `groups`."
        )
    return [rows[is_in_source[rows]] for rows in drawn]


def _share(n_rows: int, workers: Workers) -> tuple[slice, int]:
    """Return this worker's part of a batch, and how many of those rows count.

    Every worker must take every step. So all workers run a batch that is too small to share, and
    it counts on the main one only.
    """
    if n_rows < _FEWEST_ROWS * workers.count:
        n_counted = n_rows if workers.rank == 0 else 0
        return slice(None), n_counted
    start = n_rows * workers.rank // workers.count
    stop = n_rows * (workers.rank + 1) // workers.count
    return slice(start, stop), stop - start


# Streams, whose batches come ready


def _share_stream(batches: Iterator[Batch], place: Place, workers: Workers) -> Iterator[Batch]:
    """Yield this worker's share of each batch."""
    for batch in workers.share(batches):
        if workers.count > 1:
            part, n_rows = _share(batch.n_rows, workers)
            if not all(_has_rows(leaf, batch.n_rows) for leaf in leaves((batch.X, batch.y))):
                raise ValueError(
                    "A stream's batches can be shared among workers only if they hold tensors "
                    "with rows on the first axis. Pass a Dataset instead."
                )
            batch = map_tensors(operator.itemgetter(part), batch)
            batch = dataclasses.replace(batch, n_rows=n_rows)
        yield place(batch)


def _has_rows(leaf: object, n_rows: int) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.shape[:1] == (n_rows,)


def _join_lone_rows(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Join each batch of one row to its neighbour, where their rows have the same shapes."""
    previous = next(batches, None)
    if previous is None:
        return
    for batch in batches:
        has_lone_row = min(batch.n_rows, previous.n_rows) == 1
        if has_lone_row and _row_shapes(batch) == _row_shapes(previous):
            parts = [(part.X, part.y, part.weight, part.index) for part in (previous, batch)]
            X, y, weight, index = concatenate(parts)
            previous = Batch(X, y, weight, previous.n_rows + batch.n_rows, index=index)
        else:
            yield previous
            previous = batch
    yield previous


def _row_shapes(batch: Batch) -> list[torch.Size | int]:
    """List the shape of a row of each tensor. Other objects cannot be joined, so ids stand in."""
    return [x.shape[1:] if torch.is_tensor(x) else id(x) for x in leaves((batch.X, batch.y))]


# Arrays and datasets, whose rows are taken by position


def _load(
    source: Source, indices: list[np.ndarray], place: Place, workers: Workers
) -> Iterator[Batch]:
    """Yield this worker's share of a batch for each of `indices`."""
    counts = [len(rows) for rows in indices]
    if workers.count > 1:
        shares = [_share(count, workers) for count in counts]
        indices = [rows[part] for rows, (part, _) in zip(indices, shares, strict=True)]
        counts = [count for _, count in shares]
    batches_per_block = 1
    row_size = source.block_row_size if len(indices) > 1 else None
    if row_size:
        batches_per_block = max(1, _BLOCK_SIZE // (row_size * len(indices[0])))
    if batches_per_block == 1 and workers.count == 1:
        return map(place, _fetch(source, iter(indices)))
    return _load_blocks(source, indices, counts, batches_per_block, place)


def _load_blocks(
    source: Source,
    indices: list[np.ndarray],
    counts: list[int],
    batches_per_block: int,
    place: Place,
) -> Iterator[Batch]:
    """Take and place several batches at once, and yield them one by one. `counts` are `n_rows`."""
    starts = range(0, len(indices), batches_per_block)
    spans = [slice(start, start + batches_per_block) for start in starts]
    blocks = _fetch(source, (np.concatenate(indices[span]) for span in spans))
    for block, span in zip(map(place, blocks), spans, strict=True):
        sizes = [len(rows) for rows in indices[span]]
        inputs = _split(block.X, sizes)
        targets = _split(block.y, sizes)
        weights = _split(block.weight, sizes)
        groups = _split(block.groups, sizes)
        index = _split(block.index, sizes)
        yield from map(Batch, inputs, targets, weights, counts[span], groups, index)


def _split(data: Nested, sizes: list[int]) -> Iterable[Nested]:
    """Cut a block's rows into views of these `sizes`."""
    if data is None or len(sizes) == 1:
        return [data] * len(sizes)
    # A module may change its input in place. Ordinary views share a version counter, so autograd
    # would take that for a change of all of them, although they do not overlap.
    if isinstance(data, torch.Tensor):
        if split := getattr(data, "unsafe_split_with_sizes", None):
            return split(sizes)
        return [part.clone() for part in data.split(sizes)]
    parts = []
    start = 0
    for size in sizes:
        rows = slice(start, start + size)
        parts.append(map_leaves(lambda x, rows=rows: x if x is None else x[rows].detach(), data))
        start += size
    return parts


# Taking rows in a DataLoader's processes


def _fetch(source: Source, blocks: Iterator[np.ndarray]) -> Iterable[Batch]:
    """Yield a batch for each block of rows, from other processes if `loader__num_workers` asks."""
    options = source.inputs.reader.worker_options
    if not options.get("num_workers"):
        return map(source.take, blocks)
    return _fetch_in_processes(source, blocks, options)


def _fetch_in_processes(
    source: Source, blocks: Iterator[np.ndarray], options: Params
) -> Iterator[Batch]:
    # Persistent processes hold a copy of the source, so they serve only as long as that is alike.
    state = (source.n_all(), source.weighs_classes)
    loader = None
    if options.get("persistent_workers"):
        loader = source.loaders.pop(state, None)

    # Torch's generator, which each epoch has seeded, seeds the processes: new ones by itself, and
    # persistent ones by a seed that travels with the rows.
    seed = None
    if loader is None:
        fetcher = _Fetcher(source)
        loader = DataLoader(fetcher, batch_size=None, sampler=[], collate_fn=_unchanged, **options)
    else:
        seed = int(torch.empty((), dtype=torch.int64).random_())

    # A loader's sampler cannot be replaced, so its list is filled again.
    assert isinstance(loader.sampler, list)
    loader.sampler[:] = [(rows, seed) for rows in blocks]
    yield from loader
    if loader.persistent_workers:
        source.loaders.clear()
        source.loaders[state] = loader


def _unchanged(batch: object) -> object:
    return batch


class _Fetcher(Dataset[Batch]):
    """A source as a dataset whose items are batches."""

    def __init__(self, source: Source) -> None:
        self.source = copy.copy(source)
        self.source.loaders = {}
        self.seed: int | None = None

    def __getitem__(self, request: tuple[np.ndarray, int | None]) -> Batch:
        rows, seed = request
        if seed is not None and seed != self.seed and (process := get_worker_info()):
            self.seed = seed
            _seed_process(seed, process.id)
        return self.source.take(rows)

    def __reduce__(self) -> tuple[Callable[[bytes], "_Fetcher"], tuple[bytes]]:
        stream = io.BytesIO()
        _MemoryMapPickler(stream).dump(self.source)
        return _unpickle_fetcher, (stream.getvalue(),)


def _unpickle_fetcher(pickled_source: bytes) -> _Fetcher:
    return _Fetcher(pickle.loads(pickled_source))


def _seed_process(seed: int, process_id: int) -> None:
    """Seed as torch seeds a new process, so that a resumed fit draws what an unbroken one does."""
    random.seed(seed + process_id)
    torch.manual_seed(seed + process_id)
    high_bits, low_bits = divmod(seed, 2**32)
    entropy = [process_id, low_bits, high_bits, 0]
    np.random.seed(np.random.SeedSequence(entropy).generate_state(4))


class _MappedView(NamedTuple):
    """Where an array lies in a memory-mapped file. Offsets and sizes are in bytes."""

    path: str
    map_offset: int  # in the file
    map_size: int
    offset: int  # in the map
    shape: tuple[int, ...]
    dtype: np.dtype
    strides: tuple[int, ...]

    def open(self) -> np.ndarray:
        """Map the file again, copy-on-write."""
        mapped = np.memmap(self.path, np.uint8, "c", self.map_offset, self.map_size)
        return np.ndarray(self.shape, self.dtype, mapped, self.offset, self.strides)


class _MemoryMapPickler(ForkingPickler):
    """Sends a memory map, or a view of one, as its place in the file."""

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, np.ndarray) or type(value) not in (np.ndarray, np.memmap):
            return NotImplemented
        mapped: object = value
        while isinstance(mapped, np.ndarray) and not isinstance(mapped.base, mmap.mmap):
            mapped = mapped.base
        # The changes to a copy-on-write map are not in its file.
        if not isinstance(mapped, np.memmap) or mapped.mode == "c":
            return NotImplemented
        if mapped.filename is None or not os.path.exists(mapped.filename):
            return NotImplemented
        view = _MappedView(
            path=mapped.filename,
            map_offset=mapped.offset,
            map_size=mapped.nbytes,
            offset=value.ctypes.data - mapped.ctypes.data,
            shape=value.shape,
            dtype=value.dtype,
            strides=value.strides,
        )
        return _MappedView.open, (view,)
