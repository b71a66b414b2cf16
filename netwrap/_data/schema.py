"""What the first fit's input looked like, to size modules and to check later input."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from netwrap._data.batch import Batch
from netwrap._data.graphs import is_graph
from netwrap._data.inputs import Arrays, Inputs
from netwrap._data.tables.encoding import TableEncoding

_ACTIVATION_BUDGET = 2**22  # bytes; more would be slower, as it leaves the processor's cache


@dataclass
class Schema:
    """Plain values only: they are stored."""

    row_shape: tuple[int, ...] | None  # of the module's input, if that is a single tensor
    frame_columns: dict[str, list[str]]  # by the frame's place in X
    has_floats: bool = False  # whether that single tensor held floats
    probed_shapes: list[tuple[int, ...]] = field(default_factory=list)
    activation_bytes: int | None = None  # per row, for arrays of `probed_shapes`
    casts: tuple[str, dict[Any, str]] | None = None  # the `Casts` that the module ran under
    is_probed: bool = False  # whether the present module and criterion have been tried on rows
    row_wise_outputs: bool = False  # whether a row's output is known not to depend on its chunk
    row_wise_loss: bool = False  # the same of its loss
    table: dict[str, Any] | None = None  # the state of a raw table's encoding

    @classmethod
    def of(cls, inputs: Inputs, first: Batch | None) -> "Schema":
        """Describe `inputs`, given its first rows."""
        X = first.X if first else None
        values = X.data if isinstance(X, PackedSequence) else X
        values = getattr(X, "x", None) if is_graph(X) else values
        row_shape = tuple(values.shape[1:]) if isinstance(values, torch.Tensor) else None
        has_floats = isinstance(values, torch.Tensor) and values.is_floating_point()
        if not isinstance(inputs, Arrays):
            return cls(row_shape, {}, has_floats)
        table = inputs.reader.table.state() if inputs.reader.table else None
        return cls(row_shape, inputs.frame_columns, has_floats, inputs.row_shapes, table=table)

    @property
    def encoding(self) -> TableEncoding | None:
        """The encoding of raw tables, if the module asked for one."""
        return TableEncoding.from_state(self.table) if self.table else None

    def in_features(self, flattened: bool) -> int | None:
        """Return the length of the last axis, or of the `flattened` row."""
        if encoding := self.encoding:
            return encoding.in_features
        if not self.row_shape:
            return None
        return math.prod(self.row_shape) if flattened else self.row_shape[-1]

    def chunk_rows(
        self, inputs: Any, wanted: Any, batch_size: int | None, for_loss: bool = False
    ) -> int | None:
        """Resolve `predict_batch_size` for `inputs`."""
        if wanted != "auto":
            return wanted
        rows = batch_size or 128
        measured = getattr(inputs, "row_size", None) and inputs.row_shapes == self.probed_shapes
        may_grow = (self.row_wise_loss if for_loss else self.row_wise_outputs) or batch_size is None
        if measured and may_grow and self.activation_bytes:
            return max(rows, _ACTIVATION_BUDGET // self.activation_bytes)
        return rows

    def check_columns(self, inputs: Arrays, *, only_order: bool) -> None:
        """Refuse frames whose columns differ from the first fit's, also in order only."""
        for path, now in inputs.frame_columns.items():
            then = self.frame_columns.get(path)
            if now and then and now != then and sorted(now) == sorted(then):
                moved = [name for name, old in zip(now, then, strict=True) if name != old]
                raise ValueError(
                    "The feature names should match those that were passed during fit.\n"
                    "Feature names must be in the same order as they were in fit.\n"
                    f"Out of place: {moved[:10]}. Select the columns in the fitted order."
                )
            if now and then and now != then and not only_order:
                raise ValueError(f"X{path} has the columns {now[:10]}, but had {then[:10]}.")
