"""Callbacks that add measurements to the history: metrics, each batch's loss, and timings."""

import collections
import copy
import reprlib
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from netwrap._data.batch import Batch
from netwrap._training.callback import Callback
from netwrap._training.context import Context
from netwrap._utils.accumulators import Collector
from netwrap._utils.nested import map_tensors, to_device
from netwrap._utils.params import keywords
from netwrap._utils.types import Nested
from netwrap.callbacks._rules import check_choice

_MOST_VALUES = 10_000  # of one metric; more are probably one per row, and would flood the history
_FLOAT32_BYTES = 4


class Metric(Callback):
    """Records a metric of each epoch's outputs and targets, as ``<on>_<name>``.

    The metric gets tensors: the module's raw outputs, and the targets as the loss gets them (for
    a classifier, positions in ``classes_``). Where a regressor standardizes its targets, both are
    given back in the units of ``y``. Rows are not weighted.

    A vector or a dict gives one entry per value, as ``<on>_<name>_<part>``. The part is the key,
    or the class's label if there is a value per class, or else the position.

    Parameters
    ----------
    name : str
    fn_or_torchmetric : callable or torchmetrics.Metric
        ``fn(y_pred, y)`` gets all rows of the epoch, on the CPU, and returns a number, a vector or
        a dict. A torchmetrics metric or ``MetricCollection`` is updated batch by batch. For
        scikit-learn's metrics, which take the targets first, use the estimator's ``scoring``.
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

    run_stage = "measure"

    _tally: "_Function"  # takes in the batches; only while a fit runs
    _observed: bool  # whether it has had a batch since its last result

    def __init__(
        self, name: str, fn_or_torchmetric: Callable[..., object], on: str = "valid"
    ) -> None:
        self.name = name
        self.fn_or_torchmetric = fn_or_torchmetric
        self.on = on

    @property
    def needs_validation(self) -> bool:
        return self.on == "valid"

    @property
    def _key(self) -> str:
        return f"{self.on}_{self.name}"

    def history_entries(self, ctx: Context) -> Collection[str]:
        return [self._key, f"{self._key}_*"]

    def on_train_begin(self, ctx: Context) -> None:
        metric = self.fn_or_torchmetric
        check_choice("Metric", "on", self.on, ("train", "valid"))
        if not isinstance(self.name, str) or not self.name:
            raise TypeError(f"Metric takes its name first, as a string; got {self.name!r}.")
        if isinstance(metric, type) or not callable(metric):
            raise TypeError(
                f"Metric {self.name!r} needs a function or a torchmetrics instance, got {metric!r}."
            )
        if all(hasattr(metric, method) for method in ("reset", "update", "compute")):
            self._tally = _Stateful(metric, ctx)
        else:
            self._check_argument_order()
            self._tally = _Function(metric)
        self._observed = False

    def on_batch_end(self, ctx: Context, batch: Batch, output: dict[str, Nested]) -> None:
        if self.on == "train":
            self._observe(ctx, ctx.loss_batch(batch), output)

    def on_valid_batch_end(self, ctx: Context, batch: Batch, output: dict[str, Nested]) -> None:
        if self.on == "valid":
            self._observe(ctx, batch, output)

    def on_valid_end(self, ctx: Context, scores: dict[str, float]) -> None:
        if self.on == "valid":
            scores.update(self._compute_entries(ctx, taken=scores))

    def on_epoch_end(self, ctx: Context) -> None:
        if self.on == "train":
            for name, value in self._compute_entries(ctx, taken=ctx.history[-1]).items():
                ctx.history.record(name, value)

    def on_train_end(self, ctx: Context) -> None:
        del self._tally

    def _check_argument_order(self) -> None:
        arguments, _ = keywords(self.fn_or_torchmetric)
        if arguments and arguments[0] == "y_true":
            raise ValueError(
                f"Metric {self.name!r} calls fn(y_pred, y), but this function takes y_true first. "
                "Pass scikit-learn's metrics in scoring, through make_scorer."
            )

    def _observe(self, ctx: Context, batch: Batch, output: dict[str, Nested]) -> None:
        if "y_pred" not in output:
            return
        y_pred = map_tensors(_detached_in_full_precision, output["y_pred"])
        y_pred, y = ctx.in_target_units(y_pred, batch.y)
        self._tally.update(y_pred, y, batch.n_rows)
        self._observed = True

    def _compute_entries(self, ctx: Context, taken: Collection[str]) -> dict[str, float]:
        """Return the history's entries for the batches so far, under names that are not `taken`."""
        if not self._observed:
            raise ValueError(
                f'Metric {self.name!r} got no outputs: {self.on}_step must return them as "y_pred".'
            )
        result = self._tally.finish()
        self._observed = False
        entries: dict[str, float] = {}
        classes = () if ctx.all_classes is None else ctx.all_classes
        for name, number in _named_values(self._key, result, classes):
            if name in taken or name in entries:
                raise ValueError(f"The history has a {name!r} already: rename the Metric.")
            if not isinstance(number, int | float):
                raise TypeError(
                    f"Metric {self.name!r} must give a number, or a vector or dict of numbers; got "
                    f"{reprlib.repr(number)}."
                )
            if len(entries) == _MOST_VALUES:
                raise ValueError(f"Metric {self.name!r} gives over {_MOST_VALUES:,} values.")
            entries[name] = float(number)
        return entries


def _named_values(
    name: str, result: Nested, classes: Collection[object]
) -> Iterator[tuple[str, object]]:
    """Yield the single values of a metric's result, each with its name in the history."""
    if getattr(result, "ndim", None) == 0:
        result = result.item()
    is_vector = isinstance(result, list | tuple) or hasattr(result, "ndim")
    if isinstance(result, Mapping) and result:
        for key, part in result.items():
            yield from _named_values(f"{name}_{key}", part, classes)
    elif is_vector and len(result):
        keys = classes if len(classes) == len(result) else range(len(result))
        for key, part in zip(keys, result, strict=True):
            yield from _named_values(f"{name}_{key}", part, classes)
    else:
        yield name, result


def _detached_in_full_precision(values: torch.Tensor) -> torch.Tensor:
    if values.is_floating_point() and values.element_size() < _FLOAT32_BYTES:
        return values.detach().float()
    return values.detach()


class _Function:
    """Keeps an epoch's rows for a function of them all."""

    def __init__(self, metric: Any) -> None:
        self.metric = metric
        self.rows = Collector()

    def update(self, y_pred: Nested, y: Nested, n_rows: int) -> None:
        self.rows.update((y_pred, y), n_rows)

    def finish(self) -> Nested:
        """Return the metric of the rows so far, and start afresh."""
        rows = self._take_rows()
        try:
            y_pred, y = rows.compute()
        except RuntimeError as error:
            raise ValueError(
                "Metric cannot join this epoch's outputs or targets, whose shapes differ between "
                f"batches, as with padding or Mixup ({error}). Use a torchmetrics metric, which "
                "takes one batch at a time, or return the value from get_loss."
            ) from error
        return self.metric(y_pred, y)

    def _take_rows(self) -> Collector:
        rows = self.rows
        self.rows = Collector()
        return rows


class _Stateful(_Function):
    """Feeds a copy of a torchmetrics metric: each batch at once, or all workers' at the end.

    torchmetrics' exchange between workers is off: it cannot leave out a batch that counts for
    nothing, and it would mix separate fits that run under one launcher.
    """

    def __init__(self, metric: object, ctx: Context) -> None:
        self.alone = ctx.n_workers == 1
        device = ctx.device if self.alone else "cpu"
        super().__init__(to_device(copy.deepcopy(metric), device))
        if isinstance(metric, torch.nn.Module):
            for part in self.metric.modules():
                part.distributed_available_fn = _never
        self.metric.reset()

    def update(self, y_pred: Nested, y: Nested, n_rows: int) -> None:
        if self.alone:
            self._feed(y_pred, y)
        else:
            super().update(y_pred, y, n_rows)

    def finish(self) -> Nested:
        if not self.alone:
            for (y_pred, y), _ in self._take_rows().batches():
                self._feed(y_pred, y)
        result = self.metric.compute()
        self.metric.reset()
        return result

    def _feed(self, y_pred: Nested, y: Nested) -> None:
        if isinstance(y, torch.Tensor) and not y.numel():  # all labels of the batch are ignored
            return
        self.metric.update(getattr(y_pred, "logits", y_pred), y)


def _never() -> bool:
    return False


class _BatchRecord(NamedTuple):
    """One worker's share of a training batch."""

    step: int
    n_rows: int
    lr: float | None
    means: dict[str, float]
    weight: float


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
        self._batches: list[_BatchRecord] = []

    def on_batch_begin(self, ctx: Context, batch: Batch) -> None:
        # Read before the step, after which a scheduler may change it.
        lr = ctx.optimizers["optimizer"].param_groups[0].get("lr")
        self._lr = None if lr is None else float(lr)

    def on_batch_end(self, ctx: Context, batch: Batch, output: dict[str, Nested]) -> None:
        means, weight = ctx.batch_means(batch, output)
        self._batches.append(_BatchRecord(ctx.step, batch.n_rows, self._lr, means, weight))

    def on_epoch_end(self, ctx: Context) -> None:
        by_worker = ctx.gather(self._batches)
        rows = [_batch_row(shares) for shares in zip(*by_worker, strict=True)]
        ctx.history.record("batches", rows)
        self._batches = []


def _batch_row(shares: tuple[_BatchRecord, ...]) -> dict[str, float | None]:
    """Join the workers' shares of one batch into a row of the history."""
    first = shares[0]
    n_rows = sum(share.n_rows for share in shares)
    row = {"step": first.step, "n_rows": n_rows, "lr": first.lr}
    weights = [share.weight for share in shares]
    total_weight = sum(weights)
    for name in first.means:
        weighted_sum = np.dot([share.means[name] for share in shares], weights)
        row[f"train_{name}"] = weighted_sum / total_weight if total_weight else None
    return row


class PhaseTimer(Callback):
    """Records where each epoch's seconds go.

    The entries are ``dur_data``, ``dur_forward``, ``dur_loss``, ``dur_backward``, ``dur_step``
    and, with validation, ``dur_valid``. On an accelerator the timer waits for the device after
    each phase, which slows training. If ``compute_loss`` is overridden, ``dur_forward`` includes
    the loss.

    It times the plain path: its hooks run inside the step, so no step is replayed or compiled. The
    same fit without the timer is usually faster, and ``plan_`` says how that ran.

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
        if ctx.has_validation:
            phases.append("valid")
        return [f"dur_{phase}" for phase in phases]

    def on_epoch_begin(self, ctx: Context) -> None:
        self._seconds: dict[str, float] = collections.defaultdict(float)
        self._last = ""  # the phase that ended last
        self._since = time.perf_counter()

    def on_batch_begin(self, ctx: Context, batch: Batch) -> None:
        self._end_phase(ctx, "data")

    def on_forward_end(self, ctx: Context, batch: Batch, y_pred: Nested) -> None:
        self._end_phase(ctx, "forward")

    def on_loss_computed(self, ctx: Context) -> None:
        # With a user's `compute_loss`, no hook has marked the end of the forward pass.
        self._end_phase(ctx, "loss" if self._last == "forward" else "forward")
        self._last = "loss"

    def on_grad_computed(self, ctx: Context, optimizer_name: str) -> None:
        self._end_phase(ctx, "backward")

    def on_step_end(self, ctx: Context, optimizer_name: str) -> None:
        self._end_phase(ctx, "step")

    def on_batch_end(self, ctx: Context, batch: Batch, output: dict[str, Nested]) -> None:
        # A batch that only accumulates gradients ends with its backward pass.
        self._end_phase(ctx, "backward" if self._last == "loss" else "step")

    def on_valid_end(self, ctx: Context, scores: dict[str, float]) -> None:
        self._end_phase(ctx, "valid")

    def on_epoch_end(self, ctx: Context) -> None:
        for name in self.history_entries(ctx):
            ctx.history.record(name, self._seconds[name.removeprefix("dur_")])

    def _end_phase(self, ctx: Context, phase: str) -> None:
        """Count the time since the end of the last phase as `phase`."""
        device = ctx.device
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        now = time.perf_counter()
        self._seconds[phase] += now - self._since
        self._last = phase
        self._since = now
