"""A column of categories as codes, of which the training rows had every one."""

import math
import unicodedata
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from netwrap._data.tables.reading import GAP, Column
from netwrap._utils.errors import warn

MAX_CODES = 1000  # of one column
_MANY = 20  # values; with fewer, a column is never taken for ids
_LEAST_COVER = 0.05  # of the rows, by the values that have a code


@dataclass(frozen=True)
class CategoryEncoder:
    """Gives frequent values, a gap among them, the codes from 1. The others share a code."""

    name: str | int
    cardinality: int
    is_ids: bool = False  # then only a gap may have a code
    labels: tuple[str, ...] = ()
    other: int = 0  # 0, or the most frequent code where no training row had 0

    @classmethod
    def lay_out(cls, name: str | int, labels: list[str], positions: np.ndarray) -> Self:
        """Decide on the number of codes, from all rows."""
        frequent = _frequent(positions, MAX_CODES)
        counts = np.bincount(positions) * [label != GAP for label in labels]
        if len(labels) <= _MANY or counts[frequent].sum() >= _LEAST_COVER * counts.sum():
            return cls(name, 1 + len(frequent))
        warn(
            f"The values of column {name!r} are ignored: with {np.count_nonzero(counts):,} "
            f"distinct ones in {counts.sum():,} rows, as ids or free text have, they could only be "
            "learned by heart. Drop the column, or derive coarser ones from it."
        )
        return cls(name, 1 + (labels[0] == GAP), is_ids=True)

    def learn(self, column: Column, rows: np.ndarray | slice) -> Self:
        """Give codes to the values that are frequent in the training `rows`."""
        if self.cardinality == 1:
            return self
        labels, positions = column.labels()
        positions = positions[rows]
        if self.is_ids:
            coded = positions[positions == 0][:1]  # the gap sorts first
        else:
            coded = _frequent(positions, self.cardinality)
        learned = replace(self, labels=tuple(labels[i] for i in coded))
        counts = np.bincount(learned._look_up(labels)[positions])
        return replace(learned, other=0 if counts[0] else int(counts.argmax()))

    def transform(self, column: Column) -> np.ndarray:
        """Return the codes."""
        if not self.labels:
            return np.zeros(len(column.data), np.int64)
        labels, positions = column.labels()
        codes = self._look_up(labels)
        if self.labels[-1] != GAP and not any(codes[labels[0] == GAP :]):
            self._refuse_other_spelling(column, labels, positions)
        return np.where(codes, codes, self.other)[positions]

    def _look_up(self, labels: list[str]) -> np.ndarray:
        find = self._codes.get
        if self.is_ids:
            return np.array([find(label, 0) for label in labels])
        return np.array([find(label) or find(_respelled(label), 0) for label in labels])

    def _refuse_other_spelling(
        self, column: Column, labels: list[str], positions: np.ndarray
    ) -> None:
        """Refuse unknown `labels` that are the known ones in another case, or codes for them.

        Values that are merely new, as later months are, pass.
        """
        values = [label for label in labels if label != GAP]
        n_gaps = len(labels) - len(values)  # the gap sorts first
        are_many = len(values) > 1 and np.sum(positions >= n_gaps) >= _MANY
        known = {label.casefold() for label in self.labels}
        is_recased = all(value.casefold() in known for value in values)
        is_coded = all(map(str.isdigit, values)) and not any(map(str.isdigit, self._codes))
        # A few rows may hold a value that was too rare for a code, unless there was none such.
        are_flags = bool(self.other) and bool(values) and set(values) <= {"0", "1"}
        if (are_many and is_recased) or (is_coded and (are_many or are_flags)):
            raise ValueError(
                f"Column {column.name!r} has only values that fit did not learn, such as "
                f"{values[-1][:50]!r}; it learned {self.labels[-1][:50]!r}, for one. Write them "
                "as they were in fit."
            )

    @cached_property
    def _codes(self) -> dict[str, int]:
        exact = {label: code for code, label in enumerate(self.labels, 1)}
        return {_respelled(label): code for label, code in exact.items()} | exact


def _frequent(positions: np.ndarray, cardinality: int) -> np.ndarray:
    """Pick the values that get a code. The more there are, the more rows each must have."""
    from sklearn.preprocessing import OrdinalEncoder

    counts = np.bincount(positions)
    fewest = max(2, int(math.log2(np.count_nonzero(counts)) / 2))
    # One row of -1 stands for the rare values: it saves time, and always keeps a code for them.
    encoder = OrdinalEncoder(min_frequency=fewest, max_categories=cardinality)
    encoder.fit(np.append(positions[counts[positions] >= fewest], -1)[:, None])
    return np.setdiff1d(encoder.categories_[0], encoder.infrequent_categories_[0])


def _respelled(label: str) -> str:
    """Spell alike what a CSV reader may turn into one another: "007", 7.0 and 7; "TRUE", True."""
    try:
        number = float({"true": "1", "false": "0"}.get(label.lower(), label))
    except ValueError:
        return unicodedata.normalize("NFC", label)
    if not abs(number) < 2**53:
        return label
    return str(int(number)) if number.is_integer() else str(np.float32(number))
