"""SignalAnnealing, against a plain loop."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from netwrap import NeuralNetClassifier, NonFiniteLossError
from netwrap.callbacks import SignalAnnealing
from tests.callbacks.recipes import assert_same, descend, joined, linear, seen, sgd

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

SCHEDULES = {
    "linear": lambda t: t,
    "exp": lambda t: math.exp(5 * (t - 1)),
    "log": lambda t: 1 - math.exp(-5 * t),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("weighted", [False, True])
def test_annealing_matches_a_plain_loop(blobs, schedule, weighted):
    X, y, module = torch.tensor(blobs[0]), torch.tensor(blobs[1]), linear()
    w = torch.linspace(0.5, 3, 300) if weighted else torch.ones(300)
    net = sgd(module, SignalAnnealing(schedule), max_epochs=4, batch_size=100, shuffle=False)
    net.fit(X, y, w if weighted else None)
    thresholds, dropped = [], 0
    for step in range(12):
        rows = slice(step % 3 * 100, step % 3 * 100 + 100)
        thresholds.append(1 / 3 + SCHEDULES[schedule]((step + 1) / 12) * 2 / 3)
        losses = F.cross_entropy(module(X[rows]), y[rows], reduction="none")
        keep = (-losses).exp() <= thresholds[-1]
        dropped += (~keep).sum()
        if keep.any():
            divisor = 100 * w.mean() if weighted else keep.sum()
            descend(module, (losses * w[rows])[keep].sum() / divisor)
    assert 0 < dropped < 1200
    assert_same(net, module)
    assert net.history_[:, "annealing_threshold"] == pytest.approx(thresholds[2::3])


@pytest.mark.parametrize("accumulate", [1, 2])
def test_annealing_with_no_rows_left_changes_nothing(blobs, accumulate):
    module = nn.Linear(5, 3, bias=False)
    module.weight.data = 5 * torch.eye(3, 5)
    y = blobs[0][:, :3].argmax(1)
    annealing = SignalAnnealing("linear", total_epochs=10**6)
    net = sgd(module, annealing, accumulate_batches=accumulate, clip_grad_norm=1.0)
    net.fit(blobs[0], y)
    assert not joined(seen(net), "weight").any()
    assert net.history_[-1, "train_loss"] == 0
    assert_same(net, module, rtol=0, atol=0)


def test_annealing_goes_on_after_an_epoch_with_no_rows_left():
    y = torch.arange(60) % 2
    net = NeuralNetClassifier(callbacks=[SignalAnnealing("exp")], lr=0.05, max_epochs=8)
    net.set_params(random_state=0).fit(10.0 * y[:, None] - 5, y)
    assert 0 in net.history_[:-1, "train_loss"] and net.n_iter_ == 8


def test_annealing_reads_a_single_probability_column(blobs):
    X, y = blobs[0], blobs[1] == 0
    module = nn.Sequential(linear(5, 1), nn.Sigmoid())
    annealing = SignalAnnealing(total_epochs=5)
    net = sgd(module, annealing, criterion=nn.BCELoss, batch_size=None, shuffle=False).fit(X, y)
    positive = module(torch.tensor(X))[:, 0].detach().numpy()
    np.testing.assert_array_equal(seen(net)[0].weight, np.where(y, positive, 1 - positive) <= 0.6)


def test_annealing_leaves_validation_whole_and_reports_divergence(blobs):
    net = sgd(linear(), SignalAnnealing(total_epochs=9)).fit(*blobs, X_val=blobs[0], y_val=blobs[1])
    plain = F.cross_entropy(net.forward(blobs[0]), torch.tensor(blobs[1])).item()
    assert net.history_[-1, "valid_loss"] == pytest.approx(plain, rel=1e-5)
    with pytest.raises(NonFiniteLossError):
        sgd(None, SignalAnnealing(), lr=1e30, batch_size=20).fit(*blobs)


def test_annealing_refuses_a_loss_that_ignores_weights(blobs):
    class Unweighted(NeuralNetClassifier):
        def get_loss(self, y_pred, batch):
            return F.cross_entropy(y_pred, batch.y)

    with pytest.raises(ValueError, match="batch.weight"):
        Unweighted(callbacks=[SignalAnnealing()], max_epochs=1).fit(*blobs)
