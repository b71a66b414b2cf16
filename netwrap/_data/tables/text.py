"""Refusing numbers and dates that arrive as text, which would pass for categories."""

import re

_CURRENCY = r"(?:[a-z]{0,2}[$€£¥₹₩₽]|usd|eur|gbp|chf)"
_DIGITS = r"(?:(?:\d{1,3}(?:[\s,.'’_]\d{2,3})*[\s,.'’_]\d{3}|\d+)(?:[.,]\d*)?|[.,]\d+)"
_SIGNED = rf"[-+−(]?\s?{_CURRENCY}?\s?[-−(]?{_DIGITS}(?:e[-+]?\d+)?"
_NUMBER = re.compile(rf"['=]?\"?{_SIGNED}\s?(?:%|{_CURRENCY})?[-)\"]?", re.I)
_WITH_UNIT = re.compile(rf"{_SIGNED}\s?([^\W\d][\w/]{{0,7}}|°[cf]?)", re.I)

_MONTH = r"(?:jan|feb|m[aä]r|apr|ma[yi]|jun|jul|aug|sep|o[ck]t|nov|de[cz])[a-z]{0,6}\.?"
_DAY = r"\d\d?(?:st|nd|rd|th|\.)?"
_CLOCK = r"\d+:\d\d(?::\d\d)?(?:[.,]\d+)?\s?(?:[ap]m)?\s?(?:[a-z]{1,4})?(?:[-+]\d\d:?\d*)?"
_CALENDAR = "|".join([
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",
    r"\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|[0-3]\d[-.][0-3]\d[-.]\d\d",
    r"(?:19|20)\d\d[-/](?:0[1-9]|1[0-2])|(?:0?[1-9]|1[0-2])/(?:19|20)\d\d",
    rf"(?:{_DAY}[-\s/]?{_MONTH}|{_MONTH}[-\s/]{_DAY}),?[-\s/]?\d\d(?:\d\d)?",
    rf"{_MONTH}[-\s]\d{{4}}",
])  # fmt: skip
_DATE = re.compile(
    rf"(?:[a-z]{{3,9}},?\s)?(?:{_CALENDAR})(?:,?[t\s]+{_CLOCK})?|(?:-?\d+ days?,? \+?)?{_CLOCK}",
    re.I,
)

# How people and spreadsheets write that a value is missing.
_NO_VALUE = re.compile(
    r"[-–—?.*_/\s]*|n[./]?\s?[ad]\.?|na[nt]|<na>|\\n|null|nil|none|missing|unknown|-?inf|#.*[!?a]"
    r"|not (?:available|applicable|known)|no data|tb[ad]",
    re.I,
)
_SAMPLE_SIZE = 1000
_LONGEST = 50  # characters; longer text is no number and no date
_FEW = 10  # so few numbers beside a word are grades, as in "1", "2", "3+"


def refuse_disguised(name: str | int, labels: list[str]) -> None:
    """Raise if the distinct `labels` of a text column are numbers or dates, but for a few."""
    sample = labels[:: 1 + len(labels) // _SAMPLE_SIZE]
    values = [label[:_LONGEST] for label in sample if not _NO_VALUE.fullmatch(label[:_LONGEST])]
    numbers = [value for value in values if _NUMBER.fullmatch(value)]
    if all(map(str.isdigit, numbers)) and _are_padded(numbers):
        return
    units = {match and match[1] for match in map(_WITH_UNIT.fullmatch, values)}
    if len(values) > 2 * _FEW and len(units) == 1 and None not in units:
        numbers = values
    dates = [value for value in values if _DATE.fullmatch(value)]
    for kind, found, remedy in ("numbers", numbers, _TO_NUMBERS), ("dates", dates, _TO_DATES):
        strays = len(values) - len(found)
        if found and strays <= (max(3, len(found) // 20) if len(found) > _FEW else 0):
            pattern = _NUMBER if found is numbers else _DATE
            odd = next((x for x in labels if x and not pattern.fullmatch(x[:_LONGEST])), None)
            beside = f", beside {odd[:_LONGEST]!r}" if odd and odd not in found else ""
            raise ValueError(
                f"Column {name!r} holds {kind} as text, such as {found[len(found) // 2]!r}{beside}."
                f" {remedy} If they are categories, set categorical_features=[{name!r}]."
            )


_TO_NUMBERS = (
    "Convert it to numbers: remove any units, and use pandas.to_numeric, or the decimal=, "
    "thousands= and na_values= of read_csv."
)
_TO_DATES = "Convert it, as with pandas.to_datetime(column, format=..., errors='coerce')."


def _are_padded(digits: list[str]) -> bool:
    """Tell whether leading zeros mark the values as codes, as in zip codes."""
    return any(len(value) > 1 and value[0] == "0" for value in digits)
