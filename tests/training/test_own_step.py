import numpy as np
import pytest
from torch.nn import functional as F

from netwrap import NeuralNetClassifier
from netwrap.callbacks import EarlyStopping, LRScheduler, PhaseTimer, WeightAveraging
from tests.checks.support import QUIET, refused
from tests.support import stack, weights

pytestmark = QUIET
QUICK = {"lr": 0.03, "max_epochs": 3, "random_state": 0}


class ByHand(NeuralNetClassifier):
    def train_step(self, batch):
        self.optimizer_.zero_grad()
        loss = F.cross_entropy(self.module_(batch.X), batch.y)
        loss.backward()
        self.optimizer_.step()
        return {"loss": loss.detach()}


class ByHandEpoch(NeuralNetClassifier):
    def train_epoch(self, batches):
        return {"loss": np.mean([ByHand.train_step(self, x)["loss"].item() for x in batches])}


class Through(NeuralNetClassifier):
    def train_step(self, batch):
        return self.optimize(self.compute_loss, batch)


@pytest.mark.parametrize(
    ("params", "dropped"),
    [
        ({"clip_grad_norm": 0.1}, "clip_grad_norm"),
        ({"accumulate_batches": 2}, "accumulate_batches"),
        ({"precision": "bf16-mixed"}, "mixed precision"),
        ({"callbacks": [WeightAveraging()]}, "WeightAveraging"),
        ({"callbacks": [LRScheduler("StepLR", step_size=2, step_every="step")]}, "LRScheduler"),
    ],
)
def test_settings_that_a_step_by_hand_would_drop(params, dropped, blobs):
    for kind in (ByHand, ByHandEpoch):
        with refused("own_step", f"so {dropped} would have no effect"):
            kind(stack(), **params, **QUICK).fit(*blobs)
    stock = NeuralNetClassifier(stack(), **params, **QUICK).fit(*blobs)
    remedy = Through(stack(), **params, **QUICK).fit(*blobs)
    np.testing.assert_allclose(weights(remedy.module_), weights(stock.module_), atol=1e-6)


def test_weights_that_it_never_reads(blobs):
    with refused("own_step", "the rows' weights"):
        ByHand(stack(), class_weight={0: 5}, **QUICK).fit(*blobs)


def test_a_step_by_hand_that_drops_nothing_equals_the_stock_one(blobs):
    callbacks = [
        LRScheduler("StepLR", step_size=2),
        WeightAveraging("swa"),
        EarlyStopping(),
        PhaseTimer(),
    ]
    nets = (kind(stack(), callbacks=callbacks, **QUICK) for kind in (ByHand, NeuralNetClassifier))
    np.testing.assert_allclose(*(weights(net.fit(*blobs).module_) for net in nets), atol=1e-5)
