import functools

import numpy as np
import pytest
import torch
from sklearn.model_selection import cross_val_score
from torch import nn

from netwrap import Infer
from tests.support import classifier, stack

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def test_sizes_come_from_the_data(blobs):
    def factory(n_inputs, n_classes):
        return nn.Linear(n_inputs, n_classes)

    for net in (
        classifier(nn.Linear),
        classifier(functools.partial(nn.Linear, bias=False)),
        classifier(nn.LazyLinear),
        classifier(
            factory, module__n_inputs=Infer.IN_FEATURES, module__n_classes=Infer.OUT_FEATURES
        ),
    ):
        assert net.fit(*blobs).module_.weight.shape == (3, 5)
    lazy = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(3))
    assert cross_val_score(classifier(lazy), *blobs, cv=2, error_score="raise").min() > 0.95
    assert (
        classifier(nn.Linear, module__out_features=1)
        .fit(blobs[0], blobs[1] > 0)
        .module_.out_features
        == 1
    )


def test_initialize_wraps_a_trained_module(blobs):
    trained = classifier(stack(nn.Softmax(1))).fit(*blobs)
    expected = trained.predict_proba(blobs[0])
    for net in (
        classifier(trained.module_).initialize(*blobs),
        classifier(trained.module_, classes=[0, 1, 2]).initialize(),
    ):
        np.testing.assert_array_equal(net.predict_proba(blobs[0]), expected)
        assert net.n_iter_ == 0


def test_a_compiled_module_is_unwrapped(blobs):
    with pytest.warns(UserWarning, match="compile=True"):
        net = classifier(torch.compile(stack(), backend="eager")).fit(*blobs)
    assert type(net.module_) is nn.Sequential
