"""Searches trained in packs, against one fit at a time."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from scipy.stats import loguniform, uniform
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_digits, make_classification
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV, train_test_split
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch import nn
from torch.nn import functional as F

from benchmarks.architectures import Recurrent, Transformer, sequence_task
from benchmarks.estimators import netwrap_net, skorch_net
from benchmarks.harness import Target, Workload
from benchmarks.tasks import Task, table_task
from netwrap import NeuralNetClassifier, model_selection
from netwrap.callbacks import Callback, EarlyStopping

GRID = {"lr": [3e-4, 1e-3, 3e-3, 1e-2], "optimizer__weight_decay": [0, 1e-4, 1e-3]}
DISTRIBUTIONS = {
    "net__lr": loguniform(3e-4, 1e-2),
    "net__optimizer__weight_decay": loguniform(1e-6, 1e-2),
    "net__module__dropout": uniform(0, 0.5),
    "net__module__width": [32, 64],
}
PACKED, ONE_BY_ONE = "netwrap's search", "netwrap one by one"


class Perceptron(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = nn.Linear(20, width), nn.Linear(width, width)
        self.last = nn.Linear(width, 3)

    def forward(self, x):
        return self.last(F.relu(self.second(F.relu(self.first(x)))))


class SmallCNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 8, 3), nn.Conv2d(8, 16, 3)
        self.last = nn.Linear(16 * 4 * 4, 10)

    def forward(self, x):
        return self.last(F.relu(self.second(F.relu(self.first(x)))).flatten(1))


class Residual(nn.Module):
    def __init__(self, in_features, out_features, width=64, dropout=0.1):
        super().__init__()
        self.first, self.last = nn.Linear(in_features, width), nn.Linear(width, out_features)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(2))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        x = self.first(x)
        for norm, layer in zip(self.norms, self.layers, strict=True):
            x = x + self.dropout(F.relu(layer(norm(x))))
        return self.last(x)


class FocalClassifier(NeuralNetClassifier):
    def get_loss(self, y_pred, batch):
        losses = F.cross_entropy(y_pred, batch.y, reduction="none")
        return ((1 - (-losses).exp()) ** 2 * losses).mean()


class DecayingRate(Callback):
    def on_epoch_end(self, ctx):
        ctx.optimizers["optimizer"].param_groups[0]["lr"] *= 0.95


def focal_net(task, seed):
    return FocalClassifier(**netwrap_net(task, seed).get_params(deep=False))


def searching(search_class, build, task, seed, watch):
    search = search_class(build(task, seed), GRID, cv=5, refit=False, error_score="raise")
    with watch:
        search.fit(task.X, task.y)
    return search.cv_results_["mean_test_score"].mean()


def searching_at_random(search_class, table, seed, watch):
    X, y = table
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), list(X.select_dtypes("number"))),
        (OneHotEncoder(handle_unknown="ignore"), list(X.select_dtypes(exclude="number"))),
        sparse_threshold=0,
    )
    options = {"max_epochs": 30, "batch_size": 64, "device": "cpu", "random_state": seed}
    net = NeuralNetClassifier(Residual, callbacks=[EarlyStopping()], **options)
    options = {"n_iter": 16, "cv": 3, "refit": False, "error_score": "raise", "random_state": seed}
    search = search_class(Pipeline([("columns", columns), ("net", net)]), DISTRIBUTIONS, **options)
    with watch:
        search.fit(X, y)
    return search.cv_results_["mean_test_score"].mean()


def mixed_table(n_rows):
    """Numbers with gaps, and categories of which some are too rare to be in every fold."""
    X, y = make_classification(n_rows, 14, n_informative=10, n_classes=3, random_state=0)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(X[:, :12]).add_prefix("x").mask(rng.random((n_rows, 12)) < 0.05)
    frame["grade"] = pd.qcut(X[:, 12], 5, labels=list("abcde")).astype(str)
    frame["region"] = np.exp(X[:, 13] / 2).astype(int).astype(str)
    return frame, y


def perceptron_task(width):
    return replace(table_task(2000, epochs=10), architecture=partial(Perceptron, width))


def small_cnn_task():
    digits = load_digits()
    X = (digits.images[:, None] / 16).astype(np.float32)
    split = train_test_split(X, digits.target, train_size=800, random_state=0)
    return Task(SmallCNN, *split, epochs=5)


def short_sequence_task(architecture, length):
    task = sequence_task(architecture, length, epochs=5)
    return replace(task, X=task.X[:800], y=task.y[:800])


def workload(description, task, speedup_over_skorch=None, build=netwrap_net):
    contenders = {
        ONE_BY_ONE: partial(searching, GridSearchCV, build),
        PACKED: partial(searching, model_selection.GridSearchCV, build),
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


def random_search():
    return Workload(
        "Random search, 16 candidates × 3 folds: a pipeline on 4,000 mixed rows, a residual "
        "module, early stopping, batch 64",
        mixed_table(4000),
        {
            ONE_BY_ONE: partial(searching_at_random, RandomizedSearchCV),
            PACKED: partial(searching_at_random, model_selection.RandomizedSearchCV),
        },
        [Target(PACKED, ONE_BY_ONE, 3)],
        warm_up_task=mixed_table(150),
        repeats=1,
    )


def workloads():
    table = perceptron_task(64)
    yield workload("2,000 × 20, MLP 64-64, 10 epochs", table, 14)
    yield workload("2,000 × 20, MLP 64-64, 10 epochs", replace(table, batch_size=32), 15)
    yield random_search()
    yield workload("2,000 × 20, MLP 256-256, 10 epochs", perceptron_task(256))
    yield workload("800 8 × 8 digits, small CNN, 5 epochs", small_cnn_task())
    transformer = short_sequence_task(partial(Transformer, 16, 8), 8)
    yield workload("800 sequences of 8, transformer 16, 5 epochs", transformer)
    for kind in (nn.GRU, nn.LSTM):
        recurrent = short_sequence_task(partial(Recurrent, kind, 16), 12)
        yield workload(f"800 sequences of 12, {kind.__name__} 16, 5 epochs", recurrent)
    yield workload("2,000 × 20, MLP 64-64, an overridden get_loss", table, build=focal_net)
    with_callback = partial(netwrap_net, callbacks=[DecayingRate()])
    yield workload("2,000 × 20, MLP 64-64, a callback of one's own", table, build=with_callback)
