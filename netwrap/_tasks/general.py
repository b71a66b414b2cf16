"""Any targets and any output, as `NeuralNet` takes them."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import nn

from netwrap._data.arguments import as_weights
from netwrap._data.batch import Batch
from netwrap._data.batches import cut
from netwrap._data.columns import as_column, column_names, is_dense, to_numpy
from netwrap._data.inputs import Inputs, Stream
from netwrap._data.rows import Rows, map_fields
from netwrap._data.sequences import IGNORED, Labels, are_records, objects, ragged_rows
from netwrap._tasks.likelihood import NegativeLogLikelihood, as_means
from netwrap._tasks.loss import Loss, in_shape_of, kind_of, main_output, setting_of
from netwrap._tasks.outputs import (
    Traits,
    classes_second,
    for_criterion,
    paired,
    traits_of,
    what_to_reshape,
    with_row_axis,
)
from netwrap._utils.entries import check_counts, entry
from netwrap._utils.nested import PerRow, leaves, map_tensors
from netwrap._utils.types import Nested, Params, State, UserData

# Yields a module's main output, then those under perturbed weights: in training mode if it gets
# `True`, or else in eval mode.
Trials = Callable[[bool], Iterator[torch.Tensor]]
ClassWeight = Mapping[object, float] | str | None
# Targets, and their weights if they have any.
Weighted = tuple[Nested, np.ndarray | None]

_SHORT_ROWS = {(1, width) for width in range(1, 33)}  # shapes that Python checks faster than torch
_CHUNK = 2**20  # numbers that `moments` works on at a time
_SCAN_ROWS = 128  # read at a time, for a net that trains on all rows at once
_MOST_NAMED = 10  # columns in a message


class Task:
    """What a fit knows of its targets, and of the module's output. This one leaves both alone.

    A subclass that learns more from the data extends `to_state` and `from_state`, and has a `form`
    that no other has.
    """

    kind = "general"  # as callbacks see it
    form = "general"  # as files name it
    outputs_per_target = 1
    plain_labels = False  # whether targets are never a criterion's `ignore_index`
    weight_of_class: np.ndarray | None = None
    output = "auto"  # or "logits" or "probabilities", where the criterion needs them converted
    reshaped: str | None = None  # "output" or "target", if the criterion needs their axes aligned
    ragged = False  # whether rows are sequences that get padded, with a label for each entry
    listed = False  # whether each row's target is a dict, and the module takes and gives lists
    gives_distribution = False  # whether the module's output is one of torch's
    heads: Mapping[str, State] = {}  # what is known of each head of a module
    target_names: list[str] | None = None  # of the columns of the first fit's `y`
    # What the loss can take. These follow from the parameters.
    ignore_label: object = None
    skips_padding = False  # whether it ignores the labels that rows are padded with
    takes_objects = False  # whether a row's target may be a dict or of any length
    takes_numbers = False  # whether integers are amounts or flags, not class numbers
    is_in_module = False  # whether the module computes the loss

    def __init__(self) -> None:
        self.out_features: int | None = None
        self.class_targets = False  # whether the targets are class numbers

    def to_state(self) -> State:
        """Return what files and pickles hold. The keys are part of the format."""
        return {
            **self._common_state(),
            "class_targets": self.class_targets,
            "reshaped": self.reshaped,
            "listed": self.listed,
            "heads": self.heads,
        }

    def from_state(self, state: State) -> None:
        """Take back what `to_state` returned. All else follows from the estimator's parameters."""
        self._from_common_state(state)
        self.class_targets = entry(state, "class_targets", bool)
        self.reshaped = state["reshaped"]
        self.listed = state["listed"]
        self.heads = state["heads"]

    def _common_state(self) -> State:
        return {
            "kind": self.form,
            "out_features": self.out_features,
            "output": self.output,
            "target_names": self.target_names,
            "gives_distribution": self.gives_distribution,
        }

    def _from_common_state(self, state: State) -> None:
        self.out_features = entry(state, "out_features", int | None)
        self.output = entry(state, "output", str)
        self.target_names = entry(state, "target_names", list | None)
        self.gives_distribution = entry(state, "gives_distribution", bool)
        if self.out_features is not None:
            check_counts(self.out_features)

    def conflict_with(self, state: State) -> str | None:
        """Say why the state of a task of this `form` does not suit the estimator's parameters."""
        return None

    def expect(self, criterion: object, settings: Params) -> None:
        """Note what the criterion will take, which the stock step hands the targets as they are."""
        kind = "logits" if criterion is None else kind_of(criterion)
        self.ignore_label = setting_of(criterion, settings, "ignore_index", IGNORED)
        self.takes_objects = kind is None
        self.takes_numbers = kind not in (None, "logits", "log_probabilities")
        # Whoever has chosen the label to ignore has dealt with the padding.
        self.skips_padding = bool(kind) and not self.takes_numbers and self.ignore_label == IGNORED

    @property
    def n_outputs(self) -> int | dict[str, int] | None:
        """The module's `out_features`, if the targets tell them."""
        if self.out_features is None:
            return None
        return self.out_features * self.outputs_per_target

    def main_output(self, output: Nested) -> torch.Tensor:
        """Pick or join the tensor that predictions come from."""
        return main_output(output)

    @property
    def needs_all_targets(self) -> bool:
        """Whether `learn` needs a pass over a dataset's targets, not just its first batch."""
        return False

    def keeps_outputs(self, y: Nested) -> bool:
        """Tell whether validation keeps outputs for scorers; logits per token are too large."""
        is_per_token = self.class_targets and getattr(y, "ndim", 0) > 1 and y[:1].numel() > 1
        return not (self.is_in_module or is_per_token or self.gives_distribution)

    @property
    def knows_output(self) -> bool:
        """Whether outputs can be interpreted without a call of `inspect_output`."""
        return True

    @property
    def knows_spread(self) -> bool:
        """Whether a prediction comes with a standard deviation."""
        return self.kind == "regression" and (self.gives_distribution or self.form == "gaussian")

    def read(self, y: UserData) -> Nested:
        """Turn the user's `y` into columns."""
        y = self.in_fitted_order(y.data if isinstance(y, Rows) else y)
        if type(y) is Labels:
            return y
        rows = ragged_rows(y) if self.skips_padding or self.takes_objects else None
        if rows is not None:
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

    def learn_names(self, y: UserData) -> None:
        """Note the names of the columns of `y`, if it is a frame with several."""
        names = column_names(y.data if isinstance(y, Rows) else y)
        are_names = len(set(names)) == len(names) > 1 and all(isinstance(x, str) for x in names)
        self.target_names = names if are_names else None

    def in_fitted_order(self, y: UserData) -> UserData:
        """Match the columns of a frame to those of the first fit's `y`, by their names."""
        fitted = self.target_names
        if fitted is None:
            return y
        names = column_names(y)
        if names == fitted:
            return y
        if len(names) == len(fitted) and set(names) == set(fitted):
            return y[fitted] if hasattr(y, "iloc") else y.select(fitted)
        # Other names altogether say nothing about the order.
        if any(name in fitted and name != old for name, old in zip(names, fitted, strict=False)):
            raise ValueError(
                f"y has the columns {names[:_MOST_NAMED]}, but the net was fitted on "
                f"{fitted[:_MOST_NAMED]}. Give them the same names, or pass an array in the "
                "fitted order."
            )
        return y

    @property
    def ignores_rows(self) -> bool:
        """Whether a label takes its whole row out of training and scoring."""
        return False

    def counted_rows(self, y: UserData) -> np.ndarray | None:
        """Mark the rows of the user's `y` that are trained and scored, unless all are."""
        return None

    def without_padding(self, X: Mapping[str, object], y: Nested) -> Nested:
        """Return a batch's targets, with those ignored that its inputs mark as padding."""
        return y

    def summary(self, y: Nested, weight: np.ndarray | None) -> Weighted:
        """Return what `learn` and `weigh_classes` need of one batch of a dataset."""
        return y, weight

    def learn(self, y: Nested, weight: np.ndarray | None) -> None:
        """Look at the columns of the first fit's targets."""
        if type(y) is Labels:
            y = np.concatenate(y).astype(int)
        if y is None or not hasattr(y, "shape") or not is_dense(y):
            return
        are_integers = not sp.issparse(y) and to_numpy(y[:0]).dtype.kind in "iu"
        self.class_targets = are_integers and not self.takes_numbers
        if self.class_targets:
            self.out_features = _highest_class(y, self.ignore_label) + 1
        else:
            self.out_features = math.prod(y.shape[1:])

    def learn_from_sample(self, y: Nested) -> None:
        """Look at a few rows' targets, which need not hold the highest class number."""
        self.learn(y, None)
        if self.class_targets:
            self.out_features = None

    def accept_codes(self, y: Nested) -> None:
        """Look whether a meta-estimator has renumbered the labels."""

    def weigh_classes(
        self, class_weight: ClassWeight, y: Nested, weight: np.ndarray | None
    ) -> None:
        """Resolve the class weights of one fit."""

    def encode(self, y: UserData) -> Nested:
        """Turn the user's `y` into the columns that batches carry."""
        return self.read(y)

    def decode(self, y: Nested) -> Nested:
        """Turn a batch's targets back into what scorers take."""
        return list(y) if isinstance(y, PerRow) else map_fields(to_numpy, y)

    def class_weights(self, encoded: Nested) -> np.ndarray | None:
        """Return each row's class weight."""
        return None if self.weight_of_class is None else self.weight_of_class[encoded]

    def strata(self, encoded: Nested) -> np.ndarray | None:
        """Return what a validation split keeps in proportion."""
        return None

    def default_criterion(self) -> Any:
        """Return the class of the criterion for `criterion=None`, or `None` if there is none."""
        if self.gives_distribution:
            return NegativeLogLikelihood
        return nn.CrossEntropyLoss if self.class_targets else nn.MSELoss

    def constant_loss(self, encoded: Nested, weight: np.ndarray | None) -> float | None:
        """Return the default criterion's loss for the best constant prediction."""
        if self.gives_distribution or not (isinstance(encoded, np.ndarray) and is_dense(encoded)):
            return None
        if self.class_targets and encoded.ndim > 1:
            return None
        if self.class_targets:
            return entropy(np.bincount(encoded.clip(0), weight))
        _, variance = moments(encoded, weight)
        return float(variance.mean())

    def constant_output(self, y: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        """Return a row of output, for a module that gives `like`, that suits all of `y`."""
        return y.to(like.dtype).nanmean(0)

    def read_criterion(self, loss: Loss) -> None:
        """Note what the criterion of the coming fit says about the module's output."""

    def take_distribution(self, params: Params) -> bool:
        """Note that the module returns a distribution. Tell whether the targets' scale changes."""
        self.gives_distribution = self.form in ("general", "regression")
        return False

    def inspect_axes(self, output: Nested, y: Nested, resized: Iterator[torch.Size]) -> None:
        """Look at the shape of the first output, and at those for `resized` inputs."""

    def inspect_output(self, output: Nested, y: Nested, loss: Loss, trials: Trials) -> Traits:
        """Learn what the module's output means. Return its traits, as far as they were needed."""
        if self.gives_distribution:  # it says what it means
            return Traits()
        if loss.kind is None:
            self.reshaped = what_to_reshape(loss, loss.input(output), y)
            return Traits()
        is_loss_of_labels = loss.takes_classes or loss.kind == "binary_logits"
        if not (is_loss_of_labels and isinstance(y, torch.Tensor)):
            return Traits()
        are_class_numbers = loss.takes_classes and not y.is_floating_point()
        arrange = classes_second if are_class_numbers else in_shape_of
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
        return traits if are_class_numbers else traits._replace(misdirected=False)

    def forget_output(self, params: Params) -> None:
        """Expect the output of another module."""
        self.gives_distribution = False
        self.output = "auto"

    def module_input(self, batch: Batch) -> Nested:
        """Return what the module gets for a batch."""
        return batch.X

    def predictions(self, output: Nested) -> Nested:
        """Turn a batch's output into what `predict` returns."""
        return map_tensors(to_numpy, as_means(output))

    def head(self, output: Nested, method: str) -> Nested:
        """Return what the estimator's `method` would, as tensors: pure and differentiable."""
        return as_means(output)

    def in_target_units(self, output: Nested, target: Nested) -> tuple[Nested, Nested]:
        """Return a batch's output and targets as a metric takes them."""
        return paired(output, target, self.reshaped)

    def total_weight(self, loss: Loss, batch: Batch) -> float | torch.Tensor:
        """Return the share of a batch among others."""
        return loss.total_weight(batch, self.plain_labels)

    def unweighted_total(self, loss: Loss, batch: Batch) -> float | torch.Tensor:
        """Return the `total_weight` that a batch would have without sample and class weights."""
        return self.total_weight(loss, Batch(batch.X, batch.y, None, batch.n_rows))

    def loss(self, loss: Loss, output: Nested, batch: Batch) -> torch.Tensor:
        """Apply the criterion."""
        target = batch.y
        if batch.n_rows == 1:
            output = with_row_axis(output)
        if loss.kind is None:
            return loss(*paired(loss.input(output), target, self.reshaped), batch.weight)
        if target is None:
            raise ValueError(
                "The criterion requires y to be passed, but the target y is None. Pass y, or "
                "override get_loss."
            )
        if not isinstance(target, torch.Tensor):
            raise ValueError(
                f"The criterion takes one target, but y has {len(leaves(target))}. Pass a "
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


def _highest_class(y: Nested, ignore_label: object) -> int:
    """Return the highest class number. The criterion's `ignore_index` is no class."""
    highest = int(y.max())
    if highest != ignore_label:
        return highest
    labels = to_numpy(y)
    return int(labels.max(initial=0, where=labels != ignore_label))


def without_nan(output: Nested, finite: bool = False) -> torch.Tensor:
    """Return the output that predictions come from. Unless `finite`, minus infinity is fine."""
    values = main_output(output)
    if values.requires_grad:  # the module has switched autograd on itself
        values = values.detach()
    if values.shape in _SHORT_ROWS and math.isfinite(sum(values.tolist()[0])):
        return values  # a single row is quicker to check in Python
    highest = (values.abs() if finite else values).max().item()
    if not highest < math.inf:  # NaN is not less either
        raise ValueError(
            "The module returned NaN or infinity. Its training diverged, or it cannot handle this "
            "input, such as NaN that allow_nan=True lets reach the module."
        )
    return values


def moments(values: np.ndarray, weight: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the weighted mean and variance over rows, without missing values, chunk by chunk."""
    shares = np.ones(len(values)) if weight is None else weight
    step = max(1, _CHUNK // max(1, values[:1].size))

    def mean_of(term: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        total = np.zeros(())
        count = np.zeros(())
        for start in range(0, len(values), step):
            share = shares[start : start + step]
            terms = term(values[start : start + step]).reshape(len(share), -1)
            known = ~np.isnan(terms)
            total = total + share @ np.where(known, terms, 0)
            count = count + share @ known
        return (total / np.where(count, count, 1)).reshape(values.shape[1:])

    mean = mean_of(lambda chunk: chunk)
    mean += mean_of(lambda chunk: chunk - mean)  # what rounding took from a large offset
    return mean, mean_of(lambda chunk: np.square(chunk - mean, dtype=np.float64))


def entropy(counts: np.ndarray) -> float:
    """Return the entropy of the distribution that `counts` are drawn from."""
    shares = counts[counts > 0] / counts.sum()
    return float(-(shares * np.log(shares)).sum())


def scan_targets(inputs: Inputs, task: Task, size: int | None, limit: int | None) -> Nested:
    """Return a dataset's targets and weights. A stream of no length is read for one epoch."""
    batches: Iterator[Batch]
    if isinstance(inputs, Stream):
        is_endless = inputs.n_batches(size) is None
        batches = itertools.islice(inputs.scan(size), limit if is_endless else None)
    else:
        batches = map(inputs.take, cut(np.arange(len(inputs)), size or _SCAN_ROWS))

    parts: list[Weighted] = []
    for batch in batches:
        if batch.y is None:
            break
        parts.append(task.summary(task.read(batch.y), as_weights(batch.weight, all_zero_ok=True)))
        # Few parts, as many small ones between the batches would fragment the heap.
        while len(parts) > 1 and len(parts[-1][0]) >= len(parts[-2][0]):
            parts[-2:] = [_joined(parts[-2:])]
    return _joined(parts) if parts else (None, None)


def _joined(parts: list[Weighted]) -> Weighted:
    targets, weights = zip(*parts, strict=True)
    return np.concatenate(targets), None if weights[0] is None else np.concatenate(weights)
