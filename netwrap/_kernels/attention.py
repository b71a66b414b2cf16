"""Attention over short sequences, or with dropout, for which a CPU has no fused kernel."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from netwrap._kernels.conditions import is_replaceable
from netwrap._kernels.dropout import FEWEST_ELEMENTS, factors_like
from netwrap._kernels.softmax import VECTOR_LENGTH

_MOST_KEYS_WITHOUT_DROPOUT = 32  # beyond, torch's fused kernel is as fast, and needs less memory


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
    if math.prod(query.shape[:-1]) * key.shape[-2] < FEWEST_ELEMENTS:
        return None
    if attn_mask is not None and (is_causal or not _is_mask(attn_mask, query.dtype)):
        return None  # torch has its own error, or its own cast

    if is_causal:
        lengths = (query.shape[-2], key.shape[-2])
        attn_mask = torch.ones(lengths, dtype=torch.bool, device="cpu").tril()
    bias = attn_mask
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        bias = _as_bias(~attn_mask, query.dtype)
    return _attend_safely(query, key, value, bias, dropout_p, scale)


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    n_heads: int,
    in_weight: Tensor | None,
    in_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_weight: Tensor,
    out_bias: Tensor | None,
    *,
    training: bool,
    key_padding_mask: Tensor | None,
    need_weights: bool,
    attn_mask: Tensor | None,
    is_causal: bool,
    average_attn_weights: bool,
    **rare: Any,
) -> tuple[Tensor, Tensor | None] | None:
    """Replace `F.multi_head_attention_forward`, whose inputs are (length, rows, width)."""
    others = [bias_k, bias_v, add_zero_attn, *rare.values()]
    if not training or any(each is not None and each is not False for each in others):
        return None
    if in_weight is None or not 0 <= dropout_p < 1 or not is_replaceable(query, key, value):
        return None
    if not (query.ndim == 3 and key.shape == value.shape and key.shape[1:] == query.shape[1:]):
        return None
    length, n_rows, _ = query.shape
    sizes = (n_rows, n_heads, length, len(key))
    if query.shape[2] != width or width % n_heads or math.prod(sizes) < FEWEST_ELEMENTS:
        return None
    if not (dropout_p or need_weights) and len(key) > _MOST_KEYS_WITHOUT_DROPOUT:
        return None
    if not _are_usual_masks(attn_mask, key_padding_mask, is_causal, query.dtype, sizes):
        return None

    q, k, v = _project_to_heads(query, key, value, in_weight, in_bias, n_heads)
    bias = None
    if attn_mask is not None:
        bias = attn_mask if attn_mask.ndim == 2 else attn_mask.reshape(sizes)
    if key_padding_mask is not None:
        padding = key_padding_mask[:, None, None]
        bias = padding if bias is None else bias + padding

    weights = None
    if need_weights:
        result, weights = _attend(q, k, v, bias, dropout_p, None)
        if average_attn_weights:
            weights = weights.mean(1)
    elif is_causal and key_padding_mask is None:  # torch then believes the hint, and not the mask
        future = torch.ones(sizes[2:], dtype=torch.bool, device="cpu").triu(1)
        result, _ = _attend(q, k, v, _as_bias(future, q.dtype), dropout_p, None)
    else:
        result = _attend_safely(q, k, v, bias, dropout_p, None)
    joined = result.permute(2, 0, 1, 3).reshape(length, n_rows, width)
    return F.linear(joined, out_weight, out_bias), weights


def _are_usual_masks(
    attn_mask: Tensor | None,
    padding_mask: Tensor | None,
    is_causal: bool,
    dtype: torch.dtype,
    sizes: tuple[int, int, int, int],
) -> bool:
    """Tell whether the masks are as `nn.MultiheadAttention` passes them: biases of these sizes."""
    n_rows, n_heads, length, n_keys = sizes
    if attn_mask is None:
        if is_causal:
            return False
    elif attn_mask.shape not in ((length, n_keys), (n_rows * n_heads, length, n_keys)):
        return False
    if padding_mask is not None and padding_mask.shape != (n_rows, n_keys):
        return False
    masks = [mask for mask in (attn_mask, padding_mask) if mask is not None]
    return all(type(mask) is Tensor and mask.dtype == dtype for mask in masks)


def _project_to_heads(
    query: Tensor, key: Tensor, value: Tensor, weight: Tensor, bias: Tensor | None, n_heads: int
) -> list[Tensor]:
    """Return queries, keys and values, each as (rows, heads, length, width of a head)."""

    def project(x: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
        by_row = x.transpose(0, 1)
        if by_row.is_contiguous():  # as with batch_first
            projected = F.linear(by_row, weight, bias)
        else:
            projected = F.linear(x, weight, bias).transpose(0, 1)
        by_head = projected.unflatten(2, (-1, n_heads, x.shape[2] // n_heads))
        return list(by_head.permute(2, 0, 3, 1, 4).contiguous().unbind())

    if query is key is value:
        return project(query, weight, bias)
    biases = [None] * 3 if bias is None else bias.chunk(3)
    parts = zip((query, key, value), weight.chunk(3), biases, strict=True)
    return [project(*part)[0] for part in parts]


def _attend_safely(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, p: float, scale: float | None
) -> Tensor:
    """Give a query whose keys are all masked zeros, as torch does, and not the NaN of a softmax."""
    if bias is None:
        return _attend(query, key, value, None, p, scale)[0]
    sees_nothing = bias.isneginf().all(-1, keepdim=True)
    result, _ = _attend(query, key, value, bias.masked_fill(sees_nothing, 0), p, scale)
    return result * ~sees_nothing


def _attend(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, p: float, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Return the weighted values, and the weights after dropout."""
    if scale is None:
        scale = 1 / math.sqrt(query.shape[-1])
    scores = (query * scale) @ key.transpose(-2, -1)
    if bias is not None:
        scores = scores + bias.expand_as(scores)

    axis = 0 if key.shape[-2] < VECTOR_LENGTH else -1  # see softmax.py
    weights = scores.movedim(-1, axis).contiguous().softmax(axis)
    if p:
        weights = weights * factors_like(weights, p)
    weights = weights.movedim(axis, -1).contiguous()
    return weights @ value, weights


def _is_mask(mask: Tensor, dtype: torch.dtype) -> bool:
    return type(mask) is Tensor and mask.dtype in (torch.bool, dtype)


def _as_bias(is_hidden: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(is_hidden, dtype=dtype).masked_fill_(is_hidden, -math.inf)
