"""Regression with several outputs per target: quantiles, or a mean and a spread."""

import functools
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch.nn import functional as F

from netwrap._data.batch import Batch
from netwrap._data.columns import to_numpy
from netwrap._tasks.general import Trials, without_nan
from netwrap._tasks.loss import Loss, Normal, main_output
from netwrap._tasks.outputs import Traits, widened
from netwrap._tasks.regression import Regression
from netwrap._utils.entries import entry
from netwrap._utils.types import Nested, Params, State

_MEDIAN = 0.5
_RANK_SLACK = 1e-9  # for the rounding in a sum of weights
_MEANS = ("mean", "means", "mu", "loc")  # names that tell it from the spread
_COVERAGE = 0.9  # of the interval that a Gaussian's spread is calibrated for
_NORMAL_WIDTH = 1.6448536269514722  # the standard deviations on each side that cover as much


class Distribution(Regression):
    """A distribution for each target, whose centre is the prediction."""

    meaning: str  # of the outputs for one target, for messages

    def centre(self, output: Nested) -> torch.Tensor:
        """Return the standardized predictions."""
        raise NotImplementedError

    def inspect_output(self, output: Nested, y: Nested, loss: Loss, trials: Trials) -> Traits:
        self.centre(output)
        return Traits()

    def errors(self, output: Nested, y: torch.Tensor) -> torch.Tensor:
        """Measure how far standardized targets lie from the uncalibrated distribution."""
        raise NotImplementedError

    def calibrate(self, errors: np.ndarray, weight: np.ndarray | None, may_narrow: bool) -> None:
        """Widen or narrow the predicted intervals, so that they cover held-out rows' `errors`."""
        raise NotImplementedError

    def predictions(self, output: Nested) -> np.ndarray:
        return super().predictions(self.centre(output))

    def head(self, output: Nested, method: str) -> torch.Tensor:
        return super().head(self.centre(output), method)

    def in_target_units(self, output: Nested, target: Nested) -> tuple[Nested, Nested]:
        return super().in_target_units(self.centre(output), target)

    def constant_loss(self, encoded: Nested, weight: np.ndarray | None) -> None:
        return None

    def _checked(self, output: Nested) -> torch.Tensor:
        """Return the output as one row of numbers for each row of input."""
        values = widened(self.main_output(output))
        wanted = self.n_outputs
        values = values.flatten(1) if values.ndim > 1 else values.reshape(-1, 1)
        if wanted is not None and values.shape[1] != wanted:
            raise ValueError(
                f"The module has {values.shape[1]} outputs per row, but needs {wanted}: "
                f"{self.meaning} for each target. Let its constructor take `out_features`."
            )
        return values

    def _split(self, values: torch.Tensor, *more: int) -> torch.Tensor:
        """Give the outputs the axes of `y`, and `more`."""
        return values.reshape(values.shape[0], *self.row_shape, *more)


class Quantiles(Distribution):
    """Quantiles under the pinball loss. The median is always among the outputs."""

    form = "quantiles"
    offsets: np.ndarray | None = None  # what calibration adds, by target and level

    def __init__(self, scaled: bool, quantiles: Sequence[float]) -> None:
        super().__init__(scaled)
        self.quantiles = [float(level) for level in quantiles]
        self.levels = sorted({*self.quantiles, _MEDIAN})
        self.outputs_per_target = len(self.levels)
        self.meaning = f"the quantiles {self.levels}"

    def to_state(self) -> State:
        return {**super().to_state(), "levels": self.levels, "offsets": self.offsets}

    def from_state(self, state: State) -> None:
        super().from_state(state)
        self.offsets = entry(state, "offsets", np.ndarray | None)

    def conflict_with(self, state: State) -> str | None:
        if state["levels"] == self.levels:
            return None
        return f"it has learned the quantiles {state['levels']}"

    def default_criterion(self) -> None:
        return None

    def loss(self, loss: Loss, output: Nested, batch: Batch) -> torch.Tensor:
        pinball = Loss(functools.partial(_pinball, levels=self.levels))
        return pinball(self._by_level(output), batch.y, batch.weight)

    def constant_output(self, y: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        return y.quantile(y.new_tensor(self.levels), 0).movedim(0, -1)

    def centre(self, output: Nested) -> torch.Tensor:
        return self._sorted(output)[..., self.levels.index(_MEDIAN)]

    def predict_quantiles(self, output: Nested) -> np.ndarray:
        """Turn a batch's output into the quantiles that were asked for, in the units of `y`."""
        return np.stack([Regression.predictions(self, x) for x in self._asked(output)], -1)

    def head(self, output: Nested, method: str) -> torch.Tensor:
        if method != "predict_quantiles":
            return super().head(output, method)
        return torch.stack([Regression.head(self, x, method) for x in self._asked(output)], -1)

    def errors(self, output: Nested, y: torch.Tensor) -> torch.Tensor:
        return y[..., None] - self._sorted(output)

    def calibrate(self, errors: np.ndarray, weight: np.ndarray | None, may_narrow: bool) -> None:
        offsets = np.zeros(errors.shape[1:])
        for index, level in enumerate(self.levels):
            if level > _MEDIAN:
                offsets[..., index] = conformal_quantile(errors[..., index], level, weight)
            elif level < _MEDIAN:
                offsets[..., index] = -conformal_quantile(-errors[..., index], 1 - level, weight)
        if self.offsets is not None and not may_narrow:
            outwards = np.sign(np.array(self.levels) - _MEDIAN)
            offsets = outwards * np.maximum(outwards * offsets, outwards * self.offsets)
        self.offsets = offsets

    def _by_level(self, output: Nested) -> torch.Tensor:
        return self._split(self._checked(output), len(self.levels))

    def _sorted(self, output: Nested) -> torch.Tensor:
        """Uncross the quantiles, which never raises their loss."""
        return self._by_level(output).sort(-1).values

    def _asked(self, output: Nested) -> list[torch.Tensor]:
        """Return the calibrated quantiles that the user has asked for, still standardized."""
        values = self._sorted(output)
        if self.offsets is not None:
            values = values + values.new_tensor(self.offsets)
        columns = list(values.unbind(-1))
        # The offsets may cross the quantiles again. The median stays, as it is the prediction.
        median = self.levels.index(_MEDIAN)
        for index in range(median + 1, len(columns)):
            columns[index] = torch.maximum(columns[index], columns[index - 1])
        for index in reversed(range(median)):
            columns[index] = torch.minimum(columns[index], columns[index + 1])
        return [columns[self.levels.index(level)] for level in self.quantiles]


class Gaussian(Distribution):
    """All targets' means, then their spreads: in one tensor, or as a pair of them."""

    form = "gaussian"
    outputs_per_target = 2
    meaning = "a mean and a spread"
    gives_variance: bool | None = None  # else the spread's softplus is the standard deviation
    spread_factor: np.ndarray | None = None  # what calibration multiplies it by, for each target

    def to_state(self) -> State:
        return {
            **super().to_state(),
            "gives_variance": self.gives_variance,
            "spread_factor": self.spread_factor,
        }

    def from_state(self, state: State) -> None:
        super().from_state(state)
        self.gives_variance = state["gives_variance"]
        self.spread_factor = entry(state, "spread_factor", np.ndarray | None)

    @property
    def knows_output(self) -> bool:
        return self.gives_variance is not None

    def forget_output(self, params: Params) -> None:
        self.gives_variance = None

    def main_output(self, output: Nested) -> torch.Tensor:
        parts = output._asdict() if hasattr(output, "_asdict") else output
        if isinstance(parts, dict):
            mean_first = sorted(parts, key=lambda name: name not in _MEANS)
            parts = [parts[name] for name in mean_first]
        if isinstance(parts, list | tuple) and len(parts) > 1:
            mean = _as_matrix(parts[0])
            spread = _as_matrix(parts[1])
            # Or else the first holds means and spreads, and the second is something else.
            if mean.shape[1] != self.n_outputs or mean.shape == spread.shape:
                return torch.cat([mean, spread.expand_as(mean)], 1)
        return main_output(output)

    def inspect_output(self, output: Nested, y: Nested, loss: Loss, trials: Trials) -> Traits:
        spreads = (self._checked(values).chunk(2, 1)[1] for values in trials(False))
        # A softplus would put a floor under a spread that is positive whatever the weights are.
        self.gives_variance = _are_all_positive(spreads)
        return super().inspect_output(output, y, loss, trials)

    def loss(self, loss: Loss, output: Nested, batch: Batch) -> torch.Tensor:
        return loss(self._normal(output), batch.y, batch.weight)

    def constant_output(self, y: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        std = y.std(0).flatten()
        spread = std.square() if self.gives_variance else _inverse_softplus(std)
        return torch.cat([y.mean(0).flatten(), spread])

    def centre(self, output: Nested) -> torch.Tensor:
        return self._normal(output).mean

    def mean_and_std(self, output: Nested) -> tuple[np.ndarray, np.ndarray]:
        """Turn a batch's output into means and standard deviations, in the units of `y`."""
        std = to_numpy(without_nan(self._normal(output).variance, finite=True).sqrt())
        if self.spread_factor is not None:
            std = std * self.spread_factor.astype(std.dtype)
        if self.scaled:
            std = std * self.scale * ~self.constant
        return self.predictions(output), std

    def errors(self, output: Nested, y: torch.Tensor) -> torch.Tensor:
        normal = self._normal(output)
        variance = normal.variance.clamp_min(torch.finfo(normal.variance.dtype).tiny)
        return (y - normal.mean).abs() / variance.sqrt()

    def calibrate(self, errors: np.ndarray, weight: np.ndarray | None, may_narrow: bool) -> None:
        width = conformal_quantile(errors, _COVERAGE, weight)
        least = 0 if may_narrow or self.spread_factor is None else self.spread_factor
        self.spread_factor = np.asarray(np.maximum(width / _NORMAL_WIDTH, least))

    def _normal(self, output: Nested) -> Normal:
        mean, spread = map(self._split, self._checked(output).chunk(2, 1))
        return Normal(mean, spread if self.gives_variance else F.softplus(spread).square())


def conformal_quantile(errors: np.ndarray, level: float, weight: np.ndarray | None) -> np.ndarray:
    """Return, for each column, the bound that a new row's error stays below with this chance.

    Of n equally weighted errors, that is the one of rank `level * (n + 1)`, or else the largest.
    """
    n_rows = len(errors)
    order = errors.argsort(0)
    weight = np.ones(n_rows) if weight is None else weight / weight.mean()
    is_below = weight[order].cumsum(0) < level * (n_rows + 1) - _RANK_SLACK
    rank = np.minimum(is_below.sum(0, keepdims=True), n_rows - 1)
    return np.take_along_axis(errors, np.take_along_axis(order, rank, 0), 0)[0]


def _as_matrix(values: torch.Tensor) -> torch.Tensor:
    n_rows = values.shape[0] if values.ndim else 1
    return values.reshape(n_rows, -1)


def _inverse_softplus(values: torch.Tensor) -> torch.Tensor:
    return values + torch.log(-torch.expm1(-values))


def _are_all_positive(spreads: Iterable[torch.Tensor]) -> bool:
    """Tell whether spreads stay positive under perturbed weights. One alone proves nothing."""
    count = 0
    for spread in spreads:
        if spread.min() < 0:
            return False
        count += 1
    return count > 1


def _pinball(output: torch.Tensor, y: torch.Tensor, levels: list[float]) -> torch.Tensor:
    errors = y[..., None] - output
    return errors * (errors.new_tensor(levels) - (errors < 0).to(errors.dtype))
