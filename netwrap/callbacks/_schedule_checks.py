"""What a schedule would do, found by a dry run on an optimizer that trains nothing."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch.optim import Optimizer

from netwrap._model.snapshot import ignoring_errors
from netwrap._utils.types import State

_MOST_STEPS = 100_000  # that a dry run takes
_LONGEST_WARM_UP = 40  # epochs; a longer one that a fit hardly enters is taken to count batches
_FEWEST_BATCHES = 4  # in an epoch; with fewer, a count of batches passes for one of epochs
_HARDLY_DECAYED = 0.75  # of the peak rate
# Shares of the fit's batches. A user who counts them may miss the validation split, or the last
# batch of each epoch.
_LOWEST_COUNT = 0.75
_HIGHEST_COUNT = 1.3
_STEPS_TO_COMPARE = 100
_ROUNDING_MARGIN = 1.001  # the steps of a linear decay differ by less than this factor


class Scheduler(Protocol):
    """What netwrap needs of a scheduler, which need not derive from torch's."""

    def step(self, *args: Any, **kwargs: Any) -> object: ...

    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State, /) -> object: ...


MakeScheduler = Callable[[Optimizer], Scheduler]


def counts_batches(
    make: MakeScheduler, optimizer: Optimizer, n_epochs: int, steps_per_epoch: int
) -> str | None:
    """Say why a schedule that steps once an epoch seems to be made for batches, if it does."""
    upcoming = _dry_run(make, optimizer)
    rates: list[float] = []  # of each epoch of the fit, and of the one after it
    peak = 0.0
    for rate in itertools.islice(upcoming, n_epochs + 1):
        rates.append(rate)
        peak = max(peak, rate)
        if rate < _HARDLY_DECAYED * peak:  # the schedule has its effect within the fit
            return None
    if len(rates) <= n_epochs:  # it ends within the fit
        return None

    if rates[-1] > rates[-2]:
        _extend_while_monotonic(rates, upcoming, rising=True, limit=_MOST_STEPS)
        warm_up_steps = len(rates) - 1
        fit_stays_below_half = max(rates[:n_epochs]) < rates[-1] / 2
        if warm_up_steps > _LONGEST_WARM_UP and fit_stays_below_half:
            return f"warms up for {warm_up_steps} steps"
    elif _flattens(rates[rates.index(peak) :]):
        return None  # as an exponential decay does, which has no end to look for

    if steps_per_epoch < _FEWEST_BATCHES:
        return None
    fewest = _LOWEST_COUNT * n_epochs * steps_per_epoch
    most = _HIGHEST_COUNT * n_epochs * steps_per_epoch
    # One more rate than steps, and another to see that the decay has stopped.
    limit = min(math.ceil(most) + 2, _MOST_STEPS)
    _extend_while_monotonic(rates, upcoming, rising=False, limit=limit)
    length = len(rates) - 1
    has_ended = len(rates) < limit and rates[-1] < _HARDLY_DECAYED * max(rates)
    if has_ended and fewest <= length <= most:
        return f"ends after {length} steps, and this fit has {n_epochs * steps_per_epoch} batches"
    return None


def overwrites_rate(make: MakeScheduler, optimizer: Optimizer) -> bool:
    """Tell whether a scheduler sets the rate whatever it was, as `LambdaLR` does."""
    baseline = _dry_run(make, optimizer)
    with_cuts = _dry_run(make, optimizer, factor=0.5)
    pairs = itertools.islice(zip(baseline, with_cuts, strict=False), 1, _STEPS_TO_COMPARE)
    ignores_cut = [rate != 0 and rate == cut_rate for rate, cut_rate in pairs]
    # One step alone does not count: a cosine ends at its floor from any rate.
    return any(first and second for first, second in itertools.pairwise(ignores_cut))


def without_weights(optimizer: Optimizer) -> Optimizer:
    """Return an optimizer with the same groups and options, and none of the weights."""
    groups = []
    for group in optimizer.param_groups:
        options = {key: _copy_if_tensor(value) for key, value in group.items()}
        groups.append({**options, "params": [torch.zeros(())]})
    dummy = Optimizer(groups, dict(getattr(optimizer, "defaults", {})))
    silence_step_order_warning(dummy)
    return dummy


def silence_step_order_warning(optimizer: Optimizer) -> None:
    """Set torch's private flag, without which it warns of steps that bypass its wrapper."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def _copy_if_tensor(option: object) -> object:
    """Copy a rate that is a tensor, which schedulers change in place."""
    return option.detach().clone() if isinstance(option, torch.Tensor) else option


def _flattens(rates: list[float]) -> bool:
    """Tell whether a decay's last step is smaller than its first, by more than rounding."""
    if len(rates) <= 2:
        return False
    first_step = rates[0] - rates[1]
    last_step = rates[-2] - rates[-1]
    return first_step > _ROUNDING_MARGIN * last_step


def _extend_while_monotonic(
    rates: list[float], upcoming: Iterator[float], *, rising: bool, limit: int
) -> None:
    """Extend `rates`, up to `limit` of them, for as long as they strictly rise, or fall."""
    for rate in itertools.islice(upcoming, max(limit - len(rates), 0)):
        goes_on = rate > rates[-1] if rising else rate < rates[-1]
        if not goes_on:
            return
        rates.append(rate)


def _dry_run(make: MakeScheduler, optimizer: Optimizer, factor: float = 1.0) -> Iterator[float]:
    """Yield the first group's rate at each step, multiplying it by `factor` between steps."""
    dummy = without_weights(optimizer)
    group = dummy.param_groups[0]
    scheduler = None
    with ignoring_errors():  # a user's scheduler may need the real optimizer
        scheduler = make(dummy)
    if scheduler is None:
        return
    while True:
        yield float(group["lr"])
        group["lr"] = group["lr"] * factor
        try:
            scheduler.step()
        except Exception:  # past its end, as OneCycleLR says by a ValueError
            return
