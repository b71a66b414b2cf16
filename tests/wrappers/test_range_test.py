"""The learning-rate range test."""

import pickle
import random

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from sklearn import datasets
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from netwrap import (
    NeuralNetClassifier,
    NeuralNetEnsemble,
    NeuralNetRegressor,
    NeuralNetTransformer,
    find_lr,
)
from netwrap.callbacks import Checkpoint, EarlyStopping, Freeze, LRScheduler
from tests.support import Interrupt, classifier, loader, stack

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.parametrize(
    ("params", "last_ratio"),
    [
        ({"batch_size": 100}, 1),
        ({"batch_size": 60, "accumulate_batches": 5}, 1),
        ({"batch_size": 100, "param_groups": [("2.*", {"lr": 0.003})]}, 0.1),
        ({"batch_size": 100, "callbacks": [Freeze("2.*")]}, 0),
    ],
)
def test_the_losses_are_those_of_a_plain_loop(blobs, params, last_ratio):
    net = classifier(stack(), shuffle=False, precision="64", **params)
    result = find_lr(net, *blobs, min_lr=1e-4, max_lr=0.3, n_steps=30)
    X, y, module, losses = torch.tensor(blobs[0]).double(), torch.tensor(blobs[1]), stack(), []
    optimizer = torch.optim.Adam([{"params": module.double()[i].parameters()} for i in (0, 2)])
    batches = torch.arange(300).split(net.batch_size * net.accumulate_batches)
    for step, lr in enumerate(np.geomspace(1e-4, 0.3, 30)):
        rows = batches[step % len(batches)]
        optimizer.param_groups[0]["lr"], optimizer.param_groups[1]["lr"] = lr, lr * last_ratio
        optimizer.zero_grad()
        loss = F.cross_entropy(module(X[rows]), y[rows])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    np.testing.assert_allclose(result.lrs, np.geomspace(1e-4, 0.3, 30))
    np.testing.assert_allclose(result.losses, losses, 1e-5, 1e-9)


@pytest.mark.parametrize("name", ["digits", "breast_cancer", "wine", "diabetes"])
@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.SGD])
def test_the_suggestion_trains_about_as_well_as_the_best_of_a_grid(name, optimizer):
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    X, X_test, y, y_test = train_test_split(scale(X), y, random_state=1)
    kind = NeuralNetRegressor if name == "diabetes" else NeuralNetClassifier
    net = kind(optimizer=optimizer, module__hidden=32, max_epochs=10, random_state=0)
    rates = [find_lr(net, X, y).suggestion, 1e-3, 1e-2, 1e-1]
    own, *grid = (net.set_params(lr=lr).fit(X, y).score(X_test, y_test) for lr in rates)
    assert own > max(grid) - 0.06


def test_nothing_is_touched(blobs, tmp_path, capsys):
    def generators():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    callbacks = [Checkpoint(tmp_path), EarlyStopping(), LRScheduler("StepLR", step_size=1)]
    net = classifier(random_state=None).fit(*blobs)
    net.set_params(callbacks=[*callbacks, Interrupt()], callbacks__EarlyStopping__patience=1)
    net.set_params(verbose=1, warm_start=True, scoring="accuracy")
    before = pickle.dumps(net.get_params()), net.predict_proba(blobs[0]).tolist(), generators()
    result = find_lr(net, *blobs)
    after = pickle.dumps(net.get_params()), net.predict_proba(blobs[0]).tolist(), generators()
    assert before == after and not list(tmp_path.iterdir()) and not capsys.readouterr().out
    bare = find_lr(classifier(random_state=None), *blobs)
    np.testing.assert_array_equal(result.losses, bare.losses)


@pytest.mark.filterwarnings("error", "ignore:An output with one")  # the simulated GPU's
@pytest.mark.parametrize("max_lr", [1e2, 1e30])
def test_divergence_ends_it_quietly(blobs, max_lr):
    net = NeuralNetRegressor(optimizer=torch.optim.SGD, random_state=0)
    result = find_lr(net, blobs[0], blobs[0][:, 0], max_lr=max_lr)
    assert len(result.lrs) < 100 and np.isfinite(result.losses).all() and result.suggestion < 0.1


def test_a_loss_that_refuses_wild_outputs_ends_it_with_a_warning(blobs):
    def fussy(output, y):
        if output.abs().max() > 5:
            raise ValueError("too large")
        return F.cross_entropy(output, y)

    with pytest.warns(UserWarning, match="ended at lr=.*too large"):
        assert find_lr(classifier(criterion=fussy), *blobs).suggestion


def test_a_loss_that_never_falls_gives_no_suggestion(blobs):
    with pytest.warns(UserWarning, match="no suggestion"):
        result = find_lr(classifier(), *blobs, min_lr=1e-12, max_lr=1e-9)
    assert result.suggestion is None and len(result.plot(Figure().subplots()).lines) == 2


def test_datasets_loaders_and_a_few_rows(blobs):
    X, y = blobs
    net = classifier(shuffle=False)
    expected = find_lr(net, X, y).losses
    for data in (TensorDataset(torch.tensor(X), torch.tensor(y)), loader(X, y, 128)):
        np.testing.assert_allclose(find_lr(net, data).losses[:60], expected[:60], 1e-4)
    assert find_lr(net, X[:6], y[:6], sample_weight=np.arange(6)).suggestion


def test_the_net_is_found_inside_other_estimators(blobs):
    X, y = blobs[0].astype(float) * 1000, blobs[1]
    net = classifier()
    result = find_lr(make_pipeline(StandardScaler(), net), X, y)
    np.testing.assert_allclose(result.losses[:60], find_lr(net, scale(X), y).losses[:60], 1e-4)
    assert find_lr(NeuralNetEnsemble(net, folds=True), *blobs).suggestion
    assert find_lr(TransformedTargetRegressor(NeuralNetRegressor()), *blobs).suggestion
    frozen = clone(net).fit(*blobs)
    pipeline = make_pipeline(NeuralNetTransformer(FrozenEstimator(frozen), "1"), net)
    assert find_lr(pipeline, *blobs).suggestion and frozen.callbacks is None
    with pytest.raises(ValueError, match="found 2"):
        find_lr(make_pipeline(NeuralNetTransformer(clone(net)), net), *blobs)


def test_the_plot_shows_the_losses_and_the_suggestion(blobs):
    result = find_lr(classifier(), *blobs)
    ax = result.plot(Figure().subplots())
    np.testing.assert_array_equal(ax.lines[0].get_data(), [result.lrs, result.losses])
    assert ax.lines[2].get_xdata()[0] == result.suggestion and ax.get_xscale() == "log"


def test_faults_that_no_rate_causes_are_raised(blobs):
    with pytest.raises(ArithmeticError, match="NaN in X"):
        find_lr(classifier(allow_nan=True), blobs[0] * np.nan, blobs[1])
    with pytest.raises(RuntimeError):
        find_lr(classifier(nn.Linear(4, 3)), *blobs)
    with pytest.raises(ValueError, match="min_lr < max_lr"):
        find_lr(classifier(), *blobs, min_lr=1, max_lr=0.1)
    with pytest.raises(ValueError, match="n_steps must be"):
        find_lr(classifier(), *blobs, n_steps=3)
