"""The public cross-validation: scikit-learn's, with the clones that `_clones.py` provides."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from sklearn import model_selection
from sklearn.base import BaseEstimator
from sklearn.preprocessing import LabelEncoder

from netwrap._data.rows import Rows, select_fields
from netwrap._utils.types import Nested, Params, UserData
from netwrap.model_selection._candidates import last_step
from netwrap.model_selection._clones import CloneProvider, with_custom_clone
from netwrap.model_selection._search import CrossValidation, sklearn_arguments
from netwrap.model_selection._targets import (
    Scoring,
    in_row_order,
    may_be_per_position,
    splittable_data,
    wrap_for_positions,
)

_Result = TypeVar("_Result")

_METHODS_WITH_COLUMN_PER_CLASS = ("decision_function", "predict_proba", "predict_log_proba")


def cross_validate(
    estimator: BaseEstimator,
    X: UserData,
    y: UserData = None,
    *,
    groups: ArrayLike | None = None,
    scoring: Scoring = None,
    cv: CrossValidation = None,
    n_jobs: int | None = None,
    verbose: int = 0,
    params: Params | None = None,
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
    results, provider = _call_sklearn(model_selection.cross_validate, dict(locals()))
    results["fit_time"] += provider.seconds
    if return_plan:
        results["plan"] = provider.plan
    return results


def cross_val_score(
    estimator: BaseEstimator,
    X: UserData,
    y: UserData = None,
    *,
    groups: ArrayLike | None = None,
    scoring: Scoring = None,
    cv: CrossValidation = None,
    n_jobs: int | None = None,
    verbose: int = 0,
    params: Params | None = None,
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
    scores, _ = _call_sklearn(model_selection.cross_val_score, dict(locals()))
    return scores


def cross_val_predict(
    estimator: BaseEstimator,
    X: UserData,
    y: UserData = None,
    *,
    groups: ArrayLike | None = None,
    cv: CrossValidation = None,
    n_jobs: int | None = None,
    verbose: int = 0,
    params: Params | None = None,
    pre_dispatch: int | str = "2*n_jobs",
    method: str = "predict",
) -> Nested:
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
    _, net = last_step(estimator)
    # Several heads, a module's own loss, or labels per position: the predictions may be dicts or
    # rows of unequal lengths, which scikit-learn cannot join.
    has_special_criterion = isinstance(getattr(net, "criterion", None), dict | str)
    if has_special_criterion or may_be_per_position(estimator, y):
        return _predict_by_fold(arguments)
    encode_y = None
    if method in _METHODS_WITH_COLUMN_PER_CLASS and y is not None:
        encode_y = _label_codes
    predictions, _ = _call_sklearn(model_selection.cross_val_predict, arguments, encode_y)
    return predictions


def _predict_by_fold(arguments: Params) -> Nested:
    """Do the work of `cross_val_predict` with the estimators that `cross_validate` returns."""
    options = dict(arguments)
    method = options.pop("method")
    X = options["X"]
    results = cross_validate(
        **options,
        scoring=lambda *args, **kwargs: 0,  # no score is wanted
        return_estimator=True,
        return_indices=True,
        error_score="raise",
    )
    folds = results["indices"]["test"]
    predictions = []
    for fitted, rows in zip(results["estimator"], folds, strict=True):
        predict = getattr(fitted, method)
        predictions.append(predict(select_fields(X, rows)))
    return in_row_order(predictions, folds, len(Rows(X)))


def _label_codes(y: UserData) -> np.ndarray:
    """Number the labels of each column, as ``cross_val_predict`` does to keep columns in order."""
    y = np.asarray(y)
    if y.ndim not in (1, 2):
        return y
    return np.apply_along_axis(LabelEncoder().fit_transform, 0, y)


def _call_sklearn(
    function: Callable[..., _Result],
    arguments: Params,
    encode_y: Callable[[UserData], UserData] | None = None,
) -> tuple[_Result, CloneProvider]:
    """Call scikit-learn's `function`, which clones the estimator once per split."""
    X, y = splittable_data(arguments["X"], arguments["y"])
    options = {**sklearn_arguments(arguments), "X": X, "y": y}
    if "scoring" in options and may_be_per_position(options["estimator"], y):
        options["scoring"] = wrap_for_positions(options["scoring"])

    provider = CloneProvider(arguments, y, arguments["params"] or {})
    one_candidate: list[Params] = [{}]
    with provider.providing(one_candidate, provider.cv, encode_y) as splitter:
        options["estimator"] = with_custom_clone(provider.base, provider)
        options["cv"] = splitter
        return function(**options), provider
