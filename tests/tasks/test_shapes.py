"""Outputs and targets that differ in axes of length 1."""

import warnings

import numpy as np
import pytest
import torch
from sklearn.base import clone
from torch import nn
from torch.nn import functional as F

from netwrap import NeuralNet, NeuralNetRegressor
from tests.support import classifier

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
IMAGES = np.random.default_rng(0).normal(size=(40, 1, 8, 8)).astype("f")
MASKS = (IMAGES[:, 0] > 0.3).astype("f")
QUICK = {"max_epochs": 3, "lr": 0.3, "batch_size": 16, "random_state": 0}


def pixels(width=1):
    torch.manual_seed(0)
    return nn.Conv2d(1, width, 1)


def dice(output, y, axes=None):
    p = output.sigmoid()
    return (1 - 2 * (p * y).sum(axes) / (p.sum(axes) + y.sum(axes))).mean()


@pytest.mark.parametrize("kind", [NeuralNet, NeuralNetRegressor])
@pytest.mark.parametrize(
    ("criterion", "axes"),
    [
        (dice, None),
        (lambda output, y: dice(output, y, (1, 2)), (2, 3)),
        (lambda output, y: dice(output, y, (1, 2, 3)), (2, 3)),
        (lambda output, y: dice(output[:, 0], y), None),
        (lambda output, y: dice(output, y.unsqueeze(1)), None),
    ],
)
def test_an_own_criterion_gets_axes_that_suit_it(criterion, axes, kind, path):
    net = kind(pixels(), criterion=criterion, **QUICK).fit(IMAGES, MASKS)
    same = NeuralNet(pixels(), criterion=dice, criterion__axes=axes, **QUICK)
    same.fit(IMAGES, MASKS[:, None])
    torch.testing.assert_close(net.forward(IMAGES), same.forward(IMAGES))
    net.save(path)
    assert clone(net).load(path).evaluate(IMAGES, MASKS) == net.evaluate(IMAGES, MASKS)


def test_an_overridden_loss_that_broadcasts_images_is_refused():
    class Dice(NeuralNet):
        def get_loss(self, y_pred, batch):
            return dice(y_pred, batch.y.float())

    with pytest.raises(ValueError, match="would broadcast"):
        Dice(pixels(), **QUICK).fit(IMAGES, MASKS > 0)
    assert Dice(pixels(), **QUICK).fit(IMAGES, MASKS[:, None]).score(IMAGES, MASKS[:, None]) > -0.5


def test_a_loss_over_pairs_of_rows_is_not_refused(blobs):
    class Ranking(NeuralNetRegressor):
        def get_loss(self, y_pred, batch):
            order = (batch.y[:, None] - batch.y).sign()
            return F.softplus(-order * (y_pred - y_pred[:, 0])).mean()

    X = blobs[0]
    net = Ranking(nn.Linear, lr=0.1, max_epochs=10).fit(X, X[:, 0])
    assert np.corrcoef(net.predict(X), X[:, 0])[0, 1] > 0.9


def test_integer_masks_name_their_remedy():
    masks = MASKS[:, None].astype(int)
    with pytest.raises(ValueError, match=r"y.squeeze\(1\)"):
        NeuralNet(pixels(3), **QUICK).fit(IMAGES, masks)
    net = NeuralNet(pixels(3), **QUICK).fit(IMAGES, masks.squeeze(1))
    assert (net.predict(IMAGES).argmax(1) == MASKS).mean() > 0.8
    for y in (masks, masks[:, 0].astype(np.uint8)):
        with pytest.raises(ValueError, match="BCEWithLogitsLoss"):
            NeuralNet(pixels(), **QUICK).fit(IMAGES, y)
        net = NeuralNet(pixels(), criterion=nn.BCEWithLogitsLoss, **QUICK).fit(IMAGES, y)
        assert ((net.predict(IMAGES) > 0) == masks).mean() > 0.8


@pytest.mark.parametrize(
    "data",
    [
        (IMAGES, MASKS > 0),
        (IMAGES, torch.tensor(MASKS > 0)),
        (torch.utils.data.TensorDataset(torch.tensor(IMAGES), torch.tensor(MASKS > 0)),),
    ],
)
def test_bool_masks_take_any_criterion(data):
    for criterion in (None, nn.BCEWithLogitsLoss, nn.MSELoss):
        with warnings.catch_warnings(action="error"):
            NeuralNet(pixels(), criterion=criterion, **QUICK).fit(*data)


class Squeezing(nn.Linear):
    def forward(self, X):
        return super().forward(X).squeeze()


@pytest.mark.parametrize("batch_size", [1, 20])
@pytest.mark.parametrize(
    ("kind", "targets", "params"),
    [
        (NeuralNetRegressor, lambda X, y: X[:, :2], {"scoring": "r2"}),
        (NeuralNet, lambda X, y: X[:, :2], {"criterion": lambda a, b: (a[:, 0] - b[:, 0]) ** 2}),
        (NeuralNet, lambda X, y: y, {}),
        (classifier, lambda X, y: y, {"scoring": "accuracy"}),
        (classifier, lambda X, y: X[:, :2] > 1, {}),
    ],
)
def test_a_squeezed_row_keeps_its_axis(kind, targets, params, batch_size, blobs):
    X, y = blobs[0][:21], targets(*blobs)[:21]
    net = kind(Squeezing, batch_size=batch_size, predict_batch_size=20, max_epochs=1, **params)
    net.fit(X, y, X_val=X, y_val=y)
    np.testing.assert_allclose(net.predict(X[:1]), net.predict(X)[:1], atol=1e-6, strict=True)
    assert net.forward(X[:1]).shape == (1, net.module_.out_features)
