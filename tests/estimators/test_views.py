"""Fitted attributes are views of one model."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.exceptions import NotFittedError
from torch import nn

from netwrap import Component, History, NeuralNetClassifier
from netwrap.callbacks import Callback
from tests.support import classifier, stack, weights

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def test_an_unfitted_net_has_none_of_them():
    for name in ("module_", "criterion_", "optimizer_", "history_", "callbacks_", "n_features_in_"):
        assert not hasattr(classifier(), name)
    with pytest.raises(NotFittedError):
        classifier().module_  # noqa: B018


def test_an_assigned_module_is_the_model_everywhere(blobs, tmp_path):
    good, net = classifier().fit(*blobs), classifier(lr=0.0, max_epochs=1).fit(*blobs)
    net.module_ = copy.deepcopy(good.module_)
    net.save(tmp_path / "net.pt")
    for same in (net, classifier().load(tmp_path / "net.pt"), pickle.loads(pickle.dumps(net))):
        np.testing.assert_array_equal(same.predict_proba(blobs[0]), good.predict_proba(blobs[0]))
        assert same.evaluate(*blobs) == good.evaluate(*blobs)


def test_an_assigned_criterion_is_the_loss_everywhere(blobs):
    net = classifier(max_epochs=1).fit(*blobs)
    net.criterion_ = nn.CrossEntropyLoss(label_smoothing=0.5)
    expected = net.criterion_(net.forward(blobs[0]), torch.tensor(blobs[1]))
    assert net.evaluate(*blobs)["loss"] == pytest.approx(expected.item())


def test_a_copy_can_take_another_module_without_changing_the_original(blobs):
    net = classifier(stack()).fit(*blobs)
    before, twin = net.predict_proba(blobs[0]), copy.copy(net)
    twin.module_ = stack()
    np.testing.assert_array_equal(net.predict_proba(blobs[0]), before)
    assert not np.allclose(twin.predict_proba(blobs[0]), before)


def test_history_and_features_can_be_set(blobs):
    net = classifier().fit(pd.DataFrame(blobs[0], columns=list("abcde")), blobs[1])
    net.history_ = net.history_[:2]
    del net.feature_names_in_
    assert isinstance(net.history_, History) and not hasattr(net, "feature_names_in_")
    assert net.partial_fit(*blobs).n_iter_ == 3


def test_a_subclass_gets_views_of_its_own_components(blobs):
    class Two(NeuralNetClassifier):
        components = {"aux": Component("aux_optimizer")}

        def __init__(self, aux=None, **kwargs):
            super().__init__(**kwargs)
            self.aux = aux

    assert Two(max_epochs=1).fit(*blobs).aux_ is None
    net = Two(stack(), max_epochs=1).fit(*blobs)
    assert net.aux_optimizer_.param_groups[0]["params"] == list(net.aux_.parameters())


def test_a_fit_that_fails_before_its_first_step_leaves_the_earlier_model(blobs):
    class Refuse(Callback):
        def on_epoch_begin(self, ctx):
            raise OSError("no")

    net = classifier().fit(*blobs)
    module, before = net.module_, weights(net.module_)
    with pytest.raises(OSError):
        net.set_params(callbacks=[Refuse()]).fit(blobs[0][:, :3], blobs[1])
    assert net.module_ is module and net.n_features_in_ == 5 and net.n_iter_ == 8
    np.testing.assert_array_equal(weights(module), before)
