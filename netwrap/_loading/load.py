"""`netwrap.load`."""

import io
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from sklearn.base import clone
from torch import nn

from netwrap import callbacks, distances
from netwrap._data.sequences import pack_sequences, pad_sequences
from netwrap._ensembles.checkpoints import CheckpointEnsemble
from netwrap._ensembles.ensemble import NeuralNetEnsemble
from netwrap._estimators.classifier import NeuralNetClassifier
from netwrap._estimators.gan import NeuralNetGAN
from netwrap._estimators.net import NeuralNet
from netwrap._estimators.regressor import NeuralNetRegressor
from netwrap._history.history import History
from netwrap._loading.inferring import infer_estimator
from netwrap._model.components import Infer
from netwrap._modules import tabular
from netwrap._modules.mlp import MLP
from netwrap._storage import entries, file, form, known, plain
from netwrap._storage.absent import Absent, AbsentGaussianLoss, AbsentLoss
from netwrap._storage.form import State
from netwrap._tabular.estimators import TabularClassifier, TabularRegressor
from netwrap._utils.exports import is_own
from netwrap._utils.params import with_prefix

_ESTIMATORS: dict[str, type] = {
    kind.__name__: kind
    for kind in (
        *(NeuralNet, NeuralNetClassifier, NeuralNetRegressor, NeuralNetGAN),
        *(CheckpointEnsemble, NeuralNetEnsemble, TabularClassifier, TabularRegressor),
    )
}
# No prediction depends on these, nor on the parameters that they are a prefix of.
_FOR_TRAINING = (
    *("callbacks", "scoring", "valid_split", "class_weight"),
    *("optimizer", "critic_optimizer", "param_groups", "lr"),
)


@dataclass
class _Plan:
    """How to build an estimator."""

    kind: Any = None
    params: dict[str, Any] = field(default_factory=dict)
    inner: "_Plan | None" = None  # of an ensemble's net
    needed: dict[str, str] = field(default_factory=dict)  # what each lacking parameter was
    absent: dict[str, Absent] = field(default_factory=dict)  # those that only training needs
    later: dict[str, Any] = field(default_factory=dict)  # to set once the weights are in


known.register(
    {each.__name__: each for each in (MLP, History, pack_sequences, pad_sequences)}
    | {name: x for name, x in vars(tabular).items() if isinstance(x, type) and is_own(x)}
    | {f"callbacks.{name}": vars(callbacks)[name] for name in callbacks.__all__}
    | {f"distances.{name}": vars(distances)[name] for name in distances.__all__}
    | {f"Infer.{size.name}": size for size in Infer}
    | {"NeuralNetGAN.score": NeuralNetGAN.score}
)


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
    is_path = isinstance(path, str | os.PathLike)
    source: Any = path if is_path else file.in_memory(path)
    content, name = file.read(source), file.name_of(path)
    is_old = "estimator" not in content
    with entries.reading(name):
        if is_old:
            states = [form.checked(content, name)]
            entry = infer_estimator(states[0], params)
        else:
            states = content.get("members", [content])
            entry = content["estimator"]
    with entries.reading(name, ValueError, RuntimeError):
        plan = _plan(entry, params, states[0])
    plans = [plan, plan.inner] if plan.inner else [plan]
    _check_complete(plans, name)
    with entries.reading(name):
        for state in content.get("members", [content]):
            _drop_state_of_absent(state, plans[-1])
    try:
        estimator = _build(plan)
        if is_own(type(estimator).load):
            estimator._restore(content, name)
        else:  # a subclass's own method
            estimator.load(source if is_path else io.BytesIO(source.getvalue()))
    except Exception as error:  # a constructor may refuse what the file says in any way
        message = str(error) if str(error).startswith(name) else f"{name} cannot be loaded: {error}"
        hint = " This file holds no parameters: pass those of the saved net." * is_old
        raise ValueError(message + hint) from error
    estimator.set_params(**plan.later)
    if plan.inner:
        for net in (estimator.estimator, *estimator.estimators_):
            net.set_params(**plan.inner.later)
    return estimator


def _plan(entry: State, given: Mapping[str, Any], state: State, prefix: str = "") -> _Plan:
    """Join what a file's `entry` says of an estimator, and what the user has `given`."""
    given = dict(given)
    plan = _Plan(given.pop("estimator_class", None))
    if plan.kind is None and entry["is_own"]:
        if entry["class"] not in _ESTIMATORS:
            raise ValueError(f"netwrap has no estimator {entry['class']!r:.80}")
        plan.kind = _ESTIMATORS[entry["class"]]
    elif plan.kind is None:
        plan.needed[f"{prefix}estimator_class"] = entry["class"]
    if "estimator" in entry and "estimator" not in given:
        nested = with_prefix(given, "estimator")
        plan.inner = _plan(entry["estimator"], nested, state, f"{prefix}estimator__")
        given = {key: x for key, x in given.items() if not key.startswith("estimator__")}

    # The settings of an instance, or of other callbacks, would have nothing to act on.
    replaced = {key for key, x in given.items() if isinstance(x, nn.Module)}
    replaced |= {"callbacks"} & given.keys() - entry["missing"].keys()
    # The task has noted what the criterion says of the output, once the module has seen rows.
    # A subclass may predict with it, though.
    needs_criterion = not (entry["is_own"] and state["schema"]["is_probed"])
    for key, what in entry["missing"].items():
        owner = key.partition("__")[0]
        if key in given or owner in replaced or key == "random_state":  # the file has the seed
            continue
        if owner in _FOR_TRAINING or (owner == "criterion" and not needs_criterion):
            plan.absent[key] = Absent(prefix + key, f"{what!s:.80}")
        else:
            plan.needed[prefix + key] = what

    stored = {k: x for k, x in entry["params"].items() if k.partition("__")[0] not in replaced}
    params = {key: plain.decode(x) for key, x in stored.items() if key not in given}
    if "lr" in given or "optimizer__lr" in given:  # only one of the two may be set
        params = {key: x for key, x in params.items() if key not in ("lr", "optimizer__lr")}
    if str(params.get("device", "cpu")) != "cpu":  # a file demands no device
        params["device"] = "auto"
    plan.params = params | given
    _build_without_absent(plan, state["task"])
    return plan


def _build_without_absent(plan: _Plan, task: State) -> None:
    """Put off the settings of what is absent, and give the model a criterion that refuses."""
    owners = {key.partition("__")[0] for key in plan.absent}
    if any(owner.endswith("optimizer") for owner in owners):
        owners.add("param_groups")
    for key in list(plan.params):
        if key.partition("__")[0] in owners:
            plan.later[key] = plan.params.pop(key)
    plan.later |= plan.absent
    loss = next((x for key, x in plan.absent.items() if key.startswith("criterion")), None)
    if loss is None:
        return
    heads = [*(task.get("heads") or ()), *(plan.params.get("loss_weights") or ())]
    if heads:
        plan.params["criterion"] = {head: AbsentLoss(loss) for head in heads}
        if "criterion" in plan.absent:
            plan.later["criterion"] = dict.fromkeys(heads, loss)
    elif task["kind"] == "gaussian":
        plan.params["criterion"] = AbsentGaussianLoss(loss)
    else:
        plan.params["criterion"] = AbsentLoss(loss)


def _check_complete(plans: list[_Plan], name: str) -> None:
    needed = {key: what for plan in plans for key, what in plan.needed.items()}
    if not needed:
        return
    example = ", ".join(f"{key}=..." for key in needed)
    message = f"{name} does not hold {_listed(needed)}. Call netwrap.load(path, {example})."
    if absent := {each.name: each.what for plan in plans for each in plan.absent.values()}:
        message += f" Only training needs {_listed(absent)}."
    raise ValueError(message)


def _drop_state_of_absent(state: State, plan: _Plan) -> None:
    """Take out of a net's state what would not fit the stand-ins that it is built with."""
    owners = {key.partition("__")[0] for key in plan.absent}
    has_other_parameters = False
    if "criterion" in owners:
        has_other_parameters = bool(state["components"].pop("criterion", None))
        state.get("attributes", {}).pop("criterion", None)
    if has_other_parameters or any("optimizer" in key or key == "param_groups" for key in owners):
        state["optimizers"] = {}
        state["callbacks"] = {}
    for key in [key for key in state.get("params", ()) if key.partition("__")[0] in owners]:
        del state["params"][key]  # those of a member


def _build(plan: _Plan) -> Any:
    params = dict(plan.params)
    if plan.inner is None and "estimator" not in params:
        return plan.kind(**params)
    nested = {key: params.pop(key) for key in list(params) if key.startswith("estimator__")}
    net = _build(plan.inner) if plan.inner else params.pop("estimator")
    return plan.kind(estimator=clone(net) if nested else net, **params).set_params(**nested)


def _listed(lacking: Mapping[str, str]) -> str:
    return ", ".join(f"{key} ({what!s:.80})" for key, what in lacking.items())
