"""A fit that is driven from outside, an epoch at a time."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from netwrap._estimators import fitting
from netwrap._estimators.diagnosis import check_result
from netwrap._estimators.fitting import FitCall
from netwrap._estimators.state import FEATURES
from netwrap._packs.fits import Fit, seed_source
from netwrap._training.trainer import Trainer


class Member:
    """The run of the last of `fits`. The others are the same but shorter, and get copies."""

    def __init__(self, fits: list[Fit]) -> None:
        self.fits, self.data, self.net = fits, fits[-1].data, fits[-1].net
        self.call = FitCall(**self.data, classes=None, partial=False, trains=True)
        preparing = fitting.prepared(self.net, self.call, continued=False)
        with seed_source(fits[-1].generator_state), preparing as trainer:
            self.trainer = trainer
        self.model = trainer.model
        self.module = self.model.components["module"]
        self.optimizer = self.model.optimizers["optimizer"]
        self.unfinished = list(fits)
        self._error: Exception | None = None
        self._running = contextlib.ExitStack()

    def start(self) -> None:
        """Begin training."""
        self.net._trainer = self.trainer
        self._running.callback(self.net.__dict__.pop, "_trainer")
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
                    check_result(self._finished(fit.net), self.call)
            except Exception as error:
                fit.error = error

    def _finished(self, net: Any) -> Trainer:
        if net is self.net:
            self.close()
            return self.trainer
        model = copy.deepcopy(self.model, {id(self.model.params): net.get_params()})
        vars(net).update({name: vars(self.net)[name] for name in FEATURES & vars(self.net).keys()})
        net._attach(model)
        trainer = Trainer(net, model, list(model.callbacks.values()))
        trainer.source = self.trainer.source
        for callback in trainer.hooks.callbacks:
            callback.on_train_end(trainer.ctx)
        model.eval()
        return trainer
