"""The GPU paths, against the CPU. Without a GPU these tests skip.

Tests that take the `device` fixture also run on the CPU, which keeps the tests themselves right.
"""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse as sp
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import TensorDataset

from netwrap import NeuralNetRegressor, to_device
from netwrap.callbacks import Callback, Checkpoint, EarlyStopping, WeightAveraging
from netwrap.model_selection import GridSearchCV
from tests.support import Spy, classifier, seen, stack
from tests.torchrun import torchrun

WEIGHTS = np.linspace(0.5, 2, 300)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


def assert_same_predictions(net, other, X, tolerance=1e-3):
    np.testing.assert_allclose(net.predict_proba(X), other.predict_proba(X), atol=tolerance)


def test_to_device_moves_nested_data_but_not_batch_sizes(device):
    data = {"rows": [torch.ones(2)], "packed": pack_sequence([torch.ones(3)]), "name": "a"}
    moved = to_device(data, device, non_blocking=True)
    assert moved["rows"][0].device.type == moved["packed"].data.device.type == device
    assert moved["packed"].batch_sizes.is_cpu and data["rows"][0].is_cpu
    assert to_device(moved, "cpu")["rows"][0].equal(data["rows"][0])


@pytest.mark.cuda
def test_auto_takes_the_gpu_and_returns_results_on_the_cpu(blobs):
    net = classifier().fit(*blobs)
    assert all(parameter.is_cuda for parameter in net.module_.parameters())
    assert net.forward(blobs[0]).is_cpu


@pytest.mark.parametrize("form", ["array", "tensor on the device", "sparse", "dataset"])
def test_a_fit_equals_that_on_the_cpu(blobs, device, form):
    X, y = blobs
    data = {
        "array": (X, y, WEIGHTS),
        "tensor on the device": [torch.tensor(part, device=device) for part in (X, y, WEIGHTS)],
        "sparse": (sp.csr_array(X), y, WEIGHTS),
        "dataset": [TensorDataset(*map(torch.tensor, (X, y, WEIGHTS)))],
    }[form]
    options = {"scoring": "neg_log_loss", "class_weight": {0: 2}, "accumulate_batches": 2}
    net = classifier(device=device, callbacks=[Spy()], **options).fit(*data)
    expected = classifier(device="cpu", **options).fit(X, y, WEIGHTS)
    assert {part.device.type for b in seen(net) for part in (b.X, b.y, b.weight)} == {device}
    assert_same_predictions(net, expected, X)
    name = "valid_neg_log_loss"
    np.testing.assert_allclose(net.history_[:, name], expected.history_[:, name], atol=1e-3)


def test_a_regressor_predicts_in_the_units_of_y(blobs, device):
    X, y = blobs[0], 1000 + 50 * blobs[0][:, 0]
    net = NeuralNetRegressor(device=device, scoring="r2", random_state=0).fit(X, y)
    assert net.history_[-1, "valid_r2"] > 0.95 and net.score(X, y) > 0.95


@pytest.mark.cuda
@pytest.mark.parametrize("fits", [True, False])
def test_data_stays_on_the_device_if_it_fits(blobs, monkeypatch, fits):
    pinned, pin = [], torch.Tensor.pin_memory
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: pinned.append(x.shape) or pin(x))
    if not fits:
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 0))
    net = classifier(device="cuda").fit(*blobs)
    assert pinned.count(blobs[0].shape) == (0 if fits else net.n_iter_)
    assert_same_predictions(net, classifier(device="cpu").fit(*blobs), blobs[0])


class NoWaiting(Callback):
    """Makes torch raise if the host waits for the device between two steps of epoch 2."""

    def on_step_end(self, ctx, optimizer_name):
        if ctx.step in (11, 20):
            torch.cuda.set_sync_debug_mode("error" if ctx.step == 11 else "default")

    def on_train_end(self, ctx):
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["32", "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("resident", [True, False])
def test_no_step_waits_for_the_device(blobs, precision, resident):
    X, y = blobs
    data = (X, y) if resident else (TensorDataset(torch.tensor(X), torch.tensor(y)), None)
    options = {"batch_size": 30, "max_epochs": 2, "clip_grad_norm": 1.0, "callbacks": [NoWaiting()]}
    net = classifier(device="cuda", precision=precision, **options).fit(*data, WEIGHTS)
    assert net.score(X, y) > 0.9


@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16-mixed", torch.bfloat16), ("16-mixed", torch.float16)]
)
def test_mixed_precision(blobs, device, precision, dtype):
    net = classifier(device=device, precision=precision, clip_grad_norm=1.0).fit(*blobs)
    assert net.forward(blobs[0]).dtype == dtype
    assert {parameter.dtype for parameter in net.module_.parameters()} == {torch.float32}
    assert net.score(*blobs) > 0.95


def test_a_packed_search_equals_plain_fits(blobs, device):
    X, y = blobs
    folds = [(np.arange(300) % 3 != k, np.arange(300) % 3 == k) for k in range(3)]
    folds = [tuple(map(np.flatnonzero, fold)) for fold in folds]
    rates = [0.003, 0.03]
    search = GridSearchCV(classifier(device=device), {"lr": rates}, cv=folds, refit=False)
    search.set_params(scoring=lambda net, X, y: net.evaluate(X, y)["loss"]).fit(X, y)
    assert {fit["how"] for fit in search.plan_} == {"packed"}
    train, test = folds[0]
    nets = [classifier(device="cpu", lr=lr).fit(X[train], y[train]) for lr in rates]
    expected = [net.evaluate(X[test], y[test])["loss"] for net in nets]
    np.testing.assert_allclose(search.cv_results_["split0_test_score"], expected, atol=1e-3)


@pytest.mark.cuda
def test_a_compiled_fit_equals_a_plain_one(blobs):
    nets = [classifier(device="cuda", compile=flag).fit(*blobs) for flag in (False, True)]
    assert_same_predictions(*nets, blobs[0])


@pytest.mark.parametrize("precision", ["32", "16-mixed"])
def test_a_resumed_fit_equals_an_unbroken_one(blobs, device, precision, tmp_path):
    def fit(epochs, folder):
        chosen = [Checkpoint(tmp_path / folder, resume=True), WeightAveraging()]
        options = {"device": device, "precision": precision, "module__dropout": 0.3}
        return classifier(max_epochs=epochs, callbacks=chosen, **options).fit(*blobs)

    fit(2, "split")
    resumed = fit(4, "split")
    assert resumed.callbacks_["Checkpoint"].resumed_from_ is not None
    assert_same_predictions(resumed, fit(4, "unbroken"), blobs[0], 1e-5)


def test_a_continued_fit_moves_between_devices(blobs, device):
    net = classifier(device="cpu", warm_start=True, max_epochs=2, callbacks=[WeightAveraging()])
    for place in ("cpu", device, "cpu"):
        net.set_params(device=place).fit(*blobs)
        assert next(net.module_.parameters()).device.type == place
    expected = classifier(device="cpu", max_epochs=6, callbacks=[WeightAveraging()]).fit(*blobs)
    assert_same_predictions(net, expected, blobs[0])


@pytest.mark.cuda
def test_the_seed_fixes_dropout_and_leaves_the_devices_generator_alone(blobs):
    state = torch.cuda.get_rng_state()
    nets = [classifier(device="cuda", module__dropout=0.5).fit(*blobs) for _ in range(2)]
    assert_same_predictions(*nets, blobs[0], 1e-6)
    assert torch.cuda.get_rng_state().equal(state)


WITHOUT_A_GPU = """
import pickle, numpy as np, torch
from sklearn.base import clone

assert not torch.cuda.is_available()
with open("net.pickle", "rb") as file:
    unpickled, X, y, expected = pickle.load(file)
loaded = clone(unpickled).set_params(device="auto").load("net.pt")
for net in (unpickled, loaded):
    np.testing.assert_allclose(net.predict_proba(X), expected, atol=1e-4)
    net.set_params(device="auto").partial_fit(X, y)
"""


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.cuda)],
)
def test_a_model_opens_where_there_is_no_gpu(blobs, device, tmp_path):
    X, y = blobs
    module, chosen = stack(middle=[nn.BatchNorm1d(16)]), [EarlyStopping(), WeightAveraging()]
    net = classifier(module, device=device, callbacks=chosen).fit(X, y)
    net.save(tmp_path / "net.pt")
    (tmp_path / "net.pickle").write_bytes(pickle.dumps((net, X, y, net.predict_proba(X))))
    assert next(net.module_.parameters()).device.type == device
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", WITHOUT_A_GPU], cwd=tmp_path, env=env, check=True)


WORKER = """
import numpy as np
from netwrap import NeuralNetClassifier

rng = np.random.default_rng(0)
X, weights = rng.normal(size=(97, 5)), rng.uniform(0.1, 3, 97)
options = {"batch_size": 32, "max_epochs": 3, "scoring": "accuracy", "random_state": 0}
nets = [NeuralNetClassifier(distributed=flag, device="cuda", **options) for flag in (True, False)]
results = [net.fit(X, X[:, :3].argmax(1), weights).predict_proba(X) for net in nets]
np.testing.assert_allclose(*results, atol=1e-3)
"""


@pytest.mark.cuda
def test_a_worker_per_gpu_equals_one_process(tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    process = torchrun(min(2, torch.cuda.device_count()), tmp_path / "worker.py")
    assert process.returncode == 0, process.stderr
