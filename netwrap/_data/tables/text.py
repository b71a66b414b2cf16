"""Refusing numbers and dates that arrive as text, which would pass for categories."""

import functools
import re
from collections.abc import Callable
from itertools import filterfalse


def _matcher(pattern: str) -> Callable[[str], re.Match[str] | None]:
    """Match whole labels in any case. Compiling is slow, so it waits for the first use."""
    compiled = functools.cache(lambda: re.compile(pattern, re.I))
    return lambda label: compiled().fullmatch(label)


PLAIN_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")

_CURRENCY = r"(?:[a-z]{0,2}[$€£¥₹₩₽]|usd|eur|gbp|chf)"
_DIGITS = r"(?:(?:\d{1,3}(?:[\s,.'’_]\d{2,3})*[\s,.'’_]\d{3}|\d+)(?:[.,]\d*)?|[.,]\d+)"
_SIGNED = rf"[-+−(]?\s?{_CURRENCY}?\s?[-−(]?{_DIGITS}(?:e[-+]?\d+)?"
_NUMBER = _matcher(rf"['=]?\"?{_SIGNED}\s?(?:%|{_CURRENCY})?[-)\"]?")
_WITH_UNIT = _matcher(rf"{_SIGNED}\s?([^\W\d][\w/]{{0,7}}|°[cf]?)")

_MONTH = r"(?:jan|feb|m[aä]r|apr|ma[yi]|jun|jul|aug|sep|o[ck]t|nov|de[cz])[a-z]{0,6}\.?"
_DAY = r"\d\d?(?:st|nd|rd|th|\.)?"
_CLOCK = r"\d+:[0-5]\d(?::\d\d)?(?:[.,]\d+)?\s?(?:[ap]m)?\s?(?:[a-z]{1,4})?(?:[-+]\d\d:?\d*)?"
_CALENDAR = "|".join([
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",
    r"\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|[0-3]\d[-.][0-3]\d[-.]\d\d",
    rf"(?:{_DAY}[-\s/]?{_MONTH}|{_MONTH}[-\s/]{_DAY}),?[-\s/]?\d\d(?:\d\d)?",
])  # fmt: skip
_DATE = _matcher(
    rf"(?:[a-z]{{3,9}},?\s)?(?:{_CALENDAR})(?:,?[t\s]+{_CLOCK})?|(?:-?\d+ days?,? \+?)?{_CLOCK}"
)
_MONTH_OR_QUARTER = rf"(?:0?[1-9]|1[0-2]|{_MONTH}|q[1-4])"
_PERIOD = _matcher(rf"[12]\d{{3}}[-\s/m]?{_MONTH_OR_QUARTER}|{_MONTH_OR_QUARTER}[-\s/][12]\d{{3}}")

# How people and spreadsheets write that a value is missing.
_NO_VALUE = _matcher(
    r"[-–—?.*_/\s]*|n[./]?\s?[ad]\.?|na[nt]|<na>|\\n|null|nil|none|missing|unknown|-?inf|#.*[!?a]"
    r"|not (?:available|applicable|known)|no data|tb[ad]"
)
_SAMPLE_SIZE = 1000
_LONGEST = 50  # characters; longer text is no number and no date
_FEW = 10  # so few numbers beside a word are grades, as in "1", "2", "3+"
_MANY = 20  # fewer may well be categories, as "36 months" and "2024 Q1" are

_REMEDIES = {
    "numbers": "Convert it: remove any units and use pandas.to_numeric, or set decimal=, "
    "thousands= and na_values= in read_csv.",
    "dates or times": "Convert it, as with pandas.to_datetime(column, format=...) or "
    "pandas.to_timedelta.",
}


def refuse_disguised(name: str | int, labels: list[str]) -> None:
    """Raise if the distinct `labels` of a text column are numbers or dates, but for a few."""
    sample = [label[:_LONGEST] for label in labels[:: 1 + len(labels) // _SAMPLE_SIZE]]
    values = list(filterfalse(_NO_VALUE, sample))
    for kind, found in ("numbers", _numbers(values)), ("dates or times", _dates(values)):
        allowed = max(3, len(found) // 20) if len(found) > _FEW else 0
        if found and len(values) - len(found) <= allowed:
            raise ValueError(
                f"Column {name!r} holds {kind} as text, such as {_examples(found, labels)}. "
                f"{_REMEDIES[kind]} If they are categories, set categorical_features=[{name!r}]."
            )


def _examples(found: list[str], labels: list[str]) -> str:
    """Show the values that kept a reader from converting the column, which a sample may miss."""
    shown = next(filterfalse(PLAIN_NUMBER.fullmatch, found), found[0])
    short = (label[:_LONGEST] for label in labels if label)
    odd = (x for x in short if not any(match(x) for match in (_NUMBER, _DATE, _PERIOD)))
    return " and ".join(map(repr, dict.fromkeys([shown, next(odd, shown)])))


def _numbers(values: list[str]) -> list[str]:
    found = list(filter(_NUMBER, values))
    if all(map(str.isdigit, found)) and any(len(x) > 1 and x[0] == "0" for x in found):
        return []  # leading zeros mark codes, as in zip codes
    measures = [match for match in map(_WITH_UNIT, values) if match]
    if len(measures) > _MANY and len({match[1] for match in measures}) == 1:
        found += [match[0] for match in measures]
    return list(dict.fromkeys(found))


def _dates(values: list[str]) -> list[str]:
    periods = list(filter(_PERIOD, values))
    return periods if len(periods) > _MANY else list(filter(_DATE, values))
