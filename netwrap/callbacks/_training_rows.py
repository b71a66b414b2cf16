"""Callbacks that change which rows the loss sees: by blending, dropping or adding rows."""

import copy
import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.nn import functional as F

from netwrap._data.batch import Batch
from netwrap._data.rows import Rows
from netwrap._training.callback import Callback
from netwrap._training.context import Context
from netwrap._utils.nested import leaves, map_leaves
from netwrap._utils.types import Nested, UserData
from netwrap.callbacks._rules import (
    check_choice,
    check_count,
    check_fields,
    check_only_one,
    check_positive,
    check_probability,
)
from netwrap.callbacks._scheduling import LRScheduler

# Keeps a sampled point off the boundary between two rows, where rounding could pick the wrong one.
_SMALLEST_OFFSET = 0.001

_ANNEALING_SCHEDULES: dict[str, Callable[[float], float]] = {
    "linear": lambda t: t,
    "exp": lambda t: math.exp(5 * (t - 1)),
    "log": lambda t: 1 - math.exp(-5 * t),
}


class Mixup(Callback):
    """Train on blends of two rows, and on the same blends of their targets.

    Each training batch draws a share from Beta(alpha, alpha), and each row keeps the larger of
    that share and the rest. A classifier's ``batch.y`` becomes soft labels of shape
    ``(n_rows, n_classes)``. A row keeps its weight, and is drawn as a partner in proportion to
    it, so weights act as repeats do. Validation and prediction see the rows unmixed.

    Parameters
    ----------
    alpha : float, default=0.2
        Near 0 the rows stay almost pure; at 1 all shares are equally likely.
    p : float, default=1.0
        The probability that a batch is mixed.
    fields : list of str or int, optional
        The keys of a dict, or the positions in a tuple, to mix; by default all of ``X``. Only
        floats can be mixed.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from netwrap import NeuralNetClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> net = NeuralNetClassifier(callbacks=[Mixup(alpha=0.4)], random_state=0)
    >>> net.fit(X, y).score(X, y) > 0.9
    True
    """

    def __init__(
        self, alpha: float = 0.2, p: float = 1.0, *, fields: Sequence[str | int] | None = None
    ) -> None:
        self.alpha = alpha
        self.p = p
        self.fields = fields

    def on_train_begin(self, ctx: Context) -> None:
        check_positive("Mixup", "alpha", self.alpha, advice="To mix nothing, set p=0.")
        check_probability("Mixup", "p", self.p)

    def on_batch_begin(self, ctx: Context, batch: Batch) -> Batch | None:
        if not batch.n_rows or np.random.random() >= self.p:
            return None
        X = batch.X
        y = batch.y
        if ctx.classes is not None and not y.is_floating_point():
            y = F.one_hot(y, len(ctx.classes)).to(ctx.dtype)
        keys = self._keys_to_mix(X)
        to_mix = X if keys is None else [X[key] for key in keys]
        _check_mixable(to_mix, batch.n_rows, "X", "Name the float inputs in Mixup(fields=...).")
        _check_mixable(
            y, batch.n_rows, "y", "Pass floats, or one label a row to NeuralNetClassifier."
        )

        # The partner gets the smaller share, so that unmixed fields go with the larger one.
        drawn = np.random.beta(self.alpha, self.alpha)
        partner_share = min(drawn, 1 - drawn)
        partners = _draw_partners(batch.n_rows, batch.weight, ctx.device)

        def mix_tensor(tensor: torch.Tensor | None) -> torch.Tensor | None:
            if tensor is None:
                return None
            return tensor.lerp(tensor[partners], partner_share)

        def mix(data: Nested) -> Nested:
            return map_leaves(mix_tensor, data)

        if keys is None:
            X = mix(X)
        elif isinstance(X, Mapping):
            X = {key: mix(field) if key in keys else field for key, field in X.items()}
        else:
            X = tuple(mix(field) if key in keys else field for key, field in enumerate(X))
        return dataclasses.replace(batch, X=X, y=mix(y))

    def _keys_to_mix(self, X: Nested) -> list[str | int] | None:
        """Return the keys or positions of the fields to mix; `None` for all of `X`."""
        if self.fields is None:
            return None
        keys: list[str | int] = (
            [self.fields] if isinstance(self.fields, str | int) else list(self.fields)
        )
        check_fields("Mixup", "fields", self.fields, keys, X)
        return keys


def _check_mixable(data: Nested, n_rows: int, name: str, advice: str) -> None:
    for leaf in leaves(data):
        if not isinstance(leaf, torch.Tensor):
            found = type(leaf).__name__
        elif not leaf.is_floating_point() or leaf.shape[:1] != (n_rows,):
            found = f"{leaf.dtype} of shape {tuple(leaf.shape)}"
        else:
            found = None
        if found is not None:
            raise ValueError(
                f"Mixup blends float tensors with rows on the first axis, but {name} holds {found} "
                f"for {n_rows} rows. {advice}"
            )


def _draw_partners(n_rows: int, weight: torch.Tensor | None, device: torch.device) -> torch.Tensor:
    """Draw rows in proportion to their weights; for equal weights, that is a permutation."""
    order = torch.randperm(n_rows, device=device)
    # Drawn without weights too, so that a seeded fit gives the same bits with weights of 1.
    offset = np.random.uniform(_SMALLEST_OFFSET, 1 - _SMALLEST_OFFSET)
    if weight is None:
        return order
    # Evenly spaced points on the line of weights, in random order (systematic sampling).
    edges = weight.cumsum(0)
    points = (order + offset) * (edges[-1] / n_rows)
    return torch.searchsorted(edges, points, right=True).clamp_max(n_rows - 1)


class SignalAnnealing(Callback):
    """Leave rows out of the loss while the classifier is already sure enough of their class.

    With K classes, a row is left out if its true class has a probability above
    ``1/K + a(t) * (1 - 1/K)``. The progress t rises with each step, to 1 at the last. For soft
    labels the probability is their weighted mean. ``train_loss`` is the mean over the rows that
    stayed, and ``annealing_threshold`` in the history is the threshold of the epoch's last step.

    Parameters
    ----------
    schedule : {"linear", "exp", "log"}, default="linear"
        a(t) is ``t``, ``exp(5 * (t - 1))`` or ``1 - exp(-5 * t)``. ``"exp"`` holds rows back the
        longest.
    total_epochs : int, optional
        The epoch at whose end t is 1; by default the last one of the running fit. Set it when
        training is split over warm starts or ``partial_fit`` calls.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from netwrap import NeuralNetClassifier
    >>> net = NeuralNetClassifier(callbacks=[SignalAnnealing()], max_epochs=4, lr=0.01)
    >>> history = net.set_params(random_state=0).fit(*load_iris(return_X_y=True)).history_
    >>> [round(threshold, 2) for threshold in history[:, "annealing_threshold"]]
    [0.5, 0.67, 0.83, 1.0]
    """

    def __init__(self, schedule: str = "linear", *, total_epochs: int | None = None) -> None:
        self.schedule = schedule
        self.total_epochs = total_epochs

    @property
    def depends_on_max_epochs(self) -> bool:
        return self.total_epochs is None

    def history_entries(self, ctx: Context) -> Collection[str]:
        return ["annealing_threshold"]

    def on_train_begin(self, ctx: Context) -> None:
        _require_classes(ctx, self)
        check_choice("SignalAnnealing", "schedule", self.schedule, _ANNEALING_SCHEDULES)
        check_count("SignalAnnealing", "total_epochs", self.total_epochs, none_ok=True)

    def on_epoch_begin(self, ctx: Context) -> None:
        self._first_step = ctx.step
        self._threshold = math.nan

    def on_forward_end(self, ctx: Context, batch: Batch, y_pred: Nested) -> Batch:
        chance = 1 / len(_require_classes(ctx, self))
        released = _ANNEALING_SCHEDULES[self.schedule](self._progress(ctx))
        self._threshold = chance + released * (1 - chance)

        probabilities = ctx.logits(y_pred).detach().softmax(1)
        if batch.y.is_floating_point():  # soft labels, as from Mixup
            true_class_probability = (probabilities * batch.y).sum(1)
        else:
            true_class_probability = probabilities.gather(1, batch.y[:, None])[:, 0]

        # A weight of 0 leaves a row out of the loss.
        weight = (true_class_probability <= self._threshold).to(probabilities.dtype)
        if batch.weight is not None:
            weight = weight * batch.weight
        return dataclasses.replace(batch, weight=weight)

    def on_epoch_end(self, ctx: Context) -> None:
        ctx.history.record("annealing_threshold", self._threshold)

    def _progress(self, ctx: Context) -> float:
        """Return t. It counts in epochs, as their number of steps may change or be unknown."""
        share_of_epoch = 1.0
        steps_per_epoch = ctx.steps_per_epoch
        if steps_per_epoch:
            share_of_epoch = min(1.0, (ctx.step - self._first_step + 1) / steps_per_epoch)
        total_epochs = ctx.last_epoch if self.total_epochs is None else self.total_epochs
        return min(1.0, (ctx.epoch - 1 + share_of_epoch) / total_epochs)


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

    def __init__(
        self, X_unlabeled: UserData, threshold: float = 0.95, *, start_epoch: int = 2
    ) -> None:
        self.X_unlabeled = X_unlabeled
        self.threshold = threshold
        self.start_epoch = start_epoch

    def history_entries(self, ctx: Context) -> Collection[str]:
        return ["pseudo_count", "pseudo_confidence", "rejected_count", "rejected_confidence"]

    def on_train_begin(self, ctx: Context) -> None:
        classes = _require_classes(ctx, self)
        check_probability("PseudoLabel", "threshold", self.threshold)
        check_count("PseudoLabel", "start_epoch", self.start_epoch)
        _refuse_schedules_that_count_steps(ctx)
        check_only_one(
            ctx, PseudoLabel, "Use one PseudoLabel, with all unlabeled rows in its X_unlabeled."
        )
        # Adding no rows reads X_unlabeled, so that a wrong one is refused before training.
        try:
            self._train_on(ctx, labels=classes[:0], rows=[])
        except (ValueError, TypeError) as error:
            raise ValueError(f"PseudoLabel cannot use X_unlabeled. {error}") from error

    def on_epoch_begin(self, ctx: Context) -> None:
        # The labels follow from the weights alone, so there is no state to store.
        n_rows = len(Rows(self.X_unlabeled))
        confidence = np.full(n_rows, np.nan)
        is_used = np.zeros(n_rows, bool)
        if ctx.epoch >= self.start_epoch:
            probabilities = ctx.predict_proba(self.X_unlabeled)
            predicted = probabilities.argmax(1)
            confidence = probabilities.max(1).astype(np.float64)
            predicted, confidence = ctx.broadcast((predicted, confidence))
            labels = _require_classes(ctx, self)[predicted]
            used_rows = self._train_on(ctx, labels, np.flatnonzero(confidence > self.threshold))
            is_used[used_rows] = True
        for group, is_member in (("pseudo", is_used), ("rejected", ~is_used)):
            mean = confidence[is_member].mean() if is_member.any() else None
            ctx.history.record(f"{group}_count", is_member.sum())
            ctx.history.record(f"{group}_confidence", mean)

    def _train_on(self, ctx: Context, labels: np.ndarray, rows: ArrayLike) -> np.ndarray:
        """Add `rows` to the training data, and return those that are no validation rows."""
        return ctx.set_extra_rows(self.X_unlabeled, labels, rows, name="X_unlabeled")

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """Copy all but `X_unlabeled`, which may be large."""
        duplicate = copy.copy(self)
        memo[id(self)] = duplicate
        others = {name: value for name, value in vars(self).items() if name != "X_unlabeled"}
        vars(duplicate).update(copy.deepcopy(others, memo))
        return duplicate


def _refuse_schedules_that_count_steps(ctx: Context) -> None:
    for callback in ctx.callbacks.values():
        if not isinstance(callback, LRScheduler):
            continue
        argument = callback._length_argument()
        if argument is not None and callback.get_params()["step_every"] == "step":
            raise ValueError(
                "PseudoLabel makes the epochs longer, so the steps of the fit cannot be "
                f"counted ahead. Give LRScheduler {argument}, or step_every='epoch'."
            )


def _require_classes(ctx: Context, callback: Callback) -> np.ndarray:
    """Return the fit's classes, or refuse a fit that does not have one class per row."""
    if ctx.classes is None:
        name = type(callback).__name__
        raise ValueError(f"{name} needs a NeuralNetClassifier with one label per row.")
    return ctx.classes
