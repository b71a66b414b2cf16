"""Data larger than memory: what a fit and a prediction add must not grow with the rows."""

import contextlib
import ctypes
import gc
import random
import sys
import threading
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from torch.utils.data import Dataset, IterableDataset

from netwrap import NeuralNet, NeuralNetClassifier, NeuralNetRegressor
from netwrap.callbacks import Callback
from tests.fresh_process import in_fresh_process

MB = 10**6
M_MMAP_THRESHOLD = -3  # from glibc's malloc.h
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and calls glibc")
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def private_bytes():
    """Resident memory without the pages of mapped files, which the system can drop."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("RssAnon:")[2].split()[0])


@contextlib.contextmanager
def memory_added():
    one_epoch(scoring="accuracy").fit(np.eye(20), np.arange(20) % 2)  # for the lazy imports
    gc.collect()
    libc = ctypes.CDLL("libc.so.6")
    # By itself, malloc moves this threshold up, and then keeps some freed blocks: how many depends
    # on the heap's layout. The same run may read 8 or 46 MB.
    libc.mallopt(M_MMAP_THRESHOLD, 2**17)
    libc.malloc_trim(0)  # or freed pages would be reused, and go uncounted
    level, added, done = private_bytes(), SimpleNamespace(peak=0), threading.Event()

    def watch():
        while not done.wait(0.002):
            added.peak = max(added.peak, private_bytes() - level)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield added
    finally:
        done.set()
        watcher.join()
        added.peak = max(added.peak, private_bytes() - level)


def memory_map(path, n_rows, n_columns, dtype=np.float32, **options):
    """Rows whose label shows in the first ten columns."""
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=n_rows)
    X = np.lib.format.open_memmap(path, "w+", dtype, (n_rows, n_columns), **options)
    noise = rng.normal(size=(1000, n_columns))
    for start in range(0, n_rows, 1000):
        X[start : start + 1000] = noise
        X[start : start + 1000, :10] += 4 * y[start : start + 1000, None] - 2
    X.flush()
    return np.load(path, mmap_mode="r"), y


def sparse_matrix(n_rows, n_columns):
    """Twenty entries a row, one of which shows the label."""
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=n_rows)
    columns = np.c_[y, rng.integers(2, n_columns, size=(n_rows, 19))]
    entries = (np.ones(columns.size), columns.ravel(), np.arange(n_rows + 1) * 20)
    return sp.csr_array(entries, shape=(n_rows, n_columns)), y


def one_epoch(kind=NeuralNetClassifier, **params):
    defaults = {"module__hidden": (16,), "lr": 0.01, "random_state": 0, "device": "cpu"}
    return kind(max_epochs=1, **defaults | params)


@pytest.fixture
def path(tmp_path):
    yield tmp_path / "X.npy"
    for file in tmp_path.iterdir():  # pytest would keep them
        file.unlink()


@linux
@in_fresh_process
def test_the_gauge_sees_a_copy_but_not_a_mapped_file(path):
    X, _ = memory_map(path, 10_000, 1000)
    with memory_added() as reading:
        X.sum()
    with memory_added() as copying:
        copy = np.array(X)
    assert reading.peak < 0.1 * copy.nbytes and copying.peak > 0.9 * copy.nbytes


@linux
@pytest.mark.parametrize(
    "layout", [{}, {"dtype": np.float64}, {"fortran_order": True}], ids=["plain", "double", "F"]
)
@in_fresh_process
def test_a_memory_map_is_never_copied(path, layout):
    X, y = memory_map(path, 40_000, 1000, **layout)
    with memory_added() as added:
        net = one_epoch(scoring="accuracy", valid_split=0.5).fit(X, y)
        predicted = net.predict(X)
    assert added.peak < 40 * MB  # a quarter of the rows as float32
    assert net.history_[-1, "valid_accuracy"] > 0.99 and (predicted == y).mean() > 0.99


@linux
@pytest.mark.parametrize("kind", [NeuralNet, partial(NeuralNetRegressor, scale_target=False)])
@in_fresh_process
def test_a_memory_map_can_be_the_target(path, kind):
    X, _ = memory_map(path, 40_000, 1000)
    with memory_added() as added:
        one_epoch(kind).fit(X, X)
    assert added.peak < 60 * MB


@linux
@pytest.mark.parametrize("layout", ["csr", "csc"])
@in_fresh_process
def test_a_sparse_matrix_is_dense_only_by_the_batch(layout):
    X, y = sparse_matrix(10_000, 10_000)
    X = X.asformat(layout)
    with memory_added() as added:
        net = one_epoch(scoring="accuracy").fit(X, y)
        predicted = net.predict(X)
    assert added.peak < 80 * MB  # a fifth of the dense matrix
    assert (predicted == y).mean() > 0.99


class Generated(IterableDataset):
    def __init__(self, n_rows):
        self.n_rows = n_rows

    def __iter__(self):
        for row in range(self.n_rows):
            yield torch.full((10_000,), 0.01 * (row % 2) - 0.005), row % 2


@linux
@in_fresh_process
def test_a_stream_is_held_only_by_the_batch():
    with memory_added() as added:
        net = one_epoch(scoring="accuracy").fit(Generated(6000), X_val=Generated(6000))
        predicted = net.predict(Generated(6000))
    assert added.peak < 80 * MB  # a third of the stream
    np.testing.assert_array_equal(predicted, np.arange(6000) % 2)


@linux
@in_fresh_process
def test_predictions_stream_into_a_file(path):
    X = np.random.default_rng(0).normal(size=(20_000, 4))
    net = NeuralNet(torch.nn.Linear(4, 2000), device="cpu").initialize(X)
    with memory_added() as added:
        out, start = np.lib.format.open_memmap(path, "w+", np.float32, (len(X), 2000)), 0
        for output in net.forward_iter(X):
            out[start : start + len(output)] = output
            start += len(output)
        out.flush()
    assert added.peak < out.nbytes / 4
    np.testing.assert_allclose(np.load(path, mmap_mode="r")[::97], net.predict(X[::97]), atol=1e-5)


class Augmented(Dataset):
    """Each item is a fresh draw from the three global generators."""

    def __len__(self):
        return 16

    def __getitem__(self, row):
        return torch.tensor([torch.rand(()).item(), np.random.rand(), random.random()]), row % 2


class Inputs(Callback):
    def on_train_begin(self, ctx):
        self.seen = []

    def on_batch_begin(self, ctx, batch):
        self.seen += batch.X.flatten().tolist()


def test_loader_workers_draw_their_own_numbers_from_the_seed():
    def draws(seed):
        net = one_epoch(batch_size=4, loader__num_workers=2, callbacks=[Inputs()])
        net.set_params(max_epochs=2, random_state=seed).fit(Augmented())
        return net.callbacks_["Inputs"].seen

    first = draws(0)
    assert len(set(first)) == 2 * 16 * 3  # no repeat across workers or epochs
    assert draws(0) == first
    assert not set(draws(1)) & set(first)


def test_loader_workers_leave_the_result_alone(path):
    X, y = memory_map(path, 2000, 1000)
    nets = [one_epoch(loader__num_workers=n).fit(X, y) for n in (0, 2)]
    np.testing.assert_array_equal(*(net.predict_proba(X) for net in nets))


@linux
@pytest.mark.slow
@in_fresh_process
def test_an_epoch_over_a_4_gb_memory_map(path):
    X, y = memory_map(path, 1_000_000, 1000)
    with memory_added() as added:
        net = NeuralNetClassifier(max_epochs=1, random_state=0, device="cpu").fit(X, y)
        accuracy = net.score(X, y)
    print(f"{X.nbytes / MB:.0f} MB mapped, {added.peak / MB:.0f} MB added")
    assert added.peak < 500 * MB and accuracy > 0.99


@linux
@pytest.mark.slow
@in_fresh_process
def test_an_epoch_over_a_sparse_matrix_of_200_000_by_100_000():
    X, y = sparse_matrix(200_000, 100_000)
    with memory_added() as added:
        accuracy = one_epoch().fit(X, y).score(X[:10_000], y[:10_000])
    print(f"{added.peak / MB:.0f} MB added")
    assert added.peak < 500 * MB and accuracy > 0.99
