"""Attention equals torch's, with any mask. With dropout, it equals the formula under its mask."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from netwrap._kernels import attention
from netwrap._kernels.mode import FOR_KERNELS, CheaperKernels
from tests.kernels.support import assert_left_to_torch, assert_replaced_alike, random

ROWS, HEADS, LENGTH = 32, 2, 9
RARELY = 1e-300  # a rate at which torch's dropout keeps all


@pytest.fixture
def keeping_all(monkeypatch):
    monkeypatch.setattr(attention, "factors_like", lambda x, p: torch.ones_like(x))


def hidden(*shape):
    mask = torch.rand(shape) < 0.3
    mask[..., 0] = False
    return mask


def with_a_blind_query(n_keys):
    mask = ~hidden(ROWS, 1, LENGTH, n_keys)
    mask[3, :, 4] = False
    return mask


@pytest.mark.parametrize("n_keys", [9, 20])
@pytest.mark.parametrize(
    "options",
    [
        lambda n: {},
        lambda n: {"scale": 0.3, "is_causal": True},
        lambda n: {"attn_mask": ~hidden(LENGTH, n)},
        lambda n: {"attn_mask": with_a_blind_query(n)},
        lambda n: {"attn_mask": with_a_blind_query(n).double().log()},
        lambda n: {"attn_mask": random(HEADS, LENGTH, n)},
    ],
)
def test_scaled_dot_product_attention(keeping_all, options, n_keys):
    tensors = [random(ROWS, HEADS, *sizes) for sizes in ((LENGTH, 4), (n_keys, 4), (n_keys, 6))]
    options = options(n_keys)
    trained = [x for x in (*tensors, *options.values()) if getattr(x, "requires_grad", False)]
    assert_replaced_alike(
        lambda: F.scaled_dot_product_attention(*tensors, dropout_p=RARELY, **options), trained
    )


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("n_keys", [None, 20])
@pytest.mark.parametrize(
    "options",
    [
        lambda n: {"average_attn_weights": False},
        lambda n: {"key_padding_mask": hidden(ROWS, n), "attn_mask": hidden(LENGTH, n)},
        lambda n: {"attn_mask": hidden(ROWS * HEADS, LENGTH, n)},
        lambda n: {"attn_mask": torch.ones(LENGTH, n, dtype=torch.bool).triu(1), "is_causal": True},
    ],
)
def test_the_layer(keeping_all, options, n_keys, need_weights, batch_first):
    layer = nn.MultiheadAttention(8, HEADS, RARELY, not need_weights, batch_first=batch_first)
    layer.double()
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.5)

    def sequences(length):
        return random(ROWS, length, 8) if batch_first else random(length, ROWS, 8)

    query = sequences(LENGTH)
    inputs = [query] * 3 if n_keys is None else [query, sequences(n_keys), sequences(n_keys)]
    options = options(n_keys or LENGTH)
    assert_replaced_alike(
        lambda: layer(*inputs, need_weights=need_weights, **options), [*inputs, *layer.parameters()]
    )


def test_a_transformer_whose_row_is_all_padding(keeping_all):
    layer = nn.TransformerEncoderLayer(8, HEADS, 4, dropout=0.0, batch_first=True).double()
    layer.self_attn.dropout = RARELY
    x, padding = random(ROWS, LENGTH, 8), hidden(ROWS, LENGTH)
    padding[5] = True
    assert_replaced_alike(lambda: layer(x, src_key_padding_mask=padding), [x, *layer.parameters()])


@pytest.mark.parametrize("n_keys", [9, 20])
def test_dropout_falls_on_the_weights_after_the_softmax(n_keys):
    query, key = random(200, HEADS, LENGTH, 4), random(200, HEADS, n_keys, 4)
    one_hot = torch.eye(n_keys, dtype=torch.float64).expand(200, HEADS, -1, -1)
    with CheaperKernels(FOR_KERNELS):
        weights = F.scaled_dot_product_attention(query, key, one_hot, dropout_p=0.25)
    is_kept = weights > 0
    expected = (query @ key.mT / 2).softmax(-1) * is_kept / 0.75
    torch.testing.assert_close(weights, expected, rtol=1e-12, atol=0)
    assert is_kept.double().mean() == pytest.approx(0.75, abs=0.01)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.MultiheadAttention(8, HEADS, 0.1, add_bias_kv=True),
        lambda: nn.MultiheadAttention(8, HEADS, 0.1, add_zero_attn=True),
        lambda: nn.MultiheadAttention(8, HEADS, 0.1).eval(),
    ],
)
def test_rare_layers_are_left_to_torch(layer):
    layer, x = layer().double(), random(LENGTH, ROWS, 8)
    assert_left_to_torch(lambda: layer(x, x, x))


def test_a_mask_of_the_wrong_shape_gets_torchs_error():
    layer, x = nn.MultiheadAttention(8, HEADS, 0.1).double(), random(LENGTH, ROWS, 8)
    with pytest.raises(RuntimeError, match="2D attn_mask"), CheaperKernels(FOR_KERNELS):
        layer(x, x, x, attn_mask=hidden(1, LENGTH))
