"""CheckpointEnsemble, against members that are loaded and averaged by hand."""

import copy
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

from netwrap import (
    CheckpointEnsemble,
    NeuralNet,
    NeuralNetClassifier,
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
