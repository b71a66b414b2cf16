"""An autoencoder's targets, and its loss on each row."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from netwrap._data.batches import in_order
from netwrap._data.columns import as_column, to_numpy
from netwrap._data.rows import Rows, map_fields
from netwrap._estimators.base import BaseNet
from netwrap._model.inference import call
from netwrap._model.means import as_output
from netwrap._tasks.loss import Loss
from netwrap._training.state import STEPS


def as_own_target(net: BaseNet, X: Any) -> tuple[Any, Any]:
    """Return the `X` and `y` with which `net` learns to give back its input."""
    data = X.data if isinstance(X, Rows) else X
    if isinstance(data, DataLoader | IterableDataset):
        raise ValueError(
            "target='X' takes arrays or a Dataset with rows to index. Pass the loader's dataset; "
            "or let the stream yield (x, x), and set target='y'."
        )
    if net._configure().recipes["module"].asks_for_table:
        raise ValueError(
            "target='X' cannot rebuild a raw table, which the module sees only encoded. Encode and "
            "scale the columns in a Pipeline, and use a module that does not require cardinalities."
        )
    if isinstance(data, Dataset):
        return _Twice(data), None
    criterion = net.get_params()["criterion"]
    are_classes = criterion == "module" or Loss(criterion).takes_classes

    def target(field: Any) -> Any:
        column = as_column(field, "X")
        if isinstance(column, torch.Tensor):
            column = to_numpy(column)
        # Counts and pixels would pass for class numbers.
        return column if are_classes or column.dtype.kind == "f" else column.astype(np.float32)

    return X, map_fields(target, data)


class _Twice(Dataset[Any]):
    """A dataset whose inputs take the place of its targets."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, row: int) -> Any:
        item = self.dataset[row]
        return (item[0], item[0], *item[2:]) if isinstance(item, tuple | list) else (item, item)


class _RowLoss(Loss):
    """One of torch's elementwise criteria, reduced within each row."""

    def __call__(self, output: Any, target: Any, weight: torch.Tensor | None) -> torch.Tensor:
        each: torch.Tensor = self._unreduced()(output, target).reshape(len(target), -1)
        return each.sum(1) if self.sums else each.mean(1)


def row_losses(net: BaseNet, X: Any) -> np.ndarray:
    """Return the loss that each row has as a batch of its own."""
    model = net._ready()
    X, y = as_own_target(net, X)
    source, loss = model.source(X, y, None), _RowLoss(model.loss.criterion)
    net._outputs(source)  # runs nothing but the first look at a module that has seen no rows
    is_plain = loss.kind in ("elementwise", "binary_logits") and loss.is_torchs
    at_once = is_plain and not model.config.overrides(*STEPS)

    def measure(batch: Any) -> Any:
        if at_once:
            return model.task.loss(loss, call(model.components["module"], batch.X), batch)
        output = as_output(net.valid_step(batch))
        return output["task_loss" if "task_loss" in output else "loss"][None]  # no critic's term

    batches = in_order(
        source, model.chunk_rows(source.inputs) if at_once else 1, model.runtime.place
    )
    with model.evaluating(), model.runtime.autocast():
        return np.concatenate([to_numpy(model.measure(measure, x)) for x in batches])
