"""The encoding of a whole table: learned once, stored as plain values, and applied by name."""

from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from netwrap._data.tables.categories import CategoryEncoder
from netwrap._data.tables.numbers import NumberEncoder
from netwrap._data.tables.reading import TEXT, Column, read_columns
from netwrap._data.tables.text import refuse_disguised
from netwrap._utils.errors import did_you_mean, warn

MAX_TOTAL_CODES = 100_000

Encoder = NumberEncoder | CategoryEncoder


@dataclass(frozen=True)
class TableEncoding:
    """Turns a raw table into scaled numbers and category codes."""

    encoders: tuple[Encoder, ...]  # one for each column of the table, in its order

    @classmethod
    def learn(
        cls,
        X: Any,
        categorical_features: Any = None,
        *,
        rows: ArrayLike | None = None,
        like: "TableEncoding | None" = None,
    ) -> Self:
        """Lay out the outputs for all of `X`, and take every statistic from its training `rows`.

        `like`, an encoding of the same `X`, lends its layout, which is not examined again.
        """
        columns = read_columns(X) if like is None else like._match(X)
        _refuse_unsplit(columns)
        declared = _declared(categorical_features, columns) if like is None else set()
        taken = slice(None) if rows is None else np.asarray(rows)
        encoders, codes = [], 0
        for i, column in enumerate(map(_fresh, columns)):
            encoder = _lay_out(column, i in declared) if like is None else like.encoders[i]
            codes += getattr(encoder, "cardinality", 0)
            if codes > MAX_TOTAL_CODES:
                raise ValueError(
                    f"The columns of X up to {column.name!r} have {codes:,} categories, and a "
                    f"table may have {MAX_TOTAL_CODES:,}. Drop some columns, or merge categories."
                )
            encoders.append(encoder.learn(column, taken))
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
        numbers = [x for e in self.encoders if isinstance(e, NumberEncoder) for x in e.names()]
        return numbers + [str(e.name) for e in self.encoders if isinstance(e, CategoryEncoder)]

    def transform(self, X: Any, dtype: DTypeLike = np.float32) -> tuple[np.ndarray, np.ndarray]:
        """Return the numbers in `dtype` and the codes in int64, each with a row for each of `X`."""
        columns = self._match(X)
        length = len(columns[0].data)
        numbers = np.empty((length, self.in_features), dtype)
        categories = np.empty((length, len(self.cardinalities)), np.int64)
        next_numbers, next_categories = iter(numbers.T), iter(categories.T)
        for encoder, column in zip(self.encoders, map(_fresh, columns), strict=True):
            if isinstance(encoder, CategoryEncoder):
                next(next_categories)[:] = encoder.transform(column)
            else:
                for output in encoder.transform(column):
                    next(next_numbers)[:] = output
        return numbers, categories

    def state(self) -> dict[str, Any]:
        """Return the encoding as values that JSON can hold."""
        return {"columns": [_swap(asdict(encoder), tuple, list) for encoder in self.encoders]}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Rebuild the encoding that gave `state`."""
        entries = [_swap(entry, list, tuple) for entry in state["columns"]]
        return cls(tuple((NumberEncoder if "kind" in x else CategoryEncoder)(**x) for x in entries))

    def _match(self, X: Any) -> list[Column]:
        """Order the columns of `X` as in fit: by name, or by position if one side has none."""
        columns, fitted = read_columns(X), self.columns
        given = {column.name: column for column in columns}
        if given.keys() == set(fitted):
            return [given[name] for name in fitted]
        had_names, has_names = (list(x) != list(range(len(x))) for x in (fitted, given))
        if had_names and has_names:
            raise ValueError(
                "The feature names should match those that were passed during fit.\n"
                + _listed("unseen at fit time", given.keys() - set(fitted))
                + _listed("seen at fit time, yet now missing", set(fitted) - given.keys())
            )
        if len(columns) != len(fitted):
            raise ValueError(
                f"X has {len(columns)} features, but netwrap is expecting {len(fitted)} features "
                "as input."
            )
        warn(
            "X does not have valid feature names, but the net was fitted with feature names"
            if had_names
            else "X has feature names, but the net was fitted without feature names"
        )
        return columns


def _refuse_unsplit(columns: list[Column]) -> None:
    name = str(columns[0].name)
    if len(columns) == 1 and (separators := [x for x in ";\t|" if name.count(x) > 1]):
        raise ValueError(
            f"X has the one column {name[:100]!r}, as a file has whose lines were not split. Read "
            f"it with sep={separators[0]!r}, or rename the column."
        )


def _fresh(column: Column) -> Column:
    """Copy a column, so that what is cached as it is read is freed before the next is read."""
    return type(column)(column.name, column.data)


def _lay_out(column: Column, is_declared: bool) -> Encoder:
    if is_declared or column.is_categorical():
        return CategoryEncoder.lay_out(column.name, *column.labels())
    kind, values = column.quantities()
    if kind != TEXT:
        return NumberEncoder.lay_out(column.name, kind, values)
    labels, positions = column.labels()
    refuse_disguised(column.name, labels)
    return CategoryEncoder.lay_out(column.name, labels, positions)


def _declared(features: Any, columns: list[Column]) -> set[int]:
    """Find the positions of the columns that `categorical_features` names."""
    if features is None or (isinstance(features, str) and features == "from_dtype"):
        return set()
    items = np.asarray(features, dtype=object)
    values = [x.item() if isinstance(x, np.generic) else x for x in items.flat]
    types, count = set(map(type, values)), len(columns)
    if items.ndim == 1 and types <= {str}:
        positions = {column.name: i for i, column in enumerate(columns)}
        for name in values:
            if name not in positions:
                raise ValueError(
                    f"categorical_features names {name!r}, but X has no such column."
                    + did_you_mean(name, map(str, positions))
                )
        return {positions[name] for name in values}
    if items.ndim == 1 and types == {bool} and len(values) == count:
        return {i for i, value in enumerate(values) if value}
    if items.ndim == 1 and types == {int} and 0 <= min(values) <= max(values) < count:
        return set(values)
    raise ValueError(
        f"categorical_features must be a list of column names, of positions from 0 to {count - 1}, "
        f"or of {count} bools; got {features!r}."
    )


def _listed(title: str, names: set[str | int]) -> str:
    lines = [f"- {name}\n" for name in sorted(names, key=str)]
    shown = "".join(lines[:10]) + "- ...\n" * (len(lines) > 10)
    return f"Feature names {title}:\n{shown}" if names else ""


def _swap(entry: dict[str, Any], old: type, new: type) -> dict[str, Any]:
    return {key: new(value) if isinstance(value, old) else value for key, value in entry.items()}
