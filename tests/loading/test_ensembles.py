"""All members of an ensemble in one file."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import netwrap
from netwrap import NeuralNetEnsemble
from tests.loading.test_load import Own, load_quietly
from tests.storage.test_frozen import BACKBONE, Tuned, saved
from tests.storage.test_limits import NoLargeTensor, altered
from tests.storage.test_plain import round_trip
from tests.support import classifier, weights

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.parametrize("folds", [False, True])
def test_members_come_back_and_go_on_exactly(blobs, path, folds):
    ensemble = NeuralNetEnsemble(classifier(max_epochs=2), 3, folds=folds).fit(*blobs)
    ensemble.save(path)
    twins = [load_quietly(path), clone(ensemble).load(path)]
    for loaded in twins:
        assert repr(loaded) == repr(ensemble) and hasattr(loaded, "oof_prediction_") == folds
        assert not folds or np.array_equal(loaded.oof_prediction_, ensemble.oof_prediction_)
        assert np.array_equal(loaded.predict_proba(blobs[0]), ensemble.predict_proba(blobs[0]))
    a, b = (each.estimators_[1].partial_fit(*blobs) for each in (ensemble, twins[0]))
    assert a.random_state == b.random_state
    np.testing.assert_allclose(weights(a.module_), weights(b.module_), atol=1e-6)


def test_the_net_s_own_classes_are_named_with_their_prefix(blobs, path):
    ensemble = NeuralNetEnsemble(classifier(Own, max_epochs=1), 2).fit(*blobs)
    ensemble.save(path)
    with pytest.raises(ValueError, match=r"load\(path, estimator__module=\.\.\.\)"):
        netwrap.load(path)
    for params in ({"estimator__module": Own}, {"estimator": classifier(Own)}):
        loaded = load_quietly(path, estimator__batch_size=7, **params)
        assert loaded.score(*blobs) == ensemble.score(*blobs)
        assert loaded.estimators_[0].batch_size == 7


def test_small_files_and_pickles(blobs):
    ensemble = NeuralNetEnsemble(classifier(Tuned, max_epochs=1), 2).fit(*blobs)
    content = saved(ensemble, frozen=False, training_state=False)
    assert len(content) < BACKBONE / 2
    loaded = netwrap.load(io.BytesIO(content), estimator__module=Tuned)
    assert len(pickle.dumps(ensemble)) > len(pickle.dumps(ensemble.trim())) + 10_000
    assert np.array_equal(loaded.predict_proba(blobs[0]), ensemble.predict_proba(blobs[0]))


def test_a_net_and_an_ensemble_refuse_each_other_s_files(blobs):
    ensemble = NeuralNetEnsemble(classifier(max_epochs=1), 2)
    with pytest.raises(NotFittedError):
        saved(ensemble)
    members = ensemble.fit(*blobs).estimators_
    with pytest.raises(ValueError, match="holds an ensemble"):
        classifier().load(io.BytesIO(saved(ensemble)))
    with pytest.raises(ValueError, match="holds a single net"):
        ensemble.load(io.BytesIO(saved(members[0])))
    assert ensemble.estimators_ is members


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"size": rng.normal(size=160), "shop": [f"s{n % 40}" for n in range(160)]})
    frame["day"], frame["floor"] = pd.date_range("2020", periods=160), rng.integers(0, 3, 160)
    return frame, (frame["size"] > 0).astype(int)


@pytest.mark.parametrize("kind", [netwrap.TabularClassifier, netwrap.TabularRegressor])
def test_table_estimators(table, path, kind, monkeypatch):
    (X, y), name = table, f"netwrap.{kind.__name__}"
    model = kind(n_members=2, categorical_features=X.columns[-1:], random_state=0).fit(X, y)
    model.save(path)
    twin, names = round_trip(clone(model).set_params(categorical_features=["floor"]).fit(X, y))
    assert names == [name.replace("Tabular", "NeuralNet"), name]
    later = model._template().set_params(optimizer=torch.optim.Adamax, lr=0.5)
    monkeypatch.setattr(kind, "_template", lambda self: later)  # as in a later release
    for loaded in (twin, load_quietly(path)):
        assert type(loaded) is kind and np.array_equal(loaded.predict(X), model.predict(X))
        assert np.array_equal(loaded.oof_prediction_, model.oof_prediction_)


def test_a_huge_cardinality_is_refused(table, path):
    net = classifier(netwrap.TabularMLP, max_epochs=1).fit(*table)
    altered(net, path, ("schema", "table", "columns", 1, "cardinality"), 10**9)
    with pytest.raises(ValueError, match="far larger"), NoLargeTensor():
        netwrap.load(path)


def test_a_classifiers_file_does_not_open_as_a_regressor(blobs, path):
    netwrap.TabularClassifier(n_members=2, max_epochs=1).fit(*blobs).save(path)
    with pytest.raises(ValueError, match="holds a classification model"):
        netwrap.TabularRegressor().load(path)


def test_a_file_that_lacks_a_member_is_damaged(blobs, path):
    ensemble = netwrap.NeuralNetEnsemble(classifier(max_epochs=1), 3).fit(*blobs)
    ensemble.set_params(n_members=5).save(path)
    assert len(netwrap.load(path).estimators_) == 3
    content = torch.load(path, "cpu")
    del content["members"][1]
    torch.save(content, path)
    for load in (netwrap.load, ensemble.load):
        with pytest.raises(ValueError, match="is damaged: it holds 2 of 3 members"):
            load(path)
