"""Stopping when a value no longer improves."""

from typing import Any

from netwrap._model.attributes import snapshot
from netwrap._training.callback import Callback
from netwrap._training.context import Context
from netwrap.callbacks._checks import check_count, check_range
from netwrap.callbacks._monitor import Monitor, comes_from_validation
from netwrap.callbacks._surgery import runs_users_code, structure


class EarlyStopping(Callback):
    """Stop when a value has stopped improving, and keep the best weights.

    The value is checked after each validation that gives it (those of ``validate_every_steps``
    too), and otherwise after each epoch.

    Parameters
    ----------
    monitor : str, default="valid_loss"
        A name in the history.
    patience : int, default=5
        Stop after this many checks in a row without improvement.
    min_delta : float, default=0
        A change counts as an improvement only if it is larger than this.
    mode : {"auto", "min", "max"}, default="auto"
        ``"auto"`` maximizes the scores of ``scoring`` and minimizes names that end in ``loss``.
        For any other name it raises an error.
    restore_best : bool, default=True
        Give every module the weights of the best check when the fit ends, for whatever reason.
        A continued fit, whose data may be new, keeps the best of its own epochs. If a callback
        prunes or changes layers, the search for the best begins again.

    Attributes
    ----------
    best_score_ : float or None
    best_epoch_ : int or None

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from netwrap import NeuralNetClassifier
    >>> stopping = EarlyStopping("valid_accuracy", patience=3)
    >>> net = NeuralNetClassifier(
    ...     scoring="accuracy", callbacks=[stopping], lr=0.02, max_epochs=200, random_state=0
    ... ).fit(*load_iris(return_X_y=True))
    >>> net.n_iter_ - net.callbacks_["EarlyStopping"].best_epoch_
    3
    """

    run_stage = "control"

    best_score_: float | None = None
    best_epoch_: int | None = None
    _waited = 0
    _watched: list[str] | None = None  # the name and direction that `best_score_` belongs to
    _weights: dict[str, Any] | None = None
    _structure: dict[str, list[int]] | None = None  # of `_weights`, if it may change

    def __init__(
        self,
        monitor: str = "valid_loss",
        patience: int = 5,
        min_delta: float = 0,
        mode: str = "auto",
        restore_best: bool = True,
    ) -> None:
        self.monitor = monitor
        self.patience = patience
        self.min_delta = min_delta
        self.mode = mode
        self.restore_best = restore_best

    @property
    def needs_validation(self) -> bool:
        return comes_from_validation(self.monitor)

    def on_fit_setup(self, ctx: Context) -> None:
        # An earlier fit's best could undo all training on new data. A resumed fit is the same
        # fit: it gets its state after this.
        if self.restore_best:
            self._start_over()

    def on_train_begin(self, ctx: Context) -> None:
        check_count("EarlyStopping", "patience", self.patience)
        check_range("EarlyStopping", "min_delta", self.min_delta)
        self._monitor = Monitor(ctx, "EarlyStopping", self.monitor, self.mode)
        watched = [self.monitor, self._monitor.mode]
        if watched != self._watched:
            self._start_over()
        self._watched = watched
        if self._waited >= self.patience:  # asked to go on after a stop
            self._waited = 0

    def on_valid_end(self, ctx: Context, scores: dict[str, float]) -> None:
        self._check(ctx, self._monitor.after_validation(ctx, scores))

    def on_epoch_end(self, ctx: Context) -> None:
        self._check(ctx, self._monitor.after_epoch(ctx))

    def on_train_end(self, ctx: Context) -> None:
        del self._monitor
        weights, self._weights = self._weights, None
        if not self.restore_best or weights is None:
            return
        if self._structure is None or self._structure == structure(ctx):
            ctx.restore(weights, self.best_epoch_)
        elif self._waited and not ctx.interrupted:  # else the change was made to the best weights
            raise ValueError(
                "The module was pruned or its layers changed after the last check, so "
                f"EarlyStopping cannot restore epoch {self.best_epoch_}. Change it in "
                "on_epoch_begin or after the fit, or set restore_best=False."
            )

    def state_dict(self) -> dict[str, Any]:
        return {
            "watched": self._watched,
            "best_score": self.best_score_,
            "best_epoch": self.best_epoch_,
            "waited": self._waited,
            "weights": self._weights,
            "structure": self._structure,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best_score_, self.best_epoch_ = state["best_score"], state["best_epoch"]
        self._watched, self._waited = state["watched"], state["waited"]
        self._weights = state["weights"]
        self._structure = state.get("structure")

    def _start_over(self) -> None:
        self.best_score_ = self.best_epoch_ = self._weights = self._structure = None
        self._waited = 0

    def _check(self, ctx: Context, value: float | None) -> None:
        if value is None:
            return
        if self.restore_best and runs_users_code(ctx):
            present = structure(ctx)
            if self._structure not in (None, present):  # the best so far is another model's
                self._start_over()
            self._structure = present
        if self._monitor.improves(value, self.best_score_, self.min_delta):
            self.best_score_, self.best_epoch_, self._waited = value, ctx.epoch, 0
            if self.restore_best:
                self._weights = {name: snapshot(part) for name, part in ctx.modules.items()}
            return
        self._waited += 1
        if self._waited < self.patience:
            return
        if self.best_score_ is None:
            raise ValueError(
                f"EarlyStopping monitors {self.monitor!r}, which was {value} at each of its first "
                f"{self._waited} checks, so it cannot tell when to stop. A score such as roc_auc "
                "needs each label on the validation side: pass X_val, or monitor 'valid_loss'."
            )
        ctx.stop()
