"""Targets that only the loss understands."""

import copy

import numpy as np
import pytest
import torch
from sklearn import model_selection
from torch import nn
from torch.nn import functional as F

from netwrap import NeuralNet, NeuralNetRegressor
from netwrap.model_selection import GridSearchCV
from tests.support import Spy, seen, weights


def cox(output, y):
    risk = output.flatten()
    at_risk = y["time"][None] >= y["time"][:, None]
    return ((risk.exp() * at_risk).sum(1).log() - risk)[y["event"]].mean()


def concordance(net, X, y):
    risk, (event, time) = net.predict(X).ravel(), (y["event"], y["time"])
    return (risk[:, None] > risk)[(time[:, None] < time) & event[:, None]].mean()


@pytest.fixture
def survival():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(120, 3)).astype("f"), np.empty(120, [("event", "?"), ("time", "f8")])
    y["event"], y["time"] = rng.random(120) < 0.7, rng.exponential(np.exp(-2 * X[:, 0]))
    return X, y


def net(*module, **params):
    return NeuralNet(*module, **{"max_epochs": 5, "lr": 0.1, "random_state": 0} | params)


@pytest.mark.cpu
def test_named_fields_reach_the_loss_as_in_a_plain_loop(survival):
    (X, y), module = survival, nn.Linear(3, 1, bias=False)
    fitted, reference = net(module, criterion=cox).fit(X, y), copy.deepcopy(module)
    optimizer = torch.optim.Adam(reference.parameters(), 0.1)
    for _ in range(5):
        optimizer.zero_grad()
        fields = {name: torch.tensor(y[name].copy()) for name in y.dtype.names}
        cox(reference(torch.tensor(X)), fields).backward()
        optimizer.step()
    np.testing.assert_allclose(weights(fitted.module_), weights(reference), atol=1e-5)


def test_searches_and_scorers_get_them_as_they_came(survival):
    base = net(criterion=cox, module__out_features=1, lr=0.01, scoring={"c": concordance})
    options = {"param_grid": {"lr": [0.0, 0.01]}, "cv": 3, "scoring": concordance}
    ours, theirs = (
        x(base, **options).fit(*survival) for x in (GridSearchCV, model_selection.GridSearchCV)
    )
    assert ours.best_score_ == pytest.approx(theirs.best_score_) and ours.best_score_ > 0.7
    assert ours.best_estimator_.history_[-1, "valid_c"] > 0.7


def test_rows_of_any_length_or_kind_reach_the_loss_as_a_list(survival):
    def any_of(output, y):
        shares = F.log_softmax(output, 1)
        labels = [row["ok"] if isinstance(row, dict) else row for row in y]
        return -torch.stack(
            [x[row].logsumexp(0) for x, row in zip(shares, labels, strict=True)]
        ).mean()

    X, sets = survival[0], [[0, 1] if x > 0 else [2] for x in survival[0][:, 0]]
    for y in (sets, [{"ok": np.array(row), "note": "a"} for row in sets]):
        fitted = net(nn.Linear(3, 3), criterion=any_of, shuffle=False, callbacks=[Spy()]).fit(X, y)
        rows = [row["ok"] if isinstance(row, dict) else row for row in seen(fitted)[0].y]
        assert [row.tolist() for row in rows] == sets


def test_refusals_name_the_way(survival):
    X, y = survival
    for target in (y, np.c_[y["time"], y["event"]]):
        with pytest.raises(ValueError, match="use NeuralNet"):
            NeuralNetRegressor(nn.Linear(3, 1), criterion=cox).fit(X, target)
    y["time"][3] = np.nan
    with pytest.raises(ValueError, match="y contains NaN"):
        net(nn.Linear(3, 1), criterion=cox).fit(X, y)
