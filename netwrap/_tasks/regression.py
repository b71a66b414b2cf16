"""One or many numeric targets."""

import contextlib
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from netwrap._data.batch import Batch
from netwrap._data.columns import as_column, check_finite, to_numpy
from netwrap._tasks.general import TRIALS, Task, Trials, standardization, without_nan
from netwrap._tasks.loss import Loss, in_shape_of, long_axes, main_output
from netwrap._tasks.shapes import paired, with_row_axis
from netwrap._utils.errors import warn


class Regression(Task):
    """Targets as floats, standardized if `scaled`."""

    kind = form = "regression"

    def __init__(self, scaled: bool) -> None:
        super().__init__()
        self.scaled = scaled
        self.log_rates = False
        self.row_shape: tuple[int, ...] = ()
        self.mean, self.scale = np.zeros(()), np.ones(())
        self.constant = np.zeros((), bool)  # by target: whether all training rows had one value
        self.output_shape: tuple[int, ...] | None = None  # of a row, if it had the target's axes

    @property
    def needs_all_targets(self) -> bool:
        return self.scaled

    def read(self, y: Any) -> Any:
        values = to_numpy(as_column(y, "y"))
        if values.dtype.names:
            raise ValueError("y has named fields. For a loss that takes them, use NeuralNet.")
        return values if values.dtype.kind == "f" else values.astype(np.float64)

    def learn(self, y: Any, weight: np.ndarray | None) -> None:
        if y is None:
            return
        self.row_shape = y.shape[1:]
        self.out_features = math.prod(self.row_shape)
        if self.scaled:
            check_finite(y, "y", torch.float64, allow_nan=True)  # `Source` refuses NaN
            self.mean, self.scale, self.constant = standardization(y, weight)

    def encode(self, y: Any) -> Any:
        values = self.read(y)
        if self.out_features is None:
            self.learn(values, None)
        if self._is_resized(values.shape[1:], self.row_shape):
            return values
        if math.prod(values.shape[1:]) != self.out_features:
            raise ValueError(
                f"y has rows of shape {values.shape[1:]}, but the net was fitted on rows of shape "
                f"{self.row_shape}."
            )
        values = values.reshape(len(values), *self.row_shape)
        if self.scaled:
            values = values - self.mean
            values /= self.scale
        return values

    def decode(self, y: Any) -> Any:
        return to_numpy(y) * self.scale + self.mean if self.scaled else to_numpy(y)

    def in_target_units(self, output: Any, target: Any) -> tuple[Any, Any]:
        if not self.scaled:
            return super().in_target_units(output, target)
        both = (main_output(output).reshape(target.shape), target)
        output, y = (torch.as_tensor(self.decode(each)).to(target) for each in both)
        return output, y

    def default_criterion(self) -> Any:
        return nn.MSELoss

    def read_criterion(self, loss: Loss) -> None:
        self.log_rates = loss.takes_log_rates

    def constant_output(self, y: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        mean = super().constant_output(y, like)
        return mean.log() if self.log_rates else mean

    def inspect_output(self, output: Any, y: Any, loss: Loss, trials: Trials) -> None:
        if loss.kind is None and loss.criterion is not None:
            super().inspect_output(output, y, loss, trials)
        with contextlib.suppress(TypeError):  # a loss of one's own may take any object
            shape = tuple(main_output(output).shape[1:])
            self.output_shape = shape if long_axes(shape) == long_axes(self.row_shape) else None
        if loss.kind == "binary_logits":
            warn(
                "Under this criterion the module's outputs are logits, and so are the predictions. "
                "To predict in the units of y, end the module in a sigmoid, and use nn.BCELoss."
            )
        if self.scaled and self.output_shape is not None:
            # ELU and tanh stop at -1. Without a floor, one of the first trials ends this.
            lows = itertools.takewhile(lambda values: values.min() > -1.01, trials(False))
            if len(list(lows)) > TRIALS:
                warn(
                    "scale_target makes the targets below the mean negative, but the module's "
                    "output has a floor, as after a ReLU, softplus or sigmoid. Leave out that last "
                    "function, or set scale_target=False."
                )

    def loss(self, loss: Loss, output: Any, batch: Batch) -> torch.Tensor:
        output = loss.input(with_row_axis(output) if batch.n_rows == 1 else output)
        too_narrow = isinstance(output, torch.Tensor) and output.numel() < batch.y.numel()
        if loss.kind is None and not too_narrow:  # a wider output may hold variances, say
            return loss(*paired(output, batch.y, self.reshaped), batch.weight)
        if output.ndim == 2 < batch.y.ndim and output.numel() == batch.y.numel():
            output = output.reshape(batch.y.shape)  # as from a module built with `out_features`
        return loss(in_shape_of(output, batch.y), batch.y, batch.weight)

    def predictions(self, output: Any) -> np.ndarray:
        """Turn a batch's output into targets, in the shape and units of `y`."""
        values = without_nan(output, finite=True)
        values = values.exp() if self.log_rates else values
        if self.out_features is None:  # built by `initialize`, without targets
            return to_numpy(values)
        if self._is_resized(values.shape[1:], self.output_shape):
            return to_numpy(values).reshape(-1, *self._row_shape_of(values))
        rows = self.decode(self._in_rows(values, self.row_shape))
        # A constant target has no scale that could shrink the module's error to its units.
        is_partly_known = self.scaled and np.count_nonzero(self.constant)
        return np.where(self.constant, self.mean, rows) if is_partly_known else rows

    def head(self, output: Any, method: str) -> torch.Tensor:
        values = main_output(output)
        values = values.exp() if self.log_rates else values
        if self.out_features is None:
            return values
        if not self.scaled:
            return self._in_rows(values, self._row_shape_of(values))
        self._is_resized(values.shape[1:], self.output_shape)  # refuses other sizes
        values = self._in_rows(values, self.row_shape)
        values = values.double()  # as in `predict`: float32 would lose much beside a large mean
        scale, mean = map(values.new_tensor, (self.scale * ~self.constant, self.mean))
        return values * scale + mean

    def _in_rows(self, values: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        if math.prod(values.shape[1:]) != math.prod(shape):
            raise ValueError(
                f"The module returns rows of shape {tuple(values.shape[1:])}, but y had rows of "
                f"shape {self.row_shape}. Use `forward` for the raw output."
            )
        return values.reshape(-1, *shape)

    def _row_shape_of(self, values: torch.Tensor) -> tuple[int, ...]:
        """Return the axes of a row of `y`, in the lengths that the output has now."""
        fitted = self.output_shape
        if fitted is None or len(fitted) != values.ndim - 1:
            return self.row_shape
        lengths = (n for n, then in zip(values.shape[1:], fitted, strict=True) if then != 1)
        return tuple(1 if n == 1 else next(lengths) for n in self.row_shape)

    def _is_resized(self, shape: Sequence[int], fitted: tuple[int, ...] | None) -> bool:
        """Tell whether rows have the `fitted` axes in other lengths, as larger images do."""
        if shape == fitted or fitted is None or self.output_shape is None:
            return False
        if [n == 1 for n in shape] != [n == 1 for n in fitted]:
            return False
        if self.scaled:
            raise ValueError(
                f"scale_target has learned a scale per target in rows of shape {fitted}, so it "
                f"cannot serve rows of shape {tuple(shape)}. Fit with scale_target=False."
            )
        return True
