"""Weighted means of several nets: of their predictions, their raw outputs or their parameters."""

import copy
import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import nn

from netwrap._checks.catalog import refuse
from netwrap._data.batch import Batch
from netwrap._data.batches import Batching
from netwrap._data.source import Source
from netwrap._estimators.base import BaseNet
from netwrap._model import seeds
from netwrap._model.inference import call
from netwrap._model.model import Model
from netwrap._storage.fingerprint import fingerprint
from netwrap._tasks.classification import Classification
from netwrap._utils.nested import leaves, map_leaves, map_tensors
from netwrap._utils.types import Nested, UserData
from netwrap._utils.workers import ALONE

# The cosine similarity of weights that grew from different starts is near 0.
_MIN_SIMILARITY = 0.5
# The attributes of a task that give raw outputs their meaning, and their names in a message.
_MEANING_OF_OUTPUTS = {
    "classes": "classes",
    "output": "kinds of output",
    "mean": "target scales",
    "scale": "target scales",
}


# Predictions


def weighted_mean(outputs: Iterable[Nested], weights: Sequence[float]) -> Nested:
    """Average equally nested arrays or tensors, holding only two of them at a time."""
    mean = None
    total_weight = 0.0
    for output, weight in zip(outputs, weights, strict=True):
        total_weight += weight
        if mean is None:
            mean = output
            continue
        if _shapes(mean) != _shapes(output):
            raise ValueError(
                f"The members give outputs of shapes {_shapes(mean)} and {_shapes(output)}."
            )
        mean = map_leaves(functools.partial(_blend, weight / total_weight), mean, output)
    return mean


def _shapes(output: Nested) -> list[tuple[int, ...] | None]:
    return [getattr(leaf, "shape", None) for leaf in leaves(output)]


def _blend(share: float, mean: Nested, value: Nested) -> Nested:
    if mean is None or torch.as_tensor(mean == value).all():
        return mean
    if not _is_float(mean):
        raise ValueError(
            f"The module returns {getattr(mean, 'dtype', type(mean).__name__)} values that differ "
            "between members, and only floats can be averaged. Use estimators_ one by one."
        )
    return (1 - share) * mean + share * value


def _is_float(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_floating_point() or value.is_complex()
    return np.asarray(value).dtype.kind in "fc"


def traceable_mean(outputs: Iterable[Nested], weights: Sequence[float]) -> Nested:
    """Average as `weighted_mean` does, without the branches on values that an exporter refuses."""
    shares = [weight / sum(weights) for weight in weights]

    def mean(*values: Nested) -> Nested:
        first = values[0]
        if not isinstance(first, torch.Tensor) or not first.is_floating_point():
            return first  # equal among the members, or `predict` refuses them
        # As differences: an exporter rounds the shares to float32, which a large mean would show.
        offset = first.masked_fill(first.isinf(), 0)  # infinity minus infinity would be NaN
        return offset + sum(share * (x - offset) for share, x in zip(shares, values, strict=True))

    return map_leaves(mean, *outputs)


def weighted_std(predictions: Sequence[Nested], weights: Sequence[float]) -> Nested:
    """Return the standard deviation between equally nested arrays."""

    def std(*values: np.ndarray | None) -> np.ndarray | None:
        if values[0] is None:
            return None
        return np.sqrt(_variance(np.asarray(values), weights))

    return map_leaves(std, *predictions)


def gaussian_mixture(
    gaussians: Sequence[tuple[np.ndarray, np.ndarray]], weights: Sequence[float]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the standard deviation of a mixture, from those of its parts."""
    means = np.stack([mean for mean, _ in gaussians])
    stds = np.stack([std for _, std in gaussians])
    # The law of total variance: that between the members, plus the mean of each one's.
    variance = _variance(means, weights) + _average(np.square(stds), weights)
    return _average(means, weights), np.sqrt(variance)


def _variance(stacked: np.ndarray, weights: Sequence[float]) -> np.ndarray:
    deviations = np.abs(stacked - _average(stacked, weights))
    return _average(np.square(deviations), weights)


def _average(stacked: np.ndarray, weights: Sequence[float]) -> np.ndarray:
    dtype = np.result_type(stacked.dtype, np.float32)  # float64 weights would widen the result
    return np.average(stacked, axis=0, weights=np.asarray(weights, dtype))


def check_can_average(net: BaseNet) -> None:
    """Refuse a detector, whose detections are in no order that members share."""
    if net._fitted().task.listed:
        raise ValueError("Lists of detections cannot be averaged. Use estimators_ one by one.")


# Raw outputs


class MeanModule(nn.Module):
    """Runs all `members`, and returns the weighted `mean` of their outputs.

    With `has_member_axis`, the second axis of each input has an entry for each member. With a
    `classification`, the outputs are probabilities, and the result is the likeliest classes.
    """

    def __init__(
        self,
        members: Iterable[nn.Module],
        weights: Sequence[float],
        mean: Callable[[Iterable[Nested], Sequence[float]], Nested],
        *,
        has_member_axis: bool = False,
        classification: Classification | None = None,
    ) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.weights = weights
        self.mean = mean
        self.has_member_axis = has_member_axis
        self.classification = classification

    def forward(self, *args: Nested, **kwargs: Nested) -> Nested:
        outputs = (self._run(number, args, kwargs) for number in range(len(self.members)))
        mean = self.mean(outputs, self.weights)
        if self.classification is None:
            return mean
        return self.classification.positions(mean)

    def _run(self, number: int, args: Nested, kwargs: Nested) -> Nested:
        args, kwargs = map_tensors(functools.partial(self._input_of, number), (args, kwargs))
        return self.members[number](*args, **kwargs)

    def _input_of(self, number: int, tensor: torch.Tensor) -> torch.Tensor:
        if self.has_member_axis:
            if tensor.ndim != 3 or tensor.shape[1] != len(self.members):
                raise ValueError(
                    f"Expected the shape (rows, {len(self.members)} members, columns), as the "
                    f"ensemble's encode gives it; got {tuple(tensor.shape)}."
                )
            tensor = tensor[:, number]
        return tensor.clone()  # a member may change its input in place


class _Precomputed(nn.Module):
    """Stands for a table module: hands out `outputs` that are known already, batch by batch."""

    def __init__(self, outputs: Nested) -> None:
        super().__init__()
        self.outputs = outputs
        self.rows_done = 0

    def forward(self, numbers: torch.Tensor, categories: torch.Tensor) -> Nested:
        rows = slice(self.rows_done, self.rows_done + len(numbers))
        self.rows_done = rows.stop
        return map_tensors(lambda output: output[rows].to(numbers.device), self.outputs)


def with_mean_output(nets: Sequence[BaseNet], weights: Sequence[float], X: UserData) -> BaseNet:
    """Return a view of the first net that gives all nets' mean raw output, in one pass over `X`."""
    _check_same_targets(nets, "raw outputs")
    check_can_average(nets[0])
    model = nets[0]._ready().view()
    module: nn.Module
    if model.schema.table:  # each net encodes it in its own way, so they cannot share a batch
        module = _Precomputed(weighted_mean((net.forward(X) for net in nets), weights))
    else:
        module = MeanModule([net.module_ for net in nets], weights, weighted_mean)
    model.components["module"] = module.eval()
    return nets[0]._on(model)


def _check_same_targets(nets: Sequence[BaseNet], averaged: str) -> None:
    for attribute, meaning in _MEANING_OF_OUTPUTS.items():
        first, *others = [getattr(net._fitted().task, attribute, 0) for net in nets]
        if not all(np.array_equal(first, other) for other in others):
            raise ValueError(
                f"The checkpoints have different {meaning}, so their {averaged} cannot be "
                "averaged. Take one fit's checkpoints, or use predict, which aligns them."
            )


# Parameters


def with_mean_parameters(nets: Sequence[BaseNet], weights: Sequence[float], X: UserData) -> BaseNet:
    """Return a copy of the longest-trained net with the mean of all nets' parameters.

    BatchNorm's statistics are measured on `X`, unless that is `None`.
    """
    _check_same_targets(nets, "weights")
    if len({fingerprint(net._fitted().schema.table) for net in nets}) > 1:
        raise ValueError(
            "The checkpoints encode tables differently, so their weights cannot be averaged. Take "
            "one fit's checkpoints, or use predict."
        )
    _check_same_start(nets)
    result = copy.deepcopy(max(nets, key=lambda net: net._fitted().progress.step))
    for name, module in result._fitted().modules.items():
        states = [net._fitted().modules[name].state_dict() for net in nets]
        mean_state = module.state_dict()
        for key, value in mean_state.items():
            if isinstance(value, torch.Tensor) and _is_float(value):  # counters stay the newest
                mean_state[key] = weighted_mean((state[key] for state in states), weights)
        module.load_state_dict(mean_state)
    if X is not None:
        _measure_batch_norm(result._ready(), X)
    return result


def _check_same_start(nets: Sequence[BaseNet]) -> None:
    if len({net._fitted().progress.seed for net in nets}) == 1:
        return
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
    similarity = min(_similarity(nets[0].module_, net.module_) for net in nets[1:])
    if similarity < _MIN_SIMILARITY:
        refuse(
            nets[0].get_params(),
            "averaged_weights",
            f"{message} Theirs have a cosine similarity of only {similarity:.2f}. Start all "
            "fits from one module instance, or use predict.",
        )


def _similarity(one: nn.Module, other: nn.Module) -> float:
    """Return the cosine similarity of two modules' weight matrices, without their means."""
    products = torch.zeros(3, dtype=torch.float64)
    for weight, other_weight in zip(one.parameters(), other.parameters(), strict=True):
        if weight.ndim > 1 and weight.is_floating_point():  # norms and biases all start alike
            a = _centered(weight)
            b = _centered(other_weight)
            products += torch.stack([a @ b, a @ a, b @ b])
    dot, squared_norm, other_squared_norm = products.tolist()
    norms = (squared_norm * other_squared_norm) ** 0.5
    return float(dot / norms) if norms else 1.0


def _centered(weight: torch.Tensor) -> torch.Tensor:
    flat = weight.detach().flatten().float().cpu()
    return flat - flat.mean()


class _OnBatches(nn.Module):
    """Lets torch's `update_bn` call a module on any kind of input."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.module = model.components["module"]
        self.task = model.task

    def forward(self, batch: Batch) -> Nested:
        return call(self.module, self.task.module_input(batch))


def _measure_batch_norm(model: Model, X: UserData) -> None:
    source = Source(model.read(X))
    runtime = model.runtime
    config = model.config
    # Shuffled, as in training: batches of sorted rows would understate the variance.
    batching = Batching(config.batch_size, True, config.max_batches_per_epoch, join_lone_row=True)
    next_epoch = len(model.history) + 1
    with seeds.preserved_generators(runtime.device), runtime.autocast():
        rng = seeds.enter_stream(model.progress.seed, next_epoch, runtime.device)
        batches = batching.epoch(source, rng, runtime.place, ALONE)
        torch.optim.swa_utils.update_bn(batches, _OnBatches(model))
    model.eval()
