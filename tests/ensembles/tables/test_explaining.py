import pickle

import numpy as np
import pandas as pd
import pytest
import shap
from sklearn.feature_selection import SelectFromModel

from netwrap import NeuralNetClassifier, NeuralNetEnsemble, TabularClassifier, TabularRegressor
from tests.ensembles.tables.support import QUICK, X_NEW, X, Y, labels

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame(RNG.uniform(-1, 1, (1500, 4)), columns=["a", "b", "c", "noise"])
TARGETS = 3 * ROWS["a"] + 2 * ROWS["b"] * ROWS["c"] + RNG.normal(0, 0.05, 1500)


@pytest.fixture(scope="module")
def model():
    return TabularRegressor(n_members=4, max_epochs=30, random_state=0).fit(ROWS, TARGETS)


def test_the_contributions_are_those_of_the_true_function(model):
    a, b, c, noise = ROWS[:200].to_numpy().T
    expected = np.c_[
        3 * (a - ROWS["a"].mean()), b * c, b * c, 0 * noise
    ]  # an interaction is shared evenly
    contributions = model.explain(ROWS[:200])
    assert abs(contributions - expected).mean(0).max() < 0.06
    assert model.expected_value_ == pytest.approx(TARGETS.mean(), abs=0.05)
    sizes = abs(expected).mean(0)
    np.testing.assert_allclose(model.feature_importances_, sizes / sizes.sum(), atol=0.04)


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_they_are_those_of_shaps_explainers(model):
    background = shap.maskers.Independent(ROWS[:500], max_samples=500)
    exact = shap.ExactExplainer(model.predict, background)(ROWS[:10]).values
    kernel = shap.KernelExplainer(model.predict, ROWS[:500]).shap_values(ROWS[:10], silent=True)
    for theirs in exact, kernel:
        assert abs(model.explain(ROWS[:10]) - theirs).max() < 0.2
    assert model.feature_names_in_.tolist() == list(ROWS)


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_shap_takes_any_ensemble():
    ensemble = NeuralNetEnsemble(NeuralNetClassifier(max_epochs=5), 2).fit(ROWS, TARGETS > 0)
    explainer = shap.KernelExplainer(ensemble.predict_proba, ROWS[:9])
    assert explainer.shap_values(ROWS[:2], silent=True).shape == (2, 4, 2)


def test_raw_columns_add_up_to_the_probabilities():
    model = TabularClassifier(**QUICK).fit(X.assign(one=1), labels(Y))
    new = X_NEW.assign(one=2)
    contributions = pickle.loads(pickle.dumps(model)).explain(new)
    assert contributions.shape == (400, 4, 3) and not contributions[:, 3].any()
    total = contributions.sum(1) + model.expected_value_
    np.testing.assert_allclose(total, model.predict_proba(new), atol=1e-5)
    np.testing.assert_allclose(model.explain(new[7:8]), contributions[7:8], atol=1e-5)
    top = contributions[:, 0, 2]
    assert top[new["city"] == "Lima"].mean() > 0.1 > 0 > top[new["city"] == "Oslo"].mean()


def test_select_from_model_drops_the_noise(model):
    selector = SelectFromModel(model, threshold=0.03).fit(ROWS, TARGETS)
    assert selector.get_feature_names_out().tolist() == ["a", "b", "c"]
