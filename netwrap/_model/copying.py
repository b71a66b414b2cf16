"""Copies of the user's modules that share nothing with them."""

import copy
import inspect
import types
from typing import Any

import torch
from torch import nn


def copy_instance(instance: Any) -> Any:
    """Copy deeply, also what `deepcopy` refuses in a module or leaves tied to the original."""
    if not isinstance(instance, nn.Module):
        return copy.deepcopy(instance)
    memo: dict[int, Any] = {}
    for part in instance.modules():
        for value in (*vars(part).values(), *part.buffers(recurse=False)):
            if isinstance(value, nn.UninitializedBuffer):
                lazy: Any = type(value)
                memo[id(value)] = lazy(device=value.device, dtype=value.dtype)
            elif isinstance(value, torch.Tensor) and not value.is_leaf:  # as from weight_norm
                memo[id(value)] = value.detach().clone()
    with torch.no_grad():  # TorchScript would copy parameters into a graph
        twin = copy.deepcopy(instance, memo)
    for parameter, original in zip(twin.parameters(), instance.parameters(), strict=True):
        parameter.requires_grad = original.requires_grad
    for part in twin.modules():
        for table in (vars(part), *(v for v in vars(part).values() if isinstance(v, dict))):
            functions = {k: v for k, v in table.items() if isinstance(v, types.FunctionType)}
            table.update({key: _rebound(function, memo) for key, function in functions.items()})
    return twin


def _rebound(function: types.FunctionType, copies: dict[int, Any]) -> types.FunctionType:
    """Point a closure, such as `lambda x: self.layer(x)`, at the copies of what it captured."""
    cells = function.__closure__ or ()
    if not any(id(cell.cell_contents) in copies for cell in cells):
        return function
    closure = tuple(types.CellType(copies.get(id(c.cell_contents), c.cell_contents)) for c in cells)
    twin = types.FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__, closure
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def may_share_modules(recipe: Any, built: Any) -> bool:
    """Tell whether `built` may hold modules that existed before, such as a pretrained backbone."""
    if not isinstance(built, nn.Module):
        return False
    if not isinstance(recipe, type):
        return True
    constructor = recipe.__init__  # type: ignore[misc]
    if not inspect.isfunction(constructor):
        return False
    named = inspect.getclosurevars(constructor)
    reachable = (
        *named.globals.values(),
        *named.nonlocals.values(),
        *(constructor.__defaults__ or ()),
    )
    return any(isinstance(value, nn.Module) for value in reachable)
