"""Trains any number of fits, in packs where that gives the same nets sooner."""

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator
from copy import copy, deepcopy

import numpy as np
from sklearn import clone, get_config

from netwrap._estimators.base import BaseNet
from netwrap._packs import eligibility
from netwrap._packs.callbacks import CallbackWatch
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
from netwrap._packs.safeguards import Builders, rehearse
from netwrap._packs.training import train
from netwrap._training.state import FitCall

# What users' callbacks of these classes did that no pack can follow; empty if nothing.
Effects = dict[tuple[type, ...], str]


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
    budget = get_config()["working_memory"] * 2**20  # it is in MiB
    builders = Builders()
    effects: Effects = {}
    waiting: list[_Run] = []
    held: dict[int, int] = {}  # the `memory` of all runs that wait
    for (_, why, _), neighbours in itertools.groupby(fits, _run_key):
        run = _Run(list(neighbours), why, budget, builders)
        run.share_rows_with(waiting)
        if run.shares_state and waiting:  # a member is right only until the next one is built
            for each in (*waiting, run):
                each.give_up_member(run.why)

        if sum((held | run.memory).values()) > budget:
            yield from _finish(waiting, alone, effects)
        if not waiting:
            held.clear()
        held.update(run.memory)
        waiting.append(run)
        if waiting[0].group is None:  # it has no pack to wait for
            yield from _finish(waiting, alone, effects)
    yield from _finish(waiting, alone, effects)


def examine(net: BaseNet) -> tuple[str, object]:
    """Return what keeps `net` out of packs, and a key that is equal for nets that share a run."""
    unique = object()
    if not eligibility.is_net(net):
        return f"{type(net).__name__} does not have netwrap's own fit", unique
    try:
        why = eligibility.obstacle(net)
        if why or not eligibility.is_start_of_longer_fit(net):
            return why, unique
    except Exception:  # `fit` raises it again, as the error of this fit
        return "a parameter is wrong", unique
    params = net.get_params() | {"max_epochs": None}
    return "", (type(net), params_key(params))


def _run_key(fit: Fit) -> tuple[int, str, object]:
    why, net_key = examine(fit.net)
    return id(fit.data), why, net_key


class _Run:
    """Fits that differ only in `max_epochs`, and the member that trains them, if one can."""

    def __init__(self, fits: list[Fit], why: str, budget: float, builders: Builders) -> None:
        data = fits[0].data
        self.fits = fits
        self.given_nets = [fit.net for fit in fits]  # a member trains copies of them
        self.budget = budget
        self.why = why or eligibility.data_obstacle(data)  # for the fits that no pack takes
        self.member: Member | None = None
        self.group: Hashable = None  # equal for runs that can be in one pack
        self.exact_kind: Hashable = None  # divides a group whose pack has failed
        self.fewest_members = 1  # of a pack of such runs
        self.most_members = math.inf
        self.shares_state = False  # whether building its module changes what other fits can read
        self.setup_errors: dict[Fit, Exception] = {}
        # Bytes by the id of their owner, so that data that several runs have counts once.
        self.memory = {id(data): held_bytes(data)}
        if not self.why:
            self._set_up_watched(builders)

    def _set_up_watched(self, builders: Builders) -> None:
        """Set up, unless the user's constructors change state that all fits share."""
        params = self.fits[0].net.get_params()
        if not builders.obstacle(params):
            with builders.watching(params):
                self.set_up()
        obstacle = builders.obstacle(params)  # which watching may have only just found
        if not obstacle:
            return
        self.shares_state = True
        for fit in self.fits:
            fit.shares_state = True
        if len(self.fits) > 1:
            self.give_up_member(obstacle)
        else:
            self.keep_apart(obstacle)

    def set_up(self) -> None:
        """Make a new member, and find out which others it can train with."""
        self.member = None
        self.group = None
        try:
            with timing(self.fits), keeping_interrupts():
                member = self._new_member()
                self.memory = {
                    id(self): eligibility.step_bytes(member.trainer),
                    id(member.data): eligibility.data_bytes(member.trainer),
                }
                self.member = member
                self._find_group(member)
        except Exception as error:
            self.keep_apart(_reason(error, "setting up failed"))

    def _new_member(self) -> Member:
        for fit, net in zip(self.fits, self.given_nets, strict=True):
            # A shallow copy will do, as `fit` copies the module. But it draws from a RandomState.
            fit.net = copy(net).set_params(random_state=deepcopy(net.random_state))
        by_length = sorted(self.fits, key=lambda fit: fit.net.max_epochs)
        longest = by_length[-1]
        # The options are named so that `data` cannot set them, as it cannot in `fit`.
        call = FitCall(**longest.data, classes=None, partial=False, trains=True)
        try:
            return Member(by_length, call)
        except Exception as error:
            self.setup_errors[longest] = error  # a shorter fit may well not have it
            raise

    def _find_group(self, member: Member) -> None:
        """Put the run in a group if a pack of its kind would gain."""
        member.kind = eligibility.kind_of(member.trainer)
        self.exact_kind = member.kind.exact
        self.most_members = eligibility.most_members(member.trainer)
        self.fewest_members = eligibility.fewest_members(member.trainer)
        fewest = self.fewest_members
        if self.most_members < fewest:
            self.why = "a step is too large to gain from a pack"
        elif fewest * sum(self.memory.values()) > self.budget:
            self.why = "a pack would exceed scikit-learn's working_memory"
        else:
            self.group = member.kind.rough
            self.why = f"a pack gains only from {fewest} fits of these shapes"

    def keep_apart(self, why: str) -> None:
        """Let the member train alone, for the longest fit only: a copy may lack some state."""
        self.group = None
        self.why = why
        if self.member is not None:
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

    def record_success(self, member: Member, pack: object, pack_size: int) -> None:
        """Note in the fits that `member` has trained how they ran."""
        *shorter_fits, longest = member.fits
        longest.done = True
        longest.pack = pack
        if pack_size > 1:
            longest.how = "packed"
            longest.why = f"{pack_size} fits have the same shapes"
            member.model.progress.plan = {"how": "replayed", "why": "a pack is not compiled"}
        else:
            longest.why = self.why
        for fit in shorter_fits:
            if fit.error is None:  # else it runs again, as the error may be the longer fit's only
                fit.done = True
                fit.pack = pack
                fit.how = "shared"
                fit.net._fitted().progress.plan = member.model.progress.plan
                fit.why = f"the first epochs of {longest.name}"
        if len(member.fits) == len(self.fits):  # else `keep_apart` has given the reason
            self.why = "the run that it shared failed"

    def hand_out(self, alone: bool) -> Iterator[Fit]:
        """Yield the fits. Those that no member has finished get a plain fit first, if `alone`."""
        for fit, net in zip(self.fits, self.given_nets, strict=True):
            if not fit.done:
                fit.net = net
                fit.error = None
                fit.why = self.why
                if alone:
                    self._fit_plainly(fit)
            yield fit

    def _fit_plainly(self, fit: Fit) -> None:
        fit.done = True
        if fit in self.setup_errors:  # it would only meet the error again
            fit.error = self.setup_errors[fit]
            return
        try:
            with timing([fit]), seed_source(fit.generator_state), keeping_interrupts():
                fit.net = clone(fit.net)
                fit.net.fit(**fit.data)
        except Exception as error:
            fit.error = error


def _finish(waiting: list[_Run], alone: bool, effects: Effects) -> Iterator[Fit]:
    """Empty `waiting`, and yield its fits. A pack trains when its first fit is due."""
    pack_of = _plan_packs(waiting)
    while waiting:
        run = waiting[0]
        pack = pack_of.pop(run, [run])
        if _try_pack(run, pack, waiting, alone, effects):
            del waiting[0]
            yield from run.hand_out(alone)
        else:
            pack_of = _plan_packs(waiting)


def _try_pack(
    run: _Run, pack: list[_Run], waiting: list[_Run], alone: bool, effects: Effects
) -> bool:
    """Train the pack of `run`, if it is to train. Return false if packs must be planned anew."""
    if run.member is None:  # it has trained with an earlier run, or never had a member
        return True
    if len(pack) > 1:
        if refusal := _rehearse(pack):
            group = run.group
            for other in waiting:
                if other.group == group and other.exact_kind == pack[0].exact_kind:
                    other.keep_apart(refusal)
            return False
        if not _have_harmless_callbacks(run, run.member, waiting, effects):
            return False
    elif not alone and len(run.member.fits) == 1:  # it is left to the caller
        return True

    has_trained = _train(pack, CallbackWatch("refuse" if len(pack) > 1 else "ignore"))
    members_differ = len({each.exact_kind for each in pack}) > 1
    if members_differ and not has_trained:
        _divide_group(pack, waiting)
        return False
    return True


def _have_harmless_callbacks(
    run: _Run, member: Member, waiting: list[_Run], effects: Effects
) -> bool:
    """Tell whether users' callbacks are known to have no effects. If not, take runs out of packs.

    The first fit with such callbacks trains alone to show it. Had it effects, no other fit has run
    yet, so all have theirs once each, and in scikit-learn's order.
    """
    types = eligibility.users_callback_types(member.trainer)
    if not types:
        return True
    group = run.group
    if types not in effects:
        watch = CallbackWatch("note")
        run.keep_apart("it was the first fit with its callbacks, and showed what they do")
        _train([run], watch)
        if not watch.effect:
            if member.fits[-1].error is None:
                effects[types] = ""
            return False
        effects[types] = watch.effect
        run.fits[-1].why = watch.effect
    if not effects[types]:
        return True
    for other in waiting:
        if other.group == group:
            other.keep_apart(effects[types])
    return False


def _plan_packs(runs: list[_Run]) -> dict[_Run, list[_Run]]:
    """Divide each group into packs of even size, and return the pack of each run."""
    candidates = [run for run in runs if run.group is not None and run.member is not None]
    groups: dict[Hashable, list[_Run]] = {}
    # Neighbours whose data has one shape take even their last, shorter batches together.
    for run in sorted(candidates, key=_data_shape):
        groups.setdefault(run.group, []).append(run)

    pack_of = {}
    for group in groups.values():
        for positions in np.array_split(np.arange(len(group)), _count_packs(group)):
            pack = [group[position] for position in positions]
            for run in pack:
                pack_of[run] = pack
    return pack_of


def _data_shape(run: _Run) -> tuple[int, tuple[tuple[int, ...], ...]]:
    assert run.member is not None
    return len(run.member.trainer.fit.source.rows()), run.member.kind.row_shapes


def _count_packs(group: list[_Run]) -> int:
    """Return as many packs as keep each small enough, but none with too few members."""
    most_packs = len(group) // group[0].fewest_members
    if most_packs == 0:
        return len(group)  # each run trains by itself
    needed = max(1, math.ceil(len(group) / group[0].most_members))
    return min(needed, most_packs)


def _rehearse(pack: list[_Run]) -> str:
    """Say why `pack` would refuse the step of its first member, if it would."""
    try:
        with timing(pack[0].fits), keeping_interrupts():
            rehearse([run.member for run in pack if run.member is not None])
    except Exception as error:
        return _reason(error, "a pack would fail")
    return ""


def _train(pack: list[_Run], watch: CallbackWatch) -> bool:
    """Train the members of `pack`, which uses them up. Tell whether that has worked."""
    members = [run.member for run in pack if run.member is not None]
    fits = [fit for run in pack for fit in run.fits]
    for run in pack:
        run.member = None
    try:
        with timing(fits), keeping_interrupts():
            train(members, watch)
    except Exception as error:
        for run in pack:
            run.why = _reason(error, "the pack failed")
        return False

    identity = object() if len(pack) > 1 else None
    for run, member in zip(pack, members, strict=True):
        run.record_success(member, identity, len(pack))
    return True


def _divide_group(pack: list[_Run], waiting: list[_Run]) -> None:
    """Start a failed pack again, in groups of exactly equal fits: it may be what they differ in."""
    group = pack[0].group
    for run in pack:
        run.set_up()
        run.share_rows_with(pack)
    for run in waiting:
        if run.group is not None and (run.group == group or run in pack):
            run.group = (group, run.exact_kind)


def _reason(error: Exception, what: str) -> str:
    """Put an error in a few words, for a fit's `why`."""
    if isinstance(error, Unpackable):
        return str(error)
    first_line = str(error).partition("\n")[0]
    first_sentence = first_line.partition(". ")[0]
    return f"{what}: {type(error).__name__}: {first_sentence}"
