"""How nets that were trained together get into scikit-learn's searches and cross-validation.

For each candidate and split, scikit-learn does the same four things::

    estimator = clone(base)
    estimator.set_params(**candidate)
    estimator.fit(X_train, y_train)
    score(estimator, X_test, y_test)

netwrap runs that code unchanged, so scoring, routing, `error_score` and `cv_results_` are all
scikit-learn's. It only decides what `clone` returns:

1. scikit-learn gets a copy of the estimator whose `__sklearn_clone__` calls a `CloneProvider`
   (`with_custom_clone`), and a splitter that tells the provider the data and the splits
   (`_ReportingSplitter`).
2. With those, the provider lists a `CandidateFit` for each candidate and split, in the order in
   which scikit-learn will ask for them, and has them trained in packs (`_candidates.py`).
3. Each `clone` then returns the next fit's estimator, already trained. Its first `set_params` and
   `fit` do nothing (`_FitOverride`), so scikit-learn goes straight on to scoring it.
4. For a fit that netwrap has not trained, `clone` returns an ordinary clone, which scikit-learn
   fits as usual.

This relies on scikit-learn taking one clone per fit, in order. `search_clones_in_order` tries that
out for the installed version, and the provider raises an error if the count turns out wrong.
"""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, Self

import numpy as np
import torch
from joblib import effective_n_jobs, parallel_config
from sklearn import get_config
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.dummy import DummyRegressor
from sklearn.model_selection import BaseCrossValidator, GridSearchCV, check_cv
from sklearn.utils.metadata_routing import (
    MetadataRequest,
    MetadataRouter,
    MethodMapping,
    get_routing_for_object,
)

from netwrap._data.sequences import ragged_rows
from netwrap._model.seeds import draw_seed, preserved_generators
from netwrap._packs.fits import Fit, seed_source
from netwrap._utils.errors import import_extra
from netwrap._utils.types import Params, UserData
from netwrap.model_selection._candidates import (
    CandidateFit,
    Split,
    list_fits,
    train_fits,
    train_in_workers,
)

_WRONG_CLONE_COUNT = (
    "scikit-learn did not take one clone per fit. Use sklearn.model_selection instead."
)
_SHARED_STATE = "building a module changes what other fits can read"
_SEEDS_CHANGED = "draws between the fits change their seeds; set random_state"


def with_custom_clone(
    estimator: BaseEstimator, make_clone: Callable[[], BaseEstimator]
) -> BaseEstimator:
    """Return a shallow copy of `estimator` for which `clone` calls `make_clone`."""
    proxy = copy.copy(estimator)
    proxy.__sklearn_clone__ = make_clone
    return proxy


@functools.cache
def search_clones_in_order() -> bool:
    """Tell whether a search takes one clone, and of that one per candidate and split in turn."""
    numbers = itertools.count()

    def numbered_clone() -> BaseEstimator:
        return with_custom_clone(DummyRegressor(constant=next(numbers)), numbered_clone)

    search = GridSearchCV(
        numbered_clone(),
        {"quantile": [0, 1]},
        scoring=lambda dummy, X, y: dummy.constant,
        cv=2,
        refit=False,
        n_jobs=1,
    )
    # Dask would send even one job away, and from Python 3.14 on, a `count` cannot be pickled.
    with parallel_config("sequential"):
        search.fit([[0], [0]], [0, 0])
    # Number 0 is the estimator, and 1 the search's clone of it. Each fit scores its number.
    by_split = [list(search.cv_results_[f"split{split}_test_score"]) for split in (0, 1)]
    return by_split == [[2, 4], [3, 5]]


class _ProgressBar(Protocol):
    def update(self, n: int = 1) -> object: ...


class _NoProgressBar:
    def update(self, n: int = 1) -> None:
        pass


class CloneProvider:
    """Returns the next fit's estimator each time it is called; outside `providing`, a plain clone.

    `options` are the arguments of a search or of `cross_validate`. `is_watched` says that the
    search has scikit-learn callbacks, which must see each fit.
    """

    def __init__(
        self, options: Params, y: UserData, fit_params: Params, is_watched: bool = False
    ) -> None:
        progress = options.get("progress", False)
        if not isinstance(progress, bool):
            raise ValueError(f"progress must be True or False, got {progress!r}.")
        self._tqdm = import_extra("tqdm.auto", "progress").tqdm if progress else None

        self.base = clone(options["estimator"])
        is_stratified = is_classifier(self.base) and ragged_rows(y) is None
        self.cv = check_cv(options["cv"], y, classifier=is_stratified)
        self.plan: list[dict[str, object]] = []  # the public `plan_`
        self.seconds: list[float] = []  # for each fit, the time that scikit-learn has not seen

        self._n_jobs = options["n_jobs"]
        self._scores_training_rows = bool(options.get("return_train_score"))
        self._fit_params = fit_params
        self._is_watched = is_watched
        self._n_candidates = 0  # so far; a halving search has several rounds
        self._pack_numbers: dict[object, int] = {}
        self._estimators: Iterator[BaseEstimator] | None = None  # once the data has been split

    def __call__(self) -> BaseEstimator:
        if self._estimators is None:
            return clone(self.base)
        estimator = next(self._estimators, None)
        if estimator is None:
            raise RuntimeError(_WRONG_CLONE_COUNT)
        return estimator

    def __reduce__(self) -> tuple[object, ...]:
        # A scorer may hold the estimator, and so take this along to the workers.
        return functools.partial, (clone, self.base)

    def evaluate_candidates(
        self,
        sklearns_evaluate: Callable[..., Params],
        candidate_params: Iterable[Params],
        cv: BaseCrossValidator | None = None,
        *args: object,
        **kwargs: object,
    ) -> Params:
        """Call a search's `evaluate_candidates`, and add the fit times that it did not see."""
        candidates = list(candidate_params)
        with self.providing(candidates, cv or self.cv) as splitter:
            results = sklearns_evaluate(candidates, splitter, *args, **kwargs)
        # In place, as the search keeps these arrays for its `cv_results_`.
        means = results["mean_fit_time"]
        stds = results["std_fit_time"]
        seconds_by_candidate = np.reshape(self.seconds, (len(means), -1))
        means[:] = means + seconds_by_candidate.mean(1)
        stds[:] = np.hypot(stds, seconds_by_candidate.std(1))
        return results

    @contextlib.contextmanager
    def providing(
        self,
        candidates: list[Params],
        cv: BaseCrossValidator,
        encode_y: Callable[[UserData], UserData] | None = None,
    ) -> Iterator["_ReportingSplitter"]:
        """Yield a splitter like `cv`. Once it has split, clones are the fits on its splits.

        `encode_y` does to `y` what scikit-learn does between splitting and fitting.
        """
        progress_bars = contextlib.ExitStack()

        def start(X: UserData, y: UserData, splits: list[Split]) -> None:
            if encode_y is not None:
                y = encode_y(y)
            data = {"X": X, "y": y, **self._routed_fit_params()}
            n_workers = effective_n_jobs(self._n_jobs)
            fits = self._list_fits(candidates, len(splits), n_workers)
            bar: _ProgressBar = _NoProgressBar()
            if self._tqdm is not None:
                bar = progress_bars.enter_context(self._tqdm(total=len(fits), unit="fit"))
            if n_workers == 1:
                self._estimators = self._train_on_demand(fits, data, splits, bar)
            else:
                # At once, since joblib asks for clones in a thread that must not wait for workers.
                _train_in_advance(fits, data, splits, n_workers, bar)
                self._estimators = self._provide_trained(fits, bar)

        try:
            yield _ReportingSplitter(cv, self.cv.get_n_splits, on_split=start)
            if self._estimators is None or next(self._estimators, None) is not None:
                raise RuntimeError(_WRONG_CLONE_COUNT)
        finally:
            self._estimators = None
            progress_bars.close()

    def _routed_fit_params(self) -> Params:
        """Return the arguments that scikit-learn would pass to the estimator's `fit`."""
        if not self._fit_params or not get_config()["enable_metadata_routing"]:
            return self._fit_params
        mapping = MethodMapping().add(caller="fit", callee="fit")
        router = MetadataRouter("search").add(estimator=self.base, method_mapping=mapping)
        return router.route_params(caller="fit", params=self._fit_params).estimator.fit

    def _list_fits(
        self, candidates: list[Params], n_splits: int, n_workers: int
    ) -> list[CandidateFit]:
        numbered = enumerate(candidates, start=self._n_candidates)
        with contextlib.ExitStack() as stack:
            # Listing draws the seeds of unseeded nets. In one process that is undone here, and
            # each is drawn again in its turn, as in scikit-learn's search.
            if n_workers == 1:
                stack.enter_context(preserved_generators(torch.device("cpu")))
            fits = list_fits(self.base, numbered, n_splits, self._is_watched)
        for fit in fits:
            fit.scores_training_rows = self._scores_training_rows
        return fits

    def _train_on_demand(
        self, fits: list[CandidateFit], data: Params, splits: list[Split], bar: _ProgressBar
    ) -> Iterator[BaseEstimator]:
        """Yield each fit's estimator, training it and its pack when it is asked for."""
        trainable = [fit for fit in fits if fit.pending is not None]
        training = train_fits(trainable, data, splits, alone=True)
        last_trained = None
        seeds_are_right = True
        for fit in fits:
            # If anything, such as a scorer, has drawn from torch's generator, this fit and all
            # later ones have other seeds in scikit-learn's search than those they were listed with.
            if seeds_are_right and fit.generator_state is not None:
                seeds_are_right = torch.equal(fit.generator_state, torch.get_rng_state())
                if seeds_are_right:
                    draw_seed(None)
            if not seeds_are_right:
                fit.leave_to_sklearn(_SEEDS_CHANGED)
                fit.generator_state = None

            while fit.pending is not None:
                last_trained = next(training, None)
            if fit.done and fit.shares_state and fit is not last_trained:
                fit.leave_to_sklearn(_SHARED_STATE)
            yield self._hand_over(fit)
            bar.update()
            fit.release()

    def _provide_trained(
        self, fits: list[CandidateFit], bar: _ProgressBar
    ) -> Iterator[BaseEstimator]:
        """Yield each fit's estimator, once the workers have trained what they could."""
        for fit in fits:
            yield self._hand_over(fit)
            if not fit.done:  # the others were counted as they came from the workers
                bar.update()
            fit.release()

    def _hand_over(self, fit: CandidateFit) -> BaseEstimator:
        """Record how a fit ran, and return its estimator for scikit-learn."""
        pack_number = None
        if fit.pack is not None:
            pack_number = self._pack_numbers.setdefault(fit.pack, len(self._pack_numbers))
        self.plan.append(
            {
                "candidate": fit.candidate,
                "split": fit.split,
                "how": fit.how,
                "pack": pack_number,
                "why": fit.why,
            }
        )
        self.seconds.append(fit.seconds)
        self._n_candidates = fit.candidate + 1
        estimator = fit.fitted if fit.done else clone(self.base)
        if fit.done or fit.generator_state is not None:
            _FitOverride(estimator, fit).install()
        return estimator


def _train_in_advance(
    fits: list[CandidateFit], data: Params, splits: list[Split], n_workers: int, bar: _ProgressBar
) -> None:
    """Train in joblib's workers the fits that may gain from a pack or a shared run."""
    packable = [fit for fit in fits if fit.pending is not None and not fit.why]
    for fit in train_in_workers(packable, data, splits, n_workers):
        if fit.done:
            bar.update()
    # Each worker knows only of the modules that it has built, and any of them may score any net.
    if any(fit.shares_state for fit in packable):
        for fit in packable:
            if fit.done:
                fit.leave_to_sklearn(_SHARED_STATE)


class _ReportingSplitter:
    """Splits as `cv` does, and first shows the data and the splits to `on_split`.

    `get_n_splits` is that of the search's `cv`: a halving search's splitter for a round has none.
    """

    def __init__(
        self,
        cv: BaseCrossValidator,
        get_n_splits: Callable[..., int],
        on_split: Callable[[UserData, UserData, list[Split]], None],
    ) -> None:
        self.cv = cv
        self.get_n_splits = get_n_splits
        self.on_split = on_split

    def split(self, X: UserData, y: UserData = None, **params: object) -> Iterator[Split]:
        splits = list(self.cv.split(X, y, **params))
        self.on_split(X, y, splits)
        return iter(splits)

    def get_metadata_routing(self) -> MetadataRequest | MetadataRouter:
        return get_routing_for_object(self.cv)


class _FitOverride:
    """Takes the place of an estimator's `fit` for one call, after which it is an ordinary one.

    If the fit is done, that call only raises its error, and `set_params` before it does nothing.
    If not, it is a plain fit with the seed that is due.
    """

    def __init__(self, estimator: BaseEstimator, fit: Fit) -> None:
        self.estimator = estimator
        self.done = fit.done
        self.error = fit.error
        self.generator_state = fit.generator_state

    def install(self) -> None:
        if self.done:
            self.estimator.set_params = self._ignore_params
        self.estimator.fit = self

    def _ignore_params(self, **params: object) -> BaseEstimator:
        return self.estimator

    def __call__(self, *args: object, **kwargs: object) -> None:
        del self.estimator.fit
        vars(self.estimator).pop("set_params", None)
        if self.error is not None:
            raise self.error
        if not self.done:
            with seed_source(self.generator_state):
                self.estimator.fit(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self  # a net on an accelerator copies its attributes to be pickled
