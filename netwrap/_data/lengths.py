"""How long each row's sequence is before a `collate_fn` pads it, and what else that does."""

import contextlib
import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, IterableDataset, default_collate

from netwrap._data.inputs import Arrays, Inputs
from netwrap._data.ordered import rows_of
from netwrap._data.sequences import pack_sequences, pad_sequences
from netwrap._data.targets import IGNORED, TARGET_KEYS, length_of
from netwrap._utils.errors import warn
from netwrap._utils.nested import leaves

_SEARCHED_ROWS = 256  # for two of unequal length
_COMPARED_ROWS = 8  # few, as each prediction reads them once more


def row_lengths(inputs: Inputs, rows: np.ndarray | None = None) -> list[int] | None:
    """Measure each row's first sequence; `None` if rows are not sequences that get collated."""
    if not _collate_of(inputs):
        return None
    lengths = [length_of(_split(inputs, item)[0]) for item in _items(inputs, rows)]
    return None if None in lengths else lengths  # type: ignore[return-value]


def labels_follow_rows(inputs: Inputs, y: np.ndarray | None, ignored: Any, must: bool) -> bool:
    """Tell whether rows are padded sequences with a label for each entry, and check the padding.

    Ragged labels that come beside `inputs` are refused if they do not fit, but `must`.
    """
    collate, is_ragged = _collate_of(inputs), y is not None and y.dtype == object and y.ndim == 1
    items = list(itertools.islice(_items(inputs), _SEARCHED_ROWS)) if collate else []
    pairs = [[length_of(part) for part in _split(inputs, item)] for item in items]
    if y is not None and (lengths := row_lengths(inputs)):
        pairs = [[n, len(labels)] for n, labels in zip(lengths, y, strict=True)]
    unequal = next((row for row, (a, b) in enumerate(pairs) if a != b or a is None), None)
    if pairs and unequal is None:
        lengths = [n or 0 for n, _ in pairs[: len(items)]]
        short, long = (items[lengths.index(pick(filter(None, lengths)))] for pick in (min, max))
        _check_padding(collate([short]), both := collate([short, long]))
        if y is None:
            _check_labels(inputs.reader.unpack(both).y, min(filter(None, lengths)), ignored)
        elif isinstance(long, list | np.ndarray | torch.Tensor) and len(long) > len(short):
            _warn_if_shifted(collate([long[:-1], long]), len(long))
        return True
    if not (is_ragged and must):
        return False
    if unequal is not None and None not in pairs[unequal]:
        raise ValueError(
            "Row {} of X has {} entries, but y has {} labels for it.".format(
                unequal, *pairs[unequal]
            )
        )
    raise ValueError(
        "The rows of y differ in length, so X must be a list of sequences too, with "
        "loader__collate_fn=netwrap.pad_sequences. If X is padded already, pad y alike with -100."
    )


def may_sort_rows(inputs: Inputs) -> bool:
    """Tell whether rows go through a `collate_fn` of the user's, and can be read here unharmed."""
    if _collate_of(inputs) in (None, pad_sequences, pack_sequences):
        return False
    given = inputs.original
    is_stream = isinstance(getattr(given, "dataset", given), IterableDataset)
    return not is_stream and not (isinstance(given, DataLoader) and given.num_workers)


def warn_if_sorted(inputs: Inputs) -> None:
    """Notice a `collate_fn` that sorts by length: it makes the same of two rows in either order."""
    is_sorted = False

    def size(item: Any) -> int:
        X = _split(inputs, item)[0]
        return len(X) if isinstance(X, str) else length_of(X) or 0

    def collated(*rows: Any) -> list[Any]:
        parts = leaves(_collate_of(inputs)(list(map(copy.deepcopy, rows))))  # it may change them
        return leaves([tuple(x) if isinstance(x, PackedSequence) else x for x in parts])

    with contextlib.suppress(Exception):  # it need not take a batch of two
        is_loader = isinstance(inputs.original, DataLoader)
        first = None if is_loader else range(min(len(inputs), _COMPARED_ROWS))  # type: ignore
        items = sorted(itertools.islice(_items(inputs, first), _COMPARED_ROWS), key=size)
        if size(short := items[0]) < size(long := items[-1]):
            both = collated(short, long)
            is_sorted = _same(both, collated(long, short)) and not _same(both, collated(long, long))
    if is_sorted:
        warn(
            "The collate_fn sorts the rows of a batch, or drops some, so they no longer match y or "
            "the predictions. Keep them in order: use netwrap.pad_sequences or pack_sequences, "
            "or pack with enforce_sorted=False."
        )


def _same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(np.array_equal, first, second))


def _collate_of(inputs: Inputs) -> Any:
    is_loader = isinstance(inputs.original, DataLoader)
    if is_loader and inputs.original.batch_sampler is None:  # its items are whole batches
        return None
    collate = inputs.original.collate_fn if is_loader else inputs.reader.loader.get("collate_fn")
    return None if collate is default_collate else collate


def _items(inputs: Inputs, rows: Iterable[int] | None = None) -> Iterator[Any]:
    if isinstance(inputs, Arrays):
        return iter(inputs.items(slice(None) if rows is None else np.asarray(rows)))
    given = inputs.original
    dataset: Any = given.dataset if isinstance(given, DataLoader) else given
    if isinstance(dataset, IterableDataset):
        return iter(dataset)
    rows = rows_of(given) if isinstance(given, DataLoader) else rows
    return (dataset[int(row)] for row in (range(len(dataset)) if rows is None else rows))


def _split(inputs: Inputs, item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        y = next((item[key] for key in TARGET_KEYS if key in item), None)
        return {key: value for key, value in item.items() if key not in TARGET_KEYS}, y
    is_pair = isinstance(item, tuple) and not isinstance(inputs, Arrays)
    X, y, *_ = (*item, None) if is_pair else (item, None)
    return X, y


def _check_labels(y: Any, length: int, ignored: Any) -> None:
    padding = set(y[0, length:].tolist() if torch.is_tensor(y) and y.ndim == 2 else ())
    if padding - {IGNORED, ignored}:
        raise ValueError(
            f"The collate_fn pads labels with {min(padding)}, which would be trained and scored. "
            "Pad them with -100, or use netwrap.pad_sequences; or, if no real label has that "
            "value, make it the classifier's ignore_label."
        )


def _check_padding(short: Any, with_longer: Any) -> None:
    """Refuse padding in front, which would shift a row against its labels and predictions."""
    for alone, padded in zip(leaves(short), leaves(with_longer), strict=False):
        if torch.is_tensor(alone) and alone.ndim > 1 and alone.shape[1] < padded.shape[1]:
            at_end, at_start = (x[:1, : alone.shape[1]] for x in (padded, padded.flip(1)))
            if at_start.flip(1).equal(alone) and not at_end.equal(alone):
                raise ValueError(
                    "The collate_fn pads in front of a sequence, but labels and predictions count "
                    "from its first entry. Pad at the end, as netwrap.pad_sequences does."
                )


def _warn_if_shifted(collated: Any, length: int) -> None:
    """Find where a row of `length` has its last entry: there it differs from itself without it."""
    pairs = (x for x in leaves(collated) if torch.is_tensor(x) and x.ndim > 1 and len(x) == 2)
    places = [int(at[0, 0]) for x in pairs if len(at := (x[0] != x[1]).nonzero())]
    if places and min(places) >= length:
        warn(
            "The collate_fn adds entries to a sequence, such as a start token or pieces of words, "
            "so labels and predictions are shifted against them unless the module drops them. "
            "Tokenize before fit, and give the added entries the label -100."
        )
