"""Finding out whether a row's output and loss are the same in any chunk of rows."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from netwrap._checks.dry_run import DryRun, spread_rows
from netwrap._data.batch import Batch
from netwrap._model.inference import call, with_gradients_if_needed
from netwrap._model.means import as_output
from netwrap._model.trials import perturbed, weights_to_perturb
from netwrap._utils.nested import leaves, map_tensors

_FEWEST_ROWS = 4  # of which the middle ones have a neighbour on both sides
_TOLERANCE = 1e-5
_FAINT = 1e-3  # the size up to which a weight counts as closing a gate
_SAMPLED_VALUES = 8  # of a weight, which tell whether it is faint


def compare_chunks(run: DryRun) -> tuple[bool, bool]:
    """Run the middle rows among the others and alone. Tell whether outputs, and losses, agree."""
    if run.is_plain_mlp and run.has_stock_loss:
        return True, True
    model = run.model
    rows = spread_rows(run.source, max(run.rows.n_rows, _FEWEST_ROWS))
    if len(rows) < 2:
        return False, False
    # A branch behind a gate that begins near 0 may mix rows once it trains.
    gates = [weight for weight in weights_to_perturb(run.module) if _is_faint(weight)]
    gates_open = perturbed(gates, [1.0] * len(gates), 0) if gates else contextlib.nullcontext()
    has_looked = len(rows) == run.rows.n_rows and not gates and model.task.kind != "generation"
    outputs_agree = False
    losses_agree = False
    with run.trial(), gates_open:
        batch = model.runtime.place(run.source.take(rows))
        X = model.task.module_input(batch)
        start = (len(rows) + 2) // 4
        middle = slice(start, max(len(rows) - start, start + 1))
        alone = with_gradients_if_needed(call, run.module, _rows_of(X, middle))
        if has_looked and run.has_stock_loss:
            whole = run.output
        else:  # last, as a loss of one's own may read what the module has kept of its last call
            whole = with_gradients_if_needed(call, run.module, _rows_of(X, slice(None)))
        pairs = zip(leaves(whole), leaves(alone), strict=True)
        outputs_agree = all(len(a) == len(rows) and _close(a[middle], b) for a, b in pairs)
        if outputs_agree and run.has_stock_loss:
            losses_agree = True
        elif outputs_agree and run.steps:
            batch = Batch(X, batch.y, batch.weight, len(rows))
            losses_agree = _is_mean_over_rows(run.steps.get_loss, whole, batch)
    return outputs_agree, losses_agree


def _is_mean_over_rows(get_loss: Callable[[Any, Batch], Any], output: Any, batch: Batch) -> bool:
    """Tell whether the loss of a batch is the mean of the losses of two unequal parts."""
    cut = (batch.n_rows + 1) // 3
    losses = []
    shares = []
    for rows in (slice(None), slice(cut), slice(cut, None)):
        X, y, weight = _rows_of((batch.X, batch.y, batch.weight), rows)
        n_rows = len(range(batch.n_rows)[rows])
        result = get_loss(_rows_of(output, rows), Batch(X, y, weight, n_rows))
        losses.append(as_output(result)["loss"])
        shares.append(n_rows if weight is None else weight.sum())
    mean = (losses[1] * shares[1] + losses[2] * shares[2]) / shares[0]
    return bool(losses[0]) and _close(losses[0], mean)


def _is_faint(weight: torch.Tensor) -> bool:
    values = weight.detach().flatten()[-_SAMPLED_VALUES:].tolist()
    return bool(values) and max(map(abs, values)) < _FAINT


def _rows_of(data: Any, rows: slice) -> Any:
    return map_tensors(lambda x: x[rows].clone(), data)


def _close(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.shape != b.shape:
        return False
    return torch.equal(a, b) or bool((a - b).abs().max() <= _TOLERANCE * a.abs().max())
