"""Reporting to an Optuna trial, and ending the fit if it is hopeless."""

import copy
import weakref
from typing import Any, Self

from netwrap._training.callback import Callback
from netwrap._training.context import Context
from netwrap._utils.errors import import_extra, warn
from netwrap.callbacks._monitor import Monitor, comes_from_validation

# The trials that a fit has reported to, and those that it has pruned. By id: not all are hashable.
_REPORTED: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_PRUNED: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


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
    _verdict: str | None = None

    def __init__(self, trial: Any, monitor: str = "valid_loss", mode: str = "auto") -> None:
        self.trial = trial
        self.monitor = monitor
        self.mode = mode

    @property
    def needs_validation(self) -> bool:
        return comes_from_validation(self.monitor)

    def on_train_begin(self, ctx: Context) -> None:
        import_extra("optuna", "optuna")
        trial, is_own = self.trial, self._reports_to == id(self.trial)
        if trial is not None and not hasattr(trial, "should_prune"):
            raise TypeError(f"OptunaPruning takes the objective's trial first, got {trial!r}.")
        self._monitor = Monitor(ctx, "OptunaPruning", self.monitor, self.mode)
        directions = trial.study.directions if hasattr(trial, "study") else []
        if len(directions) > 1:
            raise ValueError("Optuna cannot prune a study with several objectives.")
        is_opposed = any(each.name[:3].lower() != self._monitor.mode for each in directions)
        self._sign = -1 if is_opposed else 1
        self._is_on = ctx.is_main and trial is not None and (is_own or id(trial) not in _REPORTED)
        self._verdict = self._verdict if is_own else None
        if trial is None and ctx.is_main:
            warn(
                "OptunaPruning has no trial, as after pickling, so it prunes nothing. To work in "
                "parallel, give n_jobs to study.optimize and not to cross-validation."
            )
        elif not is_own and _PRUNED.pop(id(trial), None) is not None:
            warn(
                "This trial was pruned, but the TrialPruned was caught. In cross-validation, pass "
                "error_score='raise'."
            )

    def on_epoch_begin(self, ctx: Context) -> None:
        self._prune_if_due(ctx)  # only now have all other callbacks seen the last epoch

    def on_valid_end(self, ctx: Context, scores: dict[str, float]) -> None:
        self._report(ctx, self._monitor.after_validation(ctx, scores))
        if "train_loss" not in ctx.history[-1]:  # inside an epoch
            self._prune_if_due(ctx)

    def on_epoch_end(self, ctx: Context) -> None:
        self._report(ctx, self._monitor.after_epoch(ctx))

    def on_train_end(self, ctx: Context) -> None:
        del self._monitor

    def _report(self, ctx: Context, value: float | None) -> None:
        if value is None or not self._is_on:
            return
        self._reports_to, _REPORTED[id(self.trial)] = id(self.trial), self.trial
        step = ctx.step if ctx.params["validate_every_steps"] else ctx.epoch
        try:
            self.trial.report(self._sign * value, step)
            if self.trial.should_prune():
                self._verdict = f"{self.monitor} is {value:.4g} in epoch {ctx.epoch}."
        except Exception as error:  # the storage is out of reach, or the trial is over
            self._is_on = False
            warn(f"OptunaPruning failed ({error!r}). The fit goes on without it.")

    def _prune_if_due(self, ctx: Context) -> None:
        verdict, self._verdict = ctx.broadcast(self._verdict), None
        if verdict:
            if self.trial is not None:
                _PRUNED[id(self.trial)] = self.trial
            raise import_extra("optuna", "optuna").TrialPruned(verdict)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "trial": None}  # it holds the whole study

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = copy.copy(self)
        twin.trial = self.trial
        return twin
