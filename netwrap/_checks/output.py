"""Checks of what a module's output means. Each returns the cause and a remedy, or `None`."""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional as F

from netwrap._checks.dry_run import DryRun, Head
from netwrap._model.model import Model
from netwrap._tasks.classification import Classification
from netwrap._tasks.probabilities import traits_of

_FAR = 50.0  # an output that gets this far has no limit that matters
_FEWEST_HITS = 3  # trials in which an output must stop at the same value, for that to be a limit
_SURE_LOSS = 0.3  # a cross-entropy that an untrained module does not have
_WRONG_LOSS = 0.6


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
    return Limits(_floor(torch.stack(lows)), -_floor(-torch.stack(highs)))


def _floor(lows: torch.Tensor) -> float:
    """Return the least of a matrix of trials by rows, if several trials and rows share it."""
    least = lows.min()
    hits = torch.isclose(lows, least, rtol=1e-6, atol=1e-6)
    in_many_trials = hits.any(1).sum() >= _FEWEST_HITS
    in_many_rows = hits.any(0).sum() >= min(2, lows.shape[1])
    return float(least) if in_many_trials and in_many_rows else -math.inf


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
    if (found := _open_classifier(run)) is None:
        return None
    task, head = found
    # A constant 0, as behind a gate that opens in training, is no sigmoid's.
    is_shut = not task.all_columns(head.output).any()
    if head.traits.bounded and not (head.traits.are_probabilities or is_shut):
        return (
            "The module's outputs stay within [0, 1], but do not move as a sigmoid's do, so they "
            "may be probabilities or logits. Set `output` to say which they are."
        )
    if head.traits.are_probabilities and run.trains:
        in_training = map(task.all_columns, itertools.islice(head.trials(True), 2))
        if not traits_of(in_training).bounded:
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
    """A logit of its own for each label, which can never change its sign."""
    if (found := _open_classifier(run)) is None:
        return None
    task, head = found
    if task.output != "logits" or not (task.is_independent or task.n_columns == 1):
        return None
    tiny = torch.finfo(torch.float32).eps
    limits = limits_of(map(task.all_columns, head.trials(False)), -tiny, tiny)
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
    knows_given = F.cross_entropy(logits, column_of[y]) < _SURE_LOSS
    return problem if knows_given and F.cross_entropy(logits, y) > _WRONG_LOSS else None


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


def _open_classifier(run: DryRun) -> tuple[Classification, Head] | None:
    """Return a classifier's task and head, unless the user has said what the output is."""
    task = run.model.task
    if not isinstance(task, Classification) or run.model.config.params["output"] != "auto":
        return None
    return task, run.heads[0]
