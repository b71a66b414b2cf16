"""Today's optimizers, from their real packages, against plain loops."""

import copy
import io
import pickle

import numpy as np
import pytest
import pytorch_optimizer as po
import schedulefree
import torch
from torch import nn
from torch.optim import LBFGS, SGD, AdamW, Muon
from torch.optim.lr_scheduler import CosineAnnealingLR, OneCycleLR

import netwrap
from netwrap.callbacks import Checkpoint, Freeze, LRScheduler
from tests.support import Interrupt, classifier, stack, weights

pytestmark = pytest.mark.cpu

N_STEPS = 8
EXACT = {"max_epochs": N_STEPS, "batch_size": None, "shuffle": False, "compile": False}


def normed():
    return stack(middle=[nn.BatchNorm1d(16)])


def matrices(module):
    return [p for p in module.parameters() if p.ndim == 2]


def others(module):
    return [p for p in module.parameters() if p.ndim != 2]


def plain_loop(module, optimizers, blobs, schedulers=(), clip=None, create_graph=False):
    X, y = torch.tensor(blobs[0]).float(), torch.tensor(blobs[1])
    for _ in range(N_STEPS):
        module.zero_grad()
        nn.functional.cross_entropy(module(X), y).backward(create_graph=create_graph)
        if clip:
            nn.utils.clip_grad_norm_(module.parameters(), clip)
        for each in (*optimizers, *schedulers):
            each.step()
    return weights(module)


def test_muon_leaves_what_is_no_matrix_to_adamw(blobs):
    net = classifier(normed(), optimizer=Muon, optimizer__momentum=0.9, **EXACT).fit(*blobs)
    module = normed()
    optimizers = [
        Muon(matrices(module), 0.03, momentum=0.9),
        AdamW(others(module), 0.03, fused=True),
    ]
    np.testing.assert_array_equal(weights(net.module_), plain_loop(module, optimizers, blobs))


def test_a_group_has_its_own_optimizer_under_one_schedule_and_one_clip(blobs):
    groups = [("*.weight", {"optimizer": Muon, "lr": 0.02, "weight_decay": 0.0})]
    callbacks = [LRScheduler(CosineAnnealingLR)]
    net = classifier(normed(), optimizer=SGD, param_groups=groups, callbacks=callbacks, **EXACT)
    net.set_params(clip_grad_norm=0.1).fit(*blobs)
    module = normed()
    optimizers = [SGD(others(module), 0.03), Muon(matrices(module), 0.02, weight_decay=0.0)]
    schedulers = [CosineAnnealingLR(each, N_STEPS) for each in optimizers]
    expected = plain_loop(module, optimizers, blobs, schedulers, clip=0.1)
    np.testing.assert_allclose(weights(net.module_), expected, atol=1e-6)
    factors = (1 + np.cos(np.pi * np.arange(N_STEPS) / N_STEPS)) / 2
    np.testing.assert_allclose(net.history_[:, "lr"], 0.03 * factors)
    np.testing.assert_allclose(net.history_[:, "lr_muon"], 0.02 * factors)


def test_one_cycle_moves_the_momentum_of_both(blobs):
    callbacks = [LRScheduler(OneCycleLR, step_every="step")]
    net = classifier(normed(), optimizer=Muon, callbacks=callbacks, **EXACT).fit(*blobs)
    module = normed()
    optimizers = [Muon(matrices(module)), AdamW(others(module), fused=True)]
    schedulers = [OneCycleLR(each, 0.03, N_STEPS) for each in optimizers]
    expected = plain_loop(module, optimizers, blobs, schedulers)
    np.testing.assert_allclose(weights(net.module_), expected, atol=1e-6)


@pytest.mark.parametrize("groups", [None, [("0.weight", {"use_muon": True, "momentum": 0.9})]])
def test_another_packages_muon(blobs, groups):
    net = classifier(normed(), optimizer=po.Muon, param_groups=groups, **EXACT).fit(*blobs)
    module = normed()
    chosen = matrices(module)[:1] if groups else matrices(module)
    rest = [p for p in module.parameters() if not any(p is each for each in chosen)]
    options = groups[0][1] if groups else {"use_muon": True}
    given = [{"params": chosen, **options}, {"params": rest, "use_muon": False}]
    expected = plain_loop(module, [po.Muon(given, 0.03)], blobs)
    np.testing.assert_array_equal(weights(net.module_), expected)


SAM = {"optimizer": po.SAM, "optimizer__base_optimizer": SGD, "optimizer__momentum": 0.9}


@pytest.mark.parametrize("compile", [False, "auto"])
def test_sam_takes_two_passes_and_moves_the_statistics_once(blobs, compile):
    net = classifier(normed(), **SAM, **EXACT | {"compile": compile}).fit(*blobs)
    module = normed()
    optimizer = po.SAM(module.parameters(), SGD, lr=0.03, momentum=0.9)
    X, y = torch.tensor(blobs[0]).float(), torch.tensor(blobs[1])
    for _ in range(N_STEPS):
        nn.functional.cross_entropy(module(X), y).backward()
        optimizer.first_step(zero_grad=True)
        statistics = copy.deepcopy(dict(module.named_buffers()))
        nn.functional.cross_entropy(module(X), y).backward()
        optimizer.second_step(zero_grad=True)
        module.load_state_dict(statistics, strict=False)
    np.testing.assert_allclose(weights(net.module_), weights(module), atol=1e-6)
    assert net.module_[1].num_batches_tracked == N_STEPS


@pytest.mark.filterwarnings("ignore:Using backward")
def test_adahessian_gets_gradients_that_it_can_differentiate(blobs, monkeypatch):
    monkeypatch.setattr(
        torch, "randint_like", lambda p, *_: (torch.arange(p.numel()) % 2).view_as(p)
    )
    module = nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3))
    net = classifier(module, optimizer=po.AdaHessian, **EXACT | {"compile": "auto"}).fit(*blobs)
    optimizer = po.AdaHessian(module.parameters(), 0.03)
    expected = plain_loop(module, [optimizer], blobs, create_graph=True)
    np.testing.assert_allclose(weights(net.module_), expected, atol=1e-6)
    assert net.plan_ == {"how": "plain", "why": "the optimizer differentiates the gradients"}


def test_lbfgs_goes_on_from_adam(blobs):
    net = classifier(stack(), warm_start=True, **EXACT).fit(*blobs)
    module = copy.deepcopy(net.module_)
    net.set_params(optimizer=LBFGS, lr=0.5, max_epochs=1)
    net.save(file := io.BytesIO())  # which describes the fit that it holds
    assert type(netwrap.load(io.BytesIO(file.getvalue()), module=stack()).optimizer_) is not LBFGS
    net.fit(*blobs)
    X, y = torch.tensor(blobs[0]).float(), torch.tensor(blobs[1])

    def closure():
        module.zero_grad()
        loss = nn.functional.cross_entropy(module(X), y)
        loss.backward()
        return loss

    LBFGS(module.parameters(), 0.5).step(closure)
    np.testing.assert_allclose(weights(net.module_), weights(module), atol=1e-5)
    assert net.history_[:, "lr"] == [0.03] * N_STEPS + [0.5]


SETTINGS = {
    "Muon": {"optimizer": Muon},
    "groups": {"param_groups": [("0.*", {"optimizer": po.AdamP}), ("3.*", {"optimizer": Muon})]},
    "schedule-free": {"param_groups": [("0.*", {"optimizer": schedulefree.AdamWScheduleFree})]},
    "their Muon": {"optimizer": po.Muon},
    "SAM": SAM,
    "AdaHessian": {"optimizer": po.AdaHessian, "optimizer__update_period": 3},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_resumes_files_and_pickles_are_exact(blobs, tmp_path, name):
    class Stop(Interrupt):
        run_stage = "report"

    def new(folder, *more):
        schedule = LRScheduler("StepLR", step_size=2, gamma=0.5)
        callbacks = [schedule, Checkpoint(tmp_path / folder, resume=True), *more]
        return classifier(normed(), max_epochs=4, callbacks=callbacks, **SETTINGS[name])

    whole = new("whole").fit(*blobs)
    with pytest.raises(KeyboardInterrupt):
        new("broken", Stop()).fit(*blobs)
    resumed = new("broken").fit(*blobs)
    assert resumed.callbacks_["Checkpoint"].resumed_from_
    np.testing.assert_array_equal(weights(resumed.module_), weights(whole.module_))

    net = classifier(normed(), max_epochs=2, **SETTINGS[name]).fit(*blobs)
    net.save(tmp_path / "net.pt")
    twins = [classifier(normed(), **SETTINGS[name]).load(tmp_path / "net.pt")]
    twins += [pickle.loads(pickle.dumps(net)), copy.deepcopy(net)]
    net.partial_fit(*blobs)
    for twin in twins:
        np.testing.assert_array_equal(
            weights(twin.partial_fit(*blobs).module_), weights(net.module_)
        )


def test_a_file_rebuilds_muon_and_its_partner(blobs, path):
    net = classifier(optimizer=Muon, callbacks=[Freeze("0.*", until_epoch=3)]).fit(*blobs)
    net.save(path)
    assert netwrap.load(path).optimizer_.kinds() == ["Muon", "AdamW"]
    assert net.score(*blobs) > 0.9 and b"netwrap._" not in pickle.dumps(net)
    net.set_params(lr=0.001).partial_fit(*blobs)
    assert net.history_[-1, "lr"] == net.history_[-1, "lr_adamw"] == 0.001


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"param_groups": [("0.*", {"optimizer": Muon, "betas": (0, 0)})]}, "Muon takes"),
        ({"param_groups": [("0.*", {"optimizer": "Muon"})]}, "must be a class"),
        ({"param_groups": [("0.*", {"optimizer": LBFGS})]}, "must be the only optimizer"),
        ({"param_groups": [("0.*", {"optimizer": SGD})], **SAM}, "must be the only optimizer"),
        ({"param_groups": [("0.*", {"use_muon": True})]}, "sets 'use_muon'"),
        ({"param_groups": [("0.*", {"mommentum": 0})], "optimizer": po.Muon}, "sets 'mommentum'"),
        ({"accumulate_batches": 2, **SAM}, "second pass.*accumulate_batches"),
    ],
)
def test_what_cannot_work_is_refused(blobs, settings, words):
    with pytest.raises(ValueError, match=words):
        classifier(**settings).fit(*blobs)


def test_a_group_may_set_an_option_of_sams_inner_optimizer(blobs):
    groups = [("*.bias", {"weight_decay": 0})]
    net = classifier(optimizer=po.SAM, optimizer__base_optimizer=AdamW, param_groups=groups)
    assert [x["weight_decay"] for x in net.fit(*blobs).optimizer_.param_groups] == [0.01, 0]
