"""`netwrap.load`."""

import io
import os
from collections.abc import Mapping
from typing import Any, BinaryIO

from sklearn.base import clone
from torch import nn

from netwrap import callbacks, distances
from netwrap._data.sequences import pack_sequences, pad_sequences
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
from netwrap._tabular.estimators import TabularClassifier, TabularRegressor
from netwrap._utils.errors import warn
from netwrap._utils.exports import is_own
from netwrap._utils.params import with_prefix

_ESTIMATORS: dict[str, type] = {
    kind.__name__: kind
    for kind in (
        *(NeuralNet, NeuralNetClassifier, NeuralNetRegressor, NeuralNetGAN),
        *(NeuralNetEnsemble, TabularClassifier, TabularRegressor),
    )
}
# No prediction depends on these, nor on the parameters that they are a prefix of.
_FOR_TRAINING = (
    *("callbacks", "scoring", "valid_split", "random_state", "class_weight"),
    *("optimizer", "critic_optimizer", "param_groups", "lr"),
)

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

    Warns
    -----
    UserWarning
        If a parameter that only training needs is in neither place. It then has its default.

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
    lacking: dict[str, dict[str, str]] = {"needed": {}, "dropped": {}}
    with entries.reading(name):
        is_old = "estimator" not in content
        entry = infer_estimator(form.checked(content, name), params) if is_old else None
    with entries.reading(name, ValueError, RuntimeError):
        plan = _plan(content["estimator"] if entry is None else entry, params, lacking)
    if needed := lacking["needed"]:
        example = ", ".join(f"{key}=..." for key in needed)
        more = f" Only training needs {_listed(lacking['dropped'])}." * bool(lacking["dropped"])
        raise ValueError(
            f"{name} does not hold {_listed(needed)}. Call netwrap.load(path, {example}).{more}"
        )
    if any("optimizer" in key or "param_groups" in key for key in lacking["dropped"]):
        with entries.reading(name):
            for state in content.get("members", [content]):
                state["optimizers"], state["callbacks"] = {}, {}
    try:
        estimator = _build(*plan)
        if is_own(type(estimator).load):
            estimator._restore(content, name)
        else:  # a subclass's own method
            estimator.load(source if is_path else io.BytesIO(source.getvalue()))
    except Exception as error:  # a constructor may refuse what the file says in any way
        message = str(error) if str(error).startswith(name) else f"{name} cannot be loaded: {error}"
        hint = " This file holds no parameters: pass those of the saved net." * is_old
        raise ValueError(message + hint) from error
    if lacking["dropped"]:
        warn(
            f"{name} does not hold {_listed(lacking['dropped'])}. The estimator predicts as it "
            "did, but has the defaults for these. To train as before, pass them to netwrap.load."
        )
    if is_old and not {"module", "criterion"} <= params.keys():
        warn(
            f"{name} is of a format without parameters. Plain layers were taken for the built-in "
            "MLP, and the rest has its defaults. Pass module and criterion (None if they were "
            "the defaults), and whatever else you had set."
        )
    return estimator


def _plan(
    entry: Any, given: Mapping[str, Any], lacking: dict[str, dict[str, str]], prefix: str = ""
) -> tuple[Any, dict[str, Any], Any]:
    """Return an estimator's class, its parameters and the plan of its net. Note what is lacking."""
    given, inner = dict(given), None
    kind = given.pop("estimator_class", None)
    if kind is None and entry["is_own"]:
        if entry["class"] not in _ESTIMATORS:
            raise ValueError(f"netwrap has no estimator {entry['class']!r:.80}")
        kind = _ESTIMATORS[entry["class"]]
    elif kind is None:
        lacking["needed"][f"{prefix}estimator_class"] = entry["class"]
    if "estimator" in entry and "estimator" not in given:
        nested = with_prefix(given, "estimator")
        inner = _plan(entry["estimator"], nested, lacking, f"{prefix}estimator__")
        given = {key: x for key, x in given.items() if not key.startswith("estimator__")}
    # The settings of an instance, or of other callbacks, would have nothing to act on.
    gone = {key for key, x in given.items() if isinstance(x, nn.Module)}
    gone |= {"callbacks"} & given.keys() - entry["missing"].keys()
    for key, what in entry["missing"].items():
        if key not in given and key.partition("__")[0] not in gone:
            is_spare = key.partition("__")[0] in _FOR_TRAINING
            lacking["dropped" if is_spare else "needed"][prefix + key] = what
            gone |= {key, "param_groups"} if key.endswith("optimizer") else {key}
    stored = {k: x for k, x in entry["params"].items() if k.partition("__")[0] not in gone}
    params = {key: plain.decode(x) for key, x in stored.items() if key not in given}
    if "lr" in given or "optimizer__lr" in given:  # only one of the two may be set
        params = {key: x for key, x in params.items() if key not in ("lr", "optimizer__lr")}
    if str(params.get("device", "cpu")) != "cpu":  # a file demands no device
        params["device"] = "auto"
    return kind, params | given, inner


def _build(kind: Any, params: dict[str, Any], inner: Any) -> Any:
    if inner is None and "estimator" not in params:
        return kind(**params)
    nested = {key: params.pop(key) for key in list(params) if key.startswith("estimator__")}
    net = _build(*inner) if inner else params.pop("estimator")
    return kind(estimator=clone(net) if nested else net, **params).set_params(**nested)


def _listed(lacking: Mapping[str, str]) -> str:
    return ", ".join(f"{key} ({what!s:.80})" for key, what in lacking.items())
