import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import (
    _classification,
    accuracy_score,
    get_scorer,
    log_loss,
    make_scorer,
    r2_score,
)
from torch import nn
from torch.utils.data import TensorDataset

from netwrap import NeuralNetRegressor
from netwrap.callbacks import Callback
from tests.support import classifier, noisy, weights

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def test_validation_is_one_forward_pass_for_all_scorers(blobs):
    class Counting(nn.Linear):
        rows = 0

        def forward(self, X):
            self.rows += 0 if torch.is_grad_enabled() else len(X)
            return super().forward(X)

    X, y = blobs
    weight = np.arange(100) % 3
    scoring = {
        "hits": "accuracy",
        "log": "neg_log_loss",
        "other": lambda net, *_, **__: net.score(X[:7], y[:7]),
    }
    net = classifier(Counting, scoring=scoring, max_epochs=2, lr=0.2)
    row = net.fit(
        X[:200], y[:200], X_val=X[200:], y_val=y[200:], sample_weight_val=weight
    ).history_[-1]
    assert net.module_.rows == 2 * (100 + 7) and "predict" not in vars(net)
    assert row["valid_hits"] == accuracy_score(y[200:], net.predict(X[200:]), sample_weight=weight)
    expected = log_loss(y[200:], net.predict_proba(X[200:]), sample_weight=weight)
    assert row["valid_loss"] == pytest.approx(expected, rel=1e-5) == -row["valid_log"]
    assert row["valid_other"] == net.score(X[:7], y[:7])
    assert net.evaluate(X[200:], y[200:], weight)["hits"] == row["valid_hits"]


def test_scores_on_a_dataset_ignore_class_weights(blobs):
    dataset = TensorDataset(*map(torch.tensor, blobs))
    net = classifier(class_weight={0: 0, 1: 1, 2: 3}).fit(dataset)
    assert net.score(dataset) == net.score(*blobs) < 0.7


def test_validation_within_an_epoch_and_forward_leave_dropout_on(blobs):
    class Check(Callback):
        def on_batch_begin(self, ctx, batch):
            assert torch.equal(ctx.forward(blobs[0]), ctx.forward(blobs[0]))
            assert all(part.training for part in ctx.modules["module"].modules())

    net = noisy(validate_every_steps=3, callbacks=[Check()], max_epochs=3).fit(*blobs)
    steps = [[each["step"] for each in row] for row in net.history_[:, "validations"]]
    assert steps == [[3], [6], [9, 12]]
    assert (weights(net.module_) == weights(noisy(max_epochs=3).fit(*blobs).module_)).all()


def largest_error(y_true, y_pred):
    return np.abs(y_true - y_pred).max()


@pytest.mark.parametrize(
    "scorer",
    [
        "neg_max_error",
        make_scorer(largest_error, greater_is_better=False),
        lambda net, X, y: -largest_error(y, net.predict(X)),
    ],
)
def test_a_scorer_that_takes_no_weights_gets_a_warning(blobs, scorer):
    X, y, weight = blobs[0], blobs[0][:, 0], np.linspace(0.1, 2, 300)
    net = NeuralNetRegressor(scoring={"worst": scorer, "r2": "r2"}, max_epochs=3)
    with pytest.warns(UserWarning, match="'worst' takes no sample_weight") as caught:
        net.fit(X, y, X_val=X, y_val=y, sample_weight_val=weight)
    assert [each.filename for each in caught if "worst" in str(each.message)] == [__file__]
    assert net.history_[-1, "valid_worst"] == pytest.approx(-largest_error(y, net.predict(X)))
    assert net.history_[-1, "valid_r2"] == pytest.approx(
        r2_score(y, net.predict(X), sample_weight=weight)
    )


# The formulas give scikit-learn's scores, to the bit.

NAMES = ("accuracy", "neg_log_loss")
LABELS = {
    "three": lambda y: y,
    "two": lambda y: y == 1,
    "many": lambda y: np.arange(len(y)) % 11 * 5,
    "text": lambda y: np.array(["c", "a", "b"])[y],
    "series": lambda y: pd.Series(np.array(["c", "a", "b"])[y], index=np.arange(len(y))[::-1]),
    "categories": lambda y: pd.Series(pd.Categorical.from_codes(y, ["c", "a", "b"])),
    "list": lambda y: y.tolist(),
}


def scores(X, y, precision="32", **arguments):
    scoring = {name: name for name in NAMES} | {f"{name}_": get_scorer(name) for name in NAMES}
    options = {"max_epochs": 6, "lr": 0.3, "valid_split": 0.3, "precision": precision}
    history = classifier(scoring=scoring, **options).fit(X, y, **arguments).history_
    return [[history[:, f"valid_{name}{end}"] for name in NAMES] for end in ("", "_")]


@pytest.mark.parametrize("precision", ["32", "64"])
@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.filterwarnings("ignore:The y_prob values do not sum")
def test_scores_are_scikit_learns_and_it_is_asked_once(blobs, monkeypatch, labels, precision):
    calls, check = [], _classification._check_targets
    monkeypatch.setattr(
        _classification, "_check_targets", lambda *a, **k: calls.append(1) or check(*a, **k)
    )
    ours, theirs = scores(blobs[0], LABELS[labels](blobs[1]), precision)
    assert ours == theirs
    assert len(calls) == 6 + 1


@pytest.mark.filterwarnings("ignore:The y_prob values do not sum")
def test_weights_and_several_labels_a_row_are_left_to_scikit_learn(blobs):
    X, y = blobs
    for ours, theirs in (scores(X, y, sample_weight=1.0 + y), scores(X, np.eye(3, dtype=int)[y])):
        assert ours == theirs
