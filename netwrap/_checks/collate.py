"""Checks of the user's `collate_fn`. Each returns the cause and a remedy, or `None`."""

import copy
import itertools
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, IterableDataset

from netwrap._checks.dry_run import DryRun
from netwrap._data.inputs import Arrays, Inputs
from netwrap._data.lengths import collate_of, items_of, split_item
from netwrap._data.sequences import pack_sequences, pad_sequences
from netwrap._data.targets import length_of
from netwrap._model.seeds import preserved_generators
from netwrap._model.trials import ignoring_faults
from netwrap._utils.nested import leaves

_COMPARED_ROWS = 8  # few, as each prediction reads them once more


def collate_order(run: DryRun) -> str | None:
    """A `collate_fn` that sorts rows whose targets come beside them."""
    return None if run.source.y is None else sorted_rows(run.source.inputs)


def sorted_rows(inputs: Inputs) -> str | None:
    """Notice a `collate_fn` that sorts by length: it makes the same of two rows in either order."""
    collate = collate_of(inputs)
    if collate in (None, pad_sequences, pack_sequences):
        return None
    given = inputs.original
    if isinstance(getattr(given, "dataset", given), IterableDataset):
        return None
    if isinstance(given, DataLoader) and given.num_workers:  # its dataset may work only in those
        return None

    def size(item: Any) -> int:
        X = split_item(inputs, item)[0]
        return len(X) if isinstance(X, str) else length_of(X) or 0

    def collated(*rows: Any) -> list[Any]:
        parts = leaves(collate(list(map(copy.deepcopy, rows))))  # it may change them
        return leaves([tuple(x) if isinstance(x, PackedSequence) else x for x in parts])

    # It need not take a batch of two.
    with ignoring_faults(), preserved_generators(torch.device("cpu")):
        rows = range(min(len(inputs), _COMPARED_ROWS)) if isinstance(inputs, Arrays) else None
        items = list(itertools.islice(items_of(inputs, rows), _COMPARED_ROWS))
        short = min(items, key=size)
        long = max(items, key=size)
        if size(short) == size(long):
            return None
        both = collated(short, long)
        if _same(both, collated(long, short)) and not _same(both, collated(long, long)):
            return (
                "The collate_fn sorts the rows of a batch, or drops some, so they no longer match "
                "y or the predictions. Keep them in order: use netwrap.pad_sequences or "
                "pack_sequences, or pack with enforce_sorted=False."
            )
    return None


def collate_shift(run: DryRun) -> str | None:
    """A `collate_fn` that puts entries before a sequence's tokens, which the module keeps."""
    task = run.model.task
    inputs = run.source.inputs
    collate = collate_of(inputs)
    if not task.ragged or run.source.y is None or collate in (pad_sequences, pack_sequences):
        return None
    with run.trial():
        row = max(items_of(inputs, range(run.rows.n_rows)), key=len)
        # A row differs from itself without its last entry at the place where that entry lands.
        collated = leaves(collate([row[:-1], row]))
        pairs = [x for x in collated if torch.is_tensor(x) and x.ndim > 1 and len(x) == 2]
        places = [int(at[0, 0]) for x in pairs if len(at := (x[0] != x[1]).nonzero())]
        lengths = {x.shape[1] for x in leaves(run.rows.X) if torch.is_tensor(x) and x.ndim > 1}
        keeps_entries = not lengths.isdisjoint(task.main_output(run.output).shape[1:])
        if places and min(places) >= len(row) and keeps_entries:
            return (
                "The collate_fn adds entries to a sequence, such as a start token or pieces of "
                "words, so labels and predictions are shifted against them. Tokenize before fit, "
                "and give the added entries the label -100."
            )
    return None


def _same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(np.array_equal, first, second))
