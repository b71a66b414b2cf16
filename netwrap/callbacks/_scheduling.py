"""torch's learning-rate schedulers, kept in step across continued and resumed fits."""

import copy
import functools
import math
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer, lr_scheduler, swa_utils
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR, ReduceLROnPlateau

from netwrap._checks.names import refuse
from netwrap._training.callback import Callback
from netwrap._training.context import Context
from netwrap._utils.errors import did_you_mean
from netwrap._utils.nested import map_leaves
from netwrap._utils.params import check_keywords, keywords
from netwrap.callbacks._monitor import Monitor, comes_from_validation
from netwrap.callbacks._schedule_checks import (
    allow_any_step,
    counts_batches,
    idle_copy,
    overwrites_rate,
)

_POLICIES = {name: getattr(lr_scheduler, name) for name in lr_scheduler.__all__}
_POLICIES["SWALR"] = swa_utils.SWALR
_BASE_RATE = "unscheduled_lr"  # in a parameter group: the rate that its schedule began with


class LRScheduler(Callback):
    """Change the learning rate by any torch scheduler.

    A continued fit carries the schedule on. It starts a new one if ``lr`` or the scheduler's
    arguments have changed, or if the schedule's length was filled in. The cuts of a
    ``ReduceLROnPlateau`` multiply any other schedule of the same optimizer.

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
        self._state = self.state_dict()  # a copy made during a fit still holds its scheduler
        optimizer, state = ctx.optimizers[self.optimizer], self._state
        new_rate = self._has_new_rate(optimizer)
        same = state.get("settings") == self._settings() and not self._has_new_end(ctx)
        own_rate = self._rate_argument()
        if same and new_rate and own_rate in self._given():
            if not _has_rates(optimizer, _base_rates(optimizer)):  # else lr was set back
                raise ValueError(
                    f"The new lr would have no effect: the scheduler follows its {own_rate}. Set "
                    f"lr back, or change the scheduler's {own_rate}."
                )
            _set_rates(optimizer, state["rates"])
            new_rate = False
        if same and not new_rate:
            scheduler = self._carry_on(ctx, optimizer)
        else:
            scheduler, state = self._start(ctx, optimizer, new_rate)
        if isinstance(scheduler, OneCycleLR) and state["length"] is None:
            needed = scheduler.last_epoch + (self._steps_left(ctx) or 0)
            if needed > scheduler.total_steps:
                raise ValueError(
                    f"OneCycleLR has {scheduler.total_steps} steps, but this fit needs {needed}. "
                    "Raise total_steps, or leave it out to have it filled in."
                )
        allow_any_step(optimizer)
        self._scheduler, self._scheduled, self._state = scheduler, optimizer, dict(state)

    @property
    def on_step_end(self) -> Any:  # an idle hook would keep steps from being taken in runs
        return self._after_step if self.step_every == "step" else super().on_step_end

    def _after_step(self, ctx: Context, optimizer_name: str) -> None:
        if optimizer_name == "optimizer" and self._monitor is None:
            self._step()

    def on_valid_end(self, ctx: Context, scores: dict[str, float]) -> None:
        if self._monitor is not None and self.step_every == "step":
            self._step_on(ctx, self._monitor.after_validation(ctx, scores))

    def on_epoch_end(self, ctx: Context) -> None:
        if self._monitor is not None:
            self._step_on(ctx, self._monitor.after_epoch(ctx))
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
        if self._state["length"] is not None and self._state["steps"] + 1 >= self._state["length"]:
            return
        self._state["steps"] += 1
        cuts = self._state.get("cuts")
        if cuts is None:
            self._scheduler.step()
            return
        # Some schedulers go on from the present rate and others overwrite it. Both kinds keep a
        # plateau's cuts if those are taken out for the step.
        _set_rates(self._scheduled, np.divide(_rates(self._scheduled), cuts).tolist())
        self._scheduler.step()
        _set_rates(self._scheduled, np.multiply(_rates(self._scheduled), cuts).tolist())

    def _step_on(self, ctx: Context, value: float | None) -> None:
        """Step a `ReduceLROnPlateau`, and tell the optimizer's other schedules of a cut."""
        if value is None:
            return
        before = _rates(self._scheduled)
        self._scheduler.step(value)
        after = _rates(self._scheduled)
        if after == before:
            return
        factors = [new / old if new else 1.0 for old, new in zip(before, after, strict=True)]
        for other in self._of_same_optimizer(ctx):
            if other._monitor is None:
                other._state["cuts"] = np.multiply(other._state.get("cuts", 1), factors).tolist()

    def _of_same_optimizer(self, ctx: Context) -> list["LRScheduler"]:
        """List the fit's schedules of this one's optimizer, itself included."""
        schedules = [each for each in ctx.callbacks.values() if isinstance(each, LRScheduler)]
        return [each for each in schedules if each.optimizer == self.optimizer]

    def _check_length(self, ctx: Context, optimizer: Optimizer) -> None:
        """Refuse a schedule of which the fit would run only the start, as it counts batches."""
        may_go_on = ctx.is_partial or ctx.params["warm_start"]
        if self.step_every == "step" or may_go_on or ctx.epoch:
            return
        make = functools.partial(self._make, length=None)
        if finding := counts_batches(make, optimizer, ctx.last_epoch, ctx.steps_per_epoch or 0):
            refuse(
                ctx.params,
                "schedule_length",
                f"LRScheduler's schedule {finding}, but it steps once an epoch, so only "
                f"{ctx.last_epoch} of its steps would run. If it counts batches, set "
                "step_every='step'. Otherwise shorten it, or raise max_epochs.",
            )

    def _check_chain(self, ctx: Context, optimizer: Optimizer, length: int | None) -> None:
        """Refuse two schedules of which one undoes the other. The later of the two calls this."""
        schedules = self._of_same_optimizer(ctx)
        earlier = schedules[: schedules.index(self)]
        lengths = [(each, each._state["length"]) for each in earlier if each._monitor is None]
        if not lengths:
            return
        for each, its_length in [*lengths, (self, length)]:
            if overwrites_rate(functools.partial(each._make, length=its_length), optimizer):
                raise ValueError(
                    f"The schedule {each._settings()['policy']} sets the rate whatever it was, so "
                    f"it would undo the other LRScheduler of {self.optimizer!r}. Write both as one "
                    "LambdaLR, or use schedulers that chain, such as LinearLR for a warm-up."
                )

    def _start(self, ctx: Context, optimizer: Optimizer, new_rate: bool) -> tuple[Any, Any]:
        """Begin a schedule at the estimator's rates, not at what an earlier one left."""
        length = self._fill_length(ctx)
        first = self._of_same_optimizer(ctx)[0]
        for group in optimizer.param_groups if first is self else ():  # others chain onto it
            group.pop("initial_lr", None)
            if new_rate or _BASE_RATE not in group:
                group[_BASE_RATE] = float(group["lr"])
            _assign(group, "lr", group[_BASE_RATE])
        end = None if length is None else ctx.last_epoch
        state = {"settings": self._settings(), "length": length, "last_epoch": end, "steps": 0}
        unscheduled = idle_copy(optimizer)
        scheduler = self._build(ctx, optimizer, length)
        if self._monitor is None:
            self._check_chain(ctx, unscheduled, length)
            if length is None:
                self._check_length(ctx, unscheduled)
        return scheduler, state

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

    def _make(self, optimizer: Optimizer, length: int | None, **more: Any) -> Any:
        """Call the policy, with the arguments that the user left open filled in."""
        arguments = {**self._extra_params, **more}
        if length is not None:
            arguments[str(self._length_argument())] = length
        if (rate := self._rate_argument()) and rate not in self._given():
            arguments[rate] = _base_rates(optimizer)
        return self._policy()(optimizer, **copy.deepcopy(arguments))

    def _build(self, ctx: Context, optimizer: Optimizer, length: int | None) -> Any:
        policy, given = self._policy(), self._given()
        name = self.monitor or "valid_loss"
        more = {}
        if _is_a(policy, OneCycleLR) and "steps_per_epoch" in given and self.step_every == "epoch":
            raise ValueError("OneCycleLR has steps_per_epoch, so it needs step_every='step'.")
        if _is_a(policy, ReduceLROnPlateau):
            more["mode"] = Monitor(ctx, "LRScheduler", name, given.get("mode", "auto")).mode
        scheduler = self._make(optimizer, length, **more)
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
        return not _has_rates(optimizer, left)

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
            _load(inner, stored)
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


def _base_rates(optimizer: Optimizer) -> list[float]:
    return [group.get(_BASE_RATE, float(group["lr"])) for group in optimizer.param_groups]


def _has_rates(optimizer: Optimizer, rates: list[float]) -> bool:
    # An optimizer may keep the rate as a float32 tensor.
    pairs = zip(_rates(optimizer), rates, strict=True)
    return all(math.isclose(a, b, rel_tol=1e-6) for a, b in pairs)


def _set_rates(optimizer: Optimizer, rates: list[float]) -> None:
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        _assign(group, "lr", rate)


def _assign(group: dict[str, Any], key: str, value: Any) -> None:
    if isinstance(group.get(key), torch.Tensor):  # the user gave it as one
        group[key].copy_(torch.as_tensor(value, dtype=group[key].dtype))
    else:
        group[key] = value
