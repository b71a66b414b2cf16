"""Refusing input that does not match the first fit's, in scikit-learn's words."""

import functools
import math
from dataclasses import dataclass, field
from typing import TypeGuard

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from netwrap._data.columns import MOST_NAMES_SHOWN, column_names, without_index
from netwrap._data.inputs import Arrays, Inputs, Reader, Stream
from netwrap._data.rows import several_inputs_hint
from netwrap._data.schema import Schema
from netwrap._data.tables.frames import NAMES_DIFFER
from netwrap._utils.types import State, UserData

FEATURES = ("n_features_in_", "feature_names_in_")


@dataclass
class Features:
    """The number and the names of the features, where they are known."""

    owner: str  # the estimator's name, for messages
    known: State = field(default_factory=dict)  # by the names in `FEATURES`

    def learn(self, inputs: Inputs, flattens: bool) -> None:
        """Record the first fit's features. A module that `flattens` its rows needs an axis."""
        if table := inputs.reader.table:
            self.known["n_features_in_"] = len(table.columns)
            if all(isinstance(name, str) for name in table.columns):
                self.known["feature_names_in_"] = np.array(table.columns, object)
        elif _is_one_array(inputs):
            _check_row_shape(inputs, scalars_ok=not flattens)
            if inputs.row_shapes[0]:
                self._validate(_with_names(inputs), reset=True)

    def read(
        self, X: UserData, reader: Reader, schema: Schema, flattens: bool, is_table: bool
    ) -> Inputs:
        """Wrap later input, and check it."""
        try:
            inputs = reader.read(X)
        except ValueError:
            if column_names(X) and not reader.table:  # wrong columns are the likelier cause
                self._validate(without_index(X))
            raise
        if isinstance(X, list) and len(X) > 1 and len(X) == len(schema.probed_shapes):
            _refuse_listed_inputs(X, schema)
        has_names = "feature_names_in_" in self.known
        if isinstance(inputs, Arrays) and inputs.frame_columns and len(inputs):
            # scikit-learn reports other names, where it has recognized the frame.
            _check_frames(inputs, schema, only_order=has_names)
        if not _is_one_array(inputs):
            return inputs

        shape = inputs.row_shapes[0]
        fitted_shape = schema.row_shape
        if inputs.frame_columns or has_names:
            _check_row_shape(inputs, scalars_ok=fitted_shape == ())
            self._validate(_with_names(inputs))
        if shape == fitted_shape or fitted_shape is None:
            return inputs
        _check_row_shape(inputs, scalars_ok=fitted_shape == ())
        # Sequences and images may vary in size; a table, or anything flattened, may not.
        if flattens or (len(shape) == 1 and is_table):
            raise ValueError(
                f"X has {math.prod(shape)} features, but {self.owner} is expecting "
                f"{math.prod(fitted_shape)} features as input (rows of shape {fitted_shape}, not "
                f"{shape})."
            )
        return inputs

    def _validate(self, X: UserData, reset: bool = False) -> None:
        """Let scikit-learn check the features, or with `reset` record them."""
        holder = _holder_type(self.owner)()
        holder.__dict__ = self.known  # so that it reads and writes these
        validate_data(holder, X, reset=reset, skip_check_array=True)


@functools.cache
def _holder_type(name: str) -> type:
    """scikit-learn keeps features on an estimator, and names its class in messages."""
    return type(name, (BaseEstimator,), {})


def _is_one_array(inputs: Inputs) -> TypeGuard[Arrays]:
    """Tell whether the module gets `inputs` as a single tensor. Refuse those without rows."""
    if not isinstance(inputs, Stream) and not len(inputs):
        raise ValueError("X has no rows: found 0 samples, while a minimum of 1 is required.")
    return isinstance(inputs, Arrays) and inputs.is_single and not inputs.collate


def _with_names(inputs: Arrays) -> UserData:
    """Return the user's frame, if it is one, and else its numbers."""
    return without_index(inputs.original) if column_names(inputs.original) else inputs.columns


def _refuse_listed_inputs(X: list[UserData], schema: Schema) -> None:
    hint = several_inputs_hint(X)
    if hint and [tuple(entry.shape[1:]) for entry in X] == schema.probed_shapes:
        raise ValueError(f"The net was fitted on {len(X)} inputs, but X is one.{hint}")


def _check_frames(inputs: Arrays, schema: Schema, *, only_order: bool) -> None:
    """Refuse frames, also in a dict or tuple, whose columns differ from the first fit's."""
    for path, names in inputs.frame_columns.items():
        fitted = schema.frame_columns.get(path)
        if not names or not fitted or names == fitted:
            continue
        if sorted(names) == sorted(fitted):
            moved = [name for name, old in zip(names, fitted, strict=True) if name != old]
            raise ValueError(
                f"{NAMES_DIFFER}\nFeature names must be in the same order as they were in fit.\n"
                f"Out of place: {moved[:MOST_NAMES_SHOWN]}. Select the columns in the fitted order."
            )
        if not only_order:
            raise ValueError(
                f"X{path} has the columns {names[:MOST_NAMES_SHOWN]}, but had "
                f"{fitted[:MOST_NAMES_SHOWN]}."
            )


def _check_row_shape(inputs: Arrays, *, scalars_ok: bool) -> None:
    shape = inputs.row_shapes[0]
    if not shape and not scalars_ok:
        raise ValueError(
            "Expected 2D array, got 1D array instead. Reshape your data with X.reshape(-1, 1) if "
            "it has one feature, or X.reshape(1, -1) if it is one sample."
        )
    if 0 in shape:
        raise ValueError(
            f"Found array with 0 feature(s) (shape={(len(inputs), *shape)}) while a minimum of 1 "
            "is required."
        )
