"""What one process does: it fits its share of a search, in packs where it can, and scores it."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sklearn import get_config

from netwrap._estimators.fitting import FitCall
from netwrap.model_selection import _eligibility, _pack, _pipelines, _sklearn
from netwrap.model_selection._fits import ALONE, PACKED, SHARED, Fit, Unpackable
from netwrap.model_selection._member import Member, seed_source

Run = list[Fit]  # fits that differ only in `max_epochs`, the longest last


@dataclass
class Outcome:
    """What a job sends back of one fit."""

    candidate: int
    split: int
    how: str
    pack: Any
    why: str
    result: dict[str, Any]


@dataclass
class _Fold:
    """The training rows of a split as the net gets them, and the fitted steps before it."""

    estimator: Any
    args: Any = ()
    kwargs: Any = None
    data: FitCall | None = None
    error: Exception | None = None


def run_job(
    base: Any, X: Any, y: Any, runs: Sequence[Run], on_done: Callable[[], Any] | None
) -> list[Outcome]:
    """Fit and score `runs`, among which those of a fold are neighbours."""
    job = _Job(base, X, y, on_done)
    for fold, neighbours in itertools.groupby(runs, key=lambda run: run[0].fold):
        if fold is None:
            for fit in itertools.chain(*neighbours):
                job.leave_to_sklearn(fit)
        else:
            job.add_fold(list(neighbours))
    job.flush()
    return job.outcomes


class _Job:
    def __init__(self, base: Any, X: Any, y: Any, on_done: Callable[[], Any] | None) -> None:
        self.base, self.X, self.y, self.on_done = base, X, y, on_done
        self.outcomes: list[Outcome] = []
        self.budget = get_config()["working_memory"] * 2**20
        # Members wait, by kind, until they fill the budget or there are no more.
        self.waiting: dict[Any, list[tuple[Member, _Fold]]] = {}
        self.waiting_bytes: dict[int, int] = {}  # of members and of folds, by id

    def leave_to_sklearn(self, fit: Fit) -> None:
        estimator = _pipelines.configured(self.base, None)
        with seed_source(fit):
            self._record(fit, _sklearn.fit_and_score(estimator, self.X, self.y, fit.arguments))

    def add_fold(self, runs: list[Run]) -> None:
        arguments = runs[0][0].arguments
        fold = _Fold(_pipelines.configured(self.base, arguments["parameters"]))
        with _timing(list(itertools.chain(*runs))):
            rows = _sklearn.training_rows(fold.estimator, self.X, self.y, arguments)
            try:
                fold.args, fold.kwargs = _pipelines.fit_earlier_steps(fold.estimator, *rows)
            except Exception as error:
                fold.error = error
        prefix = _pipelines.last_step(fold.estimator)[0]
        base_net = _pipelines.last_step(self._without(prefix, arguments["parameters"]))[1]
        for run in runs:
            for fit in run:
                own = (fit.arguments["parameters"] or {}).items()
                own_params = {k.removeprefix(prefix): v for k, v in own if k.startswith(prefix)}
                fit.net = _pipelines.configured(base_net, own_params)
            if fold.error or run[0].why:
                self._one_by_one(run, fold, run[0].why or "an earlier step failed")
            else:
                self._enlist(run, fold)

    def _without(self, prefix: str, parameters: Any) -> Any:
        """Configure the estimator but for the net's own parameters; a candidate may replace it."""
        others = {k: v for k, v in (parameters or {}).items() if not k.startswith(prefix)}
        return _pipelines.configured(self.base, others)

    def _enlist(self, run: Run, fold: _Fold) -> None:
        try:
            with _timing(run):
                fold.data = fold.data or _fit_call(*fold.args, **fold.kwargs)
                member = Member(run, fold.data)
                kind = _eligibility.kind(member.trainer)
        except Exception as error:
            self._one_by_one(run, fold, _reason(error, "setting up failed"))
            return
        sizes = {
            id(member): _eligibility.step_bytes(member.trainer),
            id(fold): _eligibility.data_bytes(member.trainer),
        }
        if _eligibility.most_members(member.trainer) < 2:
            self._train([(member, fold)], "a step is too large to gain from a pack")
        elif 2 * sizes[id(member)] + sizes[id(fold)] > self.budget:
            self._train([(member, fold)], "a pack would exceed scikit-learn's working_memory")
        else:
            if sum((self.waiting_bytes | sizes).values()) > self.budget:
                self.flush()
            self.waiting.setdefault(kind, []).append((member, fold))
            self.waiting_bytes |= sizes

    def flush(self) -> None:
        """Train the members that wait, in packs of even size."""
        while self.waiting:
            alike = self.waiting.pop(next(iter(self.waiting)))
            # Equal options make one optimizer call, and equal row counts one forward pass.
            alike.sort(
                key=lambda pair: (len(pair[0].trainer.source.rows()), pair[0].fits[0].candidate)
            )
            count = max(1, math.ceil(len(alike) / _eligibility.most_members(alike[0][0].trainer)))
            for left in range(count, 0, -1):
                size = math.ceil(len(alike) / left)
                pack, alike = alike[:size], alike[size:]
                self._train(pack, "no other fit of this shape is left to join it")
        self.waiting_bytes = {}

    def _train(self, pack: list[tuple[Member, _Fold]], why_alone: str) -> None:
        members = [member for member, _ in pack]
        try:
            with _timing([fit for member in members for fit in member.fits]):
                _pack.train(members)
        except Exception as error:
            why = _reason(error, "the pack failed")
            for member, fold in pack:
                self._one_by_one(member.fits, fold, why)
            return
        name = members[0].fits[-1].candidate, members[0].fits[-1].split
        for member, fold in pack:
            *shorter, longest = member.fits
            longest.how, longest.pack, longest.why = ALONE, None, why_alone
            if len(pack) > 1:
                longest.how, longest.pack = PACKED, name
                longest.why = f"{len(pack)} fits have the same shapes"
            for fit in shorter:
                if fit.error is not None:  # it may be an error of the longer fit only
                    self._one_by_one([fit], fold, "the run that it shared failed")
                    continue
                fit.how, fit.pack = SHARED, longest.pack
                fit.why = f"the first epochs of candidate {longest.candidate}"
                self._score(fit, fold)
            self._score(longest, fold)

    def _one_by_one(self, run: Run, fold: _Fold, why: str) -> None:
        for fit in run:
            fit.why, fit.error = why, fold.error
            fit.net._forget()  # or `warm_start` would go on from an abandoned pack
            if fold.error is None:
                with _timing([fit]), seed_source(fit):
                    try:
                        fit.net.fit(*fold.args, **fold.kwargs)
                    except Exception as error:
                        fit.error = error
            self._score(fit, fold)

    def _score(self, fit: Fit, fold: _Fold) -> None:
        estimator = _pipelines.ending_in(fold.estimator, fit.net)
        result = _sklearn.score(estimator, self.X, self.y, fit.arguments, fit.error)
        result["fit_time"], fit.net, fit.error = fit.seconds, None, None
        self._record(fit, result)

    def _record(self, fit: Fit, result: dict[str, Any]) -> None:
        self.outcomes.append(Outcome(fit.candidate, fit.split, fit.how, fit.pack, fit.why, result))
        if self.on_done is not None:
            self.on_done()


def _fit_call(X: Any, y: Any = None, **params: Any) -> FitCall:
    if params.keys() & {"classes", "partial", "trains"}:
        raise TypeError(f"fit does not take all of {list(params)}")
    return FitCall(X, y, **params)


def _reason(error: Exception, what: str) -> str:
    if isinstance(error, Unpackable):
        return str(error)
    first_sentence = str(error).partition("\n")[0].partition(". ")[0]
    return f"{what}: {type(error).__name__}: {first_sentence}"


@contextlib.contextmanager
def _timing(fits: Sequence[Fit]) -> Iterator[None]:
    """Divide the time that the block takes among `fits`."""
    start = time.perf_counter()
    try:
        yield
    finally:
        for fit in fits:
            fit.seconds += (time.perf_counter() - start) / len(fits)
