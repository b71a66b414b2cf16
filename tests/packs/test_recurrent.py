"""Recurrent layers in packs, against scikit-learn's own search."""

import functools
import pickle

import numpy as np
import pytest
from torch import nn

from netwrap._packs import eligibility
from netwrap.model_selection import cross_validate
from tests.packs.test_attention import sequences
from tests.packs.test_packs import (
    UNEQUAL,
    Y,
    assert_one_pack,
    classifier,
    compare,
    packs_of_two,  # noqa: F401
    pytestmark,  # noqa: F401
)
from tests.packs.test_vmap import assert_one_by_one


class Recurrent(nn.Module):
    def __init__(self, kind, width=4, **options):
        super().__init__()
        self.rnn = kind(6, width, **options)
        self.last = nn.LazyLinear(3)

    def forward(self, x):
        self.rnn.flatten_parameters()
        if not self.rnn.batch_first:
            x = x.transpose(0, 1)
        _, state = self.rnn(x)
        outputs, state = self.rnn(x.tanh(), state)  # with a first state
        last = state[0] if isinstance(state, tuple) else state
        return self.last(outputs.mean(int(self.rnn.batch_first))) + last.mean(0)[:, :3]


def search(kind, length=3, params=(), **options):
    net = classifier(functools.partial(Recurrent, kind, **options), max_epochs=2, **dict(params))
    return compare(net, {"random_state": [0, 1]}, sequences(length), cv=UNEQUAL[::2])


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_first": True, "bias": False},
        {"bidirectional": True, "num_layers": 2, "dropout": 0.3},
    ],
    ids=str,
)
def test_layers_pack(kind, options):
    assert_one_pack(search(kind, params={"valid_split": 0.2}, **options))


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
@pytest.mark.parametrize("compile", ["auto", False])
def test_large_masks_between_layers(kind, compile, monkeypatch):
    monkeypatch.setattr(eligibility, "_MOST_RECURRENT_BYTES", 2**30)
    options = {"width": 32, "num_layers": 2, "dropout": 0.3, "batch_first": True}
    assert_one_pack(search(kind, 8, {"compile": compile}, **options))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    "kind, options, why",
    [
        (nn.LSTM, {"proj_size": 3}, "projections"),
        (nn.RNN, {}, "rnn_tanh"),
        (nn.GRU, {"width": 64}, "too large"),
    ],
)
def test_other_layers_run_one_by_one(kind, options, why):
    assert_one_by_one(search(kind, **options), why)


def test_a_recurrent_pack_needs_twice_the_members():
    net = classifier(functools.partial(Recurrent, nn.GRU), max_epochs=1)
    assert_one_by_one(compare(net, {}, sequences(3)), "only from 4 fits")


def test_a_packed_layer_holds_its_own_weights_afterwards():
    net, X = classifier(functools.partial(Recurrent, nn.LSTM)), sequences(3)
    results = cross_validate(net, X, Y, cv=4, return_estimator=True, return_plan=True)
    assert results["plan"][0]["how"] == "packed"
    first = results["estimator"][0]
    rnn = first.module_.rnn
    assert list(map(id, rnn._flat_weights)) == list(map(id, rnn.parameters()))
    copy = pickle.loads(pickle.dumps(first))
    np.testing.assert_array_equal(copy.predict_proba(X), first.predict_proba(X))
