"""Callbacks that record each batch, and where the time goes."""

import collections
import time
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from netwrap._data.batch import Batch
from netwrap._training.callback import Callback
from netwrap._training.context import Context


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

    run_stage = "measure"

    def on_epoch_begin(self, ctx: Context) -> None:
        self._batches: list[tuple[dict[str, Any], dict[str, float], float]] = []

    def on_batch_begin(self, ctx: Context, batch: Batch) -> None:
        lr = ctx.optimizers["optimizer"].param_groups[0].get("lr")
        self._lr = None if lr is None else float(lr)

    def on_batch_end(self, ctx: Context, batch: Batch, output: dict[str, Any]) -> None:
        means, weight = ctx.batch_means(batch, output)
        facts = {"step": ctx.step, "n_rows": batch.n_rows, "lr": self._lr}
        self._batches.append((facts, means, weight))

    def on_epoch_end(self, ctx: Context) -> None:
        rows = []
        for shares in zip(*ctx.gather(self._batches), strict=True):
            facts, means, weights = zip(*shares, strict=True)
            row = facts[0] | {"n_rows": sum(each["n_rows"] for each in facts)}
            for name in means[0]:
                total = np.dot([each[name] for each in means], weights)
                row[f"train_{name}"] = total / sum(weights) if sum(weights) else None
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

    run_stage = "measure"

    @property
    def needs_validation(self) -> bool:
        return False

    def history_entries(self, ctx: Context) -> Collection[str]:
        phases = ["data", "forward", "loss", "backward", "step"]
        return [f"dur_{each}" for each in phases + ["valid"] * ctx.has_validation]

    def on_epoch_begin(self, ctx: Context) -> None:
        self._seconds: dict[str, float] = collections.defaultdict(float)
        self._last, self._since = "", time.perf_counter()

    def on_batch_begin(self, ctx: Context, batch: Batch) -> None:
        self._lap(ctx, "data")

    def on_forward_end(self, ctx: Context, batch: Batch, y_pred: Any) -> None:
        self._lap(ctx, "forward")

    def on_loss_computed(self, ctx: Context) -> None:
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
        for name in self.history_entries(ctx):
            ctx.history.record(name, self._seconds[name.removeprefix("dur_")])

    def _lap(self, ctx: Context, phase: str) -> None:
        """Count the time since the last lap as `phase`."""
        device = ctx.device
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        now = time.perf_counter()
        self._seconds[phase] += now - self._since
        self._last, self._since = phase, now
