"""The built-in module for raw tables."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from netwrap._modules.mlp import MLP

_WAVES = 10  # for each number
_NUMBER_WIDTH = 4  # mixtures of those waves
_SLOWEST = 0.7  # the frequency of a wave, in radians per interquartile range
_FASTEST = 40.0
_MOST_ONE_HOT = 32  # codes of a column; one with more is embedded
_CATEGORY_WIDTH = 8  # of such an embedding
_EMBEDDING_STD = 0.1
_SCALE_GAIN = 25.0  # Adam moves the scales this many times as fast as the weights


class TabularMLP(nn.Module):
    """A multilayer perceptron for raw tables.

    Each number comes with four learned mixtures of waves, which can follow steps and peaks.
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
    ) -> None:
        super().__init__()
        self.numbers = _Numbers(in_features) if in_features else None
        self.categories = _Categories(cardinalities) if len(cardinalities) else None
        width = sum(part.width for part in (self.numbers, self.categories) if part)
        self.scale = nn.Parameter(torch.zeros(width))
        self.dropout = nn.Dropout(dropout)
        self.layers = MLP(width, out_features, hidden, "silu")

    def forward(self, numbers: Tensor, categories: Tensor) -> Tensor:
        """Map ``(n, in_features)`` numbers and ``(n, len(cardinalities))`` codes to the outputs."""
        parts: list[Tensor] = []
        if self.numbers is not None:
            parts += self.numbers(numbers)
        if self.categories is not None:
            parts += self.categories(categories, numbers)
        scaled = torch.cat(parts, 1) * (1 + _SCALE_GAIN * self.scale)
        return self.layers(self.dropout(scaled))


class _Numbers(nn.Module):
    """Periodic embeddings, whose frequencies are spread evenly on a logarithmic scale."""

    frequency: Tensor
    phase: Tensor

    def __init__(self, count: int) -> None:
        super().__init__()
        self.width = count * (1 + _NUMBER_WIDTH)  # each number itself, and its mixtures
        # Each wave gets a random place within its equal part of the range from 0 to 1.
        place = (torch.arange(_WAVES)[:, None] + torch.rand(count, _WAVES, 1)) / _WAVES
        self.register_buffer("frequency", _SLOWEST * (_FASTEST / _SLOWEST) ** place)
        self.register_buffer("phase", 2 * math.pi * torch.rand(count, _WAVES, 1))
        # Phases and frequencies are learned as changes, or weight decay would make all waves alike.
        self.change = nn.Parameter(torch.zeros(2, count, _WAVES, 1))
        weight = torch.empty(count, _NUMBER_WIDTH, _WAVES).uniform_(-1, 1)
        self.weight = nn.Parameter(weight / math.sqrt(_WAVES))

    def forward(self, numbers: Tensor) -> list[Tensor]:
        phase = self.phase + self.change[0]
        frequency = self.frequency + self.change[1]
        # With the rows on the last axis, each kernel runs along contiguous memory.
        columns = numbers.T.contiguous()[:, None]  # (count, 1, rows)
        waves = torch.addcmul(phase, frequency, columns).cos()  # (count, _WAVES, rows)
        # Fast waves start faint, so that a trend is learned before its wiggles.
        weight = self.weight * (4 * self.frequency.mT) ** -0.25
        mixtures = (weight @ waves).flatten(0, 1).T  # (rows, count * _NUMBER_WIDTH)
        return [numbers, mixtures]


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
            self.table = nn.Parameter(_EMBEDDING_STD * torch.randn(sum(many), _CATEGORY_WIDTH))

    def forward(self, categories: Tensor, like: Tensor) -> list[Tensor]:
        """Return the one-hot vectors, in the type of `like`, and the embeddings."""
        codes = categories.index_select(1, self.order) + self.starts
        few = codes[:, : self.n_few]
        many = codes[:, self.n_few :]
        parts = []
        if self.n_few:
            zeros = like.new_zeros(codes.shape[0], self.n_hot)
            parts.append(zeros.scatter(1, few, 1.0))
        if self.table is None:
            return parts
        if many.is_cpu:  # the backward pass of `embedding` is slower there
            vectors = self.table.index_select(0, many.flatten()).unflatten(0, many.shape)
        else:  # that of `index_select` adds in no fixed order, so a seeded fit would not repeat
            vectors = nn.functional.embedding(many, self.table)
        parts.append(vectors.flatten(1))
        return parts


def _starts(sizes: list[int]) -> list[int]:
    """Return where each of several consecutive ranges of these `sizes` starts."""
    return list(itertools.accumulate(sizes, initial=0))[:-1]
