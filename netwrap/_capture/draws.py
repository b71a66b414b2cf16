"""A pass that takes a tape's random draws out, to be made before the rest runs compiled.

The compiler is free to reorder draws, and to lay a mask out otherwise than torch would. Outside it,
they give the very numbers of an ordinary step, so that a compiled step can be compared with one.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from netwrap._capture.tape import Kernel, Operation, Place, Ref, Tape

aten = torch.ops.aten

Draw = Callable[[], Tensor]

# Of their first argument, these read only the layout. The first kind then fills it.
_FILLING = {"bernoulli_", "random_", "uniform_", "normal_", "exponential_"}
_ALIKE = {"rand_like", "randn_like", "randint_like"}
# On a CPU, these are tagged as drawing but never do.
_NEVER_DRAW = {"_scaled_dot_product_flash_attention_for_cpu"}


def hoist_draws(tape: Tape, first_input: int) -> tuple[Tape, list[Draw]]:
    """Return the tape, and the draws whose results it takes as inputs from `first_input` on."""
    draws: list[Draw] = []
    operations = list(tape.operations)
    for index, operation in enumerate(tape.operations):
        name = operation.kernel.overloadpacket.__name__
        if torch.Tag.nondeterministic_seeded not in operation.kernel.tags or name in _NEVER_DRAW:
            continue
        draw = _as_draw(operation, tape)
        if draw is None:
            break  # it needs values from the step, and all later draws must follow it
        drawn = Ref(True, first_input + len(draws))
        draws.append(draw)
        if name in _FILLING:
            taking = Operation(aten.copy_.default, [operation.args[0], drawn], {}, operation.result)
        else:
            taking = Operation(aten.clone.default, [drawn], {}, operation.result)
        operations[index] = taking
    return tape.with_operations(operations), draws


def _as_draw(operation: Operation, tape: Tape) -> Draw | None:
    kernel, args, kwargs, result = operation
    if not isinstance(result, Ref) or tape.places[result].device.type != "cpu":
        return None
    tensors = operation.reads()
    if not tensors:
        return functools.partial(kernel, *args, **kwargs)
    if tensors == args[:1] and kernel.overloadpacket.__name__ in _FILLING | _ALIKE:
        return functools.partial(_draw_like, tape.places[tensors[0]], kernel, *args[1:], **kwargs)
    return None


def _draw_like(place: Place, kernel: Kernel, /, *args: object, **kwargs: object) -> Tensor:
    like = torch.empty_strided(place.shape, place.strides, dtype=place.dtype, device=place.device)
    return kernel(like, *args, **kwargs)
