import numpy as np
import pytest
import torch
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from torch import nn
from torch.utils import data as td

from netwrap import NeuralNet
from tests.data.support import Pairs
from tests.support import Spy, classifier, seen, stack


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
