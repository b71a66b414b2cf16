"""State that changes while fits wait for a pack or train in one, against scikit-learn's search."""

import argparse
import datetime
import functools
import logging

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import model_selection as plain
from torch import nn
from torch.nn import functional as F

from netwrap.callbacks import LRScheduler
from netwrap.model_selection import GridSearchCV
from tests.packs.test_packs import (
    UNEQUAL,
    X,
    Y,
    assert_one_pack,
    classifier,
    compare,
    packs_of_two,  # noqa: F401
    pytestmark,  # noqa: F401
)

args = argparse.Namespace(gain=1.0)
GAINS = torch.ones(1)
FRAME = pd.DataFrame(X)


class Reading(nn.Linear):
    def __init__(self, read):
        super().__init__(6, 3)
        self.read = read

    def forward(self, x):
        return super().forward(x * self.read())


class ReadingArgs(nn.Linear):
    def forward(self, x):
        return super().forward(x * args.gain)


def factory(gain):
    args.gain = gain
    return ReadingArgs(6, 3)


def configure(**settings):
    vars(args).update(settings)


def with_a_helper(gain):
    configure(gain=gain)
    return ReadingArgs(6, 3)


def filling_a_tensor(gain):
    GAINS.fill_(gain)
    return Reading(lambda: GAINS)


class ClassAttribute(nn.Linear):
    gain = 1.0

    def __init__(self, gain):
        super().__init__(6, 3)
        type(self).gain = gain

    def forward(self, x):
        return super().forward(x * self.gain)


def closure():
    shared = 1.0

    def build(gain):
        nonlocal shared
        shared = gain
        return Reading(lambda: shared)

    return build


def setting(config, gain):
    config.gain = gain
    return ReadingArgs(6, 3)


@pytest.mark.parametrize(
    "module",
    [factory, with_a_helper, filling_a_tensor, ClassAttribute, closure()]
    + [functools.partial(setting, args)],
)
def test_a_constructor_that_sets_a_shared_config(module):
    args.gain = 1.0  # so the first candidate changes nothing
    search = compare(classifier(module, max_epochs=1), {"module__gain": [1.0, 0.1]}, cv=UNEQUAL[:2])
    assert all("what other fits can read" in fit["why"] for fit in search.plan_)


def test_a_shared_config_also_holds_while_a_fit_is_scored():
    compare(classifier(factory), {"max_epochs": [1, 2], "module__gain": [3.0, 0.1]}, cv=UNEQUAL[:2])


@pytest.mark.slow
def test_a_shared_config_in_workers():
    net, grid = classifier(factory), {"module__gain": [3.0, 0.1]}
    options = {"cv": 4, "scoring": "neg_log_loss"}
    ours = GridSearchCV(net, grid, n_jobs=2, **options).fit(X, Y).cv_results_
    theirs = plain.GridSearchCV(net, grid, **options).fit(X, Y).cv_results_
    np.testing.assert_allclose(ours["mean_test_score"], theirs["mean_test_score"])


class Ordinary(nn.Module):
    """It reads globals, logs, and fills objects of its own from inner functions."""

    def __init__(self, dropout):
        super().__init__()
        logging.getLogger(__name__).info("building")
        self.layers = nn.ModuleList()

        def add(*layers):
            self.layers.extend(layers)

        add(nn.Linear(FRAME.shape[1], 8), nn.Dropout(dropout * args.gain))
        add(*[nn.Linear(self.layers[0].out_features, width) for width in [len(np.unique(Y))]])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


@pytest.mark.parametrize("module", [Ordinary, lambda dropout: Ordinary(dropout)])
def test_a_constructor_that_only_reads_keeps_its_pack(module):
    args.gain = 1.0
    assert_one_pack(compare(classifier(module, max_epochs=1), {"module__dropout": [0.1, 0.3]}))


class Changing(nn.Module):
    """From the epoch `start` on, `train` calls `change`. Validation makes torch call `train`."""

    def __init__(self, change, start=5):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 3)
        self.change, self.start, self.gain, self.gains = change, start, 1.0, [1.0]
        self.register_buffer("mask", torch.ones(6))
        self.register_buffer("epoch", torch.zeros(()))

    def train(self, mode=True):
        super().train(mode)
        if mode and self.epoch.add_(1) >= self.start:
            self.change(self)
        return self

    def forward(self, x):
        hidden = self.norm(self.first(x)) * self.mask * self.gain * self.gains[0]
        return self.last(F.dropout(hidden, 0.2, self.training))


def half(module):
    return (torch.arange(6) % 2).to(module.mask)


CHANGES = {
    "a buffer": lambda m: setattr(m, "mask", half(m)),
    "a buffer's data": lambda m: setattr(m.mask, "data", half(m)),
    "a weight's data": lambda m: setattr(m.last.weight, "data", m.last.weight.data / 2),
    "a number": lambda m: setattr(m, "gain", 0.5),
    "an item": lambda m: m.gains.__setitem__(0, 0.5),
    "a layer": lambda m: setattr(m, "norm", nn.Identity()),
    "a mode": lambda m: m.norm.eval(),
    "requires_grad": lambda m: m.first.requires_grad_(False),
    "a hook": lambda m: m.first.register_forward_hook(lambda *call: call[2] / 2),
}


@pytest.mark.parametrize("starts", [[5], [99, 5]], ids=["in all members", "in the later ones"])
@pytest.mark.parametrize("change", CHANGES)
def test_train_changes_the_module_in_a_later_epoch(change, starts):
    net = classifier(Changing, module__change=CHANGES[change], valid_split=0.2, max_epochs=6)
    compare(net.set_params(batch_size=None), {"module__start": starts}, cv=UNEQUAL[:2])


@pytest.mark.parametrize("change", [lambda m: m.mask.copy_(half(m)), lambda m: m.mask.uniform_()])
def test_a_change_in_place_keeps_the_pack(change):
    net = classifier(Changing, module__change=change, module__start=2, valid_split=0.2)
    assert_one_pack(compare(net, {}))


def anneal(epoch):
    args.gain = 1.0 if epoch < 2 else 3.0
    return 1.0


def test_a_schedule_changes_a_global_that_the_module_reads():
    schedule = LRScheduler("LambdaLR", lr_lambda=anneal)
    net = classifier(ReadingArgs(6, 3), callbacks=[schedule], max_epochs=4)
    assert "changes during the fit" in compare(net, {}).plan_[0]["why"]


class Catching(nn.Linear):
    def forward(self, x):
        try:
            scale = torch.linalg.cholesky(1 + x[:1, :1].square()) ** 0.01
        except Exception:
            scale = 1.0
        return super().forward(x * scale)


class Accumulating(nn.Linear):
    def forward(self, x):
        GAINS.mul_(0.999)
        return super().forward(x * GAINS)


class Dated(nn.Linear):
    def forward(self, x):
        return super().forward(x * (datetime.datetime.now().year > 0))


@pytest.mark.parametrize(
    ("module", "why"), [(Catching, "cholesky"), (Accumulating, "changes"), (Dated, "now()")]
)
def test_a_course_that_a_pack_cannot_follow(module, why):
    search = GridSearchCV(classifier(module, precision="32"), {}, cv=UNEQUAL).fit(X, Y)
    assert all(fit["how"] == "one by one" and why in fit["why"] for fit in search.plan_)


class Calibrating(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.register_buffer("mean", torch.zeros(6))

    def forward(self, x):
        if not self.training:
            self.mean = x.mean(0)
        return super().forward(x - self.mean)


def test_validation_replaces_a_buffer():
    compare(classifier(Calibrating, valid_split=0.3), {})
