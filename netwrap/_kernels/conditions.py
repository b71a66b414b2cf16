"""Which calls a cheaper kernel may take."""

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.overrides import handle_torch_function, has_torch_function


def is_replaceable(*tensors: object) -> bool:
    """Tell whether these are ordinary floats on a CPU, in an ordinary training pass."""
    return torch.is_grad_enabled() and are_ordinary(*tensors)


def are_ordinary(*tensors: object) -> bool:
    """Tell the same, also where gradients are off, as around a frozen part."""
    if torch.is_autocast_enabled("cpu"):
        return False
    return all(map(_is_ordinary, tensors)) and not _may_be_recomputed()


def _is_ordinary(x: object) -> bool:
    if not isinstance(x, Tensor) or type(x) not in (Tensor, nn.Parameter):
        return False
    is_dense = x.is_cpu and x.layout is torch.strided and not x.is_nested
    if not is_dense or x.dtype not in (torch.float32, torch.float64):
        return False
    return not is_transformed(x)


def is_transformed(x: Tensor) -> bool:
    """Tell whether `x` is under `vmap`, `jacrev` or forward-mode differentiation."""
    if has_torch_function((x,)):  # a pack answers for its own `vmap`
        return handle_torch_function(is_transformed, (x,), x)
    return torch.func.debug_unwrap(x) is not x or forward_ad.unpack_dual(x).tangent is not None


def _may_be_recomputed() -> bool:
    """Tell whether activation checkpointing may be on.

    It runs the code again during the backward pass, with torch's own kernels, and needs the same
    masks both times. One of its forms turns gradients off. The other sets hooks on saved tensors,
    and torch refuses to disable those while they are set.
    """
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True
