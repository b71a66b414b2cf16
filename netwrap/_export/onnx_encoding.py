"""A table's encoding as ONNX nodes, from one input for each column."""

import math
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from netwrap._data.tables.categories import CategoryEncoder
from netwrap._data.tables.dates import ISO
from netwrap._data.tables.encoding import TableEncoding
from netwrap._data.tables.numbers import CLIP, LARGEST_SCALED, PERIODS, NumberEncoder
from netwrap._data.tables.reading import MISSING, NOTHING
from netwrap._export.onnx_dates import seconds_of_dates
from netwrap._export.onnx_graph import Graph, Value


class RawInput(NamedTuple):
    """One column's input: a vector of strings, or of doubles."""

    name: str
    is_text: bool
    spellings: Sequence[str] = ()  # of its values in the example
    date_format: str = ISO


def encode(
    graph: Graph, encoding: TableEncoding, inputs: Sequence[RawInput], dtype: type
) -> tuple[Value, Value]:
    """Return what `TableEncoding.transform` does: the numbers in `dtype`, and the codes."""
    n_rows = graph.add("Shape", inputs[0].name)
    zeros = graph.add("Expand", 0.0, n_rows)
    no_codes = graph.cast(zeros, np.int64)
    numbers = []
    codes = []
    for encoder, raw in zip(encoding.encoders, inputs, strict=True):
        if isinstance(encoder, CategoryEncoder):
            codes.append(_codes(graph, encoder, raw) or no_codes)
        elif isinstance(encoder, NumberEncoder) and encoder.kind != NOTHING:
            numbers += [x or zeros for x in _numbers(graph, encoder, raw)]
        else:
            numbers += [zeros] * encoder.width

    def as_matrix(vectors: list[Value], filler: Value) -> Value:
        # `Concat` needs an input, also where a table lacks one kind of column.
        matrix = graph.side_by_side([filler, *vectors])
        return graph.add("Slice", matrix, [1], [1 + len(vectors)], [1])

    return graph.cast(as_matrix(numbers, zeros), dtype), as_matrix(codes, no_codes)


def _numbers(graph: Graph, encoder: NumberEncoder, raw: RawInput) -> list[Value | None]:
    """Return a column's outputs, with `None` for those that are always 0."""
    values = raw.name
    if raw.is_text:
        values = seconds_of_dates(graph, values, raw.name, raw.date_format, encoder.kind)
    is_missing = graph.add("IsNaN", values)
    outputs: list[Value | None] = [None] * (1 + 2 * len(encoder.cycles))
    if encoder.scale:
        held = graph.add("Clip", values, *map(float, encoder.bounds)) if encoder.bounds else values
        scaled = graph.add("Div", graph.add("Sub", held, encoder.center), encoder.scale)
        scaled = graph.add("Clip", scaled, -LARGEST_SCALED, LARGEST_SCALED)
        square = graph.add("Pow", graph.add("Div", scaled, CLIP), 2.0)
        found = [graph.add("Div", scaled, graph.add("Sqrt", graph.add("Add", square, 1.0)))]
        for cycle in encoder.cycles:
            period = float(PERIODS[cycle])
            angle = graph.add("Mul", graph.add("Mod", values, period, fmod=1), math.tau / period)
            # onnxruntime has no cosine of doubles.
            found += [graph.add("Sin", graph.add("Add", angle, x)) for x in (0.0, math.pi / 2)]
        outputs = [graph.add("Where", is_missing, 0.0, each) for each in found]
    if encoder.has_gaps:
        outputs.append(graph.cast(is_missing, np.float64) if encoder.learned_gaps else None)
    return outputs


def _codes(graph: Graph, encoder: CategoryEncoder, raw: RawInput) -> Value | None:
    """Look up each value among the spellings that the estimator would take for a known one."""
    spellings = dict.fromkeys([*encoder.labels, *raw.spellings])
    for label in list(spellings):
        cases = (label, label.lower(), label.upper(), label.title(), label.capitalize())
        for form in ("NFC", "NFD"):
            spellings |= dict.fromkeys(unicodedata.normalize(form, each) for each in cases)
    pairs = zip(spellings, encoder.codes_of(list(spellings)), strict=True)
    table = {label: code for label, code in pairs if code}
    if raw.is_text:
        return (
            graph.look_up(graph.split(raw.name, "", 1)[0], table, encoder.other) if table else None
        )

    # As for the estimator, fractions are equal if they are so in float32.
    by_number = {}
    for label, code in table.items():
        number = as_number(label)
        if not math.isnan(number):
            by_number[number if number.is_integer() else float(np.float32(number))] = code
    is_whole = graph.add("Equal", graph.add("Floor", raw.name), raw.name)
    rounded = graph.cast(graph.cast(raw.name, np.float32), np.float64)
    keys = graph.add("Where", is_whole, raw.name, rounded)
    codes = graph.look_up(keys, by_number or {0.0: encoder.other}, encoder.other)
    return graph.add(
        "Where", graph.add("IsNaN", raw.name), table.get(MISSING, encoder.other), codes
    )


def as_number(label: str) -> float:
    """Return the number that a label spells, or NaN."""
    try:
        return float(label)
    except ValueError:
        return math.nan
