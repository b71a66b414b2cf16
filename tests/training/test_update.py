import copy

import pytest
from torch import optim

from netwrap.callbacks import Callback
from tests.support import stack, weights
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
