"""Copies of the user's modules and callbacks, whose training leaves the originals untouched."""

import collections
import copy
import functools
import gc
import types
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Dataset

from netwrap._utils.origins import is_installed

_T = TypeVar("_T")

# The objects of these packages are data, and can be copied. Another library's may stand for
# something outside the process, such as a connection.
_DATA_PACKAGES = {
    *("builtins", "abc", "argparse", "array", "collections", "enum", "functools", "itertools"),
    *("random", "_random", "types", "typing"),
    *("netwrap", "numpy", "pandas", "polars", "scipy", "sklearn", "torch"),
}
_DATA_BASES = (nn.Module, Dataset, Optimizer, LRScheduler)  # whichever library derives from them
_METRIC_METHODS = ("reset", "update", "compute")

_SCALARS = {int, float, bool, str, type(None)}
_TABLES = {dict, set, collections.OrderedDict}
# `reachable` lists these, but does not look inside.
_OPAQUE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, torch.Tensor)
# A tensor's private tables of hooks, which no copy takes along, and how to add to each.
_HOOKS = {
    "_backward_hooks": torch.Tensor.register_hook,
    "_post_accumulate_grad_hooks": torch.Tensor.register_post_accumulate_grad_hook,
}

Hooks = list[tuple[str, Callable[..., object]]]  # each after the name of its table
TensorHooks = tuple[torch.Tensor, Hooks]
_Memo = dict[int, Any]  # `deepcopy`'s: the copies, by the ids of their originals


def copy_instance(
    value: _T,
    shared: Iterable[object] = (),
    *,
    to_cpu: bool = False,
    memo: _Memo | None = None,
) -> _T:
    """Copy deeply, also what `deepcopy` refuses, drops or leaves tied to the original.

    The `shared` objects are not copied. With `to_cpu`, the copy takes no memory on a device, and
    shares the tensors on the CPU. `memo` is that of a `deepcopy` in progress.
    """
    if memo is None:
        memo = {}
    for each in shared:
        memo[id(each)] = each
    parts = reachable(value, lambda part: id(part) not in memo)
    parts = [part for part in parts if id(part) not in memo]
    tensors = [part for part in parts if isinstance(part, torch.Tensor)]
    hooked = hooked_tensors(tensors)
    closures = _closures_over(parts, hooked)

    # `deepcopy` takes what it finds in the memo, so the special cases go there first.
    for tensor in tensors:
        special = _special_copy(tensor, to_cpu)
        if special is not None:
            memo[id(tensor)] = special
    for function in closures:
        memo[id(function)] = _with_empty_cells(function)

    with torch.no_grad():  # TorchScript would copy parameters into a graph
        result = copy.deepcopy(value, memo)

    for function in closures:
        _fill_closure(function, memo)
    for part in parts:
        if isinstance(part, torch.jit.ScriptModule) and id(part) in memo:
            _copy_requires_grad(part, memo[id(part)])
    if not to_cpu:  # such a copy is only pickled, which takes no hooks along
        for tensor, hooks in hooked:
            if id(tensor) in memo:
                register_hooks(memo[id(tensor)], copy.deepcopy(hooks, memo))
    return result


def _special_copy(tensor: torch.Tensor, to_cpu: bool) -> torch.Tensor | None:
    """Return what stands for `tensor` in a copy; `None` where `deepcopy` does it right."""
    if isinstance(tensor, nn.UninitializedBuffer):
        kind: Callable[..., torch.Tensor] = type(tensor)
        return kind(device=tensor.device, dtype=tensor.dtype)
    # `deepcopy` refuses a tensor that is no leaf, such as the weight that weight_norm computes.
    if not tensor.is_leaf or (to_cpu and not tensor.is_cpu):
        copied = tensor.detach().to("cpu" if to_cpu else tensor.device, copy=True)
        if isinstance(tensor, nn.Parameter):
            copied = nn.Parameter(copied, requires_grad=False)
        return copied.requires_grad_(tensor.requires_grad and tensor.is_leaf)
    return tensor if to_cpu else None


def _copy_requires_grad(original: nn.Module, copied: nn.Module) -> None:
    """TorchScript's copy under `no_grad` has only frozen parameters."""
    for new, old in zip(copied.parameters(), original.parameters(), strict=True):
        new.requires_grad = old.requires_grad


# Closures. `deepcopy` shares functions, so a `lambda x: self.layer(x)` in a copied module would go
# on calling the original's layer.


def _closures_over(parts: list[object], hooked: list[TensorHooks]) -> list[types.FunctionType]:
    """Find the functions and hooks that have captured a module or a tensor among `parts`."""
    copied_ids = {id(part) for part in parts if isinstance(part, nn.Module | torch.Tensor)}
    candidates = list(parts)
    for _, hooks in hooked:
        candidates += [hook for _, hook in hooks]
    functions = [each for each in candidates if isinstance(each, types.FunctionType)]
    return [each for each in functions if not copied_ids.isdisjoint(map(id, _captured(each)))]


def _captured(function: types.FunctionType) -> list[object]:
    """List the values in a function's cells, then its defaults."""
    values = []
    for cell in function.__closure__ or ():
        contents = gc.get_referents(cell)  # `cell_contents` raises for an empty cell
        values.append(contents[0] if contents else None)
    return [*values, *(function.__defaults__ or ())]


def _with_empty_cells(function: types.FunctionType) -> types.FunctionType:
    cells = tuple(types.CellType() for _ in function.__closure__ or ())
    return types.FunctionType(
        function.__code__, function.__globals__, function.__name__, None, cells
    )


def _fill_closure(function: types.FunctionType, memo: _Memo) -> None:
    """Give a function's copy the copies of what the function has captured."""
    copied = memo[id(function)]
    values = [memo.get(id(value), value) for value in _captured(function)]
    for cell in copied.__closure__ or ():
        cell.cell_contents = values.pop(0)
    copied.__defaults__ = tuple(values) if values else None
    copied.__kwdefaults__ = function.__kwdefaults__


# Data, and what stands for something outside


def copy_callback(value: _T) -> _T:
    """Copy data, tensors, modules and metrics; share what stands for something outside."""
    return copy_instance(value, outside_objects(value))


def outside_objects(value: object) -> list[object]:
    """Find what `value` holds of studies, runs, connections, files and their like."""
    parts = reachable(value, lambda part: not isinstance(part, nn.Module))
    return [part for part in parts if part is not value and not is_data(part)]


def is_data(value: object) -> bool:
    """Tell data from an object of another library, which may stand for something outside."""
    kind: type = type(value)
    return _is_data_type(kind)


@functools.lru_cache(maxsize=1024)
def _is_data_type(kind: type) -> bool:
    if hasattr(kind, "__sklearn_clone__") or issubclass(kind, _DATA_BASES):
        return True
    if all(hasattr(kind, method) for method in _METRIC_METHODS):
        return True
    if hasattr(kind, "close"):
        return False
    # The user's classes are data too, unless they derive from another library's.
    modules = {str(base.__module__) for base in kind.__mro__}
    others = [module for module in modules if module.partition(".")[0] not in _DATA_PACKAGES]
    return not any(map(is_installed, others))


def reachable(root: object, enters: Callable[[object], bool]) -> list[object]:
    """List `root` and what it holds at any depth, without looking into code or outside objects.

    Below the root, it looks only into the objects for which `enters` is true.
    """
    found = [root]
    seen = {id(root)}
    for part in found:  # which grows on the way
        if isinstance(part, _OPAQUE):
            continue
        if part is not root and not (is_data(part) and enters(part)):
            continue
        for held in gc.get_referents(part):
            kind = type(held)
            # For speed: most of what a layer holds is scalars and empty tables of hooks.
            if kind in _SCALARS or (kind in _TABLES and not held):
                continue
            if id(held) not in seen:
                seen.add(id(held))
                found.append(held)
    return found


# Gradient hooks


def hooks_of(tensor: torch.Tensor) -> Hooks:
    """List a tensor's gradient hooks, each after the name of its table."""
    hooks: Hooks = []
    for name in _HOOKS:
        table = getattr(tensor, name, None)
        if table:
            hooks += [(name, hook) for hook in table.values()]
    return hooks


def hooked_tensors(tensors: Iterable[torch.Tensor]) -> list[TensorHooks]:
    """Pair the leaves that have gradient hooks with these."""
    pairs = [(tensor, hooks_of(tensor)) for tensor in tensors if tensor.is_leaf]
    return [(tensor, hooks) for tensor, hooks in pairs if hooks]


def register_hooks(tensor: torch.Tensor, hooks: Hooks) -> None:
    """Give a copy the hooks of its original, unless another holder of it has done so."""
    if hooks_of(tensor):
        return
    requires_grad = tensor.requires_grad
    tensor.requires_grad = True  # torch refuses a hook on a frozen weight, which may thaw later
    for name, hook in hooks:
        register = _HOOKS[name]
        register(tensor, hook)
    tensor.requires_grad = requires_grad
