"""The trials around a fit leave nothing behind in the user's objects."""

import random
from collections import deque

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from netwrap import NeuralNetClassifier, NeuralNetRegressor
from netwrap._model.snapshot import Snapshot
from netwrap.callbacks import Checkpoint
from tests.support import classifier

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

# How to make a piece of state, and how a call moves it on and reads it.
STATES = {
    "list": (list, lambda x: x.append(1) or len(x)),
    "deque": (deque, lambda x: x.append(1) or len(x)),
    "set": (set, lambda x: x.add(len(x)) or len(x)),
    "dict": (dict, lambda x: x.setdefault(len(x), len(x))),
    "tensor": (lambda: torch.zeros(()), lambda x: x.add_(1).item()),
    "torch": (torch.Generator, lambda x: torch.rand((), generator=x).item()),
    "numpy": (lambda: np.random.default_rng(0), lambda x: x.random()),
    "legacy numpy": (lambda: np.random.RandomState(0), lambda x: x.rand()),
    "python": (lambda: random.Random(0), lambda x: x.random()),
}


@pytest.mark.parametrize(("make", "advance"), STATES.values(), ids=STATES)
def test_a_module_keeps_only_the_steps(blobs, make, advance):
    class Stateful(nn.Linear):
        def __init__(self):
            super().__init__(5, 3)
            self.state = make()

        def forward(self, x):
            advance(self.state)
            return super().forward(x)

    net, state = classifier(Stateful, batch_size=None), make()
    for _ in range(2):
        net.partial_fit(*blobs, classes=[0, 1, 2])
    assert advance(net.module_.state) == [advance(state) for _ in range(3)][-1]


def test_a_criterion_logs_only_the_steps(blobs):
    class Logged(nn.Module):
        def __init__(self):
            super().__init__()
            self.losses = []

        def forward(self, output, target):
            loss = F.mse_loss(output, target)
            self.losses.append(loss.item())
            return loss

    net = NeuralNetRegressor(criterion=Logged, max_epochs=3, batch_size=None, random_state=0)
    net.fit(blobs[0], blobs[0][:, 0])
    assert net.criterion_.losses == pytest.approx(list(net.history_[:, "train_loss"]))


def test_an_estimator_keeps_only_the_steps(blobs, tmp_path):
    class Counting(NeuralNetClassifier):
        def get_loss(self, y_pred, batch):
            self.calls += 1
            self.sizes.append(batch.n_rows)
            return super().get_loss(y_pred, batch)

    net = Counting(max_epochs=2, batch_size=None, callbacks=[Checkpoint(tmp_path)], random_state=0)
    net.calls, net.sizes = 0, []
    net.fit(*blobs)
    assert (net.calls, net.sizes) == (2, [len(blobs[1]), len(blobs[1])])


def test_a_snapshot_puts_values_back_in_place_and_only_when_asked():
    weight = torch.ones(3)
    address = weight.data_ptr()
    with Snapshot() as snapshot:
        snapshot.keep_values([weight])
        snapshot.keep_generators(torch.device("cpu"))
        drawn = weight.uniform_().clone()
    assert weight.tolist() == [1, 1, 1] and weight.data_ptr() == address

    dropped = Snapshot()
    dropped.keep_generators(torch.device("cpu"))
    assert torch.equal(torch.empty(3).uniform_(), drawn)
    del dropped
    assert not torch.equal(torch.empty(3).uniform_(), drawn)
