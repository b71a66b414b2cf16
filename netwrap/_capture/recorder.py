"""Writing a tape while the operations of a real step run.

This rests on torch's private dispatch modes, so it is imported only when a step is recorded.
"""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import FrameType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from netwrap._capture.guard import PLAIN
from netwrap._capture.observer import DRAWS, READS_VALUES, RECORDING, Observer
from netwrap._capture.tape import (
    Argument,
    Kernel,
    Layout,
    Operation,
    Place,
    Ref,
    Tape,
    is_ordinary,
    layout,
)
from netwrap._model.snapshot import Snapshot
from netwrap._utils.nested import leaves

aten = torch.ops.aten

_OPTIONS = (*PLAIN, torch.dtype, torch.device, torch.layout, torch.memory_format)
_ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)
# Their backward pass needs a workspace that they only fill under autograd.
_RECURRENT = ("_cudnn_rnn", "miopen_rnn", "_lstm_mps")
_READ_IN_C = {f"__{name}__" for name in ("float", "int", "index", "complex", "array", "dlpack")}
# Beside views and pointwise operations, these take any values once they have taken the shapes.
_NEVER_FAIL = {"mm", "bmm", "addmm", "cat", "stack", "repeat", "_unsafe_view", "sum", "mean"}
# The only values that these read are the verdicts on a distribution's arguments and samples.
_VALIDATION = (Distribution.__init__.__code__, Distribution._validate_sample.__code__)
_BETWEEN = ("netwrap._capture", "netwrap._kernels", "torch._")  # between a call and its operation
_INVALID = "A distribution's parameter or sample is outside its support, or NaN."
_MAX_OPERATIONS = 5000  # compiling more would take many minutes
_UNUSUAL_TENSOR = "the step has a tensor that is sparse, nested, complex or a subclass"


class _Known(NamedTuple):
    tensor: "weakref.ref[Tensor]"  # tells whether the id still belongs to the same tensor
    address: int
    ref: Ref


class Recorder(TorchDispatchMode):
    """Writes a tape while the operations run as usual.

    It sits below autograd, autocast and `vmap`, so a tape also has the casts, and the work of
    custom backward functions. A tensor that no operation made becomes an input.
    """

    def __init__(self) -> None:
        super().__init__()
        self.tape = Tape()
        self._problem: str | None = None
        self.inputs: list[Tensor] = []
        self.constants: dict[int, object] = {}  # inputs made from Python values, by position
        self.n_literals = 0  # of the tensors made so far by `torch.tensor` and the like
        self._known: dict[int, _Known] = {}
        self._by_memory: dict[object, Ref] = {}  # the latest result in each place
        self._n_results = 0
        self._owners: dict[int, tuple[weakref.ref[torch.UntypedStorage], Ref]] = {}  # by id

    def __torch_dispatch__(
        self, func: Kernel, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> object:
        return self.record(func, args, kwargs or {})

    def record(self, kernel: Kernel, args: Sequence[Any], kwargs: dict[str, object]) -> Any:
        """Run one operation, and add it to the tape."""
        if kernel is aten.lift_fresh.default:
            # A literal. The step may go on to change it, so each run must start from a copy.
            self.n_literals += 1
            self.append(aten.clone.default, [self._add_constant(args[0].clone())], {}, args[0])
            return kernel(*args)
        refs = [self.refer(value) for value in args]
        options = {name: self.refer(value) for name, value in kwargs.items()}
        result = kernel(*args, **kwargs)
        self.append(kernel, refs, options, result)
        return result

    def append(
        self, kernel: Kernel, args: list[Argument], kwargs: dict[str, Argument], result: object
    ) -> None:
        """Add an operation that has run."""
        self.tape.operations.append(Operation(kernel, args, kwargs, self._add_result(result)))

    def refer(self, value: object) -> Any:
        """Replace the tensors in an argument by their places on the tape."""
        if isinstance(value, Tensor):
            return self._refer_to_tensor(value)
        if isinstance(value, (list, tuple)):
            return [self.refer(item) for item in value]
        return value

    def _refer_to_tensor(self, tensor: Tensor) -> Ref | None:
        known = self._known.get(id(tensor))
        if known is None or known.tensor() is not tensor:
            ref = self._add_input(tensor)
            self._known[id(tensor)] = _Known(weakref.ref(tensor), tensor.data_ptr(), ref)
            return ref
        if known.address == tensor.data_ptr():
            return known.ref
        # Its `.data` was assigned. An intermediate result then simply stands for another.
        other = self._by_memory.get(_memory_of(tensor))
        if other is None or known.ref.is_input:
            self.reject("the loss assigns to a tensor's .data")
            return known.ref
        return other

    def has_seen(self, tensor: Tensor) -> bool:
        """Tell whether an operation has read or made this very tensor."""
        known = self._known.get(id(tensor))
        return known is not None and known.tensor() is tensor

    def reject(self, problem: str) -> None:
        """Note that the tape may not be that of the next step."""
        if self._problem is None:
            self._problem = problem

    @property
    def problem(self) -> str | None:
        """The first reason for which the tape was rejected."""
        return self._problem

    def _add_input(self, tensor: Tensor) -> Ref:
        ref = Ref(True, len(self.inputs))
        self.inputs.append(tensor)
        self.tape.inputs.append(layout(tensor))
        self._note_place(tensor, ref)
        return ref

    def _add_constant(self, tensor: Tensor) -> Ref:
        self.constants[len(self.inputs)] = tensor.tolist()
        return self._add_input(tensor)

    def _add_result(self, result: object) -> Argument:
        if isinstance(result, (list, tuple)):
            return [self._add_result(item) for item in result]
        if not isinstance(result, Tensor):
            if result is not None:
                self._note_returned_value()
            return None
        if not is_ordinary(result):
            self.reject(_UNUSUAL_TENSOR)
            return None
        ref = Ref(False, self._n_results)
        self._n_results += 1
        self._known[id(result)] = _Known(weakref.ref(result), result.data_ptr(), ref)
        self._by_memory[_memory_of(result)] = ref
        self._note_place(result, ref)
        return ref

    def _note_returned_value(self) -> None:
        self.reject(READS_VALUES)

    def _note_place(self, tensor: Tensor, ref: Ref) -> None:
        memory = tensor.untyped_storage()
        known = self._owners.get(id(memory))
        if known is None or known[0]() is not memory:
            known = self._owners[id(memory)] = (weakref.ref(memory), ref)
        offset = int(tensor.storage_offset())
        self.tape.places[ref] = Place(
            known[1], tensor.dtype, tensor.shape, tensor.stride(), offset, tensor.device
        )


class CheckingRecorder(Recorder):
    """Records code that nothing has vouched for, and can take back what it did."""

    def __init__(
        self, device: torch.device, others: Sequence[Tensor] = (), *, for_compiler: bool = True
    ) -> None:
        """`undo` restores the tape's inputs, the generators and these `others`."""
        super().__init__()
        self._for_compiler = for_compiler
        self.observer = Observer()
        self._before = Snapshot()
        self._before.keep_generators(device)
        self._before.keep_values(others)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Record what runs inside."""
        with RECORDING, self, _Conversions(self), self.observer.active():
            yield

    def undo(self) -> None:
        """Take back what the operations did: running statistics, and random draws."""
        self._before.restore()

    def reject(self, problem: str) -> None:
        self.observer.reject(problem)

    @property
    def problem(self) -> str | None:
        return self.observer.problem  # which also has those of the Python code

    def record(self, kernel: Kernel, args: Sequence[Any], kwargs: dict[str, object]) -> Any:
        profile = sys.getprofile()
        sys.setprofile(None)  # what follows is not the step's own code
        try:
            if self.problem:
                return kernel(*args, **kwargs)
            if kernel is aten._local_scalar_dense.default and self._validates_a_distribution():
                # The step goes on only if this is true, so there is no other course to miss.
                self.append(aten._assert_async.msg, [self.refer(args[0]), _INVALID], {}, None)
                return kernel(*args)
            self._screen(kernel, args)
            result = super().record(kernel, args, kwargs)
            # A factor such as the weight of a penalty becomes an input, so that it can be annealed.
            if kernel in _ARITHMETIC and type(args[1]) is float and result.dtype.itemsize >= 4:
                factor = torch.tensor(args[1], dtype=result.dtype, device=result.device)
                self.tape.operations[-1].args[1] = self._add_constant(factor)
            return result
        finally:
            sys.setprofile(profile)

    def refer(self, value: object) -> Any:
        if isinstance(value, Tensor) and not is_ordinary(value):
            self.reject(_UNUSUAL_TENSOR)
            return None
        if isinstance(value, torch.Generator):
            self.reject(DRAWS)
        elif not isinstance(value, (Tensor, list, tuple, *_OPTIONS)):
            self.reject(f"an operation takes a {type(value).__name__}")
        return super().refer(value)

    def _add_input(self, tensor: Tensor) -> Ref:
        self._before.keep_values([tensor])
        self._before.keep_gradient(tensor)
        return super()._add_input(tensor)

    def _note_returned_value(self) -> None:
        """Let it pass: `_screen` has rejected all but facts about shapes and types."""

    def _validates_a_distribution(self) -> bool:
        """Tell whether `torch.distributions` is checking an argument, and nobody would catch it."""
        frame: FrameType | None = sys._getframe()
        while frame is not None and str(frame.f_globals.get("__name__")).startswith(_BETWEEN):
            frame = frame.f_back
        return frame is not None and frame.f_code in _VALIDATION and not self.observer.may_catch()

    def _screen(self, kernel: Kernel, args: Sequence[Any]) -> None:
        """Reject an operation after which the step may take another course on another batch."""
        name = kernel.overloadpacket.__name__
        tags = _tags_of(kernel)
        if torch.Tag.data_dependent_output in tags:
            self.reject(f"{READS_VALUES} (as by item() or an if)")
        elif torch.Tag.dynamic_output_shape in tags and not _picks_positions(kernel, args):
            self.reject(f"{READS_VALUES} ({name})")
        elif _may_fail(kernel) and self.observer.may_catch():
            self.reject(f"the loss may catch an error of {name}, and take another course")
        elif name in _RECURRENT or (name == "mkldnn_rnn_layer" and self._for_compiler):
            self.reject("the step has one of torch's fused recurrent layers")
        elif len(self.tape.operations) >= _MAX_OPERATIONS:
            self.reject(f"the step has more than {_MAX_OPERATIONS} operations")


class _Conversions(TorchFunctionMode):
    """Notices tensors that are read as numbers without an operation, as by `torch.tensor([x])`."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        recorder = self.recorder
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        splits_by_tensor = (
            name == "tensor_split" and sum(map(torch.is_tensor, leaves([args, kwargs]))) > 1
        )
        if name in _READ_IN_C or splits_by_tensor:
            recorder.reject(f"{READS_VALUES} ({name})")

        n_literals = recorder.n_literals
        result = func(*args, **kwargs)
        if recorder.n_literals > n_literals:
            # This mode is off inside a call, so it has not seen what `autograd.grad`'s hooks read.
            if isinstance(func, FunctionType):
                recorder.reject(f"{READS_VALUES} (a tensor is made within {name})")
            lists = [x for x in (*args, *kwargs.values()) if isinstance(x, list | tuple)]
            if any(isinstance(x, Tensor) and x.numel() == 1 for x in leaves(lists)):
                recorder.reject(f"{READS_VALUES} (a list of tensors)")
        return result


def _memory_of(tensor: Tensor) -> tuple[int, Layout]:
    return tensor.data_ptr(), layout(tensor)


def _picks_positions(kernel: Kernel, args: Sequence[Any]) -> bool:
    """Tell indexing by positions, whose result has one shape, from indexing by a mask."""
    if kernel is not aten.index.Tensor:
        return False
    return all(index is None or index.dtype.itemsize > 1 for index in args[1])


@functools.cache
def _tags_of(kernel: Kernel) -> frozenset[torch.Tag]:
    return frozenset(kernel.tags)  # which are slow to compare


@functools.cache
def _may_fail(kernel: Kernel) -> bool:
    """Tell whether an operation may raise for one batch and not for another of the same shapes."""
    is_known = kernel.overloadpacket.__name__ in _NEVER_FAIL
    return not (is_known or kernel.is_view or torch.Tag.pointwise in kernel.tags)
