"""Each private name of torch or scikit-learn that netwrap uses can go, and fits stay the same."""

import collections
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import Adam, AdamW

from netwrap.callbacks import LRScheduler
from netwrap.model_selection import cross_validate
from tests.support import classifier, weights

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


class InPlace(nn.Module):
    """It changes its input, which is part of a block of batches."""

    def __init__(self, in_features, out_features):
        super().__init__()
        self.hidden, self.head = nn.Linear(in_features, 8), nn.Linear(8, out_features)

    def forward(self, X):
        return self.head(self.hidden(X.mul_(0.5)).relu())


def without_engine(patch):
    patch.setattr(torch.autograd, "Variable", types.SimpleNamespace())


def without_run_backward(patch):
    patch.setattr(torch.autograd, "Variable", types.SimpleNamespace(_execution_engine=object()))


def without_unsafe_split(patch):
    def missing(tensor):
        raise AttributeError

    patch.setattr(torch.Tensor, "unsafe_split_with_sizes", property(missing))


def without_dispatch_modes(patch):
    for name in ("netwrap._capture.recorder", "netwrap._packs.recorder"):
        patch.delitem(sys.modules, name, raising=False)
    patch.setitem(sys.modules, "torch.utils._python_dispatch", None)


def without(name):
    def remove(patch):
        patch.delattr(torch, name)

    return remove


REMOVALS = {
    "_execution_engine": without_engine,
    "_python_dispatch": without_dispatch_modes,
    "run_backward": without_run_backward,
    "unsafe_split_with_sizes": without_unsafe_split,
    **{name: without(name) for name in ("_fused_adam_", "_fused_adamw_", "_foreach_mul_")},
}


def net(optimizer=Adam):
    schedule = LRScheduler("StepLR", step_size=1, gamma=0.5)
    options = {"clip_grad_norm": 0.5, "precision": "64", "batch_size": 32, "device": "cpu"}
    return classifier(InPlace, optimizer=optimizer, max_epochs=2, callbacks=[schedule], **options)


@pytest.mark.parametrize("optimizer", [Adam, AdamW])
@pytest.mark.parametrize("name", REMOVALS)
def test_a_fit_and_a_pack_need_no_private_name(blobs, monkeypatch, name, optimizer):
    def results():
        folds = cross_validate(net(optimizer), *blobs, return_estimator=True, return_plan=True)
        assert {fit["how"] for fit in folds["plan"]} == {"packed"}
        return [weights(each.module_) for each in (net(optimizer).fit(*blobs), *folds["estimator"])]

    expected = results()
    REMOVALS[name](monkeypatch)
    np.testing.assert_allclose(results(), expected, atol=1e-9)


def test_adam_counts_its_steps_without_foreach_add(blobs, monkeypatch):
    expected, stepped = weights(net().fit(*blobs).module_), net().set_params(max_epochs=1)

    class Torch(types.ModuleType):  # torch's own Adam would know the new name
        def __getattr__(self, name):
            if name == "_foreach_add_":
                raise AttributeError(name)
            return getattr(torch, name)

    monkeypatch.setattr("netwrap._model.optimizer_rules.torch", Torch("torch"))
    assert [s["step"] for s in stepped.fit(*blobs).optimizer_.state.values()] == [10] * 4
    np.testing.assert_array_equal(weights(net().fit(*blobs).module_), expected)


def test_step_hooks_run_where_torch_hides_its_tables(blobs, monkeypatch):
    calls = []

    def hidden_from_netwrap(optimizer, name):
        if "step_p" in name and sys._getframe(1).f_globals["__name__"].startswith("netwrap"):
            raise AttributeError(name)
        return object.__getattribute__(optimizer, name)

    fitted = net().initialize(*blobs)
    fitted.optimizer_.register_step_post_hook(lambda *_: calls.append(1))
    monkeypatch.setattr(Adam, "__getattribute__", hidden_from_netwrap, raising=False)
    fitted.partial_fit(*blobs)
    assert len(calls) == 10


@pytest.mark.parametrize("module", ["torch.utils._python_dispatch", "torch._inductor.compile_fx"])
def test_compile_falls_back_to_plain_steps(blobs, monkeypatch, module):
    expected = weights(net().fit(*blobs).module_)
    monkeypatch.delitem(sys.modules, "netwrap._capture.recorder", raising=False)
    monkeypatch.setattr("netwrap._capture.compiler._programs", collections.OrderedDict())
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.warns(UserWarning, match="compile=True"):
        fitted = net().set_params(compile=True).fit(*blobs)
    np.testing.assert_allclose(weights(fitted.module_), expected, atol=1e-9)
