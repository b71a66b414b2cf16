"""Deciding what each column of a table becomes, or saying why that is open."""

from typing import TypeAlias

import numpy as np

from netwrap._data.tables import dates
from netwrap._data.tables.categories import CategoryEncoder
from netwrap._data.tables.disguised import NUMBERS_AS_TEXT, find_disguised
from netwrap._data.tables.numbers import NumberEncoder
from netwrap._data.tables.reading import TEXT, TableColumn
from netwrap._data.tables.text import MAX_TEXT_COLUMNS, TextEncoder, is_free_text
from netwrap._utils.errors import did_you_mean

MAX_TOTAL_CODES = 100_000

ColumnEncoder: TypeAlias = NumberEncoder | CategoryEncoder | TextEncoder

_NUMBER_REMEDY = (
    "Convert numbers: remove any units and use pandas.to_numeric, or set decimal=, thousands= and "
    "na_values= in read_csv."
)


class _NumbersAsText(Exception):
    """What the signs in a number mean is for the user to say. It completes "Column ... "."""


def lay_out(
    columns: list[TableColumn], categorical_features: object, text_features: object
) -> list[ColumnEncoder]:
    """Choose each column's encoder. One error names all columns whose text is ambiguous."""
    _refuse_unsplit_lines(columns)
    if isinstance(categorical_features, str) and categorical_features == "from_dtype":
        categorical_features = None  # scikit-learn's word for the default
    categories = _declared("categorical_features", categorical_features, columns)
    texts = _declared("text_features", text_features, columns)
    if both := [columns[position].name for position in sorted(categories & texts)]:
        raise ValueError(f"{both} are in both categorical_features and text_features.")

    encoders: list[ColumnEncoder] = []
    problems: dict[str | int, Exception] = {}
    for position, column in enumerate(columns):
        column = column.uncached()
        try:
            if position in texts:
                encoders.append(TextEncoder.lay_out(column.name, *column.labels()))
            elif position in categories or column.is_categorical():
                encoders.append(CategoryEncoder.lay_out(column.name, *column.labels()))
            else:
                encoders.append(_by_values(column, finds_text=text_features is None))
        except (_NumbersAsText, dates.UnreadableDates) as problem:
            problems[column.name] = problem
    if problems:
        raise _ambiguous_columns_error(problems)
    _check_limits(encoders)
    return encoders


def _by_values(column: TableColumn, *, finds_text: bool) -> ColumnEncoder:
    kind, values = column.quantities()
    if kind != TEXT:
        return NumberEncoder.lay_out(column.name, kind, values)
    labels, positions = column.labels()
    disguised = find_disguised(labels)
    if disguised is None:
        is_text = finds_text and is_free_text(labels, positions)
        return (TextEncoder if is_text else CategoryEncoder).lay_out(column.name, labels, positions)
    if disguised.kind == NUMBERS_AS_TEXT:
        raise _NumbersAsText(f"holds numbers as text, such as {disguised.examples}")
    date_format = dates.settle_format(labels)
    kind, seconds = dates.read_dates(column.name, labels, date_format)
    return NumberEncoder.lay_out(column.name, kind, seconds[positions], date_format)


def _ambiguous_columns_error(problems: dict[str | int, Exception]) -> ValueError:
    lines = [f"Column {name!r} {problem}." for name, problem in problems.items()]
    if any(isinstance(problem, _NumbersAsText) for problem in problems.values()):
        lines.append(_NUMBER_REMEDY)
    if any(isinstance(problem, dates.UnreadableDates) for problem in problems.values()):
        lines.append(dates.DATE_REMEDY)
    lines.append(f"If they are categories, set categorical_features={list(problems)}.")
    return ValueError("\n".join(lines))


def _check_limits(encoders: list[ColumnEncoder]) -> None:
    n_codes = sum(each.cardinality for each in encoders if isinstance(each, CategoryEncoder))
    if n_codes > MAX_TOTAL_CODES:
        raise ValueError(
            f"The columns of X have {n_codes:,} categories, and a table may have "
            f"{MAX_TOTAL_CODES:,}. Drop some columns, or merge categories."
        )
    n_texts = sum(isinstance(each, TextEncoder) for each in encoders)
    if n_texts > MAX_TEXT_COLUMNS:
        raise ValueError(
            f"X has {n_texts} columns of free text, and a table may have {MAX_TEXT_COLUMNS}. Join "
            "some, or name the ones to learn from in text_features."
        )


def _refuse_unsplit_lines(columns: list[TableColumn]) -> None:
    """Refuse a CSV file that was read with the wrong separator."""
    if len(columns) > 1:
        return
    name = str(columns[0].name)
    separators = [separator for separator in ";\t|" if name.count(separator) > 1]
    if separators:
        raise ValueError(
            f"X has the one column {name[:100]!r}, as a file has whose lines were not split. Read "
            f"it with sep={separators[0]!r}, or rename the column."
        )


def _declared(parameter: str, features: object, columns: list[TableColumn]) -> set[int]:
    """Find the columns that a parameter lists: by names, a mask or positions."""
    if features is None:
        return set()
    n_columns = len(columns)
    array = np.asarray(features, dtype=object)
    if array.ndim == 1:
        values = [x.item() if isinstance(x, np.generic) else x for x in array]
        types = set(map(type, values))
        if types <= {str}:
            return _positions_of_names(parameter, values, columns)
        if types == {bool} and len(values) == n_columns:
            return {position for position, is_declared in enumerate(values) if is_declared}
        if types == {int} and all(0 <= position < n_columns for position in values):
            return set(values)
    raise ValueError(
        f"{parameter} must be a list of column names, of positions from 0 to {n_columns - 1}, or "
        f"of {n_columns} bools; got {features!r}."
    )


def _positions_of_names(parameter: str, names: list[str], columns: list[TableColumn]) -> set[int]:
    position_of = {column.name: position for position, column in enumerate(columns)}
    for name in names:
        if name not in position_of:
            raise ValueError(
                f"{parameter} names {name!r}, but X has no such column."
                + did_you_mean(name, map(str, position_of))
            )
    return {position_of[name] for name in names}
