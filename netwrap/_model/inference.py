"""Running a module over rows, a chunk at a time, and joining its outputs."""

import copy
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from netwrap._data.batch import Batch
from netwrap._data.batches import in_order
from netwrap._data.graphs import call_on_graph, is_graph
from netwrap._data.inputs import Arrays, Inputs, Stream
from netwrap._data.padding import JOINED, PADDED, Padding, row_shapes
from netwrap._data.source import Source
from netwrap._model.modes import IN_PREDICTION, EvalMode, ModeLock
from netwrap._model.runtime import Runtime
from netwrap._tasks.outputs import with_row_axis
from netwrap._utils.errors import did_you_mean
from netwrap._utils.nested import PerRow, concatenate, map_leaves, map_tensors, to_device
from netwrap._utils.types import Nested, Params

_FIRST_ROWS = 8  # enough to size a module and to show what it does, and cheap to run often

Chunk = tuple[Nested, int]  # a module's input or output for some rows, and their number
_Rows = np.ndarray | torch.Tensor  # a leaf of an output, with the rows on its first axis


def call(module: Callable[..., Nested], X: Nested) -> Nested:
    """Pass a dict as keyword arguments, a tuple as positional ones, and all else as it is."""
    if isinstance(X, (torch.Tensor, PackedSequence)):  # first, for speed: every step comes here
        return module(X)
    if isinstance(X, PerRow):
        return module(copy.copy(X))  # it may assign to the entries, and run again on these rows
    if is_graph(X):
        return call_on_graph(module, X)
    if isinstance(X, Mapping):
        return module(**X)
    if isinstance(X, list | tuple):
        return module(*X)
    return module(X)


def with_gradients_if_needed(function: Callable[..., Nested], *args: object) -> Nested:
    """Call `function`; if that fails, again with gradients, as it may differentiate by an input."""
    try:
        return function(*args)
    except RuntimeError:
        if torch.is_grad_enabled():
            raise
    with torch.enable_grad():
        return map_tensors(torch.Tensor.detach, function(*args))


def is_cache(value: object) -> bool:
    """Tell whether `value` is a language model's cache, which has no rows."""
    return hasattr(value, "get_seq_length")


# The first rows, for a dry run


def first_rows(inputs: Inputs, size: int | None, scanned: bool = False) -> Batch:
    """Read a few rows, with a dataset's raw targets. `scanned` says that a pass came before."""
    if not isinstance(inputs, Stream):
        n_rows = min(len(inputs), _FIRST_ROWS)
        if size:
            n_rows = min(n_rows, size)
        return inputs.take(np.arange(n_rows))
    first = inputs.peek(size)
    if first is not None:
        return first
    if scanned:
        raise ValueError(
            "The stream can be read only once, and a pass for its targets has used it up. Avoid "
            "that pass: name a classifier's labels in `classes`, or set scale_target=False."
        )
    raise ValueError("X has no rows: the stream is empty.")


def first_batch(source: Source, size: int | None, first: Batch | None) -> Batch:
    """Return the `first_rows` as a step gets them. `first` holds them, if they were read before."""
    if first is None:
        first = first_rows(source.inputs, size)
    if isinstance(source.inputs, Stream):
        return source.encode(first)
    return source.take(np.arange(first.n_rows))


# All rows


class Outputs(NamedTuple):
    """What a module returns for each chunk, on the CPU, with the chunk's row count."""

    chunks: Iterable[Chunk]
    total: int | None  # of the rows, if known
    lengths: Callable[[], list[int] | None] | None = None  # of rows whose padding is cut off
    listed: bool = False  # whether a list is the module's entry for each row
    layout: str = PADDED  # of an output whose rows have `lengths`
    padding: Padding | None = None  # where the chunks' inputs may differ in shape
    of_method: bool = False  # whether they are a `Method`'s, of which the fit has learned nothing

    def join(self, convert: Callable[[Nested], Nested] | None = None) -> Nested:
        """Convert each chunk's output, and join them row-wise; uneven rows in a list."""
        if self.of_method:
            return _join_any_lengths(self.chunks)
        keeps_padding = convert is None and self.layout == PADDED
        lengths = self.lengths() if self.lengths and not keeps_padding else None
        if lengths is not None:
            return self._ragged_rows(convert, lengths)

        chunks = self._converted(convert)
        first = next(chunks, None) if self.listed else None
        if first is not None:
            chunks = itertools.chain([first], chunks)
            first_output, n_rows = first
            if isinstance(first_output, list) and len(first_output) == n_rows:
                return [row for output, _ in chunks for row in output]
        return _stack(chunks, self.total, self.padding)

    def _ragged_rows(
        self, convert: Callable[[Nested], Nested] | None, lengths: list[int]
    ) -> Nested:
        chunks = self._converted(convert) if self.layout == PADDED else self.chunks
        rows: list[Nested] = []
        for output, n_rows in chunks:
            of_chunk = lengths[len(rows) : len(rows) + n_rows]
            if self.layout == PADDED:
                rows += [row[:n].copy() for row, n in zip(output, of_chunk, strict=True)]
                continue
            parts = output.split(of_chunk) if self.layout == JOINED else output
            rows += map(convert, parts) if convert else parts
        return rows

    def _converted(self, convert: Callable[[Nested], Nested] | None) -> Iterator[Chunk]:
        for output, n_rows in self.chunks:
            is_list_of_rows = self.listed and isinstance(output, list)
            if n_rows == 1 and not is_list_of_rows:  # a `squeeze()` may have dropped the row axis
                output = map_leaves(with_row_axis, output)
            if convert:
                output = convert(output)
            yield output, n_rows


def outputs(
    module: nn.Module,
    data: Inputs | Source,
    size: int | None,
    runtime: Runtime,
    lock: ModeLock,
    params: Params = MappingProxyType({}),
) -> Outputs:
    """Run `module` over `data` as the chunks are asked for. `params` are the estimator's."""
    has_one_shape = isinstance(data, Arrays) and not data.collate
    padding = None if has_one_shape else Padding(data)

    def run() -> Iterator[Chunk]:
        for X, n_rows in _input_chunks(data, size, runtime):
            if padding:
                padding.current = X
            # The contexts end before each `yield`, as the caller's code runs in between.
            try:
                with EvalMode((module,), lock), torch.set_grad_enabled(False), runtime.autocast():
                    # The usual case is spelled out for speed: one row's time is mostly such calls.
                    if IN_PREDICTION.needs_switch.get(module) is False:
                        output = with_gradients_if_needed(call, module, X)
                    else:
                        forward = functools.partial(with_gradients_if_needed, call, module)
                        output = IN_PREDICTION.run(module, forward, X, runtime.device, params)
            except RuntimeError as error:
                if runtime.device.type != "cpu":
                    error.add_note(f"The module ran on {runtime.device}. Try device='cpu'.")
                raise
            if runtime.device.type != "cpu":
                output = to_device(output, "cpu")
            yield output, n_rows

    total: int | None
    if isinstance(data, Source):
        total = len(data.rows())
    elif isinstance(data, Stream):
        total = None
    else:
        total = len(data)
    return Outputs(run(), total, padding=padding)


class Method(nn.Module):
    """Calls another method of a module than `forward`, with some fixed arguments."""

    def __init__(self, module: nn.Module, name: str, arguments: Params) -> None:
        super().__init__()
        self.module = module
        self.training = False
        self._name = name
        self._arguments = arguments
        try:
            is_callable = callable(operator.attrgetter(name)(module))
        except AttributeError:
            is_callable = False
        if not is_callable:
            hint = did_you_mean(name, dir(module))
            raise ValueError(f"{type(module).__name__} has no method {name!r}.{hint}")

    def forward(self, *args: Nested, **kwargs: Nested) -> Nested:
        is_forward = self._name == "forward"  # which a call of the module wraps in its hooks
        method = self.module if is_forward else operator.attrgetter(self._name)(self.module)
        if len(args) == 1 and is_graph(args[0]):
            return call_on_graph(method, args[0], self._arguments)
        return method(*args, **kwargs, **self._arguments)


def _join_any_lengths(chunks: Iterable[Chunk]) -> Nested:
    """Join the outputs of a `Method`: a list with an entry per row, or tensors of any lengths."""
    outputs, counts = zip(*chunks, strict=True)
    pairs = list(zip(outputs, counts, strict=True))
    if all(isinstance(output, list) and len(output) == n_rows for output, n_rows in pairs):
        # Two outputs for two rows look the same, but then each has an entry per row.
        are_outputs = [getattr(x, "shape", ())[:1] == (n,) for output, n in pairs for x in output]
        if not all(are_outputs) or max(counts) == 1:
            return [row for output in outputs for row in output]
    checked = [map_leaves(functools.partial(_one_per_row, n_rows=n), x) for x, n in pairs]
    joined = concatenate(checked, uneven=True)
    return list(joined) if isinstance(joined, PerRow) else joined


def _input_chunks(data: Inputs | Source, size: int | None, runtime: Runtime) -> Iterator[Chunk]:
    """Yield the module's input for `size` rows at a time, on the device."""
    if isinstance(data, Arrays):  # for speed these are sliced, without a `Source` and its batches
        step = size if size else data.n_rows
        for start in range(0, data.n_rows, step):
            stop = min(start + step, data.n_rows)
            yield runtime.place_inputs(data.inputs(slice(start, stop))), stop - start
        return
    source = data if isinstance(data, Source) else Source(data)
    for batch in in_order(source, size, runtime.place):
        yield batch.X, batch.n_rows


def _stack(chunks: Iterable[Chunk], total: int | None, padding: Padding | None) -> Nested:
    """Join nested arrays or tensors row-wise.

    Each chunk is copied into one buffer and dropped, so that the rows are not in memory twice.
    From the first chunk whose rows have another shape, they are kept for `padding` to join.
    """
    buffer: Nested = None
    capacity = 0  # the rows that the buffer has room for
    n_filled = 0
    uneven: list[Nested] = []
    for chunk, n_rows in chunks:
        # For speed, the usual output is checked without a walk, and a single chunk is not copied.
        if not (type(chunk) is np.ndarray and chunk.shape[:1] == (n_rows,)):
            chunk = map_leaves(functools.partial(_one_per_row, n_rows=n_rows), chunk)
        if n_rows == total:
            return chunk

        if padding:
            padding.note()
            if uneven or (padding.varies and row_shapes(chunk) != row_shapes(buffer)):
                uneven.append(_resized(chunk, n_rows, n_kept=n_rows))  # the module may reuse it
                continue
        if n_filled + n_rows > capacity:
            wanted = total if total else 2 * capacity  # doubling keeps the time linear
            capacity = max(wanted, n_filled + n_rows)
            buffer = _resized(buffer if n_filled else chunk, capacity, n_kept=n_filled)
        map_leaves(functools.partial(_fill, start=n_filled), buffer, chunk)
        n_filled += n_rows

    if not n_filled:
        raise ValueError("X has no rows to predict.")
    if n_filled < capacity:
        buffer = _resized(buffer, n_filled, n_kept=n_filled)
    if padding and uneven:
        return padding.join([buffer, *uneven])
    return buffer


def _one_per_row(leaf: object, n_rows: int) -> object:
    """Refuse an output that lacks an entry for each row."""
    if leaf is None:
        return None
    shape = getattr(leaf, "shape", None)
    if shape and shape[0] == n_rows:
        return leaf
    if is_cache(leaf):
        return None
    got = f"a {type(leaf).__name__}" if shape is None else f"shape {tuple(shape)}"
    raise ValueError(
        f"For {n_rows} rows the module returned {got}: outputs need one entry per row on "
        "their first axis. forward_iter yields any output as it is."
    )


def _resized(data: Nested, n_rows: int, n_kept: int) -> Nested:
    """Make arrays like those in `data` with `n_rows` rows, and copy the first `n_kept` over."""

    def resize(leaf: Nested) -> _Rows | None:
        if leaf is None:
            return None
        shape = (n_rows, *leaf.shape[1:])
        new = np.empty(shape, leaf.dtype) if isinstance(leaf, np.ndarray) else leaf.new_empty(shape)
        new[:n_kept] = leaf[:n_kept]
        return new

    return map_leaves(resize, data)


def _fill(buffer: Nested, leaf: _Rows | None, start: int) -> Nested:
    """Copy a chunk's rows into the buffer, from row `start` on."""
    if leaf is None:
        return buffer
    if leaf.shape[1:] != buffer.shape[1:]:
        raise ValueError(
            f"The module returned rows of shape {tuple(buffer.shape[1:])} and then of shape "
            f"{tuple(leaf.shape[1:])}, which cannot be joined. Use forward_iter."
        )
    buffer[start : start + len(leaf)] = leaf
    return buffer
