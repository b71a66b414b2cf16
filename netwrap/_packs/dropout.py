"""Dropout in a pack: each member has its own rate, and draws what its plain fit would draw."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from numbers import Real
from typing import NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from netwrap._packs.fits import Unpackable
from netwrap._packs.replay import AsOneCall

Generators = Sequence[torch.Generator]  # one for each member

# The functions that drop whole channels, each with the number of axes of a batch that it takes.
_BY_CHANNEL: dict[object, int] = {F.dropout1d: 3, F.dropout2d: 4, F.dropout3d: 5}
# A mask that is long enough to tell two ways of drawing apart. Any rate would do.
_SAMPLE_SIZE = 4096
_SAMPLE_KEEP_RATE = 0.7


# Rates that differ among members


def is_number(value: object) -> bool:
    """Tell whether an attribute with this value may differ among members."""
    return isinstance(value, Real) and not isinstance(value, bool)


class DifferingNumber:
    """Stands for a number that differs among members, while one member's code runs for all.

    Dropout takes it as a rate, and a comparison works where all members agree. Any other use is an
    error, so no member gets a result that rests on another's number.
    """

    def __init__(self, values: Sequence[float]) -> None:
        self.values = values

    def _compare(self, test: Callable[..., bool], *others: object) -> bool:
        if not all(map(is_number, others)):
            self._refuse()
        answers = {bool(test(value, *others)) for value in self.values}
        if len(answers) > 1:
            self._refuse()
        return answers.pop()

    def _refuse(self, *args: object) -> NoReturn:
        raise Unpackable("the module uses a setting in which the members differ")

    __bool__ = functools.partialmethod(_compare, operator.truth)
    __eq__ = functools.partialmethod(_compare, operator.eq)
    __lt__ = functools.partialmethod(_compare, operator.lt)
    __le__ = functools.partialmethod(_compare, operator.le)
    __gt__ = functools.partialmethod(_compare, operator.gt)
    __ge__ = functools.partialmethod(_compare, operator.ge)
    __repr__ = _refuse
    __getattr__ = _refuse
    __class__ = property(_refuse)  # `isinstance` reads it, so ask `type(x) is DifferingNumber`


class _Swap(NamedTuple):
    """An attribute of a layer that a `DifferingNumber` replaces."""

    attributes: dict[str, object]  # the layer's `__dict__`, so that no `__setattr__` sees the swap
    name: str
    original: object
    stand_in: DifferingNumber


@contextlib.contextmanager
def numbers_of_all(module: nn.Module, members: Sequence[nn.Module]) -> Iterator[None]:
    """Let the numbers that `module` holds stand for those of `members`."""
    swaps = _find_swaps(module, members)
    for swap in swaps:
        swap.attributes[swap.name] = swap.stand_in
    try:
        yield
        if any(swap.attributes[swap.name] is not swap.stand_in for swap in swaps):
            raise Unpackable("the module changes its attributes while it runs")
    finally:
        for swap in swaps:
            swap.attributes[swap.name] = swap.original


def _find_swaps(module: nn.Module, members: Sequence[nn.Module]) -> list[_Swap]:
    swaps = []
    layers_of_members = [member.modules() for member in members]
    for layer, *counterparts in zip(module.modules(), *layers_of_members, strict=True):
        for name, original in vars(layer).items():
            if not is_number(original):
                continue
            values = [vars(counterpart)[name] for counterpart in counterparts]
            # By `repr`, as 1 and 1.0 may act differently, and NaN is unequal to itself.
            if any(repr(value) != repr(original) for value in values):
                swaps.append(_Swap(vars(layer), name, original, DifferingNumber(values)))
    return swaps


# Dropout under `vmap`


class BatchedDropout:
    """Takes the place of torch's dropout functions under `vmap`.

    `mapped` is any tensor that `vmap` maps over. Only with one does torch call `_PerMember.vmap`.
    """

    def __init__(self, mapped: Tensor, generators: Generators, as_one_call: AsOneCall) -> None:
        self._mapped = mapped
        self._generators = generators
        self._as_one_call = as_one_call

    @staticmethod
    def replaces(function: object, args: Sequence[Tensor]) -> bool:
        """Tell whether a call of a torch function is one for `apply`."""
        if function in _BY_CHANNEL:
            return args[0].ndim == _BY_CHANNEL[function]
        return function is F.dropout

    def apply(
        self, function: object, x: Tensor, p: float | DifferingNumber, training: bool, inplace: bool
    ) -> Tensor:
        """Return `function(x, p, training, inplace)`, as each member would compute it."""
        rates = self._rates(p)
        if not (training and any(rates)):
            return x

        by_channel = function in _BY_CHANNEL
        shape = tuple(x.shape)
        if by_channel:
            shape = shape[:2] + (1,) * (x.ndim - 2)
        # As torch decides.
        is_fused = self._generators[0].device.type != "cpu" and not by_channel and not inplace
        draw_all = _draw_fused if is_fused else _draw_factors
        draw = functools.partial(draw_all, shape, rates, x.dtype, self._generators)
        # Drawing runs Python code that no tape could repeat.
        factors = _PerMember.apply(self._mapped, lambda: self._as_one_call(draw))
        return x.mul_(factors) if inplace else x * factors

    def _rates(self, p: float | DifferingNumber) -> Sequence[float]:
        if isinstance(p, DifferingNumber):  # a match by type does not read `__class__`
            return p.values
        return [p] * len(self._generators)


class _PerMember(torch.autograd.Function):
    """Steps out of `vmap` to make a tensor for all members, and gives each its part."""

    @staticmethod
    def forward(mapped: Tensor, make: Callable[[], Tensor]) -> Tensor:
        raise Unpackable("dropout runs outside the pack's forward pass")

    @staticmethod
    def setup_context(ctx: object, inputs: object, output: object) -> None:
        """Save nothing, as the result has no gradient. `vmap` requires the method."""

    @staticmethod
    def vmap(
        info: object, in_dims: object, mapped: Tensor, make: Callable[[], Tensor]
    ) -> tuple[Tensor, int]:
        """Return the tensor, and the axis that holds the members."""
        return make(), 0


# Drawing the masks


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
    """Draw with an accelerator's dropout kernel, which has other masks and takes no generator."""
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


def _draw_factors(
    shape: Sequence[int], rates: Sequence[float], dtype: torch.dtype, generators: Generators
) -> Tensor:
    """Draw what dropout multiplies by, 0 or 1 / (1 - rate), from each generator, and stack it."""
    device = generators[0].device
    keep_rates = [1 - rate for rate in rates]
    if device.type == "cpu" and _compares_uniform_draws() and all(0 < k < 1 for k in keep_rates):
        # Members with one seed can then share their draws, even if their rates differ.
        limits = np.reshape(keep_rates, (-1,) + (1,) * len(shape))
        is_kept = _uniforms(shape, generators).numpy() < limits
        masks = torch.from_numpy(is_kept.view(np.uint8)).to(dtype)  # bool casts slowly
        return masks.div_(torch.from_numpy(limits).to(dtype))

    stack = torch.empty(len(rates), *shape, dtype=dtype, device=device)
    for factors, keep_rate, generator in zip(stack, keep_rates, generators, strict=True):
        if keep_rate in (0, 1):  # torch's dropout draws nothing then
            factors.fill_(keep_rate)
        else:
            factors.bernoulli_(keep_rate, generator=generator).div_(keep_rate)
    return stack


def _uniforms(shape: Sequence[int], generators: Generators) -> Tensor:
    """Draw from each generator, but only once for neighbours that are in one state.

    Return a stack; or the only draw if all share it, which broadcasts as the stack would.
    """
    draws = []
    state_before = b""
    for generator in generators:
        state = generator.get_state().numpy().tobytes()
        if state != state_before:
            state_before = state
            draw = _uniform(shape, generator)
            state_after = generator.get_state()
        generator.set_state(state_after)
        draws.append(draw)
    if draws[0] is draws[-1]:
        return draws[0]
    return torch.stack(draws)


def _uniform(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    return torch.rand(shape, dtype=torch.float64, device="cpu", generator=generator)


@functools.cache
def _compares_uniform_draws() -> bool:
    """Tell whether this build of torch draws a mask on this CPU as `uniform < keep_rate`."""
    for_mask = torch.Generator().manual_seed(0)
    for_uniform = torch.Generator().manual_seed(0)
    mask = torch.empty(_SAMPLE_SIZE, device="cpu").bernoulli_(_SAMPLE_KEEP_RATE, generator=for_mask)
    is_kept = _uniform(mask.shape, for_uniform) < _SAMPLE_KEEP_RATE
    have_drawn_as_much = torch.equal(for_mask.get_state(), for_uniform.get_state())
    return torch.equal(mask.bool(), is_kept) and have_drawn_as_much
