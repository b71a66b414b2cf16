"""The encoding of a whole table: learned once, stored as plain values, and applied by name."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from netwrap._data.tables.categories import CategoryEncoder
from netwrap._data.tables.frames import in_fitted_order, read_columns
from netwrap._data.tables.layout import ColumnEncoder, lay_out
from netwrap._data.tables.numbers import NumberBlock, NumberEncoder
from netwrap._data.tables.reading import AWARE, NAIVE
from netwrap._data.tables.text import TextEncoder
from netwrap._utils.types import State, UserData


class Encoded(NamedTuple):
    """Rows as a table module gets them."""

    numbers: np.ndarray
    categories: np.ndarray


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
        text_features: object = None,
        *,
        rows: ArrayLike | None = None,
        like: "TableEncoding | None" = None,
    ) -> Self:
        """Lay out the outputs for all of `X`, and take every statistic from its training `rows`.

        `like` is an encoding of the same `X`. Its layout is used, and not examined again.
        """
        if like is None:
            columns = read_columns(X)
            layout = lay_out(columns, categorical_features, text_features)
        else:
            columns = in_fitted_order(X, like.columns)
            layout = list(like.encoders)
        training_rows = slice(None) if rows is None else np.asarray(rows)
        pairs = zip(layout, columns, strict=True)
        return cls(tuple(encoder.learn(x.uncached(), training_rows) for encoder, x in pairs))

    def widened(self, X: UserData) -> Self:
        """Return the encoding for a fit that goes on with `X`, whose values it must not hold."""
        encoders = list(self.encoders)
        for position, column in enumerate(in_fitted_order(X, self.columns)):
            encoder = encoders[position]
            if isinstance(encoder, NumberEncoder):
                encoders[position] = encoder.widened(column.uncached())
        return type(self)(tuple(encoders))

    # What goes in and what comes out

    @cached_property
    def columns(self) -> list[str | int]:
        """The names of the table's columns; an array's are its positions."""
        return [encoder.name for encoder in self.encoders]

    @cached_property
    def number_sources(self) -> list[int]:
        """For each float in a row, the position of the column that it comes from."""
        sources = []
        for position, encoder in enumerate(self.encoders):
            if not isinstance(encoder, CategoryEncoder):
                sources += [position] * encoder.width
        return sources

    @cached_property
    def category_sources(self) -> list[int]:
        """For each code in a row, the position of the column that it comes from."""
        return self._positions(CategoryEncoder)

    @property
    def in_features(self) -> int:
        """The number of floats in a row."""
        return len(self.number_sources)

    @property
    def cardinalities(self) -> list[int]:
        """The number of codes of each column of categories."""
        return [e.cardinality for e in self.encoders if isinstance(e, CategoryEncoder)]

    @property
    def text_outputs(self) -> list[int]:
        """The positions of the floats that come from free text."""
        texts = self._positions(TextEncoder)
        return [position for position, x in enumerate(self.number_sources) if x in texts]

    @property
    def plain_features(self) -> list[int]:
        """The positions of the floats of which a module should learn no fine detail.

        Flags and a text's components have none. Nor may time, in rows that are sorted by date: a
        forecast would keep the last days' wiggle as its level.
        """
        numeric = [each for each in self.encoders if isinstance(each, NumberEncoder)]
        is_series = any(each.is_sorted and each.kind in (NAIVE, AWARE) for each in numeric)
        plain = self.text_outputs
        for position, start in self._starts.items():
            encoder = self.encoders[position]
            if isinstance(encoder, NumberEncoder):
                if encoder.is_binary or (is_series and encoder.is_sorted):
                    plain.append(start)
                if encoder.has_gaps:
                    plain.append(start + encoder.width - 1)
        return sorted(plain)

    @property
    def is_clipped(self) -> np.ndarray:
        """For each float in a row, whether it is a scaled value, whose outliers are drawn in."""
        return np.isin(np.arange(self.in_features), self._number_block.starts)

    def feature_names(self) -> list[str]:
        """Name the outputs: first the `in_features` numbers, then the categories."""
        numbers = []
        categories = []
        for encoder in self.encoders:
            if isinstance(encoder, CategoryEncoder):
                categories.append(str(encoder.name))
            else:
                numbers += encoder.names()
        return numbers + categories

    def describe(self) -> list[dict[str, object]]:
        """Say what each column has become, as `columns_` does."""
        return [
            {"name": encoder.name, **encoder.describe(), "missing": encoder.n_missing}
            for encoder in self.encoders
        ]

    # Encoding

    def transform(self, X: UserData, dtype: DTypeLike = np.float32) -> Encoded:
        """Return the numbers in `dtype` and the codes in int64, each with a row for each of `X`."""
        columns = in_fitted_order(X, self.columns, self._ignored)
        n_rows = len(columns[0].data)
        numbers = np.zeros((n_rows, self.in_features), dtype)
        categories = np.empty((n_rows, len(self.category_sources)), np.int64)
        self._number_block.write([columns[each] for each in self._number_columns], numbers)
        n_codes = 0
        for position in self._other_columns:
            encoder = self.encoders[position]
            column = columns[position].uncached()
            if isinstance(encoder, CategoryEncoder):
                categories[:, n_codes] = encoder.transform(column)
                n_codes += 1
            elif isinstance(encoder, TextEncoder):
                start = self._starts[position]
                numbers[:, start : start + encoder.width] = encoder.transform(column)
        return Encoded(numbers, categories)

    @cached_property
    def _ignored(self) -> set[str | int]:
        """The names of the columns that no output depends on, and that new rows may lack."""
        return {encoder.name for encoder in self.encoders if encoder.is_ignored}

    @cached_property
    def _starts(self) -> dict[int, int]:
        """By the position of a column that gives floats, that of the first of them."""
        starts: dict[int, int] = {}
        for start, position in enumerate(self.number_sources):
            starts.setdefault(position, start)
        return starts

    @cached_property
    def _number_columns(self) -> list[int]:
        return self._positions(NumberEncoder)

    @cached_property
    def _other_columns(self) -> list[int]:
        return self._positions(CategoryEncoder, TextEncoder)

    @cached_property
    def _number_block(self) -> NumberBlock:
        encoders = [each for each in self.encoders if isinstance(each, NumberEncoder)]
        return NumberBlock(encoders, [self._starts[each] for each in self._number_columns])

    def _positions(self, *kinds: type) -> list[int]:
        return [i for i, encoder in enumerate(self.encoders) if isinstance(encoder, kinds)]

    # Storing

    def state(self) -> State:
        """Return the encoding as values that JSON can hold. The keys are the encoders' fields."""
        entries = [{x.name: getattr(each, x.name) for x in fields(each)} for each in self.encoders]
        return {"columns": [_converted(entry, tuple, list) for entry in entries]}

    @classmethod
    def from_state(cls, state: State) -> Self:
        """Rebuild the encoding that gave `state`."""
        encoders: list[ColumnEncoder] = []
        for entry in state["columns"]:
            values = _converted(entry, list, tuple)
            if "kind" in entry:
                encoders.append(NumberEncoder(**values))
            elif "analyzer" in entry:
                encoders.append(TextEncoder(**values))
            else:
                encoders.append(CategoryEncoder(**values))
        return cls(tuple(encoders))


def _converted(entry: State, old: type, new: type) -> State:
    """Convert the values of the type `old`."""
    return {key: new(value) if isinstance(value, old) else value for key, value in entry.items()}
