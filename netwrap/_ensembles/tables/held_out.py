"""All rows of a fit, with what the members predict for those that they have held out."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from netwrap._data.tables.encoding import Encoded
from netwrap._ensembles.tables.ridge import design
from netwrap._ensembles.tables.splits import Split

# What is learned after the members needs only a sample, which bounds its time and memory.
_MOST_ROWS = 20_000
_MOST_CELLS = 10_000_000


@dataclass(frozen=True)
class HeldOut:
    """The rows of `X`, and then those of any `X_val`. Targets have a column for each class."""

    inputs: Encoded
    cardinalities: list[int]
    is_clipped: np.ndarray  # for each of the numbers, whether the encoding has drawn outliers in
    targets: np.ndarray
    weight: np.ndarray  # in the loss
    sample_weight: np.ndarray  # without the classes' weights
    predictions: np.ndarray  # as `targets`; NaN for a row that no member has held out
    splits: list[Split]
    is_trained_on: np.ndarray

    @property
    def is_predicted(self) -> np.ndarray:
        """Which rows were held out, and count."""
        return np.asarray(~np.isnan(self.predictions[:, 0]) & (self.weight > 0))

    def design(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return some rows as inputs of a linear model."""
        numbers, categories = (torch.from_numpy(part[rows]) for part in self.inputs)
        return design(numbers, categories, self.cardinalities).numpy()

    def sample(self) -> Self:
        """Keep the rows that count; of many, a random part."""
        width = self.design(slice(1)).shape[1] + self.targets.shape[1]
        most_rows = min(_MOST_ROWS, _MOST_CELLS // width)
        rng = np.random.default_rng(0)
        kept = []
        # Apart, so that a few validation rows do not get lost among many training rows.
        for is_of_kind in (self.is_predicted, ~self.is_predicted & (self.weight > 0)):
            kept.append(rng.permutation(np.flatnonzero(is_of_kind))[:most_rows])
        rows = np.sort(np.concatenate(kept))
        splits = [Split(*(np.flatnonzero(np.isin(rows, side)) for side in x)) for x in self.splits]
        return replace(
            self,
            inputs=Encoded(*(part[rows] for part in self.inputs)),
            targets=self.targets[rows],
            weight=self.weight[rows],
            sample_weight=self.sample_weight[rows],
            predictions=self.predictions[rows],
            splits=splits,
            is_trained_on=self.is_trained_on[rows],
        )
