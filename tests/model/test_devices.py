"""The GPU paths, against the CPU. They need a device, or `tests/simulated_device.py`.

Tests that take the `device` fixture also run on the CPU, which keeps the tests themselves right.
"""

import copy
import functools
import os
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
import torch.distributed as dist
from sklearn.base import clone
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import TensorDataset, default_collate

from netwrap import NeuralNetEnsemble, NeuralNetRegressor, TabularMLP, to_device
from netwrap._packs import replacements
from netwrap._training.distributed import _refuse_sparse_gradients, worker_device
from netwrap.callbacks import Callback, Checkpoint, EarlyStopping, Freeze, WeightAveraging
from netwrap.model_selection import GridSearchCV, cross_validate
from tests import simulated_device
from tests.support import Spy, classifier, seen, stack, weights
from tests.torchrun import torchrun

WEIGHTS = np.linspace(0.5, 2, 300)


def simulated(test):
    """Mark a test that needs the simulated CUDA device, which hardware cannot stand in for."""
    only_there = pytest.mark.skipif(not simulated_device.KIND, reason="needs the simulated device")
    return pytest.mark.cuda(only_there(test))


@pytest.fixture(
    params=["cpu", *(pytest.param(k, marks=getattr(pytest.mark, k)) for k in ("cuda", "mps"))]
)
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
        "tensor on the device": [
            torch.tensor(part, device=device) for part in (X, y, WEIGHTS.astype(X.dtype))
        ],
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
@pytest.mark.hardware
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
@pytest.mark.hardware
def test_a_worker_per_gpu_equals_one_process(tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    process = torchrun(min(2, torch.cuda.device_count()), tmp_path / "worker.py")
    assert process.returncode == 0, process.stderr


def place(net):
    return next(net.module_.parameters()).device.type


def test_set_params_moves_a_fitted_net_at_its_next_prediction(blobs, device):
    net = classifier(device="cpu").fit(*blobs)
    expected = net.predict_proba(blobs[0])
    for where, call in ((device, net.score), ("cpu", net.evaluate), (device, net.partial_fit)):
        np.testing.assert_allclose(net.predict_proba(blobs[0]), expected, atol=1e-4)
        net.set_params(device=where)
        call(*blobs)
        assert place(net) == where
    with pytest.raises(ValueError, match="device='xpu' is not available"):
        net.set_params(device="xpu").predict(blobs[0])


def smoothed(output, target, table):
    return F.cross_entropy(output, table["labels"][target])


W = torch.tensor([1.0, 2.0, 3.0], dtype=torch.float64)


@pytest.mark.parametrize(
    "options",
    [
        {"criterion": F.cross_entropy, "criterion__weight": W},
        {"criterion": functools.partial(F.cross_entropy, weight=W)},
        {"criterion": nn.CrossEntropyLoss, "criterion__weight": W},
        {"criterion": smoothed, "criterion__table": {"labels": torch.eye(3)}},
    ],
)
def test_tensors_in_a_criterions_settings_move_too(blobs, device, options):
    net = classifier(device=device, **options).fit(*blobs)
    loss = net.evaluate(*blobs)["loss"]
    assert_same_predictions(net, classifier(device="cpu", **options).fit(*blobs), blobs[0])
    assert pickle.loads(pickle.dumps(net)).evaluate(*blobs)["loss"] == pytest.approx(loss, 1e-3)
    assert net.set_params(device="cpu").evaluate(*blobs)["loss"] == pytest.approx(loss, 1e-3)


class ForTheCPU(nn.Module):
    def __init__(self, slip):
        super().__init__()
        self.slip, self.layer, self.offset = slip, nn.Linear(5, 3), torch.zeros(5)

    def forward(self, X):
        if self.slip == "lengths":
            pack_padded_sequence(X, X.new_full([len(X)], 5).long(), batch_first=True)
        elif self.slip == "zeros" or (self.slip == "in training" and self.training):
            X = X + torch.zeros(X.shape)
        elif self.slip == "numpy":
            X.numpy()
        return self.layer(X + self.offset if self.slip == "attribute" else X)


@pytest.mark.cuda
@pytest.mark.parametrize("slip", ["lengths", "zeros", "in training", "numpy", "attribute"])
def test_a_module_that_works_only_on_the_cpu_is_told_to_ask_for_it(blobs, slip):
    net = classifier(ForTheCPU, module__slip=slip)
    with pytest.raises((RuntimeError, TypeError), match="set device='cpu'"):
        net.fit(*blobs)
    assert net.set_params(device="cpu").fit(*blobs).score(*blobs) > 0.9


@pytest.mark.cuda
@pytest.mark.parametrize(("device", "good_steps"), [("cuda", 0), ("auto", 1)])
def test_the_cpu_is_not_offered_where_the_gpu_was_asked_for_or_has_worked(
    blobs, device, good_steps
):
    class Failing(Callback):
        def on_batch_begin(self, ctx, batch):
            if ctx.step == good_steps:
                raise RuntimeError("mine")

    with pytest.raises(RuntimeError, match="^mine$"):
        classifier(device=device, callbacks=[Failing()]).fit(*blobs)


@simulated
def test_lack_of_memory_is_named_also_where_cublas_reports_it(blobs):
    expected = pytest.raises(RuntimeError, match="(?s)ALLOC_FAILED.*out of memory.*batch_size")
    with simulated_device.no_room_for_cublas(), expected:
        classifier().fit(*blobs)


BAD_INDICES = {
    "embedding": lambda x, index: F.embedding(index, x),
    "embedding_bag": lambda x, index: F.embedding_bag(index[None], x),
    "index_select": lambda x, index: x.index_select(0, index),
    "index_add": lambda x, index: x.index_add(0, index, x),
    "gather": lambda x, index: x.gather(1, index[:, None]),
    "scatter": lambda x, index: x.scatter(1, index[:, None], 1.0),
    "scatter_add": lambda x, index: x.scatter_add(1, index[:, None], x),
    "indexing": lambda x, index: x[index],
    "assignment": lambda x, index: x.index_put((index,), x),
    "one_hot": lambda x, index: F.one_hot(index, 2),
    "nll_loss": lambda x, index: F.cross_entropy(x, index),
    "a probability": lambda x, index: F.binary_cross_entropy(index.float(), x[0]),
}


@simulated
@pytest.mark.parametrize("name", BAD_INDICES)
def test_a_bad_index_ends_all_use_of_the_simulated_device(name):
    x = torch.ones(2, 2, device="cuda")
    BAD_INDICES[name](x, torch.tensor([0, 1], device="cuda"))
    with pytest.raises(IndexError):  # the host finds this one
        x.index_select(5, torch.tensor([0], device="cuda"))
    assert not simulated_device.has_asserted()
    with pytest.raises(RuntimeError, match="device-side assert"):
        BAD_INDICES[name](x, torch.tensor([0, 2], device="cuda"))
    with pytest.raises(RuntimeError, match="device-side assert"):
        x.cpu()
    assert simulated_device.has_asserted()
    simulated_device.reset()
    assert x.sum() == 4


def test_an_expanded_tensor_in_a_batch_trains(blobs, device):
    def collate(rows):
        X, y = default_collate(rows)
        return (X, torch.ones(5).expand(len(X), 5)), y

    class Scaled(nn.Linear):
        def forward(self, X, scale):
            return super().forward(X * scale)

    data = TensorDataset(*map(torch.tensor, blobs))
    net = classifier(Scaled(5, 3), device=device, loader__collate_fn=collate).fit(data)
    assert place(net) == device and net.score(data) > 0.9


def normed(norm):
    return nn.Sequential(norm(nn.Linear(5, 3)))


HOLDERS = {
    "a module on the device": lambda: classifier(stack().cuda()),
    "a weight on the device": lambda: classifier(criterion__weight=W.float().cuda()),
    "ASGD": lambda: classifier(optimizer=torch.optim.ASGD),
    "spectral_norm": lambda: classifier(normed(nn.utils.spectral_norm)),
    "weight_norm": lambda: classifier(normed(nn.utils.weight_norm)),
    "a callback's batches": lambda: classifier(callbacks=[Spy()]),
}


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_pickle_holds_nothing_on_the_device_and_takes_no_memory_there(blobs, holder):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            if torch.is_tensor(result) and result.is_cuda and not operation.is_view:
                made.append(operation)
            return result

    net, made = HOLDERS[holder]().set_params(max_epochs=2), []
    for content in (pickle.dumps(net), pickle.dumps(net.fit(*blobs))):
        with Watch():
            pickle.dumps(net)
        assert b"cuda" not in content and not made
    assert place(net) == place(copy.copy(net)) == "cuda"
    twin = pickle.loads(content)
    assert place(twin) == "cpu"
    assert_same_predictions(twin, net, blobs[0])
    assert_same_predictions(twin.partial_fit(*blobs), net.partial_fit(*blobs), blobs[0])


@simulated
@pytest.mark.parametrize("options", [{}, {"class_weight": {0: 2}}, {"valid_split": 0.2}])
def test_a_default_epoch_waits_for_the_device_no_more_with_more_steps(blobs, options):
    def waits(batch_size):
        before = simulated_device.waits()
        classifier(batch_size=batch_size, max_epochs=3, **options).fit(*blobs)
        return simulated_device.waits() - before

    assert 0 < waits(12) == waits(100)
    assert waits(2) == waits(3)  # which are replayed, after one comparison of their results


@pytest.mark.mps
def test_mps_is_taken_only_by_name_and_in_float32(blobs):
    assert place(classifier().fit(*blobs)) == "cpu"
    assert place(classifier(device="mps").fit(*blobs)) == "mps"
    with pytest.raises(ValueError, match="precision='32', or device='cpu'"):
        classifier(device="mps", precision="64").fit(*blobs)


@pytest.mark.mps
def test_no_copy_to_mps_is_non_blocking(blobs, monkeypatch):
    flags, to = [], torch.Tensor.to
    monkeypatch.setattr(
        torch.Tensor, "to", lambda *a, **k: flags.append(k.get("non_blocking")) or to(*a, **k)
    )
    X, y = blobs
    classifier(device="mps").fit(X, y).fit(torch.tensor(X, device="mps"), y, WEIGHTS).predict(X)
    assert flags and not any(flags)


def test_a_distributed_fit_takes_gloo_where_the_default_backend_is_missing(monkeypatch):
    chosen = []
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setattr(dist, "rendezvous", lambda url: iter([(dist.HashStore(), 0, 1)]))
    monkeypatch.setattr(dist, "get_default_backend_for_device", lambda device: "nccl")
    monkeypatch.setattr(dist, "is_nccl_available", lambda: False)
    monkeypatch.setattr(dist, "init_process_group", lambda backend, **_: chosen.append(backend))
    worker_device(torch.device("cpu"))
    assert chosen == ["gloo"]


@pytest.mark.cuda
def test_a_plain_tensor_on_the_device_is_saved_and_comes_back_there(blobs, tmp_path):
    class Projected(nn.Linear):
        def forward(self, X):
            if not hasattr(self, "matrix"):
                self.matrix = torch.randn(5, 5, device=X.device)
            return super().forward(X @ self.matrix)

    net = classifier(Projected, device="cuda", callbacks=[EarlyStopping()]).fit(*blobs)
    net.save(tmp_path / "net.pt")
    for where in ("cuda", "cpu"):
        loaded = clone(net).set_params(device=where).load(tmp_path / "net.pt")
        assert loaded.module_.matrix.device.type == where
        assert_same_predictions(loaded, net, blobs[0])


class Recurrent(nn.Module):
    def __init__(self, kind=nn.LSTM, packs=False):
        super().__init__()
        self.first, self.last, self.packs = nn.Linear(1, 4), nn.Linear(4, 3), packs
        self.rnn = kind(4, 4, num_layers=2, dropout=0.5, batch_first=True)

    def forward(self, X):
        steps = self.first(X[:, :, None])
        if self.packs:
            steps = pack_padded_sequence(steps, [5] * len(X), batch_first=True)
        state = self.rnn(steps)[1]
        return self.last((state[0] if isinstance(state, tuple) else state)[-1])


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(("kind", "packs"), [(nn.LSTM, False), (nn.GRU, True), (nn.RNN, False)])
def test_a_frozen_rnn_passes_gradients_on_and_drops_nothing(blobs, kind, packs):
    module = Recurrent(kind, packs)
    module.rnn.requires_grad_(False).eval()
    options = {"optimizer": torch.optim.SGD, "lr": 1.0, "batch_size": None, "max_epochs": 2}
    net = classifier(module, device="cuda", **options).fit(*blobs)
    optimizer = torch.optim.SGD(module.parameters(), 1.0)
    for _ in range(2):
        optimizer.zero_grad()
        F.cross_entropy(module(torch.tensor(blobs[0])), torch.tensor(blobs[1])).backward()
        optimizer.step()
    np.testing.assert_allclose(weights(net.module_), weights(module), atol=1e-5)
    assert net.module_.rnn.dropout == 0.5


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.filterwarnings("error:RNN module weights")
def test_a_copied_rnn_has_its_weights_in_one_block(blobs, tmp_path):
    chosen = [Freeze("rnn.*", until_epoch=1), WeightAveraging(), EarlyStopping()]
    net = classifier(Recurrent().cuda(), callbacks=chosen, max_epochs=2).fit(*blobs)
    net.save(tmp_path / "net.pt")
    assert_same_predictions(clone(net).load(tmp_path / "net.pt"), net, blobs[0])
    twin = net._on(net._fitted().snapshot())
    assert_same_predictions(twin, net, blobs[0])


@simulated
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_members_share_one_copy_of_the_rows():
    X = np.random.default_rng(0).normal(size=(2048, 128)).astype(np.float32)
    net = classifier(module__hidden=(), max_epochs=1, max_batches_per_epoch=1, batch_size=4)
    simulated_device.peak_bytes()
    held_before = simulated_device.peak_bytes()
    NeuralNetEnsemble(net, 20).fit(X, X[:, 0] > 0)
    # The rows, the pack's table of them, and a few copies on the way.
    assert simulated_device.peak_bytes() - held_before < 6 * X.nbytes


@pytest.mark.cuda
@pytest.mark.parametrize("inplace", [False, True])
def test_a_pack_draws_the_dropout_masks_of_plain_fits(blobs, inplace):
    net = classifier(stack(middle=[nn.Dropout(0.5, inplace)]), max_epochs=2)
    options = {"return_estimator": True, "return_indices": True, "return_plan": True}
    folds = cross_validate(net, *blobs, cv=3, **options)
    assert {fit["how"] for fit in folds["plan"]} == {"packed"}
    X, y = (part[folds["indices"]["train"][1]] for part in blobs)
    assert_same_predictions(folds["estimator"][1], net.fit(X, y), X)


@pytest.mark.cuda
def test_a_pack_with_dropout_is_audited(blobs, monkeypatch):
    monkeypatch.setitem(replacements.REPLACEMENTS, F.relu, lambda x, inplace: x)
    net = classifier(stack(middle=[nn.Dropout(0.5)]), max_epochs=2)
    plan = cross_validate(net, *blobs, cv=3, return_plan=True)["plan"]
    assert plan[0]["why"] == "a member's step in a pack differs from its own"


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_seeded_fit_on_many_categories_repeats():
    codes = np.random.default_rng(0).integers(40, size=600)
    X = pd.DataFrame({"shop": [f"shop {code}" for code in codes]})
    net = classifier(TabularMLP, max_epochs=2)
    first, second = (weights(net.fit(X, codes % 2).module_) for _ in range(2))
    assert any(name.endswith("table") for name in net.module_.state_dict())
    np.testing.assert_array_equal(first, second)


def test_sparse_gradients_are_refused_under_nccl(monkeypatch):
    modules, device = [nn.Sequential(nn.Embedding(3, 2, sparse=True))], torch.device("cuda")
    monkeypatch.setattr(dist, "get_backend_config", lambda: "cpu:gloo,cuda:gloo")
    _refuse_sparse_gradients(modules, device)
    monkeypatch.setattr(dist, "get_backend_config", lambda: "cuda:nccl")
    _refuse_sparse_gradients([nn.Embedding(3, 2)], device)
    with pytest.raises(ValueError, match="NCCL cannot exchange sparse.*sparse=False"):
        _refuse_sparse_gradients(modules, device)
    _refuse_sparse_gradients([modules[0].requires_grad_(False)], device)
