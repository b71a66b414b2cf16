"""Copies of the user's objects that train and count by themselves."""

import collections
import copy
import functools
import gc
import types
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Dataset

from netwrap._utils.exports import is_installed

_T = TypeVar("_T")

# The objects of these packages are data. Another library's may stand for something outside.
_DATA = {
    *("builtins", "abc", "argparse", "array", "collections", "enum", "functools", "itertools"),
    *("random", "_random", "types", "typing"),
    *("netwrap", "numpy", "pandas", "polars", "scipy", "sklearn", "torch"),
}
_DATA_BASES = (nn.Module, Dataset, Optimizer, LRScheduler)  # whichever library derives from them
_PLAIN, _TABLES = {int, float, bool, str, type(None)}, {dict, set, collections.OrderedDict}
_OPAQUE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, torch.Tensor)
# A tensor's private tables of hooks, which no copy takes along, and how to add to each.
_HOOKS = {
    "_backward_hooks": torch.Tensor.register_hook,
    "_post_accumulate_grad_hooks": torch.Tensor.register_post_accumulate_grad_hook,
}


# A tensor, and its hooks by the name of their table.
TensorHooks = tuple[torch.Tensor, list[tuple[str, Any]]]


def copy_instance(
    value: _T,
    shared: Iterable[object] = (),
    *,
    to_cpu: bool = False,
    memo: dict[int, Any] | None = None,
) -> _T:
    """Copy deeply, also what `deepcopy` refuses, drops or leaves tied to the original.

    With `to_cpu`, the copy takes no memory on a device, and shares the tensors on the CPU.
    `memo` is that of a `deepcopy` in progress.
    """
    memo = {} if memo is None else memo
    memo.update({id(each): each for each in shared})
    parts = reachable(value, lambda part: id(part) not in memo)
    parts = [part for part in parts if id(part) not in memo]
    owned = {id(part) for part in parts if isinstance(part, nn.Module | torch.Tensor)}
    tensors = [part for part in parts if isinstance(part, torch.Tensor)]
    hooked = hooked_tensors(tensors)
    for tensor in tensors:
        if isinstance(tensor, nn.UninitializedBuffer):
            memo[id(tensor)] = cast(Any, type(tensor))(device=tensor.device, dtype=tensor.dtype)
        elif not tensor.is_leaf or (to_cpu and not tensor.is_cpu):  # as from weight_norm
            twin = tensor.detach().to("cpu" if to_cpu else tensor.device, copy=True)
            twin = nn.Parameter(twin, False) if isinstance(tensor, nn.Parameter) else twin
            memo[id(tensor)] = twin.requires_grad_(tensor.requires_grad and tensor.is_leaf)
        elif to_cpu:
            memo[id(tensor)] = tensor
    candidates = (*parts, *(hook for _, hooks in hooked for _, hook in hooks))
    functions = [f for f in candidates if isinstance(f, types.FunctionType)]
    functions = [f for f in functions if not owned.isdisjoint(map(id, _captured(f)))]
    for f in functions:  # such as `lambda x: self.layer(x)`; its cells are filled below
        cells = tuple(types.CellType() for _ in f.__closure__ or ())
        memo[id(f)] = types.FunctionType(f.__code__, f.__globals__, f.__name__, None, cells)
    with torch.no_grad():  # TorchScript would copy parameters into a graph
        result = copy.deepcopy(value, memo)
    for f in functions:
        values, twin = [memo.get(id(each), each) for each in _captured(f)], memo[id(f)]
        for cell in twin.__closure__ or ():
            cell.cell_contents = values.pop(0)
        twin.__defaults__, twin.__kwdefaults__ = tuple(values) or None, f.__kwdefaults__
    for part in parts:
        if isinstance(part, torch.jit.ScriptModule) and id(part) in memo:
            for new, old in zip(memo[id(part)].parameters(), part.parameters(), strict=True):
                new.requires_grad = old.requires_grad
    if not to_cpu:  # such a copy is only pickled, which takes no hooks along
        for tensor, hooks in hooked:
            if id(tensor) in memo:
                register_hooks(memo[id(tensor)], copy.deepcopy(hooks, memo))
    return result


def copy_callback(value: _T) -> _T:
    """Copy data, tensors, modules and metrics; share what stands for something outside."""
    return copy_instance(value, outside_objects(value))


def outside_objects(value: object) -> list[object]:
    """Find what `value` holds of studies, runs, connections, files and their like."""
    parts = reachable(value, lambda part: not isinstance(part, nn.Module))
    return [part for part in parts if part is not value and not is_data(part)]


def is_data(value: object) -> bool:
    """Tell data from an object of another library, which may stand for something outside."""
    return _is_data_type(cast(Any, type(value)))


@functools.lru_cache(maxsize=1024)
def _is_data_type(kind: type) -> bool:
    if hasattr(kind, "__sklearn_clone__") or issubclass(kind, _DATA_BASES):
        return True
    if all(hasattr(kind, method) for method in ("reset", "update", "compute")):  # a metric
        return True
    homes = {str(base.__module__) for base in kind.__mro__}
    foreign = (home for home in homes if home.partition(".")[0] not in _DATA)
    return not hasattr(kind, "close") and not any(map(is_installed, foreign))


def reachable(root: object, enters: Callable[[Any], bool]) -> list[Any]:
    """List `root` and what it holds at any depth, without looking into code or outside objects."""
    found, seen = [root], {id(root)}
    for part in found:
        if not isinstance(part, _OPAQUE) and (part is root or (is_data(part) and enters(part))):
            for held in gc.get_referents(part):
                kind = type(held)
                if kind in _PLAIN or (kind in _TABLES and not held):  # most of what a layer holds
                    continue
                if id(held) not in seen:
                    seen.add(id(held))
                    found.append(held)
    return found


def hooks_of(tensor: torch.Tensor) -> list[tuple[str, Any]]:
    """List a tensor's gradient hooks, each after the name of its table."""
    tables = {name: getattr(tensor, name, None) or {} for name in _HOOKS}
    return [(name, hook) for name, table in tables.items() for hook in table.values()]


def hooked_tensors(tensors: Iterable[torch.Tensor]) -> list[TensorHooks]:
    """Pair the leaves that have gradient hooks with these."""
    return [(x, hooks) for x in tensors if x.is_leaf and (hooks := hooks_of(x))]


def register_hooks(tensor: torch.Tensor, hooks: list[tuple[str, Any]]) -> None:
    """Give a copy the hooks of its original, unless another holder of it has done so."""
    if hooks_of(tensor):
        return
    requires_grad = tensor.requires_grad
    tensor.requires_grad = True  # torch refuses a hook on a frozen weight, which may thaw later
    for name, hook in hooks:
        _HOOKS[name](tensor, hook)
    tensor.requires_grad = requires_grad


def _captured(function: types.FunctionType) -> list[Any]:
    """List the values in a function's cells, then its defaults."""
    cells = ((*gc.get_referents(cell), None)[0] for cell in function.__closure__ or ())
    return [*cells, *(function.__defaults__ or ())]
