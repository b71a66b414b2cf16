"""Removing the warning filters that overlapping threads leave behind.

scikit-learn checks each array under `warnings.catch_warnings`, which puts back the list of filters
that it found. If two threads overlap in it, the filter of the first stays for good.
"""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import cast

import numpy as np

from netwrap._utils.errors import is_spent_filter

_OF_SKLEARN = [
    ("error", None, category, None, 0)
    for category in (np.exceptions.ComplexWarning, np.exceptions.VisibleDeprecationWarning)
]

_lock = threading.Lock()
_blocks: list[list[object]] = []  # for each open block, the filters from before the first one


@contextlib.contextmanager
def no_filters_left_behind() -> Iterator[None]:
    """Clean up when the last of such blocks ends. Filters that the user adds meanwhile stay."""
    with _lock:
        before: list[object] = _blocks[0] if _blocks else [*warnings.filters]
        _blocks.append(before)
    try:
        yield
    finally:
        with _lock:
            _blocks.pop()
            if not _blocks:
                filters = cast(list[object], warnings.filters)
                for each in list(filters):
                    if each not in before and (each in _OF_SKLEARN or is_spent_filter(each)):
                        filters.remove(each)
