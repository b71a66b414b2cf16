"""Noticing rows that have missed a transformation which the training rows went through.

The values alone cannot tell: the later rows of a growing series differ from the earlier ones too.
So only a fit inside a `Pipeline` or a `TransformedTargetRegressor` is looked at, and rows count as
untransformed only if they are much more like what that got than like what it passed on.
"""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from netwrap._checks.names import refuse
from netwrap._checks.samples import BUDGET, sample
from netwrap._data.rows import Rows
from netwrap._model.trials import ignoring_faults

_MOST_ROWS = 1000
_FEWEST_ROWS = 20  # whose spread says something
_SHIFT = 1.0  # of a column's mean, in standard deviations, beyond four standard errors
_STRETCH = 3.0  # of a column's spread
_GROSS_SHIFT = 10.0  # of which one column is enough
_SHARE_OF_COLUMNS = 0.25
_RARE = 0.1  # a column that is constant but for this share of rows has an unsteady spread


def check_transformed(params: Mapping[str, Any], X: Any, other: Any, name: str) -> None:
    """Refuse the rows `other` if they have come past the earlier steps of a Pipeline."""
    for arguments in _fitting("sklearn.pipeline", "imblearn.pipeline"):
        pipeline = arguments["self"]
        is_routed = name in (getattr(pipeline, "transform_input", None) or ())
        if len(pipeline.steps) > 1 and not is_routed and _are_raw(other, arguments["X"], X):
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


def check_transformed_targets(params: Mapping[str, Any], y: Any, y_val: Any) -> None:
    """Refuse a `y_val` that has come past a `TransformedTargetRegressor`."""
    if any(_are_raw(y_val, arguments["y"], y) for arguments in _fitting("sklearn.compose")):
        refuse(
            params,
            "untransformed_rows",
            "A TransformedTargetRegressor has transformed y, but not y_val. Use valid_split in "
            "place of X_val and y_val, or transform y_val yourself.",
        )


def _fitting(*packages: str) -> Iterator[dict[str, Any]]:
    """Yield the variables of each `fit` in these packages that has led to this call."""
    frame = inspect.currentframe()
    while frame is not None:
        is_theirs = frame.f_globals.get("__name__", "").startswith(packages)
        if is_theirs and frame.f_code.co_name in ("fit", "fit_transform", "fit_predict"):
            yield dict(frame.f_locals)
        frame = frame.f_back


def _are_raw(rows: Any, raw: Any, transformed: Any) -> bool:
    """Tell whether `rows` clearly differ from the `transformed` ones, and are like the `raw`."""
    with ignoring_faults():
        new = _spread_sample(rows)
        known = _spread_sample(transformed)
        shift, stretch = _differences(new, known)
        is_steady = (known != np.nanmedian(known, 0)).mean(0) > _RARE
        is_unlike = (shift > _SHIFT) | (is_steady & (stretch > np.log(_STRETCH)))
        is_gross = is_steady & (shift > _GROSS_SHIFT)
        if is_unlike.mean() < _SHARE_OF_COLUMNS and not is_gross.any():
            return False
        from_raw = np.add(*_differences(new, _spread_sample(raw)))
        return bool(from_raw[is_unlike].sum() < 0.5 * (shift + stretch)[is_unlike].sum())
    return False


def _differences(new: np.ndarray, known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return how far each column's mean is off, in standard deviations, and its log spread."""
    spread = np.nanstd(known, 0)
    shift = abs(np.nanmean(new, 0) - np.nanmean(known, 0)) / spread
    shift = np.maximum(shift - 4 / np.sqrt(len(new)), 0)
    stretch = abs(np.log(np.nanstd(new, 0) / spread))
    if len(new) < _FEWEST_ROWS:
        stretch = np.zeros_like(stretch)
    # A constant column says nothing.
    return np.nan_to_num(shift, posinf=0), np.nan_to_num(stretch, posinf=0)


def _spread_sample(data: Any) -> np.ndarray:
    n_rows = len(Rows(data))
    width = sample(data, np.arange(1)).size
    count = min(n_rows, _MOST_ROWS, max(BUDGET // width, _FEWEST_ROWS))
    return sample(data, np.linspace(0, n_rows - 1, count, dtype=int))
