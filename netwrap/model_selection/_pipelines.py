"""A net on its own or inside pipelines and target transformers, and the steps before it."""

import copy
import sys
from typing import Any

from sklearn.base import BaseEstimator, clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.pipeline import Pipeline

from netwrap._checks.pipelines import check_transformed
from netwrap._estimators.base import BaseNet


def last_step(estimator: BaseEstimator) -> tuple[str, Any]:
    """Return the prefix of the last step's parameters, and that step."""
    if type(estimator) is TransformedTargetRegressor:
        name, step = "regressor", estimator.regressor
    elif _is_pipeline(estimator):
        name, step = estimator.steps[-1]
    else:
        return "", estimator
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
    spy = last_step(estimator)[1]

    def take_arguments(X: Any, y: Any = None, **params: Any) -> None:
        if params.get("X_val") is not None:  # the net's own fit will not see the Pipeline
            check_transformed(spy.get_params(), X, params["X_val"], "X_val")
        given.update(params, X=X, y=y)

    spy.fit = take_arguments
    spy.__sklearn_clone__ = lambda: spy
    estimator.fit(**data)
    del spy.__sklearn_clone__  # a cycle would keep the fold in memory
    return estimator, given


def ending_in(fitted: BaseEstimator, net: BaseNet | None) -> BaseEstimator:
    """Return an estimator with the earlier steps of `fitted`, and `net` as the last."""
    if type(fitted) is TransformedTargetRegressor:
        twin, is_fitted = copy.copy(fitted), hasattr(fitted, "regressor_")
        twin.regressor = ending_in(fitted.regressor, clone(net) if is_fitted else net)
        if is_fitted:
            twin.regressor_ = ending_in(fitted.regressor_, net)
            if hasattr(twin.regressor_, "feature_names_in_"):
                twin.feature_names_in_ = twin.regressor_.feature_names_in_
        return twin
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
    """A subclass may fit its last step in its own way; imbalanced-learn's is known not to."""
    resampling = getattr(sys.modules.get("imblearn.pipeline"), "Pipeline", Pipeline)
    return type(estimator) in (Pipeline, resampling) and bool(estimator.steps)
