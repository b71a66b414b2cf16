"""The table estimators against gradient boosting, all with their defaults, on public tables.

`tables` measures those that were kept aside from tuning, and `tuned_tables` the others.
"""

import functools
import time
import timeit
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
import skrub
import torch
from catboost import CatBoostClassifier, CatBoostRegressor
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import train_test_split
from threadpoolctl import threadpool_limits

import netwrap
from benchmarks.public_tables import KEPT_ASIDE, TUNED_ON

MOST_ERROR = 0.93  # of CatBoost's
LEAST_WINS = 0.8
MOST_LATENCY = 1.5
COVERAGE = (0.87, 0.93)


def for_trees(X):
    """Give text the `category` type, and turn the dates of `Chicago` into days."""
    if "date" in X and X["date"].dtype.kind == "O":
        X = X.assign(date=(pd.to_datetime(X["date"]) - pd.Timestamp(0)).dt.days)
    return X.astype(dict.fromkeys(X.select_dtypes(exclude=["number", "bool"]), "category"))


def catboost(X, classify, threads):
    kind, X = CatBoostClassifier if classify else CatBoostRegressor, for_trees(X)
    text = list(X.select_dtypes("category"))
    quiet = {"verbose": 0, "allow_writing_files": False}
    model = kind(cat_features=text, random_seed=0, thread_count=threads, **quiet)
    return model, X.assign(**{name: X[name].astype(object).fillna("") for name in text})


def lightgbm(X, classify, threads):
    kind = LGBMClassifier if classify else LGBMRegressor
    return kind(random_state=0, n_jobs=threads, verbose=-1), for_trees(X)


def skrub_pipeline(X, classify, threads):
    return skrub.tabular_pipeline("classifier" if classify else "regressor"), X


def ours(X, classify, threads):
    kind = netwrap.TabularClassifier if classify else netwrap.TabularRegressor
    return kind(device="cpu", random_state=0), X


CONTENDERS = {"CatBoost": catboost, "LightGBM": lightgbm, "skrub": skrub_pipeline, "netwrap": ours}


class Result(NamedTuple):
    error: float  # the log loss or the RMSE, on a quarter of the rows
    seconds: float  # of fitting the others
    latency: float  # of predicting one row of a frame, in milliseconds
    coverage: float  # of 90% intervals


def measure(contender, table, threads):
    X, y = table.load()
    model, X = contender(X, table.classify, threads)
    X, X_test, y, y_test = train_test_split(X, y, test_size=0.25, random_state=0)
    with threadpool_limits(threads), warnings.catch_warnings(action="ignore"):
        start = time.perf_counter()
        model.fit(X, y)
        seconds = time.perf_counter() - start
        if table.classify:
            error = log_loss(y_test, model.predict_proba(X_test), labels=model.classes_)
        else:
            error = root_mean_squared_error(y_test, model.predict(X_test))
        predict = model.predict_proba if table.classify else model.predict
        times = timeit.repeat(functools.partial(predict, X_test[:1]), number=1, repeat=25)
    coverage = np.nan
    if hasattr(model, "predict_interval"):
        low, high = model.predict_interval(X_test).T
        coverage = np.mean((low <= y_test) & (y_test <= high))
    return Result(error, seconds, 1e3 * np.median(times), coverage)


def row(title, errors, seconds, latencies):
    triples = zip(errors, seconds, latencies, strict=True)
    cells = [f"{error:.3f} ({fit:.1f} s, {latency:.1f} ms)" for error, fit, latency in triples]
    return f"| {title} | {' | '.join(cells)} |"


def verdict(text, holds):
    return f"- netwrap: {text}: {'met' if holds else '**missed**'}."


def lines(tables=KEPT_ASIDE):
    """Yield the report, a table at a time."""
    threads = torch.get_num_threads()
    yield f"### Tables at {threads} thread(s): error over CatBoost's (time of `fit`, of one row)\n"
    yield f"| table | {' | '.join(CONTENDERS)} |\n|---|{'--:|' * len(CONTENDERS)}"
    for contender in CONTENDERS.values():  # each imports something on its first use
        measure(contender, TUNED_ON[8], threads)
    results = []
    for table in tables:
        results.append([measure(each, table, threads) for each in CONTENDERS.values()])
        errors, seconds, latencies, _ = np.transpose(results[-1])
        yield row(table.name, errors / errors[0], seconds, latencies)

    errors, seconds, latencies, coverages = np.moveaxis(results, 2, 0)
    ratios = errors / errors[:, :1]
    mean, total, latency = np.exp(np.log(ratios).mean(0)), seconds.sum(0), np.median(latencies, 0)
    yield row("**geometric mean (total, median)**", mean, total, latency) + "\n"
    wins, coverage = np.sum(ratios[:, -1] < 1), np.nanmean(coverages[:, -1])
    yield verdict(
        f"{mean[-1]:.3f} of CatBoost's error (at most {MOST_ERROR})", mean[-1] <= MOST_ERROR
    )
    yield verdict(f"better on {wins} of {len(tables)} (8 of 10)", wins >= LEAST_WINS * len(tables))
    yield verdict(f"{total[-1] / total[0]:.2f}× its time (at most 1×)", total[-1] <= total[0])
    slower = latency[-1] / latency[0]
    yield verdict(
        f"{slower:.2f}× its time for a row (at most {MOST_LATENCY}×)", slower <= MOST_LATENCY
    )
    is_covered = COVERAGE[0] <= coverage <= COVERAGE[1]
    yield verdict(f"90% intervals cover {coverage:.1%} (87 to 93%)", is_covered) + "\n"
