"""From a module and an example to a graph for any number of rows."""

import contextlib
import inspect
import math
from collections.abc import Iterable, Iterator, Sized
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributions import Distribution
from torch.export import Dim, ExportedProgram

from netwrap._export.predictor import plain
from netwrap._utils.nested import leaves
from netwrap._utils.types import Nested

aten = torch.ops.aten

FIXED_ROWS = "the graph would hold only for some numbers of rows"
_SMALLEST_FREE_SIZE = 2  # torch traces a free axis as if it were never 0 or 1
_MANY_ROWS = 10**6  # a graph that takes this many counts as one for any number


class SizeRange(NamedTuple):
    """The sizes that a graph allows for an axis."""

    least: float
    largest: float


FreeAxes = dict[int, SizeRange]  # the axes of a tensor that may vary


class _TracingError(Exception):
    """Carries an error past torch's tracer, which prints its graph for some `RuntimeError`s."""

    def __init__(self, error: RuntimeError) -> None:
        self.error = error


class _Root(nn.Module):
    """What is traced: a module, with its output in plain containers."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Nested, **kwargs: Nested) -> Nested:
        try:
            return plain(self.module(*args, **kwargs))
        except RuntimeError as error:
            raise _TracingError(error) from None

    def declare_keywords(self, names: Iterable[str]) -> None:
        """Put `names` in the signature: torch cannot match dynamic shapes to `**kwargs`."""

        def forward(**kwargs: Nested) -> Nested:
            return _Root.forward(self, **kwargs)

        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        signature = inspect.Signature([inspect.Parameter(name, kind) for name in names])
        forward.__signature__ = signature  # type: ignore[attr-defined]
        self.forward = forward  # type: ignore[method-assign]


def capture(module: nn.Module, X: Nested, free_sizes: bool) -> ExportedProgram:
    """Trace `module` on `X`, which has several rows, as torch takes a size of 1 for fixed.

    With `free_sizes`, the other axes may vary too, where the module allows it.
    """
    root = _Root(module).eval()
    args: tuple[Nested, ...] = ()
    kwargs: dict[str, Nested] = {}
    if isinstance(X, dict):
        kwargs = X
        root.declare_keywords(kwargs)
    elif isinstance(X, tuple):
        args = X
    else:
        args = (X,)

    shapes: Any = torch.export.ShapesCollection()
    for tensor in leaves(X):
        axes = {0: Dim.DYNAMIC}
        if free_sizes:
            axes |= dict.fromkeys(range(1, tensor.ndim), Dim.AUTO)
        shapes[tensor] = axes
    try:
        with _without_validation():
            program = torch.export.export(root, args, kwargs, dynamic_shapes=shapes)
    except _TracingError as carrier:
        raise carrier.error from carrier.error.__cause__

    for free in free_axes(program):
        rows = free[0]
        if rows.least > _SMALLEST_FREE_SIZE or rows.largest < _MANY_ROWS:
            raise ValueError(FIXED_ROWS)
    _keep_row_axes(program)
    return program


@contextlib.contextmanager
def _without_validation() -> Iterator[None]:
    """Keep `torch.distributions` from branching on the values of its arguments."""
    validates = getattr(Distribution, "_validate_args", True)
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(validates)


def free_axes(program: ExportedProgram) -> list[FreeAxes]:
    """List the axes that may vary, for each input tensor."""
    constraints = {str(symbol): each for symbol, each in program.range_constraints.items()}

    def size_range(symbol: str) -> SizeRange:
        if symbol not in constraints:
            return SizeRange(_SMALLEST_FREE_SIZE, math.inf)
        return SizeRange(float(constraints[symbol].lower), float(constraints[symbol].upper))

    found = []
    for node in program.graph.nodes:
        if node.name not in program.graph_signature.user_inputs:
            continue
        sizes = [str(size) for size in node.meta["val"].shape]  # a number, or else a symbol
        found.append({i: size_range(size) for i, size in enumerate(sizes) if not size.isdigit()})
    return found


def _keep_row_axes(program: ExportedProgram) -> None:
    """Let `squeeze()` drop the axes that it drops for many rows, also for one."""
    for node in program.graph.find_nodes(op="call_function", target=aten.squeeze.default):
        tensor = node.args[0]
        axes = [axis for axis, size in enumerate(tensor.meta["val"].shape) if str(size) == "1"]
        if axes:
            node.target = aten.squeeze.dims
            node.args = (tensor, axes)
        else:
            node.target = aten.alias.default
    program.graph_module.recompile()


@contextlib.contextmanager
def recurrent_loops() -> Iterator[None]:
    """Trace LSTM and GRU as loops, by torch's private names. Without them, lengths are fixed."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, AttributeError):
            from torch.export import _patches

            for operator in (aten.lstm.input, aten.gru.input):
                operator._dispatch_cache.clear()  # it would keep the way of an earlier trace
                stack.callback(operator._dispatch_cache.clear)
            stack.enter_context(_patches.register_lstm_while_loop_decomposition())
            stack.enter_context(_patches.register_gru_while_loop_decomposition())
        yield


# Letting `len(x)` mean `x.shape[0]`. In a trace, Python's `len` would fix the number of rows.
#
# The layers get copies of their functions, which look up names in copies of their files' globals.
# So the user's classes and files stay as they are, for other threads too.

_Globals = dict[str, object]
_GlobalsCopies = dict[int, _Globals]  # by the ids of the originals


def use_symbolic_len(module: nn.Module) -> None:
    """Replace `len` in the layers' methods and functions, and in the functions of their files."""
    copies: _GlobalsCopies = {}
    for layer in module.modules():
        if isinstance(layer, torch.jit.ScriptModule):
            continue
        attributes = vars(layer)  # an entry here hides the method of the class
        for name, value in attributes.items():
            if isinstance(value, FunctionType):
                attributes[name] = _copy_function(value, copies)
        for name in _users_names(type(layer)) - attributes.keys():
            method = inspect.getattr_static(layer, name)
            if isinstance(method, staticmethod) and isinstance(method.__func__, FunctionType):
                attributes[name] = _copy_function(method.__func__, copies)
            elif isinstance(method, FunctionType):
                attributes[name] = MethodType(_copy_function(method, copies), layer)


def _users_names(cls: type) -> set[str]:
    """List what the classes of a layer define, but for torch's and for special methods."""
    bases = [base for base in cls.__mro__ if not base.__module__.startswith("torch.")]
    return {name for base in bases for name in vars(base) if not name.startswith("__")}


def _copy_function(function: FunctionType, copies: _GlobalsCopies) -> FunctionType:
    """Return a function with the same code, which finds the symbolic `len` in its globals."""
    wrapped = getattr(function, "__wrapped__", None)
    cells = list(function.__closure__ or ())
    if isinstance(wrapped, FunctionType):  # a decorator holds it in a cell
        inner = CellType(_copy_function(wrapped, copies))
        cells = [inner if _holds(cell, wrapped) else cell for cell in cells]
    names = _copy_globals(function.__globals__, copies)
    copied = FunctionType(function.__code__, names, None, function.__defaults__, tuple(cells))
    copied.__kwdefaults__ = function.__kwdefaults__
    vars(copied).update(vars(function))
    return copied


def _holds(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # the cell is empty
        return False


def _copy_globals(names: _Globals, copies: _GlobalsCopies) -> _Globals:
    """Return a file's globals with the symbolic `len`, and with copies of the file's functions."""
    if str(names.get("__name__", "")).startswith("torch."):
        return names
    if id(names) in copies:
        return copies[id(names)]
    copied: _Globals = {"len": _symbolic_len, **names}  # a `len` that the file defines stays
    copies[id(names)] = copied  # before the functions, whose copies ask for it
    for name, value in copied.items():
        if isinstance(value, FunctionType) and _globals_of(value) is names:
            copied[name] = _copy_function(value, copies)
    return copied


def _globals_of(function: FunctionType) -> _Globals | None:
    return getattr(inspect.unwrap(function), "__globals__", None)


def _symbolic_len(value: Sized) -> int:
    if isinstance(value, torch.Tensor) and value.ndim:
        return value.shape[0]
    return len(value)
