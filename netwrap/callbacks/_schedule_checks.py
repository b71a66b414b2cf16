"""What a schedule would do, found by running it on an optimizer that trains nothing."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from netwrap._model.trials import ignoring_faults

MakeScheduler = Callable[[Optimizer], Any]

_MOST_STEPS = 100_000  # that a dry run takes
_LONGEST_WARM_UP = 40  # epochs; a longer one that a fit hardly enters is taken to count batches
_FEWEST_BATCHES = 4  # in an epoch; with fewer, a count of batches passes for one of epochs
_HARDLY_DECAYED = 0.75  # of the peak rate
# A user's own count of the batches may miss the validation split, or the last batch of each epoch.
_NEAR = (0.75, 1.3)
_STEPS_TO_COMPARE = 100


def counts_batches(
    make: MakeScheduler, optimizer: Optimizer, n_epochs: int, steps_per_epoch: int
) -> str | None:
    """Say why a schedule that steps once an epoch seems to be made for batches, if it does."""
    rates: list[float] = []
    later = _rates(make, optimizer)
    peak = 0.0
    for rate in itertools.islice(later, n_epochs + 1):
        rates.append(rate)
        peak = max(peak, rate)
        if rate < _HARDLY_DECAYED * peak:
            return None
    if len(rates) <= n_epochs:
        return None

    if rates[-1] > rates[-2]:
        _follow(rates, later, rising=True, limit=_MOST_STEPS)
        warm_up = len(rates) - 1
        if warm_up > _LONGEST_WARM_UP and max(rates[:n_epochs]) < rates[-1] / 2:
            return f"warms up for {warm_up} steps"
    elif _flattens(rates[rates.index(peak) :]):
        return None  # as an exponential decay does, which has no end to look for
    if steps_per_epoch < _FEWEST_BATCHES:
        return None
    fewest, most = (share * n_epochs * steps_per_epoch for share in _NEAR)
    limit = min(math.ceil(most) + 2, _MOST_STEPS)
    _follow(rates, later, rising=False, limit=limit)
    length = len(rates) - 1
    has_ended = len(rates) < limit and rates[-1] < _HARDLY_DECAYED * max(rates)
    if has_ended and fewest <= length <= most:
        return f"ends after {length} steps, and this fit has {n_epochs * steps_per_epoch} batches"
    return None


def overwrites_rate(make: MakeScheduler, optimizer: Optimizer) -> bool:
    """Tell whether a scheduler sets the rate whatever it was, as `LambdaLR` does."""
    pairs = zip(_rates(make, optimizer), _rates(make, optimizer, factor=0.5), strict=False)
    compared = itertools.islice(pairs, 1, _STEPS_TO_COMPARE)
    equal = [alone == beside_cuts != 0 for alone, beside_cuts in compared]
    # One step alone does not count: a cosine ends at its floor from any rate.
    return any(first and second for first, second in itertools.pairwise(equal))


def idle_copy(optimizer: Optimizer) -> Optimizer:
    """Return an optimizer with the same groups and options, and none of the weights."""
    groups = []
    for group in optimizer.param_groups:
        options = {key: _detached(value) for key, value in group.items()}
        groups.append({**options, "params": [torch.zeros(())]})
    idle = Optimizer(groups, dict(getattr(optimizer, "defaults", {})))
    allow_any_step(idle)
    return idle


def allow_any_step(optimizer: Optimizer) -> None:
    """Set torch's private flag, without which it warns of steps that bypass its wrapper."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def _detached(option: Any) -> Any:
    """Copy a rate that is a tensor, which schedulers change in place."""
    return option.detach().clone() if isinstance(option, torch.Tensor) else option


def _flattens(rates: list[float]) -> bool:
    """Tell whether a decay's last step is smaller than its first, by more than rounding."""
    return len(rates) > 2 and rates[0] - rates[1] > 1.001 * (rates[-2] - rates[-1])


def _follow(rates: list[float], later: Iterator[float], *, rising: bool, limit: int) -> None:
    """Extend `rates` for as long as they strictly rise, or fall."""
    for rate in itertools.islice(later, max(limit - len(rates), 0)):
        goes_on = rate > rates[-1] if rising else rate < rates[-1]
        if not goes_on:
            return
        rates.append(rate)


def _rates(make: MakeScheduler, optimizer: Optimizer, factor: float = 1.0) -> Iterator[float]:
    """Yield the first group's rate at each step, multiplying it by `factor` between steps."""
    idle = idle_copy(optimizer)
    group = idle.param_groups[0]
    scheduler = None
    with ignoring_faults():  # a scheduler of one's own may need the real optimizer
        scheduler = make(idle)
    while scheduler is not None:
        yield float(group["lr"])
        group["lr"] = group["lr"] * factor
        try:
            scheduler.step()
        except Exception:  # past its end, as OneCycleLR says by a ValueError
            return
