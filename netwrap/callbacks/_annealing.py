"""Keeping rows that the net already knows out of the loss."""

import math
from collections.abc import Callable, Collection
from typing import Any

from netwrap._data.batch import Batch
from netwrap._training.callback import Callback
from netwrap._training.context import Context
from netwrap.callbacks._checks import check_count, single_labels

_SCHEDULES: dict[str, Callable[[float], float]] = {
    "linear": lambda t: t,
    "exp": lambda t: math.exp(5 * (t - 1)),
    "log": lambda t: 1 - math.exp(-5 * t),
}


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

    def on_train_begin(self, ctx: Context) -> None:
        single_labels(ctx, self)
        if not isinstance(self.schedule, str) or self.schedule not in _SCHEDULES:
            raise ValueError(
                f"SignalAnnealing's schedule must be one of {list(_SCHEDULES)}, got "
                f"{self.schedule!r}."
            )
        check_count("SignalAnnealing", "total_epochs", self.total_epochs, none_ok=True)

    def on_epoch_begin(self, ctx: Context) -> None:
        self._first_step, self._threshold = ctx.step, math.nan

    def on_forward_end(self, ctx: Context, batch: Batch, y_pred: Any) -> Batch:
        chance = 1 / len(single_labels(ctx, self))
        self._threshold = chance + _SCHEDULES[self.schedule](self._progress(ctx)) * (1 - chance)
        probabilities = ctx.logits(y_pred).detach().softmax(1)
        if batch.y.is_floating_point():
            of_true_class = (probabilities * batch.y).sum(1)
        else:
            of_true_class = probabilities.gather(1, batch.y[:, None])[:, 0]
        stays = (of_true_class <= self._threshold).to(probabilities.dtype)
        weight = stays if batch.weight is None else stays * batch.weight
        return Batch(batch.X, batch.y, weight, batch.n_rows)

    def on_epoch_end(self, ctx: Context) -> None:
        ctx.history.record("annealing_threshold", self._threshold)

    def _progress(self, ctx: Context) -> float:
        """Return t. It counts in epochs, as their number of steps may change or be unknown."""
        steps = ctx.steps_per_epoch
        within = min(1.0, (ctx.step - self._first_step + 1) / steps) if steps else 1.0
        return min(1.0, (ctx.epoch - 1 + within) / (self.total_epochs or ctx.last_epoch))

    @property
    def depends_on_max_epochs(self) -> bool:
        return self.total_epochs is None

    def history_entries(self, ctx: Context) -> Collection[str]:
        return ["annealing_threshold"]
