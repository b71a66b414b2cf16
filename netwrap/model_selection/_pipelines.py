"""A net on its own or at the end of a pipeline, and the steps before it."""

import copy
from collections.abc import Mapping
from typing import Any

from sklearn.base import clone
from sklearn.pipeline import Pipeline

from netwrap._estimators.base import BaseNet


def last_step(estimator: Any) -> tuple[str, Any]:
    """Return the prefix of the last step's parameters, and that step."""
    if not _is_pipeline(estimator):
        return "", estimator
    name, step = estimator.steps[-1]
    prefix, last = last_step(step)
    return f"{name}__{prefix}", last


def configured(base: Any, parameters: Mapping[str, Any] | None) -> Any:
    """Return an unfitted copy of `base` with a candidate's parameters."""
    estimator = _unfitted(base)
    return estimator.set_params(**clone(parameters, safe=False)) if parameters else estimator


def fit_earlier_steps(estimator: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Fit all steps but the last. Return the arguments that its `fit` would have got."""
    if not _is_pipeline(estimator):
        return args, kwargs
    net, calls = last_step(estimator)[1], []
    net.fit = lambda *args, **kwargs: calls.append((args, kwargs))
    try:
        estimator.fit(*args, **kwargs)
    finally:
        del net.fit
    return calls[0]


def ending_in(fitted: Any, net: Any) -> Any:
    """Return a pipeline with the earlier steps of `fitted`, and `net` as the last."""
    if not _is_pipeline(fitted):
        return net
    (name, step), twin = fitted.steps[-1], copy.copy(fitted)
    twin.steps = [*fitted.steps[:-1], (name, ending_in(step, net))]
    return twin


def _unfitted(estimator: Any) -> Any:
    if isinstance(estimator, BaseNet):
        # Cheaper than `clone`, as `fit` copies the module anyway. It does draw from a RandomState.
        twin: Any = estimator._twin()
        twin.random_state = copy.deepcopy(twin.random_state)
        return twin
    if not _is_pipeline(estimator):
        return clone(estimator, safe=False)
    twin = copy.copy(estimator)
    twin.steps = [(name, _unfitted(step)) for name, step in estimator.steps]
    return twin


def _is_pipeline(estimator: Any) -> bool:
    return type(estimator) is Pipeline and bool(estimator.steps)
