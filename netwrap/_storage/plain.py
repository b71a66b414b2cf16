"""Objects as plain data, for the parameters in a file and for skops.

Numbers, text, arrays, tuples, lists and dicts stay as they are. `{TAG: name}` is a known object,
`{TAG: n}` the n-th object again, and `{TAG: (maker, arguments, state, items, pairs)}` an instance.
"""

import copyreg
import inspect
import json
import math
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from netwrap._storage import absent, known
from netwrap._utils.exports import is_own

TAG = "__object__"
# Bytes in one parameter, in a file without frozen weights and in others. More is no setting.
SMALL_ARRAYS, _LARGEST_ARRAYS = 2**12, 2**16
_LONGEST, _CONTAINERS = 2**16, (list, tuple, dict, set, frozenset, deque)
_PLAIN = frozenset({type(None), bool, int, float, str, bytes})


class _NotPlain(Exception):
    """Names what keeps a value out of a file."""


def for_skops(value: Any) -> tuple[str, list[Any]]:
    """Encode anything, as JSON beside a list of what stays whole, for skops to check and store.

    skops itself would write some hundred bytes for each node, of which a module has thousands.
    """
    whole: dict[int, tuple[int, Any]] = {}

    def spelled(node: Any) -> Any:
        if type(node) is dict:
            return {key: spelled(item) for key, item in node.items()}
        if type(node) in (list, tuple):
            items = list(map(spelled, node))
            return items if type(node) is list else {TAG: items}
        if type(node) in _PLAIN - {bytes}:
            return node
        return {TAG: None, "at": whole.setdefault(id(node), (len(whole), node))[0]}

    text = json.dumps(spelled(_encode(value, _check_importable, in_file=False)))
    return text, [leaf for _, leaf in whole.values()]


def _check_importable(leaf: Any) -> None:
    """Refuse a function that skops would store by a name under which nobody finds it again."""
    if inspect.isfunction(leaf) and "<" in leaf.__qualname__:
        raise TypeError(
            f"skops cannot store {leaf.__qualname__}. Define it at the top level of a module, or "
            "use cloudpickle."
        )


def from_skops(text: str, whole: list[Any]) -> Any:
    """Rebuild what `for_skops` took apart."""

    def read(node: dict[str, Any]) -> Any:
        tag = node.get(TAG, "")
        return whole[node["at"]] if tag is None else tuple(tag) if type(tag) is list else node

    return decode(json.loads(text, object_hook=read), is_checked=True)


def for_estimator(estimator: Any, params: Mapping[str, Any], small: bool) -> dict[str, Any]:
    """Return a file's entry `estimator`: the class, the parameters, and those of a net inside."""
    kind, params = type(estimator), dict(params)
    entry: dict[str, Any] = {"class": kind.__qualname__, "is_own": is_own(kind)}
    if hasattr(params.get("estimator"), "_stored_params"):
        inner = params.pop("estimator")
        entry["estimator"] = for_estimator(inner, inner.get_params(), small)
    return entry | for_file(params, SMALL_ARRAYS if small else _LARGEST_ARRAYS)


def for_file(params: Mapping[str, Any], limit: float = _LARGEST_ARRAYS) -> dict[str, Any]:
    """Encode the parameters that consist of known things, and say why the others do not."""
    stored, missing, size = {}, {}, 0

    def check(leaf: Any) -> None:
        nonlocal size
        if not isinstance(leaf, np.ndarray | np.generic):
            kind = leaf if hasattr(leaf, "__qualname__") else type(leaf)
            raise _NotPlain(kind.__qualname__)
        size += leaf.nbytes
        if size > limit or leaf.dtype.hasobject and not _PLAIN.issuperset(map(type, leaf.flat)):
            raise _NotPlain("an array")

    for name, value in params.items():
        try:
            size = 0
            if found := absent.find(value):
                raise _NotPlain(found.what)
            if isinstance(value, range) or type(value).__name__ == "Index":  # of a frame's columns
                value = list(value)
            if isinstance(value, nn.Module) and any(True for _ in value.parameters()):
                raise _NotPlain(f"an instance of {type(value).__qualname__}")
            stored[name] = _encode(value, check, in_file=True)
        except Exception as error:  # no object may keep a model from being saved
            missing[name] = str(error) if isinstance(error, _NotPlain) else type(value).__qualname__
    return {"params": stored, "missing": missing}


def decode(data: Any, *, is_checked: bool = False) -> Any:
    """Rebuild a value. Unless skops has `is_checked` them, refuse objects that are not known."""
    made: list[Any] = []

    def walk(node: Any) -> Any:
        if type(node) in (list, tuple) and len(node) > _LONGEST and not is_checked:
            raise ValueError(f"a parameter of {len(node):,} items is larger than any that is saved")
        if type(node) is tuple:
            return tuple(map(walk, node))
        if type(node) is list:
            made.append(values := list[Any]())
            values.extend(map(walk, node))
            return values
        if type(node) is dict and TAG not in node:
            made.append(table := dict[Any, Any]())
            table.update((key, walk(item)) for key, item in node.items())
            return table
        if type(node) is not dict:
            if is_checked or type(node) in _PLAIN or isinstance(node, np.ndarray):
                return node
            raise ValueError(f"a parameter holds a {type(node).__name__}")
        if not isinstance(node[TAG], tuple):
            return known.find(node[TAG]) if isinstance(node[TAG], str) else made[node[TAG]]
        place, (maker, arguments, state, items, pairs) = len(made), node[TAG]
        made.append(None)
        maker = walk(maker)
        name = known.name_of(maker)
        if name not in known.MAKERS and (name or not is_checked):
            raise ValueError(f"a parameter calls {maker!r}")
        value = made[place] = maker(*walk(arguments))
        for item in items:
            value.append(walk(item))
        for key, item in pairs:
            key = walk(key)
            value[key] = walk(item)
        if (state := walk(state)) is not None:
            _set_state(value, state, is_checked)
        return value

    return walk(data)


def _encode(value: Any, leave: Callable[[Any], None], *, in_file: bool) -> Any:
    """Take `value` apart as pickle would. `leave` sees each object that stays whole."""
    seen: dict[int, tuple[int, Any]] = {}  # holding each object keeps its id unique

    def walk(node: Any) -> Any:
        if type(node) in _PLAIN:
            return node
        if in_file and isinstance(node, _CONTAINERS) and len(node) > _LONGEST:
            raise _NotPlain(f"{len(node):,} items")
        if type(node) is tuple:
            return tuple(map(walk, node))
        if name := known.name_of(node):
            return {TAG: name}
        if _stays_whole(node, in_file):
            leave(node)
            return node
        if id(node) in seen:
            return {TAG: seen[id(node)][0]}
        seen[id(node)] = len(seen), node
        if type(node) is list:
            return list(map(walk, node))
        if type(node) is dict and TAG not in node and {str}.issuperset(map(type, node)):
            return {key: walk(item) for key, item in node.items()}
        maker, arguments, state, items, pairs = (*_reduced(node), None, None, None)[:5]
        head = walk(maker), walk(arguments)
        items, pairs = tuple(map(walk, items or ())), tuple(map(walk, pairs or ()))
        return {TAG: (*head, walk(state), items, pairs)}

    return walk(value)


def _stays_whole(value: Any, in_file: bool) -> bool:
    if inspect.isclass(value) or inspect.isfunction(value) or inspect.isbuiltin(value):
        return True
    if known.name_of(type(value)) or type(value) in (torch.Tensor, nn.Parameter):
        return False
    if in_file:
        return not isinstance(value, Path)
    # skops has ways of its own for the objects of these libraries.
    return type(value).__module__.partition(".")[0] in ("numpy", "scipy", "sklearn")


def _reduced(value: Any) -> tuple[Any, ...]:
    if type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided:
        flat = value.detach().resolve_conj().cpu().contiguous().reshape(math.prod(value.shape))
        data = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()
        flags = value.requires_grad, isinstance(value, nn.Parameter)
        return known.tensor, (data, value.dtype, tuple(value.shape), *flags), vars(value) or None
    if isinstance(value, Path):
        return Path, (value.as_posix(),)
    if type(value) is dict:
        return dict, (), None, None, value.items()
    own = copyreg.dispatch_table.get(type(value))
    reduced = own(value) if own else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        raise TypeError(f"{value!r} cannot be stored as plain data. Use pickle, or save and load.")
    return reduced


def _set_state(value: Any, state: Any, is_checked: bool) -> None:
    for name in state if isinstance(state, dict) and not is_checked else ():
        if callable(getattr(type(value), name, None)):
            raise ValueError(f"a parameter replaces the method {type(value).__name__}.{name}")
    if hasattr(value, "__setstate__") and not isinstance(value, torch.Tensor):
        value.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if attributes:
        vars(value).update(attributes)
    for name, item in slots.items():
        setattr(value, name, item)
