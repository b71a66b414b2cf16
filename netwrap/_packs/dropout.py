"""Dropout that draws for each member what it would draw in a fit of its own."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from netwrap._packs.differences import Each, check_padding
from netwrap._packs.fits import Unpackable
from netwrap._packs.functions import KnownFunctions
from netwrap._packs.replay import Outside

Generators = Sequence[torch.Generator]

_BY_CHANNEL = {F.dropout1d: 3, F.dropout2d: 4, F.dropout3d: 5}  # with their input's rank


def global_state(device: torch.device) -> Tensor:
    """Return the state of the generator that dropout on `device` draws from."""
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


def make_global(generator: torch.Generator) -> None:
    """Let the global generator of its device go on from where `generator` is."""
    device = generator.device
    if device.type == "cpu":
        torch.set_rng_state(generator.get_state())
    else:
        torch.get_device_module(device).set_rng_state(generator.get_state(), device)


def _draw_fused(
    shape: Sequence[int], rates: Sequence[float], dtype: torch.dtype, generators: Generators
) -> Tensor:
    """Draw with an accelerator's own kernel, which has other masks and takes no generator."""
    device = generators[0].device
    ones = torch.ones(shape, dtype=dtype, device=device)
    before = global_state(device)
    factors = []
    for rate, generator in zip(rates, generators, strict=True):
        make_global(generator)
        factors.append(F.dropout(ones, rate))
        generator.set_state(global_state(device))
    torch.get_device_module(device).set_rng_state(before, device)
    return torch.stack(factors)


def draw_factors(
    shape: Sequence[int], rates: Sequence[float], dtype: torch.dtype, generators: Generators
) -> Tensor:
    """Draw dropout's factors from each generator, and stack them."""
    device, kept = generators[0].device, [1 - p for p in rates]
    if device.type == "cpu" and _compares_uniform_draws() and all(0 < k < 1 for k in kept):
        limits = np.reshape(kept, (-1, *[1] * len(shape)))
        masks = (_uniforms(shape, generators).numpy() < limits).view(np.uint8)  # bool casts slowly
        return torch.from_numpy(masks).to(dtype).div_(torch.from_numpy(limits).to(dtype))
    factors = torch.empty(len(kept), *shape, dtype=dtype, device=device)
    for own, k, generator in zip(factors, kept, generators, strict=True):
        if k in (0, 1):  # torch's dropout draws nothing then
            own.fill_(k)
        else:
            own.bernoulli_(k, generator=generator).div_(k)
    return factors


def _uniforms(shape: Sequence[int], generators: Generators) -> Tensor:
    """Draw once for neighbours that are in one state, as those with one seed are."""
    draws, before = [], b""
    for generator in generators:
        state = generator.get_state().numpy().tobytes()
        if state != before:
            before, draw, after = state, _uniform(shape, generator), generator.get_state()
        generator.set_state(after)
        draws.append(draw)
    return draw if draws[0] is draw else torch.stack(draws)


def _uniform(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    return torch.rand(shape, dtype=torch.float64, device="cpu", generator=generator)


@functools.cache
def _compares_uniform_draws() -> bool:
    """Tell whether that is how this build of torch draws a mask on this CPU."""
    one, other = (torch.Generator().manual_seed(0) for _ in range(2))
    mask = torch.empty(4096, device="cpu").bernoulli_(0.7, generator=one)
    is_same = torch.equal(mask.bool(), _uniform(mask.shape, other) < 0.7)
    return is_same and torch.equal(one.get_state(), other.get_state())


class InPack(KnownFunctions):
    """Replaces dropout inside `vmap`, and watches the `padded` tensors.

    `position` is any tensor that is mapped over.
    """

    def __init__(
        self, position: Tensor, generators: Generators, outside: Outside, padded: Sequence[Tensor]
    ) -> None:
        super().__init__()
        self.position, self.generators = position, generators
        self.outside, self.padded = outside, padded

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        kwargs = dict(kwargs)
        if func is F.dropout or (func in _BY_CHANNEL and args[0].ndim == _BY_CHANNEL[func]):
            result = self._drop(func is not F.dropout, kwargs.pop("p"), *args, **kwargs)
        else:
            result = super()._call(func, args, kwargs)
        if self.padded:
            check_padding(self.padded, func, args, kwargs, result)
        return result

    def _drop(self, by_channel: bool, p: Any, x: Tensor, training: bool, inplace: bool) -> Tensor:
        rates = p.values if type(p) is Each else [p] * len(self.generators)
        if not (training and any(rates)):
            return x
        shape = (*x.shape[:2], *[1] * (x.ndim - 2)) if by_channel else x.shape
        is_fused = self.generators[0].device.type != "cpu" and not (by_channel or inplace)
        draw_all = _draw_fused if is_fused else draw_factors
        draw = functools.partial(draw_all, shape, rates, x.dtype, self.generators)
        factors = _PerMember.apply(self.position, lambda: self.outside(draw))
        return x.mul_(factors) if inplace else x * factors


class _PerMember(torch.autograd.Function):
    """Steps out of `vmap` to make a tensor for all members, and gives each its part."""

    @staticmethod
    def forward(position: Tensor, make: Any) -> Tensor:
        raise Unpackable("dropout runs outside the pack's forward pass")

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: Any, position: Tensor, make: Any) -> Any:
        return make(), 0
