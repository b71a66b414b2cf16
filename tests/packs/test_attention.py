"""Attention in packs, against scikit-learn's own search."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from netwrap._packs import functions
from tests.packs.test_packs import (
    UNEQUAL,
    X,
    assert_one_pack,
    classifier,
    compare,
    packs_of_two,  # noqa: F401
    pytestmark,  # noqa: F401
)
from tests.packs.test_vmap import assert_one_by_one

# With two heads and 16 rows: weights too few for the cheaper masks, and enough, with the keys
# first and last. The last batch of an epoch has too few.
LENGTHS = [4, 12, 16]
needs_redispatch = pytest.mark.skipif(functions._redispatch is None, reason="torch is too old")


def sequences(length):
    """Some end in a step of zeros, which stands for padding."""
    steps = np.random.default_rng(0).normal(size=(70, length, 6)) + X[:, None]
    steps[::3, -1] = 0
    return steps


class Attending(nn.Module):
    def __init__(self, attend, layer=None, p=0.2):
        super().__init__()
        self.first, self.last = nn.Linear(6, 8), nn.Linear(8, 3)
        self.attend, self.p = attend, p
        self.layer = layer and layer(p)

    def forward(self, x):
        return self.last(self.attend(self, self.first(x), x[..., 0] == 0).mean(1))


def search(attend, layer, length, rates=(0.0, 0.2), **params):
    net = classifier(Attending, module__attend=attend, module__layer=layer, max_epochs=2, **params)
    # The gradient of the keys' bias is only rounding, which Adam would blow up.
    net.set_params(optimizer=torch.optim.SGD)
    return compare(net, {"module__p": rates}, sequences(length), cv=UNEQUAL[::2])


def by_function(**options):
    def attend(m, h, is_padding):
        q = h.unflatten(2, (2, 4)).transpose(1, 2)
        masks = {
            "padding": ~is_padding[:, None, None],
            "queries": ~is_padding[:, None, :, None].expand(-1, 1, -1, h.shape[1]),
            "bias": h[:, None, None, :, 0],
        }
        chosen = {name: masks.get(value, value) for name, value in options.items()}
        p = m.p if m.training else 0.0
        result = F.scaled_dot_product_attention(q, q.tanh(), 2 * q, dropout_p=p, **chosen)
        return result.transpose(1, 2).flatten(2)

    return attend


@pytest.mark.parametrize("compile", ["auto", False])
@pytest.mark.parametrize("length", LENGTHS)
def test_the_function_draws_the_masks_of_the_plain_fit(length, compile):
    assert_one_pack(search(by_function(), None, length, compile=compile))


@pytest.mark.parametrize(
    "options",
    [{"is_causal": True}, {"scale": 0.1}]
    + [{"attn_mask": x} for x in ("padding", "queries", "bias")],
    ids=str,
)
def test_the_options_of_the_function(options):
    assert_one_pack(search(by_function(**options), None, 12))


def test_shared_keys_run_one_by_one():
    assert_one_by_one(search(by_function(enable_gqa=True), None, 4), "shares keys")


def heads(p):
    return nn.MultiheadAttention(8, 2, p, batch_first=True)


def encoder(p):
    layer = nn.TransformerEncoderLayer(8, 2, 32, p, batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


def decoder(p):
    return nn.TransformerDecoderLayer(8, 2, 16, p, "gelu", norm_first=True)


def decode(m, h, is_padding):
    h = h.transpose(0, 1)
    mask = nn.Transformer.generate_square_subsequent_mask(len(h), dtype=h.dtype)
    return m.layer(h, h.flip(0), mask).transpose(0, 1)


LAYERS = {
    "weights": (lambda m, h, pad: m.layer(h, h, h, key_padding_mask=pad)[0], heads),
    "no weights": (lambda m, h, pad: m.layer(h[:, :3], h, h, need_weights=False)[0], heads),
    "encoder": (lambda m, h, pad: m.layer(h, src_key_padding_mask=pad), encoder),
    "decoder": (decode, decoder),
}


@needs_redispatch
@pytest.mark.parametrize("length, compile", [(4, "auto"), (12, "auto"), (12, False)])
@pytest.mark.parametrize("name", LAYERS)
def test_torchs_layers(name, length, compile):
    assert_one_pack(search(*LAYERS[name], length, (0.1, 0.3), compile=compile))


def test_layers_run_one_by_one_if_torch_cannot_show_their_inside(monkeypatch):
    monkeypatch.setattr(functions, "_redispatch", None)
    assert_one_by_one(search(*LAYERS["weights"], 4), "multi_head_attention_forward")
