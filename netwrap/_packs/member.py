"""A fit that is driven from outside, an epoch at a time."""

import contextlib
import copy
import random
from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from netwrap._estimators.base import BaseNet
from netwrap._model.seeds import set_torch_state, torch_state
from netwrap._packs.eligibility import LOSS_STEPS, Kind, is_users_callback
from netwrap._packs.fits import Fit, keeping_interrupts, seed_source
from netwrap._training.context import Context
from netwrap._training.diagnosis import explaining_gpu_errors
from netwrap._training.loop import finish_fit
from netwrap._training.state import FitCall, FitState
from netwrap._utils.nested import leaves
from netwrap.callbacks import LRScheduler


class Member:
    """Trains the last of `fits`.

    The others are the same but for fewer `max_epochs`. Each gets a copy of the model at its end.
    """

    kind: Kind  # set once it is known that the member can be packed

    def __init__(self, fits: list[Fit], call: FitCall) -> None:
        longest = fits[-1]
        self.fits = fits
        self.unfinished = list(fits)
        self.data = longest.data
        self.net = longest.net
        with (
            seed_source(longest.generator_state),
            self.net._set_up(call, continued=False) as trainer,
        ):
            self.trainer = trainer
            self.has_users_callbacks = any(map(is_users_callback, trainer.hooks.callbacks))
            self._generators = contextlib.ExitStack()  # closing it puts their states back
            if self.has_users_callbacks:
                _keep_generators(self._generators, trainer.model.runtime.device)
        self.model = trainer.model
        self.module: nn.Module = self.model.components["module"]
        self.optimizer = self.model.optimizers["optimizer"]
        self.has_own_loss = self.model.config.overrides(*LOSS_STEPS)
        self._error: Exception | None = None
        self._running = contextlib.ExitStack()  # closing it ends the training

    # While it waits

    def drop_shorter_fits(self) -> None:
        """Serve only the last of the fits."""
        self.fits = self.fits[-1:]
        self.unfinished = list(self.fits)

    def share_rows_with(self, other: "Member") -> None:
        """Give up each column on the device for the equal one of a member with the same data."""
        for mine, theirs in zip(self._columns(), other._columns(), strict=False):
            if not (isinstance(mine, torch.Tensor) and isinstance(theirs, torch.Tensor)):
                continue
            if mine is not theirs and _are_equal(mine, theirs):
                mine.data = theirs.data  # in place, as several sources refer to it

    def _columns(self) -> list[object]:
        columns = []
        for source in self.trainer.fit.sources():
            columns += [getattr(source.inputs, "columns", None), source.y, source.weight]
        return leaves(columns)

    # Training

    def restore_generators(self) -> None:
        """Let a callback's `on_train_begin` draw what it would straight after the setup."""
        self._generators.close()

    def start(self, stack: contextlib.ExitStack) -> None:
        """Begin training. It ends with `stack` at the latest, and learns of an interrupt there."""
        stack.enter_context(self._running)
        self._running.enter_context(self.net._serving(self.trainer))
        with self.catching_errors():
            self._drop_refused_fits()
            self._running.enter_context(self.trainer.running())

    def _drop_refused_fits(self) -> None:
        """Leave a shorter fit to itself if its schedule would refuse a fit of that length."""
        if not any(type(callback) is LRScheduler for callback in self.model.callbacks.values()):
            return
        for fit in self.fits[:-1]:
            try:
                state = self._copy_state_for(fit.net)
                for callback in state.model.callbacks.values():
                    if type(callback) is LRScheduler:
                        callback.on_train_begin(Context(state))
            except ValueError as error:
                fit.error = error
                self.unfinished.remove(fit)

    @contextlib.contextmanager
    def catching_errors(self) -> Iterator[None]:
        """Let an error end only this member, and not its pack."""
        try:
            with keeping_interrupts(), explaining_gpu_errors(self.model):
                yield
        except Exception as error:
            if self._error is None:
                self._error = error

    def train_epoch_alone(self) -> None:
        """Train for an epoch as a plain fit does."""
        trainer = self.trainer
        with self.catching_errors():
            rng = trainer.begin_epoch()
            means = trainer.train_epoch(trainer.batches(rng))
            trainer.end_epoch(means)

    # The end of a fit

    @property
    def is_due(self) -> bool:
        """Whether one of the fits has come to its end."""
        if self._error is not None or not self.trainer.has_epochs_left():
            return True
        shortest = self.unfinished[0].net
        return shortest is not self.net and len(self.model.history) == shortest.max_epochs

    def finish_due_fits(self) -> None:
        """Give the fits that are due their models or their errors. No pack may hold the member."""
        while self.unfinished and self.is_due:
            fit = self.unfinished.pop(0)
            fit.error = self._error
            try:
                with keeping_interrupts():
                    if fit.error is None:
                        finish_fit(self._end_training_of(fit.net))
                    elif fit.net is self.net:  # the callbacks learn that training has failed
                        self._running.__exit__(type(fit.error), fit.error, None)
            except Exception as error:
                fit.error = error

    def _end_training_of(self, net: BaseNet) -> FitState:
        if net is self.net:
            self._running.close()
            return self.trainer.fit
        state = self._copy_state_for(net)
        net._model = state.model
        for callback in state.model.callbacks.values():
            callback.on_train_end(Context(state))
        return state

    def _copy_state_for(self, net: BaseNet) -> FitState:
        """Return the state that the fit of a shorter `net` would have now."""
        state = copy.copy(self.trainer.fit)
        state.model = self.model.snapshot(with_callbacks=True)
        state.model.config = net._configure()
        state.host = net._host()
        state.last_epoch = int(net.max_epochs)  # a net with "auto" shares no run
        return state


def _keep_generators(stack: contextlib.ExitStack, device: torch.device) -> None:
    for each in {torch.device("cpu"), device}:
        stack.callback(set_torch_state, each, torch_state(each))
    stack.callback(np.random.set_state, np.random.get_state(legacy=False))
    stack.callback(random.setstate, random.getstate())


def _are_equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Compare exactly. A missing value equals a missing value."""
    if (one.shape, one.dtype, one.device) != (other.shape, other.dtype, other.device):
        return False
    return bool(one.isclose(other, rtol=0, atol=0, equal_nan=True).all())
