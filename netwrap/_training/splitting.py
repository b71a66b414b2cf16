"""Which of a fit's rows train and which validate, and what is learned from the first alone."""

import copy
import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from netwrap._checks.catalog import refuse
from netwrap._checks.leaks import find_row_dependence
from netwrap._checks.pipelines import check_transformed, check_transformed_targets
from netwrap._data.batches import Batching, in_order
from netwrap._data.columns import to_numpy
from netwrap._data.inputs import Stream
from netwrap._data.source import Source
from netwrap._data.split import hold_out
from netwrap._data.tables.encoding import TableEncoding
from netwrap._model import seeds
from netwrap._model.config import Config
from netwrap._model.inference import first_rows
from netwrap._model.model import Model
from netwrap._model.runtime import Runtime
from netwrap._model.validation import Scorers, validation_for
from netwrap._tasks.positions import PositionLabels
from netwrap._tasks.regression import Regression
from netwrap._training.calibration import share_to_calibrate, wants_held_out_rows
from netwrap._training.callback import Callback
from netwrap._training.sampling import make_samplers
from netwrap._training.state import FitCall, FitState
from netwrap._training.weights import mean_training_weight

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_HELD_OUT = 0.2  # for valid_split="auto"
_SHARE_OF_FREE_MEMORY = 0.25  # of a GPU, up to which the rows stay there for the whole fit


def split_rows(
    fit: FitState, scorers: Scorers, callbacks: Sequence[Callback], *, resumed: bool
) -> None:
    """Give `fit` its training rows, their batching, and its validation."""
    model = fit.model
    config = model.config
    whole = fit.source
    if resumed:
        whole.encode_again()  # with the stored scale and class weights

    needs = _needing_validation(config, scorers, callbacks)
    train, valid = _split(fit, needs, resumed=resumed)
    if not resumed:
        model.progress.splits_at_random = False
        _learn_targets_again(fit, train, valid)
    if train.weight is not None:
        rows = train.rows()
        train = train.subset(rows[train.weight[rows] > 0])
    if model.reader.table and not fit.continued and len(train.rows()) < train.n_all():
        train = _learn_table_again(model, train)
        if fit.data.X_val is not None:
            valid = _given_validation(model, fit.data)

    layers = (layer for module in model.modules.values() for layer in module.modules())
    has_batch_norm = any(isinstance(layer, _BATCH_NORMS) for layer in layers)
    fit.batching = Batching(
        config.batch_size,
        config.shuffle,
        config.max_batches_per_epoch,
        has_batch_norm,
        make_samplers(fit, train),
    )
    _check_batching(train, fit.batching, config)
    fit.own_rows = _resident(train, model.runtime)
    fit.train_on(fit.own_rows)
    fit.mean_weight = mean_training_weight(fit, train, resumed=resumed)

    if valid is not None:
        if fit.data.X_val is None:
            valid = valid.on_columns_of(fit.source).in_order_of_groups()
        else:
            valid = _resident(valid, model.runtime)
        fit.validation = validation_for(model.task, valid, scorers, fit.workers)


def _needing_validation(
    config: Config, scorers: Scorers, callbacks: Sequence[Callback]
) -> list[str]:
    """Name what needs validation rows."""
    needs = []
    if scorers:
        needs.append("scoring")
    if config.validate_every_steps:
        needs.append("validate_every_steps")
    needs += [type(callback).__name__ for callback in callbacks if callback.needs_validation]
    return needs


def _split(fit: FitState, needs: list[str], *, resumed: bool) -> tuple[Source, Source | None]:
    """Return the training rows, and the validation rows if there are any."""
    model = fit.model
    source = fit.source
    data = fit.data
    if data.X_val is not None:
        return source, _given_validation(model, data)
    if data.y_val is not None or data.sample_weight_val is not None:
        raise ValueError("y_val or sample_weight_val came without X_val.")
    how = model.config.valid_split
    if how is None and needs:
        raise ValueError(f"{needs[0]} needs validation data. Set valid_split, or pass X_val.")
    # A resumed fit must keep its rows, also if it began with a plain random split.
    keeps_split = resumed and model.progress.splits_at_random
    calibrates = wants_held_out_rows(fit) and not keeps_split
    if how is None or (how == "auto" and not (needs or calibrates)):
        return source, None
    if isinstance(source.inputs, Stream) and how == "auto" and not needs:
        raise ValueError(
            "Intervals are calibrated on held-out rows, but a stream or DataLoader cannot be "
            "split. Pass X_val; or, for intervals that may be too narrow, set valid_split=None."
        )
    if how == "auto":
        how = share_to_calibrate(fit, _HELD_OUT) if calibrates else _HELD_OUT
    strata = model.task.strata(source.all_y)
    kinship = None
    is_chosen = hasattr(how, "split") or data.groups is not None or keeps_split
    if not (is_chosen or isinstance(source.inputs, Stream)):
        kinship = find_row_dependence(model.config.params, data.X, data.y, strata, source.n_all())
    rng = seeds.enter_stream(model.progress.seed, seeds.SPLIT, model.runtime.device)
    return hold_out(source, how, strata, data.groups, rng, kinship)


def _given_validation(model: Model, data: FitCall) -> Source:
    try:
        inputs = model.read(data.X_val)
    except ValueError as error:
        raise ValueError(
            f"X_val cannot be read as X was: {error}\nTransform X_val as X is: a Pipeline does "
            "that only with transform_input=['X_val'] and metadata routing."
        ) from error
    check_transformed(model.config.params, data.X, data.X_val, "X_val")
    check_transformed_targets(model.config.params, data.y, data.y_val)
    return model.source(inputs, data.y_val, data.sample_weight_val)


def _learn_targets_again(fit: FitState, train: Source, valid: Source | None) -> None:
    """Leave held-out rows out of the targets' scale and the class weights.

    A continued fit keeps its first scale.
    """
    task = fit.model.task
    whole = fit.source
    class_weight = fit.model.config.class_weight
    balanced = isinstance(class_weight, str)
    if balanced and isinstance(task, PositionLabels) and task.label_mask:
        totals = _label_totals(fit.model.config, train, len(task.classes))
        task.weigh_classes(class_weight, task.classes[:, None], totals)
        return
    scaled = isinstance(task, Regression) and task.scaled and not fit.continued
    holds_rows_out = valid is not None and fit.data.X_val is None
    if not (balanced or scaled) or not holds_rows_out or whole.all_y is None:
        return

    if whole.y is None:  # the targets of a dataset
        y, row_weight = whole.scanned
    else:
        y = task.read(whole.raw_y)
        row_weight = whole.sample_weight
    # Giving the held-out rows no weight spares a copy of the targets.
    counts = np.bincount(train.rows(), minlength=y.shape[0])
    weight = counts * (1.0 if row_weight is None else row_weight)
    if scaled:
        task.learn(y, weight)
    else:
        task.weigh_classes(class_weight, y, weight)
    whole.encode_again()
    assert valid is not None
    for part in (train, valid):
        part.y = whole.y
        part.weight = whole.weight
        part.scanned_y = whole.scanned_y


def _label_totals(config: Config, train: Source, n_classes: int) -> np.ndarray:
    """Sum the weight of each class over the batches, which alone know what their masks hide."""
    inputs = train.inputs
    is_endless = isinstance(inputs, Stream) and inputs.n_batches(config.batch_size) is None
    batches = in_order(train, config.batch_size, lambda batch: batch)
    totals = np.zeros(n_classes)
    for batch in itertools.islice(batches, config.max_batches_per_epoch if is_endless else None):
        y = to_numpy(batch.y)
        is_counted = y >= 0
        weight = np.ones(len(y)) if batch.weight is None else to_numpy(batch.weight)
        totals += np.bincount(y[is_counted], weight.repeat(is_counted.sum(1)), n_classes)
    return totals


def _learn_table_again(model: Model, train: Source) -> Source:
    """Learn the encoding again from the training rows alone, and read all rows with it."""
    X = train.inputs.original
    model.take_table(TableEncoding.learn(X, rows=train.rows(), like=model.reader.table))
    twin = copy.copy(train)
    twin.inputs = model.reader.read(X)
    return twin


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


def _check_batching(source: Source, batching: Batching, config: Config) -> None:
    """Refuse batch settings that would do nothing, or leave rows out for good."""
    names = batching.overruled(source)
    if names:
        refuse(
            config.params,
            "batch_settings",
            f"{' and '.join(names)} would have no effect on training: a DataLoader or a batch "
            "sampler makes its own batches. Set that there and not on the net, or pass the dataset "
            "alone. predict_batch_size sets the batches of validation and prediction.",
        )
    options = source.inputs.reader.loader
    has_sampler = "sampler" in options or "batch_sampler" in options
    if batching.shuffle or has_sampler or isinstance(source.inputs, Stream):
        return
    if batching.limit is None or batching.size is None:
        return
    # A lone last row may join the batch before it.
    if len(source.rows()) > batching.limit * batching.size + 1:
        raise ValueError(
            "With shuffle=False, max_batches_per_epoch would train on the first rows only. "
            "Shuffle, or pass a DataLoader, which goes on where the last epoch ended."
        )


def _resident(source: Source, runtime: Runtime) -> Source:
    """Move the rows to the GPU for good, if they take little of it."""
    if runtime.device.type != "cuda":
        return source
    free_bytes, _ = torch.cuda.mem_get_info(runtime.device)
    return source.resident(runtime.device, int(free_bytes * _SHARE_OF_FREE_MEMORY))
