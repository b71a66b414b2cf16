"""Labels, targets, and what a module's output means."""

import collections
import threading
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss
from torch import nn
from torch.nn import functional as F

from netwrap import NeuralNet, NeuralNetRegressor, NonFiniteLossError
from tests.support import classifier, stack


@pytest.mark.parametrize(
    "labels",
    [
        lambda y: np.array(["yes", "no"])[y % 2],
        lambda y: y + 1,
        lambda y: 2.0 * (y == 1) - 1,
        lambda y: y == 1,
        lambda y: y.astype(np.int32),
        lambda y: torch.tensor(y),
        lambda y: pd.Categorical.from_codes(y, ["z", "a", "m"]),
        lambda y: pd.Series(y).map({0: "z", 1: "a", 2: "m"}).astype("category"),
        lambda y: pd.Series(y, dtype="Int64"),
        lambda y: pl.Series(np.array(["z", "a", "m"])[y]),
    ],
)
def test_labels_of_any_type(labels, blobs):
    X, y = blobs[0], labels(blobs[1])
    net = classifier().fit(X, y)
    assert net.classes_.tolist() == sorted(set(np.asarray(y).tolist()))
    assert (net.predict(X) == np.asarray(y)).mean() > 0.95
    np.testing.assert_array_equal(net.classes_[net.predict_proba(X).argmax(1)], net.predict(X))
    np.testing.assert_allclose(np.exp(net.predict_log_proba(X)), net.predict_proba(X), atol=1e-6)


@pytest.mark.parametrize("criterion", [None, nn.CrossEntropyLoss, nn.NLLLoss(), F.nll_loss])
@pytest.mark.parametrize("last", [nn.Identity(), nn.LogSoftmax(1), nn.Softmax(1)])
def test_logits_and_probabilities_train_alike(last, criterion, blobs):
    net = classifier(stack(last), criterion=criterion).fit(*blobs)
    assert net.output_ == ("probabilities" if isinstance(last, nn.Softmax) else "logits")
    expected = classifier(stack()).fit(*blobs).predict_proba(blobs[0])
    np.testing.assert_allclose(net.predict_proba(blobs[0]), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("last", "criterion"),
    [
        ([], nn.BCEWithLogitsLoss),
        ([nn.Flatten(0)], None),
        ([nn.Sigmoid()], None),
        ([nn.Sigmoid(), nn.Flatten(0)], nn.NLLLoss),
        ([nn.Sigmoid()], nn.BCELoss),
        ([nn.Sigmoid()], nn.BCEWithLogitsLoss),
    ],
)
def test_a_binary_module_with_one_output(last, criterion, blobs):
    X, y = blobs[0], blobs[1] == 0
    net = classifier(stack(*last, out_features=1), criterion=criterion, max_epochs=4).fit(X, y)
    plain = classifier(stack(out_features=1), max_epochs=4).fit(X, y)
    np.testing.assert_allclose(net.predict_proba(X), plain.predict_proba(X), atol=1e-3)
    assert net.evaluate(X, y)["loss"] == pytest.approx(log_loss(y, net.predict_proba(X)), rel=1e-3)
    assert net.predict_proba(X[:1]).shape == (1, 2)


def test_one_column_within_0_and_1_is_still_a_logit(blobs):
    module = nn.Linear(5, 1)
    nn.init.zeros_(module.weight), nn.init.constant_(module.bias, 0.5)
    assert classifier(module).fit(blobs[0], blobs[1] == 0).output_ == "logits"


def test_columns_that_sum_to_one_are_probabilities(blobs):
    class Normalized(nn.Linear):
        def forward(self, X):
            scores = super().forward(X).exp()
            return scores / scores.sum(1, keepdim=True)

    assert classifier(Normalized).fit(*blobs).output_ == "probabilities"


def test_another_criterion_gets_the_output_untouched(blobs):
    def brier(output, target):
        torch.testing.assert_close(output.sum(1), torch.ones(len(output)))
        return (output - F.one_hot(target, 3)).square().sum(1)

    assert classifier(stack(nn.Softmax(1)), criterion=brier).fit(*blobs).score(*blobs) > 0.95


def test_a_wrong_width_names_both_numbers(blobs):
    with pytest.raises(ValueError, match="3 outputs.*2 classes"):
        classifier(stack()).fit(blobs[0], blobs[1] == 0)


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array, pd.DataFrame])
def test_multilabel(form, blobs):
    X, y = blobs[0], (blobs[0][:, :3] > 1.5).astype(int)
    net = classifier(max_epochs=20, scoring="f1_micro").fit(X, form(y))
    assert net.predict(X).shape == net.predict_proba(X).shape == (300, 3)
    assert net.score(X, form(y)) > 0.9 and net.history_[-1, "valid_f1_micro"] > 0.9


@pytest.mark.parametrize("criterion", [None, nn.HuberLoss, lambda a, b: (a - b).square().mean()])
@pytest.mark.parametrize("last", [nn.Identity(), nn.Flatten(0)])
@pytest.mark.parametrize("shape", [(300,), (300, 1)])
def test_a_regressor_predicts_in_the_shape_of_y(shape, last, criterion, blobs):
    X, y = blobs[0], (blobs[0][:, 0] - blobs[0][:, 1]).reshape(shape)
    net = NeuralNetRegressor(
        stack(last, out_features=1), criterion=criterion, lr=0.03, max_epochs=15
    )
    assert net.fit(X, y).score(X, y) > 0.98 and net.predict(X).shape == shape


def test_targets_are_standardized_for_the_built_in_module(blobs):
    X = blobs[0]
    y = np.column_stack([1e9 + X[:, 0].astype(float), 1e-6 * X[:, 1], np.full(300, 7)])
    net = NeuralNetRegressor(random_state=0, scoring="neg_mean_absolute_error").fit(X, y)
    assert (np.abs(net.predict(X) - y).mean(0) < [0.1, 1e-7, 0.1]).all()
    assert -0.1 < net.history_[-1, "valid_neg_mean_absolute_error"] < 0


@pytest.mark.parametrize(
    ("kind", "criterion"),
    [(NeuralNet, None), (NeuralNetRegressor, None), (NeuralNetRegressor, lambda a, b: a - b)],
)
def test_a_target_that_would_broadcast_is_refused(kind, criterion, blobs):
    X = blobs[0]
    with pytest.raises(ValueError, match="broadcast"):
        kind(stack(out_features=1), criterion=criterion).fit(X, X[:, :3])


Heads = collections.namedtuple("Heads", "scores size")


@pytest.mark.parametrize("join", [lambda *x: x, Heads, lambda a, b: {"size": b, "logits": a}])
def test_forward_keeps_the_structure(join, blobs):
    class TwoHeads(nn.Linear):
        def forward(self, X):
            return join(super().forward(X), X.norm(dim=1))

    X, y = blobs
    net = classifier(TwoHeads, predict_batch_size=64, max_epochs=30).fit(X, y)
    expected = net.module_(torch.tensor(X))
    assert type(net.forward(X)) is type(expected) and net.score(X, y) > 0.95
    torch.testing.assert_close(net.forward(X), expected)
    assert len(list(net.forward_iter(X))) == 5


def test_an_output_without_rows_first_is_refused(blobs):
    net = NeuralNet(nn.GRU(5, 2, batch_first=True)).initialize()
    with pytest.raises(ValueError, match="one entry per row"):
        net.forward(blobs[0][:, None])


def test_divergence_raises_and_so_does_predicting_with_it(blobs):
    X = blobs[0]
    net = NeuralNetRegressor(stack(out_features=1), optimizer=torch.optim.SGD, lr=1e4)
    with pytest.raises(NonFiniteLossError, match="Lower lr"):
        net.fit(X, X[:, 0])
    with pytest.raises(ValueError, match="NaN|infinit"):
        net.predict(X)


def test_a_model_no_better_than_a_constant_warns(blobs):
    with pytest.warns(ConvergenceWarning, match="constant"):
        classifier().fit(blobs[0] * 0, blobs[1])
    with pytest.warns(ConvergenceWarning, match="constant"):
        NeuralNetRegressor(stack(out_features=1), max_epochs=2).fit(blobs[0], blobs[1] + 100)


@pytest.mark.filterwarnings("error")
def test_a_single_good_epoch_does_not_warn(blobs):
    net = classifier(stack(), batch_size=None, max_epochs=1, lr=0.1).fit(*blobs)
    assert net.history_[0, "train_loss"] > np.log(3) > net.evaluate(*blobs)["loss"]


def test_prediction_toggles_nothing_so_threads_agree(blobs, monkeypatch):
    X, y = blobs
    net = classifier(module__dropout=0.5).fit(X, y)
    monkeypatch.setattr(nn.Module, "train", None)
    expected, results = net.predict_proba(X), []
    threads = [
        threading.Thread(target=lambda: results.append(net.predict_proba(X))) for _ in "abcd"
    ]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    np.testing.assert_array_equal(results, [expected] * 4)


def test_prediction_chunks_grow_only_for_small_activations(blobs):
    X, y = np.tile(blobs[0], (10, 1)), np.tile(blobs[1], 10)
    sizes = [
        len(next(classifier(module__hidden=(width,)).initialize(X, y).forward_iter(X)))
        for width in (16, 20_000)
    ]
    assert sizes == [3000, 128]


@pytest.mark.parametrize(
    ("last", "width"), [(nn.Softmax(0), 2), (nn.LogSoftmax(0), 2), (nn.Softmax(1), 1)]
)
def test_a_softmax_over_the_wrong_axis_is_refused(last, width, blobs):
    with pytest.raises(ValueError, match="dim=1"):
        classifier(stack(last, out_features=width)).fit(blobs[0], blobs[1] == 0)


def test_a_compiled_module_is_unwrapped(blobs):
    with pytest.warns(UserWarning, match="compile=True"):
        net = classifier(torch.compile(stack(), backend="eager")).fit(*blobs)
    assert type(net.module_) is nn.Sequential


def test_a_criterion_of_ones_own_gets_every_head(blobs):
    class Gaussian(nn.Linear):
        def forward(self, X):
            return super().forward(X).unbind(1)

    def nll(output, y):
        mean, log_variance = output
        return ((mean - y).square() * (-log_variance).exp() + log_variance).mean()

    X, y = blobs[0], blobs[0][:, 0] + 0.2 * np.random.default_rng(0).normal(size=300)
    net = NeuralNetRegressor(
        Gaussian, module__out_features=2, criterion=nll, lr=0.03, random_state=0
    )
    assert net.fit(X, y).score(X, y) > 0.95


def test_a_softmax_in_eval_mode_only_is_refused(blobs):
    class Deployable(nn.Linear):
        def forward(self, X):
            return super().forward(X) if self.training else super().forward(X).softmax(1)

    with pytest.raises(ValueError, match="in eval mode but not in training"):
        classifier(Deployable).fit(*blobs)


def test_sigmoids_are_found_behind_a_join_and_in_a_frozen_module(blobs):
    class Heads(nn.Linear):
        def forward(self, X):
            return torch.stack([z.sigmoid() for z in super().forward(X).unbind(1)], 1)

    X, y = blobs[0], np.eye(3, dtype=int)[blobs[1]]
    net = classifier(Heads, max_epochs=40).fit(X, y)
    frozen = classifier(net.module_.requires_grad_(False)).initialize(X, y)
    assert net.score(X, y) == frozen.score(X, y) > 0.9
    assert not frozen.module_.weight.requires_grad and not frozen.module_.training


def test_criteria_that_read_the_output_in_their_own_way(blobs):
    X, y = blobs[0], blobs[1] == 0
    margin = classifier(stack(out_features=1), criterion=nn.SoftMarginLoss).fit(X, y)
    logistic = classifier(stack(out_features=1)).fit(X, y)
    np.testing.assert_allclose(margin.predict_proba(X), logistic.predict_proba(X), atol=1e-3)
    with pytest.raises(ValueError, match="not logits"):
        classifier(stack(out_features=1), criterion=nn.MSELoss).fit(X, y)
    counts = np.random.default_rng(0).poisson(2 + 20 * y)
    poisson = NeuralNetRegressor(criterion=nn.PoissonNLLLoss, random_state=0).fit(X, counts)
    assert poisson.predict(X).mean() == pytest.approx(counts.mean(), rel=0.05)


def test_a_squeezed_output_predicts_one_row(blobs):
    class Squeezing(nn.Linear):
        def forward(self, X):
            return super().forward(X).squeeze()

    net = classifier(Squeezing).fit(*blobs)
    np.testing.assert_allclose(
        net.predict_proba(blobs[0][:1]), net.predict_proba(blobs[0])[:1], atol=1e-6
    )


@pytest.mark.parametrize("criterion", [nn.MSELoss, nn.HuberLoss])
def test_targets_that_a_named_criterion_leaves_unscaled_warn(criterion, blobs):
    with pytest.warns(ConvergenceWarning, match="scale_target=True"):
        NeuralNetRegressor(criterion=criterion, max_epochs=3).fit(blobs[0], 3e5 + 5e4 * blobs[1])


def test_targets_far_outside_the_first_chunks_scale_warn(blobs):
    X, y = blobs[0], 3e5 + 5e4 * blobs[1]
    with pytest.warns(UserWarning, match="far outside"):
        NeuralNetRegressor().partial_fit(X[:1], y[:1]).partial_fit(X, y)


def test_weights_too_rare_for_a_batch_warn():
    X, rows = np.random.default_rng(0).normal(size=(10_000, 2)), np.arange(10_000)
    net = classifier(class_weight="balanced")
    with warnings.catch_warnings(action="error"):
        net.set_params(max_epochs=1).fit(X + (rows < 500)[:, None], rows < 500)
    with pytest.warns(UserWarning, match="so rare"):
        net.fit(X + (rows < 20)[:, None], rows < 20)
