"""Writing a file that has passed its check, or saying why there is none."""

import contextlib
import functools
import logging
import os
import re
import threading
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import nn

from netwrap._export import verify
from netwrap._export.capture import (
    FIXED_ROWS,
    capture,
    free_axes,
    recurrent_loops,
    use_symbolic_len,
)
from netwrap._export.formats import as_onnx, as_pt2
from netwrap._export.predictor import named_leaves, plain
from netwrap._export.raw import RawTable
from netwrap._storage.atomic import replacing
from netwrap._utils.errors import ignoring_warnings, import_extra
from netwrap._utils.types import Nested

_FORMATS = {".onnx": as_onnx, ".pt2": as_pt2}
_LARGEST_ONNX = 2**31  # bytes, the limit of one protobuf
_TRACED_ROWS = 3  # few, but more than the 1 and 2 that the check then tries
_TRACER = threading.RLock()  # torch has one for the process, and two traces would spoil it
_EXPORTERS = ("torch", "onnx", "onnx_ir", "onnxscript")  # the roots of their loggers' names

# The folders of torch and netwrap: a line in these is not the user's.
_LIBRARIES = tuple(f"{x}{os.sep}" for x in (Path(torch.__file__).parent, Path(__file__).parents[1]))
_LONGEST_DETAIL = 300  # characters of torch's message, whose first line may hold a whole graph
# By a pattern that is sought in the error, and in the types of the variables in its traceback.
_CAUSES = {
    "ONNX": "ONNX or onnxruntime lacks an operation of the module, or has it only for float32. "
    "A .pt2 file takes all of torch's",
    "PackedSequence": "the shape of a packed sequence depends on the values of its lengths. "
    "Run the layer on the padded rows, and pick each row's last step by its length",
    "data-dependent|DataDependent": "the module's control flow, or a shape, depends on the values "
    "in a tensor. Use torch.where, torch.cond or a mask in place of `if` and loops",
    "(?i)numpy": "the module leaves torch for NumPy. Use torch's functions in forward",
    f"specialized it to be a constant|{FIXED_ROWS}": "the module's Python code depends on the "
    "number of rows, as a loop over them does. Work on all rows at once, and write x.shape[0] for "
    "len(x)",
    "not a valid parameter name": "the keys of X must be Python names. Rename them",
}


class _DiffersError(Exception):
    """The file's results are not the estimator's. The message says how they differ."""


def destination(path: str | os.PathLike[str]) -> Path:
    """Refuse a path that cannot be written, before any work is done."""
    is_path = isinstance(path, str | os.PathLike)
    target = Path(path if is_path else "").expanduser()
    if target.suffix not in _FORMATS:
        raise ValueError(f"path must end in .onnx or .pt2, got {str(path)!r}.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Could not write {target}: the folder does not exist.")
    if target.suffix == ".onnx":
        for name in ("onnx", "onnxscript", "onnxruntime"):
            import_extra(name, "onnx")
    return target


def export(
    path: Path,
    module: nn.Module,
    chunks: list[Nested],
    expected: Nested,
    metadata: Mapping[str, object],
    raw: RawTable | None = None,
) -> None:
    """Write `module` to `path`, if the file gives `expected` for the `chunks` of the example.

    `module` is a copy, which this may change.
    """
    X = chunks[0]
    inputs = named_leaves(plain(X), "input")
    outputs = named_leaves(plain(expected), str(metadata["method"]))
    _check_exportable(path, module, inputs)
    output_names = [f"{name}_output" if name in inputs else name for name in outputs]
    metadata = {"inputs": list(inputs), "outputs": output_names, **metadata}

    use_symbolic_len(module)
    attempt = functools.partial(
        _verified_content, path.suffix, module, chunks, list(outputs.values()), metadata
    )
    has_fixed_columns = "encoding" in metadata  # a raw table
    try:
        with _TRACER, _quietly():
            try:
                content = attempt(free_sizes=not has_fixed_columns)
            except Exception:  # the module may still export for the sizes of the example
                content = attempt(free_sizes=False)
    except Exception as error:
        raise ValueError(f"Cannot export {path.name}: {_cause(error, module, X)}") from error
    if raw is not None:
        content = raw.put_in_front(content)
    with replacing(path) as file:
        file.write(content)


def _check_exportable(path: Path, module: nn.Module, inputs: Mapping[str, object]) -> None:
    for name, value in inputs.items():
        if not isinstance(value, torch.Tensor) or not value.ndim:
            raise ValueError(
                f"Cannot export {path.name}: a file takes only tensors with one entry per row, "
                f"but {name!r} is a {type(value).__name__}. Collate to padded tensors, or use save."
            )
    if path.suffix == ".onnx" and sum(p.nbytes for p in module.parameters()) >= _LARGEST_ONNX:
        raise ValueError(f"Cannot export {path.name}: one ONNX file holds 2 GB. Use .pt2.")


def _verified_content(
    suffix: str,
    module: nn.Module,
    chunks: list[Nested],
    expected: list[np.ndarray],
    metadata: Mapping[str, object],
    free_sizes: bool,
) -> bytes:
    """Trace the module, serialize the graph, and check that the bytes give the right results."""
    X = plain(chunks[0])
    serialize = _FORMATS[suffix]
    with recurrent_loops():
        program = capture(module, verify.with_rows(X, _TRACED_ROWS), free_sizes)
        content, run = serialize(program, metadata)
    comparisons = verify.on_made_up_inputs(run, module, X, free_axes(program))
    comparisons += verify.on_example(run, chunks, expected)
    how = verify.difference(comparisons)
    if how is not None:
        raise _DiffersError(how)
    return content


# Saying why there is no file


def _cause(error: BaseException, module: nn.Module, X: Nested) -> str:
    """Name the cause of a failed export, and a remedy."""
    if isinstance(error, _DiffersError):
        return f"the file's results differ from the estimator's {error}. {_why_differs(module, X)}"
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in module.modules()):
        return "torch's exporters take no TorchScript. Give the net the module's Python form."
    return f"{_why_untraceable(error)}.{_users_line(error)}\n{_first_error(error)}"


def _why_differs(module: nn.Module, X: Nested) -> str:
    two_runs = verify.Comparison(verify.results(module, X), verify.results(module, X))
    if verify.difference([two_runs]):
        return "The module is random in eval mode: draw noise only if `self.training`."
    if any(getattr(layer, "use_nested_tensor", False) for layer in module.modules()):
        return "Give nn.TransformerEncoder enable_nested_tensor=False, or it zeroes the padding."
    return "Look for an overridden method, a random dataset, or a branch on a size."


def _why_untraceable(error: BaseException) -> str:
    type_names = []
    for frame, _ in traceback.walk_tb(error.__traceback__):
        type_names += [type(value).__name__ for value in frame.f_locals.values()]
    text = f"{type(error).__name__}: {error} {type_names}"
    for pattern, cause in _CAUSES.items():
        if re.search(pattern, text):
            return cause
    return "torch cannot trace the module"


def _users_line(error: BaseException) -> str:
    """Quote the innermost line of a `forward` of the user's, if the error passed through one."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.name == "forward" and not frame.filename.startswith(_LIBRARIES):
            return f"\n{frame.filename}, line {frame.lineno}: {frame.line}"
    return ""


def _first_error(error: BaseException) -> str:
    """Return the first line of the error at the start of the chain."""
    while error.__cause__:
        error = error.__cause__
    first_line = f"{type(error).__name__}: {error}".splitlines()[0]
    return first_line[:_LONGEST_DETAIL]


# Keeping the exporters' remarks from the console, while other threads go on writing to it


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Drop this thread's warnings, and what the exporters log in it."""
    thread = threading.get_ident()

    def is_kept(record: logging.LogRecord) -> bool:
        is_exporters = record.name.partition(".")[0] in _EXPORTERS
        return not (is_exporters and threading.get_ident() == thread)

    with contextlib.ExitStack() as stack, ignoring_warnings():
        # A logger's own filter would miss its children, which the exporters import as they go.
        for handler in _handlers():
            handler.addFilter(is_kept)
            stack.callback(handler.removeFilter, is_kept)
        yield


def _handlers() -> set[logging.Handler]:
    """Find the handlers that the exporters' records can reach."""
    loggers = [logging.root, *list(logging.root.manager.loggerDict.values())]
    handlers = {handler for logger in loggers for handler in getattr(logger, "handlers", ())}
    if logging.lastResort is not None:
        handlers.add(logging.lastResort)
    return handlers
