"""Any targets and any output, as `NeuralNet` takes them."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import nn

from netwrap._data.batch import Batch
from netwrap._data.columns import as_column, column_names, is_dense, to_numpy
from netwrap._data.rows import Rows, map_fields
from netwrap._data.targets import IGNORED, Labels, are_records, objects, ragged_rows
from netwrap._tasks.loss import Loss, in_shape_of, kind_of, main_output, setting_of
from netwrap._tasks.probabilities import Traits, for_criterion, traits_of
from netwrap._tasks.shapes import classes_second, paired, what_to_reshape, with_row_axis
from netwrap._utils.nested import PerRow, leaves, map_tensors

# Yields a module's main output, then those under other weights: in training mode, or in eval mode.
Trials = Callable[[bool], Iterator[torch.Tensor]]

_SHORT_ROWS = {(1, width) for width in range(1, 33)}


class Task:
    """Leaves targets as they are. `_storage.form` lists the attributes that are stored."""

    kind = "general"  # as callbacks see it
    form = "general"  # as files name it
    outputs_per_target = 1
    plain_labels = False  # whether targets are never a criterion's `ignore_index`
    weight_of_class: np.ndarray | None = None
    output = "auto"  # or "logits" or "probabilities", where the criterion needs them converted
    reshaped: str | None = None  # "output" or "target", if the criterion needs their axes aligned
    ragged = False  # whether rows are sequences that get padded, with a label for each entry
    listed = False  # whether each row's target is a dict, and the module takes and gives lists
    heads: Mapping[str, dict[str, Any]] = {}  # what is known of each head of a module
    target_names: list[str] | None = None  # of the columns of the first fit's `y`
    # What the loss can take. These follow from the parameters.
    ignore_label: Any = None
    skips_padding = False
    takes_objects = False
    takes_numbers = False  # whether integers are amounts or flags, not class numbers
    is_in_module = False

    def __init__(self) -> None:
        self.out_features: int | None = None
        self.class_targets = False

    def expect(self, criterion: Any, settings: Mapping[str, Any]) -> None:
        """Note what the criterion will take, which the stock step hands the targets as they are."""
        kind = "logits" if criterion is None else kind_of(criterion)
        self.ignore_label = setting_of(criterion, settings, "ignore_index", IGNORED)
        self.takes_objects = kind is None
        self.takes_numbers = kind not in (None, "logits", "log_probabilities")
        # Whoever has chosen the label to ignore has dealt with the padding.
        self.skips_padding = bool(kind) and not self.takes_numbers and self.ignore_label == IGNORED

    @property
    def n_outputs(self) -> Any:
        """The module's `out_features`, if the targets tell them."""
        return self.out_features and self.out_features * self.outputs_per_target

    def main_output(self, output: Any) -> torch.Tensor:
        """Pick or join the tensor that predictions come from."""
        return main_output(output)

    @property
    def needs_all_targets(self) -> bool:
        """Whether `learn` needs a pass over a dataset's targets, not just its first batch."""
        return False

    def keeps_outputs(self, y: Any) -> bool:
        """Tell whether validation keeps outputs for scorers; logits per token are too large."""
        is_per_token = self.class_targets and getattr(y, "ndim", 0) > 1 and y[:1].numel() > 1
        return not (self.is_in_module or is_per_token)

    @property
    def knows_output(self) -> bool:
        """Whether outputs can be interpreted without a call of `inspect_output`."""
        return True

    def read(self, y: Any) -> Any:
        """Turn the user's `y` into columns."""
        y = self.in_fitted_order(y.data if isinstance(y, Rows) else y)
        if type(y) is Labels:
            return y
        if (self.skips_padding or self.takes_objects) and (rows := ragged_rows(y)) is not None:
            are_labels = all(row.dtype.kind in "iu" and row.ndim == 1 for row in rows if row.size)
            if self.skips_padding and are_labels:
                return rows.view(Labels)
            if self.takes_objects:
                return rows
        if self.takes_objects and are_records(y) and not isinstance(y, tuple):
            return objects(y)
        if isinstance(y, list) and y and isinstance(y[0], torch.Tensor) and y[0].ndim:
            y = tuple(y)  # collation turns a tuple of targets into a list
        return map_fields(lambda field: as_column(field, "y"), y)

    def learn_names(self, y: Any) -> None:
        """Note the names of the columns of `y`, if it is a frame with several."""
        names = column_names(y.data if isinstance(y, Rows) else y)
        are_names = len(set(names)) == len(names) > 1 and all(isinstance(x, str) for x in names)
        self.target_names = names if are_names else None

    def in_fitted_order(self, y: Any) -> Any:
        """Match the columns of a frame to those of the first fit's `y`, by their names."""
        fitted = self.target_names
        if fitted is None or (names := column_names(y)) == fitted:
            return y
        if len(names) == len(fitted) and set(names) == set(fitted):
            return y[fitted] if hasattr(y, "iloc") else y.select(fitted)
        # Other names altogether say nothing about the order.
        if any(name in fitted and name != old for name, old in zip(names, fitted, strict=False)):
            raise ValueError(
                f"y has the columns {names[:10]}, but the net was fitted on {fitted[:10]}. Give "
                "them the same names, or pass an array in the fitted order."
            )
        return y

    @property
    def ignores_rows(self) -> bool:
        """Whether a label takes its whole row out of training and scoring."""
        return False

    def counted_rows(self, y: Any) -> np.ndarray | None:
        """Mark the rows of the user's `y` that are trained and scored, unless all are."""
        return None

    def without_padding(self, X: Mapping[str, Any], y: Any) -> Any:
        """Return a batch's targets, with those ignored that its inputs mark as padding."""
        return y

    def summary(self, y: Any, weight: np.ndarray | None) -> tuple[Any, np.ndarray | None]:
        """Return what `learn` and `weigh_classes` need of one batch of a dataset."""
        return y, weight

    def learn(self, y: Any, weight: np.ndarray | None) -> None:
        """Look at the columns of the first fit's targets."""
        y = np.concatenate(y).astype(int) if type(y) is Labels else y
        if y is None or not hasattr(y, "shape") or not is_dense(y):
            return
        is_whole = not sp.issparse(y) and to_numpy(y[:0]).dtype.kind in "iu"
        self.class_targets = is_whole and not self.takes_numbers
        if self.class_targets:
            self.out_features = _highest_class(y, self.ignore_label) + 1
        else:
            self.out_features = math.prod(y.shape[1:])

    def learn_from_sample(self, y: Any) -> None:
        """Look at a few rows' targets, which need not hold the highest class number."""
        self.learn(y, None)
        if self.class_targets:
            self.out_features = None

    def accept_codes(self, y: Any) -> None:
        """Look whether a meta-estimator has renumbered the labels."""

    def weigh_classes(self, class_weight: Any, y: Any, weight: np.ndarray | None) -> None:
        """Resolve the class weights of one fit."""

    def encode(self, y: Any) -> Any:
        """Turn the user's `y` into the columns that batches carry."""
        return self.read(y)

    def decode(self, y: Any) -> Any:
        """Turn a batch's targets back into what scorers take."""
        return list(y) if isinstance(y, PerRow) else map_fields(to_numpy, y)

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
        if not (isinstance(encoded, np.ndarray) and is_dense(encoded)):
            return None
        if self.class_targets and encoded.ndim > 1:
            return None
        if self.class_targets:
            return entropy(np.bincount(encoded.clip(0), weight))
        return float(moments(encoded, weight)[1].mean())

    def constant_output(self, y: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        """Return a row of output, for a module that gives `like`, that suits all of `y`."""
        return y.to(like.dtype).nanmean(0)

    def read_criterion(self, loss: Loss) -> None:
        """Note what the criterion of the coming fit says about the module's output."""

    def inspect_axes(self, output: Any, y: Any, resized: Iterator[torch.Size]) -> None:
        """Look at the shape of the first output, and at those for `resized` inputs."""

    def inspect_output(self, output: Any, y: Any, loss: Loss, trials: Trials) -> Traits:
        """Learn what the module's output means. Return its traits, as far as they were needed."""
        if loss.kind is None:
            self.reshaped = what_to_reshape(loss, loss.input(output), y)
            return Traits()
        if not (
            isinstance(y, torch.Tensor) and (loss.takes_classes or loss.kind == "binary_logits")
        ):
            return Traits()
        by_number = loss.takes_classes and not y.is_floating_point()
        arrange = classes_second if by_number else in_shape_of
        try:
            arrange(main_output(output), y)
        except (TypeError, ValueError):
            return Traits()  # the loss says so, unless the user's get_loss knows better
        traits = traits_of(torch.atleast_2d(arrange(values, y)) for values in trials(True))
        if traits.are_probabilities:
            self.output = "probabilities"
        elif loss.kind == "log_probabilities" and not traits.normalized:
            self.output = "logits"
        # Without class numbers, the axis of the classes is unknown.
        return traits if by_number else traits._replace(misdirected=False)

    def forget_output(self, params: Mapping[str, Any]) -> None:
        """Expect the output of another module."""
        self.output = "auto"

    def module_input(self, batch: Batch) -> Any:
        """Return what the module gets for a batch."""
        return batch.X

    def predictions(self, output: Any) -> Any:
        """Turn a batch's output into what `predict` returns."""
        return map_tensors(to_numpy, output)

    def head(self, output: Any, method: str) -> Any:
        """Return what the estimator's `method` would, as tensors: pure and differentiable."""
        return output

    def in_target_units(self, output: Any, target: Any) -> tuple[Any, Any]:
        """Return a batch's output and targets as a metric takes them."""
        return paired(output, target, self.reshaped)

    def total_weight(self, loss: Loss, batch: Batch) -> Any:
        """Return the share of a batch among others."""
        return loss.total_weight(batch, self.plain_labels)

    def unweighted_total(self, loss: Loss, batch: Batch) -> Any:
        """Return the `total_weight` that a batch would have without sample and class weights."""
        return self.total_weight(loss, Batch(batch.X, batch.y, None, batch.n_rows))

    def loss(self, loss: Loss, output: Any, batch: Batch) -> torch.Tensor:
        """Apply the criterion."""
        output, target = with_row_axis(output) if batch.n_rows == 1 else output, batch.y
        if loss.kind is None:
            return loss(*paired(loss.input(output), target, self.reshaped), batch.weight)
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
            target = target.to(torch.promote_types(output.dtype, torch.float32))
        elif target.is_floating_point() and target.numel() < output.numel():
            raise ValueError(
                f"The module's output has shape {tuple(output.shape)}, and the target is floats of "
                f"shape {tuple(target.shape)}. Class numbers must be integers: use astype(int)."
            )
        if target.is_floating_point():
            output = for_criterion(in_shape_of(output, target), self.output, loss)
            return loss(output, target, batch.weight)
        output = for_criterion(classes_second(output, target), self.output, loss)
        return loss.skipping_ignored(output, target.long(), batch.weight)


def _highest_class(y: Any, ignore_label: Any) -> int:
    """Return the highest class number. The criterion's `ignore_index` is none."""
    highest = int(y.max())
    if highest != ignore_label:
        return highest
    labels = to_numpy(y)
    return int(labels.max(initial=0, where=labels != ignore_label))


def without_nan(output: Any, finite: bool = False) -> torch.Tensor:
    """Return the output that predictions come from. A logit may be minus infinity."""
    values = main_output(output)
    if values.requires_grad:  # the module has switched autograd on itself
        values = values.detach()
    if values.shape in _SHORT_ROWS and math.isfinite(sum(values.tolist()[0])):
        return values  # a single row is quicker to check in Python
    if not (values.abs() if finite else values).max().item() < math.inf:
        raise ValueError(
            "The module returned NaN or infinity. Its training diverged, or it cannot handle this "
            "input, such as NaN that allow_nan=True lets reach the module."
        )
    return values


def moments(values: np.ndarray, weight: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the weighted mean and variance over rows but NaN, in memory bounded by a chunk."""
    shares = np.ones(len(values)) if weight is None else weight
    step = max(1, 2**20 // max(1, values[:1].size))

    def mean_of(term: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        total = count = np.zeros(())
        for start in range(0, len(values), step):
            share = shares[start : start + step]
            terms = term(values[start : start + step]).reshape(len(share), -1)
            known = ~np.isnan(terms)
            total, count = total + share @ np.where(known, terms, 0), count + share @ known
        return (total / np.where(count, count, 1)).reshape(values.shape[1:])

    mean = mean_of(lambda chunk: chunk)
    mean += mean_of(lambda chunk: chunk - mean)  # what rounding took from a large offset
    return mean, mean_of(lambda chunk: np.square(chunk - mean, dtype=np.float64))


def entropy(counts: np.ndarray) -> float:
    """Return the entropy of the distribution that `counts` are drawn from."""
    shares = counts[counts > 0] / counts.sum()
    return float(-(shares * np.log(shares)).sum())
