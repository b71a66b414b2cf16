"""Checks of the user's module. Each returns the cause and a remedy, or `None`."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, WeightedRandomSampler

from netwrap._checks.dry_run import DryRun, watching_sequences
from netwrap._data.inputs import Stream


def unregistered_weights(run: DryRun) -> str | None:
    """Weights that get a gradient, but that no optimizer has."""
    weights = run.training_pass.unregistered
    if not weights:
        return None
    shape = max(tuple(weight.shape) for weight in weights)
    return (
        f"The output depends on weights of shape {shape} that are not among the module's "
        "parameters(), so they would never be trained. Make layers in __init__, and hold them in "
        "an nn.ModuleList or nn.ModuleDict, not in a list or dict. If they are to stay as they "
        "are, call their requires_grad_(False)."
    )


def no_gradient(run: DryRun) -> str | None:
    """Weights that compute the output, but that a reentrant checkpoint hides from autograd."""
    cut_off = set(run.training_pass.cut_off)
    modules = run.model.modules.values()
    names = [name for each in modules for name, p in each.named_parameters() if p in cut_off]
    if not names:
        return None
    return (
        f"The parameter {names[0]!r} would never get a gradient: it is used inside a reentrant "
        "checkpoint, or another autograd.Function, none of whose inputs requires one. Pass "
        "use_reentrant=False to checkpoint; for a transformers model, call "
        "gradient_checkpointing_enable({'use_reentrant': False})."
    )


def batch_first(run: DryRun) -> str | None:
    """A recurrent or attention layer that takes shuffled rows for the steps of a sequence."""
    n_rows = run.rows.n_rows
    suspects = _over_rows(run.sequence_shapes, n_rows)
    if not suspects or n_rows < 2 or not _are_shuffled(run):
        return None
    # A sequence may be as long as the batch by chance. Then it stays so for fewer rows.
    shapes: dict[nn.Module, torch.Size] = {}
    with run.trial(), watching_sequences(run.module, shapes):
        source = run.source
        if isinstance(source.inputs, Stream):
            loader = source.inputs.original
            items = [loader.dataset[row] for row in range(n_rows - 1)]
            fewer = source.inputs.reader.unpack(loader.collate_fn(items))
        else:
            fewer = source.take(np.arange(n_rows - 1))
        run.forward(run.model.runtime.place(fewer))
    suspects &= _over_rows(shapes, n_rows - 1)
    # Attention between rows is meant where other attention runs within each row.
    if any(isinstance(layer, nn.MultiheadAttention) for layer in shapes.keys() - suspects):
        suspects = {layer for layer in suspects if isinstance(layer, nn.RNNBase)}
    names = [name for name, layer in run.module.named_modules() if layer in suspects]
    if not names:
        return None
    return (
        f"The layer {names[0]!r} takes the rows of a batch for the steps of one sequence, so each "
        "prediction depends on the rows around it. Give it batch_first=True and an input of shape "
        "(rows, time, features). If the rows are one sequence, set shuffle=False."
    )


def _over_rows(shapes: dict[nn.Module, torch.Size], n_rows: int) -> set[nn.Module]:
    """Select the layers whose sequences have one step for each row."""
    found = set()
    for layer, shape in shapes.items():
        is_batched = len(shape) == 3
        time_axis = 1 if is_batched and layer.batch_first else 0
        # Attention over one vector a row, as in a set transformer, can only be between rows.
        is_one_set = not is_batched or shape[1 - time_axis] == 1
        is_meant = isinstance(layer, nn.MultiheadAttention) and (is_one_set or layer.batch_first)
        if shape[time_axis] == n_rows and not is_meant:
            found.add(layer)
    return found


def _are_shuffled(run: DryRun) -> bool:
    """Tell whether the rows of a batch are drawn at random, so that they form no sequence."""
    given = run.source.inputs.original
    if isinstance(given, DataLoader):
        is_random = isinstance(given.sampler, RandomSampler | WeightedRandomSampler)
        return is_random and given.batch_sampler is not None
    return run.model.config.shuffle and not isinstance(run.source.inputs, Stream)
