"""The estimators that scikit-learn gets in place of clones, and the record of their fits."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from joblib import effective_n_jobs
from sklearn import get_config
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.model_selection import check_cv
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, get_routing_for_object

from netwrap._data.targets import ragged_rows
from netwrap._model.seeds import draw_seed, preserved_generators
from netwrap._utils.errors import import_extra
from netwrap.model_selection._jobs import fit_in_workers
from netwrap.model_selection._stand_in import FirstFit
from netwrap.model_selection._trials import fit_trials, list_trials

_PLAN = ("candidate", "split", "how", "pack", "why")
_OUT_OF_STEP = "scikit-learn did not take one clone per fit. Use sklearn.model_selection instead."
_UNDONE = {"pending": None, "error": None, "pack": None, "done": False, "how": "one by one"}
_REBUILT = _UNDONE | {"why": "building a module changes what other fits can read"}
_RESEEDED = _UNDONE | {
    "generator_state": None,
    "why": "draws between the fits change their seeds; set random_state",
}
_NO_BAR = contextlib.nullcontext(SimpleNamespace(update=int))


class Supply:
    """Gives the next trial's estimator each time it is called; between evaluations, a clone.

    `options` are the arguments of a search or of `cross_validate`, and `params` those for `fit`.
    """

    def __init__(self, options: Mapping, y: Any, params: dict, watched: bool = False) -> None:
        if not isinstance(progress := options.get("progress", False), bool):
            raise ValueError(f"progress must be True or False, got {progress!r}.")
        self.tqdm = import_extra("tqdm.auto", "progress").tqdm if progress else None
        self.base, self.n_jobs = clone(options["estimator"]), options["n_jobs"]
        is_stratified = is_classifier(self.base) and ragged_rows(y) is None
        self.cv = check_cv(options["cv"], y, classifier=is_stratified)
        self.params, self.watched, self._packs = params, watched, dict[object, int]()
        self.scores_training_rows = bool(options.get("return_train_score"))
        self.plan: list[dict[str, Any]] = []
        self.seconds: list[float] = []
        self._estimators = self._clones = iter(functools.partial(clone, self.base), None)

    def __call__(self) -> BaseEstimator:
        if (estimator := next(self._estimators, None)) is None:
            raise RuntimeError(_OUT_OF_STEP)
        return estimator

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (clone, self.base)  # a scorer takes the stand-in to the workers

    def evaluate(
        self, evaluate: Callable, candidate_params: Any, cv: Any = None, *more: Any, **options: Any
    ) -> dict:
        """Call a search's `evaluate_candidates`, and add the time that it did not see."""
        candidates = list(candidate_params)
        with self.serving(candidates, cv or self.cv) as spy:
            results = evaluate(candidates, spy, *more, **options)
        means, stds = results["mean_fit_time"], results["std_fit_time"]
        seconds = np.reshape(self.seconds, (len(means), -1))
        means[:], stds[:] = means + seconds.mean(1), np.hypot(stds, seconds.std(1))
        return results

    @contextlib.contextmanager
    def serving(
        self, candidates: list[dict], cv: Any, encode: Callable | None = None
    ) -> Iterator[SimpleNamespace]:
        """Yield a splitter like `cv`. Once it has split, clones are the trials of its splits.

        `encode` does to `y` what scikit-learn does between splitting and fitting.
        """

        def split(X: Any, y: Any = None, **params: Any) -> Iterator[Any]:
            splits = list(cv.split(X, y, **params))
            data = {"X": X, "y": encode(y) if encode else y, **self._fit_params()}
            self._estimators = self._hand_out(candidates, data, splits)
            return next(self._estimators)

        spy = SimpleNamespace(split=split, get_metadata_routing=lambda: get_routing_for_object(cv))
        spy.get_n_splits = self.cv.get_n_splits
        try:
            yield spy
            if next(self._estimators, None) is not None:
                raise RuntimeError(_OUT_OF_STEP)
        finally:
            self._estimators = self._clones

    def _fit_params(self) -> dict[str, Any]:
        if not (self.params and get_config()["enable_metadata_routing"]):
            return self.params
        mapping = MethodMapping().add(caller="fit", callee="fit")
        router = MetadataRouter("search").add(estimator=self.base, method_mapping=mapping)
        return router.route_params(caller="fit", params=self.params).estimator.fit

    def _hand_out(self, candidates: list[dict], data: dict, splits: list) -> Iterator:
        """Yield the splits when ready, and then an estimator per trial.

        With one process, fits train when they are asked for. With more, they train at the start:
        joblib asks for clones in a thread that must not wait for its workers.
        """
        numbered = enumerate(candidates, self.plan[-1]["candidate"] + 1 if self.plan else 0)
        workers, in_step = effective_n_jobs(self.n_jobs), True
        # In one process, each fit draws its seed again in its turn.
        rewinding = preserved_generators(torch.device("cpu"))
        with rewinding if workers == 1 else contextlib.nullcontext():
            trials = list(list_trials(self.base, numbered, len(splits), self.watched))
        for trial in trials:
            trial.scores_training_rows = self.scores_training_rows
        ours = [t for t in trials if t.pending is not None and (workers == 1 or not t.why)]
        ours.sort(key=lambda trial: (trial.family, trial.split))
        lazy = fit_trials(ours, data, splits, alone=True)
        with self.tqdm(total=len(trials), unit="fit") if self.tqdm else _NO_BAR as bar:
            for trial in fit_in_workers(ours, data, splits, workers) if workers > 1 else ():
                bar.update(trial.done)
            # Each worker knows only of its own builds, and any of them may score any net.
            shares_state = workers > 1 and any(trial.shares_state for trial in ours)
            latest = None
            yield iter(splits)
            for trial in trials:
                if workers == 1 and trial.generator_state is not None:
                    in_step = in_step and torch.equal(trial.generator_state, torch.get_rng_state())
                    if in_step:
                        draw_seed(None)
                if not in_step:
                    vars(trial).update(_RESEEDED)
                while workers == 1 and trial.pending is not None:
                    latest = next(lazy, None)
                if trial.done and (shares_state or (trial.shares_state and trial is not latest)):
                    vars(trial).update(_REBUILT)
                trial.pack = trial.pack and self._packs.setdefault(trial.pack, len(self._packs))
                self.plan.append({key: getattr(trial, key) for key in _PLAN})
                self.seconds.append(trial.seconds)
                estimator = trial.fitted if trial.done else clone(self.base)
                yield FirstFit(estimator, trial).estimator
                bar.update(workers == 1 or not trial.done)
                vars(trial).clear()  # frees the net
