"""A member's schedule against a plain loop, and the selection against losses made up for it."""

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss
from torch import nn

from netwrap import NeuralNetClassifier, TabularRegressor
from netwrap._ensembles.tables.recipe import (
    INVERSE_TEMPERATURES,
    Candidates,
    EpochSelection,
    ScheduleWithEMA,
)


def selection_of(*curves):
    selection = EpochSelection("squared_error", lambda: None)
    selection.by_seed = {
        i: Candidates(losses=[np.atleast_1d(x) for x in c]) for i, c in enumerate(curves)
    }
    return selection


def test_the_schedule_with_ema_is_that_of_a_plain_loop(blobs):
    (X, y), selection, module = blobs, selection_of(), nn.Linear(5, 3).double()
    weight = 1.0 + y[200:]
    settings = {"optimizer": torch.optim.SGD, "lr": 0.5, "batch_size": None, "max_epochs": 9}
    NeuralNetClassifier(
        module, callbacks=[ScheduleWithEMA(selection)], device="cpu", **settings
    ).fit(X[:200], y[:200], X_val=X[200:], y_val=y[200:], sample_weight_val=weight)
    rows, average = torch.tensor(X).double(), [0, 0]
    for step, share in enumerate(np.array([1, 2, 3, 3, 3, 3, 3, 2, 1]) / 3, 1):
        loss = nn.functional.cross_entropy(module(rows[:200]), torch.tensor(y[:200]))
        grads = torch.autograd.grad(loss, module.parameters())
        for i, (own, grad) in enumerate(zip(module.parameters(), grads, strict=True)):
            own.data -= 0.5 * share * grad
            average[i] += (own.data - average[i]) * min(1, 8 / step)
    (candidates,) = selection.by_seed.values()
    torch.testing.assert_close(candidates.weights[-1], average)
    logits = nn.functional.linear(rows[200:], *average)
    expected = [
        log_loss(y[200:], (logits * factor).softmax(1), sample_weight=weight, normalize=False)
        for factor in INVERSE_TEMPERATURES
    ]
    np.testing.assert_allclose(candidates.losses[-1], expected)


@pytest.mark.parametrize(("n_targets", "eps"), [(1, 0.003), (4, 0.0015)])
def test_more_targets_get_a_smaller_eps(blobs, n_targets, eps):
    model = TabularRegressor(n_members=2, max_epochs=1).fit(blobs[0], blobs[0][:, :n_targets])
    assert model.estimators_[0].get_params()["optimizer__eps"] == eps


def test_all_folds_decide():
    assert selection_of([3, 1, 2, 4], [9, 8, 2, 1]).select(10**6) == (2, 1.0)


def test_of_near_ties_few_rows_take_the_last():
    selection = selection_of([2, 1, 1.01, 1.2])
    assert (selection.select(500)[0], selection.select(10**5)[0]) == (2, 1)


def test_overconfident_members_are_tempered():
    losses = 1 + np.abs(INVERSE_TEMPERATURES - 0.5)
    assert selection_of([losses + 1, losses]).select(100) == (1, pytest.approx(0.5**0.5))


def test_members_that_train_later_stop_where_the_first_did():
    selection = selection_of([3, 2, 1, 2, 3])
    assert [selection.should_stop(count) for count in range(6)] == [False] * 5 + [True]
    selection.by_seed[1] = Candidates(losses=[np.array([x]) for x in (50, 40, 30, 20, 10)])
    assert selection.should_stop(5) and selection.select(10**6)[0] == 4
