import pickle

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from sklearn.metrics import log_loss, r2_score
from sklearn.model_selection import train_test_split

import netwrap
from netwrap import TabularClassifier, TabularRegressor
from tests.ensembles.tables.support import QUICK, from_csv


@pytest.fixture(scope="module")
def spectra():
    meats = from_csv("modeldata", "meats")
    return train_test_split(meats.filter(like="x_"), meats["fat"], random_state=0)


def test_correlated_columns_are_learned_as_well_as_by_ridge(spectra, path):
    X, X_new, y, y_new = spectra
    model = TabularRegressor(random_state=0).fit(X, y)
    theirs = RidgeCV(np.logspace(-8, 2, 11)).fit(X, y).score(X_new, y_new)
    predicted = model.predict(X_new)
    assert r2_score(y_new, predicted) > theirs - 0.01 > 0.95 and model.linear_share_ > 0.8
    assert model.held_out_score_ == pytest.approx(r2_score(y, model.oof_prediction_))
    model.save(path)
    for twin in netwrap.load(path), pickle.loads(pickle.dumps(model)):
        np.testing.assert_allclose(twin.predict(X_new), predicted, 1e-6)
    np.testing.assert_allclose(model.to_module()(*model.encode(X_new)).detach(), predicted, 1e-5)
    explained = model.explain(X_new[:3]).sum(1) + model.expected_value_
    np.testing.assert_allclose(explained, predicted[:3], atol=1e-3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("multilabel", [False, True])
def test_so_are_classes(spectra, multilabel):
    X, X_new, y, y_new = spectra
    model = TabularClassifier(**QUICK).fit(X, np.c_[y > 10, y > 20] if multilabel else y > 20)
    theirs = LogisticRegressionCV(Cs=np.logspace(0, 6, 4), cv=3).fit(X, y > 20)
    losses = [log_loss(y_new > 20, each.predict_proba(X_new)[:, 1]) for each in (model, theirs)]
    assert losses[0] < max(losses[1] + 0.05, 0.1) and model.linear_share_ > 0.8
    positions = model.to_module()(*model.encode(X_new))
    np.testing.assert_array_equal(positions, model.predict(X_new))


def test_a_missing_value_leaves_its_row_to_the_nets(spectra):
    X, X_new, y, y_new = spectra
    model = TabularRegressor(**QUICK).fit(X, y)
    gappy = X_new.assign(x_050=np.nan)
    of_nets = np.mean([net.predict(model.encode(gappy)) for net in model.estimators_], 0)
    assert model.linear_share_ > 0.8
    assert r2_score(y_new, model.predict(gappy)) > r2_score(y_new, of_nets) - 0.05
    low, high = model.predict_interval(gappy).T
    assert np.mean((low <= y_new) & (y_new <= high)) > 0.8


def test_skewed_columns_stay_straight():
    rng = np.random.default_rng(0)
    amount = rng.lognormal(0, 1, 1000)
    y = rng.normal(0, 0.05, 1000)
    X = np.c_[amount, 1.5 * amount + y]
    model = TabularRegressor(**QUICK).fit(X[:750], y[:750])
    inside = 750 + np.flatnonzero(amount[750:] < amount[:750].max())
    assert model.score(X[inside], y[inside]) > 0.95
