"""Metric, BatchHistory and PhaseTimer."""

import copy
import itertools
import pickle
import types

import numpy as np
import pytest
import torch
from sklearn.metrics import (
    accuracy_score,
    confusion_matrix,
    f1_score,
    mean_absolute_error,
    r2_score,
)
from torch import nn
from torch.nn import functional as F
from torchmetrics import MetricCollection
from torchmetrics.classification import (
    BinaryAccuracy,
    MulticlassAccuracy,
    MulticlassConfusionMatrix,
    MulticlassF1Score,
)

from netwrap import NeuralNet, NeuralNetClassifier, NeuralNetRegressor
from netwrap.callbacks import (
    BatchHistory,
    EarlyStopping,
    LRScheduler,
    Metric,
    Mixup,
    PhaseTimer,
    _metric,
)
from tests.callbacks.support import accuracy
from tests.support import classifier, stack, weights
from tests.torchrun import torchrun


def test_metrics_of_the_whole_validation_set(blobs):
    X, y = blobs
    labels, given = np.array(["a", "b", "c"])[y], MulticlassF1Score(3)
    given.update(torch.tensor([0, 1]), torch.tensor([1, 2]))  # must neither count nor be reset
    callbacks = [Metric("acc", accuracy), Metric("f1", given)]
    net = classifier(max_epochs=1, lr=0.003, predict_batch_size=7, callbacks=callbacks)
    for _ in range(3):
        net.partial_fit(X[:200], labels[:200], X_val=X[200:], y_val=labels[200:])
        row, both = net.history_[-1], (labels[200:], net.predict(X[200:]))
        assert row["valid_acc"] == pytest.approx(accuracy_score(*both))
        assert row["valid_f1"] == pytest.approx(f1_score(*both, average="macro"))
        net = pickle.loads(pickle.dumps(net))
    assert len(set(net.history_[:, "valid_f1"])) == 3
    assert given.update_count == 1


def test_a_column_for_each_value(blobs, capsys):
    X, y = blobs[0], np.array(["win", "draw", "loss"])[blobs[1]]
    parts = {"acc": MulticlassAccuracy(3, average="micro"), "n": MulticlassConfusionMatrix(3)}
    callbacks = [
        Metric("f1", MulticlassF1Score(3, average=None)),
        Metric("all", MetricCollection(parts)),
        Metric("own", lambda y_pred, y: {"rows": len(y), "ends": np.array([1, 2])}, on="train"),
    ]
    net = classifier(max_epochs=2, lr=0.003, predict_batch_size=7, callbacks=callbacks, verbose=1)
    row, labels = net.fit(X, y, X_val=X[:99], y_val=y[:99]).history_[-1], net.classes_
    both = y[:99], net.predict(X[:99])
    assert [row[f"valid_f1_{k}"] for k in labels] == pytest.approx(f1_score(*both, average=None))
    assert row["valid_all_acc"] == pytest.approx(accuracy_score(*both))
    counts = [[row[f"valid_all_n_{true}_{said}"] for said in labels] for true in labels]
    assert counts == confusion_matrix(*both).tolist()
    assert [row[f"train_own_{k}"] for k in ("rows", "ends_0", "ends_1")] == [300, 1, 2]
    assert "valid_f1_draw" in capsys.readouterr().out


def test_one_of_several_values_can_be_monitored(blobs):
    def fit(*monitor, **mode):
        callbacks = [Metric("f", lambda y_pred, y: [1, 2, 3]), EarlyStopping(*monitor, 2, **mode)]
        labels = np.array(["win", "draw", "loss"])[blobs[1]]
        return classifier(callbacks=callbacks).fit(blobs[0], labels)

    assert fit("valid_f_win", mode="max").n_iter_ == 3
    for name in ("valid_f", "valid_f_won"):
        with pytest.raises(ValueError, match=r"does not record.*valid_f_win"):
            fit(name, mode="max")
    with pytest.raises(ValueError, match="Pass mode="):
        fit("valid_f_loss")


def test_metrics_of_the_training_steps(blobs):
    callbacks = [Metric("ce", F.cross_entropy, on="train")]
    history = classifier(callbacks=callbacks).fit(*blobs).history_
    assert history[:, "train_ce"] == pytest.approx(history[:, "train_loss"], rel=1e-5)
    assert "valid_loss" not in history[-1]


def test_each_validation_inside_an_epoch_starts_afresh(blobs):
    net = classifier(callbacks=[Metric("ce", F.cross_entropy)], batch_size=50, max_epochs=2)
    frame = net.set_params(validate_every_steps=2).fit(*blobs).history_.to_frame("validations")
    np.testing.assert_allclose(frame["valid_ce"], frame["valid_loss"], rtol=1e-5)


@pytest.mark.parametrize("scale_target", [True, False])
def test_a_regressors_metric_is_in_the_units_and_shape_of_y(blobs, scale_target):
    X, y = blobs[0], 1000 + 50 * blobs[0][:, 0]
    callbacks = [Metric("mae", lambda y_pred, y: (y_pred - y).abs().mean())]
    net = NeuralNetRegressor(callbacks=callbacks, scale_target=scale_target, random_state=0)
    net.partial_fit(X, y, X_val=X, y_val=y)
    expected = mean_absolute_error(y, net.predict(X))
    assert net.history_[-1, "valid_mae"] == pytest.approx(expected, rel=1e-4)


def test_a_binary_torchmetric_on_one_output_in_mixed_precision(blobs):
    X, y = blobs[0], blobs[1] == 0
    callbacks = [Metric("acc", BinaryAccuracy()), Metric("top", lambda p, y: p.numpy().max())]
    net = classifier(stack(out_features=1), callbacks=callbacks, precision="bf16-mixed")
    net.fit(X, y, X_val=X, y_val=y)
    assert net.history_[-1, "valid_acc"] == pytest.approx(net.score(X, y))


class TwoHeads(nn.Linear):
    def forward(self, x):
        output = super().forward(x)
        return {"a": output[:, 0], "b": output[:, 1]}


def squared_errors(y_pred, y):
    return F.mse_loss(y_pred["a"], y["a"]) + F.mse_loss(y_pred["b"], y["b"])


def test_nested_outputs_and_dict_targets(blobs):
    X, callbacks = blobs[0], [Metric("both", squared_errors)]
    net = NeuralNet(TwoHeads(5, 2), criterion=squared_errors, callbacks=callbacks)
    net.set_params(max_epochs=2, predict_batch_size=16).fit(X, {"a": X[:, 0], "b": X[:, 1]})
    assert net.history_[:, "valid_both"] == pytest.approx(net.history_[:, "valid_loss"], rel=1e-5)


def test_early_stopping_sees_a_metric_listed_after_it(blobs):
    stopping = EarlyStopping("valid_flat", patience=2, mode="max")
    net = classifier(callbacks=[stopping, Metric("flat", lambda y_pred, y: 1)]).fit(*blobs)
    assert net.n_iter_ == 3


@pytest.mark.parametrize(
    ("metric", "error", "message"),
    [
        (Metric("a", accuracy, on="test"), ValueError, "'train' or 'valid'"),
        (Metric(accuracy, "a"), TypeError, "name first"),
        (Metric("a", BinaryAccuracy), TypeError, "torchmetrics instance"),
        (Metric("a", r2_score), ValueError, "takes y_true first"),
        (Metric("loss", accuracy), ValueError, "'valid_loss' already"),
        (Metric("loss", accuracy, on="train"), ValueError, "'train_loss' already"),
        (Metric("a", lambda y_pred, y: {"note": "good"}), TypeError, "got 'good'"),
        (Metric("a", lambda y_pred, y: []), TypeError, "must give a number"),
        (Metric("a", lambda y_pred, y: torch.zeros(200, 200)), ValueError, "over 10,000"),
    ],
)
def test_metric_refuses(blobs, metric, error, message):
    with pytest.raises(error, match=message):
        classifier(callbacks=[metric]).fit(*blobs)


def test_metric_names_batches_that_cannot_be_joined(blobs):
    callbacks = [Mixup(1.0, p=0.5), Metric("acc", accuracy, on="train")]
    with pytest.raises(ValueError, match="shapes differ between batches"):
        classifier(callbacks=callbacks, batch_size=10).fit(*blobs)


def test_metric_needs_the_steps_outputs(blobs):
    class LossOnly(NeuralNetClassifier):
        def valid_step(self, batch):
            return self.compute_loss(batch)["loss"]

    with pytest.raises(ValueError, match='valid_step must return them as "y_pred"'):
        LossOnly(callbacks=[Metric("acc", accuracy)]).fit(*blobs)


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
