"""From a module and an example to a graph for any number of rows."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.export import Dim, ExportedProgram

from netwrap._export.predictor import plain
from netwrap._export.rewriting import keep_row_axes
from netwrap._utils.nested import leaves

_MANY_ROWS = 10**6
FIXED_ROWS = "the graph would hold only for some numbers of rows"


class _TracingError(Exception):
    """Carries an error past torch's tracer, which prints its graph for some `RuntimeError`s."""

    def __init__(self, error: RuntimeError) -> None:
        self.error = error


class _Plain(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return plain(self.module(*args, **kwargs))
        except RuntimeError as error:
            raise _TracingError(error) from None


def capture(module: nn.Module, X: Any, free_sizes: bool) -> ExportedProgram:
    """Trace `module` on `X`, which has several rows, as torch takes a size of 1 for fixed."""
    root = _Plain(module).eval()
    args, kwargs = ((), X) if isinstance(X, dict) else (X if isinstance(X, tuple) else (X,), {})
    if kwargs:  # torch cannot match dynamic shapes to `**kwargs`

        def forward(**given: Any) -> Any:
            return _Plain.forward(root, **given)

        names = [inspect.Parameter(key, inspect.Parameter.POSITIONAL_OR_KEYWORD) for key in kwargs]
        vars(forward)["__signature__"] = inspect.Signature(names)
        vars(root)["forward"] = forward
    shapes: Any = torch.export.ShapesCollection()
    for x in leaves(X):
        shapes[x] = {0: Dim.DYNAMIC} | {i: Dim.AUTO for i in range(1, x.ndim) if free_sizes}
    try:
        program = torch.export.export(root, args, kwargs, dynamic_shapes=shapes)
    except _TracingError as carrier:
        raise carrier.error from carrier.error.__cause__
    if any(each[0][0] > 2 or each[0][1] < _MANY_ROWS for each in free_axes(program)):
        raise ValueError(FIXED_ROWS)
    keep_row_axes(program)
    return program


def free_axes(program: ExportedProgram) -> list[dict[int, tuple[float, float]]]:
    """List, for each input tensor, the least and the largest size of the axes that may vary."""
    bounds = {str(symbol): limits for symbol, limits in program.range_constraints.items()}

    def limits(size: torch.SymInt) -> tuple[float, float]:
        known = bounds.get(str(size))
        return (float(known.lower), float(known.upper)) if known else (2, float("inf"))

    nodes = (n for n in program.graph.nodes if n.name in program.graph_signature.user_inputs)
    shapes = (node.meta["val"].shape for node in nodes)
    return [{i: limits(n) for i, n in enumerate(s) if not str(n).isdigit()} for s in shapes]


@contextlib.contextmanager
def recurrent_loops() -> Iterator[None]:
    """Trace LSTM and GRU as loops, by torch's private names. Without them, lengths are fixed."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, AttributeError):
            from torch.export import _patches

            for operator in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
                operator._dispatch_cache.clear()  # it would keep the way of an earlier trace
                stack.callback(operator._dispatch_cache.clear)
            stack.enter_context(_patches.register_lstm_while_loop_decomposition())
            stack.enter_context(_patches.register_gru_while_loop_decomposition())
        yield
