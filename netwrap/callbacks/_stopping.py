"""Callbacks that end a fit early: when it no longer improves, or when Optuna gives up on it."""

import copy
import weakref
from typing import Protocol, Self

from netwrap._model.attributes import snapshot
from netwrap._training.callback import Callback
from netwrap._training.context import Context
from netwrap._utils.errors import import_extra, warn
from netwrap._utils.types import State
from netwrap.callbacks._monitor import Monitor, comes_from_validation
from netwrap.callbacks._rules import check_count, check_non_negative
from netwrap.callbacks._weights import module_structure, runs_users_code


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
    _waited = 0  # checks since the last improvement
    _watched: list[str] | None = None  # the name and direction that `best_score_` belongs to
    _weights: dict[str, State] | None = None  # of the best check, by module
    _structure: dict[str, list[int]] | None = None  # of `_weights`, if users' code may change it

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
        # Restoring an earlier fit's best could undo all training on new data. A resumed fit is
        # the same fit, and gets its state back after this hook.
        if self.restore_best:
            self._forget_best()

    def on_train_begin(self, ctx: Context) -> None:
        check_count("EarlyStopping", "patience", self.patience)
        check_non_negative("EarlyStopping", "min_delta", self.min_delta)
        self._monitor = Monitor(ctx, "EarlyStopping", self.monitor, self.mode)
        watched = [self.monitor, self._monitor.mode]
        if watched != self._watched:
            self._forget_best()
        self._watched = watched
        if self._waited >= self.patience:  # the user has asked to go on after a stop
            self._waited = 0

    def on_valid_end(self, ctx: Context, scores: dict[str, float]) -> None:
        self._check(ctx, self._monitor.after_validation(ctx, scores))

    def on_epoch_end(self, ctx: Context) -> None:
        self._check(ctx, self._monitor.after_epoch(ctx))

    def on_train_end(self, ctx: Context) -> None:
        del self._monitor
        best_weights = self._weights
        self._weights = None
        if not self.restore_best or best_weights is None:
            return
        if self._structure is None or self._structure == module_structure(ctx):
            ctx.restore(best_weights, self.best_epoch_)
            return
        # If the last check was the best, the change was made to the best weights, and may stay.
        if self._waited and not ctx.interrupted:
            raise ValueError(
                "The module was pruned or its layers changed after the last check, so "
                f"EarlyStopping cannot restore epoch {self.best_epoch_}. Change it in "
                "on_epoch_begin or after the fit, or set restore_best=False."
            )

    def state_dict(self) -> State:
        return {
            "watched": self._watched,
            "best_score": self.best_score_,
            "best_epoch": self.best_epoch_,
            "waited": self._waited,
            "weights": self._weights,
            "structure": self._structure,
        }

    def load_state_dict(self, state: State) -> None:
        self.best_score_ = state["best_score"]
        self.best_epoch_ = state["best_epoch"]
        self._watched = state["watched"]
        self._waited = state["waited"]
        self._weights = state["weights"]
        self._structure = state.get("structure")

    def _forget_best(self) -> None:
        self.best_score_ = None
        self.best_epoch_ = None
        self._weights = None
        self._structure = None
        self._waited = 0

    def _check(self, ctx: Context, value: float | None) -> None:
        """Keep a new best, or stop the fit once the patience has run out."""
        if value is None:
            return
        if self.restore_best and runs_users_code(ctx):
            structure = module_structure(ctx)
            if self._structure is not None and self._structure != structure:
                self._forget_best()  # its weights no longer fit the module
            self._structure = structure

        if self._monitor.improves(value, self.best_score_, self.min_delta):
            self.best_score_ = value
            self.best_epoch_ = ctx.epoch
            self._waited = 0
            if self.restore_best:
                self._weights = {name: snapshot(module) for name, module in ctx.modules.items()}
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


class _OptunaTrial(Protocol):
    """What Optuna's `Trial` and `FixedTrial` have in common."""

    def report(self, value: float, step: int) -> None: ...

    def should_prune(self) -> bool: ...


# The trials that a fit has reported to, and those that it has pruned. By id: not all are hashable.
_REPORTED: weakref.WeakValueDictionary[int, _OptunaTrial] = weakref.WeakValueDictionary()
_PRUNED: weakref.WeakValueDictionary[int, _OptunaTrial] = weakref.WeakValueDictionary()


class OptunaPruning(Callback):
    """Report a value to an Optuna trial, and raise ``TrialPruned`` when the study's pruner says so.

    Needs the ``optuna`` extra. Only the first fit of a trial reports, so in cross-validation the
    first fold decides. Pass ``error_score="raise"`` there, or scikit-learn catches the pruning.

    Parameters
    ----------
    trial : optuna.Trial
        Clones and copies share it. A pickle leaves it out.
    monitor : str, default="valid_loss"
        A name in the history. It is reported negated if the study's direction is the other one.
    mode : {"auto", "min", "max"}, default="auto"
        Which way `monitor` is better, as for `EarlyStopping`.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from netwrap import NeuralNetClassifier
    >>> def objective(trial):
    ...     lr = trial.suggest_float("lr", 1e-4, 1e-1, log=True)
    ...     net = NeuralNetClassifier(lr=lr, callbacks=[OptunaPruning(trial)])
    ...     return net.fit(*load_iris(return_X_y=True)).history_[-1, "valid_loss"]
    """

    run_stage = "report"  # it ends a fit without changing it
    _reports_to: int | None = None  # the id of the trial whose first fit this is
    _verdict: str | None = None  # why the trial is to be pruned, until that is raised

    def __init__(
        self, trial: _OptunaTrial | None, monitor: str = "valid_loss", mode: str = "auto"
    ) -> None:
        self.trial = trial
        self.monitor = monitor
        self.mode = mode

    @property
    def needs_validation(self) -> bool:
        return comes_from_validation(self.monitor)

    def on_train_begin(self, ctx: Context) -> None:
        import_extra("optuna", "optuna")
        trial = self.trial
        if trial is not None and not hasattr(trial, "should_prune"):
            raise TypeError(f"OptunaPruning takes the objective's trial first, got {trial!r}.")
        self._monitor = Monitor(ctx, "OptunaPruning", self.monitor, self.mode)
        self._sign = _sign_for_study(trial, self._monitor.mode)

        continues_first_fit = self._reports_to == id(trial)
        is_first_fit = continues_first_fit or id(trial) not in _REPORTED
        self._is_on = ctx.is_main and trial is not None and is_first_fit
        if not continues_first_fit:
            self._verdict = None

        if trial is None and ctx.is_main:
            warn(
                "OptunaPruning has no trial, as after pickling, so it prunes nothing. To work in "
                "parallel, give n_jobs to study.optimize and not to cross-validation."
            )
        elif not continues_first_fit and _PRUNED.pop(id(trial), None) is not None:
            warn(
                "This trial was pruned, but the TrialPruned was caught. In cross-validation, pass "
                "error_score='raise'."
            )

    def on_epoch_begin(self, ctx: Context) -> None:
        # Not in `on_epoch_end`, where raising would keep later callbacks from seeing the epoch.
        self._prune_if_due(ctx)

    def on_valid_end(self, ctx: Context, scores: dict[str, float]) -> None:
        self._report(ctx, self._monitor.after_validation(ctx, scores))
        is_within_epoch = "train_loss" not in ctx.history[-1]
        if is_within_epoch:
            self._prune_if_due(ctx)

    def on_epoch_end(self, ctx: Context) -> None:
        self._report(ctx, self._monitor.after_epoch(ctx))

    def on_train_end(self, ctx: Context) -> None:
        del self._monitor

    def _report(self, ctx: Context, value: float | None) -> None:
        trial = self.trial
        if value is None or trial is None or not self._is_on:
            return
        self._reports_to = id(trial)
        _REPORTED[id(trial)] = trial
        step = ctx.step if ctx.params["validate_every_steps"] else ctx.epoch
        try:
            trial.report(self._sign * value, step)
            if trial.should_prune():
                self._verdict = f"{self.monitor} is {value:.4g} in epoch {ctx.epoch}."
        except Exception as error:  # the storage is out of reach, or the trial is over
            self._is_on = False
            warn(f"OptunaPruning failed ({error!r}). The fit goes on without it.")

    def _prune_if_due(self, ctx: Context) -> None:
        reason = ctx.broadcast(self._verdict)  # only the main worker asks Optuna
        self._verdict = None
        if reason is None:
            return
        if self.trial is not None:
            _PRUNED[id(self.trial)] = self.trial
        raise import_extra("optuna", "optuna").TrialPruned(reason)

    def __getstate__(self) -> State:
        return {**vars(self), "trial": None}  # it holds the whole study

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        duplicate = copy.copy(self)  # without the trial, as this goes through `__getstate__`
        duplicate.trial = self.trial
        return duplicate


def _sign_for_study(trial: _OptunaTrial | None, mode: str) -> int:
    """Return -1 if the study's direction is the opposite of the monitored value's, and else 1."""
    study = getattr(trial, "study", None)  # a FixedTrial has none
    if study is None:
        return 1
    directions = study.directions
    if len(directions) > 1:
        raise ValueError("Optuna cannot prune a study with several objectives.")
    # The directions are named MINIMIZE and MAXIMIZE.
    agrees = all(direction.name.lower().startswith(mode) for direction in directions)
    return 1 if agrees else -1
