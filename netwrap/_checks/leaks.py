"""Finding data whose randomly held-out rows would be near copies of training rows.

Each test reads a bounded sample, and looks for what ordinary tables do not have by chance.
"""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from netwrap._checks.catalog import is_skipped, refuse
from netwrap._checks.samples import SAMPLE_BUDGET, row_width, sample
from netwrap._data.batches import cut
from netwrap._data.rows import is_dataset, map_fields, unwrapped
from netwrap._data.split import RowDependence
from netwrap._data.tables.dates import CLOCK, formats_that_read, read_dates
from netwrap._data.tables.disguised import means_missing
from netwrap._model.seeds import preserved_generators
from netwrap._model.snapshot import ignoring_errors
from netwrap._utils.types import Params, UserData

_FEWEST_ROWS = 40  # among fewer, any pattern may be chance
_MOST_ROWS = 4096  # in a sample

# Sorted dates. Those of any type print as 2024-01-31, 2024-01 or 2024Q1.
_DATE = re.compile(r"(1[5-9]|20)\d\d(-[01]\d(-[0-3]\d(\b|T)|$)|Q[1-4]$)")
_FEWEST_DATES = 10  # different ones, which are not sorted by chance

# Windows of a series, in which a column repeats another of the row before
_STRETCHES = 3  # of the data, in which neighbouring rows are compared
_PAIRS = 10  # of neighbouring rows in each
_FEWEST_VALUES = 7  # different ones among those, which are too many for a coincidence
_MOST_CORRELATIONS = 2**13  # in a stretch; of a wide table, only some columns are tested
_FEWEST_COLUMNS = 8  # that are tested in any case
_REPEATS = 1 - 1e-10  # the correlation of a column with its copy
_FOLLOWS = 1 - 1e-7  # that of a column with itself in the row before, if it only counts up

# Copied rows
_FEWEST_COPIED = 8  # rows that occur several times
_COPIED_SHARE = 0.2  # of a class's different rows
_REPEATED_SHARE = 0.8  # of them, from which the size of the class does not matter
_OVER_NATURAL = 8  # times the share of repeats in the class that has the fewest
_LARGE = 0.9  # of the largest class's size
_ROUND_PARTS = 20  # an oversampler raises a class to a whole number of twentieths of the largest

# Interpolated rows
_TESTED_ROWS = 8  # of which more than half must lie between two others
_CONTROL_ROWS = 16  # of another class, of which none may
_MOST_CLASSES = 10  # that are searched for such rows
_NEAR = 8  # neighbours of a row, among which one end of its line is sought
_NEIGHBOURS = 512  # among which the other end is
_COLLINEAR = 1 - 1e-9  # a cosine
_SLIGHT = 0.05  # of the largest step in any column
_GRID_STEPS = 24  # the largest denominator of a simple ratio
_OFF_GRID = 1e-4  # more than rounding
_TINY = 1e-30  # keeps a constant column from being divided by 0


def find_row_dependence(
    params: Params, X: UserData, y: UserData, labels: np.ndarray | None, n_rows: int
) -> RowDependence:
    """Tell what ties rows to each other, so that a split can keep them on one side.

    `labels` are a classifier's, as positions in its classes.
    """
    if n_rows < _FEWEST_ROWS:
        return RowDependence()
    if not is_skipped(params, "time_order") and (direction := _time_order(X, y, n_rows)):
        return RowDependence(time=direction * np.arange(n_rows))
    if labels is None or labels.ndim != 1 or labels.min() == labels.max():
        return RowDependence()
    # A dataset would have to be read whole, and may augment its items.
    if is_dataset(unwrapped(X)) or is_skipped(params, "oversampling"):
        return RowDependence()

    is_interpolated = False
    with ignoring_errors():  # as for rows of unequal length
        most_rows = min(_MOST_ROWS, SAMPLE_BUDGET // row_width(X))
        if most_rows < _FEWEST_ROWS:
            return RowDependence()
        if _has_copied_class(X, labels, most_rows):
            keys = [_row_keys(X, labels, rows) for rows in cut(np.arange(n_rows), most_rows)]
            _, copies = np.unique(np.concatenate(keys), return_inverse=True)
            return RowDependence(copies=copies)
        is_interpolated = _has_interpolated_class(X, labels, most_rows)
    if is_interpolated:
        refuse(
            params,
            "oversampling",
            "Rows of one class lie on lines between others, as SMOTE's do. Held-out rows would "
            "have near copies in training, and their scores would be far too good. Use "
            "class_weight='balanced' in place of the oversampler, or give a net an X_val that was "
            "set aside before it.",
        )
    return RowDependence()


# Time order


def _time_order(X: UserData, y: UserData, n_rows: int) -> int:
    """Return 1 if the rows run from old to new, -1 if from new to old, and else 0."""
    # Reading a dataset may draw random numbers.
    with ignoring_errors(), preserved_generators(torch.device("cpu")):
        if direction := _order_of_dates(X, y, n_rows):
            return direction
        if _neighbours_overlap(X, y, n_rows):
            return 1
    return 0


def _order_of_dates(X: UserData, y: UserData, n_rows: int) -> int:
    """Return the `_time_order` of the first column that holds sorted dates."""
    rows = np.linspace(0, n_rows - 1, _FEWEST_ROWS, dtype=int)
    for column in _possible_dates(X) + _possible_dates(y):
        taken = column.take(rows) if hasattr(column, "take") else column[rows]
        values = taken.to_pylist() if hasattr(taken, "to_pylist") else taken.to_list()
        for dates in _readings_as_dates(list(map(str, values))):
            if len(set(dates)) < _FEWEST_DATES:
                continue
            if dates == sorted(dates):
                return 1
            if dates == sorted(dates, reverse=True):
                return -1
    return 0


def _readings_as_dates(texts: list[str]) -> Iterator[list[Any]]:
    """Yield keys that sort as the dates do, for each way to read `texts` as dates."""
    yield [text for text in texts if _DATE.match(text)]
    present = [text for text in texts if not means_missing(text)]
    if present and any(map(str.isdigit, present[0])):
        for form in formats_that_read(present):
            if form != CLOCK:
                yield read_dates("", present, form)[1].tolist()


def _possible_dates(data: UserData) -> list[UserData]:
    """List the columns and indices, of the frames in `data`, whose type allows dates."""
    columns = []

    def add_columns(field: UserData) -> None:
        if hasattr(field, "iloc"):  # pandas
            columns.append(field.index)
            if field.ndim == 2:
                for position, dtype in enumerate(field.dtypes):
                    if dtype.kind in "MO":
                        columns.append(field.iloc[:, position])
        elif hasattr(field, "get_columns"):  # polars
            columns.extend(x for x in field.get_columns() if not x.dtype.is_numeric())
        elif hasattr(field, "itercolumns"):  # Arrow
            columns.extend(field.itercolumns())

    map_fields(add_columns, unwrapped(data))
    return columns


def _neighbours_overlap(X: UserData, y: UserData, n_rows: int) -> bool:
    """Look for a column that repeats another column of the row before, in whatever scale."""
    if row_width(X) * _FEWEST_ROWS > SAMPLE_BUDGET:
        return False
    firsts = np.linspace(0, n_rows - 2, _STRETCHES * _PAIRS, dtype=int)
    rows = np.concatenate([firsts, firsts + 1])
    table = sample(X, rows)
    if y is not None:
        table = np.hstack([table, sample(y, rows)])

    # Standardized over the pairs of a stretch, two columns have their correlation as dot product.
    table = table.reshape(2, _STRETCHES, _PAIRS, -1)
    table -= table.mean(2, keepdims=True)
    table /= np.sqrt(np.square(table).sum(2, keepdims=True))
    width = table.shape[-1]
    n_tested = min(width, max(_FEWEST_COLUMNS, _MOST_CORRELATIONS // width))
    tested = np.linspace(0, width - 1, n_tested, dtype=int)
    before = table[0]  # (stretches, pairs, columns)
    after = table[1][..., tested]  # (stretches, pairs, tested columns)
    correlations = after.swapaxes(1, 2) @ before  # (stretches, tested columns, columns)
    repeats_a_column = (correlations > _REPEATS).any(2)
    # A counter, or a constant of a group, also follows itself.
    follows_itself = (after * before[..., tested]).sum(1) >= _FOLLOWS
    for stretch, column in np.argwhere(repeats_a_column & ~follows_itself):
        if len(np.unique(after[stretch, :, column])) >= _FEWEST_VALUES:
            return True
    return False


# Oversampling by copies


def _row_keys(X: UserData, labels: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return a number for each row that is equal only for copies."""
    table = sample(X, rows)
    factors = np.sqrt(np.arange(table.shape[1]) + np.pi)  # no two sums of these coincide
    finite = np.where(np.isfinite(table), table, 0)
    return np.einsum("ij,j->i", finite, factors) + np.e * labels[rows]


def _has_copied_class(X: UserData, labels: np.ndarray, most_rows: int) -> bool:
    """Tell whether one class has many identical rows, and another has next to none."""
    rows = np.arange(len(labels))
    if len(rows) > most_rows:  # evenly spaced rows would step over copies that stand side by side
        rows = np.sort(np.random.default_rng(0).choice(rows, most_rows, replace=False))
    sampled_share = len(rows) / len(labels)
    _, firsts, counts = np.unique(_row_keys(X, labels, rows), return_index=True, return_counts=True)
    distinct_labels = labels[rows][firsts]

    # From here on, arrays have an entry for each class.
    sizes = np.bincount(labels)
    n_sampled = np.bincount(labels[rows], minlength=len(sizes))
    n_distinct = np.bincount(distinct_labels, minlength=len(sizes))
    n_copied = np.bincount(distinct_labels, weights=counts > 1, minlength=len(sizes))
    repeat_share = 1 - n_distinct / n_sampled

    is_large = sizes >= _LARGE * sizes.max()
    part = sizes.max() / _ROUND_PARTS
    has_round_size = abs(sizes - part * (sizes / part).round()) <= 1
    natural_share = repeat_share[is_large].min()
    least_share = max(_COPIED_SHARE * sampled_share, _OVER_NATURAL * natural_share)
    is_copied = n_copied >= np.maximum(_FEWEST_COPIED, least_share * n_distinct)
    is_repeated = n_copied >= _REPEATED_SHARE * sampled_share * n_distinct  # by a whole factor
    return bool((is_copied & (is_large | has_round_size | is_repeated)).any())


# Oversampling by interpolation


def _has_interpolated_class(X: UserData, labels: np.ndarray, most_rows: int) -> bool:
    """Look for rows between two others of their class, as SMOTE and ADASYN make them."""
    sizes = np.bincount(labels)
    largest = np.flatnonzero(sizes == sizes.max())
    ends_in_one_class = (labels[-_TESTED_ROWS:] == labels[-1]).all()
    if ends_in_one_class:  # that is where oversamplers put their rows
        suspects = labels[-1:]
        fewest_columns = 2
    elif len(largest) > 1 and np.count_nonzero(np.diff(labels)) > _FEWEST_ROWS:
        # After a shuffle, the sign is a class that has been raised to just the size of the largest.
        suspects = largest[:_MOST_CLASSES]
        fewest_columns = 3  # in a plane, chance alone puts a row between two others now and then
    else:
        return False

    def lie_between(tested: np.ndarray, rows: np.ndarray) -> Iterator[bool]:
        """Tell for each of the `tested` rows whether it lies between two others of `rows`."""
        table = sample(X, np.concatenate([tested, np.setdiff1d(rows, tested)[:most_rows]]))
        table = table[:, np.isfinite(table).all(0)]
        table /= table.std(0) + _TINY
        others = table[len(tested) :]
        for row in table[: len(tested)]:
            yield _lies_between(row, others, fewest_columns)

    def is_interpolated(label: int) -> bool:
        rows = np.flatnonzero(labels == label)
        n_misses = 0
        for is_between in lie_between(rows[-_TESTED_ROWS:], rows):
            if not is_between:
                n_misses += 1
            if n_misses == _TESTED_ROWS // 2:
                return False
        return True

    def is_natural(label: int) -> bool:
        rows = np.flatnonzero(labels == label)
        spread = np.unique(np.linspace(0, len(rows) - 1, _CONTROL_ROWS, dtype=int))
        return not any(lie_between(rows[spread], rows))

    if not any(map(is_interpolated, suspects)):
        return False
    # Derived columns put the rows of all classes on lines. An oversampler leaves one class alone.
    controls = np.flatnonzero(sizes >= _LARGE * sizes.max())
    if len(controls) < 2:
        controls = np.flatnonzero(sizes > 2 * _CONTROL_ROWS)
    return any(map(is_natural, controls[:_MOST_CLASSES]))


def _lies_between(row: np.ndarray, others: np.ndarray, fewest_columns: int) -> bool:
    """Tell whether two near ones of `others` lie in opposite directions from `row`."""
    steps = others - row
    lengths = np.sqrt(np.einsum("ij,ij->i", steps, steps))
    nearest = np.argsort(lengths)[:_NEIGHBOURS]
    # Steps along a single column are always on a line, also with a slight drift in a row counter.
    sizes = abs(steps[nearest])
    n_moved_columns = (sizes > _SLIGHT * sizes.max(1, keepdims=True, initial=0)).sum(1)
    nearest = nearest[n_moved_columns >= fewest_columns]
    lengths = lengths[nearest]
    directions = steps[nearest] / lengths[:, None]
    cosines = directions[:_NEAR] @ directions.T
    near, far = np.nonzero(cosines < -_COLLINEAR)
    if not len(near):
        return False
    if np.median(abs(cosines)) > _COLLINEAR:  # most rows lie on one line anyway
        return False
    # On a grid, such as whole numbers, the two distances are in a simple ratio.
    shares = lengths[near] / (lengths[near] + lengths[far])
    multiples = shares[:, None] * np.arange(1, _GRID_STEPS + 1)
    distance_from_grid = abs(multiples - multiples.round()).min(1)
    return bool((distance_from_grid > _OFF_GRID).any())
