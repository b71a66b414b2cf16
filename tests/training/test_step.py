import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, optim

from netwrap import NeuralNet
from tests.support import stack, weights

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@given(
    st.integers(10, 70),
    st.integers(2, 9),
    st.integers(2, 4),
    st.booleans(),
    st.sampled_from(
        [{}, {"weight": torch.tensor([1.0, 5, 2])}, {"reduction": "sum"}, {"ignore_index": 1}]
    ),
)
def test_accumulation_equals_one_larger_batch(n_rows, size, k, weighted, options):
    rng = np.random.default_rng(n_rows)
    X, y = rng.normal(size=(n_rows, 5)), np.arange(n_rows) % 3
    weight = rng.random(n_rows) if weighted else None
    if "ignore_index" in options and not weighted:
        y[::2] = 0  # torch's own mean over nothing is NaN, so keep a row in each batch
        y[-1] = 2
    shared = {"criterion": nn.CrossEntropyLoss(**options), "optimizer": optim.SGD, "lr": 0.05}
    small, large = (
        NeuralNet(stack(), **shared, **batches, shuffle=False, max_epochs=2, precision="64").fit(
            X, y, weight
        )
        for batches in ({"batch_size": size, "accumulate_batches": k}, {"batch_size": size * k})
    )
    np.testing.assert_allclose(weights(small.module_), weights(large.module_), atol=1e-10)
    np.testing.assert_allclose(small.history_[:, "train_loss"], large.history_[:, "train_loss"])
