"""Dropout in a pack: each member has its own rate, and the masks of its plain fit."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from netwrap._kernels.dropout import FEWEST_ELEMENTS, draw_levels, lowest_kept_level
from netwrap._model.seeds import set_torch_state, torch_state
from netwrap._packs.draws import Draw, Randomness, empty_stack, strides_alone
from netwrap._packs.numbers import DifferingNumber

Rate = float | DifferingNumber

# The functions that drop whole channels, each with the number of axes of a batch that it takes.
_BY_CHANNEL: dict[object, int] = {F.dropout1d: 3, F.dropout2d: 4, F.dropout3d: 5}
# A mask that is long enough to tell two ways of drawing apart. Any rate would do.
_SAMPLE_SIZE = 4096
_SAMPLE_KEEP_RATE = 0.7


def is_dropout(function: object, args: Sequence[Tensor]) -> bool:
    """Tell whether a call of a torch function is one for `dropout`."""
    if function in _BY_CHANNEL:
        return args[0].ndim == _BY_CHANNEL[function]
    return function is F.dropout


def dropout(
    randomness: Randomness, function: object, x: Tensor, p: Rate, training: bool, inplace: bool
) -> Tensor:
    """Return `function(x, p, training, inplace)`, as each member would compute it."""
    rates = rates_of(randomness, p)
    if not (training and any(rates)):
        return x
    if function in _BY_CHANNEL:
        channels = torch.empty(x.shape[:2] + (1,) * (x.ndim - 2), dtype=x.dtype, device=x.device)
        factors = factors_like(randomness, channels, rates)
    else:
        is_cheap = draws_levels(randomness, x)
        is_fused = not x.is_cpu and not inplace  # as torch decides
        factors = factors_like(randomness, x, rates, is_cheap=is_cheap, is_fused=is_fused)
    return x.mul_(factors) if inplace else x * factors


def rates_of(randomness: Randomness, p: Rate) -> Sequence[float]:
    """Return each member's rate."""
    if isinstance(p, DifferingNumber):  # a match by type does not read `__class__`
        return p.values
    return [p] * len(randomness.positions)


def draws_levels(randomness: Randomness, x: Tensor) -> bool:
    """Tell whether a plain fit would draw a mask for `x` as `netwrap._kernels.dropout` does."""
    return (
        randomness.cheaper_kernels
        and x.numel() >= FEWEST_ELEMENTS
        and x.dtype in (torch.float32, torch.float64)
        and torch.is_grad_enabled()
    )


def factors_like(
    randomness: Randomness,
    x: Tensor,
    rates: Sequence[float],
    *,
    is_cheap: bool = False,
    is_fused: bool = False,
) -> Tensor:
    """Draw what each member's dropout multiplies `x` by: 0, or 1 / (1 - rate)."""
    masks = _Masks(randomness, x, rates, is_cheap, is_fused)
    return randomness.per_member(masks.draw)


class _Way(NamedTuple):
    """How one member gets its mask, which is `compare(draw(generator), limit)`."""

    draw: Draw
    compare: Callable[..., Tensor]
    limit: float


class _Masks:
    """One call of dropout in a step. Members that share a draw may still differ in their rates."""

    def __init__(
        self,
        randomness: Randomness,
        x: Tensor,
        rates: Sequence[float],
        is_cheap: bool,
        is_fused: bool,
    ) -> None:
        self._generators = randomness.generators
        self._positions = randomness.positions
        self._shape = x.shape
        self._given_strides = x.stride()
        self._dtype = x.dtype
        self._device = x.device
        self._rates = rates
        self._is_cheap = is_cheap
        self._is_fused = is_fused
        self._ways: list[_Way] = []  # from the first draw on, which is outside `vmap`

    def draw(self) -> Tensor:
        """Return the factors of all members."""
        if not self._ways:
            self._prepare()
        drawn = self._generators.draw(self._positions, [way.draw for way in self._ways])
        stack = empty_stack(len(drawn), self._shape, self._strides, self._scales)
        stop = 0
        for _, neighbours in itertools.groupby(drawn, id):
            start = stop
            stop += len(list(neighbours))
            values = drawn[start].expand(stop - start, *self._shape)
            limits = self._limits[values.dtype][start:stop]
            self._ways[start].compare(values, limits, out=stack[start:stop])
        return stack.mul_(self._scales)

    def _prepare(self) -> None:
        self._strides = strides_alone(self._shape, self._given_strides)
        self._ways = [self._way_for(rate) for rate in self._rates]
        column = (-1,) + (1,) * len(self._shape)
        scales = [1 / (1 - rate) if rate < 1 else 0 for rate in self._rates]
        self._scales = torch.tensor(scales, dtype=self._dtype, device=self._device).view(column)
        # The uniform draws of a CPU are doubles.
        limits = [way.limit for way in self._ways]
        self._limits = {self._scales.dtype: self._scales.new_tensor(limits).view(column)}
        if self._scales.is_cpu:
            doubles = self._scales.new_tensor(limits, dtype=torch.float64)
            self._limits[torch.float64] = doubles.view(column)

    def _way_for(self, rate: float) -> _Way:
        if rate in (0, 1):  # torch's dropout draws nothing then
            return _Way(self._ones, torch.gt, rate)
        if self._is_cheap and isinstance(rate, float):
            return _Way(self._levels, torch.ge, lowest_kept_level(rate))
        if self._is_fused:
            return _Way(functools.partial(self._fused, rate), torch.gt, 0)
        if self._generators.device.type == "cpu" and _compares_uniform_draws():
            return _Way(self._uniform, torch.lt, 1 - rate)
        return _Way(functools.partial(self._bernoulli, rate), torch.gt, 0)

    def _empty(self) -> Tensor:
        return self._scales.new_empty_strided(self._shape, self._strides)

    def _ones(self, generator: torch.Generator) -> Tensor:
        return self._empty().fill_(1)

    def _levels(self, generator: torch.Generator) -> Tensor:
        return self._empty().copy_(draw_levels(self._shape, generator))

    def _uniform(self, generator: torch.Generator) -> Tensor:
        """Draw in the order of memory, as torch does."""
        return _uniform(self._shape.numel(), generator).as_strided(self._shape, self._strides)

    def _bernoulli(self, rate: float, generator: torch.Generator) -> Tensor:
        return self._empty().bernoulli_(1 - rate, generator=generator)

    def _fused(self, rate: float, generator: torch.Generator) -> Tensor:
        """Draw with an accelerator's dropout kernel, which has other masks and no `generator`."""
        device = self._generators.device
        before = torch_state(device)
        set_torch_state(device, generator.get_state())
        factors = F.dropout(self._empty().fill_(1), rate)
        generator.set_state(torch_state(device))
        set_torch_state(device, before)
        return factors


def _uniform(count: int, generator: torch.Generator) -> Tensor:
    return torch.rand(count, dtype=torch.float64, device="cpu", generator=generator)


@functools.cache
def _compares_uniform_draws() -> bool:
    """Tell whether this build of torch draws a mask on this CPU as `uniform < keep_rate`."""
    for_mask = torch.Generator().manual_seed(0)
    for_uniform = torch.Generator().manual_seed(0)
    mask = torch.empty(_SAMPLE_SIZE, device="cpu").bernoulli_(_SAMPLE_KEEP_RATE, generator=for_mask)
    is_kept = _uniform(_SAMPLE_SIZE, for_uniform) < _SAMPLE_KEEP_RATE
    have_drawn_as_much = torch.equal(for_mask.get_state(), for_uniform.get_state())
    return torch.equal(mask.bool(), is_kept) and have_drawn_as_much
