"""The stored form of a model, for files and pickles alike. docs/saving.md describes it.

Every stored name is listed here. To rename one, raise the format's version and add a migration.
"""

import reprlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from netwrap._checks.names import refuse
from netwrap._data.features import Features
from netwrap._data.schema import Schema
from netwrap._history.history import History
from netwrap._model.config import Config, differences
from netwrap._model.model import Model
from netwrap._model.parts import Progress
from netwrap._model.runtime import PRECISIONS, Runtime
from netwrap._storage import counters, entries, file, frozen, known, objects, parts
from netwrap._storage.file import File, PathLike
from netwrap._storage.migrations import migrate
from netwrap._tasks.general import Task
from netwrap._tasks.positions import per_position
from netwrap._utils.nested import leaves

State = dict[str, Any]

OTHER_ARCHITECTURE = "was saved for another architecture"
_FACTS = ("task", "schema", "features", "dtype", "progress", "history")
_STATES = ("layers", "components", "optimizers", "callbacks")  # a pickle has the objects instead
_CHUNKS = ("probed_shapes", "activation_bytes", "row_wise_outputs", "row_wise_loss")
_SCHEMA = ("row_shape", "frame_columns", "has_floats", "casts", "is_probed", *_CHUNKS, "table")
_ROWS_SEEN = ("weights_seen", "calibrated_on", "splits_at_random")
_PROGRESS = ("seed", "step", "stopped", "restored_epoch", "scalers", *_ROWS_SEEN)
_LABELS = ("classes", "multilabel", "exclusive", "label_dtype", "weight_of_class")
_ANY_TASK = ("out_features", "output", "target_names")
_CLASSES = (*_ANY_TASK, *_LABELS, "ignore_label", "n_columns", "one_vs_rest")
_SCALE = ("scaled", "mean", "scale", "constant", "seen")
_SCALING = ("shares_scale", "stays_positive", "keeps_threshold", "awaits_scale")
_TARGETS = (*_ANY_TASK, "row_shape", "output_shape", "reshaped", *_SCALE, *_SCALING, "log_rates")
_TASKS = {
    "general": (*_ANY_TASK, "class_targets", "reshaped", "listed", "heads"),
    "classification": _CLASSES,
    "positions": (*_CLASSES, "n_axes", "has_channel", "axis", "ragged", "label_mask"),
    "regression": _TARGETS,
    "quantiles": (*_TARGETS, "levels", "offsets"),
    "gaussian": (*_TARGETS, "gives_variance", "spread_factor"),
    "generation": _TARGETS,
}
_CHANGED = object()  # differs from any setting
_MOST_NAMED = 5  # attributes in a message
_PLAIN = int | float | str | np.number
_NOT_ARCHITECTURE = ("Dropout", "Identity", "Sequential", "Module", "Parameter")


def describe(
    model: Model,
    params: Mapping[str, Any],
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
        model.optimizers, model.callbacks = {}, {}
    # The private wrapper of `torch.compile` renames the weights.
    model.components = {k: getattr(x, "_orig_mod", x) for k, x in model.components.items()}
    holds_state, lost = objects.find_state(model)
    if lost:
        refuse(
            params,
            "unsaved_state",
            f"The file cannot hold the state of {', '.join(lost[:_MOST_NAMED])}, so the loaded "
            "model would compute something else. Return that state from the module's "
            "get_extra_state, and take it back in set_extra_state; or use pickle.",
        )
    described = {name: parts.describe(model, name, holds_state) for name in model.components}
    stateful = [name for name, part in model.components.items() if hasattr(part, "state_dict")]
    state = {
        **_facts(model),
        "layers": _layers(model),
        "components": {name: described[name][0] for name in stateful},
        "attributes": {name: entry for name, (_, entry) in described.items()},
        "optimizers": {
            name: {
                "kind": type(optimizer).__name__,
                "settings": _plain_settings(model.config, name),
                "groups": _groups(model, name),
                "group_settings": _group_settings(model.config),
                "state": optimizer.state_dict(),
                "attributes": counters.of_optimizer(optimizer, model),
            }
            for name, optimizer in model.optimizers.items()
        },
        "callbacks": {name: callback.state_dict() for name, callback in model.callbacks.items()},
        "callback_attributes": counters.of_callbacks(model),
    }
    if held_still is not None:
        parts.hash_large_settings(state)
        frozen.leave_out(model, state, held_still)
    return state


def read(path: File) -> State:
    """Read the file of a net, of any format version."""
    return checked(file.read(path), file.name_of(path))


def checked(state: State, path: PathLike) -> State:
    """Check what a file holds of a net, and bring it up to the current format."""
    if "members" in state:
        raise mismatch(path, "it holds an ensemble. Open it with netwrap.load")
    if missing := [name for name in (*_FACTS, *_STATES) if name not in state]:
        raise ValueError(f"{path} is damaged: it lacks the entries {missing}.")
    with entries.reading(path):
        state = migrate(state)
        entries.check_types(state)
    return state


def for_pickle(model: Model) -> State:
    """Describe a model by the facts of a file, and by the objects whose state a file holds."""
    model.follow_modules(may_drop=True)
    names = ("components", "optimizers", "callbacks", "chosen_modes")
    objects = {name: getattr(model, name) for name in names}
    more = {"params": model.config.params, "is_main": model.is_main, "objects": objects}
    return {
        "netwrap_format": file.FORMAT_VERSION,
        **_facts(model),
        "history": model.history,
        **more,
    }


def from_pickle(state: State, config: Config, task: Task) -> Model:
    """Put together, on the CPU, what `for_pickle` took apart."""
    file.check_version(state["netwrap_format"], "The pickle")
    state, mixed = migrate(state), PRECISIONS.get(str(config.precision), (None, None))[1]
    runtime = Runtime(torch.device("cpu"), known.find(state["dtype"]), mixed)
    task = stored_task(state, task)
    schema, features = read_data(state, task, config, "The pickle"), _features(state, config)
    rest = {**state["objects"], **_pick(state, ("history", "is_main", "built"))}
    for each in rest["optimizers"].values():
        if type(each) is torch.optim.LBFGS:  # torch's pickle leaves out what its constructor sets
            vars(each).update(vars(type(each)(each.param_groups[0]["params"])) | vars(each))
    return Model(config, runtime, task, schema, features, read_progress(state), **rest)


def stored_task(state: State, task: Task) -> Task:
    """Return the kind of `task` that the stored fit's targets have called for."""
    is_per_position = (task.form, state["task"]["kind"]) == ("classification", "positions")
    return per_position(task) if is_per_position else task


def read_data(state: State, task: Task, config: Config, path: PathLike) -> Schema:
    """Teach `task` the stored targets, and return the schema of the inputs."""
    if task.form != state["task"]["kind"]:
        name = config.estimator_type.__name__
        raise mismatch(path, f"it holds a {state['task']['kind']} model, unlike {name}")
    if state["task"].get("levels") != getattr(task, "levels", None):
        raise mismatch(path, f"it has learned the quantiles {state['task']['levels']}")
    vars(task).update(_pick(state["task"], _TASKS[task.form]))
    return Schema(**_pick(state["schema"], _SCHEMA))


def restore(model: Model, state: State, path: PathLike, *, compares: bool = True) -> None:
    """Put a stored state into a model built for the same data."""
    with entries.reading(path):
        differing = _restore(model, state, path)
    if differing and compares:
        refuse(
            model.config.params,
            "unsaved_state",
            f"{path} was saved with other values of {', '.join(differing[:_MOST_NAMED])}, so the "
            "model would compute something else. Build the module as it was built then; to "
            "change a setting, pass it as module__<name>.",
        )


def _restore(model: Model, state: State, path: PathLike) -> list[str]:
    if state["dtype"] != str(model.runtime.dtype):
        raise mismatch(path, f"its weights are {state['dtype']}; set precision to match")
    for name in state["layers"].keys() | _layers(model).keys():
        stored, built = state["layers"].get(name), _layers(model).get(name)
        if (stored or []) != (built or []):
            raise mismatch(path, f"its {name} has the layers {stored}, but this one has {built}")
    if "frozen_bytes" in state:
        state, wrong = frozen.take_back(model, state)
        if wrong:
            raise mismatch(
                path,
                f"its frozen weights were left out, and this net has others: {', '.join(wrong[:3])}"
                f"{', ...' * (len(wrong) > 3)}. Pass the backbone that it was trained on",
            )
    lost = []
    for name in model.components:
        try:
            differing = parts.restore(model, name, state)
        except RuntimeError as error:
            raise mismatch(path, f"{name} differs. {error}") from error
        if name != "criterion":  # another loss changes no prediction
            lost += differing
    model.add_optimizers()
    if state["optimizers"]:  # or else they start afresh
        _restore_optimizers(model, state["optimizers"], path)
    for name, callback in model.callbacks.items():
        if name in state["callbacks"]:
            counters.restore(callback, state["callback_attributes"].get(name), model.runtime.device)
            callback.load_state_dict(state["callbacks"][name])
    read_data(state, model.task, model.config, path)
    model.features, model.progress = _features(state, model.config), read_progress(state)
    model.history[:] = History(state["history"])
    return lost


def _facts(model: Model) -> State:
    task = model.task
    return {
        "task": {"kind": task.form} | {name: getattr(task, name) for name in _TASKS[task.form]},
        "schema": _pick(vars(model.schema), _SCHEMA),
        "features": model.features.known,
        "dtype": str(model.runtime.dtype),
        "progress": _pick(vars(model.progress), _PROGRESS),
        "history": list(model.history),
        "built": model.built,
    }


def _features(state: State, config: Config) -> Features:
    return Features(config.estimator_type.__name__, dict(state["features"]))


def read_progress(state: State) -> Progress:
    return Progress(**_pick(state["progress"], _PROGRESS))


def _pick(values: Mapping[str, Any], names: Iterable[str]) -> State:
    return {name: values[name] for name in names}


def _restore_optimizers(model: Model, stored: dict[str, Any], path: PathLike) -> None:
    kinds = {name: type(optimizer).__name__ for name, optimizer in model.optimizers.items()}
    stored_kinds = {name: entry["kind"] for name, entry in stored.items()}
    if kinds != stored_kinds:
        raise mismatch(path, f"it was trained with {stored_kinds}, but this net has {kinds}")
    for name, optimizer in model.optimizers.items():
        _offer_thawed(model, name, stored[name]["groups"])
        # torch goes by position, and would hand one parameter the moments of another.
        if stored[name]["groups"] != _groups(model, name):
            groups = reprlib.repr(stored[name]["groups"])
            raise mismatch(path, f"the parameters or param_groups of its {name} differ: {groups}")
        optimizer.load_state_dict(stored[name]["state"])
        # As in a continued fit, a setting that this estimator gives otherwise takes over.
        given = stored[name]["settings"]
        if given == _plain_settings(model.config, name):  # an attribute may follow from one
            counters.restore(optimizer, stored[name].get("attributes"), model.runtime.device)
        before = {key: given.get(key) for key in _plain_settings(model.config, name)}
        grouped = _group_settings(model.config)
        for then, now in zip(stored[name].get("group_settings", grouped), grouped, strict=False):
            before |= dict.fromkeys(differences(then, now), _CHANGED)
        model.retune(name, model.config.optimizer_settings(name) | before, model.config)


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


def _plain_settings(config: Config, name: str) -> dict[str, Any]:
    return _plain(config.optimizer_settings(name))


def _group_settings(config: Config) -> list[dict[str, Any]]:
    return [_plain(settings) for _, settings in config.param_groups or ()]


def _plain(settings: Mapping[str, Any]) -> dict[str, Any]:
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


def mismatch(path: PathLike, reason: str) -> ValueError:
    """Return the error for a file that does not fit the estimator."""
    return ValueError(f"{path} {OTHER_ARCHITECTURE}: {reason}.")
