"""All of a component's state: its `state_dict`, and the attributes that it holds beside that.

Attributes are described by a tree, which files hold. A leaf is a number, text or an array. A node
is a pair of a kind and its content:

- "dict", "list", "tuple" or "set": a dict of children. Those of a long, flat container such as a
  vocabulary are one JSON text instead, which is much faster.
- "torch" (one of torch's layers), "object" (another layer, or the component itself), or
  "instance of <class>" (a plain object): a dict of its attributes.
- "weight" (also in the `state_dict`), "tensor" (on the component's device) or "cpu_tensor".
- "scalar" (of NumPy), "generator" or "enum": what sets one again.
- "other": a digest of the object, or `None`.

An outline is a tree with a "shape" in place of each array or other object.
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
from netwrap._utils.nested import map_leaves
from netwrap._utils.origins import is_from_netwrap
from netwrap._utils.types import State

Tree = object  # a leaf or a node, as described above
Digest = Callable[[object], str | None]
Selector = Callable[[object], bool]
# Describes a value that the walk does not enter, given whether one of torch's layers holds it.
_LeafDescriber = Callable[[Any, bool], Tree]

ATTRIBUTES = "__attributes__"  # the tree's key among those of a `state_dict`
UNKNOWN = ("other", None)  # a node that leaves an attribute as it is

_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})
_JSON = _PLAIN - {complex, bytes}
_LONG = 256  # items, above which a flat container is stored as JSON
_TENSORS = (torch.Tensor, nn.Parameter)
_CONTAINERS = {"dict": dict, "list": list, "tuple": tuple, "set": set}
_SEQUENCES = ("list", "tuple")
_DATA_TYPES = (*_PLAIN, *_TENSORS, np.ndarray, *_CONTAINERS.values())
_TORCH_TABLES = {"_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"}
_HOOKS_AND_MODE = frozenset(vars(nn.Module())) - _TORCH_TABLES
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
_INSTANCE = "instance of "
_ABSENT = object()  # the value of an attribute that is not there


def no_object(value: object) -> bool:
    """The `Selector` that selects nothing."""
    return False


def holds_data(value: object) -> bool:
    """Tell a plain object from code, from parts of the fit and from other libraries' objects."""
    if isinstance(value, _NO_DATA) or inspect.isroutine(value):
        return False
    return is_data(value) and not any(map(is_from_netwrap, type(value).__mro__))


# --- Describing ---------------------------------------------------------------------------------


def state_of(part: object, digest: Digest | None = None, enters: Selector = no_object) -> State:
    """Return a component's `state_dict` and attributes.

    Of the plain objects that it `enters`, it has the attributes too. Others it notes by `digest`.
    """
    state = copy.copy(_state_dict(part))
    describe_leaf = _copying_leaves(_addresses(state.values()), _device(part), digest)
    state[ATTRIBUTES] = _describe(part, describe_leaf, enters)
    return state


def snapshot(part: object) -> State:
    """Return a `state_of` that stays as the component is now, on the CPU."""

    def copied(leaf: object) -> object:
        return leaf.to("cpu", copy=True) if isinstance(leaf, torch.Tensor) else copy.deepcopy(leaf)

    state = state_of(part)
    for key, value in state.items():
        if key != ATTRIBUTES:  # the tree holds copies
            state[key] = map_leaves(copied, value)
    return state


def outline(part: object) -> Tree:
    """Describe a component's attributes by their numbers and shapes."""

    def describe_leaf(value: object, in_torch_layer: bool) -> Tree:
        return ("enum", value.name) if isinstance(value, enum.Enum) else _shape_node(value)

    return _describe(part, describe_leaf)


def digests_of(part: object, digest: Digest) -> Tree:
    """Describe a component's attributes by the `digest` of its plain objects and generators."""

    def describe_leaf(value: object, in_torch_layer: bool) -> Tree:
        if type(value) in _TENSORS or _is_array(value):
            return UNKNOWN
        return _other_node(value, in_torch_layer, digest)

    return _describe(part, describe_leaf)


def describe_values(
    values: Mapping[str, object], shared: Iterable[object], device: torch.device
) -> dict[str, Tree]:
    """Return a tree for each value that holds data. What is `shared` is stored elsewhere."""
    shared = list(shared)
    shared_ids = set(map(id, shared))
    shared_addresses = _addresses(shared)

    def is_shared(value: Any) -> bool:
        if type(value) in _TENSORS:
            return _address(value) in shared_addresses
        # What a callback keeps of the context, a batch or the estimator is not its state.
        is_netwraps = is_from_netwrap(type(value)) and not isinstance(value, nn.Module)
        return is_netwraps or id(value) in shared_ids

    describe_leaf = _copying_leaves(set(), device, None)
    trees = {}
    for name, value in values.items():
        try:
            tree = _only_child(_describe([value], describe_leaf, holds_data, is_shared))
        except RecursionError:  # a long chain of objects
            continue
        if not _is_unknown(tree):
            trees[name] = tree
    return trees


def _describe(
    part: object,
    describe_leaf: _LeafDescriber,
    enters: Selector = no_object,
    is_shared: Selector = no_object,
) -> Tree:
    registered_layers = set(map(id, part.modules())) if isinstance(part, nn.Module) else set()
    enters_objects = enters is not no_object
    entered: set[int] = set()

    def walk(node: object, in_torch_layer: bool, depth: int) -> Tree:
        if type(node) in _PLAIN:
            return node
        if type(node) in (dict, set) and not node:  # most of a layer's tables
            return type(node).__name__, {}
        if is_shared(node):
            return UNKNOWN
        if isinstance(node, np.number | np.bool_):
            # The code of a plain object may count on NumPy's type, as scikit-learn's does.
            return ("scalar", (node.dtype.str, node.item())) if enters_objects else node.item()
        kind = _kind(node, is_root=node is part)
        if kind is None and enters_objects and _can_be_filled(node) and enters(node):
            kind = _INSTANCE + type(node).__name__
        if kind is None or id(node) in entered:
            return describe_leaf(node, in_torch_layer)

        children = _children(node, kind)
        if len(children) > _LONG and kind in _CONTAINERS and _suits_json(children):
            return kind, json.dumps([list(children), list(children.values())])
        if enters_objects and depth > _DEEPEST:
            raise RecursionError("A file cannot hold so long a chain of objects.")
        if id(node) in registered_layers:  # the `state_dict` has its parameters
            del children["_parameters"]
        if kind in ("torch", "object"):
            in_torch_layer = kind == "torch"

        entered.add(id(node))
        subtrees = {key: walk(child, in_torch_layer, depth + 1) for key, child in children.items()}
        if kind in _CONTAINERS:  # but an object is described once, however often it is reached
            entered.remove(id(node))
        return kind, subtrees

    return walk(part, False, 0)


def _suits_json(children: Mapping[object, object]) -> bool:
    return _JSON.issuperset(map(type, (*children, *children.values())))


def _copying_leaves(
    weight_addresses: set[int | None], device: torch.device, digest: Digest | None
) -> _LeafDescriber:
    """Return a describer that copies arrays and tensors, except for the weights."""
    copies: dict[int, torch.Tensor] = {}  # so that a tensor with two names stays one

    def describe_leaf(value: Any, in_torch_layer: bool) -> Tree:
        if type(value) in _TENSORS:
            if _address(value) in weight_addresses:
                return "weight", value.detach()
            if id(value) not in copies:
                copies[id(value)] = value.detach().to("cpu", copy=True)
            return "tensor" if value.device == device else "cpu_tensor", copies[id(value)]
        if _is_array(value):
            return value.copy()
        algorithm = generators.kind_of(value)
        if algorithm is not None:
            return "generator", (algorithm, generators.state_of(value))
        if isinstance(value, enum.Enum):
            return "enum", value.name
        return _other_node(value, in_torch_layer, digest)

    return describe_leaf


def _other_node(value: object, in_torch_layer: bool, digest: Digest | None) -> Tree:
    is_code = in_torch_layer or inspect.isroutine(value) or isinstance(value, type | nn.Module)
    if is_code or digest is None:
        return UNKNOWN
    return "other", digest(value)


def _shape_node(value: Any) -> Tree:
    has_shape = type(value) in _TENSORS or _is_array(value)
    return "shape", str(tuple(value.shape)) if has_shape else None


# --- Loading ------------------------------------------------------------------------------------


def load_state(part: object, state: Mapping[str, object], built: Tree = None) -> None:
    """Give a component what `state_of` returned, or a bare `state_dict`.

    With `built`, the `outline` that the stored component began with, an attribute that never
    changed and is built otherwise here is a setting, and stays.
    """
    # A copy of a `state_dict` keeps the versions of the layers.
    weights = copy.copy(state) if isinstance(state, dict) else dict(state)
    tree = weights.pop(ATTRIBUTES, None)
    if tree:
        filler = _Filler(_device(part), _addresses(_state_dict(part).values()), built is None)
        filler.fill(tree, built, part, is_root=True)
    if hasattr(part, "load_state_dict"):
        part.load_state_dict(weights)


def load_values(
    values: dict[str, object], trees: Mapping[str, Tree], device: torch.device
) -> list[str]:
    """Put what `describe_values` returned into `values`. Name the objects that these lack."""
    filler = _Filler(device, set(), is_exact=True)
    lacking = []
    for name, tree in trees.items():
        value = filler.fill(tree, _ABSENT, values.get(name, _ABSENT))
        if value is not _ABSENT:
            values[name] = value
        if tree is not None and values.get(name) is None:
            lacking.append(name)
    return lacking


class _Filler:
    """Puts a tree's values in place. Lists and dicts are changed in place: layers may share one."""

    def __init__(
        self, device: torch.device, weight_addresses: set[int | None], is_exact: bool
    ) -> None:
        self.device = device
        self.weight_addresses = weight_addresses
        self.is_exact = is_exact  # whether settings are overwritten too
        self.copies: dict[int, torch.Tensor] = {}

    def fill(self, stored: Tree, built: Tree, present: object, is_root: bool = False) -> object:
        """Return what takes the place of the `present` value."""
        if _is_flat(stored) and _same(stored, _outline_of_value(present)):
            return present
        subtrees = _subtrees(stored)
        if subtrees is None:
            if self._is_setting(stored, built, present):
                return present
            return self._fill_leaf(stored, present)

        kind, _ = _split(stored)
        present_kind = _kind(present, is_root=is_root)
        if present_kind is None and _can_be_filled(present):
            present_kind = _INSTANCE + type(present).__name__
        if kind != present_kind:
            # A file makes containers, but no objects.
            if kind not in _CONTAINERS or self._is_setting(stored, built, present):
                return present
            present = _CONTAINERS[kind]()

        old = _children(present, kind)
        is_resized = kind in _SEQUENCES and len(old) != len(subtrees)
        if is_resized and kind == present_kind and self._is_setting(stored, built, present):
            return present
        built_subtrees = _subtrees(built) or {}
        new = {
            key: self.fill(subtree, built_subtrees.get(key, _ABSENT), old.get(key, _ABSENT))
            for key, subtree in subtrees.items()
        }
        if kind in _SEQUENCES:
            return _with_items(present, list(new.values()))
        table = present if kind in _CONTAINERS else vars(present)
        self._update_table(table, old, new, built_subtrees)
        return present

    def _is_setting(self, stored: Tree, built: Tree, present: object) -> bool:
        """Tell a value that never changed in the stored component, and is built otherwise here."""
        if self.is_exact or not _same(_outline_of_tree(stored), built):
            return False
        return not _same(_outline_of_value(present), built)

    def _update_table(
        self,
        table: Any,
        old: Mapping[object, object],
        new: Mapping[object, object],
        built: Mapping[object, Tree],
    ) -> None:
        """Change a dict or a set from its `old` children to the `new` ones."""
        table.update({key: x for key, x in new.items() if x is not old.get(key, _ABSENT)})
        for key in old.keys() - new.keys() - _TORCH_TABLES:
            # A key that the stored component never had comes from a newer version of its class.
            was_deleted = self.is_exact or key in built
            if not was_deleted or type(old[key]) not in _DATA_TYPES:
                continue
            if isinstance(table, set):
                table.remove(key)
            else:
                table.pop(key)

    def _fill_leaf(self, stored: Tree, present: object) -> object:
        kind, content = _split(stored)
        if kind is None:
            return present if _same(content, present) else copy.copy(content)
        if kind == "other":
            return present
        if kind == "generator":
            algorithm, state = content
            if generators.kind_of(present) == algorithm:
                generators.set_state(present, state)
            return present
        if kind == "scalar":
            dtype, number = content
            return np.dtype(dtype).type(number)
        if kind == "enum":
            if isinstance(present, enum.Enum):
                return type(present).__members__.get(content, present)
            return present
        return self._fill_tensor(kind, content, present)

    def _fill_tensor(self, kind: str, stored: torch.Tensor, present: object) -> object:
        if not isinstance(present, torch.Tensor):
            return self._copy_to(stored, "cpu" if kind == "cpu_tensor" else self.device)
        if nn.parameter.is_lazy(present):
            return present
        is_weight = kind == "weight" and _address(present) in self.weight_addresses
        if is_weight and present.shape == stored.shape:
            return present  # `load_state_dict` fills it
        copied = self._copy_to(stored, present.device)
        if present.is_leaf and present.requires_grad:  # an optimizer may hold it
            present.data = copied
            return present
        return copied

    def _copy_to(self, tensor: torch.Tensor, device: torch.device | str) -> torch.Tensor:
        if id(tensor) not in self.copies:
            self.copies[id(tensor)] = tensor.to(device, copy=True)
        return self.copies[id(tensor)]


def _with_items(sequence: Any, items: list[object]) -> object:
    """Fill a list or deque in place, or return a tuple of the same class."""
    is_incomplete = any(item is _ABSENT for item in items)
    is_unchanged = list(map(id, items)) == list(map(id, sequence))
    if is_incomplete or is_unchanged:
        return sequence
    if isinstance(sequence, tuple):
        make = getattr(sequence, "_make", type(sequence))  # a named tuple has `_make`
        return make(items)
    sequence.clear()
    sequence.extend(items)
    return sequence


# --- Comparing trees ----------------------------------------------------------------------------


def without_random_values(built: Tree, first: Tree, second: Tree) -> Tree:
    """Blank out in the outline `built` whatever differs between two builds of the same code."""
    if _same(first, second):
        return built
    kind, _ = _split(built)
    subtrees = _subtrees(built)
    firsts = _subtrees(first)
    seconds = _subtrees(second)
    if subtrees is None or firsts is None or seconds is None:
        return UNKNOWN
    if kind not in ("torch", "object", "dict"):
        return UNKNOWN
    return kind, {
        key: without_random_values(subtree, firsts.get(key), seconds.get(key))
        for key, subtree in subtrees.items()
    }


def lost_objects(one: Tree, other: Tree, path: str) -> Iterator[str]:
    """Name the objects in one of `digests_of` that another lacks, or has otherwise."""
    if _is_flat(one):
        return
    subtrees = _subtrees(one)
    if subtrees is not None:
        others = _subtrees(other) or {}
        for key, subtree in subtrees.items():
            yield from lost_objects(subtree, others.get(key), _extended(path, key))
    elif isinstance(one, tuple) and one != UNKNOWN and one != other:
        yield path


def differences(stored: Tree, found: Tree, path: str) -> Iterator[str]:
    """Name the numbers and objects of one tree that another lacks, outside torch's layers."""
    if _is_flat(stored) and _is_flat(found) and stored == found:
        return
    kind, _ = _split(stored)
    subtrees = _subtrees(stored)
    others = _subtrees(found)
    if subtrees is None or others is None:
        if _differ_as_wholes(stored, found):
            yield path
    elif kind not in _SEQUENCES:
        for key, subtree in subtrees.items():
            if kind == "object" and key not in others and type(subtree) in _PLAIN:
                continue  # this version of the class does without that number
            if kind != "torch" or key == "_modules":
                yield from differences(subtree, others.get(key), _extended(path, key))
    elif len(subtrees) != len(others):
        yield path
    elif any(any(differences(x, others[key], path)) for key, x in subtrees.items()):
        yield path  # a list is named as a whole


def _differ_as_wholes(stored: Tree, found: Tree) -> bool:
    kind, digest = _split(stored)
    if kind == "other":
        found_kind, found_digest = _split(found)
        is_comparable = found_kind is None or (found_kind == "other" and found_digest is not None)
        return digest is not None and is_comparable and not _same(stored, found)
    if isinstance(stored, str | None):
        return False  # text, such as a path or a device, may well differ
    if kind is not None and kind.startswith(_INSTANCE) and found is not None:
        return False  # it has been filled
    return not _same(_outline_of_tree(stored), _outline_of_tree(found))


def _extended(path: str, key: object) -> str:
    return path if key in _TORCH_TABLES else f"{path}.{key}"


def _same(one: object, other: object) -> bool:
    """Compare plain values or outlines; NaN equals itself, and 1 is not 1.0."""
    return type(one) is type(other) and not _is_array(one) and repr(one) == repr(other)


# --- Reading trees ------------------------------------------------------------------------------


def _split(tree: Tree) -> tuple[str | None, Any]:
    """Return the kind and the content of a node. A leaf has no kind, and is its own content."""
    return tree if isinstance(tree, tuple) else (None, tree)


def _is_flat(tree: Tree) -> bool:
    """Tell a container whose children are one JSON text."""
    return isinstance(tree, tuple) and tree[0] in _CONTAINERS and isinstance(tree[1], str)


def _subtrees(tree: Tree) -> dict[object, Tree] | None:
    if not isinstance(tree, tuple):
        return None
    if _is_flat(tree):
        keys, values = json.loads(tree[1])
        return dict(zip(keys, values, strict=True))
    return tree[1] if isinstance(tree[1], dict) else None


def _only_child(tree: Tree) -> Tree:
    """Return the tree of a value that was described in a list, so that it is not the root."""
    _, subtrees = _split(tree)
    return subtrees[0]


def _is_unknown(tree: Tree) -> bool:
    """Tell whether a tree has leaves, and none of them is data."""
    kind, content = _split(tree)
    if isinstance(content, dict) and content:
        return all(map(_is_unknown, content.values()))
    return kind == "other"


def _outline_of_value(value: object) -> Tree:
    return _only_child(outline([value]))


def _outline_of_tree(tree: Tree) -> Tree:
    kind, content = _split(tree)
    if type(tree) in _PLAIN or kind == "enum" or _is_flat(tree):
        return tree
    if kind is not None and isinstance(content, dict):
        return kind, {key: _outline_of_tree(subtree) for key, subtree in content.items()}
    if kind == "scalar":
        _, number = content
        return number
    return _shape_node(content)


# --- Reading objects ----------------------------------------------------------------------------


def _kind(node: object, *, is_root: bool) -> str | None:
    """Name the sort of container or layer that `node` is, if its keys can be stored."""
    if isinstance(node, dict | set):
        if not all(map(_is_plain_key, node)):
            return None
        return "dict" if isinstance(node, dict) else "set"
    if isinstance(node, list | deque | tuple):
        return "tuple" if isinstance(node, tuple) else "list"
    if isinstance(node, torch.jit.ScriptModule) or (is_root and isinstance(node, FunctionType)):
        return None
    if isinstance(node, nn.Module) or (is_root and hasattr(node, "__dict__")):
        return "torch" if type(node).__module__.startswith("torch.") else "object"
    return None


def _is_plain_key(key: object) -> bool:
    if type(key) is tuple:
        return _PLAIN.issuperset(map(type, key))
    return type(key) in _PLAIN


def _can_be_filled(node: object) -> bool:
    if isinstance(node, torch.Tensor | enum.Enum) or generators.kind_of(node):
        return False
    return hasattr(node, "__dict__") and holds_data(node)


def _children(node: Any, kind: str | None) -> dict[object, object]:
    if kind == "set":
        return dict.fromkeys(node)
    if kind == "dict":
        return dict(node)
    if kind in _SEQUENCES:
        return dict(enumerate(node))
    hidden = _HOOKS_AND_MODE if isinstance(node, nn.Module) else ()
    return {key: value for key, value in vars(node).items() if key not in hidden}


def _state_dict(part: object) -> State:
    return part.state_dict() if hasattr(part, "state_dict") else {}


def _is_array(value: object) -> bool:
    return type(value) is np.ndarray and not value.dtype.hasobject


def _address(tensor: torch.Tensor) -> int | None:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else None


def _addresses(values: Iterable[Any]) -> set[int | None]:
    """Find where the tensors among `values` keep their numbers. An empty one has no place."""
    return {_address(value) for value in values if type(value) in _TENSORS} - {None, 0}


def _device(part: object) -> torch.device:
    first = next(part.parameters(), None) if isinstance(part, nn.Module) else None
    return torch.device("cpu") if first is None else first.device
