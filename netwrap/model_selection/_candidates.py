"""Training each candidate on each split, in this process or in joblib's workers.

Only the net trains in a pack. Where it is the last step of a `Pipeline` or inside a
`TransformedTargetRegressor`, the earlier steps are fitted first, once for all candidates that
agree on them, and are joined with the trained net afterwards.
"""

import copy
import itertools
import math
import sys
from collections.abc import Hashable, Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import cast

import joblib
import numpy as np
import torch
from joblib.parallel import get_active_backend
from scipy.sparse import issparse
from sklearn import get_config
from sklearn.base import BaseEstimator, clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, get_tags, indexable
from sklearn.utils.parallel import Parallel, delayed

from netwrap._checks.pipelines import check_transformed
from netwrap._estimators.base import BaseNet
from netwrap._estimators.reporting import has_sklearn_callbacks
from netwrap._model.seeds import draw_seed
from netwrap._packs.eligibility import is_net
from netwrap._packs.fits import Fit, Unpackable, held_bytes, keeping_interrupts, params_key, timing
from netwrap._packs.scheduling import examine, fit_many
from netwrap._utils.types import Params, UserData

Split = tuple[np.ndarray, np.ndarray]  # the numbers of the training rows, and of the test rows

_RUNS_PER_JOB = 64  # more would not make packs faster, and workers would finish less evenly
_MEBIBYTE = 2**20  # the unit of scikit-learn's `working_memory`


@dataclass(eq=False, kw_only=True)
class CandidateFit(Fit):
    """One candidate on one split. Its `net` is the last step of the whole estimator."""

    candidate: int
    split: int
    steps_group: int  # the first candidate with the same earlier steps
    run_group: int  # the first candidate that differs at most in `max_epochs`, to share a run with
    pending: BaseEstimator | None  # the whole estimator, while it waits to be trained here
    fitted: BaseEstimator | None = None  # the whole estimator, once it is `done`
    scores_training_rows: bool = False

    @property
    def fold(self) -> tuple[int, int]:
        """A key that is equal for fits whose nets get the same rows."""
        return self.steps_group, self.split

    @property
    def run(self) -> tuple[int, int]:
        """A key that is equal for fits that can share a run."""
        return self.run_group, self.split

    def leave_to_sklearn(self, why: str) -> None:
        """Drop any result, so that scikit-learn fits an ordinary clone."""
        self.pending = None
        self.done = False
        self.error = None
        self.pack = None
        self.how = "one by one"
        self.why = why

    def release(self) -> None:
        """Free the net and all else, once it is scored. Lists of fits still hold this object."""
        vars(self).clear()


def list_fits(
    base: BaseEstimator,
    candidates: Iterable[tuple[int, Params]],
    n_splits: int,
    search_is_watched: bool,
) -> list[CandidateFit]:
    """List the fits of numbered candidates in scikit-learn's order, and draw their seeds."""
    fits = []
    steps_groups: dict[Hashable, int] = {}
    run_groups: dict[Hashable, int] = {}
    for number, params in candidates:
        estimator = _candidate_estimator(base, params)
        prefix, net = last_step(estimator)
        why, run_key = examine(net)
        pending = estimator
        if search_is_watched or has_sklearn_callbacks(estimator) or has_sklearn_callbacks(net):
            pending = None
            why = "scikit-learn callbacks watch each fit"
        elif not is_net(net) or get_tags(estimator).input_tags.pairwise:
            pending = None
            if not why:
                why = "X is pairwise"

        of_earlier_steps = {name: params[name] for name in params if not name.startswith(prefix)}
        steps_key = params_key(of_earlier_steps)
        steps_group = steps_groups.setdefault(steps_key, number)
        run_group = run_groups.setdefault((steps_key, run_key), number)
        for split in range(n_splits):
            fit = CandidateFit(
                net=net,
                data={},
                name=f"candidate {number}",
                why=why,
                candidate=number,
                split=split,
                steps_group=steps_group,
                run_group=run_group,
                pending=pending,
            )
            if is_net(net) and net.random_state is None:
                fit.generator_state = torch.get_rng_state()
                draw_seed(None)
            fits.append(fit)
    return fits


def train_fits(
    fits: list[CandidateFit], data: Params, splits: list[Split], alone: bool
) -> Iterator[CandidateFit]:
    """Train `fits` on their rows of `data`, the arguments of the whole estimator's `fit`.

    Each is yielded when it is finished. Without `alone`, one that would train by itself is not.
    """
    # Fits can share a run only if they are neighbours.
    in_runs = sorted(fits, key=lambda fit: fit.run)
    finished = fit_many(_with_their_rows(in_runs, data, splits), alone=alone)
    for fit in cast(Iterator[CandidateFit], finished):
        fit.fitted = _with_last_step(fit.pending, fit.net) if fit.done else None
        fit.pending = None
        fit.data = {}
        yield fit


# In joblib's workers


def train_in_workers(
    fits: list[CandidateFit], data: Params, splits: list[Split], n_workers: int
) -> Iterator[CandidateFit]:
    """As `train_fits`, but only what gains from a pack or from a shared run gets done."""
    jobs = _divide_into_jobs(fits, n_workers)
    results = _new_parallel(n_workers)(delayed(_train_job)(job, data, splits) for job in jobs)
    for job, returned in zip(jobs, results, strict=True):
        for fit, workers_copy in zip(job, returned, strict=True):
            vars(fit).update(vars(workers_copy))
            yield fit


def _divide_into_jobs(fits: list[CandidateFit], n_workers: int) -> list[list[CandidateFit]]:
    """Make jobs of equal size, each with whole runs and with as few folds as possible."""
    in_runs = sorted(fits, key=lambda fit: fit.run)
    runs = [list(run) for _, run in itertools.groupby(in_runs, lambda fit: fit.run)]
    runs.sort(key=lambda run: run[0].fold)
    jobs_per_worker = math.ceil(len(runs) / (n_workers * _RUNS_PER_JOB))
    n_jobs = min(len(runs), n_workers * jobs_per_worker)
    jobs = []
    for number in range(n_jobs):
        start = len(runs) * number // n_jobs
        stop = len(runs) * (number + 1) // n_jobs
        jobs.append([fit for run in runs[start:stop] for fit in run])
    return jobs


def _new_parallel(n_workers: int) -> Parallel:
    """Return a `Parallel` on a copy of the active backend.

    A `Parallel` shuts its backend down, and scikit-learn's search still needs the active one.
    """
    active, _ = get_active_backend()
    if getattr(active, "uses_threads", False):
        backend = "threading"
    else:
        # Not `copy.copy`: a backend may pickle itself without its settings, as Dask's does.
        backend = object.__new__(type(active))
        vars(backend).update(vars(active))
    return_as = "generator" if active.supports_return_generator else "list"
    return Parallel(n_workers, backend, return_as)


def _train_job(fits: list[CandidateFit], data: Params, splits: list[Split]) -> list[CandidateFit]:
    for fit in train_fits(fits, data, splits, alone=False):
        # An error would lose its traceback on the way back, so scikit-learn repeats the fit.
        if fit.error is not None:
            fit.done = False
            fit.error = None
            fit.fitted = None
    return fits


# A split's rows, as the earlier steps pass them on


def _with_their_rows(
    fits: list[CandidateFit], data: Params, splits: list[Split]
) -> Iterator[CandidateFit]:
    """Yield `fits` with their earlier steps fitted, and with the arguments for their nets.

    A fold is kept for its later fits if scikit-learn's `working_memory` has room for it.
    """
    waiting: dict[Hashable, list[CandidateFit]] = {}
    for fit in fits:
        waiting.setdefault(fit.fold, []).append(fit)
    cache: dict[Hashable, tuple[BaseEstimator, Params]] = {}

    for fold, group in itertools.groupby(fits, key=lambda fit: fit.fold):
        neighbours = list(group)
        first = neighbours[0]
        try:
            if fold not in cache:
                with timing(waiting[fold]), keeping_interrupts():
                    cache[fold] = _fit_fold(first, _training_rows(data, splits[first.split]))
        except Exception as error:  # scikit-learn meets it again, and applies `error_score`
            why = str(error) if type(error) is Unpackable else "an earlier step failed"
            for fit in neighbours:
                fit.leave_to_sklearn(why)
            continue
        for fit in neighbours:
            fit.pending, fit.data = cache[fold]
        del waiting[fold][: len(neighbours)]

        cached_bytes = sum(held_bytes(arguments) for _, arguments in cache.values())
        if not waiting[fold] or cached_bytes / _MEBIBYTE > get_config()["working_memory"]:
            del cache[fold]
        yield from neighbours


def _training_rows(data: Params, split: Split) -> Params:
    """Select the training rows of each argument that is as long as `X`."""
    train, _ = split
    n_rows = _length(data["X"])
    selected = dict(data)
    for name, value in data.items():
        if _length(value) == n_rows:
            (indexable_value,) = indexable(value)
            selected[name] = _safe_indexing(indexable_value, train)
    return selected


def _length(value: object) -> int | None:
    if hasattr(value, "shape"):  # a sparse matrix has no `len`
        return value.shape[0] if len(value.shape) > 0 else None
    return len(value) if isinstance(value, Sized) else None


def _fit_fold(fit: CandidateFit, rows: Params) -> tuple[BaseEstimator, Params]:
    """Fit the earlier steps on a fold's rows."""
    prefix, _ = last_step(fit.pending)
    has_earlier_steps = prefix != ""
    if not (fit.scores_training_rows and has_earlier_steps):
        return _fit_earlier_steps(fit.pending, rows)
    # scikit-learn scores the very rows that it has fitted on, as a step with copy=False left them.
    before = _digest(rows)
    result = _fit_earlier_steps(fit.pending, rows)
    if _digest(rows) != before:
        raise Unpackable("an earlier step changes the training rows, which are scored too")
    return result


def _digest(rows: Params) -> str:
    X = rows["X"]
    if issparse(X):  # reading it may sort it and set its flags, which changes no value
        X = np.sort(X.tocoo().data)
    return joblib.hash([X, rows["y"]])


def _fit_earlier_steps(estimator: BaseEstimator, rows: Params) -> tuple[BaseEstimator, Params]:
    """Return a copy with all steps but the last fitted, and the arguments that the last gets.

    The whole estimator's `fit` runs, with the net's replaced by one that only notes its arguments.
    """
    estimator = _unfitted_copy(estimator)
    _, net = last_step(estimator)
    arguments: dict[str, object] = {}

    def note_arguments(X: UserData, y: UserData = None, **params: object) -> None:
        if params.get("X_val") is not None:  # the net's real fit will not see the Pipeline
            check_transformed(net.get_params(), X, params["X_val"], "X_val")
        arguments.update(params, X=X, y=y)

    net.fit = note_arguments
    net.__sklearn_clone__ = lambda: net  # a TransformedTargetRegressor fits a clone
    estimator.fit(**rows)
    del net.__sklearn_clone__  # the cycle would keep the fold in memory
    return estimator, arguments


# Taking an estimator apart, and putting it together


def last_step(estimator: BaseEstimator) -> tuple[str, BaseEstimator]:
    """Return the prefix of the last step's parameters, and that step."""
    if type(estimator) is TransformedTargetRegressor:
        name = "regressor"
        step = estimator.regressor
    elif _is_pipeline(estimator):
        name, step = estimator.steps[-1]
    else:
        return "", estimator
    prefix, last = last_step(step)
    return f"{name}__{prefix}", last


def _with_last_step(estimator: BaseEstimator, net: BaseNet | None) -> BaseEstimator:
    """Return an estimator with the earlier steps of `estimator`, and `net` as the last."""
    if type(estimator) is TransformedTargetRegressor:
        result = copy.copy(estimator)
        if not hasattr(estimator, "regressor_"):
            result.regressor = _with_last_step(estimator.regressor, net)
            return result
        # As after its `fit`: the parameter is unfitted, and `regressor_` fitted.
        result.regressor = _with_last_step(estimator.regressor, clone(net))
        result.regressor_ = _with_last_step(estimator.regressor_, net)
        if hasattr(result.regressor_, "feature_names_in_"):
            result.feature_names_in_ = result.regressor_.feature_names_in_
        return result
    if _is_pipeline(estimator):
        *earlier, (name, step) = estimator.steps
        result = copy.copy(estimator)
        result.steps = [*earlier, (name, _with_last_step(step, net))]
        return result
    return net


def _candidate_estimator(base: BaseEstimator, params: Params) -> BaseEstimator:
    """Return an unfitted copy of `base` with a candidate's parameters."""
    estimator = _unfitted_copy(base)
    estimator = estimator.set_params(**{name: _unfitted_copy(params[name]) for name in params})
    prefix, net = last_step(estimator)
    if isinstance(net, BaseNet):
        # The net gets the originals: candidates can share a run only if they hold the same objects.
        of_net = {
            name.removeprefix(prefix): value
            for name, value in params.items()
            if name.startswith(prefix)
        }
        net.set_params(**of_net)
    return estimator


def _unfitted_copy(estimator: BaseEstimator) -> BaseEstimator:
    """Clone all but the net, whose module `fit` copies anyway. It takes any parameter's value."""
    _, last = last_step(estimator)
    last_copy = copy.copy(last) if isinstance(last, BaseNet) else clone(last, safe=False)
    earlier_steps = clone(_with_last_step(estimator, None), safe=False)
    return _with_last_step(earlier_steps, last_copy)


def _is_pipeline(estimator: BaseEstimator) -> bool:
    """Recognize no subclass, which may fit its last step differently, but imbalanced-learn's."""
    imblearn_pipeline = getattr(sys.modules.get("imblearn.pipeline"), "Pipeline", Pipeline)
    return type(estimator) in (Pipeline, imblearn_pipeline) and bool(estimator.steps)
