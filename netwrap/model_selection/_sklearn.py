"""All that the searches assume of scikit-learn's insides.

Its searches and its `cross_validate` make one call of `_fit_and_score` per candidate and split,
and hand these calls to a `Parallel`. We run the same code with a `Parallel` of our own, so that
validation, routing, warnings and results are scikit-learn's in every version.
"""

import functools
import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any

from sklearn.model_selection._validation import _fit_and_score
from sklearn.utils.metaestimators import _safe_split
from sklearn.utils.validation import _check_method_params


def with_globals(function: Any, **replacements: Any) -> Callable[..., Any]:
    """Copy `function`, decorators included, with other values for some of its global names."""
    names, closure = function.__globals__, function.__closure__
    inner = getattr(function, "__wrapped__", None)
    if inner is None:
        names = {**names, **replacements}
    elif closure is not None:
        copied = types.CellType(with_globals(inner, **replacements))
        closure = tuple(copied if cell.cell_contents is inner else cell for cell in closure)
    twin = types.FunctionType(function.__code__, names, None, function.__defaults__, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(twin, inspect.unwrap(function))


def position(arguments: Mapping[str, Any], index: int) -> tuple[int, int]:
    """Return the candidate and the split of the `index`-th call."""
    if arguments.get("candidate_progress") is None:
        return 0, index
    return arguments["candidate_progress"][0], arguments["split_progress"][0]


def training_rows(estimator: Any, X: Any, y: Any, arguments: Mapping[str, Any]) -> tuple[Any, Any]:
    """Return the positional and the keyword arguments of `fit` for one call."""
    X_train, y_train = _safe_split(estimator, X, y, arguments["train"])
    params = _check_method_params(X, arguments["fit_params"] or {}, arguments["train"])
    return ((X_train,) if y_train is None else (X_train, y_train)), params


def fit_and_score(estimator: Any, X: Any, y: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Make one call."""
    return _fit_and_score(estimator, X, y, **arguments)


def score(
    estimator: Any, X: Any, y: Any, arguments: Mapping[str, Any], error: Exception | None
) -> dict[str, Any]:
    """Make one call for an estimator whose `fit` has already run, or has raised `error`."""

    def fit(*args: Any, **kwargs: Any) -> None:
        del estimator.fit, estimator.set_params  # scorers get the estimator as it was
        if error is not None:
            raise error

    estimator.fit, estimator.set_params = fit, lambda **params: estimator
    traceback = None if error is None else error.__traceback__
    result = fit_and_score(estimator, X, y, arguments)
    if error is not None:
        error.__traceback__ = traceback  # other fits may raise it too
    return result
