"""What the first fit's input looked like, to size modules and to check later input."""

import math
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch.nn.utils.rnn import PackedSequence

from netwrap._data.batch import Batch
from netwrap._data.graphs import is_graph
from netwrap._data.inputs import Arrays, Inputs
from netwrap._data.tables.encoding import TableEncoding
from netwrap._utils.entries import check_counts, entry
from netwrap._utils.types import State

_ACTIVATION_BUDGET = 2**22  # bytes; more would be slower, as it leaves the processor's cache
_FULL_BATCH_ROWS = 128  # the least to predict at a time, for a net that trains on all rows at once


@dataclass
class Schema:
    """Plain values only: they are stored."""

    row_shape: tuple[int, ...] | None  # of the module's input, if that is a single tensor
    frame_columns: dict[str, list[str]]  # by the frame's place in X
    has_floats: bool = False  # whether that single tensor held floats
    probed_shapes: list[tuple[int, ...]] = field(default_factory=list)
    activation_bytes: int | None = None  # per row, for arrays of `probed_shapes`
    casts: tuple[str, dict[Any, str]] | None = None  # the `Casts` that the module ran under
    is_probed: bool = False  # whether the present module and criterion have had a dry run
    row_wise_outputs: bool = False  # whether a row's output is known not to depend on its chunk
    row_wise_loss: bool = False  # the same of its loss
    table: State | None = None  # the state of a raw table's encoding
    ragged_outputs: str | None = None  # their layout, as `padding.py` names it
    rows_are_nodes: bool = False  # whether each node of a graph has a target

    @classmethod
    def of(cls, inputs: Inputs, first: Batch | None) -> Self:
        """Describe `inputs`, given its first rows."""
        tensor = None if first is None else _single_tensor(first.X)
        row_shape = None if tensor is None else tuple(tensor.shape[1:])
        has_floats = tensor is not None and tensor.is_floating_point()
        if not isinstance(inputs, Arrays):
            return cls(row_shape, {}, has_floats, rows_are_nodes=inputs.reader.rows_are_nodes)
        table = inputs.reader.table.state() if inputs.reader.table else None
        return cls(row_shape, inputs.frame_columns, has_floats, inputs.row_shapes, table=table)

    def to_state(self) -> State:
        """Return the entries that files and pickles hold. Their keys are part of the format."""
        return {
            "row_shape": self.row_shape,
            "frame_columns": self.frame_columns,
            "has_floats": self.has_floats,
            "casts": self.casts,
            "is_probed": self.is_probed,
            "probed_shapes": self.probed_shapes,
            "activation_bytes": self.activation_bytes,
            "row_wise_outputs": self.row_wise_outputs,
            "row_wise_loss": self.row_wise_loss,
            "table": self.table,
            "ragged_outputs": self.ragged_outputs,
            "rows_are_nodes": self.rows_are_nodes,
        }

    @classmethod
    def from_state(cls, state: State) -> Self:
        """Read what `to_state` returned."""
        schema = cls(
            row_shape=entry(state, "row_shape", tuple | None),
            frame_columns=entry(state, "frame_columns", dict),
            has_floats=entry(state, "has_floats", bool),
            casts=entry(state, "casts", tuple | None),
            is_probed=entry(state, "is_probed", bool),
            probed_shapes=entry(state, "probed_shapes", list),
            activation_bytes=entry(state, "activation_bytes", int | None),
            row_wise_outputs=entry(state, "row_wise_outputs", bool),
            row_wise_loss=entry(state, "row_wise_loss", bool),
            table=entry(state, "table", dict | None),
            ragged_outputs=entry(state, "ragged_outputs", str | None),
            rows_are_nodes=entry(state, "rows_are_nodes", bool),
        )
        if schema.row_shape is not None:
            check_counts(*schema.row_shape)
        return schema

    @property
    def encoding(self) -> TableEncoding | None:
        """The encoding of raw tables, if the module asked for one."""
        return TableEncoding.from_state(self.table) if self.table else None

    def in_features(self, flattened: bool) -> int | None:
        """Return the length of the last axis, or of the `flattened` row."""
        encoding = self.encoding
        if encoding is not None:
            return encoding.in_features
        if not self.row_shape:
            return None
        return math.prod(self.row_shape) if flattened else self.row_shape[-1]

    def chunk_rows(
        self,
        inputs: object,
        wanted: int | str | None,
        batch_size: int | None,
        for_loss: bool = False,
    ) -> int | None:
        """Resolve `predict_batch_size` for `inputs`."""
        if not isinstance(wanted, str):  # the only word is "auto"
            return wanted
        n_rows = _FULL_BATCH_ROWS if batch_size is None else batch_size
        is_row_wise = self.row_wise_loss if for_loss else self.row_wise_outputs
        if not is_row_wise and batch_size is not None:  # larger chunks would change the result
            return n_rows
        if not self.activation_bytes or not getattr(inputs, "row_size", None):
            return n_rows
        if getattr(inputs, "row_shapes", None) != self.probed_shapes:  # it measured other rows
            return n_rows
        return max(n_rows, _ACTIVATION_BUDGET // self.activation_bytes)


def _single_tensor(X: object) -> torch.Tensor | None:
    """Return the tensor of features in a module's input, if there is just one."""
    values = X
    if isinstance(X, PackedSequence):
        values = X.data
    elif is_graph(X):
        values = getattr(X, "x", None)
    return values if isinstance(values, torch.Tensor) else None
