"""Chunks grow past the batch size only where that changes no result."""

import numpy as np
import pytest
import torch
from sklearn.base import clone
from torch import nn
from torch.nn import functional as F

from netwrap import NeuralNet, NeuralNetRegressor
from tests.fixtures.make_format_1 import FOLDER, case
from tests.support import classifier, stack

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


class Mixing(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.mix, self.head, self.lstm = mix, nn.Linear(5, 3), nn.LSTM(5, 5)
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, X):
        return self.head(X + self.mix(self, X))


def first_chunk(net, X):
    return len(next(net.forward_iter(X)))


@pytest.mark.parametrize(
    "mix",
    [
        lambda self, X: (X @ X.T).softmax(1) @ X,
        lambda self, X: F.batch_norm(X, None, None, training=True),
        lambda self, X: self.lstm(X)[0],
        lambda self, X: self.gate * X.mean(0),
        lambda self, X: X / len(X),
    ],
)
@pytest.mark.cpu
def test_a_module_that_mixes_rows_predicts_in_training_batches(mix, blobs, path):
    net = classifier(Mixing(mix), max_epochs=1, shuffle=False).fit(*blobs)
    with torch.no_grad():
        expected = torch.cat([net.module_(x) for x in torch.tensor(blobs[0]).split(128)])
    net.save(path)
    for each in (net, clone(net).load(path)):
        torch.testing.assert_close(each.forward(blobs[0]), expected)


@pytest.mark.parametrize("layer", [nn.BatchNorm1d(16), nn.LayerNorm(16), nn.Dropout()])
def test_a_module_that_treats_rows_alone_gets_large_chunks(layer, blobs, path):
    net = classifier(stack(middle=[layer]), max_epochs=1).fit(*blobs)
    net.save(path)
    assert first_chunk(net, blobs[0]) == first_chunk(clone(net).load(path), blobs[0]) == 300


def test_what_was_never_checked_does_not_grow(blobs, tmp_path):
    net = classifier(max_epochs=1).fit(*blobs)
    net.module_ = Mixing(lambda self, X: X.mean(0)).eval()
    assert first_chunk(net, blobs[0]) == 128
    old, (X, _) = case("classifier", tmp_path)
    old.load(FOLDER / "classifier.pt").set_params(batch_size=4)
    assert first_chunk(old, X) == 4


def contrastive(output, y):
    return F.cross_entropy(output @ y.T, torch.arange(len(y), device=y.device))


class Contrastive(NeuralNet):
    def get_loss(self, y_pred, batch):
        return contrastive(y_pred, batch.y)


class Whole(NeuralNet):
    def compute_loss(self, batch):
        return {"loss": contrastive(self.module_(batch.X), batch.y)}


@pytest.mark.parametrize(
    "net",
    [
        NeuralNet(criterion=contrastive),
        NeuralNetRegressor(criterion=lambda output, y: (output - y).square().sum()),
        NeuralNetRegressor(criterion=lambda output, y: (output - y).square().mean().sqrt()),
        Contrastive(),
        Whole(),
    ],
)
def test_a_loss_that_compares_rows_is_measured_in_training_batches(net, blobs):
    X, y = blobs[0], blobs[0][:, :3]
    loss = net.set_params(max_epochs=1, batch_size=32).fit(X, y).evaluate(X, y)["loss"]
    assert loss == net.set_params(predict_batch_size=32).evaluate(X, y)["loss"]


def test_a_mean_over_rows_is_measured_in_large_chunks(blobs):
    sizes = []

    def pinball(output, y):
        sizes.append(len(y))
        return torch.maximum(0.9 * (y - output), 0.1 * (output - y)).mean()

    net = NeuralNetRegressor(stack(), criterion=pinball, max_epochs=1)
    net.fit(blobs[0], blobs[0][:, :3]).evaluate(blobs[0], blobs[0][:, :3])
    assert sizes[-1] == 300


def test_a_loss_may_differentiate_by_the_input():
    class Slope(NeuralNet):
        def compute_loss(self, batch):
            X = batch.X.requires_grad_()
            y_pred = self.module_(X)
            (slope,) = torch.autograd.grad(y_pred.sum(), X, create_graph=True)
            return {"loss": F.mse_loss(slope, batch.y), "y_pred": y_pred}

    X, y = np.linspace(-1, 1, 50)[:, None], np.full((50, 1), 2.0)
    net = Slope(nn.Linear, valid_split=0.2, lr=0.1, max_epochs=5).fit(X, y)
    expected = (net.module_.weight.item() - 2) ** 2
    assert net.history_[-1, "valid_loss"] == pytest.approx(expected, 1e-4)
    assert net.score(X, y) == pytest.approx(-expected, 1e-4)


@pytest.mark.cpu
def test_a_module_may_differentiate_by_the_input(blobs):
    class Forces(nn.Linear):
        def forward(self, X):
            energy = super().forward(X.requires_grad_()).square().sum() / 2
            return torch.autograd.grad(energy, X, create_graph=True)[0]

    X = blobs[0]
    net = NeuralNetRegressor(Forces, scoring="r2", max_epochs=2).fit(X, X)
    W, b = (p.detach().numpy() for p in net.module_.parameters())
    np.testing.assert_allclose(net.predict(X), (X @ W.T + b) @ W, atol=1e-5)
