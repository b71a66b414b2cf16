import functools
import multiprocessing
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from torch import nn
from torch.utils import data as td

from netwrap import NeuralNet
from netwrap._data.batches import _Fetcher
from netwrap._data.inputs import Reader
from netwrap._data.source import Source
from tests.data.support import Pairs
from tests.data.test_large_data import Augmented
from tests.support import Spy, classifier, seen, stack

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


# Cutting rows into batches


def test_a_module_that_works_in_place_cannot_change_the_data(blobs):
    X, y = blobs
    for data in (X.copy(), torch.tensor(X)):
        classifier(nn.Sequential(nn.ReLU(inplace=True), stack())).fit(data, y).predict(data)
        np.testing.assert_array_equal(data, X)


def test_a_lone_last_row_joins_the_batch_before_it(blobs):
    X, y = blobs[0][:129], blobs[1][:129]
    for data in ((X, y), (Pairs(X, y),), (td.DataLoader(Pairs(X, y), 128),)):
        net = classifier(stack(middle=[nn.BatchNorm1d(16)]), callbacks=[Spy()]).fit(*data)
        assert {batch.n_rows for batch in seen(net)} == {129}


def test_rows_sorted_by_class(blobs):
    order = np.argsort(blobs[1])
    X, y = blobs[0][order], blobs[1][order]
    net = classifier(batch_size=16, scoring="accuracy", max_epochs=2).fit(X, y)
    assert net.score(X, y) > 0.92 and net.history_[-1, "valid_accuracy"] > 0.92


@pytest.mark.parametrize("wrap", [lambda X: X, lambda X: (X,)])
def test_a_module_may_add_to_its_input_in_place(wrap, blobs):
    class Shifting(nn.Linear):
        def forward(self, X):
            X += self.weight[0]
            return super().forward(X)

    assert classifier(Shifting(5, 3), max_epochs=30).fit(wrap(blobs[0]), blobs[1]).n_iter_ == 30


@pytest.mark.parametrize(
    "params",
    [
        {"batch_size": 4},
        {"batch_size": None},
        {"shuffle": False},
        {"loader__drop_last": True},
        {"loader__collate_fn": lambda rows: rows},
    ],
)
def test_a_setting_that_a_loader_overrules_is_refused(params, blobs):
    loader = td.DataLoader(Pairs(*blobs), 64, shuffle=True)
    with pytest.raises(ValueError, match=f"{next(iter(params))} would have no effect"):
        classifier(**params).fit(loader)
    net = classifier(**params, skip_checks=["batch_settings"], callbacks=[Spy()], max_epochs=1)
    assert seen(net.fit(loader))[0].n_rows == 64


def test_batch_size_beside_a_batch_sampler_is_refused_and_applies_to_the_dataset_alone(blobs):
    dataset = Pairs(*blobs)
    batches = td.BatchSampler(td.RandomSampler(dataset), 64, drop_last=False)
    net = classifier(batch_size=50, callbacks=[Spy()], max_epochs=1)
    with pytest.raises(ValueError, match="batch_size would have no effect"):
        net.fit(td.DataLoader(dataset, batch_sampler=batches))
    assert {batch.n_rows for batch in seen(net.fit(dataset))} == {50}
    with pytest.raises(ValueError, match="batch_size would have no effect"):
        net.set_params(loader__batch_sampler=batches).fit(dataset)


def test_settings_that_agree_with_the_loader_pass(blobs):
    dataset = td.TensorDataset(*map(torch.tensor, blobs))
    batches = td.BatchSampler(td.SequentialSampler(dataset), 64, drop_last=False)
    for loader, params in [
        (td.DataLoader(dataset, 64, drop_last=True), {"loader__drop_last": True}),
        (td.DataLoader(dataset, 64), {"shuffle": False, "predict_batch_size": 7}),
        (td.DataLoader(dataset, batch_sampler=batches), {}),
        (td.DataLoader(dataset, batch_size=None, sampler=batches), {}),
    ]:
        net = classifier(batch_size=64, callbacks=[Spy()], max_epochs=1, **params).fit(loader)
        assert seen(net)[0].n_rows == 64


def test_a_search_over_the_batch_size_of_a_loader_fails(blobs):
    def as_loader(X):
        return td.DataLoader(td.TensorDataset(torch.tensor(X), torch.tensor(X)), 64)

    pipeline = make_pipeline(FunctionTransformer(as_loader), NeuralNet(max_epochs=1))
    grid = {"neuralnet__batch_size": [128, 32]}
    with pytest.raises(ValueError, match="batch_size would have no effect"):
        GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(blobs[0])


# Taking rows in a DataLoader's processes

PERSISTENT = {"loader__num_workers": 1, "loader__persistent_workers": True}


def note_start(log, worker):
    with log.open("a") as file:
        file.write("x")


@pytest.mark.parametrize("form", ["array", "dataset", "X_val", "loader"])
def test_persistent_workers_start_once_a_side_and_end_with_the_fit(form, blobs, tmp_path):
    note, before = (
        functools.partial(note_start, tmp_path / "log"),
        multiprocessing.active_children(),
    )
    loader = td.DataLoader(
        Pairs(*blobs), 99, num_workers=1, persistent_workers=True, worker_init_fn=note
    )
    data = {
        "array": {"X": blobs[0], "y": blobs[1]},
        "dataset": {"X": Pairs(*blobs)},
        "X_val": {"X": Pairs(*blobs), "X_val": Pairs(*blobs)},
        "loader": {"X": Pairs(*blobs), "X_val": loader},
    }[form]
    net = classifier(max_epochs=3, scoring="accuracy", validate_every_steps=2)
    expected = net.fit(**data).history_[:, "valid_loss"]
    (tmp_path / "log").write_text("")
    net.set_params(loader__worker_init_fn=note, **PERSISTENT).fit(**data)
    assert net.history_[:, "valid_loss"] == expected
    assert (tmp_path / "log").read_text() == "xx"
    assert set(multiprocessing.active_children()) <= set(before)


def test_persistent_workers_draw_what_new_ones_draw():
    def draws(persistent):
        net = classifier(max_epochs=3, batch_size=6, callbacks=[Spy()], loader__num_workers=2)
        net.set_params(loader__persistent_workers=persistent).fit(Augmented())
        return torch.cat([batch.X for batch in seen(net)])

    assert torch.equal(draws(True), draws(False))


@pytest.mark.parametrize(
    "view",
    [
        lambda X: X,
        lambda X: X[:5:-2, 3:],
        lambda X: {"a": np.asarray(X).T, "b": X[7]},
        lambda X: Pairs(X),
    ],
)
@pytest.mark.parametrize("mode", ["r", "r+", "c"])
def test_a_memory_map_travels_by_name(view, mode, tmp_path):
    np.save(tmp_path / "X.npy", np.random.rand(200, 200))
    X = np.load(tmp_path / "X.npy", mmap_mode=mode)
    if mode != "r":
        X += 1
    source, rows = Source(Reader(torch.float32).read(view(X))), np.array([5, 0, 90])
    sent = ForkingPickler.dumps(_Fetcher(source))
    assert mode == "c" or len(sent) < X.nbytes / 50
    torch.testing.assert_close(pickle.loads(sent)[rows, None].X, source.take(rows).X)


@pytest.mark.slow
def test_spawned_workers_read_a_memory_map(blobs, tmp_path):
    np.save(tmp_path / "X.npy", blobs[0])
    X, y = np.load(tmp_path / "X.npy", mmap_mode="r"), torch.tensor(blobs[1])
    net = classifier(loader__multiprocessing_context="spawn", **PERSISTENT).fit(Pairs(X, y))
    np.testing.assert_array_equal(net.predict_proba(X), classifier().fit(X, y).predict_proba(X))
