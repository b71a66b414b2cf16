import warnings

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from torch import nn
from torch.utils.data import TensorDataset

from netwrap import NeuralNetRegressor, NonFiniteLossError
from tests.support import classifier, stack


def test_divergence_raises_before_the_weights_are_spoiled(blobs):
    X = blobs[0]
    net = NeuralNetRegressor(stack(out_features=1), optimizer=torch.optim.SGD, lr=1e4)
    with pytest.raises(NonFiniteLossError, match="Lower lr"):
        net.fit(X, X[:, 0])
    if net.module_[0].weight.is_cpu:
        assert all(weight.isfinite().all() for weight in net.module_.parameters())
    net.module_[0].weight.data.fill_(torch.nan)
    with pytest.raises(ValueError, match="NaN|infinit"):
        net.predict(X)


def test_a_model_no_better_than_a_constant_warns(blobs):
    with pytest.warns(ConvergenceWarning, match="constant"):
        classifier().fit(blobs[0] * 0, blobs[1])
    with pytest.warns(ConvergenceWarning, match="constant"):
        unscaled = NeuralNetRegressor(stack(out_features=1), scale_target=False, max_epochs=2)
        unscaled.fit(blobs[0], blobs[1] + 100)


@pytest.mark.filterwarnings("error")
def test_a_single_good_epoch_does_not_warn(blobs):
    net = classifier(stack(), batch_size=None, max_epochs=1, lr=0.1).fit(*blobs)
    assert net.history_[0, "train_loss"] > np.log(3) > net.evaluate(*blobs)["loss"]


def pinball(output, y):
    return torch.maximum(0.9 * (y - output), 0.1 * (output - y)).mean()


class Absolute(NeuralNetRegressor):
    def get_loss(self, y_pred, batch):
        return (y_pred[:, 0] - batch.y).abs().sum()


@pytest.mark.parametrize("as_dataset", [False, True])
@pytest.mark.parametrize(
    "net",
    [
        NeuralNetRegressor(criterion=pinball, scale_target=False),
        NeuralNetRegressor(criterion=nn.MSELoss(reduction="sum"), scale_target=False),
        Absolute(scale_target=False),
    ],
)
def test_any_loss_that_a_constant_beats_warns(net, as_dataset, blobs):
    X, y = blobs[0], 1.8e5 + 2e4 * blobs[0][:, 0]
    data = (TensorDataset(torch.tensor(X), torch.tensor(y)),) if as_dataset else (X, y)
    net = clone(net).set_params(module__hidden=(16,), lr=0.03, max_epochs=10, random_state=0)
    with pytest.warns(ConvergenceWarning, match="scale_target=True"):
        net.fit(*data)
    with warnings.catch_warnings(action="error"):
        assert net.set_params(scale_target=True).fit(*data).score(X, y) > 0.8


def test_a_classifiers_own_criterion_is_compared_with_the_class_shares(blobs):
    def focal(output, y):
        losses = nn.functional.cross_entropy(output, y, reduction="none")
        return (1 - (-losses).exp()) ** 2 * losses

    with pytest.warns(ConvergenceWarning, match="constant"):
        classifier(criterion=focal, lr=1e-6).fit(100 * blobs[0], blobs[1])
    with warnings.catch_warnings(action="error"):
        classifier(criterion=focal).fit(*blobs)


@pytest.mark.parametrize("row", [0, 299])
def test_nan_that_reaches_the_module_is_named(row, blobs):
    X, y = blobs[0].copy(), blobs[1]
    X[row, 2] = np.nan
    net = classifier(allow_nan=True)
    for data in ({"X": X, "y": y}, {"X": blobs[0], "y": y, "X_val": X, "y_val": y}):
        with pytest.raises(NonFiniteLossError, match="NaN in X reached the module"):
            net.fit(**data)
    with pytest.raises(NonFiniteLossError, match="NaN in X reached the module"):
        classifier(stack(nn.Softmax(1)), allow_nan=True).fit(X, y)
    with pytest.raises(NonFiniteLossError, match="NaN in y reached the loss"):
        NeuralNetRegressor(allow_nan=True).fit(blobs[0], X[:, 2])
    assert make_pipeline(SimpleImputer(), net).fit(X, y).score(X, y) > 0.95
    with pytest.raises(ValueError, match="allow_nan"):
        net.predict(X)
