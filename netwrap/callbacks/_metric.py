"""A metric of each epoch's outputs and targets."""

import copy
from collections.abc import Collection
from typing import Any

import torch

from netwrap._data.batch import Batch
from netwrap._training.callback import Callback
from netwrap._training.context import Context
from netwrap._utils.accumulators import Collector
from netwrap._utils.nested import map_tensors, to_device
from netwrap._utils.params import keywords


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

    run_stage = "measure"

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

    def history_entries(self, ctx: Context) -> Collection[str]:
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
            self._observe(ctx, ctx.loss_batch(batch), output)

    def on_valid_batch_end(self, ctx: Context, batch: Batch, output: dict[str, Any]) -> None:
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
        y_pred, y = ctx.in_target_units(map_tensors(_widened, output["y_pred"]), batch.y)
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
        try:
            y_pred, y = rows.compute()
        except RuntimeError as error:
            raise ValueError(
                "Metric cannot join this epoch's outputs or targets, whose shapes differ between "
                f"batches, as with padding or Mixup ({error}). Use a torchmetrics metric, which "
                "takes one batch at a time, or return the value from get_loss."
            ) from error
        return self.metric(y_pred, y)


class _Stateful(_Function):
    """Feeds a copy of a torchmetrics metric: at once, or all workers' batches at the end.

    The metric's own exchange between workers is off: it cannot leave out a batch that counts for
    nothing, and it would mix separate fits that run under one launcher.
    """

    def __init__(self, metric: Any, ctx: Context) -> None:
        self.alone = ctx.n_workers == 1
        device = ctx.device if self.alone else "cpu"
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
