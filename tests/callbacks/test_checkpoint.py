import os

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, cross_validate
from torch import nn

from netwrap import NeuralNetGAN
from netwrap._storage import file as storage
from netwrap.callbacks import (
    Callback,
    Checkpoint,
    EarlyStopping,
    LRScheduler,
    SignalAnnealing,
    WeightAveraging,
)
from tests.support import classifier, stack, weights

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


class Fuse(Callback):
    """Counts the epochs trained by all fits, and interrupts the one after `limit`."""

    trained, limit = 0, None

    def on_batch_end(self, ctx, batch, output):
        if Fuse.trained == Fuse.limit:
            raise KeyboardInterrupt

    def on_epoch_end(self, ctx):
        Fuse.trained += 1


def count_epochs(fit, *data, limit=None):
    Fuse.trained, Fuse.limit = 0, limit
    try:
        fit(*data)
    except KeyboardInterrupt:
        assert limit is not None
    Fuse.limit = None
    return Fuse.trained


def files(net):
    return sorted(os.listdir(net.callbacks_["Checkpoint"].folder_))


def without_times(history):
    return [{name: value for name, value in row.items() if name != "dur"} for row in history]


def everything_on(*callbacks, **params):
    control = [LRScheduler("OneCycleLR", "step"), EarlyStopping(patience=3), WeightAveraging()]
    module = stack(middle=[nn.BatchNorm1d(16), nn.Dropout(0.3)])
    params = {
        "max_epochs": 10,
        "batch_size": 64,
        "callbacks": [*control, Fuse(), *callbacks],
    } | params
    return classifier(module, **params)


@pytest.mark.parametrize(
    "params", [{}, {"validate_every_steps": 3, "accumulate_batches": 2}, {"precision": "16-mixed"}]
)
def test_killed_in_epoch_6_of_10_and_run_again(blobs, tmp_path, params):
    whole = everything_on(**params).fit(*blobs)
    net = everything_on(Checkpoint(tmp_path, resume=True), **params)
    assert count_epochs(clone(net).fit, *blobs, limit=5) == 5
    assert count_epochs(net.fit, *blobs) == 5
    assert net.callbacks_["Checkpoint"].resumed_from_.name == "epoch-000005.pt"
    assert without_times(net.history_) == without_times(whole.history_)
    assert np.array_equal(weights(net.module_), weights(whole.module_))
    assert net._model.progress == whole._model.progress


def test_an_early_stopped_fit_ends_the_same_wherever_it_is_cut(blobs, tmp_path):
    data = blobs[0], np.random.default_rng(0).permutation(blobs[1])
    whole = everything_on(max_epochs=20, lr=0.2).fit(*data)
    assert 3 < whole.n_iter_ < 20
    net = everything_on(Checkpoint(tmp_path, resume=True), max_epochs=20, lr=0.2)
    counts = [count_epochs(clone(net).fit, *data, limit=1) for _ in range(whole.n_iter_)]
    assert counts == [1] * whole.n_iter_
    assert count_epochs(net.fit, *data) == 0
    assert without_times(net.history_) == without_times(whole.history_)
    assert np.array_equal(weights(net.module_), weights(whole.module_))


def test_an_unseeded_fit_resumes_with_its_own_split_and_order(blobs, tmp_path):
    net = classifier(callbacks=[Checkpoint(tmp_path, None, resume=True)], valid_split=0.2)
    whole = net.set_params(random_state=None).fit(*blobs)
    for name in files(whole)[3:]:
        (whole.callbacks_["Checkpoint"].folder_ / name).unlink()
    again = clone(net).fit(*blobs)
    assert again.callbacks_["Checkpoint"].resumed_from_.name == "epoch-000003.pt"
    assert without_times(again.history_) == without_times(whole.history_)


def test_max_epochs_is_a_total_and_never_exceeded(blobs, tmp_path):
    net = classifier(callbacks=[Checkpoint(tmp_path, resume=True), Fuse()])
    for max_epochs, trained in [(3, 3), (5, 2), (5, 0), (2, 2), (2, 0), (5, 0)]:
        assert count_epochs(net.set_params(max_epochs=max_epochs).fit, *blobs) == trained
        plain = classifier(max_epochs=max_epochs).fit(*blobs)
        assert np.array_equal(weights(net.module_), weights(plain.module_))


def test_a_gan_resumes_with_its_critic(blobs, tmp_path):
    whole = NeuralNetGAN(max_epochs=3, random_state=0).fit(blobs[0])
    gan = clone(whole).set_params(callbacks=[Checkpoint(tmp_path, resume=True), Fuse()])
    count_epochs(clone(gan).fit, blobs[0], limit=2)
    assert count_epochs(gan.fit, blobs[0]) == 1
    assert np.array_equal(weights(gan.critic_), weights(whole.critic_))
    assert np.array_equal(weights(gan.module_), weights(whole.module_))


@pytest.mark.parametrize(("keep", "first"), [(1, 4), (2, 3), (9, 1), (None, 1)])
def test_keeps_the_newest(blobs, tmp_path, keep, first):
    net = classifier(callbacks=[Checkpoint(tmp_path / "a" / "b", keep)], max_epochs=4).fit(*blobs)
    assert files(net) == [f"epoch-{n:06d}.pt" for n in range(first, 5)]


@pytest.mark.parametrize("every", [None, 2])
def test_the_best_file_holds_the_best_model_and_its_score(blobs, tmp_path, every):
    X, y = blobs
    noisy = np.where(np.arange(300) % 4, y, 0)
    checkpoint = Checkpoint(tmp_path, monitor="valid_loss")
    net = classifier(callbacks=[checkpoint], validate_every_steps=every, batch_size=32, lr=0.01)
    history = net.fit(X, y, X_val=X, y_val=noisy).history_
    losses = [c["valid_loss"] for row in history for c in [*row.get("validations", []), row]]
    assert min(losses) < losses[-1]
    best = clone(net).load(net.callbacks_["Checkpoint"].folder_ / "best.pt")
    assert best.history_[-1, "valid_loss"] == min(losses)
    assert best.evaluate(X, noisy)["loss"] == pytest.approx(min(losses))


def test_folds_that_share_a_folder_never_see_each_other(blobs, tmp_path):
    net = classifier(callbacks=[Checkpoint(tmp_path, resume=True)], max_epochs=3)
    run = cross_validate(net, *blobs, cv=3, scoring="neg_log_loss", return_estimator=True)
    plain = cross_validate(classifier(max_epochs=3), *blobs, cv=3, scoring="neg_log_loss")
    assert list(run["test_score"]) == list(plain["test_score"])
    assert [files(each) for each in run["estimator"]] == [["epoch-000003.pt"]] * 3
    assert len(os.listdir(tmp_path)) == 3


def test_a_search_over_max_epochs_scores_each_length(blobs, tmp_path):
    def scores(*callbacks):
        net, grid = classifier(callbacks=list(callbacks)), {"max_epochs": [3, 1, 2]}
        search = GridSearchCV(net, grid, cv=2, scoring="neg_log_loss", refit=False).fit(*blobs)
        return list(search.cv_results_["mean_test_score"])

    assert scores(Checkpoint(tmp_path, resume=True)) == scores()


def test_deletes_only_its_own_checkpoints(blobs, tmp_path):
    net = classifier(callbacks=[Checkpoint(tmp_path, monitor="train_loss"), Fuse()], max_epochs=4)
    folder = net.fit(*blobs).callbacks_["Checkpoint"].folder_
    other = clone(net).set_params(lr=0.01).fit(*blobs)
    foreign = [folder / "epoch-final.pt", folder / "x.partial", tmp_path / "epoch-000001.pt"]
    for path in [*foreign, folder / ".epoch-000005.pt.0a1b2c3d.partial"]:
        path.write_text("text")
    net.set_params(max_epochs=2, callbacks__Checkpoint__monitor=None)
    count_epochs(clone(net).fit, *blobs, limit=0)
    assert "epoch-000004.pt" in os.listdir(folder)  # until the new run has one of its own
    assert files(net.fit(*blobs)) == ["epoch-000002.pt", "epoch-final.pt", "x.partial"]
    assert files(other) == ["best.pt", "epoch-000004.pt"]
    assert all(path.exists() for path in foreign)


def test_a_warm_start_stays_in_its_folder(blobs, tmp_path):
    net = classifier(callbacks=[Checkpoint(tmp_path, resume=True)], max_epochs=2, warm_start=True)
    assert files(net.fit(*blobs).fit(*blobs)) == ["epoch-000004.pt"]
    assert len(os.listdir(tmp_path)) == 1


def test_no_fresh_fit_resumes_one_that_went_on_with_other_settings(blobs, tmp_path):
    net = classifier(callbacks=[Checkpoint(tmp_path, resume=True)], max_epochs=2, warm_start=True)
    net.fit(*blobs).set_params(lr=0.001).fit(*blobs)
    for start in range(3):
        net.partial_fit(blobs[0][start:], blobs[1][start:])
    assert len(os.listdir(tmp_path)) == 2 and files(net) == ["epoch-000007.pt"]
    for lr in (0.03, 0.001):
        fresh = clone(net).set_params(lr=lr, max_epochs=8).fit(*blobs)
        assert np.array_equal(
            weights(fresh.module_), weights(classifier(lr=lr).fit(*blobs).module_)
        )


def test_a_damaged_checkpoint_is_named_and_kept(blobs, tmp_path):
    net = classifier(callbacks=[Checkpoint(tmp_path, 2, resume=True)], max_epochs=2)
    newest = net.fit(*blobs).callbacks_["Checkpoint"].folder_ / "epoch-000002.pt"
    newest.write_bytes(newest.read_bytes()[:500])
    with pytest.raises(ValueError, match="epoch-000002.pt is truncated.*Delete that file"):
        clone(net).fit(*blobs)
    newest.unlink()
    assert clone(net).fit(*blobs).callbacks_["Checkpoint"].resumed_from_.name == "epoch-000001.pt"


def test_a_refused_write_is_an_error_and_the_good_checkpoint_stays(blobs, tmp_path):
    resource = pytest.importorskip("resource")
    net = classifier(callbacks=[Checkpoint(tmp_path, resume=True)], max_epochs=2).fit(*blobs)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, before[1]))
        with pytest.raises(OSError, match="too large"):
            clone(net).set_params(max_epochs=3).fit(*blobs)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert files(net) == ["epoch-000002.pt"]
    assert np.array_equal(weights(clone(net).fit(*blobs).module_), weights(net.module_))


def test_a_checkpoint_that_a_parallel_run_prunes_is_passed_over(blobs, tmp_path, monkeypatch):
    net = classifier(callbacks=[Checkpoint(tmp_path, 2, resume=True)], max_epochs=2).fit(*blobs)
    read = storage.read

    def too_late(path):
        if path.name == "epoch-000002.pt":
            path.unlink()
        return read(path)

    monkeypatch.setattr(storage, "read", too_late)
    assert np.array_equal(weights(clone(net).fit(*blobs).module_), weights(net.module_))


def test_mistakes_are_refused_before_training(blobs, tmp_path):
    (tmp_path / "file").touch()
    for callbacks, error, message in [
        ([Checkpoint(None)], ValueError, "dirname must be a path"),
        ([Checkpoint(tmp_path, keep=0)], ValueError, "keep must be"),
        ([Checkpoint(tmp_path), Checkpoint(tmp_path)], ValueError, "a dirname each"),
        ([Checkpoint(tmp_path / "file")], OSError, "file"),
    ]:
        net = classifier(callbacks=callbacks)
        with pytest.raises(error, match=message):
            net.fit(*blobs)
        assert not hasattr(net, "history_")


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
