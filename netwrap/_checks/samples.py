"""Some rows of the user's data as a matrix of numbers, whatever its type."""

import zlib

import numpy as np

from netwrap._data.columns import is_frame, to_numpy
from netwrap._data.rows import is_dataset, map_fields, select_fields, unwrapped
from netwrap._utils.nested import leaves
from netwrap._utils.types import UserData

SAMPLE_BUDGET = 2**19  # numbers in a sample


def sample(data: UserData, rows: np.ndarray) -> np.ndarray:
    """Return these rows, each flattened. Text and dates become numbers that are equal if they are.

    It raises an error for rows of unequal length.
    """
    data = unwrapped(data)
    if is_dataset(data):
        return _as_numbers(np.array([_flat_item(data[row]) for row in rows.tolist()]))
    parts: list[np.ndarray] = []

    def add(field: UserData) -> None:
        if field is not None:
            values = np.asarray(field) if is_frame(field) else to_numpy(field)
            parts.append(_as_numbers(values.reshape(len(rows), -1)))

    map_fields(add, select_fields(data, rows))
    return np.hstack(parts)


def row_width(data: UserData) -> int:
    """Count the numbers in a row of a `sample`."""
    return sample(data, np.arange(1)).size


def _flat_item(item: object) -> np.ndarray:
    return np.concatenate([np.ravel(to_numpy(leaf)) for leaf in leaves(item)])


def _as_numbers(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind in "biuf":
        return values.astype(np.float64)
    return np.column_stack([_column_as_numbers(column) for column in values.T])


def _column_as_numbers(column: np.ndarray) -> np.ndarray:
    try:
        return column.astype(np.float64)
    except (TypeError, ValueError):
        return np.array([_as_number(value) for value in column])


def _as_number(value: UserData) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        # Unlike `hash`, a checksum is the same in every process.
        return float(zlib.crc32(str(value).encode(errors="replace")))
