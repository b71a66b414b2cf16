"""The open recipe: held-out rows, losses, modules, and ending early."""

import io
import itertools
import pickle

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, TimeSeriesSplit
from torch import nn

import netwrap
from netwrap import TabularClassifier, TabularRegressor
from netwrap._ensembles.tables import base, recipe
from tests.ensembles.tables.support import QUICK, X_NEW, Y_NEW, X, Y, labels


def reloaded(model, **params):
    model.save(file := io.BytesIO())
    return netwrap.load(io.BytesIO(file.getvalue()), **params)


# Held-out rows


def test_validation_rows_select_the_epoch_and_never_train():
    model = TabularRegressor(**QUICK).fit(X, Y, X_val=X_NEW, y_val=Y_NEW)
    assert model.held_out_score_ == pytest.approx(model.score(X_NEW, Y_NEW), abs=0.01)
    assert model.held_out_score_ > 0.8 and not hasattr(model, "oof_prediction_")
    misled = TabularRegressor(**QUICK).fit(X, Y, X_val=X_NEW, y_val=-Y_NEW)
    assert misled.best_epoch_ == 1 < model.best_epoch_
    assert misled.history_[0, "train_loss"] == model.history_[0, "train_loss"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"y_val": labels(Y)}, "without X_val"),
        ({"X_val": X}, "without y_val"),
        ({"X_val": X, "y_val": labels(Y), "groups": range(600)}, "Leave out cv and groups"),
        ({"X_val": X, "y_val": labels(Y)[:5]}, "inconsistent"),
        ({"X_val": X[:1], "y_val": ["odd"]}, "odd"),
    ],
)
def test_wrong_validation_rows_are_refused(arguments, words):
    with pytest.raises(ValueError, match=words):
        TabularClassifier(**QUICK).fit(X, labels(Y), **arguments)


def test_each_split_of_cv_has_its_member():
    model = TabularRegressor(cv=KFold(3), max_epochs=20, random_state=0).fit(X, Y)
    assert model.linear_share_ == 0
    for net, (_, rows) in zip(model.estimators_, KFold(3).split(X), strict=True):
        own = net.predict(model.encode(X.iloc[rows]))
        np.testing.assert_allclose(model.oof_prediction_[rows], own, rtol=1e-5, atol=1e-6)


def test_cv_keeps_groups_apart_or_is_refused():
    groups = np.arange(600) % 30
    TabularRegressor(cv=GroupKFold(2), max_epochs=1).fit(X, Y, groups=groups)
    with pytest.raises(ValueError, match="both sides"):
        TabularRegressor(cv=2, max_epochs=1).fit(X, Y, groups=groups)


def test_after_a_time_series_split_the_latest_rows_are_learned():
    is_latest = np.arange(600) >= 480
    rows = X.assign(city=X["city"].where(~is_latest | (X.index % 2 == 0), "Rome"))
    y = Y + 3 * (rows["city"] == "Rome")
    model = TabularRegressor(cv=TimeSeriesSplit(4), max_epochs=30, random_state=0).fit(rows, y)
    assert np.isnan(model.oof_prediction_).tolist() == [True] * 120 + [False] * 480
    assert r2_score(y[480:], model.oof_prediction_[480:]) < 0.5 < model.score(rows[480:], y[480:])


# Losses


def test_the_absolute_error_gives_the_median():
    y = np.random.default_rng(0).lognormal(0, 1, 900)
    constant = np.zeros((900, 1))
    for loss, wanted in ("absolute_error", np.median(y)), ("squared_error", y.mean()):
        model = TabularRegressor(loss=loss, random_state=0).fit(constant, y)
        assert model.predict(constant[:1])[0] == pytest.approx(wanted, rel=0.1)


@pytest.mark.parametrize("unit", [0.3, 1e4])
def test_the_poisson_loss_learns_rates_of_any_size(unit):
    y = np.random.default_rng(0).poisson(unit * np.exp(Y / 2))
    model = TabularRegressor(loss="poisson", **QUICK | {"max_epochs": 25}).fit(X, y)
    predicted = model.predict(X_NEW)
    assert predicted.min() > 0 and r2_score(unit * np.exp(Y_NEW / 2), predicted) > 0.6
    np.testing.assert_allclose(model.predict(X_NEW[:3]), predicted[:3], rtol=1e-5)
    for twin in reloaded(model), pickle.loads(pickle.dumps(model)):
        np.testing.assert_array_equal(twin.predict(X_NEW), predicted)
    np.testing.assert_allclose(model.to_module()(*model.encode(X_NEW)).detach(), predicted, 1e-4)


def test_wrong_losses_are_refused():
    for loss, words in ("poisson", "no negative"), ("huber", "'absolute_error'"):
        with pytest.raises(ValueError, match=words):
            TabularRegressor(loss=loss).fit(X, Y)


# Modules


class Normed(nn.Module):
    def __init__(self, in_features, cardinalities, out_features, width=16):
        super().__init__()
        self.embeddings = nn.ModuleList(nn.Embedding(n, 3) for n in cardinalities)
        self.hidden = nn.Linear(in_features + 3 * len(cardinalities), width)
        self.norm = nn.BatchNorm1d(width)
        self.head = nn.Linear(width, out_features)

    def forward(self, numbers, categories):
        found = [table(categories[:, i]) for i, table in enumerate(self.embeddings)]
        return self.head(self.norm(self.hidden(torch.cat([numbers, *found], 1))).relu())


def test_a_module_of_ones_own():
    model = TabularClassifier(Normed, module__width=12, **QUICK | {"max_epochs": 25})
    model.fit(X, labels(Y))
    module = model.estimators_[0].module_
    assert model.score(X_NEW, labels(Y_NEW)) > 0.7 and module.head.in_features == 12
    steps_per_epoch = model.estimators_[0]._fitted().progress.step / len(model.history_)
    assert module.norm.num_batches_tracked == model.best_epoch_ * steps_per_epoch
    twin = reloaded(model, module=Normed)
    np.testing.assert_array_equal(twin.predict_proba(X_NEW[:3]), model.predict_proba(X_NEW[:3]))


def test_a_search_tunes_the_recipe():
    grid = {"module__hidden": [(8,)], "lr": [1e-6, 0.02], "batch_size": [50]}
    search = GridSearchCV(TabularRegressor(**QUICK), grid, cv=2).fit(X, Y)
    net = search.best_estimator_.estimators_[0]
    assert (net.batch_size, net.module_.layers[0].out_features) == (50, 8)
    assert net.lr == search.best_params_["lr"] == 0.02
    assert clone(search.best_estimator_).get_params()["module__hidden"] == (8,)


# Ending early


@pytest.fixture
def ticking(monkeypatch):
    """A clock on which each look at it takes a second."""
    clock = type("Clock", (), {"monotonic": itertools.count().__next__})
    monkeypatch.setattr(base, "time", clock)
    monkeypatch.setattr(recipe, "time", clock)
    return clock


def test_max_time_ends_the_fit_with_the_best_weights_so_far(ticking):
    model = TabularRegressor(max_time=400, **QUICK | {"max_epochs": 500}).fit(X, Y)
    assert ticking.monotonic() < 400 and model.best_epoch_ <= len(model.history_) < 25
    assert model.score(X_NEW, Y_NEW) > 0.7 and np.isfinite(model.oof_prediction_).all()
    n_bytes = sum(p.nbytes for net in model.estimators_ for p in net.module_.parameters())
    assert len(pickle.dumps(model)) < 3 * n_bytes  # as a view, each tensor would hold all


def test_max_time_leaves_time_to_learn_from_the_latest_rows(ticking):
    y = Y + 3 * (X.index >= 480)
    rows = X.assign(is_late=X.index >= 480)
    model = TabularRegressor(cv=TimeSeriesSplit(4), max_time=1500, max_epochs=500, random_state=0)
    model.fit(rows, y)
    assert ticking.monotonic() < 1500 and model.score(rows[480:], y[480:]) > 0.5


def test_the_held_out_score_knows_no_class_weights():
    y = Y > 1
    model = TabularClassifier(class_weight="balanced", **QUICK).fit(X, y)
    assert model.held_out_score_ == pytest.approx(np.mean(model.oof_prediction_.argmax(1) == y))
    assert model._repr_mimebundle_() and model._findings.importances is None


def test_max_time_may_end_the_first_epoch(ticking):
    with pytest.warns(ConvergenceWarning, match="within its first epoch"):
        model = TabularClassifier(max_time=12, **QUICK).fit(X, labels(Y))
    assert np.isfinite(model.predict_proba(X_NEW)).all() and model._repr_mimebundle_()


@pytest.mark.parametrize("n_members", [2, 3])  # two train one after the other
def test_ctrl_c_keeps_the_best_weights_and_goes_on(monkeypatch, n_members):
    begin = recipe.ScheduleWithEMA.on_epoch_begin

    def interrupt(self, ctx):
        begin(self, ctx)
        if ctx.epoch == 25:
            raise KeyboardInterrupt

    monkeypatch.setattr(recipe.ScheduleWithEMA, "on_epoch_begin", interrupt)
    model = TabularRegressor(n_members=n_members, max_epochs=100, random_state=0)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, Y)
    assert model.best_epoch_ < 25 and model.score(X_NEW, Y_NEW) > 0.7
    assert reloaded(model).predict_interval(X_NEW).shape == (400, 2)


def test_ctrl_c_before_the_first_step_leaves_no_model(monkeypatch):
    def interrupt(self, ctx):
        raise KeyboardInterrupt

    monkeypatch.setattr(recipe.ScheduleWithEMA, "on_epoch_begin", interrupt)
    model = TabularRegressor(**QUICK)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, Y)
    with pytest.raises(NotFittedError):
        model.predict(X)


def test_a_member_that_stops_sooner_than_the_one_before_is_kept():
    rows = np.arange(600)
    y = np.where(rows < 300, Y, 30 * np.random.default_rng(0).normal(size=600))
    clean, noisy = rows[:300], rows[300:]
    cv = [(clean[:250], clean[250:]), (np.r_[clean[250:], noisy[:100]], noisy[100:])]
    model = TabularRegressor(cv=cv, random_state=0).fit(X, y)
    assert np.isfinite(model.oof_prediction_[np.r_[clean[250:], noisy[100:]]]).all()
