"""One or many numeric targets."""

import math
from typing import Any

import numpy as np
import torch
from torch import nn

from netwrap._data.batch import Batch
from netwrap._data.columns import as_column, check_finite, to_numpy
from netwrap._tasks.general import Task, standardization, without_nan, without_spare_axis
from netwrap._tasks.loss import Loss, in_shape_of, main_output


class Regression(Task):
    """Targets as floats, standardized if `scaled`."""

    kind = "regression"

    def __init__(self, scaled: bool) -> None:
        super().__init__()
        self.scaled = scaled
        self.log_rates = False
        self.row_shape: tuple[int, ...] = ()
        self.mean, self.scale = np.zeros(()), np.ones(())

    @property
    def needs_all_targets(self) -> bool:
        return self.scaled

    def read(self, y: Any) -> Any:
        values = to_numpy(as_column(y, "y"))
        return values if values.dtype.kind == "f" else values.astype(np.float64)

    def learn(self, y: Any, weight: np.ndarray | None) -> None:
        if y is None:
            return
        self.row_shape = y.shape[1:]
        self.out_features = math.prod(self.row_shape)
        if self.scaled:
            check_finite(y, "y", torch.float64)
            self.mean, self.scale = standardization(y, weight)

    def encode(self, y: Any) -> Any:
        values = self.read(y)
        if self.out_features is None:
            self.learn(values, None)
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

    def loss(self, loss: Loss, output: Any, batch: Batch) -> torch.Tensor:
        output = loss.input(output)
        too_narrow = isinstance(output, torch.Tensor) and output.numel() < batch.y.numel()
        if loss.kind is None and not too_narrow:  # a wider output may hold variances, say
            return loss(without_spare_axis(output, batch.y), batch.y, batch.weight)
        if output.ndim == 2 < batch.y.ndim and output.numel() == batch.y.numel():
            output = output.reshape(batch.y.shape)  # as from a module built with `out_features`
        return loss(in_shape_of(output, batch.y), batch.y, batch.weight)

    def predictions(self, output: Any) -> np.ndarray:
        """Turn a batch's output into targets, in the shape and units of `y`."""
        values = without_nan(output, finite=True)
        values = values.exp() if self.log_rates else values
        if self.out_features is None:  # built by `initialize`, without targets
            return to_numpy(values)
        if math.prod(values.shape[1:]) != self.out_features:
            raise ValueError(
                f"The module returns rows of shape {tuple(values.shape[1:])}, but y had rows of "
                f"shape {self.row_shape}. Use `forward` for the raw output."
            )
        return self.decode(values.reshape(-1, *self.row_shape))
