"""GRUs and LSTMs of any shape equal torch's."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from netwrap._kernels.mode import FOR_COMPILER, FOR_KERNELS, CheaperKernels
from tests.kernels.support import assert_left_to_torch, assert_replaced_alike, random

sizes = st.integers(1, 5)
flags = st.fixed_dictionaries(
    {name: st.booleans() for name in ("bias", "batch_first", "bidirectional")}
)


@pytest.mark.parametrize(
    ("kind", "replacements"),
    [(kind, each) for kind in (nn.GRU, nn.LSTM) for each in (FOR_KERNELS, FOR_COMPILER)],
)
@settings(max_examples=40)
@given(st.tuples(sizes, sizes, sizes), sizes, st.integers(1, 3), flags, st.integers(1, 2))
def test_outputs_states_and_gradients(kind, replacements, shape, width, depth, flags, order):
    rnn = kind(shape[2], width, depth, **flags).double()
    rnn.dropout = 1e-300  # which keeps all
    x = random(*shape)
    n_rows = shape[0] if flags["batch_first"] else shape[1]
    states = [random(depth * (1 + flags["bidirectional"]), n_rows, width) for _ in range(2)]
    first = states[0] if kind is nn.GRU else tuple(states)
    tensors = [x, states[0], *rnn.parameters()]
    assert_replaced_alike(lambda: rnn(x, first), tensors, replacements, order)


def test_a_partly_frozen_gru_on_one_sequence_whose_output_is_changed_in_place():
    gru, x = nn.GRU(3, 4).double(), torch.randn(6, 3, dtype=torch.float64)
    gru.weight_ih_l0.requires_grad_(False)
    assert_replaced_alike(lambda: gru(x)[0].relu_(), [gru.weight_hh_l0, gru.bias_ih_l0])


def test_two_backward_passes_through_one_graph():
    gru, x = nn.GRU(3, 4).double(), random(7, 2, 3)
    with CheaperKernels(FOR_KERNELS):
        total = gru(x)[0].square().sum()
    gradients = [torch.autograd.grad(total, x, retain_graph=True) for _ in range(2)]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize("replacements", [FOR_KERNELS, FOR_COMPILER])
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_dropout_falls_between_the_layers(kind, replacements):
    rnn, x = kind(3, 4, 2, dropout=1.0).double(), random(6, 2, 3)
    with CheaperKernels(replacements):
        outputs = [rnn(x)[0], rnn(2 * x)[0], rnn.eval()(2 * x)[0]]
    assert torch.equal(outputs[0], outputs[1]) and outputs[0].all()
    torch.testing.assert_close(outputs[2], rnn(2 * x)[0])


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_compiled_steps_draw_the_masks_of_the_others(kind, dtype):
    rnn, x = kind(3, 32, 2, dropout=0.5, batch_first=True).to(dtype), random(16, 12, 3).to(dtype)
    outputs = []
    for replacements in (FOR_KERNELS, FOR_COMPILER):
        torch.manual_seed(0)
        with CheaperKernels(replacements):
            outputs.append(rnn(x)[0])
    torch.testing.assert_close(*outputs)


def test_packed_sequences_are_left_to_torch():
    gru, x = nn.GRU(3, 4).double(), random(6, 2, 3)
    assert_left_to_torch(lambda: gru(pack_padded_sequence(x, [6, 3]))[1])
