"""A packed search's scores against scikit-learn's."""

import functools

import numpy as np
import pytest
import torch
from sklearn import model_selection as sklearn_selection
from sklearn.base import clone

from netwrap import NeuralNetClassifier
from netwrap.model_selection import cross_val_score
from tests.support import classifier

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def clamping(parameters, lr):
    parameters = list(parameters)
    optimizer = torch.optim.SGD(parameters, lr)
    optimizer.register_step_post_hook(lambda *_: [p.data.clamp_(-0.2, 0.2) for p in parameters])
    return optimizer


class Wrapped(NeuralNetClassifier):
    @functools.wraps(NeuralNetClassifier.get_loss)
    def get_loss(self, y_pred, batch):
        return super().get_loss(y_pred, batch) + y_pred.square().mean()


@pytest.mark.parametrize(
    "net",
    [
        classifier(),
        classifier(optimizer=clamping),
        classifier(optimizer=lambda parameters, lr: torch.optim.SGD(list(parameters)[-2:], lr)),
        Wrapped(**classifier().get_params()),
    ],
    ids=["plain", "step hook", "some parameters", "wraps"],
)
def test_packed_scores_are_scikit_learns(net, blobs):
    ours, theirs = (
        function(clone(net), *blobs, cv=3, scoring="neg_log_loss")
        for function in (cross_val_score, sklearn_selection.cross_val_score)
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-3)
