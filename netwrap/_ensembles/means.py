"""Weighted means of several nets: of their outputs, or of their parameters."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from sklearn.base import is_classifier, is_regressor
from torch import nn

from netwrap._checks.names import refuse
from netwrap._checks.samples import unwrapped
from netwrap._data.batch import Batch
from netwrap._data.batches import Batching
from netwrap._data.columns import to_numpy
from netwrap._data.source import Source, as_weights
from netwrap._estimators.base import BaseNet
from netwrap._model import seeds
from netwrap._model.inference import call
from netwrap._model.model import Model
from netwrap._storage.fingerprint import fingerprint
from netwrap._tasks.positions import PositionLabels
from netwrap._utils.nested import leaves, map_leaves, map_tensors
from netwrap._utils.workers import ALONE

# The cosine between weights that grew from different starts is near 0.
_RELATED = 0.5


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
    check_has_mean(nets[0])
    model = nets[0]._ready().view()
    model.components["module"] = (
        _Replay(weighted_mean((net.forward(X) for net in nets), weights))
        if model.schema.table  # which each net encodes in its own way
        else _MeanModule((net.module_ for net in nets), weights)
    ).eval()
    return nets[0]._on(model)


def score_of(
    predict: Callable[[Any], Any], nets: Sequence[Any], weights: Sequence[float], *data: Any
) -> float:
    """Score an ensemble on `X`, `y` and `sample_weight`, as one of its `nets` would be."""
    from sklearn.metrics import accuracy_score  # slow to import

    (X, y, sample_weight), task = data, nets[0]._fitted().task
    if not is_classifier(nets[0]) and not is_regressor(nets[0]):
        if task.is_in_module:  # its loss cannot be had for another output
            return float(np.average([net.score(*data) for net in nets], weights=weights))
        return float(with_mean_output(nets, weights, X).score(*data))
    if y is None:
        raise ValueError("The ensemble's score needs y, also beside a dataset.")
    if isinstance(task, PositionLabels):
        rows, found = task.read(y), predict(X)
        if list(map(np.shape, rows)) != list(map(np.shape, found)):
            raise ValueError("y does not have the shape of the predictions for X.")
        labels, found = (np.concatenate([x.ravel() for x in z if x.size]) for z in (rows, found))
        weight, counts = as_weights(sample_weight), task._counts(labels)
        if task.label_mask and isinstance(fields := unwrapped(X), Mapping):
            counts &= np.concatenate(
                [
                    to_numpy(x[: len(row)]) != 0
                    for x, row in zip(fields[task.label_mask], rows, strict=True)
                ]
            )
        weight = None if weight is None else weight.repeat([row.size for row in rows])[counts]
        return float(accuracy_score(labels[counts], found[counts], sample_weight=weight))
    judge = copy.copy(nets[0])
    judge.predict = predict
    return float(judge.score(*data))


def check_has_mean(net: BaseNet) -> None:
    """Refuse a detector, whose finds are in no order that members share."""
    if net._fitted().task.listed:
        raise ValueError("Lists of detections cannot be averaged. Use estimators_ one by one.")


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
        # Which instance each fit began with is not in its file, but its weights show it.
        similarity = min(_similarity(nets[0], net) for net in nets[1:])
        if similarity < _RELATED:
            refuse(
                nets[0].get_params(),
                "averaged_weights",
                f"{message} Theirs have a cosine similarity of only {similarity:.2f}. Start all "
                "fits from one module instance, or use predict.",
            )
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


def _similarity(one: BaseNet, other: BaseNet) -> float:
    """Return the cosine similarity of two modules' weight matrices, without their means."""
    products = torch.zeros(3, dtype=torch.float64)
    for pair in zip(one.module_.parameters(), other.module_.parameters(), strict=True):
        if pair[0].ndim > 1 and pair[0].is_floating_point():  # norms and biases all start alike
            a, b = (x.detach().flatten().float().cpu() for x in pair)
            a = a - a.mean()
            b = b - b.mean()
            products += torch.stack([a @ b, a @ a, b @ b])
    shared, first, second = products.tolist()
    return float(shared / (first * second) ** 0.5) if first * second else 1.0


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
