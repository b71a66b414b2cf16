"""Giving each row a fold, and putting the folds' predictions back in the order of the rows."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from sklearn.base import is_classifier

from netwrap._checks.leaks import find_row_dependence
from netwrap._data.arguments import as_groups, as_weights
from netwrap._data.inputs import Items, Reader
from netwrap._data.rows import Rows, is_record, same_count
from netwrap._data.split import time_ranks
from netwrap._estimators.base import BaseNet
from netwrap._tasks.classification import SeveralLabels
from netwrap._tasks.general import scan_targets
from netwrap._utils.nested import map_leaves
from netwrap._utils.params import with_prefix
from netwrap._utils.types import Nested, UserData

NO_FOLD = -1  # for rows that all members train on, as in scikit-learn's `PredefinedSplit`


def assign_folds(
    net: BaseNet, data: Mapping[str, UserData], raw_X: UserData, n_folds: int, seed: int
) -> np.ndarray:
    """Return each row's fold, or `NO_FOLD` for a row without which a member would lack a class.

    `data` has the arguments of `fit`. Where its `X` is an encoded table, `raw_X` is the user's.
    """
    n_rows = len(Rows(data["X"]))
    try:
        strata = _strata(net, data["X"], data["y"])
    except ValueError:  # labels per token; or a fault, which `fit` names
        strata = None
    weight = as_weights(data.get("sample_weight"))
    groups = data.get("groups")
    if groups is not None:
        groups = as_groups(groups)
    lengths = [len(each) for each in (strata, weight, groups) if each is not None]
    same_count([n_rows, *lengths], "X, y, sample_weight and groups")

    rows = np.arange(n_rows) if weight is None else np.flatnonzero(weight)  # those that count
    labels = np.zeros(n_rows, int) if strata is None else strata
    if len(np.unique(labels[rows])) == 1 and len(np.unique(labels)) > 1:
        raise ValueError("sample_weight leaves only one class; a classifier needs at least two.")

    time = None
    if groups is None:
        kinship = find_row_dependence(net.get_params(), raw_X, data["y"], strata, n_rows)
        time = kinship.time
        groups = kinship.copies
    # A unit stays within one fold: it is a group, or else a single row.
    units = np.arange(n_rows) if groups is None else np.unique(groups, return_inverse=True)[1]
    n_units = len(np.unique(units[rows]))
    if n_units < n_folds:
        raise ValueError(
            f"Folds need a {'row' if groups is None else 'group'} for each of the {n_folds} "
            f"members, but there are {n_units} (n_samples={n_rows}). Lower n_members."
        )

    fold = np.zeros(n_rows, int)
    if time is not None:  # each fold is one stretch of time
        fold[rows] = (time_ranks(time[rows], labels[rows]) * n_folds).astype(int)
    elif groups is None:  # round robin, as StratifiedKFold would object to small classes
        shuffled = np.random.default_rng(seed).permutation(rows)
        by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
        fold[by_class] = np.arange(len(rows)) % n_folds
    else:
        fold = _group_folds(units, strata, n_folds, seed)

    for label in np.unique(labels[rows]):
        class_rows = rows[labels[rows] == label]
        class_folds = np.unique(fold[class_rows])
        if len(class_folds) == 1 and class_folds[0] != NO_FOLD:  # its member would lack the class
            fold[units == units[class_rows[0]]] = NO_FOLD
    return fold


def _group_folds(
    groups: np.ndarray, strata: np.ndarray | None, n_folds: int, seed: int
) -> np.ndarray:
    from sklearn.model_selection import GroupKFold, StratifiedGroupKFold  # slow to import

    splitter_type = GroupKFold if strata is None else StratifiedGroupKFold
    splitter = splitter_type(n_folds, shuffle=True, random_state=seed)
    fold = np.zeros(len(groups), int)
    for number, (_, held_out) in enumerate(splitter.split(groups, strata, groups)):
        fold[held_out] = number
    return fold


def _strata(net: BaseNet, X: UserData, y: UserData) -> np.ndarray | None:
    """Return the position of each row's class, if `net` classifies and each row has one."""
    if not is_classifier(net):
        return None
    config = net._configure()
    task = net._new_task(config.params)
    try:
        if y is None:  # a dataset may yield the targets
            reader = Reader(torch.float32, True, with_prefix(config.params, "loader"))
            inputs = reader.read(Rows(X).data)
            if isinstance(inputs, Items):
                y = scan_targets(inputs, task, config.batch_size, None)[0]
        if y is None:
            return None
        y = task.read(y)
        task.learn(y, None)
    except SeveralLabels:
        return None
    if config.params.get("classes") is not None:
        task.accept_codes(y)
    strata = task.strata(task.encode(y))
    if strata is None or strata.ndim != 1:
        return None
    return strata


def in_row_order(predictions: Sequence[Nested], fold: np.ndarray) -> Nested:
    """Join the predictions for fold 0, 1 and so on. Rows of no fold get NaN."""

    def join(*parts: Nested) -> np.ndarray | None:
        if parts[0] is None:
            return None
        # Rows of unequal length come as a list.
        arrays = [np.fromiter(part, object) if isinstance(part, list) else part for part in parts]
        dtype = np.result_type(arrays[0], np.float32)  # one that can hold NaN
        joined = np.full((len(fold), *arrays[0].shape[1:]), np.nan, dtype)
        for number, array in enumerate(arrays):
            joined[fold == number] = array
        return joined

    return map_leaves(join, *predictions, is_leaf=lambda node: not is_record(node))
