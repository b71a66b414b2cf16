"""A step as a list of tensor operations, and that list as a Python function."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

# One of torch's operators, whose class is private; or any function, once a pass has put it there.
Kernel: TypeAlias = Any
# A `Ref`, a list of arguments, or a constant such as a number or a dtype.
Argument: TypeAlias = object
# All that compiled code assumes of a tensor: its shape, strides, dtype and device.
Layout = tuple[torch.Size, tuple[int, ...] | None, torch.dtype, torch.device]
# Takes a tape's inputs, and may empty their list. Returns its outputs, and then its gradients.
Program = Callable[[list[Tensor]], list[Tensor]]

ALLOCATING = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}  # kernels


class Ref(NamedTuple):
    """A tensor on a tape: one of its inputs, or one of the results so far."""

    is_input: bool
    number: int

    def __repr__(self) -> str:
        return f"inputs[{self.number}]" if self.is_input else f"v{self.number}"


class Operation(NamedTuple):
    """One call of a kernel."""

    kernel: Kernel
    args: list[Argument]
    kwargs: dict[str, Argument]
    result: Argument  # a `Ref`, or a list of them; `None` for what is not kept

    def reads(self) -> list[Ref]:
        """List the tensors among the arguments."""
        return list(refs_in([*self.args, *self.kwargs.values()]))


class Place(NamedTuple):
    """Where a tensor lay in memory while it was recorded."""

    owner: Ref  # the first tensor on the tape with this memory; for a view, mostly its base
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    device: torch.device

    def has_layout_of(self, other: "Place") -> bool:
        """Tell whether two tensors lie alike, each in its own memory."""
        return self._replace(owner=other.owner) == other


@dataclass
class Tape:
    """Operations in order. As recorded it holds no tensor, so equal steps have equal tapes."""

    inputs: list[Layout] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    outputs: list[Argument] = field(default_factory=list)
    gradients: list[tuple[Ref, Argument]] = field(default_factory=list)  # parameter and gradient
    # They may differ between equal steps.
    places: dict[Ref, Place] = field(default_factory=dict, compare=False, repr=False)

    def results(self) -> list[Argument]:
        """List what the tape's program returns."""
        return [*self.outputs, *(gradient for _, gradient in self.gradients)]

    def with_operations(self, operations: list[Operation]) -> "Tape":
        """Return a tape with other operations between the same inputs and results."""
        return dataclasses.replace(self, operations=operations)

    def program(self) -> Program:
        """Write the operations as a function, which lets go of each tensor after its last use."""
        constants: dict[str, Any] = {}

        def code(value: Argument) -> str:
            if type(value) is Ref:
                return repr(value)
            if type(value) is list:
                return f"[{', '.join(map(code, value))}]"
            name = f"c{len(constants)}"
            constants[name] = value
            return name

        # The lines are written backwards, so the first use that is met is a tensor's last.
        lines = [f"return {code(self.results())}"]
        used_later = set(refs_in(self.results()))
        for operation in reversed(self.operations):
            for ref in operation.reads():
                if not ref.is_input and ref not in used_later:
                    used_later.add(ref)
                    lines.append(f"del {ref}")
            arguments = [code(value) for value in operation.args]
            arguments += [f"{key}={code(value)}" for key, value in operation.kwargs.items()]
            # An operator only passes its arguments on to its private `_op`.
            function = code(getattr(operation.kernel, "_op", operation.kernel))
            lines.append(f"{_target(operation.result)} = {function}({', '.join(arguments)})")
        lines.append("def program(inputs):")
        exec("\n    ".join(reversed(lines)), constants)
        return constants.pop("program")


def _target(result: Argument) -> str:
    if isinstance(result, list):
        return f"[{', '.join(map(_target, result))}]"
    return "_" if result is None else repr(result)


def refs_in(value: Argument) -> Iterator[Ref]:
    """Yield the tensors in an argument or a result."""
    if type(value) is Ref:
        yield value
    elif type(value) is list:
        for item in value:
            if type(item) is Ref:
                yield item
            elif type(item) is list:
                yield from refs_in(item)


def map_refs(function: Callable[[Ref], Argument], value: Argument) -> Argument:
    """Replace the tensors in an argument."""
    if type(value) is Ref:
        return function(value)
    if type(value) is list:
        return [map_refs(function, item) for item in value]
    return value


def layout(tensor: Tensor) -> Layout:
    """Describe a tensor."""
    strides = tensor.stride() if tensor.layout is torch.strided else None
    return tensor.shape, strides, tensor.dtype, tensor.device


def is_ordinary(tensor: Tensor) -> bool:
    """Tell whether a tape can hold `tensor`."""
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return is_dense and not (tensor.is_nested or tensor.is_quantized or tensor.is_complex())


def is_view(kernel: Kernel) -> bool:
    """Tell whether a kernel only describes memory anew."""
    return getattr(kernel, "is_view", False) or kernel is torch.ops.aten._unsafe_view.default
