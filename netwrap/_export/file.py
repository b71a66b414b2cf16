"""Writing a file that has passed its check, or saying why there is none."""

import os
import re
import threading
import traceback
from pathlib import Path
from typing import Any

import torch
from torch import nn

from netwrap._export import checking
from netwrap._export.capture import FIXED_ROWS, capture, free_axes, recurrent_loops
from netwrap._export.console import quietly
from netwrap._export.formats import as_onnx, as_pt2
from netwrap._export.lengths import use_symbolic_len
from netwrap._export.predictor import named, plain
from netwrap._storage.file import replacing
from netwrap._utils.errors import import_extra
from netwrap._utils.nested import leaves

_FORMATS = {".onnx": as_onnx, ".pt2": as_pt2}
_LARGEST_ONNX = 2**31  # bytes, the limit of one protobuf
_LIBRARIES = tuple(f"{x}{os.sep}" for x in (Path(torch.__file__).parent, Path(__file__).parents[1]))
_TRACER = threading.RLock()  # torch has one for the process, and two traces would spoil it
_CAUSES = {  # by a sign in the error, or among the types of the variables on its way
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
    pass


def destination(path: str | os.PathLike[str]) -> Path:
    """Refuse a path that cannot be written, before any work is done."""
    target = Path(path if isinstance(path, str | os.PathLike) else "").expanduser()
    if target.suffix not in _FORMATS:
        raise ValueError(f"path must end in .onnx or .pt2, got {str(path)!r}.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Could not write {target}: the folder does not exist.")
    for name in ("onnx", "onnxscript", "onnxruntime") if target.suffix == ".onnx" else ():
        import_extra(name, "onnx")
    return target


def export(
    path: Path,
    module: nn.Module,
    chunks: list[Any],
    expected: Any,
    metadata: dict[str, Any],
) -> None:
    """Write `module` to `path`, if the file gives `expected` for the `chunks` of the example.

    `module` is a copy, which this may change.
    """
    X = chunks[0]
    inputs, wanted = named(plain(X), "input"), named(plain(expected), metadata["method"])
    for name, x in inputs.items():
        if not isinstance(x, torch.Tensor) or not x.ndim:
            raise ValueError(
                f"Cannot export {path.name}: a file takes only tensors with one entry per row, "
                f"but {name!r} is a {type(x).__name__}. Collate to padded tensors, or use save."
            )
    if path.suffix == ".onnx" and sum(x.nbytes for x in module.parameters()) >= _LARGEST_ONNX:
        raise ValueError(f"Cannot export {path.name}: one ONNX file holds 2 GB. Use .pt2.")
    outputs = [f"{name}_output" if name in inputs else name for name in wanted]
    metadata = {"inputs": list(inputs), "outputs": outputs, **metadata}

    def checked(free_sizes: bool) -> bytes:
        with recurrent_loops():
            program = capture(module, checking.with_rows(plain(X), 3), free_sizes)
            content, run = _FORMATS[path.suffix](program, metadata)
        pairs, start = list(checking.trials(run, module, plain(X), free_axes(program))), 0
        for chunk in map(plain, chunks):
            rows = slice(start, start := start + len(leaves(chunk)[0]))
            pairs.append(checking.paired(run(chunk), [x[rows] for x in wanted.values()]))
        if how := checking.difference(pairs):
            raise _DiffersError(how)
        return content

    use_symbolic_len(module)
    try:
        with _TRACER, quietly():
            try:
                content = checked(free_sizes="encoding" not in metadata)
            except Exception:
                content = checked(free_sizes=False)
    except Exception as error:
        raise ValueError(f"Cannot export {path.name}: {_cause(error, module, X)}") from error
    with replacing(path) as file:
        file.write(content)


def _cause(error: BaseException, module: nn.Module, X: Any) -> str:
    if isinstance(error, _DiffersError):
        first, second = (leaves(checking.results(module, X)) for _ in range(2))
        if checking.difference([(first, second)]):
            why = "The module is random in eval mode: draw noise only if `self.training`."
        elif any(getattr(layer, "use_nested_tensor", False) for layer in module.modules()):
            why = "Give nn.TransformerEncoder enable_nested_tensor=False, or it zeroes the padding."
        else:
            why = "Look for an overridden method, a random dataset, or a branch on a size."
        return f"the file's results differ from the estimator's {error}. {why}"
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in module.modules()):
        return "torch's exporters take no TorchScript. Give the net the module's Python form."
    frames = traceback.extract_tb(error.__traceback__)
    held = (
        x for frame, _ in traceback.walk_tb(error.__traceback__) for x in frame.f_locals.values()
    )
    text = f"{type(error).__name__}: {error} {[type(x).__name__ for x in held]}"
    known = (cause for sign, cause in _CAUSES.items() if re.search(sign, text))
    own = [x for x in frames if x.name == "forward" and not x.filename.startswith(_LIBRARIES)]
    where = "".join(f"\n{x.filename}, line {x.lineno}: {x.line}" for x in own[-1:])
    while error.__cause__:
        error = error.__cause__
    detail = f"{type(error).__name__}: {error}".splitlines()[0][:300]
    return f"{next(known, 'torch cannot trace the module')}.{where}\n{detail}"
