import copy

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import cross_val_score
from sklearn.preprocessing import scale
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import netwrap
from netwrap import NeuralNetRegressor
from tests.checks.support import QUIET, one, refused
from tests.support import Spy, stack

pytestmark = QUIET
QUICK = {"lr": 0.03, "max_epochs": 15, "random_state": 0}


class Net(nn.Module):
    def __init__(self, in_features):
        super().__init__()
        self.hidden = nn.Linear(in_features, 64)
        self.out = nn.Linear(64, 1)

    def forward(self, X):
        return self.out(F.relu(self.hidden(X))).squeeze(1)


@pytest.mark.parametrize(
    "params",
    [
        {"criterion": nn.MSELoss},
        {"criterion": nn.L1Loss},
        {"criterion": nn.HuberLoss},
        {"criterion": F.smooth_l1_loss},
        {"module": netwrap.MLP},
        {"module": Net},
        {"module": Net(10), "criterion": nn.HuberLoss(delta=40.0)},
    ],
)
def test_diabetes_is_learned_with_any_module_and_criterion(params):
    X, y = load_diabetes(return_X_y=True)
    X = scale(X)
    net = NeuralNetRegressor(**params, random_state=0).fit(X, y)
    assert net.score(X, y) > LinearRegression().fit(X, y).score(X, y) - 0.03
    assert (net.target_mean_, net.target_scale_) == pytest.approx((y.mean(), y.std()))


@pytest.mark.parametrize(("offset", "unit"), [(3e5, 5e4), (0, 1e3), (0.5, 1e-4), (-40, 1)])
@pytest.mark.parametrize("form", ["arrays", "dataset", "loader"])
def test_targets_of_any_size_in_any_form(form, offset, unit, blobs, path):
    X, y = blobs[0], offset + unit * blobs[0][:, 0].astype(float)
    dataset = TensorDataset(torch.tensor(X), torch.tensor(y))
    data = {"arrays": (X, y), "dataset": (dataset,), "loader": (DataLoader(dataset, 128),)}[form]
    net = NeuralNetRegressor(one(), **QUICK).fit(*data)
    assert net.score(X, y) > 0.98
    net.save(path)
    np.testing.assert_array_equal(clone(net).load(path).predict(X), net.predict(X))


def test_each_fold_learns_its_own_scale_in_a_pack(blobs):
    X, y = blobs[0], 500 + 100 * blobs[0][:, 0]
    for criterion in (nn.L1Loss, nn.HuberLoss(delta=20.0)):
        net = NeuralNetRegressor(one(), criterion=criterion, **QUICK)
        scores = netwrap.model_selection.cross_val_score(net, X, y, cv=3)
        np.testing.assert_allclose(scores, cross_val_score(net, X, y, cv=3), atol=0.01)
        assert scores.min() > 0.95


@pytest.mark.parametrize("kind", [nn.HuberLoss(delta=30.0), nn.SmoothL1Loss(beta=30.0)])
def test_a_threshold_stays_in_the_units_of_y(kind, blobs):
    X, y = blobs[0], 500 + 100 * blobs[0][:, 0].astype(float)
    net = NeuralNetRegressor(one(), criterion=kind, lr=1e-3, max_epochs=1).fit(X, y)
    in_units = kind(torch.tensor(net.predict(X)), torch.tensor(y)).item()
    power = 2 if isinstance(kind, nn.HuberLoss) else 1
    assert net.evaluate(X, y)["loss"] == pytest.approx(in_units / y.std() ** power, rel=1e-4)


def test_what_is_not_scaled(blobs):
    X, y = blobs[0], 500 + 100 * blobs[0][:, 0]
    trained = nn.Linear(5, 1)
    trained.load_state_dict({"weight": 90 * torch.eye(1, 5), "bias": torch.tensor([480.0])})
    for net, targets in [
        (NeuralNetRegressor(one()), X[:, 0]),  # near 1 in size
        (NeuralNetRegressor(trained), y),
        (NeuralNetRegressor(one(), scale_target=False), y),
        (NeuralNetRegressor(one(), skip_checks=["target_scale"]), y),
        (NeuralNetRegressor(one(nn.Sigmoid())), y / 1e5),
        (NeuralNetRegressor(one(), criterion=lambda a, b: ((a - b) / b).square().mean()), y),
        (NeuralNetRegressor(one(), criterion=nn.PoissonNLLLoss), y),
        # Centred targets would be beyond these modules.
        (NeuralNetRegressor(nn.Linear(5, 1, bias=False)), y),
        (NeuralNetRegressor(one(nn.GELU())), y),
        (NeuralNetRegressor(Gate(5, 1)), y),
        # The user's code may count on the units.
        (NeuralNetRegressor(one(), criterion=lambda a, b: (a - b)[b != -999].square().mean()), y),
        (NeuralNetRegressor(one(), callbacks=[Spy()]), y),
        (NeuralNetRegressor(one(), optimizer=torch.optim.SGD, lr=1e-5), y),
    ]:
        net.set_params(max_epochs=1).fit(X, targets)
        assert (net.target_mean_, net.target_scale_) == (0, 1)
    assert NeuralNetRegressor(one(), max_epochs=1).fit(100 * X, y).target_scale_ == 1
    assert NeuralNetRegressor(one()).initialize(X, y).target_scale_ == 1


def test_images_share_one_scale_so_that_their_size_may_change():
    rng = np.random.default_rng(0)
    X, larger = rng.normal(size=(64, 1, 4, 4)), rng.normal(size=(5, 1, 7, 9))
    net = NeuralNetRegressor(nn.Conv2d(1, 1, 1), lr=0.1, max_epochs=100).fit(X, 128 + 40 * X)
    np.testing.assert_allclose(net.predict(larger), 128 + 40 * larger, atol=2)
    assert net.evaluate(larger, 128 + 40 * larger)["loss"] < 1e-3


class Positive(nn.Module):
    def __init__(self, in_features, cardinalities):
        super().__init__()
        self.layers = netwrap.TabularMLP(in_features, cardinalities, 1)

    def forward(self, numbers, categories):
        return F.softplus(self.layers(numbers, categories))


@pytest.mark.parametrize(
    "params",
    [
        {"module": Positive},
        {"module": one(nn.Softplus()), "scale_target": True},
    ],
)
@pytest.mark.parametrize("offset", [300, 1e5])
def test_an_output_with_a_floor_reaches_the_targets_below_their_mean(params, offset, blobs):
    X, y = blobs[0], offset + 100 * blobs[0][:, 0]
    net = NeuralNetRegressor(**params, **QUICK).set_params(max_epochs=30).fit(X, y)
    assert net.score(X, y) > 0.95
    assert net.predict(100 * X).min() >= 0


@pytest.mark.parametrize("scale_target", [True, False, "auto"])
@pytest.mark.parametrize("last", [nn.ReLU(), nn.Softplus(), nn.Sigmoid(), nn.Tanh()])
def test_targets_beyond_the_outputs_limits_are_refused(last, scale_target, blobs):
    X, y = blobs[0], 2 * (blobs[0][:, 0] - 1)
    net = NeuralNetRegressor(one(last), scale_target=scale_target, **QUICK)
    with refused("output_range", "Leave out that last function"):
        net.fit(X, y)
    assert net.set_params(module=one()).fit(X, y).score(X, y) > 0.95


def test_a_scale_that_takes_shares_out_of_a_sigmoids_range(blobs):
    X, y = blobs[0], 1 / (1 + np.exp(1 - blobs[0][:, 0]))
    net = NeuralNetRegressor(one(nn.Sigmoid()), scale_target=True, **QUICK)
    with refused("output_range", "scale_target=False"):
        net.fit(X, y)
    assert net.set_params(scale_target=False).fit(X, y).score(X, y) > 0.95


class Gate(nn.Linear):
    def forward(self, X):
        return X[:, :1].abs() * super().forward(X).sigmoid()


def test_targets_within_the_limits_pass(blobs):
    X = blobs[0]
    signs = np.where(X[:, 0] > np.median(X[:, 0]), 1.0, -1.0)
    noisy_shares = (blobs[1] == 0) + 0.05 * np.random.default_rng(0).normal(size=300)
    for module, y, scale_target in [
        (one(nn.Tanh()), signs, True),
        (one(nn.Sigmoid()), noisy_shares, "auto"),
        (one(nn.Softplus()), X[:, 0].clip(0), "auto"),
        (Gate(5, 1), abs(X[:, 0]) / 2, "auto"),
    ]:
        net = NeuralNetRegressor(module, scale_target=scale_target, **QUICK)
        assert net.fit(X, y).score(X, y) > 0.75


@pytest.mark.parametrize("last", [nn.Identity(), nn.Sigmoid()])
def test_shares_under_binary_cross_entropy(last, blobs, path):
    X, y = blobs[0], 1 / (1 + np.exp(1 - blobs[0][:, 0]))
    module = one(last)
    params = {"criterion": nn.BCEWithLogitsLoss, "batch_size": None, "lr": 0.03, "max_epochs": 50}
    net = NeuralNetRegressor(module, **params).fit(X, y)
    plain = copy.deepcopy(module[:3])
    optimizer = torch.optim.Adam(plain.parameters(), 0.03)
    for _ in range(50):
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(plain(torch.tensor(X))[:, 0], torch.tensor(y)).backward()
        optimizer.step()
    expected = plain(torch.tensor(X))[:, 0].sigmoid().detach()
    net.save(path)
    for each in (net, clone(net).load(path)):
        np.testing.assert_allclose(each.predict(X), expected, atol=1e-3)
    np.testing.assert_allclose(net.to_module()(torch.tensor(X)).detach(), expected, atol=1e-3)
    assert net.score(X, y) > 0.95
    with refused("output_range", "shares from 0 to 1"):
        net.fit(X, 100 * y)


@pytest.mark.parametrize("module", [None, stack(out_features=1)])
@pytest.mark.parametrize(
    "first", ["one row", "zeros", "small", "two close rows", "rows one by one"]
)
def test_the_scale_stays_open_until_the_targets_have_varied(first, module, blobs, path):
    X, y = blobs[0], 3000 + 1000 * blobs[0][:, 0]
    net = NeuralNetRegressor(module, lr=0.01, batch_size=32, random_state=0)
    if first == "zeros":
        net.partial_fit(X[:50], np.zeros(50))
    elif first == "small":
        net.partial_fit(X[:3], np.array([0.0, 0.0, 1.0]))
    elif first == "two close rows":
        net.partial_fit(X[:2], np.array([3000.0, 3000.5]))
    else:
        for row in range(1 if first == "one row" else 5):
            net.partial_fit(X[row : row + 1], y[row : row + 1])
    net.save(path)
    net = clone(net).load(path)
    for _ in range(12):
        net.partial_fit(X, y)
    assert net.score(X, y) > 0.95


def test_a_settled_scale_outlasts_an_outlier_and_a_drift(blobs):
    X, y = blobs[0], 3000 + 1000 * blobs[0][:, 0]
    net = NeuralNetRegressor(module__hidden=(8,), max_epochs=1).fit(X, y)
    before = (net.target_mean_, net.target_scale_)
    net.partial_fit(X[:1], [1e9]).partial_fit(X, np.r_[1e9, y[1:]]).partial_fit(X, y + 4000)
    assert (net.target_mean_, net.target_scale_) == before
    assert net.partial_fit(X, 1e4 * y).target_scale_ > 1e3 * before[1]
