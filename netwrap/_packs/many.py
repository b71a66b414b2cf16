"""Trains any number of fits, in packs where that gives the same nets sooner."""

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator
from copy import copy, deepcopy

import numpy as np
from sklearn import clone, get_config

from netwrap._estimators.base import BaseNet
from netwrap._packs import eligibility
from netwrap._packs.builders import Builders
from netwrap._packs.eligibility import data_bytes, most_members, step_bytes
from netwrap._packs.fits import (
    Fit,
    Unpackable,
    held_bytes,
    keeping_interrupts,
    params_key,
    seed_source,
    timing,
)
from netwrap._packs.member import Member
from netwrap._packs.pack import train
from netwrap._packs.rehearsal import rehearse
from netwrap._training.state import FitCall


def fit_many(fits: Iterable[Fit], *, alone: bool = True) -> Iterator[Fit]:
    """Yield `fits` in their order, each when it is finished. An error stays with its fit.

    `fits` is read only as far ahead as scikit-learn's `working_memory` allows. Fits with the same
    `data` object share its rows, and neighbours among them that differ only in `max_epochs` share
    a run. Without `alone`, a fit that would train by itself comes back with `done` false.

    >>> from netwrap import NeuralNetClassifier
    >>> data = {"X": [[0.0], [1.0]], "y": [0, 1]}
    >>> nets = [NeuralNetClassifier(max_epochs=50, random_state=seed) for seed in range(3)]
    >>> [fit.net.score(**data) for fit in fit_many(Fit(net, data) for net in nets)]
    [1.0, 1.0, 1.0]
    """
    budget = get_config()["working_memory"] * 2**20
    builders = Builders()
    waiting: list[_Run] = []
    sizes: dict[int, int] = {}  # of the runs that wait and of their data, by id
    for (_, why, _), neighbours in itertools.groupby(fits, lambda f: (id(f.data), *examine(f.net))):
        run = _Run(list(neighbours), why, budget, builders)
        run.share_rows_with(waiting)
        if run.shares_state and waiting:  # a member is right only until the next one is built
            for each in (*waiting, run):
                each.give_up_member(run.why)
        if sum((sizes | run.sizes).values()) > budget:
            yield from _finish(waiting, alone)
        sizes = (sizes if waiting else {}) | run.sizes
        waiting.append(run)
        if waiting[0].kind is None:  # it has no pack to wait for
            yield from _finish(waiting, alone)
    yield from _finish(waiting, alone)


def examine(net: BaseNet) -> tuple[str, object]:
    """Return what keeps `net` out of packs, and a key that is equal for nets that share a run."""
    if not eligibility.is_net(net):
        return f"{type(net).__name__} does not have netwrap's own fit", object()
    try:
        why = eligibility.obstacle(net) or ""
        if why or not eligibility.is_start_of_longer_fit(net):
            return why, object()
    except Exception:  # `fit` raises it again, as the error of this fit
        return "a parameter is wrong", object()
    return "", (type(net), params_key(net.get_params() | {"max_epochs": None}))


class _Run:
    """Fits that differ only in `max_epochs`, and the member that trains them, if one can."""

    member: Member | None = None
    kind: Hashable = None  # equal for runs that can be in one pack
    error: Exception | None = None  # from setting up the longest fit
    shares_state = False  # whether building its module changes what other fits can read

    def __init__(self, fits: list[Fit], why: str, budget: float, builders: Builders) -> None:
        self.fits = fits
        self.nets = [fit.net for fit in fits]
        self.budget = budget
        self.sizes = {id(fits[0].data): held_bytes(fits[0].data)}
        self.why = why or eligibility.data_obstacle(fits[0].data)
        if self.why:
            return
        params = fits[0].net.get_params()
        if not builders.obstacle(params):
            with builders.watching(params):
                self.set_up()
        if obstacle := builders.obstacle(params):
            self.shares_state = True
            self.keep_apart(obstacle)
            if len(fits) > 1:
                self.give_up_member(obstacle)
            for fit in fits:
                fit.shares_state = True

    def set_up(self) -> None:
        """Make a new member, and find out which others it can train with."""
        self.member = None
        self.kind = None
        try:
            with timing(self.fits), keeping_interrupts():
                member = self._new_member()
                self.sizes = {
                    id(self): step_bytes(member.trainer),
                    id(member.data): data_bytes(member.trainer),
                }
                self.member = member
                self.why = self._classify(member)
        except Exception as error:
            self.keep_apart(_reason(error, "setting up failed"))

    def _new_member(self) -> Member:
        # A shallow copy of a net will do, as `fit` copies the module. It draws from a RandomState.
        for fit, net in zip(self.fits, self.nets, strict=True):
            fit.net = copy(net).set_params(random_state=deepcopy(net.random_state))
        by_length = sorted(self.fits, key=lambda fit: fit.net.max_epochs)
        self.longest = by_length[-1]
        call = FitCall(**self.longest.data, classes=None, partial=False, trains=True)
        try:
            return Member(by_length, call)
        except Exception as error:
            self.error = error
            raise

    def _classify(self, member: Member) -> str:
        """Give the run its kind, and return why the member trains by itself if it does."""
        kind, self.exact_kind = eligibility.kinds(member.trainer)
        member.row_shapes, member.code_state = self.exact_kind
        self.order = len(member.trainer.fit.source.rows()), member.row_shapes
        self.most = most_members(member.trainer)
        fewest = eligibility.FEWEST_MEMBERS
        if self.most < fewest:
            return "a step is too large to gain from a pack"
        if fewest * sum(self.sizes.values()) > self.budget:
            return "a pack would exceed scikit-learn's working_memory"
        self.kind = kind
        return f"a pack gains only from {fewest} fits of these shapes"

    def keep_apart(self, why: str) -> None:
        """Let the member train alone, for its own fit only: a copy may lack some of its state."""
        self.kind = None
        self.why = why
        if self.member:
            self.member.drop_shorter_fits()

    def give_up_member(self, why: str) -> None:
        """Make plain fits of all, each of which builds its module when it trains."""
        self.member = None
        self.keep_apart(why)
        for fit in self.fits:
            fit.shares_state = True

    def share_rows_with(self, others: list["_Run"]) -> None:
        """Keep one copy on the device of the rows that an earlier run has too."""
        if self.member is None or self.member.model.runtime.device.type == "cpu":
            return
        for other in others:
            if other is not self and other.member and other.member.data is self.member.data:
                self.member.share_rows_with(other.member)
                return


def _finish(waiting: list[_Run], alone: bool) -> Iterator[Fit]:
    """Empty `waiting`. A pack trains when its first fit is due; what it leaves is a plain fit."""
    packs = {run: pack for pack in _packs(waiting) for run in pack}
    while waiting:
        run = waiting[0]
        pack = packs.pop(run, [run])
        if run.member and len(pack) > 1 and not _passes_rehearsal(run, run.member, waiting):
            packs = {run: pack for pack in _packs(waiting) for run in pack}
            continue
        if run.member and (alone or len(pack) > 1 or len(run.member.fits) > 1):
            has_failed = not _train(pack)
            if has_failed and len({each.exact_kind for each in pack}) > 1:
                _start_again_apart(pack, waiting)
                packs = {run: pack for pack in _packs(waiting) for run in pack}
                continue
        del waiting[0]
        for fit, net in zip(run.fits, run.nets, strict=True):
            if not fit.done:
                fit.net = net
                fit.error = None
                fit.why = run.why
                if alone:
                    _fit_plainly(fit, run)
            yield fit


def _passes_rehearsal(run: _Run, member: Member, waiting: list[_Run]) -> bool:
    """Try the module of `run`. If a pack would refuse it, its equals each train by themselves."""
    try:
        with timing(run.fits), keeping_interrupts():
            rehearse(member)
    except Exception as error:
        for each in waiting:
            if each.kind and each.exact_kind == run.exact_kind:
                each.keep_apart(_reason(error, "a pack would fail"))
        return False
    return True


def _fit_plainly(fit: Fit, run: _Run) -> None:
    fit.done = True
    if run.error is not None and fit is run.longest:  # a shorter fit may well not have it
        fit.error = run.error
        return
    try:
        with timing([fit]), seed_source(fit.generator_state), keeping_interrupts():
            fit.net = clone(fit.net)
            fit.net.fit(**fit.data)
    except Exception as error:
        fit.error = error


def _packs(runs: list[_Run]) -> Iterator[list[_Run]]:
    """Divide the runs of each kind into packs of even size, with equal data shapes side by side."""
    kinds: dict[Hashable, list[_Run]] = {}
    for run in sorted((run for run in runs if run.kind and run.member), key=lambda run: run.order):
        kinds.setdefault(run.kind, []).append(run)
    for alike in kinds.values():
        count = min(
            math.ceil(len(alike) / alike[0].most) or 1, len(alike) // eligibility.FEWEST_MEMBERS
        )
        yield from (list(pack) for pack in np.array_split(np.array(alike), count or len(alike)))


def _start_again_apart(pack: list[_Run], waiting: list[_Run]) -> None:
    """Divide the kind of a pack that has failed, perhaps on what its members differ in."""
    kind = pack[0].kind
    for run in pack:
        run.set_up()
        run.share_rows_with(pack)
    for run in waiting:
        if run.kind and (run.kind == kind or run in pack):
            run.kind = kind, run.exact_kind


def _train(pack: list[_Run]) -> bool:
    members, failure = [run.member for run in pack if run.member], ""
    try:
        with timing([fit for run in pack for fit in run.fits]), keeping_interrupts():
            train(members)
    except Exception as error:
        failure = _reason(error, "the pack failed")
    token = object() if len(pack) > 1 else None
    for run, member in zip(pack, members, strict=True):
        for fit in [] if failure else member.fits:
            if fit is member.fits[-1]:
                fit.done, fit.pack, fit.how = True, token, "packed" if token else fit.how
                fit.why = f"{len(pack)} fits have the same shapes" if token else run.why
            elif fit.error is None:  # an error may be that of the longer fit only
                fit.done, fit.pack, fit.how = True, token, "shared"
                fit.why = f"the first epochs of {member.fits[-1].name}"
        if failure or len(member.fits) == len(run.fits):  # else it never was to serve the others
            run.why = failure or "the run that it shared failed"
        run.member = None
    return not failure


def _reason(error: Exception, what: str) -> str:
    if isinstance(error, Unpackable):
        return str(error)
    first_sentence = str(error).partition("\n")[0].partition(". ")[0]
    return f"{what}: {type(error).__name__}: {first_sentence}"
