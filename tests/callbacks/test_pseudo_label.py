"""PseudoLabel, against a plain loop."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import netwrap
from netwrap.callbacks import Callback, LRScheduler, PseudoLabel
from tests.callbacks.recipes import assert_same, descend, joined, linear, seen, sgd

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.parametrize("weighted", [False, True])
def test_pseudo_labels_match_a_plain_loop(blobs, weighted):
    X, y, module = torch.tensor(blobs[0]), torch.tensor(blobs[1]), linear()
    X, y, unlabeled = X[:20], y[:20], X[20:]
    w = torch.linspace(2, 9, 20) if weighted else torch.ones(20)
    by_class = torch.tensor([1.0, 2, 0.5]) if weighted else torch.ones(3)
    net = sgd(module, PseudoLabel(unlabeled, 0.6), max_epochs=6, batch_size=None)
    net.set_params(class_weight={"a": 1, "b": 2, "c": 0.5} if weighted else None)
    net.fit(X, np.array(["a", "b", "c"])[y], w if weighted else None)
    assert (net.history_[0, "pseudo_count"], net.history_[0, "rejected_count"]) == (0, 280)
    assert net.history_[0, "pseudo_confidence"] is None
    for row in net.history_:
        confidence, labels = module(unlabeled).detach().softmax(1).max(1)
        sure = confidence > (0.6 if row["epoch"] > 1 else 1)
        if row["epoch"] > 1:
            for group, rows in (("pseudo", sure), ("rejected", ~sure)):
                assert row[f"{group}_count"] == rows.sum()
                assert row[f"{group}_confidence"] == pytest.approx(confidence[rows].mean().item())
        targets = torch.cat([y, labels[sure]])
        weight = torch.cat([w, w.mean().expand(int(sure.sum()))]) * by_class[targets]
        losses = F.cross_entropy(module(torch.cat([X, unlabeled[sure]])), targets, reduction="none")
        descend(module, (losses * weight).sum() / weight.sum())
    assert 0 < net.history_[2, "pseudo_count"] < 280
    assert_same(net, module)


def test_rows_leave_when_the_net_is_no_longer_sure(blobs):
    class Forget(Callback):
        def on_epoch_end(self, ctx):
            if ctx.epoch == 3:
                ctx.modules["module"].weight.data.zero_()

    X, y = blobs
    net = sgd(linear(), PseudoLabel(X[50:], 0.6), Forget(), max_epochs=4, batch_size=16)
    net.fit(X[:50], y[:50])
    assert len(joined(seen(net, 2), "y")) == 50 + net.history_[2, "pseudo_count"] > 250
    assert len(joined(seen(net, 3), "y")) == 50


def test_validation_rows_are_never_pseudo_labelled(blobs):
    X, y = blobs
    net = sgd(linear(), PseudoLabel(X.astype(float), 0.0), max_epochs=2, valid_split=0.2)
    net.fit(X[:50], y[:50])
    trained = {row.tobytes() for row in joined(seen(net, 0), "X")}
    held = [i for i in range(50) if X[i].tobytes() not in trained]
    assert len(held) == net.history_[-1, "rejected_count"] == 10
    later = {row.tobytes() for row in joined(seen(net, 1), "X")}
    assert later == {row.tobytes() for row in np.delete(X, held, 0)}
    assert net.history_[-1, "valid_loss"] == pytest.approx(net.evaluate(X[held], y[held])["loss"])


FORMS = {
    "frame": lambda X: pd.DataFrame(X, columns=list("abcde")),
    "sparse": sp.csr_matrix,
    "dict": lambda X: {"input": X},
    "dataset": lambda X: TensorDataset(torch.tensor(X)),
}


@pytest.mark.parametrize("form", FORMS)
def test_pseudo_labels_take_data_as_it_comes(blobs, form):
    X, y = blobs

    def fit(wrap):
        net = sgd(linear(), PseudoLabel(wrap(X[40:]), 0.6), max_epochs=3, batch_size=16)
        return net.fit(wrap(X[:40]), y[:40])

    assert_same(fit(FORMS[form]), fit(np.asarray).module_)


def test_pseudo_labels_join_a_dataset_with_its_own_targets_and_weights(blobs):
    X, y = torch.tensor(blobs[0]), torch.tensor(blobs[1])
    weight = torch.tensor([0.5, 1.5] * 20)
    net = sgd(linear(), PseudoLabel(X[40:], 0.6), max_epochs=3, batch_size=16)
    reference = clone(net).fit(X[:40], y[:40], weight)
    assert_same(net.fit(TensorDataset(X[:40], y[:40], weight)), reference.module_)


def test_pseudo_labelled_sequences_are_padded_with_the_labelled_ones():
    class Summing(nn.Linear):
        def forward(self, x):
            return super().forward(x.sum(1))

    rng, y = np.random.default_rng(0), np.arange(60) % 2
    rows = [np.full((rng.integers(1, 9), 1), 2.0 * label - 1) for label in y]
    net = sgd(Summing(1, 2), PseudoLabel(rows[10:], 0.5, start_epoch=6), max_epochs=6, batch_size=8)
    net.set_params(loader__collate_fn=netwrap.pad_sequences).fit(rows[:10], y[:10])
    sums = torch.cat([batch.X.sum((1, 2)) for batch in seen(net)])
    assert sorted(sums.tolist()) == sorted(row.sum() for row in rows)
    np.testing.assert_array_equal(joined(seen(net), "y"), sums > 0)
    assert net.history_[:, "pseudo_count"] == [0] * 5 + [50]


def test_pseudo_label_refuses_what_it_cannot_join(blobs):
    X, y = blobs
    loader = DataLoader(TensorDataset(torch.tensor(X), torch.tensor(y)), batch_size=50)
    for unlabeled in (X[:, :4], X[:0], X * np.nan, {"input": X}, loader, None):
        with pytest.raises(ValueError, match="cannot use X_unlabeled"):
            sgd(linear(), PseudoLabel(unlabeled)).fit(X, y)
    with pytest.raises(ValueError, match="stream or DataLoader"):
        sgd(linear(), PseudoLabel(X)).fit(loader)
    with pytest.raises(ValueError, match="loader__sampler"):
        sgd(linear(), PseudoLabel(X), loader__sampler=range(300)).fit(X, y)
    with pytest.raises(ValueError, match="one PseudoLabel"):
        sgd(linear(), PseudoLabel(X), PseudoLabel(X)).fit(X, y)
    frame = FORMS["frame"](X)
    with pytest.raises(ValueError, match="same order"):
        sgd(linear(), PseudoLabel(frame[list("bacde")]), max_epochs=2).fit(frame, y)


def test_unlabeled_rows_that_missed_the_pipeline_are_refused(blobs):
    X, y = blobs[0] * 50, blobs[1]
    with pytest.raises(ValueError, match="Transform X_unlabeled.*extra_rows_scale"):
        make_pipeline(StandardScaler(), sgd(linear(), PseudoLabel(X))).fit(X, y)
    scaled = StandardScaler().fit_transform(X)
    make_pipeline(StandardScaler(), sgd(linear(), PseudoLabel(scaled))).fit(X, y)
    sgd(linear(), PseudoLabel(X[20:])).fit(X[:20], y[:20])
    with_outlier = np.vstack([scaled[20:], 3000 * scaled[:1]])
    sgd(linear(), PseudoLabel(with_outlier, start_epoch=100)).fit(scaled[:20], y[:20])


def test_unlabeled_rows_are_not_copied(blobs):
    X, y = blobs
    net = clone(sgd(linear(), PseudoLabel(X))).fit(X, y)
    assert net.callbacks_["PseudoLabel"].X_unlabeled is X


def test_a_schedule_of_inferred_steps_is_not_outrun_in_silence(blobs):
    X, y = blobs
    schedule = LRScheduler(torch.optim.lr_scheduler.CosineAnnealingLR, step_every="step")
    net = sgd(linear(), PseudoLabel(X[30:], 0.5), schedule, max_epochs=6, batch_size=16)
    with pytest.raises(ValueError, match="PseudoLabel"):
        net.fit(X[:30], y[:30])
