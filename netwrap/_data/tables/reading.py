"""The columns of any library's table, read so that their types no longer matter."""

import datetime as dt
import re
import sys
from collections.abc import Hashable, Iterable, Mapping, Sized
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from numbers import Real
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch
from sklearn.utils import check_array
from torch.utils.data import DataLoader, Dataset

from netwrap._data.columns import (
    column_names,
    is_arrow_number,
    is_frame,
    is_from,
    is_polars_number,
    lazy_frame_error,
    to_numpy,
    without_index,
)
from netwrap._data.rows import is_lazy
from netwrap._utils.types import UserData

Value = TypeVar("Value", bound=Hashable)

MAX_COLUMNS = 10_000
MISSING = ""  # the label of a missing value, which sorts before all others
PLAIN_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")

# The kinds of columns, in the words of messages. Stored encodings hold these words too.
NUMBERS = "numbers"
TEXT = "text"
NOTHING = "nothing"
NAIVE = "dates without a time zone"
AWARE = "dates with a time zone"
TIMES = "times of day"
DURATIONS = "durations"

_KIND_OF_DTYPE = dict.fromkeys("biuf", NUMBERS) | {"M": NAIVE, "m": DURATIONS}
_FEW_ROWS = 100  # which Python factorizes faster than pandas does

# A column's kind, and its values as numbers.
_Quantities: TypeAlias = tuple[str, np.ndarray]
# A column's distinct values, and the position of each row's value among them.
_Factorized: TypeAlias = tuple[list[Hashable], np.ndarray]


@dataclass
class TableColumn:
    """A column of Python objects or of a NumPy array. Subclasses read a library's types."""

    name: str | int
    data: UserData

    def is_categorical(self) -> bool:
        """Tell whether the type says that the values are categories."""
        return False

    def quantities(self) -> _Quantities:
        """Return the kind, and floats with NaN for missing values and text. Time is in seconds."""
        typed = self._typed()
        if typed is None:
            return self._quantities_of_objects()
        kind, values = typed
        values = _seconds(values) if values.dtype.kind in "mM" else np.asarray(values, float)
        if np.isnan(values).all():
            kind = NOTHING
        return kind, values

    def labels(self) -> tuple[list[str], np.ndarray]:
        """Return the distinct values as sorted text, and each row's position among them."""
        distinct, positions = self._factorized
        labels = [x.strip() if type(x) is str else self._label(x) for x in distinct]
        ordered = sorted(set(labels))  # different values may have one label
        return ordered, _positions(labels, ordered)[positions]

    def _typed(self) -> _Quantities | None:
        """Read numbers and time in one call, where the type allows it."""
        kind = _KIND_OF_DTYPE.get(self.data.dtype.kind)
        return (kind, np.asarray(self.data)) if kind else None

    def _factorize(self) -> _Factorized:
        is_time = self.data.dtype.kind in "mM"  # `tolist` would turn nanoseconds into integers
        return _factorize(list(self.data) if is_time else self.data.tolist())

    @cached_property
    def _factorized(self) -> _Factorized:
        try:
            return self._factorize()
        except TypeError as error:  # unhashable
            raise self._nested_error() from error

    def _quantities_of_objects(self) -> _Quantities:
        distinct, positions = self._factorized
        if set(map(type, distinct)) <= {float, int, type(None)}:
            return TableColumn(self.name, np.array(distinct, float)[positions]).quantities()
        kinds = set()
        values = np.empty(len(distinct))
        for place, value in enumerate(distinct):
            kind, number = self._quantity(value)
            if kind == TEXT:
                return TEXT, np.full(len(positions), np.nan)
            if kind != NOTHING:
                kinds.add(kind)
            values[place] = number
        if len(kinds) > 1:
            raise ValueError(
                f"Column {self.name!r} mixes {' and '.join(sorted(kinds))}. Convert it to one type."
            )
        kind = kinds.pop() if kinds else NOTHING
        return kind, values[positions]

    def _quantity(self, value: object) -> tuple[str, float]:
        """Return the kind of one value, and its number."""
        if isinstance(value, str | bytes):
            kind = TEXT if value.strip() else NOTHING
            return kind, np.nan
        if value is None or type(value).__name__ in ("NAType", "NaTType"):  # pandas' NA and NaT
            return NOTHING, np.nan
        if isinstance(value, dt.datetime) and (offset := value.utcoffset()) is not None:
            in_utc = value.replace(tzinfo=None) - offset
            return AWARE, float(_seconds(np.datetime64(in_utc)))

        if isinstance(value, dt.date | np.datetime64):
            kind = NAIVE
            number = float(_seconds(np.datetime64(value)))
        elif isinstance(value, dt.timedelta | np.timedelta64):
            kind = DURATIONS
            number = float(_seconds(np.timedelta64(value)))
        elif isinstance(value, dt.time):
            kind = TIMES
            seconds = value.second + value.microsecond / 1e6
            number = 3600 * value.hour + 60 * value.minute + seconds
        elif isinstance(value, Real | Decimal | np.bool_):
            kind = NUMBERS
            number = float(value)
        elif isinstance(value, complex | np.complexfloating):
            raise ValueError(f"Complex data not supported: split column {self.name!r} in two.")
        elif isinstance(value, Sized):
            raise self._nested_error()
        else:
            return TEXT, np.nan
        if number != number:  # NaN
            kind = NOTHING
        return kind, number

    def _label(self, value: Any) -> str:
        """Spell a value as a category, alike in every library."""
        if type(value) is int:
            return str(value)
        kind, number = self._quantity(value)
        if kind == NOTHING:
            return MISSING
        if kind == TEXT:
            text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else value
            return str(text).strip()
        if number.is_integer():  # 1, 1.0 and True are one category; long ids keep every digit
            return str(int(value if kind == NUMBERS else number))
        return repr(number)

    def _nested_error(self) -> TypeError:
        return TypeError(
            f"Column {self.name!r} holds nested values, such as lists or dicts. Each cell of the X "
            "argument must be a string, a number or a date: spread the column out, or drop it."
        )


class _PandasColumn(TableColumn):
    def is_categorical(self) -> bool:
        return self.data.dtype.name == "category"

    def _typed(self) -> _Quantities | None:
        dtype = self.data.dtype
        if dtype.kind in "biuf":
            return NUMBERS, self.data.to_numpy(float, na_value=np.nan)
        if getattr(dtype, "tz", None):
            return AWARE, self.data.dt.tz_convert(None).to_numpy()
        return super()._typed()

    def _factorize(self) -> _Factorized:
        if len(self.data) < _FEW_ROWS:
            return _factorize(self.data.tolist())
        positions, present = self.data.array.factorize()
        distinct = present.tolist()
        if (positions < 0).any():  # a missing value has the position -1, so it goes last
            distinct.append(None)
        return distinct, positions


class _PolarsColumn(TableColumn):
    def is_categorical(self) -> bool:
        polars = sys.modules["polars"]
        return self.data.dtype in (polars.Categorical, polars.Enum)

    def _typed(self) -> _Quantities | None:
        polars = sys.modules["polars"]
        dtype = self.data.dtype
        if is_polars_number(dtype):
            return NUMBERS, self.data.cast(polars.Float64).to_numpy()
        if dtype not in (polars.Date, polars.Datetime, polars.Duration):
            return None
        values = self.data.to_numpy()
        kind = AWARE if getattr(dtype, "time_zone", None) else _KIND_OF_DTYPE[values.dtype.kind]
        return kind, values

    def _factorize(self) -> _Factorized:
        return _factorize(self.data.to_list())


class _ArrowColumn(TableColumn):
    def is_categorical(self) -> bool:
        return sys.modules["pyarrow"].types.is_dictionary(self.data.type)

    def _typed(self) -> _Quantities | None:
        types = sys.modules["pyarrow"].types
        dtype = self.data.type
        if is_arrow_number(dtype):
            return NUMBERS, np.asarray(self.data.cast("float64", safe=False))
        if not (types.is_timestamp(dtype) or types.is_date(dtype) or types.is_duration(dtype)):
            return None
        values = np.asarray(self.data)
        kind = AWARE if getattr(dtype, "tz", None) else _KIND_OF_DTYPE[values.dtype.kind]
        return kind, values

    def _factorize(self) -> _Factorized:
        return _factorize(self.data.to_pylist())


def read_columns(X: UserData) -> list[TableColumn]:
    """List the columns of a table. Those of an array are named by their positions."""
    is_arrow = hasattr(type(X), "column_names") and hasattr(type(X), "schema")
    if is_arrow:
        X = without_index(X)
    elif not is_frame(X):
        X = _as_array(X)
    if 0 in X.shape:
        lacking = "feature" if X.shape[0] else "sample"
        raise ValueError(
            f"Found a table with 0 {lacking}(s) (shape={X.shape}) while a minimum of 1 is required."
        )
    if X.shape[1] > MAX_COLUMNS:
        raise ValueError(
            f"X has {X.shape[1]:,} columns, and a table may have {MAX_COLUMNS:,}. Select some, or "
            "reduce them in a Pipeline, as with PCA."
        )
    if isinstance(X, np.ndarray):
        return [TableColumn(position, values) for position, values in enumerate(X.T)]

    names = [name if type(name) is int else str(name) for name in column_names(X)]
    if len(set(names)) < len(names):
        repeated = sorted({name for name in names if names.count(name) > 1}, key=str)
        raise ValueError(f"X has several columns named {repeated}. Rename or drop them.")
    if is_arrow:
        return list(map(_ArrowColumn, names, X.columns))
    if is_from(X, "polars", "DataFrame"):
        return list(map(_PolarsColumn, names, X.get_columns()))
    return list(map(_from_pandas, names, [series for _, series in X.items()]))


def _from_pandas(name: str | int, series: UserData) -> TableColumn:
    if hasattr(series.dtype, "pyarrow_dtype"):
        return _ArrowColumn(name, sys.modules["pyarrow"].array(series))
    if isinstance(series.dtype, sys.modules["pandas"].PeriodDtype):
        series = series.dt.to_timestamp()
    return _PandasColumn(name, series)


def _as_array(X: object) -> np.ndarray:
    if is_lazy(X):
        raise lazy_frame_error(X, "X")
    if isinstance(X, Mapping | Dataset | DataLoader):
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


def _factorize(values: list[Hashable]) -> _Factorized:
    distinct = list(dict.fromkeys(values))
    return distinct, _positions(values, distinct)


def _positions(values: list[Value], distinct: Iterable[Value]) -> np.ndarray:
    """Find each of `values` among the `distinct` ones."""
    position_of = {value: position for position, value in enumerate(distinct)}
    return np.fromiter(map(position_of.__getitem__, values), np.intp, len(values))


def _seconds(time: np.ndarray | np.datetime64 | np.timedelta64) -> np.ndarray:
    """Count seconds by way of microseconds, so that every unit rounds alike."""
    microseconds = time.astype(f"{time.dtype.kind}8[us]").astype(np.int64)
    return np.where(np.isnat(time), np.nan, microseconds / 1e6)
