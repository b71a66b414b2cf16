"""Recognizing numbers and dates that arrive as text, and would pass for categories."""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

from netwrap._data.tables.reading import PLAIN_NUMBER

NUMBERS_AS_TEXT = "numbers"
DATES_AS_TEXT = "dates or times"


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

_MONTH = (  # in English or German
    r"(?:jan(?:uary?)?|feb(?:ruary?)?|m[aä]r(?:ch|z)?|apr(?:il)?|ma[yi]|jun[ei]?|jul[yi]?"
    r"|aug(?:ust)?|sep(?:t|tember)?|o[ck]t(?:ober)?|nov(?:ember)?|de[cz](?:ember)?)\.?"
)
_DAY = r"\d\d?(?:st|nd|rd|th|\.)?"
_CLOCK = r"\d+:[0-5]\d(?::\d\d)?(?:[.,]\d+)?\s?(?:[ap]m)?\s?(?:[a-z]{1,4})?(?:[-+]\d\d:?\d*)?"
_CALENDAR = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?"  # 2024-01-31
    r"|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|[0-3]\d[-.][0-3]\d[-.]\d\d"  # 31.1.2024, 1/31/24
    rf"|(?:{_DAY}[-\s/]?{_MONTH}|{_MONTH}[-\s/]{_DAY}),?[-\s/]?\d\d(?:\d\d)?"  # Jan 31, 2024
)
_match_date = _matcher(
    rf"(?:[a-z]{{3,9}},?\s)?(?:{_CALENDAR})(?:,?[t\s]+{_CLOCK})?"  # perhaps with weekday and time
    rf"|[a-z]{{3}}\s{_MONTH}\s+\d\d?\s{_CLOCK}\s\d{{4}}"  # as C's ctime writes it
    rf"|(?:-?\d+ days?,? \+?)?{_CLOCK}"  # a time of day, or a duration
)
_MONTH_OR_QUARTER = rf"(?:0?[1-9]|1[0-2]|{_MONTH}|q[1-4])"
_match_period = _matcher(
    rf"[12]\d{{3}}[-\s/m]?{_MONTH_OR_QUARTER}|{_MONTH_OR_QUARTER}[-\s/][12]\d{{3}}"
    r"|[12]\d{3}[-\s]?w[0-5]\d(?:-[1-7])?"  # a week
)
_match_named_month = _matcher(rf"[12]\d{{3}}[-\s/]{_MONTH}|{_MONTH},?[-\s/][12]\d{{3}}")
# Mar 05, 5 March and 03/05; or Feb-18, where the number may be a year.
_match_month_and_number = _matcher(
    rf"{_MONTH}[-\s/]{_DAY}|{_DAY}[-\s/]{_MONTH}|[0-3]\d/[0-3]\d|[01]\d-[0-3]\d|[0-3]\d\.[01]\d\."
)

# How people and spreadsheets write that a value is missing.
means_missing = _matcher(
    r"[-–—?.*_/\s]*|n[./]?\s?[ad]\.?|na[nt]|<na>|\\n|null|nil|none|missing|unknown|-?inf|#.*[!?a]"
    r"|not (?:available|applicable|known)|no data|tb[ad]"
)

_SAMPLE_SIZE = 1000  # labels
_LONGEST = 50  # characters; longer text is no number and no date
_FEW_NUMBERS = 10  # so few beside a word are grades, as in "1", "2", "3+"
_STRAY_WORDS = 3  # beside more numbers, this many words are slips,
_NUMBERS_PER_STRAY_WORD = 20  # or one for so many numbers
_FEW_MEASURES = 20  # so few may well be categories, as "36 months" and "2024 Q1" are


class Disguised(NamedTuple):
    """What a text column really holds."""

    kind: str  # `NUMBERS_AS_TEXT` or `DATES_AS_TEXT`
    examples: str  # for a message


def find_disguised(labels: list[str]) -> Disguised | None:
    """Tell whether the distinct `labels` of a text column are numbers or dates, but for a few."""
    step = 1 + len(labels) // _SAMPLE_SIZE
    sample = [label[:_LONGEST] for label in labels[::step]]
    values = [label for label in sample if not means_missing(label)]
    found_by_kind = {NUMBERS_AS_TEXT: _numbers_among(values), DATES_AS_TEXT: _dates_among(values)}
    for kind, found in found_by_kind.items():
        most_words = 0
        if len(found) > _FEW_NUMBERS:
            most_words = max(_STRAY_WORDS, len(found) // _NUMBERS_PER_STRAY_WORD)
        if found and len(values) - len(found) <= most_words:
            return Disguised(kind, _examples(found, labels))
    return None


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
    periods = [x for x in values if _match_period(x) or _match_month_and_number(x)]
    if len(periods) > _FEW_MEASURES:
        return periods
    return [value for value in values if _match_date(value) or _match_named_month(value)]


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
