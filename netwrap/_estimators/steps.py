"""The steps and epochs that subclasses override."""

from collections.abc import Callable, Iterable
from typing import Any

from sklearn.exceptions import NotFittedError

from netwrap._data.batch import Batch
from netwrap._model.model import Model
from netwrap._training.state import STEPS, FitCall, FitState, Host
from netwrap._training.trainer import Trainer


class StockSteps:
    """A pure loss, one impure call, and the epochs that run them."""

    _model: Model | None = None
    _trainer: Trainer | None = None  # only while `fit` runs

    def get_loss(self, y_pred: Any, batch: Batch) -> Any:
        """Compute a batch's loss from the module's output. Override it for a loss of your own.

        Parameters
        ----------
        y_pred : object
            What the module returned.
        batch : Batch

        Returns
        -------
        tensor or dict
            A scalar, or a dict with ``"loss"`` whose other entries go to the history.
        """
        return self._fitted().loss_of(y_pred, batch)

    def compute_loss(self, batch: Batch) -> dict[str, Any]:
        """Run the module and `get_loss`. An override must have no side effects.

        Parameters
        ----------
        batch : Batch

        Returns
        -------
        dict
            ``"loss"``, ``"y_pred"`` and the other entries of `get_loss`.
        """
        model = self._fitted()
        y_pred = model.output_for(batch)
        if self._trainer is not None and self._trainer.hooks.forward_end:
            batch = self._trainer.forward_ended(batch, y_pred)
        return model.step_output(self.get_loss(y_pred, batch), y_pred)

    def optimize(
        self, loss_fn: Callable[[Batch], Any], batch: Batch, *, optimizer: str = "optimizer"
    ) -> dict[str, Any]:
        """Take one optimizer step, with autocast, accumulation, clipping and the hooks.

        Parameters
        ----------
        loss_fn : callable
            ``loss_fn(batch)`` returns a loss, or a dict with ``"loss"``. Optimizers such as
            L-BFGS call it several times.
        batch : Batch
        optimizer : str, default="optimizer"
            The name of the optimizer to step. Only its parameters get gradients.

        Returns
        -------
        dict
            What ``loss_fn`` returned, detached.
        """
        return self._running().stepper.optimize(loss_fn, batch, optimizer)

    def train_step(self, batch: Batch) -> dict[str, Any]:
        """Train on one batch: ``self.optimize(self.compute_loss, batch)``.

        Parameters
        ----------
        batch : Batch

        Returns
        -------
        dict
            As from `compute_loss`.
        """
        return self.optimize(self.compute_loss, batch)

    def valid_step(self, batch: Batch) -> dict[str, Any]:
        """Measure one batch, in eval mode and without gradients: ``self.compute_loss(batch)``.

        Parameters
        ----------
        batch : Batch

        Returns
        -------
        dict
            As from `compute_loss`.
        """
        return self.compute_loss(batch)

    def train_epoch(self, batches: Iterable[Batch]) -> dict[str, float]:
        """Run `train_step` and the ``on_batch_end`` hooks over one epoch.

        Parameters
        ----------
        batches : iterable of Batch

        Returns
        -------
        dict
            The mean of each entry of the steps, which the history gets as ``train_<name>``.
        """
        return self._running().train_epoch(batches)

    def valid_epoch(self, batches: Iterable[Batch]) -> dict[str, float]:
        """Run `valid_step` over the validation rows, and keep its outputs for the scorers.

        Parameters
        ----------
        batches : iterable of Batch

        Returns
        -------
        dict
            The mean of each entry of the steps, which the history gets as ``valid_<name>``.
        """
        return self._fitted().valid_epoch(batches, self.valid_step)

    def _overridden(self) -> frozenset[str]:
        """Name the steps that user code replaces."""
        # Unlike `__module__`, the globals do not follow `functools.wraps`.
        homes = {k: getattr(getattr(self, k), "__globals__", {}) for k in (*STEPS, "optimize")}
        return frozenset(k for k, v in homes.items() if v.get("__name__", "")[:8] != "netwrap.")

    def _current(self) -> Model | None:
        return self._model if self._trainer is None else self._trainer.model

    def _fitted(self) -> Model:
        model = self._model if self._trainer is None else self._trainer.model
        if model is None:
            raise NotFittedError(
                f"This {type(self).__name__} instance is not fitted yet. Call 'fit', 'load' or "
                "'initialize' first."
            )
        return model

    def _running(self) -> Trainer:
        """Return the fit's trainer, or one for a step that the user takes outside a fit."""
        return (
            self._trainer or Trainer(FitState(self._fitted(), self._host(), FitCall(None))).attach()
        )

    def _host(self) -> Host:
        raise NotImplementedError
