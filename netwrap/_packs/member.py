"""A fit that is driven from outside, an epoch at a time."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch

from netwrap._estimators.base import BaseNet
from netwrap._packs.fits import Fit, keeping_interrupts, seed_source
from netwrap._training.context import Context
from netwrap._training.diagnosis import explaining_gpu_errors
from netwrap._training.loop import finish_fit
from netwrap._training.state import FitCall, FitState
from netwrap._utils.nested import leaves
from netwrap.callbacks import LRScheduler


class Member:
    """The run of the last of `fits`. The others are the same but shorter, and get copies."""

    # Set if it can be packed, from `eligibility.kinds`.
    row_shapes: Any
    code_state: Any

    def __init__(self, fits: list[Fit], call: FitCall) -> None:
        self.fits, self.data, self.net = fits, fits[-1].data, fits[-1].net
        preparing = self.net._set_up(call, continued=False)
        with seed_source(fits[-1].generator_state), preparing as trainer:
            self.trainer = trainer
        self.model = trainer.model
        self.module = self.model.components["module"]
        self.optimizer = self.model.optimizers["optimizer"]
        self.unfinished = list(fits)
        self._error: Exception | None = None
        self._running = contextlib.ExitStack()

    def drop_shorter_fits(self) -> None:
        """Serve only the last of the fits."""
        self.fits = self.fits[-1:]
        self.unfinished = list(self.fits)

    def share_rows_with(self, other: "Member") -> None:
        """Give up each column on the device for the equal one of a member with the same data."""
        for own, theirs in zip(self._columns(), other._columns(), strict=False):
            if not (isinstance(own, torch.Tensor) and isinstance(theirs, torch.Tensor)):
                continue
            is_alike = (own.shape, own.dtype, own.device) == (
                theirs.shape,
                theirs.dtype,
                theirs.device,
            )
            if is_alike and own is not theirs and own.isclose(theirs, 0, 0, equal_nan=True).all():
                own.data = theirs.data  # in place, as several sources refer to it

    def _columns(self) -> list[Any]:
        fit = self.trainer.fit
        sources = [fit.source, fit.validation.source] if fit.validation else [fit.source]
        return leaves([(getattr(s.inputs, "columns", None), s.y, s.weight) for s in sources])

    def start(self, stack: contextlib.ExitStack[Any]) -> None:
        """Begin training. It ends with `stack` at the latest, and learns of an interrupt there."""
        stack.enter_context(self._running)
        self._running.enter_context(self.net._serving(self.trainer))
        with self.on_its_own():
            self._drop_refused_fits()
            self._running.enter_context(self.trainer.running())

    def _drop_refused_fits(self) -> None:
        """Leave a shorter fit to itself if its schedule would refuse a fit of that length."""
        if not any(type(each) is LRScheduler for each in self.model.callbacks.values()):
            return
        for fit in self.fits[:-1]:
            try:
                state = self._copy_for(fit.net)
                for callback in state.model.callbacks.values():
                    if type(callback) is LRScheduler:
                        callback.on_train_begin(Context(state))
            except ValueError as error:
                fit.error = error
                self.unfinished.remove(fit)

    @contextlib.contextmanager
    def on_its_own(self) -> Iterator[None]:
        """Keep an error to this member."""
        try:
            with keeping_interrupts(), explaining_gpu_errors(self.model):
                yield
        except Exception as error:
            self._error = self._error or error

    @property
    def is_due(self) -> bool:
        """Whether one of the fits has come to its end."""
        if self._error or not self.trainer.has_epochs_left():
            return True
        shortest = self.unfinished[0].net
        return shortest is not self.net and len(self.model.history) == shortest.max_epochs

    def finish(self) -> None:
        """Finish the fits that are due. The member must not be in a pack."""
        while self.unfinished and self.is_due:
            fit = self.unfinished.pop(0)
            fit.error = self._error
            try:
                with keeping_interrupts():
                    if fit.error is None:
                        finish_fit(self._finished(fit.net))
                    elif fit.net is self.net:  # the callbacks learn that training has failed
                        self._running.__exit__(type(fit.error), fit.error, None)
            except Exception as error:
                fit.error = error

    def _finished(self, net: BaseNet) -> FitState:
        if net is self.net:
            self._running.close()
            return self.trainer.fit
        fit = self._copy_for(net)
        net._model = fit.model
        for callback in fit.model.callbacks.values():
            callback.on_train_end(Context(fit))
        return fit

    def _copy_for(self, net: BaseNet) -> FitState:
        """Return the state that the fit of a shorter `net` would have now."""
        fit = copy.copy(self.trainer.fit)
        fit.model = self.model.snapshot(with_callbacks=True)
        fit.model.config = net._configure()
        fit.host = net._host()
        fit.last_epoch = net.max_epochs
        return fit
