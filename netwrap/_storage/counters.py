"""The attributes of a callback or optimizer of the user's that has no `state_dict` of its own."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from netwrap._model import attributes
from netwrap._model.model import Model
from netwrap._storage import contents
from netwrap._utils.exports import is_own
from netwrap._utils.params import named_parameters, with_prefix

State = dict[str, Any]

_BEGUN = "callbacks"  # the key in a model's `built` for what `on_train_begin` has set
_SIMPLE = (type(None), bool, int, float, str)
_OF_OPTIMIZERS = ("defaults", "state", "param_groups")


@contextlib.contextmanager
def beginning(model: Model, callback: Any) -> Iterator[None]:
    """Note the numbers and text that a callback's `on_train_begin` sets.

    While they stay so, they are no state: it will set them again, to the new time of day or to
    say that it has prepared the new module.
    """
    before = dict(vars(callback))
    yield
    for name, each in model.callbacks.items():
        if each is callback and _is_users(callback):
            begun = dict(model.built.get(_BEGUN, {}))
            simple = {key: x for key, x in vars(callback).items() if type(x) in _SIMPLE}
            new = {key: x for key, x in simple.items() if key not in before or before[key] is not x}
            begun[name] = begun.get(name, {}) | new
            model.built = model.built | {_BEGUN: begun}


def of_callbacks(model: Model) -> State:
    """Describe, by callback, the attributes that training has changed."""
    described = {}
    for name, callback in model.callbacks.items():
        if not _is_users(callback):
            continue
        spec, parameters = model.config.given_callbacks.get(name, (callback, {}))
        first = {
            **vars(spec),
            **parameters,
            **with_prefix(model.config.params, f"callbacks__{name}"),
            **model.built.get(_BEGUN, {}).get(name, {}),
        }
        inherited = _inherited_names(callback)
        changed = {
            key: value
            for key, value in vars(callback).items()
            if key not in inherited and (key not in first or not _is_alike(value, first[key]))
        }
        described[name] = _describe(callback, changed, model)
    return described


def of_optimizer(optimizer: Optimizer, model: Model) -> State | None:
    """Describe what an optimizer keeps beside its settings and torch's own state."""
    kind = type(optimizer)
    if kind.__module__.startswith("torch.") or kind.state_dict is not Optimizer.state_dict:
        return None
    known = {*_OF_OPTIMIZERS, *named_parameters(kind)}
    own = {key: value for key, value in vars(optimizer).items() if key not in known}
    return _describe(optimizer, own, model)


def restore(holder: Any, stored: State | None, device: torch.device) -> list[str]:
    """Give back what was described. Name the objects for which `holder` has none to fill."""
    if stored is None or stored["class"] != type(holder).__name__:
        return []
    return attributes.load_values(vars(holder), stored["values"], device)


def _describe(holder: Any, values: Mapping[str, Any], model: Model) -> State:
    """Describe attributes, without the parts of the model that they refer to."""
    layers = [layer for module in model.modules.values() for layer in module.modules()]
    shared = [model.history, *model.history, *model.components.values(), *layers]
    for optimizer in model.optimizers.values():
        shared += [optimizer.param_groups, *optimizer.param_groups]
    for module in model.modules.values():
        shared += [*module.parameters(), *module.buffers()]
    trees = attributes.describe_values(values, shared, model.runtime.device)
    return {"class": type(holder).__name__, "values": trees}


def _is_users(callback: Any) -> bool:
    return not is_own(type(callback)) and is_own(callback.state_dict)


def _inherited_names(callback: Any) -> set[str]:
    """Name the attributes in which netwrap's own base classes keep their state."""
    bases = (base for base in type(callback).__mro__ if is_own(base))
    methods = (x for base in bases for x in vars(base).values() if inspect.isfunction(x))
    names = (name for method in methods for name in method.__code__.co_names)
    return {name for name in names if name.startswith("_") or name.endswith("_")}


def _is_alike(one: Any, other: Any) -> bool:
    if one is other:
        return True
    return type(one) is type(other) and contents.digest(one) == contents.digest(other)
