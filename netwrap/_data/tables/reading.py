"""The columns of any library's table, read so that their types no longer matter."""

import datetime as dt
import re
import sys
from collections.abc import Hashable, Iterable, Sized
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from numbers import Real
from typing import Any, Self, TypeAlias, TypeVar, cast

import numpy as np

from netwrap._data.columns import is_arrow_number, is_polars_number
from netwrap._utils.types import UserData

Value = TypeVar("Value", bound=Hashable)

FEW_ROWS = 100  # which Python reads faster than pandas does
MISSING = ""  # the label of a missing value, which sorts before all others
PLAIN_NUMBER = re.compile(r"[-+]?([0-9]+|[0-9]*\.[0-9]+)([eE][-+]?[0-9]+)?")

# The kinds of columns, in the words of messages. Stored encodings hold these words too.
NUMBERS = "numbers"
TEXT = "text"
NOTHING = "nothing"
NAIVE = "dates without a time zone"
AWARE = "dates with a time zone"
TIMES = "times of day"
DURATIONS = "durations"

_FIRST = np.zeros(1, np.intp)
_KIND_OF_DTYPE = dict.fromkeys("biuf", NUMBERS) | {"M": NAIVE, "m": DURATIONS}
_PLAIN_TYPES = frozenset({float, int, bool, type(None), np.float64, np.float32, np.int64})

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

    def uncached(self) -> Self:
        """Copy the column, so that what is cached as it is read is freed before the next is."""
        return type(self)(self.name, self.data)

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

    def values(self) -> list[Hashable]:
        """Return the cells as Python objects."""
        distinct, positions = self._factorized
        return [distinct[position] for position in positions]

    def labels(self) -> tuple[list[str], np.ndarray]:
        """Return the distinct values as sorted text, and each row's position among them."""
        if len(self.data) == 1 and type(self) is TableColumn and type(self.data[0]) is str:
            return [self.data[0].strip()], _FIRST  # spelled out for speed, as a server has one row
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
            raise mixed_kinds_error(self.name, kinds)
        kind = kinds.pop() if kinds else NOTHING
        return kind, values[positions]

    def _quantity(self, value: object) -> tuple[str, float]:
        """Return the kind of one value, and its number."""
        if isinstance(value, str | bytes):
            kind = TEXT if value.strip() else NOTHING
            return kind, np.nan
        if value is None or type(value).__name__ in ("NAType", "NaTType"):  # pandas' NA and NaT
            return NOTHING, np.nan
        if type(value).__name__ == "Period":  # pandas'
            value = cast(Any, value).to_timestamp()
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


class PandasColumn(TableColumn):
    """A column of pandas."""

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
        if len(self.data) < FEW_ROWS:
            return _factorize(self.data.tolist())
        positions, present = self.data.array.factorize()
        distinct = present.tolist()
        if (positions < 0).any():  # a missing value has the position -1, so it goes last
            distinct.append(None)
        return distinct, positions


class PolarsColumn(TableColumn):
    """A column of polars."""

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


class ArrowColumn(TableColumn):
    """A column of pyarrow."""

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


def as_plain_numbers(columns: list[TableColumn]) -> np.ndarray | None:
    """Read short columns side by side, if they hold only finite numbers and missing values."""
    if not columns or len(columns[0].data) >= FEW_ROWS or set(map(type, columns)) != {TableColumn}:
        return None
    cells = [cell for column in columns for cell in column.data]
    if not _PLAIN_TYPES.issuperset(map(type, cells)):
        return None
    values = np.array(cells, float).reshape(len(columns), -1).T
    return None if np.isinf(values).any() else values


def mixed_kinds_error(name: str | int, kinds: set[str]) -> ValueError:
    """Make the error for a column whose values are of several `kinds`."""
    return ValueError(
        f"Column {name!r} mixes {' and '.join(sorted(kinds))}. Convert it to one type."
    )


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
