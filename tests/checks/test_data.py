import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder
from torch import nn

from tests.checks.support import QUIET, refused
from tests.data.support import Pairs
from tests.support import classifier

pytestmark = QUIET

IDS, X, Y = 10**9 + np.arange(300), np.linspace(0, 1, 300), np.arange(300) % 2


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.amount = nn.Linear(1, 2)
        self.ids = nn.Embedding(2, 2)

    def forward(self, input):
        return self.amount(input[:, :1]) + self.ids(input[:, 1].long() % 2)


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
def test_ids_that_floats_merge_are_refused_if_they_become_indices(data):
    with refused("merged_ids", "integers in column ('id'|1) of X.*OrdinalEncoder"):
        classifier(Mixed(), input_dtype="float", max_epochs=1).fit(data, Y)
    assert classifier(nn.Linear(2, 2), max_epochs=1).fit(data, Y).n_iter_ == 1  # as an amount


def test_the_remedies_and_large_numbers_that_stay_apart_pass():
    class Hashed(nn.Embedding):
        def forward(self, x, ids):
            return super().forward(ids % 2) + 0 * x[:, None]

    net = classifier(Mixed(), lr=0.3)
    assert (
        make_pipeline(OrdinalEncoder(), net).fit(np.c_[0 * X, IDS], Y).score(np.c_[0 * X, IDS], Y)
        == 1
    )
    for amounts in (IDS * 1000 - 999 * 10**9, IDS + X / 2):
        net.fit(np.c_[X, amounts], Y)
    net.set_params(precision="64").fit(np.c_[X, IDS], Y)
    fields = {"x": X, "ids": IDS}
    assert classifier(Hashed(2, 2), lr=0.3).fit(fields, Y).score(fields, Y) == 1
