"""A net on its own or at the end of a pipeline, and the steps before it."""

import copy
from typing import Any

from sklearn.base import BaseEstimator, clone
from sklearn.pipeline import Pipeline

from netwrap._estimators.base import BaseNet


def last_step(estimator: BaseEstimator) -> tuple[str, Any]:
    """Return the prefix of the last step's parameters, and that step."""
    if not _is_pipeline(estimator):
        return "", estimator
    name, step = estimator.steps[-1]
    prefix, last = last_step(step)
    return f"{name}__{prefix}", last


def configured(base: BaseEstimator, parameters: dict[str, Any]) -> BaseEstimator:
    """Return an unfitted copy of `base` with a candidate's parameters."""
    estimator = _unfitted(base).set_params(**{k: _unfitted(v) for k, v in parameters.items()})
    prefix, net = last_step(estimator)
    if isinstance(net, BaseNet):  # candidates can share a run only if they hold the same objects
        own = {k.removeprefix(prefix): v for k, v in parameters.items() if k.startswith(prefix)}
        net.set_params(**own)
    return estimator


def fit_earlier_steps(estimator: BaseEstimator, data: dict) -> tuple[BaseEstimator, dict]:
    """Return a copy with all steps but the last fitted, and the arguments that the last gets."""
    estimator, given = _unfitted(estimator), dict[str, Any]()
    last_step(estimator)[1].fit = lambda X, y=None, **params: given.update(params, X=X, y=y)
    estimator.fit(**data)
    return estimator, given


def ending_in(fitted: BaseEstimator, net: BaseNet | None) -> BaseEstimator:
    """Return a pipeline with the earlier steps of `fitted`, and `net` as the last."""
    if not _is_pipeline(fitted):
        return net
    (name, step), twin = fitted.steps[-1], copy.copy(fitted)
    twin.steps = [*fitted.steps[:-1], (name, ending_in(step, net))]
    return twin


def _unfitted(estimator: Any) -> Any:
    """Clone all but the net, whose module `fit` copies anyway."""
    net = last_step(estimator)[1]
    net = copy.copy(net) if isinstance(net, BaseNet) else clone(net, safe=False)
    return ending_in(clone(ending_in(estimator, None), safe=False), net)


def _is_pipeline(estimator: Any) -> bool:
    return type(estimator) is Pipeline and bool(estimator.steps)
