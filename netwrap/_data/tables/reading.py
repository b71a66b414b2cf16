"""The columns of any library's table, read so that their types no longer matter."""

import datetime as dt
import sys
from collections.abc import Mapping, Sized
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import torch
from sklearn.utils import check_array

from netwrap._data.columns import column_names, is_frame, to_numpy, without_index
from netwrap._data.rows import is_lazy

MAX_COLUMNS = 10_000
GAP = ""  # the label of a missing value

# What a column holds, in the words of messages. Stored encodings hold these words too.
NUMBERS, TEXT, NOTHING = "numbers", "text", "nothing"
NAIVE, AWARE = "dates without a time zone", "dates with a time zone"
TIMES, DURATIONS = "times of day", "durations"


@dataclass
class Column:
    """A column of Python objects or of a NumPy array. Subclasses read a library's own types."""

    name: str | int
    data: Any

    def is_categorical(self) -> bool:
        """Tell whether the type says that the values are categories."""
        return False

    def quantities(self) -> tuple[str, np.ndarray]:
        """Return what the column holds, and floats with NaN for gaps. Time is in seconds."""
        if typed := self._typed():
            kind, values = typed
            values = _seconds(values) if values.dtype.kind in "mM" else np.asarray(values, float)
            return NOTHING if np.isnan(values).all() else kind, values
        distinct, positions = self._distinct
        if set(map(type, distinct)) <= {float, int, type(None)}:
            return Column(self.name, np.array(distinct, float)[positions]).quantities()
        kinds, values = set(), np.empty(len(distinct))
        for i, value in enumerate(distinct):
            kind, values[i] = self._quantity(value)
            if kind == TEXT:
                return TEXT, np.full(len(positions), np.nan)
            kinds.add(kind)
        if len(kinds := kinds - {NOTHING}) > 1:
            raise ValueError(
                f"Column {self.name!r} mixes {' and '.join(sorted(kinds))}. Convert it to one type."
            )
        return kinds.pop() if kinds else NOTHING, values[positions]

    def labels(self) -> tuple[list[str], np.ndarray]:
        """Return the distinct values as sorted text, and each row's position among them."""
        distinct, positions = self._distinct
        labels = [x.strip() if type(x) is str else self._label(x) for x in distinct]
        ordered, ranks = _factorize(labels, sort=True)
        return ordered, ranks[positions]

    def _typed(self) -> tuple[str, np.ndarray] | None:
        """Read numbers and time in one call, where the type allows it."""
        kind = _KINDS.get(self.data.dtype.kind)
        return (kind, np.asarray(self.data)) if kind else None

    def _factorized(self) -> tuple[list[Any], np.ndarray]:
        return _factorize(list(self.data) if self.data.dtype.kind in "mM" else self.data.tolist())

    @cached_property
    def _distinct(self) -> tuple[list[Any], np.ndarray]:
        try:
            return self._factorized()
        except TypeError as error:  # unhashable
            raise self._nested() from error

    def _quantity(self, value: Any) -> tuple[str, float]:
        if isinstance(value, str | bytes):
            return TEXT if value.strip() else NOTHING, np.nan
        if value is None or type(value).__name__ in ("NAType", "NaTType"):
            return NOTHING, np.nan
        if isinstance(value, dt.datetime) and (offset := value.utcoffset()) is not None:
            return AWARE, float(_seconds(np.datetime64(value.replace(tzinfo=None) - offset)))
        if isinstance(value, dt.date | np.datetime64):
            kind, number = NAIVE, float(_seconds(np.datetime64(value)))
        elif isinstance(value, dt.timedelta | np.timedelta64):
            kind, number = DURATIONS, float(_seconds(np.timedelta64(value)))
        elif isinstance(value, dt.time):
            seconds = value.second + value.microsecond / 1e6
            kind, number = TIMES, 3600 * value.hour + 60 * value.minute + seconds
        elif isinstance(value, Real | Decimal | np.bool_):
            kind, number = NUMBERS, float(value)
        elif isinstance(value, complex | np.complexfloating):
            raise ValueError(f"Complex data not supported: split column {self.name!r} in two.")
        elif isinstance(value, Sized):
            raise self._nested()
        else:
            return TEXT, np.nan
        return NOTHING if number != number else kind, number

    def _label(self, value: Any) -> str:
        if type(value) is int:
            return str(value)
        kind, number = self._quantity(value)
        if kind == NOTHING:
            return GAP
        if kind == TEXT:
            text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else value
            return str(text).strip()
        if number.is_integer():  # 1, 1.0 and True are one category; long ids keep every digit
            return str(int(value if kind == NUMBERS else number))
        return repr(number)

    def _nested(self) -> TypeError:
        return TypeError(
            f"Column {self.name!r} holds nested values, such as lists or dicts. Each cell of the X "
            "argument must be a string, a number or a date: spread the column out, or drop it."
        )


class _PandasColumn(Column):
    def is_categorical(self) -> bool:
        return self.data.dtype.name == "category"

    def _typed(self) -> tuple[str, np.ndarray] | None:
        dtype = self.data.dtype
        if dtype.kind in "biuf":
            return NUMBERS, self.data.to_numpy(float, na_value=np.nan)
        if getattr(dtype, "tz", None):
            return AWARE, self.data.dt.tz_convert(None).to_numpy()
        return super()._typed()

    def _factorized(self) -> tuple[list[Any], np.ndarray]:
        if len(self.data) < 100:  # quicker
            return _factorize(self.data.tolist())
        positions, distinct = self.data.array.factorize()
        return distinct.tolist() + [None] * bool((positions < 0).any()), positions


class _PolarsColumn(Column):
    def is_categorical(self) -> bool:
        polars = sys.modules["polars"]
        return self.data.dtype in (polars.Categorical, polars.Enum)

    def _typed(self) -> tuple[str, np.ndarray] | None:
        polars, dtype = sys.modules["polars"], self.data.dtype
        if dtype.is_numeric() or dtype == polars.Boolean:
            return NUMBERS, self.data.cast(polars.Float64).to_numpy()
        if dtype in (polars.Date, polars.Datetime, polars.Duration):
            values = self.data.to_numpy()
            return AWARE if getattr(dtype, "time_zone", None) else _KINDS[values.dtype.kind], values
        return None

    def _factorized(self) -> tuple[list[Any], np.ndarray]:
        return _factorize(self.data.to_list())


class _ArrowColumn(Column):
    def is_categorical(self) -> bool:
        return sys.modules["pyarrow"].types.is_dictionary(self.data.type)

    def _typed(self) -> tuple[str, np.ndarray] | None:
        types, dtype = sys.modules["pyarrow"].types, self.data.type
        if any(test(dtype) for test in (types.is_integer, types.is_floating, types.is_boolean)):
            return NUMBERS, np.asarray(self.data.cast("float64", safe=False))
        if any(test(dtype) for test in (types.is_timestamp, types.is_date, types.is_duration)):
            values = np.asarray(self.data)
            return AWARE if getattr(dtype, "tz", None) else _KINDS[values.dtype.kind], values
        return None

    def _factorized(self) -> tuple[list[Any], np.ndarray]:
        return _factorize(self.data.to_pylist())


def read_columns(X: Any) -> list[Column]:
    """List the columns of a table. Those of an array are named by their positions."""
    is_arrow = hasattr(type(X), "column_names") and hasattr(type(X), "schema")
    if is_arrow:
        X = without_index(X)
    elif not is_frame(X):
        X = _as_array(X)
    if 0 in X.shape:
        raise ValueError(
            f"Found a table with 0 {'feature' if X.shape[0] else 'sample'}(s) (shape={X.shape}) "
            "while a minimum of 1 is required."
        )
    if X.shape[1] > MAX_COLUMNS:
        raise ValueError(
            f"X has {X.shape[1]:,} columns, and a table may have {MAX_COLUMNS:,}. Select some, or "
            "reduce them in a Pipeline, as with PCA."
        )
    if isinstance(X, np.ndarray):
        return [Column(i, values) for i, values in enumerate(X.T)]
    names = [name if type(name) is int else str(name) for name in column_names(X)]
    if len(set(names)) < len(names):
        repeated = sorted({name for name in names if names.count(name) > 1}, key=str)
        raise ValueError(f"X has several columns named {repeated}. Rename or drop them.")
    if is_arrow:
        return list(map(_ArrowColumn, names, X.columns))
    if hasattr(type(X), "get_columns"):
        return list(map(_PolarsColumn, names, X.get_columns()))
    return list(map(_from_pandas, names, (series for _, series in X.items())))


_KINDS = dict.fromkeys("biuf", NUMBERS) | {"M": NAIVE, "m": DURATIONS}


def _from_pandas(name: str | int, series: Any) -> Column:
    if hasattr(series.dtype, "pyarrow_dtype"):
        return _ArrowColumn(name, sys.modules["pyarrow"].array(series))
    is_period = isinstance(series.dtype, sys.modules["pandas"].PeriodDtype)
    return _PandasColumn(name, series.dt.to_timestamp() if is_period else series)


def _as_array(X: Any) -> np.ndarray:
    if is_lazy(X):
        raise ValueError(f"X is a lazy {type(X).__name__}. Pass X.collect().")
    if isinstance(X, Mapping | torch.utils.data.Dataset | torch.utils.data.DataLoader):
        raise TypeError(f"X must be a frame or a 2D array, not a {type(X).__name__}.")
    if isinstance(X, torch.Tensor):
        X = to_numpy(X)
    elif isinstance(X, np.ma.MaskedArray):
        X = np.ma.filled(X.astype(object), np.nan)
    elif isinstance(X, list | tuple):
        if X and isinstance(X[0], Mapping):
            raise TypeError("X is a list of dicts. Make a frame of it, as by pandas.DataFrame(X).")
        X = np.array(X, dtype=object)  # or one text would turn all numbers into text
    return check_array(X, dtype=None, ensure_all_finite=False, input_name="X")


def _factorize(values: list[Any], sort: bool = False) -> tuple[list[Any], np.ndarray]:
    distinct = sorted(set(values)) if sort else list(dict.fromkeys(values))
    index = dict(zip(distinct, range(len(distinct)), strict=True))
    return distinct, np.fromiter(map(index.__getitem__, values), np.intp, len(values))


def _seconds(time: Any) -> np.ndarray:
    """Count seconds by way of microseconds, so that every unit rounds alike."""
    ticks = time.astype(f"{time.dtype.kind}8[us]").astype(np.int64)
    return np.where(np.isnat(time), np.nan, ticks / 1e6)
