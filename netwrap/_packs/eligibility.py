"""Which fits can train in a pack, which can share one, and how many."""

import contextlib
import enum
import functools
import math
import re
import types
from collections.abc import Mapping
from numbers import Number
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from netwrap._capture.guard import same
from netwrap._data.inputs import Arrays
from netwrap._data.rows import is_dataset
from netwrap._estimators.base import BaseNet
from netwrap._estimators.reporting import reporting_callbacks
from netwrap._model.batched_muon import BatchedMuon
from netwrap._model.copying import hooks_of, outside_objects
from netwrap._model.parameters import first_setting
from netwrap._model.update import has_step_hooks
from netwrap._packs.fits import Unpackable, inputs_of
from netwrap._packs.numbers import is_number
from netwrap._tasks.classification import Classification
from netwrap._tasks.general import Task
from netwrap._tasks.positions import PositionLabels
from netwrap._tasks.regression import Regression
from netwrap._training.callback import Callback, build_callbacks
from netwrap._training.kernels import uses_cheaper_kernels
from netwrap._training.loop import Trainer
from netwrap._utils.origins import is_from_netwrap
from netwrap._utils.params import stock_defaults
from netwrap._utils.types import Params, UserData
from netwrap.callbacks import EarlyStopping, LRScheduler

# The steps that the user may override in a pack, as they have no side effects.
LOSS_STEPS = ("get_loss", "compute_loss")
# The hooks that a user's callback may have in a pack.
_EPOCH_HOOKS = ("on_train_begin", "on_epoch_begin", "on_valid_end", "on_epoch_end", "on_train_end")
# Below this size a pack's overhead is more than it saves.
FEWEST_MEMBERS = 3
# A CPU gains from a pack only while one step's tensors stay in its cache.
_CACHE_BYTES = 12 * 2**20
# Above this size of a member's step, the kernels of a single recurrent fit are as fast.
_MOST_RECURRENT_BYTES = 384 * 2**10

# How often a member holds a tensor of each sort, for the estimates of memory.
_COPIES_OF_TRAINED = 5  # the module's, the pack's, the gradient, and Adam's two moments
_COPIES_OF_FIXED = 2  # the module's and the pack's
_COPIES_OF_ACTIVATIONS = 2  # each has a gradient
_COPIES_OF_ROWS = 3  # the fit's, the pack's dense one, and that one joined with the other folds

# A pack computes all losses with the first member's task, so the tasks must be equal in every
# attribute but these. They only encode targets and weights before the steps, or decode outputs
# after them. An attribute that is missing here makes packs smaller, but never wrong.
_ENCODING_ATTRIBUTES = frozenset(
    {
        "target_names",
        # Labels
        "classes",
        "given_classes",
        "given_order",
        "label_dtype",
        "ignore_label",
        "weight_of_class",
        "_is_one_hot",  # the loss reads `exclusive`, which follows from it
        "class_axis",  # the loss reads `axis`, which follows from it
        # The standardization of numeric targets
        "scaled",
        "mean",
        "scale",
        "constant",
        "seen",
        "shares_scale",
        "stays_positive",
        "awaits_scale",
        # Predicted intervals
        "quantiles",  # the loss reads `levels`, which follow from them
        "offsets",
        "spread_factor",
    }
)

_IS_DATASET = "X is a dataset, which is read afresh each epoch"
WEIGHT_LISTS = ("_flat_weights", "_flat_weight_refs")  # where a recurrent layer has them again
# The attributes of a layer that are no settings. Its tensors and layers are described apart, and
# the pack compares the modes at each epoch.
_NO_SETTINGS = ("_parameters", "_buffers", "_modules", "training", *WEIGHT_LISTS)
# torch's tables of the forward and backward hooks that apply to all modules.
_GLOBAL_HOOKS = [
    table for name, table in vars(nn.modules.module).items() if re.match("_global.*ward.*s$", name)
]
# Types whose `repr` tells all about a value.
_PLAIN = (Number, str, bytes, slice, range, enum.Enum, torch.dtype, torch.device, np.bool_)

# Nested tuples that serve only to be compared and hashed.
Description: TypeAlias = object


# Before a fit is set up


def is_net(estimator: object) -> bool:
    """Tell whether `estimator` is a netwrap estimator that does not override `fit`."""
    return isinstance(estimator, BaseNet) and type(estimator).fit is BaseNet.fit


def obstacle(net: BaseNet) -> str:
    """Say what in its class or its parameters keeps `net` out of packs, if anything does."""
    params = net.get_params()
    config = net._config(params)
    if overridden := config.overridden.difference(LOSS_STEPS):
        return f"{min(overridden)} is overridden"
    if config.compiles_at_once:
        return "compile=True"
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
        if why := _callback_obstacle(callback):
            return f"the callback {type(callback).__name__} {why}"
    return ""


def is_users_callback(callback: object) -> bool:
    """Tell whether netwrap cannot know what a callback does."""
    return not is_from_netwrap(type(callback))


def _callback_obstacle(callback: Callback) -> str:
    if type(callback) in (EarlyStopping, LRScheduler) or _wants_pack(callback):
        return ""
    stock_bases = set(filter(is_from_netwrap, type(callback).__mro__))
    if not is_users_callback(callback) or not stock_bases <= set(EarlyStopping.__mro__):
        return "needs fits of its own"
    for hook in vars(Callback):
        is_other_hook = hook.startswith("on_") and hook not in _EPOCH_HOOKS
        if is_other_hook and not is_from_netwrap(getattr(callback, hook)):
            return f"has {hook}"
    if outside := outside_objects(callback):
        return f"shares a {type(outside[0]).__name__} with other fits"
    return ""


def _unpackable_setting(estimator_type: type, params: Params) -> str:
    """Name a parameter that is set, and of which the table does not say that it packs."""
    name = first_setting(estimator_type, params, unless=lambda row: row.packs)
    if name is None:
        return ""
    if stock_defaults(estimator_type).get(name) is None:
        return f"{name} is set"
    return f"{name}={params[name]!r}"


def _wants_pack(callback: object) -> bool:
    """Tell whether a stock callback compares fits epoch by epoch."""
    # Not `getattr`: a user's subclass may do anything, so it does not inherit the flag.
    return bool(vars(type(callback)).get("_wants_pack"))


def data_obstacle(data: Mapping[str, UserData]) -> str:
    """Say what among the arguments of `fit` keeps it out of packs, if anything does."""
    X = inputs_of(data)
    if is_dataset(X) or isinstance(X, DataLoader):
        return _IS_DATASET
    return ""


def is_start_of_longer_fit(net: BaseNet) -> bool:
    """Tell whether the same net with more `max_epochs` trains its first epochs just as `net`."""
    callbacks = build_callbacks(net.get_params()).values()
    return (
        type(net.max_epochs) is int
        and net.max_epochs > 0
        and net.random_state is not None
        and not any(callback.depends_on_max_epochs for callback in callbacks)
        # The user's code may read the number of epochs.
        and not any(map(is_users_callback, callbacks))
        and not net._overridden_steps()
    )


# The kind of a fit that has been set up


class CodeState(NamedTuple):
    """All that a pack takes from one member's module and criterion, and uses for all."""

    module: Description
    criterion: Description


class Kind(NamedTuple):
    """Describes the step that a fit takes. Equal steps can be taken together.

    Steps that are equal only in `rough` differ in numbers that the module holds, or in the width
    of the input. A pack finds out whether that matters.
    """

    rough: Description
    row_shapes: tuple[tuple[int, ...], ...]  # of each input
    code_state: CodeState

    @property
    def exact(self) -> Description:
        """What steps that are roughly equal may still differ in."""
        return self.row_shapes, self.code_state


def kind_of(trainer: Trainer) -> Kind:
    """Describe the step of a fit that has been set up. Raise `Unpackable` if no pack takes it."""
    model = trainer.model
    source = trainer.fit.source
    if not isinstance(source.inputs, Arrays):
        raise Unpackable(_IS_DATASET)
    _check_optimizer(trainer)
    _check_components(trainer)

    task = _describe_task(model.task)
    state = code_state(trainer)
    row_shapes = tuple(source.inputs.row_shapes)
    is_table = len(row_shapes) == 1 and len(row_shapes[0]) == 1
    rough = (
        model.config.estimator_type,
        type(trainer.stepper.updaters["optimizer"].optimizer),
        model.runtime,
        uses_cheaper_kernels(model),  # which draw other masks
        _describe_own_loss(trainer),
        users_callback_types(trainer),
        trainer.fit.batching.size,
        source.weight is None,
        task,
        "a table" if is_table else row_shapes,  # a table can be padded to any width
        state.criterion,
        _describe_component(model.components["module"], roughly=True),
    )
    return Kind(rough, row_shapes, state)


def users_callback_types(trainer: Trainer) -> tuple[type, ...]:
    """Return the classes of the user's own callbacks in a fit."""
    return tuple(type(each) for each in trainer.hooks.callbacks if is_users_callback(each))


def _check_optimizer(trainer: Trainer) -> None:
    updater = trainer.stepper.updaters["optimizer"]
    optimizer_type = type(updater.optimizer)
    if updater.needs_closure:
        raise Unpackable(f"{optimizer_type.__name__} evaluates the loss several times a step")
    is_torchs = optimizer_type.__module__.startswith("torch.optim.")
    if not is_torchs and optimizer_type is not BatchedMuon:
        raise Unpackable(f"the optimizer {optimizer_type.__name__} is not one of torch's own")
    if has_step_hooks(updater.optimizer):
        raise Unpackable("the optimizer has step hooks")
    optimized = {id(parameter) for parameter in updater.parameters()}
    for parameter in trainer.model.components["module"].parameters():
        if parameter.requires_grad and id(parameter) not in optimized:
            raise Unpackable("the optimizer leaves out some parameters")


def _check_components(trainer: Trainer) -> None:
    model = trainer.model
    module = model.components["module"]
    criterion = model.loss.criterion
    if _is_recurrent(module) and model.runtime.device.type != "cpu":
        raise Unpackable("a recurrent layer has a fused kernel on this device")
    if any(parameter.dtype != model.runtime.dtype for parameter in module.parameters()):
        raise Unpackable("a parameter has a dtype of its own")
    if any(map(hooks_of, module.parameters())) or any(_GLOBAL_HOOKS):
        raise Unpackable("there is a hook on a parameter, or on all modules")
    if isinstance(criterion, nn.Module) and list(criterion.parameters()):
        raise Unpackable("the criterion has parameters")


def _is_recurrent(module: nn.Module) -> bool:
    return any(isinstance(layer, nn.RNNBase) for layer in module.modules())


def _describe_own_loss(trainer: Trainer) -> Description:
    """Describe the parameters that a subclass adds, if it has its own loss, which may read them."""
    config = trainer.model.config
    if not config.overrides(*LOSS_STEPS):
        return None
    if trainer.fit.source.weight is not None or trainer.fit.mean_weight is not None:
        raise Unpackable("the loss is overridden, and the rows have weights")
    stock = stock_defaults(config.estimator_type)
    added = []
    for name, value in config.params.items():
        if name.partition("__")[0] not in stock:
            with contextlib.suppress(Unpackable):  # it is refused if the loss does read it
                added.append((name, describe(value)))
    return tuple(added)


def _describe_task(task: Task) -> Description:
    """Describe all of a task that its loss may read."""
    settings = {}
    for name, value in sorted(vars(task).items()):
        # One task may assign a value that another has as the default of its class.
        is_default = hasattr(type(task), name) and same(value, getattr(type(task), name))
        if name not in _ENCODING_ATTRIBUTES and not is_default:
            settings[name] = value

    # Where a loss does read a part of the encoding:
    if isinstance(task, Classification):
        settings["classes"] = len(task.classes)
    if isinstance(task, PositionLabels):  # a batch has no weight for each position
        settings["weight_of_class"] = task.weight_of_class
    if isinstance(task, Regression) and task.keeps_threshold:
        settings["scale"] = float(task.scale)
    return type(task), describe(settings)


def code_state(trainer: Trainer) -> CodeState:
    """Describe a fit's module and criterion as they are now."""
    module = trainer.model.components["module"]
    criterion = trainer.model.loss.criterion
    # Each member has its module's buffers, but all use those of the first one's criterion.
    buffers = list(criterion.buffers()) if isinstance(criterion, nn.Module) else []
    return CodeState(
        module=_describe_component(module),
        criterion=(describe(buffers), _describe_component(criterion)),
    )


def _describe_component(component: object, roughly: bool = False) -> Description:
    """Describe a function, or a module's layers with their settings and the shapes of tensors."""
    if not isinstance(component, nn.Module):
        return describe(component)
    layers = []
    first_places: dict[int, tuple[str, str]] = {}  # of each tensor, which shows those that are tied
    for path, layer in component.named_modules(remove_duplicate=False):
        settings = _describe_settings(layer, roughly)
        tensors = []
        for name, tensor in (
            *layer.named_parameters(recurse=False, remove_duplicate=False),
            *layer.named_buffers(recurse=False, remove_duplicate=False),
        ):
            can_be_padded = roughly and tensor.ndim == 2 and tensor.requires_grad
            shape = len(tensor) if can_be_padded else tensor.shape
            first_place = first_places.setdefault(id(tensor), (path, name))
            tensors.append((name, shape, tensor.dtype, tensor.requires_grad, first_place))
        layers.append((path, type(layer), settings, tuple(tensors)))
    return tuple(layers)


def _describe_settings(layer: nn.Module, roughly: bool) -> Description:
    """Describe a layer's plain attributes. `roughly`, one number is as good as another."""
    settings: list[tuple[str, Description]] = []
    for name, value in vars(layer).items():
        is_empty_table = isinstance(value, dict | set) and not value
        if name in _NO_SETTINGS or is_empty_table:
            continue
        if "hook" in name and isinstance(value, dict):
            raise Unpackable(f"{type(layer).__name__} has a hook")
        if roughly and is_number(value):
            settings.append((name, Number))
        else:
            settings.append((name, describe(value)))
    return tuple(settings)


def describe(value: object) -> Description:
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
        holds_pointers = value.dtype.kind in "OT"  # to objects or to strings
        content = describe(value.tolist()) if holds_pointers else value.tobytes()
        return value.shape, value.dtype, content
    if isinstance(value, functools.partial):
        return describe((value.func, value.args, value.keywords))
    if isinstance(value, type | types.BuiltinFunctionType):
        return value
    if isinstance(value, types.FunctionType):
        return _describe_function(value)
    is_record = isinstance(value, types.SimpleNamespace) or hasattr(value, "__dataclass_fields__")
    if is_record and hasattr(value, "__dict__"):
        return type(value), describe(vars(value))
    raise Unpackable(
        f"the module or the criterion holds a {type(value).__name__} that torch does not manage"
    )


def _describe_function(function: types.FunctionType) -> Description:
    """Describe a function by its code, as each module that a constructor makes has a new lambda."""
    if function.__module__.startswith("torch."):
        return function
    captured = [cell.cell_contents for cell in function.__closure__ or ()]
    bound = describe([captured, function.__defaults__, function.__kwdefaults__])
    return function.__code__, id(function.__globals__), bound


# The size of a pack


def step_bytes(trainer: Trainer) -> int:
    """Estimate the memory of one member's step: weights, optimizer state and activations."""
    module = trainer.model.components["module"]
    total = _COPIES_OF_FIXED * sum(buffer.nbytes for buffer in module.buffers())
    for parameter in module.parameters():
        copies = _COPIES_OF_TRAINED if parameter.requires_grad else _COPIES_OF_FIXED
        total += copies * parameter.nbytes

    n_rows = len(trainer.fit.source.rows())
    batch_size = min(trainer.fit.batching.size or n_rows, n_rows)
    activations = batch_size * (trainer.model.schema.activation_bytes or 0)
    return total + _COPIES_OF_ACTIVATIONS * activations


def data_bytes(trainer: Trainer) -> int:
    """Estimate the memory of a fold: its rows, and a pack's dense copies of them."""
    source = trainer.fit.source
    n_values = len(source.rows()) * (source.row_size or 0)
    return _COPIES_OF_ROWS * n_values * trainer.model.runtime.dtype.itemsize


def fewest_members(trainer: Trainer) -> int:
    """Return the size from which a pack of such fits gains speed."""
    # A recurrent layer is one kernel or a few for each time step alone, and many in a pack.
    is_recurrent = _is_recurrent(trainer.model.components["module"])
    return 2 * FEWEST_MEMBERS if is_recurrent else FEWEST_MEMBERS


def most_members(trainer: Trainer) -> float:
    """Return the size up to which a pack of such fits gains speed."""
    if any(map(_wants_pack, trainer.hooks.callbacks)):
        return math.inf
    if trainer.model.runtime.device.type != "cpu":
        return math.inf
    n_bytes = step_bytes(trainer)
    if n_bytes > _MOST_RECURRENT_BYTES and _is_recurrent(trainer.model.components["module"]):
        return 1
    for_one_thread = _CACHE_BYTES // n_bytes
    if for_one_thread < FEWEST_MEMBERS:
        return for_one_thread
    # torch divides the members among its threads, and each core has a cache of its own.
    return for_one_thread * torch.get_num_threads()
