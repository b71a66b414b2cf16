"""The estimators with no arguments against scikit-learn's MLP with none, behind a scaler."""

from functools import partial

from sklearn import datasets
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from statsmodels.datasets import fair, randhie

import netwrap
from benchmarks.harness import Target, Workload
from benchmarks.tasks import mnist

BASELINE = "scikit-learn's MLP"


def classification_tables():
    for name in ("iris", "wine", "breast_cancer", "digits"):
        yield name, *getattr(datasets, f"load_{name}")(return_X_y=True)
    survey = fair.load_pandas()
    yield "fair", survey.exog.to_numpy(), survey.endog.to_numpy() > 0
    yield "MNIST", *mnist()


def regression_tables():
    yield "diabetes", *datasets.load_diabetes(return_X_y=True)
    visits = randhie.load_pandas()
    yield "randhie", visits.exog.to_numpy()[::4], visits.endog.to_numpy(float)[::4]


def fit_default(estimator_class, table, seed, watch):
    X, X_test, y, y_test = train_test_split(*table, test_size=0.3, random_state=seed)
    pipeline = make_pipeline(StandardScaler(), estimator_class(random_state=seed))
    with watch:
        pipeline.fit(X, y)
    return pipeline.score(X_test, y_test)


def workloads():
    for tables, baseline, ours, metric in (
        (classification_tables(), MLPClassifier, netwrap.NeuralNetClassifier, "accuracy"),
        (regression_tables(), MLPRegressor, netwrap.NeuralNetRegressor, "R²"),
    ):
        for name, X, y in tables:
            # On a small table one test row is worth up to two points, so it takes more splits.
            splits = 20 if len(X) < 200 else 5 if len(X) < 2000 else 3
            yield Workload(
                f"Defaults: {name}, {X.shape[0]:,} × {X.shape[1]}",
                (X, y),
                {BASELINE: partial(fit_default, baseline), "netwrap": partial(fit_default, ours)},
                [Target("netwrap", BASELINE, 1)],
                warm_up_task=(X[:: len(X) // 100], y[:: len(X) // 100]),
                repeats=splits,
                min_repeats=splits,
                metric=metric,
                check="no worse",
            )
