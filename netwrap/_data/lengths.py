"""How long each row's sequence is before a `collate_fn` pads it, and what else that does."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from netwrap._data.inputs import Arrays, Inputs
from netwrap._data.ordered import rows_of
from netwrap._data.targets import IGNORED, TARGET_KEYS, length_of
from netwrap._utils.nested import leaves

_SEARCHED_ROWS = 256  # for two of unequal length


def row_lengths(inputs: Inputs, rows: np.ndarray | None = None) -> list[int] | None:
    """Measure each row's first sequence; `None` if rows are not sequences that get collated."""
    if not collate_of(inputs):
        return None
    lengths = [length_of(split_item(inputs, item)[0]) for item in items_of(inputs, rows)]
    return None if None in lengths else lengths  # type: ignore[return-value]


def labels_follow_rows(inputs: Inputs, y: np.ndarray | None, ignored: Any, must: bool) -> bool:
    """Tell whether rows are padded sequences with a label for each entry, and check the padding.

    Ragged labels that come beside `inputs` are refused if they do not fit, but `must`.
    """
    collate, is_ragged = collate_of(inputs), y is not None and y.dtype == object and y.ndim == 1
    items = list(itertools.islice(items_of(inputs), _SEARCHED_ROWS)) if collate else []
    pairs = [[length_of(part) for part in split_item(inputs, item)] for item in items]
    if y is not None and (lengths := row_lengths(inputs)):
        pairs = [[n, len(labels)] for n, labels in zip(lengths, y, strict=True)]
    unequal = next((row for row, (a, b) in enumerate(pairs) if a != b or a is None), None)
    if pairs and unequal is None:
        lengths = [n or 0 for n, _ in pairs[: len(items)]]
        short, long = (items[lengths.index(pick(filter(None, lengths)))] for pick in (min, max))
        _check_padding(collate([short]), both := collate([short, long]))
        if y is None:
            _check_labels(inputs.reader.unpack(both).y, min(filter(None, lengths)), ignored)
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


def collate_of(inputs: Inputs) -> Any:
    """Return the `collate_fn` that joins rows, unless it is torch's default."""
    is_loader = isinstance(inputs.original, DataLoader)
    if is_loader and inputs.original.batch_sampler is None:  # its items are whole batches
        return None
    collate = inputs.original.collate_fn if is_loader else inputs.reader.loader.get("collate_fn")
    return None if collate is default_collate else collate


def items_of(inputs: Inputs, rows: Iterable[int] | None = None) -> Iterator[Any]:
    """Yield rows as a `collate_fn` gets them."""
    if isinstance(inputs, Arrays):
        return iter(inputs.items(slice(None) if rows is None else np.asarray(rows)))
    given = inputs.original
    dataset: Any = given.dataset if isinstance(given, DataLoader) else given
    if isinstance(dataset, IterableDataset):
        return iter(dataset)
    rows = rows_of(given) if isinstance(given, DataLoader) else rows
    return (dataset[int(row)] for row in (range(len(dataset)) if rows is None else rows))


def split_item(inputs: Inputs, item: Any) -> tuple[Any, Any]:
    """Return the inputs and the target of one of the `items_of`."""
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
