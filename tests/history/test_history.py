"""The history as a list and a frame."""

import json
import pickle
import sys

import numpy as np
import pandas as pd
import pytest
import torch

from netwrap import History
from tests.support import classifier


def test_indexing(history):
    assert history[-1]["epoch"] == 3
    assert history[:, "train_loss"] == [0.9, 0.5, 0.3]
    assert history[1, "note"] == "x"
    assert history[:, "note"] == [None, "x", None]
    assert history[1:][:, "epoch"] == [2, 3]
    with pytest.raises(KeyError, match="Did you mean 'train_loss'"):
        history[:, "trainloss"]


def test_record_keeps_plain_values(history):
    history.record("values", {"a": torch.ones(2), "b": (np.float32(0.5), np.int64(2), np.nan)})
    assert history[-1, "values"] == {"a": [1.0, 1.0], "b": [0.5, 2, None]}
    assert json.loads(json.dumps(history, allow_nan=False)) == history
    assert pickle.loads(pickle.dumps(history))[:, "epoch"] == [1, 2, 3]


def test_record_refuses_what_json_cannot_hold(history):
    with pytest.raises(TypeError, match="JSON-safe"):
        history.record("thing", object())
    with pytest.raises(TypeError, match="must be a string"):
        history.record(3, 1.0)
    with pytest.raises(ValueError, match="no epoch has begun"):
        History().record("a", 1)
    assert list(history[-1]) == ["epoch", "train_loss", "valid_loss", "lr"]


def test_frame(history):
    expected = {
        "epoch": [1, 2, 3],
        "train_loss": [0.9, 0.5, 0.3],
        "valid_loss": [0.8, 0.4, np.nan],
        "lr": [0.1] * 3,
        "note": [np.nan, "x", np.nan],
    }
    pd.testing.assert_frame_equal(history.to_frame(), pd.DataFrame(expected))
    assert History().to_frame().empty
    with pytest.raises(ValueError, match="holds no rows"):
        history.to_frame("lr")


def test_frame_of_validations_inside_epochs(blobs):
    net = classifier(max_epochs=2, batch_size=60, validate_every_steps=2).fit(*blobs)
    frame = net.history_.to_frame("validations")
    assert frame[["epoch", "step"]].values.tolist() == [[1, 2], [1, 4], [2, 6], [2, 8]]
    assert frame["valid_loss"].iloc[-1] == net.history_[-1, "valid_loss"]


@pytest.mark.parametrize(
    ("method", "module", "extra"),
    [("plot", "matplotlib.pyplot", "plot"), ("to_frame", "pandas", "pandas")],
)
def test_a_missing_extra_is_named(history, monkeypatch, method, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"pip install .*\[{extra}\]"):
        getattr(history, method)()
