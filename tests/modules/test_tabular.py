"""`TabularMLP` as an ordinary module."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LinearRegression

from netwrap import NeuralNetClassifier, NeuralNetRegressor, TabularMLP
from netwrap._packs.fits import Fit
from netwrap._packs.scheduling import fit_many
from tests.support import weights


@given(st.integers(0, 3), st.lists(st.sampled_from([1, 2, 32, 33, 200]), max_size=4))
def test_every_number_and_code_has_an_effect_on_its_own_row(in_features, cardinalities):
    if not in_features and not cardinalities:
        return
    module = TabularMLP(in_features, cardinalities, 3).double().eval()
    # A row of zeros, and for each column one that differs from it there.
    last = [1] * in_features + [n - 1 for n in cardinalities]
    rows = torch.cat([torch.zeros(1, len(last)), torch.tensor(last).float().diag()])
    numbers, codes = rows[:, :in_features].double(), rows[:, in_features:].long()
    output = module(numbers, codes)
    assert output.shape == (len(rows), 3)
    assert len(output.round(decimals=10).unique(dim=0)) == len(rows.unique(dim=0))
    torch.testing.assert_close(module(numbers[-1:], codes[-1:]), output[-1:])


def test_columns_do_not_share_codes():
    module = TabularMLP(0, [40, 3, 50, 2], 1).categories
    seen = []
    for column, count in enumerate([40, 3, 50, 2]):
        codes = torch.zeros(count, 4, dtype=torch.long)
        codes[:, column] = torch.arange(count)
        hot, embedded = module(codes, torch.zeros(count, 0))
        assert (hot.sum(1) == 2).all()
        seen += [hot, *embedded.split(8, 1)]
    assert len(torch.cat(seen[0::3]).unique(dim=0)) == 3 + 2 - 1
    assert len(torch.cat(seen[1::3] + seen[2::3]).unique(dim=0)) == 40 + 50 - 1  # both 0 start as 0


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    shop, x = rng.integers(0, 40, 1500), rng.uniform(0, 1, 1500)
    X = pd.DataFrame(
        {"x": x, "shop": [f"s{n}" for n in shop], "kind": rng.choice(["a", "b"], 1500)}
    )
    return X, np.sin(20 * x) + shop % 2 + (X["kind"] == "a") + 0.1 * rng.normal(size=1500)


def test_it_learns_with_the_defaults_of_a_plain_net(table):
    X, y = table
    net = NeuralNetRegressor(TabularMLP, random_state=0).fit(X[:1200], y[:1200])
    dummies = pd.get_dummies(X)
    linear = LinearRegression().fit(dummies[:1200], y[:1200]).score(dummies[1200:], y[1200:])
    assert linear < 0.6 and net.score(X[1200:], y[1200:]) > 0.9


@pytest.mark.cpu
def test_a_pack_gives_the_weights_of_separate_fits(table):
    data = {"X": table[0][:600], "y": table[1][:600] > 1}
    settings = {"max_epochs": 2, "precision": "64"}
    nets = [NeuralNetClassifier(TabularMLP, random_state=seed, **settings) for seed in range(3)]
    fits = list(fit_many(Fit(net, data) for net in nets))
    assert [fit.how for fit in fits] == ["packed"] * 3
    alone = nets[-1].fit(**data)
    np.testing.assert_allclose(weights(fits[-1].net.module_), weights(alone.module_), atol=1e-9)
