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


def test_a_new_lr_that_the_scheduler_overrules_is_refused(blobs):
    arguments = POLICIES[schedulers.OneCycleLR]
    net = classifier(callbacks=[LRScheduler("OneCycleLR", **arguments)], max_epochs=2).fit(*blobs)
    for _ in range(2):
        with pytest.raises(ValueError, match="new lr would have no effect.*max_lr"):
            net.set_params(lr=0.5, warm_start=True).fit(*blobs)
    changed = copy.deepcopy(net).set_params(callbacks__LRScheduler__max_lr=0.5).fit(*blobs)
    assert changed.history_[2, "lr"] == pytest.approx(0.5 / 25)
    net.set_params(lr=0.03).fit(*blobs)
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


def warm_up(step):
    return min(step / 4, 1)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("policy", "arguments"),
    [
        (schedulers.LambdaLR, {"lr_lambda": warm_up}),
        (schedulers.OneCycleLR, {"max_lr": 0.1, "total_steps": 13}),
        (schedulers.LinearLR, {}),
        (sequential, {}),
    ],
)
def test_a_plateaus_cuts_multiply_another_schedule(blobs, policy, arguments, order, path):
    plateau = LRScheduler("ReduceLROnPlateau", patience=0, threshold=0.99, factor=0.5)
    both = [LRScheduler(policy, "step", **arguments), plateau][::order]
    net = classifier(callbacks=[*both, Rates()], max_epochs=4)
    cuts = np.repeat([1, 1, 0.5, 0.25], 2)  # two steps an epoch
    expected = cuts * torch_rates(policy, 8, **arguments)
    assert rates(net.fit(*blobs)) == pytest.approx(expected)
    assert net.history_[:, "lr"] == pytest.approx(expected[::2])
    assert_split_equals_whole(classifier(callbacks=both), blobs, path)


@pytest.mark.parametrize("order", [1, -1])
def test_a_schedule_that_would_undo_another_is_refused(blobs, order):
    def fit(first):
        both = [first, LRScheduler("ExponentialLR", gamma=0.5)][::order]
        return classifier(callbacks=both, max_epochs=4).fit(*blobs)

    with pytest.raises(ValueError, match="LambdaLR sets the rate whatever it was.*LinearLR"):
        fit(LRScheduler("LambdaLR", "step", lr_lambda=warm_up))
    net = fit(LRScheduler("LinearLR", "step", start_factor=0.25, total_iters=3))
    assert net.history_[:, "lr"] == pytest.approx([0.0075, 0.015, 0.0075, 0.00375])
    fit(LRScheduler("CosineAnnealingLR", T_max=3, eta_min=0.001))


def linear_with_warm_up(optimizer):
    return schedulers.LambdaLR(optimizer, lambda n: max(min((n + 1) / 10, (100 - n) / 90), 0))


@pytest.mark.parametrize(
    "schedule",
    [
        LRScheduler("OneCycleLR", total_steps=200),
        LRScheduler("OneCycleLR", total_steps=100),
        LRScheduler("CosineAnnealingLR", T_max=100),
        LRScheduler("CosineAnnealingWarmRestarts", T_0=90),
        LRScheduler("PolynomialLR", total_iters=100),
        LRScheduler("LinearLR", start_factor=0.01, total_iters=50),
        LRScheduler("CyclicLR", base_lr=1e-4, max_lr=0.05, step_size_up=50),
        LRScheduler(linear_with_warm_up),
    ],
)
def test_a_schedule_that_counts_batches_is_not_stepped_by_epoch(blobs, schedule):
    net = classifier(callbacks=[schedule], max_epochs=10, batch_size=30)
    with pytest.raises(ValueError, match="only 10 of its steps.*'step'.*schedule_length"):
        net.fit(*blobs)
    assert net.set_params(callbacks__LRScheduler__step_every="step").fit(*blobs).score(*blobs) > 0.9


@pytest.mark.parametrize(
    ("schedule", "params"),
    [
        (LRScheduler("OneCycleLR", total_steps=5), {}),
        (LRScheduler("OneCycleLR", total_steps=200), {"warm_start": True}),
        (LRScheduler("OneCycleLR", total_steps=200), {"skip_checks": ["schedule_length"]}),
        (LRScheduler("CosineAnnealingLR", T_max=10), {}),
        (LRScheduler("CosineAnnealingLR", T_max=200), {}),
        (LRScheduler("LinearLR", start_factor=0.01, total_iters=20), {}),
        (LRScheduler("ExponentialLR", gamma=0.99), {}),
        (LRScheduler("StepLR", step_size=30), {}),
    ],
)
def test_a_short_fit_of_a_schedule_in_epochs_passes(blobs, schedule, params):
    net = classifier(callbacks=[schedule], max_epochs=3, batch_size=30, **params)
    assert net.fit(*blobs).n_iter_ == 3
