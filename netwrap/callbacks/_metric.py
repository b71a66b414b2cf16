"""A metric of each epoch's outputs and targets."""

import copy
import reprlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from netwrap._data.batch import Batch
from netwrap._training.callback import Callback
from netwrap._training.context import Context
from netwrap._utils.accumulators import Collector
from netwrap._utils.nested import map_tensors, to_device
from netwrap._utils.params import keywords

_MOST_VALUES = 10_000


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
        return [self._key, f"{self._key}_*"]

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
            scores.update(self._finish(ctx, scores))

    def on_epoch_end(self, ctx: Context) -> None:
        if self.on == "train":
            for name, value in self._finish(ctx, ctx.history[-1]).items():
                ctx.history.record(name, value)

    def on_train_end(self, ctx: Context) -> None:
        del self._tally

    def _observe(self, ctx: Context, batch: Batch, output: dict[str, Any]) -> None:
        if "y_pred" not in output:
            return
        y_pred, y = ctx.in_target_units(map_tensors(_widened, output["y_pred"]), batch.y)
        self._tally.update(y_pred, y, batch.n_rows)
        self._observed = True

    def _finish(self, ctx: Context, taken: Collection[str]) -> dict[str, float]:
        if not self._observed:
            raise ValueError(
                f'Metric {self.name!r} got no outputs: {self.on}_step must return them as "y_pred".'
            )
        value, self._observed = self._tally.finish(), False
        entries: dict[str, float] = {}
        classes = () if ctx.all_classes is None else ctx.all_classes
        for name, number in _named(self._key, value, classes):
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


def _named(name: str, value: Any, classes: Collection[Any]) -> Iterator[tuple[str, Any]]:
    """Yield the single values of a result, each with its name."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, Mapping) and value:
        keys, parts = list(value), value.values()
    elif (isinstance(value, list | tuple) or hasattr(value, "ndim")) and len(value):
        keys, parts = list(classes if len(classes) == len(value) else range(len(value))), value
    else:
        yield name, value
        return
    for key, part in zip(keys, parts, strict=True):
        yield from _named(f"{name}_{key}", part, classes)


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
            self._feed(y_pred, y)
        else:
            super().update(y_pred, y, n_rows)

    def finish(self) -> Any:
        rows, self.rows = self.rows, Collector()
        for pair, _ in () if self.alone else rows.batches():
            self._feed(*pair)
        value = self.metric.compute()
        self.metric.reset()
        return value

    def _feed(self, y_pred: Any, y: Any) -> None:
        if not isinstance(y, torch.Tensor) or y.numel():  # else all its labels are ignored
            self.metric.update(getattr(y_pred, "logits", y_pred), y)
