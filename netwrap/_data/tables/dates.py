"""Dates that arrive as text: settling a column's format, and reading it.

A format is `ISO`, `CLOCK`, or `strptime`'s for the calendar part. A time of day may follow that.
"""

import datetime as dt
import functools
import re

import numpy as np

from netwrap._data.tables.disguised import means_missing
from netwrap._data.tables.reading import AWARE, NAIVE, NOTHING, TIMES, mixed_kinds_error

DATE_REMEDY = (
    "Convert such a column, as with pandas.to_datetime(column, format=...) or pandas.to_timedelta."
)
ISO = "ISO 8601"
CLOCK = "time of day"

_NUMERIC = ("%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%Y/%m", "%m/%Y")
_WITH_NAMES = ("%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y", "%b %Y", "%Y %b")
_WITHOUT_YEAR = ("%b %d", "%d %b", "%m/%d", "%d/%m", "%m-%d", "%d.%m.")
_RARE = ("%y/%m/%d", "%y.%m.%d", "%y %b %d")  # they read nearly all that is "%d/%m/%y", too
_FORMATS = (
    CLOCK,
    *(form.replace("/", separator) for separator in "/.-" for form in _NUMERIC),
    "%y-%m-%d",
    "%b %y",
    *_WITH_NAMES,
    *_WITHOUT_YEAR,
    *_RARE,
)

_CALENDAR_AND_CLOCK = re.compile(r"(.*?)(?:(?:^|,?[t\s]+)(\d\d?:\d\d.*))?")
_WEEKDAY = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,?\s+")
_ORDINAL = re.compile(r"(?<=\d)(?:st|nd|rd|th)\b")
_WORDS_AND_NUMBERS = re.compile(r"q[1-4]|[a-z]+|\d+")
_QUARTERS = {"q1": "jan", "q2": "apr", "q3": "jul", "q4": "oct"}
_LEAP_YEAR = 2000  # in which every day without a year exists
_LONGEST_SPAN = 70  # years; two-digit years that span more may lie on both sides of 1969
_FEW_DAYS = 8  # so few distinct ones do not speak for a format
_LONGEST = 50  # characters of a date
_EPOCH = dt.datetime(1970, 1, 1)


class UnreadableDates(Exception):
    """A column's text cannot be read as dates. The message completes "Column ... "."""


def settle_format(labels: list[str]) -> str:
    """Return the one format that reads all of a column's distinct `labels`."""
    values = [label for label in labels if not means_missing(label)]
    formats = formats_that_read(values)
    example = repr(values[len(values) // 2])
    if not formats:
        raise UnreadableDates(f"holds dates or times as text, {_unreadable(values)}")
    if any(form in _WITHOUT_YEAR for form in formats):
        raise UnreadableDates(f"holds dates without a clear year, such as {example}")
    if len(formats) > 1:
        raise UnreadableDates(
            f"holds dates such as {example}, which may be {' or '.join(map(repr, formats))}"
        )
    (form,) = formats
    if "%y" in form:
        years = [_parse(value, form).year for value in values]
        if max(years) - min(years) > _LONGEST_SPAN:
            raise UnreadableDates(f"holds dates such as {example}, whose century is open")
    return form


def formats_that_read(values: list[str]) -> list[str]:
    """List the formats in which all `values` are dates."""
    if _first_unread(values, ISO) is None:
        return [ISO]
    formats = [form for form in _FORMATS if _first_unread(values, form) is None]
    likely = [form for form in formats if form not in _RARE or _has_more_days(values, form)]
    return likely or formats


def read_dates(name: str | int, labels: list[str], form: str) -> tuple[str, np.ndarray]:
    """Return the kind of the dates, and each label's seconds. ISO dates are always taken."""
    kinds = set()
    seconds = np.full(len(labels), np.nan)
    for position, label in enumerate(labels):
        moment = _try_to_parse(label, form)
        is_time_of_day = form == CLOCK and moment is not None
        moment = moment or _try_to_parse(label, ISO)
        if moment is None:
            if means_missing(label):
                continue
            raise UnreadableDates(
                f"had dates of the format {form!r} in fit, but now holds {label[:_LONGEST]!r}"
            )
        offset = moment.utcoffset()
        in_utc = moment.replace(tzinfo=None) - (offset or dt.timedelta())
        seconds[position] = (in_utc - _EPOCH).total_seconds()
        if is_time_of_day:
            kinds.add(TIMES)
        else:
            kinds.add(NAIVE if offset is None else AWARE)
    if len(kinds) > 1:
        raise mixed_kinds_error(name, kinds)
    return (kinds.pop() if kinds else NOTHING), seconds


def _has_more_days(values: list[str], form: str) -> bool:
    """Tell whether the dates fall on more days of the month than years, as most do."""
    moments = [_parse(value, form) for value in values]
    n_years = len({moment.year for moment in moments})
    return len({moment.day for moment in moments}) > max(n_years, _FEW_DAYS)


def _unreadable(values: list[str]) -> str:
    """Show why no format reads all `values`: the one that gets furthest stops somewhere."""
    stops = [_first_unread(values, form) or 0 for form in (ISO, *_FORMATS)]
    stop = max(stops)
    if not stop:
        return f"such as {values[0][:_LONGEST]!r}, in a format that netwrap does not read"
    return f"but {values[0]!r} and {values[stop][:_LONGEST]!r} have no format in common"


def _first_unread(values: list[str], form: str) -> int | None:
    unread = (position for position, x in enumerate(values) if not _try_to_parse(x, form))
    return next(unread, None)


def _try_to_parse(text: str, form: str) -> dt.datetime | None:
    if len(text) > _LONGEST:
        return None
    try:
        return _parse(text, form)
    except ValueError:
        return None


def _parse(text: str, form: str) -> dt.datetime:
    if form == ISO:
        return dt.datetime.fromisoformat(text)
    parts = _CALENDAR_AND_CLOCK.fullmatch(text.lower())
    if parts is None or (form == CLOCK and (parts[1] or not parts[2])):
        raise ValueError(text)
    day = _EPOCH if form == CLOCK else _parse_calendar(parts[1], form)
    return dt.datetime.combine(day, _parse_clock(parts[2])) if parts[2] else day


@functools.lru_cache(maxsize=1024)  # the timestamps of one day are sorted next to each other
def _parse_calendar(text: str, form: str) -> dt.datetime:
    text = _WEEKDAY.sub("", text)
    if "%b" in form:  # "September 5th, 2024" becomes "sep 5 2024"
        parts = _WORDS_AND_NUMBERS.findall(_ORDINAL.sub("", text))
        text = " ".join(x if x.isdigit() else _QUARTERS.get(x, x[:3]) for x in parts)
    if form in _WITHOUT_YEAR:
        return dt.datetime.strptime(f"{_LEAP_YEAR} {text}", f"%Y {form}")
    return dt.datetime.strptime(text, form)


def _parse_clock(text: str) -> dt.time:
    text = re.sub(r"(utc|gmt|z)$", "Z", "".join(text.split()))
    has_half_day = "am" in text or "pm" in text
    form = "%I:%M" if has_half_day else "%H:%M"
    if re.match(r"\d+:\d+:", text):
        form += ":%S.%f" if "." in text else ":%S"
    if has_half_day:
        form += "%p"
    if re.search(r"[-+Z]", text):
        form += "%z"
    return dt.datetime.strptime(text, form).timetz()
