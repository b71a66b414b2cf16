"""Refusing input that does not match the first fit's, in scikit-learn's words."""

import functools
import math
from dataclasses import dataclass, field
from typing import Any, TypeGuard

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from netwrap._data.columns import column_names, without_index
from netwrap._data.inputs import Arrays, Inputs, Reader, Stream
from netwrap._data.rows import several_inputs_hint
from netwrap._data.schema import Schema

FEATURES = ("n_features_in_", "feature_names_in_")


@dataclass
class Features:
    """The number and the names of the features, where they are known."""

    owner: str  # the estimator's name, for messages
    known: dict[str, Any] = field(default_factory=dict)  # by the names in `FEATURES`

    def learn(self, inputs: Inputs, flattens: bool) -> None:
        """Record the first fit's features. A module that `flattens` its rows needs an axis."""
        if table := inputs.reader.table:
            self.known["n_features_in_"] = len(table.columns)
            if all(isinstance(name, str) for name in table.columns):
                self.known["feature_names_in_"] = np.array(table.columns, object)
        elif _is_one_array(inputs):
            _check_shape(inputs, None if flattens else ())
            if inputs.row_shapes[0]:
                self._validate(_named(inputs), reset=True)

    def read(
        self, X: Any, reader: Reader, schema: Schema, flattens: bool, is_table: bool
    ) -> Inputs:
        """Wrap later input, and check it."""
        try:
            inputs = reader.read(X)
        except ValueError:
            if column_names(X) and not reader.table:  # wrong columns are the likelier cause
                self._validate(without_index(X))
            raise
        if isinstance(X, list) and len(X) == len(schema.probed_shapes) > 1:
            _refuse_listed_inputs(X, schema)
        has_names = "feature_names_in_" in self.known
        if isinstance(inputs, Arrays) and inputs.frame_columns and len(inputs):
            # scikit-learn reports other names, where it has recognized the frame.
            schema.check_columns(inputs, only_order=has_names)
        if not _is_one_array(inputs):
            return inputs
        shape, fitted = inputs.row_shapes[0], schema.row_shape
        if inputs.frame_columns or has_names:
            _check_shape(inputs, fitted)
            self._validate(_named(inputs))
        if shape == fitted or fitted is None:
            return inputs
        _check_shape(inputs, fitted)
        # Sequences and images may vary in size; a table, or anything flattened, may not.
        if flattens or (len(shape) == 1 and is_table):
            raise ValueError(
                f"X has {math.prod(shape)} features, but {self.owner} is expecting "
                f"{math.prod(fitted)} features as input (rows of shape {fitted}, not {shape})."
            )
        return inputs

    def _validate(self, X: Any, reset: bool = False) -> None:
        holder = _holder_type(self.owner)()
        holder.__dict__ = self.known
        validate_data(holder, X, reset=reset, skip_check_array=True)


@functools.cache
def _holder_type(name: str) -> type:
    """scikit-learn keeps features on an estimator, and names its class in messages."""
    return type(name, (BaseEstimator,), {})


def _is_one_array(inputs: Inputs) -> TypeGuard[Arrays]:
    if not isinstance(inputs, Stream) and not len(inputs):
        raise ValueError("X has no rows: found 0 samples, while a minimum of 1 is required.")
    return isinstance(inputs, Arrays) and inputs.is_single and not inputs.collate


def _refuse_listed_inputs(X: list[Any], schema: Schema) -> None:
    hint = several_inputs_hint(X)
    if hint and [tuple(entry.shape[1:]) for entry in X] == schema.probed_shapes:
        raise ValueError(f"The net was fitted on {len(X)} inputs, but X is one.{hint}")


def _named(inputs: Arrays) -> Any:
    return without_index(inputs.original) if column_names(inputs.original) else inputs.columns


def _check_shape(inputs: Arrays, expected: tuple[int, ...] | None) -> None:
    shape = inputs.row_shapes[0]
    if not shape and expected != ():
        raise ValueError(
            "Expected 2D array, got 1D array instead. Reshape your data with X.reshape(-1, 1) if "
            "it has one feature, or X.reshape(1, -1) if it is one sample."
        )
    if 0 in shape:
        raise ValueError(
            f"Found array with 0 feature(s) (shape={(len(inputs), *shape)}) while a minimum of 1 "
            "is required."
        )
