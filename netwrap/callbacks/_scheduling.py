"""torch's learning-rate schedulers, kept in step across continued and resumed fits."""

import copy
import math
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer, lr_scheduler, swa_utils
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR, ReduceLROnPlateau

from netwrap._training.callback import Callback
from netwrap._training.context import Context
from netwrap._utils.errors import did_you_mean, warn
from netwrap._utils.nested import map_leaves
from netwrap._utils.params import check_keywords, keywords
from netwrap.callbacks._monitor import Monitor, comes_from_validation

_POLICIES = {name: getattr(lr_scheduler, name) for name in lr_scheduler.__all__}
_POLICIES["SWALR"] = swa_utils.SWALR
_BASE_RATE = "unscheduled_lr"  # in a parameter group: the rate that its schedule began with


class LRScheduler(Callback):
    """Change the learning rate by any torch scheduler.

    A continued fit carries the schedule on. It starts a new one if ``lr`` or the scheduler's
    arguments have changed, or if the schedule's length was filled in.

    Parameters
    ----------
    policy : class, str or callable
        A scheduler class, its name in ``torch.optim.lr_scheduler``, or a function that takes the
        optimizer and returns a scheduler (as for ``SequentialLR``).
    step_every : {"epoch", "step"}, default="epoch"
        ``"step"`` is each step of the main optimizer; for ``ReduceLROnPlateau``, each validation.
    optimizer : str, default="optimizer"
        The optimizer to schedule, such as ``"critic_optimizer"``.
    monitor : str, optional
        What ``ReduceLROnPlateau`` follows; ``"valid_loss"`` by default. Its ``mode`` is
        inferred as in `EarlyStopping`.
    **kwargs
        The scheduler's arguments. Unless given, ``total_steps``, ``T_max`` and ``PolynomialLR``'s
        ``total_iters`` are the length of the fit, and ``OneCycleLR``'s ``max_lr`` and
        ``CyclicLR``'s ``base_lr`` are the optimizer's rate.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from netwrap import NeuralNetClassifier
    >>> halving = LRScheduler("StepLR", step_size=5, gamma=0.5)
    >>> net = NeuralNetClassifier(callbacks=[halving], lr=0.02, max_epochs=15, random_state=0)
    >>> net.fit(*load_iris(return_X_y=True)).history_[::5, "lr"]
    [0.02, 0.01, 0.005]
    """

    run_stage = "control"

    policy: Any
    step_every: str
    optimizer: str
    monitor: str | None
    _scheduler: Any = None  # only while a fit runs; between fits, `_state` holds the schedule
    _monitor: Monitor | None = None
    _state: dict[str, Any] = {}

    def __init__(
        self,
        policy: Any,
        step_every: str = "epoch",
        *,
        optimizer: str = "optimizer",
        monitor: str | None = None,
        **kwargs: Any,
    ) -> None:
        self._store(locals())

    @property
    def needs_validation(self) -> bool:
        if self.monitor is None:
            return _is_a(self._policy(), ReduceLROnPlateau)
        return comes_from_validation(self.monitor)

    @property
    def depends_on_max_epochs(self) -> bool:
        return self._length_argument() is not None

    def on_train_begin(self, ctx: Context) -> None:
        if self.step_every not in ("epoch", "step"):
            raise ValueError(f"step_every must be 'epoch' or 'step', got {self.step_every!r}.")
        if self.optimizer not in ctx.optimizers:
            raise ValueError(
                f"LRScheduler's optimizer must be one of {list(ctx.optimizers)}, got "
                f"{self.optimizer!r}."
            )
        check_keywords("LRScheduler", self._policy(), self._extra_params)
        optimizer, state = ctx.optimizers[self.optimizer], self._state
        new_rate = self._has_new_rate(optimizer)
        same = state.get("settings") == self._settings() and not self._has_new_end(ctx)
        own_rate = self._rate_argument()
        if same and new_rate and own_rate in self._given():
            warn(f"The new lr has no effect: the scheduler follows its {own_rate}.")
            _set_rates(optimizer, state["rates"])
            new_rate = False
        if same and not new_rate:
            scheduler = self._carry_on(ctx, optimizer)
        else:
            scheduler, state = self._start(ctx, optimizer, new_rate)
        if isinstance(scheduler, OneCycleLR) and state["length"] is None:
            needed = scheduler.last_epoch + (self._steps_left(ctx) or 0)
            per_step = ctx.last_epoch * (ctx.steps_per_epoch or 0)
            if self.step_every == "epoch" and needed < scheduler.total_steps == per_step:
                warn(
                    f"OneCycleLR's total_steps={per_step} counts this fit's batches, but it steps "
                    "once an epoch. Set step_every='step'."
                )
            if needed > scheduler.total_steps:
                raise ValueError(
                    f"OneCycleLR has {scheduler.total_steps} steps, but this fit needs {needed}. "
                    "Raise total_steps, or leave it out to have it filled in."
                )
        _allow_any_step(optimizer)
        self._scheduler, self._scheduled, self._state = scheduler, optimizer, dict(state)

    @property
    def on_step_end(self) -> Any:  # an idle hook would keep steps from being taken in runs
        return self._after_step if self.step_every == "step" else super().on_step_end

    def _after_step(self, ctx: Context, optimizer_name: str) -> None:
        if optimizer_name == "optimizer" and self._monitor is None:
            self._step()

    def on_valid_end(self, ctx: Context, scores: dict[str, float]) -> None:
        if self._monitor is not None and self.step_every == "step":
            self._step_on(self._monitor.after_validation(ctx, scores))

    def on_epoch_end(self, ctx: Context) -> None:
        if self._monitor is not None:
            self._step_on(self._monitor.after_epoch(ctx))
        elif self.step_every == "epoch":
            self._step()

    def on_train_end(self, ctx: Context) -> None:
        self._state, self._scheduler, self._monitor = self.state_dict(), None, None
        del self._scheduled

    def state_dict(self) -> dict[str, Any]:
        if self._scheduler is None:
            return self._state
        rates = _rates(self._scheduled)
        return {**self._state, "rates": rates, "scheduler": _state_of(self._scheduler)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = state

    def _step(self) -> None:
        # A filled-in length can fall short, as when a dataset grows: the last rate then stays.
        if self._state["length"] is None or self._state["steps"] + 1 < self._state["length"]:
            self._state["steps"] += 1
            self._scheduler.step()

    def _step_on(self, value: float | None) -> None:
        if value is not None:
            self._scheduler.step(value)

    def _start(self, ctx: Context, optimizer: Optimizer, new_rate: bool) -> tuple[Any, Any]:
        """Begin a schedule at the estimator's rates, not at what an earlier one left."""
        length = self._fill_length(ctx)
        first = next(
            each
            for each in ctx.callbacks.values()
            if isinstance(each, LRScheduler) and each.optimizer == self.optimizer
        )
        for group in optimizer.param_groups if first is self else ():  # others chain onto it
            group.pop("initial_lr", None)
            if new_rate or _BASE_RATE not in group:
                group[_BASE_RATE] = float(group["lr"])
            _assign(group, "lr", group[_BASE_RATE])
        end = None if length is None else ctx.last_epoch
        state = {"settings": self._settings(), "length": length, "last_epoch": end, "steps": 0}
        return self._build(ctx, optimizer, length), state

    def _carry_on(self, ctx: Context, optimizer: Optimizer) -> Any:
        """Rebuild the scheduler where it was, undoing what its constructor does to the groups."""
        groups = optimizer.param_groups
        options = copy.deepcopy([{k: v for k, v in g.items() if k != "params"} for g in groups])
        scheduler = self._build(ctx, optimizer, self._state["length"])
        _load(scheduler, copy.deepcopy(self._state["scheduler"]))
        for group, before in zip(groups, options, strict=True):
            for key, value in before.items():
                _assign(group, key, value)
        return scheduler

    def _build(self, ctx: Context, optimizer: Optimizer, length: int | None) -> Any:
        policy, given, arguments = self._policy(), self._given(), dict(self._extra_params)
        name = self.monitor or "valid_loss"
        if length is not None:
            arguments[str(self._length_argument())] = length
        if (rate := self._rate_argument()) and rate not in given:
            arguments[rate] = [g.get(_BASE_RATE, float(g["lr"])) for g in optimizer.param_groups]
        if _is_a(policy, OneCycleLR) and "steps_per_epoch" in given and self.step_every == "epoch":
            raise ValueError("OneCycleLR has steps_per_epoch, so it needs step_every='step'.")
        if _is_a(policy, ReduceLROnPlateau):
            arguments["mode"] = Monitor(ctx, "LRScheduler", name, given.get("mode", "auto")).mode
        scheduler = policy(optimizer, **copy.deepcopy(arguments))
        if not all(hasattr(scheduler, each) for each in ("step", "state_dict", "load_state_dict")):
            raise TypeError(f"LRScheduler's policy must return a scheduler, got {scheduler!r}.")
        self._monitor = None
        if isinstance(scheduler, ReduceLROnPlateau):
            if "mode" not in given and (better := ctx.mode_of(name)) not in (None, scheduler.mode):
                raise ValueError(
                    f"The policy's ReduceLROnPlateau has mode={scheduler.mode!r}, but LRScheduler "
                    f"monitors {name!r}. Give it mode={better!r}, or set another monitor."
                )
            self._monitor = Monitor(ctx, "LRScheduler", name, scheduler.mode)
        elif self.monitor is not None:
            raise ValueError(f"monitor is for ReduceLROnPlateau, not {type(scheduler).__name__}.")
        return scheduler

    def _has_new_rate(self, optimizer: Optimizer) -> bool:
        rates, left = _rates(optimizer), self._state.get("rates")
        if left is None or len(left) != len(rates):
            return optimizer.defaults.get("lr") in rates
        # An optimizer may keep the rate as a float32 tensor.
        return not all(math.isclose(a, b, rel_tol=1e-6) for a, b in zip(rates, left, strict=True))

    def _has_new_end(self, ctx: Context) -> bool:
        planned, last = self._state.get("last_epoch"), ctx.last_epoch
        return planned not in (None, last) and ctx.epoch < last

    def _steps_left(self, ctx: Context) -> int | None:
        per_epoch = 1 if self.step_every == "epoch" else ctx.steps_per_epoch
        return per_epoch and per_epoch * max(ctx.last_epoch - ctx.epoch, 0)

    def _fill_length(self, ctx: Context) -> int | None:
        name, length = self._length_argument(), self._steps_left(ctx)
        if name is None:
            return None
        if length is None or ctx.is_partial:
            unknown = "a stream without max_batches_per_epoch" if length is None else "partial_fit"
            raise ValueError(f"The length of training is unknown with {unknown}: give {name}.")
        return max(length, 1)

    def _length_argument(self) -> str | None:
        """Name the argument that takes the schedule's length, if the user left it open."""
        policy, given = self._policy(), self._given()
        names = {"total_steps", "T_max"} & set(keywords(policy)[0])
        if _is_a(policy, lr_scheduler.PolynomialLR):  # its default ends training after 5 steps
            names = {"total_iters"}
        return None if {*names, "epochs"} & given.keys() else min(names, default=None)

    def _rate_argument(self) -> str | None:
        """Name the argument that stands in for the optimizer's rate."""
        policy = self._policy()
        if _is_a(policy, OneCycleLR):
            return "max_lr"
        return "base_lr" if _is_a(policy, CyclicLR) else None

    def _given(self) -> dict[str, Any]:
        return {**getattr(self.policy, "keywords", {}), **self._extra_params}

    def _settings(self) -> dict[str, Any]:
        """Describe the parameters in values that can be stored."""
        policy = getattr(self.policy, "func", self._policy())
        settings: dict[str, Any] = map_leaves(
            _describe, {**self._given(), **self.get_params(), "policy": policy}
        )
        return settings

    def _policy(self) -> Any:
        policy = _POLICIES.get(self.policy) if isinstance(self.policy, str) else self.policy
        if not callable(policy):
            raise ValueError(
                "LRScheduler's policy must be a scheduler class, its name, or a function of the "
                f"optimizer; got {self.policy!r}.{did_you_mean(str(self.policy), _POLICIES)}"
            )
        return policy


def _state_of(scheduler: Any) -> dict[str, Any]:
    """Return a `state_dict` without the schedulers in it, as a warm-up holds the one after it."""
    items = scheduler.state_dict().items()
    return {k: _state_of(x) if isinstance(x, lr_scheduler.LRScheduler) else x for k, x in items}


def _load(scheduler: Any, state: dict[str, Any]) -> None:
    for key, stored in state.items():
        inner = getattr(scheduler, key, None)
        if isinstance(inner, lr_scheduler.LRScheduler):
            _load(inner, stored if isinstance(stored, dict) else _state_of(stored))
            state[key] = inner
    scheduler.load_state_dict(state)


def _is_a(policy: Any, kind: type) -> bool:
    policy = getattr(policy, "func", policy)
    return isinstance(policy, type) and issubclass(policy, kind)


def _describe(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return value.tolist()
    if isinstance(value, int | float | str | None):
        return value
    return getattr(value, "__name__", type(value).__name__)


def _rates(optimizer: Optimizer) -> list[float]:
    return [float(group["lr"]) for group in optimizer.param_groups]


def _set_rates(optimizer: Optimizer, rates: list[float]) -> None:
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        _assign(group, "lr", rate)


def _assign(group: dict[str, Any], key: str, value: Any) -> None:
    if isinstance(group.get(key), torch.Tensor):  # the user gave it as one
        group[key].copy_(torch.as_tensor(value, dtype=group[key].dtype))
    else:
        group[key] = value


def _allow_any_step(optimizer: Optimizer) -> None:
    """Set torch's private flag, without which it warns of steps that bypass its wrapper."""
    optimizer._opt_called = True  # type: ignore[attr-defined]
