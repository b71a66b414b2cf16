"""A pass that gives intermediate results memory of their own, the same in every run.

Kernels then write into it, so nothing is allocated, and views of it are made only once. Memory is
handed on as soon as its last reader has run, which keeps it in the processor's cache.
"""

import collections
import functools
from collections.abc import Mapping

import torch
from torch import Tensor

from netwrap._capture.tape import ALLOCATING, Kernel, Operation, Place, Ref, Tape, is_view, refs_in

# Beside pointwise kernels, these compute in the memory that they are given, and keep its layout.
_WRITE_TO_GIVEN_MEMORY = {
    *("mm", "addmm", "bmm", "baddbmm", "sum", "mean", "cat"),
    *("_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data"),
}
_FILL = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}


def assign_memory(tape: Tape, device: torch.device) -> tuple[Tape, dict[Ref, Tensor]]:
    """Return the tape, and the tensors that its kernels now write to. It needs `fold_views` next.

    What the tape returns stays new in each run, as callbacks may keep it.
    """
    places = tape.places
    last_reads = _last_reads(tape)
    returned = {places[ref].owner for ref in refs_in(tape.results())}
    assigned: dict[Ref, Tensor] = {}
    spare: dict[int, list[Tensor]] = collections.defaultdict(list)  # blocks of bytes, by their size
    operations = []
    for index, operation in enumerate(tape.operations):
        ending = [owner for owner in last_reads[index] if owner in assigned]
        result = operation.result
        is_new = isinstance(result, Ref) and places[result].owner == result
        writing = None
        if is_new and result not in returned:
            writing = _writing_to_result(operation, places, device)
        if writing is None:
            operations.append(operation)
        else:
            assert isinstance(result, Ref)
            operations += writing
            size = places[result].shape.numel() * places[result].dtype.itemsize
            overwritten = _argument_to_overwrite(operation, places, ending)
            if overwritten is not None:
                ending.remove(overwritten)
                assigned[result] = assigned[overwritten]
            elif spare[size]:
                assigned[result] = spare[size].pop()
            else:
                assigned[result] = torch.empty(size, dtype=torch.uint8, device=device)
        for owner in ending:
            spare[len(assigned[owner])].append(assigned[owner])
    return tape.with_operations(operations), assigned


def _last_reads(tape: Tape) -> dict[int, list[Ref]]:
    """List, for each operation's index, the memory that no later operation reads."""
    last: dict[Ref, int] = {}
    for index, operation in enumerate(tape.operations):
        if not is_view(operation.kernel):
            last.update((tape.places[ref].owner, index) for ref in operation.reads())
    by_index = collections.defaultdict(list)
    for owner, index in last.items():
        by_index[index].append(owner)
    return by_index


def _writing_to_result(
    operation: Operation, places: Mapping[Ref, Place], device: torch.device
) -> list[Operation] | None:
    """Return what leaves the operation's result in memory that exists, if torch can do that."""
    kernel, args, kwargs, result = operation
    assert isinstance(result, Ref)
    place = places[result]
    if kernel.namespace != "aten" or place.device != device or not _is_dense(place):
        return None
    name = kernel.overloadpacket.__name__
    if name in ALLOCATING:
        return []
    if name in _FILL:
        return [Operation(Tensor.fill_, [result, _FILL[name]], {}, None)]
    if name in ("clone", "_to_copy"):
        return [Operation(Tensor.copy_, [result, args[0]], {}, None)]
    if name == "relu":  # which torch computes in this way
        return [Operation(torch.clamp_min, [args[0], 0], {"out": result}, None)]
    if name in _WRITE_TO_GIVEN_MEMORY or torch.Tag.pointwise in kernel.tags:
        return _with_out(operation)
    return None


def _with_out(operation: Operation) -> list[Operation] | None:
    kernel, args, kwargs, result = operation
    found = _form_with_out(kernel)
    if found is None:
        return None
    out_kernel, keyword = found
    return [Operation(out_kernel, args, {**kwargs, keyword: result}, None)]


@functools.cache
def _form_with_out(kernel: Kernel) -> tuple[Kernel, str] | None:
    """Find the overload that takes the same arguments and one more to write to, and its name."""

    def signature(overload: Kernel) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in overload._schema.arguments]

    for name in kernel.overloadpacket.overloads():
        other = getattr(kernel.overloadpacket, name)
        # A generated one only copies a new result.
        if signature(other)[:-1] != signature(kernel) or torch.Tag.generated in other.tags:
            continue
        last = other._schema.arguments[-1]
        if last.is_out:
            return other, last.name
    return None


def _argument_to_overwrite(
    operation: Operation, places: Mapping[Ref, Place], ending: list[Ref]
) -> Ref | None:
    """Find memory that a pointwise operation is the last to read, and reads as it would write."""
    if torch.Tag.pointwise not in operation.kernel.tags:
        return None
    assert isinstance(operation.result, Ref)
    result = places[operation.result]
    for owner in ending:
        reads = [places[ref] for ref in operation.reads() if places[ref].owner == owner]
        is_whole = places[owner].shape.numel() == result.shape.numel()
        is_alike = all(place.has_layout_of(result) for place in reads)
        if is_whole and is_alike and places[owner].dtype == result.dtype:
            return owner
    return None


def _is_dense(place: Place) -> bool:
    """Tell whether a tensor fills its memory from the start, without gaps or overlaps."""
    last = sum((size - 1) * stride for size, stride in zip(place.shape, place.strides, strict=True))
    return place.offset == 0 and place.shape.numel() == last + 1 > 0
