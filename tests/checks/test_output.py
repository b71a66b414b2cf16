import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from netwrap import NeuralNet, NeuralNetClassifier
from tests.checks.support import QUIET, one, refused
from tests.support import classifier, stack

pytestmark = QUIET


@pytest.mark.parametrize("last", [nn.Softmax(0), nn.LogSoftmax(0)])
def test_a_softmax_across_rows_is_refused(last, blobs):
    for kind in (NeuralNet, NeuralNetClassifier):
        with refused("softmax_axis", "does not run over the classes"):
            kind(stack(last), max_epochs=1).fit(*blobs)
    with refused("softmax_axis"):
        classifier(stack(last), criterion=lambda out, y: F.cross_entropy(out, y)).fit(*blobs)
    assert classifier(stack(type(last)(1))).fit(*blobs).score(*blobs) > 0.95


@pytest.mark.parametrize("criterion", [nn.MSELoss, nn.L1Loss, F.huber_loss])
def test_classes_under_a_regression_loss_need_probabilities(criterion, blobs):
    with refused("output_kind", "End the module in a softmax"):
        classifier(criterion=criterion).fit(*blobs)
    net = classifier(stack(nn.Softmax(1)), criterion=criterion, max_epochs=15).fit(*blobs)
    assert net.score(*blobs) > 0.95
    assert np.median(net.predict_proba(blobs[0]).max(1)) > 0.9


@pytest.mark.parametrize("last", [nn.LogSigmoid(), nn.ReLU(), nn.Softplus()])
def test_a_logit_that_keeps_its_sign_is_refused(last, blobs):
    X, y = blobs
    with refused("one_sided_logit", "never (positive|negative)"):
        classifier(one(last)).fit(X, y == 0)
    with refused("one_sided_logit"):
        classifier(stack(last)).fit(X, (X[:, :3] > 1).astype(int))
    assert classifier(stack(last)).fit(X, y).score(X, y) > 0.6  # a softmax takes any sign


@pytest.mark.parametrize("start", [-5.0, 0.0, 5.0])
@pytest.mark.parametrize("last", [nn.Identity(), nn.Tanh(), nn.Sigmoid(), nn.LeakyReLU(0.3)])
def test_a_single_output_that_only_begins_on_one_side_passes(last, start, blobs):
    module = one(last)
    nn.init.constant_(module[2].bias, start)
    assert classifier(module, max_epochs=1).fit(blobs[0], blobs[1] == 0).n_iter_ == 1


class Reordered(nn.Module):
    def __init__(self, module, classes):
        super().__init__()
        self.module = module
        self.order = np.argsort(classes).tolist()

    def forward(self, X):
        return self.module(X)[:, self.order]


@pytest.mark.parametrize("classes", [["spam", "ham"], ["b", "c", "a"], [2, 1, 0]])
def test_a_trained_module_with_unsorted_classes(classes, blobs):
    X = blobs[0]
    columns = blobs[1] % len(classes)
    y = np.array(classes)[columns]
    trained = classifier(stack(out_features=len(classes))).fit(X, columns).module_
    net = classifier(trained, classes=classes, max_epochs=1)
    for call in (net.initialize, lambda: net.initialize(X, y), lambda: net.fit(X, y)):
        with refused("class_order", "not sorted"):
            call()
    remedy = classifier(Reordered(trained, classes), classes=sorted(classes)).initialize()
    assert remedy.score(X, y) > 0.95


def test_an_untrained_module_takes_classes_in_any_order(blobs, path):
    X, y = blobs
    for seed in range(5):
        torch.manual_seed(seed)
        net = classifier(nn.Linear(5, 3), classes=[2, 0, 1]).fit(X, y)
        assert net.score(X, y) > 0.9
    net.save(path)
    assert classifier(nn.Linear(5, 3), classes=[2, 0, 1]).load(path).score(X, y) > 0.9
    classifier(stack()).partial_fit(X, y, classes=[2, 0, 1])
