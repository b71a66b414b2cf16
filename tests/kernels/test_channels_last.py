"""Channels-last convolutions train as a plain loop does, whatever the module's code."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from netwrap import NeuralNetClassifier
from netwrap._kernels.dropout import dropout
from netwrap._kernels.mode import CheaperKernels
from netwrap.callbacks import Callback
from tests.support import weights

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]
X = np.random.default_rng(0).normal(size=(24, 3, 16, 16)).astype(np.float32)
Y = np.arange(24) % 3


class FlatBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.view(-1).mul(2).view(grad.shape)


def through_a_view(x):
    x = x * 2
    x.view(len(x), -1)[:, :100].mul_(3)
    return x


def into_a_slice(x):
    whole = torch.ones(len(x), 32, 16, 16)
    whole[:, ::2].add_(x)
    return whole[:, :16]


MIDDLES = {
    "nothing": lambda x: x,
    "residual": lambda x: x + F.gelu(x).mul(0.5),
    "in place": lambda x: F.relu(x * 2, inplace=True),
    "in place through a view": through_a_view,
    "into a slice": into_a_slice,
    "joined": lambda x: torch.cat([x, -x], 1)[:, 8:24],
    "joined and viewed": lambda x: torch.cat(tensors=(x, x * 2), dim=1).view(-1, 2, 16, 16, 16)[
        :, 1
    ],
    "resized": lambda x: F.interpolate(F.max_pool2d(x, 2), 16, mode="bilinear"),
    "resized and viewed": lambda x: F.interpolate(x, scale_factor=1).view(len(x), -1).view(x.shape),
    "strides": lambda x: x.as_strided(x.shape, (4096, 256, 1, 16)),
    "own backward": FlatBackward.apply,
    "dropout": lambda x: F.dropout(x, 0.3),
}


class CNN(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.middle, self.norm = middle, nn.BatchNorm2d(16)
        self.first, self.second = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 16, 3, padding=1)
        self.head = nn.Linear(16 * 8 * 8, 3)

    def forward(self, x):
        self.kept = self.norm(self.first(x))
        x = F.avg_pool2d(self.second(MIDDLES[self.middle](self.kept)).tanh(), 2)
        return self.head(x.view(len(x), -1))


class Layouts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten.convolution.default and len(args[0]) == 12:
            self.seen.append(args[0].is_contiguous(memory_format=torch.channels_last))
        return operation(*args, **kwargs or {})


class Watch(Callback):
    def on_batch_begin(self, ctx, batch):
        torch.manual_seed(ctx.step)

    def on_batch_end(self, ctx, batch, output):
        assert ctx.modules["module"].kept.view(-1).numel() == 12 * 16**3


@pytest.mark.parametrize("middle", MIDDLES)
@pytest.mark.parametrize("compile", ["auto", False])
def test_a_fit_equals_a_plain_loop(middle, compile):
    module, options = CNN(middle), {"batch_size": 12, "shuffle": False, "max_epochs": 1, "lr": 0.1}
    net = NeuralNetClassifier(module, optimizer=torch.optim.SGD, callbacks=[Watch()], **options)
    with Layouts() as layouts:
        net.set_params(compile=compile).fit(X, Y)
    assert layouts.seen[0]

    plain = copy.deepcopy(module)
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for step, rows in enumerate([slice(12), slice(12, 24)]):
        torch.manual_seed(step)
        optimizer.zero_grad()
        with CheaperKernels({F.dropout: dropout} if compile else {}):  # for its masks
            loss = F.cross_entropy(plain(torch.tensor(X[rows])), torch.tensor(Y[rows]))
        loss.backward()
        optimizer.step()
    np.testing.assert_allclose(weights(net.module_), weights(plain), atol=2e-5)
    assert all(parameter.is_contiguous() for parameter in net.module_.parameters())


def test_a_split_fit_equals_an_unbroken_one_bit_for_bit():
    net = NeuralNetClassifier(CNN, module__middle="dropout", max_epochs=2, random_state=0)
    unbroken = weights(net.fit(X, Y).module_)
    split = net.set_params(max_epochs=1).fit(X, Y).partial_fit(X, Y)
    np.testing.assert_array_equal(weights(split.module_), unbroken)
