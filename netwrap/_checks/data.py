"""Checks of the rows, their labels and the user's `collate_fn`.

Each returns the cause and a remedy, or `None`.
"""

import copy
import itertools
from collections.abc import Mapping

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader

from netwrap._checks.dry_run import Call, DryRun, WatchCalls, tensors_in
from netwrap._data.batch import EXACT_UP_TO, fields
from netwrap._data.columns import column_names, to_numpy
from netwrap._data.inputs import Arrays, Inputs, has_iterable_dataset
from netwrap._data.padding import collate_of, items_of, split_item
from netwrap._data.sequences import IGNORED, Collate, length_of, pack_sequences, pad_sequences
from netwrap._model.module_loss import ModuleLoss
from netwrap._model.seeds import preserved_generators
from netwrap._model.snapshot import ignoring_errors
from netwrap._tasks.positions import PositionLabels
from netwrap._utils.nested import leaves
from netwrap._utils.types import Nested, UserData

_STOCK_COLLATES = (pad_sequences, pack_sequences)
_COMPARED_ROWS = 8  # few, as each prediction reads them once more

_VOID = 255  # the label of unlabeled pixels in many data sets
_VOID_DISTANCE = 4  # times as far from the other labels as those are from each other

_MOST_COLUMNS = 32  # that are searched for merged integers
_DEVICE_ROWS = 4096  # that are read of a tensor, which may be on a device
_CASTS = {"long", "int", "to", "type", "type_as"}  # methods of a tensor


# The collate_fn


def collate_order(run: DryRun) -> str | None:
    """A `collate_fn` that sorts rows whose targets come beside them."""
    return None if run.source.y is None else sorted_rows(run.source.inputs)


def sorted_rows(inputs: Inputs) -> str | None:
    """Notice a `collate_fn` that sorts by length: it makes the same of two rows in either order."""
    collate = collate_of(inputs)
    if collate is None or collate in _STOCK_COLLATES or has_iterable_dataset(inputs):
        return None
    given = inputs.original
    if isinstance(given, DataLoader) and given.num_workers:  # its dataset may work only in those
        return None

    def size(item: Nested) -> int:
        X, _ = split_item(inputs, item)
        length = len(X) if isinstance(X, str) else length_of(X)
        return 0 if length is None else length

    # It may fail on a batch of two, or draw random numbers.
    with ignoring_errors(), preserved_generators(torch.device("cpu")):
        rows = range(min(len(inputs), _COMPARED_ROWS)) if isinstance(inputs, Arrays) else None
        items = list(itertools.islice(items_of(inputs, rows), _COMPARED_ROWS))
        short = min(items, key=size)
        long = max(items, key=size)
        if size(short) == size(long):
            return None
        both = _collated_leaves(collate, [short, long])
        ignores_order = _are_equal(both, _collated_leaves(collate, [long, short]))
        # Unless the rows themselves make no difference to it.
        if ignores_order and not _are_equal(both, _collated_leaves(collate, [long, long])):
            return (
                "The collate_fn sorts the rows of a batch, or drops some, so they no longer match "
                "y or the predictions. Keep them in order: use netwrap.pad_sequences or "
                "pack_sequences, or pack with enforce_sorted=False."
            )
    return None


def _collated_leaves(collate: Collate, items: list[Nested]) -> list[Nested]:
    copies = [copy.deepcopy(item) for item in items]  # it may change them
    parts = leaves(collate(copies))
    return leaves([tuple(x) if isinstance(x, PackedSequence) else x for x in parts])


def _are_equal(first: list[Nested], second: list[Nested]) -> bool:
    return len(first) == len(second) and all(map(np.array_equal, first, second))


def collate_shift(run: DryRun) -> str | None:
    """A `collate_fn` that puts entries before a sequence's tokens, which the module keeps."""
    task = run.model.task
    inputs = run.source.inputs
    collate = collate_of(inputs)
    if not task.ragged or run.source.y is None or collate is None or collate in _STOCK_COLLATES:
        return None
    with run.attempt():
        row = max(items_of(inputs, range(run.rows.n_rows)), key=len)
        places = _places_of_last_entry(collate, row)
        is_shifted = len(places) > 0 and min(places) >= len(row)
        lengths = {x.shape[1] for x in leaves(run.rows.X) if torch.is_tensor(x) and x.ndim > 1}
        keeps_entries = not lengths.isdisjoint(task.main_output(run.output).shape[1:])
        if is_shifted and keeps_entries:
            return (
                "The collate_fn adds entries to a sequence, such as a start token or pieces of "
                "words, so labels and predictions are shifted against them. Tokenize before fit, "
                "and give the added entries the label -100."
            )
    return None


def _places_of_last_entry(collate: Collate, row: Nested) -> list[int]:
    """Find where a row's last entry lands in each collated tensor."""
    places = []
    # That is the first place at which the row differs from itself without that entry.
    for pair in leaves(collate([row[:-1], row])):
        if torch.is_tensor(pair) and pair.ndim > 1 and len(pair) == 2:
            differences = (pair[0] != pair[1]).nonzero()
            if len(differences):
                places.append(int(differences[0, 0]))
    return places


# Labels


def masked_labels(run: DryRun) -> str | None:
    """Labels where a tokenizer's mask marks padding. Repair: a classifier ignores them."""
    X = run.rows.X
    if not isinstance(X, Mapping):
        return None
    has_decoder = any(str(key).startswith("decoder_") for key in X)
    key = "decoder_attention_mask" if has_decoder else "attention_mask"
    y = X.get("labels") if run.rows.y is None else run.rows.y
    mask = X.get(key)
    if not (torch.is_tensor(mask) and torch.is_tensor(y) and y.ndim == mask.ndim == 2):
        return None
    is_padding = mask.cpu()[:, : y.shape[1]] == 0
    is_plain_mask = bool(((mask == 0) | (mask == 1)).all() and mask.any())
    if y.is_floating_point() or is_padding.shape != y.shape or not is_plain_mask:
        return None
    padding_labels = set(y.cpu()[is_padding].tolist())
    other_labels = set(y.cpu()[~is_padding].tolist())
    if len(other_labels) < 2 and len(padding_labels) >= 2:  # the mask marks what is to be predicted
        return None

    task = run.model.task
    if isinstance(task, PositionLabels):
        task.label_mask = key
        run.encode_again()
        return None
    # Padding has one label throughout. The target of an encoder-decoder has another length.
    is_padded_alike = mask.shape == y.shape and len(padding_labels) == 1 and is_padding.sum() > 1
    if not is_padded_alike or _loss_may_skip(run, padding_labels):
        return None
    return (
        f"y has labels where {key} is 0, so the padding would be trained and scored. Mark it, as "
        f"by y.masked_fill({key} == 0, -100)."
    )


def _loss_may_skip(run: DryRun, padding_labels: set[int]) -> bool:
    """Tell whether the loss leaves out padding with these labels, or is the user's and may."""
    if run.model.config.overrides("get_loss", "compute_loss"):
        return True
    loss = run.model.loss
    if not isinstance(loss, ModuleLoss):
        return padding_labels <= {IGNORED, loss.option("ignore_index")}
    if loss.count and loss.count.by_mask:
        return True
    return padding_labels <= {IGNORED, loss.ignored}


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
    distances = np.diff(task.classes.astype(float))
    if len(distances) < 2 or distances[-1] <= _VOID_DISTANCE * distances[:-1].max():
        return None
    return (
        "The label 255 would be trained as a class. If it marks pixels without a label, set "
        "ignore_label=255; otherwise name the labels in `classes`."
    )


# Ids


def merged_ids(run: DryRun) -> str | None:
    """Large integers that floats cannot tell apart, where the module turns floats into indices."""
    inputs = run.source.inputs
    if inputs.reader.table:
        return None
    # Arrays are searched whole. Of a dataset, or behind a `collate_fn`, only the first rows are.
    arrays = inputs if isinstance(inputs, Arrays) and not inputs.collate else None
    for key, part in fields(run.rows.X if arrays is None else arrays.columns).items():
        given = inputs.original
        if arrays is not None and key is not None:
            given = given[key]
        casts_integers = run.model.runtime.casts.rule_of(run.rows.X, key) == "float"
        for array in _arrays_in(part):
            kind = array.dtype.kind
            arrives_as_floats = kind == "f" or (kind in "iu" and casts_integers)
            if not arrives_as_floats:
                continue
            merging = _describe_merging(array, given, inputs.reader.dtype)
            if merging and _makes_indices(run):
                return (
                    f"{merging}, and the module turns floats into indices. Number the ids "
                    "from 0 with an OrdinalEncoder, or pass them as an integer field of a dict."
                )
    return None


def _arrays_in(data: Nested) -> list[np.ndarray]:
    arrays = []
    for leaf in leaves(data):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
            leaf = to_numpy(leaf[:_DEVICE_ROWS])
        if isinstance(leaf, np.ndarray) and leaf.ndim:
            arrays.append(leaf)
    return arrays


def _describe_merging(array: np.ndarray, given: UserData, dtype: torch.dtype) -> str | None:
    """Describe the first column in which `dtype` makes different integers equal."""
    # Narrower floats have merged them already, and narrower integers fit any float.
    least_itemsize = 8 if array.dtype.kind == "f" else 4
    if not array.size or array.dtype.itemsize < least_itemsize:
        return None
    if array.ndim == 1:
        array = array[:, None]
    limit = EXACT_UP_TO[dtype]
    lowest = float(np.fmin.reduce(array, None))
    highest = float(np.fmax.reduce(array, None))
    if max(-lowest, highest) < limit:  # quicker than by column
        return None

    row_axes = tuple(range(array.ndim - 1))
    lows = np.fmin.reduce(array, row_axes).astype(float)
    highs = np.fmax.reduce(array, row_axes)
    large_columns = np.flatnonzero(np.fmax(-lows, highs) >= limit)
    names = column_names(given)
    for position in large_columns[:_MOST_COLUMNS].tolist():
        name = names[position] if names else position
        values = array[..., position]
        if names:  # a frame's matrix of floats may have merged its integers already
            original = np.asarray(given[name])
            if original.dtype.kind in "iu":
                values = original
        distinct = np.unique(values)
        distinct = distinct[np.isfinite(distinct)]
        n_left = len(np.unique(distinct.astype(f"f{dtype.itemsize}")))
        are_whole = not (distinct % 1).any()
        if n_left < len(distinct) and are_whole:
            return (
                f"As {dtype}, the {len(distinct)} different integers in column {name!r} of X "
                f"become {n_left}"
            )
    return None


def _makes_indices(run: DryRun) -> bool:
    """Tell whether the module casts floats to integers. To an amount, rounding does no harm."""
    cast_to: set[torch.dtype] = set()

    def note(seen: Call) -> None:
        if seen.name in _CASTS and seen.args[0].is_floating_point():
            cast_to.update(result.dtype for result in tensors_in(seen.result))

    batch = run.batch
    with run.attempt(), WatchCalls(note):
        run.forward(batch)
    return torch.int32 in cast_to or torch.int64 in cast_to
