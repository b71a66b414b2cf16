"""Trains members of one kind to their ends."""

import contextlib
from collections.abc import Sequence

import torch

from netwrap._capture.guard import Guard
from netwrap._model.seeds import preserved_generators
from netwrap._packs import eligibility
from netwrap._packs.callbacks import CallbackWatch
from netwrap._packs.member import Member
from netwrap._packs.pack import Pack


def train(members: Sequence[Member], watch: CallbackWatch) -> None:
    """Train `members`. If this raises, none of them is of use.

    Whenever one ends, the others form a new pack. When too few are left, each goes on by itself.
    """
    device = members[0].model.runtime.device
    shared_state: list[Guard] = []  # the first pack's audits fill it, for the later packs too
    with preserved_generators(device), torch.enable_grad(), contextlib.ExitStack() as stack:
        for member in members:
            member.restore_generators()
            with watch.watching(member):
                member.start(stack)
            watch.attach(member)
            watch.raise_effect()
        while members := _finish_due_fits(members, watch):
            if len(members) >= eligibility.FEWEST_MEMBERS:
                Pack(members, shared_state).train_until_one_is_due(watch.raise_effect)
            else:
                members[0].train_epoch_alone()
                watch.raise_effect()


def _finish_due_fits(members: Sequence[Member], watch: CallbackWatch) -> list[Member]:
    """Return the members that train on."""
    for member in members:
        if member.is_due:
            with watch.watching(member, trains_on=False):
                member.finish_due_fits()
            watch.raise_effect()
    return [member for member in members if member.unfinished]
