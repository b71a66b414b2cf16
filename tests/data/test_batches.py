import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data as td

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
