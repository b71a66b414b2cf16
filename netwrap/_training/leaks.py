"""Noticing data whose randomly held-out rows would be near copies of training rows.

Each check reads a bounded sample, and looks for what ordinary tables do not have by chance.
"""

import itertools
import re
from numbers import Real
from typing import Any

import numpy as np

from netwrap._data.rows import Rows, map_fields
from netwrap._data.source import Source
from netwrap._model.model import Model
from netwrap._training.state import FitCall
from netwrap._utils.errors import warn
from netwrap._utils.nested import leaves

_BUDGET = 2**19  # numbers in a sample
_FEWEST_ROWS = 40
_DATE = re.compile(r"(1[5-9]|20)\d\d(-[01]\d(-[0-3]\d\b|$)|Q[1-4]$)")  # as dates of any type print
_PAIRS, _PLACES = 10, 3  # of neighbouring rows, in each of some stretches of the data


def warn_of_leaks(model: Model, source: Source, data: FitCall, labels: np.ndarray | None) -> None:
    """Warn before a random split of rows that are in time order, or oversampled."""
    is_chosen = not isinstance(model.config.valid_split, str | Real) or data.groups is not None
    if is_chosen or model.progress.step or not (model.is_main and source.row_size):
        return
    n_rows, room = source.n_all(), min(4096, _BUDGET // source.row_size)
    if min(n_rows, room) < _FEWEST_ROWS:
        return
    with np.errstate(all="ignore"):
        if sign := _sorted_dates(data, n_rows) or _overlap(source, n_rows):
            warn(
                f"The rows are in time order ({sign}), but the validation rows are drawn at "
                "random, so the net is validated on times that it has trained on. To hold out the "
                "last rows, set valid_split=TimeSeriesSplit(4); to keep a random split, "
                "valid_split=ShuffleSplit(1, test_size=0.2)."
            )
        elif labels is not None and (sign := _oversampling(source, labels, room)):
            warn(
                f"The rows look oversampled ({sign}), so the validation rows have near copies in "
                "training, and their scores are too good. Use class_weight='balanced' in place of "
                "the oversampler, or pass X_val that was set aside before it. To keep this split, "
                "set valid_split=StratifiedShuffleSplit(1, test_size=0.2)."
            )


def _table(source: Source, rows: np.ndarray, *, with_y: bool = False) -> np.ndarray:
    batch = source.take(rows)
    fields = leaves((batch.X, batch.y) if with_y else batch.X)
    return np.hstack([x.cpu().double().numpy().reshape(len(rows), -1) for x in fields])


def _sorted_dates(data: FitCall, n_rows: int) -> str | None:
    columns: list[Any] = []

    def visit(field: Any) -> None:
        if hasattr(field, "iloc"):
            kinds = enumerate(field.dtypes if field.ndim == 2 else ())
            columns.extend([field.index, *(field.iloc[:, n] for n, x in kinds if x.kind in "MO")])
        elif hasattr(field, "get_columns"):  # polars
            columns.extend(x for x in field.get_columns() if not x.dtype.is_numeric())

    for given in (data.X, data.y):
        map_fields(visit, given.data if isinstance(given, Rows) else given)
    rows = np.linspace(0, n_rows - 1, _FEWEST_ROWS, dtype=int)
    for column in columns:
        sample = column.take(rows) if hasattr(column, "take") else column[rows]
        dates = [text for text in map(str, sample.to_list()) if _DATE.match(text)]
        if len(set(dates)) >= 10 and sorted(dates) in (dates, dates[::-1]):
            return f"by {column.name!r}" if column.name else "by their index"
    return None


def _overlap(source: Source, n_rows: int) -> str | None:
    """Look for a column that repeats another column of the row before, in whatever scale."""
    rows = np.linspace(0, n_rows - 2, _PLACES * _PAIRS, dtype=int)
    both = _table(source, np.concatenate([rows, rows + 1]), with_y=True)
    both = both.reshape(2, _PLACES, _PAIRS, -1)
    both -= both.mean(2, keepdims=True)
    both /= np.sqrt(np.square(both).sum(2, keepdims=True))
    width = both.shape[-1]
    probes = np.linspace(0, width - 1, min(width, max(8, 2**13 // width)), dtype=int)
    before, after = both[0], both[1][..., probes]
    is_same = after.swapaxes(1, 2) @ before > 1 - 1e-10  # correlations
    # A counter, or a constant of a group, also follows itself.
    moves = (after * before[..., probes]).sum(1) < 1 - 1e-7
    for place, column in np.argwhere(is_same.any(2) & moves):
        if len(np.unique(after[place, :, column])) >= 7:  # too many for a coincidence
            return "neighbours are overlapping windows, or hold each other's lags"
    return None


def _oversampling(source: Source, labels: np.ndarray, room: int) -> str | None:
    if labels.ndim != 1 or labels.min() == labels.max():
        return None
    # Evenly spaced rows would step over copies that stand side by side.
    rng, n_rows = np.random.default_rng(0), len(labels)
    rows = np.arange(n_rows) if n_rows <= room else rng.choice(n_rows, room, replace=False)
    if _has_copied_class(_table(source, rows), labels[rows], np.bincount(labels)):
        return "one class has many identical rows, and another has next to none"
    if (labels[-8:] == labels[-1]).all():  # where oversamplers put their rows
        own = np.flatnonzero(labels == labels[-1])
        table = _table(source, np.concatenate([own[:-8][:room], own[-8:]]))
        table /= table.std(0) + 1e-30
        misses = (row for row in table[-8:] if not _lies_between(row, table[:-8]))
        if len(list(itertools.islice(misses, 4))) < 4:
            return "the last rows lie on lines between earlier ones, as SMOTE's do"
    return None


def _has_copied_class(table: np.ndarray, labels: np.ndarray, sizes: np.ndarray) -> bool:
    """Tell from a sample whether a class was filled up with copies. `sizes` count all rows."""
    weights = np.sqrt(np.arange(table.shape[1]) + np.pi)
    keys = np.einsum("ij,j->i", np.where(np.isfinite(table), table, 0), weights) + np.e * labels
    _, first, counts = np.unique(keys, return_index=True, return_counts=True)
    distinct = np.bincount(labels[first], minlength=len(sizes))
    repeated = np.bincount(labels[first], counts > 1, len(sizes))
    # Oversamplers raise a class to the size of the largest, or to a round part of it.
    is_large, step = sizes >= 0.9 * sizes.max(), sizes.max() / 20
    is_raised = is_large | (abs(sizes - step * (sizes / step).round()) <= 1)
    natural = (1 - distinct / np.bincount(labels, minlength=len(sizes)))[is_large].min()
    least = max(0.2 * len(labels) / sizes.sum(), 8 * natural)
    return bool((is_raised & (repeated >= np.maximum(8, least * distinct))).any())


def _lies_between(row: np.ndarray, others: np.ndarray) -> bool:
    """Tell whether two near ones of `others` lie in opposite directions from `row`."""
    steps = others - row
    lengths = np.sqrt(np.einsum("ij,ij->i", steps, steps))
    nearest = np.argsort(lengths)[:512]
    nearest = nearest[np.count_nonzero(steps[nearest], axis=1) >= 2]
    steps, lengths = steps[nearest] / lengths[nearest, None], lengths[nearest]
    cosines = steps[:8] @ steps.T
    near, far = np.nonzero(cosines < 1e-9 - 1)
    if not len(near) or np.median(abs(cosines)) > 1 - 1e-9:  # or most rows lie on a line
        return False
    # On a grid, such as whole numbers, the two distances are in a simple ratio.
    multiples = (lengths[near] / (lengths[near] + lengths[far]))[:, None] * np.arange(1, 25)
    return bool((abs(multiples - multiples.round()).min(1) > 1e-4).any())
