import copy
import itertools
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torchmetrics.classification import MulticlassF1Score

from netwrap import NeuralNet
from netwrap.callbacks import BatchHistory, LRScheduler, Metric, PhaseTimer, _metric
from tests.callbacks.support import accuracy
from tests.support import classifier, stack, weights
from tests.torchrun import torchrun


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_batch_history_matches_a_plain_loop(blobs, reduction):
    X, y = map(torch.as_tensor, blobs)
    module, expected = stack(), []
    halving = LRScheduler(torch.optim.lr_scheduler.ExponentialLR, step_every="step", gamma=0.5)
    net = classifier(module, max_epochs=2, shuffle=False, optimizer=torch.optim.SGD, lr=0.001)
    net.set_params(callbacks=[BatchHistory(), halving], criterion__reduction=reduction).fit(*blobs)
    for step, rows in enumerate(torch.arange(300).split(128) * 2):
        loss, lr = F.cross_entropy(module(X[rows]), y[rows], reduction=reduction), 0.001 / 2**step
        mean = loss.item() / (len(rows) if reduction == "sum" else 1)
        expected.append([step // 3 + 1, step + 1, len(rows), lr, mean])
        module.zero_grad()
        loss.backward()
        torch.optim.SGD(module.parameters(), lr).step()
    frame = net.history_.to_frame("batches")
    assert list(frame) == ["epoch", "step", "n_rows", "lr", "train_loss"]
    np.testing.assert_allclose(frame, expected, rtol=1e-5)


@pytest.mark.parametrize(("accumulate", "steps"), [(1, 3), (2, 2)])
def test_phase_timer_puts_each_second_in_its_phase(blobs, monkeypatch, accumulate, steps):
    clock = types.SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(_metric, "time", clock)

    def spend(seconds):
        clock.now += seconds

    class Module(nn.Linear):
        def forward(self, x):
            spend(10 if self.training else 10_000)
            return super().forward(x)

    def criterion(y_pred, y):
        if y_pred.requires_grad:
            spend(100)
            y_pred.register_hook(lambda grad: spend(1000))
        return F.cross_entropy(y_pred, y)

    class Optimizer(torch.optim.SGD):
        def step(self, closure=None):
            spend(7)

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            for row in itertools.islice(zip(*blobs, strict=True), 30):
                spend(1)
                yield row

    net = NeuralNet(Module(5, 3), criterion=criterion, optimizer=Optimizer, max_epochs=2)
    net.set_params(callbacks=[PhaseTimer()], batch_size=10, accumulate_batches=accumulate)
    row = net.set_params(predict_batch_size=300).fit(Stream(), X_val=blobs[0], y_val=blobs[1])
    assert {k: v for k, v in row.history_[-1].items() if k.startswith("dur_")} == {
        "dur_data": 30,
        "dur_forward": 30,
        "dur_loss": 300,
        "dur_backward": 3000,
        "dur_step": 7 * steps,
        "dur_valid": 10_000,
    }


def test_measuring_leaves_training_as_it_is(blobs):
    plain = classifier(module__dropout=0.3)
    callbacks = [PhaseTimer(), BatchHistory(), Metric("acc", accuracy, on="train")]
    measured = copy.deepcopy(plain).set_params(callbacks=callbacks, verbose=2).fit(*blobs)
    np.testing.assert_array_equal(weights(measured.module_), weights(plain.fit(*blobs).module_))


@pytest.mark.cuda
def test_measuring_on_a_gpu(blobs):
    def fitted(device):
        callbacks = [PhaseTimer(), Metric("f1", MulticlassF1Score(3)), Metric("acc", accuracy)]
        return classifier(stack(), callbacks=callbacks, device=device).fit(*blobs).history_

    on_gpu, on_cpu = fitted("cuda"), fitted("cpu")
    for name in ("train_loss", "valid_f1", "valid_acc"):
        assert on_gpu[:, name] == pytest.approx(on_cpu[:, name], rel=1e-3)


@pytest.mark.slow
def test_two_workers_measure_what_one_does(tmp_path):
    result = torchrun(2, "-m", "tests.training.distributed_measuring", tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("train_loss") == 1 and result.stdout.count("agreed") == 2
    assert len(list(tmp_path.glob("*/events.*"))) == 1
