import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder, StandardScaler
from torch import nn

from tests.data.support import Pairs
from tests.support import classifier

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

IDS, X, Y = 10**9 + np.arange(300), np.linspace(0, 1, 300), np.arange(300) % 2


@pytest.mark.parametrize(
    "data",
    [
        pd.DataFrame({"x": X, "id": IDS}),
        pd.DataFrame({"x": X, "id": IDS + 2**60}),
        pl.DataFrame({"x": X, "id": -IDS}),
        pa.table({"x": X, "id": IDS}),
        np.c_[X, IDS],
        np.c_[Y, IDS].astype(np.int32),
        np.c_[Y, IDS].tolist(),
        torch.tensor(np.c_[Y, IDS]),
        {"input": pd.DataFrame({"x": X, "id": IDS})},
        Pairs(np.c_[Y, IDS]),
    ],
)
def test_a_cast_that_merges_integers_warns(data):
    with pytest.warns(UserWarning, match="integers in column ('id'|1) of X.*OrdinalEncoder"):
        classifier(nn.Linear(2, 2), max_epochs=1).fit(data, Y)


@pytest.mark.filterwarnings("error:As torch")
def test_the_remedies_and_large_numbers_that_stay_apart_do_not_warn():
    class Hashed(nn.Embedding):
        def forward(self, x, ids):
            return super().forward(ids % 2) + 0 * x[:, None]

    net = classifier(nn.Linear(2, 2), max_epochs=1)
    for step in (OrdinalEncoder(), StandardScaler()):
        make_pipeline(step, net).fit(np.c_[X, IDS], Y)
    for amounts in (IDS * 1000 - 999 * 10**9, IDS + X / 2):
        net.fit(np.c_[X, amounts], Y)
    net.set_params(precision="64").fit(np.c_[X, IDS], Y)
    fields = {"x": X, "ids": IDS}
    assert classifier(Hashed(2, 2), lr=0.3).fit(fields, Y).score(fields, Y) == 1
