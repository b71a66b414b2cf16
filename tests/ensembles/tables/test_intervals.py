import numpy as np
import pytest

from netwrap import TabularRegressor
from netwrap._ensembles.tables.intervals import _sorted_by_weight

SETTINGS = {"n_members": 4, "max_epochs": 15, "random_state": 0}


def rows(n, seed):
    """Skewed noise, which grows with the second column."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(0, 1, (n, 3))
    return X, 4 * X[:, 0] + (0.1 + X[:, 1]) * (rng.exponential(size=n) - 1)


@pytest.fixture(scope="module")
def model():
    return TabularRegressor(**SETTINGS).fit(*rows(2000, 0))


@pytest.mark.parametrize("coverage", [0.5, 0.9])
def test_intervals_cover_calm_and_noisy_rows_alike(model, coverage):
    X, y = rows(6000, 1)
    low, high = model.predict_interval(X, coverage).T
    is_inside = (low <= y) & (y <= high)
    assert is_inside.mean() == pytest.approx(coverage, abs=0.03)
    calm, noisy = X[:, 1] < 0.3, X[:, 1] > 0.7
    assert (high - low)[noisy].mean() > 2 * (high - low)[calm].mean()
    assert [is_inside[x].mean() for x in (calm, noisy)] == pytest.approx([coverage] * 2, abs=0.08)


def test_quantiles_follow_skewed_noise(model):
    X, y = rows(6000, 1)
    quantiles = model.predict_quantiles(X, [0.1, 0.5, 0.9])
    np.testing.assert_allclose((y[:, None] < quantiles).mean(0), [0.1, 0.5, 0.9], atol=0.04)
    np.testing.assert_allclose(quantiles[:, ::2], model.predict_interval(X, 0.8))


def test_several_targets_and_a_floor_at_zero():
    X, y = rows(600, 0)
    targets = np.c_[1e3 * y, y.clip(2) - 2, np.full(600, 5.0)]
    intervals = TabularRegressor(**SETTINGS).fit(X, targets).predict_interval(X)
    is_inside = (intervals[..., 0] <= targets) & (targets <= intervals[..., 1])
    assert intervals.shape == (600, 3, 2) and is_inside.mean(0).min() > 0.85
    assert intervals[:, 0].min() < 0 == intervals[:, 1].min()


def test_what_the_rows_cannot_promise_is_refused(model):
    X, y = rows(15, 0)
    few = TabularRegressor(**SETTINGS).fit(X, y)
    assert few.predict_interval(X, 0.8).shape == (15, 2)
    with pytest.raises(ValueError, match="needs 19 held-out rows, but the fit had 15"):
        few.predict_interval(X)
    for coverage in (90, 0, "0.9"):
        with pytest.raises(ValueError, match="coverage must be"):
            model.predict_interval(X, coverage)


def test_a_weight_counts_as_repeated_rows():
    found = _sorted_by_weight(np.array([3.0, 1, 2, 4]), np.array([1.0, 3, 0, 0]))
    assert found.tolist() == [1, 1, 1, 3]
