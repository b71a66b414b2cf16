"""Memory does not grow with the number of batches."""

import gc
import itertools
import sys

import psutil
import pytest
import torch
from torch import nn
from torchmetrics import MeanSquaredError

from netwrap import NeuralNetRegressor
from netwrap.callbacks import BatchHistory, Callback, EarlyStopping, Metric, PhaseTimer
from tests.fresh_process import in_fresh_process

X = torch.randn(400, 4, generator=torch.Generator().manual_seed(0))
Y = X.sum(1)


class Endless(torch.utils.data.IterableDataset):
    def __iter__(self):
        return itertools.cycle(zip(X, Y, strict=True))


class Gauge(Callback):
    """Reads Python's blocks and the process's bytes at given steps."""

    def __init__(self, steps):
        self.steps, self.readings = steps, []

    def on_batch_end(self, ctx, batch, output):
        if ctx.step in self.steps:
            gc.collect()
            self.readings.append((sys.getallocatedblocks(), psutil.Process().memory_info().rss))


@in_fresh_process
def growth(n_batches, stream, *callbacks):
    """Return the blocks and bytes gained per batch, after the first fifth."""
    first = n_batches // 5
    callbacks = [Gauge((first, n_batches)), *callbacks, PhaseTimer()]
    callbacks += [Metric("mse", MeanSquaredError(), on="train"), EarlyStopping(patience=10**6)]
    net = NeuralNetRegressor(nn.Linear(4, 1), callbacks=callbacks, batch_size=2, verbose=2)
    net.set_params(scoring="r2", lr=0.01, random_state=0)
    if stream:
        net.set_params(max_epochs=1, max_batches_per_epoch=n_batches)
        net.fit(Endless(), X_val=X, y_val=Y)
    else:
        net.set_params(max_epochs=n_batches // 200).fit(X, Y, X_val=X, y_val=Y)
    before, after = net.callbacks_["Gauge"].readings
    return [(b - a) / (n_batches - first) for a, b in zip(before, after, strict=True)]


@pytest.mark.parametrize("stream", [True, False], ids=["one long epoch", "many epochs"])
@pytest.mark.parametrize("n_batches", [2000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_memory_stays_flat(n_batches, stream):
    blocks, n_bytes = growth(n_batches, stream)
    print(f"\nper batch: {blocks:.3f} blocks, {n_bytes:.1f} bytes")
    assert blocks < 0.5  # one object kept per batch would give 1; an epoch's row is kept
    assert n_bytes * n_batches < 8 * 2**20


def test_the_gauge_sees_what_is_kept():
    assert growth(500, True, BatchHistory())[0] > 1
