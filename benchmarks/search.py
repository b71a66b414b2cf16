"""A grid search trained in packs, against one fit at a time."""

from dataclasses import replace
from functools import partial

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV, train_test_split
from torch import nn

from benchmarks.estimators import netwrap_net, skorch_net
from benchmarks.harness import Target, Workload
from benchmarks.tasks import Task, table_task
from netwrap import model_selection

GRID = {"lr": [3e-4, 1e-3, 3e-3, 1e-2], "optimizer__weight_decay": [0, 1e-4, 1e-3]}
PACKED, ONE_BY_ONE = "netwrap's search", "netwrap one by one"


def searching(search_class, build, task, seed, watch):
    search = search_class(build(task, seed), GRID, cv=5, refit=False, error_score="raise")
    with watch:
        search.fit(task.X, task.y)
    return search.cv_results_["mean_test_score"].mean()


def small_cnn_task():
    def architecture():
        return nn.Sequential(
            nn.Conv2d(1, 8, 3),
            nn.ReLU(),
            nn.Conv2d(8, 16, 3),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(16 * 4 * 4, 10),
        )

    digits = load_digits()
    X = (digits.images[:, None] / 16).astype(np.float32)
    split = train_test_split(X, digits.target, train_size=800, random_state=0)
    return Task(architecture, *split, epochs=5)


def workload(description, task, speedup_over_skorch=None):
    contenders = {
        ONE_BY_ONE: partial(searching, GridSearchCV, netwrap_net),
        PACKED: partial(searching, model_selection.GridSearchCV, netwrap_net),
    }
    targets = [Target(PACKED, ONE_BY_ONE, 1)]
    # skorch takes most of the run's time, so it only runs where a target names it.
    if speedup_over_skorch:
        contenders = {"skorch": partial(searching, GridSearchCV, skorch_net), **contenders}
        targets.append(Target(PACKED, "skorch", speedup_over_skorch))
    return Workload(
        f"Search, 12 candidates × 5 folds: {description}, batch {task.batch_size}",
        task,
        contenders,
        targets,
        warm_up_task=task.shortened(),
        repeats=1,  # Each run is already 60 fits.
    )


def workloads():
    table = table_task(2000, epochs=10)
    yield workload("2,000 × 20, MLP 64-64, 10 epochs", table, 10)
    yield workload("2,000 × 20, MLP 64-64, 10 epochs", replace(table, batch_size=32), 15)
    yield workload("2,000 × 20, MLP 256-256, 10 epochs", table_task(2000, width=256, epochs=10))
    yield workload("800 8 × 8 digits, small CNN, 5 epochs", small_cnn_task())
