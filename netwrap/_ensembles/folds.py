"""Giving each row a fold, and putting the folds' predictions back in the order of the rows."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from sklearn.base import is_classifier

from netwrap._checks.leaks import kinship_of
from netwrap._data.arguments import as_groups
from netwrap._data.inputs import Items, Reader
from netwrap._data.rows import Rows, is_record, same_count
from netwrap._data.source import as_weights
from netwrap._data.split import time_ranks
from netwrap._estimators.base import BaseNet
from netwrap._tasks.classification import SeveralLabels
from netwrap._tasks.scanning import scan_targets
from netwrap._utils.nested import map_leaves
from netwrap._utils.params import with_prefix


def assign_folds(
    net: BaseNet, data: Mapping[str, Any], raw_X: Any, count: int, seed: int
) -> np.ndarray:
    """Return each row's fold, or -1 for a row without which a member would lack a class.

    `raw_X` is what the user gave, where `data` holds an encoded table.
    """
    from sklearn.model_selection import GroupKFold, StratifiedGroupKFold  # slow to import

    n_rows, strata = len(Rows(data["X"])), None
    with contextlib.suppress(ValueError):  # labels per token; or a fault, which `fit` names
        strata = _strata(net, data["X"], data["y"])
    weight, groups = as_weights(data.get("sample_weight")), data.get("groups")
    groups = None if groups is None else as_groups(groups)
    given = [len(each) for each in (strata, weight, groups) if each is not None]
    same_count([n_rows, *given], "X, y, sample_weight and groups")
    rows = np.arange(n_rows) if weight is None else np.flatnonzero(weight)
    if strata is not None and len(np.unique(strata[rows])) == 1 < len(np.unique(strata)):
        raise ValueError("sample_weight leaves only one class; a classifier needs at least two.")
    time = None
    if groups is None:
        kinship = kinship_of(net.get_params(), raw_X, data["y"], strata, n_rows)
        time = kinship.time
        groups = kinship.copies
    units = np.arange(n_rows) if groups is None else np.unique(groups, return_inverse=True)[1]
    if (n_units := len(np.unique(units[rows]))) < count:
        raise ValueError(
            f"Folds need a {'row' if groups is None else 'group'} for each of the {count} "
            f"members, but there are {n_units} (n_samples={n_rows}). Lower n_members."
        )
    labels, fold = np.zeros(n_rows, int) if strata is None else strata, np.zeros(n_rows, int)
    if time is not None:  # each fold is one stretch of time
        fold[rows] = (time_ranks(time[rows], labels[rows]) * count).astype(int)
    elif groups is None:  # dealt like cards: StratifiedKFold would object to small classes
        order = np.random.default_rng(seed).permutation(rows)
        fold[order[np.argsort(labels[order], kind="stable")]] = np.arange(len(rows)) % count
    else:
        kind = GroupKFold if strata is None else StratifiedGroupKFold
        splits = kind(count, shuffle=True, random_state=seed).split(units, labels, units)
        for number, (_, held) in enumerate(splits):
            fold[held] = number
    for label in np.unique(labels[rows]):
        own = rows[labels[rows] == label]
        if fold[own].min() == fold[own].max() >= 0:
            fold[units == units[own[0]]] = -1
    return fold


def _strata(net: BaseNet, X: Any, y: Any) -> np.ndarray | None:
    if not is_classifier(net):
        return None
    config = net._configure()
    task, X = net._new_task(config.params), Rows(X).data
    reader = Reader(torch.float32, True, with_prefix(config.params, "loader"))
    try:
        if y is None and isinstance(inputs := reader.read(X), Items):
            y = scan_targets(inputs, task, config.batch_size, None)[0]
        if y is None:
            return None
        task.learn(y := task.read(y), None)
    except SeveralLabels:
        return None
    if config.params.get("classes") is not None:
        task.accept_codes(y)
    strata = task.strata(task.encode(y))
    return strata if strata is not None and strata.ndim == 1 else None


def in_row_order(parts: Sequence[Any], fold: np.ndarray) -> Any:
    """Join the predictions for fold 0, 1 and so on. Rows of no fold get NaN."""

    def join(*same: Any) -> np.ndarray | None:
        if same[0] is None:
            return None
        same = tuple(np.fromiter(x, object) if isinstance(x, list) else x for x in same)
        whole = np.full((len(fold), *same[0].shape[1:]), np.nan, np.result_type(same[0], "f4"))
        for number, part in enumerate(same):
            whole[fold == number] = part
        return whole

    return map_leaves(join, *parts, is_leaf=lambda node: not is_record(node))
