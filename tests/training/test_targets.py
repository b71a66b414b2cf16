"""What is learned from the targets comes from the training rows."""

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.model_selection import PredefinedSplit
from torch.utils.data import TensorDataset

from netwrap import NeuralNetRegressor
from netwrap.callbacks import Checkpoint
from tests.support import Spy, classifier, seen

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
TAIL = PredefinedSplit(np.where(np.arange(300) < 240, -1, 0))


def regressor(**params):
    defaults = {"module__hidden": (8,), "max_epochs": 2, "shuffle": False, "random_state": 0}
    return NeuralNetRegressor(**defaults | params)


def assert_fits_as_with_the_tail_apart(net, X, y, as_dataset, weight=None):
    data = (TensorDataset(torch.tensor(X), torch.tensor(y)), None) if as_dataset else (X, y)
    split = clone(net).set_params(valid_split=TAIL).fit(*data, weight)
    head, tail = (None, None) if weight is None else (weight[:240], weight[240:])
    net.fit(X[:240], y[:240], head, X_val=X[240:], y_val=y[240:], sample_weight_val=tail)
    np.testing.assert_allclose(split.predict(X), net.predict(X), atol=1e-5)
    for name in ("train_loss", "valid_loss"):
        assert split.history_[:, name] == pytest.approx(net.history_[:, name], 1e-4)


@pytest.mark.parametrize("as_dataset", [False, True])
@pytest.mark.parametrize("weight", [None, 1.0 + np.arange(300) % 3])
def test_held_out_targets_do_not_set_the_scale(as_dataset, weight, blobs):
    X, y = blobs[0], blobs[0][:, 0] + 1000 * (np.arange(300) >= 240)
    assert_fits_as_with_the_tail_apart(regressor(), X, y, as_dataset, weight)


@pytest.mark.parametrize("as_dataset", [False, True])
def test_held_out_labels_do_not_set_the_class_weights(as_dataset, blobs):
    X, y = blobs[0], np.where(np.arange(300) < 240, blobs[1], 0)
    net = classifier(class_weight="balanced", shuffle=False, max_epochs=2)
    assert_fits_as_with_the_tail_apart(net, X, y, as_dataset)


def test_a_continued_fit_keeps_its_first_scale(blobs):
    X, y = blobs[0], blobs[0][:, 0].astype(float)
    net = regressor(valid_split=TAIL, callbacks=[Spy()], warm_start=True).fit(X, y).fit(X, y + 2)
    expected = (y[128:240] + 2 - y[:240].mean()) / y[:240].std()
    np.testing.assert_allclose(seen(net)[-1].y, expected, atol=1e-5)


def test_a_resumed_fit_has_the_scale_of_its_own_split(blobs, tmp_path):
    X, y = blobs[0], np.exp(blobs[0][:, 0])
    net = regressor(valid_split=0.3, random_state=None, max_epochs=4)
    torch.manual_seed(1)
    unbroken = clone(net).fit(X, y)
    net.set_params(callbacks=[Checkpoint(tmp_path, resume=True)])
    torch.manual_seed(1)
    clone(net).set_params(max_epochs=2).fit(X, y)
    assert net.fit(X, y).callbacks_["Checkpoint"].resumed_from_
    np.testing.assert_array_equal(net.predict(X), unbroken.predict(X))
