"""Ridge regression on encoded rows, with the penalty that held-out rows choose."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from netwrap._ensembles.tables.splits import Split

_ALPHAS = np.logspace(-7, 4, 23)
_MOST_CODES = 32  # of a column that is one-hot encoded; one with more is left out
_N_PROBES = 16  # random directions, which estimate a leverage to within about a third
_MOST_DIRECTIONS = 512  # a wider matrix is reduced to so many, which bounds the time


def design(numbers: Tensor, categories: Tensor, cardinalities: Sequence[int]) -> Tensor:
    """Return the numbers beside the one-hot categories, in float64."""
    columns = [position for position, size in enumerate(cardinalities) if size <= _MOST_CODES]
    if not columns:
        return numbers.double()
    *starts, n_codes = itertools.accumulate((cardinalities[x] for x in columns), initial=0)
    codes = categories.index_select(1, torch.tensor(columns)) + torch.tensor(starts)
    one_hot = numbers.new_zeros(numbers.shape[0], n_codes).scatter(1, codes, 1.0)
    return torch.cat([numbers, one_hot], 1).double()


class Line(NamedTuple):
    """A linear function with several outputs."""

    weight: np.ndarray  # (inputs, outputs)
    bias: np.ndarray
    # A row's leverage, which grows with its distance from the training rows, is the squared length
    # of `(row - center) @ probes`.
    center: np.ndarray
    probes: np.ndarray

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        return np.asarray(inputs @ self.weight + self.bias)


def fit_ridge(
    inputs: np.ndarray,
    targets: np.ndarray,
    weight: np.ndarray,
    splits: Sequence[Split],
    final_rows: np.ndarray,
) -> tuple[list[Line], Line]:
    """Return the line of each split's training rows, and that of the `final_rows`.

    `RidgeCV` would take its decomposition anew for each penalty and split.
    """
    basis = _main_directions(inputs)
    reduced = inputs if basis is None else inputs @ basis
    weight = weight / weight.mean()
    solutions = []
    errors = np.zeros(len(_ALPHAS))
    for train, held_out in splits:
        solutions.append(_Solution(reduced[train], targets[train], weight[train]))
        errors += solutions[-1].errors(reduced[held_out], targets[held_out], weight[held_out])
    solutions.append(_Solution(reduced[final_rows], targets[final_rows], weight[final_rows]))

    chosen = [solution.line(_ALPHAS[errors.argmin()]) for solution in solutions]
    if basis is not None:
        chosen = [
            Line(basis @ x.weight, x.bias, basis @ x.center, basis @ x.probes) for x in chosen
        ]
    return chosen[:-1], chosen[-1]


class _Solution:
    """Ridge regression along the inputs' principal directions, where any penalty is a division."""

    def __init__(self, inputs: np.ndarray, targets: np.ndarray, weight: np.ndarray) -> None:
        self._center = np.average(inputs, 0, weight)
        self._target_mean = np.average(targets, 0, weight)
        root = np.sqrt(weight)[:, None]
        centered = (inputs - self._center) * root
        variances, self._directions = np.linalg.eigh(centered.T @ centered)
        self._variances = variances.clip(0)[:, None]
        products = centered.T @ ((targets - self._target_mean) * root)
        self._covariances = self._directions.T @ products

    def errors(self, inputs: np.ndarray, targets: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """Return the squared error on other rows, for each of `_ALPHAS`."""
        rotated = (inputs - self._center) @ self._directions
        wanted = targets - self._target_mean
        slopes = (self._covariances / (self._variances + alpha) for alpha in _ALPHAS)
        return np.array([weight @ np.square(rotated @ each - wanted).sum(1) for each in slopes])

    def line(self, alpha: float) -> Line:
        penalized = self._variances + alpha
        slopes = self._directions @ (self._covariances / penalized)
        random = np.random.default_rng(0).normal(0, _N_PROBES**-0.5, (len(penalized), _N_PROBES))
        probes = self._directions @ (random / np.sqrt(penalized))
        return Line(slopes, self._target_mean - self._center @ slopes, self._center, probes)


def _main_directions(inputs: np.ndarray) -> np.ndarray | None:
    """Return a basis for a matrix that is very wide, or wider than it is long."""
    from sklearn.utils.extmath import randomized_svd  # slow to import

    n_kept = min(_MOST_DIRECTIONS, len(inputs))
    if inputs.shape[1] <= n_kept:
        return None
    _, _, directions = randomized_svd(inputs, n_kept, n_iter=1, random_state=0)
    return np.asarray(directions.T)
