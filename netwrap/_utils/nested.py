"""Applying a function to the leaves of nested lists, tuples, mappings and dataclasses."""

import copy
import dataclasses
import itertools
import operator
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from netwrap._utils.types import Nested

MAX_DEPTH = 100  # deeper data gets a clear error, well before Python's RecursionError
_ARRAYS = (np.ndarray, torch.Tensor)


class PerRow(list[Nested]):
    """An entry for each row of a batch. Unlike a plain list, a module gets it as one argument."""


def map_leaves(
    function: Callable[..., object],
    data: Nested,
    *others: Nested,
    is_leaf: Callable[[object], bool] | None = None,
) -> Nested:
    """Rebuild `data` with `function` applied to each leaf.

    `others` have the structure of `data`; their leaves are further arguments. `is_leaf` picks
    containers that go to `function` whole.
    """
    if data is None or isinstance(data, _ARRAYS):  # for speed: most batches are one array
        return function(data, *others)
    return _Walk(function, is_leaf)(data, *others)


def leaves(data: Nested) -> list[Nested]:
    """List the leaves of `data`, leaving out `None`."""
    found: list[Nested] = []

    def visit(leaf: object) -> object:
        if leaf is not None:
            found.append(leaf)
        return leaf

    map_leaves(visit, data)
    return found


def map_tensors(function: Callable[[torch.Tensor], object], data: Nested) -> Nested:
    """Apply `function` to the tensors in `data`; other leaves pass through."""
    if isinstance(data, torch.Tensor):  # for speed, as in `map_leaves`
        return function(data)
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, data)


def concatenate(parts: Sequence[Nested], *, uneven: bool = False) -> Nested:
    """Join equally nested batches row-wise; with `uneven`, rows of unequal shape in a list."""

    def join(*pieces: Nested) -> PerRow | torch.Tensor | None:
        if pieces[0] is None:
            return None
        if isinstance(pieces[0], PerRow):
            return PerRow(itertools.chain(*pieces))
        if uneven and len({piece.shape[1:] for piece in pieces}) > 1:
            return PerRow(itertools.chain(*pieces))
        return torch.cat(pieces)

    return map_leaves(join, *parts, is_leaf=lambda node: isinstance(node, PerRow))


def to_device(
    data: Nested, device: str | torch.device | None, *, non_blocking: bool = False
) -> Nested:
    """Move every tensor and module inside `data` to a device.

    Lists, tuples, namedtuples, mappings and dataclasses are rebuilt with their own types; the
    containers passed in are not changed. Any other object with a ``to`` method is moved by it
    (a module, as always in PyTorch, in place). Other leaves pass through.

    Parameters
    ----------
    data : object
        Nested at most 100 containers deep, without cycles.
    device : str, torch.device or None
        ``None`` moves nothing.
    non_blocking : bool, default=False
        Passed to ``Tensor.to``.

    Returns
    -------
    object
        `data` on the device.

    Examples
    --------
    >>> import torch
    >>> to_device({"ids": [torch.zeros(2)], "name": "a"}, "meta")
    {'ids': [tensor(..., device='meta', size=(2,))], 'name': 'a'}
    """
    if device is None:
        return data

    def move(leaf: Nested) -> Nested:
        if isinstance(leaf, torch.Tensor | PackedSequence):
            return leaf.to(device, non_blocking=non_blocking)  # type: ignore[arg-type]
        return leaf.to(device) if _moves_itself(leaf) else leaf

    return map_leaves(move, data)


def _moves_itself(value: object) -> bool:
    return not isinstance(value, type) and callable(getattr(value, "to", None))


def _keys(node: object) -> Sequence[Any] | None:
    """List a container's indices, keys or field names. A leaf gives `None`."""
    # A PackedSequence is a tuple, and a dataclass's class passes `is_dataclass`.
    if isinstance(node, torch.Tensor | PackedSequence | type):
        return None
    if isinstance(node, list | tuple):
        return range(len(node))
    if isinstance(node, Mapping):
        return list(node)
    if dataclasses.is_dataclass(node) and not _moves_itself(node):
        return [field.name for field in dataclasses.fields(node) if hasattr(node, field.name)]
    return None


class _Walk:
    """One call of `map_leaves`. It refuses cycles and data that is nested too deep."""

    def __init__(
        self, function: Callable[..., object], is_leaf: Callable[[object], bool] | None
    ) -> None:
        self.function = function
        self.is_leaf = is_leaf
        self.path: set[int] = set()  # the ids of the containers around the present node
        # A container that is reached twice is walked once, so sharing cannot blow up the time.
        # Each entry holds its nodes beside their result, which keeps their ids unique.
        self.done: dict[tuple[int, ...], tuple[Nested, Nested]] = {}

    def __call__(self, *nodes: Nested) -> Nested:
        """Map the nodes that stand at the same place in `data` and in the `others`."""
        node = nodes[0]
        keys = None if self.is_leaf and self.is_leaf(node) else _keys(node)
        if keys is None:
            return self.function(*nodes)

        identity = tuple(map(id, nodes))
        if identity in self.done:
            _, result = self.done[identity]
            return result
        if id(node) in self.path:
            raise ValueError(f"The data has a cycle: a {type(node).__name__} contains itself.")
        if len(self.path) >= MAX_DEPTH:
            raise ValueError(f"The data is nested more than {MAX_DEPTH} containers deep.")

        child = operator.getitem if isinstance(node, list | tuple | Mapping) else getattr
        self.path.add(id(node))
        values = []
        for key in keys:
            children = [child(each, key) for each in nodes]
            values.append(self(*children))
        self.path.remove(id(node))

        result = _rebuild(node, keys, values)
        self.done[identity] = (nodes, result)
        return result


def _rebuild(node: Nested, keys: Sequence[Any], values: list[Nested]) -> Nested:
    """Make a container of the type of `node` that holds `values`."""
    kind = type(node)
    if isinstance(node, list | tuple):
        is_namedtuple = hasattr(node, "_fields")
        return kind(*values) if is_namedtuple else kind(values)
    if isinstance(node, Mapping) and not isinstance(node, dict | UserDict):  # may be read-only
        return kind(dict(zip(keys, values, strict=True)))
    if isinstance(node, dict) and hasattr(node, "shape"):  # skorch's `SliceDict` takes only rows
        return dict(zip(keys, values, strict=True))
    # A copy keeps what else the object has, such as a defaultdict's factory.
    rebuilt = copy.copy(node)
    for key, value in zip(keys, values, strict=True):
        if isinstance(rebuilt, dict | UserDict):
            rebuilt[key] = value
        else:
            object.__setattr__(rebuilt, key, value)  # also fills a frozen dataclass
    return rebuilt
