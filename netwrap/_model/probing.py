"""A first look at the module's output, before it trains or predicts."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from netwrap._data.batch import Batch
from netwrap._data.inputs import Inputs, Stream
from netwrap._data.source import Source
from netwrap._model.inference import call
from netwrap._tasks.general import Task
from netwrap._tasks.loss import Loss

_PROBE_ROWS = 8


def first_rows(inputs: Inputs, size: int | None, scanned: bool = False) -> Batch:
    """Read a few rows, with a dataset's raw targets."""
    if not isinstance(inputs, Stream):
        return inputs.take(np.arange(min(len(inputs), size or _PROBE_ROWS, _PROBE_ROWS)))
    first = inputs.peek(size)
    if first is None and scanned:
        raise ValueError(
            "The stream can be read only once, and a pass for its targets has used it up. Avoid "
            "that pass: name a classifier's labels in `classes`, or set scale_target=False."
        )
    if first is None:
        raise ValueError("X has no rows: the stream is empty.")
    return first


def first_batch(source: Source, size: int | None, first: Batch | None) -> Batch:
    """Return the `first_rows` as a step gets them."""
    first = first or first_rows(source.inputs, size)
    if isinstance(source.inputs, Stream):
        return source.encode(first)
    return source.take(np.arange(first.n_rows))


def inspect(module: nn.Module, batch: Batch, task: Task, loss: Loss) -> tuple[Any, int | None]:
    """Show the task an output. Return it, and the bytes of its activations if they can be seen."""

    def in_training() -> Any:
        # Only layers without statistics, which a training pass would change.
        with _set([m for m in module.modules() if not list(m.buffers(recurse=False))], "training"):
            return call(module, task.module_input(batch))

    # What made the output shows only in its autograd graph.
    floats = [p for p in module.parameters() if p.is_floating_point()]
    frozen = [] if any(p.requires_grad for p in floats) else floats
    with torch.enable_grad(), _set(frozen, "requires_grad"):
        with _ActivationMeter() as meter:
            output = call(module, task.module_input(batch))
        task.inspect_output(output, loss, in_training)
    is_hidden = any(isinstance(part, torch.jit.ScriptModule) for part in module.modules())
    return output, None if is_hidden else meter.total


@contextlib.contextmanager
def _set(objects: Sequence[object], flag: str) -> Iterator[None]:
    """Turn on a flag that is off, for a while."""
    for each in objects:
        setattr(each, flag, True)
    try:
        yield
    finally:
        for each in objects:
            setattr(each, flag, False)


class _ActivationMeter(TorchFunctionMode):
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
