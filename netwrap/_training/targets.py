"""Showing the task a fit's targets."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from netwrap._data.batch import Batch
from netwrap._data.batches import cut
from netwrap._data.graphs import is_graph
from netwrap._data.inputs import Arrays, Inputs, Stream
from netwrap._data.lengths import labels_follow_rows
from netwrap._data.source import Source, as_weights, check_aligned
from netwrap._data.targets import TARGET_KEYS, Labels, are_records
from netwrap._model.config import Config
from netwrap._model.model import check_row_order
from netwrap._model.probing import first_rows
from netwrap._tasks.general import Task
from netwrap._tasks.positions import PositionLabels
from netwrap._tasks.regression import Regression
from netwrap._training.state import FitCall, FitState
from netwrap._utils.errors import warn


def learn_targets(
    config: Config, task: Task, inputs: Inputs, data: FitCall, *, is_new: bool
) -> tuple[Source, Batch | None]:
    """Join `inputs` with their targets. Return them, and for a new model the first rows."""
    size, limit, y, first = config.batch_size, config.max_batches_per_epoch, data.y, None
    weight = given = as_weights(data.sample_weight)
    balanced = isinstance(config.class_weight, str) and not data.partial
    if y is not None:
        y = task.read(y)
        check_aligned(inputs, y, weight)
        check_row_order(inputs)
    elif not isinstance(inputs, Arrays) and (balanced or (is_new and task.needs_all_targets)):
        y, own = _scan_targets(inputs, task, size, limit)
        weight = None if isinstance(task, PositionLabels) else weight  # they have no rows any more
        weight = own if weight is None else weight if own is None else weight * own
    if is_new:
        first = first_rows(inputs, size, scanned=y is not None)
        sample = y if y is not None or first.y is None else task.read(first.y)
        if sample is None and data.trains and config.requires_y:
            name = config.estimator_type.__name__
            raise ValueError(
                f"{name} requires y to be passed, but the target y is None. Only a Dataset or "
                f"a DataLoader brings its own: in items (x, y), or in dicts under {TARGET_KEYS}."
            )
        if y is None:
            task.learn_from_sample(sample)
        else:
            task.learn(y, weight)
        if y is not None and not data.partial and config.params.get("classes") is not None:
            task.accept_codes(y)
        _check_default_criterion(config, task, sample)
        if (
            is_graph(first.X)
            and data.y is None
            and len(first.y if sample is not None else ()) not in (0, first.n_rows)
        ):
            raise ValueError(
                f"Each graph is one row with one target, but {first.n_rows} graphs have a y of "
                f"shape {tuple(first.y.shape)}. Give a graph's targets the shape (1, ...). Labels "
                "per node or edge are not supported."
            )
        task.listed = task.is_in_module and are_records(sample)
    if isinstance(task, PositionLabels) or type(y) is Labels:
        follows = labels_follow_rows(
            inputs, None if data.y is None else y, task.ignore_label, not task.is_in_module
        )
        task.ragged = follows if is_new and isinstance(task, PositionLabels) else task.ragged
    is_cut_short = isinstance(inputs, Stream) and limit
    if balanced and is_cut_short and len(np.unique(y)) < (task.out_features or 0):
        raise ValueError(
            "class_weight='balanced' counts the first epoch of this stream, which lacks a class. "
            "Pass a dict of weights."
        )
    task.weigh_classes(config.class_weight, None if data.partial else y, weight)
    source = Source(inputs, task, data.y, given)
    if source.y is None and y is not None and not isinstance(task, PositionLabels):
        source.scanned_y, source.scanned = task.encode(y), (y, weight)
    return source, first


def learn_from_training_rows(
    fit: FitState, train: Source, valid: Source | None, resumed: bool
) -> None:
    """Leave held-out rows out of the targets' scale and the class weights.

    A continued fit keeps its first scale, and a `resumed` one also its weights.
    """
    task, whole, class_weight = fit.model.task, fit.source, fit.model.config.class_weight
    balanced = isinstance(class_weight, str)
    scaled = isinstance(task, Regression) and task.scaled and not fit.continued
    was_split = valid is not None and fit.data.X_val is None
    if not ((balanced or scaled) and (was_split or resumed)) or whole.all_y is None:
        return
    y, weight = whole.scanned if whole.y is None else (task.read(whole.raw_y), whole.sample_weight)
    if not resumed:
        counts = np.bincount(train.rows(), minlength=y.shape[0])  # spares a copy of the targets
        weight = counts * (1.0 if weight is None else weight)
        if scaled:
            task.learn(y, weight)
        else:
            task.weigh_classes(class_weight, y, weight)
    encoded = Source(whole.inputs, task, whole.raw_y, whole.sample_weight)
    scanned_y = task.encode(y) if whole.y is None else None
    for part in (whole, train, valid) if valid is not None and was_split else (whole, train):
        part.y, part.weight, part.scanned_y = encoded.y, encoded.weight, scanned_y


def _check_default_criterion(config: Config, task: Task, y: Any) -> None:
    is_default = config.params["criterion"] is None and not config.overridden
    if is_default and type(task) is Task and str(getattr(y, "dtype", "")).endswith("bool"):
        warn(
            "y holds bools, which the default criterion fits by squared error. For binary "
            "cross-entropy set criterion=nn.BCEWithLogitsLoss; else set criterion=nn.MSELoss."
        )


def _scan_targets(inputs: Inputs, task: Task, size: int | None, limit: int | None) -> Any:
    """Read a dataset once for its targets and weights; a stream of no length, for one epoch."""
    batches: Iterator[Batch]
    if isinstance(inputs, Stream):
        endless = inputs.n_batches(size) is None
        batches = itertools.islice(inputs.scan(size), limit if endless else None)
    else:
        batches = map(inputs.take, cut(np.arange(len(inputs)), size or 128))
    labelled = itertools.takewhile(lambda batch: batch.y is not None, batches)
    parts: list[Any] = []
    for batch in labelled:
        parts.append(task.summary(task.read(batch.y), as_weights(batch.weight, all_zero_ok=True)))
        # Few parts, as many small ones between the batches would fragment the heap.
        while len(parts) > 1 and len(parts[-1][0]) >= len(parts[-2][0]):
            parts[-2:] = [_joined(parts[-2:])]
    return _joined(parts) if parts else (None, None)


def _joined(parts: list[Any]) -> tuple[Any, ...]:
    fields = zip(*parts, strict=True)
    return tuple(None if field[0] is None else np.concatenate(field) for field in fields)
