"""Which fits can train in a pack, which can share one, and how many."""

import enum
import functools
import math
import re
import types
from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from netwrap._data.inputs import Arrays
from netwrap._data.rows import Rows, is_dataset
from netwrap._estimators.base import BaseNet
from netwrap._estimators.reporting import reporting_callbacks
from netwrap._model.config import same_value
from netwrap._model.copying import hooks_of
from netwrap._model.parameters import describe_parameter
from netwrap._model.update import has_step_hooks
from netwrap._packs.differences import is_number
from netwrap._packs.fits import Unpackable
from netwrap._training.callback import build_callbacks
from netwrap._training.loop import Trainer
from netwrap._utils.params import stock_defaults
from netwrap._utils.types import Params
from netwrap.callbacks import EarlyStopping, LRScheduler

# A CPU gains from a pack only while one step's tensors stay in its cache.
_CACHE_BYTES = 12 * 2**20
# Below this size a pack's own overhead is more than it saves.
FEWEST_MEMBERS = 3
_LOSS_SETTINGS = (
    "out_features",
    "output",
    "one_vs_rest",
    "multilabel",
    "exclusive",
    "reshaped",
    "levels",
    "gives_variance",
    "axis",
)
_IS_DATASET = "X is a dataset, which is read afresh each epoch"
_REGISTERED = ("_parameters", "_buffers", "_modules", "training")
_GLOBAL_HOOKS = [v for k, v in vars(nn.modules.module).items() if re.match("_global.*ward.*s$", k)]
_OWN: dict[str, Any] = {"recurse": False, "remove_duplicate": False}
_PLAIN = (Number, str, bytes, slice, range, enum.Enum, torch.dtype, torch.device, np.bool_)


def is_net(estimator: Any) -> bool:
    """Tell whether `estimator` is a netwrap estimator with netwrap's own `fit`."""
    return isinstance(estimator, BaseNet) and type(estimator).fit is BaseNet.fit


def obstacle(net: BaseNet) -> str | None:
    """Return what in its class or its parameters keeps `net` out of packs."""
    params = net.get_params()
    config = net._config(params)
    if config.overridden:
        return f"{min(config.overridden)} is overridden"
    for name, recipe in config.recipes.items():
        if recipe.spec is not None and name not in ("module", "criterion"):
            return f"the net has a {name}"
    if isinstance(params["criterion"], str | dict):
        return "the module computes the loss, or has a criterion per head"
    if "mixed" in str(params["precision"]):
        return f"precision={params['precision']!r}"
    if reporting_callbacks(net):
        return "verbose prints each fit's epochs"
    if setting := _unpackable_setting(type(net), params):
        return setting
    for callback in build_callbacks(params).values():
        if type(callback) not in (EarlyStopping, LRScheduler) and not _wants_pack(callback):
            return f"the callback {type(callback).__name__} needs fits of its own"
    return None


def _unpackable_setting(estimator_type: type, params: Params) -> str | None:
    """Name a parameter that is set, and of which the table does not say that it packs."""
    defaults = stock_defaults(estimator_type)
    for name, value in params.items():
        if describe_parameter(estimator_type, name).packs:
            continue
        if name not in defaults:
            return f"{name} is set"
        if not same_value(value, defaults[name]):
            return f"{name} is set" if defaults[name] is None else f"{name}={value!r}"
    return None


def data_obstacle(data: Mapping[str, Any]) -> str:
    """Return what among the arguments of `fit` keeps it out of packs."""
    X = data["X"].data if isinstance(data["X"], Rows) else data["X"]
    return _IS_DATASET if is_dataset(X) or isinstance(X, DataLoader) else ""


def _wants_pack(callback: object) -> bool:
    """Tell whether one of netwrap's own callbacks compares fits epoch by epoch."""
    return bool(vars(type(callback)).get("_wants_pack"))


def is_start_of_longer_fit(net: BaseNet) -> bool:
    """Tell whether the same net with more `max_epochs` trains its first epochs just as `net`."""
    callbacks = build_callbacks(net.get_params()).values()
    return (
        type(net.max_epochs) is int
        and net.max_epochs > 0
        and net.random_state is not None
        and not any(each.depends_on_max_epochs for each in callbacks)
    )


def kinds(trainer: Trainer) -> tuple[Any, Any]:
    """Describe the step that a prepared fit takes, roughly and exactly.

    Equal steps can be taken together. Those that are roughly equal differ in numbers that the
    module holds or in the width of the input, and a pack finds out whether that matters.
    """
    model, source, updater = (
        trainer.model,
        trainer.fit.source,
        trainer.stepper.updaters["optimizer"],
    )
    module, task = model.components["module"], vars(model.task)
    if not isinstance(source.inputs, Arrays):
        raise Unpackable(_IS_DATASET)
    if updater.needs_closure:
        raise Unpackable(
            f"{type(updater.optimizer).__name__} evaluates the loss several times a step"
        )
    if not type(updater.optimizer).__module__.startswith("torch.optim."):
        raise Unpackable(
            f"the optimizer {type(updater.optimizer).__name__} is not one of torch's own"
        )
    if has_step_hooks(updater.optimizer):
        raise Unpackable("the optimizer has step hooks")
    if {id(p) for p in module.parameters() if p.requires_grad} - set(map(id, updater.parameters())):
        raise Unpackable("the optimizer leaves out some parameters")
    if any(isinstance(part, nn.RNNBase) for part in module.modules()):
        raise Unpackable("the module has a recurrent layer")  # which `describe` says less clearly
    if any(isinstance(part, nn.MultiheadAttention) for part in module.modules()):
        raise Unpackable("the module has an attention layer")  # found before a pack is spoilt
    if any(p.dtype != model.runtime.dtype for p in module.parameters()):
        raise Unpackable("a parameter has a dtype of its own")
    if any(map(hooks_of, module.parameters())) or any(_GLOBAL_HOOKS):
        raise Unpackable("there is a hook on a parameter, or on all modules")
    criterion = model.loss.criterion
    if isinstance(criterion, nn.Module) and list(criterion.parameters()):
        raise Unpackable("the criterion has parameters")
    common = (
        model.config.estimator_type,
        type(updater.optimizer),
        model.runtime,
        trainer.fit.batching.size,
        source.weight is None,
        # The other attributes of a task only encode targets and weights.
        (type(model.task), describe([task.get(name) for name in _LOSS_SETTINGS])),
        len(task.get("classes", ())),
        float(task["scale"]) if task.get("keeps_threshold") else None,
    )
    state, shapes = code_state(trainer), tuple(source.inputs.row_shapes)
    rough_shapes = "a table" if [len(shape) for shape in shapes] == [1] else shapes
    return (common, rough_shapes, state[1:], _structure(module, roughly=True)), (shapes, state)


def code_state(trainer: Trainer) -> Any:
    """Describe all that a pack takes from one member's module and criterion, and uses for all."""
    module, criterion = trainer.model.components["module"], trainer.model.loss.criterion
    buffers = list(criterion.buffers()) if isinstance(criterion, nn.Module) else []
    return _structure(module), describe(buffers), _structure(criterion)


def _structure(component: Any, roughly: bool = False) -> Any:
    if not isinstance(component, nn.Module):
        return describe(component)
    parts = []
    first_use: dict[int, Any] = {}  # shows which tensors are tied
    for path, part in component.named_modules(remove_duplicate=False):
        settings = []
        for name, value in vars(part).items():
            if name in _REGISTERED or (isinstance(value, dict | set) and not value):
                continue
            if "hook" in name and isinstance(value, dict):
                raise Unpackable(f"{type(part).__name__} has a hook")
            settings.append((name, Number if roughly and is_number(value) else describe(value)))
        tensors = []
        for name, x in (*part.named_parameters(**_OWN), *part.named_buffers(**_OWN)):
            shape = len(x) if roughly and x.ndim == 2 and x.requires_grad else x.shape
            first = first_use.setdefault(id(x), (path, name))
            tensors.append((name, shape, x.dtype, x.requires_grad, first))
        parts.append((path, type(part), tuple(settings), tuple(tensors)))
    return tuple(parts)


def describe(value: Any) -> Any:
    """Turn a value into a key that is equal only for values that act alike."""
    if value is None or isinstance(value, _PLAIN):
        return type(value), repr(value)
    if isinstance(value, list | tuple | set | frozenset):
        return type(value), *map(describe, value)
    if isinstance(value, dict):
        return dict, *map(describe, value.items())
    if type(value) is torch.Tensor and not value.requires_grad:
        return torch.Tensor, describe(value.cpu().numpy())
    if isinstance(value, np.ndarray):
        content = describe(value.tolist()) if value.dtype.kind in "OT" else value.tobytes()
        return value.shape, value.dtype, content
    if isinstance(value, functools.partial):
        return describe((value.func, value.args, value.keywords))
    if isinstance(value, type | types.BuiltinFunctionType):
        return value
    if isinstance(value, types.FunctionType):
        if value.__module__.startswith("torch."):
            return value
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        bound = describe([cells, value.__defaults__, value.__kwdefaults__])
        return value.__code__, id(value.__globals__), bound
    if isinstance(value, types.SimpleNamespace) or hasattr(value, "__dataclass_fields__"):
        return type(value), describe(getattr(value, "__dict__", object()))
    raise Unpackable(
        f"the module or the criterion holds a {type(value).__name__} that torch does not manage"
    )


def step_bytes(trainer: Trainer) -> int:
    """Estimate the memory of one member's step: weights, optimizer state and activations."""
    module, n_rows = trainer.model.components["module"], len(trainer.fit.source.rows())
    weights = sum(p.nbytes * (5 if p.requires_grad else 2) for p in module.parameters())
    weights += 2 * sum(buffer.nbytes for buffer in module.buffers())
    rows = min(trainer.fit.batching.size or n_rows, n_rows)
    return weights + 2 * rows * (trainer.model.schema.activation_bytes or 0)


def data_bytes(trainer: Trainer) -> int:
    """Estimate the memory of a fold: its rows, and a pack's dense copies of them."""
    source = trainer.fit.source
    return 3 * len(source.rows()) * (source.row_size or 0) * trainer.model.runtime.dtype.itemsize


def most_members(trainer: Trainer) -> float:
    """Return the size up to which a pack of such fits gains speed."""
    if any(map(_wants_pack, trainer.hooks.callbacks)):
        return math.inf
    on_cpu = trainer.model.runtime.device.type == "cpu"
    return _CACHE_BYTES // step_bytes(trainer) if on_cpu else math.inf
