import functools

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.model_selection import cross_val_score
from torch import nn

from tests.support import Spy, classifier, stack, weights

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def test_nothing_the_user_passed_is_changed():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(100, 30)), rng.integers(2, size=100)
    module, spy = stack(in_features=30, out_features=2), Spy()
    before = weights(module)
    net = classifier(module, callbacks=[spy], max_epochs=60).fit(X, y)
    assert net.score(X, y) > 0.95 and cross_val_score(net, X, y).mean() < 0.65
    assert (weights(module) == before).all() and module.training and not spy.batches


def test_a_module_that_a_factory_or_a_class_reaches_for_is_not_changed(blobs):
    backbone = stack()

    class Headed(nn.Sequential):
        def __init__(self):
            super().__init__(backbone, nn.Linear(3, 3))

    before = weights(backbone)
    for module in (
        lambda: nn.Sequential(backbone),
        functools.partial(nn.Sequential, backbone),
        Headed,
    ):
        assert classifier(module).fit(*blobs).score(*blobs) > 0.95
        assert (weights(backbone) == before).all()


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_instances_that_deepcopy_gets_wrong(blobs):
    class Closing(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.head = stack(), nn.Linear(3, 3)
            self.body = lambda X: self.layers(X)

        def forward(self, X):
            return self.head(self.body(X))

    for module in (Closing(), torch.jit.script(stack()), nn.utils.weight_norm(nn.Linear(5, 3))):
        net = clone(classifier(module)).fit(*blobs)
        pairs = zip(net.module_.parameters(), module.parameters(), strict=True)
        assert all(old.grad is None and not torch.equal(new, old) for new, old in pairs)
