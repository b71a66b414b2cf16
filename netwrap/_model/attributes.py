"""All of a component's state: its `state_dict`, and the attributes that it holds beside that.

Attributes are described by a tree. A leaf is a number, text or an array. A node is a pair of a
kind and its content: a dict of children, a tensor, a NumPy scalar, a generator's state, the name
of an enum's member, or for any other object a digest or `None`.
The children of a long, flat container such as a vocabulary are one JSON text, which is much faster.
"""

import copy
import enum
import inspect
import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torch.utils.hooks import RemovableHandle

from netwrap._model import generators
from netwrap._model.copying import is_data
from netwrap._utils.exports import is_own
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
_NO_DATA = (
    type,
    ModuleType,
    nn.Module,
    torch.optim.Optimizer,
    Dataset,
    DataLoader,
    RemovableHandle,
)
_DEEPEST = 45  # each level is two containers, of which a file may nest 100
_INSTANCE = "instance of "  # with the name of its class, the kind of a plain object

Digest = Callable[[Any], str | None]


def no_object(value: Any) -> bool:
    return False


def holds_data(value: Any) -> bool:
    """Tell a plain object from code, from parts of the fit and from other libraries' objects."""
    if isinstance(value, _NO_DATA) or inspect.isroutine(value):
        return False
    return is_data(value) and not any(map(is_own, type(value).__mro__))


def state_of(
    part: Any, digest: Digest | None = None, enters: Callable[[Any], bool] = no_object
) -> dict[str, Any]:
    """Return a component's `state_dict` and attributes.

    Of the plain objects that it `enters`, it has the attributes too. Others it notes by `digest`.
    """
    state = part.state_dict() if hasattr(part, "state_dict") else {}
    leaf = _copying_leaves(_addresses(state), _device(part), digest)
    tree, state = _describe(part, leaf, enters), copy.copy(state)
    state[ATTRIBUTES] = tree
    return state


def digests_of(part: Any, digest: Digest) -> Any:
    """Describe a component's attributes by the `digest` of its plain objects and generators."""

    def leaf(value: Any, is_torchs: bool) -> Any:
        is_stored = type(value) in _TENSORS or _is_array(value)
        return UNKNOWN if is_stored else _noted(value, is_torchs, digest)

    return _describe(part, leaf)


def describe_values(
    values: Mapping[str, Any], shared: Iterable[Any], device: torch.device
) -> dict[str, Any]:
    """Return a tree for each value that holds data. What is `shared` is stored elsewhere."""
    shared = list(shared)
    ids = set(map(id, shared))
    addresses = _addresses(dict(enumerate(shared)))

    def is_shared(value: Any) -> bool:
        if type(value) in _TENSORS:
            return _address(value) in addresses
        # What a callback keeps of the context, a batch or the estimator is not its own state.
        return id(value) in ids or (is_own(type(value)) and not isinstance(value, nn.Module))

    leaf = _copying_leaves(set(), device, None)
    trees = {}
    for name, value in values.items():
        try:
            tree = _describe([value], leaf, holds_data, is_shared)
        except RecursionError:  # a long chain of objects
            continue
        if not _is_unknown(tree[1][0]):
            trees[name] = tree[1][0]
    return trees


def load_values(
    values: dict[str, Any], trees: Mapping[str, Any], device: torch.device
) -> list[str]:
    """Put what `describe_values` returned into `values`. Name the objects that these lack."""
    filler = _Filler(None, is_exact=True, device=device)
    lacking = []
    for name, tree in trees.items():
        value = filler.fill(tree, _ABSENT, values.get(name, _ABSENT))
        if value is not _ABSENT:
            values[name] = value
        if tree is not None and values.get(name) is None:
            lacking.append(name)
    return lacking


def _copying_leaves(
    weights: set[int | None], device: torch.device, digest: Digest | None
) -> Callable[[Any, bool], Any]:
    """Return the function that describes a leaf. Tensors at the addresses `weights` are shared."""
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
        if kind := generators.kind_of(value):
            return "generator", (kind, generators.state_of(value))
        if isinstance(value, enum.Enum):
            return "enum", value.name
        return _noted(value, is_torchs, digest)

    return leaf


def _noted(value: Any, is_torchs: bool, digest: Digest | None) -> tuple[str, str | None]:
    is_code = is_torchs or inspect.isroutine(value) or isinstance(value, type | nn.Module)
    return "other", None if is_code or digest is None else digest(value)


def _is_unknown(tree: Any) -> bool:
    """Tell whether a tree has leaves, and none of them is data."""
    items = None if _is_flat(tree) else _items(tree)
    if items:
        return all(map(_is_unknown, items.values()))
    return isinstance(tree, tuple) and tree[0] == "other"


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
    return _describe(part, lambda value, _: _outlined_leaf(value))


def without_chance(built: Any, first: Any, second: Any) -> Any:
    """Blank out in the outline `built` whatever differs between two builds of the same code."""
    if _same(first, second):
        return built
    items, ones, others = _items(built), _items(first), _items(second)
    if (
        items is None
        or ones is None
        or others is None
        or built[0] not in ("torch", "object", "dict")
    ):
        return UNKNOWN
    return built[0], {k: without_chance(x, ones.get(k), others.get(k)) for k, x in items.items()}


def lost_objects(one: Any, other: Any, path: str) -> Iterator[str]:
    """Name the objects in one of `digests_of` that another lacks, or has otherwise."""
    if _is_flat(one):
        return
    if (items := _items(one)) is not None:
        others = _items(other) or {}
        for key, item in items.items():
            yield from lost_objects(item, others.get(key), _joined(path, key))
    elif isinstance(one, tuple) and one != UNKNOWN and one != other:
        yield path


def _joined(path: str, key: Any) -> str:
    return path if key in _TABLES else f"{path}.{key}"


def differences(stored: Any, found: Any, path: str) -> Iterator[str]:
    """Name the numbers and objects of one tree that another lacks, outside torch's own layers."""
    if _is_flat(stored) and _is_flat(found) and stored == found:
        return
    items, others = _items(stored), _items(found)
    if items is not None and others is not None and stored[0] not in ("list", "tuple"):
        for key, item in items.items():
            is_gone = stored[0] == "object" and key not in others and type(item) in _PLAIN
            if is_gone:  # this version of the class does without that number
                continue
            if stored[0] != "torch" or key == "_modules":
                yield from differences(item, others.get(key), _joined(path, key))
    elif items is not None and others is not None and len(items) == len(others):
        if any(any(differences(item, others[key], path)) for key, item in items.items()):
            yield path
    elif isinstance(stored, tuple) and stored[0] == "other":
        is_comparable = not isinstance(found, tuple) or (found[0] == "other" and found != UNKNOWN)
        if stored != UNKNOWN and is_comparable and not _same(stored, found):
            yield path
    elif isinstance(stored, str | None):
        return  # text, such as a path or a device, may well differ
    elif isinstance(stored, tuple) and stored[0].startswith(_INSTANCE) and found is not None:
        return  # it has been filled
    elif not _same(_outlined(stored), _outlined(found)):
        yield path


def _describe(
    part: Any,
    leaf: Callable[[Any, bool], Any],
    enters: Callable[[Any], bool] = no_object,
    is_shared: Callable[[Any], bool] = no_object,
) -> Any:
    registered = set(map(id, part.modules())) if isinstance(part, nn.Module) else set()
    entered: set[int] = set()

    def walk(node: Any, is_torchs: bool, depth: int) -> Any:
        if type(node) in _PLAIN:
            return node
        if type(node) in (dict, set) and not node:  # most of a layer's tables
            return type(node).__name__, {}
        if is_shared(node):
            return UNKNOWN
        kind = _kind(node, node is part)
        if kind is None and enters is not no_object and _can_be_filled(node) and enters(node):
            kind = _INSTANCE + type(node).__name__
        if isinstance(node, np.number | np.bool_):
            # The code of a plain object may count on NumPy's type, as scikit-learn's does.
            return node.item() if enters is no_object else ("scalar", (node.dtype.str, node.item()))
        if kind is None or id(node) in entered:
            return leaf(node, is_torchs)
        children, is_layer = _children(node, kind), kind in ("torch", "object")
        if (
            len(children) > _LONG
            and kind in _CONTAINERS
            and _FLAT.issuperset(map(type, (*children, *children.values())))
        ):
            return kind, json.dumps([list(children), list(children.values())])
        if depth > _DEEPEST and enters is not no_object:
            raise RecursionError("A file cannot hold so long a chain of objects.")
        entered.add(id(node))
        if id(node) in registered:
            del children["_parameters"]
        is_torchs = kind == "torch" if is_layer else is_torchs
        items = {key: walk(child, is_torchs, depth + 1) for key, child in children.items()}
        if kind in _CONTAINERS:  # an object is described once, however often it is reached
            entered.remove(id(node))
        return kind, items

    return walk(part, False, 0)


class _Filler:
    """Puts a tree's values in place. Lists and dicts are changed in place: layers may share one."""

    def __init__(self, part: Any, is_exact: bool, device: torch.device | None = None) -> None:
        self.device = device or _device(part)
        self.is_exact = is_exact
        self.weights = _addresses(part.state_dict() if hasattr(part, "state_dict") else {})
        self.copies: dict[int, torch.Tensor] = {}

    def fill(self, stored: Any, built: Any, now: Any, is_root: bool = False) -> Any:
        """Return what takes the place of `now`."""
        if _is_flat(stored) and _same(stored, outline([now])[1][0]):
            return now
        items, kind = _items(stored), _kind(now, is_root)
        if items is not None and kind is None and _can_be_filled(now):
            kind = _INSTANCE + type(now).__name__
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
        if kind == "generator":
            if generators.kind_of(now) == value[0]:
                generators.set_state(now, value[1])
            return now
        if kind == "scalar":
            return np.dtype(value[0]).type(value[1])
        if kind == "enum":
            return type(now).__members__.get(value, now) if isinstance(now, enum.Enum) else now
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


def _can_be_filled(node: Any) -> bool:
    is_leaf = isinstance(node, torch.Tensor | enum.Enum) or generators.kind_of(node)
    return hasattr(node, "__dict__") and not is_leaf and holds_data(node)


def _children(node: Any, kind: str | None) -> dict[Any, Any]:
    if kind not in _CONTAINERS:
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
    if isinstance(tree, tuple) and tree[0] == "enum":
        return tree
    if isinstance(tree, tuple) and tree[0] == "scalar":
        return tree[1][1]
    return tree if type(tree) in _PLAIN else _shape(tree[1] if isinstance(tree, tuple) else tree)


def _outlined_leaf(value: Any) -> tuple[str, str | None]:
    return ("enum", value.name) if isinstance(value, enum.Enum) else _shape(value)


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


def _addresses(state: Mapping[Any, Any]) -> set[int | None]:
    return {_address(value) for value in state.values() if type(value) in _TENSORS} - {None, 0}


def _device(part: Any) -> torch.device:
    first = next(part.parameters(), None) if isinstance(part, nn.Module) else None
    return torch.device("cpu") if first is None else first.device
