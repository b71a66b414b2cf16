"""Targets that scikit-learn's scorers and `cross_val_predict` cannot take."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.metrics import get_scorer

from netwrap._data.rows import Rows, is_record, splittable
from netwrap._data.targets import length_of, ragged_rows
from netwrap._estimators.base import BaseNet
from netwrap._tasks.positions import PositionLabels
from netwrap._utils.nested import map_leaves
from netwrap.model_selection._pipelines import last_step


def splittable_data(X: Any, y: Any) -> tuple[Any, Any]:
    """Wrap in `Rows` what scikit-learn would misread: a dict, or a tuple of several inputs."""
    X, y = splittable(X), splittable(y)
    # A tuple with an entry for each target is the rows themselves, as in scikit-learn.
    if isinstance(X, tuple) and is_record(X) and not _has_rows(y, len(X)):
        X = Rows(X)
    if isinstance(y, tuple) and is_record(y) and not _has_rows(X, len(y)):
        y = Rows(y)
    return X, y


def _has_rows(data: Any, count: int) -> bool:
    if data is None or (isinstance(data, tuple) and is_record(data)):
        return False
    return bool((data.shape[0] if hasattr(data, "shape") else len(data)) == count)


def may_be_per_position(estimator: Any, y: Any) -> bool:
    """Tell whether a classifier's `y` has several labels a row. Only its fit knows their kind."""
    net = last_step(estimator)[1]
    if not (isinstance(net, BaseNet) and is_classifier(net) and net.module is not None):
        return False
    if len(getattr(y, "shape", ())) > 1:
        return bool(y.shape[1:] != (1,))
    return y is not None and (length_of(next(iter(y), None)) or 0) > 1 or ragged_rows(y) is not None


def for_positions(scoring: Any) -> Any:
    """Let scikit-learn's scorers see the tokens or pixels that are not ignored."""
    if isinstance(scoring, Mapping | list | tuple | set):
        named = scoring if isinstance(scoring, Mapping) else {name: name for name in scoring}
        return {name: for_positions(scorer) for name, scorer in named.items()}
    is_sklearns = isinstance(scoring, str) or hasattr(scoring, "get_metadata_routing")
    return _PositionScorer(get_scorer(scoring)) if is_sklearns else scoring


def as_given(scorer: Any, estimator: Any) -> Any:
    """Undo `for_positions` if the fitted `estimator` has turned out to be multilabel."""
    if isinstance(scorer, dict):
        return {name: as_given(each, estimator) for name, each in scorer.items()}
    return (
        scorer.scorer
        if type(scorer) is _PositionScorer and not _is_per_position(estimator)
        else scorer
    )


def _is_per_position(estimator: Any) -> bool:
    return isinstance(last_step(estimator)[1]._fitted().task, PositionLabels)


class _PositionScorer:
    """A pickled search names this class, so it must stay here."""

    def __init__(self, scorer: Any) -> None:
        self.scorer = scorer

    def __call__(self, estimator: Any, X: Any, y: Any = None, **params: Any) -> float:
        if not _is_per_position(estimator):
            return float(self.scorer(estimator, X, y, **params))
        net = last_step(estimator)[1]
        while estimator is not net:
            X, estimator = estimator[:-1].transform(X) if len(estimator) > 1 else X, estimator[-1]
        scores = net._evaluate(X, y, params.get("sample_weight"), {"score": self.scorer})
        return float(scores["score"])

    def get_metadata_routing(self) -> Any:
        return self.scorer.get_metadata_routing()

    def _accept_sample_weight(self) -> bool:  # a search asks this of each scorer that has it
        return True


def in_row_order(parts: Sequence[Any], folds: Sequence[np.ndarray], n_rows: int) -> Any:
    """Join the predictions for each fold: arrays, lists of rows, or dicts and tuples of them."""
    rows = np.concatenate(folds)
    if not np.array_equal(np.sort(rows), np.arange(n_rows)):
        raise ValueError("cross_val_predict only works for partitions")
    order = np.argsort(rows)

    def join(*same: Any) -> Any:
        if not isinstance(same[0], list):
            return None if same[0] is None else np.concatenate(same)[order]
        joined = [row for part in same for row in part]
        return [joined[position] for position in order]

    return map_leaves(join, *parts, is_leaf=lambda node: not is_record(node))
