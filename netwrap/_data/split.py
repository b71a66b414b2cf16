"""Holding out rows for validation."""

import contextlib
import copy
from typing import Any

import numpy as np

from netwrap._data.arguments import as_groups
from netwrap._data.batches import cut
from netwrap._data.columns import on_host, to_numpy
from netwrap._data.inputs import Items, Stream
from netwrap._data.rows import select_fields
from netwrap._data.source import Source
from netwrap._utils.errors import warn

Split = tuple[np.ndarray, np.ndarray]


def hold_out(
    source: Source, how: Any, strata: np.ndarray | None, groups: Any, rng: np.random.Generator
) -> tuple[Source, Source]:
    """Split into training and validation rows, by a fraction or a scikit-learn splitter."""
    if isinstance(source.inputs, Stream):
        raise ValueError("A stream or DataLoader cannot be split for validation. Pass X_val.")
    n_rows = len(source.inputs)
    groups = None if groups is None else as_groups(groups)
    if groups is not None and len(groups) != n_rows:
        raise ValueError(f"groups has {len(groups)} entries for {n_rows} rows.")
    rows = _rows_with_weight(source)
    # What stays on one side: a group, or else a row.
    units = (
        np.arange(len(rows)) if groups is None else np.unique(groups[rows], return_inverse=True)[1]
    )
    labels = np.zeros(len(rows), int) if strata is None else strata[rows]
    if not hasattr(how, "split"):
        held = _pick(
            labels if groups is None else np.zeros(units.max(initial=-1) + 1, int), how, rng
        )
        if strata is not None:
            _share_out(held, units, labels, how, rng)
        valid = rows[held[units]]
        train = np.delete(np.arange(n_rows), valid)
    else:
        y = on_host(source.raw_y) if strata is None else strata
        train, valid = _ask(how, n_rows, y, groups)
        if len(rows) < n_rows and not all(np.isin(side, rows).any() for side in (train, valid)):
            y, groups = select_fields(y, rows), select_fields(groups, rows)
            # A splitter that is bound to the positions in X fails here, or repeats itself.
            with contextlib.suppress(ValueError, IndexError):
                among = _ask(how, len(rows), y, groups)
                if not np.array_equal(among[1], valid):
                    train, valid = rows[among[0]], rows[among[1]]
        train, valid = _keep_classes(train, valid[np.isin(valid, rows)], rows, units, labels)
    if not len(train) or not len(valid):
        raise ValueError(
            f"Too few rows to hold some out for validation (n_samples={n_rows}, {len(rows)} with "
            "weight) and still train on every class. Pass X_val, or set valid_split=None and drop "
            "what needs validation."
        )
    return source.subset(train, grows=True), source.subset(valid)


def _rows_with_weight(source: Source) -> np.ndarray:
    """Class weights do not count here, as scorers see the rows of every class."""
    inputs, rows = source.inputs, source.rows()
    if isinstance(inputs, Items) and inputs.has_weights:
        rows = rows[np.concatenate([to_numpy(inputs.take(x).weight) > 0 for x in cut(rows, 128)])]
    return rows if source.sample_weight is None else rows[source.sample_weight[rows] > 0]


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
    if len(lost):
        warn(
            f"valid_split leaves no training row for {len(lost)} of the classes, so some of their "
            "rows are trained on instead. Use a fraction or a stratified splitter, or pass X_val."
        )
    return train, valid
