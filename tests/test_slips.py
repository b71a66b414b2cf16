"""Slips that would give a poor model without a word: each must be reported, or come out right."""

import functools

import numpy as np
import pytest
import torch
from sklearn import model_selection as sklearn_selection
from sklearn.base import clone
from sklearn.metrics import mean_absolute_error
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from netwrap import CheckpointEnsemble, NeuralNetClassifier, NeuralNetGAN, NeuralNetRegressor
from netwrap.callbacks import Callback, Checkpoint, EarlyStopping, LRScheduler, SignalAnnealing
from netwrap.model_selection import cross_val_score
from tests.support import Spy, classifier, seen, stack, weights

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def loader(X, y, size):
    return DataLoader(TensorDataset(torch.tensor(X), torch.tensor(y)), size)


def test_an_own_loss_that_broadcasts_is_refused(blobs):
    class Squared(NeuralNetRegressor):
        def get_loss(self, y_pred, batch):
            return (y_pred - batch.y).square().mean()

    class TwoHeads(nn.Linear):
        def forward(self, X):
            return super().forward(X), X

    X, y = blobs[0], blobs[0][:, 0]
    for net in (
        Squared(),
        NeuralNetRegressor(TwoHeads, criterion=lambda out, y: (y - out[0]) ** 2),
    ):
        with pytest.raises(ValueError, match="would broadcast"):
            net.fit(X, y)
    assert Squared(max_epochs=20).fit(X, y[:, None]).score(X, y) > 0.9


def test_an_own_loss_that_applies_softmax_twice_warns(blobs):
    class Direct(NeuralNetClassifier):
        def get_loss(self, y_pred, batch):
            return self.criterion_(y_pred, batch.y)

    with pytest.warns(UserWarning, match="super\\(\\).get_loss"):
        Direct(stack(nn.Softmax(1)), max_epochs=1).fit(*blobs)


def test_settings_that_do_not_do_what_they_seem_to(blobs):
    class Misnamed(Callback):
        def on_epoch_start(self, ctx):
            pass

    class Ported(NeuralNetClassifier):
        def validation_step(self, batch):
            pass

    X, y = blobs
    cycle = LRScheduler("OneCycleLR", total_steps=24)
    for fit, message in [
        (lambda: classifier().fit(X, y, X_val=X * 50, y_val=y), "Transform X_val"),
        (lambda: classifier(batch_size=4).fit(loader(X, y, 64)), "batch_size has no effect"),
        (lambda: classifier(callbacks=[Misnamed()]).fit(X, y), "Did you mean 'on_epoch_"),
        (lambda: Ported(max_epochs=1).fit(X, y), "Use valid_step"),
        (lambda: classifier(callbacks=[cycle]).fit(X, y), "step_every='step'"),
        (lambda: NeuralNetGAN(callbacks=[EarlyStopping()], max_epochs=1).fit(X), "valid_score"),
    ]:
        with pytest.warns(UserWarning, match=message):
            fit()
    for fit, message in [
        (lambda: classifier(shuffle=False, max_batches_per_epoch=1).fit(X, y), "first rows only"),
        (lambda: classifier(scoring=mean_absolute_error).fit(X, y), "make_scorer"),
        (lambda: classifier().fit(loader(X, y, 64), loader(X, y, 64)), "X_val"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit()


@pytest.mark.parametrize(("limit", "sizes"), [(3, [3, 3, 3]), (5, [5, 5, 5]), (9, [5, 5, 5])])
def test_bounded_epochs_go_round_a_loader(limit, sizes, blobs):
    net = classifier(max_batches_per_epoch=limit, max_epochs=3, callbacks=[Spy()])
    rows = torch.cat([batch.X for batch in seen(net.fit(loader(*blobs, 60)))])
    np.testing.assert_array_equal(rows, np.resize(blobs[0], (60 * sum(sizes), 5)))


def test_balanced_weights_need_every_class_in_a_bounded_stream(blobs):
    class Sorted(IterableDataset):
        def __iter__(self):
            return iter(sorted(zip(*blobs, strict=True), key=lambda row: row[1]))

    net = classifier(class_weight="balanced", classes=[0, 1, 2], max_batches_per_epoch=1)
    with pytest.raises(ValueError, match="lacks a class"):
        net.fit(Sorted())


def test_predictions_follow_the_criterion_that_trained_last(blobs, tmp_path):
    X, y = blobs[0], 2.0 + 3 * blobs[1]
    poisson = NeuralNetRegressor(criterion=nn.PoissonNLLLoss, lr=0.01, random_state=0).fit(X, y)
    poisson.save(tmp_path / "net.pt")
    wrapped = NeuralNetRegressor(poisson.module_, criterion=nn.PoissonNLLLoss).initialize()
    np.testing.assert_array_equal(wrapped.predict(X).ravel(), poisson.predict(X))
    squared = NeuralNetRegressor(criterion=nn.MSELoss, lr=0.01, warm_start=True)
    np.testing.assert_array_equal(squared.load(tmp_path / "net.pt").predict(X), poisson.predict(X))
    assert squared.fit(X, y).score(X, y) > 0.9


@pytest.mark.parametrize("schedule", [LRScheduler("CosineAnnealingLR"), SignalAnnealing()])
@pytest.mark.parametrize("epochs", [2, 6])
def test_a_schedule_of_another_length_is_not_resumed(schedule, epochs, blobs, tmp_path):
    net = classifier(callbacks=[schedule, Checkpoint(tmp_path, keep=None, resume=True)])
    net.set_params(max_epochs=4).fit(*blobs).set_params(max_epochs=epochs).fit(*blobs)
    fresh = classifier(callbacks=[schedule], max_epochs=epochs).fit(*blobs)
    assert (weights(net.module_) == weights(fresh.module_)).all()


def test_an_unseeded_instance_says_why_it_does_not_resume(blobs, tmp_path):
    checkpoint = Checkpoint(tmp_path, resume=True)
    classifier(nn.Linear(5, 3), callbacks=[checkpoint]).fit(*blobs)
    with pytest.warns(UserWarning, match="torch.manual_seed"):
        classifier(nn.Linear(5, 3), callbacks=[checkpoint]).fit(*blobs)


def test_an_ensemble_knows_the_restored_epoch_without_the_callback(blobs, tmp_path):
    X, y, best = blobs[0], np.roll(blobs[1], 1), []
    for seed in (0, 1):
        net = classifier(callbacks=[EarlyStopping()], lr=0.1, max_epochs=30, random_state=seed)
        net.fit(X, y).save(tmp_path / f"{seed}.pt")
        best.append(min(net.history_[:, "valid_loss"]))
    shares = np.array(CheckpointEnsemble(classifier(), tmp_path, weights="score").fit().weights_)
    assert shares[0] / shares[1] == pytest.approx(best[1] / best[0])


def clamping(parameters, lr):
    parameters = list(parameters)
    optimizer = torch.optim.SGD(parameters, lr)
    optimizer.register_step_post_hook(lambda *_: [p.data.clamp_(-0.2, 0.2) for p in parameters])
    return optimizer


class Wrapped(NeuralNetClassifier):
    @functools.wraps(NeuralNetClassifier.get_loss)
    def get_loss(self, y_pred, batch):
        return super().get_loss(y_pred, batch) + y_pred.square().mean()


@pytest.mark.parametrize(
    "net",
    [
        classifier(),
        classifier(optimizer=clamping),
        classifier(optimizer=lambda parameters, lr: torch.optim.SGD(list(parameters)[-2:], lr)),
        Wrapped(**classifier().get_params()),
    ],
    ids=["plain", "step hook", "some parameters", "wraps"],
)
def test_packed_scores_are_scikit_learns(net, blobs):
    ours, theirs = (
        function(clone(net), *blobs, cv=3, scoring="neg_log_loss")
        for function in (cross_val_score, sklearn_selection.cross_val_score)
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-3)
