"""`fit_many` on its own, against plain fits."""

import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import sklearn
import torch
from sklearn.base import clone
from torch import nn
from torch.utils.data import TensorDataset

from netwrap import NeuralNetEnsemble
from netwrap._packs.fits import Fit
from netwrap._packs.scheduling import fit_many
from netwrap.callbacks import LRScheduler
from netwrap.model_selection import GridSearchCV
from tests.packs.test_packs import Branching, Counting, Noisy, X, Y, classifier, hooked
from tests.support import weights

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

DATA = {"X": X, "y": Y}


def seeds(count, **params):
    return [classifier(random_state=seed, **params) for seed in range(count)]


def check(nets, datas=None):
    """Assert that the fits come back in order and equal plain ones, and return them."""
    given = [Fit(net, data) for net, data in zip(nets, datas or [DATA] * len(nets), strict=True)]
    assert list(fit_many(iter(given))) == given
    for fit, net in zip(given, nets, strict=True):
        assert fit.done and fit.error is None and fit.seconds > 0
        assert not hasattr(net, "module_")
        expected = clone(net).fit(**fit.data).predict_proba(X)
        np.testing.assert_allclose(fit.net.predict_proba(X), expected, atol=1e-6)
    return given


def test_an_ensemble_of_seeds_is_one_pack():
    fits = check(seeds(4))
    assert {(fit.how, fit.pack) for fit in fits} == {("packed", fits[0].pack)}


def test_one_net_on_folds_with_validation_rows_and_weights():
    folds = [np.arange(70) % 4 != fold for fold in range(4)]
    datas = [
        {"X": X[own], "y": Y[own], "sample_weight": 1 + Y[own], "X_val": X[~own], "y_val": Y[~own]}
        for own in folds
    ]
    assert {fit.how for fit in check([classifier()] * 4, datas)} == {"packed"}


def test_kinds_mix_in_any_order():
    others = [classifier(accumulate_batches=2), classifier(module__hidden=3), classifier(Counting)]
    nets = [net for pair in zip(seeds(3), others, strict=True) for net in pair]
    assert [fit.how for fit in check(nets)] == ["packed", "one by one"] * 3


def test_only_neighbours_with_the_same_data_share_a_run():
    net = classifier()
    nets = [clone(net).set_params(max_epochs=n, module__hidden=7) for n in (3, 1, 2, 1)]
    fits = check(nets, [DATA, DATA, DATA, {"X": X[:50], "y": Y[:50]}])
    assert [fit.how for fit in fits] == ["one by one", "shared", "shared", "one by one"]


def test_an_error_stays_with_its_fit():
    fits = [Fit(net, DATA) for net in [classifier(lr=-1), *seeds(3)]]
    fits.append(Fit(classifier(), {**DATA, "partial": True}))
    errors = [type(fit.error) for fit in fit_many(fits)]
    assert errors == [ValueError, *[type(None)] * 3, TypeError]


@pytest.mark.parametrize("count", [1, 3])
def test_an_unseeded_net_draws_from_the_given_state(count):
    net, state = classifier(random_state=None), torch.get_rng_state()
    fits = list(fit_many(Fit(net, DATA, state) for _ in range(count)))
    assert torch.equal(torch.get_rng_state(), state)
    expected = net.fit(X, Y).predict_proba(X)
    np.testing.assert_allclose(fits[-1].net.predict_proba(X), expected, atol=1e-6)


@pytest.mark.parametrize("params", [{}, {"accumulate_batches": 2}], ids=["packed", "plain"])
def test_it_reads_only_as_far_as_the_working_memory_allows(params):
    read = []

    def fits():
        for net in seeds(30, max_epochs=1, **params):
            read.append(net)
            yield Fit(net, DATA)

    with sklearn.config_context(working_memory=0.06):
        for finished, fit in enumerate(fit_many(fits())):
            assert len(read) - finished < 20 and (params or finished or fit.how == "packed")


def test_fits_that_would_train_alone_can_be_left_to_the_caller():
    nets = [*seeds(3), classifier(module__hidden=3), classifier(accumulate_batches=2)]
    fits = list(fit_many((Fit(net, DATA) for net in nets), alone=False))
    assert [fit.done for fit in fits] == [True] * 3 + [False] * 2
    assert [fit.net for fit in fits[3:]] == nets[3:] and all(fit.why for fit in fits)


def test_packs_know_nothing_of_searches():
    code = (
        "import sys, netwrap._packs.scheduling; assert 'netwrap.model_selection' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


class Sequence(nn.Module):
    def __init__(self, layer, width=3):
        super().__init__()
        self.layer, self.head = LAYERS[layer](), nn.Linear(2, width)

    def forward(self, x):
        x = self.layer(x.unflatten(1, (3, 2)))
        return self.head((x[0] if isinstance(x, tuple) else x)[:, -1])


class CountingBuilds(Sequence):
    builds = 0

    def __init__(self, layer):
        super().__init__(layer)
        CountingBuilds.builds += 1


LAYERS = {
    "GRU": lambda: nn.GRU(2, 2, batch_first=True),
    "attention": lambda: nn.TransformerEncoderLayer(2, 1, 4, batch_first=True),
    "linear": lambda: nn.Linear(2, 2),
}


@pytest.mark.parametrize(
    ("module", "params", "data"),
    [
        (Sequence, {"module__layer": "GRU"}, DATA),
        (Sequence, {"module__layer": "attention"}, DATA),
        (Sequence, {"module__layer": "linear", "optimizer": torch.optim.LBFGS}, DATA),
        (Sequence, {"module__layer": "linear"}, {"X": TensorDataset(*map(torch.tensor, (X, Y)))}),
        (Sequence, {"module__layer": "linear", "module__width": 2}, DATA),
        (CountingBuilds, {"module__layer": "linear"}, DATA),
    ],
    ids=["GRU", "attention", "LBFGS", "dataset", "an error", "a shared counter"],
)
def test_a_fit_that_cannot_be_packed_is_set_up_once(monkeypatch, module, params, data):
    def spy(owner, name):
        mocked = mock.create_autospec(getattr(owner, name), side_effect=getattr(owner, name))
        monkeypatch.setattr(owner, name, mocked)
        return mocked

    spies = [spy(nn.Linear, "reset_parameters"), spy(Sequence, "forward")]
    nets = [classifier(module, random_state=seed, max_epochs=1, **params) for seed in range(3)]
    fits = list(fit_many(Fit(net, data) for net in nets))
    in_fit_many = [each.call_count for each in spies]
    assert all(in_fit_many)
    for fit, net in zip(fits, nets, strict=True):
        try:
            expected = net.fit(**data)
        except ValueError as error:
            assert repr(fit.error) == repr(error)
        else:
            np.testing.assert_array_equal(weights(fit.net.module_), weights(expected.module_))
    assert [each.call_count for each in spies] == [2 * count for count in in_fit_many]


def test_a_module_that_cannot_be_packed_shares_no_run():
    net = classifier(hooked)
    fits = check([clone(net).set_params(max_epochs=n) for n in (1, 2)])
    assert [fit.why for fit in fits] == ["Linear has a hook"] * 2


class Interrupting(nn.Linear):
    has_begun = False

    def forward(self, x):
        if Interrupting.has_begun:
            raise KeyboardInterrupt
        return super().forward(x)


def interrupting_scorer(net, X, y):
    raise KeyboardInterrupt


@pytest.mark.parametrize("cleanup_fails", [False, True])
@pytest.mark.parametrize(
    "net",
    [
        classifier(Interrupting, callbacks=[LRScheduler("ExponentialLR", gamma=0.5)]),
        classifier(scoring=interrupting_scorer, callbacks=[LRScheduler("ConstantLR")]),
        classifier(Interrupting, callbacks=[LRScheduler("ConstantLR")], accumulate_batches=2),
    ],
    ids=["in a pack's step", "between epochs", "one by one"],
)
def test_an_interrupt_ends_a_search_and_an_ensemble(net, cleanup_fails, monkeypatch):
    def on_epoch_begin(self, ctx):
        Interrupting.has_begun = True

    def on_train_end(self, ctx):
        Interrupting.has_begun = False
        ended.append(ctx.interrupted)
        if cleanup_fails:
            raise OSError("the disk is full")

    monkeypatch.setattr(LRScheduler, "on_epoch_begin", on_epoch_begin)
    monkeypatch.setattr(LRScheduler, "on_train_end", on_train_end, raising=False)
    for estimator in (GridSearchCV(net, {}, cv=3), NeuralNetEnsemble(net, 3)):
        ended = []
        with pytest.raises(KeyboardInterrupt):
            estimator.fit(X, Y)
        assert ended in ([True], [True] * 3)  # nothing has started again


def test_a_shorter_fit_keeps_the_error_of_a_check_that_the_longer_one_passes():
    net = classifier(callbacks=[LRScheduler("OneCycleLR", total_steps=10)])
    nets = [clone(net).set_params(max_epochs=n) for n in (2, 9, 10)]
    nets = [each.set_params(callbacks=net.callbacks, module__hidden=7) for each in nets]
    fits = list(fit_many(Fit(each, DATA) for each in nets))
    with pytest.raises(ValueError, match="schedule_length") as plain:
        nets[0].fit(**DATA)
    assert [repr(fit.error) for fit in fits] == [repr(plain.value), "None", "None"]
    assert fits[1].how == "shared"


@pytest.mark.parametrize("module", [Branching, Counting, Noisy])
def test_a_forward_pass_that_a_pack_refuses_costs_no_second_setup(monkeypatch, module):
    reset = nn.Linear.reset_parameters
    builds = mock.create_autospec(reset, side_effect=reset)
    monkeypatch.setattr(nn.Linear, "reset_parameters", builds)
    classifier(module, max_epochs=1).fit(**DATA)
    for_one_fit = builds.call_count
    fits = check(seeds(3, module=module, max_epochs=1))  # which also makes three plain fits
    assert {fit.how for fit in fits} == {"one by one"}
    assert builds.call_count == (1 + 3 + 3) * for_one_fit


def test_packed_and_shared_nets_have_a_plan():
    nets = [*seeds(3), classifier(max_epochs=1, random_state=2)]
    fits = check(nets)
    assert [fit.how for fit in fits] == ["packed"] * 3 + ["shared"]
    assert {fit.net.plan_["why"] for fit in fits} == {"a pack is not compiled"}
