"""Modules that return a distribution."""

import copy
import pickle

import gpytorch
import numpy as np
import pytest
import torch
from torch import distributions as D
from torch import nn

from netwrap import NeuralNet, NeuralNetClassifier, NeuralNetEnsemble, NeuralNetRegressor
from tests.support import weights

RNG = np.random.default_rng(0)
X = RNG.uniform(-1, 1, (400, 1)).astype("f4")
Y = (2 * X[:, 0] + (0.3 + 0.25 * X[:, 0]) * RNG.normal(size=400)).astype("f4")
FULL = {"batch_size": None, "shuffle": False, "lr": 0.03, "random_state": 0}


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 6))

    def forward(self, x):
        logits, mean, log_std = self.layers(x).chunk(3, -1)
        return D.MixtureSameFamily(D.Categorical(logits=logits), D.Normal(mean, log_std.exp()))


class Of(nn.Module):
    def __init__(self, make, width=2):
        super().__init__()
        self.layer = nn.Linear(1, width)
        self.make = make

    def forward(self, x):
        return self.make(self.layer(x))


def normal(out):
    return D.Normal(out[:, :1], out[:, 1:].exp())


@pytest.mark.cpu
@pytest.mark.parametrize("kind", [NeuralNetRegressor, NeuralNet])
@pytest.mark.parametrize("weight", [None, 1.0 + (Y > 0)])
def test_the_loss_is_the_negative_log_likelihood(kind, weight):
    module = Mixture()
    net = kind(module, max_epochs=30, **FULL).fit(X, Y, weight)
    optimizer = torch.optim.Adam(module.parameters(), 0.03)
    shares = torch.tensor(np.ones(400) / 400 if weight is None else weight / weight.sum()).float()
    for _ in range(30):
        optimizer.zero_grad()
        (-module(torch.tensor(X)).log_prob(torch.tensor(Y)) @ shares).backward()
        optimizer.step()
    np.testing.assert_allclose(weights(net.module_), weights(module), atol=1e-4)
    np.testing.assert_allclose(net.predict(X), module(torch.tensor(X)).mean.detach(), atol=1e-3)


def test_the_mean_and_the_spread_survive_files_and_batches(path):
    net = NeuralNetRegressor(Mixture, max_epochs=60, lr=0.02, scoring="r2", random_state=0).fit(
        X, Y
    )
    mean, std = net.predict(X, return_std=True)
    assert abs(mean - 2 * X[:, 0]).mean() < 0.08 and abs(std - 0.3 - 0.25 * X[:, 0]).mean() < 0.06
    assert net.history_[-1, "valid_r2"] > 0.8
    distribution = net.forward(X)
    np.testing.assert_allclose(distribution.stddev.detach().cpu(), std, rtol=1e-5)
    np.testing.assert_allclose(net.to_module()(torch.tensor(X)).detach(), mean, atol=1e-5)
    net.save(path)
    for twin in NeuralNetRegressor(Mixture).load(path), pickle.loads(pickle.dumps(net)):
        np.testing.assert_allclose(twin.predict(X[:1], return_std=True), [mean[:1], std[:1]], 1e-5)
        assert twin.evaluate(X, Y)["loss"] == pytest.approx(net.evaluate(X, Y)["loss"])


def test_scaled_targets_come_back_in_their_units():
    net = NeuralNetRegressor(Of(normal), scale_target=True, max_epochs=300, **FULL)
    mean, std = net.fit(X, 1e4 + 100 * Y).predict(X, return_std=True)
    assert np.mean(abs(1e4 + 100 * Y - mean) < 1.645 * std) == pytest.approx(0.9, abs=0.04)


def test_an_ensemble_mixes_the_members_spreads():
    ensemble = NeuralNetEnsemble(NeuralNetRegressor(Mixture, max_epochs=20, lr=0.02), 3).fit(X, Y)
    means, stds = np.moveaxis([x.predict(X, return_std=True) for x in ensemble.estimators_], 1, 0)
    expected = np.sqrt(means.var(0) + np.square(stds).mean(0))
    np.testing.assert_allclose(ensemble.predict(X, return_std=True)[1], expected, rtol=1e-4)


def test_counts_classes_and_several_targets():
    counts = RNG.poisson(np.exp(1 + X[:, 0]))
    for kind in NeuralNetRegressor, NeuralNet:
        net = kind(Of(lambda out: D.Poisson(out[:, 0].exp())), max_epochs=200, **FULL).fit(
            X, counts
        )
        assert abs(net.predict(X) / np.exp(1 + X[:, 0]) - 1).max() < 0.15
    categorical = Of(lambda out: D.Categorical(logits=out))
    for kind in NeuralNetClassifier, NeuralNet:
        net = kind(categorical, max_epochs=100, **FULL).fit(X, (Y > 0).astype(int))
        assert np.mean(net.predict(X) == (Y > 0)) > 0.85
    joint = Of(lambda out: D.MultivariateNormal(out, torch.eye(2, device=out.device)))
    net = NeuralNetRegressor(joint, max_epochs=200, **FULL).fit(X, np.c_[Y, -Y])
    assert net.score(X, np.c_[Y, -Y]) > 0.85 and (net.predict(X, return_std=True)[1] == 1).all()


def test_a_flow_trains_but_has_no_mean():
    def flow(out):
        return D.TransformedDistribution(normal(out), [D.AffineTransform(0, 2)])

    net = NeuralNet(Of(flow), max_epochs=100, **FULL).fit(X, Y)
    assert net.history_[-1, "train_loss"] < net.history_[0, "train_loss"] - 0.5
    assert net.forward(X).sample().shape == (400, 1)
    with pytest.raises(ValueError, match="no mean to predict"):
        net.predict(X)


def test_a_shape_that_would_broadcast_is_refused():
    with pytest.raises(
        ValueError, match=r"over the shape \(128, 2\), but the targets have \(128,\)"
    ):
        NeuralNetRegressor(Of(lambda out: D.Normal(out, 1))).fit(X, Y)


class Exact(gpytorch.models.ExactGP):
    def __init__(self):
        super().__init__(
            torch.tensor(X[:60]), torch.tensor(Y[:60]), gpytorch.likelihoods.GaussianLikelihood()
        )
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))


class Observed(nn.Module):
    def __init__(self):
        super().__init__()
        self.process = Exact()

    def forward(self, x):
        return self.process.likelihood(self.process(x))


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore:The input matches the stored training data")
def test_an_exact_gaussian_process_trains_as_in_gpytorch():
    module = Observed()
    net = NeuralNetRegressor(copy.deepcopy(module), max_epochs=30, **FULL).fit(X[:60], Y[:60])
    process = module.process
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(process.likelihood, process)
    optimizer = torch.optim.Adam(module.parameters(), 0.03)
    for _ in range(30):
        optimizer.zero_grad()
        (-mll(process(torch.tensor(X[:60])), torch.tensor(Y[:60]))).backward()
        optimizer.step()
    expected = module.eval()(torch.tensor(X[60:]))
    mean, std = net.predict(X[60:], return_std=True)
    np.testing.assert_allclose(
        [mean, std], torch.stack([expected.mean, expected.stddev]).detach(), atol=1e-3
    )


def test_the_exported_file_computes_the_mean(tmp_path, monkeypatch):
    # torch.compile turns validation off for the whole process, and another test may have used it.
    monkeypatch.setattr(D.Distribution, "_validate_args", True)
    net = NeuralNetRegressor(Mixture, max_epochs=2).fit(X, Y)
    net.export(tmp_path / "net.pt2", X[:3])
    served = torch.export.load(tmp_path / "net.pt2").module()(torch.tensor(X))
    np.testing.assert_allclose(served.detach(), net.predict(X), atol=1e-5)
    with pytest.raises(ValueError, match="Expected parameter scale"):
        D.Normal(0, -1)


def test_a_classifier_and_another_method_give_their_distribution():
    net = NeuralNetClassifier(Of(lambda out: D.Categorical(logits=out)), predict_batch_size=7)
    expected = net.set_params(max_epochs=1).fit(X, Y > 0).predict_proba(X)
    np.testing.assert_allclose(net.forward(X).probs.cpu(), expected, atol=1e-6)
    made = net.forward(np.log(expected), method="make")
    np.testing.assert_allclose(made.probs.cpu(), expected, atol=1e-6)
