"""Finding out whether a row's output and loss are the same in any chunk of rows."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from netwrap._data.batch import Batch
from netwrap._data.source import Source
from netwrap._model.inference import call, with_gradients_if_needed
from netwrap._model.means import as_output
from netwrap._model.runtime import Runtime
from netwrap._model.trials import float_parameters, ignoring_faults, shaken
from netwrap._tasks.general import Task
from netwrap._utils.nested import leaves, map_tensors

_ROWS, _CUT = 8, 3
_TOLERANCE = 1e-5


def compare_chunks(
    module: torch.nn.Module,
    source: Source,
    task: Task,
    runtime: Runtime,
    get_loss: Callable[[Any, Batch], Any] | None,
) -> tuple[bool, bool]:
    """Run a few rows together and in two parts. Tell whether outputs, and losses, agree."""
    n_rows = min(source.n_all(), _ROWS)
    outputs_agree = losses_agree = False
    cut = min(_CUT, n_rows // 2)
    if not cut:
        return False, False
    with ignoring_faults(), torch.no_grad(), _gates_open(module):
        whole = runtime.place(source.take(np.arange(n_rows) * (source.n_all() // n_rows)))
        whole = Batch(task.module_input(whole), whole.y, whole.weight, n_rows)
        batches = [_part(whole, 0, n_rows), _part(whole, 0, cut), _part(whole, cut, n_rows)]
        outputs = [with_gradients_if_needed(call, module, batch.X) for batch in batches]
        fields = zip(*map(leaves, outputs), strict=True)
        outputs_agree = all(_close(both, torch.cat(parts)) for both, *parts in fields)
        if outputs_agree and get_loss is not None:
            both, *parts = (
                as_output(get_loss(*each))["loss"] for each in zip(outputs, batches, strict=True)
            )
            shares = [b.n_rows if b.weight is None else b.weight.sum() for b in batches]
            mean = (parts[0] * shares[1] + parts[1] * shares[2]) / shares[0]
            losses_agree = bool(both) and _close(both, mean)
    return outputs_agree, losses_agree


def _gates_open(module: torch.nn.Module) -> contextlib.AbstractContextManager[None]:
    """Move the weights that begin near 0, behind which a branch may mix rows once it trains."""
    weights = [p for p in float_parameters(module) if p.numel()]
    faint = [p for p in weights if max(map(abs, p.detach().flatten()[-8:].tolist())) < 1e-3]
    return shaken(faint, 1.0, np.random.default_rng(0)) if faint else contextlib.nullcontext()


def _part(batch: Batch, start: int, stop: int) -> Batch:
    X, y, weight = (
        map_tensors(lambda x: x[start:stop].clone(), each)
        for each in (batch.X, batch.y, batch.weight)
    )
    return Batch(X, y, weight, stop - start)


def _close(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.shape != b.shape:
        return False
    return torch.equal(a, b) or bool((a - b).abs().max() <= _TOLERANCE * a.abs().max())
