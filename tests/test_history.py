"""The history as a list, a frame, a plot and an HTML table."""

import json
import pickle
import sys
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib import pyplot as plt
from matplotlib.figure import Figure

from netwrap import History
from tests.support import classifier


@pytest.fixture
def history():
    return History(
        [
            {"epoch": 1, "train_loss": 0.9, "valid_loss": 0.8, "lr": 0.1},
            {"epoch": 2, "train_loss": 0.5, "valid_loss": 0.4, "lr": 0.1, "note": "x"},
            {"epoch": 3, "train_loss": 0.3, "valid_loss": None, "lr": 0.1},
        ]
    )


def parsed(history):
    """The HTML table's header, its cells and its bold cells."""
    table = ElementTree.fromstring(history._repr_html_().replace("&hellip;", "..."))
    names = [th.text for th in table.iter("th")]
    rows = [dict(zip(names, tr, strict=True)) for tr in table.find("tbody")]
    cells = [{name: "".join(td.itertext()) for name, td in row.items()} for row in rows]
    bold = {(row["epoch"].text, name) for row in rows for name, td in row.items() if len(td)}
    return names, cells, bold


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


def test_plot_draws_the_losses(history):
    plt.switch_backend("Agg")
    ax = history.plot()
    plt.close(ax.figure)
    assert {line.get_label(): line.get_xydata().tolist() for line in ax.lines} == {
        "train_loss": [[1, 0.9], [2, 0.5], [3, 0.3]],
        "valid_loss": [[1, 0.8], [2, 0.4]],
    }
    assert all(tick.is_integer() for tick in ax.get_xticks())


def test_plot_takes_names_and_axes(history):
    history.record(r"cost $\nothing$", 2.0)
    ax = Figure().subplots()
    assert history.plot("lr", r"cost $\nothing$", ax=ax) is ax
    assert [list(line.get_ydata()) for line in ax.lines] == [[0.1] * 3, [2.0]]
    ax.figure.draw_without_rendering()  # fails if the name is read as a formula


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("valid_los", KeyError, "Did you mean 'valid_loss'"),
        ("note", ValueError, "no number"),
        (["lr"], TypeError, "each name on its own"),
    ],
)
def test_plot_refuses(history, name, error, message):
    with pytest.raises(error, match=message):
        history.plot(name)


@pytest.mark.parametrize(
    ("method", "module", "extra"),
    [("plot", "matplotlib.pyplot", "plot"), ("to_frame", "pandas", "pandas")],
)
def test_a_missing_extra_is_named(history, monkeypatch, method, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"pip install .*\[{extra}\]"):
        getattr(history, method)()


def test_html_marks_the_best_of_each_column(history):
    names, cells, bold = parsed(history)
    assert names == ["epoch", "train_loss", "valid_loss", "note", "lr"]
    assert [row["valid_loss"] for row in cells] == ["0.8000", "0.4000", ""]
    assert bold == {("3", "train_loss"), ("2", "valid_loss")}
    assert History()._repr_html_() is None


def test_html_knows_that_higher_scores_are_better(blobs):
    history = classifier(scoring={"log_loss": "neg_log_loss"}).fit(*blobs).history_
    best = str(np.argmax(history[:, "valid_log_loss"]) + 1)
    assert (best, "valid_log_loss") in parsed(history)[2] & parsed(history[1:])[2]


def test_html_keeps_text_as_text(history):
    history.record("<i>a</i>", "<u>1 & 2</u>")
    assert parsed(history)[1][-1]["<i>a</i>"] == "<u>1 & 2</u>"


def test_a_long_table_keeps_its_ends_and_its_best():
    history = History({"epoch": n, "valid_loss": abs(n - 500.0)} for n in range(1, 1001))
    epochs = [row["epoch"] for row in parsed(history)[1]]
    assert epochs == [*map(str, range(1, 16)), "...", "500", "...", *map(str, range(986, 1001))]
