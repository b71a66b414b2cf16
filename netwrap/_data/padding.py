"""What a `collate_fn` does to sequences: their lengths before it pads them, and undoing that."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from netwrap._data.inputs import Arrays, Inputs, loader_options
from netwrap._data.loaders import rows_of
from netwrap._data.sequences import IGNORED, TARGET_KEYS, Collate, length_of, pad_sequences
from netwrap._data.source import Source
from netwrap._utils.nested import leaves, map_leaves
from netwrap._utils.types import Nested, UserData

_SEARCHED_ROWS = 256  # for two of unequal length

# How a module returns a value for each entry of rows that differ in length. The words are stored.
PADDED = "padded"
JOINED = "joined"  # row after row, along the first axis
LISTED = "listed"


# Rows before they are collated


def collate_of(inputs: Inputs) -> Collate | None:
    """Return the `collate_fn` that joins rows, unless it is torch's default."""
    given = inputs.original
    collate: Collate | None
    if not isinstance(given, DataLoader):
        collate = inputs.reader.loader.get("collate_fn")
    elif given.batch_sampler is None:  # its items are whole batches
        collate = None
    else:
        collate = given.collate_fn
    return None if collate is default_collate else collate


def items_of(inputs: Inputs, rows: Iterable[int] | None = None) -> Iterator[Nested]:
    """Yield rows as a `collate_fn` gets them. `rows` count only for data with rows to index."""
    if isinstance(inputs, Arrays):
        return iter(inputs.items(slice(None) if rows is None else np.asarray(rows)))
    given = inputs.original
    dataset: UserData = given.dataset if isinstance(given, DataLoader) else given
    if isinstance(dataset, IterableDataset):
        return iter(dataset)
    if isinstance(given, DataLoader):
        rows = rows_of(given)
    if rows is None:
        rows = range(len(dataset))
    return (dataset[int(row)] for row in rows)


def split_item(inputs: Inputs, item: Nested) -> tuple[Nested, Nested]:
    """Return the inputs and the target of one of the `items_of`."""
    if isinstance(item, Mapping):
        X = {key: value for key, value in item.items() if key not in TARGET_KEYS}
        y = next((item[key] for key in TARGET_KEYS if key in item), None)
        return X, y
    if isinstance(item, tuple) and not isinstance(inputs, Arrays):  # there it holds several inputs
        y = item[1] if len(item) > 1 else None
        return item[0], y
    return item, None


def row_lengths(inputs: Inputs, rows: np.ndarray | None = None) -> list[int] | None:
    """Measure each row's first sequence; `None` if rows are not sequences that get collated."""
    if collate_of(inputs) is None:
        return None
    measured = [length_of(split_item(inputs, item)[0]) for item in items_of(inputs, rows)]
    lengths = [length for length in measured if length is not None]
    return lengths if len(lengths) == len(measured) else None


# Labels for each entry of a sequence


class _Lengths(NamedTuple):
    """Of one row's input and its labels; `None` for what is no sequence."""

    inputs: int | None
    labels: int | None

    @property
    def match(self) -> bool:
        return self.inputs is not None and self.inputs == self.labels


def labels_follow_rows(inputs: Inputs, y: np.ndarray | None, ignored: object, must: bool) -> bool:
    """Tell whether rows are padded sequences with a label for each entry, and check the padding.

    `y` is `None` if a dataset yields the labels. If they `must` follow the rows, a `y` whose rows
    differ in length is refused where they do not.
    """
    collate = collate_of(inputs)
    items = []
    if collate is not None:
        items = list(itertools.islice(items_of(inputs), _SEARCHED_ROWS))
    lengths = _lengths_of_rows(inputs, items, y)
    unequal = [row for row, each in enumerate(lengths) if not each.match]
    if collate is not None and lengths and not unequal:
        # The shortest row that is not empty shows the most padding beside the longest.
        searched = lengths[: len(items)]
        length_by_row = {row: each.inputs for row, each in enumerate(searched) if each.inputs}
        shortest = min(length_by_row, key=length_by_row.__getitem__)
        longest = max(length_by_row, key=length_by_row.__getitem__)
        alone = collate([items[shortest]])
        both = collate([items[shortest], items[longest]])
        _check_padded_at_end(alone, both)
        if y is None:
            _check_padded_labels(inputs.reader.unpack(both).y, length_by_row[shortest], ignored)
        return True

    is_ragged = y is not None and y.dtype == object and y.ndim == 1
    if not (is_ragged and must):
        return False
    if unequal and None not in lengths[unequal[0]]:
        row = unequal[0]
        n_entries, n_labels = lengths[row]
        raise ValueError(
            f"Row {row} of X has {n_entries} entries, but y has {n_labels} labels for it."
        )
    raise ValueError(
        "The rows of y differ in length, so X must be a list of sequences too, with "
        "loader__collate_fn=netwrap.pad_sequences. If X is padded already, pad y alike with -100."
    )


def _lengths_of_rows(inputs: Inputs, items: list[Nested], y: np.ndarray | None) -> list[_Lengths]:
    """Measure all rows if `y` comes beside sequences, and else only the `items`."""
    if y is not None and (input_lengths := row_lengths(inputs)):
        return [_Lengths(n, len(labels)) for n, labels in zip(input_lengths, y, strict=True)]
    pairs = (split_item(inputs, item) for item in items)
    return [_Lengths(length_of(X), length_of(labels)) for X, labels in pairs]


def _check_padded_labels(y: Nested, length: int, ignored: object) -> None:
    """Refuse padding that is no ignored label. The first row of `y` has `length` real labels."""
    if not torch.is_tensor(y) or y.ndim != 2:
        return
    padding = set(y[0, length:].tolist())
    if padding - {IGNORED, ignored}:
        raise ValueError(
            f"The collate_fn pads labels with {min(padding)}, which would be trained and scored. "
            "Pad them with -100, or use netwrap.pad_sequences; or, if no real label has that "
            "value, make it the classifier's ignore_label."
        )


def _check_padded_at_end(short: Nested, with_longer: Nested) -> None:
    """Refuse padding in front, which would shift a row against its labels and predictions."""
    for alone, padded in zip(leaves(short), leaves(with_longer), strict=False):
        if not (torch.is_tensor(alone) and alone.ndim > 1 and alone.shape[1] < padded.shape[1]):
            continue
        length = alone.shape[1]
        first_entries = padded[:1, :length]
        last_entries = padded[:1, padded.shape[1] - length :]
        if last_entries.equal(alone) and not first_entries.equal(alone):
            raise ValueError(
                "The collate_fn pads in front of a sequence, but labels and predictions count "
                "from its first entry. Pad at the end, as netwrap.pad_sequences does."
            )


# Outputs of batches that were padded to different lengths


class Padding:
    """Notes how the batches of one pass were padded, to cut that off their outputs."""

    def __init__(self, data: Inputs | Source) -> None:
        self.data = data
        self.current: Nested = None  # the module's input for the batch whose output comes next
        # These have an entry for each batch.
        self._shapes: list[list[tuple[int, ...]]] = []  # of a row of each input
        self._widths: list[int | None] = []  # of the mask, or else of the first sequence
        self._spans: list[np.ndarray | None] = []  # where the mask's rows start and stop

    def note(self) -> None:
        """Remember the current batch, in a few numbers for each row."""
        X = self.current
        shapes = row_shapes(X)
        self._shapes.append(shapes)
        mask = X.get("attention_mask") if isinstance(X, Mapping) else None
        if not isinstance(mask, torch.Tensor) or mask.ndim != 2:
            self._widths.append(next((shape[0] for shape in shapes if shape), None))
            self._spans.append(None)
            return
        is_token = mask.bool().cpu().numpy()
        width = is_token.shape[1]
        starts = is_token.argmax(1)
        stops = width - is_token[:, ::-1].argmax(1)
        self._widths.append(width)
        self._spans.append(np.stack([starts, stops], axis=1))

    @property
    def varies(self) -> bool:
        """Whether the last batch's rows have another shape than the first one's."""
        return self._shapes[-1] != self._shapes[0]

    def join(self, outputs: list[Nested]) -> Nested:
        """Join the outputs of all batches; those whose rows differ in shape, in a list of rows."""
        spans = self._unpadded_spans()

        def join_leaf(*parts: Nested) -> Nested:
            if parts[0] is None:
                return None
            if len({part.shape[1:] for part in parts}) == 1:
                return torch.cat(parts) if torch.is_tensor(parts[0]) else np.concatenate(parts)
            rows = list(itertools.chain(*parts))
            if spans is None or len(spans) != len(rows) or not self._follows_input(parts):
                return rows
            return [row[start:stop] for row, (start, stop) in zip(rows, spans, strict=True)]

        return map_leaves(join_leaf, *outputs)

    def _follows_input(self, parts: Sequence[np.ndarray | torch.Tensor]) -> bool:
        """Tell whether an output has an entry for each position of the padded input."""
        # The first part may hold several batches of one shape.
        return [part.shape[1] for part in parts] == self._widths[-len(parts) :]

    def _unpadded_spans(self) -> list[list[int]] | None:
        """Return where each row's real entries start and stop, if that is known."""
        masked = [spans for spans in self._spans if spans is not None]
        if len(masked) == len(self._spans):
            return np.concatenate(masked).tolist()
        inputs = self.data.inputs if isinstance(self.data, Source) else self.data
        collate = loader_options(inputs).get("collate_fn")
        function = getattr(collate, "func", collate)  # of a `functools.partial`
        if function is not pad_sequences:  # another may pad in front
            return None
        rows = self.data.rows() if isinstance(self.data, Source) else None
        lengths = row_lengths(inputs, rows)
        return None if lengths is None else [[0, length] for length in lengths]


def row_shapes(data: Nested) -> list[tuple[int, ...]]:
    """List the shape of a row of each array or tensor in `data`."""
    return [tuple(x.shape[1:]) for x in leaves(data) if isinstance(x, np.ndarray | torch.Tensor)]
