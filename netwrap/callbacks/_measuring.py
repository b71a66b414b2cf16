"""Callbacks that add measurements to the history."""

import collections
import copy
import time
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from netwrap._accumulators import Collector
from netwrap._data.batch import Batch
from netwrap._nested import map_tensors, to_device
from netwrap._params import keywords
from netwrap._tasks.general import without_spare_axis
from netwrap._tasks.loss import main_output
from netwrap._training.callback import MEASURE, Callback
from netwrap._training.context import Context


class Metric(Callback):
    """Records a metric of each epoch's outputs and targets, as ``<on>_<name>``.

    The metric gets tensors: the module's raw outputs, and the targets as the loss gets them (for
    a classifier, positions in ``classes_``). Where a regressor standardizes its targets, both are
    given back in the units of ``y``. Rows are not weighted.

    Parameters
    ----------
    name : str
    fn_or_torchmetric : callable or torchmetrics.Metric
        ``fn(y_pred, y)`` gets all rows of the epoch, on the CPU, and returns one number. A
        torchmetrics metric is updated batch by batch. For scikit-learn's metrics, which take the
        targets first, use the estimator's ``scoring``.
    on : {"valid", "train"}, default="valid"
        ``"train"`` uses the outputs of the training steps, so it needs no further forward pass.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from netwrap import NeuralNetClassifier
    >>> def confidence(y_pred, y):
    ...     return y_pred.softmax(1).amax(1).mean()
    >>> net = NeuralNetClassifier(callbacks=[Metric("confidence", confidence)], random_state=0)
    >>> net.fit(*load_iris(return_X_y=True)).history_[-1, "valid_confidence"] > 0.5
    True
    """

    _stage = MEASURE

    def __init__(self, name: str, fn_or_torchmetric: Any, on: str = "valid") -> None:
        self.name = name
        self.fn_or_torchmetric = fn_or_torchmetric
        self.on = on

    @property
    def needs_validation(self) -> bool:
        return self.on == "valid"

    @property
    def _key(self) -> str:
        return f"{self.on}_{self.name}"

    def _records(self, ctx: Context) -> Collection[str]:
        return [self._key]

    def on_train_begin(self, ctx: Context) -> None:
        metric = self.fn_or_torchmetric
        if self.on not in ("train", "valid"):
            raise ValueError(f"Metric's on must be 'train' or 'valid', got {self.on!r}.")
        if not isinstance(self.name, str) or not self.name:
            raise TypeError(f"Metric takes its name first, as a string; got {self.name!r}.")
        if isinstance(metric, type) or not callable(metric):
            raise TypeError(
                f"Metric {self.name!r} needs a function or a torchmetrics instance, got {metric!r}."
            )
        self._tally: _Function
        if all(hasattr(metric, method) for method in ("reset", "update", "compute")):
            self._tally = _Stateful(metric, ctx)
        elif keywords(metric)[0][:1] == ["y_true"]:
            raise ValueError(
                f"Metric {self.name!r} calls fn(y_pred, y), but this function takes y_true first. "
                "Pass scikit-learn's metrics in scoring, through make_scorer."
            )
        else:
            self._tally = _Function(metric)
        self._observed = False

    def on_batch_end(self, ctx: Context, batch: Batch, output: dict[str, Any]) -> None:
        if self.on == "train":
            self._observe(ctx, ctx._trainer.stepper.replacement or batch, output)

    def _on_valid_batch(self, ctx: Context, batch: Batch, output: dict[str, Any]) -> None:
        if self.on == "valid":
            self._observe(ctx, batch, output)

    def on_valid_end(self, ctx: Context, scores: dict[str, float]) -> None:
        if self.on == "valid":
            scores[self._key] = self._finish(scores)

    def on_epoch_end(self, ctx: Context) -> None:
        if self.on == "train":
            ctx.history.record(self._key, self._finish(ctx.history[-1]))

    def on_train_end(self, ctx: Context) -> None:
        del self._tally

    def _observe(self, ctx: Context, batch: Batch, output: dict[str, Any]) -> None:
        if "y_pred" not in output:
            return
        y_pred, y, task = map_tensors(_widened, output["y_pred"]), batch.y, ctx._model.task
        if getattr(task, "scaled", False):
            both = (main_output(y_pred).reshape(y.shape), y)
            y_pred, y = (torch.as_tensor(task.decode(each)).to(batch.y) for each in both)
        elif isinstance(y_pred, torch.Tensor) and isinstance(y, torch.Tensor):
            y_pred = without_spare_axis(y_pred, y)
        self._tally.update(y_pred, y, batch.n_rows)
        self._observed = True

    def _finish(self, taken: Collection[str]) -> float:
        if self._key in taken:
            raise ValueError(f"The history has a {self._key!r} already: rename the Metric.")
        if not self._observed:
            raise ValueError(
                f'Metric {self.name!r} got no outputs: {self.on}_step must return them as "y_pred".'
            )
        value, self._observed = self._tally.finish(), False
        number = value.tolist() if hasattr(value, "tolist") else value
        if not isinstance(number, int | float):
            got = f"shape {tuple(value.shape)}" if hasattr(value, "shape") else type(value).__name__
            raise TypeError(f"Metric {self.name!r} must give one number, got {got}.")
        return float(number)


def _widened(values: torch.Tensor) -> torch.Tensor:
    narrow = values.is_floating_point() and values.element_size() < 4
    return values.detach().float() if narrow else values.detach()


def _never() -> bool:
    return False


class _Function:
    """Keeps an epoch's rows for a function of them all."""

    def __init__(self, metric: Any) -> None:
        self.metric, self.rows = metric, Collector()

    def update(self, y_pred: Any, y: Any, n_rows: int) -> None:
        self.rows.update((y_pred, y), n_rows)

    def finish(self) -> Any:
        rows, self.rows = self.rows, Collector()
        return self.metric(*rows.compute())


class _Stateful(_Function):
    """Feeds a copy of a torchmetrics metric: at once, or all workers' batches at the end.

    The metric's own exchange between workers is off: it cannot leave out a batch that counts for
    nothing, and it would mix separate fits that run under one launcher.
    """

    def __init__(self, metric: Any, ctx: Context) -> None:
        self.alone = ctx._trainer.workers.count == 1
        device = ctx._model.runtime.device if self.alone else "cpu"
        super().__init__(to_device(copy.deepcopy(metric), device))
        for part in self.metric.modules() if isinstance(metric, torch.nn.Module) else ():
            vars(part)["distributed_available_fn"] = _never
        self.metric.reset()

    def update(self, y_pred: Any, y: Any, n_rows: int) -> None:
        if self.alone:
            self.metric.update(y_pred, y)
        else:
            super().update(y_pred, y, n_rows)

    def finish(self) -> Any:
        rows, self.rows = self.rows, Collector()
        for pair, _ in () if self.alone else rows.batches():
            self.metric.update(*pair)
        value = self.metric.compute()
        self.metric.reset()
        return value


class BatchHistory(Callback):
    """Records a row for each training batch, in each epoch's ``"batches"``.

    A row has ``step`` (the optimizer steps taken by the batch's end), ``n_rows``, ``lr``,
    ``train_loss`` and the other entries of the step. The history then grows with every batch,
    and reading each loss waits for the device.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from netwrap import NeuralNetClassifier
    >>> net = NeuralNetClassifier(callbacks=[BatchHistory()]).fit(*load_iris(return_X_y=True))
    >>> [row["n_rows"] for row in net.history_[-1, "batches"]]
    [128, 22]
    """

    _stage = MEASURE

    def on_epoch_begin(self, ctx: Context) -> None:
        self._batches: list[tuple[dict[str, Any], dict[str, float], float]] = []

    def on_batch_begin(self, ctx: Context, batch: Batch) -> None:
        lr = ctx.optimizers["optimizer"].param_groups[0].get("lr")
        self._lr = None if lr is None else float(lr)

    def on_batch_end(self, ctx: Context, batch: Batch, output: dict[str, Any]) -> None:
        trainer = ctx._trainer
        mass = float(trainer.stepper.mass(batch))
        means = {k: float(trainer._scalar(k, v)) for k, v in output.items() if k != "y_pred"}
        if ctx._model.loss.sums:
            means["loss"] /= mass or 1
        facts = {"step": ctx.step, "n_rows": batch.n_rows, "lr": self._lr}
        self._batches.append((facts, means, mass))

    def on_epoch_end(self, ctx: Context) -> None:
        rows = []
        for shares in zip(*ctx._trainer.workers.gather(self._batches), strict=True):
            facts, means, masses = zip(*shares, strict=True)
            row = facts[0] | {"n_rows": sum(each["n_rows"] for each in facts)}
            for name in means[0]:
                total = np.dot([each[name] for each in means], masses)
                row[f"train_{name}"] = total / sum(masses) if sum(masses) else None
            rows.append(row)
        ctx.history.record("batches", rows)
        self._batches = []


class PhaseTimer(Callback):
    """Records where each epoch's seconds go.

    The entries are ``dur_data``, ``dur_forward``, ``dur_loss``, ``dur_backward``, ``dur_step``
    and, with validation, ``dur_valid``. On an accelerator the timer waits for the device after
    each phase, which slows training. If ``compute_loss`` is overridden, ``dur_forward`` includes
    the loss.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from netwrap import NeuralNetClassifier
    >>> net = NeuralNetClassifier(callbacks=[PhaseTimer()]).fit(*load_iris(return_X_y=True))
    >>> 0 < net.history_[-1, "dur_backward"] < net.history_[-1, "dur"]
    True
    """

    _stage = MEASURE

    @property
    def needs_validation(self) -> bool:
        return False

    def _records(self, ctx: Context) -> Collection[str]:
        phases = ["data", "forward", "loss", "backward", "step"]
        return [f"dur_{each}" for each in phases + ["valid"] * bool(ctx._trainer.validation)]

    def on_epoch_begin(self, ctx: Context) -> None:
        self._seconds: dict[str, float] = collections.defaultdict(float)
        self._last, self._since = "", time.perf_counter()

    def on_batch_begin(self, ctx: Context, batch: Batch) -> None:
        self._lap(ctx, "data")

    def on_forward_end(self, ctx: Context, batch: Batch, y_pred: Any) -> None:
        self._lap(ctx, "forward")

    def _on_loss_computed(self, ctx: Context) -> None:
        self._lap(ctx, "loss" if self._last == "forward" else "forward")
        self._last = "loss"

    def on_grad_computed(self, ctx: Context, optimizer_name: str) -> None:
        self._lap(ctx, "backward")

    def on_step_end(self, ctx: Context, optimizer_name: str) -> None:
        self._lap(ctx, "step")

    def on_batch_end(self, ctx: Context, batch: Batch, output: dict[str, Any]) -> None:
        # A batch that only gathers gradients ends with its backward pass.
        self._lap(ctx, "backward" if self._last == "loss" else "step")

    def on_valid_end(self, ctx: Context, scores: dict[str, float]) -> None:
        self._lap(ctx, "valid")

    def on_epoch_end(self, ctx: Context) -> None:
        for name in self._records(ctx):
            ctx.history.record(name, self._seconds[name.removeprefix("dur_")])

    def _lap(self, ctx: Context, phase: str) -> None:
        """Count the time since the last lap as `phase`."""
        device = ctx._model.runtime.device
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        now = time.perf_counter()
        self._seconds[phase] += now - self._since
        self._last, self._since = phase, now
