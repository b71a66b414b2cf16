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
    lines_by_split = []
    errors = np.zeros(len(_ALPHAS))
    for train, held_out in splits:
        lines = _lines(reduced[train], targets[train], weight[train])
        held_inputs = reduced[held_out]
        for position, line in enumerate(lines):
            squares = np.square(line(held_inputs) - targets[held_out]).sum(1)
            errors[position] += weight[held_out] @ squares
        lines_by_split.append(lines)
    lines_by_split.append(_lines(reduced[final_rows], targets[final_rows], weight[final_rows]))

    chosen = [lines[errors.argmin()] for lines in lines_by_split]
    if basis is not None:
        chosen = [
            Line(basis @ x.weight, x.bias, basis @ x.center, basis @ x.probes) for x in chosen
        ]
    return chosen[:-1], chosen[-1]


def _lines(inputs: np.ndarray, targets: np.ndarray, weight: np.ndarray) -> list[Line]:
    """Solve the ridge regression for each of `_ALPHAS`."""
    input_mean = np.average(inputs, 0, weight)
    target_mean = np.average(targets, 0, weight)
    root = np.sqrt(weight)[:, None]
    centered = (inputs - input_mean) * root
    variances, directions = np.linalg.eigh(centered.T @ centered)
    covariances = directions.T @ (centered.T @ ((targets - target_mean) * root))
    random = np.random.default_rng(0).normal(0, _N_PROBES**-0.5, (len(variances), _N_PROBES))
    lines = []
    for alpha in _ALPHAS:
        penalized = (variances.clip(0) + alpha)[:, None]
        slopes = directions @ (covariances / penalized)
        probes = directions @ (random / np.sqrt(penalized))
        lines.append(Line(slopes, target_mean - input_mean @ slopes, input_mean, probes))
    return lines


def _main_directions(inputs: np.ndarray) -> np.ndarray | None:
    """Return a basis for a matrix that is very wide, or wider than it is long."""
    from sklearn.utils.extmath import randomized_svd  # slow to import

    n_kept = min(_MOST_DIRECTIONS, len(inputs))
    if inputs.shape[1] <= n_kept:
        return None
    _, _, directions = randomized_svd(inputs, n_kept, n_iter=1, random_state=0)
    return np.asarray(directions.T)
