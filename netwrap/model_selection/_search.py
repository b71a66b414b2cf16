"""The public searches: scikit-learn's, with the clones that `_clones.py` provides."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Self, TypeAlias

import numpy as np
from sklearn import get_config, model_selection
from sklearn.base import BaseEstimator
from sklearn.experimental import enable_halving_search_cv  # noqa: F401

from netwrap._estimators.reporting import has_sklearn_callbacks
from netwrap._utils.types import Params, UserData
from netwrap.model_selection._candidates import Split
from netwrap.model_selection._clones import CloneProvider, search_clones_in_order, with_custom_clone
from netwrap.model_selection._targets import (
    Scoring,
    may_be_per_position,
    splittable_data,
    unwrap_if_multilabel,
    wrap_for_positions,
)

CrossValidation: TypeAlias = int | model_selection.BaseCrossValidator | Iterable[Split] | None


class _PackedSearchMixin:
    """Goes in front of any of scikit-learn's searches.

    scikit-learn's `fit` reads the parameters, clones the estimator once, and then calls the hook
    `_run_search`. Until that call, `estimator`, `cv` and `scoring` are replaced; from then on the
    user's are back.
    """

    estimator: BaseEstimator
    cv: CrossValidation
    scoring: Scoring
    scorer_: object
    _run_search: Callable[..., None]

    def fit(self, X: UserData, y: UserData = None, **params: object) -> Self:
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
        fit_params = dict(params)
        if not get_config()["enable_metadata_routing"]:
            fit_params.pop("groups", None)  # they go to the splitter alone
        provider = CloneProvider(vars(self), y, fit_params, has_sklearn_callbacks(self))

        estimator = self.estimator
        cv = self.cv
        scoring = self.scoring
        run_search = self._run_search
        # Two levels, since the search takes each fit's clone from its one clone of the estimator.
        proxy = with_custom_clone(estimator, lambda: with_custom_clone(provider.base, provider))

        def restore() -> None:
            self.estimator = estimator
            self.cv = cv
            self.scoring = scoring
            vars(self).pop("_run_search", None)
            vars(proxy).pop("__sklearn_clone__", None)  # the default scorer keeps `proxy`

        @functools.wraps(run_search)  # scikit-learn reads its signature
        def run_packed(evaluate_candidates: Callable[..., Params], **context: object) -> None:
            restore()
            evaluate = functools.partial(provider.evaluate_candidates, evaluate_candidates)
            run_search(evaluate, **context)

        if may_be_per_position(provider.base, y):
            self.scoring = wrap_for_positions(scoring)
        if search_clones_in_order():
            self.estimator = proxy
            self.cv = provider.cv  # it can be read twice, also if the user's is a generator
            self._run_search = run_packed  # on the instance, to wrap a subclass's too
        try:
            super().fit(X, y, **params)  # type: ignore[misc]
        finally:
            restore()

        self.plan_ = provider.plan
        if hasattr(self, "best_estimator_"):
            self.scorer_ = unwrap_if_multilabel(self.scorer_, self.best_estimator_)
        return self


class GridSearchCV(_PackedSearchMixin, model_selection.GridSearchCV):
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
        estimator: BaseEstimator,
        param_grid: Params | Sequence[Params],
        *,
        scoring: Scoring = None,
        n_jobs: int | None = None,
        refit: bool | str | Callable[..., int] = True,
        cv: CrossValidation = None,
        verbose: int = 0,
        pre_dispatch: int | str = "2*n_jobs",
        error_score: float | str = np.nan,
        return_train_score: bool = False,
        progress: bool = False,
    ) -> None:
        super().__init__(**sklearn_arguments(locals()))
        self.progress = progress


class RandomizedSearchCV(_PackedSearchMixin, model_selection.RandomizedSearchCV):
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
        estimator: BaseEstimator,
        param_distributions: Params | Sequence[Params],
        *,
        n_iter: int = 10,
        scoring: Scoring = None,
        n_jobs: int | None = None,
        refit: bool | str | Callable[..., int] = True,
        cv: CrossValidation = None,
        verbose: int = 0,
        pre_dispatch: int | str = "2*n_jobs",
        random_state: int | np.random.RandomState | None = None,
        error_score: float | str = np.nan,
        return_train_score: bool = False,
        progress: bool = False,
    ) -> None:
        super().__init__(**sklearn_arguments(locals()))
        self.progress = progress


class HalvingGridSearchCV(_PackedSearchMixin, model_selection.HalvingGridSearchCV):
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
        estimator: BaseEstimator,
        param_grid: Params | Sequence[Params],
        *,
        factor: float = 3,
        resource: str = "n_samples",
        max_resources: int | str = "auto",
        min_resources: int | str = "exhaust",
        aggressive_elimination: bool = False,
        cv: CrossValidation = 5,
        scoring: Scoring = None,
        refit: bool | str | Callable[..., int] = True,
        error_score: float | str = np.nan,
        return_train_score: bool = True,
        random_state: int | np.random.RandomState | None = None,
        n_jobs: int | None = None,
        verbose: int = 0,
        progress: bool = False,
    ) -> None:
        super().__init__(**sklearn_arguments(locals()))
        self.progress = progress


class HalvingRandomSearchCV(_PackedSearchMixin, model_selection.HalvingRandomSearchCV):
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
        estimator: BaseEstimator,
        param_distributions: Params | Sequence[Params],
        *,
        n_candidates: int | str = "exhaust",
        factor: float = 3,
        resource: str = "n_samples",
        max_resources: int | str = "auto",
        min_resources: int | str = "smallest",
        aggressive_elimination: bool = False,
        cv: CrossValidation = 5,
        scoring: Scoring = None,
        refit: bool | str | Callable[..., int] = True,
        error_score: float | str = np.nan,
        return_train_score: bool = True,
        random_state: int | np.random.RandomState | None = None,
        n_jobs: int | None = None,
        verbose: int = 0,
        progress: bool = False,
    ) -> None:
        super().__init__(**sklearn_arguments(locals()))
        self.progress = progress


def sklearn_arguments(arguments: Params) -> Params:
    """Select from a function's `locals()` the arguments that scikit-learn's counterpart takes."""
    left_out = ("self", "__class__", "progress", "return_plan")
    return {name: value for name, value in arguments.items() if name not in left_out}
