"""Stands in for scikit-learn's `Parallel`: sorts a search's fits into jobs, and runs those."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Number
from typing import Any, Self

import torch
from joblib import effective_n_jobs
from sklearn import clone
from sklearn.utils.parallel import Parallel, delayed

from netwrap._estimators.watching import is_watched
from netwrap._model.seeds import draw_seed
from netwrap._packs import eligibility
from netwrap._utils.errors import import_extra
from netwrap.model_selection import _pipelines, _sklearn
from netwrap.model_selection._fits import Fit
from netwrap.model_selection._job import Outcome, Run, run_job

_RUNS_PER_JOB = 64  # more would not make packs faster, and workers would finish less evenly


@dataclass
class _Candidate:
    """What the parameters of a candidate tell about its fits."""

    why: str = ""  # it cannot be packed
    earlier_steps: Any = None  # their setting; `None` leaves the whole fit to scikit-learn
    family: Any = None  # equal for candidates that can share a run
    epochs: int = 0
    unseeded: bool = False


class Dispatcher:
    """Runs the fits of one search, and keeps the `plan` that they ran by."""

    def __init__(self, progress: bool, watched: bool = False) -> None:
        if not isinstance(progress, bool):
            raise ValueError(f"progress must be True or False, got {progress!r}.")
        self.tqdm = import_extra("tqdm.auto", "progress").tqdm if progress else None
        self.watched = watched
        self.plan: list[dict[str, Any]] = []
        self._options: dict[str, Any] = {}
        self._collecting = False

    def put_into(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a copy of scikit-learn's `function` that hands its fits to this dispatcher."""
        return _sklearn.with_globals(function, Parallel=self._parallel, clone=self._clone)

    def _parallel(self, **options: Any) -> Self:
        self._options = options
        return self

    def _clone(self, estimator: Any, **options: Any) -> Any:
        # A clone for each call would copy a module instance only to be thrown away.
        return estimator if self._collecting else clone(estimator, **options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        pass

    def __call__(self, calls: Iterable[tuple[Any, Any, Any]]) -> list[dict[str, Any]]:
        """Return what each of scikit-learn's `calls` would."""
        self._collecting = True
        calls = list(calls)
        self._collecting = False
        if not calls:
            return []
        estimator, X, y = calls[0][1]  # the same in every call
        base = clone(estimator)
        fits = [Fit(*_sklearn.position(call[2], i), call[2]) for i, call in enumerate(calls)]
        workers = effective_n_jobs(self._options["n_jobs"])
        jobs = _jobs(self._runs(base, fits), workers, _pipelines.last_step(base)[1] is not base)
        outcomes = sorted(
            self._run(base, X, y, jobs, workers), key=lambda each: (each.candidate, each.split)
        )
        numbers: dict[Any, int] = {}
        for each in outcomes:
            pack = None if each.pack is None else numbers.setdefault(each.pack, len(numbers))
            where = {"candidate": each.candidate, "split": each.split}
            self.plan.append({**where, "how": each.how, "pack": pack, "why": each.why})
        return [each.result for each in outcomes]

    def _run(
        self, base: Any, X: Any, y: Any, jobs: list[list[Run]], workers: int
    ) -> Iterator[Outcome]:
        options, total = self._options, sum(len(run) for job in jobs for run in job)
        if self.tqdm is not None:
            options = {**options, "return_as": "generator"}
        with self.tqdm(total=total, unit="fit") if self.tqdm else contextlib.nullcontext() as bar:
            on_done = bar.update if bar is not None and workers == 1 else None
            calls = (delayed(run_job)(base, X, y, job, on_done) for job in jobs)
            for outcomes in Parallel(**options)(calls):
                if bar is not None and on_done is None:
                    bar.update(len(outcomes))
                yield from outcomes

    def _runs(self, base: Any, fits: list[Fit]) -> list[Run]:
        """Group the fits that can share a run; those of a fold become neighbours."""
        candidates: dict[int, _Candidate] = {}
        folds: dict[Any, dict[Any, Run]] = {}
        for fit in fits:
            if fit.candidate not in candidates:
                candidates[fit.candidate] = self._examine(base, fit.arguments["parameters"] or {})
            candidate = candidates[fit.candidate]
            fit.why = candidate.why
            if candidate.earlier_steps is not None:
                fit.fold = candidate.earlier_steps, fit.split
            if candidate.unseeded:
                fit.generator_state = torch.get_rng_state()
                draw_seed(None)
            family = (fit.candidate, fit.split) if candidate.family is None else candidate.family
            folds.setdefault(fit.fold, {}).setdefault(family, []).append(fit)
        return [
            sorted(run, key=lambda fit: candidates[fit.candidate].epochs)
            for fold in folds.values()
            for run in fold.values()
        ]

    def _examine(self, base: Any, parameters: Mapping[str, Any]) -> _Candidate:
        estimator = _pipelines.configured(base, parameters)
        prefix, net = _pipelines.last_step(estimator)
        if not eligibility.is_net(net):
            return _Candidate(f"{type(net).__name__} does not have netwrap's own fit")
        unseeded = net.random_state is None
        if self.watched or is_watched(estimator) or is_watched(net):
            return _Candidate("scikit-learn callbacks watch each fit", unseeded=unseeded)
        keys = {name: _key(value) for name, value in sorted(parameters.items())}
        steps = tuple(item for item in keys.items() if not item[0].startswith(prefix))
        candidate = _Candidate(earlier_steps=steps, unseeded=unseeded)
        try:
            candidate.why = eligibility.obstacle(net) or ""
            if not candidate.why and eligibility.is_start_of_longer_fit(net):
                keys.pop(f"{prefix}max_epochs", None)
                candidate.family, candidate.epochs = tuple(keys.items()), net.max_epochs
        except Exception:  # `fit` raises it again, where `error_score` applies
            candidate.why = "a parameter is wrong"
        return candidate


def _key(value: Any) -> Any:
    """Return something that is equal only for values that are the same."""
    if isinstance(value, Number | str | None):
        return type(value).__name__, repr(value)
    return id(value)


def _jobs(runs: list[Run], workers: int, has_earlier_steps: bool) -> list[list[Run]]:
    """Divide the runs so that all workers are busy and packs stay large."""
    if workers == 1:
        return [runs]
    # What shares nothing is a job of its own, as in scikit-learn.
    jobs, joint = [], []
    for run in runs:
        if run[0].fold is None or (run[0].why and not has_earlier_steps):
            jobs.append([run])
        else:
            joint.append(run)
    units = [list(fold) for _, fold in itertools.groupby(joint, key=lambda run: run[0].fold)]
    if not has_earlier_steps or len(units) < workers:
        units = [[run] for run in joint]
    count = min(len(units), workers * math.ceil(len(joint) / (workers * _RUNS_PER_JOB)))
    bounds = [len(units) * part // count for part in range(count + 1)] if count else []
    return [list(itertools.chain(*units[a:b])) for a, b in itertools.pairwise(bounds)] + jobs
