"""The rows that each member trains on and holds out, and predictions for the held-out ones."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from sklearn.base import is_classifier

from netwrap._data.arguments import as_groups
from netwrap._data.columns import to_numpy
from netwrap._ensembles.ensemble import MAX_MEMBERS
from netwrap._estimators.base import BaseNet
from netwrap._utils.types import UserData


class Split(NamedTuple):
    """The positions of one member's rows."""

    train: np.ndarray
    held_out: np.ndarray


def splits_of_folds(fold: np.ndarray, n_folds: int) -> list[Split]:
    """Let each member hold out the rows of its fold, and train on all others."""
    return [Split(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in range(n_folds)]


def splits_of_cv(
    cv: object, net: BaseNet, data: Mapping[str, UserData], raw_X: UserData
) -> list[Split]:
    """Ask a scikit-learn splitter, or anything else that `check_cv` takes."""
    from sklearn.model_selection import check_cv  # slow to import

    y = to_numpy(data["y"])
    groups = data.get("groups")
    splitter = check_cv(cv, y, classifier=is_classifier(net))
    rows = np.arange(len(y))
    splits = []
    for train, held_out in splitter.split(raw_X if hasattr(raw_X, "shape") else rows, y, groups):
        splits.append(Split(rows[train], rows[held_out]))
        if len(splits) > MAX_MEMBERS:
            raise ValueError(f"cv has more than {MAX_MEMBERS:,} splits, and each is a member.")
    if not splits or not all(len(side) for split in splits for side in split):
        raise ValueError("cv must give splits, each with rows to train on and rows to hold out.")
    if groups is not None:
        _check_groups_stay_apart(splits, as_groups(groups))
    return splits


def _check_groups_stay_apart(splits: list[Split], groups: np.ndarray) -> None:
    if any(np.isin(groups[split.held_out], groups[split.train]).any() for split in splits):
        raise ValueError(
            "cv puts rows of one of the groups on both sides of a split. Use a splitter such as "
            "GroupKFold, or leave out cv or groups."
        )


def out_of_fold(
    predictions: Iterable[np.ndarray], splits: Sequence[Split], n_rows: int
) -> np.ndarray:
    """Average, for each row, the predictions of the members that held it out; NaN if none did."""
    counts = np.zeros((n_rows, 1))
    total = None
    for prediction, split in zip(predictions, splits, strict=True):
        by_row = prediction.reshape(len(prediction), -1)
        if total is None:
            total = np.zeros((n_rows, by_row.shape[1]))
        total[split.held_out] += by_row
        counts[split.held_out] += 1
    assert total is not None
    return total / np.where(counts, counts, np.nan)
