"""Finding data whose randomly held-out rows would be near copies of training rows.

Each test reads a bounded sample, and looks for what ordinary tables do not have by chance.
"""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from netwrap._checks.names import is_skipped, refuse
from netwrap._checks.samples import BUDGET, sample, unwrapped
from netwrap._data.batches import cut
from netwrap._data.rows import is_dataset, map_fields
from netwrap._data.split import Kinship
from netwrap._model.seeds import preserved_generators
from netwrap._model.trials import ignoring_faults

_FEWEST_ROWS = 40
_MOST_ROWS = 4096  # in a sample

_DATE = re.compile(
    r"(1[5-9]|20)\d\d(-[01]\d(-[0-3]\d(\b|T)|$)|Q[1-4]$)"
)  # as dates of any type print
_FEWEST_DATES = 10  # different ones, which are not sorted by chance

_PLACES = 3  # stretches of the data in which neighbouring rows are compared
_PAIRS = 10  # of neighbouring rows in each
_FEWEST_VALUES = 7  # different ones among those, which are too many for a coincidence
_MOST_CORRELATIONS = 2**13

_FEWEST_COPIED = 8  # rows that occur several times
_COPIED_SHARE = 0.2  # of a class's different rows
_REPEATED_SHARE = 0.8  # of them, from which the size of the class does not matter
_OVER_NATURAL = 8  # times the share of repeats in the class that has the fewest
_LARGE = 0.9  # of the largest class's size
_ROUND_PARTS = 20  # an oversampler raises a class to a whole number of twentieths of the largest

_TESTED_ROWS = 8  # of which half must lie between two others
_CONTROL_ROWS = 16  # of another class, of which none may
_MOST_CLASSES = 10  # that are searched for such rows
_NEAR = 8
_NEIGHBOURS = 512
_COLLINEAR = 1 - 1e-9  # a cosine
_SLIGHT = 0.05  # of the largest step in any column
_GRID_STEPS = 24


def kinship_of(
    params: Mapping[str, Any], X: Any, y: Any, labels: np.ndarray | None, n_rows: int
) -> Kinship:
    """Tell what ties rows to each other, so that a split can keep them on one side.

    `labels` are a classifier's, as positions in its classes.
    """
    if n_rows < _FEWEST_ROWS:
        return Kinship()
    if not is_skipped(params, "time_order") and (direction := _time_order(X, y, n_rows)):
        return Kinship(time=direction * np.arange(n_rows))
    has_classes = labels is not None and labels.ndim == 1 and labels.min() < labels.max()
    # A dataset would have to be read whole, and may augment its items.
    if labels is None or not has_classes or is_dataset(unwrapped(X)):
        return Kinship()
    if is_skipped(params, "oversampling"):
        return Kinship()
    is_interpolated = False
    with ignoring_faults():  # as for rows of unequal length
        room = min(_MOST_ROWS, BUDGET // sample(X, np.arange(1)).size)
        if room >= _FEWEST_ROWS and _has_copied_class(X, labels, room):
            keys = [_keys(X, labels, rows) for rows in cut(np.arange(n_rows), room)]
            return Kinship(copies=np.unique(np.concatenate(keys), return_inverse=True)[1])
        is_interpolated = room >= _FEWEST_ROWS and _has_interpolated_class(X, labels, room)
    if is_interpolated:
        refuse(
            params,
            "oversampling",
            "Rows of one class lie on lines between others, as SMOTE's do. Held-out rows would "
            "have near copies in training, and their scores would be far too good. Use "
            "class_weight='balanced' in place of the oversampler, or give a net an X_val that was "
            "set aside before it.",
        )
    return Kinship()


# Time order


def _time_order(X: Any, y: Any, n_rows: int) -> int:
    """Return 1 if the rows run from old to new, -1 if from new to old, and else 0."""
    # Reading a dataset may draw random numbers.
    with ignoring_faults(), preserved_generators(torch.device("cpu")):
        return _sorted_dates(X, y, n_rows) or int(_neighbours_overlap(X, y, n_rows))
    return 0


def _sorted_dates(X: Any, y: Any, n_rows: int) -> int:
    columns: list[Any] = []

    def add_columns(field: Any) -> None:
        if hasattr(field, "iloc"):  # pandas
            columns.append(field.index)
            if field.ndim == 2:
                kinds = enumerate(field.dtypes)
                columns.extend(field.iloc[:, place] for place, x in kinds if x.kind in "MO")
        elif hasattr(field, "get_columns"):  # polars
            columns.extend(x for x in field.get_columns() if not x.dtype.is_numeric())
        elif hasattr(field, "itercolumns"):  # Arrow
            columns.extend(field.itercolumns())

    map_fields(add_columns, unwrapped(X))
    map_fields(add_columns, unwrapped(y))
    rows = np.linspace(0, n_rows - 1, _FEWEST_ROWS, dtype=int)
    for column in columns:
        values = column.take(rows) if hasattr(column, "take") else column[rows]
        values = values.to_pylist() if hasattr(values, "to_pylist") else values.to_list()
        dates = [text for text in map(str, values) if _DATE.match(text)]
        if len(set(dates)) >= _FEWEST_DATES and dates == sorted(dates):
            return 1
        if len(set(dates)) >= _FEWEST_DATES and dates == sorted(dates, reverse=True):
            return -1
    return 0


def _neighbours_overlap(X: Any, y: Any, n_rows: int) -> bool:
    """Look for a column that repeats another column of the row before, in whatever scale."""
    if sample(X, np.arange(1)).size * _FEWEST_ROWS > BUDGET:
        return False
    firsts = np.linspace(0, n_rows - 2, _PLACES * _PAIRS, dtype=int)
    rows = np.concatenate([firsts, firsts + 1])
    table = sample(X, rows) if y is None else np.hstack([sample(X, rows), sample(y, rows)])
    table = table.reshape(2, _PLACES, _PAIRS, -1)
    table -= table.mean(2, keepdims=True)
    table /= np.sqrt(np.square(table).sum(2, keepdims=True))
    width = table.shape[-1]
    probes = np.linspace(0, width - 1, min(width, max(8, _MOST_CORRELATIONS // width)), dtype=int)
    before = table[0]
    after = table[1][..., probes]
    repeats_a_column = (after.swapaxes(1, 2) @ before > 1 - 1e-10).any(2)
    # A counter, or a constant of a group, also follows itself.
    follows_itself = (after * before[..., probes]).sum(1) >= 1 - 1e-7
    for place, column in np.argwhere(repeats_a_column & ~follows_itself):
        if len(np.unique(after[place, :, column])) >= _FEWEST_VALUES:
            return True
    return False


# Oversampling


def _keys(X: Any, labels: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return a number for each row that is equal only for copies."""
    table = sample(X, rows)
    factors = np.sqrt(np.arange(table.shape[1]) + np.pi)  # no two sums of these coincide
    finite = np.where(np.isfinite(table), table, 0)
    return np.einsum("ij,j->i", finite, factors) + np.e * labels[rows]


def _has_copied_class(X: Any, labels: np.ndarray, room: int) -> bool:
    """Tell whether one class has many identical rows, and another has next to none."""
    rows = np.arange(len(labels))
    if len(rows) > room:  # evenly spaced rows would step over copies that stand side by side
        rows = np.sort(np.random.default_rng(0).choice(rows, room, replace=False))
    sizes = np.bincount(labels)
    _, first, counts = np.unique(_keys(X, labels, rows), return_index=True, return_counts=True)
    n_distinct = np.bincount(labels[rows][first], minlength=len(sizes))
    n_copied = np.bincount(labels[rows][first], counts > 1, len(sizes))
    repeat_share = 1 - n_distinct / np.bincount(labels[rows], minlength=len(sizes))

    is_large = sizes >= _LARGE * sizes.max()
    part = sizes.max() / _ROUND_PARTS
    is_raised = is_large | (abs(sizes - part * (sizes / part).round()) <= 1)
    sampled_share = len(rows) / len(labels)
    least_share = max(_COPIED_SHARE * sampled_share, _OVER_NATURAL * repeat_share[is_large].min())
    is_copied = n_copied >= np.maximum(_FEWEST_COPIED, least_share * n_distinct)
    is_repeated = n_copied >= _REPEATED_SHARE * sampled_share * n_distinct  # by a whole factor
    return bool((is_copied & (is_raised | is_repeated)).any())


def _has_interpolated_class(X: Any, labels: np.ndarray, room: int) -> bool:
    """Look for rows between two others of their class, as SMOTE and ADASYN make them."""
    sizes = np.bincount(labels)
    largest = np.flatnonzero(sizes == sizes.max())
    if (labels[-_TESTED_ROWS:] == labels[-1]).all():  # where oversamplers put their rows
        suspects = labels[-1:]
        fewest_columns = 2
    elif len(largest) > 1 and np.count_nonzero(np.diff(labels)) > _FEWEST_ROWS:
        # After a shuffle, the sign is a class that has been raised to just the size of the largest.
        suspects = largest[:_MOST_CLASSES]
        fewest_columns = 3  # in a plane, chance alone puts a row between two others now and then
    else:
        return False

    def are_between(label: int, *, at_end: bool) -> Iterator[bool]:
        rows = np.flatnonzero(labels == label)
        spread = np.unique(np.linspace(0, len(rows) - 1, _CONTROL_ROWS, dtype=int))
        tested = rows[-_TESTED_ROWS:] if at_end else rows[spread]
        table = sample(X, np.concatenate([tested, np.setdiff1d(rows, tested)[:room]]))
        table = table[:, np.isfinite(table).all(0)]
        table /= table.std(0) + 1e-30
        others = table[len(tested) :]
        return (_lies_between(row, others, fewest_columns) for row in table[: len(tested)])

    def is_interpolated(label: int) -> bool:
        misses = (hit for hit in are_between(label, at_end=True) if not hit)
        return len(list(itertools.islice(misses, _TESTED_ROWS // 2))) < _TESTED_ROWS // 2

    if not any(map(is_interpolated, suspects)):
        return False
    # Derived columns put the rows of all classes on lines. An oversampler leaves one class alone.
    controls = np.flatnonzero(sizes >= _LARGE * sizes.max())[:_MOST_CLASSES]
    controls = controls if len(controls) > 1 else np.flatnonzero(sizes > 2 * _CONTROL_ROWS)
    return any(not any(are_between(label, at_end=False)) for label in controls[:_MOST_CLASSES])


def _lies_between(row: np.ndarray, others: np.ndarray, fewest_columns: int) -> bool:
    """Tell whether two near ones of `others` lie in opposite directions from `row`."""
    steps = others - row
    lengths = np.sqrt(np.einsum("ij,ij->i", steps, steps))
    nearest = np.argsort(lengths)[:_NEIGHBOURS]
    # Steps along a single column are always on a line, also with a slight drift in a row counter.
    sizes = abs(steps[nearest])
    n_moved = (sizes > _SLIGHT * sizes.max(1, keepdims=True, initial=0)).sum(1)
    nearest = nearest[n_moved >= fewest_columns]
    lengths = lengths[nearest]
    directions = steps[nearest] / lengths[:, None]
    cosines = directions[:_NEAR] @ directions.T
    near, far = np.nonzero(cosines < -_COLLINEAR)
    if not len(near) or np.median(abs(cosines)) > _COLLINEAR:  # or most rows lie on a line
        return False
    # On a grid, such as whole numbers, the two distances are in a simple ratio.
    shares = lengths[near] / (lengths[near] + lengths[far])
    multiples = shares[:, None] * np.arange(1, _GRID_STEPS + 1)
    return bool((abs(multiples - multiples.round()).min(1) > 1e-4).any())
