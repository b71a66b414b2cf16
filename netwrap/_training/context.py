"""What a callback sees of a fit."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer

from netwrap._history.history import History

if TYPE_CHECKING:
    from netwrap._training.trainer import Trainer


class Context:
    """The running fit, as callbacks get it. Only ``fit`` makes one."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._model = trainer.model

    @property
    def epoch(self) -> int:
        """The current epoch, counted from 1 across continued fits; before it, the epochs done."""
        return len(self._model.history)

    @property
    def step(self) -> int:
        """The steps that the main optimizer has taken, across continued fits."""
        return self._model.progress.step

    @property
    def history(self) -> History:
        """The estimator's ``history_``."""
        return self._model.history

    @property
    def modules(self) -> dict[str, nn.Module]:
        """The modules by component name, such as ``"module"`` and ``"critic"``."""
        return self._model.modules

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        """The optimizers by name, such as ``"optimizer"`` and ``"critic_optimizer"``."""
        return self._model.optimizers

    @property
    def is_main(self) -> bool:
        """Whether this process should print and write: false on a distributed fit's others."""
        return self._trainer.workers.rank == 0

    def stop(self) -> None:
        """End training after the current step. The epoch is still validated and recorded."""
        self._model.progress.stopped = True

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save the estimator, as its ``save`` does.

        Parameters
        ----------
        path : str or path-like
        """
        self._trainer.net.save(path)

    def forward(self, X: Any) -> Any:
        """Return the module's outputs in eval mode, as the estimator's ``forward`` does.

        Parameters
        ----------
        X : array-like, dict, tuple or dataset

        Returns
        -------
        tensor or nested tensors
        """
        with self._model.evaluating():
            return self._trainer.net.forward(X)
