"""All that netwrap knows about what earlier releases stored: formats 1 and 2.

The rest of the source reads and writes only the current format. After a change, look here:

- A private file, class or function moves or is renamed: nothing to do.
- An attribute of a task, the schema or the progress is renamed: nothing to do.
- A parameter is added: nothing to do.
- The default of an added parameter changes: add a line to `FIRST_DEFAULTS`.
- An attribute that pickles hold is renamed: add a line to `RENAMED_ATTRIBUTES`.
- A stored key is added or renamed: raise the format's version, and add a step to `_upgrade`.
"""

import dis
import functools
import importlib.machinery
import itertools
import pkgutil
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from netwrap._data.batch import Batch
from netwrap._storage import plain
from netwrap._storage.fingerprint import Code, Hasher, SharedData, closure_name_parts
from netwrap._utils.origins import is_from_netwrap
from netwrap._utils.params import keywords, stock_defaults
from netwrap._utils.types import Params, State

# --- The tables ---------------------------------------------------------------------------------

# Stands for a private class whose attributes `upgrade_pickle` reads, or that the next fit replaces.
RECORD = None

# The names in old pickles, each with the public name that it has now, all below `netwrap`. No
# entry leads to a private file. The names of old checkpoint folders hash the old names too.
MOVED: dict[str, str | None] = {
    # Format 1 named every class by the file that defined it.
    "_accumulators.Accumulator": "metrics.Accumulator",
    "_components.Component": "Component",
    "_components.Infer": "Infer",
    "_data.batch.Batch": "Batch",
    "_data.rows.Rows": "Rows",
    "_data.sequences.pack_sequences": "pack_sequences",
    "_data.sequences.pad_sequences": "pad_sequences",
    "_ensemble.CheckpointEnsemble": "CheckpointEnsemble",
    "_estimators.classifier.NeuralNetClassifier": "NeuralNetClassifier",
    "_estimators.gan.NeuralNetGAN": "NeuralNetGAN",
    "_estimators.net.NeuralNet": "NeuralNet",
    "_estimators.regressor.NeuralNetRegressor": "NeuralNetRegressor",
    "_exceptions.NonFiniteLossError": "NonFiniteLossError",
    "_history.History": "History",
    "_mlp.MLP": "MLP",
    "_nested.to_device": "to_device",
    "_training.callback.Callback": "callbacks.Callback",
    "_training.context.Context": "callbacks.Context",
    "callbacks._annealing.SignalAnnealing": "callbacks.SignalAnnealing",
    "callbacks._averaging.WeightAveraging": "callbacks.WeightAveraging",
    "callbacks._checkpoint.Checkpoint": "callbacks.Checkpoint",
    "callbacks._freezing.Freeze": "callbacks.Freeze",
    "callbacks._loggers.TensorBoard": "callbacks.TensorBoard",
    "callbacks._loggers.WandB": "callbacks.WandB",
    "callbacks._measuring.BatchHistory": "callbacks.BatchHistory",
    "callbacks._measuring.PhaseTimer": "callbacks.PhaseTimer",
    "callbacks._metric.Metric": "callbacks.Metric",
    "callbacks._mixup.Mixup": "callbacks.Mixup",
    "callbacks._pseudo_label.PseudoLabel": "callbacks.PseudoLabel",
    "callbacks._scheduling.LRScheduler": "callbacks.LRScheduler",
    "callbacks._stopping.EarlyStopping": "callbacks.EarlyStopping",
    "model_selection._search.GridSearchCV": "model_selection.GridSearchCV",
    "model_selection._search.RandomizedSearchCV": "model_selection.RandomizedSearchCV",
    "model_selection._search.cross_val_score": "model_selection.cross_val_score",
    "model_selection._search.cross_validate": "model_selection.cross_validate",
    # Format 1 pickled the private model as it was.
    "_data.inputs.Reader": RECORD,
    "_data.schema.Schema": RECORD,
    "_tasks.classification.Classification": RECORD,
    "_tasks.general.Task": RECORD,
    "_tasks.generation.Generation": RECORD,
    "_tasks.loss.Loss": RECORD,
    "_tasks.regression.Regression": RECORD,
    "_training.model.Model": RECORD,
    "_training.model.Progress": RECORD,
    "_training.runtime.Runtime": RECORD,
    # Format 2 named three private classes.
    "_modules.tabular._Categories": "stored.TableCategories",
    "_modules.tabular._Numbers": "stored.TableNumbers",
    "model_selection._targets._PositionScorer": "stored.PositionScorer",
    # What callbacks held in the middle of a fit, in either format.
    "_accumulators.Collector": RECORD,
    "_accumulators._Kept": RECORD,
    "_data.inputs.Arrays": RECORD,
    "_data.inputs.Items": RECORD,
    "_data.source.Source": RECORD,
    "_utils.accumulators.Collector": RECORD,
    "_utils.accumulators._Kept": RECORD,
    "callbacks._metric._Function": RECORD,
    "callbacks._metric._Stateful": RECORD,
    "callbacks._metric._never": RECORD,
    "callbacks._monitor.Monitor": RECORD,
}

# Instance attributes that pickles hold under another name, in the order of their renaming. A row
# is (a pattern for public class names, the old name, the new name), and covers subclasses too:
# ("EarlyStopping", "_waited", "_n_bad_epochs").
RENAMED_ATTRIBUTES: list[tuple[str, str, str]] = []

# What was stored without a parameter means the default that the parameter was added with. If
# that default changes, keep the first one here. A row is (a pattern for public class names, the
# parameter, its first default): ("NeuralNet*", "class_axis", "auto").
FIRST_DEFAULTS: list[tuple[str, str, object]] = []

_OF_EVERY_NET = """
    module criterion optimizer lr param_groups max_epochs batch_size shuffle predict_batch_size
    max_batches_per_epoch valid_split validate_every_steps scoring callbacks accumulate_batches
    clip_grad_norm device precision input_dtype allow_nan compile distributed random_state
    warm_start verbose
"""
_OF_A_CRITIC = "critic distance critic_optimizer critic_steps adversarial_weight"

# The parameters that the classes which name checkpoint folders were first released with. Every
# other parameter is an added one. This table never changes.
_FIRST_PARAMETERS = {
    "NeuralNet": f"{_OF_EVERY_NET} {_OF_A_CRITIC}",
    "NeuralNetClassifier": f"{_OF_EVERY_NET} class_weight output classes",
    "NeuralNetGAN": f"{_OF_EVERY_NET} {_OF_A_CRITIC} latent_dim",
    "NeuralNetRegressor": f"{_OF_EVERY_NET} scale_target",
    "Augment": "function targets per_row field",
    "EarlyStopping": "monitor patience min_delta mode restore_best",
    "Freeze": "patterns until_epoch freeze_statistics",
    "LRScheduler": "policy step_every optimizer monitor",
    "Metric": "name fn_or_torchmetric on",
    "Mixup": "alpha p fields",
    "PseudoLabel": "X_unlabeled threshold start_epoch",
    "SignalAnnealing": "schedule total_epochs",
    "WeightAveraging": "method decay warmup start_epoch",
    "JensenShannon": "penalty_weight",
    "Wasserstein": "penalty_weight",
}


def install(namespaces: Iterable[Mapping[str, object]], net_type: type) -> None:
    """Prepare for old pickles of the classes in the public `namespaces`.

    The subclasses of `net_type` call `upgrade_pickle` themselves.
    """
    serve_old_names()
    classes = {x for names in namespaces for x in names.values() if isinstance(x, type)}
    for kind in classes:
        if not is_from_netwrap(kind) or issubclass(kind, net_type):
            continue
        if added_defaults(kind) or _renames(kind):
            inner = vars(kind).get("__setstate__")
            # No plain function, whose closure would count in the names of old folders.
            setstate = functools.partialmethod(_set_upgraded_state, kind, inner)
            setattr(kind, "__setstate__", setstate)  # noqa: B010

    setattr(Batch, "__setstate__", _set_batch_state)  # noqa: B010

    # The names of these layers in the skops files of format 2.
    plain.register_old_names(
        {"_Numbers": "stored.TableNumbers", "_Categories": "stored.TableCategories"}
    )


# --- Moved names --------------------------------------------------------------------------------


def serve_old_names() -> None:
    """Let pickle and skops find the names in `MOVED`. No name in a real module is replaced.

    A package that `import netwrap` leaves out calls this again.
    """
    if _OldModules not in sys.meta_path:
        sys.meta_path.append(_OldModules)  # the last finder, so that a real module comes first
    for name in _OLD_MODULES:
        if name in sys.modules:
            _add_old_names(sys.modules[name])


_OLD_MODULES = {f"netwrap.{old.rpartition('.')[0]}" for old in MOVED}


class _OldModules:
    """An import finder and loader, which makes an empty module for one that is gone."""

    @classmethod
    def find_spec(
        cls, name: str, path: object = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if not any(old == name or old.startswith(f"{name}.") for old in _OLD_MODULES):
            return None
        loader: Any = cls
        return importlib.machinery.ModuleSpec(name, loader, is_package=True)

    @staticmethod
    def create_module(spec: importlib.machinery.ModuleSpec) -> None:
        return None  # Python makes a plain module

    @staticmethod
    def exec_module(module: types.ModuleType) -> None:
        _add_old_names(module)


def _add_old_names(module: types.ModuleType) -> None:
    # Python asks a module's `__getattr__` only for the names that the module lacks.
    vars(module).setdefault("__getattr__", functools.partial(_find_moved, module.__name__))


@functools.cache
def _find_moved(module: str, name: str) -> object:
    old = f"{module}.{name}".removeprefix("netwrap.")
    if old not in MOVED:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    new = MOVED[old]
    if new is None:
        return type(name, (), {"__module__": module})
    return _public(new)


def _public(name: str) -> Any:
    """Look up a name below `netwrap`. Most are defined in the layers above this one."""
    module, _, attribute = f"netwrap.{name}".rpartition(".")
    return pkgutil.resolve_name(f"{module}:{attribute}")


# --- Added parameters and renamed attributes ----------------------------------------------------


def added_defaults(kind: type) -> State:
    """Return the parameters that a class has gained, each with the default that it came with."""
    stock = next(filter(is_from_netwrap, kind.__mro__), None)
    if stock is None:
        return {}
    if stock.__name__ not in _FIRST_PARAMETERS and not hasattr(stock, "get_params"):
        return {}
    first = _FIRST_PARAMETERS.get(stock.__name__, "").split()
    defaults = {**stock_defaults(stock), **changed_defaults(stock)}
    return {name: value for name, value in defaults.items() if name not in first}


def changed_defaults(kind: type) -> dict[str, object]:
    """Return the first defaults of those parameters whose default is another now."""
    return {
        name: default
        for pattern, name, default in FIRST_DEFAULTS
        if _matches(kind, pattern) and name in stock_defaults(kind)
    }


def without_added_defaults(kind: type, params: Params) -> dict[str, object]:
    """Leave out the added parameters that ask for nothing new, so that hashes stay as they were."""
    added = added_defaults(kind)
    return {
        name: value
        for name, value in params.items()
        if name not in added or repr(value) != repr(added[name])
    }


def _matches(kind: type, pattern: str) -> bool:
    return any(
        is_from_netwrap(base) and fnmatchcase(base.__name__, pattern) for base in kind.__mro__
    )


def _renames(kind: type) -> list[tuple[str, str]]:
    return [(old, new) for pattern, old, new in RENAMED_ATTRIBUTES if _matches(kind, pattern)]


def _renamed(state: Params, renames: Iterable[tuple[str, str]]) -> State:
    """Rename keys, and keep their order."""
    renamed = dict(state)
    for old, new in renames:
        renamed = {new if key == old else key: value for key, value in renamed.items()}
    return renamed


def _set_upgraded_state(
    instance: Any, kind: type, inner: Callable[[object, object], None] | None, state: object
) -> None:
    """The `__setstate__` of the class `kind`, in place of the `inner` one that it may define."""
    if isinstance(state, dict):
        state = _renamed(state, _renames(kind))
        for name, default in added_defaults(kind).items():
            if not hasattr(type(instance), name):
                state.setdefault(name, default)
    parent: Any = super(kind, instance)
    if inner is not None:
        inner(instance, state)
    elif hasattr(parent, "__setstate__"):
        parent.__setstate__(state)
    else:
        plain.set_attributes(instance, state)


def _set_batch_state(batch: Batch, values: list[Any]) -> None:
    """Give the fields that `Batch` has gained their defaults."""
    Batch.__init__(batch, *values)


# --- Files and pickles --------------------------------------------------------------------------

_KINDS_OF_1 = {
    "Task": "general",
    "Classification": "classification",
    "Regression": "regression",
    "Generation": "generation",
}
# What a table estimator of format 2 has learned from its held-out rows.
NO_FINDINGS = dict.fromkeys(("linear_path", "intervals", "background", "score"))
_LAST_STEP = 3  # the format that `_upgrade` ends at
_ROWS_OF_A_SETTLED_SCALE = 100  # after so many, a continued fit keeps the scale of its targets


def upgrade_file(content: State) -> State:
    """Bring what a file holds, of a net or an ensemble, up to the current format."""
    version = content["netwrap_format"]
    if version >= _LAST_STEP:
        return content
    if "members" not in content:
        return _upgrade(content)
    members = [_upgrade({**member, "netwrap_format": version}) for member in content["members"]]
    # Format 2 does not say how many members it was saved with.
    added = {"n_members": len(members), "findings": NO_FINDINGS}
    return {**added, **content, "netwrap_format": _LAST_STEP, "members": members}


def upgrade_pickle(net_type: type, state: State) -> State:
    """Bring the pickled state of a net up to the current form; see `pickling.get_state`."""
    state = dict(state)
    state.pop("_later_given", None)
    model = state.get("_model")
    if hasattr(model, "optimizer_of") and "params" in vars(model):
        state["_stored"] = _describe_model_of_1(state.pop("_model"))
        state["_assigned"] = [name for name in state if name.endswith("_")]

    added = added_defaults(net_type)
    state = added | _renamed(state, _renames(net_type))
    if "_stored" in state:
        stored = state["_stored"]
        if stored["netwrap_format"] < 3:
            _describe_nested_schedulers(stored["objects"]["callbacks"].values())
        state["_stored"] = {**_upgrade(stored), "params": {**added, **stored["params"]}}
    return state


def _upgrade(state: State) -> State:
    if state["netwrap_format"] == 1:
        state = _from_1_to_2(state)
    if state["netwrap_format"] == 2:
        state = _from_2_to_3(state)
    return state


def _from_1_to_2(state: State) -> State:
    kind = state["task"]["kind"]
    task = {
        "kind": _KINDS_OF_1.get(kind, kind),
        "weight_of_class": None,
        "reshaped": None,
        "output_shape": None,
        "output": "auto",
        "exclusive": False,
        "constant": False,
        **state["task"]["state"],
    }
    schema = {
        "casts": None,
        "row_wise_outputs": False,
        "row_wise_loss": False,
        "is_probed": state["progress"]["step"] > 0,
        **state["schema"],
    }
    return {
        **state,
        "netwrap_format": 2,
        "task": task,
        "schema": schema,
        "attributes": {},
        "built": {},
    }


def _from_2_to_3(state: State) -> State:
    # Each new entry has the value under which the model does what it did. A task reads only the
    # entries of its kind.
    task = {
        "listed": False,
        "gives_distribution": False,
        "heads": {},
        "output": "auto",
        "target_names": None,
        "ignore_label": None,
        "label_mask": None,
        "seen": _targets_seen_by_2(state["task"]),
        "shares_scale": False,
        "stays_positive": False,
        "keeps_threshold": False,
        "awaits_scale": False,
        "offsets": None,
        "spread_factor": None,
        **state["task"],
    }
    progress = {
        "weights_seen": (0.0, 0.0),
        "calibrated_on": float("inf"),
        "splits_at_random": True,  # format 2 knew no other split, and a resumed fit keeps its rows
        "plan": None,
        "break_even": {},
        "uses_kernels": None,
        **state["progress"],
    }
    return {
        **state,
        "netwrap_format": 3,
        "has_digests_of_2": True,
        "task": task,
        "schema": {
            "table": None,
            "ragged_outputs": None,
            "rows_are_nodes": False,
            **state["schema"],
        },
        "progress": progress,
        "callback_attributes": {},
    }


def _targets_seen_by_2(task: State) -> tuple[int, np.ndarray, np.ndarray] | None:
    """Derive the count, mean and variance of the targets so far from their scale."""
    if not task.get("scaled") or task["out_features"] is None:
        return None
    variance = np.where(task["constant"], 0, np.square(task["scale"]))
    return _ROWS_OF_A_SETTLED_SCALE, task["mean"], variance


def _describe_model_of_1(model: object) -> State:
    """Describe the private model in a pickle of format 1, as `form.for_pickle` would."""
    # Some of these objects are of today's classes, with the attributes of then.
    held = vars(model)
    return {
        "netwrap_format": 1,
        "task": {"kind": type(held["task"]).__name__, "state": vars(held["task"])},
        "schema": vars(held["schema"]),
        "features": {},  # they are attributes of the estimator
        "dtype": str(vars(held["runtime"])["dtype"]),
        "progress": vars(held["progress"]),
        "history": held["history"],
        "params": held["params"],
        "is_main": held["is_main"],
        "objects": {name: held[name] for name in ("components", "optimizers", "callbacks")},
    }


def _describe_nested_schedulers(callbacks: Iterable[object]) -> None:
    """Replace by its state a scheduler in another's state, as a warm-up holds the one after it."""

    def described(state: State) -> State:
        return {
            key: described(value.state_dict()) if isinstance(value, LRScheduler) else value
            for key, value in state.items()
        }

    stock = _public("callbacks.LRScheduler")
    for callback in callbacks:
        state = stock.state_dict(callback) if isinstance(callback, stock) else {}
        if "scheduler" in state:
            stock.load_state_dict(callback, {**state, "scheduler": described(state["scheduler"])})


# --- The estimator of a file of format 1, which holds no parameters -----------------------------

_ESTIMATORS_OF_1 = {
    "general": "NeuralNet",
    "classification": "NeuralNetClassifier",
    "regression": "NeuralNetRegressor",
    "generation": "NeuralNetGAN",
}
_ACTIVATIONS_OF_1 = {"ReLU", "GELU", "SiLU", "Tanh", "Sigmoid"}


def infer_estimator(state: State, given: Params) -> State:
    """Return the file's missing entry `estimator`, as far as layers and optimizers tell."""
    kind = state["task"]["kind"]
    users_components = sorted(state["layers"].keys() - {"module", "critic", "distance"})
    params: State = {}
    missing = dict.fromkeys(users_components, "a component")

    _infer_modules(state, given, params, missing)
    if state["components"].get("criterion"):
        missing["criterion"] = "one with weights"
    else:
        missing["criterion"] = "None, if it was the default"
    if state["dtype"] == "torch.float64":
        params["precision"] = "64"
    _infer_optimizers(state, given, params, missing)
    if state["callbacks"]:
        missing["callbacks"] = ", ".join(state["callbacks"])

    name = "your subclass" if users_components else _ESTIMATORS_OF_1.get(kind, "NeuralNetRegressor")
    return {"class": name, "is_own": not users_components, "params": params, "missing": missing}


def _infer_modules(state: State, given: Params, params: State, missing: dict[str, str]) -> None:
    kind = state["task"]["kind"]
    for name in sorted(state["layers"].keys() & {"module", "critic"}):
        settings = _mlp_settings(state["layers"][name], state["components"][name])
        spec = given.get(name)
        if settings is None and not any(key.startswith(f"{name}__") for key in given):
            missing[name] = "the class or instance; for an MLP with dropout, only its settings"
        elif spec is None or getattr(spec, "__name__", "") == "MLP":
            params.update({f"{name}__{key}": value for key, value in (settings or {}).items()})
            if name == "critic" and kind == "general":  # only a GAN has one by default
                params[name] = {plain.TAG: "netwrap.MLP"}
    weights = state["components"].get("module", {})
    if kind == "generation" and "0.weight" in weights:
        params["latent_dim"] = weights["0.weight"].shape[1]


def _infer_optimizers(state: State, given: Params, params: State, missing: dict[str, str]) -> None:
    for name, optimizer in state["optimizers"].items():
        if name not in given and optimizer["kind"] in vars(torch.optim):
            params[name] = {plain.TAG: f"torch.optim.{optimizer['kind']}"}
            params.update({f"{name}__{key}": x for key, x in optimizer["settings"].items()})
        else:
            missing[name] = optimizer["kind"]
        if len(optimizer["groups"]) > 1:
            missing["param_groups"] = "several groups"
    if "optimizer__lr" in params:
        params["lr"] = params.pop("optimizer__lr")


def _mlp_settings(layers: list[str], weights: Mapping[str, torch.Tensor]) -> State | None:
    """Read an `MLP` off its layers, if it has no others. A dropout rate is not in the file."""
    places = [str(place) for place in range(len(layers))]
    activations = set(layers[1::2])
    is_mlp = (
        list(getattr(weights, "_metadata", ())) == ["", *places]  # torch's list of all layers
        and list(weights) == [f"{at}.{key}" for at in places[::2] for key in ("weight", "bias")]
        and set(layers[::2]) == {"Linear"}
        and layers[-1] == "Linear"
        and len(activations) <= 1
        and activations <= _ACTIVATIONS_OF_1
    )
    if not is_mlp:
        return None
    hidden = tuple(len(weights[f"{at}.bias"]) for at in places[:-1:2])
    if not hidden:
        return {"hidden": hidden}
    return {"hidden": hidden, "activation": layers[1].lower()}


# --- Hashes -------------------------------------------------------------------------------------

_OLD_NAMES = {new: old for old, new in MOVED.items() if new is not None}


def old_folder_names(
    estimator_type: type,
    params: Params,
    callbacks: Sequence[tuple[str, object]],
    call: Params,
    data: SharedData,
) -> list[str]:
    """Return the names that a fit's checkpoint folder has in formats 2 and 1.

    Call it before any other hash of `data`, so that one reading of a dataset serves all.
    """
    data.item_digests.append(_item_digest_of_1)
    instances = {name: part for name, part in params.items() if isinstance(part, nn.Module)}
    described = {**params, **{name: _repr_of_2(part) for name, part in instances.items()}}
    fit = (estimator_type, sorted(described.items()), callbacks, {**call, "trains": True})

    settings = _HasherOf2(data, reads_code=False).fingerprint(fit)
    code = _HasherOf2(data, reads_code=True).fingerprint((fit, instances))
    name_of_1 = _HasherOf1(data, reads_code=True).fingerprint(fit)
    if instances:
        name_of_1 += "-" + _HasherOf1(data, reads_code=True).fingerprint(instances)[:12]
    return [f"{settings}-{code[:12]}", name_of_1]


def hasher_of_file(state: State) -> type[Hasher] | None:
    """Return what has hashed the settings and plain objects in a file, unless it is today's."""
    return _HasherOf2 if state.get("has_digests_of_2") else None


def fingerprint_of_rows(batch: object) -> str:
    """Hash the rows of a checkpoint's probe, in the way that all formats share."""
    return _HasherOf2(SharedData(), reads_code=True).fingerprint(batch)


def _repr_of_2(module: nn.Module) -> str:
    text = repr(module).replace("): TableNumbers(", "): _Numbers(")
    return text.replace("): TableCategories(", "): _Categories(")


def _item_digest_of_1(item: object, data: SharedData, opened: set[int]) -> bytes:
    return _HasherOf1(data, reads_code=True, opened=opened).digest(item)


def _old_name(value: Code) -> tuple[str, str]:
    """Return the module and the qualified name that a class or function was released with."""
    outer, dot, inner = value.__qualname__.partition(".")
    old = _OLD_NAMES.get(f"{value.__module__}.{outer}".removeprefix("netwrap."))
    if old is None or not is_from_netwrap(value):
        return value.__module__, value.__qualname__
    module, _, name = old.rpartition(".")
    return f"netwrap.{module}", name + dot + inner


class _HasherOf2(Hasher):
    """It sees private names and the layout of code, and nothing of what TorchScript computes."""

    item_digest = staticmethod(_item_digest_of_1)

    def full_name(self, value: Code) -> list[object]:
        return list(_old_name(value))

    def name_parts(self, value: Code) -> list[object]:
        name, *made_with = closure_name_parts(value)
        if isinstance(value, type) and is_from_netwrap(value):
            name = _old_name(value)[1]
        return [name, *made_with]

    def object_parts(self, value: object) -> list[object]:
        if type(value) is Batch:  # it had only these fields
            return [Batch, (Batch,), [value.X, value.y, value.weight, value.n_rows], None, None]
        return super().object_parts(value)

    def attribute_parts(self, value: Any, attributes: State) -> object:
        if type(value) is _public("stored.TableNumbers"):
            n_numbers, n_mixtures, _ = value.weight.shape
            attributes = {**attributes, "width": n_numbers * (1 + n_mixtures)}
        undone = [(new, old) for old, new in reversed(_renames(type(value)))]
        return _renamed(without_added_defaults(type(value), attributes), undone)

    def is_generated(self, kind: Any, name: str) -> bool:
        if name != "set_predict_request":
            return False
        # scikit-learn adds it for `return_std`, which format 1 did not have.
        return is_from_netwrap(kind.predict) or len(keywords(kind.predict)[0]) <= 2

    def scripted_parts(self, value: object) -> list[object]:
        if isinstance(value, nn.Module):
            return self.module_parts(value)
        return self.object_parts(value)

    def code_parts(self, code: types.CodeType) -> list[object]:
        """List the instructions with their arguments, without docstrings and line numbers."""
        steps = [step for step in dis.get_instructions(code) if step.opname != "NOP"]
        parts: list[object] = [code.co_varnames]
        for step, following in itertools.pairwise([*steps, steps[-1]]):
            stored = [each.argval for each in (step, following) if each.opname == "STORE_NAME"]
            if "__doc__" in stored or "__firstlineno__" in stored:
                continue
            if step.opcode in dis.hasconst and step.arg is not None:
                parts += [step.opname, code.co_consts[step.arg]]
            else:
                parts += [step.opname, step.argval]
        return parts


class _HasherOf1(_HasherOf2):
    """It sees docstrings too."""

    def code_parts(self, code: types.CodeType) -> list[object]:
        return [code.co_code, code.co_consts, code.co_names, code.co_varnames]
