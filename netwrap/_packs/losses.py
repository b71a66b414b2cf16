"""The loss of each member of a pack."""

from typing import Any

import torch
from torch import nn
from torch.func import vmap
from torch.nn import functional as F

from netwrap._data.batch import Batch
from netwrap._model.model import Model
from netwrap._packs.functions import KnownFunctions
from netwrap._tasks.classification import Classification
from netwrap._utils.accumulators import per_weight


def batched_loss(model: Model, output: Any, y: Any, weight: Any, n_rows: int) -> Any:
    """Return each member's loss, and the weight of its batch among the epoch's."""
    if weight is None and _is_plain_cross_entropy(model, output, y):
        # vmap would put the classes on the last axis, where torch vectorizes poorly.
        return F.cross_entropy(output.mT, y, reduction="none").mean(1), n_rows

    def one(output: Any, y: Any, weight: Any) -> Any:
        batch = Batch(None, y, weight, n_rows)
        with KnownFunctions():
            loss = model.task.loss(model.loss, output, batch)
        return loss, torch.as_tensor(model.total_weight(batch))

    return vmap(one, (0, None if y is None else 0, None if weight is None else 0))(
        output, y, weight
    )


def _is_plain_cross_entropy(model: Model, output: Any, y: Any) -> bool:
    task, criterion = model.task, model.loss.criterion
    return (
        type(task) is Classification
        and task.output == "logits"
        and type(criterion) is nn.CrossEntropyLoss
        and criterion.weight is None
        and (criterion.reduction, criterion.label_smoothing) == ("mean", 0)
        and criterion.ignore_index < 0
        and isinstance(output, torch.Tensor)
        and output.shape == (*y.shape, len(task.classes))
    )


def relative_weights(model: Model, y: Any, weights: Any, n_rows: int, means: Any) -> torch.Tensor:
    """Return the factors by which single fits would scale their gradients, for `weights`."""

    def unweighted(y: Any) -> torch.Tensor:
        batch = Batch(None, y, None, n_rows)
        return torch.as_tensor(model.task.unweighted_total(model.loss, batch))

    totals = n_rows if y is None else vmap(unweighted)(y).to(means)
    # A mean of 0 stands for a member whose batches all weigh the same.
    return per_weight(weights, totals * means).where(means > 0, 1)
