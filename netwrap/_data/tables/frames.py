"""Cutting a table of any library into columns, and finding among them those of the fit."""

import sys
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
import torch
from sklearn.utils import check_array
from torch.utils.data import DataLoader, Dataset

from netwrap._data.columns import (
    MOST_NAMES_SHOWN,
    column_names,
    is_frame,
    is_from,
    lazy_frame_error,
    to_numpy,
    without_index,
)
from netwrap._data.rows import is_lazy, same_count
from netwrap._data.tables.reading import (
    FEW_ROWS,
    ArrowColumn,
    PandasColumn,
    PolarsColumn,
    TableColumn,
)
from netwrap._utils.errors import warn
from netwrap._utils.types import UserData

MAX_COLUMNS = 10_000
NAMES_DIFFER = "The feature names should match those that were passed during fit."  # as in sklearn

Name = str | int


def read_columns(X: UserData, *, needs_types: bool = True) -> list[TableColumn]:
    """List the columns of a table. Those of an array are named by their positions.

    Only the layout `needs_types`: afterwards, the values alone count.
    """
    if _is_records(X):
        return _from_records(X)
    is_arrow = _is_arrow(X)
    if is_arrow:
        X = without_index(X)
    elif not is_frame(X):
        X = _as_array(X)
    n_rows, n_columns = X.shape
    _check_size(n_rows, n_columns)
    if isinstance(X, np.ndarray):
        return [TableColumn(position, values) for position, values in enumerate(X.T)]

    is_pandas = is_from(X, "pandas", "DataFrame")
    names = _distinct_names(X.columns.tolist() if is_pandas else column_names(X))
    if is_arrow:
        return list(map(ArrowColumn, names, X.columns))
    if not is_pandas:
        return list(map(PolarsColumn, names, X.get_columns()))
    if n_rows < FEW_ROWS and not needs_types:  # making a Series of each column takes longer
        return list(map(TableColumn, names, X.to_numpy(object).T))
    return list(map(_from_pandas, names, [series for _, series in X.items()]))


def in_fitted_order(
    X: UserData, fitted: list[Name], optional: Collection[Name] = ()
) -> list[TableColumn]:
    """Pick the `fitted` columns of `X`: by name, or by position if one side has no names."""
    columns = read_columns(X, needs_types=False)
    names = [column.name for column in columns]
    if names == fitted:
        return columns
    had_names = _are_names(fitted)
    is_array = not (is_frame(X) or _is_arrow(X) or _is_records(X))
    has_same_names = not is_array and set(names) == set(fitted)
    if has_same_names or (had_names and _are_names(names)):
        return _by_name(columns, fitted, optional)
    if len(columns) != len(fitted):
        raise ValueError(
            f"X has {len(columns)} features, but netwrap is expecting {len(fitted)} features "
            "as input."
        )
    if had_names:
        warn("X does not have valid feature names, but the net was fitted with feature names")
    else:
        warn("X has feature names, but the net was fitted without feature names")
    return columns


def _by_name(
    columns: list[TableColumn], fitted: list[Name], optional: Collection[Name]
) -> list[TableColumn]:
    """Find each fitted column by its name, or else by that name in another case or padded."""
    found = {column.name: column for column in columns}
    lacking = [name for name in fitted if name not in found]
    unseen = found.keys() - set(fitted)
    candidates = _by_spelling(unseen) if lacking else {}
    for spelling, names in _by_spelling(lacking).items():
        if len(names) == len(candidates.get(spelling, ())) == 1:
            (given,) = candidates[spelling]
            found[names[0]] = found[given]
            unseen.remove(given)
    for name in optional:
        found.setdefault(name, TableColumn(name, np.full(len(columns[0].data), np.nan)))
    missing = [name for name in lacking if name not in found]
    if missing:
        raise ValueError(
            f"{NAMES_DIFFER}\n{_list_names('unseen at fit time', unseen)}"
            + _list_names("seen at fit time, yet now missing", missing)
        )
    return [found[name] for name in fitted]


def _by_spelling(names: Iterable[Name]) -> dict[str, list[Name]]:
    groups: dict[str, list[Name]] = {}
    for name in names:
        spelling = unicodedata.normalize("NFKC", str(name)).strip().casefold()
        groups.setdefault(spelling, []).append(name)
    return groups


def _are_names(names: list[Name]) -> bool:
    """Tell names from the positions that stand in for them."""
    return names != list(range(len(names)))


def _list_names(title: str, names: Iterable[Name]) -> str:
    lines = [f"- {name}\n" for name in sorted(names, key=str)]
    if not lines:
        return ""
    if len(lines) > MOST_NAMES_SHOWN:
        lines = [*lines[:MOST_NAMES_SHOWN], "- ...\n"]
    return f"Feature names {title}:\n{''.join(lines)}"


# The kinds of tables


def _is_arrow(X: object) -> bool:
    return hasattr(type(X), "column_names") and hasattr(type(X), "schema")


def _is_records(X: UserData) -> bool:
    """Tell whether `X` is a dict, a list of dicts, or one row of a pandas frame."""
    if isinstance(X, list | tuple):
        return bool(X) and isinstance(X[0], Mapping)
    if is_from(X, "pandas", "Series"):
        return X.index.inferred_type == "string"
    return isinstance(X, Mapping)


def _from_records(X: UserData) -> list[TableColumn]:
    """Read a list of rows, one row, or a dict of columns. A row may lack some keys."""
    by_name: dict[object, Sequence[object]]
    if isinstance(X, list | tuple):
        if not all(isinstance(row, Mapping) for row in X):
            raise TypeError("X is a list of dicts, but some of its rows are no dicts.")
        keys = dict.fromkeys(key for row in X for key in row)
        _check_size(len(X), len(keys))
        by_name = _columns_of_rows(X, list(keys))
    elif all(map(_is_column, dict(X).values())):
        by_name = dict(X)
    else:
        by_name = {key: [value] for key, value in X.items()}
    n_rows = same_count([len(x) for x in by_name.values()], "The columns of X") if by_name else 1
    _check_size(n_rows, len(by_name))
    arrays = [np.fromiter(values, object, n_rows) for values in by_name.values()]
    return list(map(TableColumn, _distinct_names(by_name), arrays))


def _columns_of_rows(rows: UserData, keys: list[Name]) -> dict[object, Sequence[object]]:
    """Collect each key's values. Spellings of one key are one column, unless a row has several."""
    columns: dict[object, list[object]] = {key: [row.get(key) for row in rows] for key in keys}
    for first, *others in _by_spelling(keys).values():
        if others and all(sum(key in row for key in (first, *others)) < 2 for row in rows):
            for other in others:
                pairs = zip(columns[first], columns.pop(other), strict=True)
                columns[first] = [b if a is None else a for a, b in pairs]
    return dict(columns)


def _is_column(value: object) -> bool:
    return isinstance(value, list | tuple | range) or len(getattr(value, "shape", ())) == 1


def _from_pandas(name: Name, series: UserData) -> TableColumn:
    if hasattr(series.dtype, "pyarrow_dtype"):
        return ArrowColumn(name, sys.modules["pyarrow"].array(series))
    if isinstance(series.dtype, sys.modules["pandas"].PeriodDtype):
        series = series.dt.to_timestamp()
    return PandasColumn(name, series)


def _as_array(X: object) -> np.ndarray:
    if is_lazy(X):
        raise lazy_frame_error(X, "X")
    if isinstance(X, Dataset | DataLoader):
        raise TypeError(f"X must be a frame or a 2D array, not a {type(X).__name__}.")
    if isinstance(X, torch.Tensor):
        X = to_numpy(X)
    elif isinstance(X, np.ma.MaskedArray):
        X = np.ma.filled(X.astype(object), np.nan)
    elif isinstance(X, list | tuple):
        X = np.array(X, dtype=object)  # or one text would turn all numbers into text
    return check_array(X, dtype=None, ensure_all_finite=False, input_name="X")


def _check_size(n_rows: int, n_columns: int) -> None:
    if not n_rows or not n_columns:
        lacking = "feature" if n_rows else "sample"
        raise ValueError(
            f"Found a table with 0 {lacking}(s) (shape={(n_rows, n_columns)}) while a minimum of 1 "
            "is required."
        )
    if n_columns > MAX_COLUMNS:
        raise ValueError(
            f"X has {n_columns:,} columns, and a table may have {MAX_COLUMNS:,}. Select some, or "
            "reduce them in a Pipeline, as with PCA."
        )


def _distinct_names(given: Iterable[object]) -> list[Name]:
    names = [name if type(name) is int else str(name) for name in given]
    if len(set(names)) < len(names):
        repeated = sorted({name for name in names if names.count(name) > 1}, key=str)
        raise ValueError(f"X has several columns named {repeated}. Rename or drop them.")
    return names
