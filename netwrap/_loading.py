"""`netwrap.load`: rebuilding an estimator from its file."""

import importlib
import io
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from sklearn.base import clone
from torch import nn

from netwrap import callbacks, distances
from netwrap._data.sequences import pack_sequences, pad_sequences
from netwrap._estimators.gan import NeuralNetGAN
from netwrap._history.history import History
from netwrap._model.components import Infer
from netwrap._model.parameters import PARAMETERS
from netwrap._modules.mlp import MLP
from netwrap._modules.tabular import TabularMLP
from netwrap._storage import file, form, legacy, plain
from netwrap._storage.absent import Absent, AbsentGaussianLoss, AbsentLoss
from netwrap._utils.origins import is_from_netwrap
from netwrap._utils.params import with_prefix
from netwrap._utils.types import Params, State

_LONGEST_SHOWN = 80  # characters of a text from the file, in a message
_RATES = ("lr", "optimizer__lr")  # only one of the two may be set

# The objects of netwrap that a file can hold as parameters.
plain.register(
    {
        "MLP": MLP,
        "TabularMLP": TabularMLP,
        "History": History,
        "pack_sequences": pack_sequences,
        "pad_sequences": pad_sequences,
        "NeuralNetGAN.score": NeuralNetGAN.score,
        **{f"callbacks.{name}": getattr(callbacks, name) for name in callbacks.__all__},
        **{f"distances.{name}": getattr(distances, name) for name in distances.__all__},
        **{f"Infer.{size.name}": size for size in Infer},
    }
)


@dataclass
class _Plan:
    """How to build an estimator."""

    kind: Any = None  # its class
    params: State = field(default_factory=dict)
    inner: "_Plan | None" = None  # of an ensemble's net
    needed: dict[str, str] = field(default_factory=dict)  # what each lacking parameter was
    absent: dict[str, Absent] = field(default_factory=dict)  # those that only training needs
    deferred: State = field(default_factory=dict)  # parameters to set once the weights are in


def load(path: str | os.PathLike[str] | BinaryIO, **params: Any) -> Any:
    """Rebuild a fitted estimator from a file that ``save`` or a checkpoint wrote.

    No code from the file runs, and nothing that it names is imported. So your own classes and
    functions, module instances with weights and large arrays come through ``params``.
    Without a loss, an optimizer or callbacks of your own, the estimator predicts, and training
    asks for them.

    Parameters
    ----------
    path : str, path-like or binary file object
    **params
        Parameters that the file lacks, or that replace its own, as in ``module=MyModule`` or
        ``device="cpu"``. Those of an ensemble's net begin with ``estimator__``. For your own
        subclass of an estimator, pass it as ``estimator_class``.

    Returns
    -------
    estimator

    Raises
    ------
    ValueError
        If the file is truncated, damaged, foreign or of a newer format, if its network is far
        larger than its weights, or if predictions need a parameter that is in neither place.
        The error names all of those.

    Examples
    --------
    >>> import io
    >>> from sklearn.datasets import load_iris
    >>> net = NeuralNetClassifier(module__hidden=(8,)).fit(*load_iris(return_X_y=True))
    >>> net.save(buffer := io.BytesIO())
    >>> load(io.BytesIO(buffer.getvalue()))
    NeuralNetClassifier(module__hidden=(8,))
    """
    source = path if isinstance(path, str | os.PathLike) else file.in_memory(path)
    content = file.read(source)
    name = file.name_of(path)
    plan = _plan_for_file(content, params, name)
    try:
        estimator = _build(plan)
        if is_from_netwrap(type(estimator).load):
            estimator._restore(content, name)
        elif isinstance(source, io.BytesIO):  # a subclass's method gets the file from its start
            estimator.load(io.BytesIO(source.getvalue()))
        else:
            estimator.load(source)
    except Exception as error:  # a constructor may refuse what the file says in any way
        message = str(error) if str(error).startswith(name) else f"{name} cannot be loaded: {error}"
        if "estimator" not in content:
            message += " This file holds no parameters: pass those of the saved net."
        raise ValueError(message) from error

    estimator.set_params(**plan.deferred)
    if plan.inner is not None:
        for net in (estimator.estimator, *estimator.estimators_):
            net.set_params(**plan.inner.deferred)
    return estimator


def _plan_for_file(content: State, given: Params, name: str) -> _Plan:
    """Plan the estimator, and take out of `content` the state that it will have no place for."""
    with file.reading(name):
        states = content.get("members", [content])
        if "estimator" in content:
            entry = content["estimator"]
        else:
            entry = legacy.infer_estimator(form.checked(content, name), given)
    with file.reading(name, ValueError, RuntimeError):
        plan = _plan(entry, given, states[0])
    plans = [plan] if plan.inner is None else [plan, plan.inner]
    _check_complete(plans, name)
    with file.reading(name):
        for state in states:
            _drop_state_of_absent(state, plans[-1])
    return plan


def _plan(entry: State, given: Params, state: State, prefix: str = "") -> _Plan:
    """Join what a file's `entry` says of an estimator, and what the user has `given`."""
    given = dict(given)
    plan = _Plan(given.pop("estimator_class", None))
    if plan.kind is None:
        if entry["is_own"]:
            plan.kind = _stock_estimator(entry["class"])
        else:
            plan.needed[f"{prefix}estimator_class"] = entry["class"]
    if "estimator" in entry and "estimator" not in given:
        nested = with_prefix(given, "estimator")
        plan.inner = _plan(entry["estimator"], nested, state, f"{prefix}estimator__")
        given = {key: x for key, x in given.items() if not key.startswith("estimator__")}

    # The stored settings of these would have nothing to act on: an instance, or other callbacks.
    replaced = {key for key, value in given.items() if isinstance(value, nn.Module)}
    if "callbacks" in given and "callbacks" not in entry["missing"]:
        replaced.add("callbacks")

    # The task has noted what the criterion says of the output, once the module has seen rows.
    # A subclass may predict with it, though.
    needs_criterion = not (entry["is_own"] and state["schema"]["is_probed"])
    for key, what in entry["missing"].items():
        # A `random_state` is not needed, as the file has the seed.
        if key in given or _owner(key) in replaced or key == "random_state":
            continue
        if _is_needed_to_predict(_owner(key), needs_criterion):
            plan.needed[prefix + key] = what
        else:
            plan.absent[key] = Absent(prefix + key, str(what)[:_LONGEST_SHOWN])

    plan.params = _stored_params(entry, given, replaced) | given
    if plan.kind is not None:
        plan.params = legacy.changed_defaults(plan.kind) | plan.params
    _defer_absent(plan)
    _stand_in_for_criterion(plan, state["task"])
    return plan


def _stock_estimator(name: str) -> type:
    """Return the public estimator of this name. A file can name any that has a `load` method."""
    package = importlib.import_module("netwrap")  # it imports this file
    kind = vars(package).get(name) if name in package.__all__ else None
    if not (isinstance(kind, type) and hasattr(kind, "get_params") and hasattr(kind, "load")):
        raise ValueError(f"netwrap has no estimator {repr(name)[:_LONGEST_SHOWN]}")
    return kind


def _owner(key: str) -> str:
    """Return the parameter that `key` is, or is a setting of."""
    return key.partition("__")[0]


def _is_needed_to_predict(name: str, needs_criterion: bool) -> bool:
    if name == "criterion":
        return needs_criterion
    return name not in PARAMETERS or PARAMETERS[name].predicts


def _stored_params(entry: State, given: Params, replaced: set[str]) -> State:
    """Decode the parameters of the file that the user has not overruled."""
    has_new_rate = any(key in given for key in _RATES)
    params = {}
    for key, value in entry["params"].items():
        if key in given or _owner(key) in replaced or (key in _RATES and has_new_rate):
            continue
        params[key] = plain.decode(value)
    if str(params.get("device", "cpu")) != "cpu":  # a file demands no device
        params["device"] = "auto"
    return params


def _defer_absent(plan: _Plan) -> None:
    """Put off what is absent, and its settings: the estimator is built with the defaults."""
    owners = set(map(_owner, plan.absent))
    if any(owner.endswith("optimizer") for owner in owners):
        owners.add("param_groups")
    for key in list(plan.params):
        if _owner(key) in owners:
            plan.deferred[key] = plan.params.pop(key)
    plan.deferred.update(plan.absent)


def _stand_in_for_criterion(plan: _Plan, task: State) -> None:
    """If the criterion is absent, build the model with one that refuses to compute a loss."""
    lacking = [value for key, value in plan.absent.items() if key.startswith("criterion")]
    if not lacking:
        return
    absent = lacking[0]
    heads = [*(task.get("heads") or ()), *(plan.params.get("loss_weights") or ())]
    if heads:
        plan.params["criterion"] = {head: AbsentLoss(absent) for head in heads}
        if "criterion" in plan.absent:
            plan.deferred["criterion"] = dict.fromkeys(heads, absent)
    elif task["kind"] == "gaussian":
        plan.params["criterion"] = AbsentGaussianLoss(absent)
    else:
        plan.params["criterion"] = AbsentLoss(absent)


def _check_complete(plans: list[_Plan], name: str) -> None:
    """Raise an error that names all that the user must pass, if there is anything."""
    needed = {key: what for plan in plans for key, what in plan.needed.items()}
    if not needed:
        return
    example = ", ".join(f"{key}=..." for key in needed)
    message = f"{name} does not hold {_listed(needed)}. Call netwrap.load(path, {example})."
    absent = {each.name: each.what for plan in plans for each in plan.absent.values()}
    if absent:
        message += f" Only training needs {_listed(absent)}."
    raise ValueError(message)


def _listed(lacking: Mapping[str, str]) -> str:
    return ", ".join(f"{key} ({str(what)[:_LONGEST_SHOWN]})" for key, what in lacking.items())


def _drop_state_of_absent(state: State, plan: _Plan) -> None:
    """Take out of a net's state what would not fit the stand-ins that it is built with."""
    owners = set(map(_owner, plan.absent))
    criterion_weights = None
    if "criterion" in owners:
        criterion_weights = state["components"].pop("criterion", None)
        state.get("attributes", {}).pop("criterion", None)
    has_other_optimizer = any("optimizer" in key or key == "param_groups" for key in owners)
    if criterion_weights or has_other_optimizer:  # the optimizer may have trained those weights
        state["optimizers"] = {}
        state["callbacks"] = {}
    member_params = state.get("params", {})
    for key in list(member_params):
        if _owner(key) in owners:
            del member_params[key]


def _build(plan: _Plan) -> Any:
    params = dict(plan.params)
    if plan.inner is None and "estimator" not in params:
        return plan.kind(**params)

    net = params.pop("estimator") if plan.inner is None else _build(plan.inner)
    nested = {key: params.pop(key) for key in list(params) if key.startswith("estimator__")}
    if nested:
        net = clone(net)  # the user's net must not change
    return plan.kind(estimator=net, **params).set_params(**nested)
