"""Noticing rows that have missed a transformation which the training rows went through.

The values alone cannot tell: the later rows of a growing series differ from the earlier ones too.
So only a fit inside a `Pipeline` or a `TransformedTargetRegressor` is looked at.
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
    for pipeline in _fitting("sklearn.pipeline", "imblearn.pipeline"):
        is_routed = name in (getattr(pipeline, "transform_input", None) or ())
        if len(pipeline.steps) > 1 and not is_routed and _differ(X, other):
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
    if any(True for _ in _fitting("sklearn.compose")) and _differ(y, y_val):
        refuse(
            params,
            "untransformed_rows",
            "A TransformedTargetRegressor has transformed y, but not y_val. Use valid_split in "
            "place of X_val and y_val, or transform y_val yourself.",
        )


def _fitting(*packages: str) -> Iterator[Any]:
    """Yield the estimators of these packages whose `fit` has led to this call."""
    frame = inspect.currentframe()
    while frame is not None:
        is_theirs = frame.f_globals.get("__name__", "").startswith(packages)
        if is_theirs and frame.f_code.co_name in ("fit", "fit_transform", "fit_predict"):
            yield frame.f_locals["self"]
        frame = frame.f_back


def _differ(data: Any, other: Any) -> bool:
    """Tell whether columns differ in place or spread, by far more than two samples would."""
    with ignoring_faults():
        known = _spread_sample(data)
        new = _spread_sample(other)
        spread = np.nanstd(known, 0)
        varies = spread > 0
        shift = abs(np.nanmean(new, 0) - np.nanmean(known, 0))[varies] / spread[varies]
        shift -= 4 / np.sqrt(len(new))
        stretch = np.nanstd(new, 0)[varies] / spread[varies]
        is_steady = (known != np.nanmedian(known, 0)).mean(0)[varies] > _RARE
        is_stretched = (stretch > _STRETCH) | (stretch < 1 / _STRETCH)
        is_stretched &= is_steady & (len(new) >= _FEWEST_ROWS)
        is_gross = is_steady & (shift > _GROSS_SHIFT)
        return bool(is_gross.any() or ((shift > _SHIFT) | is_stretched).mean() >= _SHARE_OF_COLUMNS)
    return False


def _spread_sample(data: Any) -> np.ndarray:
    n_rows = len(Rows(data))
    width = sample(data, np.arange(1)).size
    count = min(n_rows, _MOST_ROWS, max(BUDGET // width, _FEWEST_ROWS))
    return sample(data, np.linspace(0, n_rows - 1, count, dtype=int))
