"""A first look at the module's output, before it trains or predicts."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from netwrap._data.batch import Batch
from netwrap._data.inputs import Inputs, Stream
from netwrap._data.source import Source
from netwrap._model.inference import call
from netwrap._model.trials import ignoring_faults, under_stress, undisturbed
from netwrap._modules.mlp import MLP
from netwrap._tasks.general import Task
from netwrap._tasks.heads import Heads
from netwrap._tasks.loss import Loss, main_output
from netwrap._tasks.shapes import with_row_axis
from netwrap._utils.nested import map_leaves, map_tensors

_PROBE_ROWS = 8
_ROW_WISE = (nn.Linear, nn.Dropout, nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid)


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


def is_plain_mlp(module: nn.Module) -> bool:
    """Tell whether `module` is known to treat each row alone, and to return logits."""
    is_mlp = type(module) is MLP and len(module) > 0 and type([*module][-1]) is nn.Linear
    return is_mlp and all(type(layer) in _ROW_WISE for layer in module.children())


def inspect(
    module: nn.Module, batch: Batch, task: Task, loss: Loss, device: torch.device
) -> tuple[Any, int | None]:
    """Show the task an output. Return it, and the bytes of its activations if they can be seen."""
    X = task.module_input(batch)
    with torch.enable_grad(), _ActivationMeter() as meter:
        output = _with_rows(call(module, X), batch.n_rows)

    def trials(main: Callable[[Any], torch.Tensor], training: bool) -> Iterator[torch.Tensor]:
        if is_plain_mlp(module):
            return
        first = main(output)
        if training:
            with _in_training(module), torch.enable_grad():
                first = main(_with_rows(call(module, X), batch.n_rows))
        if not first.isnan().any():
            yield first
        others = under_stress(module, X, main)
        while True:
            with _in_training(module) if training else contextlib.nullcontext():
                values = next(others, None)
            if values is None:
                return
            yield _with_rows(values, batch.n_rows)

    def show(task: Task, part: Callable[[Any], Any], y: Any, loss: Loss) -> None:
        own_trials = functools.partial(trials, lambda whole: task.main_output(part(whole)))
        task.inspect_axes(part(output), y, _resized_shapes(module, X))
        task.inspect_output(part(output), y, loss, own_trials)

    is_known = is_plain_mlp(module) and loss.kind
    parts = [part for part in (module, loss.criterion) if isinstance(part, nn.Module)]
    with contextlib.nullcontext() if is_known else undisturbed(parts, device):
        if isinstance(task, Heads):
            task.inspect_heads(show, output, batch.y, loss)
        else:
            show(task, lambda whole: whole, batch.y, loss)
    is_hidden = any(isinstance(part, torch.jit.ScriptModule) for part in module.modules())
    return output, None if is_hidden else meter.total


def _resized_shapes(module: nn.Module, X: Any) -> Iterator[torch.Size]:
    """Yield the output's shapes for inputs of twice the length, which leaves the classes alone."""
    for axis in (1, -1, -2):
        shape = None
        with ignoring_faults(), torch.no_grad():
            longer = map_tensors(lambda x: torch.cat([x, x], axis) if x.ndim > 1 else x, X)  # noqa: B023
            shape = main_output(call(module, longer)).shape
        yield from [shape] if shape else ()


@contextlib.contextmanager
def _in_training(module: nn.Module) -> Iterator[None]:
    # Only layers without statistics, which need more than a row or two.
    layers = [m for m in module.modules() if not m.training and not list(m.buffers(recurse=False))]
    for layer in layers:
        layer.training = True
    try:
        yield
    finally:
        for layer in layers:
            layer.training = False


def _with_rows(output: Any, n_rows: int) -> Any:
    return map_leaves(with_row_axis, output) if n_rows == 1 else output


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
