"""An autoencoder's targets, and its loss on each row."""

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from netwrap._data.batch import Batch
from netwrap._data.batches import in_order
from netwrap._data.columns import as_column, to_numpy
from netwrap._data.rows import Rows, map_fields
from netwrap._estimators.base import BaseNet
from netwrap._model.inference import call
from netwrap._model.means import as_output
from netwrap._tasks.loss import Loss
from netwrap._training.state import STEPS
from netwrap._utils.types import Nested, UserData


def with_input_as_target(net: BaseNet, X: UserData) -> tuple[UserData, UserData]:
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

    def target(field: UserData) -> UserData:
        column = as_column(field, "X")
        if isinstance(column, torch.Tensor):
            column = to_numpy(column)
        if are_classes or column.dtype.kind == "f":
            return column
        return column.astype(np.float32)  # counts and pixels would pass for class numbers

    return X, map_fields(target, data)


class _Twice(Dataset[Nested]):
    """A dataset whose inputs take the place of its targets.

    The names of checkpoint folders depend on the name and the file of this class.
    """

    def __init__(self, dataset: UserData) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, row: int) -> tuple[Nested, ...]:
        item = self.dataset[row]
        if not isinstance(item, tuple | list):
            return item, item
        weight = item[2:]  # empty if the item has none
        return item[0], item[0], *weight


class _RowLoss(Loss):
    """One of torch's elementwise criteria, reduced within each row."""

    def __call__(self, output: Nested, target: Nested, weight: torch.Tensor | None) -> torch.Tensor:
        by_row: torch.Tensor = self._unreduced()(output, target).reshape(len(target), -1)
        return by_row.sum(1) if self.sums else by_row.mean(1)


def row_losses(net: BaseNet, X: UserData) -> np.ndarray:
    """Return the loss that each row would have if it were a whole batch."""
    model = net._ready()
    X, y = with_input_as_target(net, X)
    source = model.source(X, y, None)
    row_loss = _RowLoss(model.loss.criterion)
    net._outputs(source)  # runs nothing but the dry run of a module that has seen no rows

    def of_many_rows(batch: Batch) -> torch.Tensor:
        output = call(model.components["module"], batch.X)
        return model.task.loss(row_loss, output, batch)

    def of_one_row(batch: Batch) -> torch.Tensor:
        output = as_output(net.valid_step(batch))
        name = "task_loss" if "task_loss" in output else "loss"  # without a critic's term
        return output[name].unsqueeze(0)

    # Any other loss may mix the rows of a batch, so it gets them one at a time.
    is_elementwise = row_loss.is_torchs and row_loss.kind in ("elementwise", "binary_logits")
    if is_elementwise and not model.config.overrides(*STEPS):
        step = of_many_rows
        size = model.chunk_rows(source.inputs)
    else:
        step = of_one_row
        size = 1
    batches = in_order(source, size, model.runtime.place)
    with model.evaluating(), model.runtime.autocast():
        return np.concatenate([to_numpy(model.measure(step, batch)) for batch in batches])
