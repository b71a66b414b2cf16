import pickle

import numpy as np
import pytest
import torch
from torch import nn

from netwrap.callbacks import Callback, Checkpoint, Freeze, LRScheduler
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
