"""Users' callbacks, against scikit-learn's own search."""

import copy
import logging
import random

import numpy as np
import pytest
import torch
from sklearn import model_selection as plain
from sklearn.metrics import accuracy_score
from torch import nn

from netwrap._packs.member import Member
from netwrap.callbacks import Callback, EarlyStopping
from netwrap.model_selection import cross_validate
from tests.packs.test_packs import (
    UNEQUAL,
    Residual,
    X,
    Y,
    classifier,
    compare,
    packs_of_two,  # noqa: F401
    pytestmark,  # noqa: F401
)
from tests.packs.test_vmap import assert_one_by_one

LOG = []
SETTINGS = {"limit": 0.3}


class Doing(Callback):
    """Calls `action` from one hook, from the epoch `start` on."""

    def __init__(self, action, hook="on_epoch_end", start=2):
        self.action, self.hook, self.start = action, hook, start

    def act(self, ctx, hook):
        if hook == self.hook and ctx.epoch >= self.start:
            self.action(ctx, ctx.modules["module"], ctx.optimizers["optimizer"])

    def on_train_begin(self, ctx):
        self.act(ctx, "on_train_begin")

    def on_epoch_begin(self, ctx):
        self.act(ctx, "on_epoch_begin")

    def on_epoch_end(self, ctx):
        self.act(ctx, "on_epoch_end")

    def on_train_end(self, ctx):
        self.act(ctx, "on_train_end")


def with_callback(callback, **params):
    return classifier(Residual, module__dropout=0.2, max_epochs=4, callbacks=[callback], **params)


def assert_packed_after_the_first(search):
    first, *others = search.plan_
    assert first["how"] == "one by one" and "first fit" in first["why"], first
    assert {(fit["how"], fit["pack"]) for fit in others} == {("packed", 0)}, others[0]


@pytest.fixture
def setups(monkeypatch):
    set_up, members = Member.__init__, []
    monkeypatch.setattr(Member, "__init__", lambda *args: members.append(set_up(*args)))
    return members


def halve_lr(ctx, module, optimizer):
    optimizer.param_groups[0]["lr"] /= 2


def score(ctx, module, optimizer):
    ctx.history.record("accuracy", accuracy_score(Y, ctx.predict_proba(X).argmax(1)))


HARMLESS = {
    "lr": halve_lr,
    "weights": lambda ctx, m, _: m.last.weight.data.clamp_(-SETTINGS["limit"], SETTINGS["limit"]),
    "buffers": lambda ctx, m, _: m.norm.reset_running_stats(),
    "optimizer state": lambda ctx, m, optimizer: optimizer.state[m.last.bias]["exp_avg"].zero_(),
    "stopping": lambda ctx, *_: ctx.history[-1, "train_loss"] < 0.5 and ctx.stop(),
    "scores": score,
    "silent logger": lambda ctx, *_: logging.getLogger(__name__).debug("epoch"),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_callback_that_keeps_to_its_fit_packs(name):
    search = compare(with_callback(Doing(HARMLESS[name])), {"lr": [0.01, 0.05]})
    assert_packed_after_the_first(search)


class KeepingTheBest(Callback):
    def on_train_begin(self, ctx):
        self.losses = []

    def on_valid_end(self, ctx, scores):
        self.losses.append(scores["valid_loss"])
        if scores["valid_loss"] == min(self.losses):
            self.best = copy.deepcopy(ctx.modules["module"].state_dict())

    def on_train_end(self, ctx):
        ctx.modules["module"].load_state_dict(self.best)


class Patient(EarlyStopping):
    def on_epoch_begin(self, ctx):
        self.begun = ctx.epoch


@pytest.mark.parametrize("callback", [KeepingTheBest(), Patient(patience=1)])
def test_a_callback_with_state_of_its_own_packs(callback):
    assert_packed_after_the_first(compare(with_callback(callback), {"lr": [0.01, 0.3]}))


def test_a_callback_may_read_the_number_of_epochs():
    callback = Doing(lambda ctx, *parts: ctx.epoch == ctx.last_epoch - 1 and halve_lr(ctx, *parts))
    assert_packed_after_the_first(compare(with_callback(callback), {"max_epochs": [3, 4]}))


def halve_weights(ctx, module, optimizer):
    module.last.weight.data = module.last.weight.data / 2


def reload_optimizer(ctx, module, optimizer):
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


def scale_rows(ctx, module, optimizer):
    ctx.arguments["X"][:] *= 0.9


def draw(ctx, module, optimizer):
    module.last.bias.data += torch.randn(3) + np.random.rand() + random.random()


EFFECTS = {
    "an attribute": (Doing(lambda ctx, m, _: setattr(m, "dropout", 0.5)), "the module"),
    "a weight's data": (Doing(halve_weights), "the module"),
    "freezing": (Doing(lambda ctx, m, _: m.first.requires_grad_(False)), "the module"),
    "a layer": (Doing(lambda ctx, m, _: setattr(m, "norm", nn.Identity())), "the module"),
    "a hook": (Doing(lambda c, m, _: m.last.bias.register_hook(torch.neg)), "the module"),
    "the criterion": (
        Doing(lambda ctx, *_: setattr(ctx.modules["criterion"], "label_smoothing", 0.3)),
        "the criterion",
    ),
    "resetting the optimizer": (Doing(lambda ctx, m, opt: opt.state.clear()), "the optimizer"),
    "reloading the optimizer": (Doing(reload_optimizer), "the optimizer"),
    "stopping as an epoch begins": (Doing(lambda ctx, *_: ctx.stop(), "on_epoch_begin"), "stops"),
    "the rows": (Doing(scale_rows), "ctx.arguments"),
    "draws": (Doing(draw), "random"),
    "Python's draws": (Doing(lambda *_: random.gauss()), "random"),
    "draws at the start": (Doing(draw, "on_train_begin", 0), "random"),
    "draws at the end": (Doing(draw, "on_train_end"), "random"),
    "printing": (Doing(lambda ctx, *_: print(ctx.epoch)), "print()"),
}


@pytest.mark.parametrize("name", EFFECTS)
def test_other_callbacks_run_one_by_one_without_a_second_setup(name, setups):
    callback, why = EFFECTS[name]
    assert_one_by_one(compare(with_callback(callback), {}, atol=0), why)
    assert len(setups) == 3


@pytest.mark.parametrize(
    "name", ["an attribute", "a weight's data", "the criterion", "resetting the optimizer", "draws"]
)
def test_an_effect_that_the_first_fit_does_not_have_ends_the_pack(name):
    callback, why = EFFECTS[name]
    search = compare(with_callback(callback), {"callbacks__Doing__start": [99, 3, 98]}, atol=0)
    assert all(fit["how"] == "one by one" and why in fit["why"] for fit in search.plan_[1:])


def test_a_callback_that_chooses_modes_for_some_epochs():
    callback = Doing(lambda ctx, module, _: module.norm.eval(), "on_epoch_begin", 3)
    search = compare(with_callback(callback), {}, atol=0)
    assert "eval mode" in search.plan_[-1]["why"]


class Counting(Callback):
    count = 0

    def on_train_end(self, ctx):
        type(self).count += 1
        LOG[:] = [*LOG, Counting.count]


class Calling(Callback):
    def __init__(self, function):
        self.function = function

    def on_epoch_end(self, ctx):
        self.function(ctx.history[-1, "train_loss"])


def appending_to(log):
    return Doing(lambda ctx, *_: log.append(ctx.history[-1, "train_loss"]))


@pytest.mark.parametrize(
    "callback",
    [
        Doing(lambda ctx, *_: LOG.append(ctx.epoch)),
        Counting(),
        Calling(LOG.append),
        appending_to(LOG),
    ],
)
def test_changes_of_shared_state_come_once_and_in_scikit_learns_order(callback):
    def log_of(function):
        LOG.clear()
        Counting.count = 0
        function(with_callback(callback), X, Y, cv=UNEQUAL)
        return list(LOG)

    assert log_of(cross_validate) == log_of(plain.cross_validate) != []


class ThroughAFile(Callback):
    def __init__(self, path):
        self.path = path

    def on_epoch_end(self, ctx):
        if ctx.epoch == 2:
            torch.save(ctx.modules["module"].state_dict(), self.path)

    def on_train_end(self, ctx):
        ctx.modules["module"].load_state_dict(torch.load(self.path))


def test_fits_that_share_a_file_do_not_overlap(tmp_path):
    search = compare(with_callback(ThroughAFile(str(tmp_path / "best.pt"))), {}, atol=0)
    assert_one_by_one(search, "torch.serialization")


def test_a_package_that_may_keep_state_is_an_effect():
    packaging = pytest.importorskip("packaging.version")
    search = compare(with_callback(Doing(lambda *_: packaging.parse("1"))), {}, atol=0)
    assert_one_by_one(search, "uses packaging")


def test_a_callback_that_holds_a_file_runs_one_by_one(tmp_path):
    with open(tmp_path / "log", "w") as file:
        search = compare(with_callback(Doing(halve_lr, file)), {}, atol=0)
    assert_one_by_one(search, "shares a TextIOWrapper")
