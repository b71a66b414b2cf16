"""What becomes of whole numbers on their way to the module."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from netwrap._utils.nested import PerRow, leaves, map_leaves

EXACT_UP_TO = {torch.float32: 2**24, torch.float64: 2**53}  # a float holds every smaller integer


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
    limit = EXACT_UP_TO.get(values.dtype, 0)
    return bool(((values == values.trunc()) & (values.abs() < limit)).all())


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
