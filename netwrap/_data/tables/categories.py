"""A column of categories as codes."""

import functools
import math
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from netwrap._data.tables.reading import MISSING, TableColumn
from netwrap._utils.errors import warn

MAX_CODES = 1000  # of one column
FEW_LABELS = 20  # a column with no more is never taken for ids or free text
_LEAST_COVER = 0.05  # the share of rows whose value has a code, in a column that holds no ids
_MANY_ROWS = 20  # too many for all to have unknown values by chance
_EXACT_INTEGERS = 2**53  # a float holds every smaller one
_BOOLS = {"true": "1", "false": "0"}
_WHOLE_EDGE = re.compile(r"\.0(?=[,\])])")  # of an interval, as in "(0.0, 10.0]"


@dataclass(frozen=True)
class CategoryEncoder:
    """Gives the frequent values the codes from 1. Rare and unknown ones share the code 0.

    A missing value counts as a value. The names of its fields are stored, and a field's default is
    what it means if a file lacks it.
    """

    name: str | int
    cardinality: int
    is_ids: bool = False  # then only the missing value may have a code
    labels: tuple[str, ...] = ()  # of the codes from 1, sorted
    other: int = 0  # the shared code; in format 2, the most frequent one if no training row had 0
    has_rare_values: bool = True  # whether a training row had the code 0
    ignores_case: bool = False
    n_missing: int | None = None

    @classmethod
    def lay_out(cls, name: str | int, labels: list[str], positions: np.ndarray) -> Self:
        """Decide on the number of codes, from all rows."""
        n_missing = int(np.sum(positions == 0)) if labels[0] == MISSING else 0
        if len(labels) <= FEW_LABELS or coded_share(labels, positions) >= _LEAST_COVER:
            cardinality = 1 + len(_frequent(positions, MAX_CODES))
            return cls(name, cardinality, ignores_case=True, n_missing=n_missing)
        warn(
            f"The values of column {name!r} are ignored: with {len(labels) - bool(n_missing):,} "
            f"distinct ones in {len(positions) - n_missing:,} rows, as ids have, they could only "
            "be learned by heart. Drop the column; or, if it is free text, list it in "
            "text_features."
        )
        return cls(name, cardinality=2 if n_missing else 1, is_ids=True, n_missing=n_missing)

    def learn(self, column: TableColumn, rows: np.ndarray | slice) -> Self:
        """Give codes to the values that are frequent in the training `rows`."""
        if self.cardinality == 1:
            return self
        labels, positions = column.labels()
        positions = positions[rows]
        if not self.is_ids:
            coded = tuple(labels[position] for position in _frequent(positions, self.cardinality))
        elif (positions == 0).any():  # the missing value sorts first
            coded = (labels[0],)
        else:
            coded = ()
        learned = replace(self, labels=coded)
        codes = np.array(learned.codes_of(labels))[positions]
        return replace(learned, has_rare_values=not codes.all())

    @property
    def is_ignored(self) -> bool:
        """Whether the column is never read."""
        return not self.labels

    def describe(self) -> dict[str, object]:
        """Say what the column has become."""
        if self.is_ids:
            return {"kind": "ignored", "detail": "ids: nearly all values are distinct"}
        n_values = len(self.labels) - (MISSING in self.labels)
        rare = ", and rare ones" if self.has_rare_values and not self.other else ""
        return {"kind": "category", "detail": f"{n_values:,} values{rare}"}

    def transform(self, column: TableColumn) -> np.ndarray:
        """Return the codes."""
        if not self.labels:
            return np.zeros(len(column.data), np.int64)
        labels, positions = column.labels()
        codes = self.codes_of(labels)
        codes_of_values = codes[1:] if labels[0] == MISSING else codes
        has_learned_values = self.labels[-1] != MISSING
        if has_learned_values and not any(codes_of_values):
            self._refuse_other_spelling(column, labels, positions)
        return np.array([code or self.other for code in codes])[positions]

    def codes_of(self, labels: list[str]) -> list[int]:
        """Return each label's code, or 0."""
        known = self._codes
        if self.is_ids:  # too many to respell
            return [known.get(label, 0) for label in labels]
        return [known.get(label) or self._code_of_respelled(label) for label in labels]

    def _code_of_respelled(self, label: str) -> int:
        respelled = _respelled(label)
        return self._codes.get(respelled) or self._codes_in_any_case.get(respelled.casefold(), 0)

    @functools.cached_property
    def _codes(self) -> dict[str, int]:
        exact = {label: code for code, label in enumerate(self.labels, 1)}
        respelled = {_respelled(label): code for label, code in exact.items()}
        return respelled | exact

    @functools.cached_property
    def _codes_in_any_case(self) -> dict[str, int]:
        """The codes by case-folded label, but for values that fit saw in several cases."""
        if not self.ignores_case:
            return {}
        folded = [_respelled(label).casefold() for label in self.labels]
        counts = Counter(folded)
        return {label: code for code, label in enumerate(folded, 1) if counts[label] == 1}

    def _refuse_other_spelling(
        self, column: TableColumn, labels: list[str], positions: np.ndarray
    ) -> None:
        """Refuse unknown `labels` that are the known ones in another case, or codes for them.

        Values that are merely new, as later months are, pass.
        """
        values = [label for label in labels if label != MISSING]
        first_value = len(labels) - len(values)  # the missing value sorts first
        are_many = len(values) > 1 and np.sum(positions >= first_value) >= _MANY_ROWS
        known = {label.casefold() for label in self.labels}
        is_recased = all(value.casefold() in known for value in values)
        is_coded = all(map(str.isdigit, values)) and not any(map(str.isdigit, self._codes))
        # A few rows may hold a value that was too rare for a code, unless there was none such.
        had_no_rare_values = self.other != 0 or not self.has_rare_values
        are_flags = had_no_rare_values and len(values) > 0 and set(values) <= {"0", "1"}
        if (are_many and is_recased) or (is_coded and (are_many or are_flags)):
            raise ValueError(
                f"Column {column.name!r} has only values that fit did not learn, such as "
                f"{values[-1][:50]!r}; it learned {self.labels[-1][:50]!r}, for one. Write them "
                "as they were in fit."
            )


def coded_share(labels: list[str], positions: np.ndarray) -> float:
    """Return the share of the rows with a value whose value is frequent enough for a code."""
    counts = np.bincount(positions)
    if labels[0] == MISSING:
        counts[0] = 0
    return float(counts[_frequent(positions, MAX_CODES)].sum() / counts.sum())


def _frequent(positions: np.ndarray, cardinality: int) -> np.ndarray:
    """Pick the values that get a code. The more there are, the more rows each must have."""
    from sklearn.preprocessing import OrdinalEncoder  # slow to import

    counts = np.bincount(positions)
    fewest_rows = max(2, int(math.log2(np.count_nonzero(counts)) / 2))
    # One row of -1 stands for the rare values: it saves time, and always keeps a code for them.
    rows = np.append(positions[counts[positions] >= fewest_rows], -1)
    encoder = OrdinalEncoder(min_frequency=fewest_rows, max_categories=cardinality)
    encoder.fit(rows[:, None])
    return np.setdiff1d(encoder.categories_[0], encoder.infrequent_categories_[0])


def _respelled(label: str) -> str:
    """Spell alike what a CSV reader may turn into one another: "007", 7.0 and 7; "TRUE", True."""
    try:
        number = float(_BOOLS.get(label.lower(), label))
    except ValueError:
        if label.startswith(("(", "[")):  # pandas makes floats of its edges beside a missing value
            label = _WHOLE_EDGE.sub("", label)
        return unicodedata.normalize("NFC", label)
    if math.isnan(number) or abs(number) >= _EXACT_INTEGERS:
        return label
    return str(int(number)) if number.is_integer() else str(np.float32(number))
