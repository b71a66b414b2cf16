"""Collate functions for sequences of unequal length."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import default_collate


def pad_sequences(rows: Sequence[Any], padding_value: float = 0.0) -> Any:
    """Collate sequences into one tensor of shape ``(n_rows, longest, ...)``.

    Pass it as ``loader__collate_fn``.

    Parameters
    ----------
    rows : list
        Sequences; or dicts, whose sequences are all padded; or tuples such as a dataset's
        ``(sequence, label)``, whose first entry is padded.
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
        return {key: _collate([row[key] for row in rows], join) for key in first}
    if isinstance(first, tuple) and _is_sequence(first[0]):
        sequences, *others = zip(*rows, strict=True)
        return (_collate(sequences, join), *(default_collate(list(field)) for field in others))
    if not _is_sequence(first):
        return default_collate(list(rows))
    tensors = [_as_tensor(row) for row in rows]
    # A row of whole numbers, or an empty one, must not set the type of the others.
    dtype = functools.reduce(torch.promote_types, {x.dtype for x in tensors if len(x)}, torch.bool)
    return join([tensor.to(dtype) for tensor in tensors])


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple | Mapping) or getattr(value, "ndim", 0) > 0


def _as_tensor(row: Any) -> torch.Tensor:
    return row if isinstance(row, torch.Tensor) else torch.from_numpy(np.array(row))
