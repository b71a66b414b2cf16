"""Objects as plain data, for the parameters in a file and for skops.

Numbers, text, arrays, tuples, lists and dicts stay as they are. `{TAG: name}` is a known object,
`{TAG: n}` the n-th object again, and `{TAG: (maker, arguments, state, items, pairs)}` an instance.
A name from a file is only ever looked up among the known objects, and never imported.
"""

import collections
import copyreg
import functools
import inspect
import json
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from netwrap._storage import absent
from netwrap._utils.origins import is_from_netwrap
from netwrap._utils.types import Params, State

TAG = "__object__"
# Bytes of arrays in one parameter. More is data, and no setting.
LARGEST_ARRAYS = 2**16
SMALL_ARRAYS = 2**12  # in a file that leaves out frozen weights to be small
_MOST_ITEMS = 2**16  # in one container
_CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
_JSON = frozenset({type(None), bool, int, float, str})
_PLAIN = _JSON | {bytes}


# --- The known objects --------------------------------------------------------------------------

_ACTIVATIONS = (
    *("celu", "elu", "gelu", "hardswish", "hardtanh", "leaky_relu", "log_softmax", "mish", "relu"),
    *("relu6", "selu", "sigmoid", "silu", "softmax", "softplus", "tanh"),
)
# Beside all whose name ends in "_loss".
_LOSSES = ("binary_cross_entropy", "binary_cross_entropy_with_logits", "cross_entropy", "kl_div")

_STOCK: dict[str, object] = {}  # netwrap's objects, which the layers above register
_OLD_NAMES: dict[str, str] = {}


def _make_tensor(
    data: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...], has_grad: bool, is_parameter: bool
) -> torch.Tensor:
    """Make a tensor from its bytes."""
    flat = torch.from_numpy(data.copy()).view(dtype) if data.size else torch.empty(0, dtype=dtype)
    tensor = flat.reshape(shape)
    return nn.Parameter(tensor, has_grad) if is_parameter else tensor.requires_grad_(has_grad)


# Only these are called while data is decoded. None takes more memory than its arguments hold.
_MAKERS: dict[str, object] = {
    "__newobj__": vars(copyreg)["__newobj__"],  # makes an instance without its `__init__`
    "tensor": _make_tensor,
    "dict": dict,
    "list": list,
    "set": set,
    "frozenset": frozenset,
    "complex": complex,
    "slice": slice,
    "Path": Path,
    "partial": functools.partial,
    "OrderedDict": collections.OrderedDict,
    "defaultdict": collections.defaultdict,
    "deque": collections.deque,
    "device": torch.device,
    "Size": torch.Size,
    "UninitializedParameter": nn.UninitializedParameter,
    "UninitializedBuffer": nn.UninitializedBuffer,
}


def register(objects: Mapping[str, object]) -> None:
    """Make netwrap's objects known, each by its name below `netwrap`."""
    for name, value in objects.items():
        _STOCK[f"netwrap.{name}"] = value
    _names_by_id.cache_clear()


def register_old_names(names: Mapping[str, str]) -> None:
    """Let `find_known` take other names for netwrap's objects. They are never written."""
    for old, new in names.items():
        _OLD_NAMES[f"netwrap.{old}"] = f"netwrap.{new}"


def find_known(name: str) -> Any:
    """Return the known object of this name."""
    name = _OLD_NAMES.get(name, name)
    if name in _STOCK:
        return _STOCK[name]
    known = _sklearn_objects() if name.startswith("sklearn.") else _torch_objects()
    if name not in known:
        raise ValueError(f"{name[:80]!r} is not among the objects that netwrap builds from a file")
    return known[name]


def _known_name(value: object) -> str | None:
    is_sklearns = isinstance(value, type) and value.__module__.startswith("sklearn.")
    return _names_by_id(is_sklearns).get(id(value))


@functools.cache
def _names_by_id(is_sklearns: bool) -> dict[int, str]:
    known = _sklearn_objects() if is_sklearns else _torch_objects() | _STOCK
    return {id(value): name for name, value in known.items()}


@functools.cache
def _sklearn_objects() -> dict[str, object]:
    from sklearn import model_selection  # slow to import

    classes = _public_classes(model_selection)
    splitters = [name for name, kind in classes.items() if hasattr(kind, "get_n_splits")]
    return _by_full_name(model_selection, splitters)


@functools.cache
def _torch_objects() -> dict[str, object]:
    schedulers = torch.optim.lr_scheduler
    losses = [name for name in vars(functional) if name.endswith("_loss")]
    return {
        **_MAKERS,
        **_by_full_name(nn, _subclass_names(nn, nn.Module) - {"DataParallel"}),
        **_by_full_name(torch.optim, _subclass_names(torch.optim, torch.optim.Optimizer)),
        **_by_full_name(schedulers, _subclass_names(schedulers, schedulers.LRScheduler)),
        **_by_full_name(functional, [*_ACTIVATIONS, *_LOSSES, *losses]),
        **_by_full_name(torch, ("relu", "sigmoid", "tanh")),
        **{str(x): x for x in vars(torch).values() if type(x) is torch.dtype},
    }


def _public_classes(module: ModuleType) -> dict[str, type]:
    members = vars(module).items()
    return {name: x for name, x in members if inspect.isclass(x) and not name.startswith("_")}


def _subclass_names(module: ModuleType, base: type) -> set[str]:
    return {name for name, kind in _public_classes(module).items() if issubclass(kind, base)}


def _by_full_name(module: ModuleType, names: Iterable[str]) -> dict[str, object]:
    return {f"{module.__name__}.{name}": vars(module)[name] for name in sorted(names)}


# --- Files --------------------------------------------------------------------------------------


class _NotPlain(Exception):
    """Names what keeps a value out of a file."""


def for_estimator(estimator: object, params: Params, small: bool) -> State:
    """Return a file's entry `estimator`: the class, the parameters, and those of a net inside."""
    kind = type(estimator)
    params = dict(params)
    entry: State = {"class": kind.__qualname__, "is_own": is_from_netwrap(kind)}
    if hasattr(params.get("estimator"), "_stored_params"):
        inner = params.pop("estimator")
        entry["estimator"] = for_estimator(inner, inner.get_params(), small)
    return entry | for_file(params, SMALL_ARRAYS if small else LARGEST_ARRAYS)


def for_file(params: Params, limit: float = LARGEST_ARRAYS) -> State:
    """Encode the parameters that consist of known things, and say why the others do not."""
    stored = {}
    missing = {}
    for name, value in params.items():
        try:
            stored[name] = _encode_parameter(value, limit)
        except _NotPlain as error:
            missing[name] = str(error)
        except Exception:  # no object may keep a model from being saved
            missing[name] = type(value).__qualname__
    return {"params": stored, "missing": missing}


def _encode_parameter(value: Any, limit: float) -> object:
    n_bytes = 0

    def check_whole(leaf: Any) -> None:
        nonlocal n_bytes
        if not isinstance(leaf, np.ndarray | np.generic):
            named = leaf if hasattr(leaf, "__qualname__") else type(leaf)
            raise _NotPlain(named.__qualname__)
        n_bytes += leaf.nbytes
        if n_bytes > limit:
            raise _NotPlain("an array")
        if leaf.dtype.hasobject and not _PLAIN.issuperset(map(type, leaf.flat)):
            raise _NotPlain("an array")

    stand_in = absent.find(value)
    if stand_in is not None:
        raise _NotPlain(stand_in.what)
    if isinstance(value, range) or type(value).__name__ == "Index":  # of a frame's columns
        value = list(value)
    if isinstance(value, nn.Module) and next(value.parameters(), None) is not None:
        raise _NotPlain(f"an instance of {type(value).__qualname__}")
    return _Encoder(check_whole, in_file=True).encode(value)


def decode(data: object, *, is_checked: bool = False) -> Any:
    """Rebuild a value. Objects that are not known are refused, unless it `is_checked` by skops."""
    return _Decoder(is_checked).decode(data)


# --- skops --------------------------------------------------------------------------------------


def for_skops(value: object) -> tuple[str, list[object]]:
    """Encode anything, as JSON beside a list of what stays whole, for skops to check and store.

    skops itself would write some hundred bytes for each node, of which a module has thousands.
    """
    whole: list[object] = []
    places: dict[int, int] = {}  # in `whole`, by id

    def as_json(node: object) -> object:
        if type(node) is dict:
            return {key: as_json(item) for key, item in node.items()}
        if type(node) is list:
            return list(map(as_json, node))
        if type(node) is tuple:
            return {TAG: list(map(as_json, node))}
        if type(node) in _JSON:
            return node
        if id(node) not in places:
            places[id(node)] = len(whole)
            whole.append(node)
        return {TAG: None, "at": places[id(node)]}

    encoded = _Encoder(_check_importable, in_file=False).encode(value)
    return json.dumps(as_json(encoded)), whole


def _check_importable(leaf: object) -> None:
    """Refuse a function that skops would store by a name under which nobody finds it again."""
    if inspect.isfunction(leaf) and "<" in leaf.__qualname__:
        raise TypeError(
            f"skops cannot store {leaf.__qualname__}. Define it at the top level of a module, or "
            "use cloudpickle."
        )


def from_skops(text: str, whole: list[object]) -> Any:
    """Rebuild what `for_skops` took apart."""

    def from_json(node: State) -> object:
        tag = node.get(TAG, "")
        if tag is None:
            return whole[node["at"]]
        return tuple(tag) if type(tag) is list else node

    return decode(json.loads(text, object_hook=from_json), is_checked=True)


# --- Taking apart and rebuilding ----------------------------------------------------------------


class _Encoder:
    """Takes a value apart as pickle would. `check_whole` sees each object that stays whole."""

    def __init__(self, check_whole: Callable[[object], None], *, in_file: bool) -> None:
        self.check_whole = check_whole
        self.in_file = in_file
        # The number of each list, dict and instance, by its id. Holding it keeps that unique.
        self.seen: dict[int, tuple[int, object]] = {}

    def encode(self, node: object) -> object:
        if type(node) in _PLAIN:
            return node
        if self.in_file and isinstance(node, _CONTAINERS) and len(node) > _MOST_ITEMS:
            raise _NotPlain(f"{len(node):,} items")
        if type(node) is tuple:
            return tuple(map(self.encode, node))
        name = _known_name(node)
        if name is not None:
            return {TAG: name}
        if self._stays_whole(node):
            self.check_whole(node)
            return node
        if id(node) in self.seen:
            return {TAG: self.seen[id(node)][0]}

        self.seen[id(node)] = (len(self.seen), node)
        if type(node) is list:
            return list(map(self.encode, node))
        if type(node) is dict and TAG not in node and {str}.issuperset(map(type, node)):
            return {key: self.encode(item) for key, item in node.items()}
        return self._encode_instance(node)

    def _encode_instance(self, node: object) -> object:
        # The last three are optional.
        maker, arguments, state, items, pairs = (*_reduced(node), None, None, None)[:5]
        # Objects are numbered as they are met, so `_Decoder` must keep to this order.
        maker = self.encode(maker)
        arguments = self.encode(arguments)
        items = tuple(map(self.encode, items or ()))
        pairs = tuple(map(self.encode, pairs or ()))
        return {TAG: (maker, arguments, self.encode(state), items, pairs)}

    def _stays_whole(self, value: object) -> bool:
        if inspect.isclass(value) or inspect.isfunction(value) or inspect.isbuiltin(value):
            return True
        if _known_name(type(value)) or type(value) in (torch.Tensor, nn.Parameter):
            return False
        if self.in_file:
            return not isinstance(value, Path)
        # skops knows how to store the objects of these libraries.
        return type(value).__module__.partition(".")[0] in ("numpy", "scipy", "sklearn")


def _reduced(value: Any) -> tuple[Any, ...]:
    """Return what `__reduce__` would, but with makers that are known."""
    if type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided:
        flat = value.detach().resolve_conj().cpu().contiguous().reshape(math.prod(value.shape))
        # A tensor of one number counts as contiguous with any stride, which `view` refuses.
        data = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()
        is_parameter = isinstance(value, nn.Parameter)
        arguments = (data, value.dtype, tuple(value.shape), value.requires_grad, is_parameter)
        return _make_tensor, arguments, vars(value) or None
    if isinstance(value, Path):
        return Path, (value.as_posix(),)
    if type(value) is dict:
        return dict, (), None, None, value.items()
    registered = copyreg.dispatch_table.get(type(value))
    reduced = registered(value) if registered else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        raise TypeError(f"{value!r} cannot be stored as plain data. Use pickle, or save and load.")
    return reduced


class _Decoder:
    """Rebuilds what `_Encoder` took apart."""

    def __init__(self, is_checked: bool) -> None:
        self.is_checked = is_checked  # whether the user has told skops to trust all of it
        self.made: list[object] = []  # each list, dict and instance, by its number

    def decode(self, node: object) -> Any:
        if type(node) is tuple:
            self._check_length(len(node))
            return tuple(map(self.decode, node))
        if type(node) is list:
            self._check_length(len(node))
            values: list[object] = []
            self.made.append(values)  # before its items, which may refer to it
            values.extend(map(self.decode, node))
            return values
        if type(node) is not dict:
            if self.is_checked or type(node) in _PLAIN or isinstance(node, np.ndarray):
                return node
            raise ValueError(f"a parameter holds a {type(node).__name__}")
        if TAG not in node:
            table: dict[object, object] = {}
            self.made.append(table)
            for key, item in node.items():
                table[key] = self.decode(item)
            return table

        tag = node[TAG]
        if isinstance(tag, str):
            return find_known(tag)
        if isinstance(tag, tuple):
            return self._decode_instance(tag)
        return self.made[tag]

    def _check_length(self, length: int) -> None:
        if length > _MOST_ITEMS and not self.is_checked:
            raise ValueError(f"a parameter of {length:,} items is larger than any that is saved")

    def _decode_instance(self, tag: tuple[Any, ...]) -> object:
        maker, arguments, state, items, pairs = tag
        number = len(self.made)
        self.made.append(None)
        maker = self.decode(maker)
        name = _known_name(maker)
        # skops asks the user about every function but the known ones, which are never called.
        is_trusted = self.is_checked and name is None
        if name not in _MAKERS and not is_trusted:
            raise ValueError(f"a parameter calls {maker!r}")

        value = maker(*self.decode(arguments))
        self.made[number] = value
        for item in items:
            value.append(self.decode(item))
        for key, item in pairs:
            key = self.decode(key)
            value[key] = self.decode(item)
        state = self.decode(state)
        if state is not None:
            self._set_state(value, state)
        return value

    def _set_state(self, value: object, state: object) -> None:
        if isinstance(state, dict) and not self.is_checked:
            for name in state:
                if callable(getattr(type(value), name, None)):
                    kind = type(value).__name__
                    raise ValueError(f"a parameter replaces the method {kind}.{name}")
        if hasattr(value, "__setstate__") and not isinstance(value, torch.Tensor):
            value.__setstate__(state)
        else:
            set_attributes(value, state)


def set_attributes(value: object, state: Any) -> None:
    """Do what pickle does for an object without `__setstate__`."""
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if attributes:
        vars(value).update(attributes)
    for name, item in slots.items():
        setattr(value, name, item)
