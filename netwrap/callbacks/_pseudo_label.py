"""Training on the net's own confident predictions."""

import copy
from collections.abc import Collection
from numbers import Real
from typing import Any, Self

import numpy as np

from netwrap._data.rows import Rows
from netwrap._training.callback import Callback
from netwrap._training.context import Context
from netwrap.callbacks._checks import check_count, single_labels
from netwrap.callbacks._scheduling import LRScheduler


class PseudoLabel(Callback):
    """Add the unlabeled rows that the classifier is sure of to its training data.

    Between epochs the net predicts all of ``X_unlabeled``. Rows whose top probability is above
    ``threshold`` join the next epoch with their predicted label, and the others leave. They
    weigh as much as the mean labelled row, times their class's weight. The validation rows stay
    as they are, and copies of them in an array ``X_unlabeled`` are never used.

    An epoch's row in the history has ``pseudo_count`` and ``pseudo_confidence`` (the mean top
    probability) for the rows that joined it, and ``rejected_count`` and ``rejected_confidence``
    for the others.

    Parameters
    ----------
    X_unlabeled : array-like, sparse matrix, frame, dict, tuple or Dataset
        In the form that the net gets ``X`` in: earlier steps of a ``Pipeline`` do not transform
        it. It is read in place, not copied.
    threshold : float, default=0.95
        A probability.
    start_epoch : int, default=2
        The first epoch that rows can join.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from netwrap import NeuralNetClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> net = NeuralNetClassifier(callbacks=[PseudoLabel(X[1::2])], lr=0.01, random_state=0)
    >>> net.fit(X[::10], y[::10]).history_[-1, "pseudo_count"] > 50
    True
    """

    def __init__(self, X_unlabeled: Any, threshold: float = 0.95, *, start_epoch: int = 2) -> None:
        self.X_unlabeled = X_unlabeled
        self.threshold = threshold
        self.start_epoch = start_epoch

    def on_train_begin(self, ctx: Context) -> None:
        classes = single_labels(ctx, self)
        self._check(ctx)
        try:
            self._use(ctx, classes[:0], [])
        except (ValueError, TypeError) as error:
            raise ValueError(f"PseudoLabel cannot use X_unlabeled. {error}") from error

    def on_epoch_begin(self, ctx: Context) -> None:
        # The labels follow from the weights alone, so there is no state to store.
        confidence = np.full(len(Rows(self.X_unlabeled)), np.nan)
        joins = np.zeros(len(confidence), bool)
        if ctx.epoch >= self.start_epoch:
            probabilities = ctx.predict_proba(self.X_unlabeled)
            labels, confidence = ctx.broadcast(
                (probabilities.argmax(1), probabilities.max(1).astype(np.float64))
            )
            sure = np.flatnonzero(confidence > self.threshold)
            joins[self._use(ctx, single_labels(ctx, self)[labels], sure)] = True
        for group, rows in (("pseudo", joins), ("rejected", ~joins)):
            mean = confidence[rows].mean() if rows.any() else None
            ctx.history.record(f"{group}_count", rows.sum())
            ctx.history.record(f"{group}_confidence", mean)

    def _use(self, ctx: Context, labels: np.ndarray, rows: Any) -> np.ndarray:
        return ctx.set_extra_rows(self.X_unlabeled, labels, rows, name="X_unlabeled")

    def _check(self, ctx: Context) -> None:
        if not (isinstance(self.threshold, Real) and 0 <= self.threshold <= 1):
            raise ValueError(
                f"PseudoLabel's threshold must be a number from 0 to 1, got {self.threshold!r}."
            )
        check_count("PseudoLabel", "start_epoch", self.start_epoch)
        for each in ctx.callbacks.values():
            length = isinstance(each, LRScheduler) and each._length_argument()
            if length and each.get_params()["step_every"] == "step":
                raise ValueError(
                    "PseudoLabel makes the epochs longer, so the steps of the fit cannot be "
                    f"counted ahead. Give LRScheduler {length}, or step_every='epoch'."
                )
        if sum(isinstance(each, PseudoLabel) for each in ctx.callbacks.values()) > 1:
            raise ValueError("Use one PseudoLabel, with all unlabeled rows in its X_unlabeled.")

    def history_entries(self, ctx: Context) -> Collection[str]:
        return ["pseudo_count", "pseudo_confidence", "rejected_count", "rejected_confidence"]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = copy.copy(self)
        own = {name: value for name, value in vars(self).items() if name != "X_unlabeled"}
        vars(twin).update(copy.deepcopy(own, memo))
        return twin
