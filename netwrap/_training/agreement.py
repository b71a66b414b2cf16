"""Checking that the workers of a distributed fit are about to run the same fit.

They share out rows by position, so with different data they would train on, and validate on,
an unnoticed mixture.
"""

from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler

from netwrap._data.casts import tensors
from netwrap._data.inputs import Arrays, Stream
from netwrap._data.source import Source
from netwrap._training.state import FitState

_SAMPLED_ROWS = 16
_SAME_DATA = (
    "Pass all rows, in the same order, on every worker: netwrap shares them out. Seed whatever "
    "splits, shuffles or generates them."
)


def require_agreement(fit: FitState) -> None:
    """Raise the same error on every worker if they differ in data, architecture or progress."""
    model = fit.model
    sources = [fit.source, *([fit.validation.source] if fit.validation else [])]
    for source in sources:
        _refuse_own_sharding(source)
    shapes = [x.shape for m in model.modules.values() for x in (*m.parameters(), *m.buffers())]
    progress = (len(model.history), fit.last_epoch, model.progress.step)
    samples = [values for source in sources for values in _sample(source)]
    main, *others = fit.workers.gather((samples, shapes, progress))
    for rank, (samples, shapes, progress) in enumerate(others, 1):
        if len(samples) != len(main[0]) or not all(map(_close, samples, main[0])):
            raise ValueError(f"Workers 0 and {rank} were given different data. {_SAME_DATA}")
        if shapes != main[1]:
            raise ValueError(f"Workers 0 and {rank} built modules of different shapes.")
        if progress != main[2]:
            raise ValueError(
                f"Worker 0 would train from epoch {main[2][0]} to {main[2][1]}, but worker {rank} "
                f"from {progress[0]} to {progress[1]}. Give all workers the same parameters, and "
                "keep checkpoints in a folder that all of them can read."
            )


def _refuse_own_sharding(source: Source) -> None:
    inputs = source.inputs
    options = vars(inputs.original) if isinstance(inputs, Stream) else inputs.reader.loader
    samplers = (options.get("sampler"), getattr(options.get("batch_sampler"), "sampler", None))
    if any(isinstance(s, DistributedSampler) and s.num_replicas > 1 for s in samplers):
        raise ValueError(
            "With a DistributedSampler only the main worker's rows would be used. Remove it: "
            "distributed=True shares out each batch."
        )


def _sample(source: Source) -> list[Any]:
    """Describe a source by a few numbers. Only the main worker reads a stream."""
    if isinstance(source.inputs, Stream):
        return []
    rows = source.rows()
    picked = rows[:: max(1, len(rows) // _SAMPLED_ROWS)]
    # A dataset or a collate function may augment at random, so its inputs prove nothing.
    fixed = isinstance(source.inputs, Arrays) and source.inputs.collate is None
    columns = [source.take_from((source.y, source.weight), picked)]
    columns += [source.inputs.take(picked).X] if fixed else []
    flat = (
        x.reshape(len(picked) if source.row_size else 1, -1).cpu().float() for x in tensors(columns)
    )
    return [len(rows), *(x.abs().nansum(1).numpy() for x in flat)]


def _close(a: Any, b: Any) -> bool:
    if isinstance(a, int) or np.shape(a) != np.shape(b):
        return np.array_equal(a, b)
    return np.allclose(a, b, rtol=1e-3, atol=1e-5)  # machines may round their preprocessing apart
