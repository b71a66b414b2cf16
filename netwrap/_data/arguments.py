"""Slips in the arguments of `fit`, which later code would report as something else."""

from typing import Any

import numpy as np

from netwrap._data.columns import to_numpy
from netwrap._data.rows import several_inputs_hint

_LARGEST_TARGET = 1e150  # the squares of targets, summed over the rows, must fit a float64
_FEWEST_ROWS = 20  # among fewer, most rows may well have a class of their own
_EXACT_INTEGERS = 2.0**53  # beyond this every float is a whole number


def check_arguments(X: Any, y: Any) -> None:
    """Refuse a column's name as `y`, and several inputs in a list."""
    if isinstance(y, str):
        raise ValueError(
            f"y is the text {y[:50]!r}, but must hold a target for each row. If that names a "
            f"column, pass its values and leave it out of X: fit(X.drop(columns={y[:50]!r}), "
            f"X[{y[:50]!r}])."
        )
    hint = several_inputs_hint(X)
    shape = (len(y),) if isinstance(y, list) else getattr(y, "shape", ())
    if hint and shape and len(X) != shape[0] == X[0].shape[0]:
        raise ValueError(f"X has {len(X)} rows, and y has {shape[0]}.{hint}")


def as_groups(groups: Any) -> np.ndarray:
    """Convert `groups` to an array that can be sorted."""
    array = to_numpy(groups)
    if not array.ndim:
        raise ValueError(f"groups is {groups!r}, but must hold a value for each row.")
    # In a list of texts, NumPy turns NaN into "nan".
    values = np.asarray(groups, object) if array.dtype.kind in "US" else array
    if values.dtype == object:
        missing = np.array([_is_missing(value) for value in values.flat])
    else:
        missing = values != values
    if missing.any():
        raise ValueError(
            f"groups has a missing value in row {missing.argmax()}, which could belong to any "
            "group. Drop such rows, or fill in a group for them."
        )
    if array.dtype == object and len({isinstance(value, str) for value in array.flat}) > 1:
        return array.astype(str)  # texts and numbers have no common order
    return array


def refuse_amounts_as_labels(classes: np.ndarray, n_rows: int) -> None:
    """Refuse fractions written as text, and huge floats, where most rows have their own."""
    if n_rows <= _FEWEST_ROWS or len(classes) <= n_rows / 2 or classes.dtype.kind not in "fOUS":
        return
    try:
        numbers = classes.astype(np.float64)
    except (TypeError, ValueError):
        return
    is_text = classes.dtype.kind != "f"
    are_amounts = numbers != np.trunc(numbers) if is_text else abs(numbers) > _EXACT_INTEGERS
    if are_amounts.any():
        raise ValueError(
            f"Unknown label type: continuous. y has {len(classes)} different numbers"
            f"{' as text' if is_text else ''} in {n_rows} rows, such as {classes.tolist()[-1]!r}. "
            "To predict them, pass y.astype(float) to NeuralNetRegressor or TabularRegressor. If "
            "they are classes, number them with a LabelEncoder."
        )


def refuse_unscalable(y: np.ndarray) -> None:
    """Refuse targets whose variance would overflow, or vanish, in float64."""
    if y.dtype.kind != "f" or y.dtype.itemsize < 8 or not y.size:
        return
    sizes = np.fmax(-np.fmin.reduce(y, axis=0), np.fmax.reduce(y, axis=0)).ravel()
    extreme = (sizes > _LARGEST_TARGET) | ((sizes > 0) & (sizes < 1 / _LARGEST_TARGET))
    if extreme.any():
        raise ValueError(
            f"y reaches {sizes[extreme][0]:.0e}, whose square is beyond the range of floats, so it "
            "can be neither scaled nor scored. Divide y by a constant, or take its logarithm."
        )


def _is_missing(value: Any) -> bool:
    # pandas' NA has no truth value, also not in a comparison.
    return value is None or type(value).__name__ == "NAType" or bool(value != value)
