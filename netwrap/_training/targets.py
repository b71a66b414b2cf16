"""Showing the task a fit's targets."""

import itertools
from typing import cast

import numpy as np

from netwrap._data.batch import Batch
from netwrap._data.batches import in_order
from netwrap._data.columns import to_numpy
from netwrap._data.graphs import is_graph
from netwrap._data.inputs import Arrays, Inputs, Items, Stream
from netwrap._data.lengths import labels_follow_rows
from netwrap._data.source import Source, as_weights, check_aligned
from netwrap._data.targets import TARGET_KEYS, Labels, are_records
from netwrap._model.config import Config
from netwrap._model.probing import first_rows
from netwrap._tasks.general import Task
from netwrap._tasks.positions import PositionLabels
from netwrap._tasks.regression import Regression
from netwrap._tasks.scanning import scan_targets
from netwrap._training.state import FitCall, FitState


def learn_targets(
    config: Config, task: Task, inputs: Inputs, data: FitCall, *, is_new: bool
) -> tuple[Source, Batch | None]:
    """Join `inputs` with their targets. Return them, and for a new model the first rows."""
    size, limit, y, first = config.batch_size, config.max_batches_per_epoch, data.y, None
    weight = given = as_weights(data.sample_weight)
    balanced = isinstance(config.class_weight, str) and not data.partial
    if y is not None:
        if is_new:
            task.learn_names(y)
        y = task.read(y)
        check_aligned(inputs, y, weight)
    elif not isinstance(inputs, Arrays) and (balanced or _needs_scan(task, inputs, is_new)):
        y, own = scan_targets(inputs, task, size, limit)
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
        source.leave_out_ignored(y)
    return source, first


def _needs_scan(task: Task, inputs: Inputs, is_new: bool) -> bool:
    """Tell whether a dataset must be read for its targets before it trains."""
    return (is_new and task.needs_all_targets) or (task.ignores_rows and isinstance(inputs, Items))


def learn_from_training_rows(fit: FitState, train: Source, valid: Source | None) -> None:
    """Leave held-out rows out of the targets' scale and the class weights.

    A continued fit keeps its first scale.
    """
    task = fit.model.task
    whole = fit.source
    class_weight = fit.model.config.class_weight
    balanced = isinstance(class_weight, str)
    if balanced and isinstance(task, PositionLabels) and task.label_mask:
        task.weigh_classes(class_weight, task.classes[:, None], _label_totals(fit, train))
        return
    scaled = isinstance(task, Regression) and task.scaled and not fit.continued
    if not (balanced or scaled) or valid is None or fit.data.X_val is not None:
        return
    if whole.all_y is None:
        return
    y, weight = whole.scanned if whole.y is None else (task.read(whole.raw_y), whole.sample_weight)
    counts = np.bincount(train.rows(), minlength=y.shape[0])  # spares a copy of the targets
    weight = counts * (1.0 if weight is None else weight)
    if scaled:
        task.learn(y, weight)
    else:
        task.weigh_classes(class_weight, y, weight)
    whole.encode_again()
    for part in (train, valid):
        part.y, part.weight, part.scanned_y = whole.y, whole.weight, whole.scanned_y


def widen_scale(fit: FitState) -> None:
    """Let a continued fit take a new scale, if its targets have outgrown the first one."""
    task = fit.model.task
    source = fit.source
    if not (isinstance(task, Regression) and task.scaled):
        return
    weight = None
    if source.raw_y is not None:
        y = task.read(source.raw_y)
        weight = source.sample_weight
    elif task.has_open_scale:  # only then are a dataset's rows read for it
        y = task.read(first_rows(source.inputs, fit.model.config.batch_size).y)
    else:
        return
    if task.learn_more(y, weight, fit.model.progress.step):
        source.encode_again()


def _label_totals(fit: FitState, train: Source) -> np.ndarray:
    """Sum the weight of each class over the batches, which alone know what their masks hide."""
    config = fit.model.config
    totals = np.zeros(len(cast(PositionLabels, fit.model.task).classes))
    batches = in_order(train, config.batch_size, lambda batch: batch)
    is_endless = (
        isinstance(train.inputs, Stream) and train.inputs.n_batches(config.batch_size) is None
    )
    for batch in itertools.islice(batches, config.max_batches_per_epoch if is_endless else None):
        y = to_numpy(batch.y)
        weight = np.ones(len(y)) if batch.weight is None else to_numpy(batch.weight)
        totals += np.bincount(y[y >= 0], weight.repeat((y >= 0).sum(1)), len(totals))
    return totals
