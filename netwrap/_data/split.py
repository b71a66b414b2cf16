"""Holding out rows for validation.

A *unit* is what must stay on one side of a split: a group, a row with its copies, or else a row.
"""

import contextlib
import copy
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import scipy.sparse as sp

from netwrap._data.arguments import checked_groups
from netwrap._data.batch import DEFAULT_BATCH_SIZE
from netwrap._data.batches import cut
from netwrap._data.columns import on_host, to_numpy
from netwrap._data.inputs import Items, Stream
from netwrap._data.rows import select_fields
from netwrap._data.source import Source
from netwrap._utils.types import UserData

# Rows in time order
_LATEST = 0.2  # the share of them that must hold every common class
_COMMON = 5  # rows that such a class would have among those, if it were spread evenly

# A random split is left as it is if each class has this part of its due among the held-out units.
_ENOUGH_ROWS = 0.75
_ENOUGH_GROUPS = 0.5  # groups are coarse
_ROUNDING = 1e-9  # so that a product such as 0.29 * 100 counts as 29

# Many rare classes or labels would swell the validation part, so it may gain only so many units.
_ADDED_FOR_CLASSES = 3  # or a tenth of its size, if that is more
_ADDED_FOR_LABELS = 10  # or half of its size


class Split(NamedTuple):
    """Positions of rows."""

    train: np.ndarray
    valid: np.ndarray


class Splitter(Protocol):
    """One of scikit-learn's cross-validators."""

    def split(
        self, X: np.ndarray, y: UserData, groups: np.ndarray | None, /
    ) -> Iterable[tuple[np.ndarray, np.ndarray]]: ...


@dataclass(frozen=True)
class RowDependence:
    """What ties rows to each other, so that a random split would leak."""

    time: np.ndarray | None = None  # for each row, a number that grows from old to new
    copies: np.ndarray | None = None  # for each row, a number that it shares with its copies


class _Candidates(NamedTuple):
    """The rows that may be held out, which are those with weight."""

    rows: np.ndarray
    units: np.ndarray  # of each of `rows`, numbered from 0
    labels: np.ndarray  # the class of each of `rows`; all 0 where there are no classes


def hold_out(
    source: Source,
    how: float | Splitter,
    strata: np.ndarray | None,
    groups: UserData,
    rng: np.random.Generator,
    dependence: RowDependence | None = None,
) -> tuple[Source, Source]:
    """Split into training and validation rows, by a fraction or a scikit-learn splitter.

    `strata` are each row's class, or a matrix that marks its labels.
    """
    if source.inputs.reader.rows_are_nodes:
        raise ValueError(
            "The nodes of graphs cannot be split for validation. Pass X_val: other graphs, or the "
            "same graph with a y_val in which other nodes have labels."
        )
    if isinstance(source.inputs, Stream):
        raise ValueError("A stream or DataLoader cannot be split for validation. Pass X_val.")
    n_rows = len(source.inputs)
    if groups is not None:
        groups = checked_groups(groups, n_rows)
    if dependence is None:
        dependence = RowDependence()
    classes = strata if strata is not None and strata.ndim == 1 else None
    candidates = _find_candidates(source, classes, dependence.copies if groups is None else groups)
    rows = candidates.rows

    if hasattr(how, "split"):
        y = on_host(source.raw_y) if classes is None else classes
        train, valid = _split_among(how, rows, n_rows, y, groups)
        train = train[np.isin(train, source.rows())]
        valid = valid[np.isin(valid, rows)]
        train, valid = _train_on_every_class(Split(train, valid), candidates)
    elif dependence.time is not None:
        valid = rows[time_ranks(dependence.time[rows], candidates.labels) >= 1 - how]
        train = np.setdiff1d(source.rows(), valid, assume_unique=True)
        train, valid = _train_on_every_class(Split(train, valid), candidates)
    else:
        valid = _pick_at_random(candidates, how, strata, rng, has_groups=groups is not None)
        train = np.setdiff1d(source.rows(), valid, assume_unique=True)

    if not len(train) or not len(valid):
        raise ValueError(
            f"Too few rows to hold some out for validation (n_samples={n_rows}, {len(rows)} with "
            "weight) and still train on every class. Pass X_val, or set valid_split=None and drop "
            "what needs validation."
        )
    return source.subset(train, grows=True), source.subset(valid)


def _find_candidates(
    source: Source, classes: np.ndarray | None, unit_ids: np.ndarray | None
) -> _Candidates:
    rows = _rows_with_weight(source)
    labels = np.zeros(len(rows), int) if classes is None else classes[rows]
    if unit_ids is None:
        units = np.arange(len(rows))
    else:
        _, units = np.unique(unit_ids[rows], return_inverse=True)
    return _Candidates(rows, units, labels)


def _rows_with_weight(source: Source) -> np.ndarray:
    """Class weights do not count here, as scorers see the rows of every class."""
    inputs = source.inputs
    rows = source.rows()
    if isinstance(inputs, Items) and inputs.has_weights:
        weights = [to_numpy(inputs.take(part).weight) for part in cut(rows, DEFAULT_BATCH_SIZE)]
        rows = rows[np.concatenate(weights) > 0]
    if source.sample_weight is not None:
        rows = rows[source.sample_weight[rows] > 0]
    return rows


def _train_on_every_class(split: Split, candidates: _Candidates) -> Split:
    """Give training the first units of each class that a split has left it none of."""
    train, valid = split
    rows, units, labels = candidates
    is_trained = np.isin(rows, train)
    if not is_trained.any():
        return Split(train[:0], valid)
    for label in np.setdiff1d(labels, labels[is_trained]):
        units_of_class = np.unique(units[labels == label])
        n_moved = max(1, int(is_trained.mean() * len(units_of_class)))
        moved = rows[np.isin(units, units_of_class[:n_moved])]
        train = np.union1d(train, moved)
        valid = valid[~np.isin(valid, moved)]
    return Split(train, valid)


# By time


def time_ranks(time: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Place each row between 0, the oldest, and 1, the latest.

    Where the classes follow each other, as in recordings of one activity each, the latest rows
    would lack some. Then each row is placed within its class.
    """
    ranks = _relative_ranks(time)
    sizes = np.bincount(labels)
    n_among_latest = np.bincount(labels[ranks > 1 - _LATEST], minlength=len(sizes))
    is_common = _LATEST * sizes >= _COMMON
    if (is_common & (n_among_latest == 0)).any():
        for label in np.flatnonzero(sizes):
            ranks[labels == label] = _relative_ranks(time[labels == label])
    return ranks


def _relative_ranks(values: np.ndarray) -> np.ndarray:
    return (values.argsort().argsort() + 0.5) / len(values)


# By a splitter


def _split_among(
    splitter: Splitter, rows: np.ndarray, n_rows: int, y: UserData, groups: np.ndarray | None
) -> Split:
    """Ask a splitter; again among the `rows` that have weight, if one side has none of them."""
    split = _widest_split(splitter, n_rows, y, groups)
    if len(rows) == n_rows or all(np.isin(side, rows).any() for side in split):
        return split
    # A splitter that is bound to the positions in X fails here, or repeats itself.
    with contextlib.suppress(ValueError, IndexError):
        y = select_fields(y, rows)
        groups = select_fields(groups, rows)
        among = _widest_split(splitter, len(rows), y, groups)
        if not np.array_equal(among.valid, split.valid):
            return Split(rows[among.train], rows[among.valid])
    return split


def _widest_split(splitter: Splitter, n_rows: int, y: UserData, groups: np.ndarray | None) -> Split:
    """Return the first split that uses the most rows, as a TimeSeriesSplit's last one does."""
    widest = Split(np.empty(0, int), np.empty(0, int))
    n_used = 0
    splitter = copy.deepcopy(splitter)  # splitting may advance its generator
    for train, valid in splitter.split(np.empty((n_rows, 0)), y, groups):
        if len(train) + len(valid) > n_used:
            widest = Split(np.asarray(train), np.asarray(valid))
            n_used = len(train) + len(valid)
        if n_used >= n_rows:
            break
    return widest


# At random


def _pick_at_random(
    candidates: _Candidates,
    fraction: float,
    strata: np.ndarray | None,
    rng: np.random.Generator,
    *,
    has_groups: bool,
) -> np.ndarray:
    """Return the rows to hold out, with each class or label on both sides where it can be."""
    rows, units, labels = candidates
    unit_labels = np.zeros(units.max(initial=-1) + 1, int)
    if not has_groups:  # a group may hold several classes
        unit_labels[units] = labels
    is_held = _pick_stratified(unit_labels, fraction, rng)
    if strata is not None:
        if strata.ndim == 1:
            _balance_classes(is_held, units, labels, fraction, rng)
        else:
            _balance_labels(is_held, units, sp.csc_array(strata[rows]), rng)
    return rows[is_held[units]]


def _pick_stratified(labels: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Mark `fraction` of each class's units at random, but never its only one."""
    order = rng.permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    follows_same_class = labels[order[1:]] == labels[order[:-1]]
    spare = order[1:][follows_same_class]  # all but the first of each class
    count = min(max(1, round(fraction * len(labels))), len(spare))
    # As `spare` is sorted by class, evenly spaced picks give each class its share.
    picks = (np.arange(count) + 0.5) * len(spare) / max(count, 1)
    is_held = np.zeros(len(labels), bool)
    is_held[spare[picks.astype(int)]] = True
    return is_held


def _balance_classes(
    is_held: np.ndarray,
    units: np.ndarray,
    labels: np.ndarray,
    fraction: float,
    rng: np.random.Generator,
) -> None:
    """Move units if a class is missing in training, or clearly short of its `fraction`.

    `is_held` has an entry for each unit, and is changed in place.
    """
    row_counts = np.bincount(labels)
    n_classes = len(row_counts)
    enough = _ENOUGH_ROWS
    if len(is_held) < len(units):  # a group counts once for each of its classes
        distinct_pairs = np.unique(units * n_classes + labels)
        units, labels = np.divmod(distinct_pairs, n_classes)
        enough = _ENOUGH_GROUPS

    # These count units, by class.
    total = np.bincount(labels)
    n_held = np.bincount(labels, is_held[units])
    n_due = np.floor(fraction * total + _ROUNDING)
    # A rare class is due one unit if it can spare one, and its share of rows rounds up to one.
    is_rare = (n_due == 0) & (total > 1) & (fraction * row_counts >= 0.5)
    if (is_rare & (n_held == 0)).sum() <= max(_ADDED_FOR_CLASSES, is_held.sum() / 10):
        n_due[is_rare] = 1
    is_untrained = (n_held == total) & (total > 0)
    if not (is_untrained | (n_held < enough * n_due)).any():
        return

    def hold(label: np.intp, goal: float) -> None:
        """Hold out units of a class up to `goal`, while each class keeps one in training."""
        for unit in rng.permutation(units[(labels == label) & ~is_held[units]]):
            if n_held[label] >= goal:
                return
            classes = labels[units == unit]
            if (n_held[classes] < total[classes] - 1).all():
                is_held[unit] = True
                n_held[classes] += 1

    def release(label: np.intp, goal: float, fewest: np.ndarray) -> None:
        """Give back units of a class down to `goal`, while each class keeps its `fewest`."""
        for unit in rng.permutation(units[(labels == label) & is_held[units]]):
            if n_held[label] <= goal:
                return
            classes = labels[units == unit]
            if (n_held[classes] > fewest[classes]).all():
                is_held[unit] = False
                n_held[classes] -= 1

    for label in np.flatnonzero(is_untrained):
        release(label, total[label] - 1, fewest=np.zeros_like(n_due))
    for label in np.flatnonzero(n_held < n_due):
        hold(label, n_due[label])
    most = np.ceil(fraction * total)
    for label in np.flatnonzero(n_held > most):
        release(label, most[label], fewest=n_due)


def _balance_labels(
    is_held: np.ndarray, units: np.ndarray, indicators: sp.csc_array, rng: np.random.Generator
) -> None:
    """Move units until each label of a multilabel matrix is on both sides, where it can be.

    `is_held` has an entry for each unit, and is changed in place.
    """
    entries = indicators.tocoo()
    shape = (len(is_held), indicators.shape[1])
    places = (units[entries.row], entries.col)
    labels_by_unit = sp.csr_array((entries.data != 0, places), shape).astype(int)
    units_by_label = labels_by_unit.T.tocsr()

    # These count units, by label.
    total = labels_by_unit.sum(0)
    n_held = is_held.astype(int) @ labels_by_unit
    room = max(_ADDED_FOR_LABELS, is_held.sum() // 2)
    for label in np.argsort(total, kind="stable"):  # the rarest first
        if 0 < n_held[label] < total[label] or not total[label]:
            continue
        if n_held[label]:  # training has none
            unit = rng.permutation(units_by_label[[label]].indices)[0]
            is_held[unit] = False
            n_held[labels_by_unit[[unit]].indices] -= 1
            room += 1
        elif total[label] > 1 and room:  # a label's only unit trains
            for unit in rng.permutation(units_by_label[[label]].indices):
                labels = labels_by_unit[[unit]].indices
                if (total[labels] - n_held[labels] > 1).all():  # each keeps a unit in training
                    is_held[unit] = True
                    n_held[labels] += 1
                    room -= 1
                    break
