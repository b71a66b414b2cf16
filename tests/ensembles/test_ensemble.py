"""Nets that differ by seed or fold."""

import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.special import softmax
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.metrics import accuracy_score, log_loss, r2_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks
from torch import nn
from torch.utils.data import TensorDataset

from netwrap import (
    CheckpointEnsemble,
    NeuralNet,
    NeuralNetClassifier,
    NeuralNetEnsemble,
    NeuralNetRegressor,
    Rows,
    pad_sequences,
)
from netwrap._ensembles import ensemble as source
from netwrap._ensembles.folds import assign_folds
from netwrap.callbacks import Checkpoint, EarlyStopping
from tests.estimators.test_sklearn_checks import failed_checks
from tests.support import classifier, loader, stack, weights

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.a, self.b = nn.Linear(5, 8), nn.Linear(8, 2), nn.Linear(8, 1)

    def forward(self, x):
        hidden = torch.tanh(self.trunk(x))
        return {"a": self.a(hidden), "b": self.b(hidden)}


class TwoHeaded(NeuralNet):
    def get_loss(self, y_pred, batch):
        return (y_pred["a"] + y_pred["b"] - batch.y).square().mean()


class OnTables(nn.Module):
    def __init__(self, in_features, cardinalities, out_features):
        super().__init__()
        self.embeddings = nn.ModuleList(nn.Embedding(count, 2) for count in cardinalities)
        self.head = nn.Linear(in_features + 2 * len(cardinalities), out_features)

    def forward(self, numbers, categories):
        parts = [embed(categories[:, i]) for i, embed in enumerate(self.embeddings)]
        return self.head(torch.cat([numbers, *parts], 1))


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    size, town = rng.lognormal(size=200), rng.zipf(1.5, 200) % 30
    X = pd.DataFrame({"size": size, "town": [f"town {each}" for each in town]})
    X["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(900, size=200), "D")
    return X.mask(rng.random(X.shape) < 0.05), (size + town % 2)[:, None]


def regressor(**params):
    return NeuralNetRegressor(**{"module__hidden": 16, "max_epochs": 8, "lr": 0.03} | params)


def held_rows(member):
    return next(member.valid_split.split())[1]


@pytest.fixture
def ways(monkeypatch):
    """How each member was trained."""
    seen, fit_many = [], source.fit_many

    def recording(fits):
        for fit in fit_many(fits):
            seen.append(fit.how)
            yield fit

    monkeypatch.setattr(source, "fit_many", recording)
    return seen


@pytest.mark.parametrize("folds", [False, True])
def test_packed_members_are_those_of_separate_fits(blobs, ways, folds):
    X, y = (each[:299] for each in blobs)  # folds of unequal size
    weight = np.random.default_rng(0).integers(0, 3, 299)
    net = classifier(callbacks=[EarlyStopping(patience=2)], precision="64")
    ensemble = NeuralNetEnsemble(net, 4, folds=folds).fit(X, y, weight)
    alone = [clone(member).fit(X, y, weight) for member in ensemble.estimators_]
    assert ways == ["packed"] * 4 and not hasattr(net, "module_")
    assert len({weights(each.module_).tobytes() for each in alone}) == 4
    expected = np.mean([each.predict_proba(X) for each in alone], 0)
    np.testing.assert_allclose(ensemble.predict_proba(X), expected, atol=1e-8)
    assert ensemble.score(X, y, weight) == accuracy_score(
        y, expected.argmax(1), sample_weight=weight
    )


def test_a_member_never_trains_on_the_rows_that_it_predicts(blobs):
    X, y = blobs[0], blobs[0] @ np.arange(10.0).reshape(5, 2)
    ensemble = NeuralNetEnsemble(regressor(precision="64"), 3, folds=True).fit(X, y)
    held = [held_rows(member) for member in ensemble.estimators_]
    assert sorted(np.concatenate(held)) == list(range(300))
    for member, rows in zip(ensemble.estimators_, held, strict=True):
        rest = np.delete(np.arange(300), rows)
        blind = clone(member).set_params(valid_split=None).fit(X[rest], y[rest])
        np.testing.assert_allclose(ensemble.oof_prediction_[rows], blind.predict(X[rows]), 1e-6)
    assert not hasattr(ensemble.set_params(folds=False).fit(X, y), "oof_prediction_")


@given(st.lists(st.integers(1, 30), min_size=2, max_size=5), st.integers(2, 5), st.integers(0, 99))
def test_folds_share_out_each_class_and_leave_it_to_every_member(sizes, count, seed):
    y = np.random.default_rng(seed).permutation(np.repeat(range(len(sizes) + 1), [*sizes, 10]))
    fold = assign_folds(classifier(), {"X": y[:, None], "y": y}, y[:, None], count, seed)
    for label, size in enumerate(sizes):
        own = fold[y == label]
        assert own[0] == -1 if size == 1 else np.ptp(np.bincount(own, minlength=count)) <= 1


@pytest.mark.parametrize("make", [classifier, regressor])
def test_folds_keep_groups_together(blobs, make):
    groups = np.array([f"patient {i % 20}" for i in range(300)])
    ensemble = NeuralNetEnsemble(make(max_epochs=1), 4, folds=True).fit(*blobs, groups=groups)
    held = [set(groups[held_rows(member)]) for member in ensemble.estimators_]
    assert sum(map(len, held)) == len(set.union(*held)) == 20


def test_the_only_row_of_a_class_has_no_out_of_fold_prediction(blobs):
    X, y = blobs[0], np.array(["a", "b", "c", "rare"])[[3, *blobs[1][1:]]]
    ensemble = NeuralNetEnsemble(classifier(), 3, folds=True).fit(X, y)
    assert ensemble.classes_.tolist() == ["a", "b", "c", "rare"]
    assert np.isnan(ensemble.oof_prediction_).any(1).tolist() == [True] + [False] * 299
    assert (ensemble.predict(X) == y).mean() > 0.95


def test_rows_without_weight_change_nothing(blobs):
    (X, y), kept = blobs, np.arange(300) % 4 > 0
    ensemble = NeuralNetEnsemble(classifier(precision="64"), 3, folds=True)
    weighted, dropped = clone(ensemble).fit(X, y, kept), ensemble.fit(X[kept], y[kept])
    np.testing.assert_allclose(weighted.oof_prediction_[kept], dropped.oof_prediction_, atol=1e-8)
    assert np.isfinite(weighted.oof_prediction_).all()


@pytest.mark.parametrize("kind", ["frame", "sparse", "list", "dict", "rows", "dataset"])
def test_any_container_gives_the_same_folds_and_predictions(blobs, kind):
    X, y = blobs
    data = {
        "frame": (pd.DataFrame(X, np.arange(300)[::-1], list("abcde")), pd.Series(y)),
        "sparse": (sparse.coo_array(X), y),
        "list": (X.tolist(), y.tolist()),
        "dict": ({"input": X}, y),
        "rows": (Rows({"input": X}), y),
        "dataset": (TensorDataset(torch.tensor(X), torch.tensor(y)),),
    }[kind]
    ensemble = NeuralNetEnsemble(classifier(stack, max_epochs=2), 2, folds=True)
    expected = clone(ensemble).fit(X, y).oof_prediction_
    np.testing.assert_allclose(ensemble.fit(*data).oof_prediction_, expected, atol=1e-4)
    assert hasattr(ensemble, "feature_names_in_") == (kind == "frame")


def test_the_spread_is_that_between_the_members(blobs):
    X, y = blobs[0], 100 * blobs[0][:, 0]
    ensemble = NeuralNetEnsemble(regressor(), 3).fit(X, y)
    each = [member.predict(X) for member in ensemble.estimators_]
    mean, std = ensemble.predict(X, return_std=True)
    np.testing.assert_allclose([mean, std], [np.mean(each, 0), np.std(each, 0)], atol=1e-3)
    assert ensemble.score(X, y) == pytest.approx(r2_score(y, mean))
    assert is_regressor(ensemble) and not hasattr(ensemble, "predict_proba")


def test_gaussian_members_give_the_spread_of_their_mixture(blobs, ways):
    X, y = blobs[0], 100 * blobs[0][:, :2]
    ensemble = NeuralNetEnsemble(regressor(criterion=nn.GaussianNLLLoss, max_epochs=2), 3).fit(X, y)
    each = np.array([member.predict(X[:4], return_std=True) for member in ensemble.estimators_])
    draws = np.random.default_rng(0).normal(each[:, 0], each[:, 1], (20_000, 3, 4, 2))
    mean, std = ensemble.predict(X[:4], return_std=True)
    np.testing.assert_allclose(std, draws.std((0, 1)), 0.015)
    np.testing.assert_allclose(mean, ensemble.predict(X[:4]), atol=1e-3)
    assert ways == ["packed"] * 3


def test_quantiles_are_averaged(blobs, ways):
    X, y = blobs[0], blobs[0][:, 0]
    ensemble = NeuralNetEnsemble(regressor(quantiles=[0.1, 0.9]), 3, folds=True).fit(X, y)
    each = [member.predict_quantiles(X) for member in ensemble.estimators_]
    np.testing.assert_allclose(ensemble.predict_quantiles(X), np.mean(each, 0), atol=1e-5)
    assert ways == ["packed"] * 3 and ensemble.oof_prediction_.shape == (300,)


@pytest.mark.parametrize("kind", [NeuralNetRegressor, NeuralNet])
def test_each_member_encodes_a_raw_table_by_its_own_rows(table, ways, kind):
    X, y = table
    net = kind(OnTables, max_epochs=3, lr=0.03, precision="64", random_state=0)
    ensemble = NeuralNetEnsemble(net.set_params(predict_batch_size=70), 3, folds=True).fit(X, y)
    each = [clone(member).fit(X, y).predict(X) for member in ensemble.estimators_]
    assert ways == ["packed"] * 3 and ensemble.feature_names_in_.tolist() == list(X)
    np.testing.assert_allclose(ensemble.predict(X), np.mean(each, 0), atol=1e-8)
    for member, own in zip(ensemble.estimators_, each, strict=True):
        rows = held_rows(member)
        np.testing.assert_allclose(ensemble.oof_prediction_[rows], own[rows], atol=1e-8)
    errors = np.square(np.mean(each, 0) - y).mean()
    expected = -errors if kind is NeuralNet else 1 - errors / y.var()
    assert ensemble.score(X, y) == pytest.approx(expected)


def test_checkpoints_with_other_encodings_share_outputs_but_not_weights(table, tmp_path):
    X, y = table
    net, outputs = NeuralNet(OnTables, max_epochs=1, random_state=0), []
    for number, factor in enumerate((1, 5)):
        outputs.append(net.fit(X.assign(size=X["size"] * factor), y).predict(X))
        net.save(tmp_path / f"{number}.pt")
    ensemble = CheckpointEnsemble(net, tmp_path).fit()
    np.testing.assert_allclose(ensemble.predict(X), np.mean(outputs, 0), atol=1e-5)
    with pytest.raises(ValueError, match="encode tables differently"):
        ensemble.average_weights()
    CheckpointEnsemble(
        net, [tmp_path / "0.pt", shutil.copy(tmp_path / "0.pt", tmp_path / "2.pt")]
    ).fit().average_weights()


def test_each_head_of_a_subclass_is_averaged(blobs):
    X, y = blobs[0], blobs[0][:, :2]
    ensemble = NeuralNetEnsemble(TwoHeaded(TwoHeads, max_epochs=2), 3, folds=True).fit(X, y)
    mean, std = ensemble.predict(X, return_std=True)
    each = [member.predict(X)["b"] for member in ensemble.estimators_]
    np.testing.assert_allclose([mean["b"], std["b"]], [np.mean(each, 0), np.std(each, 0)], 0, 1e-5)
    assert ensemble.oof_prediction_["a"].shape == (300, 2)
    expected = -np.square(mean["a"] + mean["b"] - y).mean()
    assert ensemble.score(X, y) == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize("ragged", [False, True])
def test_labels_per_token_are_scored_by_the_mean_of_all_members(ragged, tmp_path):
    rng = np.random.default_rng(0)
    X = [rng.integers(9, size=rng.integers(2, 6) if ragged else 4) for _ in range(30)]
    y, weight = [np.where(row == 8, 255, row % 3) for row in X], rng.random(30)
    params = {"loader__collate_fn": pad_sequences} if ragged else {}
    net = classifier(lambda: nn.Embedding(9, 3), ignore_label=255, max_epochs=1, **params)
    X, y = (X, y) if ragged else (np.array(X), np.array(y))
    ensemble = NeuralNetEnsemble(net, 3, folds=True).fit(X, y)
    mean = np.mean([np.concatenate(each.predict_proba(X)) for each in ensemble.estimators_], 0)
    labels, weights = np.concatenate(y), weight.repeat(list(map(len, y)))
    expected = np.average(mean.argmax(1) == labels, weights=weights * (labels != 255))
    assert [row.shape for row in ensemble.oof_prediction_] == [(len(row), 3) for row in y]
    for number, member in enumerate(ensemble.estimators_):
        member.save(tmp_path / f"{number}.pt")
    for each in (ensemble, CheckpointEnsemble(net, tmp_path).fit()):
        np.testing.assert_array_equal(np.concatenate(each.predict(X)), mean.argmax(1))
        assert each.score(X, y, weight) == pytest.approx(expected)
    assert ensemble.estimators_[0].score(X, y, weight) != pytest.approx(expected)


def test_a_criterion_per_head_scores_the_mean_output(blobs):
    X, y = blobs[0], {"a": blobs[1] % 2, "b": blobs[0][:, :1]}
    net = NeuralNet(TwoHeads, criterion={"a": nn.CrossEntropyLoss, "b": nn.MSELoss}, max_epochs=1)
    ensemble = NeuralNetEnsemble(net, 2, folds=True).fit(X, y)
    mean = ensemble.predict(X)
    loss = log_loss(y["a"], softmax(mean["a"], 1)) + np.square(mean["b"] - y["b"]).mean()
    assert ensemble.score(X, y) == pytest.approx(-loss, 1e-4)


def test_detectors_have_a_mean_loss_but_no_mean_prediction(blobs):
    class Detector(nn.Linear):
        def forward(self, rows, targets=None):
            boxes = [super(Detector, self).forward(row)[None] for row in rows]
            if targets is None:
                return [{"boxes": each} for each in boxes]
            wanted = torch.cat([each["boxes"] for each in targets])
            return {"loss_box": (torch.cat(boxes) - wanted).square().mean()}

    X = blobs[0][:8]
    y = [{"boxes": torch.tensor(row[None, :4])} for row in X]
    net = NeuralNet(Detector, module__out_features=4, criterion="module", max_epochs=1)
    ensemble = NeuralNetEnsemble(net, 2).fit(X, y)
    each = [member.score(X, y) for member in ensemble.estimators_]
    assert ensemble.score(X, y) == pytest.approx(np.mean(each)) and each[0] != each[1]
    with pytest.raises(ValueError, match="cannot be averaged"):
        ensemble.predict(X)


def test_multilabel_targets(blobs):
    X, y = blobs[0], (blobs[0][:, :3] > 1).astype(int)
    ensemble = NeuralNetEnsemble(classifier(), 3, folds=True).fit(X, y)
    np.testing.assert_array_equal(ensemble.predict(X), ensemble.predict_proba(X) > 0.5)
    assert ((ensemble.oof_prediction_ > 0.5) == y).mean() > 0.9


def test_both_seeds_count(blobs):
    def seeds(outer, inner):
        ensemble = NeuralNetEnsemble(classifier(max_epochs=1, random_state=inner), 2)
        members = ensemble.set_params(random_state=outer).fit(*blobs).estimators_
        return tuple(member.random_state for member in members)

    assert seeds(None, 1) == seeds(None, 1) and seeds(2, None) == seeds(2, None)
    assert len({seeds(1, 1), seeds(1, 2), seeds(2, 1), seeds(None, None), seeds(None, None)}) == 5


def test_members_resume_from_folders_of_their_own(blobs, tmp_path):
    net = classifier(callbacks=[Checkpoint(tmp_path, resume=True)], random_state=None, max_epochs=1)
    with pytest.raises(ValueError, match="Set random_state"):
        NeuralNetEnsemble(net).fit(*blobs)
    ensemble = NeuralNetEnsemble(net, 3, folds=True, random_state=0).fit(*blobs)
    ensemble.set_params(estimator__max_epochs=2).fit(*blobs)
    resumed = {each.callbacks_["Checkpoint"].resumed_from_.parent for each in ensemble.estimators_}
    assert resumed == set(tmp_path.iterdir()) and len(resumed) == 3


def test_an_instance_keeps_its_weights_and_its_copies_give_no_spread(blobs):
    X = blobs[0]
    module = stack()
    ensemble = NeuralNetEnsemble(NeuralNetRegressor(module, max_epochs=2), 2).fit(X, X[:, :3])
    np.testing.assert_array_equal(weights(module), weights(stack()))
    with pytest.raises(ValueError, match="same weights.*same_start"):
        ensemble.predict(X, return_std=True)
    too_small = ensemble.set_params(skip_checks=["same_start"]).predict(X, return_std=True)[1]
    ensemble.set_params(estimator__module=torch.nn.Linear, skip_checks=None).fit(X, X[:, :3])
    assert ensemble.predict(X, return_std=True)[1].mean() > 10 * too_small.mean()


def test_a_search_reaches_the_module_through_a_pipeline(blobs):
    pipeline = make_pipeline(StandardScaler(), NeuralNetEnsemble(classifier(), 3))
    grid = {"neuralnetensemble__estimator__module__activation": ["tanh"]}
    best = GridSearchCV(pipeline, grid, scoring="neg_log_loss", cv=2).fit(*blobs).best_estimator_
    assert is_classifier(best) and isinstance(best[-1].estimators_[2].module_[1], nn.Tanh)
    assert pickle.loads(pickle.dumps(best)).score(*blobs) > 0.95


def test_validation_rows_and_loaders_reach_the_members(blobs):
    X, y = blobs
    ensemble = NeuralNetEnsemble(classifier(), 2).fit(loader(X, y, 64), X_val=X[:9], y_val=y[:9])
    for member in ensemble.estimators_:
        loss = member.evaluate(X[:9], y[:9])["loss"]
        assert member.history_[-1]["valid_loss"] == pytest.approx(loss)


@pytest.mark.parametrize(
    ("params", "arguments", "message"),
    [
        ({"estimator": make_pipeline(classifier())}, {}, "make the ensemble its last step"),
        ({"n_members": 0}, {}, "n_members must be"),
        ({"folds": 5}, {}, "folds must be True or False"),
        ({"folds": True, "n_members": 1}, {}, "2 or more"),
        ({"folds": True, "estimator__valid_split": 0.1}, {}, "Leave out valid_split"),
        ({"folds": True}, {"X_val": np.zeros((3, 5))}, "Leave out X_val"),
        ({"folds": True}, {"groups": np.arange(300) % 3}, "a group for each of the 5"),
        ({"folds": True}, {"groups": np.arange(30)}, "inconsistent numbers"),
        ({"estimator__module__hiden": 3}, {}, "Did you mean"),
    ],
)
def test_what_cannot_work_is_refused(blobs, params, arguments, message):
    ensemble = NeuralNetEnsemble(classifier()).set_params(**params)
    with pytest.raises((TypeError, ValueError), match=message):
        ensemble.fit(*blobs, **arguments)
    with pytest.raises(NotFittedError):
        ensemble.predict(blobs[0])


@pytest.mark.parametrize(
    ("kind", "folds"),
    [
        (NeuralNetClassifier, True),
        pytest.param(NeuralNetClassifier, False, marks=pytest.mark.slow),
        pytest.param(NeuralNetRegressor, True, marks=pytest.mark.slow),
        (NeuralNetRegressor, False),
    ],
)
def test_the_checks_of_scikit_learn(kind, folds):
    net = kind(precision="64", module__hidden=16, lr=0.05, max_epochs=12)
    ensemble = NeuralNetEnsemble(net, 2, folds=folds)
    repeats = [f"check_sample_weight_equivalence_on_{each}_data" for each in ("dense", "sparse")]
    expected = dict.fromkeys(repeats * folds, "the copies of a row fall into different folds")
    assert failed_checks(ensemble, expected) == {}
    estimator_checks.check_dataframe_column_names_consistency("ensemble", ensemble)
