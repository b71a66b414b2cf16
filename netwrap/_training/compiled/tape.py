"""Recording the tensor operations of a real forward and backward pass."""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from netwrap._training.guard import PLAIN
from netwrap._training.observer import DRAWS, READS_VALUES, RECORDING, Observer
from netwrap._utils.nested import leaves

aten = torch.ops.aten

_OPTIONS = (*PLAIN, torch.dtype, torch.device, torch.layout, torch.memory_format)
_ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)
# Their backward pass needs a workspace that they only fill under autograd.
_RECURRENT = ("mkldnn_rnn_layer", "_cudnn_rnn", "miopen_rnn", "_lstm_mps")
_READ_IN_C = {f"__{name}__" for name in ("float", "int", "index", "complex", "array", "dlpack")}
# Beside views and pointwise operations, these take any values once they have taken the shapes.
_NEVER_FAIL = {"mm", "bmm", "addmm", "cat", "stack", "repeat", "_unsafe_view", "sum", "mean"}
_MAX_OPERATIONS = 5000
_FREE = {aten.detach.default: "", aten.t.default: ".t()"}


@dataclass(frozen=True, slots=True, repr=False)
class Ref:
    """A tensor on a tape: one of its inputs, or one of the results so far."""

    is_input: bool
    index: int

    def __repr__(self) -> str:
        return f"{'in' if self.is_input else '%'}{self.index}"


@dataclass
class Tape:
    """Operations in order. It holds no tensor, so equal steps of any two nets have equal tapes."""

    inputs: list[tuple[Any, ...]] = field(default_factory=list)  # as `layout` describes them
    operations: list[tuple[Any, list[Any], dict[str, Any]]] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)  # how each operation's results are nested
    outputs: list[Ref] = field(default_factory=list)
    gradients: list[tuple[Ref, Ref]] = field(default_factory=list)  # parameter and gradient

    def function(self, kernel_for: Callable[[Any], Any]) -> Callable[[list[Tensor]], list[Tensor]]:
        """Write the operations as Python code, which returns the outputs, then the gradients."""
        constants: dict[str, Any] = {}
        results: list[str] = []  # the code that gives each

        def text(value: Any) -> str:
            if isinstance(value, Ref):
                return f"inputs[{value.index}]" if value.is_input else results[value.index]
            if isinstance(value, list):
                return f"[{', '.join(map(text, value))}]"
            constants[name := f"c{len(constants)}"] = value
            return name

        def targets(nesting: Any) -> str:
            if nesting is not None:
                return f"[{', '.join(map(targets, nesting))}]"
            results.append(f"v{len(results)}")
            return results[-1]

        lines = ["def replay(inputs):"]
        reshapes = any(torch.Tag.inplace_view in each[0].tags for each in self.operations)
        for (operation, args, kwargs), nesting in zip(self.operations, self.results, strict=True):
            arguments = [*map(text, args), *(f"{key}={text(x)}" for key, x in kwargs.items())]
            if operation in _FREE and not reshapes:  # a third of a small step's operations
                results.append((arguments[0] + _FREE[operation]).replace(".t().t()", ""))
            else:
                lines.append(
                    f"{targets(nesting)} = {text(kernel_for(operation))}({','.join(arguments)})"
                )
        lines.append(f"return {text(self.outputs + [each for _, each in self.gradients])}")
        exec("\n    ".join(lines), constants)
        return constants.pop("replay")


def layout(tensor: Tensor) -> tuple[Any, ...]:
    """Describe all that compiled code assumes of a tensor."""
    strides = tensor.stride() if tensor.layout is torch.strided else None
    return tensor.shape, strides, tensor.dtype, tensor.device


def is_ordinary(tensor: Tensor) -> bool:
    """Tell whether a tape can hold `tensor`."""
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return is_dense and not (tensor.is_nested or tensor.is_quantized or tensor.is_complex())


class Recorder(TorchDispatchMode):
    """Writes a tape while the operations run as usual. Its base class is private to torch.

    It sits below autograd and autocast, so a tape also has the casts, and the work of custom
    backward functions. A tensor that no operation made becomes an input.
    """

    def __init__(self, device: torch.device, others: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self.tape, self.observer, self.device = Tape(), Observer(), device
        self.inputs: list[Tensor] = []
        self.constants: dict[int, Any] = {}  # inputs made from Python values, by position
        self._before = [(x, x.detach().clone()) for x in others]  # which `undo` restores too
        self._known: dict[int, tuple[weakref.ref[Tensor], int, Ref]] = {}
        self._n_results = self.n_lifted = 0
        self._generator: Any = torch if device.type == "cpu" else torch.get_device_module(device)
        self._place = () if device.type == "cpu" else (device,)
        self._random_states = torch.get_rng_state(), self._generator.get_rng_state(*self._place)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Record, with the backward pass kept on this thread for the observer to see."""
        same_thread = torch.autograd.set_multithreading_enabled(False)
        with RECORDING, same_thread, self, _Conversions(self), self.observer.active():
            yield

    def undo(self) -> None:
        """Take back what the operations did: running statistics, and random draws."""
        with torch.no_grad():
            for tensor, before in reversed(self._before):
                if not torch.allclose(tensor, before, 0, 0, equal_nan=True):
                    tensor.copy_(before)
        torch.set_rng_state(self._random_states[0])
        self._generator.set_rng_state(self._random_states[1], *self._place)

    def refer(self, value: Any) -> Any:
        """Replace the tensors in an argument by their places on the tape."""
        if isinstance(value, list | tuple):
            return [self.refer(each) for each in value]
        if not isinstance(value, Tensor):
            if not isinstance(value, _OPTIONS):
                kind = f"an operation takes a {type(value).__name__}"
                self.observer.object(DRAWS if isinstance(value, torch.Generator) else kind)
            return value
        if not self._is_ordinary(value):
            return None
        alive, address, ref = self._known.get(id(value), (None, 0, None))
        if alive is None or alive() is not value:
            ref = self._add_input(value)
            self._known[id(value)] = weakref.ref(value), value.data_ptr(), ref
        elif address != value.data_ptr():
            self.observer.object("the loss assigns to a tensor's .data")
        return ref

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        profile = sys.getprofile()
        sys.setprofile(None)  # what follows is not the step's own code
        try:
            if self.observer.problem:
                return func(*args, **(kwargs or {}))
            return self._record(func, args, kwargs or {})
        finally:
            sys.setprofile(profile)

    def _record(self, operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self._screen(operation, args)
        if operation is aten.lift_fresh.default:  # as from `torch.tensor`
            written, refs = aten.clone.default, [self._add_constant(args[0].clone())]
            self.n_lifted += 1
        else:
            written, refs = operation, self.refer(args)
        options = {name: self.refer(value) for name, value in kwargs.items()}
        result = operation(*args, **kwargs)
        # A factor such as the weight of a penalty becomes an input, so that it can be annealed.
        if operation in _ARITHMETIC and type(args[1]) is float and result.dtype.itemsize >= 4:
            factor = torch.tensor(args[1], dtype=result.dtype, device=result.device)
            refs[1] = self._add_constant(factor)
        self.tape.operations.append((written, refs, options))
        self.tape.results.append(_nesting(result))
        for value in _flat(result):
            if isinstance(value, Tensor) and self._is_ordinary(value):
                ref = Ref(False, self._n_results)
                self._known[id(value)] = weakref.ref(value), value.data_ptr(), ref
            self._n_results += 1
        return result

    def _screen(self, operation: Any, args: Sequence[Any]) -> None:
        name, tags = operation.overloadpacket.__name__, operation.tags
        by_position = operation is aten.index.Tensor and all(
            index is None or index.dtype.itemsize > 1 for index in args[1]
        )
        if torch.Tag.data_dependent_output in tags:
            self.observer.object(f"{READS_VALUES} (as by item() or an if)")
        elif torch.Tag.dynamic_output_shape in tags and not by_position:
            self.observer.object(f"{READS_VALUES} ({name})")
        elif _may_fail(operation) and self.observer.may_catch():
            self.observer.object(f"the loss may catch an error of {name}, and take another course")
        elif name in _RECURRENT:
            self.observer.object("torch cannot compile its fused recurrent layers")
        elif len(self.tape.operations) >= _MAX_OPERATIONS:
            self.observer.object(f"the step has more than {_MAX_OPERATIONS} operations")

    def _is_ordinary(self, tensor: Tensor) -> bool:
        if is_ordinary(tensor):
            return True
        self.observer.object("the step has a tensor that is sparse, nested, complex or a subclass")
        return False

    def _add_input(self, tensor: Tensor) -> Ref:
        self.inputs.append(tensor)
        self._before.append((tensor, tensor.detach().clone()))
        self.tape.inputs.append(layout(tensor))
        return Ref(True, len(self.inputs) - 1)

    def _add_constant(self, tensor: Tensor) -> Ref:
        self.constants[len(self.inputs)] = tensor.tolist()
        return self._add_input(tensor)


class _Conversions(TorchFunctionMode):
    """Notices tensors that are read as numbers without an operation, as by `torch.tensor([x])`."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _READ_IN_C or (
            name == "tensor_split" and sum(map(torch.is_tensor, leaves([args, kwargs]))) > 1
        ):
            self.recorder.observer.object(f"{READS_VALUES} ({name})")
        n_lifted, result = self.recorder.n_lifted, func(*args, **(kwargs or {}))
        if self.recorder.n_lifted > n_lifted:
            # This mode is off inside a call, so it has not seen what `autograd.grad`'s hooks read.
            if isinstance(func, FunctionType):
                self.recorder.observer.object(f"{READS_VALUES} (a tensor is made within {name})")
            lists = [x for x in (*args, *(kwargs or {}).values()) if isinstance(x, list | tuple)]
            if any(isinstance(x, Tensor) and x.numel() == 1 for x in leaves(lists)):
                self.recorder.observer.object(f"{READS_VALUES} (a list of tensors)")
        return result


def _may_fail(operation: Any) -> bool:
    """Tell whether an operation may raise for one batch and not for another of the same shapes."""
    is_known = operation.overloadpacket.__name__ in _NEVER_FAIL
    return not (is_known or operation.is_view or torch.Tag.pointwise in operation.tags)


def _nesting(result: Any) -> Any:
    return list(map(_nesting, result)) if isinstance(result, list | tuple) else None


def _flat(result: Any) -> list[Any]:
    if isinstance(result, list | tuple):
        return [value for part in result for value in _flat(part)]
    return [result]
