"""An overridden `get_loss` or `compute_loss`, against scikit-learn's own search."""

import numpy as np
import pytest
import torch
from sklearn import model_selection as plain
from torch.nn import functional as F

from netwrap import NeuralNet, NeuralNetClassifier, NeuralNetRegressor
from netwrap._packs.member import Member
from netwrap.model_selection import cross_validate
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
from tests.packs.test_vmap import assert_one_by_one


class Penalized:
    def __init__(self, module=None, *, alpha=0.01, **params):
        super().__init__(module, **params)
        self.alpha = alpha

    @property
    def strength(self):
        return 2 * self.alpha

    def penalty(self):
        return self.strength * sum(weight.abs().sum() for weight in self.module_.parameters())

    def get_loss(self, y_pred, batch):
        penalty = self.penalty()
        loss = super().get_loss(y_pred, batch) + penalty
        return {"loss": loss, "penalty": penalty, "outputs": y_pred, "rows": batch.n_rows}


class PenalizedClassifier(Penalized, NeuralNetClassifier):
    pass


class PenalizedRegressor(Penalized, NeuralNetRegressor):
    pass


class PenalizedNet(Penalized, NeuralNet):
    pass


@pytest.mark.parametrize(
    "estimator, y",
    [(PenalizedClassifier, Y), (PenalizedRegressor, 50 * X[:, 0]), (PenalizedNet, X)],
)
def test_a_penalty_on_the_weights(estimator, y):
    net = classifier(estimator=estimator, module__dropout=0.2)
    assert_one_pack(compare(net, {"lr": [0.01, 0.03]}, y=y))


def test_a_parameter_of_the_subclass_divides_the_packs():
    search = compare(classifier(estimator=PenalizedClassifier), {"alpha": [0.0, 0.01]})
    assert [fit["pack"] for fit in search.plan_] == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_further_entries_reach_the_history(reduction):
    net = classifier(estimator=PenalizedClassifier, criterion__reduction=reduction, valid_split=0.2)
    packed = cross_validate(net, X, Y, cv=UNEQUAL, return_estimator=True, return_plan=True)
    assert {fit["how"] for fit in packed["plan"]} == {"packed"}
    alone = plain.cross_validate(net, X, Y, cv=UNEQUAL, return_estimator=True)
    for ours, theirs in zip(packed["estimator"], alone["estimator"], strict=True):
        for row, expected in zip(ours.history_, theirs.history_, strict=True):
            assert list(row) == list(expected)
            assert {**row, "dur": 0} == pytest.approx({**expected, "dur": 0}, rel=1e-6, abs=1e-6)


class Mixing(NeuralNetClassifier):
    def compute_loss(self, batch):
        order = torch.randperm(batch.n_rows)
        share = torch.rand(())
        y_pred = self.module_(share * batch.X + (1 - share) * batch.X[order])
        losses = [self.criterion_(y_pred, y) for y in (batch.y, batch.y[order])]
        return {"loss": share * losses[0] + (1 - share) * losses[1], "y_pred": y_pred}


def test_compute_loss_calls_the_module_and_draws():
    assert_one_pack(compare(classifier(estimator=Mixing), {"random_state": [0, 1]}))


def scaled_by(factor):
    class Scaled(NeuralNetClassifier):
        def get_loss(self, y_pred, batch):
            return F.cross_entropy(y_pred * factor(self), batch.y)

    return classifier(estimator=Scaled)


def test_a_stock_parameter_on_which_all_agree_may_be_read():
    net = scaled_by(lambda net: net.lr * len(net.classes_) + hasattr(net, "absent"))
    assert_one_pack(compare(net, {"random_state": [0, 1]}))


@pytest.mark.parametrize(
    "factor, name",
    [
        (lambda net: 10 * net.lr, "lr"),
        (lambda net: 10 * net.get_params()["lr"], "get_params"),
        (lambda net: 10 * vars(net)["lr"], "__dict__"),
        (lambda net: 10 * net.optimizer_.defaults["lr"] if net.optimizer_ else 1, "optimizer_"),
    ],
)
def test_a_value_of_one_candidate_keeps_fits_apart(factor, name, monkeypatch):
    set_up, members = Member.__init__, []
    monkeypatch.setattr(Member, "__init__", lambda *args: members.append(set_up(*args)))
    # The first and the last member agree, so the audit alone would miss it.
    grid = [{"lr": [lr], "random_state": [seed]} for seed, lr in enumerate([0.01, 0.05, 0.01])]
    search = compare(scaled_by(factor), grid, cv=UNEQUAL[:1], atol=0)
    assert_one_by_one(search, f"self.{name}")
    assert len(members) == 3  # none is set up twice


def test_a_loss_that_follows_the_epochs_runs_one_by_one():
    net = scaled_by(lambda net: 1 + len(net.history_) // 3)
    assert_one_by_one(compare(net, {}, atol=0), "self.history_")


def test_a_shorter_fit_does_not_take_the_loss_of_a_longer_one():
    assert_one_by_one(
        compare(scaled_by(lambda net: net.max_epochs), {"max_epochs": [2, 3]}), "max_"
    )


def test_a_loss_that_sets_an_attribute_runs_one_by_one():
    net = scaled_by(lambda net: setattr(net, "seen_", True) or 1)
    assert_one_by_one(compare(net, {}, atol=0), "sets self.seen_")


@pytest.mark.filterwarnings("ignore:The scoring")
def test_rows_with_weights_run_one_by_one():
    net = classifier(estimator=PenalizedClassifier)
    assert_one_by_one(compare(net, {}, sample_weight=1 + np.arange(70) % 5), "weights")
