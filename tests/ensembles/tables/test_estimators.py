"""`TabularClassifier` and `TabularRegressor`, as their users meet them."""

import io
import pickle
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.exceptions import NotFittedError
from sklearn.metrics import (
    accuracy_score,
    log_loss,
    r2_score,
    recall_score,
    roc_auc_score,
    root_mean_squared_error,
)
from sklearn.utils import estimator_checks

import netwrap
from netwrap import TabularClassifier, TabularRegressor
from netwrap._ensembles.tables import training
from netwrap._ensembles.tables.recipe import budget_for
from tests.ensembles.tables.support import QUICK, X_NEW, Y_NEW, X, Y, from_csv, labels

KINDS = [TabularClassifier, TabularRegressor]


@pytest.fixture(scope="module", params=KINDS)
def fitted(request):
    y = labels(Y) if request.param is TabularClassifier else 1e5 + 100 * Y
    model = request.param(**QUICK | {"max_epochs": 25}).fit(X, y)
    return model, getattr(model, "predict_proba", model.predict)


def test_few_rows_predict_as_among_many(fitted):
    _, predict = fitted
    np.testing.assert_allclose(predict(X_NEW[:5]), predict(X_NEW)[:5], rtol=1e-5, atol=1e-6)


def test_the_history_and_the_score_are_those_of_the_members(fitted):
    model, _ = fitted
    losses = np.mean([net.history_[:, "valid_loss"] for net in model.estimators_], 0)
    np.testing.assert_allclose(model.history_[:, "valid_loss"], losses)
    if isinstance(model, TabularClassifier):
        expected = accuracy_score(labels(Y), model.classes_[model.oof_prediction_.argmax(1)])
    else:
        expected = r2_score(1e5 + 100 * Y, model.oof_prediction_)
    assert model.held_out_score_ == pytest.approx(expected)


def test_a_notebook_shows_the_fit_and_names_stay_text():
    model = TabularRegressor(**QUICK)
    assert "<polyline" not in model._repr_mimebundle_()["text/html"]
    model.fit(X.rename(columns={"city": "<b>city</b>"}), Y)
    page = model._repr_mimebundle_()["text/html"]
    assert "&lt;b&gt;city&lt;/b&gt;" in page and "<b>city" not in page
    assert f"Out-of-fold R²: {model.held_out_score_:.3f}" in page and "<polyline" in page


def test_it_beats_boosting_on_a_raw_frame(fitted):
    model, predict = fitted
    old, new = (
        each.assign(city=each["city"].astype("category"), day=each["day"].dt.day_of_week)
        for each in (X, X_NEW)
    )
    if isinstance(model, TabularClassifier):
        theirs = HistGradientBoostingClassifier().fit(old, labels(Y)).predict_proba(new)
        assert log_loss(labels(Y_NEW), predict(X_NEW)) < log_loss(labels(Y_NEW), theirs)
        assert model.score(X_NEW, labels(Y_NEW)) > 0.75
    else:
        theirs = HistGradientBoostingRegressor().fit(old, Y).score(new, Y_NEW)
        assert model.score(X_NEW, 1e5 + 100 * Y_NEW) > theirs - 0.01
        assert TabularRegressor(random_state=0).fit(X, Y).score(X_NEW, Y_NEW) > theirs


def test_it_is_the_mean_of_its_members(fitted):
    model, predict = fitted
    assert model.linear_share_ == 0
    each = [getattr(net, predict.__name__)(model.encode(X_NEW)) for net in model.estimators_]
    np.testing.assert_allclose(predict(X_NEW), np.mean(each, 0), rtol=1e-5)
    assert len(each) == 3 and len(model.oof_prediction_) == len(X)


def test_columns_are_matched_by_name(fitted):
    model, predict = fitted
    assert model.feature_names_in_.tolist() == list(X) and model.n_features_in_ == 3
    other = pl.from_pandas(X_NEW[["day", "size", "city"]])
    np.testing.assert_array_equal(predict(other), predict(X_NEW))
    with pytest.raises(ValueError, match="missing:\n- size"):
        predict(X_NEW.rename(columns={"size": "area"}))


def test_files_and_pickles_predict_the_same(fitted):
    (model, predict), file = fitted, io.BytesIO()
    model.save(file)
    twins = [netwrap.load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(model))]
    for twin in [*twins, type(model)().load(io.BytesIO(file.getvalue()))]:
        np.testing.assert_array_equal(getattr(twin, predict.__name__)(X_NEW), predict(X_NEW))
        assert twin.best_epoch_ == model.best_epoch_ and twin.n_features_in_ == 3
    n_bytes = sum(p.nbytes for net in model.estimators_ for p in net.module_.parameters())
    assert len(pickle.dumps(model)) < 2 * n_bytes  # no optimizers, and no other epochs


def test_a_file_without_an_encoding_is_refused(path):
    net = netwrap.NeuralNetRegressor(max_epochs=30)
    netwrap.NeuralNetEnsemble(net, 1).fit(Y[:, None], Y).save(path)
    with pytest.raises(ValueError, match=path.name):
        TabularRegressor().load(path)


def test_to_module_is_calibrated_too(fitted):
    model, predict = fitted
    output = model.to_module(predict.__name__)(*model.encode(X_NEW)).detach()
    np.testing.assert_allclose(output, predict(X_NEW), rtol=1e-4, atol=1e-6)


def test_the_members_follow_a_new_device(fitted):
    model = pickle.loads(pickle.dumps(fitted[0])).set_params(device="cpu")
    model.predict(X_NEW)
    assert {net.device for net in model.estimators_} == {"cpu"}


def test_a_failed_fit_leaves_the_last_one(fitted):
    model, predict = fitted
    before = predict(X_NEW)
    with pytest.raises(ValueError, match="inconsistent"):
        model.fit(X[["size"]], [0, 1])
    np.testing.assert_array_equal(predict(X_NEW), before)


def test_noise_stops_early_in_one_pack_and_is_not_learned(monkeypatch, capsys):
    hows, fit_many = [], training.fit_many
    monkeypatch.setattr(
        training, "fit_many", lambda fits: [hows.append(x.how) or x for x in fit_many(fits)]
    )
    y = np.random.default_rng(2).random(len(X)) < 0.3
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = TabularClassifier(n_members=4, random_state=0, verbose=1).fit(X, y)
    (epochs,) = {net.n_iter_ for net in model.estimators_}
    assert hows == ["packed"] * 4
    assert model.best_epoch_ < epochs < model.estimators_[0].max_epochs / 2
    assert np.abs(model.predict_proba(X_NEW)[:, 1] - y.mean()).mean() < 0.07
    most = model.estimators_[0].max_epochs
    assert f"epoch {epochs} of at most {most}" in capsys.readouterr().err.split("\r")[-1]


def test_rows_of_weight_zero_are_left_out():
    weight = np.arange(len(X)) % 3
    spoiled = X.assign(size=X["size"].where(weight > 0, 1e9)), np.where(weight, Y, 1e6)
    one, other = (TabularRegressor(**QUICK).fit(*each, weight) for each in ((X, Y), spoiled))
    np.testing.assert_allclose(one.predict(X_NEW), other.predict(X_NEW), atol=1e-4)


def test_weights_give_the_weighted_mean():
    y, constant = np.arange(600) % 2, np.zeros((600, 1))
    for kind in KINDS:
        model = kind(**QUICK).fit(constant, y, sample_weight=1 + 3 * y)
        predict = getattr(model, "predict_proba", model.predict)
        assert predict(constant[:1]).flat[-1] == pytest.approx(0.8, abs=0.06)


def test_class_weight_finds_a_rare_class():
    y, y_new = (each + np.random.default_rng(3).normal(size=len(each)) > 2.8 for each in (Y, Y_NEW))
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # of batches that are too small for the weights
        models = [TabularClassifier(class_weight=x, **QUICK).fit(X, y) for x in (None, "balanced")]
    plain, balanced = (recall_score(y_new, model.predict(X_NEW)) for model in models)
    assert balanced > plain + 0.3


def test_several_targets_and_labels():
    y, y_new = (np.c_[each, 1e4 * (x["city"] == "Oslo")] for x, each in ((X, Y), (X_NEW, Y_NEW)))
    mean, std = TabularRegressor(**QUICK).fit(X, y).predict(X_NEW, return_std=True)
    assert r2_score(y_new, mean, multioutput="raw_values").min() > 0.8 and std.shape == (400, 2)
    predicted = TabularClassifier(**QUICK).fit(X, y > 0).predict(X_NEW)
    assert (predicted == (y_new > 0)).mean(0).min() > 0.85


def test_fifty_rows_and_a_class_of_one_row():
    y = np.where(Y[:50] > 0, "high", "low")
    y[0] = "odd"
    model = TabularClassifier(n_members=4, random_state=0).fit(X[:50], y)
    assert model.classes_.tolist() == ["high", "low", "odd"]
    assert model.score(X_NEW, np.where(Y_NEW > 0, "high", "low")) > 0.7
    assert np.isnan(model.oof_prediction_).any(1).tolist() == [True] + [False] * 49


def test_groups_keep_repeated_rows_from_being_learned_by_heart():
    rng = np.random.default_rng(0)
    people = np.arange(100).repeat(5)
    rows, y = rng.normal(size=(100, 8))[people], rng.normal(size=100)[people]
    settings = QUICK | {"max_epochs": 20}
    leaky, grouped = (TabularRegressor(**settings).fit(rows, y, groups=x) for x in (None, people))
    assert r2_score(y, grouped.oof_prediction_) < 0.1 < 0.5 < r2_score(y, leaky.oof_prediction_)


def test_categorical_features():
    codes = np.random.default_rng(0).integers(0, 60, (600, 1))
    model = TabularRegressor(categorical_features=[0], **QUICK).fit(codes, codes[:, 0] % 2)
    assert [x.shape[1] for x in model.encode(codes)] == [0, 1]
    assert model.score(codes, codes[:, 0] % 2) > 0.9 and not hasattr(model, "feature_names_in_")


def test_a_trend_never_turns_back():
    x = np.random.default_rng(0).uniform(0, 10, (300, 1))
    y = 3 * x[:, 0] + 2 * np.sin(3 * x[:, 0])
    at_10, at_15, at_20 = TabularRegressor(**QUICK).fit(x, y).predict([[10], [15], [20]])
    assert 25 < at_10 <= at_15 <= at_20


@pytest.mark.parametrize("n_towns", [3, 60])
def test_an_unknown_category_is_near_the_mean_of_the_others(n_towns):
    rng = np.random.default_rng(0)
    town = np.where(rng.random(900) < 0.4, 0, rng.integers(1, n_towns, 900))
    y = np.where(town == 0, 10, town % 2 * 4 - 2) + rng.normal(size=900)
    model = TabularRegressor(n_members=4, random_state=0)
    model.fit(pd.DataFrame({"town": [f"T{each}" for each in town]}), y)
    unseen, missing, frequent = model.predict({"town": ["new", None, "t0"]})
    assert unseen == pytest.approx(missing) and frequent > 9
    assert y[town > 0].mean() - 1 < unseen < y.mean() + 1.5


def test_reviews_are_learned_from_their_text(path):
    reviews = from_csv("modeldata", "training_data")
    X, y = reviews[["review"]], reviews["score"] == "great"
    model = TabularClassifier(n_members=4, random_state=0).fit(X[:3000], y[:3000])
    model.save(path)
    probabilities = netwrap.load(path).predict_proba(X[3000:])
    np.testing.assert_array_equal(probabilities, model.predict_proba(X[3000:]))
    assert roc_auc_score(y[3000:], probabilities[:, 1]) > 0.82


def test_a_forecast_is_as_good_as_the_folds_foretell():
    births = from_csv("mosaicData", "Births").query("year >= 1978")
    X = pd.DataFrame({"day": pd.to_datetime(births["date"]).dt.strftime("%d.%m.%Y")})
    y = births["births"]
    model = TabularRegressor(random_state=0).fit(X[:-730], y[:-730])
    foretold = root_mean_squared_error(y[:-730], model.oof_prediction_)
    error = root_mean_squared_error(y[-730:], model.predict(X[-730:]))
    assert error < min(436, 1.4 * foretold)  # 436 is the error of boosting


def test_torch_seeds_an_unseeded_fit():
    def predictions(seed):
        torch.manual_seed(seed)
        return TabularRegressor(n_members=2, max_epochs=1).fit(X, Y).predict(X_NEW).tolist()

    assert predictions(0) == predictions(0) != predictions(1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_epochs": 2.5}, "max_epochs"),
        ({"max_epochs": 0}, "max_epochs"),
        ({"n_members": 1}, "n_members"),
        ({"n_members": 601}, "Lower n_members"),
        ({"class_weight": "even"}, "class_weight"),
        ({"categorical_features": ["town"]}, "town"),
        ({"text_features": ["town"]}, "text_features names 'town'"),
        ({"max_time": 0}, "max_time"),
        ({"batch_size": 0.5}, "batch_size"),
        ({"lr": -1}, "lr"),
        ({"module": netwrap.MLP}, "requires `cardinalities`"),
        ({"module__hiden": 8}, "Did you mean 'module__hidden'"),
        ({"n_member": 3}, "Did you mean 'n_members'"),
        ({"cv": 3, "n_members": 4}, "cv has 3 splits"),
    ],
)
def test_wrong_settings_are_named(settings, message):
    model = TabularClassifier(**settings)
    with pytest.raises(ValueError, match=message):
        model.fit(X, labels(Y))
    with pytest.raises(NotFittedError):
        model.predict(X)


def test_the_work_grows_no_faster_than_the_rows():
    epochs = [budget_for(np.ones(n)).max_epochs for n in (5000, 10**4, 10**5, 10**6)]
    assert epochs == sorted(epochs, reverse=True) and epochs[-1] >= 10


_FOLDS = "repeated rows fall into several folds, and a weighted row into one"
_ORDER = "a matrix product sums in another order for other rows; the check allows only 1e-7"
EXPECTED = {
    "check_sample_weight_equivalence_on_dense_data": _FOLDS,
    "check_methods_sample_order_invariance": _ORDER,
    "check_methods_subset_invariance": _ORDER,
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "settings", [{"n_members": 2, "max_epochs": 6}, pytest.param({}, marks=pytest.mark.slow)]
)
def test_scikit_learns_checks(kind, settings):
    results = estimator_checks.check_estimator(
        kind(**settings), expected_failed_checks=EXPECTED, on_fail=None, on_skip=None
    )
    assert len(results) > 50
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}


@pytest.mark.parametrize(
    ("kind", "metric"), [(TabularClassifier, accuracy_score), (TabularRegressor, r2_score)]
)
def test_score_takes_the_targets_that_fit_takes(kind, metric):
    y, weight = (Y > 0).astype(int), np.arange(len(Y))
    model = kind(**QUICK).fit(X, pd.Series(y, dtype=object))
    expected = metric(y, model.predict(X).astype(float), sample_weight=weight)
    assert model.score(X, pd.Series(y, dtype=object), weight) == pytest.approx(expected)


def test_weights_that_leave_one_class_are_refused():
    with pytest.raises(ValueError, match="sample_weight leaves only one class"):
        TabularClassifier().fit(X, Y > 0, sample_weight=Y > 0)
