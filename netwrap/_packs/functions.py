"""The torch functions that are known to act under `vmap` as they do on one member's tensors."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from netwrap._packs.fits import Unpackable

# Beside those that torch tags as pointwise. Under `vmap`, a tensor has no `requires_grad` or hooks
# of its own, so nothing that looks at autograd is here. `vmap` itself refuses to read a member's
# values (`item`), and dropout that `InPack` has not replaced.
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


class KnownFunctions(TorchFunctionMode):
    """Refuses all other functions, at whichever step they are first called.

    An error counts even if the user's code catches it: alone, the member may not have had it.
    """

    _error: Exception | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._call(func, args, kwargs or {})
        except Exception as error:
            self._error = error
            raise

    def __exit__(self, kind: Any, error: Any, trace: Any) -> None:
        super().__exit__(kind, error, trace)
        if error is None and self._error is not None:
            raise self._error

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func not in _OWN_VERSIONS and not _is_known(func):
            raise Unpackable(f"{name_of(func)} is not known to act in a pack as it does alone")
        return _OWN_VERSIONS.get(func, func)(*args, **kwargs)


def name_of(func: Any) -> str:
    """Return the name of a function, method or property, without underscores around it."""
    name = getattr(func, "__name__", repr(func))
    return str(func.__self__.__name__ if name == "__get__" else name).strip("_")


@functools.lru_cache(1024)
def _is_known(func: Any) -> bool:
    if name_of(func) in _KNOWN.split():
        return True
    operator: Any = getattr(torch.ops.aten, name_of(func), None)
    overloads = operator.overloads() if hasattr(operator, "overloads") else ()
    return any(torch.Tag.pointwise in getattr(operator, each).tags for each in overloads)


def _in_range(indices: Tensor, size: int) -> Tensor:
    """Raise for an index outside `range(size)`, which `vmap` would take for a neighbour's."""
    valid = torch.arange(size, device=indices.device)
    return valid.index_select(0, indices.flatten()).view(indices.shape)


def _embedding(
    indices: Tensor, weight: Tensor, padding_idx: int | None, norm_type: float, **options: Any
) -> Tensor:
    """Look up rows. `vmap` joins all members' tables, and would keep only the first padding row."""
    if options != {"max_norm": None, "scale_grad_by_freq": False, "sparse": False}:
        raise Unpackable("an embedding has max_norm, scale_grad_by_freq or sparse gradients")
    rows = F.embedding(_in_range(indices, len(weight)), weight)
    if padding_idx is None:
        return rows
    is_padding = indices == range(len(weight))[padding_idx]
    return torch.where(is_padding[..., None], rows.detach(), rows)


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    return F.one_hot(_in_range(tensor, num_classes), num_classes)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Add the bias to the product. `vmap` would scale it first, and add into new memory."""
    return input @ weight.t() if bias is None else input @ weight.t() + bias


def _gaussian_nll(
    mean: Tensor, y: Tensor, var: Tensor, full: bool, eps: float, reduction: str
) -> Tensor:
    """Leave out torch's check for negative variances, which reads their values."""
    var = var + (var.clamp(min=eps) - var).detach()
    each = (var.log() + (mean - y).square() / var + full * math.log(2 * math.pi)) / 2
    return each if reduction == "none" else getattr(each, reduction)()


_OWN_VERSIONS: dict[Any, Any] = {
    F.linear: _linear,
    F.embedding: _embedding,
    F.one_hot: _one_hot,
    F.gaussian_nll_loss: _gaussian_nll,
}
