"""A pass that takes random masks and noise out of a tape, to be made before the rest runs compiled.

The compiler is free to reorder draws, and to lay a mask out otherwise than torch would. Outside it,
they give the very numbers of an ordinary step, so that a compiled step can be compared with one.
It also makes slow loops of all that touches the 16-bit integers behind a mask.
"""

import functools

import torch
from torch import Tensor

from netwrap._capture.passes import is_in_place, rename
from netwrap._capture.tape import ALLOCATING, Kernel, Operation, Place, Ref, Tape, refs_in

_CPU = torch.device("cpu")
_DRAWING_ALIKE = {"rand_like", "randn_like", "randint_like"}  # which read only a layout
_NEVER_DRAWING = {"_scaled_dot_product_flash_attention_for_cpu"}  # whatever its tag says


def hoist_draws(tape: Tape, first_input: int) -> tuple[Tape, Tape]:
    """Return a tape without inputs, and the rest, which takes its outputs from `first_input` on."""
    if not any(map(_draws, tape.operations)):
        return Tape(), tape
    late = _late_memory(tape)
    before = []
    after = []
    for operation in tape.operations:
        if _is_late(operation, tape, late):
            after.append(operation)
        else:
            before.append(_without_inputs(operation, tape))

    rest = tape.with_operations(after)
    read = [ref for operation in after for ref in operation.reads()]
    read += refs_in(tape.results())
    handed_over = [ref for ref in dict.fromkeys(read) if tape.places[ref].owner not in late]
    as_inputs = {ref: Ref(True, first_input + index) for index, ref in enumerate(handed_over)}
    return Tape(operations=before, outputs=list(handed_over)), rename(rest, as_inputs)


def _late_memory(tape: Tape) -> set[Ref]:
    """Find the memory that must be filled in the step: all that is not made of draws alone."""
    places = tape.places
    late = {place.owner for ref, place in places.items() if ref.is_input or place.device != _CPU}
    # Memory that turns out late makes the earlier operations that wrote to it late too.
    while not (found := _written_by_late_operations(tape, late)) <= late:
        late |= found
    return late


def _written_by_late_operations(tape: Tape, known: set[Ref]) -> set[Ref]:
    places = tape.places
    late = set(known)
    read_late: set[Ref] = set()
    has_drawn_late = False
    for operation in tape.operations:
        written = {places[ref].owner for ref in refs_in(operation.result)}
        # Moved to the front, these would change what an earlier operation gets.
        follows_a_draw = _draws(operation) and has_drawn_late
        follows_a_read = is_in_place(operation.kernel) and not written.isdisjoint(read_late)
        if follows_a_draw or follows_a_read or _is_late(operation, tape, late):
            late |= written
            read_late.update(places[ref].owner for ref in operation.reads())
            has_drawn_late = has_drawn_late or _draws(operation)
    return late


def _is_late(operation: Operation, tape: Tape, late: set[Ref]) -> bool:
    results = list(refs_in(operation.result))
    if not results or any(tape.places[ref].owner in late for ref in results):
        return True
    if _name(operation) in ALLOCATING | _DRAWING_ALIKE:
        return False
    if not operation.reads():  # a constant is of more use to the compiler
        return not _draws(operation)
    return any(tape.places[ref].owner in late for ref in operation.reads())


def _draws(operation: Operation) -> bool:
    is_tagged = torch.Tag.nondeterministic_seeded in operation.kernel.tags
    return is_tagged and _name(operation) not in _NEVER_DRAWING


def _name(operation: Operation) -> str:
    return str(operation.kernel.overloadpacket.__name__)


def _without_inputs(operation: Operation, tape: Tape) -> Operation:
    """Spell out the layout that an operation takes from another tensor."""
    kernel, args, kwargs, result = operation
    if _name(operation) not in ALLOCATING | _DRAWING_ALIKE:
        return operation
    assert isinstance(result, Ref)
    place = tape.places[result]
    if _name(operation) in ALLOCATING:
        return Operation(_empty, [place], {}, result)
    return Operation(functools.partial(_draw_alike, kernel, place), args[1:], kwargs, result)


def _empty(place: Place) -> Tensor:
    return torch.empty_strided(place.shape, place.strides, dtype=place.dtype, device=place.device)


def _draw_alike(kernel: Kernel, place: Place, /, *args: object, **kwargs: object) -> Tensor:
    return kernel(_empty(place), *args, **kwargs)
