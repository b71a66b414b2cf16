"""The public cross-validation: scikit-learn's own, over a stand-in for the estimator."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn import model_selection
from sklearn.preprocessing import LabelEncoder

from netwrap._data.rows import Rows, select_fields
from netwrap.model_selection._pipelines import last_step
from netwrap.model_selection._search import for_sklearn
from netwrap.model_selection._stand_in import stand_in
from netwrap.model_selection._supply import Supply
from netwrap.model_selection._targets import (
    for_positions,
    in_row_order,
    may_be_per_position,
    splittable_data,
)

_COLUMN_PER_CLASS = ("decision_function", "predict_proba", "predict_log_proba")


def cross_validate(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    groups: Any = None,
    scoring: Any = None,
    cv: Any = None,
    n_jobs: int | None = None,
    verbose: int = 0,
    params: dict[str, Any] | None = None,
    pre_dispatch: int | str = "2*n_jobs",
    return_train_score: bool = False,
    return_estimator: bool = False,
    return_indices: bool = False,
    error_score: float | str = np.nan,
    return_plan: bool = False,
    progress: bool = False,
) -> dict[str, Any]:
    """Run scikit-learn's ``cross_validate``, with the folds trained together.

    Parameters
    ----------
    estimator : estimator
        A netwrap estimator, or a pipeline that ends in one. Any other runs one by one.
    X, y, groups, scoring, cv, n_jobs, verbose, params, pre_dispatch
        As in scikit-learn.
    return_train_score, return_estimator, return_indices, error_score
        As in scikit-learn.
    return_plan : bool, default=False
        Add the key ``"plan"``: one entry per split, as in `GridSearchCV`'s ``plan_``.
    progress : bool, default=False
        Show one progress bar for all fits. Needs the ``progress`` extra.

    Returns
    -------
    dict
        As in scikit-learn.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from netwrap import NeuralNetClassifier
    >>> net = NeuralNetClassifier(module__hidden=16, lr=0.03, max_epochs=40, random_state=0)
    >>> results = cross_validate(net, *load_iris(return_X_y=True), cv=3, return_plan=True)
    >>> [fit["how"] for fit in results["plan"]]
    ['packed', 'packed', 'packed']
    """
    results, supply = _validate(model_selection.cross_validate, dict(locals()))
    results["fit_time"] += supply.seconds
    return {**results, "plan": supply.plan} if return_plan else results


def cross_val_score(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    groups: Any = None,
    scoring: Any = None,
    cv: Any = None,
    n_jobs: int | None = None,
    verbose: int = 0,
    params: dict[str, Any] | None = None,
    pre_dispatch: int | str = "2*n_jobs",
    error_score: float | str = np.nan,
) -> np.ndarray:
    """Run scikit-learn's ``cross_val_score``, with the folds trained together.

    Parameters
    ----------
    estimator, X, y, groups, scoring, cv, n_jobs, verbose, params, pre_dispatch, error_score
        As for `cross_validate`, with one scorer.

    Returns
    -------
    ndarray
        The score of each split.
    """
    return _validate(model_selection.cross_val_score, dict(locals()))[0]


def cross_val_predict(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    groups: Any = None,
    cv: Any = None,
    n_jobs: int | None = None,
    verbose: int = 0,
    params: dict[str, Any] | None = None,
    pre_dispatch: int | str = "2*n_jobs",
    method: str = "predict",
) -> Any:
    """Run scikit-learn's ``cross_val_predict``, with the folds trained together.

    Parameters
    ----------
    estimator : estimator
        A netwrap estimator, or a pipeline that ends in one. Any other runs one by one.
    X, y, groups, cv, n_jobs, verbose, params, pre_dispatch, method
        As in scikit-learn.

    Returns
    -------
    ndarray, or the list or dict that `method` returns
        The result of `method` for each row, from the net that did not train on it.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from netwrap import NeuralNetClassifier
    >>> net = NeuralNetClassifier(module__hidden=16, lr=0.03, max_epochs=40, random_state=0)
    >>> cross_val_predict(net, *load_iris(return_X_y=True), method="predict_proba").shape
    (150, 3)
    """
    X, y = splittable_data(X, y)
    arguments = dict(locals())
    criterion = getattr(last_step(estimator)[1], "criterion", None)
    if isinstance(criterion, dict | str) or may_be_per_position(estimator, y):
        del arguments["method"]
        kept: Any = {"return_estimator": True, "return_indices": True, "error_score": "raise"}
        fits = cross_validate(**arguments, **kept, scoring=lambda *_, **__: 0)
        folds = fits["indices"]["test"]
        pairs = zip(fits["estimator"], folds, strict=True)
        parts = [getattr(fit, method)(select_fields(X, rows)) for fit, rows in pairs]
        return in_row_order(parts, folds, len(Rows(X)))
    encode = _label_codes if method in _COLUMN_PER_CLASS and y is not None else None
    return _validate(model_selection.cross_val_predict, arguments, encode)[0]


def _label_codes(y: Any) -> np.ndarray:
    """Number the labels of each column, as ``cross_val_predict`` does to keep columns in order."""
    y = np.asarray(y)
    return np.apply_along_axis(LabelEncoder().fit_transform, 0, y) if y.ndim in (1, 2) else y


def _validate(
    function: Callable[..., Any], arguments: dict[str, Any], encode: Callable | None = None
) -> tuple[Any, Supply]:
    """Call scikit-learn's `function`, which clones the estimator once per split."""
    X, y = splittable_data(arguments["X"], arguments["y"])
    arguments = arguments | {"X": X, "y": y}
    if "scoring" in arguments and may_be_per_position(arguments["estimator"], arguments["y"]):
        arguments["scoring"] = for_positions(arguments["scoring"])
    supply = Supply(arguments, arguments["y"], arguments["params"] or {})
    with supply.serving([{}], supply.cv, encode) as spy:
        replaced = {"estimator": stand_in(supply.base, supply), "cv": spy}
        return function(**for_sklearn(arguments) | replaced), supply
