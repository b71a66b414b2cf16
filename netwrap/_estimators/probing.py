"""A first look at the targets and at the module's output, before training."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from netwrap._data.batch import Batch
from netwrap._data.batches import cut
from netwrap._data.inputs import Arrays, Stream
from netwrap._data.source import Source, as_weights, check_aligned
from netwrap._estimators.own_loss import check_own_loss
from netwrap._model.inference import ActivationMeter, call
from netwrap._model.model import Model
from netwrap._tasks.general import Task

_PROBE_ROWS = 8


def learn_targets(
    net: Any, task: Task, inputs: Any, data: Any, weight: np.ndarray | None, is_new: bool
) -> tuple[Any, Any]:
    """Show the task the targets. Return the first rows, and all targets if they are known."""
    size, y, first = net.batch_size, data.y, None
    balanced = isinstance(getattr(net, "class_weight", None), str) and not data.partial
    if y is not None:
        y = task.read(y)
        check_aligned(inputs, y, weight)
    elif not isinstance(inputs, Arrays) and (balanced or (is_new and task.needs_all_targets)):
        y, own = _scan_targets(inputs, task, size, net.max_batches_per_epoch)
        weight = own if weight is None else weight if own is None else weight * own
    if is_new:
        first = _first_rows(inputs, size, scanned=y is not None)
        sample = y if y is not None or first.y is None else task.read(first.y)
        if sample is None and data.trains and net.__sklearn_tags__().target_tags.required:
            raise ValueError(
                f"{type(net).__name__} requires y to be passed, but the target y is None."
            )
        if y is None:
            task.learn_from_sample(sample)
        else:
            task.learn(y, weight)
    is_cut_short = isinstance(inputs, Stream) and net.max_batches_per_epoch
    if balanced and is_cut_short and len(np.unique(y)) < (task.out_features or 0):
        raise ValueError(
            "class_weight='balanced' counts the first epoch of this stream, which lacks a class. "
            "Pass a dict of weights."
        )
    task.weigh_classes(getattr(net, "class_weight", None), None if data.partial else y, weight)
    return first, y


def _first_rows(inputs: Any, size: int | None, scanned: bool = False) -> Batch:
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


def _scan_targets(inputs: Any, task: Task, size: int | None, limit: int | None) -> Any:
    """Read a dataset once for its targets and weights; a stream of no length, for one epoch."""
    batches: Iterator[Batch]
    if isinstance(inputs, Stream):
        endless = inputs.n_batches(size) is None
        batches = itertools.islice(inputs.scan(size), limit if endless else None)
    else:
        batches = map(inputs.take, cut(np.arange(len(inputs)), size or 128))
    labelled = itertools.takewhile(lambda batch: batch.y is not None, batches)
    parts: list[Any] = []
    for batch in labelled:
        parts.append((task.read(batch.y), as_weights(batch.weight, all_zero_ok=True)))
        # Few parts, as many small ones between the batches would fragment the heap.
        while len(parts) > 1 and len(parts[-1][0]) >= len(parts[-2][0]):
            parts[-2:] = [_joined(parts[-2:])]
    return _joined(parts) if parts else (None, None)


def _joined(parts: list[Any]) -> tuple[Any, ...]:
    fields = zip(*parts, strict=True)
    return tuple(None if field[0] is None else np.concatenate(field) for field in fields)


def probe(net: Any, model: Model, source: Source, first: Batch | None = None) -> None:
    """Run a few rows, to settle what the output means, its memory, and lazy modules."""
    first = first or _first_rows(source.inputs, net.batch_size)
    rows = np.arange(first.n_rows)
    batch = source.encode(first) if isinstance(source.inputs, Stream) else source.take(rows)
    batch, module = model.runtime.place(batch), net.module_

    def in_training() -> Any:
        # Only layers without statistics, which a training pass would change.
        with _set([m for m in module.modules() if not list(m.buffers(recurse=False))], "training"):
            return call(module, net._module_input(batch))

    # What made the output shows only in its autograd graph.
    floats = [p for p in module.parameters() if p.is_floating_point()]
    frozen = [] if any(p.requires_grad for p in floats) else floats
    with model.runtime.autocast(), torch.enable_grad(), _set(frozen, "requires_grad"):
        # An overridden step may call the module in its own way.
        if type(model.task) is not Task or not net._overrides("compute_loss", "train_step"):
            with ActivationMeter() as meter:
                output = call(module, net._module_input(batch))
            model.task.inspect_output(output, model.loss, in_training)
            if net._overrides("get_loss") or not (
                model.loss.kind or isinstance(output, torch.Tensor)
            ):
                check_own_loss(net, model.task, output, batch)
            if not any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
                input_bytes = (source.row_size or 0) * model.runtime.dtype.itemsize
                model.schema.activation_bytes = meter.total // batch.n_rows + input_bytes
        parameters = (p for part in model.modules.values() for p in part.parameters())
        if any(map(nn.parameter.is_lazy, parameters)):
            with torch.no_grad():
                net.valid_step(batch)


@contextlib.contextmanager
def _set(objects: list[Any], flag: str) -> Iterator[None]:
    """Turn on a flag that is off, for a while."""
    for each in objects:
        setattr(each, flag, True)
    try:
        yield
    finally:
        for each in objects:
            setattr(each, flag, False)
