"""Which fits share a pack. What someone forgets to declare must be slow, and not wrong."""

import numpy as np
import pytest
import torch
from torch import nn

from netwrap import NeuralNetClassifier, NeuralNetRegressor
from netwrap._model.parameters import PARAMETERS
from netwrap._packs import eligibility
from netwrap._packs.fits import Fit
from netwrap._packs.scheduling import fit_many
from netwrap._tasks.classification import Classification
from tests.packs.test_packs import X, Y, classifier
from tests.packs.test_scheduling import check, seeds

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def pack_numbers(fits):
    """Number the packs in the order of their first fits."""
    assert {fit.how for fit in fits} == {"packed"}, [fit.why for fit in fits]
    packs = list(dict.fromkeys(fit.pack for fit in fits))
    return [packs.index(fit.pack) for fit in fits]


class TemperedTask(Classification):
    def __init__(self, output, temperature):
        super().__init__(output)
        self.temperature = temperature

    def loss(self, loss, output, batch):
        return super().loss(loss, output / self.temperature, batch)


class TemperedClassifier(NeuralNetClassifier):
    def __init__(self, module=None, *, temperature=1.0, **params):
        super().__init__(module, **params)
        self.temperature = temperature

    def _new_task(self, params):
        return TemperedTask(params["output"], self.temperature)


def test_a_new_attribute_of_a_task_must_be_equal_within_a_pack():
    # The audit looks only at the first and the last member, so it would miss the others.
    temperatures = [1.0, 2.0, 1.0, 2.0, 2.0, 1.0]
    nets = [
        classifier(estimator=TemperedClassifier, temperature=temperature, random_state=seed)
        for seed, temperature in enumerate(temperatures)
    ]
    assert pack_numbers(check(nets)) == [0, 1, 0, 1, 1, 0]


def test_labels_and_class_weights_may_differ_within_a_pack():
    nets = [
        classifier(class_weight="balanced"),
        classifier(class_weight={"a": 1, "b": 2, "c": 3}),
        classifier(class_weight="balanced", classes=[7, 5, 6]),
    ]
    labels = [Y, np.array(["a", "b", "c"])[Y], Y + 5]
    assert pack_numbers(check(nets, [{"X": X, "y": y} for y in labels])) == [0, 0, 0]


def test_the_scale_of_targets_may_differ_within_a_pack():
    targets = [X[:, 0], 1000 * X[:, 0], 50 * X[:, 1] + 4000]
    nets = [classifier(estimator=NeuralNetRegressor, scale_target=x) for x in (False, True, "auto")]
    fits = [Fit(net, {"X": X, "y": y}) for net, y in zip(nets, targets, strict=True)]
    assert pack_numbers(list(fit_many(fits))) == [0, 0, 0]
    for fit, net, y in zip(fits, nets, targets, strict=True):
        np.testing.assert_allclose(fit.net.predict(X), net.fit(X, y).predict(X), rtol=1e-6)


def tagger():
    return nn.Sequential(nn.Linear(6, 12), nn.Unflatten(1, (4, 3)))


def test_class_weights_for_labels_per_token_must_be_equal_within_a_pack():
    data = {"X": X, "y": (Y[:, None] + np.arange(4)) % 3}
    even = {0: 1, 1: 1, 2: 1}
    uneven = {0: 5, 1: 1, 2: 1}
    nets = [
        classifier(tagger, class_weight=class_weight, random_state=seed)
        for seed, class_weight in enumerate([even, uneven, even, uneven, uneven, even])
    ]
    assert pack_numbers(check(nets, [data] * 6)) == [0, 1, 0, 1, 1, 0]


@pytest.mark.parametrize(
    ("name", "value", "why"),
    [("clip_grad_norm", 0.5, "clip_grad_norm is set"), ("shuffle", False, "shuffle=False")],
)
def test_a_parameter_without_a_row_keeps_a_fit_out_of_packs(monkeypatch, name, value, why):
    assert pack_numbers(check(seeds(3, **{name: value}))) == [0, 0, 0]
    monkeypatch.delitem(PARAMETERS, name)
    assert pack_numbers(check(seeds(3))) == [0, 0, 0]  # its default is no obstacle
    fits = check(seeds(3, **{name: value}))
    assert {(fit.how, fit.why) for fit in fits} == {("one by one", why)}


@pytest.mark.parametrize(("n_threads", "packs"), [(1, [0, 0, 0, 1, 1, 1]), (2, [0] * 6)])
def test_a_pack_holds_more_members_for_each_thread(monkeypatch, n_threads, packs):
    monkeypatch.setattr(eligibility, "step_bytes", lambda trainer: eligibility._CACHE_BYTES // 3)
    monkeypatch.setattr(torch, "get_num_threads", lambda: n_threads)
    assert pack_numbers(check(seeds(6))) == packs
