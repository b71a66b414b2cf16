"""A hash of the data that an object holds, by which a changed object is told from a setting."""

import enum
import inspect
import itertools
from collections import deque
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import nn

from netwrap._data.columns import is_frame
from netwrap._model import generators
from netwrap._model.attributes import holds_data
from netwrap._storage.fingerprint import fingerprint

_NUMBERS = (bool, int, float, complex)


def digest(value: Any, *, with_text: bool = True) -> str | None:
    """Hash the numbers, arrays and text in `value`; `None` if it has none.

    Code does not count, nor do the objects of other libraries, such as a transformers config, a
    tokenizer or a logger: they keep caches and notes, on which no result depends.
    """
    entered: set[int] = set()

    def walk(node: Any) -> Any:
        if isinstance(node, np.generic):
            return walk(node.item())
        if isinstance(node, enum.Enum):
            return node.name
        if isinstance(node, _NUMBERS):
            return node
        if isinstance(node, str | bytes):
            return node if with_text else None
        if isinstance(node, torch.Tensor):
            return None if nn.parameter.is_lazy(node) else node.detach()
        if isinstance(node, np.ndarray) or sp.issparse(node) or is_frame(node):
            return node
        if generators.kind_of(node):
            return generators.state_of(node)
        if id(node) in entered:
            return None
        entered.add(id(node))
        children = ((key, walk(child)) for key, child in _children(node))
        found = [(key, child) for key, child in children if child is not None]
        if isinstance(node, list | tuple | dict):  # an object counts once, however it is reached
            entered.remove(id(node))
        return found or None

    try:
        found = walk(value)
        return None if found is None else fingerprint(found, "names")
    except Exception:  # no object may keep a model from being saved
        return None


def _children(node: Any) -> list[tuple[Any, Any]]:
    """List what a container or object holds, under keys and in an order that no process changes."""
    if isinstance(node, list | tuple | deque):
        return list(enumerate(node))
    if isinstance(node, set | frozenset):
        return sorted((_key(item), True) for item in node)
    if isinstance(node, nn.Module):
        return list(itertools.chain(node.named_parameters(), node.named_buffers()))
    if isinstance(node, dict):
        table = node
    elif holds_data(node):
        members = inspect.getmembers_static(type(node), inspect.ismemberdescriptor)
        slots = {name: getattr(node, name, None) for name, _ in members}
        table = slots | getattr(node, "__dict__", {})
    else:
        return []
    return sorted(((_key(key), child) for key, child in table.items()), key=lambda pair: pair[0])


def _key(key: Any) -> str:
    return repr(key) if type(key) in (str, *_NUMBERS) else str(digest(key))
