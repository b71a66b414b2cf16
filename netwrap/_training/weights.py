"""Giving each batch the say that its rows' weights call for.

A batch's loss is its weighted mean, in which the batch's own weight cancels. A class that most
batches lack would so get far less than its share. Each step therefore scales its gradient by the
batch's mean weight over that of all training rows. In effect, the weighted sum of the losses is
divided by the rows times the mean training weight.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from netwrap._checks.dry_run import spread_rows
from netwrap._data.batch import Batch
from netwrap._data.batches import cut
from netwrap._data.inputs import Items, Stream
from netwrap._data.source import Source
from netwrap._model.means import as_output
from netwrap._model.trials import ignoring_faults, preserved_weights, undisturbed
from netwrap._training.state import FitState
from netwrap._utils.nested import map_tensors

_SAMPLED_ROWS = 512  # of a dataset; an error in the mean scales all steps alike, and favours no row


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
    is_unseen = isinstance(train.inputs, Stream) and fit.first is None
    if not (total or is_unseen) or not progress.weights_seen[0]:
        return None
    mean = progress.weights_seen[0] / progress.weights_seen[1]
    is_even = are_equal or _is_one_step(fit, train)
    return None if total and is_even and np.isclose(mean, total / count) else mean


def is_weighted_mean(fit: FitState, loss_fn: Callable[[Batch], Any], batch: Batch) -> bool:
    """Tell whether the user's own loss divides by the batch's weight, as the stock one does."""
    if batch.weight is None:
        return True
    model = fit.model
    modules = model.modules.values()
    losses = []
    for weight in (batch.weight, 2 * batch.weight):
        rows = map_tensors(torch.clone, dataclasses.replace(batch, weight=weight))
        with (
            ignoring_faults(),
            undisturbed(modules, model.runtime.device, fit.host.steps),
            preserved_weights(modules),
            model.runtime.autocast(),
        ):
            losses.append(as_output(loss_fn(rows))["loss"].item())
    return len(losses) == 2 and math.isclose(losses[0], losses[1], rel_tol=1e-4)


def _summary(fit: FitState, train: Source) -> tuple[float, float, bool]:
    """Return the weights' sum and their count, and whether they are known to be equal."""
    task = fit.model.task
    inputs = train.inputs
    has_own_weights = isinstance(inputs, Items) and inputs.has_weights
    weighs_labels = task.weight_of_class is not None and task.form == "positions"
    if train.y is not None and not (has_own_weights or weighs_labels):
        if train.weight is None:
            return 0.0, 0.0, True
        weight = train.weight[train.rows()]
        return float(weight.sum()), float(len(weight)), not np.ptp(weight)
    if train.scanned_y is not None and task.weight_of_class is not None:
        own = train.scanned[1]
        weight = task.weight_of_class[train.scanned_y] * (1.0 if own is None else own)
        weight = weight if isinstance(inputs, Stream) else weight[train.rows()]
        return float(weight.sum()), float(len(weight)), not np.ptp(weight)
    if isinstance(inputs, Stream):
        return _measured(fit, [] if fit.first is None else [train.encode(fit.first)])
    if not has_own_weights and train.weight is None and task.weight_of_class is None:
        return 0.0, 0.0, True
    rows = spread_rows(train, _SAMPLED_ROWS)
    return _measured(fit, map(train.take, cut(rows, fit.batching.size or len(rows))))


def _measured(fit: FitState, batches: Iterable[Batch]) -> tuple[float, float, bool]:
    model = fit.model
    total = 0.0
    count = 0.0
    for batch in map(model.runtime.place, batches):
        if batch.weight is not None or model.task.weight_of_class is not None:
            total += float(model.task.total_weight(model.loss, batch))
            count += float(model.task.unweighted_total(model.loss, batch))
    return total, count, False


def _is_one_step(fit: FitState, train: Source) -> bool:
    if isinstance(train.inputs, Stream) or fit.steps_per_epoch != 1:
        return False
    return fit.batching.limit is None
