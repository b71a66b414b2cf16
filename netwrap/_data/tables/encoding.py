"""The encoding of a whole table: learned once, stored as plain values, and applied by name."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from netwrap._data.columns import MOST_NAMES_SHOWN
from netwrap._data.tables.categories import CategoryEncoder, refuse_numbers_as_text
from netwrap._data.tables.numbers import NumberEncoder
from netwrap._data.tables.reading import TEXT, TableColumn, read_columns
from netwrap._utils.errors import did_you_mean, warn
from netwrap._utils.types import State, UserData

MAX_TOTAL_CODES = 100_000
NAMES_DIFFER = "The feature names should match those that were passed during fit."  # as in sklearn

ColumnEncoder: TypeAlias = NumberEncoder | CategoryEncoder


@dataclass(frozen=True)
class TableEncoding:
    """Turns a raw table into scaled numbers and category codes.

    It is learned in two steps. The *layout*, which says what outputs a column has, comes from all
    rows, so that a module has one size for any split. Statistics come from training rows only.
    """

    encoders: tuple[ColumnEncoder, ...]  # one for each column of the table, in its order

    @classmethod
    def learn(
        cls,
        X: UserData,
        categorical_features: object = None,
        *,
        rows: ArrayLike | None = None,
        like: "TableEncoding | None" = None,
    ) -> Self:
        """Lay out the outputs for all of `X`, and take every statistic from its training `rows`.

        `like` is an encoding of the same `X`. Its layout is used, and not examined again.
        """
        columns = read_columns(X) if like is None else like._in_fitted_order(X)
        _refuse_unsplit_lines(columns)
        declared = _declared_categories(categorical_features, columns) if like is None else set()
        training_rows = slice(None) if rows is None else np.asarray(rows)
        encoders = []
        n_codes = 0
        for position, column in enumerate(map(_uncached, columns)):
            if like is None:
                encoder = _lay_out(column, is_declared=position in declared)
            else:
                encoder = like.encoders[position]
            if isinstance(encoder, CategoryEncoder):
                n_codes += encoder.cardinality
            if n_codes > MAX_TOTAL_CODES:
                raise ValueError(
                    f"The columns of X up to {column.name!r} have {n_codes:,} categories, and a "
                    f"table may have {MAX_TOTAL_CODES:,}. Drop some columns, or merge categories."
                )
            encoders.append(encoder.learn(column, training_rows))
        return cls(tuple(encoders))

    @property
    def columns(self) -> list[str | int]:
        """The names of the table's columns; an array's are its positions."""
        return [encoder.name for encoder in self.encoders]

    @property
    def in_features(self) -> int:
        """The number of floats in a row."""
        return sum(len(e.names()) for e in self.encoders if isinstance(e, NumberEncoder))

    @property
    def cardinalities(self) -> list[int]:
        """The number of codes of each column of categories."""
        return [e.cardinality for e in self.encoders if isinstance(e, CategoryEncoder)]

    def feature_names(self) -> list[str]:
        """Name the outputs: first the `in_features` numbers, then the categories."""
        numbers = []
        categories = []
        for encoder in self.encoders:
            if isinstance(encoder, NumberEncoder):
                numbers += encoder.names()
            else:
                categories.append(str(encoder.name))
        return numbers + categories

    def transform(
        self, X: UserData, dtype: DTypeLike = np.float32
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the numbers in `dtype` and the codes in int64, each with a row for each of `X`."""
        columns = self._in_fitted_order(X)
        n_rows = len(columns[0].data)
        numbers = np.empty((n_rows, self.in_features), dtype)
        categories = np.empty((n_rows, len(self.cardinalities)), np.int64)
        next_number = 0
        next_category = 0
        for encoder, column in zip(self.encoders, map(_uncached, columns), strict=True):
            if isinstance(encoder, CategoryEncoder):
                categories[:, next_category] = encoder.transform(column)
                next_category += 1
            else:
                for output in encoder.transform(column):
                    numbers[:, next_number] = output
                    next_number += 1
        return numbers, categories

    def state(self) -> State:
        """Return the encoding as values that JSON can hold. The keys are the encoders' fields."""
        return {"columns": [_converted(asdict(encoder), tuple, list) for encoder in self.encoders]}

    @classmethod
    def from_state(cls, state: State) -> Self:
        """Rebuild the encoding that gave `state`."""
        encoders: list[ColumnEncoder] = []
        for entry in state["columns"]:
            encoder_class = NumberEncoder if "kind" in entry else CategoryEncoder
            encoders.append(encoder_class(**_converted(entry, list, tuple)))
        return cls(tuple(encoders))

    def _in_fitted_order(self, X: UserData) -> list[TableColumn]:
        """Order the columns of `X` as in fit: by name, or by position if one side has none."""
        columns = read_columns(X)
        fitted = self.columns
        by_name = {column.name: column for column in columns}
        if by_name.keys() == set(fitted):
            return [by_name[name] for name in fitted]
        had_names = _are_names(fitted)
        if had_names and _are_names(list(by_name)):
            unseen = _list_names("unseen at fit time", by_name.keys() - set(fitted))
            missing = _list_names("seen at fit time, yet now missing", set(fitted) - by_name.keys())
            raise ValueError(f"{NAMES_DIFFER}\n{unseen}{missing}")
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


def _refuse_unsplit_lines(columns: list[TableColumn]) -> None:
    """Refuse a CSV file that was read with the wrong separator."""
    if len(columns) > 1:
        return
    name = str(columns[0].name)
    separators = [separator for separator in ";\t|" if name.count(separator) > 1]
    if separators:
        raise ValueError(
            f"X has the one column {name[:100]!r}, as a file has whose lines were not split. Read "
            f"it with sep={separators[0]!r}, or rename the column."
        )


def _uncached(column: TableColumn) -> TableColumn:
    """Copy a column, so that what is cached as it is read is freed before the next is read."""
    return type(column)(column.name, column.data)


def _lay_out(column: TableColumn, *, is_declared: bool) -> ColumnEncoder:
    """Choose a column's encoder. `is_declared` says that `categorical_features` names it."""
    if is_declared or column.is_categorical():
        return CategoryEncoder.lay_out(column.name, *column.labels())
    kind, values = column.quantities()
    if kind != TEXT:
        return NumberEncoder.lay_out(column.name, kind, values)
    labels, positions = column.labels()
    refuse_numbers_as_text(column.name, labels)
    return CategoryEncoder.lay_out(column.name, labels, positions)


def _declared_categories(features: object, columns: list[TableColumn]) -> set[int]:
    """Find the columns that `categorical_features` names: by names, a mask or positions."""
    if features is None or (isinstance(features, str) and features == "from_dtype"):
        return set()
    n_columns = len(columns)
    array = np.asarray(features, dtype=object)
    if array.ndim == 1:
        values = [x.item() if isinstance(x, np.generic) else x for x in array]
        types = set(map(type, values))
        if types <= {str}:
            return _positions_of_names(values, columns)
        if types == {bool} and len(values) == n_columns:
            return {position for position, is_declared in enumerate(values) if is_declared}
        if types == {int} and all(0 <= position < n_columns for position in values):
            return set(values)
    raise ValueError(
        "categorical_features must be a list of column names, of positions from 0 to "
        f"{n_columns - 1}, or of {n_columns} bools; got {features!r}."
    )


def _positions_of_names(names: list[str], columns: list[TableColumn]) -> set[int]:
    position_of = {column.name: position for position, column in enumerate(columns)}
    for name in names:
        if name not in position_of:
            raise ValueError(
                f"categorical_features names {name!r}, but X has no such column."
                + did_you_mean(name, map(str, position_of))
            )
    return {position_of[name] for name in names}


def _are_names(columns: list[str | int]) -> bool:
    """Tell names from the positions that stand in for them."""
    return columns != list(range(len(columns)))


def _list_names(title: str, names: Iterable[str | int]) -> str:
    lines = [f"- {name}\n" for name in sorted(names, key=str)]
    if not lines:
        return ""
    if len(lines) > MOST_NAMES_SHOWN:
        lines = [*lines[:MOST_NAMES_SHOWN], "- ...\n"]
    return f"Feature names {title}:\n{''.join(lines)}"


def _converted(entry: State, old: type, new: type) -> State:
    """Convert the values of the type `old`."""
    return {key: new(value) if isinstance(value, old) else value for key, value in entry.items()}
