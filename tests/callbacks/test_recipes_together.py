"""Mixup, PseudoLabel and SignalAnnealing: what they share, and all three in one fit."""

import copy
import pickle

import numpy as np
import pytest
import torch
from sklearn.base import clone
from torch.nn import functional as F

from netwrap import NeuralNetClassifier, NeuralNetRegressor
from netwrap.callbacks import Callback, Checkpoint, Mixup, PseudoLabel, SignalAnnealing
from tests.callbacks.recipes import assert_same, descend, linear, seen, sgd

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (Mixup(0), "alpha"),
        (Mixup("high"), "alpha"),
        (Mixup(p=1.5), "p must"),
        (Mixup(fields=["x"]), "leave fields unset"),
        (SignalAnnealing("cosine"), "schedule"),
        (SignalAnnealing(total_epochs=0), "total_epochs"),
        (PseudoLabel(np.zeros((2, 5)), 95), "threshold"),
        (PseudoLabel(np.zeros((2, 5)), start_epoch=0), "start_epoch"),
    ],
)
def test_bad_parameters_are_named(blobs, callback, message):
    with pytest.raises(ValueError, match=message):
        sgd(linear(), callback).fit(*blobs)


@pytest.mark.parametrize("callback", [SignalAnnealing(), PseudoLabel(np.zeros((2, 5)))])
def test_recipes_for_classes_refuse_other_targets(blobs, callback):
    X, y = blobs
    for kind in (NeuralNetRegressor, NeuralNetClassifier):
        with pytest.raises(ValueError, match="one label per row"):
            sgd(linear(), callback, kind=kind).fit(X, np.eye(3)[y])


def test_all_three_match_a_plain_step():
    X, y, w = torch.eye(12), torch.arange(6) % 3, torch.tensor([1.0, 2, 3, 4, 5, 3])
    module = linear(12)
    module.weight.data *= 6
    recipes = [PseudoLabel(X[6:], 0.0, start_epoch=1), Mixup(4.0), SignalAnnealing(total_epochs=5)]
    net = sgd(module, *recipes, shuffle=False).fit(X[:6], y, w)
    mixed = seen(net)[0].X
    targets = mixed @ torch.eye(3)[torch.cat([y, module(X[6:]).argmax(1)])]
    output = module(mixed)
    keep = (output.softmax(1) * targets).sum(1) <= 1 / 3 + 0.2 * 2 / 3
    assert 0 < keep.sum() < 12
    weight = torch.cat([w, torch.full((6,), 3.0)]) * keep
    losses = F.cross_entropy(output, targets, reduction="none")
    descend(module, (losses * weight).sum() / weight.sum())
    assert_same(net, module)


def recipe_net(X, names, *more, total_epochs=None, **params):
    recipes = {
        "m": Mixup(0.5, p=0.8),
        "p": PseudoLabel(X[60:], 0.5),
        "a": SignalAnnealing("log", total_epochs=total_epochs),
    }
    params = dict(module__hidden=(8,), module__dropout=0.2, lr=0.05, batch_size=16) | params
    callbacks = [*(recipes[name] for name in names), *more]
    return NeuralNetClassifier(callbacks=callbacks, valid_split=0.2, random_state=0, **params)


def without_durations(net):
    return [{k: v for k, v in row.items() if k != "dur"} for row in net.history_]


@pytest.mark.parametrize("names", ["m", "p", "a", "mpa"])
def test_a_split_run_equals_an_unbroken_one(blobs, names, tmp_path):
    X, data = blobs[0], (blobs[0][:60], blobs[1][:60], np.linspace(1, 2, 60))
    whole = recipe_net(X, names, max_epochs=4).fit(*data)
    assert "p" not in names or whole.history_[2, "pseudo_count"] > 0
    half = recipe_net(X, names, total_epochs=4, max_epochs=2, warm_start=True).fit(*data)
    half.save(tmp_path / "half.pt")
    loaded = clone(half).load(tmp_path / "half.pt")
    for net in (loaded, pickle.loads(pickle.dumps(half)), copy.deepcopy(half), half):
        net.fit(*data)
        assert_same(net, whole.module_, rtol=0, atol=0)
        assert without_durations(net) == without_durations(whole)


class CrashOnce(Callback):
    armed = False

    def on_batch_end(self, ctx, batch, output):
        if CrashOnce.armed and ctx.epoch == 4:
            CrashOnce.armed = False
            raise KeyboardInterrupt


def test_all_three_resume_from_a_checkpoint(blobs, tmp_path):
    X, data = blobs[0], (blobs[0][:60], blobs[1][:60], np.linspace(1, 2, 60))
    whole = recipe_net(X, "mpa", max_epochs=5).fit(*data)
    net = recipe_net(X, "mpa", Checkpoint(tmp_path, resume=True), CrashOnce(), max_epochs=5)
    CrashOnce.armed = True
    with pytest.raises(KeyboardInterrupt):
        net.fit(*data)
    resumed = clone(net).fit(*data)
    assert resumed.history_[:3] == net.history_  # the durations too: they were not run again
    assert_same(resumed, whole.module_, rtol=0, atol=0)
    assert without_durations(resumed) == without_durations(whole)


@pytest.mark.parametrize(
    "params",
    [
        {"precision": "64", "accumulate_batches": 2},
        {"precision": "bf16-mixed", "class_weight": "balanced"},
        pytest.param({"device": "cuda"}, marks=pytest.mark.cuda),
        pytest.param({"compile": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_all_three_learn_under_other_settings(blobs, params):
    X, y = blobs
    net = recipe_net(X, "mpa", max_epochs=10, **params)
    net.callbacks[1].start_epoch = 7  # labels from an untrained net can lose a class for good
    net.fit(X[:60], y[:60])
    assert net.history_[-1, "pseudo_count"] > 150
    assert net.score(X, y) > 0.95
