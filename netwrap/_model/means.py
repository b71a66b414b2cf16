"""One epoch's bookkeeping: from the outputs of its steps to their means."""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from netwrap._data.batch import Batch
from netwrap._tasks.loss import Loss
from netwrap._utils.accumulators import WeightedMean, per_weight

Output = dict[str, Any]  # of a step: "loss", perhaps "y_pred", and further numbers
Observer = Callable[[Batch, Output], None]

_NOTHING_COUNTS = (
    "Nothing in these rows counts towards the loss: all their labels are ignored, or all their "
    "weights are 0."
)


def as_output(result: Any) -> Output:
    """Accept a loss, or a dict that holds one."""
    output = result if isinstance(result, dict) else {"loss": result}
    loss = output.get("loss")
    if not isinstance(loss, torch.Tensor) or loss.ndim:
        got = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else repr(result)
        raise ValueError(
            f'A loss must be a scalar tensor, or a dict with one as "loss"; got {got}.'
        )
    return output


def batch_means(output: Output, loss: Loss, weight: Any) -> dict[str, Any]:
    """Return a step's entries as means over a batch of this total `weight`."""
    means = {name: _scalar(name, value) for name, value in output.items() if name != "y_pred"}
    if loss.sums:
        means["loss"] = per_weight(means["loss"], weight)
    return means


def epoch_means(
    steps: Iterable[tuple[Batch, Any]],
    loss: Loss,
    weight_of: Callable[[Batch], Any],
    observers: Sequence[Observer],
    may_be_empty: bool = False,
) -> dict[str, float]:
    """Take batches with their results. Return each entry's mean, by weight and over all workers."""
    means: dict[str, WeightedMean] = collections.defaultdict(WeightedMean, loss=WeightedMean())
    factors: dict[str, float] = {}
    for batch, result in steps:
        output, weight = as_output(result), weight_of(batch)
        values = batch_means(output, loss, weight)
        for name, factor, own_weight in loss.terms(batch):  # each head counts its own labels
            if name in values:
                means[name].update(values[name], own_weight)
                values["loss"], factors[name] = values["loss"] - factor * values.pop(name), factor
        for name, value in values.items():
            means[name].update(value, weight)
        for observe in observers:
            observe(batch, output)
    results = {name: mean.compute() for name, mean in means.items()}
    results["loss"] += sum(factor * results[name] for name, factor in factors.items())
    if not (means["loss"].weight or may_be_empty):
        raise ValueError(_NOTHING_COUNTS)
    return results


def epoch_losses(loss: Loss, values: torch.Tensor, weights: torch.Tensor) -> list[float]:
    """Return what `epoch_means` would for many fits, from matrices of steps by fits."""
    values, weights = values.cpu().double(), weights.cpu().double()
    if not weights.any(0).all():
        raise ValueError(_NOTHING_COUNTS)
    return per_weight((values if loss.sums else values * weights).sum(0), weights.sum(0)).tolist()


def _scalar(name: str, value: Any) -> torch.Tensor | float:
    if isinstance(value, torch.Tensor):
        value = value.float().mean() if value.ndim else value
        return value.item() if value.is_cpu else value.detach()
    if not isinstance(value, int | float | np.number):
        raise TypeError(f"A step's {name!r} goes to the history, so it must be a number.")
    return float(value)
