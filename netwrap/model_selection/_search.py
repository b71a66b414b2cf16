"""The public searches: scikit-learn's own code, whose fits a `Dispatcher` runs."""

from typing import Any, Self

import numpy as np
from sklearn import model_selection

from netwrap._estimators.watching import is_watched
from netwrap.model_selection import _sklearn
from netwrap.model_selection._dispatch import Dispatcher


class _Packing:
    progress: bool

    def fit(self, X: Any, y: Any = None, **params: Any) -> Self:
        """Fit and score every candidate on every split.

        Parameters
        ----------
        X, y
            As for the estimator's ``fit``. Wrap a dict, tuple or dataset in `netwrap.Rows`.
        **params
            As in scikit-learn: ``groups`` for the splitter, ``sample_weight`` and others for the
            estimator, or whatever metadata routing requests.

        Returns
        -------
        self
        """
        dispatcher = Dispatcher(self.progress, is_watched(self))
        fit = super().fit.__func__  # type: ignore[misc]
        dispatcher.put_into(fit)(self, X, y, **params)
        self.plan_ = dispatcher.plan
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
        super().__init__(
            estimator,
            param_grid,
            scoring=scoring,
            n_jobs=n_jobs,
            refit=refit,
            cv=cv,
            verbose=verbose,
            pre_dispatch=pre_dispatch,
            error_score=error_score,
            return_train_score=return_train_score,
        )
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
        super().__init__(
            estimator,
            param_distributions,
            n_iter=n_iter,
            scoring=scoring,
            n_jobs=n_jobs,
            refit=refit,
            cv=cv,
            verbose=verbose,
            pre_dispatch=pre_dispatch,
            random_state=random_state,
            error_score=error_score,
            return_train_score=return_train_score,
        )
        self.progress = progress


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
    dispatcher = Dispatcher(progress)
    results = dispatcher.put_into(model_selection.cross_validate)(
        estimator,
        X,
        y,
        groups=groups,
        scoring=scoring,
        cv=cv,
        n_jobs=n_jobs,
        verbose=verbose,
        params=params,
        pre_dispatch=pre_dispatch,
        return_train_score=return_train_score,
        return_estimator=return_estimator,
        return_indices=return_indices,
        error_score=error_score,
    )
    return {**results, "plan": dispatcher.plan} if return_plan else results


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
    arguments = dict(locals())
    packing = _sklearn.with_globals(model_selection.cross_val_score, cross_validate=cross_validate)
    return packing(**arguments)
