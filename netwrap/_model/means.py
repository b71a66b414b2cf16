"""One epoch's bookkeeping: from the outputs of its steps to their means."""

import collections
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from netwrap._data.batch import Batch
from netwrap._tasks.loss import Loss
from netwrap._utils.accumulators import WeightedMean, per_weight

Scalar = torch.Tensor | float
Output = dict[str, Any]  # of a step: "loss", perhaps "y_pred", and further numbers
StepResult = torch.Tensor | Output  # what a step may return: a bare loss will do
Observer = Callable[[Batch, Output], None]

_NOTHING_COUNTS = (
    "Nothing in these rows counts towards the loss: all their labels are ignored, or all their "
    "weights are 0."
)


def as_output(result: object) -> Output:
    """Accept a loss, or a dict that holds one."""
    output = result if isinstance(result, dict) else {"loss": result}
    loss = output.get("loss")
    if not isinstance(loss, torch.Tensor) or loss.ndim:
        got = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else repr(result)
        raise ValueError(
            f'A loss must be a scalar tensor, or a dict with one as "loss"; got {got}.'
        )
    return output


def batch_means(output: Output, loss: Loss, weight: Scalar) -> dict[str, Scalar]:
    """Return a step's entries as means over a batch of this total `weight`."""
    means = {name: _scalar(name, value) for name, value in output.items() if name != "y_pred"}
    if loss.sums:
        means["loss"] = per_weight(means["loss"], weight)
    return means


class EpochMeans:
    """The mean of each entry of an epoch's steps, by weight and over all workers."""

    def __init__(self, loss: Loss) -> None:
        self._loss = loss
        self._means: dict[str, WeightedMean] = collections.defaultdict(WeightedMean)
        self._means["loss"] = WeightedMean()
        self._head_factors: dict[str, float] = {}

    def add(self, batch: Batch, output: Output, weight: Scalar) -> None:
        """Take one step's output, and the total weight of its batch."""
        values = batch_means(output, self._loss, weight)
        # Each head counts its own labels. So its term is taken out of the loss, averaged by its
        # own weight, and added again in `compute`.
        for name, factor, head_weight in self._loss.terms(batch):
            if name in values:
                term = values.pop(name)
                self._means[name].update(term, head_weight)
                self._head_factors[name] = factor
                values["loss"] = values["loss"] - factor * term
        for name, value in values.items():
            self._means[name].update(value, weight)

    def compute(self, *, may_be_empty: bool = False) -> dict[str, float]:
        """Return the means by name."""
        results = {name: mean.compute() for name, mean in self._means.items()}
        heads = self._head_factors.items()
        results["loss"] += sum(factor * results[name] for name, factor in heads)
        if not (self._means["loss"].weight or may_be_empty):
            raise ValueError(_NOTHING_COUNTS)
        return results


def epoch_losses(loss: Loss, values: torch.Tensor, weights: torch.Tensor) -> list[float]:
    """Return what `EpochMeans` would for many fits, from matrices of steps by fits."""
    values = values.cpu().double()
    weights = weights.cpu().double()
    if not weights.any(0).all():
        raise ValueError(_NOTHING_COUNTS)
    totals = values if loss.sums else values * weights
    return per_weight(totals.sum(0), weights.sum(0)).tolist()


def _scalar(name: str, value: object) -> Scalar:
    if isinstance(value, torch.Tensor):
        if value.ndim:
            value = value.float().mean()
        # On an accelerator, reading the value would wait for the step to end.
        return value.item() if value.is_cpu else value.detach()
    if not isinstance(value, int | float | np.number):
        raise TypeError(f"A step's {name!r} goes to the history, so it must be a number.")
    return float(value)
