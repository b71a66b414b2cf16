"""Conformal quantiles of a regressor, from its errors on held-out rows.

Each error is divided by the size that a small model expects for it, so that intervals are wide
where rows are noisy. The quantiles of these ratios then hold for new rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from netwrap._data.tables.encoding import Encoded
from netwrap._ensembles.tables.held_out import HeldOut
from netwrap._ensembles.tables.ridge import design, fit_ridge
from netwrap._ensembles.tables.splits import out_of_fold, splits_of_folds

_FOLDS = 4  # of the model of the errors' size
_LEAST_SIZE = 0.25  # that it may expect, as a share of the mean error
_LARGEST_SIZE = 6  # that it learns from, in mean errors; an outlier would tilt it
_BLOCK_ROWS = 2**14


@dataclass(frozen=True)
class Intervals:
    """Each array has the targets on its last axis. The fields are stored."""

    cardinalities: list[int]
    center: np.ndarray  # of the predictions
    spread: np.ndarray
    mean_error: np.ndarray
    weight: np.ndarray  # of the model of the errors' size
    bias: np.ndarray
    ratios: np.ndarray  # the held-out errors over their expected sizes, sorted
    floor: np.ndarray  # 0 for a target that was never negative

    def quantiles(
        self, inputs: Encoded, predictions: np.ndarray, least: np.ndarray, levels: Sequence[float]
    ) -> np.ndarray:
        """Return `(rows, targets, levels)`. No error is expected to be below `least`."""
        ratios = self.ratios[[self._rank(level) for level in levels]].T
        sizes = np.empty(predictions.shape)
        for start in range(0, len(predictions), _BLOCK_ROWS):
            rows = slice(start, start + _BLOCK_ROWS)
            numbers, categories = (torch.from_numpy(part[rows]) for part in inputs)
            linear = design(numbers, categories, self.cardinalities).numpy()
            standardized = (predictions[rows] - self.center) / self.spread
            sizes[rows] = _features(linear, numbers.shape[1], standardized) @ self.weight
        sizes = (sizes + self.bias).clip(_LEAST_SIZE) * self.mean_error
        sizes = np.maximum(sizes, least)
        quantiles = predictions[..., None] + sizes[..., None] * ratios
        return np.asarray(np.maximum(quantiles, self.floor[:, None]))

    def _rank(self, level: float) -> int:
        """Round away from the middle, which gives the coverage also for few rows."""
        n_rows = len(self.ratios)
        place = round(level * (n_rows + 1), 9)
        rank = math.floor(place) if level < 0.5 else math.ceil(place)
        if not 1 <= rank <= n_rows:
            needed = math.ceil(round(1 / min(level, 1 - level), 9)) - 1
            raise ValueError(
                f"The quantile {level:g} needs {needed:,} held-out rows, but the fit had "
                f"{n_rows:,}. Ask for a narrower interval, or fit on more rows."
            )
        return rank - 1


def fit_intervals(held: HeldOut) -> Intervals:
    """Learn the size of the errors, and rank them."""
    sample = held.sample()
    rows = np.flatnonzero(sample.is_predicted)
    predictions = sample.predictions[rows]
    weight = sample.weight[rows]
    errors = sample.targets[rows] - predictions
    center = np.median(predictions, 0)
    spread = _positive(predictions.std(0))
    mean_error = np.average(abs(errors), 0, weight)
    relative = errors / _positive(mean_error)

    n_numbers = sample.inputs.numbers.shape[1]
    features = _features(sample.design(rows), n_numbers, (predictions - center) / spread)
    if len(rows) < _FOLDS:
        slopes = np.zeros((features.shape[1], errors.shape[1]))
        bias = np.ones(errors.shape[1])
        sizes = np.ones(errors.shape)
    else:
        splits = splits_of_folds(np.arange(len(rows)) * _FOLDS // len(rows), _FOLDS)
        observed = abs(relative).clip(max=_LARGEST_SIZE)
        lines, final = fit_ridge(features, observed, weight, splits, np.arange(len(rows)))
        slopes = final.weight
        bias = final.bias
        by_split = (line(features[x.held_out]) for line, x in zip(lines, splits, strict=True))
        sizes = out_of_fold(by_split, splits, len(rows)).clip(_LEAST_SIZE)

    ratios = np.column_stack([_sorted_by_weight(each, weight) for each in (relative / sizes).T])
    floor = np.where(held.targets[held.weight > 0].min(0) >= 0, 0.0, -np.inf)
    return Intervals(held.cardinalities, center, spread, mean_error, slopes, bias, ratios, floor)


def _features(linear: np.ndarray, n_numbers: int, predictions: np.ndarray) -> np.ndarray:
    """Errors often grow with the prediction, or towards both ends of a column."""
    return np.hstack([linear, abs(linear[:, :n_numbers]), predictions, abs(predictions)])


def _sorted_by_weight(values: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return as many sorted values, in which each occurs in proportion to its weight."""
    order = np.argsort(values)
    ends = np.cumsum(weight[order]) / weight.sum()
    levels = (np.arange(len(values)) + 0.5) / len(values)
    return np.asarray(values[order][np.searchsorted(ends, levels)])


def _positive(scale: np.ndarray) -> np.ndarray:
    return np.where(scale > 0, scale, 1.0)
