"""What a module's output means, and how it pairs with the targets.

Probabilities are told from logits by what stays true of them whatever the weights are. Axes of
length 1 are added or dropped, so that no loss broadcasts one row against another.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from netwrap._tasks.loss import Loss, long_axes
from netwrap._utils.types import Nested, Params

_SLACK = 0.01  # by which a probability may be off: for clamping, and for half precision
_LOWEST_PROBABILITY = -1e-6  # as rounding leaves it
# Shares that differ by far more than the error of their sum do not add up to 1 by chance.
_SPREAD_PER_ERROR = 100
_LEAST_SPREAD = 1e-4
_FLOAT32_BYTES = 4


# --- Probabilities and logits -------------------------------------------------------------------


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
    """Examine a module's output, then those under perturbed weights for as long as there is doubt.

    Each has its classes on the second axis.
    """
    bounded = True
    rows_sum_to_1 = True
    columns_sum_to_1 = True
    has_unequal_shares = False
    seen: list[torch.Tensor] = []
    for output in outputs:
        values = output.detach().float()
        low, high = map(float, values.aminmax())
        if not (low > _LOWEST_PROBABILITY and high < 1 + _SLACK):
            bounded = False
        may_be_logarithms = high < _SLACK
        if not (bounded or may_be_logarithms):
            return Traits()

        if rows_sum_to_1 or columns_sum_to_1:
            shares = values if bounded and high > 0 else values.exp()
            row_error = _largest_magnitude(shares.sum(1) - 1)
            rows_sum_to_1 &= row_error < _SLACK
            columns_sum_to_1 &= _largest_magnitude(shares.sum(0) - 1) < _SLACK
            if not seen:  # two new sigmoids give halves, which add up by chance
                spread = float(shares.max() - shares.min())
                has_unequal_shares = spread > _SPREAD_PER_ERROR * row_error + _LEAST_SPREAD
        sums_to_1 = rows_sum_to_1 or columns_sum_to_1
        if not (bounded or sums_to_1):
            return Traits()

        seen.append(values)
        if rows_sum_to_1 and has_unequal_shares and len(seen) > 1:
            break
        # The second and third outputs are from a last layer of opposite signs.
        if len(seen) == 3 and not sums_to_1 and _are_complements(seen[1], seen[2]):
            break
    if not seen:
        return Traits()

    normalized = rows_sum_to_1 and seen[0].shape[1] > 1
    misdirected = not normalized and (rows_sum_to_1 or columns_sum_to_1) and len(seen) > 2
    # The first output is left out: a tanh may begin near 0, and only saturate at 1 after it.
    moves = (_largest_magnitude(a - b) > _SLACK for a, b in itertools.pairwise(seen[1:]))
    return Traits(bounded, normalized, misdirected, varies=normalized or any(moves))


def _largest_magnitude(values: torch.Tensor) -> float:
    return float(values.abs().max())


def _are_complements(values: torch.Tensor, mirrored: torch.Tensor) -> bool:
    """Tell whether outputs swap between 0 and 1 with the sign of the last layer, as a sigmoid's.

    A tanh swaps between -1 and 1, so no further trials are needed to rule it out.
    """
    has_moved = _largest_magnitude(values - mirrored) > 1 - _SLACK
    return has_moved and float((values + mirrored - 1).abs().median()) < _SLACK


def for_criterion(values: torch.Tensor, output: str, loss: Loss) -> torch.Tensor:
    """Turn `values`, which are of the kind `output`, into what the criterion takes."""
    if output == "probabilities":
        if loss.takes_classes:
            return safe_log(values)
        if loss.kind in ("binary_logits", "binary_margin"):
            values = widened(values)
            return torch.logit(values, torch.finfo(values.dtype).eps)
    elif output == "logits":
        if loss.kind == "binary_probabilities":
            return values.sigmoid()
        if loss.kind == "log_probabilities":
            return values.log_softmax(1)
    return values


def widened(values: torch.Tensor) -> torch.Tensor:
    """Return half-precision values in single precision."""
    return values.float() if values.element_size() < _FLOAT32_BYTES else values


def safe_log(probabilities: torch.Tensor) -> torch.Tensor:
    """Return a logarithm that is finite."""
    probabilities = widened(probabilities)
    return probabilities.clamp_min(torch.finfo(probabilities.dtype).tiny).log()


# --- Shapes -------------------------------------------------------------------------------------


def with_row_axis(output: Nested) -> Nested:
    """Give the output for a single row the first axis that `squeeze()` has dropped."""
    return output[None] if isinstance(output, torch.Tensor) and 1 not in output.shape else output


def paired(output: Nested, target: Nested, reshaped: str | None) -> tuple[Nested, Nested]:
    """Add or drop axes of length 1 in the one that is `reshaped`; a last axis in any case."""
    if not _differ_in_spare_axes(output, target):
        return output, target
    if reshaped == "target":
        return output, target.reshape(output.shape)
    is_last = output.shape == (*target.shape, 1) or target.shape == (*output.shape, 1)
    if reshaped or is_last:
        return output.reshape(target.shape), target
    return output, target


def what_to_reshape(loss: Loss, output: Nested, target: Nested) -> str | None:
    """Try the criterion on each pairing, as it may expect a spare axis or add one itself."""
    if not _differ_in_spare_axes(output, target):
        return None
    if len(output) == len(target) == 1:  # a single row hides the fault
        output = torch.cat([output, output])
        target = torch.cat([target, target])
    candidates = [None, "output", "target"]
    if isinstance(loss.criterion, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        candidates.remove(None)  # its broadcasts cannot be seen
    for reshaped in candidates:
        pair = paired(output, target, reshaped)
        try:
            with Broadcasts() as broadcasts:
                loss(*pair, None)
        except Exception:  # if every pairing fails, the first step says why
            continue
        if not broadcasts.found:
            return reshaped
    return None


class Broadcasts(TorchFunctionMode):
    """Notes the operands that a spare axis has spread over all pairs of rows."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[list[torch.Tensor]] = []

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Params | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        pair = [x for x in args if isinstance(x, torch.Tensor)][:2]
        if len(pair) == 2 and pair[0].ndim != pair[1].ndim and _differ_in_spare_axes(*pair):
            has_grown = isinstance(result, torch.Tensor) and result.numel() > pair[0].numel()
            is_reduced = getattr(func, "__name__", "").endswith("_loss")
            if has_grown or (is_reduced and len(pair[0]) > 1):
                self.found.append(pair)
        return result


def classes_second(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Accept `(batch, time, classes)` beside torch's `(batch, classes, time)`."""
    are_last = output.shape[:-1] == target.shape
    are_second = (*output.shape[:1], *output.shape[2:]) == target.shape
    if output.ndim > 2 and are_last and are_second:
        raise ValueError(
            f"Cannot tell which axis of the output {tuple(output.shape)} holds the classes. "
            "Use NeuralNetClassifier, which has class_axis; or override get_loss."
        )
    if are_last:
        if output.shape[-1] > 1:
            return output.movedim(-1, 1)
    elif are_second and output.shape[1] > 1:
        return output

    start = f"Integer targets of shape {tuple(target.shape)} are class numbers, but"
    unlike = [i for i, (a, b) in enumerate(zip(output.shape, target.shape, strict=False)) if a != b]
    if output.ndim == target.ndim and len(unlike) == 1 and target.shape[unlike[0]] == 1:
        raise ValueError(
            f"{start} they have an axis of length 1 where the output {tuple(output.shape)} has its "
            f"classes. Drop it: y.squeeze({unlike[0]})."
        )
    raise ValueError(
        f"{start} the output {tuple(output.shape)} has no axis of classes. For masks or labels of "
        "0 and 1, set criterion=nn.BCEWithLogitsLoss. For regression, set criterion=nn.MSELoss."
    )


def _differ_in_spare_axes(a: object, b: object) -> bool:
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        return False
    return a.shape != b.shape and long_axes(a.shape) == long_axes(b.shape)
