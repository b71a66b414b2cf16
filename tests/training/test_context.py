"""A user's callback can do what the stock ones do."""

import operator

import numpy as np
import pytest
import torch
from torch import nn

from netwrap import NeuralNetClassifier, NeuralNetRegressor
from netwrap.callbacks import Callback, EarlyStopping
from tests.support import classifier, weights

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def on(hook, function, **attributes):
    return type("Mine", (Callback,), {hook: lambda self, *args: function(*args), **attributes})()


def test_it_describes_the_fit(blobs):
    seen = {}
    names = """last_epoch steps_per_epoch estimator_type is_partial is_continued seed dtype task
        has_validation n_workers interrupted"""
    spy = on("on_train_begin", lambda ctx: seen.update({k: getattr(ctx, k) for k in names.split()}))
    net = classifier(callbacks=[spy], batch_size=50, accumulate_batches=2, valid_split=1 / 3)
    net.set_params(random_state=7, max_epochs=3).fit(*blobs)
    expected = [3, 2, NeuralNetClassifier, False, False, 7, torch.float32, "classification"]
    assert list(seen.values()) == [*expected, True, 1, False]
    net.partial_fit(*blobs)
    assert (seen["last_epoch"], seen["is_partial"], seen["is_continued"]) == (4, True, True)


def test_the_parameters_cannot_be_changed(blobs):
    change = on("on_fit_setup", lambda ctx: operator.setitem(ctx.params, "lr", 1))
    with pytest.raises(TypeError, match="does not support item assignment"):
        classifier(callbacks=[change]).fit(*blobs)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_batch_means_add_up_to_the_epochs(blobs, reduction):
    steps, weight = [], np.linspace(0.5, 2, 300)
    spy = on("on_batch_end", lambda ctx, *step: steps.append(ctx.batch_means(*step)))
    net = classifier(callbacks=[spy], criterion=nn.CrossEntropyLoss(reduction=reduction))
    net.set_params(max_epochs=1).fit(*blobs, sample_weight=weight)
    losses, totals = [means["loss"] for means, _ in steps], [total for _, total in steps]
    assert sum(totals) == pytest.approx(weight.sum())
    assert np.average(losses, weights=totals) == pytest.approx(net.history_[0, "train_loss"])


def test_ones_own_resuming_equals_an_unbroken_fit(blobs, tmp_path):
    path = tmp_path / "net.pt"
    classifier(callbacks=[on("on_epoch_end", lambda ctx: ctx.save(path))], max_epochs=2).fit(*blobs)
    resumed = classifier(callbacks=[on("on_fit_setup", lambda ctx: ctx.load(path))]).fit(*blobs)
    np.testing.assert_array_equal(
        weights(resumed.module_), weights(classifier().fit(*blobs).module_)
    )


def test_extra_rows_train_as_if_they_had_come_with_the_others(blobs):
    (X, y), options = blobs, {"batch_size": None, "precision": "64"}
    add = on("on_train_begin", lambda ctx: ctx.set_extra_rows(X[200:], y[200:], range(50)))
    added = classifier(callbacks=[add], **options).fit(X[:200], y[:200])
    together = classifier(**options).fit(X[:250], y[:250])
    np.testing.assert_allclose(weights(added.module_), weights(together.module_), atol=1e-9)


def test_outputs_come_in_the_units_of_the_targets(blobs):
    X, y, errors = blobs[0], 1000 + 50.0 * blobs[1], []

    def measure(ctx, batch, output):
        y_pred, target = ctx.in_target_units(output["y_pred"], batch.y)
        errors.append((y_pred - target).abs().mean().item())

    net = NeuralNetRegressor(callbacks=[on("on_valid_batch_end", measure)], max_epochs=1)
    net.fit(X, y, X_val=X, y_val=y)
    assert errors == [pytest.approx(np.abs(net.predict(X) - y).mean(), 1e-4)]


def test_stages_order_the_callbacks(blobs):
    order, stages = [], ["report", "control", "default", "measure", "prepare"]
    callbacks = [
        (stage, on("on_train_begin", lambda ctx, stage=stage: order.append(stage), run_stage=stage))
        for stage in stages
    ]
    classifier(callbacks=callbacks, max_epochs=1).fit(*blobs)
    assert order == stages[::-1]
    with pytest.raises(ValueError, match="run_stage must be one of"):
        classifier(callbacks=[on("on_train_begin", print, run_stage="last")]).fit(*blobs)


def test_declared_entries_let_a_misspelled_monitor_fail_at_once(blobs):
    mine = on("history_entries", lambda ctx: ["own_loss"])
    net = classifier(callbacks=[mine, EarlyStopping("onw_loss")])
    with pytest.raises(ValueError, match="Did you mean 'own_loss'"):
        net.fit(*blobs)
    assert not hasattr(net, "history_")


@pytest.mark.parametrize(
    ("name", "remedy"),
    [("lr", "param_groups"), ("stop_training", r"ctx.stop\(\)"), ("modules", "in place")],
)
def test_an_assignment_to_the_context_is_refused(blobs, name, remedy):
    with pytest.raises(AttributeError, match=f"ctx.{name} would not change.*{remedy}"):
        classifier(callbacks=[on("on_epoch_end", lambda ctx: setattr(ctx, name, 0.1))]).fit(*blobs)


def test_the_rate_is_set_in_the_optimizers_groups(blobs):
    def set_rate(ctx):
        for group in ctx.optimizers["optimizer"].param_groups:
            group["lr"] = 0.1

    net = classifier(callbacks=[on("on_epoch_end", set_rate)], max_epochs=2).fit(*blobs)
    assert net.history_[:, "lr"] == [0.03, 0.1]
