"""What becomes of whole numbers on their way to the module."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from netwrap._data.columns import column_names, to_numpy
from netwrap._data.inputs import Arrays, Inputs
from netwrap._utils.errors import warn
from netwrap._utils.nested import PerRow, leaves, map_leaves

_EXACT = {torch.float32: 2**24, torch.float64: 2**53}  # up to here a float holds every integer
_MOST_COLUMNS = 32  # that are searched for merged integers


@dataclass(frozen=True)
class Casts:
    """A `rule` for all of the module's input, and other rules for some of its fields.

    "float" and "index" cast integers to floats and to int64, and "keep" does not cast. "codes" is
    "index" for floats too. "fields" is "float" for a lone tensor, and "keep" in a dict or tuple.
    """

    rule: str = "fields"
    by_field: dict[Any, str] = field(default_factory=dict, hash=False)

    def apply(self, X: Any, dtype: torch.dtype) -> Any:
        """Cast the module's input."""
        if not self.by_field:
            if isinstance(X, torch.Tensor) and X.is_floating_point():
                return X
            return _cast(X, self.rule_of(X, None), dtype)
        if None in fields(X):
            return _cast(X, self.rule_of(X, None), dtype)
        rules = {key: self.rule_of(X, key) for key in fields(X)}
        return map_leaves(
            lambda part, rule: _cast(part, rule, dtype), X, rules, is_leaf=lambda n: n is not X
        )

    def rule_of(self, X: Any, key: Any) -> str:
        """Return the rule for one of the `fields` of `X`."""
        rule = self.by_field.get(key, self.rule)
        if rule == "fields":
            return "float" if isinstance(X, torch.Tensor | PackedSequence) else "keep"
        return rule


def fields(X: Any) -> dict[Any, Any]:
    """Return the module's arguments by name or position; a lone one under `None`."""
    if isinstance(X, Mapping):
        return dict(X)
    is_several = isinstance(X, list | tuple) and not isinstance(X, PackedSequence | PerRow)
    return dict(enumerate(X)) if is_several else {None: X}


def tensors(data: Any) -> list[torch.Tensor]:
    """List the dense tensors of real numbers in `data`."""
    found = (leaf.data if isinstance(leaf, PackedSequence) else leaf for leaf in leaves(data))
    dense = (x for x in found if isinstance(x, torch.Tensor) and x.layout == torch.strided)
    return [x for x in dense if not x.is_complex()]


def are_whole(values: torch.Tensor) -> bool:
    """Tell whether floats are integers that no cast can have rounded."""
    limit = _EXACT.get(values.dtype, 0)
    return bool(((values == values.trunc()) & (values.abs() < limit)).all())


def warn_of_merged_integers(inputs: Inputs, first: Any, casts: Casts) -> None:
    """Warn if floats merge the integers of arrays, or of the `first` input from a dataset."""
    if inputs.reader.table:
        return
    is_read = isinstance(inputs, Arrays) and not inputs.collate
    columns = inputs.columns if isinstance(inputs, Arrays) and is_read else first
    for key, part in fields(columns).items():
        given = inputs.original if key is None or not is_read else inputs.original[key]
        for column in leaves(part):
            if isinstance(column, torch.Tensor):  # on a device, its first rows only
                column = to_numpy(column[:4096]) if column.layout == torch.strided else None
            kind = column.dtype.kind if isinstance(column, np.ndarray) and column.ndim else ""
            if kind == "f" or (kind in ("i", "u") and casts.rule_of(first, key) == "float"):
                _check_column(column, given, inputs.reader.dtype)


def _check_column(array: np.ndarray, given: Any, dtype: torch.dtype) -> None:
    if not array.size or array.dtype.itemsize < (8 if array.dtype.kind == "f" else 4):
        return
    array = array if array.ndim > 1 else array[:, None]
    if max(-float(np.fmin.reduce(array, None)), float(np.fmax.reduce(array, None))) < _EXACT[dtype]:
        return
    rows = tuple(range(array.ndim - 1))
    sizes = np.fmax(-np.fmin.reduce(array, rows).astype(float), np.fmax.reduce(array, rows))
    names = column_names(given)
    for position in np.flatnonzero(sizes >= _EXACT[dtype])[:_MOST_COLUMNS].tolist():
        name = names[position] if names else position
        # A frame's own column, as its matrix of floats may have merged the integers already.
        own = np.asarray(given[name]) if names else array[..., position]
        distinct = np.unique(own if own.dtype.kind in "iu" else array[..., position])
        distinct = distinct[np.isfinite(distinct)]
        left = len(np.unique(distinct.astype(f"f{dtype.itemsize}")))
        if left < len(distinct) and not (distinct % 1).any():
            warn(
                f"As {dtype}, the {len(distinct)} different integers in column {name!r} of X "
                f"become {left}. If they are ids, number them from 0 with an OrdinalEncoder, or "
                "pass them as an integer field of a dict. If they are amounts, standardize them."
            )
            return


def _cast(data: Any, rule: str, dtype: torch.dtype) -> Any:
    def cast(leaf: Any) -> Any:
        values = leaf.data if isinstance(leaf, PackedSequence) else leaf
        if not isinstance(values, torch.Tensor) or values.is_complex():
            return leaf
        if not values.is_floating_point():
            is_mask = values.dtype == torch.bool
            return leaf.to(dtype) if rule == "float" else leaf if is_mask else leaf.to(torch.int64)
        if rule == "codes" and not are_whole(values):
            raise ValueError(
                "The module takes X as indices, but X holds a fraction, a NaN or a float too large "
                "to be exact. Pass whole numbers; unknown and missing values need a code too."
            )
        return leaf.to(torch.int64) if rule == "codes" else leaf

    return data if rule == "keep" else map_leaves(cast, data)
