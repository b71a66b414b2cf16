"""Holding out rows for validation."""

import copy
from typing import Any

import numpy as np

from netwrap._data.inputs import Stream
from netwrap._data.source import Source


def hold_out(
    source: Source, how: Any, strata: np.ndarray | None, groups: Any, rng: np.random.Generator
) -> tuple[Source, Source]:
    """Split into training and validation rows, by a fraction or a scikit-learn splitter."""
    if isinstance(source.inputs, Stream):
        raise ValueError("A stream or DataLoader cannot be split for validation. Pass X_val.")
    n_rows = len(source.inputs)
    if groups is not None and len(groups) != n_rows:
        raise ValueError(f"groups has {len(groups)} entries for {n_rows} rows.")
    if hasattr(how, "split"):
        y = source.raw_y if strata is None else strata
        splits = copy.deepcopy(how).split(np.empty((n_rows, 0)), y, groups)
        train = valid = np.empty(0, int)
        for split in splits:  # a TimeSeriesSplit uses all rows only in its last split
            train, valid = max((train, valid), split, key=lambda pair: sum(map(len, pair)))
            if len(train) + len(valid) >= n_rows:
                break
    else:
        if groups is None:
            held = _pick(np.zeros(n_rows, int) if strata is None else strata, how, rng)
        else:
            names, group_of_row = np.unique(np.asarray(groups), return_inverse=True)
            held = _pick(np.zeros(len(names), int), how, rng)[group_of_row]
        train, valid = np.flatnonzero(~held), np.flatnonzero(held)
    if not len(train) or not len(valid):
        raise ValueError(
            f"Too few rows to hold some out for validation (n_samples={n_rows}). Pass X_val, or "
            "set valid_split=None and drop what needs validation."
        )
    return source.subset(np.asarray(train), grows=True), source.subset(np.asarray(valid))


def _pick(strata: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Mark `fraction` of each stratum at random, but never a stratum's only row."""
    order = rng.permutation(len(strata))
    order = order[np.argsort(strata[order], kind="stable")]
    spare = order[1:][strata[order[1:]] == strata[order[:-1]]]
    count = min(max(1, round(fraction * len(strata))), len(spare))
    held = np.zeros(len(strata), bool)
    held[spare[((np.arange(count) + 0.5) * len(spare) / max(count, 1)).astype(int)]] = True
    return held
