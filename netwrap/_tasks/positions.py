"""A label per token or pixel: classification of the positions that are not ignored."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from netwrap._data.batch import Batch
from netwrap._data.columns import to_numpy
from netwrap._data.sequences import IGNORED, Labels, objects, ragged_rows
from netwrap._tasks.classification import TEXT_KINDS, Classification
from netwrap._tasks.general import ClassWeight, Task, Trials, Weighted, entropy
from netwrap._tasks.loss import Loss, main_output
from netwrap._tasks.outputs import Traits
from netwrap._utils.entries import entry
from netwrap._utils.nested import map_tensors
from netwrap._utils.types import Nested, Params, State, UserData

_BLOCK_SIZE = 2**20  # labels that are read at once
_MOST_NAMED = 10  # classes in a message


class OneLabel(ValueError):
    """`y` has one label per row, where a label per position was expected."""


class PositionLabels(Classification):
    """Batches carry positions in `classes` in the shape of `y`, and `IGNORED` for the others."""

    form = "positions"
    plain_labels = False
    n_axes: int | None = None  # of `y`, without its channel
    has_channel = False  # whether `y` has the shape `(rows, 1, height, width)`
    axis: int | None = None  # of the classes in the output: 1 or -1
    label_mask: str | None = None  # the input that is 0 where a label is padding

    def __init__(
        self,
        output: str,
        classes: UserData = None,
        ignore_label: object = None,
        class_axis: int | str = "auto",
    ) -> None:
        super().__init__(output, classes, ignore_label)
        self.class_axis = class_axis

    def to_state(self) -> State:
        return {
            **super().to_state(),
            "n_axes": self.n_axes,
            "has_channel": self.has_channel,
            "axis": self.axis,
            "ragged": self.ragged,
            "label_mask": self.label_mask,
        }

    def from_state(self, state: State) -> None:
        super().from_state(state)
        self.n_axes = state["n_axes"]
        self.has_channel = state["has_channel"]
        self.axis = state["axis"]
        self.ragged = state["ragged"]
        self.label_mask = entry(state, "label_mask", str | None)

    @property
    def knows_output(self) -> bool:
        return super().knows_output and self.axis is not None

    # Targets

    def read(self, y: UserData) -> Nested:
        rows = ragged_rows(y)
        labels = to_numpy(y) if rows is None else rows
        if rows is None and labels.ndim < 2:
            error = OneLabel if self.class_axis == "auto" else ValueError
            raise error(
                f"y has shape {labels.shape}, but this net takes a label per token or pixel, as "
                "class_axis or an earlier y has told it."
            )
        return labels

    def summary(self, y: Nested, weight: np.ndarray | None) -> Weighted:
        """Return each label once for each block, as a row with its total weight."""
        labels = []
        totals = []
        for block_labels, block_weights in self._counted_blocks(y, weight):
            distinct, codes = np.unique(block_labels, return_inverse=True)
            labels.append(distinct)
            totals.append(np.bincount(codes, block_weights, len(distinct)))
        return np.concatenate(labels)[:, None], np.concatenate(totals).astype(float)

    def learn(self, y: Nested, weight: np.ndarray | None) -> None:
        labels = None
        if y is not None:
            column, _ = self.summary(y, None)
            labels = column[:, 0]
            if not len(labels) and self.classes is None:
                raise ValueError("All labels of y are ignored, so there is nothing to learn.")
        super().learn(labels, None)

    def accept_codes(self, y: Nested) -> None:
        pass

    def weigh_classes(
        self, class_weight: ClassWeight, y: Nested, weight: np.ndarray | None
    ) -> None:
        labels = None
        if y is not None and isinstance(class_weight, str):
            column, weight = self.summary(y, weight)
            labels = column[:, 0]
        self._flat.weigh_classes(class_weight, labels, weight)

    def encode(self, y: UserData) -> Labels:
        y = self.read(y)
        flat = self._flat
        sizes = _sizes(y)
        dtype = np.int16 if len(self.classes) <= np.iinfo(np.int16).max else np.int32
        codes = np.full(sizes.sum(), IGNORED, dtype)
        start = 0
        for _, block in _blocks(y):
            labels = flat.read(block)
            is_counted = self._counts(labels)
            if is_counted.any():
                codes[start : start + len(labels)][is_counted] = flat.encode(labels[is_counted])
            start += len(labels)
        if y.ndim > 1:
            return codes.reshape(y.shape).view(Labels)
        return objects(np.split(codes, sizes.cumsum()[:-1])).view(Labels)

    def class_weights(self, encoded: Nested) -> None:
        return None  # they differ within a row, so the loss applies them

    def strata(self, encoded: Nested) -> None:
        return None

    def constant_loss(self, encoded: Nested, weight: np.ndarray | None) -> float | None:
        if self.label_mask:  # only the batches know which labels count
            return None
        totals = np.zeros(len(self.classes))
        sizes = _sizes(encoded)
        for rows, codes in _blocks(np.asarray(encoded)):
            is_counted = codes >= 0
            weights = None if weight is None else weight[rows].repeat(sizes[rows])[is_counted]
            totals += np.bincount(codes[is_counted].astype(int), weights, len(totals))
        if self.weight_of_class is not None:
            totals *= self.weight_of_class
        return entropy(totals)

    @property
    def ignores_rows(self) -> bool:
        return False  # only single labels

    def without_padding(self, X: Mapping[str, object], y: Nested) -> Nested:
        mask = X.get(self.label_mask) if self.label_mask else None
        if not (isinstance(mask, torch.Tensor) and isinstance(y, torch.Tensor)):
            return y
        if y.ndim != 2 or mask.ndim != 2 or mask.shape[1] < y.shape[1]:
            return y
        return y.masked_fill(mask[:, : y.shape[1]].to(y.device) == 0, IGNORED)

    def _counts(self, labels: np.ndarray) -> np.ndarray:
        is_counted = super()._counts(labels)
        if labels.dtype.kind in TEXT_KINDS:
            return is_counted
        return is_counted & (labels != IGNORED)

    def _counted_blocks(self, y: np.ndarray, weight: np.ndarray | None) -> Iterator[Weighted]:
        """Yield the labels that are not ignored, each with the weight of its row."""
        sizes = _sizes(y)
        for rows, block in _blocks(y):
            labels = self._flat.read(block)
            is_counted = self._counts(labels)
            weights = None if weight is None else weight[rows].repeat(sizes[rows])[is_counted]
            yield labels[is_counted], weights

    @property
    def _flat(self) -> Classification:
        """This task as it applies to one position a row. The two share their attributes."""
        flat = object.__new__(Classification)
        flat.__dict__ = self.__dict__
        return flat

    # Outputs

    def main_output(self, output: Nested) -> torch.Tensor:
        if isinstance(output, PackedSequence):
            padded, _ = pad_packed_sequence(output, batch_first=True)
            return padded
        return main_output(output)

    def forget_output(self, params: Params) -> None:
        super().forget_output(params)
        self.axis = None

    def read_criterion(self, loss: Loss) -> None:
        super().read_criterion(loss)
        if loss.takes_classes and loss.option("ignore_index") not in (None, IGNORED):
            raise ValueError(
                f"The criterion has ignore_index={loss.option('ignore_index')}, but the label that "
                f"the classifier ignores is {self.ignore_label!r}. Set only one of the two."
            )

    def inspect_axes(self, output: Nested, y: Nested, resized: Iterator[torch.Size]) -> None:
        shape = self.main_output(output).shape
        if y is not None and y.ndim > 3 and y.shape[1] == 1:  # (rows, 1, height, width)
            self.has_channel = True
        if y is not None and self.has_channel:
            y = y.squeeze(1)
        if not self.n_axes:
            self.n_axes = len(shape) - 1 if y is None else y.ndim

        allowed = [-1, 1] if self.class_axis == "auto" else [int(self.class_axis)]
        axes = [axis for axis in allowed if self._fits(shape, y, axis)]
        if len(axes) > 1 and len(shape) > self.n_axes:
            self.axis = _axis_of_fixed_length(shape, resized)
        else:
            self.axis = axes[0] if axes else allowed[0]
        self._aligned(output, y)  # raises if no axis fits

    def inspect_output(self, output: Nested, y: Nested, loss: Loss, trials: Trials) -> Traits:
        def flat_trials(training: bool) -> Iterator[torch.Tensor]:
            return map(self._by_position, trials(training))

        return self._flat.inspect_output(self._by_position(output), None, loss, flat_trials)

    def all_columns(self, output: Nested) -> torch.Tensor:
        return self._flat.all_columns(self._by_position(output))

    def loss(self, loss: Loss, output: Nested, batch: Batch) -> torch.Tensor:
        values, target = self._aligned(output, batch.y)
        is_unweighted = batch.weight is None and self.weight_of_class is None
        are_plain_logits = loss.kind == self.output == "logits" and self.n_columns != 1
        if is_unweighted and are_plain_logits:  # the fast way: torch skips what is ignored
            if self.axis == 1:
                return loss.skipping_ignored(values.movedim(-1, 1), target, None)
            return loss.skipping_ignored(values.flatten(0, -2), target.flatten(), None)
        if is_unweighted and loss.kind is None and target.ndim > 2:
            return self._loss_of_images(loss, loss.input(output), target)

        values = values.flatten(0, -2)
        flat = self._as_rows(target, batch.weight, values.dtype)
        if loss.kind is None:  # it may take no weights, so it gets only what counts
            assert flat.weight is not None
            is_counted = target.flatten() >= 0
            values = values[is_counted]
            weight = None if is_unweighted else flat.weight[is_counted]
            flat = Batch(None, flat.y[is_counted], weight, len(values))
        if not flat.n_rows:
            return values.sum()  # 0, with a gradient
        return self._flat.loss(loss, values, flat)

    def _loss_of_images(self, loss: Loss, output: Nested, y: torch.Tensor) -> torch.Tensor:
        """Give the user's criterion images; if some pixels are ignored, one image of the others."""
        main = self.main_output(output)
        axis = self.axis or -1
        is_counted = y >= 0
        n_counted = int(is_counted.sum())
        n_further_axes = y.ndim - 2
        shape = (1, n_counted, *[1] * n_further_axes)

        def counted_pixels(head: torch.Tensor) -> torch.Tensor:
            if head.shape != main.shape:  # an auxiliary head has the main one's shape
                return head
            if head.ndim == y.ndim:
                return head[is_counted].reshape(shape)
            return head.movedim(axis, -1)[is_counted].reshape(*shape, -1).movedim(-1, axis)

        if not n_counted:
            return main.sum() * 0
        if n_counted < y.numel():
            output = map_tensors(counted_pixels, output)
            y = y[is_counted].reshape(shape)
        if self.n_columns == 1:
            return loss(output, y.to(main.dtype).reshape(self.main_output(output).shape), None)
        return loss(output, y[:, None] if self.has_channel else y, None)

    def total_weight(self, loss: Loss, batch: Batch) -> float | torch.Tensor:
        if not batch.n_rows:
            return 0
        if batch.weight is None and self.weight_of_class is None and loss.option("weight") is None:
            return (batch.y >= 0).sum()
        rows = self._as_rows(batch.y, batch.weight, torch.float32)
        return loss.total_weight(rows, plain_labels=True)

    def unweighted_total(self, loss: Loss, batch: Batch) -> float | torch.Tensor:
        return (batch.y >= 0).sum() if batch.n_rows else 0

    def constant_output(self, y: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        row = self._flat.constant_output(y[y >= 0], self._by_position(like))
        return row.reshape(-1, *[1] * (like.ndim - 2)) if self.axis == 1 else row

    def in_target_units(self, output: Nested, target: Nested) -> tuple[Nested, Nested]:
        values, target = self._aligned(output, target)
        return values[target >= 0].squeeze(1), target[target >= 0]

    def counted_probabilities(
        self, output: Nested, y: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the probabilities and the labels of the positions that are not ignored."""
        values, y = self.in_target_units(output, y)
        if not len(y):
            return values.new_empty(0, len(self.classes)), y
        return self._flat.probabilities(values), y

    def probabilities(self, output: Nested) -> torch.Tensor:
        return self._at_each_position(self._flat.probabilities, output)

    def log_probabilities(self, output: Nested) -> torch.Tensor:
        return self._at_each_position(self._flat.log_probabilities, output)

    def head(self, output: Nested, method: str) -> torch.Tensor:
        return self._at_each_position(lambda values: self._flat.head(values, method), output)

    def positions(self, shares: torch.Tensor) -> torch.Tensor:
        return shares.argmax(-1)

    def labels(self, probabilities: Nested) -> Nested:
        if isinstance(probabilities, list):
            return list(map(self.labels, probabilities))
        return self.classes[probabilities.argmax(-1)]

    def _at_each_position(
        self, function: Callable[[torch.Tensor], torch.Tensor], output: Nested
    ) -> torch.Tensor:
        """Apply a function of rows to each position, and return the result with the axes of `y`."""
        values, _ = self._aligned(output, None)
        result = function(values.flatten(0, -2))
        result = result.reshape(*values.shape[:-1], *result.shape[1:])
        return result[:, None] if self.has_channel else result

    def _by_position(self, output: Nested) -> torch.Tensor:
        """Return the output with one row for each position."""
        values, _ = self._aligned(output, None)
        return values.flatten(0, -2)

    def _fits(self, shape: torch.Size, y: torch.Tensor | None, axis: int) -> bool:
        """Tell whether an output of this `shape` can have the classes of `y` on this `axis`."""
        sizes = list(shape)
        has_class_axis = len(shape) == (self.n_axes or 0) + 1
        width = sizes.pop(axis) if has_class_axis else 1
        is_single_logit = width == 1 and len(self.classes) == 2
        if len(sizes) != self.n_axes or not (width == len(self.classes) or is_single_logit):
            return False
        if y is None:
            return True
        if self.ragged:  # a collate_fn may pad further than to the longest row
            return y.ndim == 2 and len(y) == sizes[0] and y.shape[1] <= sizes[1]
        return tuple(sizes) == y.shape

    def _aligned(self, output: Nested, y: Nested) -> tuple[torch.Tensor, Any]:
        """Return the output with the classes last, and `y` with as many positions."""
        values = self.main_output(output)
        axis = self.axis or -1
        if y is not None and y.ndim > (self.n_axes or 0):  # it has a channel
            y = y.squeeze(1)
        if not self._fits(values.shape, y, axis):
            raise self._shape_error(values, y)
        values = values[..., None] if values.ndim == self.n_axes else values.movedim(axis, -1)
        if y is not None and y.shape[1] < values.shape[1]:
            y = F.pad(y, (0, values.shape[1] - y.shape[1]), value=IGNORED)
        return values, y

    def _shape_error(self, values: torch.Tensor, y: torch.Tensor | None) -> ValueError:
        labels = "" if y is None else f" for labels of shape {tuple(y.shape)}"
        where = {"auto": "second or last", 1: "second", -1: "last"}[self.class_axis]
        message = (
            f"The module's output has shape {tuple(values.shape)}{labels}. It needs the "
            f"labels' shape, with a {where} axis of the {len(self.classes)} classes "
            f"{self.classes[:_MOST_NAMED].tolist()} added. If y marks what has no label, set "
            "ignore_label; if it lacks some classes, name all in `classes`."
        )
        if self.n_axes == 2:  # sequences
            message += (
                " A recurrent layer needs batch_first=True, and pad_packed_sequence the "
                "total_length of its input."
            )
        return ValueError(message)

    def _as_rows(self, y: torch.Tensor, weight: torch.Tensor | None, dtype: torch.dtype) -> Batch:
        """Make each position a row, whose weight is 0 if it is ignored."""
        each = (y >= 0).to(torch.promote_types(dtype, torch.float32))
        labels = y.clamp(min=0)
        if weight is not None:
            each = each * weight.reshape(-1, *[1] * (y.ndim - 1))
        if self.weight_of_class is not None:
            each = each * each.new_tensor(self.weight_of_class)[labels]
        return Batch(None, labels.flatten(), each.flatten(), y.numel())


def per_position(task: Task) -> Task:
    """Return the twin of a classifier's task for a label per token or pixel."""
    assert isinstance(task, Classification)
    return PositionLabels(task.output, task.given_classes, task.ignore_label)


def per_row(task: Task) -> Task:
    """Return the twin of a classifier's task for one label per row or node."""
    assert isinstance(task, Classification)
    return Classification(task.output, task.given_classes, task.ignore_label)


def _axis_of_fixed_length(shape: torch.Size, resized: Iterator[torch.Size]) -> int:
    """Tell the second axis from the last: that of the classes does not change with the input."""
    for other in resized:
        fixed = [axis for axis in (-1, 1) if other[axis] == shape[axis]]
        if len(fixed) == 1:
            return fixed[0]
    raise ValueError(
        f"Cannot tell which axis of the output {tuple(shape)} holds the classes. Set "
        "class_axis=1 or class_axis=-1."
    )


def _sizes(y: np.ndarray) -> np.ndarray:
    """Count the labels in each row. Rows of unequal length come as a column of arrays."""
    return np.fromiter(map(np.size, y), int) if y.ndim == 1 else np.full(len(y), y[:1].size)


def _blocks(y: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield some rows at a time, with their labels in one line."""
    step = max(1, _BLOCK_SIZE * len(y) // max(1, _sizes(y).sum()))
    for start in range(0, len(y), step):
        rows = slice(start, start + step)
        if y.ndim > 1:
            yield rows, y[rows].ravel()
            continue
        filled = [row for row in y[rows] if row.size]  # an empty row may be of another type
        yield rows, np.concatenate(filled).ravel() if filled else np.empty(0, int)
