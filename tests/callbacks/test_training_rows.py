"""Mixup, SignalAnnealing and PseudoLabel: each against a plain loop, and all three in one fit."""

import copy
import math
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import netwrap
from netwrap import NeuralNet, NeuralNetClassifier, NeuralNetRegressor, NonFiniteLossError
from netwrap.callbacks import Callback, Checkpoint, LRScheduler, Mixup, PseudoLabel, SignalAnnealing
from tests.callbacks.recipes import assert_same, descend, joined, linear, seen, sgd

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.embed = nn.Linear(5, 3), nn.Embedding(300, 3)

    def forward(self, x, ids):
        return self.dense(x) + 0.01 * self.embed(ids)


def unmix(mixed):
    """Read each row's own share and its partner from mixed rows of an identity matrix."""
    others = mixed - torch.diag(mixed.diag())
    rows = torch.arange(len(mixed))
    return mixed.diag().min(), torch.where(others.any(1), others.argmax(1), rows)


@pytest.mark.parametrize("criterion", [None, nn.NLLLoss])
@pytest.mark.parametrize("weighted", [False, True])
def test_mixup_step_is_the_two_term_loss(criterion, weighted):
    X, y, module = torch.eye(12), torch.arange(12) % 3, linear(12)
    w = torch.linspace(0.5, 3, 12) if weighted else torch.ones(12)
    net = sgd(module, Mixup(4.0), shuffle=False, criterion=criterion)
    net.fit(X, y, w if weighted else None)
    share, partners = unmix(seen(net)[0].X)
    assert 0.5 <= share < 1
    output = module(share * X + (1 - share) * X[partners])
    own, other = (F.cross_entropy(output, t, reduction="none") for t in (y, y[partners]))
    loss = (w * (share * own + (1 - share) * other)).sum() / w.sum()
    assert net.history_[0, "train_loss"] == pytest.approx(loss.item(), rel=1e-5)
    descend(module, loss)
    assert_same(net, module)


@given(st.integers(2, 9), st.lists(st.integers(1, 3), min_size=1, max_size=3), st.integers(1, 3))
def test_mixup_keeps_a_linear_relation_in_any_shape(n_rows, shape, n_targets):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, *shape))
    slope = rng.normal(size=(X[0].size, n_targets))
    net = sgd(None, Mixup(2.0), kind=NeuralNetRegressor, scale_target=False, lr=0.0)
    net.fit(X, X.reshape(n_rows, -1) @ slope, rng.uniform(1, 5, n_rows))
    (batch,) = seen(net)
    np.testing.assert_allclose(batch.X.flatten(1).numpy() @ slope, batch.y, atol=1e-5)


def test_mixup_draws_from_the_folded_beta_with_probability_p():
    net = sgd(linear(8, 2), Mixup(0.7, p=0.75), max_epochs=400, shuffle=False, lr=0.0)
    epochs = net.fit(torch.eye(8), np.arange(8) % 2).callbacks_["Seen"].epochs
    mixed = [batch for (batch,) in epochs if batch.y.is_floating_point()]
    assert len(mixed) / 400 == pytest.approx(0.75, abs=0.06)
    shares, beta = [unmix(batch.X)[0].item() for batch in mixed], scipy.stats.beta(0.7, 0.7)
    assert scipy.stats.kstest(shares, lambda x: 2 * beta.cdf(x) - 1).pvalue > 0.01
    for batch in mixed:  # a permutation: every row is used once in all
        torch.testing.assert_close(batch.X.sum(0), torch.ones(8))


def test_mixup_draws_partners_by_weight():
    weight = torch.tensor([0.0, 1, 1, 4, 0, 2, 0, 0])
    data = TensorDataset(torch.eye(8), torch.arange(8) % 2, weight)
    net = sgd(linear(8, 2), Mixup(4.0), shuffle=False).fit(data)
    np.testing.assert_array_equal(np.bincount(unmix(seen(net)[0].X)[1], minlength=8), weight)


def test_mixup_with_equal_weights_is_mixup_without(blobs):
    net = sgd(linear(), Mixup(1.0), max_epochs=2)
    assert_same(clone(net).fit(*blobs, np.full(300, 0.1)), net.fit(*blobs).module_)


@pytest.mark.parametrize("as_tuple", [False, True])
def test_mixup_mixes_only_the_chosen_fields(blobs, as_tuple):
    X, y = blobs
    data, field = ((X, np.arange(300)), 0) if as_tuple else ({"x": X, "ids": np.arange(300)}, "x")
    net = sgd(TwoInputs, Mixup(4.0, fields=[field]), shuffle=False, batch_size=None).fit(data, y)
    (batch,) = seen(net)
    x, ids = batch.X if as_tuple else batch.X.values()
    assert ids.tolist() == list(range(300))
    assert not np.allclose(x, X)
    np.testing.assert_array_equal(batch.y.argmax(1), y)  # unmixed fields suit the larger part
    with pytest.raises(ValueError, match=r"torch.int64.*Mixup\(fields"):
        sgd(TwoInputs, Mixup()).fit(data, y)
    with pytest.raises(ValueError, match="must name fields of X"):
        sgd(TwoInputs, Mixup(fields=["nope"])).fit(data, y)


def test_mixup_leaves_validation_and_the_data_alone(blobs):
    X, y = torch.tensor(blobs[0]), torch.tensor(blobs[1])
    net = sgd(linear(), Mixup(4.0)).fit(X, y, X_val=X, y_val=y)
    plain = F.cross_entropy(net.module_(X), y).item()
    assert net.history_[-1, "valid_loss"] == pytest.approx(plain, rel=1e-5)
    np.testing.assert_array_equal(X, blobs[0])


@pytest.mark.parametrize("multilabel", [False, True])
def test_mixup_under_binary_cross_entropy(multilabel):
    X, y = torch.eye(6), torch.tensor([[0, 1], [1, 1], [1, 0], [0, 0], [0, 1], [1, 0]])
    y = y if multilabel else y[:, 0]
    module = linear(6, 2 if multilabel else 1)
    net = sgd(module, Mixup(4.0), criterion=nn.BCEWithLogitsLoss, shuffle=False).fit(X, y)
    mixed = seen(net)[0].X
    target = mixed @ y.float().reshape(6, -1)
    descend(module, F.binary_cross_entropy_with_logits(module(mixed), target))
    assert_same(net, module)


def test_mixup_refuses_integer_targets_that_it_cannot_soften(blobs):
    with pytest.raises(ValueError, match="NeuralNetClassifier"):
        sgd(linear(), Mixup(), kind=NeuralNet).fit(*blobs)


SCHEDULES = {
    "linear": lambda t: t,
    "exp": lambda t: math.exp(5 * (t - 1)),
    "log": lambda t: 1 - math.exp(-5 * t),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("weighted", [False, True])
def test_annealing_matches_a_plain_loop(blobs, schedule, weighted):
    X, y, module = torch.tensor(blobs[0]), torch.tensor(blobs[1]), linear()
    w = torch.linspace(0.5, 3, 300) if weighted else torch.ones(300)
    net = sgd(module, SignalAnnealing(schedule), max_epochs=4, batch_size=100, shuffle=False)
    net.fit(X, y, w if weighted else None)
    thresholds, dropped = [], 0
    for step in range(12):
        rows = slice(step % 3 * 100, step % 3 * 100 + 100)
        thresholds.append(1 / 3 + SCHEDULES[schedule]((step + 1) / 12) * 2 / 3)
        losses = F.cross_entropy(module(X[rows]), y[rows], reduction="none")
        keep = (-losses).exp() <= thresholds[-1]
        dropped += (~keep).sum()
        if keep.any():
            divisor = 100 * w.mean() if weighted else keep.sum()
            descend(module, (losses * w[rows])[keep].sum() / divisor)
    assert 0 < dropped < 1200
    assert_same(net, module)
    assert net.history_[:, "annealing_threshold"] == pytest.approx(thresholds[2::3])


@pytest.mark.parametrize("accumulate", [1, 2])
def test_annealing_with_no_rows_left_changes_nothing(blobs, accumulate):
    module = nn.Linear(5, 3, bias=False)
    module.weight.data = 5 * torch.eye(3, 5)
    y = blobs[0][:, :3].argmax(1)
    annealing = SignalAnnealing("linear", total_epochs=10**6)
    net = sgd(module, annealing, accumulate_batches=accumulate, clip_grad_norm=1.0)
    net.fit(blobs[0], y)
    assert not joined(seen(net), "weight").any()
    assert net.history_[-1, "train_loss"] == 0
    assert_same(net, module, rtol=0, atol=0)


def test_annealing_goes_on_after_an_epoch_with_no_rows_left():
    y = torch.arange(60) % 2
    net = NeuralNetClassifier(callbacks=[SignalAnnealing("exp")], lr=0.05, max_epochs=8)
    net.set_params(random_state=0).fit(10.0 * y[:, None] - 5, y)
    assert 0 in net.history_[:-1, "train_loss"] and net.n_iter_ == 8


def test_annealing_reads_a_single_probability_column(blobs):
    X, y = blobs[0], blobs[1] == 0
    module = nn.Sequential(linear(5, 1), nn.Sigmoid())
    annealing = SignalAnnealing(total_epochs=5)
    net = sgd(module, annealing, criterion=nn.BCELoss, batch_size=None, shuffle=False).fit(X, y)
    positive = module(torch.tensor(X))[:, 0].detach().numpy()
    np.testing.assert_array_equal(seen(net)[0].weight, np.where(y, positive, 1 - positive) <= 0.6)


def test_annealing_leaves_validation_whole_and_reports_divergence(blobs):
    net = sgd(linear(), SignalAnnealing(total_epochs=9)).fit(*blobs, X_val=blobs[0], y_val=blobs[1])
    plain = F.cross_entropy(net.forward(blobs[0]), torch.tensor(blobs[1])).item()
    assert net.history_[-1, "valid_loss"] == pytest.approx(plain, rel=1e-5)
    with pytest.raises(NonFiniteLossError):
        sgd(None, SignalAnnealing(), lr=1e30, batch_size=20).fit(*blobs)


def test_annealing_refuses_a_loss_that_ignores_weights(blobs):
    class Unweighted(NeuralNetClassifier):
        def get_loss(self, y_pred, batch):
            return F.cross_entropy(y_pred, batch.y)

    with pytest.raises(ValueError, match="batch.weight"):
        Unweighted(callbacks=[SignalAnnealing()], max_epochs=1).fit(*blobs)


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


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (Mixup(0), "alpha"),
        (Mixup("high"), "alpha"),
        (Mixup(p=1.5), "p must"),
        (Mixup(fields=["x"]), "leave fields unset"),
        (SignalAnnealing("cosine"), "schedule"),
        (SignalAnnealing(total_epochs=0), "total_epochs"),
        (PseudoLabel(np.zeros((2, 5)), 95), "threshold"),
        (PseudoLabel(np.zeros((2, 5)), start_epoch=0), "start_epoch"),
    ],
)
def test_bad_parameters_are_named(blobs, callback, message):
    with pytest.raises(ValueError, match=message):
        sgd(linear(), callback).fit(*blobs)


@pytest.mark.parametrize("callback", [SignalAnnealing(), PseudoLabel(np.zeros((2, 5)))])
def test_recipes_for_classes_refuse_other_targets(blobs, callback):
    X, y = blobs
    for kind in (NeuralNetRegressor, NeuralNetClassifier):
        with pytest.raises(ValueError, match="one label per row"):
            sgd(linear(), callback, kind=kind).fit(X, np.eye(3)[y])


def test_all_three_match_a_plain_step():
    X, y, w = torch.eye(12), torch.arange(6) % 3, torch.tensor([1.0, 2, 3, 4, 5, 3])
    module = linear(12)
    module.weight.data *= 6
    recipes = [PseudoLabel(X[6:], 0.0, start_epoch=1), Mixup(4.0), SignalAnnealing(total_epochs=5)]
    net = sgd(module, *recipes, shuffle=False).fit(X[:6], y, w)
    mixed = seen(net)[0].X
    targets = mixed @ torch.eye(3)[torch.cat([y, module(X[6:]).argmax(1)])]
    output = module(mixed)
    keep = (output.softmax(1) * targets).sum(1) <= 1 / 3 + 0.2 * 2 / 3
    assert 0 < keep.sum() < 12
    weight = torch.cat([w, torch.full((6,), 3.0)]) * keep
    losses = F.cross_entropy(output, targets, reduction="none")
    descend(module, (losses * weight).sum() / weight.sum())
    assert_same(net, module)


def recipe_net(X, names, *more, total_epochs=None, **params):
    recipes = {
        "m": Mixup(0.5, p=0.8),
        "p": PseudoLabel(X[60:], 0.5),
        "a": SignalAnnealing("log", total_epochs=total_epochs),
    }
    params = dict(module__hidden=(8,), module__dropout=0.2, lr=0.05, batch_size=16) | params
    callbacks = [*(recipes[name] for name in names), *more]
    return NeuralNetClassifier(callbacks=callbacks, valid_split=0.2, random_state=0, **params)


def without_durations(net):
    return [{k: v for k, v in row.items() if k != "dur"} for row in net.history_]


@pytest.mark.parametrize("names", ["m", "p", "a", "mpa"])
def test_a_split_run_equals_an_unbroken_one(blobs, names, tmp_path):
    X, data = blobs[0], (blobs[0][:60], blobs[1][:60], np.linspace(1, 2, 60))
    whole = recipe_net(X, names, max_epochs=4).fit(*data)
    assert "p" not in names or whole.history_[2, "pseudo_count"] > 0
    half = recipe_net(X, names, total_epochs=4, max_epochs=2, warm_start=True).fit(*data)
    half.save(tmp_path / "half.pt")
    loaded = clone(half).load(tmp_path / "half.pt")
    for net in (loaded, pickle.loads(pickle.dumps(half)), copy.deepcopy(half), half):
        net.fit(*data)
        assert_same(net, whole.module_, rtol=0, atol=0)
        assert without_durations(net) == without_durations(whole)


class CrashOnce(Callback):
    armed = False

    def on_batch_end(self, ctx, batch, output):
        if CrashOnce.armed and ctx.epoch == 4:
            CrashOnce.armed = False
            raise KeyboardInterrupt


def test_all_three_resume_from_a_checkpoint(blobs, tmp_path):
    X, data = blobs[0], (blobs[0][:60], blobs[1][:60], np.linspace(1, 2, 60))
    whole = recipe_net(X, "mpa", max_epochs=5).fit(*data)
    net = recipe_net(X, "mpa", Checkpoint(tmp_path, resume=True), CrashOnce(), max_epochs=5)
    CrashOnce.armed = True
    with pytest.raises(KeyboardInterrupt):
        net.fit(*data)
    resumed = clone(net).fit(*data)
    assert resumed.history_[:3] == net.history_  # the durations too: they were not run again
    assert_same(resumed, whole.module_, rtol=0, atol=0)
    assert without_durations(resumed) == without_durations(whole)


@pytest.mark.parametrize(
    "params",
    [
        {"precision": "64", "accumulate_batches": 2},
        {"precision": "bf16-mixed", "class_weight": "balanced"},
        pytest.param({"device": "cuda"}, marks=pytest.mark.cuda),
        pytest.param({"compile": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_all_three_learn_under_other_settings(blobs, params):
    X, y = blobs
    net = recipe_net(X, "mpa", max_epochs=10, **params)
    net.callbacks[1].start_epoch = 7  # labels from an untrained net can lose a class for good
    net.fit(X[:60], y[:60])
    assert net.history_[-1, "pseudo_count"] > 150
    assert net.score(X, y) > 0.95
