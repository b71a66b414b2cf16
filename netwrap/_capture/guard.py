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
from collections.abc import Callable, Iterable, Mapping, Sized
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from netwrap._capture.observer import Code, is_library

PLAIN = (type(None), bool, int, float, complex, str)
# Types written in C that hold nothing which could change a result.
_CONSTANT = (
    *(*PLAIN, bytes, range, slice, re.Pattern, CodeType, type(threading.RLock())),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType),
    *(MemberDescriptorType, np.number, np.bool_, np.dtype, np.ufunc, type(np.sum)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo),
    type(collections.namedtuple("Row", "field").field),  # type: ignore[attr-defined]
)
_CACHED_FUNCTION = type(functools.cache(len))
_MISSING = object()
# Beyond these, comparing before each step would take longer than the step.
_MAX_VALUES = 100_000
_MAX_ARRAY_BYTES = 2**20
# Code that uses these may read an attribute that it does not name.
_REFLECTION = {"getattr", "vars", "__dict__", "attrgetter", "asdict", "get_params"}
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
_MAX_SETTINGS = 64  # items of a container that is watched although no code names it
_MODULE_ATTRIBUTES = frozenset(vars(torch.nn.Module()))
# Code that takes or records the step. What it names is no part of the loss.
_MACHINERY = ("torch._", "netwrap._capture", "netwrap._model.snapshot", "netwrap._training.step")
# The attributes of a tensor that change what a step does with it.
_TENSOR = ("requires_grad", "dtype", "_backward_hooks", "_post_accumulate_grad_hooks")
# torch counts the changes in place of a tensor here, so a guard on it notices new values.
TENSOR_VERSION = ("_version",)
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


Read = Callable[[Any, Any], object]  # takes a holder and a key


class Unwatched:
    """A base class for what takes the step. Its state changes, but changes no loss."""


@dataclass
class _Watched:
    """All values that are read in one way. Reading them again is then a single `map`."""

    holders: list[object] = field(default_factory=list)
    keys: list[object] = field(default_factory=list)
    values: list[object] = field(default_factory=list)


class Guard:
    """A snapshot of what some code can reach from `roots` and from its globals.

    Containers are watched whole. Of other objects, it watches the attributes that the code names,
    which leaves out the history and the step count unless the loss uses them. The user's plain
    objects have all their settings watched, as `astuple` or `match` read these without a name.
    Whatever it reaches and cannot watch is a `problem`.
    """

    def __init__(
        self,
        roots: Iterable[object],
        code: Code,
        tensor_attributes: Iterable[str] = _TENSOR,
    ) -> None:
        self.tensors: dict[int, torch.Tensor] = {}
        self.problem: str | None = None
        self.unseen_closures = _outliving_closures(code)  # until a root leads to them
        self._code = code
        self._tensor_attributes = tensor_attributes
        self._names: set[str] = {"__wrapped__", *(each.co_name for each in code)}
        self._users_names: set[str] = set()  # in code that is not a library's

        # What `change` compares.
        self._watched: dict[Read, _Watched] = {}
        self._sized: list[Sized] = []
        self._empty: list[Sized] = []
        self._classes: list[Mapping[str, object]] = []  # the attributes of each
        self._copied: list[tuple[Callable[[], object], object]] = []

        self._pending: list[object] = [*roots, os.environ]
        for each, namespace in code.items():
            self._visit_code(each, namespace)
        self._all_names = bool(self._users_names & _REFLECTION)
        self._visit_pending()

        self._watched = {read: entry for read, entry in self._watched.items() if entry.keys}
        self.size = sum(len(entry.keys) for entry in self._watched.values())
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
            for read, entry in self._watched.items():
                if all(map(operator.is_, map(read, entry.holders, entry.keys), entry.values)):
                    continue
                now = map(read, entry.holders, entry.keys)
                for key, old, new in zip(entry.keys, entry.values, now, strict=True):
                    if not same(old, new):
                        is_named = isinstance(key, str) and key != "cell_contents"
                        return repr(key) if is_named else "an item or a captured variable"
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
        read: Read,
        holder: object,
        keys: Iterable[object],
        enters: Callable[[object], bool] | None = None,
    ) -> None:
        """Watch `read(holder, key)` for each key, and visit the values, or those that `enters`."""
        if read not in self._watched:
            self._watched[read] = _Watched()
        entry = self._watched[read]
        for key in keys:
            value = read(holder, key)
            entry.holders.append(holder)
            entry.keys.append(key)
            entry.values.append(value)
            if enters is None or enters(value):
                self._pending.append(value)

    def _visit_pending(self) -> None:
        seen: dict[int, object] = {}  # holding the values keeps their ids unique
        while self._pending and not self.problem:
            value = self._pending.pop()
            if type(value) not in PLAIN and id(value) not in seen:
                seen[id(value)] = value
                self._visit(value)

    def _visit_code(self, code: CodeType, namespace: dict[str, Any]) -> None:
        names = {*code.co_names, *(each for each in code.co_consts if isinstance(each, str))}
        module = namespace.get("__name__")
        if str(module).startswith("netwrap.") and "module" not in code.co_names:
            # It is a key of the components. As an attribute, it leads to the untrained original.
            names.discard("module")
        if not str(module).startswith(_MACHINERY):
            self._names |= names
        if not is_library(module):
            self._users_names |= names
            self._names |= {name.removesuffix("_") for name in names}  # `history_` is a view
            self._watch(dict.get, namespace, _arguments(code, "GLOBAL"))
            if "globals" in code.co_names:
                self._watch(dict.get, namespace, _without_dunders(namespace), _is_setting)
            self._pending += map(sys.modules.get, _arguments(code, "IMPORT_NAME"))
        elif module == torch.nn.functional.__name__:  # which torch's layers call
            self._watch_for_patches(namespace, {code.co_name})
        elif module == torch.nn.Module.__module__:  # the tables of hooks on all modules
            self._pending += [x for x in map(namespace.get, code.co_names) if isinstance(x, dict)]

    def _visit(self, value: object) -> None:
        # A cached function lists the keys and results of its entries itself.
        if isinstance(value, Unwatched) or type(value).__name__ == "_lru_list_elem":
            return
        if isinstance(value, ModuleType):
            self._visit_module(value)
        elif isinstance(value, type):
            self._visit_class(value)
        else:
            self._visit_contents(value)
            self._pending.append(type(value))
            self._visit_attributes(value)
            self._visit_slots(value)

    def _visit_module(self, module: ModuleType) -> None:
        namespace = vars(module)
        if is_library(module.__name__):
            self._watch_for_patches(namespace, self._users_names)
            return
        self._watch(dict.get, namespace, self._names & namespace.keys())
        if self._all_names:
            self._watch(dict.get, namespace, _without_dunders(namespace), _is_setting)

    def _watch_for_patches(self, namespace: dict[str, Any], names: set[str]) -> None:
        """Notice that a library's function is replaced. What is inside it counts as constant."""
        self._watch(dict.get, namespace, names & namespace.keys(), _is_module)

    def _visit_class(self, cls: type) -> None:
        # Not by the class alone: torch's parametrizations make a subclass of the user's layer.
        if all(is_library(base.__module__) for base in cls.__mro__):
            if issubclass(cls, torch.nn.Module):
                self._watch(getattr, cls, ["forward"], lambda _: False)
            return
        self._watch(operator.getitem, vars(cls), self._named(cls, vars(cls)))
        self._classes.append(vars(cls))
        self._pending += cls.__bases__

    def _visit_attributes(self, value: object) -> None:
        attributes = getattr(value, "__dict__", None)
        if not isinstance(attributes, dict) or (isinstance(value, torch.Tensor) and not attributes):
            return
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

    def _visit_slots(self, value: object) -> None:
        slots = _slots(type(value))
        if not slots:
            return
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
            if value.dtype.hasobject:
                self._pending += value.ravel().tolist()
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
        elif type(value) is _CACHED_FUNCTION:
            self._pending += [x for x in gc.get_referents(value) if x is not vars(value)]
        elif type(value) in _WRAPPERS:
            self._pending += [getattr(value, name) for name in _WRAPPERS[type(value)]]
        elif _has_hidden_state(type(value)) and not isinstance(value, _CONSTANT):
            self.problem = (
                f"the loss can read a {type(value).__name__}, whose state cannot be watched; keep "
                "what it needs in tensors or plain Python values"
            )

    def _named(self, owner: type, names: Iterable[str]) -> list[str]:
        """Select the attributes that the code may read."""
        if self._all_names and not str(owner.__module__).startswith("netwrap."):
            is_users = not is_library(owner.__module__)
            return [name for name in names if name in self._names or _is_open(name, is_users)]
        return [name for name in names if name in self._names]


def _outliving_closures(code: Code) -> set[CodeType]:
    """Find the user's functions that ran with the variables of an earlier call."""
    closures = {
        each
        for each, namespace in code.items()
        if each.co_freevars and not is_library(namespace.get("__name__"))
    }
    made_in_step = {inner for each in code for inner in each.co_consts if type(inner) is CodeType}
    return closures - made_in_step


def same(old: object, new: object) -> bool:
    """Tell whether a value is the same object, or an equal number or text."""
    comparable = type(old) is type(new) and isinstance(old, (*PLAIN, np.generic))
    return old is new or (comparable and bool(old == new))


def _is_open(name: str, is_users: bool) -> bool:
    """Tell whether code that computes the names of attributes may mean this one."""
    if not name.startswith("_"):
        return True
    return is_users and not name.startswith("__") and name not in _MODULE_ATTRIBUTES


def _is_module(value: object) -> bool:
    return isinstance(value, ModuleType)


def _without_dunders(names: Iterable[str]) -> list[str]:
    return [name for name in names if not name.startswith("__")]


def _holds_settings(value: object) -> bool:
    """Tell whether an object is a record of the user's, and no layer, estimator or callback."""
    if isinstance(value, _NAMESPACES):
        return True
    if is_library(type(value).__module__):
        return False
    homes = {str(base.__module__).partition(".")[0] for base in type(value).__mro__}
    return dataclasses.is_dataclass(value) or homes.isdisjoint({"torch", "netwrap"})


def _is_setting(value: object) -> bool:
    """Tell whether a value that no code names is small and plain enough to look into."""
    if isinstance(value, np.ndarray):
        return value.size <= _MAX_SETTINGS
    if isinstance(value, dict | list | tuple | set):
        return len(value) <= _MAX_SETTINGS
    return isinstance(value, _NAMESPACES) or dataclasses.is_dataclass(type(value))


def _slot(holder: object, name: str) -> object:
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
