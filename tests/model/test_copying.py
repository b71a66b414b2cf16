import collections
import copy
import functools
import io
import pickle
import queue
import sqlite3
import threading
import types

import cloudpickle
import numpy as np
import optuna
import pandas as pd
import pytest
import skops.io
import torch
import torchmetrics
from sklearn.base import clone
from sklearn.model_selection import cross_val_score, cross_validate
from torch import nn

from netwrap._model.copying import copy_instance
from netwrap.callbacks import Callback
from tests.support import Spy, classifier, stack, weights

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def test_nothing_the_user_passed_is_changed():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(100, 30)), rng.integers(2, size=100)
    module, spy = stack(in_features=30, out_features=2), Spy()
    before = weights(module)
    net = classifier(module, callbacks=[spy], max_epochs=60).fit(X, y)
    assert net.score(X, y) > 0.95 and cross_val_score(net, X, y).mean() < 0.65
    assert (weights(module) == before).all() and module.training and not spy.batches


def test_a_module_that_a_factory_or_a_class_reaches_for_is_not_changed(blobs):
    backbone = stack()

    class Headed(nn.Sequential):
        def __init__(self):
            super().__init__(backbone, nn.Linear(3, 3))

    before = weights(backbone)
    for module in (
        lambda: nn.Sequential(backbone),
        functools.partial(nn.Sequential, backbone),
        Headed,
    ):
        assert classifier(module).fit(*blobs).score(*blobs) > 0.95
        assert (weights(backbone) == before).all()


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_instances_that_deepcopy_gets_wrong(blobs):
    class Closing(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.head = stack(), nn.Linear(3, 3)
            self.body = lambda X: self.layers(X)

        def forward(self, X):
            return self.head(self.body(X))

    for module in (Closing(), torch.jit.script(stack()), nn.utils.weight_norm(nn.Linear(5, 3))):
        net = clone(classifier(module)).fit(*blobs)
        pairs = zip(net.module_.parameters(), module.parameters(), strict=True)
        assert all(old.grad is None and not torch.equal(new.cpu(), old) for new, old in pairs)


@pytest.mark.parametrize("way", ["a function", "an attribute", "a matrix", "an array"])
def test_weights_that_a_class_reaches_in_any_way_are_not_changed(blobs, way):
    backbone, array = stack(), np.ones((3, 5), np.float32)
    holder, load = types.SimpleNamespace(backbone=backbone), lambda: backbone

    class Reaching(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = {"a function": load(), "an attribute": holder.backbone}.get(way)
            if self.layers is None:
                self.layers = nn.Linear(5, 3)
                matrix = (
                    backbone[0].weight.data[:3] if way == "a matrix" else torch.from_numpy(array)
                )
                self.layers.weight = nn.Parameter(matrix)

        def forward(self, X):
            return self.layers(X)

    before = weights(backbone)
    assert classifier(Reaching).fit(*blobs).score(*blobs) > 0.9
    assert (weights(backbone) == before).all() and (array == 1).all()


class Masked(nn.Module):
    """Its first column of weights must never train."""

    def __init__(self, how="closure"):
        super().__init__()
        self.layer = nn.Linear(5, 3)
        self.register_buffer("mask", (torch.arange(5) > 0).float())
        self.steps = [lambda X, layer=self.layer: layer(X)]
        weight = self.layer.weight
        weight.data[:, 0] = 0
        if how == "afterwards":
            weight.register_post_accumulate_grad_hook(
                lambda p: setattr(p, "grad", p.grad * self.mask)
            )
        else:
            hooks = {"closure": lambda grad: grad * self.mask, "method": self.masked}
            weight.register_hook(hooks.get(how, functools.partial(Masked.masked, self)))

    def masked(self, grad):
        return grad * self.mask

    def forward(self, X):
        return self.steps[0](X)


@pytest.mark.parametrize("way", ["instance", "clone", "function", "setting"])
@pytest.mark.parametrize("how", ["closure", "method", "partial", "afterwards"])
def test_hooks_on_parameters_are_kept(blobs, how, way):
    net = {
        "instance": classifier(Masked(how)),
        "clone": clone(classifier(Masked(how))),
        "function": classifier(lambda: Masked(how)),
        "setting": classifier(lambda inner: inner, module__inner=Masked(how)),
    }[way].fit(*blobs)
    assert not net.module_.layer.weight[:, 0].any() and net.score(*blobs) > 0.7


class Halved(nn.Linear):
    """Its hook would show if it ran twice."""

    def __init__(self):
        super().__init__(5, 3)
        self.weight.register_hook(functools.partial(torch.mul, other=0.5))


def through_skops(net):
    content = skops.io.dumps(net)
    return skops.io.loads(content, trusted=skops.io.get_untrusted_types(data=content))


COPIES = {
    "pickle": lambda net: pickle.loads(pickle.dumps(net)),
    "cloudpickle": lambda net: pickle.loads(cloudpickle.dumps(net)),
    "deepcopy": copy.deepcopy,
    "skops": through_skops,
}


@pytest.mark.parametrize(
    ("way", "how"),
    [
        *[("pickle", "method"), ("pickle", "partial"), ("skops", "method")],
        *[("cloudpickle", "closure"), ("cloudpickle", "afterwards"), ("deepcopy", "closure")],
    ],
)
def test_hooks_on_parameters_survive_a_pickle(blobs, way, how):
    module = Masked(how)
    module.steps = [module.layer]
    net = COPIES[way](classifier(module)).fit(*blobs)
    twin = COPIES[way](net)
    expected = weights(net.partial_fit(*blobs).module_)
    net.module_.mask.fill_(1)  # the twin has a mask of its own
    assert np.array_equal(weights(twin.partial_fit(*blobs).module_), expected)
    assert not twin.module_.layer.weight[:, 0].any()


@pytest.mark.parametrize("way", [COPIES["pickle"], copy.deepcopy, copy_instance])
def test_a_hook_that_two_nets_share_comes_back_once(way):
    module = Halved()
    module.requires_grad_(False)
    twin = way([classifier(module), classifier(module)])[1].module
    assert not twin.weight.requires_grad
    twin.weight.requires_grad_().sum().backward()
    assert (twin.weight.grad == 0.5).all()


@pytest.mark.cpu
def test_hooks_on_parameters_reach_the_workers_of_a_search(blobs):
    run = cross_validate(classifier(Masked()), *blobs, cv=2, n_jobs=2, return_estimator=True)
    assert not any(net.module_.layer.weight[:, 0].any() for net in run["estimator"])


@pytest.mark.parametrize("dump", [pickle.dumps, skops.io.dumps])
def test_a_hook_that_cannot_be_stored_is_named_and_a_file_works(blobs, path, dump):
    module = nn.Linear(5, 3)
    module.weight.register_hook(lambda grad: grad * 0)
    net = classifier(module, max_epochs=1).fit(*blobs)
    with pytest.raises((AttributeError, TypeError, pickle.PicklingError), match="<lambda>"):
        dump(net)
    net.save(path)
    assert clone(net).load(path).partial_fit(*blobs).module_.weight.cpu().equal(module.weight)


class Pruning(Callback):
    def __init__(self, trial):
        self.trial = trial

    def on_epoch_end(self, ctx):
        self.trial.report(ctx.history[-1, "train_loss"], ctx.epoch)
        if self.trial.should_prune():
            raise optuna.TrialPruned


@pytest.mark.parametrize("way", ["argument", "clone", "setting", "cloned setting"])
def test_a_callback_reports_to_the_users_own_trial(blobs, way):
    def objective(trial):
        net = classifier(lr=0.0 if trial.number else 0.03, max_epochs=2)
        net.set_params(callbacks=[Pruning(None if "setting" in way else trial)])
        net.set_params(**{"callbacks__Pruning__trial": trial} if "setting" in way else {})
        return (clone(net) if "clone" in way else net).fit(*blobs).history_[-1, "train_loss"]

    study = optuna.create_study(pruner=optuna.pruners.MedianPruner(n_startup_trials=1))
    study.optimize(objective, n_trials=3)
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "PRUNED", "PRUNED"]


class Holding(Callback):
    def __init__(self, held):
        self.held = held


class Tally:
    def __init__(self, sink):
        self.count, self.sink = [], sink


def test_a_callbacks_data_is_copied_and_what_is_outside_is_shared(blobs):
    outside = [queue.Queue(), threading.Lock(), io.StringIO(), sqlite3.connect(":memory:")]
    data = [[1], {"a": 1}, np.ones(2), torch.ones(2), nn.Linear(1, 1), np.random.default_rng(0)]
    data += [torchmetrics.MeanMetric(), pd.DataFrame({"a": [1]}), collections.deque([1])]
    held = {"outside": outside, "data": data, "put": outside[0].put, "own": Tally(outside[1])}
    net = classifier(callbacks=[Holding(held)], max_epochs=1).fit(*blobs)
    now = net.callbacks_["Holding"].held
    assert all(a is b for a, b in zip(now["outside"], outside, strict=True))
    assert not any(a is b for a, b in zip(now["data"], data, strict=True))
    assert now["put"].__self__ is outside[0] and now["own"].sink is outside[1]
    assert now["own"].count is not held["own"].count


def test_a_class_that_can_be_built_only_once_trains(blobs):
    layers = iter([nn.Linear(5, 3)])

    class Once(nn.Sequential):
        def __init__(self):
            super().__init__(next(layers))

    assert classifier(Once).fit(*blobs).score(*blobs) > 0.9


def test_an_old_pickle_without_its_hooks_trains_only_once_they_are_back(blobs):
    net = classifier(nn.Linear(5, 3), max_epochs=1).fit(*blobs)
    net._lost_hooks = True  # as format 2 marked a net whose hooks it left out
    net = pickle.loads(pickle.dumps(net))
    for train in (net.fit, net.partial_fit):
        with pytest.raises(ValueError, match="lost_hooks"):
            train(*blobs)
    before = net.module_.weight.detach().clone()
    net.module_.weight.register_hook(torch.zeros_like)
    net.optimizer_.state.clear()
    assert torch.equal(net.partial_fit(*blobs).module_.weight.cpu(), before.cpu())
