"""The classes and functions that stored data may name. A name is only ever looked up here."""

import collections
import copyreg
import functools
import inspect
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

new: Any = vars(copyreg)["__newobj__"]  # makes an instance without running its `__init__`

_FUNCTIONS = """celu elu gelu hardswish hardtanh leaky_relu log_softmax mish relu relu6 selu sigmoid
    silu softmax softplus tanh binary_cross_entropy binary_cross_entropy_with_logits cross_entropy
    kl_div""".split()  # noqa: SIM905
_OWN: dict[str, Any] = {}


def tensor(
    data: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...], has_grad: bool, is_parameter: bool
) -> torch.Tensor:
    """Make a tensor from its bytes."""
    flat = torch.from_numpy(data.copy()).view(dtype) if data.size else torch.empty(0, dtype=dtype)
    made = flat.reshape(shape)
    return nn.Parameter(made, has_grad) if is_parameter else made.requires_grad_(has_grad)


# Only these are called while data is decoded. None takes more memory than its arguments hold.
MAKERS: dict[str, Any] = {
    maker.__name__: maker
    for maker in (
        *(new, tensor, dict, list, set, frozenset, complex, slice, Path, functools.partial),
        *(collections.OrderedDict, collections.defaultdict, collections.deque),
        *(torch.device, torch.Size, nn.UninitializedParameter, nn.UninitializedBuffer),
    )
}


def register(objects: dict[str, Any]) -> None:
    """Make netwrap's own objects known, which are defined in the layers above."""
    _OWN.update({f"netwrap.{name}": value for name, value in objects.items()})
    _names.cache_clear()


def name_of(value: Any) -> str | None:
    """Return the name under which `value` is stored, if it is known."""
    is_sklearns = isinstance(value, type) and value.__module__.startswith("sklearn.")
    return _names(is_sklearns).get(id(value))


def find(name: str) -> Any:
    """Return the known object of this name."""
    for table in (_OWN, _table(name.startswith("sklearn."))):
        if name in table:
            return table[name]
    raise ValueError(f"{name[:80]!r} is not among the objects that netwrap builds from a file")


@functools.cache
def _names(is_sklearns: bool) -> dict[int, str]:
    return {id(value): name for name, value in (_table(is_sklearns) | _OWN).items()}


@functools.cache
def _table(is_sklearns: bool) -> dict[str, Any]:
    if is_sklearns:
        from sklearn import model_selection  # slow to import

        classes = (item for item in vars(model_selection).items() if inspect.isclass(item[1]))
        return _under(model_selection, (name for name, x in classes if hasattr(x, "get_n_splits")))
    schedulers = torch.optim.lr_scheduler
    return {
        **MAKERS,
        **_under(nn, _subclasses(nn, nn.Module) - {"DataParallel"}),
        **_under(torch.optim, _subclasses(torch.optim, torch.optim.Optimizer)),
        **_under(schedulers, _subclasses(schedulers, schedulers.LRScheduler)),
        **_under(functional, [*_FUNCTIONS, *(x for x in vars(functional) if x.endswith("_loss"))]),
        **_under(torch, ("relu", "sigmoid", "tanh")),
        **{str(x): x for x in vars(torch).values() if type(x) is torch.dtype},
    }


def _subclasses(module: ModuleType, base: type) -> set[str]:
    classes = {name: x for name, x in vars(module).items() if inspect.isclass(x)}
    return {name for name, x in classes.items() if issubclass(x, base) and name[0] != "_"}


def _under(module: ModuleType, names: Iterable[str]) -> dict[str, Any]:
    return {f"{module.__name__}.{name}": vars(module)[name] for name in sorted(names)}
