"""The forward pass and the loss of all members at once, under `torch.vmap`.

One member's code runs on tensors that have a first axis for the members. Here `batch` holds the
batches of all members, and its `n_rows` counts the rows of each.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.nn import functional as F

from netwrap._data.batch import Batch
from netwrap._estimators.base import BaseNet
from netwrap._model.inference import call
from netwrap._model.means import as_output
from netwrap._model.model import Model
from netwrap._packs.draws import Randomness
from netwrap._packs.eligibility import WEIGHT_LISTS
from netwrap._packs.fits import Unpackable
from netwrap._packs.functions import KnownFunctions, ModuleFunctions
from netwrap._tasks.classification import Classification
from netwrap._utils.accumulators import per_weight
from netwrap._utils.nested import leaves
from netwrap._utils.types import Nested


class BatchedModule(NamedTuple):
    """One member's module, with the tensors and the random numbers of all."""

    module: nn.Module
    tensors: dict[str, Tensor]
    randomness: Randomness
    # Unless this is `None`, `X` and the tensors with these names end in columns of zeros.
    padded_names: Sequence[str] | None = None


class Losses(NamedTuple):
    """What a step gives for each member."""

    entries: dict[str, Tensor]  # "loss", and what else goes to the history
    batch_weights: Tensor | int  # among the batches of its epoch


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return a module's parameters and buffers by name. Tied ones come once."""
    return dict(module.named_parameters()) | dict(module.named_buffers())


def batched_losses(
    model: Model, own_net: BaseNet | None, batched: BatchedModule, batch: Batch
) -> Losses:
    """Run the module and the loss, which is that of `own_net` if the user has overridden it."""
    if own_net is not None:
        return _own_losses(model, own_net, batched, batch)
    output = _map(lambda X, y: call(batched.module, X), batched, batch.X, None)
    losses, batch_weights = _stock_losses(model, output, batch)
    return Losses({"loss": losses}, batch_weights)


def batched_gradients(losses: Tensor, stacks: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return the gradient of each member's loss for its own part of `stacks`."""
    grads = torch.autograd.grad(losses, stacks, torch.ones_like(losses), allow_unused=True)
    if any(grad is None for grad in grads):
        raise Unpackable("the loss does not depend on all trainable parameters")
    return grads


# Running the user's code


class _Caller(nn.Module):
    """Lets `functional_call` lend tensors to a module while any function runs."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, function: Callable[[], Nested]) -> Nested:
        return function()


def _map(
    function: Callable[[Nested, Nested], Nested], batched: BatchedModule, X: Nested, y: Nested
) -> Nested:
    """Call `function` on each member's part of `X` and `y`, while the module has its tensors."""
    names = _names_by_attribute(batched.module)
    caller = _Caller(batched.module)

    def of_member(tensors: dict[str, Tensor], X: Nested, y: Nested) -> Nested:
        attributes = {path: tensors[name] for path, name in names.items()}
        padded = []
        if batched.padded_names is not None:
            padded = [X, *(tensors[name] for name in batched.padded_names)]
        randomness = dataclasses.replace(batched.randomness, mapped=next(iter(tensors.values())))

        def run() -> Nested:
            with ModuleFunctions(randomness, padded):
                return function(X, y)

        # torch's tying would leave our tensors behind in a layer that is registered twice.
        output = functional_call(caller, attributes, (run,), tie_weights=False)
        # `functional_call` writes what the module has assigned into the dict that it got.
        if any(attributes[path] is not tensors[name] for path, name in names.items()):
            raise Unpackable("the module replaces a buffer or a parameter while it runs")
        if any(leaf is tensor for tensor in padded for leaf in leaves(output)):
            raise Unpackable("the module returns inputs whose widths differ")
        return output

    # Any other random operation is an error, as its draws would depend on the other members.
    axes = (0, 0, None if y is None else 0)
    with _keeping_weight_lists(batched.module):
        return vmap(of_member, axes, randomness="error")(batched.tensors, X, y)


@contextlib.contextmanager
def _keeping_weight_lists(module: nn.Module) -> Iterator[None]:
    """Put back the lists that a recurrent layer makes anew when it finds other weights."""
    layers = [vars(layer) for layer in module.modules() if isinstance(layer, nn.RNNBase)]
    lists = [{name: layer[name] for name in WEIGHT_LISTS if name in layer} for layer in layers]
    try:
        yield
    finally:
        for layer, kept in zip(layers, lists, strict=True):
            layer.update(kept)


def _names_by_attribute(module: nn.Module) -> dict[str, str]:
    """Map the path of each tensor in a `_Caller` to the tensor's name, which tied ones share."""
    name_by_id = {id(tensor): name for name, tensor in named_tensors(module).items()}
    names = {}
    for prefix, layer in module.named_modules(prefix="module"):
        for path, tensor in (
            *layer.named_parameters(prefix, recurse=False, remove_duplicate=False),
            *layer.named_buffers(prefix, recurse=False, remove_duplicate=False),
        ):
            names[path] = name_by_id[id(tensor)]
    return names


# The loss


def _own_losses(model: Model, net: BaseNet, batched: BatchedModule, batch: Batch) -> Losses:
    def loss_of_member(X: Nested, y: Nested) -> tuple[dict[str, Tensor], Tensor]:
        members_batch = Batch(X, y, None, batch.n_rows)
        output = as_output(net.compute_loss(members_batch))
        entries = {name: _as_mean(value) for name, value in output.items() if name != "y_pred"}
        return entries, torch.as_tensor(model.total_weight(members_batch))

    return Losses(*_map(loss_of_member, batched, batch.X, batch.y))


def _as_mean(value: object) -> Tensor:
    """Reduce an entry of the loss as the history does."""
    if not isinstance(value, Tensor):
        return torch.tensor(value, dtype=torch.float64)
    return value.float().mean() if value.ndim else value


def _stock_losses(model: Model, output: Nested, batch: Batch) -> tuple[Tensor, Tensor | int]:
    """Return each member's loss, and the weight of its batch among the epoch's."""
    if batch.weight is None and _is_plain_cross_entropy(model, output, batch.y):
        # vmap would put the classes on the last axis, where torch vectorizes poorly.
        by_row = F.cross_entropy(output.mT, batch.y, reduction="none")
        return by_row.mean(1), batch.n_rows

    def loss_of_member(output: Nested, y: Nested, weight: Tensor | None) -> tuple[Tensor, Tensor]:
        members_batch = Batch(None, y, weight, batch.n_rows)
        with KnownFunctions():
            loss = model.task.loss(model.loss, output, members_batch)
        return loss, torch.as_tensor(model.total_weight(members_batch))

    y_axis = None if batch.y is None else 0
    weight_axis = None if batch.weight is None else 0
    return vmap(loss_of_member, (0, y_axis, weight_axis))(output, batch.y, batch.weight)


def _is_plain_cross_entropy(model: Model, output: Nested, y: Nested) -> bool:
    task = model.task
    criterion = model.loss.criterion
    return (
        type(task) is Classification
        and task.output == "logits"
        and type(criterion) is nn.CrossEntropyLoss
        and criterion.weight is None
        and criterion.reduction == "mean"
        and criterion.label_smoothing == 0
        and criterion.ignore_index < 0
        and isinstance(output, Tensor)
        and output.shape == (*y.shape, len(task.classes))
    )


def relative_weights(
    model: Model, batch: Batch, batch_weights: Tensor | int, mean_weights: Tensor
) -> Tensor:
    """Return the factors by which plain fits would scale their gradients.

    Each is the weight of a member's batch, over what it would be if its rows had the mean weight.
    """

    def unweighted_total(y: Nested) -> Tensor:
        members_batch = Batch(None, y, None, batch.n_rows)
        return torch.as_tensor(model.task.unweighted_total(model.loss, members_batch))

    totals: Tensor | int = batch.n_rows
    if batch.y is not None:
        totals = vmap(unweighted_total)(batch.y).to(mean_weights)
    factors = per_weight(batch_weights, totals * mean_weights)
    # A mean of 0 stands for a member whose batches all weigh the same.
    return factors.where(mean_weights > 0, 1)
