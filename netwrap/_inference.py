"""Running a module over rows, a chunk at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from netwrap._data.batches import in_order
from netwrap._data.inputs import Arrays, Stream
from netwrap._data.source import Source
from netwrap._nested import leaves, map_leaves, to_device
from netwrap._training.runtime import Runtime


def call(module: Callable[..., Any], X: Any) -> Any:
    """Pass a dict as keyword arguments, a tuple as positional ones, and all else as it is."""
    if isinstance(X, torch.Tensor | PackedSequence):
        return module(X)
    if isinstance(X, Mapping):
        return module(**X)
    return module(*X) if isinstance(X, list | tuple) else module(X)


def count_rows(data: Any) -> int | None:
    """Count the rows of wrapped inputs or of a source, if that is known."""
    if isinstance(data, Source):
        return len(data.rows())
    return None if isinstance(data, Stream) else len(data)


def outputs(
    module: Callable[..., Any], data: Any, size: int | None, runtime: Runtime
) -> Iterator[tuple[Any, int]]:
    """Yield each chunk's output, on the CPU, with its row count."""
    for X, n_rows in _chunks(data, size, runtime):
        with torch.no_grad(), runtime.autocast():
            output = call(module, X)
        yield (output if runtime.device.type == "cpu" else to_device(output, "cpu")), n_rows


def _chunks(data: Any, size: int | None, runtime: Runtime) -> Iterator[tuple[Any, int]]:
    if isinstance(data, Arrays):
        step = size or data.n_rows
        for start in range(0, data.n_rows, step):
            stop = min(start + step, data.n_rows)
            yield runtime.place_inputs(data.inputs(slice(start, stop))), stop - start
    else:
        for batch in in_order(
            data if isinstance(data, Source) else Source(data), size, runtime.place
        ):
            yield batch.X, batch.n_rows


def stack(chunks: Iterable[tuple[Any, int]], total: int | None) -> Any:
    """Join nested arrays or tensors row-wise; knowing `total`, without holding them twice."""
    parts, whole, start = [], None, 0
    for chunk, n_rows in chunks:
        chunk = map_leaves(lambda leaf, n=n_rows: _one_per_row(leaf, n), chunk)
        if n_rows == total:
            return chunk
        if total is None:
            parts.append(chunk)
            continue
        whole = map_leaves(lambda x: _allocate(x, total), chunk) if whole is None else whole
        map_leaves(lambda into, x, at=start: _fill(into, x, at), whole, chunk)
        start += n_rows
    if parts:
        return stack(((part, len(leaves(part)[0])) for part in parts), _total(parts))
    if whole is None:
        raise ValueError("X has no rows to predict.")
    return whole


def _total(parts: list[Any]) -> int:
    return sum(len(leaves(part)[0]) for part in parts)


def _one_per_row(leaf: Any, n_rows: int) -> Any:
    if leaf is None:
        return None
    shape = getattr(leaf, "shape", None)
    if shape == () and n_rows == 1:  # `squeeze()` has dropped the row axis
        return leaf.reshape(1)
    if not shape or shape[0] != n_rows:
        got = f"a {type(leaf).__name__}" if shape is None else f"shape {tuple(shape)}"
        raise ValueError(
            f"For {n_rows} rows the module returned {got}: outputs need one entry per row on "
            "their first axis. forward_iter yields any output as it is."
        )
    return leaf


def _allocate(leaf: Any, total: int) -> Any:
    if isinstance(leaf, np.ndarray):
        return np.empty((total, *leaf.shape[1:]), leaf.dtype)
    return None if leaf is None else leaf.new_empty((total, *leaf.shape[1:]))


def _fill(whole: Any, leaf: Any, start: int) -> Any:
    if leaf is not None:
        if leaf.shape[1:] != whole.shape[1:]:
            raise ValueError(
                f"The module returned rows of shape {tuple(whole.shape[1:])} and then of shape "
                f"{tuple(leaf.shape[1:])}, which cannot be joined. Use forward_iter."
            )
        whole[start : start + len(leaf)] = leaf
    return whole


class ActivationMeter(TorchFunctionMode):
    """Adds up the bytes of the tensors that torch functions return inside it."""

    def __init__(self) -> None:
        super().__init__()
        self.total = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for leaf in result if isinstance(result, tuple) else (result,):
            if type(leaf) is torch.Tensor:
                self.total += leaf.numel() * leaf.element_size()
        return result
