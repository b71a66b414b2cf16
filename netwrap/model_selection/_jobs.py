"""Trials that train in joblib's workers."""

import itertools
import math
from collections.abc import Iterator

from joblib.parallel import get_active_backend
from sklearn.utils.parallel import Parallel, delayed

from netwrap.model_selection._trials import Trial, fit_trials

_RUNS_PER_JOB = 64  # more would not make packs faster, and workers would finish less evenly


def fit_in_workers(trials: list[Trial], data: dict, splits: list, workers: int) -> Iterator[Trial]:
    """As `fit_trials`, but only what gains from a pack or from a shared run gets done.

    Each job gets as few folds as it can. The jobs run on a copy of joblib's backend, because a
    `Parallel` shuts its backend down, and the search's own holds the active one open.
    """
    groups = itertools.groupby(trials, lambda trial: (trial.family, trial.split))
    runs = sorted((list(run) for _, run in groups), key=lambda run: (run[0].setting, run[0].split))
    count = min(len(runs), workers * math.ceil(len(runs) / (workers * _RUNS_PER_JOB)))
    parts = (runs[len(runs) * i // count : len(runs) * (i + 1) // count] for i in range(count))
    jobs = [sorted(itertools.chain(*part), key=lambda trial: trial.family) for part in parts]
    active = get_active_backend()[0]
    vars(twin := object.__new__(type(active))).update(vars(active))
    backend = "threading" if getattr(active, "uses_threads", False) else twin
    return_as = "generator" if active.supports_return_generator else "list"
    calls = (delayed(_fit_job)(job, data, splits) for job in jobs)
    for job, back in zip(jobs, Parallel(workers, backend, return_as)(calls), strict=True):
        for trial, finished in zip(job, back, strict=True):
            vars(trial).update(vars(finished))
            yield trial


def _fit_job(trials: list[Trial], data: dict, splits: list) -> list[Trial]:
    for trial in fit_trials(trials, data, splits, alone=False):
        if trial.error is not None:  # it would lose its traceback, so scikit-learn gets the fit
            trial.done, trial.error, trial.fitted = False, None, None
    return trials
