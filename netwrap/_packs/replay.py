"""A step that is recorded once as the kernels that it runs, and then replayed.

The record is taken below `vmap` and autograd, so a replay pays for neither of them, nor for the
module's Python code. That is right for code that has no side effects and reads no tensor's value,
which is all that a pack admits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten

Outside = Callable[[Callable[[], Tensor]], Tensor]  # calls what a replay must call as a whole
Step = Callable[[Tensor, Outside], list[Tensor]]

_PLAIN_CALLS = 2  # recording costs about two steps, so a step that is rare is not worth it


class Replayed:
    """Calls `step` on tensors of one shape. All other tensors that it uses must stay in place."""

    def __init__(self, step: Step) -> None:
        self.step, self.calls = step, 0
        self.replay: Callable[[Tensor], list[Tensor]] | None = None

    def __call__(self, rows: Tensor) -> list[Tensor]:
        if self.replay is not None:
            with torch.inference_mode():
                return self.replay(rows)
        self.calls += 1
        if self.calls != _PLAIN_CALLS + 1:
            return self.step(rows, lambda make: make())
        with _Recorder(rows) as recorder:
            results = self.step(rows, recorder.outside)
        self.replay = recorder.function(results)
        return results


@dataclass
class _Call:
    kernel: Any
    arguments: list[str]
    inputs: list[Tensor]
    outputs: list[Any]
    is_sequence: bool = False
    may_overwrite: bool = False  # whether the result could take the place of the first input


class _Recorder(TorchDispatchMode):
    def __init__(self, rows: Tensor) -> None:
        super().__init__()
        self.calls: list[_Call] = []  # they keep all tensors alive, so ids and addresses are unique
        self.names = {id(rows): "rows"}  # of the tensors that differ from step to step
        self.constants: dict[str, Any] = {}
        self.given, self.made = {_memory(rows)}, set[int]()
        self.is_paused, self.is_faithful = False, True

    def outside(self, make: Callable[[], Tensor]) -> Tensor:
        """Record `make` as one call."""
        self.is_paused = True
        result, self.is_paused = make(), False
        self._add(_Call(make, [], [], [result]))
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_paused:
            return func(*args, **kwargs)
        if func is aten.bmm.default and args[0].stride(1) == 1 and not torch.is_grad_enabled():
            # Autograd makes a weight's gradient transposed, which is slow to compute and to copy.
            left, right = (self._run(aten.transpose.int, x, 1, 2) for x in args)
            return self._run(aten.transpose.int, self._run(func, right, left), 1, 2)
        is_literal = func is aten.lift_fresh.default  # the step may go on to change it
        return self._run(aten.clone.default if is_literal else func, *args, **kwargs)

    def _run(self, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        inputs: list[Tensor] = []
        arguments = [self._text(value, inputs) for value in args]
        arguments += [f"{key}={self._text(value, inputs)}" for key, value in kwargs.items()]
        result = kernel(*args, **kwargs)
        is_sequence = isinstance(result, list | tuple)
        outputs = list(result) if is_sequence else [result]
        if torch.Tag.inplace_view in kernel.tags and id(inputs[0]) not in self.names:
            self.is_faithful = False
        if not all(x is None or isinstance(x, Tensor) for x in outputs):  # it has read a value
            self.is_faithful = False
        elif not kernel.is_view or id(inputs[0]) in self.names:  # a constant's view is a constant
            fits = torch.Tag.pointwise in kernel.tags and _layout(args[0]) == _layout(result)
            self._add(_Call(kernel, arguments, inputs, outputs, is_sequence, fits))
        return result

    def _add(self, call: _Call) -> None:
        self.calls.append(call)
        for x in call.outputs:
            if x is not None and not any(x is each for each in call.inputs):
                self.names[id(x)] = f"v{len(self.names)}"
                self.made |= {_memory(x)} - self.given

    def _text(self, value: Any, tensors: list[Tensor]) -> str:
        """Return the source code for `value`, and add the tensors in it to `tensors`."""
        if isinstance(value, list | tuple):
            return f"[{', '.join([self._text(each, tensors) for each in value])}]"
        if isinstance(value, Tensor):
            tensors.append(value)
            if id(value) in self.names:
                return self.names[id(value)]
            self.is_faithful &= _memory(value) not in self.made  # else no kernel made this alias
            self.given.add(_memory(value))
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def function(self, results: list[Tensor]) -> Callable[[Tensor], list[Tensor]] | None:
        """Write the calls as a function that frees or overwrites each tensor at its last use."""
        lines = [f"return {self._text(results, [])}"]
        needed, live = set(map(id, results)), set(map(_memory, results))
        for call in reversed(self.calls):
            kernel, arguments = call.kernel, call.arguments
            if getattr(kernel, "is_view", False) and not needed & set(map(id, call.outputs)):
                continue
            memory = [_memory(x) for x in call.inputs]
            is_spent = call.may_overwrite and memory[0] not in (*live, *self.given, *memory[1:])
            if is_spent:
                kernel, arguments = _in_place(kernel, arguments)
            last = {id(x) for x in call.inputs} - needed
            lines += [f"del {self.names[key]}" for key in last if key in self.names]
            targets = ", ".join(self.names.get(id(x), "_") for x in call.outputs)
            targets = f"[{targets}]" if call.is_sequence else targets
            function = self._text(getattr(kernel, "_op", kernel), [])
            lines.append(f"{targets} = {function}({', '.join(arguments)})")
            needed |= last
            live.update(memory)
        exec("\n    ".join(["def replay(rows):", *reversed(lines)]), self.constants)
        return self.constants.pop("replay") if self.is_faithful else None


def _in_place(kernel: Any, arguments: list[str]) -> tuple[Any, list[str]]:
    """Return the call that leaves its result in the first argument, where torch has one."""
    name, overload = kernel.__name__.split(".")
    if hasattr(kernel.overloadpacket, "grad_input") and overload == "default":
        return kernel.overloadpacket.grad_input, [*arguments, f"grad_input={arguments[0]}"]
    if name in ("add", "sub", "mul", "div", "relu", "tanh", "sigmoid", "gelu", "silu"):
        return getattr(getattr(aten, f"{name}_"), overload, kernel), arguments
    return kernel, arguments


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _layout(value: Any) -> object:
    return (value.shape, value.stride(), value.dtype) if isinstance(value, Tensor) else object()
