"""What holds for any module: every block alone, and random assemblies of them."""

import copy
import pickle
import random
import warnings

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from sklearn.base import clone
from torch.optim import SGD, Adam, AdamW

from netwrap import NeuralNetClassifier
from netwrap._packs.fits import Fit
from netwrap._packs.scheduling import fit_many
from tests import random_modules
from tests.capture.test_compile import replayed  # noqa: F401
from tests.random_modules import BLOCKS, N_CODES, Assembled

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

RNG = np.random.default_rng(0)
Y = RNG.permutation(np.arange(56) % 3)
X = np.c_[2 * np.eye(3, 4)[Y] + RNG.normal(size=(56, 4)), RNG.integers(N_CODES, size=56)]
OPTIMIZERS = [
    {"optimizer": Adam},
    {"optimizer": AdamW, "clip_grad_norm": 0.5},
    {"optimizer": SGD, "optimizer__momentum": 0.9, "optimizer__weight_decay": 0.01},
]


def for_any_module(test):
    for number, name in enumerate(BLOCKS):
        test = example(((name,), number % 2 == 0, OPTIMIZERS[number % 3]))(test)
    cases = st.tuples(random_modules.blocks, st.booleans(), st.sampled_from(OPTIMIZERS))
    return settings(max_examples=25, report_multiple_bugs=False)(given(cases)(test))


def estimator(case, seed=0, **params):
    """Another `seed` gives other initial values, whether the module is a class or an instance."""
    blocks, is_instance, optimizer = case
    torch.manual_seed(seed)
    module = {"module": Assembled(blocks)} if is_instance else {"module__blocks": blocks}
    fixed = {"module": Assembled, "batch_size": 16, "precision": "64", "device": "cpu"}
    chosen = {"lr": 0.03, "max_epochs": 3, "random_state": seed}
    return NeuralNetClassifier(**fixed | chosen | module | optimizer | params)


def tensors(net):
    """Copy the weights, the buffers and the plain tensor attributes."""
    found = dict(net.module_.state_dict())
    for path, part in net.module_.named_modules():
        found |= {f"{path}.{k}": v for k, v in vars(part).items() if torch.is_tensor(v)}
    return copy.deepcopy(found)


def assert_same_fit(net, expected, tolerance):
    options = {"rtol": tolerance, "atol": tolerance}
    torch.testing.assert_close(tensors(net), tensors(expected), **options)
    losses = [each.history_[:, "train_loss"] for each in (net, expected)]
    np.testing.assert_allclose(*losses, **options)
    np.testing.assert_allclose(net.predict_proba(X), expected.predict_proba(X), **options)


@for_any_module
def test_predicting_changes_nothing(case):
    def flags():
        modes = [part.training for part in net.module_.modules()]
        grads = [(p.requires_grad, p.grad is None) for p in net.module_.parameters()]
        generators = torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()
        return modes, grads, pickle.dumps(generators)

    net = estimator(case, max_epochs=1).fit(X, Y)
    with torch.no_grad():  # torch's `max_norm` shortens the rows that it reads, in any mode
        expected = net.module_(torch.tensor(X)).softmax(1).numpy()
    for left_training in (None, net.module_.blocks[0], net.module_):
        if left_training is not None:
            left_training.train()
        weights, before = tensors(net), flags()
        np.testing.assert_allclose(net.predict_proba(X), expected, atol=1e-12)
        assert net.score(X, Y) == np.mean(net.predict(X) == Y)
        assert len(net.forward(X[:1])) == 1
        torch.testing.assert_close(tensors(net), weights, rtol=0, atol=0)
        assert flags() == before


def test_a_saved_net_predicts_the_same(path):
    @for_any_module
    def check(case):
        net = estimator(case, max_epochs=1).fit(X, Y)
        net.save(path)
        for restored in (estimator(case, seed=1).load(path), pickle.loads(pickle.dumps(net))):
            np.testing.assert_array_equal(restored.predict_proba(X), net.predict_proba(X))

    check()


def test_a_resumed_fit_equals_an_unbroken_one(path):
    @for_any_module
    def check(case):
        estimator(case, max_epochs=1).fit(X, Y).save(path)
        resumed = estimator(case, seed=1, random_state=0, max_epochs=2, warm_start=True).load(path)
        assert_same_fit(resumed.fit(X, Y), estimator(case).fit(X, Y), tolerance=0)

    check()


def test_every_member_of_a_pack_equals_its_own_fit():
    packed = []

    @for_any_module
    def check(case):
        base = estimator(case, max_epochs=2)
        nets = [clone(base).set_params(random_state=i, lr=0.01 * (1 + i)) for i in range(5)]
        datas = [{"X": X[start:], "y": Y[start:]} for start in (16, 16, 20, 26, 26)]
        for fit, net in zip(fits := list(fit_many(map(Fit, nets, datas))), nets, strict=True):
            assert fit.error is None
            assert_same_fit(fit.net, net.fit(**fit.data), tolerance=1e-6)
        packed.append((case[0], all(fit.how == "packed" for fit in fits)))

    check()
    # A plain tensor that depends on the seed parts the members of a class, not of an instance.
    apart = {"plain tensor", "max norm", "noise", "weight hook", "forward hook", "hook in forward"}
    assert [blocks for blocks, did in packed if not did and apart.isdisjoint(blocks)] == []
    assert np.mean([did for _, did in packed]) > 0.4


def test_a_compiled_fit_equals_an_eager_one(replayed):  # noqa: F811
    compiled = []

    @for_any_module
    def check(case):
        runs = replayed.runs
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "compile=True")
            net = estimator(case, compile=True).fit(X, Y)
        assert_same_fit(net, estimator(case).fit(X, Y), tolerance=1e-6)
        compiled.append(replayed.runs - runs >= 8)  # of 9 full batches

    check()
    assert np.mean(compiled) > 0.7
