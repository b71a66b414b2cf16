"""A user's `DataLoader`, made to yield every row once and in order."""

import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, IterableDataset


class Ordered:
    """A copy of `loader` with another sampler. It is of the same class, whose `__iter__` runs."""

    def __init__(self, loader: DataLoader[Any], batch_size: int | None) -> None:
        is_indexed = not isinstance(loader.dataset, IterableDataset)
        self.rows = _Counted(rows_of(loader)) if is_indexed else None
        batched = loader.batch_sampler is not None
        # Workers would interleave, or repeat, the rows of an iterable dataset.
        names = ("num_workers", "persistent_workers", "multiprocessing_context") * is_indexed
        plain = DataLoader(
            loader.dataset,
            batch_size=(loader.batch_size or batch_size or 128) if batched else None,
            sampler=self.rows,
            collate_fn=loader.collate_fn,
            worker_init_fn=loader.worker_init_fn,
            generator=torch.Generator(),  # leaves the global generator alone
            **{name: getattr(loader, name) for name in names},
        )
        self.given, self.loader = loader, copy.copy(loader)
        vars(self.loader).update(vars(plain))

    def batches(self, *, any_order: bool) -> Iterator[Any]:
        """Make one pass. With `any_order`, a loader that ignores its sampler will do too."""
        if self.rows is None:
            yield from self.loader
            return
        if not any_order and type(self.rows.rows) is list and self.rows.rows != rows_of(self.given):
            raise ValueError(
                "The loader's sampler draws other rows each time, so predictions cannot be matched "
                "to rows. Pass the loader's dataset, or a DataLoader of it without the sampler."
            )
        before, passes = self.rows.passes, None
        for batch in self.loader:
            passes = passes or self.rows.passes
            if self.rows.passes > passes:  # an endless loader has begun again
                return
            if passes == before:
                break
            yield batch
        else:
            return
        if not any_order:
            raise ValueError(
                f"{type(self.given).__name__}.__iter__ does not draw from the loader's sampler, so "
                "predictions cannot be matched to rows. Build it on super().__iter__(), or pass a "
                "plain DataLoader whose collate_fn does its work."
            )
        yield from itertools.islice(self.given, len(self.given))


class _Counted:
    """A sampler that counts the passes that have drawn from it."""

    def __init__(self, rows: Any) -> None:
        self.rows, self.passes = rows, 0

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Any]:
        self.passes += 1
        yield from self.rows


def rows_of(loader: DataLoader[Any]) -> Iterable[Any]:
    """List the rows that a loader draws from, without its shuffling, repeats and drops."""
    sampler = loader.sampler
    if loader.batch_size is None and loader.batch_sampler is not None:
        sampler = getattr(loader.batch_sampler, "sampler", None) or [
            *sorted({int(row) for rows in loader.batch_sampler for row in rows})
        ]
    if loader.batch_sampler is None and isinstance(sampler, torch_data.BatchSampler):
        # The dataset gets a batch's rows in one index.
        rows = rows_of(DataLoader(loader.dataset, sampler=sampler.sampler))
        return torch_data.BatchSampler(rows, sampler.batch_size, drop_last=False)
    whole = (
        torch_data.RandomSampler,
        torch_data.SequentialSampler,
        torch_data.WeightedRandomSampler,
        torch_data.DistributedSampler,
    )
    if isinstance(sampler, whole):
        return range(len(loader.dataset))  # type: ignore[arg-type]
    if isinstance(sampler, torch_data.SubsetRandomSampler):
        return sampler.indices
    if isinstance(sampler, torch_data.Sampler) and loader.batch_sampler is not None:
        return sorted({int(row) for row in sampler})
    return sampler
