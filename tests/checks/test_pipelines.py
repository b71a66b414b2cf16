import numpy as np
import pandas as pd
import pytest
import sklearn
from imblearn.over_sampling import RandomOverSampler
from imblearn.pipeline import Pipeline as SamplingPipeline
from sklearn.compose import ColumnTransformer, TransformedTargetRegressor
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

from netwrap import NeuralNetEnsemble, NeuralNetRegressor
from netwrap.model_selection import cross_validate
from tests.checks.support import QUIET, refused
from tests.support import classifier

pytestmark = QUIET


@pytest.mark.parametrize(
    ("step", "raw"),
    [
        (StandardScaler(), lambda X: 50 * X),
        (StandardScaler(), lambda X: X + 2),  # of the same size as the scaled rows
        (MinMaxScaler(), lambda X: X),
        (
            ColumnTransformer([("one", StandardScaler(), [4])], remainder="passthrough"),
            lambda X: X + [0, 0, 0, 0, 100],
        ),
    ],
)
def test_validation_rows_that_skip_a_pipelines_steps(step, raw, blobs):
    X, y = raw(blobs[0]), blobs[1]
    net = classifier(scoring="accuracy", max_epochs=20)
    for last in (net, NeuralNetEnsemble(net, 3)):
        with refused("untransformed_rows", "transform_input"):
            Pipeline([("step", step), ("net", last)]).fit(
                X, y, net__X_val=X[:99], net__y_val=y[:99]
            )
    pipeline = Pipeline([("step", step), ("net", net)], transform_input=["X_val"])
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline.fit(X, y, X_val=X[:99], y_val=y[:99])
    assert net.history_[-1, "valid_accuracy"] == pipeline.score(X[:99], y[:99]) > 0.9


def test_so_they_do_in_a_search(blobs):
    X, y = 50 * blobs[0], blobs[1]
    pipeline = Pipeline([("step", StandardScaler()), ("net", classifier(max_epochs=1))])
    given = {"net__X_val": X[:99], "net__y_val": y[:99]}
    with refused("untransformed_rows"):
        cross_validate(pipeline, X, y, params=given, error_score="raise")


@pytest.mark.parametrize("n_rows", [1, 5, 25, 100])
def test_rows_that_need_no_transformation_or_have_had_it_pass(n_rows, blobs):
    X, y = (
        pd.DataFrame(blobs[0]).assign(rare=np.arange(300) % 60 == 0).rename(columns=str),
        blobs[1],
    )
    X_val, y_val = X[:n_rows], y[:n_rows]
    scaled = StandardScaler().fit(X).transform(X_val)
    for kind, step, rows in [
        (Pipeline, SimpleImputer(), X_val.to_numpy(float)),
        (Pipeline, StandardScaler(), scaled),
        (SamplingPipeline, RandomOverSampler(), X_val),
    ]:
        pipeline = kind([("step", step), ("net", classifier(max_epochs=1))])
        assert pipeline.fit(X, y, net__X_val=rows, net__y_val=y_val)["net"].n_iter_ == 1


def test_a_growing_series_passes_in_a_direct_call_and_in_a_pipeline():
    X = 1000 * np.exp(np.linspace(0, 3, 200))[:, None]
    y = 1.1 * X[:, 0]
    net = NeuralNetRegressor(max_epochs=1)
    assert "valid_loss" in net.fit(X[:120], y[:120], X_val=X[120:], y_val=y[120:]).history_[0]
    for step in (SimpleImputer(), StandardScaler()):
        later = step.fit(X[:120]).transform(X[120:])
        Pipeline([("step", step), ("net", net)]).fit(
            X[:120], y[:120], net__X_val=later, net__y_val=y[120:]
        )
    pipeline = Pipeline([("step", StandardScaler()), ("net", net)], transform_input=["X_val"])
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline.fit(X[:120], y[:120], X_val=X[120:], y_val=y[120:])


@pytest.mark.parametrize(
    "how", [{"transformer": StandardScaler()}, {"func": np.log, "inverse_func": np.exp}]
)
def test_validation_targets_that_skip_their_transformer(how, blobs):
    X, y = blobs[0], np.exp(1 + blobs[0][:, 1] / 2)
    net = NeuralNetRegressor(scoring="r2", max_epochs=10, random_state=0)
    model = TransformedTargetRegressor(net, **how)
    with refused("untransformed_rows", "not y_val"):
        model.fit(X, y, X_val=X, y_val=y)
    assert model.set_params(regressor__valid_split=0.2).fit(X, y).score(X, y) > 0.8
    by_hand = model.transformer_.transform(y[:, None])[:, 0]
    assert model.fit(X, y, X_val=X, y_val=by_hand).regressor_.history_[-1, "valid_r2"] > 0.8
