"""Reading dates from strings within an ONNX graph."""

import calendar
import re

import numpy as np

from netwrap._data.tables.dates import CLOCK, ISO
from netwrap._data.tables.reading import AWARE
from netwrap._export.onnx_graph import Graph, Value

_PATTERNS = {
    "%Y": r"\d{4}",
    "%y": r"\d\d",
    "%m": r"(0?[1-9]|1[0-2])",
    "%d": r"(0?[1-9]|[12]\d|3[01])",
    "%b": r"[A-Za-z]{3,9}",
}
_MINUTES = r"([01]?\d|2[0-3]):[0-5]\d"
_SECONDS = r":[0-5]\d(\.\d+)?"
_CLOCK_FIELDS = ["hour", "minute", "second", "offset_hour", "offset_minute"]
_MOST_PIECES = 4  # into which one delimiter cuts a date
_FIRST_SHORT_YEAR = 69  # as in `strptime`, a smaller one is after 2000
_DAYS_BEFORE_1970 = 719_468  # from 1 March of the year 0


def seconds_of_dates(graph: Graph, text: Value, name: str, form: str, kind: str) -> Value:
    """Return the seconds since 1970, and NaN for an empty string. Another format fails the run."""
    calendar_form = {ISO: "%Y-%m-%d", CLOCK: ""}.get(form, form)
    fields = re.findall("%.", calendar_form) + _CLOCK_FIELDS
    delimiters = {ISO: "-T", CLOCK: ""}.get(form, "-/," if "%b" in form else form[2])

    (text,) = graph.split(text, "", 1)
    is_missing = graph.add("Equal", text, graph.text(""))
    is_date = graph.add("RegexFullMatch", text, pattern=_pattern(calendar_form, form, kind))
    complaint = f"column {name!r} needs dates of the format {form}"
    zeros = graph.required(graph.add("Or", is_date, is_missing), complaint)
    is_west = graph.add("RegexFullMatch", text, pattern=r".*:\d\d(\.\d+)?-\d\d:\d\d")
    text = graph.add("Where", is_date, text, graph.text(""))
    for delimiter in f"{delimiters}:-+Z":
        # A dot after those of the day is that of the seconds.
        n_pieces = calendar_form.count(".") + 1 if delimiter == "." else _MOST_PIECES
        first, *others = graph.split(text, delimiter, n_pieces)
        for other in others:
            first = graph.add(
                "StringConcat", graph.add("StringConcat", first, graph.text(" ")), other
            )
        text = first
    piece = dict(zip(fields, graph.split(text, "", len(fields)), strict=True))

    def number(field: str, dtype: type = np.float64) -> Value:
        return graph.cast(graph.add("StringConcat", graph.text("0"), piece[field]), dtype)

    def in_seconds(hours: str, minutes: str) -> Value:
        total = graph.add("Add", graph.add("Mul", number(hours), 60.0), number(minutes))
        return graph.add("Mul", total, 60.0)

    offset = in_seconds("offset_hour", "offset_minute")
    terms = [
        zeros,
        in_seconds("hour", "minute"),
        number("second"),
        graph.add("Mul", offset, graph.add("Where", is_west, 1.0, -1.0)),
    ]
    if form != CLOCK:
        if "%y" in piece:
            year = number("%y", np.int64)
            is_recent = graph.add("Less", year, _FIRST_SHORT_YEAR)
            year = graph.add("Add", year, graph.add("Where", is_recent, 2000, 1900))
        else:
            year = number("%Y", np.int64)
        if "%b" in piece:
            month = graph.look_up(piece["%b"], _months_by_name(), default=0)
            is_named = graph.add("Or", graph.add("Greater", month, 0), is_missing)
            terms.append(graph.required(is_named, f"{complaint}, with English months"))
        else:
            month = number("%m", np.int64)
        day = number("%d", np.int64) if "%d" in piece else graph.constant(1)
        terms.append(graph.add("Mul", _days(graph, year, month, day), 86_400.0))
    return graph.add("Where", is_missing, np.nan, graph.add("Sum", *terms))


def _pattern(calendar_form: str, form: str, kind: str) -> str:
    clock = rf"{_MINUTES}({_SECONDS})?"
    if form == CLOCK:
        return clock
    day = calendar_form.replace(".", r"\.").replace(" ", "(, |[- /])")
    for field, pattern in _PATTERNS.items():
        day = day.replace(field, pattern)
    space = "[ T]" if form == ISO else " "
    if kind == AWARE:
        return rf"{day}{space}({clock}Z|{_MINUTES}{_SECONDS}[-+]\d\d:\d\d)"
    return rf"{day}({space}{clock})?"


def _months_by_name() -> dict[str, int]:
    months: dict[str, int] = {}
    for month in range(1, 13):
        for name in (calendar.month_name[month], calendar.month_abbr[month]):
            months |= dict.fromkeys((name, name.lower(), name.upper()), month)
    return months


def _days(graph: Graph, year: Value, month: Value, day: Value) -> Value:
    """Count the days since 1970. In years that start in March, a leap day comes last."""
    year = graph.add("Sub", year, graph.cast(graph.add("Less", month, 3), np.int64))
    since_march = graph.add("Mod", graph.add("Add", month, 9), 12)
    # Every five months from March on have 153 days.
    days = graph.add("Div", graph.add("Add", graph.add("Mul", since_march, 153), 2), 5)
    days = graph.add("Add", days, graph.add("Sub", day, 1 + _DAYS_BEFORE_1970))
    for every, count in ((1, 365), (4, 1), (100, -1), (400, 1)):
        days = graph.add("Add", days, graph.add("Mul", graph.add("Div", year, every), count))
    return graph.cast(days, np.float64)
