"""Layers for sequences give torch's results when they run on images of height one."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from netwrap._kernels.channels_last import ChannelsLast
from netwrap._kernels.one_axis import AS_IMAGES
from netwrap._training.kernels import Kernels
from tests.kernels.support import Operations, random

small = st.integers(1, 3)


def assert_alike(function, tensors, *args, **kwargs):
    results = []
    for each in (AS_IMAGES[function], function):
        output = each(*args, **kwargs)
        results.append([output, torch.autograd.grad(output.sin().sum(), tensors)])
    torch.testing.assert_close(*results, rtol=1e-11, atol=1e-11)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@given(small, small, st.sampled_from([0, (2,), "same", "valid"]), small, st.sampled_from([1, 2]))
def test_convolutions(size, stride, padding, dilation, groups):
    tensors = [random(3, 4, 17), random(6, 4 // groups, size), random(6)]
    stride = 1 if padding == "same" else stride
    assert_alike(F.conv1d, tensors, *tensors, (stride,), padding, dilation, groups=groups)


@given(st.integers(2, 4), st.none() | small, st.integers(0, 1), small, st.booleans())
def test_pooling(size, stride, padding, dilation, ceil_mode):
    x = random(3, 4, 17)
    assert_alike(F.max_pool1d, [x], x, size, stride, padding, dilation, ceil_mode=ceil_mode)


def test_batch_norm():
    x, weight = random(3, 4, 17), random(4)
    assert_alike(F.batch_norm, [x, weight], x, None, None, weight=weight, training=True)


def through_a_view(x):
    x.view(len(x), -1)[:, :100].mul_(3)
    return x


@pytest.mark.parametrize(
    "middle",
    [
        lambda x: x,
        lambda x: x + F.gelu(x),
        lambda x: x[:, :, :-2].contiguous(),
        lambda x: F.dropout(x, 0.3),
        lambda x: F.dropout(x[:, :, :8], 0.3),
        lambda x: F.dropout1d(x, 0.3),
        lambda x: F.max_pool1d(x, 2, return_indices=True)[0],
        through_a_view,
    ],
)
def test_the_layout_changes_no_result_and_no_mask(middle):
    first = nn.Sequential(nn.Conv1d(3, 16, 3), nn.BatchNorm1d(16), nn.MaxPool1d(2), nn.ReLU())
    first.append(nn.Conv1d(16, 16, 1))
    second, x = nn.Conv1d(16, 16, 3), torch.randn(12, 66, 3).mT
    parameters = [first[0].weight, first[1].weight, second.weight]
    results, pooled = [], []
    for layout in (ChannelsLast(cheaper_kernels=True), None):
        torch.manual_seed(0)
        with Operations() as operations, Kernels(cheaper=True, layout=layout).active():
            output = second(middle(first(x))).view(12, -1)
        results.append([output, torch.autograd.grad(output.sin().mean(), parameters)])
        pooled.append(operations.seen.count("_unsafe_view"))
    assert pooled[0] >= 4 and pooled[1] == 0
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
