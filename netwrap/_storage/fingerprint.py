"""A hash of data, parameters and code that is the same in every process.

Pickle cannot give that: it names classes without their code, refuses lambdas, and writes memory
addresses for tensors. Where in doubt, more is hashed: a needless difference costs a new fit,
while a missed one would resume the wrong model.

These hashes are stored, in files and as the names of checkpoint folders. Whatever changes one is
a change of the format.
"""

import dis
import hashlib
import inspect
import logging
import random
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torch.utils.hooks import RemovableHandle

from netwrap._data.columns import is_frame
from netwrap._model.seeds import preserved_generators, seed_globals
from netwrap._storage import bytecode
from netwrap._utils.origins import is_from_netwrap, is_installed
from netwrap._utils.types import State, UserData

Code = type | types.FunctionType
ItemDigest = Callable[[object, "SharedData", set[int]], bytes]
# Digests by the id of their object, beside that object: holding it keeps its id unique.
_Digests = dict[int, tuple[object, bytes]]

SAMPLED_ITEMS = 1024  # of a dataset
_N_DIGITS = 16
_CHUNK = 2**22  # numbers hashed at a time, so that a memory map is never all in memory
_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, range, type(...)})
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_CODE = (type, types.FunctionType, types.ModuleType, staticmethod, classmethod, property)
_SCRIPTED = (torch.jit.ScriptModule, torch.jit.ScriptFunction)
_LOADER_SETTINGS = ("dataset", "batch_size", "sampler", "batch_sampler", "collate_fn", "drop_last")
# Python 3.14 keeps annotations in a function, which holds the line number of its class.
_ANNOTATIONS = ("__annotate__", "__annotate_func__")
_CPU = torch.device("cpu")


def fingerprint(value: object, *, reads_code: bool = True) -> str:
    """Return 16 hexadecimal digits that depend on the content of `value` only."""
    return Hasher(SharedData(), reads_code=reads_code).fingerprint(value)


class _Readings(NamedTuple):
    """The digests of a dataset's items, from two readings."""

    dataset: object  # holding it keeps its id unique
    first: list[bytes]
    second: list[bytes]


@dataclass
class SharedData:
    """Lets several hashers read each array, and each dataset's items, only once."""

    arrays: _Digests = field(default_factory=dict)
    items: dict[tuple[int, ItemDigest], _Readings] = field(default_factory=dict)
    item_digests: list[ItemDigest] = field(default_factory=list)  # beside that of `Hasher`


def _item_digest(item: object, data: SharedData, opened: set[int]) -> bytes:
    return Hasher(data, reads_code=False, opened=opened).digest(item)


class Hasher:
    """Takes objects apart, down to plain values and bytes.

    With `reads_code`, the user's classes and functions count by their instructions and by the
    variables that those read. Without it, they count by their names.
    """

    item_digest = staticmethod(_item_digest)

    def __init__(
        self,
        data: SharedData,
        *,
        reads_code: bool,
        opened: set[int] | None = None,
        in_dataset: bool = False,
    ) -> None:
        self.data = data
        self.reads_code = reads_code
        self.in_dataset = in_dataset
        self.opened = set() if opened is None else opened  # the ids of what is being hashed
        self.digests: _Digests = {}

    def fingerprint(self, value: object) -> str:
        """Return the start of the digest, in hexadecimal digits."""
        return self.digest(value).hex()[:_N_DIGITS]

    def digest(self, value: object) -> bytes:
        """Hash the digests of the parts of `value`."""
        if type(value) in _PLAIN:
            return hashlib.sha256(repr(value).encode()).digest()
        if id(value) in self.opened:
            return b"cycle"
        is_array = isinstance(value, np.ndarray | torch.Tensor) or is_frame(value)
        digests = self.data.arrays if is_array else self.digests
        if id(value) not in digests:
            self.opened.add(id(value))
            total = hashlib.sha256()
            for part in self.parts(value):
                total.update(part if isinstance(part, memoryview) else self.digest(part))
            self.opened.remove(id(value))
            digests[id(value)] = (value, total.digest())
        return digests[id(value)][1]

    def parts(self, value: Any) -> Iterable[object]:
        """List what `value` consists of. A `memoryview` among it is hashed as it is."""
        if type(value) in (list, tuple):
            if set(map(type, value)) <= _PLAIN:
                return [type(value).__name__, repr(value)]
            return [type(value).__name__, *value]
        if type(value) is dict:
            return ["dict", *value.items()]
        if isinstance(value, set | frozenset):
            return ["set", *sorted(map(self.digest, value))]
        if isinstance(value, type | types.FunctionType) and not self.reads_code:
            return self.name_parts(value)
        if isinstance(value, type):
            return self.class_parts(value)
        if isinstance(value, types.FunctionType):
            return self.function_parts(value, with_data=True)
        if isinstance(value, types.CodeType):
            return self.code_parts(value)
        if isinstance(value, types.ModuleType):
            return [value.__name__]
        if isinstance(value, PurePath):
            return [str(value)]
        if isinstance(value, RemovableHandle | logging.Logger | torch.device):
            return [type(value)]
        if self.in_dataset and isinstance(value, _GENERATORS):  # each item moves it on
            return [type(value)]
        if isinstance(value, Dataset):
            return self.dataset_parts(value)
        if isinstance(value, DataLoader):
            return [getattr(value, name) for name in _LOADER_SETTINGS]
        if isinstance(value, _SCRIPTED):
            return self.scripted_parts(value)
        if isinstance(value, nn.Module):
            return self.module_parts(value)
        array_parts = _array_parts(value)
        if array_parts:
            return array_parts
        return self.object_parts(value)

    # Objects

    def scripted_parts(self, value: object) -> list[object]:
        """Describe a TorchScript module or function."""
        return bytecode.describe_scripted(value)

    def module_parts(self, module: nn.Module) -> list[object]:
        """Describe a module by its class, its hooks and its attributes, but not by its mode."""
        attributes = {}
        hooks = []
        for name, value in vars(module).items():
            if "_hooks" in name and isinstance(value, dict):
                hooks.append(list(value.values()))  # their keys are a count kept by the process
            elif name != "training":
                attributes[name] = value
        return [type(module), hooks, self.attribute_parts(module, attributes)]

    def object_parts(self, value: object) -> list[object]:
        """Take an object apart as pickle would. Open files and locks count by their type."""
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:  # each library refuses with an error of its choice
            return [type(value), getattr(value, "__dict__", None)]
        if isinstance(reduced, str):
            return [reduced, getattr(value, "__wrapped__", None)]
        # The constructor's arguments, then perhaps the state, the items and the pairs.
        parts = [list(part) if isinstance(part, Iterator) else part for part in reduced[1:]]
        if len(parts) > 1 and type(parts[1]) is dict:
            parts[1] = self.attribute_parts(value, parts[1])
        return [type(value), *parts]

    def attribute_parts(self, value: object, attributes: State) -> object:
        """Describe an object's attributes, without the names of netwrap's private ones."""
        if not any(map(is_from_netwrap, type(value).__mro__)):
            return attributes
        private = _private_attributes(type(value), attributes)
        named = {name: attributes[name] for name in sorted(attributes.keys() - private)}
        # These are the keyword arguments, or the state that a callback has from an earlier fit.
        unnamed = [x for name, x in attributes.items() if name in private and not _is_blank(x)]
        return [named, unnamed]

    def dataset_parts(self, dataset: UserData) -> list[object]:
        """Describe a dataset by its items; where they do not tell all, by its attributes too."""
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            return [self._digest_attributes(dataset)]
        n_rows = len(dataset)
        key = (id(dataset), self.item_digest)
        if key not in self.data.items:
            self._read_twice(dataset)
        readings = self.data.items[key]
        if readings.first != readings.second:  # it holds a random generator
            return [n_rows, self._digest_attributes(dataset)]
        if n_rows > SAMPLED_ITEMS:
            return [n_rows, readings.first, self._digest_attributes(dataset)]
        return [n_rows, readings.first, None]

    def _digest_attributes(self, dataset: UserData) -> bytes:
        inner = type(self)(
            self.data, reads_code=self.reads_code, opened=self.opened, in_dataset=True
        )
        return inner.digest(self.object_parts(dataset))

    def _read_twice(self, dataset: UserData) -> None:
        functions = list(dict.fromkeys([self.item_digest, _item_digest, *self.data.item_digests]))
        first = self._read_items(dataset, functions)
        second = self._read_items(dataset, functions)
        for function in functions:
            readings = _Readings(dataset, first[function], second[function])
            self.data.items[id(dataset), function] = readings

    def _read_items(
        self, dataset: UserData, functions: Sequence[ItemDigest]
    ) -> dict[ItemDigest, list[bytes]]:
        """Hash evenly spread items, each with all `functions`."""
        rows = np.linspace(0, len(dataset) - 1, min(len(dataset), SAMPLED_ITEMS), dtype=int)
        digests: dict[ItemDigest, list[bytes]] = {function: [] for function in functions}
        with preserved_generators(_CPU):
            seed_globals(0, _CPU)  # makes random augmentation repeatable
            for row in rows.tolist():
                item = dataset[row]
                arrays = SharedData()  # for this item only, so that its memory is freed
                for function in functions:
                    digests[function].append(function(item, arrays, self.opened))
        return digests

    # Code

    def full_name(self, value: Code) -> list[object]:
        """Name a library's class or function. One of netwrap's has its public module."""
        return [value.__module__, value.__qualname__]

    def name_parts(self, value: Code) -> list[object]:
        """Describe a class or function without its code."""
        if is_from_netwrap(value):
            return self.full_name(value)
        return closure_name_parts(value)

    def code_parts(self, code: types.CodeType) -> list[object]:
        """Describe the instructions of a function or of a class's body."""
        return bytecode.describe(code)

    def is_generated(self, kind: type, name: str) -> bool:
        """Tell whether a class has this member from Python or scikit-learn, not from the user."""
        is_request = name.startswith("set_") and name.endswith("_request")
        if is_request and not inspect.isfunction(vars(kind)[name]):
            return True
        return name in _ANNOTATIONS

    def class_parts(self, kind: type) -> list[object]:
        """Describe the user's class by its bases and members, and a library's by its name."""
        if is_installed(kind.__module__):
            return self.full_name(kind)
        parts: list[object] = [kind.__name__, kind.__bases__]
        # A callback often counts, times or logs in variables outside itself.
        with_data = not hasattr(kind, "on_fit_setup")
        for name, member in sorted(vars(kind).items()):
            is_view_of_model = name.endswith("_") and is_from_netwrap(type(member))
            if is_view_of_model or self.is_generated(kind, name):
                continue
            if isinstance(member, types.FunctionType):
                parts += [name, self.function_parts(member, with_data=with_data)]
            elif name.startswith(("__", "_abc_")):
                continue
            elif with_data or isinstance(member, _CODE):
                parts += [name, member]
        return parts

    def function_parts(self, function: types.FunctionType, *, with_data: bool) -> list[object]:
        """Describe a function by its code, and by what it reads from outside.

        Without `with_data`, only the code among that counts.
        """
        is_librarys = is_installed(function.__globals__.get("__name__"))
        outside = _closure_values(function)
        if not is_librarys:
            outside += _globals_read(function)
        if not with_data:
            outside = [value for value in outside if isinstance(value, _CODE)]
        if is_librarys:
            wrapped = getattr(function, "__wrapped__", None)
            return [*self.full_name(function), wrapped if wrapped else outside]
        return [function.__code__, function.__defaults__, function.__kwdefaults__, outside]


def stock_attribute_names(kind: type) -> set[str]:
    """Name all that the netwrap classes among the bases of `kind` declare or use."""
    names: set[str] = set()
    for base in filter(is_from_netwrap, kind.__mro__):
        names.update(vars(base))
        for method in filter(inspect.isfunction, vars(base).values()):
            names.update(method.__code__.co_names)
    return names


def _private_attributes(kind: type, attributes: State) -> set[str]:
    """Name the attributes of an instance that netwrap is free to rename."""
    if kind.__module__ == "netwrap.stored":  # the whole class is private
        return set(attributes)
    private = {name for name in attributes if name.startswith("_")}
    if is_from_netwrap(kind):
        return private
    return private & stock_attribute_names(kind)


def _is_blank(value: object) -> bool:
    return value is None or (type(value) in (dict, list, set, tuple) and not value)


def closure_name_parts(value: Code) -> list[object]:
    """Describe a class or function by its name, and the values that a factory made it with."""
    members = [x for _, x in sorted(vars(value).items())] if isinstance(value, type) else [value]
    made_with = []
    for function in filter(inspect.isfunction, members):
        for held in _closure_values(function):
            is_setting = type(held) in _PLAIN or isinstance(held, type | tuple | np.number)
            if is_setting and held is not value:
                made_with.append(held)
    return [value.__name__, getattr(value, "__defaults__", None), made_with]


def _closure_values(function: types.FunctionType) -> list[object]:
    values = []
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # the variable has no value yet
            values.append(None)
    return values


def _globals_read(function: types.FunctionType) -> list[object]:
    """List the global values that a function only reads, and what it takes from user modules."""
    steps = list(_instructions(function.__code__))
    read = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    written = {step.argval for step in steps if step.opname == "STORE_GLOBAL"}
    attributes = {step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")}

    values = []
    for name in sorted((read - written) & function.__globals__.keys()):
        found = [function.__globals__[name]]
        for value in found:  # grows: `models.layers.Block` is reached through two modules
            if isinstance(value, types.ModuleType) and not is_installed(value.__name__):
                members = [vars(value)[each] for each in sorted(attributes & vars(value).keys())]
                found += [x for x in members if not any(x is seen for seen in found)]
        values += found
    return values


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _array_parts(value: UserData) -> Iterable[object] | None:
    """Describe an array or frame of any library. Return `None` for any other object."""
    if isinstance(value, torch.Tensor):
        return _tensor_parts(value)
    if sp.issparse(value):
        rows = value.tocsr()
        return [rows.shape, rows.data, rows.indices.astype(np.int64), rows.indptr.astype(np.int64)]
    if isinstance(value, np.ndarray | np.generic):
        return _chunks(np.asarray(value))
    if is_frame(value):
        columns = value.items() if hasattr(value, "items") else value.to_dict().items()
        return [(str(name), np.asarray(column)) for name, column in columns]
    if not hasattr(type(value), "__array__"):
        return None
    # As those of HDF5 and Zarr are.
    is_on_disk = hasattr(value, "chunks") and isinstance(getattr(value, "dtype", None), np.dtype)
    if is_on_disk and value.shape:
        return _chunks(value)
    return _chunks(np.asarray(value))


def _tensor_parts(tensor: torch.Tensor) -> Iterator[object]:
    yield str(tensor.dtype)
    yield tensor.requires_grad
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return
    tensor = tensor.detach()
    yield tuple(tensor.shape)
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse_coo().coalesce()
        yield tensor.indices()
        yield tensor.values()
        return
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.resolve_conj()
    for chunk in tensor.reshape(-1).split(_CHUNK):
        dense = chunk.to(_CPU, memory_format=torch.contiguous_format, copy=True)
        yield dense.view(torch.uint8).numpy().data


def _chunks(array: UserData) -> Iterator[object]:
    yield str(array.dtype)
    yield array.shape
    if array.dtype.hasobject:
        yield np.asarray(array).tolist()
        return
    if not array.size:
        return
    if not array.shape:
        array = array.reshape(1)
    n_rows = max(1, _CHUNK * array.shape[0] // array.size)
    for start in range(0, array.shape[0], n_rows):
        rows = np.ascontiguousarray(array[start : start + n_rows])
        yield rows.reshape(-1).view(np.uint8).data
