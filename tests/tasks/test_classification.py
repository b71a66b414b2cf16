"""Labels, and what a classifier's output means."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
import torch
from sklearn.ensemble import VotingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import cross_val_predict
from torch import nn
from torch.nn import functional as F
from torch.utils.data import IterableDataset

from netwrap import NeuralNetClassifier, NeuralNetRegressor
from tests.support import classifier, stack

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def test_an_own_loss_that_applies_softmax_twice_is_refused(blobs):
    class Direct(NeuralNetClassifier):
        def get_loss(self, y_pred, batch):
            return self.criterion_(y_pred, batch.y)

    with pytest.raises(ValueError, match="super\\(\\).get_loss"):
        Direct(stack(nn.Softmax(1)), max_epochs=1).fit(*blobs)


def test_balanced_weights_need_every_class_in_a_bounded_stream(blobs):
    class Sorted(IterableDataset):
        def __iter__(self):
            return iter(sorted(zip(*blobs, strict=True), key=lambda row: row[1]))

    net = classifier(class_weight="balanced", classes=[0, 1, 2], max_batches_per_epoch=1)
    with pytest.raises(ValueError, match="lacks a class"):
        net.fit(Sorted())


def test_predictions_follow_the_criterion_that_trained_last(blobs, tmp_path):
    X, y = blobs[0], 2.0 + 3 * blobs[1]
    poisson = NeuralNetRegressor(criterion=nn.PoissonNLLLoss, lr=0.01, random_state=0).fit(X, y)
    poisson.save(tmp_path / "net.pt")
    wrapped = NeuralNetRegressor(poisson.module_, criterion=nn.PoissonNLLLoss).initialize()
    np.testing.assert_array_equal(wrapped.predict(X).ravel(), poisson.predict(X))
    squared = NeuralNetRegressor(criterion=nn.MSELoss, lr=0.01, warm_start=True)
    np.testing.assert_array_equal(squared.load(tmp_path / "net.pt").predict(X), poisson.predict(X))
    assert squared.fit(X, y).score(X, y) > 0.9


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


@pytest.mark.parametrize(
    ("last", "width"), [(nn.Softmax(0), 2), (nn.LogSoftmax(0), 2), (nn.Softmax(1), 1)]
)
def test_a_softmax_over_the_wrong_axis_is_refused(last, width, blobs):
    with pytest.raises(ValueError, match="their axis as `dim`"):
        classifier(stack(last, out_features=width)).fit(blobs[0], blobs[1] == 0)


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


@pytest.mark.parametrize(
    "labels",
    [
        ["a", "b", np.nan],
        ("a", "b", None),
        pd.Series(["a", "b", pd.NA], dtype="string"),
        pd.Categorical(["a", "b", None]),
        pl.Series(["a", "b", None]),
        np.ma.masked_equal([0, 1, -1], -1),
        np.array(["2020-01-01", "2021-01-01", "NaT"], "datetime64[D]"),
    ],
)
def test_a_missing_label_is_refused(labels, blobs):
    with pytest.raises(ValueError, match="missing|NaN"):
        classifier().fit(blobs[0][:3], labels)
    assert len(classifier(max_epochs=1).fit(blobs[0][:2], labels[:2]).classes_) == 2


@pytest.mark.parametrize("names", [list("abc"), list("abcd"), list("badc"), [10, 20, 30, 40]])
def test_named_classes_serve_estimators_that_renumber_labels(names, blobs):
    X, y = blobs[0], np.array(names)[blobs[1]]
    net = classifier(stack(out_features=len(names)), classes=names)
    voting = VotingClassifier([("net", net), ("linear", LogisticRegression())], voting="soft")
    assert voting.fit(X, y).score(X, y) > 0.95
    probabilities = cross_val_predict(net, X, y, cv=2, method="predict_proba")
    np.testing.assert_allclose(probabilities.sum(1), 1, atol=1e-5)
    assert (np.unique(y)[probabilities.argmax(1)] == y).mean() > 0.95


def test_numbers_that_are_no_codes_of_the_classes_are_refused(blobs):
    with pytest.raises(ValueError, match="not in classes_"):
        classifier(classes=list("ab")).fit(*blobs)
    with pytest.raises(ValueError, match="not in classes_"):
        classifier().partial_fit(*blobs, classes=list("abc"))
