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
from sklearn.metrics import accuracy_score, log_loss, r2_score, recall_score
from sklearn.utils import estimator_checks

import netwrap
from netwrap import TabularClassifier, TabularRegressor
from netwrap._ensembles import ensemble
from netwrap._ensembles.tabular_recipe import budget_for

QUICK = {"n_members": 3, "max_epochs": 10, "random_state": 0}
KINDS = [TabularClassifier, TabularRegressor]


def shops(n, seed=0):
    """A frame with text, missing values and dates, and a signal in each."""
    rng = np.random.default_rng(seed)
    city, size = rng.choice(["Oslo", "Lima", "Pune", None], n), rng.lognormal(4, 0.5, n)
    day = pd.Timestamp("2020") + pd.to_timedelta(rng.integers(0, 1000, n), "D")
    signal = 2 * (city == "Lima") + 2 * np.log(size) + (day.day_of_week > 4) - 9
    with_missing = np.where(rng.random(n) < 0.05, np.nan, size)
    return pd.DataFrame({"city": city, "size": with_missing, "day": day}), signal + rng.normal(
        0, 0.3, n
    )


X, Y = shops(600)
X_NEW, Y_NEW = shops(400, seed=1)


def labels(y):
    return np.array(["low", "mid", "top"])[np.digitize(y, [-1, 0.5])]


@pytest.fixture(scope="module", params=KINDS)
def fitted(request):
    y = labels(Y) if request.param is TabularClassifier else 1e5 + 100 * Y
    model = request.param(**QUICK | {"max_epochs": 25}).fit(X, y)
    return model, getattr(model, "predict_proba", model.predict)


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
        assert model.score(X_NEW, 1e5 + 100 * Y_NEW) > theirs


def test_it_is_the_mean_of_its_members(fitted):
    model, predict = fitted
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
    assert len(pickle.dumps(model)) < 1.5 * n_bytes  # no optimizers, and no other epochs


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
    hows, fit_many = [], ensemble.fit_many
    monkeypatch.setattr(
        ensemble, "fit_many", lambda fits: [hows.append(x.how) or x for x in fit_many(fits)]
    )
    y = np.random.default_rng(2).random(len(X)) < 0.3
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = TabularClassifier(n_members=4, random_state=0, verbose=1).fit(X, y)
    (epochs,) = {net.n_iter_ for net in model.estimators_}
    assert hows == ["packed"] * 4
    assert model.best_epoch_ < epochs < model.estimators_[0].max_epochs / 2
    assert np.abs(model.predict_proba(X_NEW)[:, 1] - y.mean()).mean() < 0.07
    assert f"{4 * epochs}/{4 * epochs}" in capsys.readouterr().err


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
