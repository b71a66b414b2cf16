"""Checks of the rows and their labels. Each returns the cause and a remedy, or `None`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from netwrap._checks.dry_run import DryRun
from netwrap._checks.watching import Call, WatchCalls, tensors_in
from netwrap._data.casts import EXACT_UP_TO, fields
from netwrap._data.columns import column_names, to_numpy
from netwrap._data.inputs import Arrays
from netwrap._data.targets import IGNORED
from netwrap._model.module_loss import ModuleLoss
from netwrap._tasks.positions import PositionLabels
from netwrap._utils.nested import leaves

_VOID = 255  # the label of unlabeled pixels in many data sets
_VOID_GAP = 4  # times as far from the other labels as those are from each other
_MOST_COLUMNS = 32  # that are searched for merged integers
_DEVICE_ROWS = 4096  # that are read of a tensor, which may be on a device
_CASTS = {"long", "int", "to", "type", "type_as"}


def masked_labels(run: DryRun) -> str | None:
    """Labels where a tokenizer's mask marks padding. Repair: a classifier ignores them."""
    X = run.rows.X
    config = run.model.config
    if not isinstance(X, Mapping):
        return None
    is_decoder = any(str(key).startswith("decoder_") for key in X)
    key = "decoder_attention_mask" if is_decoder else "attention_mask"
    y = X.get("labels") if run.rows.y is None else run.rows.y
    mask = X.get(key)
    if not (torch.is_tensor(mask) and torch.is_tensor(y) and y.ndim == mask.ndim == 2):
        return None
    is_padding = mask.cpu()[:, : y.shape[1]] == 0
    is_plain_mask = bool(((mask == 0) | (mask == 1)).all() and mask.any())
    if y.is_floating_point() or is_padding.shape != y.shape or not is_plain_mask:
        return None
    padding = set(y.cpu()[is_padding].tolist())
    others = set(y.cpu()[~is_padding].tolist())
    if len(others) < 2 <= len(padding):  # the mask marks what is to be predicted
        return None
    task = run.model.task
    if isinstance(task, PositionLabels):
        task.label_mask = key
        run.encode_again()
        return None
    # Padding has one label throughout. The target of an encoder-decoder has a length of its own.
    loss = run.model.loss
    if isinstance(loss, ModuleLoss) and loss.count and loss.count.by_mask:  # it skips them itself
        return None
    ignored = {
        IGNORED,
        loss.ignored if isinstance(loss, ModuleLoss) else loss.option("ignore_index"),
    }
    is_padded_alike = mask.shape == y.shape and len(padding) == 1 and is_padding.sum() > 1
    if not is_padded_alike or padding <= ignored or config.overrides("get_loss", "compute_loss"):
        return None
    return (
        f"y has labels where {key} is 0, so the padding would be trained and scored. Mark it, as "
        f"by y.masked_fill({key} == 0, -100)."
    )


def void_label(run: DryRun) -> str | None:
    """The label 255 far above the others, which marks pixels that have none."""
    task = run.model.task
    if not isinstance(task, PositionLabels) or task.classes.dtype.kind not in "iuf":
        return None
    params = run.model.config.params
    # Whoever names the classes, or has built the module with an output for it, means it.
    is_meant = task.given_classes is not None or isinstance(params["module"], nn.Module)
    if is_meant or task.ignore_label is not None or task.classes[-1] != _VOID:
        return None
    gaps = np.diff(task.classes.astype(float))
    if len(gaps) < 2 or gaps[-1] <= _VOID_GAP * gaps[:-1].max():
        return None
    return (
        "The label 255 would be trained as a class. If it marks pixels without a label, set "
        "ignore_label=255; otherwise name the labels in `classes`."
    )


def merged_ids(run: DryRun) -> str | None:
    """Large integers that floats cannot tell apart, where the module turns floats into indices."""
    inputs = run.source.inputs
    if inputs.reader.table:
        return None
    is_read = isinstance(inputs, Arrays) and not inputs.collate
    columns = inputs.columns if isinstance(inputs, Arrays) and is_read else run.rows.X
    for key, part in fields(columns).items():
        given = inputs.original if key is None or not is_read else inputs.original[key]
        becomes_float = run.model.runtime.casts.rule_of(run.rows.X, key) == "float"
        for column in leaves(part):
            if isinstance(column, torch.Tensor) and column.layout == torch.strided:
                column = to_numpy(column[:_DEVICE_ROWS])
            if not (isinstance(column, np.ndarray) and column.ndim):
                continue
            if column.dtype.kind == "f" or (column.dtype.kind in "iu" and becomes_float):
                merging = _merging(column, given, inputs.reader.dtype)
                if merging and _makes_indices(run):
                    return (
                        f"{merging}, and the module turns floats into indices. Number the ids "
                        "from 0 with an OrdinalEncoder, or pass them as an integer field of a dict."
                    )
    return None


def _merging(array: np.ndarray, given: Any, dtype: torch.dtype) -> str | None:
    """Describe the first column in which `dtype` makes different integers equal."""
    least_size = 8 if array.dtype.kind == "f" else 4  # narrower types have lost or lose nothing
    if not array.size or array.dtype.itemsize < least_size:
        return None
    array = array if array.ndim > 1 else array[:, None]
    limit = EXACT_UP_TO[dtype]
    if max(-float(np.fmin.reduce(array, None)), float(np.fmax.reduce(array, None))) < limit:
        return None
    rows = tuple(range(array.ndim - 1))
    sizes = np.fmax(-np.fmin.reduce(array, rows).astype(float), np.fmax.reduce(array, rows))
    names = column_names(given)
    for position in np.flatnonzero(sizes >= limit)[:_MOST_COLUMNS].tolist():
        name = names[position] if names else position
        # A frame's own column, as its matrix of floats may have merged the integers already.
        own = np.asarray(given[name]) if names else array[..., position]
        distinct = np.unique(own if own.dtype.kind in "iu" else array[..., position])
        distinct = distinct[np.isfinite(distinct)]
        left = len(np.unique(distinct.astype(f"f{dtype.itemsize}")))
        if left < len(distinct) and not (distinct % 1).any():
            return (
                f"As {dtype}, the {len(distinct)} different integers in column {name!r} of X "
                f"become {left}"
            )
    return None


def _makes_indices(run: DryRun) -> bool:
    """Tell whether the module casts floats to integers. To an amount, rounding does no harm."""
    casts: list[torch.Tensor] = []

    def note(call: Call) -> None:
        if call.name in _CASTS and call.args[0].is_floating_point():
            results = tensors_in(call.result)
            casts.extend(x for x in results if x.dtype in (torch.int32, torch.int64))

    batch = run.batch
    with run.trial(), WatchCalls(note):
        run.forward(batch)
    return bool(casts)
