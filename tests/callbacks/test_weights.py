"""Freeze and WeightAveraging, also beside a callback that prunes or edits the module."""

import copy
import pickle

import numpy as np
import pytest
import torch
from sklearn.base import clone
from torch import nn
from torch.nn.utils import prune
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from netwrap import NeuralNetGAN
from netwrap.callbacks import (
    Callback,
    Checkpoint,
    EarlyStopping,
    Freeze,
    LRScheduler,
    WeightAveraging,
)
from tests.callbacks.support import floats, in_order, plain_loop
from tests.support import stack, weights

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.parametrize("until_epoch", [None, 2])
@pytest.mark.parametrize("statistics", [True, False])
def test_freeze_equals_a_plain_loop(blobs, until_epoch, statistics):
    module = stack(middle=[nn.BatchNorm1d(16)])
    freeze = Freeze(["0.*", "1.*"], until_epoch, freeze_statistics=statistics)
    net = in_order(module, freeze, valid_split=None).fit(*blobs)

    def before_epoch(epoch):
        thawed = until_epoch is not None and epoch > until_epoch
        module[:2].requires_grad_(thawed).train(thawed or not statistics)

    plain_loop(module, blobs, 4, before_epoch)
    torch.testing.assert_close(floats(net.module_), floats(module), check_device=False)
    assert all(parameter.requires_grad for parameter in net.module_.parameters())


def test_frozen_statistics_survive_validation(blobs):
    module = stack(middle=[nn.BatchNorm1d(16)])
    net = in_order(module, Freeze("1.*"), validate_every_steps=1).fit(*blobs)
    assert np.array_equal(weights(net.module_[1]), weights(module[1]))


@pytest.mark.parametrize("order", [1, -1])
def test_overlapping_freezes_and_parameters_frozen_by_the_user(blobs, order):
    module = stack()
    module[0].bias.requires_grad = False
    net = in_order(module, *[Freeze("0.*", 1), Freeze("0.weight")][::order]).fit(*blobs)
    assert np.array_equal(weights(net.module_[0]), weights(module[0]))
    assert [p.requires_grad for p in net.module_[0].parameters()] == [True, False]


def test_a_continued_fit_without_freeze_trains_everything(blobs):
    module = stack()
    net = in_order(module, Freeze("0.*"), warm_start=True).fit(*blobs)
    assert (
        not net.set_params(callbacks=None)
        .fit(*blobs)
        .module_[0]
        .weight.cpu()
        .equal(module[0].weight)
    )


def of_trainable(parameters, lr):
    return torch.optim.AdamW([p for p in parameters if p.requires_grad], lr, fused=True)


def with_frozen_start():
    module = stack()
    module[0].requires_grad_(False)
    return module


class ThawAtStep(Callback):
    def on_batch_begin(self, ctx, batch):
        if ctx.step == 4:
            ctx.modules["module"].requires_grad_()


@pytest.mark.parametrize(
    ("callback", "frozen_steps", "epochs"),
    [(Freeze("0.*", 2), 6, 4), (ThawAtStep(), 4, 4), (Freeze("0.*", 10), 30, 60)],
    ids=["Freeze", "inside an epoch", "long enough to be replayed"],
)
def test_an_optimizer_of_the_trainable_parameters_takes_in_thawed_ones(
    blobs, callback, frozen_steps, epochs
):
    module, steps = with_frozen_start(), []
    net = in_order(module, callback, optimizer=of_trainable, max_epochs=epochs).fit(*blobs)

    def after_step(epoch):
        steps.append(epoch)
        module[0].requires_grad_(len(steps) >= frozen_steps)

    plain_loop(module, blobs, epochs, after_step=after_step)
    torch.testing.assert_close(floats(net.module_), floats(module), check_device=False)


@pytest.mark.parametrize("is_pickled", [False, True])
def test_it_takes_in_what_was_thawed_between_two_fits(blobs, is_pickled):
    module = with_frozen_start()
    net = in_order(module, optimizer=of_trainable, max_epochs=2, warm_start=True).fit(*blobs)
    net.module_.requires_grad_()
    net = pickle.loads(pickle.dumps(net)) if is_pickled else net
    plain_loop(module, blobs, 4, lambda epoch: module[0].requires_grad_(epoch > 2))
    torch.testing.assert_close(floats(net.fit(*blobs).module_), floats(module), check_device=False)


def test_thawed_parameters_join_their_own_group_and_its_schedule(blobs):
    def in_groups(groups, lr):
        groups = [{**g, "params": [p for p in g["params"] if p.requires_grad]} for g in groups]
        return torch.optim.AdamW(groups, lr, fused=True)

    def fit(optimizer):
        callbacks = Freeze("0.*", 2), LRScheduler("ExponentialLR", gamma=0.5)
        net = in_order(with_frozen_start(), *callbacks, optimizer=optimizer)
        return floats(net.set_params(param_groups=[("0.*", {"lr": 0.2})]).fit(*blobs).module_)

    torch.testing.assert_close(fit(in_groups), fit(torch.optim.AdamW))


def test_what_an_optimizer_leaves_out_on_purpose_stays_out(blobs):
    module = with_frozen_start()
    net = in_order(module, Freeze("0.*", 1), optimizer=lambda ps, lr: torch.optim.Adam(ps[2:], lr))
    assert np.array_equal(weights(net.fit(*blobs).module_[0]), weights(module[0]))


def test_an_optimizer_that_cannot_take_them_in_is_refused(blobs):
    def lbfgs(parameters, lr):
        return torch.optim.LBFGS([p for p in parameters if p.requires_grad], lr, max_iter=2)

    module = with_frozen_start()
    net = in_order(module, Freeze("0.*", 1), optimizer=lbfgs, max_epochs=2)
    with pytest.raises(ValueError, match="Build it from all parameters"):
        net.fit(*blobs)
    net.set_params(optimizer=torch.optim.LBFGS, optimizer__max_iter=2).fit(*blobs)
    assert not np.array_equal(weights(net.module_[0]), weights(module[0]))


@pytest.mark.parametrize("saved_after", [1, 3])
def test_an_optimizer_that_took_in_parameters_is_loaded_and_resumed(blobs, tmp_path, saved_after):
    def new(*more, **params):
        callbacks = Freeze("0.*", 2), *more
        return in_order(with_frozen_start(), *callbacks, optimizer=of_trainable, **params)

    whole = weights(new().fit(*blobs).module_)
    checkpoint = Checkpoint(tmp_path, resume=True)
    new(checkpoint, max_epochs=saved_after).fit(*blobs).save(tmp_path / "net.pt")
    loaded = new(max_epochs=4 - saved_after, warm_start=True).load(tmp_path / "net.pt")
    resumed = new(checkpoint).fit(*blobs)
    assert resumed.callbacks_["Checkpoint"].resumed_from_ is not None
    assert np.array_equal(weights(resumed.module_), whole)
    assert np.array_equal(weights(loaded.fit(*blobs).module_), whole)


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
