import collections
import threading

import numpy as np
import pytest
import torch
from torch import nn

from netwrap import NeuralNet
from tests.support import classifier

Heads = collections.namedtuple("Heads", "scores size")


@pytest.mark.parametrize("join", [lambda *x: x, Heads, lambda a, b: {"size": b, "logits": a}])
@pytest.mark.cpu
def test_forward_keeps_the_structure(join, blobs):
    class TwoHeads(nn.Linear):
        def forward(self, X):
            return join(super().forward(X), X.norm(dim=1))

    X, y = blobs
    net = classifier(TwoHeads, predict_batch_size=64, max_epochs=30).fit(X, y)
    expected = net.module_(torch.tensor(X))
    assert type(net.forward(X)) is type(expected) and net.score(X, y) > 0.95
    torch.testing.assert_close(net.forward(X), expected)
    assert len(list(net.forward_iter(X))) == 5


def test_an_output_without_rows_first_is_refused(blobs):
    net = NeuralNet(nn.GRU(5, 2, batch_first=True)).initialize()
    with pytest.raises(ValueError, match="one entry per row"):
        net.forward(blobs[0][:, None])


def test_prediction_toggles_nothing_so_threads_agree(blobs, monkeypatch):
    X, y = blobs
    net = classifier(module__dropout=0.5).fit(X, y)
    monkeypatch.setattr(nn.Module, "train", None)
    expected, results = net.predict_proba(X), []
    threads = [
        threading.Thread(target=lambda: results.append(net.predict_proba(X))) for _ in "abcd"
    ]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    np.testing.assert_array_equal(results, [expected] * 4)


def test_prediction_chunks_grow_only_for_small_activations(blobs):
    X, y = np.tile(blobs[0], (10, 1)), np.tile(blobs[1], 10)
    sizes = [
        len(next(classifier(module__hidden=(width,)).initialize(X, y).forward_iter(X)))
        for width in (16, 20_000)
    ]
    assert sizes == [3000, 128]


def test_a_squeezed_output_predicts_one_row(blobs):
    class Squeezing(nn.Linear):
        def forward(self, X):
            return super().forward(X).squeeze()

    net = classifier(Squeezing).fit(*blobs)
    np.testing.assert_allclose(
        net.predict_proba(blobs[0][:1]), net.predict_proba(blobs[0])[:1], atol=1e-6
    )


def test_a_module_that_switches_autograd_on_predicts(blobs):
    class Differentiating(torch.nn.Linear):
        @torch.enable_grad()
        def forward(self, X):
            return super().forward(X)

    net = classifier(Differentiating).fit(*blobs)
    assert (net.predict_proba(blobs[0]).argmax(1) == blobs[1]).mean() > 0.95
