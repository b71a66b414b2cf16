"""The built-in module for raw tables."""

import itertools
import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from netwrap._modules.mlp import MLP

_SLOWEST = 0.7  # the frequency of a wave, in radians per interquartile range
_FASTEST = 40.0
_MOST_ONE_HOT = 32  # codes of a column; one with more is embedded
_CATEGORY_WIDTH = 8  # of such an embedding
_EMBEDDING_STD = 0.1
_SCALE_GAIN = 25.0  # Adam moves the scales this many times as fast as the weights


class TabularMLP(nn.Module):
    """A multilayer perceptron for raw tables.

    Each number comes with learned mixtures of waves, which can follow steps and peaks.
    Categories are one-hot, or embedded if a column has more than 32. Each of these inputs has a
    learned scale, which lets the net tune out what is of no use.

    Parameters
    ----------
    in_features : int
        The number of scaled numbers in a row. An estimator takes the first three parameters from
        the data.
    cardinalities : list of int
        The number of codes of each column of categories.
    out_features : int
    hidden : tuple of int or int, default=(64, 64, 64)
        The widths of the hidden layers.
    dropout : float, default=0.06
        The dropout probability of the inputs to the first layer.
    n_waves : int, default=10
        The number of waves for each number.
    n_mixtures : int, default=4
        The number of inputs that are made of them.
    plain_features : list of int, optional
        The positions of the numbers that get no waves. A net lists the components of text. A table
        estimator adds flags, and the time of a series.

    Examples
    --------
    >>> import torch
    >>> module = TabularMLP(2, [3, 500], 1)
    >>> module(torch.zeros(5, 2), torch.zeros(5, 2, dtype=torch.long)).shape
    torch.Size([5, 1])
    """

    def __init__(
        self,
        in_features: int,
        cardinalities: Sequence[int],
        out_features: int,
        hidden: Sequence[int] | int = (64, 64, 64),
        dropout: float = 0.06,
        n_waves: int = 10,
        n_mixtures: int = 4,
        plain_features: Sequence[int] = (),
    ) -> None:
        super().__init__()
        measured = sorted(set(range(in_features)).difference(plain_features))
        self.numbers = _Numbers(measured, in_features, n_waves, n_mixtures) if measured else None
        self.categories = _Categories(cardinalities) if len(cardinalities) else None
        width_of_numbers = in_features + len(measured) * n_mixtures
        width = width_of_numbers + (self.categories.width if self.categories else 0)
        self.scale = nn.Parameter(torch.zeros(width))
        self.dropout = nn.Dropout(dropout)
        self.layers = MLP(width, out_features, hidden, "silu")
        if self.categories is not None:
            # The code 0 of unknown values starts without effect. Dropout teaches the net that no
            # effect means an average value.
            slots = width_of_numbers + self.categories.starts[: self.categories.n_few]
            cast(nn.Linear, self.layers[0]).weight.data[:, slots] = 0

    def forward(self, numbers: Tensor, categories: Tensor) -> Tensor:
        """Map ``(n, in_features)`` numbers and ``(n, len(cardinalities))`` codes to the outputs."""
        parts = [numbers] if numbers.shape[1] else []
        if self.numbers is not None:
            parts.append(self.numbers(numbers))
        if self.categories is not None:
            parts += self.categories(categories, numbers)
        return self.layers(self.dropout(torch.cat(parts, 1) * self._input_factors()))

    def _input_factors(self) -> Tensor:
        return 1 + _SCALE_GAIN * self.scale


class _Numbers(nn.Module):
    """Periodic embeddings, whose frequencies are spread evenly on a logarithmic scale."""

    frequency: Tensor
    phase: Tensor

    def __init__(
        self, positions: list[int], in_features: int, n_waves: int, n_mixtures: int
    ) -> None:
        super().__init__()
        count = len(positions)
        if count < in_features:
            self.register_buffer("positions", torch.tensor(positions))
        # Each wave gets a random place within its equal part of the range from 0 to 1.
        place = (torch.arange(n_waves)[:, None] + torch.rand(count, n_waves, 1)) / n_waves
        self.register_buffer("frequency", _SLOWEST * (_FASTEST / _SLOWEST) ** place)
        self.register_buffer("phase", 2 * math.pi * torch.rand(count, n_waves, 1))
        # Phases and frequencies are learned as changes, or weight decay would make all waves alike.
        self.change = nn.Parameter(torch.zeros(2, count, n_waves, 1))
        weight = torch.empty(count, n_mixtures, n_waves).uniform_(-1, 1)
        self.weight = nn.Parameter(weight / math.sqrt(n_waves))

    def forward(self, numbers: Tensor) -> Tensor:
        phase, frequency, weight = self.waves()
        waves = torch.addcmul(phase, frequency, self.measurements(numbers)).cos()
        return (weight @ waves).flatten(0, 1).T  # (rows, count * n_mixtures)

    def waves(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the phases, the frequencies and the weights of the mixtures."""
        # Fast waves start faint, so that a trend is learned before its wiggles.
        weight = self.weight * (4 * self.frequency.mT) ** -0.25
        return self.phase + self.change[0], self.frequency + self.change[1], weight

    def measurements(self, numbers: Tensor) -> Tensor:
        """Return the numbers that get waves, as `(count, 1, rows)`."""
        positions = getattr(self, "positions", None)
        if positions is not None:
            numbers = numbers.index_select(1, positions)
        # With the rows on the last axis, each kernel runs along contiguous memory.
        return numbers.T.contiguous()[:, None]


class _Categories(nn.Module):
    """All columns in two calls: one for those with few codes, one for those with many."""

    order: Tensor
    starts: Tensor

    def __init__(self, cardinalities: Sequence[int]) -> None:
        super().__init__()
        # The columns with few codes come first.
        order = sorted(range(len(cardinalities)), key=lambda i: cardinalities[i] > _MOST_ONE_HOT)
        few = [n for n in cardinalities if n <= _MOST_ONE_HOT]
        many = [n for n in cardinalities if n > _MOST_ONE_HOT]
        self.register_buffer("order", torch.tensor(order))
        # Where each column's codes start: in the one-hot vector, or in the table of embeddings.
        self.register_buffer("starts", torch.tensor(_starts(few) + _starts(many)))
        self.n_few = len(few)
        self.n_hot = sum(few)
        self.width = self.n_hot + len(many) * _CATEGORY_WIDTH
        self.table: nn.Parameter | None = None
        if many:
            table = _EMBEDDING_STD * torch.randn(sum(many), _CATEGORY_WIDTH)
            table[_starts(many)] = 0  # for unknown values
            self.table = nn.Parameter(table)

    def forward(self, categories: Tensor, like: Tensor) -> list[Tensor]:
        """Return the one-hot vectors, in the type of `like`, and the embeddings."""
        parts, many = self.split(categories, like)
        if self.table is None:
            return parts
        if many.is_cpu:  # the backward pass of `embedding` is slower there
            vectors = self.table.index_select(0, many.flatten()).unflatten(0, many.shape)
        else:  # that of `index_select` adds in no fixed order, so a seeded fit would not repeat
            vectors = nn.functional.embedding(many, self.table)
        parts.append(vectors.flatten(1))
        return parts

    def split(self, categories: Tensor, like: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return the one-hot vectors, if there are any, and the other columns' rows of `table`."""
        codes = categories.index_select(1, self.order) + self.starts
        many = codes[:, self.n_few :]
        if not self.n_few:
            return [], many
        zeros = like.new_zeros(codes.shape[0], self.n_hot)
        return [zeros.scatter(1, codes[:, : self.n_few], 1.0)], many


def _starts(sizes: list[int]) -> list[int]:
    """Return where each of several consecutive ranges of these `sizes` starts."""
    return list(itertools.accumulate(sizes, initial=0))[:-1]
