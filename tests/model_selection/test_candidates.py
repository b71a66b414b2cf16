"""Nets inside resampling pipelines and target transformers, against scikit-learn's search."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from imblearn.over_sampling import SMOTE
from imblearn.pipeline import make_pipeline as make_resampling_pipeline
from imblearn.under_sampling import RandomUnderSampler
from sklearn import model_selection as plain
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.linear_model import Ridge
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import PowerTransformer, StandardScaler

from netwrap import NeuralNetRegressor
from netwrap.model_selection import GridSearchCV, cross_validate
from tests.model_selection.test_search import assert_same_results, ways
from tests.packs.test_packs import X, Y, classifier

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

FRAME, PRICES = pd.DataFrame(X).add_prefix("x"), np.exp(X[:, 0] / 2)
LOG = {"func": np.log, "inverse_func": np.exp}


def compare(estimator, grid, y, params=None, **options):
    ours, theirs = (
        search(estimator, grid, cv=3, error_score="raise", **options).fit(FRAME, y, **params or {})
        for search in (GridSearchCV, plain.GridSearchCV)
    )
    assert_same_results(ours.cv_results_, theirs.cv_results_)
    return ours


def regressor():
    return classifier(estimator=NeuralNetRegressor)


def scaled(last):
    return Pipeline([("scale", StandardScaler()), ("last", last)])


def test_samplers_change_the_training_rows_only():
    pipeline = make_resampling_pipeline(StandardScaler(), SMOTE(), classifier())
    grid = {
        "smote": [SMOTE(random_state=0), RandomUnderSampler(random_state=0), "passthrough"],
        "neuralnetclassifier__lr": [0.01, 0.03],
    }
    assert ways(compare(pipeline, grid, np.minimum(Y, 1), scoring="neg_log_loss")) == {"packed"}


@pytest.mark.parametrize(
    "estimator, prefix",
    [
        (TransformedTargetRegressor(regressor(), **LOG), "regressor__"),
        (TransformedTargetRegressor(scaled(regressor()), **LOG), "regressor__last__"),
        (scaled(TransformedTargetRegressor(regressor(), **LOG)), "last__regressor__"),
    ],
)
def test_transformed_targets(estimator, prefix):
    grid = {f"{prefix}lr": [0.01, 0.03], f"{prefix}max_epochs": [1, 3]}
    assert ways(compare(estimator, grid, PRICES)) == {"packed", "shared"}


def test_a_search_over_the_target_transformer_with_weights():
    grid = {"transformer": [None, PowerTransformer()]}
    search = compare(
        TransformedTargetRegressor(regressor()), grid, PRICES, {"sample_weight": 1 + Y}
    )
    assert ways(search) == {"packed"}


def test_other_regressors_run_one_by_one():
    grid = {"regressor": [None, Ridge(), regressor()]}
    search = compare(TransformedTargetRegressor(**LOG), grid, PRICES)
    assert [fit["how"] for fit in search.plan_[::3]] == ["one by one", "one by one", "packed"]


def test_returned_target_transformers_are_ordinary_ones():
    estimator = TransformedTargetRegressor(regressor(), transformer=PowerTransformer())
    ours, theirs = (
        function(estimator, FRAME, PRICES, cv=3, return_estimator=True)["estimator"]
        for function in (cross_validate, plain.cross_validate)
    )
    for own, expected in zip(pickle.loads(pickle.dumps(ours)), theirs, strict=True):
        assert vars(own).keys() == vars(expected).keys()
        assert vars(own.regressor).keys() == vars(expected.regressor).keys()
        np.testing.assert_allclose(own.predict(FRAME), expected.predict(FRAME))
    refitted = (clone(each[0]).fit(FRAME, PRICES).predict(FRAME) for each in (ours, theirs))
    np.testing.assert_allclose(*refitted)


@pytest.mark.parametrize("form", [np.array, sp.csr_array, pd.DataFrame])
@pytest.mark.parametrize(("copy", "train_score"), [(False, True), (False, False), (True, True)])
def test_a_step_that_works_in_place(form, copy, train_score):
    scaler = StandardScaler(copy=copy, with_mean=False)
    pipeline = Pipeline([("scale", scaler), ("net", classifier(max_epochs=1))])
    options = {"cv": 3, "scoring": "neg_log_loss", "return_train_score": train_score}
    ours, theirs = (
        search(pipeline, {}, refit=False, **options).fit(form(5 * X), Y)
        for search in (GridSearchCV, plain.GridSearchCV)
    )
    assert_same_results(ours.cv_results_, theirs.cv_results_)
    if copy or not train_score:
        assert ways(ours) == {"packed"}
