"""How fits that are already made get into scikit-learn's code: as the clones that it asks for."""

import copy
import functools
import itertools
from collections.abc import Callable
from typing import Any, Self

from joblib import parallel_config
from sklearn.base import BaseEstimator
from sklearn.dummy import DummyRegressor
from sklearn.model_selection import GridSearchCV

from netwrap._packs.fits import Fit, seed_source


def stand_in(estimator: BaseEstimator, clones: Callable[[], BaseEstimator]) -> BaseEstimator:
    """Return a copy of `estimator` for which `clone` calls `clones`."""
    twin = copy.copy(estimator)
    twin.__sklearn_clone__ = clones
    return twin


@functools.cache
def clones_in_order() -> bool:
    """Tell whether a search takes one clone, and of that one per candidate and split in turn."""
    numbers = itertools.count()

    def numbered() -> BaseEstimator:
        return stand_in(DummyRegressor(constant=next(numbers)), numbered)

    options = {"scoring": lambda dummy, X, y: dummy.constant, "cv": 2, "refit": False, "n_jobs": 1}
    search = GridSearchCV(numbered(), {"quantile": [0, 1]}, **options)
    # Dask would send even one job away, and from Python 3.14 on, a `count` cannot be pickled.
    with parallel_config("sequential"):
        search.fit([[0], [0]], [0, 0])
    return [list(search.cv_results_[f"split{i}_test_score"]) for i in (0, 1)] == [[2, 4], [3, 5]]


class FirstFit:
    """Shadows the `fit` of `estimator` for one call, after which it is as any other.

    If `fit` is done, that call only raises its error, and `set_params` before it does nothing.
    If not, it is a plain fit that draws the seed that is due.
    """

    def __init__(self, estimator: BaseEstimator, fit: Fit) -> None:
        self.estimator, self.done, self.error = estimator, fit.done, fit.error
        self.generator_state = fit.generator_state
        if fit.done or fit.generator_state is not None:
            vars(estimator).update({"set_params": self._keep_params} if fit.done else {}, fit=self)

    def _keep_params(self, **params: Any) -> BaseEstimator:
        return self.estimator

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        del self.estimator.fit
        vars(self.estimator).pop("set_params", None)
        if self.error is not None:
            raise self.error
        if not self.done:
            with seed_source(self.generator_state):
                self.estimator.fit(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # a net on an accelerator copies its attributes to be pickled
