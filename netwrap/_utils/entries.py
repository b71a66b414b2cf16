"""Reading the entries of a stored state, which may come from a damaged file."""

from types import UnionType
from typing import Any

import numpy as np

from netwrap._utils.types import State


def entry(state: State, key: str, expected: type | UnionType) -> Any:
    """Return `state[key]`, or raise a `TypeError` if it is not of the `expected` type."""
    value = state[key]
    # A pickle keeps NumPy's scalars, where a file has Python's.
    plain = value.item() if isinstance(value, np.generic) else value
    if not isinstance(plain, expected):
        raise TypeError(f"its entry {key!r} is a {type(value).__name__}")
    return value


def check_counts(*values: object) -> None:
    """Raise a `TypeError` unless all are whole numbers of 0 or more."""
    for value in values:
        if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 0:
            raise TypeError("a size or its seed is no count")
