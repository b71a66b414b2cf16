"""The commonest scorers as formulas: scikit-learn spends most of their time checking labels."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np


def _neg_log_loss(estimator: Any, X: Any, y: np.ndarray) -> Any:
    shares = estimator.predict_proba(X)
    shares = np.c_[1 - shares[:, 1], shares[:, 1]] if shares.shape[1] == 2 else shares
    eps = np.finfo(shares.dtype).eps
    return np.log(shares[y[:, None] == estimator.classes_].clip(eps, 1 - eps)).mean()


_FORMULAS = {
    "accuracy": lambda net, X, y: np.mean(net.predict(X) == y),
    "neg_log_loss": _neg_log_loss,
}


def quickened(scorer: Any, name: Any) -> Callable[..., Any]:
    """Return `scorer`, which gives way to its formula if both agree on its first targets."""
    formula: Any = _FORMULAS.get(name) if isinstance(name, str) else None
    agreed: list[Any] = []

    @functools.wraps(scorer, ["get_metadata_routing"], [])  # by which scikit-learn's are known
    def score(estimator: Any, X: Any, y: Any, **weights: Any) -> Any:
        if agreed and y is agreed[0] and np.isfinite(value := formula(estimator, X, np.asarray(y))):
            return value
        value = scorer(estimator, X, y, **weights)
        if not (agreed or weights) and np.ndim(y) == 1:
            agreed.append(y if value == formula(estimator, X, np.asarray(y)) else object())
        return value

    return score if formula else scorer
