"""A hash of data, parameters and code that is the same in every process.

Pickle cannot give that: it names classes without their code, refuses lambdas, and writes memory
addresses for tensors. Where in doubt, more is hashed: a needless difference costs a new fit,
while a missed one would resume the wrong model.
"""

import dis
import hashlib
import itertools
import logging
import random
import types
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any, Literal

import numpy as np
import scipy.sparse as sp
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torch.utils.hooks import RemovableHandle

from netwrap._data.columns import is_frame
from netwrap._model.seeds import preserved_generators, seed_globals
from netwrap._storage import bytecode, scripted
from netwrap._storage.migrations import first_home
from netwrap._utils.exports import is_installed, is_own
from netwrap._utils.params import keywords

# What counts of the user's classes and functions: their names; their instructions, and the
# variables that those read; or, as in the folders of format 1, those and their docstrings.
Reading = Literal["names", "instructions", "format 1"]
Known = dict[int, tuple[Any, Any]]  # by id; holding each object keeps that unique

SAMPLED_ITEMS = 1024
_CHUNK = 2**22  # numbers hashed at a time, so that a memory map is never all in memory
_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, range, type(...)})
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_CODE = (type, types.FunctionType, types.ModuleType, staticmethod, classmethod, property)
_SCRIPTED = (torch.jit.ScriptModule, torch.jit.ScriptFunction)
# Python 3.14 keeps annotations in a function, which holds the line number of its class.
_ANNOTATIONS = ("__annotate__", "__annotate_func__")
_CPU = torch.device("cpu")


def fingerprint(
    value: Any,
    reading: Reading = "instructions",
    data: Known | None = None,
    *,
    as_before: bool = False,
) -> str:
    """Return 16 hexadecimal digits that depend on the content of `value` only.

    Calls that share `data` read each array and each dataset's items once. With `as_before`, the
    hash is that of formats 1 and 2, which sees the layout of code, and nothing of TorchScript.
    """
    return _Hasher(reading, set(), {} if data is None else data, as_before).digest(value).hex()[:16]


class _Hasher:
    def __init__(
        self,
        reading: Reading,
        opened: set[int],
        data: Known,
        as_before: bool,
        in_dataset: bool = False,
    ) -> None:
        self.reading = reading
        self.data = data
        self.as_before = as_before or reading == "format 1"
        self.in_dataset = in_dataset
        self.open = opened  # what is being hashed
        self.known: Known = {}

    def digest(self, value: Any) -> bytes:
        if type(value) in _PLAIN:
            return hashlib.sha256(repr(value).encode()).digest()
        if id(value) in self.open:
            return b"cycle"
        is_array = isinstance(value, np.ndarray | torch.Tensor) or is_frame(value)
        known = self.data if is_array else self.known
        if id(value) not in known:
            self.open.add(id(value))
            total = hashlib.sha256()
            for part in self.parts(value):
                total.update(part if isinstance(part, memoryview) else self.digest(part))
            self.open.remove(id(value))
            known[id(value)] = (value, total.digest())
        digest: bytes = known[id(value)][1]
        return digest

    def parts(self, value: Any) -> Iterable[Any]:
        """List what `value` consists of; a `memoryview` among it is hashed as it is."""
        if type(value) in (list, tuple):
            plain = set(map(type, value)) <= _PLAIN
            return [type(value).__name__, *([repr(value)] if plain else value)]
        if type(value) is dict:
            return ["dict", *value.items()]
        if isinstance(value, set | frozenset):
            return ["set", *sorted(map(self.digest, value))]
        if self.reading == "names" and isinstance(value, type | types.FunctionType):
            return _name_parts(value)
        if isinstance(value, type):
            return _class_parts(value, left_out=() if self.as_before else _ANNOTATIONS)
        if isinstance(value, types.FunctionType):
            return _function_parts(value, with_data=True)
        if isinstance(value, types.CodeType):
            if not self.as_before:
                return bytecode.describe(value)
            if self.reading == "instructions":
                return _code_parts_of_2(value)
            return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
        if isinstance(value, types.ModuleType):
            return [value.__name__]
        if isinstance(value, PurePath):
            return [str(value)]
        if isinstance(value, RemovableHandle | logging.Logger | torch.device) or (
            self.in_dataset and isinstance(value, _GENERATORS)
        ):
            return [type(value)]
        if isinstance(value, Dataset):
            return _dataset_parts(value, self)
        if isinstance(value, DataLoader):
            names = ("dataset", "batch_size", "sampler", "batch_sampler", "collate_fn", "drop_last")
            return [getattr(value, name) for name in names]
        if isinstance(value, _SCRIPTED) and not self.as_before:
            return scripted.describe(value)
        if isinstance(value, nn.Module):  # hooks are filed under a count kept by the process
            state = {k: v for k, v in vars(value).items() if k != "training"}
            hooks = [k for k, v in state.items() if "_hooks" in k and isinstance(v, dict)]
            return [type(value), [list(state.pop(name).values()) for name in hooks], state]
        return _array_parts(value) or _object_parts(value)


def _array_parts(value: Any) -> Iterable[Any] | None:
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
    on_disk = hasattr(value, "chunks") and isinstance(
        getattr(value, "dtype", None), np.dtype
    )  # HDF5, Zarr and their like
    return _chunks(value if on_disk and value.shape else np.asarray(value))


def _tensor_parts(tensor: torch.Tensor) -> Iterator[Any]:
    yield from (str(tensor.dtype), tensor.requires_grad)
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return
    tensor = tensor.detach()
    yield tuple(tensor.shape)
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse_coo().coalesce()
        yield from (tensor.indices(), tensor.values())
        return
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.resolve_conj()
    for chunk in tensor.reshape(-1).split(_CHUNK):
        dense = chunk.to(_CPU, memory_format=torch.contiguous_format, copy=True)
        yield dense.view(torch.uint8).numpy().data


def _chunks(array: Any) -> Iterator[Any]:
    yield from (str(array.dtype), array.shape)
    if array.dtype.hasobject:
        yield np.asarray(array).tolist()
    elif array.size:
        array = array if array.shape else array.reshape(1)
        step = max(1, _CHUNK * array.shape[0] // array.size)
        for start in range(0, array.shape[0], step):
            yield np.ascontiguousarray(array[start : start + step]).reshape(-1).view(np.uint8).data


def _dataset_parts(dataset: Any, outer: _Hasher) -> list[Any]:
    """Describe a dataset by its items; where they do not tell all, by its attributes too."""
    indexed = not isinstance(dataset, IterableDataset) and hasattr(dataset, "__len__")
    n_rows = len(dataset) if indexed else None

    def attributes() -> bytes:
        hasher = _Hasher(outer.reading, outer.open, outer.data, outer.as_before, in_dataset=True)
        return hasher.digest(_object_parts(dataset))

    def items() -> dict[bool, list[bytes]]:
        """Return the items' digests by `as_before`, so that both come from one reading."""
        rows = np.linspace(0, len(dataset) - 1, min(len(dataset), SAMPLED_ITEMS), dtype=int)
        digests: dict[bool, list[bytes]] = {True: [], False: []}
        with preserved_generators(_CPU):
            seed_globals(0, _CPU)  # makes random augmentation repeatable
            for row in rows.tolist():
                item = dataset[row]
                arrays: Known = {}
                digests[True].append(_Hasher("format 1", outer.open, arrays, True).digest(item))
                digests[False].append(_Hasher("names", outer.open, arrays, False).digest(item))
        return digests

    if n_rows is None:
        return [attributes()]
    if id(dataset) not in outer.data:
        outer.data[id(dataset)] = (dataset, [items(), items()])
    sample, again = (each[outer.as_before] for each in outer.data[id(dataset)][1])
    if sample != again:  # it draws from a generator of its own
        return [n_rows, attributes()]
    return [n_rows, sample, attributes() if n_rows > SAMPLED_ITEMS else None]


def _object_parts(value: Any) -> list[Any]:
    """Take an object apart as pickle would. Open files and locks count by their type."""
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # each library refuses with an error of its own choice
        return [type(value), getattr(value, "__dict__", None)]
    if isinstance(reduced, str):
        return [reduced, getattr(value, "__wrapped__", None)]
    return [type(value), *(list(x) if isinstance(x, Iterator) else x for x in reduced[1:])]


def _name_parts(value: Any) -> list[Any]:
    """Describe a class or function by its name, and the values that a factory made it with."""
    members = [x for _, x in sorted(vars(value).items())] if isinstance(value, type) else [value]
    functions = [x for x in members if isinstance(x, types.FunctionType)]
    cells = [_content(cell) for function in functions for cell in function.__closure__ or ()]
    made_with = [x for x in cells if type(x) in _PLAIN or isinstance(x, type | tuple | np.number)]
    return [
        value.__name__,
        getattr(value, "__defaults__", None),
        [x for x in made_with if x is not value],
    ]


def _code_parts_of_2(code: types.CodeType) -> list[Any]:
    """List the instructions with their arguments, which leaves out docstrings and line numbers."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "NOP"]
    parts: list[Any] = [code.co_varnames]
    for step, after in itertools.pairwise([*steps, steps[-1]]):
        if {"__doc__", "__firstlineno__"}.isdisjoint(
            each.argval for each in (step, after) if each.opname == "STORE_NAME"
        ):
            parts += [
                step.opname,
                code.co_consts[step.arg]
                if step.opcode in dis.hasconst and step.arg is not None
                else step.argval,
            ]
    return parts


def _class_parts(cls: type, left_out: tuple[str, ...]) -> list[Any]:
    if is_installed(cls.__module__):
        return [first_home(cls), cls.__qualname__]
    parts: list[Any] = [cls.__name__, cls.__bases__]
    # A callback often counts, times or logs in variables outside itself.
    with_data = not hasattr(cls, "on_fit_setup")
    for name, member in sorted(vars(cls).items()):
        if name in left_out:
            continue
        if name.endswith("_") and is_own(type(member)):  # an estimator's view of its model
            continue
        if name == "set_predict_request" and not _predicts_with_options(cls):
            continue  # scikit-learn adds it for `return_std`, which format 1 did not have
        if isinstance(member, types.FunctionType):
            parts += [name, _function_parts(member, with_data)]
        elif not name.startswith(("__", "_abc_")) and (with_data or isinstance(member, _CODE)):
            parts += [name, member]
    return parts


def _predicts_with_options(cls: Any) -> bool:
    return not is_own(cls.predict) and len(keywords(cls.predict)[0]) > 2


def _function_parts(function: Any, with_data: bool) -> list[Any]:
    """Describe a function by its code, and by the variables that it reads from outside."""
    cells = (_content(cell) for cell in function.__closure__ or ())
    outside = [value for value in cells if with_data or isinstance(value, _CODE)]
    if is_installed(function.__globals__.get("__name__")):
        wrapped = getattr(function, "__wrapped__", None)
        return [first_home(function), function.__qualname__, wrapped or outside]
    steps = list(_instructions(function.__code__))
    read = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    read -= {step.argval for step in steps if step.opname == "STORE_GLOBAL"}
    attributes = sorted({s.argval for s in steps if s.opname in ("LOAD_ATTR", "LOAD_METHOD")})
    for name in sorted(read & function.__globals__.keys()):
        found = [function.__globals__[name]]
        for value in found:  # grows: `models.layers.Block` is reached through two modules
            if isinstance(value, types.ModuleType) and not is_installed(value.__name__):
                members = (vars(value)[each] for each in attributes if each in vars(value))
                found += [x for x in members if not any(x is seen for seen in found)]
        outside += [value for value in found if with_data or isinstance(value, _CODE)]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, outside]


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)
