"""Some rows of the user's data as a matrix of numbers, whatever its type."""

import zlib
from typing import Any

import numpy as np
from torch.utils.data import TensorDataset

from netwrap._data.columns import is_frame, to_numpy
from netwrap._data.rows import Rows, is_dataset, map_fields, select_fields
from netwrap._utils.nested import leaves

BUDGET = 2**19  # numbers in a sample


def unwrapped(data: Any) -> Any:
    """Return what `Rows` holds; of a `TensorDataset`, its tensors."""
    data = data.data if isinstance(data, Rows) else data
    return data.tensors if type(data) is TensorDataset else data


def sample(data: Any, rows: np.ndarray) -> np.ndarray:
    """Return these rows, each flattened. Text and dates become numbers that are equal if they are.

    It raises an error for rows of unequal length.
    """
    data = unwrapped(data)
    if is_dataset(data):
        items = [[np.ravel(to_numpy(x)) for x in leaves(data[row])] for row in rows.tolist()]
        return _as_numbers(np.array([np.concatenate(item) for item in items]))
    parts: list[np.ndarray] = []

    def add(field: Any) -> None:
        if field is not None:
            values = np.asarray(field) if is_frame(field) else to_numpy(field)
            parts.append(_as_numbers(values.reshape(len(rows), -1)))

    map_fields(add, select_fields(data, rows))
    return np.hstack(parts)


def _as_numbers(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind in "biuf":
        return values.astype(np.float64)
    return np.column_stack([_column_as_numbers(column) for column in values.T])


def _column_as_numbers(column: np.ndarray) -> np.ndarray:
    try:
        return column.astype(np.float64)
    except (TypeError, ValueError):
        return np.array([_as_number(value) for value in column])


def _as_number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        return float(zlib.crc32(str(value).encode(errors="replace")))
