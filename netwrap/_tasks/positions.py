"""A label per token or pixel: classification of the positions that are not ignored."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from netwrap._data.batch import Batch
from netwrap._data.columns import to_numpy
from netwrap._data.targets import IGNORED, Labels, objects, ragged_rows
from netwrap._tasks.classification import Classification
from netwrap._tasks.general import Task, Trials, entropy
from netwrap._tasks.loss import Loss, main_output
from netwrap._tasks.probabilities import Traits
from netwrap._utils.nested import map_tensors

_BLOCK_SIZE = 2**20  # labels that are read at once


class PositionLabels(Classification):
    """Batches carry positions in `classes` in the shape of `y`, and `IGNORED` for the others."""

    form = "positions"
    plain_labels = False
    n_axes: int | None = None  # of `y`, without its channel
    has_channel = False  # whether `y` has the shape `(rows, 1, height, width)`
    axis: int | None = None  # of the classes in the output: 1 or -1
    label_mask: str | None = None  # the input that is 0 where a label is padding

    def __init__(
        self, output: str, classes: Any = None, ignore_label: Any = None, class_axis: Any = "auto"
    ) -> None:
        super().__init__(output, classes, ignore_label)
        self.class_axis = class_axis

    @property
    def knows_output(self) -> bool:
        return super().knows_output and self.axis is not None

    # Targets

    def read(self, y: Any) -> Any:
        rows = ragged_rows(y)
        labels = to_numpy(y) if rows is None else rows
        if rows is None and labels.ndim < 2:
            raise ValueError(
                f"y has shape {labels.shape}, but ignore_label and class_axis are for a label per "
                "token or pixel. With one label per row, drop the rows that have none."
            )
        return labels

    def summary(self, y: Any, weight: np.ndarray | None) -> tuple[Any, np.ndarray | None]:
        """Return each label once, as a row with its total weight."""
        parts = [np.unique(x, return_inverse=True) + (w,) for x, w in self._counted(y, weight)]
        labels = np.concatenate([distinct for distinct, _, _ in parts])
        totals = [np.bincount(codes, w, len(distinct)) for distinct, codes, w in parts]
        return labels[:, None], np.concatenate(totals).astype(float)

    def learn(self, y: Any, weight: np.ndarray | None) -> None:
        labels = None if y is None else self.summary(y, None)[0][:, 0]
        if labels is not None and not len(labels) and self.classes is None:
            raise ValueError("All labels of y are ignored, so there is nothing to learn.")
        super().learn(labels, None)

    def accept_codes(self, y: Any) -> None:
        pass

    def weigh_classes(self, class_weight: Any, y: Any, weight: np.ndarray | None) -> None:
        labels = None
        if y is not None and isinstance(class_weight, str):
            labels, weight = self.summary(y, weight)
        self._flat.weigh_classes(class_weight, None if labels is None else labels[:, 0], weight)

    def encode(self, y: Any) -> Labels:
        y, flat = self.read(y), self._flat
        sizes, kind = _sizes(y), np.int16 if len(self.classes) < 2**15 else np.int32
        codes, start = np.full(sizes.sum(), IGNORED, kind), 0
        for _, labels in _blocks(y):
            counts = self._counts(labels := flat.read(labels))
            if counts.any():
                codes[start : start + len(labels)][counts] = flat.encode(labels[counts])
            start += len(labels)
        rows = (
            codes.reshape(y.shape) if y.ndim > 1 else objects(np.split(codes, sizes.cumsum()[:-1]))
        )
        return rows.view(Labels)

    def class_weights(self, encoded: Any) -> None:
        return None  # they differ within a row, so the loss applies them

    def strata(self, encoded: Any) -> None:
        return None

    def constant_loss(self, encoded: Any, weight: np.ndarray | None) -> float | None:
        if self.label_mask:  # only the batches know which labels count
            return None
        totals, sizes = np.zeros(len(self.classes)), _sizes(encoded)
        for rows, codes in _blocks(np.asarray(encoded)):
            own = None if weight is None else weight[rows].repeat(sizes[rows])[codes >= 0]
            totals += np.bincount(codes[codes >= 0].astype(int), own, len(totals))
        return entropy(totals * (1 if self.weight_of_class is None else self.weight_of_class))

    @property
    def ignores_rows(self) -> bool:
        return False  # only single labels

    def without_padding(self, X: Mapping[str, Any], y: Any) -> Any:
        mask = X.get(self.label_mask) if self.label_mask else None
        if not (isinstance(mask, torch.Tensor) and isinstance(y, torch.Tensor)):
            return y
        if y.ndim != 2 or mask.ndim != 2 or mask.shape[1] < y.shape[1]:
            return y
        return y.masked_fill(mask[:, : y.shape[1]].to(y.device) == 0, IGNORED)

    def _counts(self, labels: np.ndarray) -> np.ndarray:
        counts = super()._counts(labels)
        return counts if labels.dtype.kind in "OUS" else counts & (labels != IGNORED)

    def _counted(self, y: Any, weight: np.ndarray | None) -> Iterator[tuple[np.ndarray, Any]]:
        sizes = _sizes(y)
        for rows, labels in _blocks(y):
            counts = self._counts(labels := self._flat.read(labels))
            yield (
                labels[counts],
                None if weight is None else weight[rows].repeat(sizes[rows])[counts],
            )

    @property
    def _flat(self) -> Classification:
        """This task as it applies to one position a row. The two share their attributes."""
        flat = object.__new__(Classification)
        flat.__dict__ = self.__dict__
        return flat

    # Outputs

    def main_output(self, output: Any) -> torch.Tensor:
        is_packed = isinstance(output, PackedSequence)
        return (
            pad_packed_sequence(output, batch_first=True)[0] if is_packed else main_output(output)
        )

    def forget_output(self, params: Mapping[str, Any]) -> None:
        super().forget_output(params)
        self.axis = None

    def read_criterion(self, loss: Loss) -> None:
        super().read_criterion(loss)
        if loss.takes_classes and loss.option("ignore_index") not in (None, IGNORED):
            raise ValueError(
                f"The criterion has ignore_index={loss.option('ignore_index')}, but the label that "
                f"the classifier ignores is {self.ignore_label!r}. Set only one of the two."
            )

    def inspect_axes(self, output: Any, y: Any, resized: Iterator[torch.Size]) -> None:
        shape = self.main_output(output).shape
        self.has_channel |= y is not None and y.ndim > 3 and y.shape[1] == 1
        y = y if y is None else y.squeeze(1) if self.has_channel else y
        self.n_axes = self.n_axes or (len(shape) - 1 if y is None else y.ndim)
        given = (-1, 1) if self.class_axis == "auto" else (self.class_axis,)
        axes = [axis for axis in given if self._fits(shape, y, axis)]
        for other in resized if len(axes) > 1 and len(shape) > self.n_axes else ():
            axes = [axis for axis in axes if other[axis] == shape[axis]] or axes
            if len(axes) == 1:
                break
        if len(axes) > 1 and len(shape) > self.n_axes:
            raise ValueError(
                f"Cannot tell which axis of the output {tuple(shape)} holds the classes. Set "
                "class_axis=1 or class_axis=-1."
            )
        self.axis = axes[0] if axes else given[0]
        self._aligned(output, y)

    def inspect_output(self, output: Any, y: Any, loss: Loss, trials: Trials) -> Traits:
        def flat_trials(training: bool) -> Iterator[torch.Tensor]:
            return map(self._by_position, trials(training))

        return self._flat.inspect_output(self._by_position(output), None, loss, flat_trials)

    def all_columns(self, output: Any) -> torch.Tensor:
        return self._flat.all_columns(self._by_position(output))

    def loss(self, loss: Loss, output: Any, batch: Batch) -> torch.Tensor:
        values, target = self._aligned(output, batch.y)
        weight, is_plain = (
            batch.weight,
            loss.kind == self.output == "logits" and self.n_columns != 1,
        )
        if is_plain and weight is None and self.weight_of_class is None:
            if self.axis == 1:
                return loss.skipping_ignored(values.movedim(-1, 1), target, None)
            return loss.skipping_ignored(values.flatten(0, -2), target.flatten(), None)
        if (
            loss.kind is None
            and target.ndim > 2
            and weight is None
            and self.weight_of_class is None
        ):
            return self._loss_of_images(loss, loss.input(output), target)
        values, flat = values.flatten(0, -2), self._as_rows(target, weight, values.dtype)
        if loss.kind is None:  # it may take no weights, so it gets only what counts
            assert flat.weight is not None
            counts, is_even = target.flatten() >= 0, weight is None and self.weight_of_class is None
            values, weight = values[counts], None if is_even else flat.weight[counts]
            flat = Batch(None, flat.y[counts], weight, len(values))
        return self._flat.loss(loss, values, flat) if flat.n_rows else values.sum()

    def _loss_of_images(self, loss: Loss, output: Any, y: torch.Tensor) -> torch.Tensor:
        """Give the user's criterion images; if some pixels are ignored, one image of the others."""
        main, counts, axis = self.main_output(output), y >= 0, self.axis or -1
        shape = 1, int(counts.sum()), *[1] * (y.ndim - 2)

        def counted(x: torch.Tensor) -> torch.Tensor:
            if x.shape != main.shape:  # an auxiliary head has the main one's shape
                return x
            if x.ndim == y.ndim:
                return x[counts].reshape(shape)
            return x.movedim(axis, -1)[counts].reshape(*shape, -1).movedim(-1, axis)

        if not shape[1]:
            return main.sum() * 0
        if shape[1] < y.numel():
            output, y = map_tensors(counted, output), y[counts].reshape(shape)
        if self.n_columns == 1:
            return loss(output, y.to(main.dtype).reshape(self.main_output(output).shape), None)
        return loss(output, y[:, None] if self.has_channel else y, None)

    def total_weight(self, loss: Loss, batch: Batch) -> Any:
        weights = batch.weight, self.weight_of_class, loss.option("weight")
        if not batch.n_rows or all(each is None for each in weights):
            return batch.n_rows and (batch.y >= 0).sum()
        return loss.total_weight(self._as_rows(batch.y, batch.weight, torch.float32), True)

    def unweighted_total(self, loss: Loss, batch: Batch) -> Any:
        return batch.n_rows and (batch.y >= 0).sum()

    def constant_output(self, y: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        row = self._flat.constant_output(y[y >= 0], self._by_position(like))
        return row.reshape(-1, *[1] * (like.ndim - 2)) if self.axis == 1 else row

    def in_target_units(self, output: Any, target: Any) -> tuple[Any, Any]:
        values, target = self._aligned(output, target)
        return values[target >= 0].squeeze(1), target[target >= 0]

    def counted_probabilities(self, output: Any, y: torch.Tensor) -> tuple[Any, torch.Tensor]:
        """Return the probabilities and the labels of the positions that are not ignored."""
        values, y = self.in_target_units(output, y)
        return self._flat.probabilities(values) if len(y) else values.new_empty(
            0, len(self.classes)
        ), y

    def probabilities(self, output: Any) -> torch.Tensor:
        return self._each(self._flat.probabilities, output)

    def log_probabilities(self, output: Any) -> torch.Tensor:
        return self._each(self._flat.log_probabilities, output)

    def head(self, output: Any, method: str) -> torch.Tensor:
        return self._each(lambda values: self._flat.head(values, method), output)

    def positions(self, shares: torch.Tensor) -> torch.Tensor:
        return shares.argmax(-1)

    def labels(self, probabilities: Any) -> Any:
        if isinstance(probabilities, list):
            return list(map(self.labels, probabilities))
        return self.classes[probabilities.argmax(-1)]

    def _each(self, function: Any, output: Any) -> torch.Tensor:
        values = self._aligned(output, None)[0]
        result: torch.Tensor = function(values.flatten(0, -2))
        result = result.reshape(*values.shape[:-1], *result.shape[1:])
        return result[:, None] if self.has_channel else result

    def _by_position(self, output: Any) -> torch.Tensor:
        return self._aligned(output, None)[0].flatten(0, -2)

    def _fits(self, shape: torch.Size, y: torch.Tensor | None, axis: int) -> bool:
        """Tell whether an output of this `shape` can have the classes of `y` on this `axis`."""
        sizes = list(shape)
        width = sizes.pop(axis) if len(shape) == (self.n_axes or 0) + 1 else 1
        if len(sizes) != self.n_axes or not (
            width == len(self.classes) or (width, len(self.classes)) == (1, 2)
        ):
            return False
        if y is None or self.ragged:  # a collate_fn may pad further than to the longest row
            return y is None or (y.ndim == 2 and len(y) == sizes[0] and y.shape[1] <= sizes[1])
        return tuple(sizes) == y.shape

    def _aligned(self, output: Any, y: Any) -> tuple[torch.Tensor, Any]:
        """Return the output with the classes last, and `y` with as many positions."""
        values, axis = self.main_output(output), self.axis or -1
        y = y.squeeze(1) if y is not None and y.ndim > (self.n_axes or 0) else y
        if not self._fits(values.shape, y, axis):
            labels = "" if y is None else f" for labels of shape {tuple(y.shape)}"
            where = {"auto": "second or last", 1: "second", -1: "last"}[self.class_axis]
            raise ValueError(
                f"The module's output has shape {tuple(values.shape)}{labels}. It needs the "
                f"labels' shape, with a {where} axis of the {len(self.classes)} classes "
                f"{self.classes[:10].tolist()} added. If y marks what has no label, set "
                "ignore_label; if it lacks some classes, name all in `classes`."
                + " A recurrent layer needs batch_first=True, and pad_packed_sequence the "
                "total_length of its input." * (self.n_axes == 2)
            )
        values = values[..., None] if values.ndim == self.n_axes else values.movedim(axis, -1)
        if y is not None and y.shape[1] < values.shape[1]:
            y = F.pad(y, (0, values.shape[1] - y.shape[1]), value=IGNORED)
        return values, y

    def _as_rows(self, y: torch.Tensor, weight: torch.Tensor | None, dtype: torch.dtype) -> Batch:
        """Make each position a row, whose weight is 0 if it is ignored."""
        each, labels = (y >= 0).to(torch.promote_types(dtype, torch.float32)), y.clamp(min=0)
        if weight is not None:
            each = each * weight.reshape(-1, *[1] * (y.ndim - 1))
        if self.weight_of_class is not None:
            each = each * each.new_tensor(self.weight_of_class)[labels]
        return Batch(None, labels.flatten(), each.flatten(), y.numel())


def per_position(task: Task) -> Task:
    """Return the twin of a classifier's task for a label per token or pixel."""
    assert isinstance(task, Classification)
    return PositionLabels(task.output, task.given_classes, task.ignore_label)


def _sizes(y: np.ndarray) -> np.ndarray:
    return np.fromiter(map(np.size, y), int) if y.ndim == 1 else np.full(len(y), y[:1].size)


def _blocks(y: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield some rows at a time, with their labels in one line."""
    step = max(1, _BLOCK_SIZE * len(y) // max(1, _sizes(y).sum()))
    for start, stop in itertools.pairwise([*range(0, len(y), step), len(y)]):
        rows = y[start:stop]
        if y.ndim == 1:  # an empty row has a type of its own
            rows = np.concatenate([row for row in rows if row.size] or [np.empty(0, int)])
        yield slice(start, stop), rows.ravel()
