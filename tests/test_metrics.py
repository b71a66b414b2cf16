"""Accumulators, and the callbacks that measure."""

import copy
import itertools
import operator
import pickle
import types
from collections import namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, f1_score, mean_absolute_error, r2_score
from torch import nn
from torch.nn import functional as F
from torchmetrics.classification import BinaryAccuracy, MulticlassF1Score

from netwrap import NeuralNet, NeuralNetClassifier, NeuralNetRegressor
from netwrap._accumulators import Collector, WeightedMean
from netwrap.callbacks import (
    BatchHistory,
    EarlyStopping,
    LRScheduler,
    Metric,
    Mixup,
    PhaseTimer,
    _measuring,
)
from netwrap.metrics import Accumulator
from tests.support import classifier, stack, weights
from tests.torchrun import torchrun

SIZES = st.lists(st.integers(1, 9), min_size=1, max_size=8)


def accuracy(y_pred, y):
    return (y_pred.argmax(1) == y).double().mean()


@given(st.lists(st.integers(-9, 9), min_size=1))
def test_accumulator_folds_numbers_from_the_left(values):
    difference = Accumulator(operator.sub)
    for value in values:
        difference.update(value)
    assert difference.compute() == (values[0] - sum(values[1:]), len(values))


@given(SIZES)
def test_accumulator_counts_the_rows_of_tensors(sizes):
    rows, joined = torch.arange(2.0 * sum(sizes)).view(-1, 2), Accumulator(lambda *x: torch.cat(x))
    for part in rows.split([0, *sizes]):
        joined.update(part)
    value, n_rows = joined.compute()
    assert torch.equal(value, rows) and n_rows == sum(sizes)


def test_an_op_in_place_changes_neither_inputs_nor_earlier_results():
    first, total = torch.ones(2, requires_grad=True), Accumulator(torch.Tensor.add_)
    total.update(first)
    before, _ = total.compute()
    total.update(first * 2)
    assert first.tolist() == before.tolist() == [1, 1]
    assert total.compute()[0].tolist() == [3, 3] and not total.compute()[0].requires_grad


def test_accumulator_device_and_reset():
    total = Accumulator(torch.add, device="meta")
    total.update(torch.ones(3))
    assert total.compute()[0].is_meta
    total.reset()
    with pytest.raises(ValueError, match="empty"):
        total.compute()


@pytest.mark.parametrize("value", ["1", None, [1.0], np.ones(2), {"a": 1}])
def test_accumulator_refuses_other_values(value):
    with pytest.raises(TypeError, match=f"numbers or tensors, got {type(value).__name__}"):
        Accumulator(max).update(value)


def test_accumulator_refuses_bad_arguments():
    with pytest.raises(TypeError, match="op must be a function"):
        Accumulator("sum")
    for n_rows in (-1, 1.5, "2"):
        with pytest.raises(ValueError, match="n_rows must be"):
            Accumulator(max).update(1, n_rows)


class Remote(torch.Tensor):
    is_cpu = False


@pytest.mark.parametrize("kind", [torch.Tensor, Remote])
@pytest.mark.parametrize("count", [1, 256, 700])
def test_weighted_mean(count, kind):
    values, shares = np.random.default_rng(0).random((2, count))
    mean, buffer = WeightedMean(), torch.zeros((), dtype=torch.float64).as_subclass(kind)
    for index, (value, share) in enumerate(zip(values, shares, strict=True)):
        mean.update(buffer.fill_(value), torch.tensor(share) if index % 2 else share)
    assert mean.compute() == mean.compute() == pytest.approx(np.average(values, weights=shares))


Pair = namedtuple("Pair", "first rest")


@given(SIZES)
def test_collector_joins_nested_batches(sizes):
    rows, collector = torch.arange(sum(sizes)), Collector()
    for part in rows.clone().split(sizes):
        collector.update(Pair(part, {"twice": 2 * part, "nothing": None}), len(part))
        part.zero_()
    joined = collector.compute()
    assert torch.equal(joined.first, rows) and torch.equal(joined.rest["twice"], 2 * rows)
    assert joined.rest["nothing"] is None


def test_collector_joins_once(monkeypatch):
    joins, cat, collector = [], torch.cat, Collector()
    monkeypatch.setattr(torch, "cat", lambda parts: joins.append(len(parts)) or cat(parts))
    for _ in range(500):
        collector.update(torch.ones(2), 2)
    assert len(collector.compute()) == 1000 and joins == [500]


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
        (Metric("a", MulticlassF1Score(3, average=None)), TypeError, r"got shape \(3,\)"),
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
    monkeypatch.setattr(_measuring, "time", clock)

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
    result = torchrun(2, "-m", "tests.distributed_measuring", tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("train_loss") == 1 and result.stdout.count("agreed") == 2
    assert len(list(tmp_path.glob("*/events.*"))) == 1
