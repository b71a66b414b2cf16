"""Operations that are compiled or called in another form than they were recorded in."""

from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

_SMALL = 2**20  # multiplications up to which a product's bias is added by the next kernel
_THIN, _TINY = 4, 2**17  # the shortest side and the multiplications of a product that is inlined
# torch's Python functions of these names take the operators' arguments, and parse them faster.
_BOUND = """mm addmm bmm add sub mul div sum cat view expand transpose relu tanh sigmoid ones_like
    _log_softmax _log_softmax_backward_data native_batch_norm native_layer_norm"""


def bound(operation: Any) -> Any:
    """Return the quickest way to call `operation` itself."""
    name, kernel = operation.overloadpacket.__name__, getattr(operation, "_op", operation)
    is_bound = operation.namespace == "aten" and name in _BOUND.split()
    return getattr(torch, name, getattr(Tensor, name, kernel)) if is_bound else kernel


def rewritten(operation: Any, *args: Any, **kwargs: Any) -> Any:
    """Run `operation`, or its equivalent."""
    if operation in (aten.mm.default, aten.addmm.default) and not kwargs and _is_small(*args[-2:]):
        product = _product(*args[-2:])
        return product + args[0] if len(args) == 3 else product
    return operation(*_with_checked_indices(operation, list(args)), **kwargs)


def _is_small(left: Tensor, right: Tensor) -> bool:
    full_precision = left.dtype in (torch.float32, torch.float64)
    return left.is_cpu and full_precision and left.numel() * right.shape[1] <= _SMALL


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Spell out a thin product, as of an output layer, so that it fuses with its neighbours."""
    if min(*left.shape, right.shape[1]) > _THIN or left.numel() * right.shape[1] > _TINY:
        return left @ right
    return (left[:, :, None] * right).sum(1).contiguous()


def _with_checked_indices(operation: Any, args: list[Any]) -> list[Any]:
    """Refuse a label or token out of range, as torch does; compiled code wraps negative ones."""
    forward = operation in (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
    if forward or operation in (aten.nll_loss_backward.default, aten.nll_loss2d_backward.default):
        at = 1 if forward else 2
        size, ignored = args[at - 1].shape[min(1, args[at - 1].ndim - 1)], args[at + 3]
    elif operation is aten.embedding.default:
        at, size, ignored = 1, args[0].shape[0], 0
    elif operation is aten.embedding_dense_backward.default:
        at, size, ignored = 1, args[2], 0
    else:
        return args
    valid = ((args[at] >= 0) & (args[at] < size)) | (args[at] == ignored)
    if forward or operation is aten.embedding.default:
        message = f"A class label or an index is outside 0 to {size - 1}."
        aten._assert_async.msg(valid.all(), message)
    # The compiler may put the assertion last, and its own check can end a threaded process.
    return [*args[:at], torch.where(valid, args[at], 0), *args[at + 1 :]]
