"""Draws that are made before a step give it the numbers that it would have drawn itself."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from netwrap._capture import compiler
from netwrap._capture.draws import hoist_draws
from netwrap._kernels.dropout import factors_like
from tests.capture.test_passes import record


def reused_noise(x):
    noise = torch.rand(4, 4)
    x = x + noise
    return x * noise.mul_(3)


HOISTED = {
    "dropout": lambda x: F.dropout(x, 0.3),
    "transposed dropout": lambda x: F.dropout(x.T, 0.3),
    "cheaper dropout": lambda x: x * factors_like(x, 0.3),
    "noise": lambda x: x + torch.randn_like(x.T),
    "permutation": lambda x: x[torch.randperm(4)],
}
OTHERS = {
    "by value": lambda x: x + torch.bernoulli(x.sigmoid()),
    "changed by the step": lambda x: torch.randn_like(x).mul_(x),
    "filled in part": lambda x: torch.cat([x.clone()[:2].normal_(), x[2:]]),
    "changed after it is read": reused_noise,
}
MOVES = {**HOISTED, **OTHERS}


@settings(max_examples=100)
@given(st.lists(st.sampled_from(list(MOVES)), min_size=1, max_size=5))
def test_any_mix_of_draws_keeps_its_numbers(names):
    def function(x):
        for name in names:
            x = MOVES[name](x)
        return [x]

    x = torch.randn(4, 4)
    before, rest = hoist_draws(record(function, torch.ones(4, 4)), 1)
    torch.manual_seed(0)
    results = rest.program()([x, *before.program()([])])
    torch.manual_seed(0)
    torch.testing.assert_close(results, function(x), rtol=0, atol=0)
    draws = any(torch.Tag.nondeterministic_seeded in each.kernel.tags for each in rest.operations)
    assert draws == any(name in OTHERS for name in names)


@pytest.mark.parametrize("seed", range(3))
def test_the_compilers_spelling_of_a_draw_has_the_same_bits(seed):
    lowest = torch.iinfo(torch.int64).min
    torch.manual_seed(seed)
    expected = torch.empty(99, dtype=torch.int64).random_(lowest, None)
    torch.manual_seed(seed)
    kernel = getattr(torch.ops.aten.random_, "from")
    assert torch.equal(
        compiler._rewritten(kernel, torch.empty_like(expected), lowest, None), expected
    )
