"""Checks of the user's module: its weights, its layers, and what its output means.

Each returns the cause and a remedy, or `None`.
"""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, RandomSampler, WeightedRandomSampler

from netwrap._checks.dry_run import DryRun, watching_sequences
from netwrap._data.batch import Batch
from netwrap._data.inputs import Stream
from netwrap._model.model import Model
from netwrap._tasks.classification import Classification
from netwrap._tasks.outputs import traits_of

_FAR = 50.0  # an output that gets this far has no limit that matters
_FEWEST_HITS = 3  # passes in which an output must stop at the same value, for that to be a limit
_SAME_VALUE = 1e-6  # the tolerance for that
_LOW_LOSS = 0.3  # a cross-entropy that an untrained module does not reach
_HIGH_LOSS = 0.6  # one that a module which knows the classes does not have


# Weights and layers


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
    names = []
    for module in run.model.modules.values():
        names += [name for name, weight in module.named_parameters() if weight in cut_off]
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
    suspects = _layers_over_rows(run.sequence_shapes, n_rows)
    if not suspects or n_rows < 2 or not _are_shuffled(run):
        return None
    # A sequence may be as long as the batch by chance. Then it stays so for fewer rows.
    shapes: dict[nn.Module, torch.Size] = {}
    with run.attempt(), watching_sequences(run.module, shapes):
        run.forward(run.model.runtime.place(_take_first(run, n_rows - 1)))
    suspects &= _layers_over_rows(shapes, n_rows - 1)
    # Attention between rows is meant where other attention runs within each row.
    within_rows = shapes.keys() - suspects
    if any(isinstance(layer, nn.MultiheadAttention) for layer in within_rows):
        suspects = {layer for layer in suspects if isinstance(layer, nn.RNNBase)}
    names = [name for name, layer in run.module.named_modules() if layer in suspects]
    if not names:
        return None
    return (
        f"The layer {names[0]!r} takes the rows of a batch for the steps of one sequence, so each "
        "prediction depends on the rows around it. Give it batch_first=True and an input of shape "
        "(rows, time, features). If the rows are one sequence, set shuffle=False."
    )


def _take_first(run: DryRun, n_rows: int) -> Batch:
    inputs = run.source.inputs
    if not isinstance(inputs, Stream):
        return run.source.take(np.arange(n_rows))
    loader = inputs.original  # one that shuffles, so its dataset has rows to index
    items = [loader.dataset[row] for row in range(n_rows)]
    return inputs.reader.unpack(loader.collate_fn(items))


def _layers_over_rows(shapes: dict[nn.Module, torch.Size], n_rows: int) -> set[nn.Module]:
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


# The output


def softmax_axis(run: DryRun) -> str | None:
    """A last softmax over the rows, over a single column, or over labels that are independent."""
    for head in run.heads:
        task = head.task
        if head.traits.misdirected:
            return (
                "The module ends in a softmax that does not run over the classes of each row. Give "
                "it their axis as `dim`, and one column per class."
            )
        if head.traits.normalized and isinstance(task, Classification) and task.is_independent:
            return (
                "The module ends in a softmax, which picks one class, but rows of y have several "
                "labels or none. Leave the softmax out."
            )
    return None


def output_kind(run: DryRun) -> str | None:
    """A classifier's output that is neither clearly logits nor always probabilities."""
    task = _classifier_with_auto_output(run)
    if task is None:
        return None
    head = run.heads[0]
    # A constant 0, as behind a gate that opens in training, is no sigmoid's.
    is_all_zero = not task.all_columns(head.output).any()
    if head.traits.bounded and not (head.traits.are_probabilities or is_all_zero):
        return (
            "The module's outputs stay within [0, 1], but do not move as a sigmoid's do, so they "
            "may be probabilities or logits. Set `output` to say which they are."
        )
    if head.traits.are_probabilities and run.trains:
        in_training = itertools.islice(head.perturbed_outputs(True), 2)  # as it is, and perturbed
        if not traits_of(map(task.all_columns, in_training)).bounded:
            return (
                "The module returns probabilities in eval mode but not in training mode. Leave out "
                "the final softmax or sigmoid: predict_proba applies it."
            )
    if task.output == "logits" and head.loss.kind == "elementwise":
        last = "a sigmoid" if task.multilabel or task.n_columns == 1 else "a softmax"
        return (
            "The criterion pulls the outputs towards 0 and 1, so they are not logits. End the "
            f"module in {last}, or use the default criterion."
        )
    return None


def one_sided_logit(run: DryRun) -> str | None:
    """A logit for each label, which can never change its sign."""
    task = _classifier_with_auto_output(run)
    if task is None or task.output != "logits":
        return None
    if not (task.is_independent or task.n_columns == 1):  # a softmax takes any offset
        return None
    tiny = torch.finfo(torch.float32).eps
    outputs = run.heads[0].perturbed_outputs(False)
    limits = limits_of(map(task.all_columns, outputs), -tiny, tiny)
    if limits.floor > -tiny:
        never = "negative, as after a ReLU or softplus, so no probability could fall below"
    elif limits.ceiling < tiny:
        never = "positive, as after a logsigmoid, so no probability could rise above"
    else:
        return None
    return (
        f"The module's output counts as a logit, but it is never {never} 0.5. Leave out that last "
        "function, or end the module in a sigmoid."
    )


def class_order(run: DryRun) -> str | None:
    """A trained module whose columns follow an unsorted `classes`."""
    problem = unsorted_classes(run.model)
    task = run.model.task
    if run.model.progress.step:  # it has been trained on the sorted order since
        return None
    if problem is None or type(task) is not Classification or not run.trains:
        return problem
    assert task.given_order is not None
    # An untrained module takes any order, so only one that knows the given order is refused.
    y = run.heads[0].y
    logits = task.logits(run.output)
    column_of = torch.as_tensor(np.argsort(task.given_order), device=y.device)
    fits_given_order = F.cross_entropy(logits, column_of[y]) < _LOW_LOSS
    fails_sorted_order = F.cross_entropy(logits, y) > _HIGH_LOSS
    return problem if fits_given_order and fails_sorted_order else None


def unsorted_classes(model: Model) -> str | None:
    """Say what is wrong with an unsorted `classes`, if the module may have been trained by it."""
    task = model.task
    if type(task) is not Classification or task.multilabel or task.given_order is None:
        return None
    if model.config.params["module"] is None or len(task.given_order) != len(task.classes):
        return None
    return (
        "`classes` is not sorted, but a module's columns stand for the sorted labels, "
        f"{task.classes[:10].tolist()}. If the module was trained in the order given, reorder its "
        "output, as by output[:, np.argsort(classes)]. Then pass sorted(classes)."
    )


def _classifier_with_auto_output(run: DryRun) -> Classification | None:
    """Return a classifier's task, unless the user has said what the output is."""
    task = run.model.task
    if isinstance(task, Classification) and run.model.config.params["output"] == "auto":
        return task
    return None


# The range of an output


class Limits(NamedTuple):
    """The values that an output cannot pass, whatever the weights are."""

    floor: float = -math.inf
    ceiling: float = math.inf


def limits_of(outputs: Iterable[torch.Tensor], low: float, high: float) -> Limits:
    """Find where outputs under other weights stop, unless they reach both `low` and `high`."""
    lows = []
    highs = []
    for values in outputs:
        rows = values.detach().float().reshape(len(values), -1)
        lows.append(rows.amin(1))
        highs.append(rows.amax(1))
        is_low_enough = torch.cat(lows).min() <= max(low, -_FAR)
        is_high_enough = torch.cat(highs).max() >= min(high, _FAR)
        if is_low_enough and is_high_enough:
            return Limits()
    if not lows:
        return Limits()
    floor = _floor(torch.stack(lows))
    ceiling = -_floor(-torch.stack(highs))
    return Limits(floor, ceiling)


def _floor(lows: torch.Tensor) -> float:
    """Return the least of a matrix of passes by rows, if several passes and rows share it."""
    least = lows.min()
    hits = torch.isclose(lows, least, rtol=_SAME_VALUE, atol=_SAME_VALUE)
    in_many_passes = hits.any(1).sum() >= _FEWEST_HITS
    in_many_rows = hits.any(0).sum() >= min(2, lows.shape[1])
    return float(least) if in_many_passes and in_many_rows else -math.inf
