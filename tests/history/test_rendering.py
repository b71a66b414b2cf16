"""The history as a plot and an HTML table."""

from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib import pyplot as plt
from matplotlib.figure import Figure

from netwrap import History
from tests.support import classifier


def parsed(history):
    """The HTML table's header, its cells and its bold cells."""
    table = ElementTree.fromstring(history._repr_html_().replace("&hellip;", "..."))
    names = [th.text for th in table.iter("th")]
    rows = [dict(zip(names, tr, strict=True)) for tr in table.find("tbody")]
    cells = [{name: "".join(td.itertext()) for name, td in row.items()} for row in rows]
    bold = {(row["epoch"].text, name) for row in rows for name, td in row.items() if len(td)}
    return names, cells, bold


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
