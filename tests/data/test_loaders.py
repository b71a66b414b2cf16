import numpy as np
import pytest
import torch
from torch.utils import data as td

from netwrap import NeuralNet, NeuralNetRegressor
from netwrap.callbacks import Checkpoint
from tests.data.support import Pairs, Stream
from tests.support import Interrupt, Spy, classifier, seen, weights

# Every row once and in order


class Normalizing(td.DataLoader):
    def __init__(self, dataset, shift, **options):
        super().__init__(dataset, 64, **options)
        self.shift = shift

    def __iter__(self):
        for X, y in super().__iter__():
            yield X - self.shift, y - self.shift


@pytest.mark.parametrize(
    "make",
    [
        lambda X, y: Normalizing(Pairs(X, y), 50),
        lambda X, y: Normalizing(Pairs(X, y), 50, shuffle=True, drop_last=True),
        lambda X, y: Normalizing(Pairs(X, y), 50, num_workers=1),
        lambda X, y: Normalizing(Stream(list(zip(X, y, strict=True))), 50),
    ],
)
def test_a_loaders_own_iter_runs_everywhere(make, blobs):
    X, y = blobs
    loader = make(X + 50.0, y + 50)
    net = classifier(scoring="accuracy", max_epochs=3).fit(loader, X_val=loader)
    assert net.classes_.tolist() == [0, 1, 2]
    assert net.history_[-1, "valid_accuracy"] == net.score(loader) == net.score(X, y) > 0.9
    np.testing.assert_allclose(net.predict_proba(loader), net.predict_proba(X), atol=1e-4)


def test_targets_are_standardized_as_the_loader_yields_them(blobs):
    X, y = blobs[0], blobs[0][:, 0]
    net = NeuralNetRegressor(max_epochs=10, random_state=0)
    assert net.fit(Normalizing(Pairs(X + 500, y + 500), 500)).score(X, y) > 0.9


def test_an_endless_loader_gives_each_row_once(blobs):
    class Endless(Normalizing):
        def __iter__(self):
            while True:
                yield from super().__iter__()

    loader = Endless(Pairs(blobs[0] + 9, blobs[1] + 9), 9, shuffle=True)
    net = classifier(max_batches_per_epoch=3).fit(loader, X_val=loader)
    np.testing.assert_array_equal(net.predict(loader), net.predict(blobs[0]))


def test_a_loader_with_an_order_of_its_own_is_measured_but_not_predicted(blobs):
    class Shuffling(td.DataLoader):
        def __iter__(self):
            for rows in torch.randperm(300).split(self.batch_size):
                yield self.dataset[rows][0] - 50, self.dataset[rows][1]

    dataset = td.TensorDataset(torch.tensor(blobs[0]) + 50, torch.tensor(blobs[1]))
    net = classifier().fit(Shuffling(dataset, 64))
    assert net.score(Shuffling(dataset, 64)) == net.score(*blobs) > 0.95
    with pytest.raises(ValueError, match="Shuffling.__iter__.*collate_fn"):
        net.predict(Shuffling(dataset, 64))
    plain = td.DataLoader(dataset, 64, collate_fn=lambda rows: td.default_collate(rows)[0] - 50)
    np.testing.assert_array_equal(net.predict(plain), net.predict(blobs[0]))


def test_a_loader_that_indexes_whole_batches_predicts_in_order(blobs):
    dataset = td.TensorDataset(*map(torch.tensor, blobs))
    batches = td.BatchSampler(td.RandomSampler(dataset), 64, drop_last=True)
    loader = td.DataLoader(dataset, batch_size=None, sampler=batches)
    net = classifier().fit(loader)
    np.testing.assert_array_equal(net.predict(loader), net.predict(blobs[0]))


class Drawing(td.Sampler):
    def __init__(self, count, replace):
        self.count, self.replace = count, replace

    def __len__(self):
        return self.count

    def __iter__(self):
        return iter(torch.ones(self.count).multinomial(self.count, self.replace).tolist())


def test_a_sampler_that_draws_other_rows_each_time_is_refused_in_predict(blobs):
    def loader(replace):
        return td.DataLoader(Pairs(*blobs), 32, sampler=Drawing(len(blobs[0]), replace))

    net = classifier(classes=[0, 1, 2]).fit(loader(replace=True))
    with pytest.raises(ValueError, match="Pass the loader's dataset"):
        net.predict(loader(replace=True))
    expected = net.predict(blobs[0])
    assert (net.predict(loader(replace=True).dataset) == expected).all()
    assert (net.predict(loader(replace=False)) == expected).all()


# Telling samplers the epoch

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
