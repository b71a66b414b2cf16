"""What a callback sees of a fit."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from netwrap._data.batch import Batch
from netwrap._history.history import History
from netwrap._model.attributes import load_state
from netwrap._model.combined import rates_of
from netwrap._model.means import Output, batch_means
from netwrap._model.module_loss import ModuleLoss
from netwrap._model.optimizers import at_eval_weights
from netwrap._model.snapshot import preserved_state, preserved_weights
from netwrap._storage import form
from netwrap._tasks.classification import Classification
from netwrap._tasks.regression import Regression
from netwrap._training.calibration import calibrate
from netwrap._training.extra_rows import ExtraRows
from netwrap._training.probe import Probe
from netwrap._training.state import STEPS, FitState
from netwrap._utils.nested import map_tensors
from netwrap._utils.types import Nested, Params, State, UserData

_T = TypeVar("_T")

_IN_PLACE_OF_SETTING = {
    "lr": 'Set group["lr"] in each of ctx.optimizers["optimizer"].param_groups.',
    **dict.fromkeys(
        ("max_epochs", "last_epoch", "stop", "stop_training", "should_stop"),
        "To end the fit, call ctx.stop().",
    ),
}


class Context:
    """The running fit, as callbacks get it. Only ``fit`` makes one."""

    def __init__(self, fit: FitState) -> None:
        self._fit = fit
        self._model = fit.model
        self._extra: ExtraRows | None = None
        self._probe: Probe | None = None

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_"):
            remedy = _IN_PLACE_OF_SETTING.get(
                name,
                "Change ctx.modules or ctx.optimizers in place, and keep values of your own on "
                "the callback; others find it in ctx.callbacks.",
            )
            raise AttributeError(f"Setting ctx.{name} would not change the fit. {remedy}")
        super().__setattr__(name, value)

    # Progress

    @property
    def epoch(self) -> int:
        """The current epoch, counted from 1 across continued fits; before it, the epochs done."""
        return len(self._model.history)

    @property
    def step(self) -> int:
        """The steps that the main optimizer has taken, across continued fits."""
        return self._model.progress.step

    @property
    def last_epoch(self) -> int:
        """The epoch that this fit ends with, unless it is stopped. Known after ``on_fit_setup``."""
        return self._fit.last_epoch

    @property
    def steps_per_epoch(self) -> int | None:
        """The steps of an epoch; ``None`` for a stream of no length. Known as `last_epoch` is."""
        return self._fit.steps_per_epoch

    @property
    def accumulating(self) -> bool:
        """Whether the optimizer waits for more batches after the current one."""
        return self._fit.accumulating

    @property
    def interrupted(self) -> bool:
        """Whether an error or Ctrl-C has ended the fit."""
        return self._fit.interrupted

    def stop(self) -> None:
        """End training after the current step. The epoch is still validated and recorded."""
        self._model.progress.stopped = True

    # The call

    @property
    def estimator_type(self) -> type:
        """The estimator's class."""
        return self._model.config.estimator_type

    @property
    def params(self) -> Params:
        """The estimator's parameters, read-only."""
        return MappingProxyType(self._model.config.params)

    @property
    def arguments(self) -> dict[str, UserData]:
        """``X``, ``y`` and the other arguments of ``fit`` or ``partial_fit``, as they came."""
        return {k: v for k, v in vars(self._fit.data).items() if k not in ("partial", "trains")}

    @property
    def is_partial(self) -> bool:
        """Whether the call is ``partial_fit``."""
        return self._fit.data.partial

    @property
    def is_continued(self) -> bool:
        """Whether the modules were built before this call."""
        return self._fit.continued

    @property
    def seed(self) -> int:
        """The seed that all randomness of the fit follows from."""
        return self._model.progress.seed

    # The model

    @property
    def modules(self) -> dict[str, nn.Module]:
        """The modules by component name, such as ``"module"`` and ``"critic"``."""
        return self._model.modules

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        """The optimizers by name, such as ``"optimizer"`` and ``"critic_optimizer"``."""
        return self._model.optimizers

    @property
    def callbacks(self) -> Mapping[str, Any]:
        """The estimator's ``callbacks_``, read-only."""
        return MappingProxyType(self._model.callbacks)

    @property
    def device(self) -> torch.device:
        """Where the modules and the batches are."""
        return self._model.runtime.device

    @property
    def dtype(self) -> torch.dtype:
        """The type of the weights, and of the floats in a batch."""
        return self._model.runtime.dtype

    @property
    def task(self) -> str:
        """``"classification"``, ``"regression"``, ``"generation"`` or ``"general"``."""
        return self._model.task.kind

    @property
    def classes(self) -> np.ndarray | None:
        """The sorted labels, if each row has one of them."""
        task = self._model.task
        return task.classes if type(task) is Classification and not task.multilabel else None

    @property
    def target_scaling(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        """``(mean, scale)`` if ``batch.y`` is ``(y - mean) / scale``; ``None`` if it is ``y``."""
        task = self._model.task
        if not (isinstance(task, Regression) and task.scaled):
            return None
        mean = torch.tensor(task.mean, dtype=self.dtype)
        scale = torch.tensor(task.scale, dtype=self.dtype)
        return mean.to(self.device), scale.to(self.device)

    @property
    def all_classes(self) -> np.ndarray | None:
        """A classifier's ``classes_``, also with several labels a row, or one per position."""
        task = self._model.task
        return task.classes if isinstance(task, Classification) else None

    def trained_by(self, optimizer_name: str) -> dict[str, nn.Module]:
        """Return the modules that one optimizer trains.

        Parameters
        ----------
        optimizer_name : str

        Returns
        -------
        dict
            By component name.
        """
        return self._model.trained_by(optimizer_name)

    def restore(self, weights: Mapping[str, State], epoch: int | None) -> None:
        """Give the modules the weights of an earlier epoch, to end the fit with.

        Parameters
        ----------
        weights : dict
            A ``state_dict`` for each of `modules`.
        epoch : int or None
            Where they are from. An ensemble reads that epoch's scores.
        """
        for name, module in self.modules.items():
            load_state(module, weights[name])
        self._model.progress.restored_epoch = epoch

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save the estimator, as its ``save`` does.

        Parameters
        ----------
        path : str or path-like
        """
        with at_eval_weights(self._model.lock.stepping):
            calibrate(self._fit)
            self._fit.host.save(path)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Go on from a file that `save` wrote during the same fit. Call it in ``on_fit_setup``.

        Parameters
        ----------
        path : str or path-like
        """
        form.restore(self._model, form.read(path), path)

    def probe(self, path: str | os.PathLike[str] | None = None, seed: int = 0) -> State:
        """Run a copy of the model on the first few rows. All workers must call it.

        Parameters
        ----------
        path : str or path-like, optional
            A file that `save` wrote, whose state the copy takes first.
        seed : int, default=0
            For dropout and other chance.

        Returns
        -------
        dict
            ``"results"`` has lists of numbers from the outputs in both modes, the training loss
            and its gradients, as far as they can be computed. They depend on ``"rows"`` (a hash)
            and ``"device"`` (its type).
        """
        if self._probe is None:
            self._probe = Probe(self._fit)
        return self._probe.run(path, seed)

    # Outputs

    def forward(self, X: UserData) -> Nested:
        """Return the module's outputs in eval mode, as the estimator's ``forward`` does.

        Parameters
        ----------
        X : array-like, dict, tuple or dataset

        Returns
        -------
        tensor or nested tensors
        """
        with self._predictor() as predictor:
            return predictor.forward(X)

    def rehearse(self, batch: Batch) -> None:
        """Run ``compute_loss`` on a batch in the present modes, as for hooks that watch layers.

        It leaves no trace in the gradients, the buffers or the random numbers.

        Parameters
        ----------
        batch : Batch
        """
        model = self._model
        steps = self._fit.host.steps
        restoring = preserved_state(model.modules.values(), model.runtime.device, steps)
        with restoring, preserved_weights(model.modules.values()), model.runtime.autocast():
            steps.compute_loss(map_tensors(torch.clone, batch))

    def predict_proba(self, X: UserData) -> np.ndarray:
        """Return a classifier's probabilities in eval mode, as its ``predict_proba`` does.

        Parameters
        ----------
        X : array-like, dict, tuple or dataset

        Returns
        -------
        ndarray
        """
        with self._predictor() as predictor:
            return predictor.predict_proba(X)

    def logits(self, y_pred: Nested) -> torch.Tensor:
        """Turn a classifier's output, whatever its form, into one logit for each of `classes`.

        Parameters
        ----------
        y_pred : object
            What the module returned for a batch.

        Returns
        -------
        tensor of shape (n_rows, n_classes)
        """
        if not isinstance(self._model.task, Classification):
            raise ValueError("Only a NeuralNetClassifier has logits.")
        return self._model.task.logits(y_pred)

    def in_target_units(self, y_pred: Nested, y: Nested) -> tuple[Nested, Nested]:
        """Undo a regressor's standardization, and match a spare axis of the output to ``y``.

        Of tokens and pixels it keeps those that count; a causal model's it shifts to their labels.

        Parameters
        ----------
        y_pred, y : tensor or nested tensors
            A batch's output and targets.

        Returns
        -------
        y_pred, y
        """
        loss = self._model.loss
        task = self._model.task
        if isinstance(loss, ModuleLoss) and task.is_in_module:
            return loss.aligned(y_pred, y)
        return task.in_target_units(y_pred, y)

    # Training rows

    def loss_batch(self, batch: Batch) -> Batch:
        """Return the current training batch as the loss got it, after ``on_forward_end``.

        Parameters
        ----------
        batch : Batch

        Returns
        -------
        Batch
        """
        return self._fit.loss_batch(batch)

    def batch_means(self, batch: Batch, output: Output) -> tuple[dict[str, float], float]:
        """Return what a training step adds to the epoch's means. It waits for the device.

        Parameters
        ----------
        batch, output
            As ``on_batch_end`` gets them.

        Returns
        -------
        means : dict
            Each entry of the step, as a mean over the batch.
        weight : float
            The batch's total weight; without weights, its rows.
        """
        weight = float(self._fit.total_weight(batch))
        means = batch_means(output, self._model.loss, weight)
        return {name: float(value) for name, value in means.items()}, weight

    def set_extra_rows(
        self, X: UserData, y: UserData, rows: UserData = None, *, name: str = "X"
    ) -> np.ndarray:
        """Train on further rows, in place of those set before. Call it between epochs.

        Each weighs as much as the mean training row. Copies of validation rows are left out.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict, tuple or Dataset
            It is read once, for as long as the same object is passed.
        y : array-like
            A target for each row of ``X``, in the form that ``fit`` takes.
        rows : array-like of int, optional
            The rows to use; by default all.
        name : str, default="X"
            What errors call ``X``.

        Returns
        -------
        ndarray
            The rows that are used.
        """
        if self._extra is None or self._extra.X is not X:
            self._extra = ExtraRows(self._model, self._fit.own_rows, self._fit.validation, X, name)
        source, used = self._extra.joined(y, rows)
        self._fit.train_on(source)
        return used

    # The history

    @property
    def history(self) -> History:
        """The estimator's ``history_``."""
        return self._model.history

    @property
    def has_validation(self) -> bool:
        """Whether the fit has validation rows. Known as `last_epoch` is."""
        return self._fit.validation is not None

    @property
    def history_entries(self) -> list[str] | None:
        """The names that each epoch will record; ``None`` if only running it can tell.

        ``"name_*"`` beside ``"name"`` says that several values may come in its place.
        """
        config = self._model.config
        validation = self._fit.validation
        added = [callback.history_entries(self) for callback in self._model.callbacks.values()]
        if config.overrides(*STEPS) or None in added or self._model.loss.criterion == "module":
            return None
        entries = ["epoch"]
        entries += [f"train_{name}" for name in config.train_entries]
        if validation is not None:
            entries += [f"valid_{name}" for name in (*config.valid_entries, *validation.scorers)]
        for names in added:
            entries += names
        return [*entries, *rates_of(self.optimizers["optimizer"]), "dur"]

    def mode_of(self, name: str) -> str | None:
        """Tell which way an entry of the history is better.

        Parameters
        ----------
        name : str

        Returns
        -------
        {"max", "min", None}
            ``"max"`` for a score of ``scoring``, ``"min"`` for a loss.
        """
        return self._model.history._mode_of(name)

    # Workers

    @property
    def is_main(self) -> bool:
        """Whether this process should print and write: false on a distributed fit's others."""
        return self._fit.workers.rank == 0

    @property
    def n_workers(self) -> int:
        """The processes of a distributed fit, or 1."""
        return self._fit.workers.count

    def gather(self, value: _T) -> list[_T]:
        """Collect a value from each worker. All of them must call it.

        Parameters
        ----------
        value : object

        Returns
        -------
        list
            In order of rank.
        """
        return self._fit.workers.gather(value)

    def broadcast(self, value: _T) -> _T:
        """Give each worker the main one's value. All of them must call it.

        Parameters
        ----------
        value : object

        Returns
        -------
        object
        """
        return self._fit.workers.from_main(value)

    @contextlib.contextmanager
    def _predictor(self) -> Iterator[Any]:
        with self._model.evaluating():
            yield self._fit.host.predictor(self._model.unlocked_view())
