"""Weighted means of several nets: of their outputs, or of their parameters."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from netwrap._data.batch import Batch
from netwrap._data.batches import Batching
from netwrap._data.source import Source
from netwrap._estimators.base import BaseNet
from netwrap._model import seeds
from netwrap._model.inference import call
from netwrap._model.model import Model
from netwrap._storage.fingerprint import fingerprint
from netwrap._utils.errors import warn
from netwrap._utils.nested import leaves, map_leaves, map_tensors
from netwrap._utils.workers import ALONE


def weighted_mean(outputs: Iterable[Any], weights: Sequence[float]) -> Any:
    """Average equally nested arrays or tensors, holding only two of them at a time."""
    mean, so_far = None, 0.0
    for output, weight in zip(outputs, weights, strict=True):
        so_far += weight
        if mean is None:
            mean = output
            continue
        shapes = [[getattr(x, "shape", None) for x in leaves(each)] for each in (mean, output)]
        if shapes[0] != shapes[1]:
            raise ValueError("The members give outputs of shapes {} and {}.".format(*shapes))
        mean = map_leaves(lambda a, b, share=weight / so_far: _blend(a, b, share), mean, output)
    return mean


def _blend(mean: Any, value: Any, share: float) -> Any:
    if mean is None or torch.as_tensor(mean == value).all():
        return mean
    if not _is_float(mean):
        raise ValueError(
            f"The module returns {getattr(mean, 'dtype', type(mean).__name__)} values that differ "
            "between members, and only floats can be averaged. Use estimators_ one by one."
        )
    return (1 - share) * mean + share * value


def _is_float(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_floating_point() or value.is_complex()
    return np.asarray(value).dtype.kind in "fc"


class _MeanModule(nn.Module):
    def __init__(self, parts: Iterable[nn.Module], weights: Sequence[float]) -> None:
        super().__init__()
        self.parts, self.weights = nn.ModuleList(parts), weights

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return weighted_mean((part(*args, **kwargs) for part in self.parts), self.weights)


class _Replay(nn.Module):
    """Hands out the outputs for a table, batch by batch."""

    def __init__(self, outputs: Any) -> None:
        super().__init__()
        self.outputs, self.done = outputs, 0

    def forward(self, numbers: torch.Tensor, categories: torch.Tensor) -> Any:
        start, self.done = self.done, self.done + len(numbers)
        return map_tensors(lambda x: x[start : self.done].to(numbers.device), self.outputs)


def with_mean_output(nets: Sequence[BaseNet], weights: Sequence[float], X: Any) -> Any:
    """Return a view of the first net that gives all nets' mean raw output, in one pass over `X`."""
    _check_same_targets(nets, "raw outputs")
    model = nets[0]._ready().view()
    model.components["module"] = (
        _Replay(weighted_mean((net.forward(X) for net in nets), weights))
        if model.schema.table  # which each net encodes in its own way
        else _MeanModule((net.module_ for net in nets), weights)
    ).eval()
    return nets[0]._on(model)


def with_mean_parameters(nets: Sequence[BaseNet], weights: Sequence[float], X: Any) -> Any:
    """Return a copy of the longest-trained net with the mean of all nets' parameters."""
    _check_same_targets(nets, "weights")
    if len({fingerprint(net._fitted().schema.table) for net in nets}) > 1:
        raise ValueError(
            "The checkpoints encode tables differently, so their weights cannot be averaged. Take "
            "one fit's checkpoints, or use predict."
        )
    if len({net._fitted().progress.seed for net in nets}) > 1:
        message = (
            "The checkpoints come from fits with different seeds, and weights can be averaged "
            "only if they grew from the same start."
        )
        if not isinstance(nets[0].module, nn.Module):
            raise ValueError(
                f"{message} Take one fit's checkpoints; or, if all began with the same pretrained "
                "weights, give the estimator a module instance."
            )
        warn(f"{message} Check the result's score.")
    result = copy.deepcopy(max(nets, key=lambda net: net._fitted().progress.step))
    for name, module in result._fitted().modules.items():
        states = [net._fitted().modules[name].state_dict() for net in nets]
        state = module.state_dict()
        for key, value in state.items():
            if isinstance(value, torch.Tensor) and _is_float(value):  # counters stay the newest
                state[key] = weighted_mean((each[key] for each in states), weights)
        module.load_state_dict(state)
    if X is not None:
        _measure_batch_norm(result._ready(), X)
    return result


def _check_same_targets(nets: Sequence[BaseNet], what: str) -> None:
    first, *others = (vars(net._fitted().task) for net in nets)
    for name, meaning in (
        ("classes", "classes"),
        ("output", "kinds of output"),
        ("mean", "target scales"),
        ("scale", "target scales"),
    ):
        if not all(np.array_equal(first.get(name, 0), other.get(name, 0)) for other in others):
            raise ValueError(
                f"The checkpoints have different {meaning}, so their {what} cannot be averaged. "
                "Take one fit's checkpoints, or use predict, which aligns them."
            )


class _OnBatches(nn.Module):
    """Lets torch's `update_bn` call a module on any kind of input."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.module, self.task = model.components["module"], model.task

    def forward(self, batch: Batch) -> Any:
        return call(self.module, self.task.module_input(batch))


def _measure_batch_norm(model: Model, X: Any) -> None:
    inputs, runtime, config = model.read(X), model.runtime, model.config
    # Shuffled, as in training: batches of sorted rows would understate the variance.
    batching = Batching(config.batch_size, True, config.max_batches_per_epoch, join_lone_row=True)
    with seeds.preserved_generators(runtime.device), runtime.autocast():
        rng = seeds.enter_stream(model.progress.seed, len(model.history) + 1, runtime.device)
        batches = batching.epoch(Source(inputs), rng, runtime.place, ALONE)
        torch.optim.swa_utils.update_bn(batches, _OnBatches(model))
    model.eval()
