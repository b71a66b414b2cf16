"""The stored form of a model, for files and pickles alike. docs/saving.md describes it.

The keys here, and in the `to_state` of the tasks and the schema, are the format. To add or rename
one, raise the format's version and add a step to `legacy.py`.
"""

import contextlib
import reprlib
from collections.abc import Collection

import numpy as np
import torch
from torch import nn

from netwrap._checks.catalog import refuse
from netwrap._data.features import Features
from netwrap._data.schema import Schema
from netwrap._history.history import History
from netwrap._model.combined import parts_of
from netwrap._model.config import Config, differences
from netwrap._model.model import Model, Progress
from netwrap._model.runtime import PRECISIONS, Runtime
from netwrap._model.seeds import preserved_generators
from netwrap._storage import components, counters, file, frozen, plain
from netwrap._storage.file import File, PathLike
from netwrap._tasks.general import Task
from netwrap._tasks.positions import per_position, per_row
from netwrap._utils.entries import check_counts, entry
from netwrap._utils.nested import leaves
from netwrap._utils.types import Params, State

OTHER_ARCHITECTURE = "was saved for another architecture"

# The entries of a net's file, with their types.
_REQUIRED_ENTRIES: dict[str, type] = {
    "task": dict,
    "schema": dict,
    "features": dict,
    "dtype": str,
    "progress": dict,
    "history": list,
    "layers": dict,
    "components": dict,
    "optimizers": dict,
    "callbacks": dict,
}
_OTHER_ENTRIES: dict[str, type] = {
    "attributes": dict,
    "built": dict,
    "callback_attributes": dict,
    "estimator": dict,
    "frozen_bytes": int,
}

_CHANGED = object()  # differs from any setting
_MOST_ATTRIBUTES_NAMED = 5  # in a message
_MOST_WEIGHTS_NAMED = 3
_NOT_ARCHITECTURE = ("Dropout", "Identity", "Sequential", "Module", "Parameter")


def mismatch(path: PathLike, reason: str) -> ValueError:
    """Return the error for a file that does not fit the estimator."""
    return ValueError(f"{path} {OTHER_ARCHITECTURE}: {reason}.")


# --- What files and pickles share ---------------------------------------------------------------


def _shared_entries(model: Model) -> State:
    return {
        "task": model.task.to_state(),
        "schema": model.schema.to_state(),
        "features": model.features.known,
        "dtype": str(model.runtime.dtype),
        "progress": _describe_progress(model.progress),
        "history": list(model.history),
        "built": model.built,
    }


def _describe_progress(progress: Progress) -> State:
    return {
        "seed": progress.seed,
        "step": progress.step,
        "stopped": progress.stopped,
        "restored_epoch": progress.restored_epoch,
        "scalers": progress.scalers,
        "weights_seen": progress.weights_seen,
        "calibrated_on": progress.calibrated_on,
        "splits_at_random": progress.splits_at_random,
        "plan": progress.plan,
        "break_even": progress.break_even,
        "uses_kernels": progress.uses_kernels,
    }


def read_progress(state: State) -> Progress:
    """Return how far the stored fit had come."""
    stored = state["progress"]
    progress = Progress(
        seed=entry(stored, "seed", int),
        step=entry(stored, "step", int),
        stopped=entry(stored, "stopped", bool),
        restored_epoch=entry(stored, "restored_epoch", int | None),
        scalers=entry(stored, "scalers", dict),
        weights_seen=entry(stored, "weights_seen", tuple),
        calibrated_on=entry(stored, "calibrated_on", float),
        splits_at_random=entry(stored, "splits_at_random", bool),
        plan=entry(stored, "plan", dict | None),
        break_even=entry(stored, "break_even", dict),
        uses_kernels=entry(stored, "uses_kernels", bool | None),
    )
    check_counts(progress.seed)
    return progress


def stored_task(state: State, task: Task) -> Task:
    """Return the kind of `task` that the stored fit's targets have called for."""
    if task.form == "classification" and state["task"]["kind"] == "positions":
        return per_position(task)
    if task.form == "positions" and state["task"]["kind"] == "classification":
        return per_row(task)
    return task


def read_data(state: State, task: Task, config: Config, path: PathLike) -> Schema:
    """Teach `task` the stored targets, and return the schema of the inputs."""
    stored = state["task"]
    if task.form != stored["kind"]:
        name = config.estimator_type.__name__
        raise mismatch(path, f"it holds a {stored['kind']} model, unlike {name}")
    conflict = task.conflict_with(stored)
    if conflict is not None:
        raise mismatch(path, conflict)
    task.from_state(stored)
    return Schema.from_state(state["schema"])


def _read_features(state: State, config: Config) -> Features:
    return Features(config.estimator_type.__name__, dict(state["features"]))


# --- Pickles ------------------------------------------------------------------------------------


def for_pickle(model: Model) -> State:
    """Describe a model as a file does, but with the objects whose state a file holds."""
    model.follow_modules(may_drop=True)
    return {
        "netwrap_format": file.FORMAT_VERSION,
        **_shared_entries(model),
        "history": model.history,
        "params": model.config.params,
        "is_main": model.is_main,
        "optimizer_attributes": {
            name: counters.of_optimizer(optimizer, model)
            for name, optimizer in model.optimizers.items()
        },
        "objects": {
            "components": model.components,
            "optimizers": model.optimizers,
            "callbacks": model.callbacks,
            "chosen_modes": model.chosen_modes,
        },
    }


def from_pickle(state: State, config: Config, task: Task) -> Model:
    """Put together, on the CPU, what `for_pickle` took apart."""
    file.check_version(state["netwrap_format"], "The pickle")
    _, autocast_dtype = PRECISIONS.get(str(config.precision), (None, None))
    runtime = Runtime(torch.device("cpu"), plain.find_known(state["dtype"]), autocast_dtype)
    task = stored_task(state, task)
    schema = read_data(state, task, config, "The pickle")
    objects = state["objects"]
    for optimizer in objects["optimizers"].values():
        if type(optimizer) is torch.optim.LBFGS:
            _complete_lbfgs(optimizer)
    model = Model(
        config,
        runtime,
        task,
        schema,
        _read_features(state, config),
        read_progress(state),
        components=objects["components"],
        optimizers=objects["optimizers"],
        callbacks=objects["callbacks"],
        history=state["history"],
        chosen_modes=objects.get("chosen_modes", {}),
        built=state["built"],
        is_main=state["is_main"],
    )
    for name in model.optimizers:
        _complete_optimizer(model, name, state.get("optimizer_attributes", {}).get(name))
    return model


def _complete_optimizer(model: Model, name: str, attributes: State | None) -> None:
    """Build another package's optimizer again: torch's pickle has dropped its own attributes."""
    pickled = model.optimizers[name]
    if all(type(part).__module__.startswith("torch.optim.") for part in parts_of(pickled)):
        return
    # If that fails, the net still predicts.
    with contextlib.suppress(Exception), preserved_generators(model.runtime.device):
        fresh = model.new_optimizer(name, model.config)
        pairs = list(zip(parts_of(fresh), parts_of(pickled), strict=True))
        has_lost_some = any(vars(new).keys() - vars(old).keys() for new, old in pairs)
        if has_lost_some and _kind_of(fresh) == _kind_of(pickled):
            fresh.load_state_dict(pickled.state_dict())
            counters.restore(fresh, attributes, model.runtime.device)
            model.optimizers[name] = fresh


def _complete_lbfgs(optimizer: torch.optim.LBFGS) -> None:
    """Add the attributes that the constructor sets, which torch's pickle leaves out."""
    new = torch.optim.LBFGS(optimizer.param_groups[0]["params"])
    for name, value in vars(new).items():
        vars(optimizer).setdefault(name, value)


# --- Writing files ------------------------------------------------------------------------------


def describe(
    model: Model,
    params: Params,
    training_state: bool,
    held_still: Collection[nn.Parameter] | None,
) -> State:
    """Return what a file holds of a model. With `held_still`, frozen weights are left out.

    `params` are the estimator's present ones, which say what checks to skip.
    """
    model.follow_modules()
    model = model.view()
    if training_state:
        model.add_optimizers()
    else:
        model.optimizers = {}
        model.callbacks = {}
    # The private wrapper of `torch.compile` renames the weights.
    model.components = {k: getattr(x, "_orig_mod", x) for k, x in model.components.items()}

    weights, attributes = _describe_components(model, params)
    state = {
        **_shared_entries(model),
        "layers": _layer_names(model),
        "components": weights,
        "attributes": attributes,
        "optimizers": {name: _describe_optimizer(model, name) for name in model.optimizers},
        "callbacks": {name: callback.state_dict() for name, callback in model.callbacks.items()},
        "callback_attributes": counters.of_callbacks(model),
    }
    if held_still is not None:
        components.hash_large_settings(state)
        frozen.leave_out(model, state, held_still)
    return state


def _describe_components(model: Model, params: Params) -> tuple[State, State]:
    """Return the `state_dict`s and the other attributes, both by component."""
    is_stateful, lost = components.find_stateful_objects(model)
    if lost:
        named = ", ".join(lost[:_MOST_ATTRIBUTES_NAMED])
        refuse(
            params,
            "unsaved_state",
            f"The file cannot hold the state of {named}, so the loaded "
            "model would compute something else. Return that state from the module's "
            "get_extra_state, and take it back in set_extra_state; or use pickle.",
        )
    weights = {}
    attributes = {}
    for name, part in model.components.items():
        state_dict, attributes[name] = components.describe(model, name, is_stateful)
        if hasattr(part, "state_dict"):
            weights[name] = state_dict
    return weights, attributes


def _describe_optimizer(model: Model, name: str) -> State:
    optimizer = model.optimizers[name]
    return {
        "kind": _kind_of(optimizer),
        "settings": _plain_settings(model.config.optimizer_settings(name)),
        "groups": _parameter_names(model, name),
        "group_settings": _group_settings(model.config),
        "state": optimizer.state_dict(),
        "attributes": counters.of_optimizer(optimizer, model),
    }


def _kind_of(optimizer: torch.optim.Optimizer) -> str:
    return " and ".join(type(part).__name__ for part in parts_of(optimizer))


def _group_settings(config: Config) -> list[State]:
    return [_plain_settings(settings) for _, settings in config.param_groups or ()]


def _plain_settings(settings: Params) -> State:
    """Select the settings that consist of numbers and text."""
    return {
        name: value
        for name, value in settings.items()
        if all(isinstance(leaf, int | float | str | np.number) for leaf in leaves(value))
    }


def _parameter_names(model: Model, optimizer: str) -> list[list[str]]:
    """Name the parameters in each of an optimizer's groups."""
    names = {
        parameter: f"{component}.{name}"
        for component, module in model.modules.items()
        for name, parameter in module.named_parameters()
    }
    groups = model.optimizers[optimizer].param_groups
    return [[names.get(parameter, "") for parameter in group["params"]] for group in groups]


def _layer_names(model: Model) -> dict[str, list[str]]:
    """Name torch's layers in each module: equal shapes do not show a changed activation."""
    by_component = {}
    for component, module in model.modules.items():
        if component == "criterion":
            continue
        kinds = [type(layer) for layer in module.modules()]
        torchs = [kind for kind in kinds if kind.__module__.startswith("torch.nn.")]
        names = [kind.__name__.removeprefix("Lazy") for kind in torchs]
        by_component[component] = [x for x in names if not x.startswith(_NOT_ARCHITECTURE)]
    return by_component


# --- Reading files ------------------------------------------------------------------------------


def read(path: File) -> State:
    """Read the file of a net."""
    return checked(file.read(path), file.name_of(path))


def checked(state: State, path: PathLike) -> State:
    """Return what a file holds of a net, unless entries are missing or of the wrong type.

    The task's entries are checked as it takes them.
    """
    if "members" in state:
        raise mismatch(path, "it holds an ensemble. Open it with netwrap.load")
    missing = [name for name in _REQUIRED_ENTRIES if name not in state]
    if missing:
        raise ValueError(f"{path} is damaged: it lacks the entries {missing}.")
    with file.reading(path):
        for name, expected in (_REQUIRED_ENTRIES | _OTHER_ENTRIES).items():
            if name in state:
                entry(state, name, expected)
        if not all(isinstance(row, dict) for row in state["history"]):
            raise TypeError("its history is no list of epochs")
        features = {"n_features_in_": 0, "feature_names_in_": None, **state["features"]}
        entry(features, "n_features_in_", int)
        entry(features, "feature_names_in_", np.ndarray | None)
        entry(state["task"], "kind", str)
        Schema.from_state(state["schema"])
        read_progress(state)
    return state


def restore(model: Model, state: State, path: PathLike, *, compares: bool = True) -> None:
    """Put a stored state into a model built for the same data.

    If it `compares`, it refuses a module whose numeric attributes are not those of the saved one.
    """
    with file.reading(path):
        _check_architecture(model, state, path)
        if "frozen_bytes" in state:
            state = _with_frozen_weights(model, state, path)
        differing = _restore_components(model, state, path)
        model.add_optimizers()
        if state["optimizers"]:  # or else they start afresh
            _restore_optimizers(model, state["optimizers"], path)
        _restore_callbacks(model, state)
        read_data(state, model.task, model.config, path)
        model.features = _read_features(state, model.config)
        model.progress = read_progress(state)
        model.history[:] = History(state["history"])
    if differing and compares:
        named = ", ".join(differing[:_MOST_ATTRIBUTES_NAMED])
        refuse(
            model.config.params,
            "unsaved_state",
            f"{path} was saved with other values of {named}, so the "
            "model would compute something else. Build the module as it was built then; to "
            "change a setting, pass it as module__<name>.",
        )


def _check_architecture(model: Model, state: State, path: PathLike) -> None:
    if state["dtype"] != str(model.runtime.dtype):
        raise mismatch(path, f"its weights are {state['dtype']}; set precision to match")
    layers = _layer_names(model)
    for name in state["layers"].keys() | layers.keys():
        stored = state["layers"].get(name)
        built = layers.get(name)
        if (stored or []) != (built or []):
            raise mismatch(path, f"its {name} has the layers {stored}, but this one has {built}")


def _with_frozen_weights(model: Model, state: State, path: PathLike) -> State:
    state, wrong = frozen.take_back(model, state)
    if not wrong:
        return state
    named = ", ".join(wrong[:_MOST_WEIGHTS_NAMED])
    if len(wrong) > _MOST_WEIGHTS_NAMED:
        named += ", ..."
    raise mismatch(
        path,
        f"its frozen weights were left out, and this net has others: {named}. Pass the backbone "
        "that it was trained on",
    )


def _restore_components(model: Model, state: State, path: PathLike) -> list[str]:
    """Fill the components, and name the attributes in which they still differ from the file."""
    all_differing = []
    for name in model.components:
        try:
            differing = components.restore(model, name, state)
        except RuntimeError as error:
            raise mismatch(path, f"{name} differs. {error}") from error
        if name != "criterion":  # another loss changes no prediction
            all_differing += differing
    return all_differing


def _restore_callbacks(model: Model, state: State) -> None:
    for name, callback in model.callbacks.items():
        if name in state["callbacks"]:
            counters.restore(callback, state["callback_attributes"].get(name), model.runtime.device)
            callback.load_state_dict(state["callbacks"][name])


def _restore_optimizers(model: Model, stored: State, path: PathLike) -> None:
    kinds = {name: _kind_of(optimizer) for name, optimizer in model.optimizers.items()}
    stored_kinds = {name: described["kind"] for name, described in stored.items()}
    if kinds != stored_kinds:
        raise mismatch(path, f"it was trained with {stored_kinds}, but this net has {kinds}")
    for name, optimizer in model.optimizers.items():
        groups = stored[name]["groups"]
        _offer_thawed(model, name, groups)
        # torch goes by position, and would hand one parameter the moments of another.
        if groups != _parameter_names(model, name):
            shown = reprlib.repr(groups)
            raise mismatch(path, f"the parameters or param_groups of its {name} differ: {shown}")
        optimizer.load_state_dict(stored[name]["state"])
        _apply_new_settings(model, name, stored[name])


def _offer_thawed(model: Model, optimizer: str, groups: list[list[str]]) -> None:
    """Offer an optimizer the frozen parameters that had thawed when it was stored."""
    stored = {name for group in groups for name in group}
    thawed = [
        parameter
        for component, module in model.modules.items()
        for name, parameter in module.named_parameters(component)
        if name in stored and not parameter.requires_grad
    ]
    model.offer_parameters(optimizer, thawed)


def _apply_new_settings(model: Model, name: str, stored: State) -> None:
    """As in a continued fit, let a setting that this estimator gives otherwise take over."""
    settings = model.config.optimizer_settings(name)
    comparable = _plain_settings(settings)
    if stored["settings"] == comparable:  # or else an attribute may follow from the old value
        counters.restore(model.optimizers[name], stored.get("attributes"), model.runtime.device)

    before = settings | {key: stored["settings"].get(key) for key in comparable}
    groups = _group_settings(model.config)
    for then, now in zip(stored.get("group_settings", groups), groups, strict=False):
        for key in differences(then, now):
            before[key] = _CHANGED
    model.retune(name, before, model.config)
