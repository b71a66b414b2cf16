"""Writing an ONNX graph node by node."""

from typing import Any

import numpy as np

from netwrap._utils.errors import import_extra

ML_DOMAIN = "ai.onnx.ml"
ML_OPSET = 4  # from which `LabelEncoder` takes doubles

Value = str  # the name of a tensor in the graph


class Graph:
    """Collects nodes. An argument that is no `Value` becomes a constant."""

    def __init__(self, prefix: str) -> None:
        self.onnx = import_extra("onnx", "onnx")
        self.prefix = prefix
        self.nodes: list[Any] = []

    def add(self, operator: str, *arguments: object, **attributes: Any) -> Value:
        """Add a node, and return its first output."""
        inputs = [x if isinstance(x, str) else self.constant(x) for x in arguments]
        output = f"{self.prefix}{len(self.nodes)}"
        outputs = [output, f"{output}_counts"] if operator == "StringSplit" else [output]
        self.nodes.append(self.onnx.helper.make_node(operator, inputs, outputs, **attributes))
        return output

    def constant(self, value: object) -> Value:
        """Add a constant. Python's floats become doubles."""
        return self.add("Constant", value=self._tensor(value))

    def text(self, value: str) -> Value:
        """Add a constant string."""
        return self.constant(np.array(value, object))

    def cast(self, value: Value, dtype: type) -> Value:
        """Convert to a NumPy type."""
        return self.add(
            "Cast", value, to=self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        )

    def look_up(self, value: Value, table: dict[Any, int], default: int) -> Value:
        """Map strings or doubles to whole numbers."""
        keys = list(table)
        return self.add(
            "LabelEncoder",
            value,
            domain=ML_DOMAIN,
            keys_tensor=self._tensor(np.array(keys, object if isinstance(keys[0], str) else float)),
            values_tensor=self._tensor(np.array(list(table.values()), np.int64)),
            default_tensor=self._tensor(np.array([default], np.int64)),
        )

    def side_by_side(self, vectors: list[Value], axis: int = 1) -> Value:
        """Stack tensors along a new axis."""
        return self.add("Concat", *(self.add("Unsqueeze", x, [axis]) for x in vectors), axis=axis)

    def split(self, text: Value, delimiter: str, count: int) -> list[Value]:
        """Cut each string into `count` pieces, of which the last may be empty.

        An empty `delimiter` is any whitespace, and strips the pieces.
        """
        options = {"delimiter": delimiter} if delimiter else {}
        pieces = self.add("StringSplit", text, maxsplit=count - 1, **options)
        shape = self.add("Concat", self.add("Shape", text), [count], axis=0)
        padded = self.add("Concat", pieces, self.add("Expand", self.text(""), shape), axis=1)
        return [self.add("Gather", padded, position, axis=1) for position in range(count)]

    def required(self, condition: Value, complaint: str) -> Value:
        """Return zeros, or make the run fail where `condition` is false. ONNX has no assertions."""
        past_the_end = self.cast(self.add("Not", condition), np.int64)
        return self.add("Gather", [0.0], past_the_end, name=f"{len(self.nodes)}: {complaint}")

    def _tensor(self, value: object) -> Any:
        return self.onnx.numpy_helper.from_array(np.asarray(value))
