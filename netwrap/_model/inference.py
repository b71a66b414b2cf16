"""Running a module over rows, a chunk at a time."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from netwrap._data.batches import in_order
from netwrap._data.graphs import call_on_graph, is_graph
from netwrap._data.inputs import Arrays, Inputs, Stream
from netwrap._data.padding import Padding, row_shapes
from netwrap._data.source import Source
from netwrap._model.dropout import IN_PREDICTION
from netwrap._model.modes import EvalMode, ModeLock
from netwrap._model.runtime import Runtime
from netwrap._tasks.shapes import with_row_axis
from netwrap._utils.nested import PerRow, map_leaves, map_tensors, to_device


def call(module: Callable[..., Any], X: Any) -> Any:
    """Pass a dict as keyword arguments, a tuple as positional ones, and all else as it is."""
    if isinstance(X, (torch.Tensor, PackedSequence)):
        return module(X)
    if isinstance(X, PerRow):
        return module(copy.copy(X))  # it may assign to the entries, and run again on these rows
    if is_graph(X):
        return call_on_graph(module, X)
    if isinstance(X, Mapping):
        return module(**X)
    return module(*X) if isinstance(X, list | tuple) else module(X)


def with_gradients_if_needed(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function`; if that fails, again with gradients, as it may differentiate by an input."""
    try:
        return function(*args)
    except RuntimeError:
        if torch.is_grad_enabled():
            raise
    with torch.enable_grad():
        return map_tensors(torch.Tensor.detach, function(*args))


class Outputs(NamedTuple):
    """What a module returns for each chunk, on the CPU, with the chunk's row count."""

    chunks: Iterable[tuple[Any, int]]
    total: int | None  # of the rows, if known
    lengths: Callable[[], list[int] | None] | None = None  # of rows whose padding is cut off
    listed: bool = False  # whether a list is the module's entry for each row
    padding: Padding | None = None  # where the chunks' inputs may differ in shape

    def join(self, convert: Callable[[Any], Any] | None = None) -> Any:
        """Convert each chunk's output, and join them row-wise; uneven rows in a list."""
        lengths = self.lengths() if convert and self.lengths else None
        chunks = ((self._converted(*chunk, convert), chunk[1]) for chunk in self.chunks)
        if lengths is not None:
            rows = zip((row for chunk, _ in chunks for row in chunk), lengths, strict=True)
            return [row[:length].copy() for row, length in rows]
        first = next(chunks, None)
        chunks = itertools.chain([first] if first else [], chunks)  # type: ignore[assignment]
        if self.listed and first and isinstance(first[0], list) and len(first[0]) == first[1]:
            return [row for chunk, _ in chunks for row in chunk]
        return _stack(chunks, self.total, self.padding)

    def _converted(self, output: Any, n_rows: int, convert: Callable[[Any], Any] | None) -> Any:
        if n_rows == 1 and not (self.listed and isinstance(output, list)):
            output = map_leaves(with_row_axis, output)
        return convert(output) if convert else output


def outputs(
    module: nn.Module,
    data: Inputs | Source,
    size: int | None,
    runtime: Runtime,
    lock: ModeLock,
    params: Mapping[str, Any] = MappingProxyType({}),
) -> Outputs:
    """Run `module` over `data` as the chunks are asked for. `params` are the estimator's."""
    padding = None if isinstance(data, Arrays) and not data.collate else Padding(data)

    def run() -> Iterator[tuple[Any, int]]:
        for X, n_rows in _chunks(data, size, runtime):
            if padding:
                padding.current = X
            try:
                with EvalMode((module,), lock), torch.set_grad_enabled(False), runtime.autocast():
                    # The usual case is spelled out, as a single row's time is mostly such calls.
                    if IN_PREDICTION.needs_switch.get(module) is False:
                        output = with_gradients_if_needed(call, module, X)
                    else:
                        forward = functools.partial(with_gradients_if_needed, call, module)
                        output = IN_PREDICTION.run(module, forward, X, runtime.device, params)
            except RuntimeError as error:
                if runtime.device.type != "cpu":
                    error.add_note(f"The module ran on {runtime.device}. Try device='cpu'.")
                raise
            yield (output if runtime.device.type == "cpu" else to_device(output, "cpu")), n_rows

    if isinstance(data, Source):
        return Outputs(run(), len(data.rows()), padding=padding)
    return Outputs(run(), None if isinstance(data, Stream) else len(data), padding=padding)


def _chunks(data: Inputs | Source, size: int | None, runtime: Runtime) -> Iterator[tuple[Any, int]]:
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


def _stack(chunks: Iterable[tuple[Any, int]], total: int | None, padding: Padding | None) -> Any:
    """Join nested arrays or tensors row-wise, without keeping the chunks while they are alike."""
    whole: Any = None
    room = 0
    start = 0
    uneven: list[Any] = []  # the chunks from the first one on whose rows have another shape
    for chunk, n_rows in chunks:
        if not (type(chunk) is np.ndarray and chunk.shape[:1] == (n_rows,)):
            chunk = map_leaves(functools.partial(_one_per_row, n_rows=n_rows), chunk)
        if n_rows == total:
            return chunk
        if padding:
            padding.note()
            if uneven or (padding.varies and row_shapes(chunk) != row_shapes(whole)):
                uneven.append(map_leaves(functools.partial(_resized, n_rows, n_rows), chunk))
                continue
        if start + n_rows > room:  # doubles, where the total is unknown
            room = max(total or 2 * room, start + n_rows)
            whole = map_leaves(functools.partial(_resized, room, start), whole if start else chunk)
        map_leaves(functools.partial(_fill, start=start), whole, chunk)
        start += n_rows
    if not start:
        raise ValueError("X has no rows to predict.")
    if start < room:
        whole = map_leaves(functools.partial(_resized, start, start), whole)
    return padding.join([whole, *uneven]) if padding and uneven else whole


def _one_per_row(leaf: Any, n_rows: int) -> Any:
    if leaf is None or hasattr(leaf, "get_seq_length"):  # a language model's cache has no rows
        return None
    shape = getattr(leaf, "shape", None)
    if not shape or shape[0] != n_rows:
        got = f"a {type(leaf).__name__}" if shape is None else f"shape {tuple(shape)}"
        raise ValueError(
            f"For {n_rows} rows the module returned {got}: outputs need one entry per row on "
            "their first axis. forward_iter yields any output as it is."
        )
    return leaf


def _resized(room: int, filled: int, leaf: Any) -> Any:
    if leaf is None:
        return None
    shape = (room, *leaf.shape[1:])
    resized = np.empty(shape, leaf.dtype) if isinstance(leaf, np.ndarray) else leaf.new_empty(shape)
    resized[:filled] = leaf[:filled]
    return resized


def _fill(whole: Any, leaf: Any, start: int) -> Any:
    if leaf is not None:
        if leaf.shape[1:] != whole.shape[1:]:
            raise ValueError(
                f"The module returned rows of shape {tuple(whole.shape[1:])} and then of shape "
                f"{tuple(leaf.shape[1:])}, which cannot be joined. Use forward_iter."
            )
        whole[start : start + len(leaf)] = leaf
    return whole
