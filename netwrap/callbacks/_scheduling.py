"""torch's learning-rate schedulers, kept in step across continued and resumed fits."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer, lr_scheduler, swa_utils
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR, ReduceLROnPlateau

from netwrap._checks.catalog import refuse
from netwrap._training.callback import Callback
from netwrap._training.context import Context
from netwrap._utils.errors import did_you_mean
from netwrap._utils.nested import map_leaves
from netwrap._utils.params import check_keywords, keywords, store_arguments
from netwrap._utils.types import Params, State
from netwrap.callbacks._monitor import Monitor, comes_from_validation
from netwrap.callbacks._rules import check_choice
from netwrap.callbacks._schedule_checks import (
    Scheduler,
    counts_batches,
    overwrites_rate,
    silence_step_order_warning,
    without_weights,
)

_Policy = Callable[..., Scheduler]

_POLICIES: dict[str, _Policy] = {name: getattr(lr_scheduler, name) for name in lr_scheduler.__all__}
_POLICIES["SWALR"] = swa_utils.SWALR
_BASE_RATE = "unscheduled_lr"  # in a parameter group: the rate that its schedule began with
_RATE_TOLERANCE = 1e-6  # relative; an optimizer may keep the rate as a float32 tensor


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

    policy: str | _Policy
    step_every: str
    optimizer: str
    monitor: str | None
    # Only while a fit runs:
    _scheduler: Scheduler | None = None
    _scheduled: Optimizer
    _monitor: Monitor | None = None  # for a ReduceLROnPlateau, and no other
    # The schedule, also between fits:
    #   settings    the parameters that it was started with
    #   length      its steps if netwrap has filled them in, or else None
    #   last_epoch  the end of the fit that `length` was filled in for
    #   steps       how many it has taken
    #   cuts        by group, the product of the cuts that a ReduceLROnPlateau has made, if any
    #   rates, scheduler  the optimizer's rates and the scheduler's state, when last stored
    _state: State = {}

    def __init__(
        self,
        policy: str | _Policy,
        step_every: str = "epoch",
        *,
        optimizer: str = "optimizer",
        monitor: str | None = None,
        **kwargs: object,
    ) -> None:
        store_arguments(self, locals())

    @property
    def needs_validation(self) -> bool:
        if self.monitor is None:
            return _builds(self._policy(), ReduceLROnPlateau)
        return comes_from_validation(self.monitor)

    @property
    def depends_on_max_epochs(self) -> bool:
        return self._length_argument() is not None

    def on_train_begin(self, ctx: Context) -> None:
        check_choice("LRScheduler", "step_every", self.step_every, ("epoch", "step"))
        if self.optimizer not in ctx.optimizers:
            raise ValueError(
                f"LRScheduler's optimizer must be one of {list(ctx.optimizers)}, got "
                f"{self.optimizer!r}."
            )
        check_keywords("LRScheduler", self._policy(), self._extra_params)
        self._state = self.state_dict()  # a copy made during a fit still holds its scheduler
        optimizer = ctx.optimizers[self.optimizer]

        has_new_rate = self._has_new_rate(optimizer)
        has_same_settings = self._state.get("settings") == self._settings()
        is_same_schedule = has_same_settings and not self._has_new_end(ctx)
        if is_same_schedule and has_new_rate and self._rate_argument() in self._given_arguments():
            self._undo_new_rate(optimizer)
            has_new_rate = False
        if is_same_schedule and not has_new_rate:
            scheduler = self._continue_schedule(ctx, optimizer)
            state = dict(self._state)
        else:
            scheduler, state = self._start_schedule(ctx, optimizer, has_new_rate)

        if isinstance(scheduler, OneCycleLR) and state["length"] is None:
            self._check_cycle_is_long_enough(ctx, scheduler)
        silence_step_order_warning(optimizer)
        self._scheduler = scheduler
        self._scheduled = optimizer
        self._state = state

    @property
    def on_step_end(self) -> Callable[[Context, str], None]:
        # A hook between steps, even one that does nothing, keeps them from being replayed in runs.
        # So a schedule by epochs shows the base class's, which is never called.
        return self._after_step if self.step_every == "step" else super().on_step_end

    def _after_step(self, ctx: Context, optimizer_name: str) -> None:
        if optimizer_name == "optimizer" and self._monitor is None:
            self._step()

    def on_valid_end(self, ctx: Context, scores: dict[str, float]) -> None:
        if self._monitor is not None and self.step_every == "step":
            self._step_plateau(ctx, self._monitor.after_validation(ctx, scores))

    def on_epoch_end(self, ctx: Context) -> None:
        if self._monitor is not None:
            self._step_plateau(ctx, self._monitor.after_epoch(ctx))
        elif self.step_every == "epoch":
            self._step()

    def on_train_end(self, ctx: Context) -> None:
        self._state = self.state_dict()
        self._scheduler = None
        self._monitor = None
        del self._scheduled

    def state_dict(self) -> State:
        if self._scheduler is None:
            return self._state
        rates = _rates(self._scheduled)
        return {**self._state, "rates": rates, "scheduler": _state_of(self._scheduler)}

    def load_state_dict(self, state: State) -> None:
        self._state = state

    # Stepping

    def _step(self) -> None:
        assert self._scheduler is not None
        # A filled-in length can fall short, as when a dataset grows: the last rate then stays.
        length = self._state["length"]
        if length is not None and self._state["steps"] + 1 >= length:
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

    def _step_plateau(self, ctx: Context, value: float | None) -> None:
        """Step a `ReduceLROnPlateau`, and tell the optimizer's other schedules of a cut."""
        if value is None:
            return
        assert self._scheduler is not None
        before = _rates(self._scheduled)
        self._scheduler.step(value)
        after = _rates(self._scheduled)
        if after == before:
            return
        factors = [new / old if old != 0 else 1.0 for old, new in zip(before, after, strict=True)]
        for other in self._schedules_of_optimizer(ctx):
            if other._monitor is None:
                earlier_cuts = other._state.get("cuts", 1)
                other._state["cuts"] = np.multiply(earlier_cuts, factors).tolist()

    def _schedules_of_optimizer(self, ctx: Context) -> list["LRScheduler"]:
        """List the fit's schedules of this one's optimizer, itself included."""
        schedules = [each for each in ctx.callbacks.values() if isinstance(each, LRScheduler)]
        return [each for each in schedules if each.optimizer == self.optimizer]

    # Starting or continuing a schedule

    def _has_new_rate(self, optimizer: Optimizer) -> bool:
        """Tell whether the rate was set from outside since the schedule's last step."""
        rates = _rates(optimizer)
        last_rates = self._state.get("rates")
        if last_rates is None or len(last_rates) != len(rates):
            return optimizer.defaults.get("lr") in rates
        return not _has_rates(optimizer, last_rates)

    def _has_new_end(self, ctx: Context) -> bool:
        """Tell whether a filled-in length was for a fit that ends at another epoch."""
        planned_end = self._state.get("last_epoch")
        if planned_end is None:
            return False
        return planned_end != ctx.last_epoch and ctx.epoch < ctx.last_epoch

    def _undo_new_rate(self, optimizer: Optimizer) -> None:
        """Handle a new `lr` under a scheduler that was given a rate, such as `max_lr`."""
        was_only_set_back = _has_rates(optimizer, _base_rates(optimizer))
        if not was_only_set_back:
            argument = self._rate_argument()
            raise ValueError(
                f"The new lr would have no effect: the scheduler follows its {argument}. Set "
                f"lr back, or change the scheduler's {argument}."
            )
        _set_rates(optimizer, self._state["rates"])

    def _start_schedule(
        self, ctx: Context, optimizer: Optimizer, has_new_rate: bool
    ) -> tuple[Scheduler, State]:
        """Begin a schedule at the estimator's rates, not at what an earlier one left."""
        length = self._length_to_fill_in(ctx)
        if self._schedules_of_optimizer(ctx)[0] is self:  # the others chain onto the first
            _reset_to_base_rates(optimizer, has_new_rate)
        state = {
            "settings": self._settings(),
            "length": length,
            "last_epoch": None if length is None else ctx.last_epoch,
            "steps": 0,
        }
        unscheduled = without_weights(optimizer)  # before the scheduler sets its first rate
        scheduler = self._build_scheduler(ctx, optimizer, length)
        if self._monitor is None:
            self._check_chain(ctx, unscheduled, length)
            if length is None:
                self._check_length(ctx, unscheduled)
        return scheduler, state

    def _continue_schedule(self, ctx: Context, optimizer: Optimizer) -> Scheduler:
        """Rebuild the scheduler where it was, undoing what its constructor does to the groups."""
        groups = optimizer.param_groups
        options_by_group = copy.deepcopy(
            [{key: value for key, value in group.items() if key != "params"} for group in groups]
        )
        scheduler = self._build_scheduler(ctx, optimizer, self._state["length"])
        _load(scheduler, copy.deepcopy(self._state["scheduler"]))
        for group, options in zip(groups, options_by_group, strict=True):
            for key, value in options.items():
                _set_option(group, key, value)
        return scheduler

    def _build_scheduler(self, ctx: Context, optimizer: Optimizer, length: int | None) -> Scheduler:
        """Make and check the scheduler, and set `_monitor` for it."""
        policy = self._policy()
        given = self._given_arguments()
        monitored = self.monitor or "valid_loss"
        counts_steps = _builds(policy, OneCycleLR) and "steps_per_epoch" in given
        if counts_steps and self.step_every == "epoch":
            raise ValueError("OneCycleLR has steps_per_epoch, so it needs step_every='step'.")

        inferred = {}
        if _builds(policy, ReduceLROnPlateau):
            mode = given.get("mode", "auto")
            inferred["mode"] = Monitor(ctx, "LRScheduler", monitored, mode).mode
        scheduler = self._call_policy(optimizer, length, **inferred)
        if not all(hasattr(scheduler, name) for name in ("step", "state_dict", "load_state_dict")):
            raise TypeError(f"LRScheduler's policy must return a scheduler, got {scheduler!r}.")

        self._monitor = None
        if isinstance(scheduler, ReduceLROnPlateau):
            # A policy that is a function has chosen the mode, perhaps by torch's default.
            right_mode = None if "mode" in given else ctx.mode_of(monitored)
            if right_mode is not None and right_mode != scheduler.mode:
                raise ValueError(
                    f"The policy's ReduceLROnPlateau has mode={scheduler.mode!r}, but LRScheduler "
                    f"monitors {monitored!r}. Give it mode={right_mode!r}, or set another monitor."
                )
            self._monitor = Monitor(ctx, "LRScheduler", monitored, scheduler.mode)
        elif self.monitor is not None:
            raise ValueError(f"monitor is for ReduceLROnPlateau, not {type(scheduler).__name__}.")
        return scheduler

    def _call_policy(
        self, optimizer: Optimizer, length: int | None, **inferred: object
    ) -> Scheduler:
        """Call the policy, with the arguments that the user left open filled in."""
        arguments = {**self._extra_params, **inferred}
        if length is not None:
            arguments[str(self._length_argument())] = length
        rate_argument = self._rate_argument()
        if rate_argument is not None and rate_argument not in self._given_arguments():
            arguments[rate_argument] = _base_rates(optimizer)
        return self._policy()(optimizer, **copy.deepcopy(arguments))

    def _steps_left(self, ctx: Context) -> int | None:
        """Count the schedule's steps in the rest of the fit; `None` for a stream of no length."""
        steps_per_epoch = 1 if self.step_every == "epoch" else ctx.steps_per_epoch
        if steps_per_epoch is None:
            return None
        return steps_per_epoch * max(ctx.last_epoch - ctx.epoch, 0)

    def _length_to_fill_in(self, ctx: Context) -> int | None:
        argument = self._length_argument()
        if argument is None:
            return None
        length = self._steps_left(ctx)
        if length is None or ctx.is_partial:
            cause = "a stream without max_batches_per_epoch" if length is None else "partial_fit"
            raise ValueError(f"The length of training is unknown with {cause}: give {argument}.")
        return max(length, 1)

    # Checks of a schedule

    def _check_cycle_is_long_enough(self, ctx: Context, scheduler: OneCycleLR) -> None:
        needed = scheduler.last_epoch  # torch's name for the steps taken
        steps_left = self._steps_left(ctx)
        if steps_left is not None:
            needed += steps_left
        if needed > scheduler.total_steps:
            raise ValueError(
                f"OneCycleLR has {scheduler.total_steps} steps, but this fit needs {needed}. "
                "Raise total_steps, or leave it out to have it filled in."
            )

    def _check_length(self, ctx: Context, optimizer: Optimizer) -> None:
        """Refuse a schedule of which the fit would run only the start, as it counts batches."""
        is_one_of_several_fits = ctx.is_partial or ctx.params["warm_start"] or ctx.epoch > 0
        if self.step_every == "step" or is_one_of_several_fits:
            return
        make = functools.partial(self._call_policy, length=None)
        finding = counts_batches(make, optimizer, ctx.last_epoch, ctx.steps_per_epoch or 0)
        if finding is not None:
            refuse(
                ctx.params,
                "schedule_length",
                f"LRScheduler's schedule {finding}, but it steps once an epoch, so only "
                f"{ctx.last_epoch} of its steps would run. If it counts batches, set "
                "step_every='step'. Otherwise shorten it, or raise max_epochs.",
            )

    def _check_chain(self, ctx: Context, optimizer: Optimizer, length: int | None) -> None:
        """Refuse two schedules of which one undoes the other. The later of the two calls this."""
        schedules = self._schedules_of_optimizer(ctx)
        earlier = schedules[: schedules.index(self)]
        chain = [(each, each._state["length"]) for each in earlier if each._monitor is None]
        if not chain:
            return
        chain.append((self, length))
        for schedule, its_length in chain:
            make = functools.partial(schedule._call_policy, length=its_length)
            if overwrites_rate(make, optimizer):
                name = schedule._settings()["policy"]
                raise ValueError(
                    f"The schedule {name} sets the rate whatever it was, so "
                    f"it would undo the other LRScheduler of {self.optimizer!r}. Write both as one "
                    "LambdaLR, or use schedulers that chain, such as LinearLR for a warm-up."
                )

    # The parameters

    def _policy(self) -> _Policy:
        policy = _POLICIES.get(self.policy) if isinstance(self.policy, str) else self.policy
        if not callable(policy):
            raise ValueError(
                "LRScheduler's policy must be a scheduler class, its name, or a function of the "
                f"optimizer; got {self.policy!r}.{did_you_mean(str(self.policy), _POLICIES)}"
            )
        return policy

    def _given_arguments(self) -> Params:
        """Return the user's arguments for the scheduler, with those of a `functools.partial`."""
        return {**getattr(self.policy, "keywords", {}), **self._extra_params}

    def _length_argument(self) -> str | None:
        """Name the argument that takes the schedule's length, if the user left it open."""
        policy = self._policy()
        if _builds(policy, lr_scheduler.PolynomialLR):  # its default ends training after 5 steps
            names = ["total_iters"]
        else:
            accepted, _ = keywords(policy)
            names = [name for name in ("T_max", "total_steps") if name in accepted]
        given = self._given_arguments()
        # OneCycleLR also takes its length as `epochs` times `steps_per_epoch`.
        if not names or "epochs" in given or any(name in given for name in names):
            return None
        return names[0]

    def _rate_argument(self) -> str | None:
        """Name the argument that the scheduler follows in place of the optimizer's rate."""
        policy = self._policy()
        if _builds(policy, OneCycleLR):
            return "max_lr"
        if _builds(policy, CyclicLR):
            return "base_lr"
        return None

    def _settings(self) -> State:
        """Describe the parameters in values that can be stored."""
        policy = getattr(self.policy, "func", self._policy())
        params = {**self._given_arguments(), **self.get_params(), "policy": policy}
        settings: State = map_leaves(_storable, params)
        return settings


def _state_of(scheduler: Scheduler) -> State:
    """Return a `state_dict` without the schedulers in it, as a warm-up holds the one after it."""
    state = dict(scheduler.state_dict())
    for key, value in state.items():
        if isinstance(value, lr_scheduler.LRScheduler):
            state[key] = _state_of(value)
    return state


def _load(scheduler: Any, state: dict[str, Any]) -> None:
    for key, stored in state.items():
        inner = getattr(scheduler, key, None)
        if isinstance(inner, lr_scheduler.LRScheduler):
            _load(inner, stored)
            state[key] = inner
    scheduler.load_state_dict(state)


def _builds(policy: _Policy, kind: type) -> bool:
    """Tell whether a policy is the class `kind`, a subclass, or a `functools.partial` of one."""
    unwrapped = getattr(policy, "func", policy)
    return isinstance(unwrapped, type) and issubclass(unwrapped, kind)


def _storable(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return value.tolist()
    if isinstance(value, int | float | str | None):
        return value
    return getattr(value, "__name__", type(value).__name__)


# The rates of an optimizer's parameter groups


def _rates(optimizer: Optimizer) -> list[float]:
    return [float(group["lr"]) for group in optimizer.param_groups]


def _base_rates(optimizer: Optimizer) -> list[float]:
    return [group.get(_BASE_RATE, float(group["lr"])) for group in optimizer.param_groups]


def _has_rates(optimizer: Optimizer, rates: list[float]) -> bool:
    pairs = zip(_rates(optimizer), rates, strict=True)
    return all(math.isclose(actual, rate, rel_tol=_RATE_TOLERANCE) for actual, rate in pairs)


def _set_rates(optimizer: Optimizer, rates: list[float]) -> None:
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        _set_option(group, "lr", rate)


def _reset_to_base_rates(optimizer: Optimizer, has_new_rate: bool) -> None:
    """Undo what an earlier schedule did to the rates. A new rate becomes the base."""
    for group in optimizer.param_groups:
        group.pop("initial_lr", None)  # torch's schedulers would start from it
        if has_new_rate or _BASE_RATE not in group:
            group[_BASE_RATE] = float(group["lr"])
        _set_option(group, "lr", group[_BASE_RATE])


def _set_option(group: State, key: str, value: object) -> None:
    if isinstance(group.get(key), torch.Tensor):  # the user gave it as one, and it stays that one
        group[key].copy_(torch.as_tensor(value, dtype=group[key].dtype))
    else:
        group[key] = value
