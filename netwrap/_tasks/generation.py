"""Rows to imitate, and how far samples lie from them."""

import numpy as np
import torch
from torch import nn

from netwrap._data.batch import Batch
from netwrap._data.columns import to_numpy
from netwrap._tasks.general import moments
from netwrap._tasks.loss import Loss
from netwrap._tasks.regression import Regression
from netwrap._utils.types import Nested

_DIRECTIONS = 128  # enough to rank models; each costs a sort of the rows


class Generation(Regression):
    """The inputs as targets. There is no criterion unless the user gives one."""

    kind = "generation"
    form = "generation"

    def __init__(self, scaled: bool, latent_dim: int) -> None:
        super().__init__(scaled)
        self.latent_dim = latent_dim

    def module_input(self, batch: Batch) -> torch.Tensor:
        shape = (len(batch.y), self.latent_dim)
        return torch.randn(shape, dtype=batch.y.dtype, device=batch.y.device)

    def default_criterion(self) -> type[nn.Module] | None:
        return None

    def loss(self, loss: Loss, output: Nested, batch: Batch) -> torch.Tensor:
        if loss.criterion is None:
            return batch.y.new_zeros(())
        return super().loss(loss, output, batch)


class SlicedWasserstein:
    """The mean Wasserstein distance from `real` rows, along fixed random directions.

    Nothing in it depends on the model, so it can compare models.
    """

    def __init__(self, real: np.ndarray, weight: np.ndarray | None) -> None:
        self.weight = weight
        directions = np.random.default_rng(0).normal(size=(real[0].size, _DIRECTIONS))
        self.directions = directions / np.linalg.norm(directions, axis=0)
        if real.ndim == 2:  # a table's columns differ in their units; an image's pixels do not
            mean, variance = moments(real, weight)
            is_constant = np.sqrt(variance) <= np.spacing(abs(mean))
            self.directions /= np.where(is_constant, 1.0, np.sqrt(variance))[:, None]
        self.real = self.project(real)

    def project(self, rows: np.ndarray | torch.Tensor) -> np.ndarray:
        """Return each row's position along each direction."""
        return to_numpy(rows).reshape(len(rows), -1) @ self.directions

    def distance(self, projected: np.ndarray) -> float:
        """Return the distance of projected samples from the real rows."""
        from scipy.stats import wasserstein_distance  # slow to import

        pairs = zip(self.real.T, projected.T, strict=True)
        return float(np.mean([wasserstein_distance(a, b, self.weight) for a, b in pairs]))
