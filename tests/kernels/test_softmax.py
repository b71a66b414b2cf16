"""Softmax with its short axis first equals torch's."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from tests.kernels.support import assert_left_to_torch, assert_replaced_alike, random

CALLS = [
    lambda x: F.softmax(x, -1),
    lambda x: F.log_softmax(x, dim=x.ndim - 1),
    lambda x: torch.softmax(input=x, dim=-1),
    lambda x: x.log_softmax(-1),
    lambda x: x.softmax(dim=-1, dtype=x.dtype),
]


@pytest.mark.parametrize("call", CALLS)
@given(st.sampled_from([(1100,), (37, 31), (9, 11, 13)]), st.integers(2, 15), st.integers(1, 2))
def test_values_and_gradients(call, rows, width, order):
    x = random(*rows, width)
    assert_replaced_alike(lambda: call(x), [x], order=order)


def test_masked_and_transposed_scores():
    x = random(5, 700)
    hidden = torch.arange(5) > 2
    assert_replaced_alike(lambda: x.T.masked_fill(hidden, -torch.inf).softmax(-1), [x])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy_with_weights_and_ignored_labels(reduction):
    x, y = random(900, 3), torch.randint(-1, 3, (900,))
    weight = torch.tensor([1, 2, 0.5], dtype=torch.float64)
    options = {"ignore_index": -1, "reduction": reduction}
    assert_replaced_alike(lambda: F.cross_entropy(x, y, weight, **options), [x])


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x[:8].softmax(-1),
        lambda x: x.softmax(0),
        lambda x: x.view(-1, 20).softmax(-1),
        lambda x: x.softmax(axis=-1),
        lambda x: x.softmax(-1, torch.float32),
        lambda x: F.cross_entropy(x, torch.zeros(1000, dtype=torch.int64), label_smoothing=0.1),
        lambda x: F.cross_entropy(x, torch.full_like(x, 0.2)),
    ],
)
def test_other_calls_are_left_to_torch(call):
    x = random(1000, 5)
    assert_left_to_torch(lambda: call(x))
