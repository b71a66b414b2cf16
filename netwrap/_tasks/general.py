"""Any targets and any output, as `NeuralNet` takes them."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import nn

from netwrap._data.batch import Batch
from netwrap._data.columns import as_column, to_numpy
from netwrap._data.rows import map_fields
from netwrap._tasks.loss import Loss, in_shape_of, main_output
from netwrap._utils.nested import leaves, map_tensors


class Task:
    """Leaves targets as they are. `_storage.form` lists the attributes that are stored."""

    kind = "general"
    plain_labels = False  # whether targets are never a criterion's `ignore_index`
    weight_of_class: np.ndarray | None = None

    def __init__(self) -> None:
        self.out_features: int | None = None
        self.class_targets = False

    @property
    def needs_all_targets(self) -> bool:
        """Whether `learn` needs a pass over a dataset's targets, not just its first batch."""
        return False

    @property
    def knows_output(self) -> bool:
        """Whether outputs can be interpreted without a call of `inspect_output`."""
        return True

    def read(self, y: Any) -> Any:
        """Turn the user's `y` into columns."""
        if isinstance(y, list) and y and isinstance(y[0], torch.Tensor) and y[0].ndim:
            y = tuple(y)  # collation turns a tuple of targets into a list
        return map_fields(lambda field: as_column(field, "y"), y)

    def learn(self, y: Any, weight: np.ndarray | None) -> None:
        """Look at the columns of the first fit's targets."""
        if y is None or not hasattr(y, "shape"):
            return
        self.class_targets = not sp.issparse(y) and to_numpy(y[:0]).dtype.kind in "iu"
        self.out_features = int(y.max()) + 1 if self.class_targets else math.prod(y.shape[1:])

    def learn_from_sample(self, y: Any) -> None:
        """Look at a few rows' targets, which need not hold the highest class number."""
        self.learn(y, None)
        if self.class_targets:
            self.out_features = None

    def weigh_classes(self, class_weight: Any, y: Any, weight: np.ndarray | None) -> None:
        """Resolve the class weights of one fit."""

    def encode(self, y: Any) -> Any:
        """Turn the user's `y` into the columns that batches carry."""
        return self.read(y)

    def decode(self, y: Any) -> Any:
        """Turn a batch's targets back into what scorers take."""
        return map_fields(to_numpy, y)

    def class_weights(self, encoded: Any) -> np.ndarray | None:
        """Return each row's class weight."""
        return None if self.weight_of_class is None else self.weight_of_class[encoded]

    def strata(self, encoded: Any) -> np.ndarray | None:
        """Return what a validation split keeps in proportion."""
        return None

    def default_criterion(self) -> Any:
        """Return the criterion for `criterion=None`."""
        return nn.CrossEntropyLoss if self.class_targets else nn.MSELoss

    def constant_loss(self, encoded: Any, weight: np.ndarray | None) -> float | None:
        """Return the default criterion's loss for the best constant prediction."""
        if not isinstance(encoded, np.ndarray) or (self.class_targets and encoded.ndim > 1):
            return None
        if self.class_targets:
            return entropy(np.bincount(encoded.clip(0), weight))
        return float(moments(encoded, weight)[1].mean())

    def read_criterion(self, loss: Loss) -> None:
        """Note what the criterion of the coming fit says about the module's output."""

    def inspect_output(self, output: Any, loss: Loss, in_training: Callable[[], Any]) -> None:
        """Look at the module's first output. `in_training` gives it for training mode."""

    def forget_output(self, params: Mapping[str, Any]) -> None:
        """Expect the output of another module."""

    def module_input(self, batch: Batch) -> Any:
        """Return what the module gets for a batch."""
        return batch.X

    def predictions(self, output: Any) -> Any:
        """Turn a batch's output into what `predict` returns."""
        return map_tensors(to_numpy, output)

    def in_target_units(self, output: Any, target: Any) -> tuple[Any, Any]:
        """Return a batch's output and targets as a metric takes them."""
        return without_spare_axis(output, target), target

    def loss(self, loss: Loss, output: Any, batch: Batch) -> torch.Tensor:
        """Apply the criterion."""
        target = batch.y
        if loss.kind is None:
            return loss(without_spare_axis(loss.input(output), target), target, batch.weight)
        if not isinstance(target, torch.Tensor):
            raise ValueError(
                "The criterion requires y to be passed, but the target y is None. Pass y, or "
                "override get_loss."
                if target is None
                else f"The criterion takes one target, but y has {len(leaves(target))}. Pass a "
                "criterion that takes them all, or override get_loss."
            )
        output = main_output(output)
        if not loss.takes_classes:
            return loss(in_shape_of(output, target), target.to(_float_type(output)), batch.weight)
        if target.is_floating_point():
            return loss(in_shape_of(output, target), target, batch.weight)
        return loss(_classes_second(output, target), target.long(), batch.weight)


def without_nan(output: Any, finite: bool = False) -> torch.Tensor:
    """Return the output that predictions come from. A logit may be minus infinity."""
    values = main_output(output)
    if not (values.abs() if finite else values).max().item() < math.inf:
        raise ValueError(
            "The module returned NaN or infinity. Its training diverged, or it cannot handle this "
            "input."
        )
    return values


def without_spare_axis(output: Any, target: Any) -> Any:
    """Match `(n, 1)` with `(n,)`, which any criterion would broadcast to `(n, n)`."""
    if not (isinstance(output, torch.Tensor) and isinstance(target, torch.Tensor)):
        return output
    spare = output.shape == (*target.shape, 1) or target.shape == (*output.shape, 1)
    return output.reshape(target.shape) if spare else output


def moments(values: np.ndarray, weight: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the weighted mean and variance over rows, in memory bounded by a chunk."""
    shares = np.ones(len(values)) if weight is None else weight
    shares = shares / shares.sum()
    step = max(1, 2**20 // max(1, values[:1].size))
    chunks = [slice(start, start + step) for start in range(0, len(values), step)]
    mean = np.asarray(sum(np.tensordot(shares[c], values[c], 1) for c in chunks))
    return mean, np.asarray(
        sum(np.tensordot(shares[c], (values[c] - mean) ** 2, 1) for c in chunks)
    )


def standardization(values: np.ndarray, weight: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's mean and standard deviation; a constant column's is 1."""
    mean, variance = moments(values, weight)
    return mean, np.where(variance <= (1e-12 * mean) ** 2, 1.0, np.sqrt(variance))


def entropy(counts: np.ndarray) -> float:
    """Return the entropy of the distribution that `counts` are drawn from."""
    shares = counts[counts > 0] / counts.sum()
    return float(-(shares * np.log(shares)).sum())


def _float_type(output: torch.Tensor) -> torch.dtype:
    return torch.promote_types(output.dtype, torch.float32)


def _classes_second(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Accept `(batch, time, classes)` beside torch's own `(batch, classes, time)`."""
    last = output.shape[:-1] == target.shape
    second = (*output.shape[:1], *output.shape[2:]) == target.shape
    if output.ndim > 2 and last and second:
        raise ValueError(
            f"Cannot tell which axis of the output {tuple(output.shape)} holds the classes. "
            "Override get_loss, or change the length of the other axis."
        )
    if not (last or second) or output.shape[-1 if last else 1] < 2:
        raise ValueError(
            f"Integer targets of shape {tuple(target.shape)} are class numbers, but the output "
            f"{tuple(output.shape)} has no axis of classes. For regression, pass floats or set "
            "criterion=nn.MSELoss."
        )
    return output.movedim(-1, 1) if last else output
