"""What one process does: it fits its share of a search, in packs where it can, and scores it."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sklearn import clone, get_config

from netwrap._estimators.fitting import FitCall
from netwrap._packs import eligibility
from netwrap._packs import pack as _pack
from netwrap._packs.member import Member, seed_source
from netwrap.model_selection import _pipelines, _sklearn
from netwrap.model_selection._fits import ALONE, PACKED, SHARED, Fit, Unpackable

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
    base_net: Any  # without the candidate's parameters
    args: Any = ()
    kwargs: Any = None
    data: FitCall | None = None
    error: Exception | None = None

    def net_for(self, fit: Fit) -> Any:
        """Return the unfitted net of one of this fold's fits."""
        prefix = _pipelines.last_step(self.estimator)[0]
        given = (fit.arguments["parameters"] or {}).items()
        own = {k.removeprefix(prefix): v for k, v in given if k.startswith(prefix)}
        return _pipelines.configured(self.base_net, own)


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
        with seed_source(fit):
            result = _sklearn.fit_and_score(clone(self.base), self.X, self.y, fit.arguments)
        self._record(fit, result)

    def add_fold(self, runs: list[Run]) -> None:
        arguments = runs[0][0].arguments
        parameters = arguments["parameters"] or {}
        prefix = _pipelines.last_step(_pipelines.configured(self.base, parameters))[0]
        # These may also replace the net.
        others = {k: v for k, v in parameters.items() if not k.startswith(prefix)}
        base_net = _pipelines.last_step(_pipelines.configured(self.base, others))[1]
        fold = _Fold(_pipelines.configured(self.base, parameters), base_net)
        with _timing(list(itertools.chain(*runs))):
            rows = _sklearn.training_rows(fold.estimator, self.X, self.y, arguments)
            try:
                fold.args, fold.kwargs = _pipelines.fit_earlier_steps(fold.estimator, *rows)
            except Exception as error:
                fold.error = error
        for run in runs:
            if fold.error or run[0].why:
                self._one_by_one(run, fold, run[0].why or "an earlier step failed")
            else:
                self._enlist(run, fold)

    def _enlist(self, run: Run, fold: _Fold) -> None:
        for fit in run:
            fit.net = fold.net_for(fit)
        why = ""
        try:
            with _timing(run):
                fold.data = fold.data or _fit_call(*fold.args, **fold.kwargs)
                member = Member(run, fold.data)
                kind = eligibility.kind(member.trainer)
        except Exception as error:
            why = _reason(error, "setting up failed")
        if why:  # outside the handler, or a fit's own error would be chained to this one
            self._one_by_one(run, fold, why)
            return
        sizes = {
            id(member): eligibility.step_bytes(member.trainer),
            id(fold): eligibility.data_bytes(member.trainer),
        }
        fewest = eligibility.fewest_members(member.trainer)
        if eligibility.most_members(member.trainer) < fewest:
            self._train([(member, fold)], "a step is too large to gain from a pack")
        elif fewest * sum(sizes.values()) > self.budget:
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
            alike.sort(key=lambda pair: pair[0].order)
            trainer = alike[0][0].trainer
            fewest, most = eligibility.fewest_members(trainer), eligibility.most_members(trainer)
            count = min(max(1, math.ceil(len(alike) / most)), len(alike) // fewest) or len(alike)
            for left in range(count, 0, -1):
                size = math.ceil(len(alike) / left)
                pack, alike = alike[:size], alike[size:]
                self._train(pack, f"a pack gains only from {fewest} fits of these shapes")
        self.waiting_bytes = {}

    def _train(self, pack: list[tuple[Member, _Fold]], why_alone: str) -> None:
        members, why = [member for member, _ in pack], ""
        try:
            with _timing([fit for member in members for fit in member.fits]):
                _pack.train(members)
        except Exception as error:
            why = _reason(error, "the pack failed")
        if why:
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
            fit.net, fit.why, fit.error = clone(fold.net_for(fit)), why, fold.error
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
