"""Time must grow no faster than the number of rows."""

from dataclasses import replace
from functools import partial

from benchmarks.estimators import fitting, netwrap_net
from benchmarks.harness import Target, Workload
from benchmarks.tasks import table_task

SIZES = {"20,000 rows": 20_000, "200,000 rows": 200_000}
TARGETS = [Target("200,000 rows", "20,000 rows", 1 / 11)]


def fit_rows(n_rows, task, seed, watch):
    return fitting(netwrap_net)(replace(task, X=task.X[:n_rows], y=task.y[:n_rows]), seed, watch)


def predict_rows(net, n_rows, task, seed, watch):
    with watch:
        probabilities = net.predict_proba(task.X_test[:n_rows])
    return (probabilities.argmax(1) == task.y_test[:n_rows]).mean()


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
