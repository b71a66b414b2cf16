"""Attention with dropout, for which torch has no fused kernel on a CPU."""

import math

import torch
from torch import Tensor

from netwrap._kernels.conditions import is_replaceable
from netwrap._kernels.dropout import FEWEST_ELEMENTS, factors_like
from netwrap._kernels.softmax import VECTOR_LENGTH


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """Replace `F.scaled_dot_product_attention`."""
    if enable_gqa or not 0 < dropout_p < 1 or not is_replaceable(query, key, value):
        return None
    if not (query.ndim > 2 and query.shape[:-2] == key.shape[:-2] == value.shape[:-2]):
        return None
    n_keys = key.shape[-2]
    if math.prod(query.shape[:-1]) * n_keys < FEWEST_ELEMENTS:
        return None
    if attn_mask is not None and (is_causal or attn_mask.dtype not in (torch.bool, query.dtype)):
        return None  # torch has its own error, or its own cast

    if scale is None:
        scale = 1 / math.sqrt(query.shape[-1])
    scores = (query * scale) @ key.transpose(-2, -1)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device="cpu").tril()
    sees_nothing = None
    if attn_mask is not None:
        bias = _as_bias(attn_mask, query.dtype)
        # A query whose keys are all masked gets zeros from torch, and not the NaN of a softmax.
        sees_nothing = bias.isneginf().all(-1, keepdim=True)
        scores = scores.add_(bias.masked_fill(sees_nothing, 0))

    axis = 0 if n_keys < VECTOR_LENGTH else -1  # see softmax.py
    weights = scores.movedim(-1, axis).softmax(axis)
    weights = weights * factors_like(weights, dropout_p)
    result = weights.movedim(axis, -1).contiguous() @ value
    return result if sees_nothing is None else result.masked_fill(sees_nothing, 0)


def _as_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -math.inf)
