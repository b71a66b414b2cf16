import copy
import pickle

import numpy as np
import pytest
import torch
from sklearn.base import clone
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from netwrap import NeuralNetGAN
from netwrap.callbacks import Callback, Checkpoint, EarlyStopping, Freeze, WeightAveraging
from tests.callbacks.support import floats, in_order, plain_loop
from tests.support import stack, weights

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.parametrize(
    ("callbacks", "arguments"),
    [
        ([WeightAveraging(decay=0.8, warmup=False)], {"multi_avg_fn": get_ema_multi_avg_fn(0.8)}),
        ([WeightAveraging("swa", start_epoch=2)], {}),
        (
            [WeightAveraging()],
            {"avg_fn": lambda old, new, n: old + (new - old) * (1 - (n + 1) / (n + 10))},
        ),
    ],
)
def test_averaging_equals_torch_s_averaged_model(blobs, callbacks, arguments):
    module = stack(middle=[nn.BatchNorm1d(16)])
    net = in_order(module, *callbacks).fit(*blobs, X_val=blobs[0], y_val=blobs[1])
    module[1].num_batches_tracked = torch.tensor(0.0)  # torch cannot average integers on the CPU
    average = AveragedModel(module, use_buffers=True, **arguments)

    def update(epoch):
        if epoch >= callbacks[0].start_epoch:
            average.update_parameters(module)

    plain_loop(module, blobs, 4, **{"after_step" if arguments else "after_epoch": update})
    average.module[1].num_batches_tracked = torch.tensor(0)
    torch.testing.assert_close(floats(net.module_), floats(average.module), check_device=False)
    assert net.history_[-1, "valid_loss"] == pytest.approx(net.evaluate(*blobs)["loss"])


def test_averaging_leaves_training_as_it_is(blobs):
    plain = in_order(stack(), validate_every_steps=1).fit(*blobs)
    net = in_order(stack(), WeightAveraging(), validate_every_steps=1).fit(*blobs)
    assert net.history_[:, "train_loss"] == plain.history_[:, "train_loss"]
    assert net.history_[:, "valid_loss"] != plain.history_[:, "valid_loss"]


def test_early_stopping_and_checkpoints_get_the_average_that_was_scored(blobs, tmp_path):
    X, y = blobs
    noisy = np.where(np.arange(300) % 4, y, 0)
    callbacks = [EarlyStopping(), Checkpoint(tmp_path, monitor="valid_loss"), WeightAveraging()]
    net = in_order(stack(), *callbacks, max_epochs=30).fit(X, y, X_val=X, y_val=noisy)
    assert net.n_iter_ < 30
    best = clone(net).load(net.callbacks_["Checkpoint"].folder_ / "best.pt")
    assert np.array_equal(weights(best.module_), weights(net.module_))
    assert net.evaluate(X, noisy)["loss"] == pytest.approx(min(net.history_[:, "valid_loss"]))


@pytest.mark.parametrize(
    "callback", [WeightAveraging(), WeightAveraging("swa", start_epoch=2), Freeze("[01].*", 3)]
)
def test_two_and_two_epochs_equal_four(blobs, callback, tmp_path):
    net = in_order(stack(middle=[nn.BatchNorm1d(16), nn.Dropout()]), callback, shuffle=True)
    whole = clone(net).fit(*blobs)
    net.set_params(max_epochs=2, warm_start=True).fit(*blobs).save(tmp_path / "net.pt")
    loaded = clone(net).load(tmp_path / "net.pt")
    for half in (pickle.loads(pickle.dumps(net)), copy.deepcopy(net), loaded, net):
        assert np.array_equal(weights(half.fit(*blobs).module_), weights(whole.module_))


def test_an_interrupted_fit_holds_the_average(blobs):
    class Interrupt(Callback):
        def on_batch_begin(self, ctx, batch):
            if ctx.epoch == 3:
                raise KeyboardInterrupt

    net = in_order(stack(), WeightAveraging(), Interrupt())
    with pytest.raises(KeyboardInterrupt):
        net.fit(*blobs)
    short = in_order(stack(), WeightAveraging(), max_epochs=2).fit(*blobs)
    assert np.array_equal(weights(net.module_), weights(short.module_))


def test_a_gan_averages_its_generator_only(blobs):
    plain = NeuralNetGAN(max_epochs=2, random_state=0).fit(blobs[0])
    gan = clone(plain).set_params(callbacks=[WeightAveraging()]).fit(blobs[0])
    assert np.array_equal(weights(gan.critic_), weights(plain.critic_))
    assert not np.array_equal(weights(gan.module_), weights(plain.module_))


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        ([Freeze("encoder.*")], "matches no parameter.*0.weight"),
        ([Freeze([])], "one or more str"),
        ([Freeze("0.*", 0)], "until_epoch"),
        ([Freeze("*")], "all are frozen"),
        ([WeightAveraging("mean")], "'ema' or 'swa'"),
        ([WeightAveraging(decay=1)], "decay"),
        ([WeightAveraging(), WeightAveraging("swa")], "only one"),
    ],
)
def test_mistakes_are_refused(blobs, callbacks, message):
    with pytest.raises(ValueError, match=message):
        in_order(stack(), *callbacks).fit(*blobs)


@pytest.mark.parametrize(
    "edit",
    [
        lambda module: module[0].load_state_dict(stack()[0].state_dict()),
        lambda module: module.__setitem__(0, nn.Linear(5, 16)),
        lambda module: module.__setitem__(0, nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 16))),
    ],
)
@pytest.mark.parametrize("route", ["same", "saved", "checkpoint"])
def test_a_continued_fit_keeps_what_was_changed_since(edit, route, blobs, tmp_path):
    net = in_order(stack(), WeightAveraging()).fit(*blobs)
    if route == "saved":
        net.save(tmp_path / "net.pt")
        net = clone(net).load(tmp_path / "net.pt")
    if route == "checkpoint":
        saving = in_order(stack(), WeightAveraging(), Checkpoint(tmp_path)).fit(*blobs)
        net = clone(net).load(saving.callbacks_["Checkpoint"].folder_ / "epoch-000004.pt")
    edit(net.module_)
    edited = weights(net.module_[0])
    net.set_params(lr=1e-9).partial_fit(*blobs)
    np.testing.assert_allclose(weights(net.module_[0]), edited, atol=1e-6)


def test_a_continued_fit_goes_on_from_the_restored_best(blobs, path):
    net = in_order(stack(), WeightAveraging(), EarlyStopping("train_loss", mode="max"))
    net.set_params(skip_checks=["monitor_direction"]).fit(*blobs).save(path)
    still = clone(net).load(path).set_params(lr=1e-9).partial_fit(*blobs)
    np.testing.assert_allclose(weights(still.module_), weights(net.module_), atol=1e-6)
    loaded = clone(net).load(path).partial_fit(*blobs)
    np.testing.assert_array_equal(weights(net.partial_fit(*blobs).module_), weights(loaded.module_))
