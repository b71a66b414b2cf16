"""`export(raw=True)`: putting a table's encoding in front of an exported ONNX model."""

import itertools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from netwrap._data.tables.categories import MAX_CODES, CategoryEncoder
from netwrap._data.tables.dates import DATE_REMEDY, ISO, settle_format
from netwrap._data.tables.encoding import TableEncoding
from netwrap._data.tables.frames import in_fitted_order
from netwrap._data.tables.layout import ColumnEncoder
from netwrap._data.tables.numbers import NumberEncoder
from netwrap._data.tables.reading import MISSING, NOTHING, NUMBERS, TEXT, TableColumn
from netwrap._data.tables.text import TextEncoder
from netwrap._export import verify
from netwrap._export.formats import open_session
from netwrap._export.onnx_encoding import RawInput, as_number, encode
from netwrap._export.onnx_graph import ML_DOMAIN, ML_OPSET, Graph
from netwrap._utils.nested import leaves
from netwrap._utils.types import Nested, UserData

_EXAMPLE_ROWS = 256  # that the file is checked on
_UNSEEN_TEXT = "a value that fit has not seen"
_UNSEEN_NUMBER = -123_456_789.5
_PREFIX = "netwrap/"  # of the names inside the graph, which no column's may equal


@dataclass(frozen=True)
class RawTable:
    """The encodings to put in the file: one, or one for each member of an ensemble."""

    encodings: Sequence[TableEncoding]
    has_member_axis: bool
    example: UserData
    expected: Callable[[UserData], Nested]  # the estimator's results for a table

    def check(self, suffix: str) -> None:
        """Refuse what no file can hold, before any work is done."""
        if suffix != ".onnx":
            raise ValueError("raw=True needs a path that ends in .onnx: torch has no strings.")
        if not self.encodings:
            raise ValueError("raw=True is for a table estimator, or a net with a table module.")
        encoders = [encoder for encoding in self.encodings for encoder in encoding.encoders]
        texts = {each.name: None for each in encoders if isinstance(each, TextEncoder)}
        if texts:
            raise ValueError(
                f"raw=True cannot hold free text, as in {list(texts)}. Fit without it, or serve "
                "the model with save and netwrap.load."
            )
        if any(str(name) == "" or str(name).startswith(_PREFIX) for name in self._names):
            raise ValueError(f"No input can be named '' or '{_PREFIX}...'. Rename the column.")

    def put_in_front(self, content: bytes) -> bytes:
        """Return a model that takes the raw columns, once it has given the estimator's results."""
        columns = in_fitted_order(self.example, self._names)
        encoders = self.encodings[0].encoders
        inputs = [_input_for(*pair) for pair in zip(encoders, columns, strict=True)]
        content = self._joined(content, inputs)

        table = _varied_table(encoders, columns, inputs)
        feed = {
            raw.name: _as_input(TableColumn(name, table[name]), raw)
            for name, raw in zip(self._names, inputs, strict=True)
        }
        expected = [torch.as_tensor(each) for each in leaves(self.expected(table))]
        session = open_session(content)
        try:
            got = session.run(None, feed)
        except Exception as error:
            if "needs dates of the format" not in str(error):
                raise
            raise ValueError(
                f"The file cannot read these dates as text; it can take seconds. {DATE_REMEDY} "
                f"onnxruntime says: {error}"
            ) from error
        how = verify.difference([verify.Comparison(list(map(torch.from_numpy, got)), expected)])
        if how is not None:
            raise ValueError(
                f"With raw=True, the file's results differ from the estimator's {how}."
            )
        return content

    @property
    def _names(self) -> list[str | int]:
        return self.encodings[0].columns

    def _joined(self, content: bytes, inputs: list[RawInput]) -> bytes:
        graph = Graph(f"{_PREFIX}encoding/")
        onnx = graph.onnx
        model = onnx.load_from_string(content)
        names = [raw.name for raw in inputs]
        outputs = [x.name + "_output" * (x.name in names) for x in model.graph.output]
        model = onnx.compose.add_prefix(model, _PREFIX, rename_functions=False)

        float_type = model.graph.input[0].type.tensor_type.elem_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(float_type).type
        by_member = [encode(graph, encoding, inputs, dtype) for encoding in self.encodings]
        nodes = graph.nodes
        for given, parts in zip(model.graph.input, zip(*by_member, strict=True), strict=True):
            value = graph.side_by_side(list(parts)) if self.has_member_axis else parts[0]
            nodes.append(onnx.helper.make_node("Identity", [value], [given.name]))
        nodes += model.graph.node
        for output, name in zip(model.graph.output, outputs, strict=True):
            nodes.append(onnx.helper.make_node("Identity", [output.name], [name]))
            output.name = name

        types = {True: onnx.TensorProto.STRING, False: onnx.TensorProto.DOUBLE}
        vectors = [
            onnx.helper.make_tensor_value_info(raw.name, types[raw.is_text], ["rows"])
            for raw in inputs
        ]
        whole = onnx.helper.make_graph(
            nodes, model.graph.name, vectors, model.graph.output, model.graph.initializer
        )
        model.graph.CopyFrom(whole)
        model.opset_import.append(onnx.helper.make_opsetid(ML_DOMAIN, ML_OPSET))
        for entry in model.metadata_props:
            if entry.key == "netwrap":
                metadata = json.loads(entry.value) | {"inputs": names, "outputs": outputs}
                del metadata["encoding"]
                entry.value = json.dumps(metadata)
        return bytes(model.SerializeToString())


def _input_for(encoder: ColumnEncoder, column: TableColumn) -> RawInput:
    """Take strings for what the example holds as text, but for quantities."""
    name = str(encoder.name)
    kind, _ = column.quantities()
    if isinstance(encoder, CategoryEncoder):
        labels = [label for label in encoder.labels if label != MISSING]
        was_text = not all(label.lstrip("-").replace(".", "").isdigit() for label in labels)
        is_text = was_text or kind == TEXT
        return RawInput(name, is_text, column.labels()[0][: 2 * MAX_CODES])
    assert isinstance(encoder, NumberEncoder)
    if encoder.kind in (NUMBERS, NOTHING):
        return RawInput(name, is_text=encoder.kind == NOTHING and kind == TEXT)
    if kind != TEXT:
        has_format = kind == NOTHING and encoder.date_format is not None
        return RawInput(name, has_format, date_format=encoder.date_format or ISO)
    return RawInput(
        name, True, date_format=encoder.date_format or settle_format(column.labels()[0])
    )


def _varied_table(
    encoders: Sequence[ColumnEncoder], columns: list[TableColumn], inputs: list[RawInput]
) -> dict[str | int, np.ndarray]:
    """Return the example's first rows, and rows with missing, unseen and all known values."""
    examples = [column.values()[:_EXAMPLE_ROWS] for column in columns]
    others = [_other_values(*pair) for pair in zip(encoders, inputs, strict=True)]
    n_more = max(map(len, others))
    table = {}
    for encoder, example, more in zip(encoders, examples, others, strict=True):
        values = itertools.chain(example, more, itertools.cycle(example))
        table[encoder.name] = np.fromiter(values, object, len(example) + n_more)
    return table


def _other_values(encoder: ColumnEncoder, raw: RawInput) -> list[Any]:
    if not isinstance(encoder, CategoryEncoder):
        is_number = isinstance(encoder, NumberEncoder) and encoder.kind == NUMBERS
        return [None, _UNSEEN_NUMBER, -_UNSEEN_NUMBER] if is_number else [None]
    known = [label for label in encoder.labels if label != MISSING]
    if raw.is_text:
        return [None, _UNSEEN_TEXT, *known, *(f" {label.upper()} " for label in known[:1])]
    # A double cannot hold a longer id. As a string, it shows that here.
    return [None, _UNSEEN_NUMBER, *known]


def _as_input(column: TableColumn, raw: RawInput) -> np.ndarray:
    """Write a column as a server would: missing values are empty strings, or NaN."""
    if raw.is_text:
        labels, positions = column.labels()
        pairs = zip(column.data, positions, strict=True)
        return np.array([x if type(x) is str else labels[at] for x, at in pairs], object)
    kind, values = column.quantities()
    if kind != TEXT:
        return values
    labels, positions = column.labels()
    return np.array([as_number(label) for label in labels])[positions]
