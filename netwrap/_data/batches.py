"""Cutting a source into batches."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, RandomSampler

from netwrap._data.batch import Batch
from netwrap._data.fetching import fetch
from netwrap._data.inputs import Stream, loader_options
from netwrap._data.source import Source
from netwrap._utils.nested import concatenate, leaves, map_leaves, map_tensors
from netwrap._utils.workers import ALONE, Workers

# Rows are gathered a block at a time and batches are views of it: indexing once for many
# batches is what makes a step cheap, and the bound keeps memory flat.
_BLOCK_SIZE = 2**18
_DEFAULT_BATCH_SIZE = 128  # of the estimators


@dataclass(frozen=True)
class Batching:
    """How training rows are grouped."""

    size: int | None
    shuffle: bool
    limit: int | None
    join_lone_row: bool  # BatchNorm cannot train on one row

    def batch_indices(self, source: Source, rng: np.random.Generator) -> list[np.ndarray]:
        """List the rows of each batch of one epoch."""
        rows, options = source.rows(), source.inputs.reader.loader
        if options.get("batch_sampler") is not None:
            drawn = itertools.islice(options["batch_sampler"], self.limit)
            return [batch for batch in _among(source, list(map(list, drawn))) if len(batch)]
        if options.get("sampler") is not None:
            sampler = options["sampler"]
            if getattr(sampler, "generator", None) is not None:  # the fit's seed rules instead
                sampler = copy.copy(sampler)
                sampler.generator = None
            (rows,) = _among(source, [sampler])
        elif self.shuffle:
            rows = rng.permutation(rows)
        size = self.size or max(len(rows), 1)
        indices = cut(rows, size)
        if indices and len(indices[-1]) < size and options.get("drop_last"):
            indices.pop()
        if self.join_lone_row and len(indices) > 1 and len(indices[-1]) == 1 < size:
            indices[-2:] = [rows[-size - 1 :]]
        return indices[: self.limit]

    def count(self, source: Source) -> int | None:
        """Count the batches of an epoch, if that is known."""
        if not isinstance(source.inputs, Stream):
            return len(self.batch_indices(source, np.random.default_rng(0)))
        known = [n for n in (source.inputs.n_batches(self.size), self.limit) if n is not None]
        return min(known, default=None)

    def epoch(
        self,
        source: Source,
        rng: np.random.Generator,
        place: Callable[[Batch], Batch],
        workers: Workers,
        number: int | None = None,
    ) -> Iterator[Batch]:
        """Yield this worker's share of each training batch. Epochs have a `number` from 0."""
        inputs = source.inputs

        def set_epoch() -> None:
            if number is not None and (options := loader_options(inputs)):
                source.sampler_epochs.set(options, number)

        if not isinstance(inputs, Stream):
            set_epoch()
            return _load(source, workers.from_main(self.batch_indices(source, rng)), place, workers)
        raw = inputs.epoch(self.size, self.limit, before_pass=set_epoch)
        batches: Iterator[Batch] = map(source.encode, raw)
        return _deal(_join_lone_row(batches) if self.join_lone_row else batches, place, workers)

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
            batcher = options["batch_sampler"]
        else:
            return []
        if self.size not in (_DEFAULT_BATCH_SIZE, getattr(batcher, "batch_size", None)):
            names.append("batch_size")
        return names


def in_order(
    source: Source, size: int | None, place: Callable[[Batch], Batch], workers: Workers = ALONE
) -> Iterator[Batch]:
    """Yield every row once and in order."""
    if isinstance(source.inputs, Stream):
        # Rows that come with their targets are measured in any order.
        batches = source.inputs.in_order(size, any_order=source.encoder is not None)
        return _deal(map(source.encode, batches), place, workers)
    rows = source.rows()
    return _load(source, cut(rows, size or max(len(rows), 1)), place, workers)


def cut(rows: np.ndarray, size: int) -> list[np.ndarray]:
    """Cut `rows` into batches of `size`."""
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _among(source: Source, draws: list[Any]) -> list[np.ndarray]:
    """Keep the source's own rows: a sampler counts in X, held-out rows included."""
    is_own = np.zeros(source.n_all(), bool)
    is_own[source.rows()] = True
    drawn = [np.fromiter(draw, np.int64) for draw in draws]
    if any(rows.max(initial=0) >= len(is_own) for rows in drawn):
        raise ValueError(
            f"The sampler draws rows beyond the {len(is_own)} of X, so it was made for other data. "
            "A sampler does not follow the rows into cross-validation folds; sample_weight does."
        )
    return [rows[is_own[rows]] for rows in drawn]


def _share(n_rows: int, workers: Workers) -> tuple[slice, int]:
    """Return this worker's part of a batch, and how many of those rows count.

    Every worker must take every step, and BatchNorm needs two rows. So all workers run a batch
    that is too small to share, and it counts on the main one only.
    """
    if n_rows < 2 * workers.count:
        return slice(None), n_rows if workers.rank == 0 else 0
    start, stop = (n_rows * rank // workers.count for rank in (workers.rank, workers.rank + 1))
    return slice(start, stop), stop - start


def _deal(
    batches: Iterator[Batch], place: Callable[[Batch], Batch], workers: Workers
) -> Iterator[Batch]:
    for batch in workers.share(batches):
        if workers.count > 1:
            part, n_rows = _share(batch.n_rows, workers)
            if not all(_has_rows(leaf, batch.n_rows) for leaf in leaves((batch.X, batch.y))):
                raise ValueError(
                    "A stream's batches can be shared among workers only if they hold tensors "
                    "with rows on the first axis. Pass a Dataset instead."
                )
            batch = map_tensors(lambda x, part=part: x[part], batch)  # type: ignore[misc]
            batch = dataclasses.replace(batch, n_rows=n_rows)
        yield place(batch)


def _has_rows(leaf: Any, n_rows: int) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.shape[:1] == (n_rows,)


def _load(
    source: Source, indices: list[np.ndarray], place: Callable[[Batch], Batch], workers: Workers
) -> Iterator[Batch]:
    counts = [len(rows) for rows in indices]
    if workers.count > 1:
        shares = [_share(count, workers) for count in counts]
        indices = [rows[part] for rows, (part, _) in zip(indices, shares, strict=True)]
        counts = [count for _, count in shares]
    row_size = source.row_size if len(indices) > 1 else None
    step = max(1, _BLOCK_SIZE // (row_size * len(indices[0]))) if row_size else 1
    if step == 1 and workers.count == 1:
        return map(place, fetch(source, iter(indices)))
    return _load_blocks(source, indices, counts, step, place)


def _load_blocks(
    source: Source,
    indices: list[np.ndarray],
    counts: list[int],
    step: int,
    place: Callable[[Batch], Batch],
) -> Iterator[Batch]:
    starts = range(0, len(indices), step)
    blocks = fetch(source, (np.concatenate(indices[start : start + step]) for start in starts))
    for block, start in zip(map(place, blocks), starts, strict=True):
        sizes = [len(rows) for rows in indices[start : start + step]]
        parts = (_split(field, sizes) for field in (block.X, block.y, block.weight))
        yield from map(Batch, *parts, counts[start : start + step])


def _split(data: Any, sizes: list[int]) -> Iterable[Any]:
    if data is None or len(sizes) == 1:
        return [data] * len(sizes)
    if isinstance(data, torch.Tensor):
        # Unlike `split`, this lets a module change its input in place; the parts do not overlap.
        if split := getattr(data, "unsafe_split_with_sizes", None):
            return split(sizes)
        return [part.clone() for part in data.split(sizes)]
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [
        map_leaves(lambda x, a=a, b=b: x if x is None else x[a:b].detach(), data) for a, b in bounds
    ]


def _join_lone_row(batches: Iterator[Batch]) -> Iterator[Batch]:
    held = next(batches, None)
    for batch in batches:
        assert held is not None
        if min(batch.n_rows, held.n_rows) == 1 and _row_shapes(batch) == _row_shapes(held):
            X, y, weight = concatenate([(part.X, part.y, part.weight) for part in (held, batch)])
            held = Batch(X, y, weight, held.n_rows + batch.n_rows)
        else:
            yield held
            held = batch
    if held is not None:
        yield held


def _row_shapes(batch: Batch) -> list[Any]:
    """Describe a batch, alike only for those that can be joined."""
    return [x.shape[1:] if torch.is_tensor(x) else id(x) for x in leaves((batch.X, batch.y))]
