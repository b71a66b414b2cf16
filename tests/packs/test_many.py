"""`fit_many` on its own, against plain fits."""

import subprocess
import sys

import numpy as np
import pytest
import sklearn
import torch
from sklearn.base import clone

from netwrap._packs.fits import Fit
from netwrap._packs.many import fit_many
from tests.packs.test_packs import Counting, X, Y, classifier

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
    code = "import sys, netwrap._packs.many; assert 'netwrap.model_selection' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
