"""Collate functions for sequences of unequal length."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import default_collate

from netwrap._data.targets import IGNORED, TARGET_KEYS, length_of


class Padded(dict[str, Any]):
    """Collated dicts that know where their labels end. The loss decides what the padding is."""

    key: str
    lengths: list[int]

    def with_ignored_padding(self) -> dict[str, Any]:
        """Return a plain dict, in which whole-number labels are padded with `IGNORED`."""
        labels = self[self.key]
        if isinstance(labels, PackedSequence):
            labels = pad_packed_sequence(labels, batch_first=True)[0]
        if not torch.is_tensor(labels) or labels.is_floating_point():
            return dict(self)
        is_even = min(self.lengths) == labels.shape[1]
        return {**self, self.key: labels if is_even else _with_ignored(labels, self.lengths)}


def pad_sequences(rows: Sequence[Any], padding_value: float = 0.0) -> Any:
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
    return _collate(rows, lambda x: pad_sequence(x, batch_first=True, padding_value=padding_value))


def pack_sequences(rows: Sequence[Any]) -> Any:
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
    return _collate(rows, lambda x: pack_sequence(x, enforce_sorted=False))


def _collate(rows: Sequence[Any], join: Callable[[list[torch.Tensor]], Any]) -> Any:
    first = rows[0]
    if isinstance(first, Mapping):
        key = next((k for k in TARGET_KEYS if k in first and _is_sequence(first[k])), None)
        if key is None:
            return {k: _collate([row[k] for row in rows], join) for k in first}
        labels = [row[key] for row in rows]
        is_text = _are_text(labels)
        padded = Padded(
            (k, labels if is_text and k == key else _collate([row[k] for row in rows], join))
            for k in first
        )
        padded.key, padded.lengths = key, list(map(len, labels))
        return padded
    if isinstance(first, tuple) and _is_sequence(first[0]):
        sequences, *others = zip(*rows, strict=True)
        lengths = list(map(length_of, sequences))
        return (_collate(sequences, join), *(_collate_targets(each, lengths) for each in others))
    if not _is_sequence(first):
        return default_collate(list(rows))
    tensors = [_as_tensor(row) for row in rows]
    # A row of whole numbers, or an empty one, must not set the type of the others.
    dtype = functools.reduce(torch.promote_types, {x.dtype for x in tensors if len(x)}, torch.bool)
    return join([tensor.to(dtype) for tensor in tensors])


def _collate_targets(targets: Sequence[Any], lengths: list[int | None]) -> Any:
    """Stack targets; pad those that have a label for each entry of their sequence."""
    if isinstance(targets[0], Mapping | tuple) or list(map(length_of, targets)) != lengths:
        return default_collate(list(targets))
    if _are_text(targets):
        return list(targets)
    padded = _collate(targets, lambda x: pad_sequence(x, batch_first=True))
    if min(map(len, targets)) == padded.shape[1]:
        return padded
    if padded.is_floating_point():
        raise ValueError(
            "pad_sequences pads targets only if they are labels, whose padding a loss skips. For "
            "floats, write a collate_fn that also returns a mask, and apply that in the loss."
        )
    return _with_ignored(padded, list(map(len, targets)))


def _with_ignored(labels: torch.Tensor, lengths: list[int]) -> torch.Tensor:
    labels = labels.to(torch.int64, copy=True)
    labels[torch.arange(labels.shape[1]) >= torch.tensor(lengths)[:, None]] = IGNORED
    return labels


def _are_text(rows: Sequence[Any]) -> bool:
    return any(isinstance(label, str) for row in rows for label in itertools.islice(row, 1))


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple | Mapping) or getattr(value, "ndim", 0) > 0


def _as_tensor(row: Any) -> torch.Tensor:
    return row if isinstance(row, torch.Tensor) else torch.from_numpy(np.array(row))
