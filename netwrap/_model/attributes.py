"""All of a component's state: its `state_dict`, and the attributes that it holds beside that.

Attributes are described by a tree. A leaf is a number, text or an array. A node is a pair of a
kind and its content: a dict of children, a tensor, or for any other object a digest or `None`.
The children of a long, flat container such as a vocabulary are one JSON text, which is much faster.
"""

import copy
import inspect
import json
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import nn

from netwrap._utils.nested import map_leaves

ATTRIBUTES = "__attributes__"  # the tree's key among those of a `state_dict`
UNKNOWN = ("other", None)  # a node that leaves an attribute as it is

_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})
_FLAT, _LONG = _PLAIN - {complex, bytes}, 256
_TENSORS = (torch.Tensor, nn.Parameter)
_CONTAINERS = {"dict": dict, "list": list, "tuple": tuple, "set": set}
_TABLES = {"_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"}
_MACHINERY = frozenset(vars(nn.Module())) - _TABLES  # the hooks and the mode
_ABSENT: Any = object()


def state_of(part: Any, digest: Callable[[Any], str] | None = None) -> dict[str, Any]:
    """Return a component's `state_dict` and attributes. Objects are only noted, by `digest`."""
    state = part.state_dict() if hasattr(part, "state_dict") else {}
    weights, device = _addresses(state), _device(part)
    copies: dict[int, torch.Tensor] = {}

    def leaf(value: Any, is_torchs: bool) -> Any:
        if type(value) in _TENSORS:
            if _address(value) in weights:
                return "weight", value.detach()
            if id(value) not in copies:
                copies[id(value)] = value.detach().to("cpu", copy=True)
            return "tensor" if value.device == device else "cpu_tensor", copies[id(value)]
        if _is_array(value):
            return value.copy()
        is_code = is_torchs or inspect.isroutine(value) or isinstance(value, type | nn.Module)
        return "other", None if is_code or digest is None else digest(value)

    tree, state = _describe(part, leaf), copy.copy(state)
    state[ATTRIBUTES] = tree
    return state


def load_state(part: Any, state: Mapping[str, Any], built: Any = None) -> None:
    """Give a component what `state_of` returned, or a bare `state_dict`.

    With `built`, the `outline` that the stored component began with, an attribute that never
    changed and is built otherwise here is a setting, and stays.
    """
    weights: Any = copy.copy(state) if isinstance(state, dict) else dict(state)
    if tree := weights.pop(ATTRIBUTES, None):
        _Filler(part, built is None).fill(tree, built, part, is_root=True)
    if hasattr(part, "load_state_dict"):
        part.load_state_dict(weights)


def snapshot(part: Any) -> dict[str, Any]:
    """Return a `state_of` that stays as the component is now, on the CPU."""

    def copied(leaf: Any) -> Any:
        return leaf.to("cpu", copy=True) if isinstance(leaf, torch.Tensor) else copy.deepcopy(leaf)

    state = state_of(part)
    state.update({key: map_leaves(copied, x) for key, x in state.items() if key != ATTRIBUTES})
    return state


def outline(part: Any) -> Any:
    """Describe a component's attributes by their numbers and shapes."""
    return _describe(part, lambda value, _: _shape(value))


def differences(stored: Any, found: Any, path: str) -> Iterator[str]:
    """Name the numbers and objects of one tree that another lacks, outside torch's own layers."""
    if _is_flat(stored) and _is_flat(found) and stored == found:
        return
    items, others = _items(stored), _items(found)
    if items is not None and others is not None and stored[0] not in ("list", "tuple"):
        for key, item in items.items():
            if stored[0] != "torch" or key == "_modules":
                name = path if key in _TABLES else f"{path}.{key}"
                yield from differences(item, others.get(key), name)
    elif items is not None and others is not None and len(items) == len(others):
        if any(any(differences(item, others[key], path)) for key, item in items.items()):
            yield path
    elif isinstance(stored, tuple) and stored[0] == "other":
        yield from [path] * (stored[1] is not None and not _same(stored, found))
    elif not isinstance(stored, str | None) and not _same(_outlined(stored), _outlined(found)):
        yield path


def _describe(part: Any, leaf: Callable[[Any, bool], Any]) -> Any:
    registered = set(map(id, part.modules())) if isinstance(part, nn.Module) else set()
    entered: set[int] = set()

    def walk(node: Any, is_torchs: bool) -> Any:
        if type(node) in _PLAIN:
            return node
        if type(node) in (dict, set) and not node:  # most of a layer's tables
            return type(node).__name__, {}
        kind = _kind(node, node is part)
        if kind is None or id(node) in entered:
            return node.item() if isinstance(node, np.number | np.bool_) else leaf(node, is_torchs)
        children, is_layer = _children(node, kind), kind in ("torch", "object")
        if len(children) > _LONG and _FLAT.issuperset(map(type, (*children, *children.values()))):
            return kind, json.dumps([list(children), list(children.values())])
        entered.add(id(node))
        if id(node) in registered:
            del children["_parameters"]
        is_torchs = kind == "torch" if is_layer else is_torchs
        items = {key: walk(child, is_torchs) for key, child in children.items()}
        if not is_layer:  # a layer is described once, however often it is reached
            entered.remove(id(node))
        return kind, items

    return walk(part, False)


class _Filler:
    """Puts a tree's values in place. Lists and dicts are changed in place: layers may share one."""

    def __init__(self, part: Any, is_exact: bool) -> None:
        self.device, self.is_exact = _device(part), is_exact
        self.weights = _addresses(part.state_dict() if hasattr(part, "state_dict") else {})
        self.copies: dict[int, torch.Tensor] = {}

    def fill(self, stored: Any, built: Any, now: Any, is_root: bool = False) -> Any:
        """Return what takes the place of `now`."""
        if _is_flat(stored) and _same(stored, outline([now])[1][0]):
            return now
        items, kind = _items(stored), _kind(now, is_root)
        if (
            items is None
            or kind != stored[0]
            or kind in ("list", "tuple")
            and len(now) != len(items)
        ):
            is_as_built = not self.is_exact and _same(_outlined(stored), built)
            if is_as_built and not _same(outline([now])[1][0], built):
                return now
            if items is None:
                return self._leaf(stored, now)
            if kind != stored[0]:
                if stored[0] not in _CONTAINERS:
                    return now
                kind, now = stored[0], _CONTAINERS[stored[0]]()
        old, before = _children(now, kind), _items(built) or {}
        new = {
            k: self.fill(x, before.get(k, _ABSENT), old.get(k, _ABSENT)) for k, x in items.items()
        }
        if kind in ("list", "tuple"):
            values = list(new.values())
            if any(x is _ABSENT for x in values) or list(map(id, values)) == list(map(id, now)):
                return now
            if kind == "tuple":
                return getattr(now, "_make", type(now))(values)
            now.clear()
            now.extend(values)
            return now
        table = now if kind in _CONTAINERS else vars(now)
        table.update({k: x for k, x in new.items() if x is not old.get(k, _ABSENT)})
        for key in old.keys() - new.keys() - _TABLES:
            is_data = type(old[key]) in (*_PLAIN, *_TENSORS, np.ndarray, *_CONTAINERS.values())
            if is_data and (self.is_exact or key in before):
                (table.remove if kind == "set" else table.pop)(key)
        return now

    def _leaf(self, stored: Any, now: Any) -> Any:
        kind, value = stored if isinstance(stored, tuple) else (None, stored)
        is_tensor = isinstance(now, torch.Tensor)
        if kind == "other":
            return now
        if kind is None:
            return now if _same(value, now) else copy.copy(value)
        if is_tensor and nn.parameter.is_lazy(now):
            return now
        if (
            kind == "weight"
            and is_tensor
            and _address(now) in self.weights
            and now.shape == value.shape
        ):
            return now  # `load_state_dict` fills it
        device = now.device if is_tensor else "cpu" if kind == "cpu_tensor" else self.device
        twin = self.copies.setdefault(id(value), value.to(device, copy=True))
        if is_tensor and now.is_leaf and now.requires_grad:  # an optimizer may hold it
            now.data = twin
            return now
        return twin


def _kind(node: Any, is_root: bool) -> str | None:
    """Name the sort of container that `node` is, if it is one whose keys can be stored."""
    if isinstance(node, dict | set):
        keys = (each for key in node for each in (key if type(key) is tuple else (key,)))
        kind = "dict" if isinstance(node, dict) else "set"
        return kind if not node or _PLAIN.issuperset(map(type, keys)) else None
    if isinstance(node, list | deque | tuple):
        return "tuple" if isinstance(node, tuple) else "list"
    if isinstance(node, torch.jit.ScriptModule) or (is_root and isinstance(node, FunctionType)):
        return None
    if isinstance(node, nn.Module) or (is_root and hasattr(node, "__dict__")):
        return "torch" if type(node).__module__.startswith("torch.") else "object"
    return None


def _children(node: Any, kind: str | None) -> dict[Any, Any]:
    if kind in ("torch", "object"):
        hidden = _MACHINERY if isinstance(node, nn.Module) else ()
        return {key: value for key, value in vars(node).items() if key not in hidden}
    return (
        dict.fromkeys(node) if kind == "set" else dict(node if kind == "dict" else enumerate(node))
    )


def _items(tree: Any) -> dict[Any, Any] | None:
    if _is_flat(tree):
        return dict(zip(*json.loads(tree[1]), strict=True))
    return tree[1] if isinstance(tree, tuple) and isinstance(tree[1], dict) else None


def _is_flat(tree: Any) -> bool:
    return isinstance(tree, tuple) and tree[0] in _CONTAINERS and isinstance(tree[1], str)


def _outlined(tree: Any) -> Any:
    """Reduce a tree to its `outline`."""
    if _is_flat(tree):
        return tree
    if (items := _items(tree)) is not None:
        return tree[0], {key: _outlined(item) for key, item in items.items()}
    return tree if type(tree) in _PLAIN else _shape(tree[1] if isinstance(tree, tuple) else tree)


def _shape(value: Any) -> tuple[str, str | None]:
    has_shape = type(value) in _TENSORS or _is_array(value)
    return "shape", str(tuple(value.shape)) if has_shape else None


def _same(a: Any, b: Any) -> bool:
    """Compare plain values or outlines; NaN equals itself, and 1 is not 1.0."""
    return type(a) is type(b) and not _is_array(a) and repr(a) == repr(b)


def _is_array(value: Any) -> bool:
    return type(value) is np.ndarray and not value.dtype.hasobject


def _address(tensor: torch.Tensor) -> int | None:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else None


def _addresses(state: Mapping[str, Any]) -> set[int | None]:
    return {_address(value) for value in state.values() if type(value) in _TENSORS} - {None, 0}


def _device(part: Any) -> torch.device:
    first = next(part.parameters(), None) if isinstance(part, nn.Module) else None
    return torch.device("cpu") if first is None else first.device
