"""The built-in module for raw tables."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from netwrap._modules.mlp import MLP

_WAVES, _NUMBER_WIDTH = 8, 3
_MOST_ONE_HOT, _CATEGORY_WIDTH = 32, 8
_SCALE_GAIN = 10.0  # Adam moves the input scale this many times as fast as the weights


class TabularMLP(nn.Module):
    """A multilayer perceptron for tables, with embedded numbers and a learned scale per input.

    Parameters
    ----------
    in_features : int
        The number of scaled numbers in a row. An estimator takes this and the next two from the
        data.
    cardinalities : list of int
        The number of codes of each column of categories.
    out_features : int
    hidden : tuple of int or int, default=(96, 96)
        The widths of the hidden layers.
    dropout : float, default=0.0
        The dropout probability after each hidden layer.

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
        hidden: Sequence[int] | int = (96, 96),
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.numbers = _Numbers(in_features) if in_features else None
        self.categories = _Categories(cardinalities) if len(cardinalities) else None
        width = sum(part.width for part in (self.numbers, self.categories) if part)
        self.scale = nn.Parameter(torch.zeros(width))
        self.layers = MLP(width, out_features, hidden, "silu", dropout)

    def forward(self, numbers: Tensor, categories: Tensor) -> Tensor:
        """Map ``(n, in_features)`` numbers and ``(n, len(cardinalities))`` codes to the outputs."""
        parts = self.numbers(numbers) if self.numbers else []
        parts += self.categories(categories, numbers) if self.categories else []
        return self.layers(torch.cat(parts, 1) * (1 + _SCALE_GAIN * self.scale))


class _Numbers(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.width = count * (1 + _NUMBER_WIDTH)
        self.frequency = nn.Parameter(2 * math.pi * torch.randn(count, _WAVES, 1))
        self.phase = nn.Parameter(2 * math.pi * torch.rand(count, _WAVES, 1))
        weight = torch.empty(count, _NUMBER_WIDTH, _WAVES).uniform_(-1, 1)
        self.weight = nn.Parameter(weight / math.sqrt(_WAVES))

    def forward(self, numbers: Tensor) -> list[Tensor]:
        waves = torch.addcmul(self.phase, self.frequency, numbers.T.contiguous()[:, None]).cos()
        return [numbers, (self.weight @ waves).flatten(0, 1).T]


class _Categories(nn.Module):
    def __init__(self, cardinalities: Sequence[int]) -> None:
        super().__init__()
        self.few = [i for i, n in enumerate(cardinalities) if n <= _MOST_ONE_HOT]
        self.many = [i for i, n in enumerate(cardinalities) if n > _MOST_ONE_HOT]
        few, many = (
            [0, *itertools.accumulate(cardinalities[i] for i in each)]
            for each in (self.few, self.many)
        )
        self.starts, self.n_hot = few[:-1] + many[:-1], few[-1]
        self.width = self.n_hot + len(self.many) * _CATEGORY_WIDTH
        self.table = (
            nn.Parameter(0.1 * torch.randn(many[-1], _CATEGORY_WIDTH)) if self.many else None
        )

    def forward(self, categories: Tensor, like: Tensor) -> list[Tensor]:
        codes = categories[:, self.few + self.many] + categories.new_tensor(self.starts)
        few, many = codes[:, : len(self.few)], codes[:, len(self.few) :]
        parts = (
            [like.new_zeros(codes.shape[0], self.n_hot).scatter(1, few, 1.0)] if self.few else []
        )
        if self.table is not None:
            parts.append(nn.functional.embedding(many, self.table).flatten(1))
        return parts
