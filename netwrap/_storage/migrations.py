"""What earlier releases stored, brought up to the current form."""

import copy
import sys
import types
from typing import Any

from netwrap._utils.exports import is_own

_KINDS_OF_1 = {
    "Task": "general",
    "Classification": "classification",
    "Regression": "regression",
    "Generation": "generation",
}
# What a task of format 1 did, where it lacks an attribute.
_TASK_OF_1 = {
    **dict.fromkeys(("weight_of_class", "reshaped", "output_shape")),
    **{"output": "auto", "exclusive": False, "constant": False},
}
# By entry, the fields that format 2 may lack, with the values under which a model does as it did.
# A task takes only the fields of its own kind.
_LACKED_BY_2: dict[str, dict[str, Any]] = {
    "task": {
        "listed": False,
        "heads": {},
        "output": "auto",
        "target_names": None,
        "ignore_label": None,
        "label_mask": None,
        "seen": None,
        "shares_scale": False,
        "stays_positive": False,
        "keeps_threshold": False,
        "awaits_scale": False,
        "offsets": None,
        "spread_factor": None,
    },
    "schema": {"table": None},
    "progress": {
        "weights_seen": (0.0, 0.0),
        "calibrated_on": float("inf"),
        "splits_at_random": True,
    },
}

# Pickles and the names of checkpoint folders of format 1 spell out where these were defined.
# They also name the private tasks, `Loss`, `Reader`, `Schema` and `Monitor`: list one that moves.
_HOMES_OF_1 = {
    "_accumulators": "Accumulator",
    "_components": "Component Infer",
    "_data.batch": "Batch",
    "_data.rows": "Rows",
    "_data.sequences": "pack_sequences pad_sequences",
    "_ensemble": "CheckpointEnsemble",
    "_estimators.classifier": "NeuralNetClassifier",
    "_estimators.gan": "NeuralNetGAN",
    "_estimators.net": "NeuralNet",
    "_estimators.regressor": "NeuralNetRegressor",
    "_exceptions": "NonFiniteLossError",
    "_history": "History",
    "_mlp": "MLP",
    "_nested": "to_device",
    "_training.callback": "Callback",
    "_training.context": "Context",
    "_training.model": "Model Progress",
    "_training.runtime": "Runtime",
    "callbacks._annealing": "SignalAnnealing",
    "callbacks._averaging": "WeightAveraging",
    "callbacks._checkpoint": "Checkpoint",
    "callbacks._freezing": "Freeze",
    "callbacks._loggers": "TensorBoard WandB",
    "callbacks._measuring": "BatchHistory PhaseTimer",
    "callbacks._metric": "Metric",
    "callbacks._mixup": "Mixup",
    "callbacks._pseudo_label": "PseudoLabel",
    "callbacks._scheduling": "LRScheduler",
    "callbacks._stopping": "EarlyStopping",
}
_HOME_OF = {name: home for home, names in _HOMES_OF_1.items() for name in names.split()}


def migrate(state: dict[str, Any]) -> dict[str, Any]:
    """Return a stored state in the current format."""
    if state["netwrap_format"] == 1:
        state = _from_1_to_2(state)
    if state["netwrap_format"] == 2:
        state = _from_2_to_3(state)
    return state


def _from_1_to_2(state: dict[str, Any]) -> dict[str, Any]:
    kind = state["task"]["kind"]
    task = {"kind": _KINDS_OF_1.get(kind, kind), **_TASK_OF_1, **state["task"]["state"]}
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


def _from_2_to_3(state: dict[str, Any]) -> dict[str, Any]:
    state = {**state, "callback_attributes": {}}
    completed = {name: copy.deepcopy(fields) | state[name] for name, fields in _LACKED_BY_2.items()}
    return {**state, **completed, "netwrap_format": 3}


def from_pickle_of_1(model: Any) -> dict[str, Any]:
    """Describe the private object that a pickle of format 1 holds, as `form.for_pickle` would."""
    return {
        "netwrap_format": 1,
        "task": {"kind": type(model.task).__name__, "state": vars(model.task)},
        "schema": vars(model.schema),
        "features": {},  # they are attributes of the estimator
        "dtype": str(model.runtime.dtype),
        "progress": vars(model.progress),
        "history": model.history,
        "params": model.params,
        "is_main": model.is_main,
        "objects": {key: vars(model)[key] for key in ("components", "optimizers", "callbacks")},
    }


def first_home(value: Any) -> str:
    """Return the module that a class or function of netwrap was released in."""
    home = _HOME_OF.get(value.__qualname__.partition(".")[0])
    return f"netwrap.{home}" if home and is_own(value) else value.__module__


def install_first_homes(public: dict[str, Any]) -> None:
    """Let pickle find the names of format 1. A private class comes back as a plain record."""
    for name, home in _HOME_OF.items():
        module = sys.modules.setdefault(f"netwrap.{home}", types.ModuleType(f"netwrap.{home}"))
        setattr(module, name, public.get(name) or type(name, (), {}))
