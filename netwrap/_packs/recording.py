"""Writes down the kernels that a step runs, as a function. It rests on a private part of torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from netwrap._packs.fits import Unpackable

aten = torch.ops.aten

_WORK_IN_PLACE = ("add", "sub", "mul", "div", "relu", "tanh", "sigmoid", "gelu", "silu")


@dataclass
class _Call:
    kernel: Any
    arguments: list[str]
    reads: list[str]  # the variables in the arguments
    targets: str
    may_overwrite: bool = False  # whether the result could take the place of the first argument


class Recorder(TorchDispatchMode):
    """Gives each new block of memory a variable. Views are not replayed, but made where needed."""

    def __init__(self, rows: Tensor) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self.variables = {rows.untyped_storage(): ("rows", _layout(rows))}
        self.constants: dict[str, Any] = {"view": _view}
        self.is_paused, self.is_faithful = False, True
        self.known = set(self.variables)  # the memory of variables and constants
        self.multiplied: set[torch.UntypedStorage] = set()  # left factors in the forward pass

    def outside(self, make: Callable[[], Tensor]) -> Tensor:
        """Record `make` as one call."""
        self.is_paused = True
        result, self.is_paused = make(), False
        self.calls.append(_Call(make, [], [], self._target(result)))
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten.lift_fresh.default:  # a literal, which the step may go on to change
            func = aten.clone.default
        if self.is_paused or func.is_view or func.__name__ == "_unsafe_view.default":
            return func(*args, **(kwargs or {}))
        if func is aten.bmm.default and torch.is_grad_enabled():
            self.multiplied.add(args[0].untyped_storage())
        elif func is aten.bmm.default and args[0].untyped_storage() in self.multiplied:
            # Autograd makes a weight's gradient transposed, which is slow to compute and to copy.
            return self._run(func, args[1].mT, args[0].mT).mT
        return self._run(func, *args, **(kwargs or {}))

    def _run(self, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        reads: list[str] = []
        arguments = [self._text(value, reads) for value in args]
        arguments += [f"{key}={self._text(value, reads)}" for key, value in kwargs.items()]
        result = kernel(*args, **kwargs)
        self.is_faithful &= torch.Tag.inplace_view not in kernel.tags
        is_in_place = kernel.__name__.partition(".")[0].endswith("_") and result is args[0]
        targets = "_" if is_in_place else self._target(result)
        fits = torch.Tag.pointwise in kernel.tags and _layout(args[0]) == _layout(result)
        self.calls.append(_Call(kernel, arguments, reads, targets, fits and arguments[0][0] == "v"))
        return result

    def _target(self, result: Any) -> str:
        """Return the source code that takes `result`."""
        if isinstance(result, list | tuple):
            return f"[{', '.join(map(self._target, result))}]"
        if not isinstance(result, Tensor) or result.untyped_storage() in self.known:
            self.is_faithful &= result is None  # else a value is read, or memory is shared
            return "_"
        name = f"v{len(self.variables)}"
        self.known.add(result.untyped_storage())
        self.variables[result.untyped_storage()] = name, _layout(result)
        return name

    def _text(self, value: Any, reads: list[str]) -> str:
        """Return the source code for `value`, and add the variables in it to `reads`."""
        if isinstance(value, list | tuple):
            return f"[{', '.join([self._text(each, reads) for each in value])}]"
        if isinstance(value, Tensor):
            self.known.add(value.untyped_storage())
        if not isinstance(value, Tensor) or value.untyped_storage() not in self.variables:
            self.constants[name := f"c{len(self.constants)}"] = value
            return name
        (name, whole), own = self.variables[value.untyped_storage()], _layout(value)
        self.is_faithful &= own[0] == whole[0] and not value.is_complex()
        reads.append(name)
        return name if own == whole else f"view({name}, {whole[2]}, {own[1:]})"

    def function(self, results: list[Tensor]) -> Callable[[Tensor], list[Tensor]] | None:
        """Write the calls as a function that frees or overwrites each tensor at its last use.

        Return `None` if the calls may not be those of the next step.
        """
        needed: list[str] = []
        lines = [f"return {self._text(results, needed)}"]
        for call in reversed(self.calls):
            kernel, arguments = call.kernel, call.arguments
            if call.may_overwrite and call.reads[0] not in (*needed, *call.reads[1:]):
                kernel, arguments = _in_place(kernel, arguments)
            last_used = set(call.reads).difference(needed)
            needed += last_used
            function = self._text(getattr(kernel, "_op", kernel), [])
            lines += [f"del {name}" for name in last_used]
            lines += [f"{call.targets} = {function}({', '.join(arguments)})"]
        exec("\n    ".join(["def replay(rows):", *reversed(lines)]), self.constants)
        replay = self.constants.pop("replay")
        return replay if self.is_faithful else None


def _in_place(kernel: Any, arguments: list[str]) -> tuple[Any, list[str]]:
    """Return the call that leaves its result in the first argument, where torch has one."""
    name, overload = kernel.__name__.split(".")
    if hasattr(kernel.overloadpacket, "grad_input") and overload == "default":
        return kernel.overloadpacket.grad_input, [*arguments, f"grad_input={arguments[0]}"]
    if name in _WORK_IN_PLACE:
        return getattr(getattr(aten, f"{name}_"), overload, kernel), arguments
    return kernel, arguments


def _view(whole: Tensor, strides: tuple[int, ...], layout: tuple[Any, ...]) -> Tensor:
    if whole.stride() != strides:
        raise Unpackable("a kernel lays its result out differently from step to step")
    return whole.as_strided(*layout)


def _layout(x: Any) -> tuple[Any, ...]:
    if not isinstance(x, Tensor):
        return (object(),)
    return x.dtype, tuple(x.shape), x.stride(), x.storage_offset()
