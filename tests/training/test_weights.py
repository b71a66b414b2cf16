"""A weight counts against all training rows, not against those of its own batch."""

import copy

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import recall_score
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from netwrap import NeuralNetClassifier
from netwrap.model_selection import cross_validate
from tests.support import classifier, stack, weights

pytestmark = pytest.mark.filterwarnings(
    "error::netwrap.NetwrapWarning", "ignore::sklearn.exceptions.ConvergenceWarning"
)
SGD = {"optimizer": torch.optim.SGD, "lr": 0.1, "shuffle": False, "max_epochs": 2}
WEIGHT = np.where(np.arange(300) % 70 == 0, 50.0, 0.5)


def plain_loop(module, X, y, size):
    module = copy.deepcopy(module)
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    data = TensorDataset(torch.tensor(X), torch.tensor(y), torch.tensor(WEIGHT / WEIGHT.mean()))
    for _ in range(2):
        for rows, labels, weight in DataLoader(data, size):
            optimizer.zero_grad()
            (F.cross_entropy(module(rows), labels, reduction="none") * weight).mean().backward()
            optimizer.step()
    return module


class ByBatchWeight(NeuralNetClassifier):
    def get_loss(self, y_pred, batch):
        losses = F.cross_entropy(y_pred, batch.y, reduction="none")
        return (losses * batch.weight).sum() / batch.weight.sum().clamp_min(1e-12)


class ByRows(NeuralNetClassifier):
    def get_loss(self, y_pred, batch):
        losses = F.cross_entropy(y_pred, batch.y, reduction="none")
        return (losses * batch.weight).mean() / WEIGHT.mean()


@pytest.mark.parametrize("kind", [NeuralNetClassifier, ByBatchWeight, ByRows])
@pytest.mark.parametrize("size", [1, 32])
def test_a_fit_equals_a_plain_loop_that_divides_by_the_mean_weight(kind, size, blobs):
    net = kind(stack(), batch_size=size, **SGD).fit(*blobs, WEIGHT)
    expected = plain_loop(stack(), *blobs, size)
    np.testing.assert_allclose(weights(net.module_), weights(expected), atol=2e-4)


def test_so_do_accumulated_batches_and_a_dataset(blobs):
    X, y = blobs
    expected = weights(plain_loop(stack(), X, y, 32))
    accumulated = classifier(stack(), batch_size=8, accumulate_batches=4, **SGD).fit(X, y, WEIGHT)
    dataset = TensorDataset(torch.tensor(X), torch.tensor(y), torch.tensor(WEIGHT))
    for net in (accumulated, classifier(stack(), batch_size=32, **SGD).fit(dataset)):
        np.testing.assert_allclose(weights(net.module_), expected, atol=1e-4)


def test_equal_weights_change_nothing(blobs):
    expected = classifier().fit(*blobs).predict_proba(blobs[0])
    for net in (
        classifier().fit(*blobs, np.full(300, 7.0)),
        classifier(class_weight="balanced").fit(*blobs),
    ):
        np.testing.assert_allclose(net.predict_proba(blobs[0]), expected, atol=1e-5)


def test_the_history_has_the_weighted_mean(blobs):
    net = classifier(stack(), lr=0.0, batch_size=16, max_epochs=1).fit(*blobs, WEIGHT)
    losses = F.cross_entropy(
        stack()(torch.tensor(blobs[0])), torch.tensor(blobs[1]), reduction="none"
    )
    assert net.history_[0, "train_loss"] == pytest.approx(
        np.average(losses.detach(), weights=WEIGHT), 1e-5
    )


def one_in_500(n_rows, seed=0):
    y = (np.arange(n_rows) % 500 == 0).astype(int)
    return np.random.default_rng(seed).normal(size=(n_rows, 4)) + 0.8 * y[:, None], y


def test_a_class_of_one_row_in_500_gets_its_whole_weight():
    X, y = one_in_500(20_000)
    net = classifier(nn.Linear(4, 2), class_weight="balanced", lr=0.003, max_epochs=10)
    assert net.fit(0 * X, y).predict_proba(0 * X[:1])[0, 1] == pytest.approx(0.5, abs=0.04)
    X_test = np.random.default_rng(1).normal(size=(2000, 4)) + 0.8
    models = (net, LogisticRegression(class_weight="balanced"))
    found, expected = (recall_score(np.ones(2000), m.fit(X, y).predict(X_test)) for m in models)
    assert found == pytest.approx(expected, abs=0.06) and found > 0.7


@pytest.mark.parametrize("form", ["dataset", "loader", "partial_fit", "tokens"])
def test_so_it_does_in_any_form(form):
    X, y = one_in_500(5000)
    X = np.zeros_like(X)
    net = classifier(nn.Linear(4, 2), class_weight="balanced", lr=0.003, max_epochs=20)
    dataset = TensorDataset(torch.tensor(X), torch.tensor(y))
    if form == "partial_fit":
        net.set_params(class_weight={0: 1, 1: 499})
        for start in list(range(0, 5000, 250)) * 12:
            net.partial_fit(X[start : start + 250], y[start : start + 250], classes=[0, 1])
    elif form == "tokens":
        X = X.reshape(-1, 5, 4)
        net.set_params(batch_size=25, class_axis=-1).fit(X, y.reshape(-1, 5))
    else:
        net.fit(dataset if form == "dataset" else DataLoader(dataset, 128, shuffle=True))
    assert net.predict_proba(X[:1]).flatten()[1] == pytest.approx(0.5, abs=0.06)


@pytest.mark.cpu
def test_a_pack_gives_each_member_its_own_mean_weight(blobs):
    net = classifier(stack(), batch_size=16, clip_grad_norm=2.0, **SGD)
    given = {"params": {"sample_weight": WEIGHT}, "cv": 4, "return_indices": True}
    found = cross_validate(net, *blobs, return_estimator=True, return_plan=True, **given)
    assert {fit["how"] for fit in found["plan"]} == {"packed"}
    for packed, rows in zip(found["estimator"], found["indices"]["train"], strict=True):
        single = clone(net).fit(blobs[0][rows], blobs[1][rows], WEIGHT[rows])
        np.testing.assert_allclose(weights(packed.module_), weights(single.module_), atol=1e-4)
