"""Telling probabilities from logits, by what stays true of them whatever the weights are."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import torch

from netwrap._tasks.loss import Loss

_SLACK = 0.01  # for clamping, and for half precision


class Traits(NamedTuple):
    """What held for every output of a module."""

    bounded: bool = False  # within [0, 1]
    normalized: bool = False  # each row, or its exponential, sums to 1
    misdirected: bool = False  # a softmax across rows, or over a single column
    varies: bool = True  # else the outputs prove nothing

    @property
    def are_probabilities(self) -> bool:
        """Whether the outputs are probabilities."""
        return self.bounded and (self.varies or self.normalized)


def traits_of(outputs: Iterable[torch.Tensor]) -> Traits:
    """Examine a module's output, then those under other weights for as long as there is doubt.

    Each has its classes on the second axis.
    """
    bounded = by_row = by_column = True
    seen: list[torch.Tensor] = []
    for output in outputs:
        values = output.detach().float()
        low, high = map(float, values.aminmax())
        bounded = bounded and low > -1e-6 and high < 1 + _SLACK
        if not (bounded or high < _SLACK):
            return Traits()
        if by_row or by_column:
            shares = values if bounded and high > 0 else values.exp()
            error = float((shares.sum(1) - 1).abs().max())
            by_row = by_row and error < _SLACK
            by_column = by_column and float((shares.sum(0) - 1).abs().max()) < _SLACK
        if not (bounded or by_row or by_column):
            return Traits()
        if not seen:  # unequal shares do not add up by chance, as two new sigmoids' halves do
            is_plain = float(shares.max() - shares.min()) > 100 * error + 1e-4
        seen.append(values)
        if by_row and is_plain and len(seen) > 1:
            break
        if len(seen) == 3 and not (by_row or by_column) and _are_complements(*seen[1:]):
            break
    if not seen:
        return Traits()
    # The first output is left out: a tanh may begin near 0, and only saturate at 1 after it.
    moves = (float((a - b).abs().max()) > _SLACK for a, b in itertools.pairwise(seen[1:]))
    normalized = by_row and seen[0].shape[1] > 1
    misdirected = not normalized and (by_row or by_column) and len(seen) > 2
    return Traits(bounded, normalized, misdirected, normalized or any(moves))


def _are_complements(values: torch.Tensor, mirrored: torch.Tensor) -> bool:
    """Tell whether outputs swap between 0 and 1 with the sign of the last layer, as a sigmoid's.

    A tanh swaps between -1 and 1, so no further trials are needed to rule it out.
    """
    has_moved = float((values - mirrored).abs().max()) > 1 - _SLACK
    return has_moved and float((values + mirrored - 1).abs().median()) < _SLACK


def for_criterion(values: torch.Tensor, output: str, loss: Loss) -> torch.Tensor:
    """Turn `values`, which are of the kind `output`, into what the criterion takes."""
    if output == "probabilities" and loss.takes_classes:
        return safe_log(values)
    if output == "probabilities" and loss.kind in ("binary_logits", "binary_margin"):
        return torch.logit(widened(values), torch.finfo(widened(values).dtype).eps)
    if output == "logits" and loss.kind == "binary_probabilities":
        return values.sigmoid()
    return (
        values.log_softmax(1) if (output, loss.kind) == ("logits", "log_probabilities") else values
    )


def widened(values: torch.Tensor) -> torch.Tensor:
    """Return half-precision values in single precision."""
    return values.float() if values.element_size() < 4 else values


def safe_log(probabilities: torch.Tensor) -> torch.Tensor:
    """Return a logarithm that is finite."""
    probabilities = widened(probabilities)
    return probabilities.clamp_min(torch.finfo(probabilities.dtype).tiny).log()
