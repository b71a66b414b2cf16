"""Replacements for functions that `vmap` would run wrongly, slowly or not at all.

They have the arguments that torch passes on to a `TorchFunctionMode`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from netwrap._packs.fits import Unpackable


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
    # As one matrix, or `vmap` may repeat the weight along the other axes.
    rows = input.flatten(0, -2) if input.ndim > 2 else input
    product = rows @ weight.t()
    if bias is not None:
        product = product + bias
    return product.unflatten(0, input.shape[:-1]) if input.ndim > 2 else product


def _layer_norm(
    input: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """Normalize with weights of one, as torch's kernel is vectorized only if it has weights."""
    ones = torch.ones(shape, dtype=input.dtype, device=input.device)
    result = F.layer_norm(input, shape, ones, torch.zeros_like(ones), eps)
    if weight is not None:
        result = result * weight
    return result if bias is None else result + bias


def _column_stack(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([x if x.ndim > 1 else x.reshape(-1, 1) for x in tensors], 1)


def _in_place(
    function: Callable[..., Tensor], x: Tensor, *args: object, **kwargs: object
) -> Tensor:
    return x.copy_(function(x.clone(), *args, **kwargs))  # the backward pass needs the old values


# Losses


def _reduce(
    losses: Tensor, reduction: str, size_average: object = None, reduce: object = None
) -> Tensor:
    if size_average is not None or reduce is not None:
        raise Unpackable("the loss has size_average or reduce")
    if reduction == "none":
        return losses
    if reduction == "batchmean":
        return losses.sum() / (len(losses) if losses.ndim else 1)
    return getattr(losses, reduction)()  # "mean" or "sum"


def _kl_div(input: Tensor, target: Tensor, log_target: bool, **reducing: Any) -> Tensor:
    if log_target:
        return _reduce(target.exp() * (target - input), **reducing)
    return _reduce(torch.xlogy(target, target) - target * input, **reducing)


def _soft_margin(input: Tensor, target: Tensor, **reducing: Any) -> Tensor:
    return _reduce(torch.log1p(torch.exp(-target * input)), **reducing)


def _margin_ranking(
    first: Tensor, second: Tensor, target: Tensor, margin: float, **reducing: Any
) -> Tensor:
    return _reduce((margin - target * (first - second)).clamp_min(0), **reducing)


def _multi_margin(
    input: Tensor, target: Tensor, p: int, margin: float, weight: Tensor | None, **reducing: Any
) -> Tensor:
    labels = target.view(*input.shape[:-1], 1)
    shortfalls = (margin - input.gather(-1, labels) + input).relu() ** p
    losses = shortfalls.scatter(-1, labels, 0).mean(-1)
    if weight is not None:
        losses = losses * weight[labels[..., 0]]
    return _reduce(losses, **reducing)


def _triplet_margin(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float,
    p: float,
    eps: float,
    swap: bool,
    **reducing: Any,
) -> Tensor:
    distance = functools.partial(F.pairwise_distance, p=p, eps=eps)
    to_negative = distance(anchor, negative)
    if swap:
        to_negative = torch.minimum(to_negative, distance(positive, negative))
    return _reduce((margin + distance(anchor, positive) - to_negative).clamp_min(0), **reducing)


def _gaussian_nll(
    mean: Tensor, y: Tensor, var: Tensor, full: bool, eps: float, reduction: str
) -> Tensor:
    """Leave out torch's check for negative variances, which reads their values."""
    var = var + (var.clamp(min=eps) - var).detach()  # as in torch, the gradient ignores the clamp
    constant = math.log(2 * math.pi) if full else 0.0
    losses = (var.log() + (mean - y).square() / var + constant) / 2
    return _reduce(losses, reduction)


REPLACEMENTS: dict[object, Callable[..., object]] = {
    F.linear: _linear,
    F.embedding: _embedding,
    F.one_hot: _one_hot,
    F.layer_norm: _layer_norm,
    torch.column_stack: _column_stack,
    Tensor.clamp_: functools.partial(_in_place, Tensor.clamp),
    Tensor.scatter_: functools.partial(_in_place, Tensor.scatter),
    F.kl_div: _kl_div,
    F.soft_margin_loss: _soft_margin,
    F.margin_ranking_loss: _margin_ranking,
    F.multi_margin_loss: _multi_margin,
    F.triplet_margin_loss: _triplet_margin,
    F.gaussian_nll_loss: _gaussian_nll,
}
