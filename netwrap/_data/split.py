"""Holding out rows for validation."""

import contextlib
import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

from netwrap._data.arguments import as_groups
from netwrap._data.batches import cut
from netwrap._data.columns import on_host, to_numpy
from netwrap._data.inputs import Items, Stream
from netwrap._data.rows import select_fields
from netwrap._data.source import Source

Split = tuple[np.ndarray, np.ndarray]

_LATEST = 0.2  # the share of rows in time order that must hold every common class
_COMMON = 5  # rows that a class would have among those, if it were spread evenly
_MOST_ADDED = 10  # units that a small validation part may gain, for labels that it lacks


@dataclass(frozen=True)
class Kinship:
    """What ties rows to each other, so that a random split would leak."""

    time: np.ndarray | None = None  # for each row, a number that grows from old to new
    copies: np.ndarray | None = None  # for each row, a number that it shares with its copies


def hold_out(
    source: Source,
    how: Any,
    strata: Any,
    groups: Any,
    rng: np.random.Generator,
    kinship: Kinship | None = None,
) -> tuple[Source, Source]:
    """Split into training and validation rows, by a fraction or a scikit-learn splitter.

    `strata` are each row's class, or a matrix that marks its labels.
    """
    if isinstance(source.inputs, Stream):
        raise ValueError("A stream or DataLoader cannot be split for validation. Pass X_val.")
    n_rows = len(source.inputs)
    groups = None if groups is None else as_groups(groups)
    kinship = kinship or Kinship()
    if groups is not None and len(groups) != n_rows:
        raise ValueError(f"groups has {len(groups)} entries for {n_rows} rows.")
    rows = _rows_with_weight(source)
    indicators = None
    if strata is not None and strata.ndim == 2:
        indicators = sp.csc_array(strata[rows])
        strata = None
    labels = np.zeros(len(rows), int) if strata is None else strata[rows]
    # What stays on one side: a group, a row with its copies, or else a row.
    together = kinship.copies if groups is None else groups
    if together is None:
        units = np.arange(len(rows))
    else:
        units = np.unique(together[rows], return_inverse=True)[1]

    if hasattr(how, "split"):
        y = on_host(source.raw_y) if strata is None else strata
        train, valid = _ask_among(how, rows, n_rows, y, groups)
        train = train[np.isin(train, source.rows())]
        train, valid = _keep_classes(train, valid[np.isin(valid, rows)], rows, units, labels)
    elif kinship.time is not None:
        valid = rows[time_ranks(kinship.time[rows], labels) >= 1 - how]
        train = np.setdiff1d(source.rows(), valid, assume_unique=True)
        train, valid = _keep_classes(train, valid, rows, units, labels)
    else:
        unit_labels = np.zeros(units.max(initial=-1) + 1, int)
        if groups is None:  # a group may hold several classes
            unit_labels[units] = labels
        held = _pick(unit_labels, how, rng)
        if strata is not None:
            _share_out(held, units, labels, how, rng)
        if indicators is not None:
            _share_out_labels(held, units, indicators, rng)
        valid = rows[held[units]]
        train = np.setdiff1d(source.rows(), valid, assume_unique=True)
    if not len(train) or not len(valid):
        raise ValueError(
            f"Too few rows to hold some out for validation (n_samples={n_rows}, {len(rows)} with "
            "weight) and still train on every class. Pass X_val, or set valid_split=None and drop "
            "what needs validation."
        )
    return source.subset(train, grows=True), source.subset(valid)


def time_ranks(time: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Place each row between 0, the oldest, and 1, the latest.

    Where the classes follow each other, as in recordings of one activity each, the latest rows
    would lack some. Then each row is placed within its own class.
    """

    def ranks(values: np.ndarray) -> np.ndarray:
        return (values.argsort().argsort() + 0.5) / len(values)

    overall = ranks(time)
    sizes = np.bincount(labels)
    latest = np.bincount(labels[overall > 1 - _LATEST], minlength=len(sizes))
    if not ((latest == 0) & (_LATEST * sizes >= _COMMON)).any():
        return overall
    for label in np.flatnonzero(sizes):
        overall[labels == label] = ranks(time[labels == label])
    return overall


def _rows_with_weight(source: Source) -> np.ndarray:
    """Class weights do not count here, as scorers see the rows of every class."""
    inputs, rows = source.inputs, source.rows()
    if isinstance(inputs, Items) and inputs.has_weights:
        rows = rows[np.concatenate([to_numpy(inputs.take(x).weight) > 0 for x in cut(rows, 128)])]
    return rows if source.sample_weight is None else rows[source.sample_weight[rows] > 0]


def _ask_among(splitter: Any, rows: np.ndarray, n_rows: int, y: Any, groups: Any) -> Split:
    """Ask a splitter; again among the `rows` that have weight, if one side has none of them."""
    train, valid = _ask(splitter, n_rows, y, groups)
    if len(rows) == n_rows or all(np.isin(side, rows).any() for side in (train, valid)):
        return train, valid
    # A splitter that is bound to the positions in X fails here, or repeats itself.
    with contextlib.suppress(ValueError, IndexError):
        among = _ask(splitter, len(rows), select_fields(y, rows), select_fields(groups, rows))
        if not np.array_equal(among[1], valid):
            return rows[among[0]], rows[among[1]]
    return train, valid


def _ask(splitter: Any, n_rows: int, y: Any, groups: Any) -> Split:
    """Return the first split that uses all rows, as a TimeSeriesSplit's last one does."""
    train = valid = np.empty(0, int)
    for split in copy.deepcopy(splitter).split(np.empty((n_rows, 0)), y, groups):
        train, valid = max((train, valid), split, key=lambda pair: sum(map(len, pair)))
        if len(train) + len(valid) >= n_rows:
            break
    return np.asarray(train), np.asarray(valid)


def _pick(strata: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Mark `fraction` of each stratum at random, but never a stratum's only row."""
    order = rng.permutation(len(strata))
    order = order[np.argsort(strata[order], kind="stable")]
    spare = order[1:][strata[order[1:]] == strata[order[:-1]]]
    count = min(max(1, round(fraction * len(strata))), len(spare))
    held = np.zeros(len(strata), bool)
    held[spare[((np.arange(count) + 0.5) * len(spare) / max(count, 1)).astype(int)]] = True
    return held


def _share_out(
    held: np.ndarray, units: np.ndarray, labels: np.ndarray, part: float, rng: np.random.Generator
) -> None:
    """Move units if a class is missing in training, or clearly short of its `part` in `held`."""
    size, enough = np.bincount(labels), 0.75
    if len(held) < len(units):  # a group counts once for each of its classes
        units, labels = np.divmod(np.unique(units * len(size) + labels), len(size))
        enough = 0.5  # groups are coarse
    total, count = np.bincount(labels), np.bincount(labels, held[units])
    least = np.floor(part * total + 1e-9)
    rare = (least == 0) & (total > 1) & (part * size >= 0.5)
    if (rare & (count == 0)).sum() <= max(3, held.sum() / 10):  # many would swell the held part
        least[rare] = 1
    if not ((count < enough * least) | ((count == total) & (total > 0))).any():
        return

    def move(label: np.intp, step: int, goal: float, low: np.ndarray, high: np.ndarray) -> None:
        """Bring a class's count to `goal`, while others' stay between `low` and `high`."""
        for unit in rng.permutation(units[(labels == label) & (held[units] == (step < 0))]):
            if (goal - count[label]) * step <= 0:
                return
            own = labels[units == unit]
            if (count[own] < high[own] if step > 0 else count[own] > low[own]).all():
                held[unit] = step > 0
                count[own] += step

    for label in np.flatnonzero((count == total) & (total > 0)):
        move(label, -1, total[label] - 1, 0 * least, total)
    for label in np.flatnonzero(count < least):
        move(label, 1, least[label], least, total - 1)
    for label in np.flatnonzero(count > np.ceil(part * total)):
        move(label, -1, np.ceil(part * total[label]), least, total)


def _share_out_labels(
    held: np.ndarray, units: np.ndarray, indicators: sp.csc_array, rng: np.random.Generator
) -> None:
    """Move units until each label of a multilabel matrix is on both sides, where it can be."""
    entries = indicators.tocoo()
    shape = (len(held), indicators.shape[1])
    has = sp.csr_array((entries.data != 0, (units[entries.row], entries.col)), shape).astype(int)
    units_by_label = has.T.tocsr()
    total = has.sum(0)
    count = held.astype(int) @ has
    room = max(_MOST_ADDED, held.sum() // 2)  # many rare labels would swell the held part
    for label in np.argsort(total, kind="stable"):
        if 0 < count[label] < total[label] or not total[label]:
            continue
        step = 1 if count[label] == 0 else -1
        if step > 0 and (total[label] < 2 or not room):  # a label's only unit trains
            continue
        for unit in rng.permutation(units_by_label[[label]].indices):
            own = has[[unit]].indices
            if step < 0 or (total[own] - count[own] > 1).all():  # each keeps a unit in training
                held[unit] = step > 0
                count[own] += step
                room -= step
                break


def _keep_classes(
    train: np.ndarray, valid: np.ndarray, rows: np.ndarray, units: np.ndarray, labels: np.ndarray
) -> Split:
    """Give training the first units of each class that a splitter has left it none of."""
    is_trained = np.isin(rows, train)
    if not is_trained.any():
        return train[:0], valid
    lost = np.setdiff1d(labels, labels[is_trained])
    for label in lost:
        own = np.unique(units[labels == label])
        moved = rows[np.isin(units, own[: max(1, int(is_trained.mean() * len(own)))])]
        train, valid = np.union1d(train, moved), valid[~np.isin(valid, moved)]
    return train, valid
