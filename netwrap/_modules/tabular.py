"""The built-in module for raw tables."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from netwrap._modules.mlp import MLP

_WAVES, _NUMBER_WIDTH = 10, 4
_SLOWEST, _FASTEST = 0.7, 40.0  # radians per interquartile range
_MOST_ONE_HOT, _CATEGORY_WIDTH = 32, 8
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
        parts = self.numbers(numbers) if self.numbers else []
        parts += self.categories(categories, numbers) if self.categories else []
        return self.layers(self.dropout(torch.cat(parts, 1) * (1 + _SCALE_GAIN * self.scale)))


class _Numbers(nn.Module):
    """Periodic embeddings, whose frequencies are spread evenly on a logarithmic scale."""

    frequency: Tensor
    phase: Tensor

    def __init__(self, count: int) -> None:
        super().__init__()
        self.width = count * (1 + _NUMBER_WIDTH)
        place = (torch.arange(_WAVES)[:, None] + torch.rand(count, _WAVES, 1)) / _WAVES
        self.register_buffer("frequency", _SLOWEST * (_FASTEST / _SLOWEST) ** place)
        self.register_buffer("phase", 2 * math.pi * torch.rand(count, _WAVES, 1))
        # Learned as changes, so that weight decay does not pull all waves to one.
        self.change = nn.Parameter(torch.zeros(2, count, _WAVES, 1))
        weight = torch.empty(count, _NUMBER_WIDTH, _WAVES).uniform_(-1, 1)
        self.weight = nn.Parameter(weight / math.sqrt(_WAVES))

    def forward(self, numbers: Tensor) -> list[Tensor]:
        phase, frequency = self.phase + self.change[0], self.frequency + self.change[1]
        # With the rows on the last axis, each kernel runs along contiguous memory.
        waves = torch.addcmul(phase, frequency, numbers.T.contiguous()[:, None]).cos()
        # Fast waves start faint, so that a trend is learned before its wiggles.
        weight = self.weight * (4 * self.frequency.mT) ** -0.25
        return [numbers, (weight @ waves).flatten(0, 1).T]


class _Categories(nn.Module):
    """All columns in two calls: one for those with few codes, one for those with many."""

    order: Tensor
    starts: Tensor

    def __init__(self, cardinalities: Sequence[int]) -> None:
        super().__init__()
        order = sorted(range(len(cardinalities)), key=lambda i: cardinalities[i] > _MOST_ONE_HOT)
        few = [n for n in cardinalities if n <= _MOST_ONE_HOT]
        many = [n for n in cardinalities if n > _MOST_ONE_HOT]
        starts = [x for sizes in (few, many) for x in [0, *itertools.accumulate(sizes)][:-1]]
        self.register_buffer("order", torch.tensor(order))
        self.register_buffer("starts", torch.tensor(starts))
        self.n_few, self.n_hot = len(few), sum(few)
        self.width = self.n_hot + len(many) * _CATEGORY_WIDTH
        self.table = nn.Parameter(0.1 * torch.randn(sum(many), _CATEGORY_WIDTH)) if many else None

    def forward(self, categories: Tensor, like: Tensor) -> list[Tensor]:
        codes = categories.index_select(1, self.order) + self.starts
        few, many = codes[:, : self.n_few], codes[:, self.n_few :]
        parts = (
            [like.new_zeros(codes.shape[0], self.n_hot).scatter(1, few, 1.0)] if self.n_few else []
        )
        if self.table is None:
            return parts
        if many.is_cpu:  # the backward pass of `embedding` is slower there
            vectors = self.table.index_select(0, many.flatten()).unflatten(0, many.shape)
        else:  # that of `index_select` adds in no fixed order, so a seeded fit would not repeat
            vectors = nn.functional.embedding(many, self.table)
        parts.append(vectors.flatten(1))
        return parts
