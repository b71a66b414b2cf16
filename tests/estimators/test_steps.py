import numpy as np
import pytest
from sklearn.base import clone
from torch import nn
from torch.nn import functional as F

from netwrap import Component, NeuralNetClassifier
from tests.support import classifier, weights

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


class Student(NeuralNetClassifier):
    components = {"teacher": Component(optimizer=None)}

    def __init__(self, teacher=None, **kwargs):
        super().__init__(**kwargs)
        self.teacher = teacher

    def get_loss(self, y_pred, batch):
        imitation = F.mse_loss(y_pred, self.teacher_(batch.X))
        return {"loss": imitation, "hard": super().get_loss(y_pred, batch)}


def test_a_subclass_with_a_declared_component(blobs):
    X, y = blobs
    teacher = classifier(module__dropout=0.1).fit(X, y).module_
    net = clone(Student(teacher, lr=0.03, max_epochs=15, valid_split=0.1, module__hidden=(8,)))
    net.fit(X, np.roll(y, 1))
    assert net.score(X, y) > 0.95 and net.module_[0].out_features == 8
    assert (weights(net.teacher_) == weights(teacher)).all() and not net.teacher_.training
    assert {"train_hard", "valid_hard"} <= net.history_[-1].keys()
    built = Student(nn.Linear, teacher__bias=False, max_epochs=1).fit(X, y).teacher_
    assert built.weight.shape == (3, 5) and built.bias is None


def test_an_overridden_epoch_keeps_accumulation(blobs):
    class OwnEpoch(NeuralNetClassifier):
        def train_epoch(self, batches):
            return {"loss": max(self.train_step(batch)["loss"] for batch in batches)}

    params = classifier(accumulate_batches=2, batch_size=64).get_params()
    own, stock = (kind(**params).fit(*blobs) for kind in (OwnEpoch, NeuralNetClassifier))
    assert (weights(own.module_) == weights(stock.module_)).all()
    assert own.history_[0, "train_loss"] > stock.history_[0, "train_loss"]
