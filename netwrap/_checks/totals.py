"""Noticing a row of totals, as a spreadsheet has below or above its table."""

import contextlib

import numpy as np

from netwrap._checks.catalog import is_skipped, refuse
from netwrap._data.columns import to_numpy
from netwrap._data.tables.frames import read_columns
from netwrap._data.tables.reading import NUMBERS, TableColumn
from netwrap._utils.types import Params, UserData

_FEWEST_TERMS = 10  # that are not 0; fewer may add up to another row's value by chance
_TOLERANCE = 1e-6  # of the sum
_ROUNDING = 0.01  # of a sum that has been rounded


def check_totals(params: Params, X: UserData, y: UserData) -> None:
    """Refuse a table whose first or last row holds the sum of the others, in any column."""
    if is_skipped(params, "totals_row"):
        return
    columns = {f"column {column.name!r}": column for column in read_columns(X)}
    with contextlib.suppress(TypeError, ValueError):  # the task says what is wrong with `y`
        targets = np.squeeze(to_numpy(y))
        if targets.ndim == 1 and targets.dtype.kind in "iuf":
            columns["y"] = TableColumn("y", targets)
    for name, column in columns.items():
        if column.is_categorical():
            continue
        kind, values = column.uncached().quantities()
        if kind != NUMBERS:
            continue
        # A note may follow the totals, or a title come before them.
        first, last = np.flatnonzero(~np.isnan(values))[[0, -1]]
        for row, which in (last, "last"), (first, "first"):
            if _is_sum_of_others(values, row):
                refuse(
                    params,
                    "totals_row",
                    f"Row {row} of X, the {which}, is a row of totals: in "
                    f"{name}, its {values[row]:g} is the sum of all other rows. Drop it from X "
                    "and y.",
                )


def _is_sum_of_others(values: np.ndarray, row: int) -> bool:
    total = values[row]
    others = np.nan_to_num(np.delete(values, row))
    if np.count_nonzero(others) < _FEWEST_TERMS or not abs(others).max() < abs(total) < np.inf:
        return False
    is_rounded = any(round(others.sum(), digits) == total for digits in range(3))
    tolerance = _ROUNDING if is_rounded else _TOLERANCE
    return bool(abs(others.sum() - total) <= tolerance * abs(total))
