"""Rows of unequal length, such as sentences and their labels: reading and collating them."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import default_collate

from netwrap._utils.types import Nested, UserData

IGNORED = -100  # the label that torch's losses and Hugging Face's models skip
TARGET_KEYS = ("y", "label", "labels")  # under which a dataset's dict may hold its target

Collate: TypeAlias = Callable[[list[Nested]], Nested]
_Join: TypeAlias = Callable[[list[torch.Tensor]], torch.Tensor | PackedSequence]


# Reading


class Labels(np.ndarray):
    """Whole numbers in a narrow type, or in rows of unequal length. A batch gets them as int64."""

    def padded(self, rows: np.ndarray | slice) -> torch.Tensor:
        """Copy rows into a tensor, with `IGNORED` behind the short ones."""
        part = np.asarray(self)[rows]
        if part.dtype != object:
            return torch.from_numpy(part.astype(np.int64))
        longest = max(map(len, part), default=0)
        padded = np.full((len(part), longest), IGNORED)
        for padded_row, row in zip(padded, part, strict=True):
            padded_row[: len(row)] = row
        return torch.from_numpy(padded)


def objects(rows: Iterable[object]) -> np.ndarray:
    """Make a column of objects, whatever their shapes."""
    return np.fromiter(rows, object)


def as_lists(column: UserData) -> UserData:
    """Turn a polars or Arrow column of lists into Python's lists; leave all else as it is."""
    if hasattr(column, "to_pylist"):  # Arrow
        holds_lists = "list<" in str(getattr(column, "type", ""))
        return column.to_pylist() if holds_lists else column
    is_polars = str(getattr(column, "dtype", "")).startswith(("List(", "Object"))
    return column.to_list() if is_polars else column


def is_listed(y: UserData) -> bool:
    """Tell whether `y` is a list or a column whose rows may be anything."""
    if isinstance(y, Sequence) and not isinstance(y, tuple | str):
        return True
    return str(getattr(y, "dtype", "")) == "object" and len(y.shape) == 1


def are_records(y: UserData) -> bool:
    """Tell whether `y` has a dict for each row, as the targets of detection do."""
    if not (is_listed(y) or isinstance(y, tuple)):
        return False
    return isinstance(next(iter(y), None), Mapping)


def length_of(row: Nested) -> int | None:
    """Return the length of a sequence, or of the first one in a dict or tuple."""
    if isinstance(row, Mapping | tuple):
        parts = row.values() if isinstance(row, Mapping) else row
        for part in parts:
            length = length_of(part)
            if length is not None:
                return length
        return len(row) if isinstance(row, tuple) else None  # a tuple of numbers is a sequence
    if isinstance(row, list) or getattr(row, "ndim", 0) > 0:
        return len(row)
    return None


def ragged_rows(y: UserData) -> np.ndarray | None:
    """Return `y` as a column of arrays, if its rows are sequences of unequal length."""
    y = as_lists(y)
    if not is_listed(y) or are_records(y):
        return None
    first = next(iter(y), None)
    if length_of(first) is None or len(set(map(length_of, y))) == 1:
        return None
    return objects(row.cpu().numpy() if torch.is_tensor(row) else np.asarray(row) for row in y)


# Collating


class Padded(dict[str, Nested]):
    """Collated dicts that know where their labels end. The loss decides what the padding is."""

    key: str  # of the labels
    lengths: list[int]  # of each row's labels, before padding

    def with_ignored_padding(self) -> dict[str, Nested]:
        """Return a plain dict, in which whole-number labels are padded with `IGNORED`."""
        labels = self[self.key]
        if isinstance(labels, PackedSequence):
            labels, _ = pad_packed_sequence(labels, batch_first=True)
        if not torch.is_tensor(labels) or labels.is_floating_point():
            return dict(self)
        if min(self.lengths) != labels.shape[1]:
            labels = _with_ignored(labels, self.lengths)
        return {**self, self.key: labels}


def pad_sequences(rows: Sequence[Nested], padding_value: float = 0.0) -> Nested:
    """Collate sequences into one tensor of shape ``(n_rows, longest, ...)``.

    Pass it as ``loader__collate_fn``.

    Parameters
    ----------
    rows : list
        Sequences; or dicts, whose sequences are all padded; or tuples such as a dataset's
        ``(sequence, label)``, whose first entry is padded. Padding never counts as a label.
    padding_value : float, default=0.0
        Fills the end of the shorter sequences. Set it with ``functools.partial``.

    Returns
    -------
    tensor, dict or tuple

    Examples
    --------
    >>> pad_sequences([[1, 2, 3], [4]])
    tensor([[1, 2, 3],
            [4, 0, 0]])
    """
    pad = functools.partial(pad_sequence, batch_first=True, padding_value=padding_value)
    return _collate(rows, pad)


def pack_sequences(rows: Sequence[Nested]) -> Nested:
    """Collate sequences into a ``PackedSequence`` that keeps the order of the rows.

    Pass it as ``loader__collate_fn``.

    Parameters
    ----------
    rows : list
        As for `pad_sequences`.

    Returns
    -------
    PackedSequence, dict or tuple

    Examples
    --------
    >>> pack_sequences([[4], [1, 2, 3]]).batch_sizes
    tensor([2, 1, 1])
    """
    return _collate(rows, functools.partial(pack_sequence, enforce_sorted=False))


def _collate(rows: Sequence[Nested], join: _Join) -> Nested:
    first = rows[0]
    if isinstance(first, Mapping):
        return _collate_dicts(rows, join)
    if isinstance(first, tuple) and _is_sequence(first[0]):
        sequences, *others = zip(*rows, strict=True)
        lengths = list(map(length_of, sequences))
        inputs = _collate(sequences, join)
        return (inputs, *(_collate_targets(targets, lengths) for targets in others))
    if not _is_sequence(first):
        return default_collate(list(rows))
    tensors = [_as_tensor(row) for row in rows]
    # A row of whole numbers, or an empty one, must not set the type of the others.
    dtypes = {tensor.dtype for tensor in tensors if len(tensor)}
    dtype = functools.reduce(torch.promote_types, dtypes, torch.bool)
    return join([tensor.to(dtype) for tensor in tensors])


def _collate_dicts(rows: Sequence[Mapping[str, Nested]], join: _Join) -> dict[str, Nested]:
    """Collate each key by itself, and note where the labels end if they are sequences."""
    first = rows[0]
    label_keys = [key for key in TARGET_KEYS if key in first and _is_sequence(first[key])]
    if not label_keys:
        return {key: _collate([row[key] for row in rows], join) for key in first}
    padded = Padded()
    padded.key = label_keys[0]
    padded.lengths = [len(row[padded.key]) for row in rows]
    for key in first:
        values = [row[key] for row in rows]
        if key == padded.key and _are_text(values):  # no tensor can hold it before it is encoded
            padded[key] = values
        else:
            padded[key] = _collate(values, join)
    return padded


def _collate_targets(targets: Sequence[Nested], lengths: list[int | None]) -> Nested:
    """Stack targets; pad those that have a label for each entry of their sequence."""
    if isinstance(targets[0], Mapping | tuple) or list(map(length_of, targets)) != lengths:
        return default_collate(list(targets))
    if _are_text(targets):
        return list(targets)
    padded = _collate(targets, functools.partial(pad_sequence, batch_first=True))
    if min(map(len, targets)) == padded.shape[1]:
        return padded
    if padded.is_floating_point():
        raise ValueError(
            "pad_sequences pads targets only if they are labels, whose padding a loss skips. For "
            "floats, write a collate_fn that also returns a mask, and apply that in the loss."
        )
    return _with_ignored(padded, list(map(len, targets)))


def _with_ignored(labels: torch.Tensor, lengths: list[int]) -> torch.Tensor:
    """Copy padded labels, with `IGNORED` as their padding."""
    labels = labels.to(torch.int64, copy=True)
    is_padding = torch.arange(labels.shape[1]) >= torch.tensor(lengths)[:, None]
    labels[is_padding] = IGNORED
    return labels


def _are_text(rows: Sequence[Iterable[object]]) -> bool:
    """Tell by each row's first label, as some rows may be empty."""
    return any(isinstance(label, str) for row in rows for label in itertools.islice(row, 1))


def _is_sequence(value: object) -> bool:
    return isinstance(value, list | tuple | Mapping) or getattr(value, "ndim", 0) > 0


def _as_tensor(row: object) -> torch.Tensor:
    return row if isinstance(row, torch.Tensor) else torch.from_numpy(np.array(row))
