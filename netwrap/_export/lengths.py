"""Letting `len(x)` mean `x.shape[0]`. In a trace, Python's `len` would fix the number of rows.

The layers get copies of their functions, which look up names in copies of their files' globals.
So the user's classes and files stay as they are, for other threads too.
"""

import inspect
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

Namespaces = dict[int, dict[str, Any]]  # the copies of globals, by the originals' ids


def use_symbolic_len(module: nn.Module) -> None:
    """Replace `len` in the layers' methods and functions, and in the functions of their files."""
    namespaces: Namespaces = {}
    for layer in module.modules():
        if isinstance(layer, torch.jit.ScriptModule):
            continue
        attributes = vars(layer)
        for name, value in attributes.items():
            if isinstance(value, FunctionType):
                attributes[name] = _copy(value, namespaces)
        for name in _users_names(type(layer)) - attributes.keys():
            method = inspect.getattr_static(layer, name)
            if isinstance(method, staticmethod) and isinstance(method.__func__, FunctionType):
                attributes[name] = _copy(method.__func__, namespaces)
            elif isinstance(method, FunctionType):
                attributes[name] = MethodType(_copy(method, namespaces), layer)


def _users_names(cls: type) -> set[str]:
    """List what the classes of a layer define, but for torch's and for special methods."""
    bases = [base for base in cls.__mro__ if not base.__module__.startswith("torch.")]
    return {name for base in bases for name in vars(base) if not name.startswith("__")}


def _copy(function: FunctionType, namespaces: Namespaces) -> FunctionType:
    wrapped = getattr(function, "__wrapped__", None)
    cells = list(function.__closure__ or ())
    if isinstance(wrapped, FunctionType):  # a decorator holds it in a cell
        inner = CellType(_copy(wrapped, namespaces))
        cells = [inner if _holds(cell, wrapped) else cell for cell in cells]
    names = _namespace(function.__globals__, namespaces)
    twin = FunctionType(function.__code__, names, None, function.__defaults__, tuple(cells))
    twin.__kwdefaults__ = function.__kwdefaults__
    vars(twin).update(vars(function))
    return twin


def _holds(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # the cell is empty
        return False


def _namespace(names: dict[str, Any], namespaces: Namespaces) -> dict[str, Any]:
    if names.get("__name__", "").startswith("torch."):
        return names
    if id(names) not in namespaces:
        copied = {"len": _symbolic_len, **names}
        namespaces[id(names)] = copied
        for name, value in copied.items():
            if isinstance(value, FunctionType) and _file_of(value) is names:
                copied[name] = _copy(value, namespaces)
    return namespaces[id(names)]


def _file_of(function: FunctionType) -> dict[str, Any] | None:
    return getattr(inspect.unwrap(function), "__globals__", None)


def _symbolic_len(value: Any) -> Any:
    if torch.is_tensor(value) and value.ndim:
        return value.shape[0]
    return len(value)
