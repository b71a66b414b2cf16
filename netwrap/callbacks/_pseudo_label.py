"""Training on the net's own confident predictions."""

import copy
from collections.abc import Collection, Iterator
from numbers import Real
from typing import Any, Self

import numpy as np

from netwrap._data.batches import in_order
from netwrap._data.inputs import Stream
from netwrap._data.joined import Joined
from netwrap._data.magnitude import warn_of_other_scale
from netwrap._data.source import Source
from netwrap._training.callback import Callback
from netwrap._training.context import Context
from netwrap._utils.nested import leaves
from netwrap.callbacks._checks import check_count, single_label_task
from netwrap.callbacks._scheduling import LRScheduler

_SAMPLE_ROWS = 256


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
        task, trainer = single_label_task(ctx, self), ctx._trainer
        self._check(ctx)
        try:
            inputs = ctx._model.reader.read(self.X_unlabeled)
            if isinstance(inputs, Stream) or not len(inputs):
                raise ValueError("It needs rows to index: at least one, and not in a stream.")
            # One batch of both kinds shows now what would otherwise fail in a late epoch.
            unlabeled = Source(inputs, task, task.classes[np.zeros(len(inputs), int)])
            Joined(trainer.source, unlabeled).take(np.array([trainer.source.rows()[0], ~0]))
        except (ValueError, TypeError) as error:
            raise ValueError(f"PseudoLabel cannot use X_unlabeled. {error}") from error
        warn_of_other_scale(trainer.source, unlabeled, "X_unlabeled", "a Pipeline does not do that")
        valid = trainer.validation.source if trainer.validation else None
        self._held_out = _copies(valid, unlabeled)
        self._labelled, self._inputs = trainer.source, inputs

    def on_epoch_begin(self, ctx: Context) -> None:
        # The labels follow from the weights alone, so there is no state to store.
        n_rows = len(self._inputs)
        confidence, joins, source = np.full(n_rows, np.nan), np.zeros(n_rows, bool), self._labelled
        if ctx.epoch >= self.start_epoch:
            with ctx._model.evaluating():
                probabilities = ctx._trainer.net.predict_proba(self.X_unlabeled)
            labels, confidence = ctx._trainer.workers.from_main(
                (probabilities.argmax(1), probabilities.max(1).astype(np.float64))
            )
            joins = confidence > self.threshold
            joins[self._held_out] = False
            source = Joined(source, self._with_labels(ctx, labels).subset(np.flatnonzero(joins)))
        ctx._trainer.train_on(source)
        for group, rows in (("pseudo", joins), ("rejected", ~joins)):
            mean = confidence[rows].mean() if rows.any() else None
            ctx.history.record(f"{group}_count", rows.sum())
            ctx.history.record(f"{group}_confidence", mean)

    def on_train_end(self, ctx: Context) -> None:
        ctx._trainer.source = self._labelled
        del self._labelled, self._inputs, self._held_out

    def _check(self, ctx: Context) -> None:
        if not (isinstance(self.threshold, Real) and 0 <= self.threshold <= 1):
            raise ValueError(
                f"PseudoLabel's threshold must be a number from 0 to 1, got {self.threshold!r}."
            )
        check_count("PseudoLabel", "start_epoch", self.start_epoch)
        for each in ctx._model.callbacks.values():
            length = isinstance(each, LRScheduler) and each._length_argument()
            if length and each.get_params()["step_every"] == "step":
                raise ValueError(
                    "PseudoLabel makes the epochs longer, so the steps of the fit cannot be "
                    f"counted ahead. Give LRScheduler {length}, or step_every='epoch'."
                )
        if sum(isinstance(each, PseudoLabel) for each in ctx._model.callbacks.values()) > 1:
            raise ValueError("Use one PseudoLabel, with all unlabeled rows in its X_unlabeled.")
        if isinstance(ctx._trainer.source.inputs, Stream):
            raise ValueError(
                "PseudoLabel cannot add rows to a stream or DataLoader. Pass X as arrays or as a "
                "Dataset."
            )
        for name in ("sampler", "batch_sampler"):
            if ctx._model.reader.loader.get(name) is not None:
                raise ValueError(
                    f"loader__{name} draws from X alone, so PseudoLabel's rows would never be "
                    "used. Drop it; class_weight can balance the classes."
                )

    def _with_labels(self, ctx: Context, labels: np.ndarray) -> Source:
        task, given = ctx._model.task, self._labelled.sample_weight
        # The mean, so that the scale of sample_weight has no effect, as everywhere else.
        weight = None if given is None else given[self._labelled.rows()].mean().repeat(len(labels))
        return Source(self._inputs, task, task.decode(labels), weight)

    def _records(self, ctx: Context) -> Collection[str]:
        return ["pseudo_count", "pseudo_confidence", "rejected_count", "rejected_confidence"]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = copy.copy(self)
        own = {name: value for name, value in vars(self).items() if name != "X_unlabeled"}
        vars(twin).update(copy.deepcopy(own, memo))
        return twin


def _copies(valid: Source | None, unlabeled: Source) -> np.ndarray:
    """List the rows of `unlabeled` that are also in `valid`, if both are plain arrays."""
    if valid is None or not (valid.row_size and unlabeled.row_size):
        return np.zeros(0, int)
    held_out = set(_fingerprints(valid))
    return np.flatnonzero([each in held_out for each in _fingerprints(unlabeled)])


def _fingerprints(source: Source) -> Iterator[int]:
    for batch in in_order(source, _SAMPLE_ROWS, lambda batch: batch):
        fields = [x.cpu().double().numpy() for x in leaves(batch.X)]
        for row in zip(*fields, strict=True):
            yield sum(hash(field.tobytes()) for field in row)  # a dict's order does not count
