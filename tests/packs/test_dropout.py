"""Members that differ in dropout rates, against scikit-learn's own search."""

import numpy as np
import pytest
import torch
from sklearn import model_selection as plain
from torch import nn
from torch.nn import functional as F

from netwrap._packs import dropout, eligibility
from netwrap.model_selection import GridSearchCV
from tests.packs.test_packs import (
    UNEQUAL,
    Residual,
    X,
    Y,
    assert_one_pack,
    classifier,
    compare,
    packs_of_two,  # noqa: F401
)

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def packs(search):
    return [fit["pack"] for fit in search.plan_]


def using(use):
    class Using(nn.Module):
        def __init__(self, in_features, p=0.25):
            super().__init__()
            self.first, self.last = nn.Linear(in_features, 8), nn.Linear(8, 3)
            self.p, self.n, self.drop = p, in_features, nn.Dropout(p)

        def forward(self, x):
            return self.last(use(self, x).tanh())

    return Using


def by_channel(m, x):
    return F.dropout1d(m.first(x).view(-1, 4, 2), m.p, m.training).flatten(1)


@pytest.mark.parametrize(
    "module, rates",
    [
        (using(lambda m, x: m.drop(m.first(m.drop(x)))), [0, 0.2, np.float64(0.5), 1]),
        (using(lambda m, x: F.dropout(m.first(x), m.p, m.training, inplace=True)), [0.1, 0.6]),
        (using(lambda m, x: m.drop(m.first(x)) if m.p > 0 and m.p else m.first(x)), [0.1, 0.6]),
        (using(by_channel), [0.1, 0.6]),
    ],
)
def test_rates_differ(module, rates):
    assert_one_pack(compare(classifier(module), {"module__p": rates}))


@pytest.mark.parametrize("shares_draws", [False, True])
@pytest.mark.parametrize("module", [None, Residual])
def test_rates_and_seeds_differ(module, shares_draws, monkeypatch):
    if not shares_draws:
        monkeypatch.setattr(dropout, "_compares_uniform_draws", lambda: False)
    grid = {"module__dropout": [0.1, 0.4], "random_state": [0, 1]}
    assert_one_pack(compare(classifier(module), grid))


@pytest.mark.parametrize(
    "use",
    [
        lambda m, x: m.drop(m.first(x)) * (1 - m.p),
        lambda m, x: m.first(x) * m.p,
        lambda m, x: F.leaky_relu(m.first(x), m.p),
        lambda m, x: m.first(x) if m.p < 0.3 else -m.first(x),
        lambda m, x: m.first(x) if m.p in (0.1,) else -m.first(x),
        lambda m, x: m.first(x) + isinstance(m.p, float) + len(str(m.p)),
        lambda m, x: m.first(x) * (m.p if len(x) < 16 and m.training else 1),
    ],
)
def test_a_number_with_another_use_divides_the_pack(use):
    search = compare(classifier(using(use)), {"module__p": [0.1, 0.55]})
    assert packs(search) == [0, 0, 0, 1, 1, 1]


def widely(use):
    """Full batches have 4,096 activations, from which the default kernels draw other masks."""

    class Wide(nn.Module):
        def __init__(self, p=0.25):
            super().__init__()
            self.first, self.last = nn.Linear(6, 256), nn.Linear(256, 3)
            self.p = p

        def forward(self, x):
            return self.last(use(self.first(x), self.p, self.training).flatten(1))

    return Wide


def transposed(h, p, training):
    return F.dropout(h.view(-1, 8, 32).permute(2, 0, 1), p, training).transpose(0, 1)


def without_gradients(h, p, training):
    with torch.no_grad():
        factors = F.dropout(torch.ones_like(h), p, training)
    return h * factors


@pytest.mark.parametrize("compile", ["auto", False])
@pytest.mark.parametrize(
    "use",
    [
        F.dropout,
        lambda h, p, training: F.dropout(h, p, training, inplace=True),
        transposed,
        without_gradients,
    ],
)
def test_large_masks_are_those_of_the_plain_fit(use, compile):
    grid = {"module__p": [0, 0.2, 0.5], "random_state": [0, 1]}
    net = classifier(widely(use), compile=compile, max_epochs=2)
    assert_one_pack(compare(net, grid, cv=UNEQUAL[::2]))


def test_a_rate_that_is_no_float_keeps_torchs_masks():
    grid = {"module__p": [0.25, np.float32(0.25), 0.5]}
    assert_one_pack(compare(classifier(widely(F.dropout), max_epochs=1), grid))


def test_fits_with_other_kernels_share_no_pack():
    search = compare(classifier(widely(F.dropout)), {"compile": ["auto", False]})
    assert packs(search) == [0, 0, 0, 1, 1, 1]
    assert len(set(search.cv_results_["split0_test_weights"])) == 2


def test_a_compiled_fit_does_not_pack():
    assert eligibility.obstacle(classifier(compile=True)) == "compile=True"


def test_a_member_with_a_wrong_rate_harms_no_other():
    net, options = classifier(Residual), {"cv": 2, "scoring": "neg_log_loss"}
    with pytest.warns(UserWarning), pytest.warns(Warning, match="dropout probability"):
        search = GridSearchCV(net, {"module__dropout": [0.3, 1.5]}, **options).fit(X, Y)
    alone = plain.GridSearchCV(net, {"module__dropout": [0.3]}, **options).fit(X, Y).best_score_
    np.testing.assert_allclose(search.cv_results_["mean_test_score"], [alone, np.nan])
