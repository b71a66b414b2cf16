import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning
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


@pytest.mark.parametrize("criterion", [nn.MSELoss, nn.HuberLoss])
def test_targets_that_a_named_criterion_leaves_unscaled_warn(criterion, blobs):
    with pytest.warns(ConvergenceWarning, match="scale_target=True"):
        NeuralNetRegressor(criterion=criterion, max_epochs=3).fit(blobs[0], 3e5 + 5e4 * blobs[1])


def test_targets_far_outside_the_first_chunks_scale_warn(blobs):
    X, y = blobs[0], 3e5 + 5e4 * blobs[1]
    with pytest.warns(UserWarning, match="far outside"):
        NeuralNetRegressor().partial_fit(X[:1], y[:1]).partial_fit(X, y)
