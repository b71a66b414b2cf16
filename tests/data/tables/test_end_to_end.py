"""Raw tables through an estimator, with a module as users write it."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from numpy.testing import assert_array_equal
from torch import nn

from netwrap import NeuralNetClassifier


class Embedded(nn.Module):
    def __init__(self, in_features, cardinalities, out_features):
        super().__init__()
        self.embeddings = nn.ModuleList(nn.Embedding(count, 4) for count in cardinalities)
        self.hidden = nn.Linear(in_features + 4 * len(cardinalities), 32)
        self.output = nn.Linear(32, out_features)

    def forward(self, numbers, categories):
        vectors = [embed(categories[:, i]) for i, embed in enumerate(self.embeddings)]
        return self.output(self.hidden(torch.cat([numbers, *vectors], dim=1)).relu())


def new_net():
    return NeuralNetClassifier(Embedded, lr=0.02, max_epochs=20, random_state=0, verbose=0)


@pytest.fixture(scope="module")
def X():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "city": rng.choice(["Oslo", "Lima", "Pune", None], 600),
            "size": np.where(rng.random(600) < 0.2, np.nan, 1e9 + rng.normal(size=600)),
            "seen": pd.to_datetime(rng.integers(10**9, size=600), unit="s", utc=True),
        }
    )


def test_text_gaps_and_hours_are_learned_alike_in_each_library(X):
    y = (X["city"] == "Lima") | X["size"].isna() | (X["seen"].dt.hour < 6)
    net = new_net().fit(X[:450], y[:450])
    assert net.score(X[450:], y[450:]) > 0.9
    for other in pl.from_pandas(X), pa.table(X):
        assert_array_equal(net.predict_proba(other), net.predict_proba(X))
        refitted = new_net().fit(other[:450], y[:450])
        assert_array_equal(refitted.predict_proba(other), net.predict_proba(X))


def test_ids_are_not_learned_by_heart(X):
    ids = X[["city"]].assign(id=range(600), note=[f"note {i}" for i in range(600)])
    y = np.random.default_rng(1).integers(2, size=600)
    with pytest.warns(UserWarning, match="ignored") as caught:
        assert new_net().fit(ids, y).score(ids, y) < 0.6
    assert len(caught) == 2
