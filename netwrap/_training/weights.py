"""Giving each batch the say that its rows' weights call for.

A batch's loss is its weighted mean, in which the batch's own weight cancels. A class that most
batches lack would so get far less than its share. Each step therefore scales its gradient by the
batch's mean weight over that of all training rows. In effect, the weighted sum of the losses is
divided by the rows times the mean training weight.
"""

import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from netwrap._checks.dry_run import spread_rows
from netwrap._data.batch import Batch
from netwrap._data.batches import cut
from netwrap._data.inputs import Items, Stream
from netwrap._data.source import Source
from netwrap._model.means import as_output
from netwrap._model.snapshot import ignoring_errors, preserved_state, preserved_weights
from netwrap._training.state import FitState, LossFunction
from netwrap._utils.accumulators import per_weight
from netwrap._utils.nested import map_tensors

_SAMPLED_ROWS = 512  # of a dataset; an error in the mean scales all steps alike, and favours no row

_ROUNDING = 1e-4  # relative, between two losses that are the same


class _Summary(NamedTuple):
    """The weights of some rows."""

    total: float
    n_rows: float
    are_equal: bool  # false if that is not known


_UNWEIGHTED = _Summary(0.0, 0.0, True)


def mean_training_weight(fit: FitState, train: Source, *, resumed: bool) -> float | None:
    """Return the mean weight of the training rows, or `None` if all batches have just that."""
    model = fit.model
    progress = model.progress
    if model.loss.sums:  # nothing cancels in a sum
        return None
    total, count, are_equal = _summary(fit, train)
    if total and not resumed:
        # The chunks of `partial_fit` are weighed against each other, as the batches of a fit are.
        before = progress.weights_seen if fit.data.partial else (0.0, 0.0)
        progress.weights_seen = (before[0] + total, before[1] + count)
    # A continued fit cannot look at a stream's first rows, so it keeps the mean that it has.
    is_unseen = isinstance(train.inputs, Stream) and fit.first is None
    total_seen, count_seen = progress.weights_seen
    if not (total or is_unseen) or not total_seen:
        return None
    mean = total_seen / count_seen
    batches_weigh_alike = are_equal or _is_one_step(fit, train)
    if total and batches_weigh_alike and np.isclose(mean, total / count):
        return None
    return mean


def needs_rescaling(fit: FitState, loss_fn: LossFunction, batch: Batch) -> bool:
    """Tell whether the gradients of this loss are to be scaled by the batch's weight."""
    if fit.mean_weight is None:
        return False
    config = fit.model.config
    is_stock = config.has_stock_loss and not config.overrides("optimize")
    return is_stock or _is_weighted_mean(fit, loss_fn, batch)


def rescaled(loss: torch.Tensor, fit: FitState, batch: Batch) -> torch.Tensor:
    """Return the value of `loss`, with its gradient times the batch's relative weight."""
    factor = per_weight(torch.as_tensor(fit.total_weight(batch)), fit.expected_weight(batch))
    return torch.lerp(loss.detach(), loss, factor.to(loss))


class WatchedBatch(Batch):
    """A batch that notes whether a loss looks at its weights."""

    weights_read = False

    @classmethod
    def of(cls, batch: Batch) -> "WatchedBatch":
        """Return a watched twin of `batch`."""
        return cls(batch.X, batch.y, batch.weight, batch.n_rows, batch.groups, batch.index)

    def __getattribute__(self, name: str) -> object:
        if name == "weight":
            object.__setattr__(self, "weights_read", True)
        return super().__getattribute__(name)

    def require_read(self) -> None:
        """Refuse a loss that has ignored the weights."""
        if not self.weights_read:
            raise ValueError(
                "The rows have weights (from sample_weight, class_weight or a callback), but "
                "the loss never reads batch.weight. Apply it in your get_loss, as in "
                "(losses * batch.weight).sum() / batch.weight.sum().clamp_min(1e-12)."
            )


def unnoticed_weight(batch: Batch) -> torch.Tensor | None:
    """Return `batch.weight`, without a `WatchedBatch` taking that for the loss's own look."""
    return object.__getattribute__(batch, "weight")


def _is_weighted_mean(fit: FitState, loss_fn: LossFunction, batch: Batch) -> bool:
    """Tell whether the user's own loss divides by the batch's weight, as the stock one does."""
    if batch.weight is None:
        return True
    model = fit.model
    modules = model.modules.values()
    losses = []
    for weight in (batch.weight, 2 * batch.weight):
        rows = map_tensors(torch.clone, dataclasses.replace(batch, weight=weight))
        with (
            ignoring_errors(),
            preserved_state(modules, model.runtime.device, fit.host.steps),
            preserved_weights(modules),
            model.runtime.autocast(),
        ):
            losses.append(as_output(loss_fn(rows))["loss"].item())
    return len(losses) == 2 and math.isclose(losses[0], losses[1], rel_tol=_ROUNDING)


def _summary(fit: FitState, train: Source) -> _Summary:
    """Sum up the weights: all of them where they are at hand, and else a sample."""
    task = fit.model.task
    inputs = train.inputs
    has_own_weights = isinstance(inputs, Items) and inputs.has_weights
    weighs_labels = task.weight_of_class is not None and task.form == "positions"
    if train.y is not None and not (has_own_weights or weighs_labels):
        if train.weight is None:
            return _UNWEIGHTED
        weight = train.weight[train.rows()]
        return _summary_of(weight)
    if train.scanned_y is not None and task.weight_of_class is not None:
        weight = task.weight_of_class[train.scanned_y]
        _, row_weight = train.scanned
        if row_weight is not None:
            weight = weight * row_weight
        if not isinstance(inputs, Stream):
            weight = weight[train.rows()]
        return _summary_of(weight)
    if isinstance(inputs, Stream):
        return _measured(fit, [] if fit.first is None else [train.encode(fit.first)])
    if not has_own_weights and train.weight is None and task.weight_of_class is None:
        return _UNWEIGHTED
    rows = spread_rows(train, _SAMPLED_ROWS)
    return _measured(fit, map(train.take, cut(rows, fit.batching.size or len(rows))))


def _summary_of(weight: np.ndarray) -> _Summary:
    return _Summary(float(weight.sum()), float(len(weight)), are_equal=not np.ptp(weight))


def _measured(fit: FitState, batches: Iterable[Batch]) -> _Summary:
    model = fit.model
    total = 0.0
    count = 0.0
    for batch in map(model.runtime.place, batches):
        if batch.weight is not None or model.task.weight_of_class is not None:
            total += float(model.task.total_weight(model.loss, batch))
            count += float(model.task.unweighted_total(model.loss, batch))
    return _Summary(total, count, are_equal=False)


def _is_one_step(fit: FitState, train: Source) -> bool:
    if isinstance(train.inputs, Stream) or fit.steps_per_epoch != 1:
        return False
    return fit.batching.limit is None
