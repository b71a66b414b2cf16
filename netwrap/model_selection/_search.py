"""The public searches: scikit-learn's own, over a stand-in for the estimator."""

import functools
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn import get_config, model_selection
from sklearn.experimental import enable_halving_search_cv  # noqa: F401

from netwrap._estimators.watching import is_watched
from netwrap.model_selection._stand_in import clones_in_order, stand_in
from netwrap.model_selection._supply import Supply
from netwrap.model_selection._targets import (
    as_given,
    for_positions,
    may_be_per_position,
    splittable_data,
)


class _Packing:
    """Goes in front of any of scikit-learn's searches.

    Until scikit-learn calls the hook `_run_search`, the estimator is a stand-in and `cv` is one
    that can be read twice. The hook is wrapped on the instance, to cover that of a subclass too.
    """

    _run_search: Callable[..., None]

    def fit(self, X: Any, y: Any = None, **params: Any) -> Self:
        """Fit and score every candidate on every split.

        Parameters
        ----------
        X, y
            As for the estimator's ``fit``. Wrap a dataset in `netwrap.Rows`.
        **params
            As in scikit-learn: ``groups`` for the splitter, ``sample_weight`` and others for the
            estimator, or whatever metadata routing requests.

        Returns
        -------
        self
        """
        X, y = splittable_data(X, y)
        given, run_search = (
            {k: vars(self)[k] for k in ("estimator", "cv", "scoring")},
            self._run_search,
        )
        is_routed = get_config()["enable_metadata_routing"]
        fit_params = {k: v for k, v in params.items() if is_routed or k != "groups"}
        supply = Supply(vars(self), y, fit_params, is_watched(self))
        outer = stand_in(given["estimator"], lambda: stand_in(supply.base, supply))

        def restore() -> None:
            vars(self).update(given)
            vars(self).pop("_run_search", None)
            vars(outer).pop("__sklearn_clone__", None)  # the default scorer keeps `outer`

        @functools.wraps(run_search)  # scikit-learn reads its signature
        def run_packed(evaluate_candidates: Callable[..., Any], **context: Any) -> None:
            restore()
            run_search(functools.partial(supply.evaluate, evaluate_candidates), **context)

        if may_be_per_position(supply.base, y):
            vars(self)["scoring"] = for_positions(given["scoring"])
        if clones_in_order():
            vars(self).update(estimator=outer, cv=supply.cv, _run_search=run_packed)
        try:
            super().fit(X, y, **params)  # type: ignore[misc]
        finally:
            restore()
        self.plan_ = supply.plan
        if hasattr(self, "best_estimator_"):
            self.scorer_: Any = as_given(self.scorer_, self.best_estimator_)
        return self


class GridSearchCV(_Packing, model_selection.GridSearchCV):
    """scikit-learn's ``GridSearchCV``, with fits of the same shapes trained together.

    It has the same attributes and gives the same results, up to rounding. Fits that cannot train
    in a pack, or would gain nothing, run one by one.

    Parameters
    ----------
    estimator : estimator
        A netwrap estimator, or a pipeline that ends in one. Any other runs one by one.
    param_grid, scoring, n_jobs, refit, cv, verbose, pre_dispatch, error_score, return_train_score
        As in scikit-learn.
    progress : bool, default=False
        Show one progress bar for all fits. Needs the ``progress`` extra.

    Attributes
    ----------
    plan_ : list of dict
        One entry per fit: its ``candidate`` (a row of ``cv_results_``) and ``split``, ``how`` it
        ran (``"packed"``, ``"shared"`` or ``"one by one"``), the number of its ``pack`` or
        ``None``, and ``why``.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from netwrap import NeuralNetClassifier
    >>> net = NeuralNetClassifier(module__hidden=16, max_epochs=40, random_state=0)
    >>> search = GridSearchCV(net, {"lr": [3e-3, 3e-2]}, cv=3).fit(*load_iris(return_X_y=True))
    >>> search.best_params_
    {'lr': 0.03}
    >>> search.plan_[0]
    {'candidate': 0, 'split': 0, 'how': 'packed', 'pack': 0, 'why': '6 fits have the same shapes'}
    """

    def __init__(
        self,
        estimator: Any,
        param_grid: Any,
        *,
        scoring: Any = None,
        n_jobs: int | None = None,
        refit: Any = True,
        cv: Any = None,
        verbose: int = 0,
        pre_dispatch: int | str = "2*n_jobs",
        error_score: float | str = np.nan,
        return_train_score: bool = False,
        progress: bool = False,
    ) -> None:
        super().__init__(**for_sklearn(locals()))
        self.progress = progress


class RandomizedSearchCV(_Packing, model_selection.RandomizedSearchCV):
    """scikit-learn's ``RandomizedSearchCV``, with fits of the same shapes trained together.

    Parameters
    ----------
    estimator : estimator
        A netwrap estimator, or a pipeline that ends in one. Any other runs one by one.
    param_distributions, n_iter, random_state
        As in scikit-learn.
    scoring, n_jobs, refit, cv, verbose, pre_dispatch, error_score, return_train_score
        As in scikit-learn.
    progress : bool, default=False
        Show one progress bar for all fits. Needs the ``progress`` extra.

    Attributes
    ----------
    plan_ : list of dict
        As for `GridSearchCV`.

    Examples
    --------
    >>> from scipy.stats import loguniform
    >>> from sklearn.datasets import load_iris
    >>> from netwrap import NeuralNetClassifier
    >>> net = NeuralNetClassifier(module__hidden=16, max_epochs=40, random_state=0)
    >>> search = RandomizedSearchCV(net, {"lr": loguniform(0.01, 0.1)}, n_iter=4, random_state=0)
    >>> bool(search.fit(*load_iris(return_X_y=True)).best_score_ > 0.9)
    True
    """

    def __init__(
        self,
        estimator: Any,
        param_distributions: Any,
        *,
        n_iter: int = 10,
        scoring: Any = None,
        n_jobs: int | None = None,
        refit: Any = True,
        cv: Any = None,
        verbose: int = 0,
        pre_dispatch: int | str = "2*n_jobs",
        random_state: Any = None,
        error_score: float | str = np.nan,
        return_train_score: bool = False,
        progress: bool = False,
    ) -> None:
        super().__init__(**for_sklearn(locals()))
        self.progress = progress


class HalvingGridSearchCV(_Packing, model_selection.HalvingGridSearchCV):
    """scikit-learn's ``HalvingGridSearchCV``, with each round's fits trained together.

    It needs no import of ``enable_halving_search_cv``.

    Parameters
    ----------
    estimator : estimator
        A netwrap estimator, or a pipeline that ends in one. Any other runs one by one.
    param_grid, factor, resource, max_resources, min_resources
        As in scikit-learn. ``resource="max_epochs"`` gives the later rounds longer fits.
    aggressive_elimination, cv, scoring, refit, error_score, return_train_score
        As in scikit-learn.
    random_state, n_jobs, verbose
        As in scikit-learn.
    progress : bool, default=False
        Show a progress bar for each round. Needs the ``progress`` extra.

    Attributes
    ----------
    plan_ : list of dict
        As for `GridSearchCV`.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from netwrap import NeuralNetClassifier
    >>> net = NeuralNetClassifier(module__hidden=16, random_state=0)
    >>> rounds = {"resource": "max_epochs", "min_resources": 15, "max_resources": 45, "cv": 3}
    >>> search = HalvingGridSearchCV(net, {"lr": [3e-4, 3e-3, 3e-2]}, **rounds)
    >>> search.fit(*load_iris(return_X_y=True)).n_candidates_
    [3, 1]
    """

    def __init__(
        self,
        estimator: Any,
        param_grid: Any,
        *,
        factor: float = 3,
        resource: str = "n_samples",
        max_resources: int | str = "auto",
        min_resources: int | str = "exhaust",
        aggressive_elimination: bool = False,
        cv: Any = 5,
        scoring: Any = None,
        refit: Any = True,
        error_score: float | str = np.nan,
        return_train_score: bool = True,
        random_state: Any = None,
        n_jobs: int | None = None,
        verbose: int = 0,
        progress: bool = False,
    ) -> None:
        super().__init__(**for_sklearn(locals()))
        self.progress = progress


class HalvingRandomSearchCV(_Packing, model_selection.HalvingRandomSearchCV):
    """scikit-learn's ``HalvingRandomSearchCV``, with each round's fits trained together.

    It needs no import of ``enable_halving_search_cv``.

    Parameters
    ----------
    estimator : estimator
        A netwrap estimator, or a pipeline that ends in one. Any other runs one by one.
    param_distributions, n_candidates, factor, resource, max_resources, min_resources
        As in scikit-learn. ``resource="max_epochs"`` gives the later rounds longer fits.
    aggressive_elimination, cv, scoring, refit, error_score, return_train_score
        As in scikit-learn.
    random_state, n_jobs, verbose
        As in scikit-learn.
    progress : bool, default=False
        Show a progress bar for each round. Needs the ``progress`` extra.

    Attributes
    ----------
    plan_ : list of dict
        As for `GridSearchCV`.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from netwrap import NeuralNetClassifier
    >>> net = NeuralNetClassifier(module__hidden=16, random_state=0)
    >>> rounds = {"resource": "max_epochs", "min_resources": 15, "max_resources": 45, "cv": 3}
    >>> search = HalvingRandomSearchCV(net, {"lr": [3e-4, 3e-3, 3e-2]}, **rounds)
    >>> search.fit(*load_iris(return_X_y=True)).n_candidates_
    [3, 1]
    """

    def __init__(
        self,
        estimator: Any,
        param_distributions: Any,
        *,
        n_candidates: int | str = "exhaust",
        factor: float = 3,
        resource: str = "n_samples",
        max_resources: int | str = "auto",
        min_resources: int | str = "smallest",
        aggressive_elimination: bool = False,
        cv: Any = 5,
        scoring: Any = None,
        refit: Any = True,
        error_score: float | str = np.nan,
        return_train_score: bool = True,
        random_state: Any = None,
        n_jobs: int | None = None,
        verbose: int = 0,
        progress: bool = False,
    ) -> None:
        super().__init__(**for_sklearn(locals()))
        self.progress = progress


def for_sklearn(arguments: dict[str, Any]) -> dict[str, Any]:
    """Leave out the arguments that only netwrap knows."""
    ours = ("self", "__class__", "progress", "return_plan")
    return {name: value for name, value in arguments.items() if name not in ours}
