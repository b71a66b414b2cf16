"""A linear model beside the nets, for tables on which it clearly helps.

Nets are slow to find the faint differences between strongly correlated columns, as of a spectrum.
Ridge regression finds them in one step. But its large weights cancel only in rows like those that
it has seen: one missing value, and it is far off. So its share falls with a row's leverage.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.special import xlogy
from torch import Tensor, nn
from torch.nn import functional as F

from netwrap._data.tables.encoding import Encoded
from netwrap._data.tables.numbers import CLIP
from netwrap._ensembles.tables.held_out import HeldOut
from netwrap._ensembles.tables.ridge import design, fit_ridge
from netwrap._ensembles.tables.splits import out_of_fold

CLASSES = "cross_entropy"
LABELS = "binary_cross_entropy"

_SHARES = np.linspace(0, 1, 11)
_LEAST_GAIN = 0.05  # of the held-out loss; a smaller one is as often chance as not
_SLOPE_PENALTY = 0.01  # keeps the logits finite where the classes are separable
_TINY = 1e-7  # the least probability or rate in a loss
_LEAST_SQUEEZE = 1e-4  # beyond which float32 no longer tells what a number was before its clip
_BLOCK_ROWS = 2**14


@dataclass(frozen=True)
class LinearPath:
    """Blends a linear model's predictions into the members' mean. Its fields are stored."""

    loss: str
    cardinalities: list[int]
    is_clipped: np.ndarray  # of the numbers
    weight: np.ndarray  # this and the next three are those of a `Line`
    bias: np.ndarray
    center: np.ndarray
    probes: np.ndarray
    share: float
    most_leverage: float  # of a held-out row; up to it, the whole share counts
    error_of_nets: np.ndarray  # without the linear model: the mean, for each target

    def blend(self, predictions: Tensor, numbers: Tensor, categories: Tensor) -> Tensor:
        """Return `predictions` with the linear model's share in them."""
        inputs = _inputs(numbers, categories, self.cardinalities, self.is_clipped)
        scores = inputs @ torch.as_tensor(self.weight) + torch.as_tensor(self.bias)
        flat = predictions.reshape(scores.shape)
        change = self.share * self._trust(inputs) * (_predictions(self.loss, scores) - flat)
        return predictions + change.reshape(predictions.shape).to(predictions.dtype)

    def blend_arrays(
        self, predictions: np.ndarray, numbers: np.ndarray, categories: np.ndarray
    ) -> np.ndarray:
        """Do as `blend`, for any number of rows in arrays."""
        return _in_blocks(self.blend, predictions, numbers, categories)

    def least_errors(self, rows: Encoded) -> np.ndarray:
        """Return the error to expect for each row and target, where the nets are on their own."""

        def doubt(numbers: Tensor, categories: Tensor) -> Tensor:
            return 1 - self._trust(
                _inputs(numbers, categories, self.cardinalities, self.is_clipped)
            )

        return np.asarray(_in_blocks(doubt, *rows) * self.error_of_nets)

    def _trust(self, inputs: Tensor) -> Tensor:
        """Return a column of factors on the share, from 0 to 1."""
        distances = (inputs - torch.as_tensor(self.center)) @ torch.as_tensor(self.probes)
        leverage = distances.square().sum(1, keepdim=True)
        return (leverage / self.most_leverage).clamp(min=1) ** -2


class WithLinearPath(nn.Module):
    """The members' `mean`, followed by the blend, for an exported file."""

    def __init__(
        self, mean: nn.Module, path: LinearPath, head: Callable[[Tensor], Tensor] | None
    ) -> None:
        super().__init__()
        self.mean = mean
        self.path = path
        self.head = head

    def forward(self, numbers: Tensor, categories: Tensor) -> Tensor:
        blended = self.path.blend(self.mean(numbers, categories), numbers, categories)
        return blended if self.head is None else self.head(blended)


def fit_linear_path(held: HeldOut, loss: str) -> tuple[LinearPath | None, HeldOut]:
    """Return the path, if it lowers the held-out loss, and the held-out predictions with it."""
    sample = held.sample()
    splits = [split for split in sample.splits if all(map(len, split))]
    if len(splits) < len(sample.splits):
        return None, held
    numbers, categories = map(torch.from_numpy, sample.inputs)
    inputs = _inputs(numbers, categories, held.cardinalities, held.is_clipped).numpy()
    final_rows = np.flatnonzero(sample.is_trained_on)
    lines, final = fit_ridge(inputs, sample.targets, sample.weight, splits, final_rows)
    by_split = (line(inputs[split.held_out]) for line, split in zip(lines, splits, strict=True))

    rows = sample.is_predicted
    scores = out_of_fold(by_split, splits, len(inputs))[rows]
    targets = sample.targets[rows]
    weight = sample.weight[rows]
    if loss in (CLASSES, LABELS):
        slope, offset = _calibration(loss, scores, targets, weight)
        scores = scores * slope + offset
        *lines, final = [
            line._replace(weight=line.weight * slope, bias=line.bias * slope + offset)
            for line in (*lines, final)
        ]
    own = _predictions(loss, torch.from_numpy(scores)).numpy()
    of_nets = sample.predictions[rows]
    losses = [_relative_loss(loss, of_nets + x * (own - of_nets), targets, weight) for x in _SHARES]
    if not min(losses) < (1 - _LEAST_GAIN) * losses[0]:
        return None, held

    most_leverage = max(
        np.square((inputs[split.held_out] - line.center) @ line.probes).sum(1).max()
        for line, split in zip(lines, splits, strict=True)
    )
    path = LinearPath(
        loss,
        held.cardinalities,
        held.is_clipped,
        *final,
        share=float(_SHARES[np.argmin(losses)]),
        most_leverage=max(float(most_leverage), _TINY),
        error_of_nets=np.average(abs(of_nets - targets), 0, weight),
    )
    blended = []
    for line, split in zip(lines, held.splits, strict=True):
        of_split = replace(path, **line._asdict())
        arrays = (part[split.held_out] for part in (held.predictions, *held.inputs))
        blended.append(of_split.blend_arrays(*arrays))
    return path, replace(held, predictions=out_of_fold(blended, held.splits, len(held.targets)))


def _inputs(
    numbers: Tensor, categories: Tensor, cardinalities: list[int], is_clipped: np.ndarray
) -> Tensor:
    """Undo the encoding's smooth clip, which would bend a straight line."""
    numbers = numbers.double()
    squeeze = 1 - (numbers * torch.as_tensor(is_clipped / CLIP)).square()
    return design(numbers / squeeze.clamp(min=_LEAST_SQUEEZE).sqrt(), categories, cardinalities)


def _in_blocks(function: Callable[..., Tensor], *arrays: np.ndarray) -> np.ndarray:
    blocks = []
    for start in range(0, len(arrays[0]), _BLOCK_ROWS):
        block = (torch.from_numpy(array[start : start + _BLOCK_ROWS]) for array in arrays)
        blocks.append(function(*block).numpy())
    return np.concatenate(blocks)


def _predictions(loss: str, scores: Tensor) -> Tensor:
    if loss == CLASSES:
        return scores.softmax(1)
    if loss == LABELS:
        return scores.sigmoid()
    return scores.clamp(min=0) if loss == "poisson" else scores


def _calibration(
    loss: str, scores: np.ndarray, targets: np.ndarray, weight: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Find the slope and the offset of each class that turn its ridge scores into logits."""
    from scipy.optimize import minimize  # slow to import

    values, wanted, row_weight = (
        torch.from_numpy(x).double() for x in (scores, targets, weight / weight.mean())
    )
    criterion = F.cross_entropy if loss == CLASSES else F.binary_cross_entropy_with_logits

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        parameters = torch.tensor(flat, requires_grad=True)
        with torch.enable_grad():
            slope, offset = parameters.view(2, -1)
            losses = criterion(values * slope + offset, wanted, reduction="none")
            total = row_weight @ losses.reshape(len(values), -1).sum(1)
            mean = (total + _SLOPE_PENALTY * slope.square().sum()) / len(values)
        return mean.item(), torch.autograd.grad(mean, parameters)[0].numpy()

    start = np.repeat([1.0, 0.0], scores.shape[1])
    found = minimize(objective, start, jac=True, method="L-BFGS-B", options={"maxiter": 30})
    slope, offset = found.x.reshape(2, -1)
    return slope, offset


def _relative_loss(
    loss: str, predictions: np.ndarray, targets: np.ndarray, weight: np.ndarray
) -> float:
    """Return the mean loss. Targets of a regression count alike, whatever their units."""
    spread = np.where(targets.std(0) > 0, targets.std(0), 1)
    positive = predictions.clip(_TINY)
    if loss == CLASSES:
        losses = -xlogy(targets, positive)
    elif loss == LABELS:
        losses = -xlogy(targets, positive) - xlogy(1 - targets, (1 - predictions).clip(_TINY))
    elif loss == "poisson":  # the deviance
        losses = (xlogy(targets, targets / positive) - targets + positive) / spread
    elif loss == "absolute_error":
        losses = abs(predictions - targets) / spread
    else:
        losses = np.square((predictions - targets) / spread)
    return float(np.average(losses.sum(1), weights=weight))
