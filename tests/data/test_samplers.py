import numpy as np
import pytest
import torch
from torch.utils import data as td

from netwrap import NeuralNet
from netwrap.callbacks import Checkpoint
from tests.support import Interrupt, Spy, seen, weights

ROWS = torch.arange(100.0)[:, None]
DATASET = td.TensorDataset(ROWS, ROWS / 100)


class Buckets(td.Sampler):
    """A batch sampler that shuffles by its epoch, and gets that attribute only when told."""

    def __len__(self):
        return 1

    def __iter__(self):
        yield np.random.default_rng(getattr(self, "epoch", 0)).permutation(100)[:64].tolist()

    def set_epoch(self, epoch):
        self.epoch = epoch


def setup(form):
    """Return a sampler, the data and the parameters."""
    sampler = Buckets() if "buckets" in form else td.DistributedSampler(DATASET, 1, 0)
    options = {"batch_size": 64, "sampler": sampler, "drop_last": True}
    if "buckets" in form:
        options = {"batch_sampler": sampler}
    if "wrapped" in form:
        options = {"batch_sampler": td.BatchSampler(sampler, 64, drop_last=True)}
    if "loader" in form:
        return sampler, td.DataLoader(DATASET, **options), {}
    params = {k if k == "batch_size" else f"loader__{k}": x for k, x in options.items()}
    return sampler, DATASET, params


def plain_loop(sampler, epochs):
    rows = []
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        rows.append(np.ravel(list(sampler))[:64].tolist())
    return rows


@pytest.mark.parametrize("where", ["loader", "parameter"])
@pytest.mark.parametrize("kind", ["distributed", "wrapped", "buckets"])
def test_a_sampler_is_told_each_epoch_also_in_a_continued_fit(kind, where):
    sampler, X, params = setup(f"{kind} {where}")
    before = vars(sampler).copy()
    net = NeuralNet(max_epochs=3, callbacks=[Spy()], **params).fit(X).partial_fit(X)
    assert vars(sampler) == before
    assert [batch.X.flatten().tolist() for batch in seen(net)] == plain_loop(sampler, 4)


def test_a_pass_that_spans_epochs_keeps_its_order():
    sampler = td.DistributedSampler(DATASET, 1, 0)
    net = NeuralNet(max_epochs=4, max_batches_per_epoch=1, callbacks=[Spy()])
    net.fit(td.DataLoader(DATASET, 50, sampler=sampler))
    first, second = torch.cat([batch.X for batch in seen(net)]).reshape(2, 100).tolist()
    assert sorted(first) == sorted(second) == list(range(100)) and first != second


@pytest.mark.parametrize("where", ["loader", "parameter"])
def test_a_resumed_fit_goes_on_with_the_samplers_epochs(where, tmp_path):
    class Stop(Interrupt):
        run_stage = "report"

    sampler, X, params = setup(f"distributed {where}")

    def make(folder, *more):
        callbacks = [Checkpoint(tmp_path / folder, resume=True), *more]
        return NeuralNet(max_epochs=4, random_state=0, callbacks=callbacks, **params)

    with pytest.raises(KeyboardInterrupt):
        make("broken", Stop()).fit(X)
    resumed = make("broken").fit(X)
    assert len(list((tmp_path / "broken").iterdir())) == 1
    np.testing.assert_array_equal(weights(resumed.module_), weights(make("whole").fit(X).module_))
