"""Real child processes, killed with SIGKILL."""

import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.model_selection import GridSearchCV

from netwrap.callbacks import Callback, Checkpoint, EarlyStopping
from tests.support import classifier, weights

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="forks, and sends SIGKILL"),
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]


@pytest.fixture(scope="module")
def processes():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo"])  # so that each starts at once
    return context


def wide(folder=None, **params):
    callbacks = [Checkpoint(folder, resume=True)] if folder else None
    return classifier(module__hidden=(400, 400), lr=1e-3, callbacks=callbacks, **params)


def fit_for_ever(folder, data):
    torch.set_num_threads(1)
    wide(folder, max_epochs=10**6).fit(*data)


def kill_while_writing(processes, folder, data, delay):
    """Return whether the kill left a file half written."""
    child = processes.Process(target=fit_for_ever, args=(folder, data))
    child.start()
    try:
        while not (any(folder.glob("*/epoch-*.pt")) and any(folder.glob("*/.*.partial"))):
            assert child.is_alive()
            time.sleep(0.0005)
        time.sleep(delay)
    finally:
        child.kill()
        child.join()
    assert child.exitcode == -signal.SIGKILL
    return any(folder.glob("*/.*.partial"))


@pytest.mark.parametrize("wanted", [3, pytest.param(50, marks=pytest.mark.slow)])
def test_a_kill_during_a_write_leaves_a_checkpoint_that_resumes(processes, blobs, tmp_path, wanted):
    hits = 0
    for trial, delay in enumerate(np.random.default_rng(0).uniform(0, 0.003, 20 * wanted)):
        folder = tmp_path / str(trial)
        hits += kill_while_writing(processes, folder, blobs, delay)
        newest = max(folder.glob("*/epoch-*.pt"))
        total = wide().load(newest).n_iter_ + trial % 2  # every other fit is already finished
        net = wide(folder, max_epochs=total).fit(*blobs)
        assert net.callbacks_["Checkpoint"].resumed_from_ == newest
        whole = wide(max_epochs=total).fit(*blobs)
        assert np.array_equal(weights(net.module_), weights(whole.module_))
        assert os.listdir(newest.parent) == [f"epoch-{total:06d}.pt"]
        if hits == wanted:
            break
    assert hits == wanted


class Tally(Callback):
    """Adds a byte to a file for each epoch trained, and dies in the epoch after `DIE_AFTER`."""

    def on_batch_end(self, ctx, batch, output):
        if str(Path(os.environ["TALLY"]).stat().st_size) == os.environ.get("DIE_AFTER"):
            os.kill(os.getpid(), signal.SIGKILL)

    def on_epoch_end(self, ctx):
        with open(os.environ["TALLY"], "a") as file:
            file.write(".")


def search(data, *callbacks):
    net = classifier(callbacks=[EarlyStopping(patience=1, min_delta=0.02), Tally(), *callbacks])
    grid = {"lr": [0.3, 0.01], "module__dropout": [0.0, 0.2]}
    return GridSearchCV(net, grid, cv=2, scoring="neg_log_loss", error_score="raise").fit(*data)


def search_and_die(data, folder, environment):
    torch.set_num_threads(1)
    os.environ.update(environment)
    search(data, Checkpoint(folder, resume=True))


def test_a_killed_search_retrains_nothing(processes, blobs, tmp_path, monkeypatch):
    tally, folder = tmp_path / "tally", tmp_path / "checkpoints"
    monkeypatch.setenv("TALLY", str(tally))
    tally.touch()
    whole = search(blobs)
    total = len(tally.read_text())
    assert total < 9 * 8  # some fits stop early
    tally.write_text("")
    environment = {"TALLY": str(tally), "DIE_AFTER": str(total // 2)}
    child = processes.Process(target=search_and_die, args=(blobs, folder, environment))
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL and len(tally.read_text()) == total // 2
    for _ in range(2):
        again = search(blobs, Checkpoint(folder, resume=True))
        assert len(tally.read_text()) == total
        for split in ("split0_test_score", "split1_test_score"):
            assert list(again.cv_results_[split]) == list(whole.cv_results_[split])
        assert np.array_equal(again.predict_proba(blobs[0]), whole.predict_proba(blobs[0]))
