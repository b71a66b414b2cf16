"""Weight averaging and early stopping beside a callback that prunes or edits the module."""

import numpy as np
import pytest
import torch
from sklearn.base import clone
from torch import nn
from torch.nn.utils import prune

from netwrap.callbacks import Callback, Checkpoint, EarlyStopping, WeightAveraging
from tests.callbacks.support import in_order, plain_loop
from tests.support import stack, weights

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def at(hook, epochs, edit):
    def method(self, ctx):
        if ctx.epoch in epochs:
            edit(ctx.modules["module"])

    return type("Edit", (Callback,), {hook: method})()


def prune_a_column(module):
    """Prune the first column that is left, whatever the weights are."""
    mask = getattr(module[0], "weight_mask", torch.ones_like(module[0].weight)).clone()
    mask[:, int((mask[0] == 0).sum())] = 0
    prune.custom_from_mask(module[0], "weight", mask)


@pytest.mark.parametrize("method", ["ema", "swa"])
@pytest.mark.parametrize(
    ("hook", "epochs"), [("on_epoch_begin", [3, 4]), ("on_epoch_end", [2, 3])], ids=["begin", "end"]
)
def test_the_average_follows_pruning(blobs, method, hook, epochs):
    module, seen = stack(), []
    averaging = WeightAveraging(method, decay=0.8, warmup=False)
    net = in_order(module, averaging, at(hook, epochs, prune_a_column), max_epochs=5).fit(*blobs)
    weight = module[0].weight
    plain_loop(
        module,
        blobs,
        5,
        before_epoch=lambda epoch: epoch in (3, 4) and prune_a_column(module),
        after_step=lambda epoch: seen.append(weight.detach().clone()),
    )
    expected = seen[0]
    for each in seen[1:]:
        expected = 0.8 * expected + 0.2 * each
    expected = expected if method == "ema" else torch.stack(seen[2::3]).mean(0)
    torch.testing.assert_close(net.module_[0].weight_orig.detach().cpu(), expected)
    assert net.module_[0].weight_mask[0].tolist() == [0, 0, 1, 1, 1]


def test_the_average_follows_a_new_layer(blobs):
    def grow(module):
        module[0] = nn.Sequential(module[0], nn.Linear(16, 16))

    net = in_order(stack(), WeightAveraging(), at("on_epoch_begin", [3], grow), max_epochs=8)
    assert net.fit(*blobs).score(*blobs) > 0.95


def zero_a_row(module):
    module[0].weight.data[0] = 0


def test_an_edit_of_the_average_reaches_training_and_the_checkpoint(blobs, tmp_path):
    edit = at("on_epoch_end", [2], zero_a_row)
    net = in_order(stack(), WeightAveraging(), edit, Checkpoint(tmp_path, keep=None)).fit(*blobs)
    plain = in_order(stack(), edit).fit(*blobs)
    assert net.history_[:, "train_loss"] == plain.history_[:, "train_loss"]
    half = clone(net).set_params(callbacks=[WeightAveraging()], max_epochs=2, warm_start=True)
    half.load(net.callbacks_["Checkpoint"].folder_ / "epoch-000002.pt").fit(*blobs)
    assert np.array_equal(weights(half.module_), weights(net.module_))


def overfitted(blobs, *callbacks):
    """Fit with a validation loss that is lowest in the first epochs."""
    X, y = blobs
    noisy = np.where(np.arange(300) % 2, y, 0)
    net = in_order(stack(), *callbacks, max_epochs=20).fit(X, y, X_val=X, y_val=noisy)
    return net, net.evaluate(X, noisy)["loss"]


@pytest.mark.parametrize("more", [[], [WeightAveraging()]], ids=["alone", "averaged"])
@pytest.mark.parametrize("epochs", [[3], [3, 5]])
def test_early_stopping_keeps_the_best_of_the_pruned_model(blobs, epochs, more):
    pruning = at("on_epoch_begin", epochs, prune_a_column)
    net, loss = overfitted(blobs, EarlyStopping(patience=4), pruning, *more)
    assert loss == pytest.approx(min(net.history_[epochs[-1] - 1 :, "valid_loss"]))
    assert min(net.history_[:, "valid_loss"]) < loss < net.history_[-1, "valid_loss"]
    assert net.module_[0].weight_mask[0].sum() == 5 - len(epochs)


def test_pruning_after_the_last_check_is_refused_unless_that_was_the_best(blobs):
    pruning = at("on_train_end", range(30), prune_a_column)
    with pytest.raises(ValueError, match="cannot restore epoch.*restore_best=False"):
        overfitted(blobs, EarlyStopping(), pruning)
    assert prune.is_pruned(overfitted(blobs, EarlyStopping(restore_best=False), pruning)[0].module_)
    assert prune.is_pruned(in_order(stack(), EarlyStopping(), pruning).fit(*blobs).module_)
