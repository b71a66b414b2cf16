"""The forward pass and the loss of all members at once, under `torch.vmap`.

One member's code runs on tensors that have a first axis for the members. `vmap` does not give every
torch function the meaning that it has alone, so only those run that are known to keep it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from netwrap._data.batch import Batch
from netwrap._model.inference import call
from netwrap._model.model import Model
from netwrap._packs.dropout import BatchedDropout, Generators
from netwrap._packs.fits import Unpackable
from netwrap._packs.replay import AsOneCall
from netwrap._tasks.classification import Classification
from netwrap._utils.accumulators import per_weight
from netwrap._utils.nested import leaves
from netwrap._utils.types import Nested

# A function, a method or the getter of a property, as a `TorchFunctionMode` gets it.
TorchFunction = Callable[..., object]

# The known functions, beside those that torch tags as pointwise. Under `vmap`, a tensor has no
# `requires_grad` or hooks, so nothing that looks at autograd is here. `vmap` itself refuses to read
# a member's values (`item`), and dropout that `BatchedDropout` has not replaced.
_KNOWN = """
    shape size dim ndim numel len dtype device is_floating_point is_nested is_cpu is_cuda item
    tolist bool int long float double to type type_as detach contiguous copy set_grad_enabled
    element_size itemsize promote_types result_type is_complex is_tensor layout index float_power
    tensor as_tensor arange linspace eye zeros ones full empty zeros_like ones_like full_like
    empty_like new_tensor new_zeros new_ones new_full new_empty zero fill
    view view_as reshape reshape_as flatten unflatten squeeze unsqueeze expand expand_as repeat tile
    repeat_interleave broadcast_to broadcast_tensors T mT t transpose swapaxes permute movedim flip
    roll cat concat concatenate stack hstack vstack column_stack split chunk unbind narrow select
    getitem setitem index_select gather take_along_dim scatter scatter_add masked_fill unfold pad
    tril triu diag diagonal diag_embed pixel_shuffle interpolate
    less greater arctan negative absolute special_expit special_logit
    radd rsub rmul rdiv rpow rmatmul and or xor invert iand ior floordiv floor_divide multiply
    divide subtract sum nansum mean nanmean prod std var std_mean var_mean median max min amax amin
    argmax argmin all any norm linalg_norm linalg_vector_norm logsumexp cumsum cumprod diff sort
    argsort topk matmul mm bmm mv dot outer addmm baddbmm einsum tensordot cdist linear bilinear
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d adaptive_max_pool1d
    adaptive_max_pool2d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
    batch_norm layer_norm group_norm instance_norm rms_norm local_response_norm normalize
    dropout dropout1d dropout2d dropout3d softmax log_softmax softmin relu6 leaky_relu prelu elu
    selu celu gelu glu mish softplus softsign log_sigmoid hardtanh hardswish hardsigmoid hardshrink
    softshrink tanhshrink threshold cosine_similarity pairwise_distance
    cross_entropy nll_loss binary_cross_entropy binary_cross_entropy_with_logits kl_div mse_loss
    l1_loss smooth_l1_loss huber_loss poisson_nll_loss soft_margin_loss multilabel_soft_margin_loss
"""
# What may be applied to a padded tensor: the first cannot show the padding, and the second are
# harmless where they return the tensor itself.
_BLIND_TO_WIDTH = ("dim", "ndim", "len", "dtype", "device", "is_floating_point")
_MAY_DO_NOTHING = ("to", "float", "double", "type_as", "contiguous", "flatten")


# The forward pass


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return a module's parameters and buffers by name. Tied ones come once."""
    return dict(module.named_parameters()) | dict(module.named_buffers())


def batched_forward(
    module: nn.Module,
    tensors: dict[str, Tensor],
    X: Nested,
    generators: Generators,
    as_one_call: AsOneCall,
    padded_names: Sequence[str] | None,
) -> Nested:
    """Run `module` on each member's part of `tensors` and `X`.

    Unless `padded_names` is `None`, `X` and the tensors with these names end in columns of zeros.
    """
    names = _names_by_attribute(module)

    def forward_of_member(tensors: dict[str, Tensor], X: Nested) -> Nested:
        attributes = {path: tensors[name] for path, name in names.items()}
        padded = []
        if padded_names is not None:
            padded = [X, *(tensors[name] for name in padded_names)]

        def forward(*args: object, **kwargs: object) -> Nested:
            # torch's tying would leave our tensors behind in a layer that is registered twice.
            return functional_call(module, attributes, args, kwargs, tie_weights=False)

        any_tensor = next(iter(tensors.values()))
        with _ForwardFunctions(BatchedDropout(any_tensor, generators, as_one_call), padded):
            output = call(forward, X)
        # `functional_call` writes what the module has assigned into the dict that it got.
        if any(attributes[path] is not tensors[name] for path, name in names.items()):
            raise Unpackable("the module replaces a buffer or a parameter while it runs")
        if any(leaf is tensor for tensor in padded for leaf in leaves(output)):
            raise Unpackable("the module returns inputs whose widths differ")
        return output

    # Any other random operation is an error, as its draws would depend on the other members.
    return vmap(forward_of_member, randomness="error")(tensors, X)


def _names_by_attribute(module: nn.Module) -> dict[str, str]:
    """Map each attribute that holds a tensor to the tensor's name, which differs for tied ones."""
    name_by_id = {id(tensor): name for name, tensor in named_tensors(module).items()}
    names = {}
    for prefix, layer in module.named_modules():
        for path, tensor in (
            *layer.named_parameters(prefix, recurse=False, remove_duplicate=False),
            *layer.named_buffers(prefix, recurse=False, remove_duplicate=False),
        ):
            names[path] = name_by_id[id(tensor)]
    return names


# The loss. Here `batch` holds the batches of all members, and `n_rows` counts the rows of each.


def batched_loss(model: Model, output: Nested, batch: Batch) -> tuple[Tensor, Tensor | int]:
    """Return each member's loss, and the weight of its batch among the epoch's."""
    if batch.weight is None and _is_plain_cross_entropy(model, output, batch.y):
        # vmap would put the classes on the last axis, where torch vectorizes poorly.
        by_row = F.cross_entropy(output.mT, batch.y, reduction="none")
        return by_row.mean(1), batch.n_rows

    def loss_of_member(output: Nested, y: Nested, weight: Tensor | None) -> tuple[Tensor, Tensor]:
        members_batch = Batch(None, y, weight, batch.n_rows)
        with _KnownFunctions():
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


# The functions that may run


class _KnownFunctions(TorchFunctionMode):
    """Refuses all other functions, at whichever step they are first called.

    An error counts even if the user's code catches it: alone, the member may not have had it.
    """

    _error: Exception | None = None

    def __torch_function__(
        self,
        func: TorchFunction,
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        try:
            return self._call(func, args, kwargs or {})
        except Exception as error:
            self._error = error
            raise

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        super().__exit__(error_type, error, traceback)
        if error is None and self._error is not None:
            raise self._error

    def _call(
        self, function: TorchFunction, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        if function in _REPLACEMENTS:
            return _REPLACEMENTS[function](*args, **kwargs)
        if not _is_known(function):
            raise Unpackable(f"{_name_of(function)} is not known to act in a pack as it does alone")
        return function(*args, **kwargs)


class _ForwardFunctions(_KnownFunctions):
    """Also replaces dropout, and keeps the module from seeing the zeros in `padded` tensors."""

    def __init__(self, dropout: BatchedDropout, padded: Sequence[Tensor]) -> None:
        super().__init__()
        self._dropout = dropout
        self._padded = padded

    def _call(
        self, function: TorchFunction, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> object:
        result: object
        if self._dropout.replaces(function, args):
            result = self._dropout.apply(function, *args, **kwargs)
        else:
            result = super()._call(function, args, kwargs)
        if self._padded:
            self._check_padding(function, args, kwargs, result)
        return result

    def _check_padding(
        self,
        function: TorchFunction,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: object,
    ) -> None:
        """Refuse a call whose result may show the padding."""
        arguments: list[object] = []
        for argument in (*args, *kwargs.values()):
            if type(argument) in (list, tuple):  # as `torch.cat` takes them
                arguments.extend(argument)
            else:
                arguments.append(argument)
        padded_ids = {id(tensor) for tensor in self._padded}
        are_padded = [id(argument) in padded_ids for argument in arguments]
        if not any(are_padded):
            return

        name = _name_of(function)
        if function is F.linear and len(args) > 1 and are_padded[0] and are_padded[1]:
            return  # the zeros of the input meet those of the weight
        if name in _BLIND_TO_WIDTH or (name == "size" and args[1:] == (0,)):
            return
        if name in _MAY_DO_NOTHING and result is args[0]:
            return
        raise Unpackable(f"{name} is applied to inputs whose widths differ")


def _name_of(function: Any) -> str:
    """Return the name of a function, method or property, without underscores around it."""
    name = getattr(function, "__name__", repr(function))
    if name == "__get__":  # of a property
        name = function.__self__.__name__
    return str(name).strip("_")


@functools.lru_cache(1024)
def _is_known(function: TorchFunction) -> bool:
    name = _name_of(function)
    if name in _KNOWN.split():
        return True
    operator = getattr(torch.ops.aten, name, None)
    if operator is None or not hasattr(operator, "overloads"):
        return False
    overloads = [getattr(operator, overload) for overload in operator.overloads()]
    return any(torch.Tag.pointwise in overload.tags for overload in overloads)


# Replacements for functions that `vmap` would run wrongly, slowly or not at all. They have the
# arguments that torch passes on.


def _in_range(indices: Tensor, size: int) -> Tensor:
    """Raise for an index outside `range(size)`, which `vmap` would take for a neighbour's."""
    valid = torch.arange(size, device=indices.device)
    return valid.index_select(0, indices.flatten()).view(indices.shape)


def _embedding(
    indices: Tensor, weight: Tensor, padding_idx: int | None, norm_type: float, **options: object
) -> Tensor:
    """Look up rows. `vmap` joins all members' tables, and would keep only the first padding row."""
    if options != {"max_norm": None, "scale_grad_by_freq": False, "sparse": False}:
        raise Unpackable("an embedding has max_norm, scale_grad_by_freq or sparse gradients")
    rows = F.embedding(_in_range(indices, len(weight)), weight)
    if padding_idx is None:
        return rows
    padding_row = range(len(weight))[padding_idx]  # it may count from the end
    is_padding = indices == padding_row
    return torch.where(is_padding[..., None], rows.detach(), rows)


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    return F.one_hot(_in_range(tensor, num_classes), num_classes)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Add the bias to the product. `vmap` would scale it first, and add into new memory."""
    product = input @ weight.t()
    return product if bias is None else product + bias


def _gaussian_nll(
    mean: Tensor, y: Tensor, var: Tensor, full: bool, eps: float, reduction: str
) -> Tensor:
    """Leave out torch's check for negative variances, which reads their values."""
    var = var + (var.clamp(min=eps) - var).detach()  # as in torch, the gradient ignores the clamp
    constant = math.log(2 * math.pi) if full else 0.0
    losses = (var.log() + (mean - y).square() / var + constant) / 2
    if reduction == "none":
        return losses
    return getattr(losses, reduction)()  # "mean" or "sum"


_REPLACEMENTS: dict[TorchFunction, TorchFunction] = {
    F.linear: _linear,
    F.embedding: _embedding,
    F.one_hot: _one_hot,
    F.gaussian_nll_loss: _gaussian_nll,
}
