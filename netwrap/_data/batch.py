"""A batch, and the types in which the whole numbers among its inputs reach the module."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

import torch
from torch.nn.utils.rnn import PackedSequence

from netwrap._utils.nested import PerRow, leaves, map_leaves
from netwrap._utils.types import Nested

DEFAULT_BATCH_SIZE = 128  # of the estimators
EXACT_UP_TO = {torch.float32: 2**24, torch.float64: 2**53}  # a float holds every smaller integer


@dataclass(frozen=True, slots=True)
class Batch:
    """Rows on the device. Change one with ``dataclasses.replace``.

    Attributes
    ----------
    X : tensor, dict or tuple
        The module's input: one argument, keyword arguments or positional arguments.
    y : tensor, nested tensors or None
        The targets. A classifier's are positions in ``classes_``.
    weight : tensor of shape (n_rows,) or None
        Sample weights times class weights.
    n_rows : int
        The rows that count. It is 0 only in a distributed fit, on workers that run a batch too
        small to share just to keep in step with the main worker.
    groups : tensor of shape (n_rows,) or None
        With ``batch_groups=True``, each row's position among the sorted ``groups``. The rows of a
        group are next to each other.
    index : tensor of shape (n_rows,) or None
        The third entry of a dataset's items ``(x, y, index)``.
    """

    X: Nested
    y: Nested
    weight: torch.Tensor | None
    n_rows: int
    groups: torch.Tensor | None = None
    index: torch.Tensor | None = None


@dataclass(frozen=True)
class Casts:
    """A `rule` for all of the module's input, and other rules for some of its fields.

    The rules are:

    - "keep": no cast.
    - "float": integers and bools become floats.
    - "index": integers become int64.
    - "codes": as "index", and floats become int64 too. They must be whole numbers.
    - "fields": "float" for a lone tensor, and "keep" in a dict or tuple.
    """

    rule: str = "fields"
    by_field: dict[Hashable, str] = field(default_factory=dict, hash=False)  # keys as in `fields`

    def apply(self, X: Nested, dtype: torch.dtype) -> Nested:
        """Cast the module's input."""
        if not self.by_field:
            if isinstance(X, torch.Tensor) and X.is_floating_point():
                return X
            return _cast(X, self.rule_of(X, None), dtype)
        keys = fields(X)
        if None in keys:
            return _cast(X, self.rule_of(X, None), dtype)
        rules = {key: self.rule_of(X, key) for key in keys}
        return map_leaves(
            lambda part, rule: _cast(part, rule, dtype),
            X,
            rules,
            is_leaf=lambda node: node is not X,  # a field is cast as a whole
        )

    def rule_of(self, X: Nested, key: Hashable) -> str:
        """Return the rule for one of the `fields` of `X`."""
        rule = self.by_field.get(key, self.rule)
        if rule == "fields":
            return "float" if isinstance(X, torch.Tensor | PackedSequence) else "keep"
        return rule


def fields(X: Nested) -> dict[Hashable, Nested]:
    """Return the module's arguments by name or position; a lone one under `None`."""
    if isinstance(X, Mapping):
        return dict(X)
    if isinstance(X, list | tuple) and not isinstance(X, PackedSequence | PerRow):
        return dict(enumerate(X))
    return {None: X}


def tensors(data: Nested) -> list[torch.Tensor]:
    """List the dense tensors of real numbers in `data`."""
    found = []
    for leaf in leaves(data):
        values = leaf.data if isinstance(leaf, PackedSequence) else leaf
        is_dense = isinstance(values, torch.Tensor) and values.layout == torch.strided
        if is_dense and not values.is_complex():
            found.append(values)
    return found


def are_whole(values: torch.Tensor) -> bool:
    """Tell whether floats are integers that no cast can have rounded."""
    limit = EXACT_UP_TO.get(values.dtype, 0)
    return bool(((values == values.trunc()) & (values.abs() < limit)).all())


def _cast(data: Nested, rule: str, dtype: torch.dtype) -> Nested:
    if rule == "keep":
        return data

    def cast(leaf: Nested) -> Nested:
        values = leaf.data if isinstance(leaf, PackedSequence) else leaf
        if not isinstance(values, torch.Tensor) or values.is_complex():
            return leaf
        if not values.is_floating_point():
            if rule == "float":
                return leaf.to(dtype)
            is_mask = values.dtype == torch.bool
            return leaf if is_mask else leaf.to(torch.int64)
        if rule != "codes":
            return leaf
        if not are_whole(values):
            raise ValueError(
                "The module takes X as indices, but X holds a fraction, a NaN or a float too large "
                "to be exact. Pass whole numbers; unknown and missing values need a code too."
            )
        return leaf.to(torch.int64)

    return map_leaves(cast, data)
