"""Applying a criterion: shapes that must match, and weights that must count."""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributions import Bernoulli, Categorical, Distribution, OneHotCategorical
from torch.nn import functional as F

from netwrap._data.batch import Batch
from netwrap._data.sequences import IGNORED
from netwrap._utils.params import keywords, signature
from netwrap._utils.types import Nested, Params

# What a criterion takes as its input; "elementwise" ones take it in the target's shape.
_KINDS: dict[object, str] = {
    nn.CrossEntropyLoss: "logits",
    F.cross_entropy: "logits",
    nn.NLLLoss: "log_probabilities",
    F.nll_loss: "log_probabilities",
    nn.BCEWithLogitsLoss: "binary_logits",
    F.binary_cross_entropy_with_logits: "binary_logits",
    nn.BCELoss: "binary_probabilities",
    F.binary_cross_entropy: "binary_probabilities",
    nn.SoftMarginLoss: "binary_margin",
    F.soft_margin_loss: "binary_margin",
    nn.MSELoss: "elementwise",
    F.mse_loss: "elementwise",
    nn.L1Loss: "elementwise",
    F.l1_loss: "elementwise",
    nn.HuberLoss: "elementwise",
    F.huber_loss: "elementwise",
    nn.SmoothL1Loss: "elementwise",
    F.smooth_l1_loss: "elementwise",
    nn.PoissonNLLLoss: "elementwise",
    F.poisson_nll_loss: "elementwise",
}

_OF_CLASSES = (Bernoulli, Categorical, OneHotCategorical)  # whose logits a classifier takes


class Term(NamedTuple):
    """One of several losses whose sum is the loss."""

    name: str  # in a step's output
    factor: float  # in the sum
    total_weight: float | torch.Tensor  # of the batch, for this loss


class Normal(NamedTuple):
    """The output for a criterion that is called as `GaussianNLLLoss` is."""

    mean: torch.Tensor
    variance: torch.Tensor


def _without_partial(criterion: object) -> object:
    return getattr(criterion, "func", criterion)


def kind_of(criterion: object) -> str | None:
    """Tell what one of torch's criteria takes, given as a class, an instance or a function."""
    criterion = _without_partial(criterion)
    if isinstance(criterion, nn.Module):
        criterion = type(criterion)
    candidates = getattr(criterion, "__mro__", [criterion])
    for known, kind in _KINDS.items():
        if known in candidates:
            return kind
    return None


def setting_of(criterion: object, settings: Params, name: str, default: object) -> Any:
    """Read an argument of a criterion that is given as a class, an instance or a function."""
    given = {**getattr(criterion, "keywords", {}), **settings}
    return given.get(name, getattr(criterion, name, default))


def is_gaussian(criterion: object, settings: Params) -> bool:
    """Tell whether a criterion is torch's Gaussian loss, and still needs its variance."""
    given = {*getattr(criterion, "keywords", {}), *settings}
    criterion = _without_partial(criterion)
    kind = criterion if isinstance(criterion, type) else type(criterion)
    if issubclass(kind, nn.GaussianNLLLoss):
        return len(_required(kind.forward)) > 3  # self, the mean and the target
    return criterion is F.gaussian_nll_loss and "var" not in given


class Loss:
    """A criterion, with what netwrap knows about it."""

    def __init__(self, criterion: Any) -> None:
        self.criterion = criterion
        self._function = _without_partial(criterion)
        self.kind = kind_of(criterion)
        self.takes_classes = self.kind in ("logits", "log_probabilities")
        self.is_torchs = str(getattr(self._function, "__module__", "")).startswith("torch.nn.")
        self.sums = self.option("reduction") == "sum"
        self._groups: dict[str, torch.Tensor] = {}  # as an argument of the criterion
        is_users = callable(criterion) and not self.is_torchs
        self._takes_groups = (
            is_users and "groups" in keywords(getattr(criterion, "forward", criterion))[0]
        )

    def given_groups(self, groups: torch.Tensor) -> "Loss":
        """Return a loss whose criterion gets a batch's `groups`, if it has that argument."""
        if not self._takes_groups:
            return self
        twin = copy.copy(self)
        twin._groups = {"groups": groups}
        return twin

    def __call__(self, output: Nested, target: Nested, weight: torch.Tensor | None) -> torch.Tensor:
        """Return the weighted mean over rows (their sum, if the criterion sums)."""
        if self.kind == "binary_probabilities" and torch.is_autocast_enabled(output.device.type):
            with torch.autocast(output.device.type, enabled=False):  # CUDA's refuses this loss
                return self(output.float(), target, weight)
        if weight is None:
            value = _apply(self.criterion, output, target, self._groups)
            return value.mean() if getattr(value, "ndim", 0) else value
        each = _apply(self._unreduced(), output, target, self._groups)
        if not isinstance(each, torch.Tensor) or each.shape[:1] != weight.shape:
            raise ValueError(
                "The criterion cannot apply sample or class weights: it must return one loss per "
                "row, or take reduction='none'. Change it, or apply batch.weight in get_loss."
            )
        per_row = each.flatten(1).sum(1) if each.ndim > 1 else each
        total = (per_row * weight).sum()
        if self.sums:
            return total
        divisor = self._class_total(target, weight)
        if divisor is None:
            is_mean_of_rows = self.option("reduction") == "batchmean"
            divisor = weight.sum() * (1 if is_mean_of_rows else each[0].numel())
        return total / torch.where(divisor > 0, divisor, 1)

    def skipping_ignored(
        self, output: Nested, target: torch.Tensor, weight: torch.Tensor | None
    ) -> torch.Tensor:
        """Apply a loss of class numbers, and give 0 instead of NaN if it ignores all of them."""
        ignored = self.option("ignore_index")
        is_counted = target != (IGNORED if ignored is None else ignored)
        value = self(output, target, weight)
        return value.where(is_counted.any(), 0) if isinstance(value, torch.Tensor) else value

    def terms(self, batch: Batch) -> Iterable[Term]:
        """List the losses that this one is the sum of, if there are several."""
        return ()

    def total_weight(self, batch: Batch, plain_labels: bool = False) -> float | torch.Tensor:
        """Return the divisor of the batch's mean loss: its share when batches are combined.

        `plain_labels` promises that no target is the criterion's `ignore_index`.
        """
        if not batch.n_rows:
            return 0
        if self.takes_classes and not (plain_labels and self.option("weight") is None):
            divisor = self._class_total(batch.y, batch.weight)
            if divisor is not None:
                return divisor
        return batch.n_rows if batch.weight is None else batch.weight.sum()

    @property
    def takes_log_rates(self) -> bool:
        """Whether the module's output is the logarithm of the expected target."""
        is_class = isinstance(self.criterion, nn.PoissonNLLLoss)
        is_function = self._function is F.poisson_nll_loss
        return (is_class or is_function) and self.option("log_input") is not False

    def input(self, output: Nested) -> Nested:
        """Return what the criterion gets: torch's take one tensor, others the whole output."""
        return main_output(output) if self.kind or self.is_torchs else output

    def _class_total(self, target: Nested, weight: torch.Tensor | None) -> torch.Tensor | None:
        """Sum the targets as cross-entropy does: by class weight, without the ignored ones."""
        if not self.takes_classes or not isinstance(target, torch.Tensor):
            return None
        if target.is_floating_point():
            return None
        ignored = self.option("ignore_index")
        is_counted = target != (IGNORED if ignored is None else ignored)
        class_weights = self.option("weight")
        counts = is_counted
        if class_weights is not None:  # an ignored target is no index, so it looks up class 0
            counts = class_weights[target * is_counted] * is_counted
        per_row = counts.flatten(1).sum(1) if counts.ndim > 1 else counts
        return per_row.sum() if weight is None else (per_row * weight).sum()

    def option(self, name: str) -> Any:
        """Return an argument of the criterion, or `None` if it has none of this name."""
        if isinstance(self.criterion, functools.partial):
            return self.criterion.keywords.get(name)
        # Reading the dicts skips Module's slow attribute lookup; this runs for every batch.
        state = getattr(self.criterion, "__dict__", {})
        if name in state or "_buffers" not in state:
            return getattr(self.criterion, name, None)
        return state["_buffers"].get(name)

    def set_option(self, name: str, value: object) -> None:
        """Change an argument of the criterion, which is a copy of the user's."""
        if isinstance(self.criterion, functools.partial):
            self.criterion.keywords[name] = value
        else:
            setattr(self.criterion, name, value)

    def _unreduced(self) -> Callable[..., Nested]:
        """Return a criterion that gives a loss for each row, if it can."""
        if hasattr(self.criterion, "reduction"):
            if self.is_torchs:  # `copy` is slower, and torch.compile patches it for good
                twin = object.__new__(type(self.criterion))
                vars(twin).update(vars(self.criterion))
            else:
                twin = copy.copy(self.criterion)
            twin.reduction = "none"
            return twin
        if not isinstance(self.criterion, nn.Module) and "reduction" in keywords(self.criterion)[0]:
            return functools.partial(self.criterion, reduction="none")
        return self.criterion


def _apply(
    criterion: Callable[..., Nested], output: Nested, target: Nested, more: Params
) -> Nested:
    """Call a criterion, and explain the two usual reasons why that fails."""
    if type(output) is Normal:
        return criterion(output.mean, target, output.variance)
    try:
        return criterion(output, target, **more)
    except (TypeError, ValueError, RuntimeError, IndexError) as error:
        is_users_module = isinstance(criterion, nn.Module) and type(criterion) not in _KINDS
        if is_users_module and kind_of(criterion):
            error.add_note(
                f"{type(criterion).__name__} gets one tensor, and targets as its base class takes "
                "them. For the whole output and y as it is, derive it from nn.Module."
            )
        if not isinstance(error, TypeError):
            raise
        needed = _required(getattr(criterion, "forward", criterion))
        if len(needed) <= 2 + len(more):  # the output and y
            raise
        if needed[2:] == ["groups"]:
            raise TypeError("The criterion takes groups. Set batch_groups=True.") from error
        raise TypeError(
            f"The criterion takes {', '.join(needed)}, but a criterion gets only the module's "
            "output and y. Override get_loss(self, y_pred, batch) to call it, as in "
            "self.criterion_(*y_pred) for a module that returns all of them."
        ) from error


def _required(function: Callable[..., object]) -> list[str]:
    """Name the positional arguments that have no default."""
    declared = signature(function).parameters.values()
    return [p.name for p in declared if p.default is p.empty and p.kind < p.VAR_POSITIONAL]


def long_axes(shape: Sequence[int]) -> list[int]:
    """Return the lengths of the axes, but for those of length 1."""
    return [n for n in shape if n != 1]


def main_output(output: Nested) -> torch.Tensor:
    """Pick the tensor that predictions come from: `logits` if there is one, else the first."""
    while not isinstance(output, torch.Tensor):
        if isinstance(output, Distribution) and not isinstance(output, _OF_CLASSES):
            output = mean_of(output)
        elif hasattr(output, "logits"):
            output = output.logits
        elif isinstance(output, Mapping) and output:
            output = output["logits"] if "logits" in output else next(iter(output.values()))
        elif isinstance(output, list | tuple) and output:
            output = output[0]
        else:
            raise TypeError(
                "The module must return a tensor, a tuple or dict that starts with one, or an "
                f"object with `logits`; got {type(output).__name__}."
            )
    return output


def main_distribution(output: Nested) -> Distribution | None:
    """Return the distribution that is the output, or its first entry."""
    while isinstance(output, Mapping | list | tuple) and len(output):
        output = next(iter(output.values() if isinstance(output, Mapping) else output))
    return output if isinstance(output, Distribution) else None


def mean_of(distribution: Distribution) -> torch.Tensor:
    """Return what a distribution predicts: its mean; over classes, the likeliest."""
    if isinstance(distribution, Categorical):
        return distribution.mode
    try:
        return distribution.mean
    except NotImplementedError:
        name = type(distribution).__name__
        raise ValueError(f"A {name} has no mean to predict. Sample from forward(X).") from None


def in_shape_of(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Add or drop axes of length 1, and refuse any mismatch that would broadcast."""
    if output.shape == target.shape:
        return output
    if long_axes(output.shape) != long_axes(target.shape):
        raise ValueError(
            f"The module's output has shape {tuple(output.shape)} but the target has shape "
            f"{tuple(target.shape)}; the loss would broadcast them. Give the module one output "
            "per target. For a target that only your loss understands, use NeuralNet."
        )
    return output.reshape(target.shape)
