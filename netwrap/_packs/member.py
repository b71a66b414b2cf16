"""A fit that is driven from outside, an epoch at a time."""

import contextlib
import copy
from collections.abc import Iterator

from netwrap._estimators.base import BaseNet
from netwrap._packs.eligibility import kinds
from netwrap._packs.fits import Fit, seed_source
from netwrap._training.context import Context
from netwrap._training.diagnosis import check_result
from netwrap._training.state import FitCall, FitState


class Member:
    """The run of the last of `fits`. The others are the same but shorter, and get copies."""

    def __init__(self, fits: list[Fit]) -> None:
        self.fits, self.data, self.net = fits, fits[-1].data, fits[-1].net
        self.call = FitCall(**self.data, classes=None, partial=False, trains=True)
        preparing = self.net._prepared(self.call, continued=False)
        with seed_source(fits[-1].generator_state), preparing as trainer:
            self.trainer = trainer
        self.model = trainer.model
        self.module = self.model.components["module"]
        self.optimizer = self.model.optimizers["optimizer"]
        self.kind, (self.row_shapes, self.code_state) = kinds(trainer)
        self.unfinished = list(fits)
        self._error: Exception | None = None
        self._running = contextlib.ExitStack()

    def start(self) -> None:
        """Begin training."""
        self._running.enter_context(self.net._serving(self.trainer))
        with self.on_its_own():
            self._running.enter_context(self.trainer.running())

    def close(self) -> None:
        """End training."""
        self._running.close()

    @contextlib.contextmanager
    def on_its_own(self) -> Iterator[None]:
        """Keep an error to this member."""
        try:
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
                if fit.error is None:
                    check_result(self._finished(fit.net))
            except Exception as error:
                fit.error = error

    def _finished(self, net: BaseNet) -> FitState:
        if net is self.net:
            self.close()
            return self.trainer.fit
        model = net._model = self.model.snapshot(with_callbacks=True)
        model.config, fit = net._configure(), copy.copy(self.trainer.fit)
        fit.model, fit.host = model, net._host()
        for callback in model.callbacks.values():
            callback.on_train_end(Context(fit))
        return fit
