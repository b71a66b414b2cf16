"""Users' loaders and samplers: reading every row once and in order, and telling them the epoch."""

import copy
import itertools
from collections.abc import Collection, Iterator
from typing import Any, Protocol, TypeAlias

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from netwrap._data.batch import DEFAULT_BATCH_SIZE
from netwrap._utils.types import Nested, Params

Loader: TypeAlias = DataLoader[Nested]

_SAMPLERS_OF_ALL_ROWS = (
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
    DistributedSampler,
)
_WORKER_SETTINGS = ("num_workers", "persistent_workers", "multiprocessing_context")


class OrderedLoader:
    """Yields every row of a user's loader once and in order.

    It runs a copy of the loader with another sampler. The copy is of the same class, so the
    `__iter__` of a user's subclass still runs.
    """

    def __init__(self, given: Loader, batch_size: int | None) -> None:
        self.given = given
        self.sampler: _CountingSampler | None = None
        worker_settings = {}
        # An iterable dataset takes no sampler, and workers would interleave or repeat its rows.
        if not isinstance(given.dataset, IterableDataset):
            self.sampler = _CountingSampler(rows_of(given))
            worker_settings = {name: getattr(given, name) for name in _WORKER_SETTINGS}

        if given.batch_sampler is None:  # its items are whole batches
            batch_size = None
        elif given.batch_size:
            batch_size = given.batch_size
        elif not batch_size:
            batch_size = DEFAULT_BATCH_SIZE
        plain = DataLoader(
            given.dataset,
            batch_size=batch_size,
            sampler=self.sampler,
            collate_fn=given.collate_fn,
            worker_init_fn=given.worker_init_fn,
            generator=torch.Generator(),  # leaves the global generator alone
            **worker_settings,
        )
        self.loader = copy.copy(given)
        vars(self.loader).update(vars(plain))  # a DataLoader refuses to be assigned a sampler

    def batches(self, *, any_order: bool) -> Iterator[Nested]:
        """Make one pass. With `any_order`, a loader that ignores its sampler will do too."""
        sampler = self.sampler
        if sampler is None:
            yield from self.loader
            return
        if not any_order and type(sampler.rows) is list and sampler.rows != rows_of(self.given):
            raise ValueError(
                "The loader's sampler draws other rows each time, so predictions cannot be matched "
                "to rows. Pass the loader's dataset, or a DataLoader of it without the sampler."
            )
        passes_before = sampler.passes
        this_pass = 0
        ignores_sampler = False
        for batch in self.loader:
            if not this_pass:
                this_pass = sampler.passes
            if sampler.passes > this_pass:  # an endless loader has begun again
                break
            if this_pass == passes_before:
                ignores_sampler = True
                break
            yield batch
        if not ignores_sampler:
            return
        if not any_order:
            raise ValueError(
                f"{type(self.given).__name__}.__iter__ does not draw from the loader's sampler, so "
                "predictions cannot be matched to rows. Build it on super().__iter__(), or pass a "
                "plain DataLoader whose collate_fn does its work."
            )
        yield from itertools.islice(self.given, len(self.given))


class _CountingSampler:
    """Yields `rows`, and counts the passes that have drawn from it."""

    def __init__(self, rows: Collection[object]) -> None:
        self.rows = rows
        self.passes = 0

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[object]:
        self.passes += 1
        yield from self.rows


def rows_of(loader: Loader) -> Any:
    """List the rows that a loader draws from, without its shuffling, repeats and drops.

    A sampler whose draws may be no row numbers is returned as it is.
    """
    sampler: Any = loader.sampler
    batch_sampler = loader.batch_sampler
    if loader.batch_size is None and batch_sampler is not None:  # the user gave a batch sampler
        sampler = getattr(batch_sampler, "sampler", None)
        if not sampler:
            return sorted({int(row) for rows in batch_sampler for row in rows})
    if batch_sampler is None and isinstance(sampler, BatchSampler):
        # The dataset gets a batch's rows in one index.
        rows = rows_of(DataLoader(loader.dataset, sampler=sampler.sampler))
        return BatchSampler(rows, sampler.batch_size, drop_last=False)
    if isinstance(sampler, _SAMPLERS_OF_ALL_ROWS):
        return range(len(loader.dataset))  # type: ignore[arg-type]
    if isinstance(sampler, SubsetRandomSampler):
        return sampler.indices
    if isinstance(sampler, Sampler) and batch_sampler is not None:
        return sorted({int(row) for row in sampler})
    return sampler


class _EpochSampler(Protocol):
    """A sampler that shuffles by the number of the epoch, as a `DistributedSampler` does."""

    def set_epoch(self, epoch: int) -> None: ...


class SamplerEpochs:
    """Calls `set_epoch` during a fit, and undoes that afterwards.

    The samplers are the user's objects, and their attributes are part of a checkpoint's name.
    """

    def __init__(self) -> None:
        self._before: dict[int, tuple[_EpochSampler, dict[str, object]]] = {}  # by id

    def set(self, options: Params, epoch: int) -> None:
        """Tell the samplers among a loader's `options` the number of the epoch."""
        samplers = _epoch_samplers_in(options)
        # One sampler may pass the epoch on to another, so all are noted before the first call.
        for sampler in samplers:
            if hasattr(sampler, "__dict__") and id(sampler) not in self._before:
                self._before[id(sampler)] = (sampler, vars(sampler).copy())
        for sampler in samplers:
            sampler.set_epoch(epoch)

    def restore(self) -> None:
        """Give the samplers the attributes that they came with."""
        for sampler, attributes in self._before.values():
            sampler.__dict__ = attributes
        self._before.clear()


def _epoch_samplers_in(options: Params) -> list[_EpochSampler]:
    """Search the sampler, the batch sampler and those that they wrap. List each once."""
    by_id = {}
    for name in ("batch_sampler", "sampler"):
        sampler = options.get(name)
        while sampler is not None and id(sampler) not in by_id:
            by_id[id(sampler)] = sampler
            sampler = getattr(sampler, "batch_sampler", getattr(sampler, "sampler", None))
    return [sampler for sampler in by_id.values() if hasattr(sampler, "set_epoch")]
