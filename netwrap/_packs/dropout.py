"""Dropout that draws for each member what it would draw in a fit of its own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from netwrap._packs.fits import Unpackable

Generators = Sequence[torch.Generator]

_BY_CHANNEL = {F.dropout1d: 3, F.dropout2d: 4, F.dropout3d: 5}  # with their input's rank


def draw_factors(
    shape: Sequence[int], p: float, dtype: torch.dtype, generators: Generators
) -> torch.Tensor:
    """Draw dropout's factors from each generator, and stack them."""
    factors = torch.zeros(len(generators), *shape, dtype=dtype, device=generators[0].device)
    if p == 1:
        return factors
    for own, generator in zip(factors, generators, strict=True):
        own.bernoulli_(1 - p, generator=generator)
    return factors.div_(1 - p)


class OwnDropout(TorchFunctionMode):
    """Replaces dropout inside `vmap`. `position` is any tensor that is mapped over."""

    def __init__(self, position: torch.Tensor, generators: Generators) -> None:
        super().__init__()
        self.position, self.generators = position, generators

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        by_channel = func in _BY_CHANNEL and args[0].ndim == _BY_CHANNEL[func]
        if not (func is F.dropout or by_channel) or not kwargs["training"] or not kwargs["p"]:
            return func(*args, **kwargs)
        (values,) = args
        shape = (*values.shape[:2], *[1] * (values.ndim - 2)) if by_channel else values.shape
        factors = _PerMember.apply(
            self.position, lambda: draw_factors(shape, kwargs["p"], values.dtype, self.generators)
        )
        return values.mul_(factors) if kwargs["inplace"] else values * factors


class _PerMember(torch.autograd.Function):
    """Steps out of `vmap` to make a tensor for all members, and gives each its part."""

    @staticmethod
    def forward(position: torch.Tensor, make: Any) -> torch.Tensor:
        raise Unpackable("dropout runs outside the pack's forward pass")

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: Any, position: torch.Tensor, make: Any) -> Any:
        return make(), 0
