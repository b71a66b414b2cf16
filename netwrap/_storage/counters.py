"""The attributes of a user's callback or optimizer that does not define a `state_dict`."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch.optim import Optimizer

from netwrap._model import attributes
from netwrap._model.combined import CombinedOptimizer
from netwrap._model.model import Model
from netwrap._storage.components import content_digest
from netwrap._storage.fingerprint import stock_attribute_names
from netwrap._utils.origins import is_from_netwrap
from netwrap._utils.params import named_parameters, with_prefix
from netwrap._utils.types import State

_SET_AT_BEGIN = "callbacks"  # the key in a model's `built` for what `on_train_begin` has set
_SIMPLE = (type(None), bool, int, float, str)
_IN_STATE_DICT = ("defaults", "state", "param_groups")  # of any optimizer


@contextlib.contextmanager
def beginning(model: Model, callback: object) -> Iterator[None]:
    """Note the numbers and text that a callback's `on_train_begin` sets.

    While they stay so, they are no state: it will set them again, to the new time of day or to
    say that it has prepared the new module.
    """
    before = dict(vars(callback))
    yield
    for name, candidate in model.callbacks.items():
        if candidate is not callback or not _lacks_state_dict(callback):
            continue
        by_callback = model.built.get(_SET_AT_BEGIN, {})
        values = dict(by_callback.get(name, {}))
        for key, value in vars(callback).items():
            is_new = key not in before or before[key] is not value
            if is_new and type(value) in _SIMPLE:
                values[key] = value
        # New dicts, as views of the model share the old ones.
        model.built = {**model.built, _SET_AT_BEGIN: {**by_callback, name: values}}


def of_callbacks(model: Model) -> State:
    """Describe, by callback, the attributes that training has changed."""
    return {
        name: _describe(callback, _changed_attributes(model, name), model)
        for name, callback in model.callbacks.items()
        if _lacks_state_dict(callback)
    }


def of_optimizer(optimizer: Optimizer, model: Model) -> State | None:
    """Describe what an optimizer keeps beside its settings and the state that torch stores."""
    if isinstance(optimizer, CombinedOptimizer):
        return {"parts": [of_optimizer(part, model) for part in optimizer.parts]}
    kind = type(optimizer)
    if kind.__module__.startswith("torch.") or kind.state_dict is not Optimizer.state_dict:
        return None
    known = {*_IN_STATE_DICT, *named_parameters(kind)}
    others = {key: value for key, value in vars(optimizer).items() if key not in known}
    return _describe(optimizer, others, model)


def restore(holder: object, stored: State | None, device: torch.device) -> list[str]:
    """Give back what was described. Name the objects for which `holder` has none to fill."""
    if isinstance(holder, CombinedOptimizer) and stored is not None:
        pairs = zip(holder.parts, stored["parts"], strict=True)
        return [name for part, of_part in pairs for name in restore(part, of_part, device)]
    if stored is None or stored["class"] != type(holder).__name__:
        return []
    return attributes.load_values(vars(holder), stored["values"], device)


def _changed_attributes(model: Model, name: str) -> State:
    callback = model.callbacks[name]
    given, parameters = model.config.given_callbacks.get(name, (callback, {}))
    first_values = {
        **vars(given),
        **parameters,
        **with_prefix(model.config.params, f"callbacks__{name}"),
        **model.built.get(_SET_AT_BEGIN, {}).get(name, {}),
    }
    stock_names = stock_attribute_names(type(callback))
    changed = {}
    for key, value in vars(callback).items():
        if key in stock_names and (key.startswith("_") or key.endswith("_")):
            continue  # the state of one of netwrap's base classes
        if key not in first_values or not _is_alike(value, first_values[key]):
            changed[key] = value
    return changed


def _describe(holder: object, values: Mapping[str, object], model: Model) -> State:
    """Describe attributes, without the parts of the model that they refer to."""
    shared: list[object] = [model.history, *model.history, *model.components.values()]
    for module in model.modules.values():
        shared += [*module.modules(), *module.parameters(), *module.buffers()]
    for optimizer in model.optimizers.values():
        shared += [optimizer.param_groups, *optimizer.param_groups]
    trees = attributes.describe_values(values, shared, model.runtime.device)
    return {"class": type(holder).__name__, "values": trees}


def _lacks_state_dict(callback: object) -> bool:
    """Tell a callback of the user's that inherits its `state_dict` from netwrap."""
    return not is_from_netwrap(type(callback)) and is_from_netwrap(getattr(callback, "state_dict"))  # noqa: B009


def _is_alike(one: object, other: object) -> bool:
    if one is other:
        return True
    return type(one) is type(other) and content_digest(one) == content_digest(other)
