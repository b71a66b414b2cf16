"""Regression with several outputs per target: quantiles, or a mean and a spread."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from netwrap._data.batch import Batch
from netwrap._data.columns import to_numpy
from netwrap._tasks.general import Trials, without_nan
from netwrap._tasks.loss import Loss, Normal, main_output
from netwrap._tasks.probabilities import widened
from netwrap._tasks.regression import Regression

_MEANS = ("mean", "means", "mu", "loc")


class Distribution(Regression):
    """A distribution for each target, whose centre is the prediction."""

    meaning: str  # of the outputs for one target, for messages

    def centre(self, output: Any) -> torch.Tensor:
        """Return the standardized predictions."""
        raise NotImplementedError

    def inspect_output(self, output: Any, y: Any, loss: Loss, trials: Trials) -> None:
        self.centre(output)

    def predictions(self, output: Any) -> np.ndarray:
        return super().predictions(self.centre(output))

    def head(self, output: Any, method: str) -> torch.Tensor:
        return super().head(self.centre(output), method)

    def in_target_units(self, output: Any, target: Any) -> tuple[Any, Any]:
        return super().in_target_units(self.centre(output), target)

    def constant_loss(self, encoded: Any, weight: np.ndarray | None) -> None:
        return None

    def _checked(self, output: Any) -> torch.Tensor:
        """Return the output as one row of numbers for each row of input."""
        values, wanted = widened(self.main_output(output)), self.n_outputs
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

    def __init__(self, scaled: bool, quantiles: Sequence[float]) -> None:
        super().__init__(scaled)
        self.quantiles = [float(level) for level in quantiles]
        self.levels = sorted({*self.quantiles, 0.5})
        self.outputs_per_target = len(self.levels)
        self.meaning = f"the quantiles {self.levels}"

    def default_criterion(self) -> None:
        return None

    def loss(self, loss: Loss, output: Any, batch: Batch) -> torch.Tensor:
        pinball = Loss(functools.partial(_pinball, levels=self.levels))
        return pinball(self._by_level(output), batch.y, batch.weight)

    def constant_output(self, y: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        return y.quantile(y.new_tensor(self.levels), 0).movedim(0, -1)

    def centre(self, output: Any) -> torch.Tensor:
        return self._sorted(output)[..., self.levels.index(0.5)]

    def predict_quantiles(self, output: Any) -> np.ndarray:
        """Turn a batch's output into the quantiles that were asked for, in the units of `y`."""
        return np.stack([Regression.predictions(self, x) for x in self._asked(output)], -1)

    def head(self, output: Any, method: str) -> torch.Tensor:
        if method != "predict_quantiles":
            return super().head(output, method)
        return torch.stack([Regression.head(self, x, method) for x in self._asked(output)], -1)

    def _by_level(self, output: Any) -> torch.Tensor:
        return self._split(self._checked(output), len(self.levels))

    def _sorted(self, output: Any) -> torch.Tensor:
        """Uncross the quantiles, which never raises their loss."""
        return self._by_level(output).sort(-1).values

    def _asked(self, output: Any) -> list[torch.Tensor]:
        values = self._sorted(output)
        return [values[..., self.levels.index(level)] for level in self.quantiles]


class Gaussian(Distribution):
    """All targets' means, then their spreads: in one tensor, or as a pair of them."""

    form, outputs_per_target, meaning = "gaussian", 2, "a mean and a spread"
    gives_variance: bool | None = None  # else the spread's softplus is the standard deviation

    @property
    def knows_output(self) -> bool:
        return self.gives_variance is not None

    def forget_output(self, params: Any) -> None:
        self.gives_variance = None

    def main_output(self, output: Any) -> torch.Tensor:
        parts = output._asdict() if hasattr(output, "_asdict") else output
        if isinstance(parts, dict):
            parts = [parts[name] for name in sorted(parts, key=lambda name: name not in _MEANS)]
        if isinstance(parts, list | tuple) and len(parts) > 1:
            mean, spread = (x.reshape(x.shape[0] if x.ndim else 1, -1) for x in parts[:2])
            if mean.shape[1] != self.n_outputs or mean.shape == spread.shape:
                return torch.cat([mean, spread.expand_as(mean)], 1)
        return main_output(output)

    def inspect_output(self, output: Any, y: Any, loss: Loss, trials: Trials) -> None:
        spreads = (self._checked(values).chunk(2, 1)[1] for values in trials(False))
        # A softplus would put a floor under a spread that is positive whatever the weights are.
        signs = [bool(spread.min() >= 0) for spread in spreads]
        self.gives_variance = len(signs) > 1 and all(signs)
        self.centre(output)

    def loss(self, loss: Loss, output: Any, batch: Batch) -> torch.Tensor:
        return loss(self._normal(output), batch.y, batch.weight)

    def constant_output(self, y: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        std = y.std(0).flatten()
        spread = std.square() if self.gives_variance else std + (-(-std).expm1()).log()
        return torch.cat([y.mean(0).flatten(), spread])

    def centre(self, output: Any) -> torch.Tensor:
        return self._normal(output).mean

    def mean_and_std(self, output: Any) -> tuple[np.ndarray, np.ndarray]:
        """Turn a batch's output into means and standard deviations, in the units of `y`."""
        std = to_numpy(without_nan(self._normal(output).variance, finite=True).sqrt())
        return self.predictions(output), std * self.scale * ~self.constant if self.scaled else std

    def _normal(self, output: Any) -> Normal:
        mean, spread = map(self._split, self._checked(output).chunk(2, 1))
        return Normal(mean, spread if self.gives_variance else F.softplus(spread).square())


def _pinball(output: torch.Tensor, y: torch.Tensor, levels: list[float]) -> torch.Tensor:
    errors = y[..., None] - output
    return errors * (errors.new_tensor(levels) - (errors < 0).to(errors.dtype))
