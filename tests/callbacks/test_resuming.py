"""A fit resumes only what it would have trained, and says when it starts afresh."""

import contextlib
import errno
import os
import stat
import sys
import time
import types
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from netwrap import CheckpointEnsemble, NeuralNetClassifier
from netwrap._training.probe import Probe
from netwrap.callbacks import Checkpoint, EarlyStopping, TensorBoard
from tests.support import classifier, weights

pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning"),
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]

SOURCE = '''
import torch
from torch import nn
from torch.nn import functional as F
from netwrap import NeuralNetClassifier
from netwrap.callbacks import Callback

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.drop = nn.Linear(5, 8), nn.Linear(8, 3), nn.Dropout(0.1)

    def forward(self, x):
        """Classify."""
        hidden = F.dropout(F.relu(self.a(x)), 0.2, self.training)
        return self.b(self.drop(hidden))

def loss(output, target):
    return F.cross_entropy(output, target, weight=None, label_smoothing=0.0)

class Decay(Callback):
    def on_epoch_end(self, ctx):
        ctx.optimizers["optimizer"].param_groups[0]["lr"] *= 0.9

class Twice(NeuralNetClassifier):
    def train_step(self, batch):
        return [self.optimize(self.compute_loss, batch) for _ in range(2)][0]
'''


@pytest.fixture
def install(monkeypatch):
    """Put a version of the user's file where `import` finds it."""

    def install(old="", new=""):
        assert old in SOURCE
        module = types.ModuleType("users_models")
        monkeypatch.setitem(sys.modules, "users_models", module)
        exec(SOURCE.replace(old, new), vars(module))
        return module

    return install


def imported_net():
    from users_models import Net

    return Net()


def imported_loss(output, target):
    from users_models import loss

    return loss(output, target)


def hidden(*callbacks, **params):
    callbacks = [EarlyStopping("train_loss"), *callbacks]
    return classifier(imported_net, criterion=imported_loss, callbacks=callbacks, **params)


def resumed_from(net):
    return getattr(net.callbacks_["Checkpoint"].resumed_from_, "name", None)


@pytest.mark.parametrize(
    "edit",
    [
        ("F.relu", "torch.tanh"),
        ("0.2, self", "0.5, self"),
        ("Dropout(0.1)", "Dropout(0.3)"),
        ("smoothing=0.0", "smoothing=0.1"),
        ("self.drop(hidden)", "self.drop(hidden.detach())"),
        ("8", "6"),
    ],
)
def test_edited_code_behind_an_import_starts_afresh(blobs, tmp_path, install, edit):
    net = hidden(Checkpoint(tmp_path, resume=True), max_epochs=2)
    install()
    clone(net).fit(*blobs)
    install(*edit)
    with pytest.warns(UserWarning, match="Not resuming.*no longer computes"):
        edited = clone(net).set_params(max_epochs=3).fit(*blobs)
    assert np.array_equal(
        weights(edited.module_), weights(hidden(max_epochs=3).fit(*blobs).module_)
    )
    assert resumed_from(net.set_params(max_epochs=4).fit(*blobs)) == "epoch-000003.pt"
    install()
    assert resumed_from(net.fit(*blobs)) == "epoch-000002.pt"


class Stream(IterableDataset):
    def __init__(self, X, y):
        self.X, self.y = X, y

    def __iter__(self):
        return zip(self.X, self.y, strict=True)


class Jittered(Dataset):
    def __init__(self, X, y):
        self.X, self.y, self.rng = X, y, np.random.default_rng()

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        return self.X[row] + np.float32(self.rng.normal()), self.y[row]


def shuffled(X, y):
    return DataLoader(TensorDataset(torch.tensor(X), torch.tensor(y)), 64, shuffle=True)


@pytest.mark.parametrize("form", [Stream, shuffled])
def test_streams_are_checked_too(blobs, tmp_path, install, form):
    net = hidden(Checkpoint(tmp_path, resume=True), max_epochs=1, random_state=None)
    install()
    assert resumed_from(net.fit(form(*blobs)).fit(form(*blobs))) == "epoch-000001.pt"
    install("F.relu", "torch.tanh")
    with pytest.warns(UserWarning, match="no longer computes"):
        assert resumed_from(net.fit(form(*blobs))) is None


def test_chance_that_no_seed_fixes_is_no_edit(blobs, tmp_path, install):
    chance = "__import__('numpy').random.default_rng().uniform(0, 256)"
    install("self.a(x)", f"self.a(x) + {chance} * self.training")
    net = hidden(Checkpoint(tmp_path, resume=True), max_epochs=1)
    assert resumed_from(net.fit(*blobs).fit(*blobs)) == "epoch-000001.pt"
    install()
    assert resumed_from(net.fit(Jittered(*blobs)).fit(Jittered(*blobs))) == "epoch-000001.pt"


def test_a_loss_may_follow_the_epoch(blobs, tmp_path):
    class Ramped(NeuralNetClassifier):
        def get_loss(self, y_pred, batch):
            return super().get_loss(y_pred, batch) * (1 + len(self.history_))

    net = Ramped(callbacks=[Checkpoint(tmp_path, resume=True)], max_epochs=2)
    assert resumed_from(net.fit(*blobs).fit(*blobs)) == "epoch-000002.pt"


def visible(code, folder):
    callbacks = [code.Decay(), Checkpoint(folder, resume=True)]
    return code.Twice(code.Net, criterion=code.loss, callbacks=callbacks, max_epochs=1)


@pytest.mark.parametrize(
    "edit",
    [
        ("Classify.", "Other words."),
        ('"""Classify."""', "# a comment"),
        ("target):", 'target):\n    """New."""'),
        ("ctx):", 'ctx):\n        """New."""'),
        ("batch):", 'batch):\n        """New."""\n'),
        ("Module):", 'Module):\n    """New."""'),
    ],
)
def test_an_edited_docstring_resumes(blobs, tmp_path, install, edit):
    visible(install(), tmp_path).fit(*blobs)
    assert resumed_from(visible(install(*edit), tmp_path).fit(*blobs)) == "epoch-000001.pt"


@pytest.mark.parametrize(
    "edit", [("F.relu", "torch.tanh"), ("0.9", "0.5"), ("range(2)", "range(3)"), ("0.0", "0.1")]
)
def test_starting_afresh_beside_the_same_data_and_parameters_warns(blobs, tmp_path, install, edit):
    visible(install(), tmp_path).fit(*blobs)
    with pytest.warns(UserWarning, match="Not resuming.*same data and parameters"):
        assert resumed_from(visible(install(*edit), tmp_path).fit(*blobs)) is None
    assert resumed_from(visible(install(), tmp_path).fit(*blobs)) == "epoch-000001.pt"


def test_a_search_over_modules_and_losses_keeps_them_apart_in_silence(blobs, tmp_path, install):
    def smoothed(amount):
        return lambda output, target: F.cross_entropy(output, target, label_smoothing=amount)

    grid = {"module": [install().Net, nn.Linear], "criterion": [smoothed(0.1), smoothed(0.2)]}
    net = NeuralNetClassifier(callbacks=[Checkpoint(tmp_path, resume=True)], max_epochs=1)
    GridSearchCV(net, grid, cv=2, refit=False, error_score="raise").fit(*blobs)
    assert len(os.listdir(tmp_path)) == 8


def best_epoch(net):
    return clone(net).load(net.callbacks_["Checkpoint"].folder_ / "best.pt").n_iter_


@pytest.mark.parametrize("keep", [1, None])
@pytest.mark.parametrize("lengths", [(6, 2, 6), (2, 6, 3)])
def test_a_shorter_run_leaves_the_best_file(blobs, tmp_path, keep, lengths):
    net = classifier(callbacks=[Checkpoint(tmp_path, keep, "valid_loss", resume=True)])
    for length in lengths:
        net.set_params(max_epochs=length).fit(*blobs)
    assert best_epoch(net) == 6
    assert net.callbacks_["Checkpoint"].best_score_ <= min(net.history_[:, "valid_loss"])


def test_going_on_from_an_earlier_epoch_leaves_the_best_file(blobs, tmp_path):
    net = classifier(callbacks=[Checkpoint(tmp_path, None, "valid_loss")], max_epochs=6)
    folder = net.fit(*blobs).callbacks_["Checkpoint"].folder_
    net.load(folder / "epoch-000001.pt").set_params(warm_start=True, max_epochs=1).fit(*blobs)
    assert net.callbacks_["Checkpoint"].folder_ == folder and best_epoch(net) == 6


@pytest.mark.parametrize("refused", [stat.S_ISDIR, stat.S_ISREG])
def test_a_disk_that_cannot_sync_is_used_all_the_same(blobs, tmp_path, monkeypatch, refused):
    def fsync(descriptor):
        if refused(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    net = classifier(callbacks=[Checkpoint(tmp_path, resume=True)], max_epochs=2)
    assert resumed_from(net.fit(*blobs).fit(*blobs)) == "epoch-000002.pt"


def locking(function, name, position, times):
    refusals = iter(range(times))

    def locked(*args, **kwargs):
        path = Path(args[position])
        if path.name == name and path.exists() and next(refusals, None) is not None:
            raise PermissionError(errno.EACCES, "The file is being used by another process")
        return function(*args, **kwargs)

    return locked


def test_a_locked_checkpoint_is_deleted_later(blobs, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "unlink", locking(os.unlink, "epoch-000001.pt", 0, 2))
    net = classifier(callbacks=[Checkpoint(tmp_path)], max_epochs=4).fit(*blobs)
    assert os.listdir(net.callbacks_["Checkpoint"].folder_) == ["epoch-000004.pt"]


def test_a_best_file_that_stays_locked_is_an_error_and_the_fit_resumes(
    blobs, tmp_path, monkeypatch
):
    net = classifier(callbacks=[Checkpoint(tmp_path, 1, "valid_loss", True)], max_epochs=3)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    monkeypatch.setattr(os, "replace", locking(os.replace, "best.pt", 1, 7))
    with pytest.raises(PermissionError, match="best.pt is locked.*resume=True"):
        clone(net).fit(*blobs)
    assert resumed_from(net.fit(*blobs)) == "epoch-000001.pt"  # it outwaits the last refusals
    assert best_epoch(net) == 3


def test_more_epochs_than_auto_would_train_are_refused(blobs, tmp_path):
    net = classifier(callbacks=[Checkpoint(tmp_path, resume=True)], batch_size=30, max_epochs=21)
    net.fit(*blobs)
    with pytest.raises(ValueError, match="21 epochs, more than the 20.*as a number"):
        clone(net).set_params(max_epochs="auto").fit(*blobs)
    assert resumed_from(net.fit(*blobs)) == "epoch-000021.pt"


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_each_run_without_a_seed_keeps_its_checkpoints(blobs, tmp_path, method):
    checkpoint = Checkpoint(tmp_path, monitor="train_loss")
    net = classifier(callbacks=[checkpoint], random_state=None, max_epochs=1)
    runs = [getattr(clone(net), method)(*blobs) for _ in range(3)]
    for run in runs:
        best = clone(net).load(run.callbacks_["Checkpoint"].folder_ / "best.pt")
        assert np.array_equal(weights(best.module_), weights(run.module_))
    assert runs[1].callbacks_["Checkpoint"].folder_.name.endswith("_2")


def test_of_several_runs_without_a_seed_the_last_resumes(blobs, tmp_path):
    net = classifier(callbacks=[Checkpoint(tmp_path)], random_state=None, max_epochs=1)
    last = [clone(net).fit(*blobs) for _ in range(3)][-1]
    net.set_params(callbacks__Checkpoint__resume=True).fit(*blobs)
    assert np.array_equal(weights(net.module_), weights(last.module_))


def test_a_seeded_run_of_edited_code_replaces_nothing(blobs, tmp_path, install):
    net = hidden(Checkpoint(tmp_path), max_epochs=1)
    folders = []
    for edit in [(), ("F.relu", "torch.tanh"), ()]:
        install(*edit)
        folders.append(net.fit(*blobs).callbacks_["Checkpoint"].folder_)
    assert folders[0] == folders[2] != folders[1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_another_traced_module_of_the_same_shape_is_another_fit(blobs, tmp_path):
    def net(seed, *callbacks):
        torch.manual_seed(seed)
        layers = nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3))
        return classifier(torch.jit.trace(layers, torch.ones(2, 5)), callbacks=list(callbacks))

    checkpoint = Checkpoint(tmp_path, resume=True)
    net(0, checkpoint).fit(*blobs)
    with pytest.warns(UserWarning, match="another module instance"):
        other = net(1, checkpoint).fit(*blobs)
    assert np.array_equal(weights(other.module_), weights(net(1).fit(*blobs).module_))
    assert resumed_from(net(0, checkpoint).fit(*blobs)) == "epoch-000008.pt"


@pytest.fixture
def on_gpu(monkeypatch):
    """Let the probe report a model of GPU, which rounds and draws in a way of its own."""
    run = Probe.run

    def on_gpu(name, error=0.0, other_draws=0):
        def probed(self, path, seed):
            found = run(self, path, seed + other_draws)
            results = {k: [x * (1 + error) for x in xs] for k, xs in found["results"].items()}
            return found | {"device": "cuda", "gpu": name, "results": results}

        monkeypatch.setattr(Probe, "run", probed)

    return on_gpu


@pytest.mark.parametrize(
    ("gpu", "edit", "resumes"),
    [
        (("V100", 2e-3), (), True),
        (("A100", 2e-3, 7), (), True),
        (("A100", 2e-3, 7), ("F.relu", "torch.tanh"), False),
        (("V100", 0), ("0.2, self", "0.5, self"), False),
    ],
)
def test_a_gpu_s_rounding_is_no_edit(blobs, tmp_path, install, on_gpu, gpu, edit, resumes):
    net = hidden(Checkpoint(tmp_path, resume=True), max_epochs=1)
    install()
    on_gpu("V100")
    net.fit(*blobs)
    install(*edit)
    on_gpu(*gpu)
    with contextlib.nullcontext() if resumes else pytest.warns(match="no longer computes"):
        assert (resumed_from(net.fit(*blobs)) is not None) == resumes


def test_the_home_folder_expands_in_every_path(blobs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    net = classifier(callbacks=[Checkpoint("~/saved"), TensorBoard(Path("~/logs"))], max_epochs=1)
    net.fit(*blobs).save("~/net.pt")
    assert clone(net).load(Path("~/net.pt")).n_iter_ == 1
    for named in ("~/saved", "~/*.pt", [Path("~/net.pt")]):
        assert len(CheckpointEnsemble(net, named).fit().paths_) == 1
    assert os.listdir() == ["home"] and sorted(os.listdir("home")) == ["logs", "net.pt", "saved"]


def test_an_address_is_passed_on_or_refused(blobs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net = classifier(callbacks=[TensorBoard("memory://b/")], max_epochs=1).fit(*blobs)
    run_dir = net.callbacks_["TensorBoard"].run_dir_
    assert run_dir.startswith("memory://b/2")
    (events,) = fsspec.filesystem("memory").cat(f"{run_dir}/events.*").values()
    assert b"train_loss" in events
    with pytest.raises(ValueError, match="local or mounted"):
        classifier(callbacks=[Checkpoint("s3://b")]).fit(*blobs)
    assert os.listdir() == []
