"""Data that scikit-learn's splitting, scorers and `cross_val_predict` cannot take as it is.

That is inputs in several fields, and targets with a label per position, such as a token or a pixel.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from sklearn.base import BaseEstimator, is_classifier
from sklearn.metrics import get_scorer

from netwrap._data.rows import Rows, is_record, splittable
from netwrap._data.sequences import length_of, ragged_rows
from netwrap._estimators.base import BaseNet
from netwrap._tasks.positions import PositionLabels
from netwrap._utils.nested import map_leaves
from netwrap._utils.types import Nested, UserData
from netwrap.model_selection._candidates import last_step

_Scorer: TypeAlias = str | Callable[..., object]
Scoring: TypeAlias = _Scorer | Collection[str] | Mapping[str, _Scorer] | None


def splittable_data(X: UserData, y: UserData) -> tuple[UserData, UserData]:
    """Wrap in `Rows` what scikit-learn would misread: a dict, or a tuple of several inputs."""
    X = splittable(X)
    y = splittable(y)
    # A tuple with an entry for each target is the rows themselves, as in scikit-learn.
    if _may_be_fields(X) and not _has_n_rows(y, len(X)):
        X = Rows(X)
    if _may_be_fields(y) and not _has_n_rows(X, len(y)):
        y = Rows(y)
    return X, y


def _may_be_fields(data: UserData) -> bool:
    return isinstance(data, tuple) and is_record(data)


def _has_n_rows(data: UserData, n_rows: int) -> bool:
    if data is None or _may_be_fields(data):
        return False
    length = data.shape[0] if hasattr(data, "shape") else len(data)
    return bool(length == n_rows)


def may_be_per_position(estimator: BaseEstimator, y: UserData) -> bool:
    """Tell whether a classifier's `y` has several labels a row.

    Only its fit can tell a label per position from multilabel targets.
    """
    _, net = last_step(estimator)
    is_net_classifier = isinstance(net, BaseNet) and is_classifier(net)
    if not is_net_classifier or net.module is None or y is None:
        return False
    shape = getattr(y, "shape", ())
    if len(shape) > 1:
        return bool(shape[1:] != (1,))
    first_row_length = length_of(next(iter(y), None))
    if first_row_length is not None and first_row_length > 1:
        return True
    return ragged_rows(y) is not None


def wrap_for_positions(scoring: Scoring) -> Scoring:
    """Let scikit-learn's scorers see the tokens or pixels that are not ignored."""
    if isinstance(scoring, Mapping):
        return {name: wrap_for_positions(scorer) for name, scorer in scoring.items()}
    if isinstance(scoring, list | tuple | set):
        return {name: wrap_for_positions(name) for name in scoring}
    is_sklearn_scorer = isinstance(scoring, str) or hasattr(scoring, "get_metadata_routing")
    return _PositionScorer(get_scorer(scoring)) if is_sklearn_scorer else scoring


def unwrap_if_multilabel(scorer: object, estimator: BaseEstimator) -> object:
    """Undo `wrap_for_positions` if the fitted `estimator` has turned out to be multilabel."""
    if isinstance(scorer, dict):
        return {name: unwrap_if_multilabel(each, estimator) for name, each in scorer.items()}
    if type(scorer) is _PositionScorer and not _is_per_position(estimator):
        return scorer.scorer
    return scorer


def _is_per_position(estimator: BaseEstimator) -> bool:
    _, net = last_step(estimator)
    return isinstance(net._fitted().task, PositionLabels)


class _PositionScorer:
    """Lets a scorer of scikit-learn's see the tokens or pixels that are not ignored."""

    def __init__(self, scorer: Any) -> None:
        self.scorer = scorer

    def __call__(
        self, estimator: Any, X: UserData, y: UserData = None, **params: UserData
    ) -> float:
        if not _is_per_position(estimator):
            return float(self.scorer(estimator, X, y, **params))
        net = last_step(estimator)[1]
        while estimator is not net:
            if len(estimator) > 1:
                X = estimator[:-1].transform(X)
            estimator = estimator[-1]
        scores = net._evaluate(X, y, params.get("sample_weight"), {"score": self.scorer})
        return float(scores["score"])

    def get_metadata_routing(self) -> object:
        return self.scorer.get_metadata_routing()

    def _accept_sample_weight(self) -> bool:  # a search asks this of each scorer that has it
        return True


def in_row_order(predictions: Sequence[Nested], folds: Sequence[np.ndarray], n_rows: int) -> Nested:
    """Join the predictions for each fold: arrays, lists of rows, or dicts and tuples of them."""
    rows = np.concatenate(folds)
    if not np.array_equal(np.sort(rows), np.arange(n_rows)):
        raise ValueError("cross_val_predict only works for partitions")
    order = np.argsort(rows)

    def join(*by_fold: Nested) -> Nested:
        if by_fold[0] is None:
            return None
        if isinstance(by_fold[0], list):
            joined = [row for part in by_fold for row in part]
            return [joined[position] for position in order]
        return np.concatenate(by_fold)[order]

    return map_leaves(join, *predictions, is_leaf=lambda node: not is_record(node))
