"""Telling, in a few microseconds, whether the Python state that a step reads has changed."""

import argparse
import collections
import dataclasses
import dis
import functools
import gc
import operator
import os
import re
import struct
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from netwrap._training.observer import Observer, is_library
from netwrap._training.step import Stepper

PLAIN = (type(None), bool, int, float, complex, str)
# Types written in C that hold nothing which could change a result.
_CONSTANT = (
    *(*PLAIN, bytes, range, slice, re.Pattern, CodeType, type(threading.RLock())),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType),
    *(MemberDescriptorType, np.number, np.bool_, np.dtype, np.ufunc, type(np.sum)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo),
    type(collections.namedtuple("Row", "field").field),  # type: ignore[attr-defined]
)
_MISSING = object()
_MAX_VALUES, _MAX_ARRAY_BYTES = 100_000, 2**20
# Code that uses these may read an attribute that it does not name.
_REFLECTION = {"getattr", "vars", "__dict__", "attrgetter", "asdict", "get_params"}
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
_MAX_SETTINGS = 64  # items of a container that is watched although no code names it
_MODULE_ATTRIBUTES = frozenset(vars(torch.nn.Module()))
_MACHINERY = (
    "torch._",
    "netwrap._training.compiled",
    Observer.__module__,
)  # what runs only because of the recording
_TENSOR = ("requires_grad", "dtype", "_backward_hooks", "_post_accumulate_grad_hooks")
# A module's tables, and whether one can be the first to be filled.
_TABLES = {
    name: not name.endswith(("_with_kwargs", "_always_called"))
    for name, value in vars(torch.nn.Module()).items()
    if isinstance(value, dict) and name != "_modules"
}
_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
}


class Guard:
    """A snapshot of what some code can reach from `roots` and from its globals.

    Containers are watched whole. Of other objects, it watches the attributes that the code names,
    which leaves out the history and the step count unless the loss uses them. The user's plain
    objects have all their settings watched, as `astuple` or `match` read these without a name.
    Whatever it reaches and cannot watch is a `problem`.
    """

    def __init__(
        self,
        roots: Iterable[Any],
        code: Mapping[CodeType, dict[str, Any]],
        tensor_attributes: Iterable[str] = _TENSOR,
    ) -> None:
        self._tensor_attributes, self._code = tensor_attributes, code
        self.tensors: dict[int, torch.Tensor] = {}
        self.problem: str | None = None
        self._names: set[str] = {"__wrapped__", *(each.co_name for each in code)}
        self._own_names: set[str] = set()  # in code that is not a library's
        # By way of reading: holders, keys, and the values found. Reading them all is then a `map`.
        self._watched: dict[Callable[..., Any], tuple[list[Any], list[Any], list[Any]]] = {}
        self._sized: list[Any] = []
        self._empty: list[Any] = []
        self._classes: list[Mapping[str, Any]] = []  # the attributes of each
        self._copied: list[tuple[Callable[[], Any], Any]] = []
        self._pending = [*roots, os.environ]
        # The user's functions that ran with variables of an earlier call, which no root leads to.
        closures = {x for x in code if x.co_freevars and not is_library(code[x].get("__name__"))}
        self.unseen_closures = closures - {
            x for each in code for x in each.co_consts if type(x) is CodeType
        }
        for each, namespace in code.items():
            self._visit_code(each, namespace)
        self._all_names = bool(self._own_names & _REFLECTION)
        seen: dict[int, Any] = {}
        while self._pending and not self.problem:
            value = self._pending.pop()
            if type(value) not in PLAIN and id(value) not in seen:
                seen[id(value)] = value
                self._visit(value)
        self._watched = {read: entry for read, entry in self._watched.items() if entry[0]}
        self.size = sum(len(keys) for _, keys, _ in self._watched.values())
        if self.size > _MAX_VALUES:
            self.problem = f"the loss can read more than {_MAX_VALUES} Python values"
        self._empty += [container for container in self._sized if not container]
        self._sized = [container for container in self._sized if container]
        self._sizes = list(map(len, self._sized))
        self._class_sizes = list(map(len, self._classes))
        self._defined = list(map(self._names.intersection, self._classes))

    def change(self) -> str | None:
        """Name something that differs from the snapshot, if anything does."""
        if any(self._empty) or list(map(len, self._sized)) != self._sizes:
            return "the number of items or attributes of an object"
        try:
            for read, (holders, keys, values) in self._watched.items():
                if not all(map(operator.is_, map(read, holders, keys), values)):
                    for key, old, new in zip(keys, values, map(read, holders, keys), strict=True):
                        if not same(old, new):
                            named = isinstance(key, str) and key != "cell_contents"
                            return repr(key) if named else "an item or a captured variable"
        except (LookupError, AttributeError, ValueError):
            return "a name that is deleted"
        for copy, old in self._copied:
            if copy() != old:
                return "an array or a set"
        # The size alone tells too little: copying an instance adds `__slotnames__` to its class.
        has_grown = list(map(len, self._classes)) != self._class_sizes
        if has_grown and list(map(self._names.intersection, self._classes)) != self._defined:
            return "the attributes of a class"
        return None

    def addresses(self) -> list[int]:
        """List where the tensors are in memory, which an assignment to `.data` changes."""
        return [x.data_ptr() for x in self.tensors.values() if x.layout is torch.strided]

    def _watch(
        self,
        read: Callable[[Any, Any], Any],
        holder: Any,
        keys: Iterable[Any],
        enters: Callable[[Any], bool] | None = None,
    ) -> None:
        holders, known, values = self._watched.setdefault(read, ([], [], []))
        for key in keys:
            holders.append(holder)
            known.append(key)
            values.append(read(holder, key))
            if enters is None or enters(values[-1]):
                self._pending.append(values[-1])

    def _visit_code(self, code: CodeType, namespace: dict[str, Any]) -> None:
        names = {*code.co_names, *(each for each in code.co_consts if isinstance(each, str))}
        module = namespace.get("__name__")
        if not str(module).startswith(_MACHINERY):
            self._names |= names
        if not is_library(module):
            self._own_names |= names
            self._names |= {name.removesuffix("_") for name in names}  # `history_` is a view
            self._watch(dict.get, namespace, _arguments(code, "GLOBAL"))
            if "globals" in code.co_names:
                self._watch(dict.get, namespace, _without_dunders(namespace), _is_setting)
            self._pending += map(sys.modules.get, _arguments(code, "IMPORT_NAME"))
        elif module == torch.nn.Module.__module__:  # the tables of hooks on all modules
            self._pending += [x for x in map(namespace.get, code.co_names) if isinstance(x, dict)]

    def _visit(self, value: Any) -> None:
        # A cached function lists the keys and results of its entries itself.
        if isinstance(value, Stepper) or type(value).__name__ == "_lru_list_elem":
            return
        if isinstance(value, ModuleType):
            if not is_library(value.__name__):
                self._watch(dict.get, vars(value), self._names & vars(value).keys())
                if self._all_names:
                    self._watch(dict.get, vars(value), _without_dunders(vars(value)), _is_setting)
            return
        if isinstance(value, type):
            # torch's parametrizations make a subclass of the user's layer.
            if not all(is_library(base.__module__) for base in value.__mro__):
                self._watch(operator.getitem, vars(value), self._named(value, vars(value)))
                self._classes.append(vars(value))
                self._pending += value.__bases__
            return
        self._visit_contents(value)
        self._pending.append(type(value))
        attributes = getattr(value, "__dict__", None)
        if isinstance(attributes, dict) and (attributes or not isinstance(value, torch.Tensor)):
            self._sized.append(attributes)
            names = self._named(type(value), attributes)
            if isinstance(value, torch.nn.Module):
                # Most of a layer is empty tables, which torch fills but does not replace.
                unused = [name for name in names if name in _TABLES and not attributes[name]]
                self._empty += [attributes[name] for name in unused if _TABLES[name]]
                names = [name for name in names if name not in unused]
            self._watch(dict.get, attributes, names)
            if _holds_settings(value):
                self._watch(dict.get, attributes, attributes.keys() - names, _is_setting)
        if slots := _slots(type(value)):
            self._watch(_slot, value, self._named(type(value), slots))
            if _holds_settings(value):
                self._watch(_slot, value, slots, _is_setting)

    def _visit_contents(self, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self.tensors[id(value)] = value
            self._watch(getattr, value, self._tensor_attributes)
        elif isinstance(value, dict):
            self._sized.append(value)
            self._watch(dict.get, value, dict.keys(value))
        elif isinstance(value, list | collections.deque):
            self._sized.append(value)
            read = list.__getitem__ if isinstance(value, list) else operator.getitem
            self._watch(read, value, range(len(value)))
        elif isinstance(value, tuple | frozenset):
            self._pending += value
        elif isinstance(value, set):
            self._copied.append((value.copy, value.copy()))
            self._pending += value
        elif isinstance(value, np.ndarray) and value.nbytes <= _MAX_ARRAY_BYTES:
            self._copied.append((value.tobytes, value.tobytes()))
            self._pending += value.ravel().tolist() if value.dtype.hasobject else ()
        elif isinstance(value, np.ndarray):
            self.problem = (
                f"the loss can read a NumPy array of over {_MAX_ARRAY_BYTES >> 20} MiB; let it "
                "read a tensor that is made once, as by torch.from_numpy"
            )
        elif isinstance(value, FunctionType):
            self.unseen_closures.discard(value.__code__)
            if value.__code__ in self._code:  # not, say, the factory that made the module
                self._pending += [value.__defaults__, value.__kwdefaults__]
                for cell in value.__closure__ or ():
                    self._watch(_slot, cell, ["cell_contents"])
        elif isinstance(value, weakref.ref):
            self._pending.append(value())
        elif type(value) is type(_arguments):  # a cached function
            self._pending += [x for x in gc.get_referents(value) if x is not vars(value)]
        elif type(value) in _WRAPPERS:
            self._pending += [getattr(value, name) for name in _WRAPPERS[type(value)]]
        elif _has_hidden_state(type(value)) and not isinstance(value, _CONSTANT):
            self.problem = (
                f"the loss can read a {type(value).__name__}, whose state cannot be watched; keep "
                "what it needs in tensors or plain Python values"
            )

    def _named(self, owner: type, names: Iterable[str]) -> list[str]:
        if self._all_names and not str(owner.__module__).startswith("netwrap."):
            is_users = not is_library(owner.__module__)
            return [name for name in names if name in self._names or _is_open(name, is_users)]
        return [name for name in names if name in self._names]


def same(old: Any, new: Any) -> bool:
    """Tell whether a value is the same object, or an equal number or text."""
    comparable = type(old) is type(new) and isinstance(old, (*PLAIN, np.generic))
    return old is new or (comparable and bool(old == new))


def _is_open(name: str, is_users: bool) -> bool:
    """Tell whether code that computes the names of attributes may mean this one."""
    if not name.startswith("_"):
        return True
    return is_users and not name.startswith("__") and name not in _MODULE_ATTRIBUTES


def _without_dunders(names: Iterable[str]) -> list[str]:
    return [name for name in names if not name.startswith("__")]


def _holds_settings(value: Any) -> bool:
    """Tell whether an object is a record of the user's, and no layer, estimator or callback."""
    if isinstance(value, _NAMESPACES):
        return True
    if is_library(type(value).__module__):
        return False
    homes = {str(base.__module__).partition(".")[0] for base in type(value).__mro__}
    return dataclasses.is_dataclass(value) or homes.isdisjoint({"torch", "netwrap"})


def _is_setting(value: Any) -> bool:
    """Tell whether a value that no code names is small and plain enough to look into."""
    if isinstance(value, np.ndarray):
        return value.size <= _MAX_SETTINGS
    if isinstance(value, dict | list | tuple | set):
        return len(value) <= _MAX_SETTINGS
    return isinstance(value, _NAMESPACES) or dataclasses.is_dataclass(type(value))


def _slot(holder: Any, name: str) -> Any:
    try:
        return getattr(holder, name)
    except (AttributeError, ValueError):  # an empty slot or cell
        return _MISSING


def _slots(kind: type) -> list[str]:
    bases = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    return [k for base in bases for k, v in base.items() if isinstance(v, MemberDescriptorType)]


def _has_hidden_state(kind: type) -> bool:
    """Tell whether instances are larger than their attributes explain, as `pickle` does."""
    pointers = len(_slots(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    return kind.__basicsize__ > object.__basicsize__ + pointers * struct.calcsize("P")


@functools.lru_cache(1024)
def _arguments(code: CodeType, instruction: str) -> list[str]:
    """Tell globals from attributes: `batch.y` does not read a script's array `y`."""
    return [each.argval for each in dis.get_instructions(code) if instruction in each.opname]
