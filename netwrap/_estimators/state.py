"""A model as the dict that is stored (format 1), and back. docs/saving.md lists its entries."""

import dataclasses
import os
import reprlib
from typing import Any

import numpy as np
from torch import nn

from netwrap._data.schema import Schema
from netwrap._estimators import building
from netwrap._estimators.fitting import configure
from netwrap._history.history import History
from netwrap._model.model import Model, Progress
from netwrap._model.seeds import preserved_generators
from netwrap._storage import file
from netwrap._utils.nested import leaves

_ENTRIES = (
    *("task", "schema", "features", "dtype", "layers", "components"),
    *("optimizers", "callbacks", "progress", "history"),
)
FEATURES = ("n_features_in_", "feature_names_in_")
_PLAIN = int | float | str | np.number
_NOT_ARCHITECTURE = ("Dropout", "Identity", "Sequential", "Module", "Parameter")


def collect(net: Any, model: Model) -> dict[str, Any]:
    """Describe a fitted estimator."""
    stateful = {k: part for k, part in model.components.items() if hasattr(part, "state_dict")}
    return {
        "task": {"kind": type(model.task).__name__, "state": dict(vars(model.task))},
        "schema": dataclasses.asdict(model.schema),
        "features": {name: getattr(net, name) for name in FEATURES if hasattr(net, name)},
        "dtype": str(model.runtime.dtype),
        "layers": _layers(model),
        "components": {name: part.state_dict() for name, part in stateful.items()},
        "optimizers": {
            name: {
                "kind": type(optimizer).__name__,
                "settings": _plain_settings(model.params, name),
                "groups": _groups(model, name),
                "state": optimizer.state_dict(),
            }
            for name, optimizer in model.optimizers.items()
        },
        "callbacks": {name: callback.state_dict() for name, callback in model.callbacks.items()},
        "progress": dataclasses.asdict(model.progress),
        "history": list(model.history),
    }


def load(net: Any, path: str | os.PathLike[str]) -> None:
    """Fill `net` from a file; on any error it stays as it was."""
    state = file.read(path)
    if missing := [name for name in _ENTRIES if name not in state]:
        raise ValueError(f"{path} is damaged: it lacks the entries {missing}.")
    twin = net._twin()
    twin._forget()
    params, runtime, reader = configure(twin)
    task = twin._new_task(None)
    if type(task).__name__ != state["task"]["kind"]:
        raise _mismatch(
            path, f"it holds a {state['task']['kind']} model, unlike {type(net).__name__}"
        )
    vars(task).update(state["task"]["state"])
    with preserved_generators(runtime.device):
        model = building.build_model(
            twin, params, runtime, reader, Schema(**state["schema"]), task, 0
        )
        model.callbacks = building.build_callbacks(params)
        restore(model, state, path)
    vars(twin).update(state["features"])
    twin._attach(model)
    vars(net).clear()
    vars(net).update(vars(twin))


def restore(model: Model, state: dict[str, Any], path: Any) -> None:
    """Put a stored state into a model built for the same data."""
    if state["dtype"] != str(model.runtime.dtype):
        raise _mismatch(path, f"its weights are {state['dtype']}; set precision to match")
    for name in state["layers"].keys() | _layers(model).keys():
        stored, built = state["layers"].get(name), _layers(model).get(name)
        if (stored or []) != (built or []):
            raise _mismatch(path, f"its {name} has the layers {stored}, but this one has {built}")
    for name, part in model.components.items():
        if hasattr(part, "load_state_dict"):
            try:
                part.load_state_dict(state["components"].get(name, {}))
            except RuntimeError as error:
                raise _mismatch(path, f"{name} differs. {error}") from error
    if not model.optimizers:
        building.add_optimizers(model)
    _restore_optimizers(model, state["optimizers"], path)
    for name, callback in model.callbacks.items():
        if name in state["callbacks"]:
            callback.load_state_dict(state["callbacks"][name])
    vars(model.task).update(state["task"]["state"])
    model.progress = Progress(**state["progress"])
    model.history[:] = History(state["history"])


def _restore_optimizers(model: Model, stored: dict[str, Any], path: Any) -> None:
    kinds = {name: type(optimizer).__name__ for name, optimizer in model.optimizers.items()}
    stored_kinds = {name: entry["kind"] for name, entry in stored.items()}
    if kinds != stored_kinds:
        raise _mismatch(path, f"it was trained with {stored_kinds}, but this net has {kinds}")
    for name, optimizer in model.optimizers.items():
        # torch goes by position, and would hand one parameter the moments of another.
        if stored[name]["groups"] != _groups(model, name):
            groups = reprlib.repr(stored[name]["groups"])
            raise _mismatch(path, f"the parameters or param_groups of its {name} differ: {groups}")
        optimizer.load_state_dict(stored[name]["state"])
        # As in a continued fit, a setting that this estimator gives otherwise takes over.
        now = building.optimizer_settings(model.params, name)
        before = {
            key: stored[name]["settings"].get(key) for key in _plain_settings(model.params, name)
        }
        building.retune(model, name, now | before, model.params)


def _plain_settings(params: dict[str, Any], name: str) -> dict[str, Any]:
    settings = building.optimizer_settings(params, name)
    return {k: v for k, v in settings.items() if all(isinstance(x, _PLAIN) for x in leaves(v))}


def _groups(model: Model, optimizer: str) -> list[list[str]]:
    """Name the parameters in each of an optimizer's groups."""
    names = {
        parameter: f"{component}.{name}"
        for component, module in model.modules.items()
        for name, parameter in module.named_parameters()
    }
    groups = model.optimizers[optimizer].param_groups
    return [[names.get(parameter, "") for parameter in group["params"]] for group in groups]


def _layers(model: Model) -> dict[str, list[str]]:
    """Name torch's own layers: weights of equal shapes do not show a changed activation."""

    def names(module: nn.Module) -> list[str]:
        kinds = [type(part) for part in module.modules()]
        own = [
            k.__name__.removeprefix("Lazy") for k in kinds if k.__module__.startswith("torch.nn.")
        ]
        return [name for name in own if not name.startswith(_NOT_ARCHITECTURE)]

    return {name: names(module) for name, module in model.modules.items() if name != "criterion"}


def _mismatch(path: Any, reason: str) -> ValueError:
    return ValueError(f"{path} was saved for another architecture: {reason}.")
