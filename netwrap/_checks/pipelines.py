"""Noticing rows that have missed a transformation which the training rows went through.

The values alone cannot tell: the later rows of a growing series differ from the earlier ones too.
So only a fit inside a `Pipeline` or a `TransformedTargetRegressor` is looked at, and rows count as
untransformed only if they are much more like what that got than like what it passed on.
"""

import inspect
from collections.abc import Iterator

import numpy as np

from netwrap._checks.catalog import refuse
from netwrap._checks.samples import SAMPLE_BUDGET, row_width, sample
from netwrap._data.rows import Rows
from netwrap._model.snapshot import ignoring_errors
from netwrap._utils.types import Params, UserData

_MOST_ROWS = 1000  # in a sample
_FEWEST_ROWS = 20  # whose spread says something

# When a column is unlike another
_STANDARD_ERRORS = 4  # by which the mean of a sample may be off by chance
_SHIFT = 1.0  # of its mean beyond that, in standard deviations
_STRETCH = 3.0  # the ratio of their spreads
_RARE = 0.1  # a column that is constant but for this share of rows has an unsteady spread

# When rows are unlike others
_SHARE_OF_COLUMNS = 0.25
_GROSS_SHIFT = 10.0  # of which one column is enough
_MUCH_CLOSER = 0.5  # their distance from the raw rows, as a share of that from the transformed


def check_transformed(params: Params, X: UserData, other: UserData, name: str) -> None:
    """Refuse the rows `other` if they have bypassed the earlier steps of a Pipeline."""
    for arguments in _enclosing_fits("sklearn.pipeline", "imblearn.pipeline"):
        pipeline = arguments["self"]
        routed = getattr(pipeline, "transform_input", None)
        if len(pipeline.steps) <= 1 or (routed and name in routed):
            continue
        if not _are_raw(other, arguments["X"], X):
            continue
        if name == "X_val":
            remedy = "Give the Pipeline transform_input=['X_val'], and enable metadata routing."
        else:
            remedy = "Transform all rows before the fit, without a Pipeline."
        refuse(
            params,
            "untransformed_rows",
            f"{name} has not gone through the Pipeline's earlier steps: its values are unlike "
            f"those of X. {remedy}",
        )


def check_transformed_targets(params: Params, y: UserData, y_val: UserData) -> None:
    """Refuse a `y_val` that has bypassed a `TransformedTargetRegressor`."""
    fits = _enclosing_fits("sklearn.compose")
    if any(_are_raw(y_val, arguments["y"], y) for arguments in fits):
        refuse(
            params,
            "untransformed_rows",
            "A TransformedTargetRegressor has transformed y, but not y_val. Use valid_split in "
            "place of X_val and y_val, or transform y_val yourself.",
        )


def _enclosing_fits(*packages: str) -> Iterator[Params]:
    """Yield the variables of each `fit` in these packages that has led to this call."""
    frame = inspect.currentframe()
    while frame is not None:
        is_in_packages = frame.f_globals.get("__name__", "").startswith(packages)
        if is_in_packages and frame.f_code.co_name in ("fit", "fit_transform", "fit_predict"):
            yield dict(frame.f_locals)
        frame = frame.f_back


def _are_raw(rows: UserData, raw: UserData, transformed: UserData) -> bool:
    """Tell whether `rows` clearly differ from the `transformed` ones, and are like the `raw`."""
    with ignoring_errors():
        new = _spread_sample(rows)
        known = _spread_sample(transformed)
        shift, stretch = _differences(new, known)
        is_steady = (known != np.nanmedian(known, 0)).mean(0) > _RARE
        is_unlike = (shift > _SHIFT) | (is_steady & (stretch > np.log(_STRETCH)))
        is_gross = is_steady & (shift > _GROSS_SHIFT)
        if is_unlike.mean() < _SHARE_OF_COLUMNS and not is_gross.any():
            return False
        raw_shift, raw_stretch = _differences(new, _spread_sample(raw))
        from_raw = (raw_shift + raw_stretch)[is_unlike].sum()
        from_transformed = (shift + stretch)[is_unlike].sum()
        return bool(from_raw < _MUCH_CLOSER * from_transformed)
    return False


def _differences(new: np.ndarray, known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return how far each column's mean is off, in standard deviations, and its log spread."""
    spread = np.nanstd(known, 0)
    shift = abs(np.nanmean(new, 0) - np.nanmean(known, 0)) / spread
    shift = np.maximum(shift - _STANDARD_ERRORS / np.sqrt(len(new)), 0)
    stretch = abs(np.log(np.nanstd(new, 0) / spread))
    if len(new) < _FEWEST_ROWS:
        stretch = np.zeros_like(stretch)
    # A constant column says nothing.
    return np.nan_to_num(shift, posinf=0), np.nan_to_num(stretch, posinf=0)


def _spread_sample(data: UserData) -> np.ndarray:
    n_rows = len(Rows(data))
    affordable = max(SAMPLE_BUDGET // row_width(data), _FEWEST_ROWS)
    count = min(n_rows, _MOST_ROWS, affordable)
    return sample(data, np.linspace(0, n_rows - 1, count, dtype=int))
