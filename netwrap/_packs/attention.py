"""torch's own attention and its masks, by formula, as `vmap` cannot batch the fused kernels."""

import math

import torch
from torch import Tensor

from netwrap._kernels.softmax import VECTOR_LENGTH
from netwrap._packs.draws import Randomness
from netwrap._packs.dropout import Rate, factors_like, rates_of
from netwrap._packs.fits import Unpackable


def attention(
    randomness: Randomness,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: Rate = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Return what `F.scaled_dot_product_attention` gives each member, with torch's kernels."""
    rates = [float(rate) for rate in rates_of(randomness, dropout_p)]
    if enable_gqa or not query.shape[:-2] == key.shape[:-2] == value.shape[:-2]:
        raise Unpackable("attention shares keys among heads or rows")
    if attn_mask is not None and (is_causal or attn_mask.dtype not in (torch.bool, query.dtype)):
        raise Unpackable("attention has two masks, or one of another dtype")
    if any(rates) and not query.is_cpu:
        raise Unpackable("a GPU draws the dropout of attention inside its kernel")

    if scale is None:
        scale = 1 / math.sqrt(query.shape[-1])
    scores = (query * scale) @ key.mT
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=query.device).tril()
    sees_nothing = None
    if attn_mask is not None:
        bias = attn_mask
        if attn_mask.dtype == torch.bool:
            bias = torch.where(attn_mask, 0.0, -math.inf).to(query.dtype)
        # A query whose keys are all masked gets zeros from torch, and not the NaN of a softmax.
        sees_nothing = bias.isneginf().all(-1, keepdim=True)
        scores = scores + bias.masked_fill(sees_nothing, 0)

    axis = 0 if key.shape[-2] < VECTOR_LENGTH else -1  # see `netwrap._kernels.softmax`
    weights = scores.movedim(-1, axis).softmax(axis)
    if any(rates):
        weights = weights * factors_like(randomness, scores, rates).movedim(-1, axis)
    result = weights.movedim(axis, -1).contiguous() @ value
    return result if sees_nothing is None else result.masked_fill(sees_nothing, 0)
