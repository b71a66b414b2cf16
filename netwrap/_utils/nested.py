"""The one walk over nested containers, and what is built on it."""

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

MAX_DEPTH = 100
_ARRAYS = (np.ndarray, torch.Tensor)


class PerRow(list[Any]):
    """An entry for each row of a batch. Unlike a plain list, a module gets it as one argument."""


def map_leaves(
    function: Callable[..., Any],
    data: Any,
    *others: Any,
    is_leaf: Callable[[Any], bool] | None = None,
) -> Any:
    """Rebuild `data` with `function` applied to each leaf.

    `others` have the structure of `data`; their leaves are further arguments.
    """
    if data is None or isinstance(data, _ARRAYS):
        return function(data, *others)
    return _Walk(function, is_leaf)(data, *others)


def leaves(data: Any) -> list[Any]:
    """List the leaves of `data`, leaving out `None`."""
    found: list[Any] = []

    def visit(leaf: Any) -> Any:
        if leaf is not None:
            found.append(leaf)
        return leaf

    map_leaves(visit, data)
    return found


def map_tensors(function: Callable[[torch.Tensor], Any], data: Any) -> Any:
    """Apply `function` to the tensors in `data`; other leaves pass through."""
    if isinstance(data, torch.Tensor):
        return function(data)
    return map_leaves(lambda x: function(x) if isinstance(x, torch.Tensor) else x, data)


def concatenate(parts: Sequence[Any], *, uneven: bool = False) -> Any:
    """Join equally nested batches row-wise; with `uneven`, rows of unequal shape in a list."""

    def join(*same: Any) -> Any:
        if same[0] is None:
            return None
        is_list = isinstance(same[0], PerRow) or (uneven and len({x.shape[1:] for x in same}) > 1)
        return PerRow(itertools.chain(*same)) if is_list else torch.cat(same)

    return map_leaves(join, *parts, is_leaf=lambda node: isinstance(node, PerRow))


def to_device(data: Any, device: str | torch.device | None, *, non_blocking: bool = False) -> Any:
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

    def move(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor | PackedSequence):
            return leaf.to(device, non_blocking=non_blocking)  # type: ignore[arg-type]
        return leaf.to(device) if _moves_itself(leaf) else leaf

    return map_leaves(move, data)


def _moves_itself(value: Any) -> bool:
    return not isinstance(value, type) and callable(getattr(value, "to", None))


def _keys(node: Any) -> Sequence[Any] | None:
    """Return what addresses the children of a container, or `None` for a leaf."""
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
    def __init__(self, function: Callable[..., Any], is_leaf: Callable[[Any], bool] | None) -> None:
        self.function, self.is_leaf = function, is_leaf
        self.path: set[int] = set()
        # A container that is reached twice is walked once, so sharing cannot blow up the time.
        # Each entry holds its nodes, which keeps their ids unique.
        self.done: dict[tuple[int, ...], tuple[Any, Any]] = {}

    def __call__(self, *nodes: Any) -> Any:
        node = nodes[0]
        keys = None if self.is_leaf and self.is_leaf(node) else _keys(node)
        if keys is None:
            return self.function(*nodes)
        identity = tuple(map(id, nodes))
        if identity not in self.done:
            if id(node) in self.path:
                raise ValueError(f"The data has a cycle: a {type(node).__name__} contains itself.")
            if len(self.path) >= MAX_DEPTH:
                raise ValueError(f"The data is nested more than {MAX_DEPTH} containers deep.")
            self.path.add(id(node))
            child: Any = operator.getitem if isinstance(node, list | tuple | Mapping) else getattr
            values = [self(*(child(each, key) for each in nodes)) for key in keys]
            self.path.remove(id(node))
            self.done[identity] = (nodes, _rebuild(node, keys, values))
        return self.done[identity][1]


def _rebuild(node: Any, keys: Sequence[Any], values: list[Any]) -> Any:
    if isinstance(node, list | tuple):
        return type(node)(*values) if hasattr(node, "_fields") else type(node)(values)
    if isinstance(node, Mapping) and not isinstance(node, dict | UserDict):
        mapping_type: Any = type(node)
        return mapping_type(dict(zip(keys, values, strict=True)))
    twin = copy.copy(node)
    for key, value in zip(keys, values, strict=True):
        if isinstance(twin, dict | UserDict):
            twin[key] = value
        else:
            object.__setattr__(twin, key, value)  # also fills a frozen dataclass
    return twin
