import functools
import multiprocessing
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from torch.utils import data as td

from netwrap._data.batches import _Fetcher
from netwrap._data.inputs import Reader
from netwrap._data.source import Source
from tests.data.support import Pairs
from tests.data.test_large_data import Augmented
from tests.support import Spy, classifier, seen

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

PERSISTENT = {"loader__num_workers": 1, "loader__persistent_workers": True}


def note_start(log, worker):
    with log.open("a") as file:
        file.write("x")


@pytest.mark.parametrize("form", ["array", "dataset", "X_val", "loader"])
def test_persistent_workers_start_once_a_side_and_end_with_the_fit(form, blobs, tmp_path):
    note, before = (
        functools.partial(note_start, tmp_path / "log"),
        multiprocessing.active_children(),
    )
    loader = td.DataLoader(
        Pairs(*blobs), 99, num_workers=1, persistent_workers=True, worker_init_fn=note
    )
    data = {
        "array": {"X": blobs[0], "y": blobs[1]},
        "dataset": {"X": Pairs(*blobs)},
        "X_val": {"X": Pairs(*blobs), "X_val": Pairs(*blobs)},
        "loader": {"X": Pairs(*blobs), "X_val": loader},
    }[form]
    net = classifier(max_epochs=3, scoring="accuracy", validate_every_steps=2)
    expected = net.fit(**data).history_[:, "valid_loss"]
    (tmp_path / "log").write_text("")
    net.set_params(loader__worker_init_fn=note, **PERSISTENT).fit(**data)
    assert net.history_[:, "valid_loss"] == expected
    assert (tmp_path / "log").read_text() == "xx"
    assert set(multiprocessing.active_children()) <= set(before)


def test_persistent_workers_draw_what_new_ones_draw():
    def draws(persistent):
        net = classifier(max_epochs=3, batch_size=6, callbacks=[Spy()], loader__num_workers=2)
        net.set_params(loader__persistent_workers=persistent).fit(Augmented())
        return torch.cat([batch.X for batch in seen(net)])

    assert torch.equal(draws(True), draws(False))


@pytest.mark.parametrize(
    "view",
    [
        lambda X: X,
        lambda X: X[:5:-2, 3:],
        lambda X: {"a": np.asarray(X).T, "b": X[7]},
        lambda X: Pairs(X),
    ],
)
@pytest.mark.parametrize("mode", ["r", "r+", "c"])
def test_a_memory_map_travels_by_name(view, mode, tmp_path):
    np.save(tmp_path / "X.npy", np.random.rand(200, 200))
    X = np.load(tmp_path / "X.npy", mmap_mode=mode)
    if mode != "r":
        X += 1
    source, rows = Source(Reader(torch.float32).read(view(X))), np.array([5, 0, 90])
    sent = ForkingPickler.dumps(_Fetcher(source))
    assert mode == "c" or len(sent) < X.nbytes / 50
    torch.testing.assert_close(pickle.loads(sent)[rows, None].X, source.take(rows).X)


@pytest.mark.slow
def test_spawned_workers_read_a_memory_map(blobs, tmp_path):
    np.save(tmp_path / "X.npy", blobs[0])
    X, y = np.load(tmp_path / "X.npy", mmap_mode="r"), torch.tensor(blobs[1])
    net = classifier(loader__multiprocessing_context="spawn", **PERSISTENT).fit(Pairs(X, y))
    np.testing.assert_array_equal(net.predict_proba(X), classifier().fit(X, y).predict_proba(X))
