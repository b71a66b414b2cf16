import numpy as np
import pytest
import torch
from sklearn.exceptions import ConvergenceWarning

from netwrap import NeuralNetRegressor, NonFiniteLossError
from tests.support import classifier, stack


def test_divergence_raises_and_so_does_predicting_with_it(blobs):
    X = blobs[0]
    net = NeuralNetRegressor(stack(out_features=1), optimizer=torch.optim.SGD, lr=1e4)
    with pytest.raises(NonFiniteLossError, match="Lower lr"):
        net.fit(X, X[:, 0])
    with pytest.raises(ValueError, match="NaN|infinit"):
        net.predict(X)


def test_a_model_no_better_than_a_constant_warns(blobs):
    with pytest.warns(ConvergenceWarning, match="constant"):
        classifier().fit(blobs[0] * 0, blobs[1])
    with pytest.warns(ConvergenceWarning, match="constant"):
        NeuralNetRegressor(stack(out_features=1), max_epochs=2).fit(blobs[0], blobs[1] + 100)


@pytest.mark.filterwarnings("error")
def test_a_single_good_epoch_does_not_warn(blobs):
    net = classifier(stack(), batch_size=None, max_epochs=1, lr=0.1).fit(*blobs)
    assert net.history_[0, "train_loss"] > np.log(3) > net.evaluate(*blobs)["loss"]
