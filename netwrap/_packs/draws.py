"""Random numbers in a pack: each member draws what its plain fit would draw."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from netwrap._packs.fits import Unpackable
from netwrap._packs.replay import AsOneCall

Draw = Callable[[torch.Generator], Tensor]  # of one member
Strides = tuple[int, ...]

_FACTORIES = (torch.rand, torch.randn, torch.randint, torch.randperm)
_FILLS = (Tensor.uniform_, Tensor.normal_, Tensor.bernoulli_)
_FILL_OF_LIKE: dict[object, Callable[..., Tensor]] = {
    torch.rand_like: Tensor.uniform_,
    torch.randn_like: Tensor.normal_,
}
NOISE_FUNCTIONS = frozenset({*_FACTORIES, *_FILLS, *_FILL_OF_LIKE})


class Generators:
    """A generator for each member. Members in one state, as with one seed, share their draws."""

    def __init__(self, device: torch.device, count: int) -> None:
        self.device = device
        # Several members may hold one of these, so only copies of them ever draw.
        self._generators = [torch.Generator(device)] * count

    def set_states(self, states: Sequence[Tensor]) -> None:
        """Start each member's generator from a state."""
        by_state: dict[bytes, torch.Generator] = {}
        for position, state in enumerate(states):
            key = state.numpy().tobytes()
            if key not in by_state:
                by_state[key] = self._generator_in(state)
            self._generators[position] = by_state[key]

    def state_of(self, position: int) -> Tensor:
        """Return the state of a member's generator."""
        return self._generators[position].get_state()

    def draw(self, positions: range, draws: Sequence[Draw]) -> list[Tensor]:
        """Call each member's function. Members that share a generator and a function call once."""
        done: dict[tuple[torch.Generator, Draw], tuple[torch.Generator, Tensor]] = {}
        tensors = []
        for position, draw in zip(positions, draws, strict=True):
            before = self._generators[position]
            if (before, draw) not in done:
                generator = self._generator_in(before.get_state())
                done[before, draw] = generator, draw(generator)
            self._generators[position], tensor = done[before, draw]
            tensors.append(tensor)
        return tensors

    def _generator_in(self, state: Tensor) -> torch.Generator:
        return torch.Generator(self.device).set_state(state)


@dataclasses.dataclass(frozen=True)
class Randomness:
    """Draws for the members at `positions`, from within `vmap`."""

    generators: Generators
    positions: range
    as_one_call: AsOneCall
    cheaper_kernels: bool  # whether the members' plain fits use them
    # Any tensor that `vmap` maps over. Only with one does torch call `_PerMember.vmap`.
    mapped: Tensor | None = None

    def per_member(self, make_stack: Callable[[], Tensor]) -> Tensor:
        """Give each member its part of a stack, which every replay of the step makes afresh."""
        return _PerMember.apply(self.mapped, lambda: self.as_one_call(make_stack))

    def noise(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Tensor:
        """Return what one of `NOISE_FUNCTIONS` would give each member."""
        options = args if function in _FACTORIES else args[1:]
        has_tensors = any(isinstance(value, Tensor) for value in (*options, *kwargs.values()))
        if has_tensors or not kwargs.keys().isdisjoint({"generator", "requires_grad"}):
            raise Unpackable(f"{function.__name__} has a tensor or a generator among its options")
        if function in _FACTORIES:
            return self._each(lambda generator: function(*args, **kwargs, generator=generator))

        x = args[0]
        shape, strides, dtype, device = x.shape, x.stride(), x.dtype, x.device

        def draw(generator: torch.Generator) -> Tensor:
            # The values that an element gets depend on the layout.
            like = torch.empty_strided(
                shape, strides_alone(shape, strides), dtype=dtype, device=device
            )
            if function in _FILLS:
                return function(like, *options, **kwargs, generator=generator)
            return _FILL_OF_LIKE[function](torch.empty_like(like, **kwargs), generator=generator)

        noise = self._each(draw)
        return x.copy_(noise) if function in _FILLS else noise

    def _each(self, draw: Draw) -> Tensor:
        generators, positions = self.generators, self.positions

        def make_stack() -> Tensor:
            tensors = generators.draw(positions, [draw] * len(positions))
            stack = empty_stack(len(tensors), tensors[0].shape, tensors[0].stride(), tensors[0])
            for row, tensor in zip(stack, tensors, strict=True):
                row.copy_(tensor)
            return stack

        return self.per_member(make_stack)


@functools.lru_cache(256)
def strides_alone(shape: torch.Size, strides: Strides) -> Strides:
    """Return the strides of `empty_like` for a member's part of a tensor, which may have gaps."""
    return torch.empty_like(torch.empty_strided(shape, strides, device="cpu")).stride()


def empty_stack(count: int, shape: torch.Size, strides: Strides, like: Tensor) -> Tensor:
    """Return room for `count` dense tensors with these strides."""
    return like.new_empty_strided((count, *shape), (shape.numel(), *strides))


class _PerMember(torch.autograd.Function):
    """Steps out of `vmap` to make a tensor for all members, and gives each its part."""

    @staticmethod
    def forward(mapped: Tensor, make: Callable[[], Tensor]) -> Tensor:
        raise Unpackable("random numbers are drawn outside the pack's step")

    @staticmethod
    def setup_context(ctx: object, inputs: object, output: object) -> None:
        """Save nothing, as the result has no gradient. `vmap` requires the method."""

    @staticmethod
    def vmap(
        info: object, in_dims: object, mapped: Tensor, make: Callable[[], Tensor]
    ) -> tuple[Tensor, int]:
        """Return the tensor, and the axis that holds the members."""
        return make(), 0
