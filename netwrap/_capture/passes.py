"""Passes: each takes a tape, and returns one that gives the same bits sooner."""

import dataclasses
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from netwrap._capture.tape import (
    Argument,
    Kernel,
    Operation,
    Place,
    Ref,
    Tape,
    is_view,
    map_refs,
    refs_in,
)

aten = torch.ops.aten

# torch's Python functions of these names take the operators' arguments, and parse them faster.
_WITH_BINDING = {
    *("mm", "addmm", "bmm", "add", "sub", "mul", "div", "sum", "cat", "ones_like"),
    *("t", "view", "expand", "transpose", "relu", "tanh", "sigmoid", "exp", "mean", "_softmax"),
    *("add_", "sub_", "mul_", "div_", "ge_", "copy_", "fill_", "zero_", "relu_"),
    *("addmm_", "addcmul_", "lerp", "sigmoid_", "tanh_"),
    *("_log_softmax", "_log_softmax_backward_data", "native_batch_norm", "native_layer_norm"),
}


class LayoutError(RuntimeError):
    """A tensor lies otherwise in memory than it did when it was recorded."""


def replace_kernels(tape: Tape, replacement: Callable[[Kernel], Kernel]) -> Tape:
    """Call other functions with the same arguments."""
    return tape.with_operations(
        [operation._replace(kernel=replacement(operation.kernel)) for operation in tape.operations]
    )


def rename(tape: Tape, names: Mapping[Ref, Ref]) -> Tape:
    """Read other tensors in the place of some."""

    def resolve(ref: Ref) -> Argument:
        return names.get(ref, ref)

    operations = [_with_arguments(operation, resolve) for operation in tape.operations]
    return _with_results(tape.with_operations(operations), resolve)


def use_python_bindings(tape: Tape) -> Tape:
    """Call each operator in the quickest way.

    A binding may read rare arguments otherwise than its operator, so the result must be verified.
    """

    def binding(kernel: Kernel) -> Kernel:
        if getattr(kernel, "namespace", None) != "aten":
            return kernel
        name = kernel.overloadpacket.__name__
        if name not in _WITH_BINDING:
            return kernel
        return getattr(torch, name, getattr(Tensor, name, kernel))

    return replace_kernels(tape, binding)


def drop_idle_views(tape: Tape) -> Tape:
    """Leave out `detach` and pairs of transposes: a third of a small step's operations."""
    if _reshapes_in_place(tape):
        return tape
    equal_to: dict[Argument, Argument] = {}
    transpose_of: dict[Argument, Argument] = {}

    def resolve(ref: Ref) -> Argument:
        return equal_to.get(ref, ref)

    operations = []
    for recorded in tape.operations:
        operation = _with_arguments(recorded, resolve)
        if operation.kernel is aten.detach.default:
            equal_to[operation.result] = operation.args[0]
        elif operation.kernel is aten.t.default and operation.args[0] in transpose_of:
            equal_to[operation.result] = transpose_of[operation.args[0]]
        else:
            if operation.kernel is aten.t.default:
                transpose_of[operation.result] = operation.args[0]
            operations.append(operation)
    return _drop_unused_transposes(_with_results(tape.with_operations(operations), resolve))


def _drop_unused_transposes(tape: Tape) -> Tape:
    used = set(refs_in(tape.results()))
    for operation in tape.operations:
        used.update(operation.reads())
    return tape.with_operations(
        [
            each
            for each in tape.operations
            if each.kernel is not aten.t.default or each.result in used
        ]
    )


def can_fold_views(tape: Tape) -> bool:
    """Tell whether each tensor on a tape with `places` is a plain view of its memory's owner."""
    places = tape.places
    if _reshapes_in_place(tape):
        return False
    # Inputs that share memory now, as fields of one batch may, need not lie alike the next time.
    if any(ref.is_input and place.owner != ref for ref, place in places.items()):
        return False
    for operation in tape.operations:
        if is_view(operation.kernel) or is_in_place(operation.kernel):
            continue
        # On another batch, this operation might not return the memory that it was given.
        if any(places[ref].owner != ref for ref in refs_in(operation.result)):
            return False
    return True


def fold_views(tape: Tape, fixed: Mapping[Ref, Tensor]) -> Tape:
    """Replace each chain of views by one `as_strided`, just before its result is read.

    The `fixed` inputs are the same tensors in every run, so their views are made here, once.
    """
    places = dict(tape.places)
    operations: list[Operation] = []
    n_results = sum(not ref.is_input for ref in places)

    def resolve(ref: Ref) -> Argument:
        nonlocal n_results
        place = places[ref]
        owner = place.owner
        if owner in fixed:
            return _view_of_memory(fixed[owner], place, place.offset)
        if place == places[owner]:
            return owner
        view = Ref(False, n_results)
        n_results += 1
        places[view] = place
        operations.append(Operation(_view, [owner, places[owner], place], {}, view))
        return view

    for recorded in tape.operations:
        if is_view(recorded.kernel):
            continue
        operation = _with_arguments(recorded, resolve)
        if is_in_place(operation.kernel):  # later operations find the result through its owner
            result = map_refs(
                lambda ref: ref if places[ref].owner == ref else None, operation.result
            )
            operation = operation._replace(result=result)
        operations.append(operation)
    folded = _with_results(tape, resolve)
    return dataclasses.replace(folded, operations=operations, places=places)


def _view(owner: Tensor, recorded_owner: Place, place: Place) -> Tensor:
    if owner.stride() != recorded_owner.strides:
        raise LayoutError("a kernel lays its result out differently from step to step")
    # A batch is a part of a block of rows, and so begins elsewhere at each step.
    shift = owner.storage_offset() - recorded_owner.offset
    if place.dtype is recorded_owner.dtype:
        return owner.as_strided(place.shape, place.strides, place.offset + shift)
    shift = shift * recorded_owner.dtype.itemsize // place.dtype.itemsize
    return _view_of_memory(owner, place, place.offset + shift)


def _view_of_memory(owner: Tensor, place: Place, offset: int) -> Tensor:
    view = torch.empty(0, dtype=place.dtype, device=place.device)
    return view.set_(owner.untyped_storage(), offset, place.shape, place.strides)


def is_in_place(kernel: Kernel) -> bool:
    """Tell whether a kernel returns an argument that it has written to."""
    name, _, overload = getattr(kernel, "__name__", "").partition(".")  # as "add_.Tensor"
    return name.endswith("_") or overload.endswith("out") or overload == "grad_input"


def _reshapes_in_place(tape: Tape) -> bool:
    """Tell whether an operation such as `t_` changes a tensor, and leaves its views alone."""
    return any(
        torch.Tag.inplace_view in getattr(operation.kernel, "tags", ())
        for operation in tape.operations
    )


def _with_arguments(operation: Operation, resolve: Callable[[Ref], Argument]) -> Operation:
    args = [map_refs(resolve, value) for value in operation.args]
    kwargs = {name: map_refs(resolve, value) for name, value in operation.kwargs.items()}
    return Operation(operation.kernel, args, kwargs, operation.result)


def _with_results(tape: Tape, resolve: Callable[[Ref], Argument]) -> Tape:
    outputs = [map_refs(resolve, output) for output in tape.outputs]
    gradients = [(parameter, map_refs(resolve, gradient)) for parameter, gradient in tape.gradients]
    return dataclasses.replace(tape, outputs=outputs, gradients=gradients)
