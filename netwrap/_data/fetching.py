"""Taking a source's rows in worker processes."""

import copy
import io
import mmap
import os
import pickle
import random
from collections.abc import Iterable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info

from netwrap._data.batch import Batch
from netwrap._data.source import Source


def fetch(source: Source, blocks: Iterator[np.ndarray]) -> Iterable[Batch]:
    """Yield a batch for each block of rows, from workers if `loader__num_workers` asks for them."""
    options = source.inputs.reader.worker_options
    if not options.get("num_workers"):
        return map(source.take, blocks)
    return _from_workers(source, blocks, options)


def _from_workers(
    source: Source, blocks: Iterator[np.ndarray], options: dict[str, Any]
) -> Iterator[Batch]:
    # Workers hold a copy of the source, so they serve only as long as that is alike.
    state, loader = (source.n_all(), source.weighs_classes), None
    if options.get("persistent_workers"):
        loader = source.loaders.pop(state, None)
    # Torch's generator, which each epoch has seeded, seeds the workers.
    seed, fetcher = None, _Fetcher(source)
    if loader is None:
        loader = DataLoader(fetcher, None, sampler=[], collate_fn=_keep, **options)  # type: ignore
    else:
        seed = int(torch.empty((), dtype=torch.int64).random_())
    loader.sampler[:] = [(rows, seed) for rows in blocks]  # type: ignore[index]
    yield from loader
    if loader.persistent_workers:
        source.loaders.clear()
        source.loaders[state] = loader


class _Fetcher:
    seed: int | None = None

    def __init__(self, source: Source) -> None:
        self.source = copy.copy(source)
        self.source.loaders = {}

    def __getitem__(self, order: tuple[np.ndarray, int | None]) -> Batch:
        rows, seed = order
        if seed is not None and seed != self.seed and (worker := get_worker_info()):
            # As torch seeds a new worker, so that a resumed fit draws what an unbroken one does.
            self.seed, entropy = seed, [worker.id, seed & 0xFFFFFFFF, seed >> 32, 0]
            random.seed(seed + worker.id)
            torch.manual_seed(seed + worker.id)
            np.random.seed(np.random.SeedSequence(entropy).generate_state(4))
        return self.source.take(rows)

    def __reduce__(self) -> tuple[Any, ...]:
        stream = io.BytesIO()
        _MapsByName(stream).dump(self.source)
        return _unpickled, (stream.getvalue(),)


class _MapsByName(ForkingPickler):
    """Sends a memory map, or a view of one, as its place in the file."""

    def reducer_override(self, value: Any) -> Any:
        whole = value if type(value) in (np.ndarray, np.memmap) else None
        while isinstance(whole, np.ndarray) and not isinstance(whole.base, mmap.mmap):
            whole = whole.base
        # The changes to a copy-on-write map are not in its file.
        if not isinstance(whole, np.memmap) or whole.mode == "c":
            return NotImplemented
        if not os.path.exists(whole.filename or ""):
            return NotImplemented
        file = (whole.filename, np.uint8, "c", whole.offset, whole.nbytes)
        start = value.ctypes.data - whole.ctypes.data
        return _mapped, (file, value.shape, value.dtype, start, value.strides)


def _mapped(file: Any, shape: Any, dtype: Any, start: int, strides: Any) -> np.ndarray:
    return np.ndarray(shape, dtype, np.memmap(*file), start, strides)


def _unpickled(source: bytes) -> _Fetcher:
    return _Fetcher(pickle.loads(source))


def _keep(batch: Any) -> Any:
    return batch
