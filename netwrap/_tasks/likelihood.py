"""The loss and the predictions of a module that returns a `torch.distributions.Distribution`."""

import contextlib

import torch
from torch import Tensor, nn
from torch.distributions import Categorical

from netwrap._tasks.loss import long_axes, main_distribution, mean_of
from netwrap._utils.types import Nested


class NegativeLogLikelihood(nn.Module):
    """The mean over the rows of minus `log_prob`, summed over each row's targets."""

    def __init__(self) -> None:
        super().__init__()
        self.reduction = "mean"

    def forward(self, output: Nested, y: Tensor) -> Tensor:
        distribution = main_distribution(output)
        if distribution is None or not isinstance(y, Tensor):
            raise ValueError("A likelihood needs a distribution and y, as one array of targets.")
        shape = distribution.batch_shape + distribution.event_shape
        if long_axes(shape) != long_axes(y.shape):
            raise ValueError(
                f"The module's distribution is over the shape {tuple(shape)}, but the targets have "
                f"{tuple(y.shape)}; log_prob would broadcast them. Give it one entry per target."
            )
        if not isinstance(distribution, Categorical):
            y = y.to(torch.promote_types(y.dtype, torch.float32))
        losses = -distribution.log_prob(y.reshape(shape))
        if self.reduction == "mean":  # also of a joint one over all rows, as a Gaussian process is
            return losses.sum() / len(y)
        return losses.flatten(1).sum(1) if losses.ndim > 1 else losses


def mean_as_y_pred(output: Nested) -> dict[str, Tensor]:
    """Return the entry "y_pred" of a step, unless the distribution has no mean."""
    distribution = main_distribution(output)
    with contextlib.suppress(ValueError):
        if distribution is not None:
            return {"y_pred": mean_of(distribution)}
    return {}


def std_of(output: Nested) -> Tensor:
    """Return the standard deviations of the distribution in a module's output."""
    distribution = main_distribution(output)
    assert distribution is not None
    try:
        return distribution.stddev
    except NotImplementedError:
        name = type(distribution).__name__
        raise ValueError(f"A {name} has no standard deviation. Sample from forward(X).") from None


def as_means(output: Nested) -> Nested:
    """Replace a distribution by its mean, and leave out what comes beside it."""
    distribution = main_distribution(output)
    return output if distribution is None else mean_of(distribution)
