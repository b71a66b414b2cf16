"""Callbacks and optimizers of the user's go on exactly, without a `state_dict` of their own."""

import copy
import io
import threading
import time
import types

import numpy as np
import pytest
import torch
from sklearn.base import clone

import netwrap
from netwrap.callbacks import Callback, Checkpoint, EarlyStopping
from tests.support import classifier, weights

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def set_rate(ctx, rate):
    ctx.optimizers["optimizer"].param_groups[0]["lr"] = rate


class Counting(Callback):
    def __init__(self):
        self.steps = 0

    def on_batch_begin(self, ctx, batch):
        self.steps += 1
        set_rate(ctx, 0.1 / self.steps)


class Resetting(Counting):
    def on_train_begin(self, ctx):
        self.steps = 0


class Decaying(Callback):
    def __init__(self, rate=0.1):
        self.rate = rate
        self.rng = np.random.default_rng(0)
        self.losses = []

    def on_epoch_end(self, ctx):
        self.rate *= self.rng.random()
        self.losses.append(ctx.history[-1, "train_loss"])
        set_rate(ctx, self.rate * sum(self.losses))


class Scheduling(Callback):
    def on_train_begin(self, ctx):
        self.scheduler = torch.optim.lr_scheduler.StepLR(ctx.optimizers["optimizer"], 3, 0.1)

    def on_epoch_end(self, ctx):
        self.scheduler.step()


class Anchoring(Callback):
    """Pulls the live weights, which it holds, towards a slow copy of the module."""

    def on_train_begin(self, ctx):
        self.live = dict(ctx.modules["module"].named_parameters())
        self.slow = copy.deepcopy(ctx.modules["module"])

    @torch.no_grad()
    def on_epoch_end(self, ctx):
        for name, slow in self.slow.named_parameters():
            self.live[name].lerp_(slow.lerp_(self.live[name], 0.5), 0.5)


class Masking(Callback):
    """Its flag is true of one module, and must not be believed of the next."""

    def __init__(self):
        self.is_prepared = False

    def on_train_begin(self, ctx):
        if not self.is_prepared:
            weight = ctx.modules["module"][0].weight
            self.handle = weight.register_post_accumulate_grad_hook(self.mask)
            self.is_prepared = True

    @staticmethod
    def mask(weight):
        weight.grad.zero_()


class CountingStopping(EarlyStopping):
    seen = 0

    def on_epoch_begin(self, ctx):
        self.seen += 1
        set_rate(ctx, 0.1 / self.seen)


class WarmSGD(torch.optim.SGD):
    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.steps = 0

    def step(self, closure=None):
        self.steps += 1
        self.param_groups[0]["lr"] = 0.01 * self.steps
        return super().step(closure)


def resumed(net, blobs, folder, lengths=(1, 2, 4)):
    net = clone(net).set_params(callbacks=[*net.callbacks, Checkpoint(folder, resume=True)])
    for length in lengths:
        net.set_params(max_epochs=length).fit(*blobs)
    assert net.callbacks_["Checkpoint"].resumed_from_.name == f"epoch-{lengths[-2]:06d}.pt"
    return net


@pytest.mark.parametrize(
    "kind", [Counting, Resetting, Decaying, Scheduling, Anchoring, Masking, CountingStopping]
)
def test_a_resumed_fit_equals_an_unbroken_one(blobs, tmp_path, kind):
    net = classifier(callbacks=[kind()], max_epochs=4).fit(*blobs)
    assert np.array_equal(weights(resumed(net, blobs, tmp_path).module_), weights(net.module_))


@pytest.mark.parametrize("kind", [Counting, Resetting, Decaying, Anchoring, Masking])
def test_a_loaded_net_goes_on_as_the_saved_one(blobs, path, kind):
    net = classifier(callbacks=[kind()], max_epochs=2).fit(*blobs)
    net.save(path)
    loaded = netwrap.load(path, callbacks=[kind()])
    for each in (net, loaded):
        each.set_params(warm_start=True).fit(*blobs)
    assert np.array_equal(weights(loaded.module_), weights(net.module_))


def test_an_optimizer_s_counter_resumes(blobs, tmp_path):
    net = classifier(optimizer=WarmSGD, callbacks=[], max_epochs=4).fit(*blobs)
    assert np.array_equal(weights(resumed(net, blobs, tmp_path).module_), weights(net.module_))


class Timing(Callback):
    def __init__(self, rows=None, limit=60):
        self.rows = rows
        self.limit = limit

    def on_train_begin(self, ctx):
        self.start = time.monotonic()


def test_what_a_fit_sets_at_its_start_is_set_anew(blobs, tmp_path):
    net = classifier(callbacks=[Timing(), Checkpoint(tmp_path, resume=True)], max_epochs=1)
    net.fit(*blobs)
    between = time.monotonic()
    assert net.set_params(max_epochs=2).fit(*blobs).callbacks_["Timing"].start >= between


def test_a_callback_s_settings_stay_out_of_the_file(blobs):
    net = classifier(callbacks=[Timing(np.ones(10**5))], callbacks__Timing__limit=5, max_epochs=1)
    net.fit(*blobs).save(file := io.BytesIO())
    assert file.tell() < 50_000
    file.seek(0)
    assert classifier(callbacks=[Timing(limit=9)]).load(file).callbacks_["Timing"].limit == 9


def test_a_state_dict_of_its_own_decides_alone(blobs, tmp_path):
    class Forgetful(Counting):
        def state_dict(self):
            return {}

    net = classifier(callbacks=[Forgetful()], batch_size=300)
    assert resumed(net, blobs, tmp_path, (3, 4)).callbacks_["Forgetful"].steps == 1


def test_an_object_made_midway_is_not_lost_in_silence(blobs, tmp_path):
    class Late(Callback):
        slow = None

        def on_epoch_end(self, ctx):
            self.slow = self.slow or copy.deepcopy(ctx.modules["module"])

    net = classifier(callbacks=[Late()])
    with pytest.raises(ValueError, match="Late made slow.*on_train_begin.*unsaved_state"):
        resumed(net, blobs, tmp_path)
    assert resumed(net.set_params(skip_checks="all"), blobs, tmp_path, (2, 3)).n_iter_ == 3


def test_attributes_of_any_kind_leave_saving_alone(blobs, path):
    class Collecting(Callback):
        def __init__(self):
            self.table = np.ones(3)

        def on_train_begin(self, ctx):
            self.table = None
            self.ctx, self.history, self.optimizers = ctx, ctx.history, ctx.optimizers
            self.log, self.lock = io.StringIO(), threading.Lock()
            self.nodes = [types.SimpleNamespace(number=number) for number in range(30)]
            for node in self.nodes:
                node.neighbours = list(self.nodes)

        def on_batch_end(self, ctx, batch, output):
            self.batch, self.output, self.mean = batch, output, np.float32(0.5)

    net = classifier(callbacks=[Collecting()], max_epochs=1).fit(*blobs)
    net.save(path)
    loaded = clone(net).load(path)
    assert repr(loaded.callbacks_["Collecting"].mean) == repr(np.float32(0.5))
    assert loaded.partial_fit(*blobs).n_iter_ == 2
