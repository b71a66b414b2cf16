"""A column of categories as codes; and refusing text that only looks like categories."""

import functools
import math
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from netwrap._data.tables.reading import MISSING, PLAIN_NUMBER, TableColumn
from netwrap._utils.errors import warn

MAX_CODES = 1000  # of one column
_FEW_LABELS = 20  # a column with no more is never taken for ids
_LEAST_COVER = 0.05  # the share of rows whose value has a code, in a column that holds no ids
_MANY_ROWS = 20  # too many for all to have unknown values by chance
_EXACT_INTEGERS = 2**53  # a float holds every smaller one
_BOOLS = {"true": "1", "false": "0"}


@dataclass(frozen=True)
class CategoryEncoder:
    """Gives the frequent values the codes from 1. The others share a code.

    A missing value counts as a value. Every code that it gives has occurred in the training rows.
    The names of its fields are stored.
    """

    name: str | int
    cardinality: int
    is_ids: bool = False  # then only the missing value may have a code
    labels: tuple[str, ...] = ()  # of the codes from 1, sorted
    other: int = 0  # the shared code: 0, or the most frequent one where no training row had 0

    @classmethod
    def lay_out(cls, name: str | int, labels: list[str], positions: np.ndarray) -> Self:
        """Decide on the number of codes, from all rows."""
        frequent = _frequent(positions, MAX_CODES)
        counts = np.bincount(positions)
        has_missing = labels[0] == MISSING
        if has_missing:
            counts[0] = 0
        if len(labels) <= _FEW_LABELS or counts[frequent].sum() >= _LEAST_COVER * counts.sum():
            return cls(name, cardinality=1 + len(frequent))
        warn(
            f"The values of column {name!r} are ignored: with {np.count_nonzero(counts):,} "
            f"distinct ones in {counts.sum():,} rows, as ids or free text have, they could only be "
            "learned by heart. Drop the column, or derive coarser ones from it."
        )
        return cls(name, cardinality=2 if has_missing else 1, is_ids=True)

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
        counts = np.bincount(learned._look_up(labels)[positions])
        return replace(learned, other=0 if counts[0] else int(counts.argmax()))

    def transform(self, column: TableColumn) -> np.ndarray:
        """Return the codes."""
        if not self.labels:
            return np.zeros(len(column.data), np.int64)
        labels, positions = column.labels()
        codes = self._look_up(labels)
        codes_of_values = codes[1:] if labels[0] == MISSING else codes
        has_learned_values = self.labels[-1] != MISSING
        if has_learned_values and not any(codes_of_values):
            self._refuse_other_spelling(column, labels, positions)
        return np.where(codes, codes, self.other)[positions]

    def _look_up(self, labels: list[str]) -> np.ndarray:
        """Return each label's code, or 0."""
        known = self._codes
        if self.is_ids:  # too many to respell
            return np.array([known.get(label, 0) for label in labels])
        codes = [known[x] if x in known else known.get(_respelled(x), 0) for x in labels]
        return np.array(codes)

    @functools.cached_property
    def _codes(self) -> dict[str, int]:
        exact = {label: code for code, label in enumerate(self.labels, 1)}
        respelled = {_respelled(label): code for label, code in exact.items()}
        return respelled | exact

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
        had_no_rare_values = self.other != 0
        are_flags = had_no_rare_values and len(values) > 0 and set(values) <= {"0", "1"}
        if (are_many and is_recased) or (is_coded and (are_many or are_flags)):
            raise ValueError(
                f"Column {column.name!r} has only values that fit did not learn, such as "
                f"{values[-1][:50]!r}; it learned {self.labels[-1][:50]!r}, for one. Write them "
                "as they were in fit."
            )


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
        return unicodedata.normalize("NFC", label)
    if math.isnan(number) or abs(number) >= _EXACT_INTEGERS:
        return label
    return str(int(number)) if number.is_integer() else str(np.float32(number))


# Numbers and dates that arrive as text


def _matcher(pattern: str) -> Callable[[str], re.Match[str] | None]:
    """Match whole labels in any case. Compiling is slow, so it waits for the first use."""
    compiled = functools.cache(lambda: re.compile(pattern, re.IGNORECASE))
    return lambda label: compiled().fullmatch(label)


_CURRENCY = r"(?:[a-z]{0,2}[$€£¥₹₩₽]|usd|eur|gbp|chf)"
# 1234, 1,234.5, 1.234,5, 12 34 567 and .5
_DIGITS = r"(?:(?:\d{1,3}(?:[\s,.'’_]\d{2,3})*[\s,.'’_]\d{3}|\d+)(?:[.,]\d*)?|[.,]\d+)"
_SIGNED = rf"[-+−(]?\s?{_CURRENCY}?\s?[-−(]?{_DIGITS}(?:e[-+]?\d+)?"
# Also with a spreadsheet's quotes, a percent sign, or an accountant's minus: ="12", 12%, (12)
_match_number = _matcher(rf"['=]?\"?{_SIGNED}\s?(?:%|{_CURRENCY})?[-)\"]?")
# 12 kg, 30km/h and 20°C. The group is the unit.
_match_measure = _matcher(rf"{_SIGNED}\s?([^\W\d][\w/]{{0,7}}|°[cf]?)")

_MONTH = r"(?:jan|feb|m[aä]r|apr|ma[yi]|jun|jul|aug|sep|o[ck]t|nov|de[cz])[a-z]{0,6}\.?"
_DAY = r"\d\d?(?:st|nd|rd|th|\.)?"
_CLOCK = r"\d+:[0-5]\d(?::\d\d)?(?:[.,]\d+)?\s?(?:[ap]m)?\s?(?:[a-z]{1,4})?(?:[-+]\d\d:?\d*)?"
_CALENDAR = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?"  # 2024-01-31
    r"|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|[0-3]\d[-.][0-3]\d[-.]\d\d"  # 31.1.2024, 1/31/24
    rf"|(?:{_DAY}[-\s/]?{_MONTH}|{_MONTH}[-\s/]{_DAY}),?[-\s/]?\d\d(?:\d\d)?"  # Jan 31, 2024
)
_match_date = _matcher(
    rf"(?:[a-z]{{3,9}},?\s)?(?:{_CALENDAR})(?:,?[t\s]+{_CLOCK})?"  # perhaps with weekday and time
    rf"|(?:-?\d+ days?,? \+?)?{_CLOCK}"  # a time of day, or a duration
)
_MONTH_OR_QUARTER = rf"(?:0?[1-9]|1[0-2]|{_MONTH}|q[1-4])"
_match_period = _matcher(
    rf"[12]\d{{3}}[-\s/m]?{_MONTH_OR_QUARTER}|{_MONTH_OR_QUARTER}[-\s/][12]\d{{3}}"
)

# How people and spreadsheets write that a value is missing.
_match_missing = _matcher(
    r"[-–—?.*_/\s]*|n[./]?\s?[ad]\.?|na[nt]|<na>|\\n|null|nil|none|missing|unknown|-?inf|#.*[!?a]"
    r"|not (?:available|applicable|known)|no data|tb[ad]"
)

_SAMPLE_SIZE = 1000  # labels
_LONGEST = 50  # characters; longer text is no number and no date
_FEW_NUMBERS = 10  # so few beside a word are grades, as in "1", "2", "3+"
_STRAY_WORDS = 3  # beside more numbers, this many words are slips,
_NUMBERS_PER_STRAY_WORD = 20  # or one for so many numbers
_FEW_MEASURES = 20  # so few may well be categories, as "36 months" and "2024 Q1" are

_REMEDIES = {
    "numbers": "Convert it: remove any units and use pandas.to_numeric, or set decimal=, "
    "thousands= and na_values= in read_csv.",
    "dates or times": "Convert it, as with pandas.to_datetime(column, format=...) or "
    "pandas.to_timedelta.",
}


def refuse_numbers_as_text(name: str | int, labels: list[str]) -> None:
    """Raise if the distinct `labels` of a text column are numbers or dates, but for a few."""
    step = 1 + len(labels) // _SAMPLE_SIZE
    sample = [label[:_LONGEST] for label in labels[::step]]
    values = [label for label in sample if not _match_missing(label)]
    found_by_kind = {"numbers": _numbers_among(values), "dates or times": _dates_among(values)}
    for kind, found in found_by_kind.items():
        most_words = 0
        if len(found) > _FEW_NUMBERS:
            most_words = max(_STRAY_WORDS, len(found) // _NUMBERS_PER_STRAY_WORD)
        if found and len(values) - len(found) <= most_words:
            raise ValueError(
                f"Column {name!r} holds {kind} as text, such as {_examples(found, labels)}. "
                f"{_REMEDIES[kind]} If they are categories, set categorical_features=[{name!r}]."
            )


def _numbers_among(values: list[str]) -> list[str]:
    numbers = [value for value in values if _match_number(value)]
    has_leading_zeros = any(len(number) > 1 and number[0] == "0" for number in numbers)
    if has_leading_zeros and all(map(str.isdigit, numbers)):  # codes, such as zip codes
        return []
    measures = [match for match in map(_match_measure, values) if match]
    units = {match[1] for match in measures}
    if len(measures) > _FEW_MEASURES and len(units) == 1:
        numbers += [match[0] for match in measures]
    return list(dict.fromkeys(numbers))


def _dates_among(values: list[str]) -> list[str]:
    periods = [value for value in values if _match_period(value)]
    if len(periods) > _FEW_MEASURES:
        return periods
    return [value for value in values if _match_date(value)]


def _examples(found: list[str], labels: list[str]) -> str:
    """Show the values that kept a reader from converting the column, which a sample may miss."""
    formatted = (value for value in found if not PLAIN_NUMBER.fullmatch(value))
    example = next(formatted, found[0])
    word = _first_word(labels)
    if word is None or word == example:
        return repr(example)
    return f"{example!r} and {word!r}"


def _first_word(labels: list[str]) -> str | None:
    """Find a label that is neither a number nor a date."""
    for label in labels:
        short = label[:_LONGEST]
        if short and not (_match_number(short) or _match_date(short) or _match_period(short)):
            return short
    return None
