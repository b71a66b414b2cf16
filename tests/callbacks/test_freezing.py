import numpy as np
import pytest
import torch
from torch import nn

from netwrap.callbacks import Freeze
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
