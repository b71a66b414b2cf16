"""The first few rows of the data, which size a module and show what it does."""

import numpy as np

from netwrap._data.batch import Batch
from netwrap._data.inputs import Inputs, Stream
from netwrap._data.source import Source

_PROBE_ROWS = 8


def first_rows(inputs: Inputs, size: int | None, scanned: bool = False) -> Batch:
    """Read a few rows, with a dataset's raw targets."""
    if not isinstance(inputs, Stream):
        return inputs.take(np.arange(min(len(inputs), size or _PROBE_ROWS, _PROBE_ROWS)))
    first = inputs.peek(size)
    if first is None and scanned:
        raise ValueError(
            "The stream can be read only once, and a pass for its targets has used it up. Avoid "
            "that pass: name a classifier's labels in `classes`, or set scale_target=False."
        )
    if first is None:
        raise ValueError("X has no rows: the stream is empty.")
    return first


def first_batch(source: Source, size: int | None, first: Batch | None) -> Batch:
    """Return the `first_rows` as a step gets them."""
    first = first or first_rows(source.inputs, size)
    if isinstance(source.inputs, Stream):
        return source.encode(first)
    return source.take(np.arange(first.n_rows))
