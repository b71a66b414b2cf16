import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import cross_val_score
from torch import nn
from torch.utils import data as td

from netwrap import NeuralNet, NeuralNetRegressor
from tests.data.support import Pairs, Stream
from tests.support import Spy, classifier, loader, seen

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.parametrize(("limit", "sizes"), [(3, [3, 3, 3]), (5, [5, 5, 5]), (9, [5, 5, 5])])
def test_bounded_epochs_go_round_a_loader(limit, sizes, blobs):
    net = classifier(max_batches_per_epoch=limit, max_epochs=3, callbacks=[Spy()])
    rows = torch.cat([batch.X for batch in seen(net.fit(loader(*blobs, 60)))])
    np.testing.assert_array_equal(rows, np.resize(blobs[0], (60 * sum(sizes), 5)))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda X, y: Pairs(X.astype(float), np.array(list("abc"))[y]),
        lambda X, y: td.TensorDataset(torch.tensor(X), torch.tensor(y).int()),
        lambda X, y: td.DataLoader(Pairs(X, y), 128),
        lambda X, y: Stream(list(zip(X, y, strict=True))),
    ],
)
def test_datasets_and_streams_give_the_model_of_the_arrays(wrap, blobs):
    expected = classifier(shuffle=False).fit(*blobs)
    net = classifier(shuffle=False, scoring="accuracy").fit(wrap(*blobs), X_val=wrap(*blobs))
    np.testing.assert_allclose(
        net.predict_proba(wrap(*blobs)), expected.predict_proba(blobs[0]), atol=1e-6
    )
    assert net.score(wrap(*blobs)) == net.history_[-1, "valid_accuracy"] == expected.score(*blobs)


def test_a_datasets_own_weights_count_like_sample_weights(blobs):
    weight = 1.0 + 4 * blobs[1]
    net = classifier(class_weight="balanced")
    expected = net.fit(*blobs, weight).predict_proba(blobs[0])
    np.testing.assert_allclose(
        net.fit(Pairs(*blobs, weight)).predict_proba(blobs[0]), expected, atol=1e-5
    )


def test_a_dataset_is_read_afresh_each_epoch(blobs):
    rows = list(zip(*blobs, strict=True))
    dataset = td.Subset(rows, list(range(100)))

    class Grow(Spy):
        def on_epoch_end(self, ctx):
            dataset.indices += range(len(dataset), len(dataset) + 10)

    net = classifier(callbacks=[("Spy", Grow())], max_epochs=3, valid_split=0.2).fit(dataset)
    assert [batch.n_rows for batch in seen(net)] == [80, 90, 100]


def test_a_stream_that_runs_once_loses_no_row_and_then_fails_clearly(blobs):
    X, y = blobs
    net = classifier(classes=[0, 1, 2], callbacks=[Spy()], max_epochs=2)
    with pytest.raises(ValueError, match="Epoch 2 has no batch"):
        net.fit(Stream(zip(X, y, strict=True)))
    assert sum(batch.n_rows for batch in seen(net)) == 300
    with pytest.raises(ValueError, match="only once.*classes"):
        classifier(max_epochs=1).fit(Stream(zip(X, y, strict=True)))


def test_an_endless_stream(blobs):
    class Endless(td.IterableDataset):
        def __iter__(self):
            while True:
                yield from zip(*blobs, strict=True)

    net = classifier(max_batches_per_epoch=4, callbacks=[Spy()]).fit(Endless())
    rows = torch.cat([batch.X for batch in seen(net)])
    np.testing.assert_array_equal(rows, np.resize(blobs[0], (32 * 128, 5)))


@given(st.integers(1, 40), st.integers(1, 50) | st.none(), st.booleans())
def test_one_prediction_per_row_in_order_whatever_the_loader(n_rows, size, drop_last):
    X = torch.arange(float(n_rows))[:, None]
    net = NeuralNet(nn.Linear(1, 1), predict_batch_size=size, loader__drop_last=drop_last)
    net.initialize()
    dataset, expected = td.TensorDataset(X, X), net.module_(X).detach()
    batches = td.BatchSampler(td.RandomSampler(dataset), 7, drop_last)
    for data in (
        X,
        dataset,
        td.DataLoader(dataset, 7, shuffle=True, drop_last=drop_last),
        td.DataLoader(dataset, batch_sampler=batches),
        td.DataLoader(dataset, 7, sampler=td.WeightedRandomSampler(torch.ones(n_rows), 99)),
    ):
        torch.testing.assert_close(net.forward(data), expected)
        torch.testing.assert_close(torch.cat(list(net.forward_iter(data))), expected)


def test_a_sampler_never_draws_held_out_rows():
    X = np.arange(100.0)[:, None]
    sampler = td.WeightedRandomSampler(np.arange(100) >= 50, 400)
    split = type("Split", (), {"split": lambda *_: [(np.arange(80), np.arange(80, 100))]})()
    net = NeuralNetRegressor(
        loader__sampler=sampler, valid_split=split, callbacks=[Spy()], max_epochs=2
    )
    drawn = torch.cat([batch.X for batch in seen(net.fit(X / 100, X[:, 0]))]) * 100
    assert set(drawn.round().flatten().tolist()) == set(range(50, 80))


def test_a_sampler_for_other_rows_is_refused_and_its_generator_is_left_alone(blobs):
    generator = torch.Generator()
    net = classifier(loader__sampler=td.RandomSampler(range(300), generator=generator))
    before = generator.get_state()
    assert (
        net.fit(*blobs).predict_proba(blobs[0]) == net.fit(*blobs).predict_proba(blobs[0])
    ).all()
    assert torch.equal(generator.get_state(), before)
    with pytest.raises(ValueError, match="made for other data"):
        cross_val_score(net, *blobs, error_score="raise")


def test_a_datasets_first_rows_do_not_set_the_number_of_classes(blobs):
    with pytest.raises(ValueError, match="Set module__out_features"):
        NeuralNet().fit(Pairs(blobs[0], np.arange(300) % 20))
