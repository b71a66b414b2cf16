"""Checking what `fit` gets beside `X`: targets, weights and groups.

Later code would report these mistakes as something else, or not at all.
"""

import numpy as np
import torch

from netwrap._data.batch import EXACT_UP_TO
from netwrap._data.columns import check_finite, to_numpy
from netwrap._data.rows import several_inputs_hint
from netwrap._utils.types import UserData

_LARGEST_TARGET = 1e150  # the squares of targets, summed over the rows, must fit a float64
_FEWEST_ROWS = 20  # among fewer, most rows may well have a class of their own
# If the heaviest weight lies between these, single precision holds the sums of the weights.
_TINY_WEIGHT = 1e-9
_HUGE_WEIGHT = 1e18

PASS_GROUPS = (
    "scikit-learn's cross-validation gives its groups to the splitter alone: add "
    "params={'groups': groups}, or enable metadata routing."
)


def check_arguments(X: UserData, y: UserData) -> None:
    """Refuse a column's name as `y`, and several inputs in a list."""
    if isinstance(y, str):
        name = y[:50]
        raise ValueError(
            f"y is the text {name!r}, but must hold a target for each row. If that names a "
            f"column, pass its values and leave it out of X: fit(X.drop(columns={name!r}), "
            f"X[{name!r}])."
        )
    hint = several_inputs_hint(X)
    y_shape = (len(y),) if isinstance(y, list) else getattr(y, "shape", ())
    if not hint or not y_shape:
        return
    n_targets = y_shape[0]
    if len(X) != n_targets and X[0].shape[0] == n_targets:
        raise ValueError(f"X has {len(X)} rows, and y has {n_targets}.{hint}")


def as_weights(weight: UserData, *, all_zero_ok: bool = False) -> np.ndarray | None:
    """Check sample weights. `all_zero_ok` is for those of one batch, which keep their scale."""
    if weight is None:
        return None
    array = to_numpy(weight).astype(np.float64, copy=False)
    if array.ndim != 1:
        raise ValueError(f"sample_weight must have one number per row, got shape {array.shape}.")
    check_finite(array, "sample_weight", torch.float32 if all_zero_ok else torch.float64)
    if (array < 0).any():
        raise ValueError("Negative values in sample_weight: weights must be 0 or more.")
    if all_zero_ok:
        return array
    if not array.any():
        raise ValueError("Sample weights must contain at least one non-zero number.")
    heaviest = array.max()
    if _TINY_WEIGHT < heaviest < _HUGE_WEIGHT:
        return array
    return array / heaviest  # only their ratios count


def as_groups(groups: UserData) -> np.ndarray:
    """Convert `groups` to an array that can be sorted."""
    array = to_numpy(groups)
    if not array.ndim:
        raise ValueError(f"groups is {groups!r}, but must hold a value for each row.")
    # In a list of texts, NumPy turns NaN into "nan".
    values = np.asarray(groups, object) if array.dtype.kind in "US" else array
    if values.dtype == object:
        missing = np.array([_is_missing(value) for value in values.flat])
    else:
        missing = values != values  # NaN and NaT
    if missing.any():
        raise ValueError(
            f"groups has a missing value in row {missing.argmax()}, which could belong to any "
            "group. Drop such rows, or fill in a group for them."
        )
    if array.dtype == object:
        is_text = [isinstance(value, str) for value in array.flat]
        if any(is_text) and not all(is_text):
            return array.astype(str)  # texts and numbers have no common order
    return array


def checked_groups(groups: UserData, n_rows: int) -> np.ndarray:
    """Convert `groups`, which must have an entry for each row."""
    array = as_groups(groups)
    if len(array) != n_rows:
        raise ValueError(f"groups has {len(array)} entries for {n_rows} rows.")
    return array


def _is_missing(value: object) -> bool:
    # pandas' NA has no truth value, also not in a comparison.
    return value is None or type(value).__name__ == "NAType" or bool(value != value)


def refuse_amounts_as_labels(classes: np.ndarray, n_rows: int) -> None:
    """Refuse fractions written as text, and huge floats, where most rows have another label."""
    if n_rows <= _FEWEST_ROWS or len(classes) <= n_rows / 2 or classes.dtype.kind not in "fOUS":
        return
    try:
        numbers = classes.astype(np.float64)
    except (TypeError, ValueError):
        return
    if classes.dtype.kind == "f":
        # Every float beyond this is a whole number, so scikit-learn takes it for a class.
        are_amounts = abs(numbers) > EXACT_UP_TO[torch.float64]
        what = "numbers"
    else:
        are_amounts = numbers != np.trunc(numbers)
        what = "numbers as text"
    if are_amounts.any():
        raise ValueError(
            f"Unknown label type: continuous. y has {len(classes)} different {what} in {n_rows} "
            f"rows, such as {classes.tolist()[-1]!r}. To predict them, pass y.astype(float) to "
            "NeuralNetRegressor or TabularRegressor. If they are classes, number them with a "
            "LabelEncoder."
        )


def refuse_unscalable(y: np.ndarray) -> None:
    """Refuse targets whose variance would overflow, or vanish, in float64."""
    if y.dtype.kind != "f" or y.dtype.itemsize < 8 or not y.size:
        return
    lowest = np.fmin.reduce(y, axis=0)
    highest = np.fmax.reduce(y, axis=0)
    sizes = np.fmax(-lowest, highest).ravel()
    is_huge = sizes > _LARGEST_TARGET
    is_tiny = (sizes > 0) & (sizes < 1 / _LARGEST_TARGET)
    extreme = sizes[is_huge | is_tiny]
    if len(extreme):
        raise ValueError(
            f"y reaches {extreme[0]:.0e}, whose square is beyond the range of floats, so it "
            "can be neither scaled nor scored. Divide y by a constant, or take its logarithm."
        )
