"""Time must grow no faster than the number of rows."""

from dataclasses import replace
from functools import partial
from string import ascii_lowercase

import numpy as np
import pandas as pd

from benchmarks.estimators import fitting, netwrap_net
from benchmarks.harness import Target, Workload
from benchmarks.tasks import table_task
from netwrap import TabularClassifier

SIZES = {"20,000 rows": 20_000, "200,000 rows": 200_000}
TARGETS = [Target("200,000 rows", "20,000 rows", 1 / 11)]


def fit_rows(n_rows, task, seed, watch):
    return fitting(netwrap_net)(replace(task, X=task.X[:n_rows], y=task.y[:n_rows]), seed, watch)


def predict_rows(net, n_rows, task, seed, watch):
    with watch:
        probabilities = net.predict_proba(task.X_test[:n_rows])
    return (probabilities.argmax(1) == task.y_test[:n_rows]).mean()


def reviews(n_rows):
    """A table with free text, a date as text, a category and a number."""
    rng = np.random.default_rng(0)
    words = np.array([a + b + c for a in ascii_lowercase for b in "aeiou" for c in ascii_lowercase])
    ranks = rng.zipf(1.3, (n_rows, 20)) % len(words)
    days = np.datetime64("2020-01-01") + rng.integers(1500, size=n_rows)
    frame = pd.DataFrame(
        {
            "text": list(map(" ".join, words[ranks])),
            "day": days.astype(str),
            "shop": rng.choice(words[:20], n_rows),
            "price": rng.lognormal(size=n_rows),
        }
    )
    return frame, (ranks == 7).any(1)


def fit_table(n_rows, task, seed, watch):
    X, y = (part[:n_rows] for part in task)
    model = TabularClassifier(max_epochs=2, device="cpu", random_state=seed)
    with watch:
        model.fit(X, y)
    return model.held_out_score_


def workloads():
    task = table_task(200_000, 200_000, epochs=2)
    yield Workload(
        "Scaling: `fit`, MLP 64-64, 2 epochs",
        task,
        {name: partial(fit_rows, n_rows) for name, n_rows in SIZES.items()},
        TARGETS,
        warm_up_task=task.shortened(),
        repeats=3,
        check=None,  # More rows train a better model.
    )
    net = netwrap_net(task, 0).fit(task.X, task.y)
    yield Workload(
        "Scaling: `predict_proba`, MLP 64-64",
        task,
        {name: partial(predict_rows, net, n_rows) for name, n_rows in SIZES.items()},
        TARGETS,
    )
    yield Workload(
        "Scaling: `TabularClassifier` with free text and dates, 2 epochs",
        reviews(200_000),
        {name: partial(fit_table, n_rows) for name, n_rows in SIZES.items()},
        TARGETS,
        warm_up_task=reviews(1000),
        repeats=1,
        check=None,
    )
