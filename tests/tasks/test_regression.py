import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.metrics import r2_score
from torch import nn

from netwrap import NeuralNetRegressor
from tests.support import stack


@pytest.mark.parametrize("criterion", [None, nn.HuberLoss, lambda a, b: (a - b).square().mean()])
@pytest.mark.parametrize("last", [nn.Identity(), nn.Flatten(0)])
@pytest.mark.parametrize("shape", [(300,), (300, 1)])
def test_a_regressor_predicts_in_the_shape_of_y(shape, last, criterion, blobs):
    X, y = blobs[0], (blobs[0][:, 0] - blobs[0][:, 1]).reshape(shape)
    net = NeuralNetRegressor(
        stack(last, out_features=1), criterion=criterion, lr=0.03, max_epochs=15
    )
    assert net.fit(X, y).score(X, y) > 0.98 and net.predict(X).shape == shape


def test_targets_are_standardized_for_the_built_in_module(blobs):
    X = blobs[0]
    y = np.column_stack([1e9 + X[:, 0].astype(float), 1e-6 * X[:, 1], np.full(300, 7)])
    net = NeuralNetRegressor(random_state=0, scoring="neg_mean_absolute_error").fit(X, y)
    assert (np.abs(net.predict(X) - y).mean(0) < [0.1, 1e-7, 0.1]).all()
    assert -0.1 < net.history_[-1, "valid_neg_mean_absolute_error"] < 0


@pytest.mark.parametrize(
    ("last", "criterion"),
    [
        (nn.Identity(), nn.PoissonNLLLoss),
        (nn.Softplus(), nn.PoissonNLLLoss(log_input=False)),
        (nn.Identity(), lambda output, y: (output.exp() - y * output).mean()),
        (nn.Softplus(), lambda output, y: (output.log1p() - y.log1p()).square().mean()),
    ],
)
def test_a_loss_for_counts_refuses_standardized_targets(last, criterion, blobs):
    X, y = blobs[0], np.random.default_rng(0).poisson(10 + 20 * blobs[1])
    net = NeuralNetRegressor(stack(last, out_features=1), criterion=criterion, lr=0.05)
    with pytest.raises(ValueError, match="scale_target=False"):
        net.set_params(scale_target=True).fit(X, y)
    # One of these trains the logarithm of y, which another check refuses.
    net.set_params(skip_checks=["untrained_output"])
    error = net.set_params(scale_target=False).fit(X, y).evaluate(X, y)["loss"]
    assert error < net.history_[0, "train_loss"]


@pytest.mark.parametrize("value", [1e-4, 0.0, -3e7])
def test_a_constant_target_comes_back_until_it_varies(value, blobs, path):
    X, y = blobs[0], np.column_stack([np.full(300, value), blobs[0][:, 0]])
    net = NeuralNetRegressor(module__hidden=(16,), lr=0.03, max_epochs=10, warm_start=True)
    net.fit(X, y).save(path)
    np.testing.assert_array_equal(clone(net).load(path).predict(X)[:, 0], value)
    y[:, 0] += X[:, 1]
    assert net.fit(X, y).score(X, y) > 0.9


@pytest.mark.parametrize(("offset", "spread"), [(1e13, 5), (1e13, 0.05), (-1e15, 100), (1, 1e-13)])
def test_an_offset_does_not_hide_the_targets_spread(offset, spread, blobs):
    X, y = blobs[0], offset + spread * blobs[0][:, 0].astype(float)
    net = NeuralNetRegressor(module__hidden=(16,), lr=0.03, max_epochs=15).fit(X, y)
    assert r2_score(y - offset, net.predict(X) - offset) > 0.98


@pytest.mark.parametrize("valid_split", [None, 0.2])
def test_targets_with_gaps_are_scaled_by_the_known_ones(valid_split, blobs):
    def masked(output, y):
        return (output - y)[~y.isnan()].square().mean()

    X, y = blobs[0], 5e4 + 1e3 * blobs[0][:, :2]
    gaps = np.where(np.random.default_rng(0).random(y.shape) < 0.3, np.nan, y)
    net = NeuralNetRegressor(criterion=masked, scale_target=True, valid_split=valid_split)
    with pytest.raises(ValueError, match="y contains NaN"):
        net.fit(X, gaps)
    assert net.set_params(allow_nan=True, lr=0.01, max_epochs=10).fit(X, gaps).score(X, y) > 0.9


@pytest.mark.parametrize("channel", [0, slice(None)])
@pytest.mark.parametrize("size", [(12, 10), (6, 4)])
def test_a_convolution_predicts_images_of_another_size(size, channel, path):
    rng = np.random.default_rng(0)
    X, other = rng.normal(size=(20, 1, 4, 6)), rng.normal(size=(3, 1, *size))
    net = NeuralNetRegressor(nn.Conv2d(1, 1, 3, padding=1), max_epochs=1)
    net.fit(X, X[:, channel]).save(path)
    expected = net.module_(torch.tensor(other).float()).detach().numpy()[:, channel]
    np.testing.assert_allclose(clone(net).load(path).predict(other), expected, 1e-5, strict=True)
    error = np.square(expected - other[:, channel]).mean()
    assert net.evaluate(other, other[:, channel])["loss"] == pytest.approx(error, 1e-4)
    with pytest.raises(ValueError, match="scale_target=False"):
        net.set_params(scale_target=True).fit(X, X[:, channel]).predict(other)
