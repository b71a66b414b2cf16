"""Masks from 16-bit integers have dropout's distribution."""

import pytest
import torch
from scipy import stats
from torch.nn import functional as F

from netwrap._kernels.mode import FOR_KERNELS, CheaperKernels
from tests.kernels.support import Operations, assert_left_to_torch, random


def dropout(x, *args, **kwargs):
    with Operations() as operations, CheaperKernels(FOR_KERNELS):
        result = F.dropout(x, *args, **kwargs)
    assert "bernoulli_" not in operations.seen
    return result


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.75, 0.99])
def test_each_element_is_dropped_at_the_rate_and_the_rest_is_scaled(p):
    result = dropout(torch.ones(100_000, 4, dtype=torch.float64), p)
    assert result.unique().tolist() == [0, 1 / (1 - p)]
    for quarter_of_a_draw in result.T:
        assert stats.binomtest(int((quarter_of_a_draw == 0).sum()), len(result), p).pvalue > 1e-3


def test_neighbours_and_successive_masks_are_independent():
    first, second = (dropout(torch.ones(50_000, 4), 0.5) > 0 for _ in range(2))
    bits = torch.cat([first, second[:, :2], first.roll(1, 0)[:, 2:]], 1)
    counts = (bits * 2 ** torch.arange(8)).sum(1).bincount(minlength=256)
    assert stats.chisquare(counts.numpy()).pvalue > 1e-3


@pytest.mark.parametrize("inplace", [False, True])
def test_the_gradient_has_the_same_mask(inplace):
    x = random(65, 67)
    copy = x.clone()
    result = dropout(copy, 0.25, inplace=inplace)
    factors = (result != 0).double() / 0.75
    assert (result is copy) == inplace
    torch.testing.assert_close(result, x * factors, rtol=1e-15, atol=0)
    torch.testing.assert_close(torch.autograd.grad(result.sum(), x)[0], factors, rtol=1e-15, atol=0)


def test_the_seed_decides_the_mask_and_the_layout_does_not():
    x = torch.randn(64, 128)
    results = []
    for seed, each in [(0, x), (0, x.T.contiguous().T), (1, x)]:
        torch.manual_seed(seed)
        results.append(dropout(each, 0.5))
        assert results[-1].stride() == each.stride()
    assert torch.equal(results[0], results[1]) and not torch.equal(results[0], results[2])


@pytest.mark.parametrize(
    ("x", "arguments"),
    [
        (torch.ones(8, 8), {"p": 0.5}),
        (torch.ones(64, 64), {"p": 0.0}),
        (torch.ones(64, 64), {"p": 1.0}),
        (torch.ones(64, 64), {"p": 0.5, "training": False}),
        (torch.ones(64, 64, dtype=torch.bfloat16), {"p": 0.5}),
    ],
)
def test_other_calls_keep_torchs_masks(x, arguments):
    assert_left_to_torch(lambda: F.dropout(x, **arguments))


def test_a_wrong_rate_gets_torchs_error():
    with pytest.raises(ValueError, match="between 0 and 1"), CheaperKernels(FOR_KERNELS):
        F.dropout(torch.ones(64, 64), 1.5)
