"""Finding out how a module's own loss combines its rows: as a sum, or as a mean over what."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from netwrap._data.batch import Batch
from netwrap._data.targets import IGNORED
from netwrap._utils.nested import PerRow, map_leaves

_SEARCHED_ROWS = 16  # for three of unequal length
_ROUNDING = 2e-6  # of a loss in float32, relative to its size
_DECISIVE = 5  # times the rounding: a count that misses the loss by this much is wrong
_SUM_TOLERANCE = 0.2  # a loss may be noisy, as a VAE's is; a mean would miss by half or more

Losses = dict[str, float]  # the loss, and the module's other scalars


@dataclass(frozen=True, eq=False)
class Count:
    """What a loss averages over: a batch's labels, or the tokens of its attention mask."""

    skipped: int = 0  # positions at each row's start, as a causal model does not predict the first
    ignored: int = IGNORED
    class_weight: torch.Tensor | None = None
    by_mask: bool = False

    def of(self, batch: Batch) -> torch.Tensor | None:
        """Return the divisor of a batch's loss; `None` if the batch lacks what is counted."""
        values = _mask(batch) if self.by_mask else labels_of(batch)
        if values is None or (self.skipped and values.ndim != 2):
            return None
        values = values[:, self.skipped :] if self.skipped else values
        if self.by_mask:
            return values.count_nonzero()
        counts = (values != self.ignored) & (values != IGNORED)
        if self.class_weight is None:
            return counts.sum()
        return (self.class_weight.to(values.device)[values * counts] * counts).sum()


@dataclass(frozen=True)
class CrossEntropy:
    """One call of a cross-entropy."""

    target: torch.Tensor
    ignored: int
    class_weight: torch.Tensor | None  # if it is in the divisor

    def count(self, labels: torch.Tensor) -> Count | None:
        """Tell which of these `labels` were its targets. All of them must be able to count."""
        targets = self.target[self.target != self.ignored]
        for skipped in (0, 1) if labels.ndim == 2 else (0,):
            own = labels[:, skipped:] if skipped else labels
            own = own[own != self.ignored]
            if len(own) == len(targets):
                are_same = own.sort().values.equal(targets.sort().values)
                return Count(skipped, self.ignored, self.class_weight if are_same else None)
        return None

    def prompt_length(self, labels: torch.Tensor) -> int:
        """Count the outputs before that of the first label, as prompt tuning adds them."""
        if labels.ndim != 2 or self.target.numel() % len(labels):
            return 0
        targets = self.target.reshape(len(labels), -1)
        width = labels.shape[1]
        starts = range(targets.shape[1] - width + 1)
        return next((at for at in starts if targets[:, at : at + width].equal(labels)), 0)


class WatchLosses(TorchFunctionMode):
    """Notes the cross-entropies inside it, and the results of the losses that sum."""

    def __init__(self) -> None:
        super().__init__()
        self.cross_entropies: list[CrossEntropy] = []
        self.sums: list[float] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (F.cross_entropy, F.nll_loss) and not args[1].is_floating_point():
            self._note(args[0], args[1], kwargs)
        result = func(*args, **kwargs)
        if kwargs.get("reduction") == "sum":
            self.sums.append(float(result))
        return result

    def _note(self, scores: torch.Tensor, target: torch.Tensor, options: dict[str, Any]) -> None:
        ignored = options["ignore_index"]
        n_classes = scores.shape[1] if scores.ndim > 1 else len(scores)
        # Labels may point at other rows of their batch. A bad index would end all use of a GPU.
        if (((target < 0) | (target >= n_classes)) & (target != ignored)).any():
            raise IndexError("A target is no class.")
        weight = options["weight"] if options["reduction"] == "mean" else None
        self.cross_entropies.append(CrossEntropy(target, ignored, weight))


def labels_of(batch: Batch) -> torch.Tensor | None:
    """Return a batch's class numbers, if it has those."""
    y: Any = batch.X.get("labels") if batch.y is None and isinstance(batch.X, Mapping) else batch.y
    is_whole = isinstance(y, torch.Tensor) and not (y.is_floating_point() or y.dtype == torch.bool)
    return y.long() if is_whole else None


def take_rows(batch: Batch, rows: Sequence[int]) -> Batch:
    """Copy some rows of a batch. It is an error if they are not on the first axis of every part."""

    def take(part: Any) -> Any:
        if part is None or isinstance(part, int | float):
            return part
        if not isinstance(part, torch.Tensor | PerRow) or len(part) != batch.n_rows:
            raise ValueError("The batch cannot be cut into rows.")
        return part[list(rows)] if isinstance(part, torch.Tensor) else PerRow(part[i] for i in rows)

    X, y = map_leaves(take, (batch.X, batch.y), is_leaf=lambda node: isinstance(node, PerRow))
    return Batch(X, y, None, len(rows))


def compare_rows(
    losses_of: Callable[[Batch], Losses], batch: Batch, expected: Count | None
) -> tuple[set[str], Count | None]:
    """Run a few rows together and one by one. Name the losses that sum, and find the count.

    The `expected` count, or `None` for rows, stands unless it fails where another one fits.
    """
    ignored = expected.ignored if expected else IGNORED
    rows = _unlike_rows(batch, expected)
    singles = [take_rows(batch, [row]) for row in rows]
    together = losses_of(take_rows(batch, rows))
    if not together:  # a detector has none in eval mode
        return set(), expected
    alone = [losses_of(single) for single in singles]

    summed = {name for name in together if _is_sum(together[name], [x[name] for x in alone])}
    if summed:  # one row may also dominate a mean, but it does not double that by coming twice
        twice = losses_of(take_rows(batch, [rows[0], rows[0]]))
        summed = {name for name in summed if _is_sum(twice[name], [alone[0][name]] * 2)}
    if "loss" in summed:
        return summed, expected

    def error(count: Count | None) -> float:
        weights = [count.of(single) if count else 1 for single in singles]
        shares = [0.0 if weight is None else float(weight) for weight in weights]
        if not sum(shares):
            return math.inf
        total = sum(share * x["loss"] for share, x in zip(shares, alone, strict=True) if share)
        return abs(total / sum(shares) - together["loss"])

    rounding = _ROUNDING * abs(together["loss"])
    if error(expected) > _DECISIVE * rounding:
        others: list[Count | None] = [None]
        for skipped in (0, 1):
            others += [Count(skipped, ignored), Count(skipped, by_mask=True)]
        # A loss that is written by hand often takes 0 for the padding.
        others += [Count(skipped, ignored=0) for skipped in (0, 1)]
        best = min(others, key=error)
        if error(best) <= rounding:
            return summed, best
    return summed, expected


def _unlike_rows(batch: Batch, expected: Count | None) -> list[int]:
    """Pick the shortest row, a middle one and the longest, among those with a label that counts."""
    counts = (expected or Count(), Count(ignored=0), Count(by_mask=True))
    sizes = {}
    for row in range(min(batch.n_rows, _SEARCHED_ROWS)):
        single = take_rows(batch, [row])
        sizes[row] = [float(size) for count in counts if (size := count.of(single)) is not None]
    # A mean over no labels is NaN, which tells nothing.
    rows = [row for row in sizes if all(sizes[row])] or list(sizes)
    order = sorted(rows, key=lambda row: sum(sizes[row]))
    return [order[0], order[len(order) // 2], order[-1]]


def _is_sum(whole: float, parts: list[float]) -> bool:
    return bool(whole) and math.isclose(whole, sum(parts), rel_tol=_SUM_TOLERANCE)


def _mask(batch: Batch) -> torch.Tensor | None:
    mask = batch.X.get("attention_mask") if isinstance(batch.X, Mapping) else None
    return mask if isinstance(mask, torch.Tensor) else None
