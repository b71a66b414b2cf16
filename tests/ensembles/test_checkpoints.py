"""CheckpointEnsemble, against members that are loaded and averaged by hand."""

import copy
import io
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.metrics import get_scorer, log_loss, r2_score, roc_auc_score
from sklearn.model_selection import cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

import netwrap
from netwrap import (
    CheckpointEnsemble,
    NeuralNet,
    NeuralNetClassifier,
    NeuralNetEnsemble,
    NeuralNetGAN,
    NeuralNetRegressor,
)
from netwrap.callbacks import Checkpoint, EarlyStopping
from tests.support import classifier, stack, weights

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def saved(folder, nets):
    for number, net in enumerate(nets):
        net.save(folder / f"{number}.pt")
    return nets


def regressor(**params):
    return NeuralNetRegressor(module__hidden=(8,), max_epochs=3, lr=0.02, random_state=0, **params)


@pytest.fixture
def run(blobs, tmp_path):
    """A net that has kept each of its four epochs, and those epochs loaded one by one."""
    keeping = Checkpoint(tmp_path, keep=None, monitor="valid_loss")
    scoring = ["accuracy", "neg_log_loss"]
    net = classifier(max_epochs=4, lr=0.01, scoring=scoring, callbacks=[keeping]).fit(*blobs)
    return net, [clone(net).load(path) for path in sorted(tmp_path.glob("*/epoch-*.pt"))]


@pytest.mark.parametrize(
    ("options", "share"),
    [
        ({}, lambda row: 1),
        ({"weights": [0, 1, 2, 5]}, lambda row: [0, 1, 2, 5][row["epoch"] - 1]),
        ({"weights": "score"}, lambda row: 1 / row["valid_loss"]),
        ({"weights": "score", "monitor": "valid_accuracy"}, lambda row: row["valid_accuracy"]),
        ({"weights": "score", "monitor": "valid_neg_log_loss"}, lambda row: 1 / row["valid_loss"]),
        ({"weights": "score", "monitor": "epoch", "mode": "max"}, lambda row: row["epoch"]),
    ],
)
def test_probabilities_are_the_weighted_mean(run, blobs, tmp_path, options, share):
    (net, epochs), (X, y) = run, blobs
    ensemble = CheckpointEnsemble(net, tmp_path, **options).fit()
    shares = np.array([share(row) for row in net.history_])
    expected = np.average([each.predict_proba(X) for each in epochs], 0, shares)
    assert [path.name for path in ensemble.paths_] == [f"epoch-00000{n}.pt" for n in (1, 2, 3, 4)]
    np.testing.assert_allclose(ensemble.weights_, shares / shares.sum(), rtol=1e-5)
    np.testing.assert_allclose(ensemble.predict_proba(X), expected, atol=1e-6)
    np.testing.assert_array_equal(ensemble.predict(X), expected.argmax(1))
    right = expected.argmax(1) == y
    assert ensemble.score(X, y, y + 1) == pytest.approx(np.average(right, weights=y + 1))


def test_every_kept_epoch_is_scored_on_new_data(run, blobs, tmp_path):
    (net, epochs), X, y = run, blobs[0] + 0.5, blobs[1]
    rows = CheckpointEnsemble(net, tmp_path).fit().evaluate_members(X, y)
    assert [row["epoch"] for row in rows] == [1, 2, 3, 4]
    for row, each in zip(rows, epochs, strict=True):
        assert row["score"] == row["accuracy"] == np.mean(each.predict(X) == y)
        assert row["loss"] == pytest.approx(log_loss(y, each.predict_proba(X)), rel=1e-5)


def test_files_folders_and_patterns(run, tmp_path):
    net, folder = run[0], run[0].callbacks_["Checkpoint"].folder_

    def names(checkpoints):
        return [path.name for path in CheckpointEnsemble(net, checkpoints).fit().paths_]

    assert names(f"{tmp_path}/*/best.pt") == ["best.pt"]
    assert names([folder / "epoch-000003.pt", folder]) == [f"epoch-00000{n}.pt" for n in "3124"]
    (folder / f"epoch-00000{np.argmin(net.history_[:, 'valid_loss']) + 1}.pt").unlink()
    assert names(str(folder))[0] == "best.pt"
    with pytest.raises(FileNotFoundError, match="No checkpoint at"):
        names([folder, tmp_path / "typo"])
    with pytest.raises(ValueError, match="is empty"):
        names([])


def test_folds_of_a_cross_validation(blobs, tmp_path):
    X, y = blobs
    net = classifier(max_epochs=2, callbacks=[Checkpoint(tmp_path)])
    folds = cross_validate(net, X, y, cv=3, return_estimator=True)["estimator"]
    expected = np.mean([fold.predict_proba(X) for fold in folds], 0)
    ensemble = CheckpointEnsemble(net, tmp_path).fit()
    np.testing.assert_allclose(ensemble.predict_proba(X), expected, atol=1e-6)
    assert not hasattr(net, "module_")


def test_a_restored_epoch_is_weighed_by_its_own_score(blobs, tmp_path):
    X, y = blobs
    net = classifier(callbacks=[EarlyStopping(patience=2)])
    nets = [clone(net).fit(X, y, X_val=X, y_val=(y + shift) % 3) for shift in (0, 1)]
    losses = np.array([each.evaluate(X, (y + n) % 3)["loss"] for n, each in enumerate(nets)])
    assert losses[1] < nets[1].history_[-1, "valid_loss"]
    saved(tmp_path, nets)
    ensemble = CheckpointEnsemble(net, tmp_path, weights="score").fit()
    np.testing.assert_allclose(ensemble.weights_, (1 / losses) / (1 / losses).sum(), rtol=1e-5)
    assert ensemble.evaluate_members(X, y)[1]["epoch"] == 1


def test_members_with_different_classes_are_aligned(blobs, tmp_path):
    X, y = blobs[0], np.array(["a", "b", "long"])[blobs[1]]
    no_a, no_long = saved(tmp_path, [classifier().fit(X[y != c], y[y != c]) for c in ("a", "long")])
    ensemble = CheckpointEnsemble(classifier(), tmp_path).fit()
    expected = np.zeros((300, 3))
    expected[:, 1:] += no_a.predict_proba(X) / 2
    expected[:, :2] += no_long.predict_proba(X) / 2
    assert ensemble.classes_.tolist() == ["a", "b", "long"]
    np.testing.assert_allclose(ensemble.predict_proba(X), expected, atol=1e-6)
    np.testing.assert_array_equal(ensemble.predict(X), ensemble.classes_[expected.argmax(1)])
    for method in (ensemble.average_weights, ensemble.forward):
        with pytest.raises(ValueError, match="different classes"):
            method(X)


def test_members_with_different_target_scales_answer_in_the_targets_units(blobs, tmp_path):
    X, y = blobs[0], 100 * blobs[0][:, :2] + 1000
    nets = saved(tmp_path, [regressor().fit(X[rows], y[rows]) for rows in (y[:, 0] > 1100, ...)])
    ensemble = CheckpointEnsemble(regressor(), tmp_path, weights=[1, 3]).fit()
    expected = 0.25 * nets[0].predict(X) + 0.75 * nets[1].predict(X)
    np.testing.assert_allclose(ensemble.predict(X), expected, rtol=1e-6)
    assert ensemble.score(X, y) == pytest.approx(r2_score(y, expected))
    assert is_regressor(ensemble) and not hasattr(ensemble, "predict_proba")
    with pytest.raises(ValueError, match="different target scales"):
        ensemble.average_weights()


def test_multilabel(blobs, tmp_path):
    X, y = blobs[0], blobs[0][:, :3] > 0.5
    nets = saved(tmp_path, [classifier(max_epochs=n).fit(X, y) for n in (1, 5)])
    predicted = CheckpointEnsemble(classifier(), tmp_path).fit().predict(X)
    np.testing.assert_array_equal(predicted, sum(net.predict_proba(X) for net in nets) > 1)
    assert predicted.dtype == bool


class Heads(nn.Module):
    def __init__(self, with_index=False):
        super().__init__()
        self.main, self.side, self.with_index = nn.Linear(5, 1), nn.Linear(5, 2), with_index

    def forward(self, x):
        side = self.side(x)
        return {"main": self.main(x), "more": (side, side.argmax(1) if self.with_index else None)}


def test_each_head_is_averaged(blobs, tmp_path):
    X, y, net = blobs[0], blobs[0][:, :1], NeuralNet(Heads, max_epochs=1)
    nets = saved(tmp_path, [clone(net).set_params(random_state=n).fit(X, y) for n in range(3)])
    ensemble, outputs = CheckpointEnsemble(net, tmp_path).fit(), [n.predict(X) for n in nets]
    main = np.mean([output["main"] for output in outputs], 0)
    side = np.mean([output["more"][0] for output in outputs], 0)
    for mean in (ensemble.predict(X), ensemble.forward(X)):
        np.testing.assert_allclose(mean["main"], main, atol=1e-6)
        np.testing.assert_allclose(mean["more"][0], side, atol=1e-6)
    assert ensemble.score(X, y) == pytest.approx(-np.mean((main - y) ** 2), rel=1e-5)
    with pytest.raises(ValueError, match="only floats can be averaged"):
        ensemble.set_params(estimator__module__with_index=True).fit().predict(X)


def test_members_that_do_not_match_are_refused(blobs, tmp_path):
    X, y = blobs
    frame = pd.DataFrame(X, columns=list("abcde"))
    for other, message in [
        ((frame[list("bacde")], y), "different features"),
        ((frame, y.astype(str)), "cannot be aligned"),
        ((frame, np.eye(3, dtype=int)[y]), "cannot be aligned"),
    ]:
        saved(tmp_path, [classifier(max_epochs=1).fit(*data) for data in ((frame, y), other)])
        with pytest.raises(ValueError, match=message):
            CheckpointEnsemble(classifier(), tmp_path).fit()
    with pytest.raises(ValueError, match="another architecture"):
        CheckpointEnsemble(NeuralNetClassifier(), tmp_path).fit()
    saved(tmp_path, [regressor().fit(X, target) for target in (X[:, 0], X[:, :1])])
    with pytest.raises(ValueError, match=r"\(300,\).*\(300, 1\)"):
        CheckpointEnsemble(regressor(), tmp_path).fit().predict(X)


def test_bad_parameters_are_named(run, tmp_path):
    for options, message in [
        ({"weights": "best"}, "'uniform', 'score' or a list"),
        ({"weights": [1, 2]}, "each of the 4 checkpoints"),
        ({"weights": [1, -1, 1, 1]}, "0 or more"),
        ({"weights": [0, 0, 0, 0]}, "not all 0"),
        ({"weights": "score", "monitor": "valid_f1"}, "needs 'valid_f1'"),
        ({"weights": "score", "monitor": "epoch"}, "mode='max'"),
        ({"weights": "score", "mode": "low"}, "mode must be"),
        ({"weights": "score", "monitor": "valid_neg_log_loss", "mode": "min"}, "negative"),
    ]:
        with pytest.raises(ValueError, match=message):
            CheckpointEnsemble(run[0], tmp_path, **options).fit()
    with pytest.raises(TypeError, match="last step"):
        CheckpointEnsemble(make_pipeline(run[0]), tmp_path).fit()
    with pytest.raises(NotFittedError, match=r"fit\(\)"):
        CheckpointEnsemble(run[0], tmp_path).predict([[0] * 5])


def test_it_is_a_scikit_learn_predictor(blobs, tmp_path):
    X, y = pd.DataFrame(blobs[0], columns=list("abcde")), blobs[1] == 0
    net = classifier(max_epochs=2, callbacks=[Checkpoint(tmp_path / "runs", keep=2)])
    make_pipeline(StandardScaler().set_output(transform="pandas"), net).fit(X, y)
    ensemble = clone(CheckpointEnsemble(net, tmp_path / "runs"))
    pipe = make_pipeline(StandardScaler().set_output(transform="pandas"), ensemble).fit(X, y)
    shutil.rmtree(tmp_path / "runs")
    assert is_classifier(ensemble) and ensemble.feature_names_in_.tolist() == list("abcde")
    expected = roc_auc_score(y, pipe.predict_proba(X)[:, 1])
    assert get_scorer("roc_auc")(pickle.loads(pickle.dumps(pipe)), X, y) == expected > 0.9
    with pytest.raises(ValueError, match="same order"):
        ensemble.predict(X[list("bacde")])


def test_average_weights_is_one_ordinary_net(run, blobs, tmp_path):
    (net, epochs), X = run, blobs[0]
    ensemble = CheckpointEnsemble(net, tmp_path, weights=[1, 2, 3, 4]).fit()
    before, mean = ensemble.predict_proba(X), ensemble.average_weights()
    expected = np.average([weights(each.module_) for each in epochs], 0, [1, 2, 3, 4])
    np.testing.assert_allclose(weights(mean.module_), expected, atol=1e-6)
    np.testing.assert_array_equal(ensemble.predict_proba(X), before)
    mean.save(tmp_path / "mean.pt")
    loaded = clone(net).load(tmp_path / "mean.pt")
    np.testing.assert_array_equal(loaded.predict_proba(X), mean.predict_proba(X))


@pytest.mark.cpu
def test_average_weights_can_measure_batch_norm_anew(blobs, tmp_path):
    order = np.argsort(blobs[1])
    X, y, module = blobs[0][order], blobs[1][order], stack(middle=[nn.BatchNorm1d(16)])
    net = classifier(module, batch_size=100, callbacks=[Checkpoint(tmp_path, keep=3)]).fit(X, y)
    ensemble = CheckpointEnsemble(net, tmp_path).fit()
    stored = torch.stack([each.module_[1].running_var for each in ensemble.estimators_])
    torch.testing.assert_close(ensemble.average_weights().module_[1].running_var, stored.mean(0))
    generator = torch.get_rng_state()
    module = ensemble.average_weights(X).module_
    hidden = module[0](torch.tensor(X)).detach()
    torch.testing.assert_close(module[1].running_mean, hidden.mean(0))
    torch.testing.assert_close(module[1].running_var, hidden.var(0), rtol=0.05, atol=0)
    assert not module.training and torch.equal(generator, torch.get_rng_state())


def test_weights_of_unrelated_runs_are_not_averaged_in_silence(blobs, tmp_path):
    saved(tmp_path, [classifier(max_epochs=1, random_state=n).fit(*blobs) for n in (0, 1)])
    with pytest.raises(ValueError, match="different seeds"):
        CheckpointEnsemble(classifier(), tmp_path).fit().average_weights()
    net = classifier(stack(), max_epochs=1)
    saved(tmp_path, [copy.copy(net).set_params(random_state=n).fit(*blobs) for n in (0, 1)])
    assert CheckpointEnsemble(net, tmp_path).fit().average_weights().score(*blobs) > 0.9

    def unseeded():
        return nn.Sequential(nn.Linear(5, 64), nn.ReLU(), nn.Linear(64, 3))

    saved(tmp_path, [classifier(unseeded(), random_state=n).fit(*blobs) for n in (0, 1)])
    ensemble = CheckpointEnsemble(classifier(unseeded()), tmp_path).fit()
    with pytest.raises(ValueError, match="similarity of only.*averaged_weights"):
        ensemble.average_weights()
    assert ensemble.score(*blobs) > 0.9
    ensemble.set_params(estimator__skip_checks=["averaged_weights"]).fit().average_weights()


def test_a_gan_has_mean_weights_but_no_mean_samples(blobs, tmp_path):
    gan = NeuralNetGAN(max_epochs=2, callbacks=[Checkpoint(tmp_path, keep=None)], random_state=0)
    ensemble = CheckpointEnsemble(gan.fit(blobs[0]), tmp_path).fit()
    assert not hasattr(ensemble, "predict")
    assert ensemble.evaluate_members(blobs[0])[1]["score"] == gan.score(blobs[0])
    expected = np.mean([weights(each.module_) for each in ensemble.estimators_], 0)
    np.testing.assert_allclose(weights(ensemble.average_weights().module_), expected, atol=1e-6)


def test_an_ensemble_knows_the_restored_epoch_without_the_callback(blobs, tmp_path):
    X, y, best = blobs[0], np.roll(blobs[1], 1), []
    for seed in (0, 1):
        net = classifier(callbacks=[EarlyStopping()], lr=0.1, max_epochs=30, random_state=seed)
        net.fit(X, y).save(tmp_path / f"{seed}.pt")
        best.append(min(net.history_[:, "valid_loss"]))
    shares = np.array(CheckpointEnsemble(classifier(), tmp_path, weights="score").fit().weights_)
    assert shares[0] / shares[1] == pytest.approx(best[1] / best[0])


def as_file(estimator, **options):
    estimator.save(file := io.BytesIO(), **options)
    return io.BytesIO(file.getvalue())


@pytest.mark.parametrize("training_state", [True, False])
def test_a_saved_ensemble_needs_its_checkpoints_no_more(run, blobs, training_state):
    (net, epochs), (X, y) = run, blobs
    folder = net.callbacks_["Checkpoint"].folder_
    ensemble = CheckpointEnsemble(net, folder, weights=[0, 1, 2, 5]).fit()
    content = as_file(ensemble, training_state=training_state).getvalue()
    shutil.rmtree(folder)
    expected = np.average([each.predict_proba(X) for each in epochs], 0, [0, 1, 2, 5])
    into_another = CheckpointEnsemble(net, "nowhere").load(io.BytesIO(content))
    for loaded in (into_another, netwrap.load(io.BytesIO(content))):
        np.testing.assert_allclose(loaded.predict_proba(X), expected, atol=1e-6)
        np.testing.assert_array_equal(loaded.predict_proba(X), ensemble.predict_proba(X))
        assert loaded.weights_.tolist() == [0, 1 / 8, 2 / 8, 5 / 8] and loaded.n_features_in_ == 5
        assert loaded.evaluate_members(X, y) == ensemble.evaluate_members(X, y)
        assert bool(loaded.estimators_[0].optimizer_.state) == training_state
    assert type(loaded) is CheckpointEnsemble and loaded.checkpoints == folder


def test_a_file_keeps_different_classes_and_the_outcome_of_an_iterator(blobs, tmp_path):
    X, y = pd.DataFrame(blobs[0], columns=list("abcde")), np.array(["a", "b", "long"])[blobs[1]]
    saved(tmp_path, [classifier().fit(X[y != c], y[y != c]) for c in ("a", "long")])
    ensemble = CheckpointEnsemble(classifier(), tmp_path.iterdir(), weights=pd.Series([1, 3])).fit()
    loaded = netwrap.load(as_file(ensemble))
    assert loaded.classes_.tolist() == ["a", "b", "long"]
    assert loaded.feature_names_in_.tolist() == list("abcde")
    for each in (loaded, clone(loaded).fit()):
        np.testing.assert_array_equal(each.predict_proba(X), ensemble.predict_proba(X))


def test_a_file_asks_for_the_users_module(blobs, tmp_path):
    X, y, net = blobs[0], blobs[0][:, :1], NeuralNet(Heads, max_epochs=1)
    nets = saved(tmp_path, [clone(net).set_params(random_state=n).fit(X, y) for n in range(2)])
    ensemble = CheckpointEnsemble(net, tmp_path).fit()
    with pytest.raises(ValueError, match="estimator__module="):
        netwrap.load(as_file(ensemble))
    mean, std = netwrap.load(as_file(ensemble), estimator__module=Heads).predict(X, return_std=True)
    each = [member.predict(X)["main"] for member in nets]
    np.testing.assert_allclose(mean["main"], np.mean(each, 0), atol=1e-6)
    np.testing.assert_allclose(std["main"], np.std(each, 0), atol=1e-6)
    assert std["more"][1] is None


def test_a_file_of_gans_still_gives_their_mean_weights(blobs, tmp_path):
    gan = NeuralNetGAN(max_epochs=2, callbacks=[Checkpoint(tmp_path, keep=None)], random_state=0)
    ensemble = CheckpointEnsemble(gan.fit(blobs[0]), tmp_path).fit()
    means = [each.average_weights() for each in (ensemble, netwrap.load(as_file(ensemble)))]
    np.testing.assert_array_equal(weights(means[0].module_), weights(means[1].module_))


def test_the_files_of_other_estimators_are_refused(run, blobs, tmp_path):
    ensemble = CheckpointEnsemble(run[0], tmp_path)
    with pytest.raises(NotFittedError, match=r"fit\(\)"):
        as_file(ensemble)
    members = ensemble.fit().estimators_
    by_seed = NeuralNetEnsemble(classifier(max_epochs=1), 2).fit(*blobs)
    for reader, writer, message in [
        (ensemble, run[0], "holds a single net"),
        (ensemble, by_seed, "another kind of ensemble"),
        (by_seed, ensemble, "holds a CheckpointEnsemble"),
        (classifier(), ensemble, "holds an ensemble"),
        (CheckpointEnsemble(regressor(), tmp_path), ensemble, "holds a classification model"),
    ]:
        with pytest.raises(ValueError, match=message):
            reader.load(as_file(writer))
    assert ensemble.estimators_ is members


@pytest.mark.parametrize(
    "damage",
    [
        {"weights": [1, 1]},
        {"weights": [1, -1, 1, 1]},
        {"weights": None},
        {"paths": ["a", "a", "b", "c"]},
        {"paths": [1, 2, 3, 4]},
    ],
)
def test_damaged_weights_and_paths_change_nothing(run, tmp_path, damage):
    ensemble = CheckpointEnsemble(run[0], tmp_path).fit()
    members = ensemble.estimators_
    torch.save(torch.load(as_file(ensemble), "cpu") | damage, tmp_path / "damaged")
    with pytest.raises(ValueError, match="is damaged"):
        ensemble.load(tmp_path / "damaged")
    assert ensemble.estimators_ is members and ensemble.weights_.tolist() == [0.25] * 4


def test_trim_reaches_members_without_weight_too(run, blobs, tmp_path):
    ensemble = CheckpointEnsemble(run[0], tmp_path, weights=[0, 0, 0, 1]).fit()
    sizes = [len(pickle.dumps(each)) for each in ensemble.estimators_]
    assert ensemble.trim() is ensemble
    for each, size in zip(ensemble.estimators_, sizes, strict=True):
        assert len(pickle.dumps(each)) < size - 2 * weights(each.module_).size * 4  # Adam's moments
    np.testing.assert_array_equal(ensemble.predict_proba(blobs[0]), run[0].predict_proba(blobs[0]))


def test_the_spread_follows_the_weights(run, blobs, tmp_path):
    X, y, folder = blobs[0], 100 * blobs[0][:, 0], tmp_path / "regressors"
    with pytest.raises(ValueError, match="Labels have no standard deviation"):
        CheckpointEnsemble(run[0], tmp_path).fit().predict(X, return_std=True)
    folder.mkdir()
    nets = saved(folder, [regressor().set_params(random_state=n).fit(X, y) for n in range(3)])
    ensemble = CheckpointEnsemble(regressor(), folder, weights=[0, 1, 3]).fit()
    repeated = [nets[n].predict(X) for n in (1, 2, 2, 2)]
    expected = [np.mean(repeated, 0), np.std(repeated, 0)]
    np.testing.assert_allclose(ensemble.predict(X, return_std=True), expected, atol=1e-3)


def test_gaussian_members_give_the_spread_of_their_weighted_mixture(blobs, tmp_path):
    X, y, net = blobs[0], 100 * blobs[0][:, 0], regressor(criterion=nn.GaussianNLLLoss)
    nets = saved(tmp_path, [clone(net).fit(X, target) for target in (y, 3 * y + 200)])
    mean, std = CheckpointEnsemble(net, tmp_path, weights=[1, 3]).fit().predict(X[:4], True)
    each = np.array([nets[n].predict(X[:4], return_std=True) for n in (0, 1, 1, 1)])
    draws = np.random.default_rng(0).normal(each[:, 0], each[:, 1], (20_000, 4, 4))
    np.testing.assert_allclose(mean, each[:, 0].mean(0), atol=1e-3)
    np.testing.assert_allclose(std, draws.std((0, 1)), 0.015)


def test_quantiles_are_averaged_and_exported(blobs, tmp_path):
    X, y, net = blobs[0], blobs[0][:, 0], regressor(quantiles=[0.1, 0.9])
    nets = saved(tmp_path, [clone(net).set_params(random_state=n).fit(X, y) for n in range(2)])
    ensemble = CheckpointEnsemble(net, tmp_path, weights=[1, 3]).fit()
    expected = 0.25 * nets[0].predict_quantiles(X) + 0.75 * nets[1].predict_quantiles(X)
    ensemble.export(tmp_path / "mean.pt2", X[:2], "predict_quantiles")
    np.testing.assert_allclose(ensemble.predict_quantiles(X), expected, atol=1e-5)
    in_file = torch.export.load(tmp_path / "mean.pt2").module()
    for module in (ensemble.to_module("predict_quantiles"), in_file):
        np.testing.assert_allclose(module(ensemble.encode(X)).detach(), expected, atol=1e-5)


def test_a_class_that_only_a_member_without_weight_knows_is_not_dropped(blobs, tmp_path):
    X, y = blobs
    saved(tmp_path, [classifier().fit(X, y), classifier().fit(X[y > 0], y[y > 0])])
    with pytest.raises(ValueError, match="different classes"):
        CheckpointEnsemble(classifier(), tmp_path, weights=[0, 1]).fit().to_module()
    ensemble = CheckpointEnsemble(classifier(), tmp_path, weights=[1, 0]).fit()
    np.testing.assert_array_equal(ensemble.to_module()(ensemble.encode(X)), ensemble.predict(X))


class InPlace(nn.Linear):
    def forward(self, x):
        return super().forward(x.mul_(2))


class Masked(nn.Linear):
    def forward(self, x):
        return super().forward(x).masked_fill(x[:, :2] < 0, -torch.inf)


@pytest.mark.parametrize("module", [InPlace, Masked])
def test_members_may_change_their_input_or_return_infinity(blobs, tmp_path, module):
    X = blobs[0]
    nets = saved(tmp_path, [NeuralNet(module(5, 2)).initialize() for _ in range(2)])
    expected = np.mean([net.predict(X) for net in nets], 0)
    ensemble = CheckpointEnsemble(NeuralNet(module(5, 2)), tmp_path).fit()
    np.testing.assert_allclose(ensemble.predict(X), expected, atol=1e-5)
    output = ensemble.to_module()(ensemble.encode(X)).detach()
    np.testing.assert_allclose(output, expected, atol=1e-5)


def test_members_encode_a_table_each_along_a_second_axis(tmp_path):
    X = pd.DataFrame({"size": np.arange(60.0), "town": list("abc") * 20})
    y, net = X["size"] / 60, NeuralNetRegressor(netwrap.TabularMLP, max_epochs=1)
    nets = saved(tmp_path, [clone(net).fit(X.assign(size=X["size"] * n), y) for n in (1, 2, 3)])
    ensemble = netwrap.load(as_file(CheckpointEnsemble(net, tmp_path, weights=[1, 0, 3]).fit()))
    numbers, categories = ensemble.encode(X)
    assert numbers.shape[:2] == categories.shape[:2] == (60, 2)
    expected = 0.25 * nets[0].predict(X) + 0.75 * nets[2].predict(X)
    output = ensemble.to_module()(numbers, categories).detach()
    np.testing.assert_allclose(output, expected, atol=1e-5)


def test_members_that_encode_a_table_in_other_shapes_share_no_input(tmp_path):
    X = pd.DataFrame({"size": np.arange(60.0)})
    y, net = X["size"] / 60, NeuralNetRegressor(netwrap.TabularMLP, max_epochs=1)
    saved(tmp_path, [clone(net).fit(table, y) for table in (X, X.mask(X % 3 == 0))])
    with pytest.raises(ValueError, match="different shapes.*one by one"):
        CheckpointEnsemble(net, tmp_path).fit().encode(X)
