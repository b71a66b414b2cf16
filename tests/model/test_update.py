import copy
import types

import pytest
import torch
from torch import optim
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from netwrap.callbacks import Callback, LRScheduler
from netwrap.model_selection import cross_validate
from tests.support import classifier, stack, weights
from tests.training.support import assert_same, plain_loop, unshuffled

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.parametrize("optimizer", [optim.Adam, optim.AdamW])
def test_the_direct_kernel_call_is_torchs_fused_step_bit_for_bit(optimizer, blobs):
    module = stack()
    net = unshuffled(module, optimizer=optimizer).fit(*blobs)
    plain_loop(module, optimizer(module.parameters(), lr=0.03, fused=True), *blobs)
    assert (weights(net.module_) == weights(module)).all()


def test_adam_follows_what_callbacks_do_to_it(blobs):
    def meddle(module, optimizer, epoch):
        module[0].requires_grad_(epoch != 2)
        optimizer.param_groups[0]["lr"] = 0.01 * epoch
        if epoch == 4:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        if epoch == 5:
            optimizer.state.clear()
        if epoch == 6:
            optimizer.register_step_pre_hook(lambda *_: module[2].bias.grad.zero_() is None or None)

    class Meddle(Callback):
        def on_epoch_begin(self, ctx):
            meddle(ctx.modules["module"], ctx.optimizers["optimizer"], ctx.epoch)

    module = stack()
    net = unshuffled(module, callbacks=[Meddle()], max_epochs=6).fit(*blobs)
    losses = plain_loop(
        module, optim.Adam(module.parameters()), *blobs, epochs=6, before_epoch=meddle
    )
    assert_same(net, module, losses)


@pytest.mark.parametrize("where", ["before all", "after all", "on its own", "wrapped"])
@pytest.mark.parametrize("path", ["plain", "scheduled", "packed"])
def test_a_step_hook_runs_at_every_step(blobs, request, where, path):
    calls = []

    def hooked(parameters, **settings):
        optimizer = torch.optim.Adam(parameters, fused=True, **settings)
        if where == "on its own":
            optimizer.register_step_post_hook(lambda *_: calls.append(1))
        else:
            step = optimizer.step
            optimizer.step = types.MethodType(lambda _: calls.append(1) or step(), optimizer)
        return optimizer

    net = classifier(max_epochs=4, batch_size=20)
    if path == "scheduled":
        net.set_params(callbacks=[LRScheduler("StepLR", step_size=1)])
    if "all" in where:
        register = (
            register_optimizer_step_pre_hook
            if "before" in where
            else register_optimizer_step_post_hook
        )
        request.addfinalizer(register(lambda *_: calls.append(1)).remove)
    else:
        net.set_params(optimizer=hooked)
    if path == "packed":
        cross_validate(net, *blobs, cv=3)
    else:
        net.fit(*blobs)
    assert len(calls) == (3 * 40 if path == "packed" else 60)


def test_sparse_gradients_are_clipped_as_dense_ones_are(blobs):
    def trained(sparse):
        torch.manual_seed(0)
        module = torch.nn.Embedding(3, 3, sparse=sparse)
        net = classifier(module, optimizer=optim.SGD, lr=1, clip_grad_norm=0.01, device="cpu")
        return weights(net.fit(blobs[1], blobs[1]).module_)

    torch.testing.assert_close(trained(sparse=True), trained(sparse=False))
