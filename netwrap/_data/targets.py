"""Targets that are no plain array: labels per token or pixel, and an object for each row."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

IGNORED = -100  # the label that torch's losses and Hugging Face's models skip
TARGET_KEYS = ("y", "label", "labels")


class Labels(np.ndarray):
    """Whole numbers in a narrow type, or in rows of unequal length. A batch gets them as int64."""

    def padded(self, rows: np.ndarray | slice) -> torch.Tensor:
        """Copy rows into a tensor, with `IGNORED` behind the short ones."""
        part = np.asarray(self)[rows]
        if part.dtype != object:
            return torch.from_numpy(part.astype(np.int64))
        whole = np.full((len(part), max(map(len, part), default=0)), IGNORED)
        for place, row in zip(whole, part, strict=True):
            place[: len(row)] = row
        return torch.from_numpy(whole)


def objects(rows: Iterable[Any]) -> np.ndarray:
    """Make a column of objects, whatever their shapes."""
    return np.fromiter(rows, object)


def as_lists(column: Any) -> Any:
    """Turn a polars or Arrow column of lists into Python's lists; leave all else as it is."""
    if hasattr(column, "to_pylist"):
        return column.to_pylist() if "list<" in str(getattr(column, "type", "")) else column
    is_polars = str(getattr(column, "dtype", "")).startswith(("List(", "Object"))
    return column.to_list() if is_polars else column


def is_listed(y: Any) -> bool:
    """Tell whether `y` is a list or a column whose rows may be anything."""
    is_objects = str(getattr(y, "dtype", "")) == "object"
    return (isinstance(y, Sequence) and not isinstance(y, tuple | str)) or (
        is_objects and len(y.shape) == 1
    )


def are_records(y: Any) -> bool:
    """Tell whether `y` has a dict for each row, as the targets of detection do."""
    return (is_listed(y) or isinstance(y, tuple)) and isinstance(next(iter(y), None), Mapping)


def length_of(row: Any) -> int | None:
    """Return the length of a sequence, or of the first one in a dict or tuple."""
    if isinstance(row, Mapping | tuple):
        found = map(length_of, row.values() if isinstance(row, Mapping) else row)
        length = next((n for n in found if n is not None), None)
        return len(row) if length is None and isinstance(row, tuple) else length
    return len(row) if isinstance(row, list) or getattr(row, "ndim", 0) > 0 else None


def ragged_rows(y: Any) -> np.ndarray | None:
    """Return `y` as a column of arrays, if its rows are sequences of unequal length."""
    y = as_lists(y)
    if not is_listed(y) or are_records(y) or length_of(next(iter(y), None)) is None:
        return None
    if len(set(map(length_of, y))) == 1:
        return None
    return objects(row.cpu().numpy() if torch.is_tensor(row) else np.asarray(row) for row in y)
