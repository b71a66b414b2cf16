import copy
import functools
import pickle

import numpy as np
import pytest
import torch
from sklearn.base import clone
from torch.optim import lr_scheduler
from torch.optim import lr_scheduler as schedulers
from torch.optim.swa_utils import SWALR
from torch.utils.data import IterableDataset

from netwrap import NeuralNetGAN
from netwrap.callbacks import Callback, LRScheduler
from tests.support import classifier, stack, weights

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore::sklearn.exceptions.ConvergenceWarning"
)


def shrink(step):
    return 1 / (1 + step)


def sequential(optimizer):
    parts = [schedulers.LinearLR(optimizer, 0.1), schedulers.CosineAnnealingLR(optimizer, 12)]
    return schedulers.SequentialLR(optimizer, parts, [3])


def chained(optimizer):
    parts = [schedulers.ConstantLR(optimizer, 0.5, 3), schedulers.ExponentialLR(optimizer, 0.9)]
    return schedulers.ChainedScheduler(parts)


POLICIES = {
    schedulers.LambdaLR: {"lr_lambda": shrink},
    schedulers.MultiplicativeLR: {"lr_lambda": shrink},
    schedulers.StepLR: {"step_size": 3},
    schedulers.MultiStepLR: {"milestones": [1, 3]},
    schedulers.ConstantLR: {"total_iters": 3},
    schedulers.LinearLR: {},
    schedulers.ExponentialLR: {"gamma": 0.9},
    schedulers.PolynomialLR: {"total_iters": 12},
    schedulers.CosineAnnealingLR: {"T_max": 12},
    schedulers.CosineAnnealingWarmRestarts: {"T_0": 3},
    schedulers.CyclicLR: {"base_lr": 0.01, "max_lr": 0.1, "step_size_up": 3},
    schedulers.OneCycleLR: {"max_lr": 0.1, "total_steps": 13},
    SWALR: {"swa_lr": 0.005},
    sequential: {},
    chained: {},
}
every_policy = pytest.mark.parametrize("policy", POLICIES, ids=lambda policy: policy.__name__)


class Rates(Callback):
    def __init__(self, optimizer="optimizer"):
        self.optimizer, self.rates = optimizer, []

    def on_grad_computed(self, ctx, optimizer_name):
        if optimizer_name == self.optimizer:
            self.rates.append(float(ctx.optimizers[optimizer_name].param_groups[0]["lr"]))


def rates(net):
    return net.callbacks_["Rates"].rates


def torch_rates(policy, n_steps, lr=0.03, **arguments):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=lr)
    scheduler, found = policy(optimizer, **arguments), []
    for _ in range(n_steps):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return found


def test_every_torch_scheduler_is_listed():
    others = {"LRScheduler", "ReduceLROnPlateau", "SequentialLR", "ChainedScheduler"}
    assert set(schedulers.__all__) - others <= {policy.__name__ for policy in POLICIES}


@every_policy
@pytest.mark.parametrize("step_every", ["epoch", "step"])
def test_trains_as_a_plain_loop(blobs, policy, step_every):
    X, y = map(torch.as_tensor, blobs)
    module = stack()
    callback = LRScheduler(policy, step_every, **POLICIES[policy])
    net = classifier(module, callbacks=[callback], max_epochs=4, shuffle=False).fit(X, y)
    optimizer = torch.optim.Adam(module.parameters(), lr=0.03, fused=True)
    scheduler = policy(optimizer, **POLICIES[policy])
    for epoch in range(4):
        assert net.history_[epoch, "lr"] == optimizer.param_groups[0]["lr"]
        for inputs, targets in zip(X.split(128), y.split(128), strict=True):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(module(inputs), targets).backward()
            optimizer.step()
            if step_every == "step":
                scheduler.step()
        if step_every == "epoch":
            scheduler.step()
    np.testing.assert_allclose(weights(net.module_), weights(module), atol=1e-6)


def assert_split_equals_whole(net, data, path):
    whole = clone(net).set_params(max_epochs=4).fit(*data)
    net.set_params(max_epochs=2, warm_start=True).fit(*data).save(path)
    for half in (pickle.loads(pickle.dumps(net)), copy.deepcopy(net), clone(net).load(path), net):
        assert half.fit(*data).history_[:, "lr"] == whole.history_[:, "lr"]
        assert np.array_equal(weights(half.module_), weights(whole.module_))
    return whole


@every_policy
def test_two_and_two_epochs_equal_four(blobs, policy, tmp_path):
    step_every = "epoch" if policy is schedulers.StepLR else "step"
    net = classifier(callbacks=[LRScheduler(policy, step_every, **POLICIES[policy])])
    assert_split_equals_whole(net, blobs, tmp_path / "net.pt")


def test_two_and_two_epochs_equal_four_on_a_plateau(blobs, tmp_path):
    net = classifier(callbacks=[LRScheduler("ReduceLROnPlateau", patience=1, threshold=0.99)])
    whole = assert_split_equals_whole(net, blobs, tmp_path / "net.pt")
    assert whole.history_[:, "lr"] == pytest.approx([0.03, 0.03, 0.03, 0.003])


def test_two_schedulers_chain(blobs, tmp_path):
    callbacks = [LRScheduler("ConstantLR", factor=0.5), LRScheduler("ExponentialLR", gamma=0.1)]
    whole = assert_split_equals_whole(classifier(callbacks=callbacks), blobs, tmp_path / "net.pt")
    assert whole.history_[:, "lr"] == pytest.approx([0.015 * 0.1**n for n in range(4)])


@pytest.mark.parametrize(("monitor", "cuts"), [("valid_neg_log_loss", 0), ("epoch", 3)])
def test_a_plateau_has_the_right_direction(blobs, monitor, cuts):
    mode = {"mode": "min"} if monitor == "epoch" else {}
    plateau = LRScheduler("ReduceLROnPlateau", monitor=monitor, patience=0, **mode)
    net = classifier(callbacks=[plateau], scoring="neg_log_loss", max_epochs=5).fit(*blobs)
    assert net.history_[-1, "lr"] == pytest.approx(0.03 * 0.1**cuts)


def test_a_plateau_by_step_sees_every_validation(blobs):
    plateau = LRScheduler("ReduceLROnPlateau", "step", patience=0, threshold=0.99, factor=0.5)
    net = classifier(callbacks=[plateau, Rates()], validate_every_steps=1, max_epochs=2)
    assert rates(net.fit(*blobs)) == [0.03, 0.03, 0.015, 0.0075]


@pytest.mark.parametrize(
    ("policy", "filled"),
    [
        (schedulers.OneCycleLR, {"total_steps": 8, "max_lr": 0.03}),
        (schedulers.CosineAnnealingLR, {"T_max": 8}),
        (functools.partial(schedulers.CosineAnnealingLR, eta_min=0.01), {"T_max": 8}),
        (schedulers.PolynomialLR, {"total_iters": 8}),
    ],
)
def test_the_length_is_filled_in_for_each_fit(blobs, policy, filled):
    callbacks = [LRScheduler(policy, "step"), Rates()]
    net = classifier(callbacks=callbacks, max_epochs=4, accumulate_batches=2, warm_start=True)
    assert rates(net.fit(*blobs).fit(*blobs)) == 2 * torch_rates(policy, 8, **filled)


def test_a_filled_in_length_that_falls_short_holds_its_last_rate(blobs):
    rows = list(zip(*blobs, strict=True))

    class Growing(torch.utils.data.Dataset):
        size = 100

        def __len__(self):
            return self.size

        def __getitem__(self, row):
            return rows[row]

    class Grow(Callback):
        def on_epoch_end(self, ctx):
            Growing.size = 300

    callbacks = [LRScheduler("OneCycleLR", "step"), Rates(), Grow()]
    found = rates(classifier(callbacks=callbacks, max_epochs=4, batch_size=50).fit(Growing()))
    planned = torch_rates(schedulers.OneCycleLR, 8, max_lr=0.03, total_steps=8)
    assert found == planned + planned[-1:] * 12


@pytest.mark.parametrize("policy", [schedulers.LambdaLR, schedulers.StepLR, sequential])
@pytest.mark.parametrize("route", ["same", "loaded", "new callback"])
def test_a_new_lr_starts_the_schedule_from_it(blobs, policy, route, tmp_path):
    callbacks = [LRScheduler(policy, **POLICIES[policy])]
    net = classifier(callbacks=callbacks, max_epochs=4, warm_start=True).fit(*blobs)
    net.save(tmp_path / "net.pt")
    net.set_params(lr=0.002)
    if route == "loaded":
        net = clone(net).load(tmp_path / "net.pt")
    if route == "new callback":
        net.set_params(callbacks=copy.deepcopy(callbacks))
    assert net.fit(*blobs).history_[4:, "lr"] == torch_rates(policy, 4, 0.002, **POLICIES[policy])


def test_a_new_lr_that_the_scheduler_overrules_is_reported(blobs):
    arguments = POLICIES[schedulers.OneCycleLR]
    net = classifier(callbacks=[LRScheduler("OneCycleLR", **arguments)], max_epochs=2).fit(*blobs)
    with pytest.warns(UserWarning, match="new lr has no effect.*max_lr"):
        net.set_params(lr=0.5, warm_start=True).fit(*blobs)
    assert net.history_[:, "lr"] == torch_rates(schedulers.OneCycleLR, 4, **arguments)


def test_new_arguments_start_a_new_schedule(blobs):
    net = classifier(callbacks=[LRScheduler("ExponentialLR", gamma=0.1)], max_epochs=2).fit(*blobs)
    net.set_params(callbacks__LRScheduler__gamma=0.5, warm_start=True).fit(*blobs)
    assert net.history_[:, "lr"] == pytest.approx([0.03, 0.003, 0.03, 0.015])


def test_groups_keep_their_own_rates(blobs):
    net = classifier(param_groups=[("*.bias", {"lr": 0.2})], max_epochs=2, warm_start=True)
    net.set_params(callbacks=[LRScheduler("CosineAnnealingLR")]).fit(*blobs).fit(*blobs)
    assert [group["lr"] for group in net.optimizer_.param_groups] == pytest.approx([0.015, 0.1])


def test_partial_fit_carries_a_schedule_on(blobs):
    net = classifier(callbacks=[LRScheduler("CosineAnnealingLR", T_max=4)])
    for _ in range(4):
        net.partial_fit(*blobs)
    assert net.history_[:, "lr"] == torch_rates(schedulers.CosineAnnealingLR, 4, T_max=4)


def test_schedules_the_critic(blobs):
    callback = LRScheduler("CosineAnnealingLR", "step", optimizer="critic_optimizer")
    gan = NeuralNetGAN(
        callbacks=[callback, Rates("critic_optimizer")], lr=0.03, max_epochs=2, critic_steps=2
    ).fit(blobs[0])
    expected = torch_rates(schedulers.CosineAnnealingLR, 6, T_max=6)
    assert sorted(set(rates(gan)), reverse=True) == expected
    assert gan.history_[:, "lr"] == [0.03, 0.03]


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.LBFGS])
def test_torch_does_not_warn_of_the_order_of_steps(blobs, optimizer):
    callbacks = [LRScheduler("ExponentialLR", gamma=0.5)]
    net = classifier(optimizer=optimizer, callbacks=callbacks, max_epochs=1, warm_start=True)
    assert net.fit(*blobs).fit(*blobs).history_[:, "lr"] == [0.03, 0.015]


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (LRScheduler("SteplR"), "Did you mean 'StepLR'"),
        (LRScheduler("StepLR", "batch", step_size=1), "'epoch' or 'step'"),
        (LRScheduler("StepLR", stepsize=1), "Did you mean .*step_size"),
        (LRScheduler("StepLR", step_size=1, optimizer="critic"), r"one of \['optimizer'\]"),
        (LRScheduler("StepLR", step_size=1, monitor="valid_loss"), "is for ReduceLROnPlateau"),
        (LRScheduler("OneCycleLR", "step", total_steps=5), "5 steps, but this fit needs 24"),
        (LRScheduler("OneCycleLR", epochs=8, steps_per_epoch=3), "step_every='step'"),
        (LRScheduler(lambda optimizer: 0.1), "must return a scheduler"),
    ],
)
def test_mistakes_are_refused_before_training(blobs, callback, message):
    net = classifier(callbacks=[callback])
    with pytest.raises((ValueError, TypeError), match=message):
        net.fit(*blobs)
    assert not hasattr(net, "history_")


def test_an_unknown_length_is_asked_for(blobs):
    class Stream(IterableDataset):
        def __iter__(self):
            return zip(*blobs, strict=True)

    net = classifier(callbacks=[LRScheduler("OneCycleLR", "step")])
    with pytest.raises(ValueError, match="stream.*give total_steps"):
        net.fit(Stream())
    with pytest.raises(ValueError, match="partial_fit: give total_steps"):
        net.partial_fit(*blobs)


class Patient(lr_scheduler.ReduceLROnPlateau):
    pass


@pytest.mark.parametrize("kind", [lr_scheduler.ReduceLROnPlateau, Patient])
@pytest.mark.parametrize(
    ("monitor", "wrong", "right"), [("valid_accuracy", "min", "max"), (None, "max", "min")]
)
def test_a_plateau_from_a_function_must_have_the_monitors_direction(
    blobs, kind, monitor, wrong, right
):
    def fit(policy, skip_checks=None, **options):
        schedule = LRScheduler(policy, monitor=monitor, **options)
        net = classifier(callbacks=[schedule], scoring="accuracy", skip_checks=skip_checks)
        return net.fit(*blobs).history_[:, "lr"]

    with pytest.raises(ValueError, match=f"Give it mode='{right}'"):
        fit(lambda optimizer: kind(optimizer, wrong, patience=0))
    assert fit(lambda optimizer: kind(optimizer, right, patience=0)) == fit(kind, patience=0)
    with pytest.raises(ValueError, match="the worst"):
        fit(kind, patience=0, mode=wrong)
    backwards = fit(kind, ["monitor_direction"], patience=0, mode=wrong)
    assert backwards != fit(kind, patience=0)


class WarmUp(schedulers.LRScheduler):
    def __init__(self, optimizer):
        self.after = schedulers.ExponentialLR(optimizer, 0.5)
        super().__init__(optimizer)

    def get_lr(self):
        return self.base_lrs

    def step(self):
        return self.after.step() if self.last_epoch > 0 else super().step()


def test_a_scheduler_that_holds_another_goes_on(blobs, path):
    net = classifier(callbacks=[LRScheduler(WarmUp)], lr=0.04, max_epochs=3, warm_start=True)
    net.fit(*blobs).save(path)
    for each in (clone(net).load(path), net):
        assert each.fit(*blobs).history_[:, "lr"] == [0.04, 0.04, 0.02, 0.01, 0.005, 0.0025]
