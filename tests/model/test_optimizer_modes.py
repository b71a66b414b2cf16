"""An optimizer's `train` and `eval` follow the module's, as schedule-free ones need."""

import copy
import pickle

import numpy as np
import pytest
import torch
from schedulefree import AdamWScheduleFree, ScheduleFreeWrapper, SGDScheduleFree
from sklearn.base import clone
from torch.nn import functional as F

from netwrap.callbacks import Callback, Checkpoint, EarlyStopping, WeightAveraging
from tests.support import classifier, stack, weights

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def schedule_free(*callbacks, **params):
    defaults = {"optimizer": AdamWScheduleFree, "max_epochs": 4, "shuffle": False}
    return classifier(stack(), callbacks=list(callbacks), **defaults | params)


def after_each_step(blobs, epochs=4, kind=AdamWScheduleFree):
    """Train in a plain loop, and return a copy at the evaluation weights for each step."""
    X, y = map(torch.as_tensor, blobs)
    module, copies = stack(), []
    optimizer = kind(module.parameters(), lr=0.03)
    for _ in range(epochs):
        for inputs, targets in zip(X.split(128), y.split(128), strict=True):
            optimizer.train()
            optimizer.zero_grad()
            F.cross_entropy(module(inputs), targets).backward()
            optimizer.step()
            optimizer.eval()
            copies.append(copy.deepcopy(module))
    return copies


def assert_same(module, expected):
    np.testing.assert_allclose(weights(module), weights(expected), atol=1e-4)


def wrapped_sgd(parameters, lr):
    return ScheduleFreeWrapper(torch.optim.SGD(parameters, lr))


def loss_of(module, blobs):
    X, y = map(torch.as_tensor, blobs)
    return F.cross_entropy(module(X), y).item()


@pytest.mark.parametrize(
    ("kind", "epochs", "every"),
    [
        (AdamWScheduleFree, 4, None),
        (AdamWScheduleFree, 4, 2),
        (SGDScheduleFree, 60, None),
        (wrapped_sgd, 4, None),
    ],
)
def test_validation_and_the_fitted_net_have_the_evaluation_weights(blobs, kind, epochs, every):
    net = schedule_free(optimizer=kind, max_epochs=epochs, validate_every_steps=every)
    net.fit(*blobs, X_val=blobs[0], y_val=blobs[1])
    expected = after_each_step(blobs, epochs, kind)
    assert_same(net.module_, expected[-1])
    losses = [loss_of(each, blobs) for each in expected]
    assert net.history_[:, "valid_loss"] == pytest.approx(losses[2::3], rel=1e-3)
    within = [each["valid_loss"] for row in net.history_ for each in row.get("validations", [])]
    assert within == pytest.approx(losses[1::2] if every else [], rel=1e-3)


@pytest.mark.parametrize(("hook", "steps_done"), [("on_batch_end", 12), ("on_loss_computed", 11)])
def test_a_prediction_or_a_file_between_steps_has_them_and_changes_nothing(
    blobs, path, hook, steps_done
):
    def look(self, ctx, *_):
        self.logits = ctx.forward(blobs[0])
        if ctx.step == steps_done:
            ctx.save(path)

    net = schedule_free(type("Look", (Callback,), {hook: look})()).fit(*blobs)
    expected = after_each_step(blobs)[steps_done - 1]
    logits = expected(torch.as_tensor(blobs[0])).detach()
    torch.testing.assert_close(net.callbacks_["Look"].logits, logits, atol=1e-4, rtol=0)
    assert_same(schedule_free().load(path).module_, expected)
    assert np.array_equal(weights(net.module_), weights(schedule_free().fit(*blobs).module_))


def test_early_stopping_and_checkpoints_keep_them(blobs, tmp_path):
    X, y = blobs
    noisy = np.where(np.arange(300) % 4, y, 0)
    net = schedule_free(EarlyStopping(patience=2), Checkpoint(tmp_path, monitor="valid_loss"))
    net.set_params(max_epochs=30).fit(X, y, X_val=X, y_val=noisy)
    best_epoch = net.callbacks_["EarlyStopping"].best_epoch_
    expected = after_each_step(blobs, best_epoch)[-1]
    assert best_epoch < net.n_iter_
    assert_same(net.module_, expected)
    assert_same(clone(net).load(net.callbacks_["Checkpoint"].folder_ / "best.pt").module_, expected)


class InterruptAtStep5(Callback):
    run_stage = "report"

    def on_batch_end(self, ctx, batch, output):
        if ctx.step == 5:
            raise KeyboardInterrupt


def test_an_interrupted_fit_has_them_and_resumes_exactly(blobs, tmp_path):
    net = schedule_free(Checkpoint(tmp_path, resume=True), InterruptAtStep5())
    with pytest.raises(KeyboardInterrupt):
        net.fit(*blobs)
    assert_same(net.module_, after_each_step(blobs)[4])
    resumed = schedule_free(Checkpoint(tmp_path, resume=True)).fit(*blobs)
    assert resumed.callbacks_["Checkpoint"].resumed_from_.name == "epoch-000001.pt"
    assert np.array_equal(weights(resumed.module_), weights(schedule_free().fit(*blobs).module_))


def test_two_and_two_epochs_equal_four(blobs, path):
    whole = schedule_free().fit(*blobs)
    net = schedule_free(max_epochs=2, warm_start=True).fit(*blobs)
    net.save(path)
    for half in (pickle.loads(pickle.dumps(net)), clone(net).load(path), net):
        assert np.array_equal(weights(half.fit(*blobs).module_), weights(whole.module_))


def test_weight_averaging_takes_in_the_evaluation_weights(blobs):
    net = schedule_free(WeightAveraging("swa")).fit(*blobs)
    mean = np.mean([weights(each) for each in after_each_step(blobs)[2::3]], 0)
    np.testing.assert_allclose(weights(net.module_), mean, atol=1e-4)
