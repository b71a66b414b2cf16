"""A pass over a dataset for its targets alone."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from netwrap._data.batch import Batch
from netwrap._data.batches import cut
from netwrap._data.inputs import Inputs, Stream
from netwrap._data.source import as_weights
from netwrap._tasks.general import Task


def scan_targets(inputs: Inputs, task: Task, size: int | None, limit: int | None) -> Any:
    """Read a dataset once for its targets and weights; a stream of no length, for one epoch."""
    batches: Iterator[Batch]
    if isinstance(inputs, Stream):
        endless = inputs.n_batches(size) is None
        batches = itertools.islice(inputs.scan(size), limit if endless else None)
    else:
        batches = map(inputs.take, cut(np.arange(len(inputs)), size or 128))
    labelled = itertools.takewhile(lambda batch: batch.y is not None, batches)
    parts: list[Any] = []
    for batch in labelled:
        parts.append(task.summary(task.read(batch.y), as_weights(batch.weight, all_zero_ok=True)))
        # Few parts, as many small ones between the batches would fragment the heap.
        while len(parts) > 1 and len(parts[-1][0]) >= len(parts[-2][0]):
            parts[-2:] = [_joined(parts[-2:])]
    return _joined(parts) if parts else (None, None)


def _joined(parts: list[Any]) -> tuple[Any, ...]:
    fields = zip(*parts, strict=True)
    return tuple(None if field[0] is None else np.concatenate(field) for field in fields)
