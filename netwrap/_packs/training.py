"""Trains members of one kind to their ends, in one pack for each thread."""

import contextlib
import functools
from collections.abc import Sequence

import numpy as np
import torch

from netwrap._capture.guard import Guard
from netwrap._model.seeds import preserved_generators
from netwrap._packs import eligibility
from netwrap._packs.callbacks import CallbackWatch
from netwrap._packs.member import Member
from netwrap._packs.pack import Pack
from netwrap._packs.threads import Threads, limiting_threads


def train(members: Sequence[Member], watch: CallbackWatch | None = None) -> None:
    """Train `members`. If this raises, none of them is of use.

    Whenever one ends, the others of its pack form a new one. When too few are left, each goes on
    by itself.
    """
    device = members[0].model.runtime.device
    with preserved_generators(device), torch.enable_grad(), contextlib.ExitStack() as stack:
        training = _Training(members, watch, stack)
        # The threads end before the members do, which are on the stack.
        with Threads(_count_packs(members)) as threads:
            training.run(threads)


def _count_packs(members: Sequence[Member]) -> int:
    return eligibility.count_packs_at_once([member.trainer for member in members])


class _Training:
    def __init__(
        self, members: Sequence[Member], watch: CallbackWatch | None, stack: contextlib.ExitStack
    ) -> None:
        self._members = list(members)  # those that have not ended
        self._watch = watch
        self._packs: list[Pack] = []
        self._shared_state: list[Guard] = []  # the first packs' audits fill it, for later ones too
        for member in members:
            member.restore_generators()
            with self._watching(member, trains_on=True):
                member.start(stack)
            if watch is not None:
                watch.attach(member)
            self._check_callbacks()

    def run(self, threads: Threads) -> None:
        self._finish_due_fits()
        while len(self._members) >= eligibility.FEWEST_MEMBERS:
            self._form_packs()
            self._train_epochs(threads)
            self._finish_due_fits()
        self._release_packs()
        while self._members:
            self._members[0].train_epoch_alone()
            self._check_callbacks()
            self._finish_due_fits()

    def _form_packs(self) -> None:
        """Put the members that have no pack in some. The others keep their recorded steps."""
        packed = {member for pack in self._packs for member in pack.members}
        free = [member for member in self._members if member not in packed]
        if not free:
            return
        count = _count_packs(self._members) - len(self._packs)
        if self._packs and not 0 < count <= len(free) // eligibility.FEWEST_FOR_A_THREAD:
            self._release_packs()  # as their number changes
            self._form_packs()
            return
        for positions in np.array_split(np.arange(len(free)), count):
            self._packs.append(Pack([free[each] for each in positions], self._shared_state))

    def _train_epochs(self, threads: Threads) -> None:
        """Train until a member is due. Only the steps run in threads, and never with other code."""
        with contextlib.ExitStack() as stack:
            if len(self._packs) > 1:  # torch's idle threads would spin on the cores of ours
                stack.enter_context(limiting_threads(1))
            while not any(member.is_due for member in self._members):
                self._train_epoch(threads)

    def _train_epoch(self, threads: Threads) -> None:
        epochs = [pack.begin_epoch(self._check_callbacks) for pack in self._packs]
        with contextlib.ExitStack() as checks:
            jobs = []
            for pack, epoch in zip(self._packs, epochs, strict=True):
                checks.enter_context(pack.checks.refusing_side_effects())
                jobs.append(functools.partial(pack.take_steps, epoch, threads))
            all_means = threads.run(jobs)
        for pack, means in zip(self._packs, all_means, strict=True):
            pack.end_epoch(means, self._check_callbacks)

    def _finish_due_fits(self) -> None:
        for pack in list(self._packs):
            if any(member.is_due for member in pack.members):
                pack.release()
                self._packs.remove(pack)
        for member in self._members:
            if member.is_due:
                with self._watching(member, trains_on=False):
                    member.finish_due_fits()
                self._check_callbacks()
        self._members = [member for member in self._members if member.unfinished]

    def _release_packs(self) -> None:
        for pack in self._packs:
            pack.release()
        self._packs.clear()

    def _watching(
        self, member: Member, *, trains_on: bool
    ) -> contextlib.AbstractContextManager[None]:
        if self._watch is None:
            return contextlib.nullcontext()
        return self._watch.watching(member, trains_on=trains_on)

    def _check_callbacks(self) -> None:
        if self._watch is not None:
            self._watch.raise_effect()
