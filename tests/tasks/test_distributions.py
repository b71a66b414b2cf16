import collections
import copy
import functools
import pickle

import numpy as np
import pytest
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import mean_pinball_loss
from sklearn.model_selection import GridSearchCV as PlainSearch
from torch import nn
from torch.nn import functional as F

from netwrap import NeuralNetRegressor
from netwrap.model_selection import GridSearchCV

LEVELS = [0.05, 0.5, 0.95]
GAUSSIAN = {"criterion": nn.GaussianNLLLoss}
KINDS = pytest.mark.parametrize("kind", [{"quantiles": LEVELS}, GAUSSIAN], ids=["levels", "normal"])


def uneven(n, seed=0):
    """Prices whose noise grows tenfold along the first feature."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (n, 3)).astype("f")
    std = 1000 * (1.1 + 0.9 * X[:, 0])
    return X, 2e5 + 5000 * X[:, 1] + std * rng.normal(size=n), std


def regressor(*module, **params):
    return NeuralNetRegressor(*module, **{"max_epochs": 3, "lr": 0.01, "random_state": 0} | params)


class Wide(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.hidden, self.head = nn.Linear(in_features, 32), nn.Linear(32, out_features)

    def forward(self, X):
        return self.head(F.silu(self.hidden(X)))


class TwoHeads(nn.Module):
    def __init__(self, positive, as_dict=False):
        super().__init__()
        self.hidden, self.mean, self.spread = nn.Linear(3, 32), nn.Linear(32, 1), nn.Linear(32, 1)
        self.positive, self.as_dict = positive, as_dict

    def forward(self, X):
        hidden = F.silu(self.hidden(X))
        pair = self.mean(hidden).squeeze(-1), self.positive(self.spread(hidden)).squeeze(-1)
        return dict(zip(("mu", "var"), pair, strict=True)) if self.as_dict else pair


def assert_covers(low, high, X, y):
    inside = (low <= y) & (y <= high)
    for rows in (X[:, 0] < -0.5, X[:, 0] > 0.5, slice(None)):
        assert 0.85 <= inside[rows].mean() <= 0.95


def test_quantiles_cover_held_out_rows_with_uneven_noise():
    (X, y, _), (X_new, y_new, _) = uneven(4000), uneven(4000, 1)
    net = NeuralNetRegressor(quantiles=LEVELS, random_state=0).fit(X, y)
    low, median, high = net.predict_quantiles(X_new).T
    assert_covers(low, high, X_new, y_new)
    np.testing.assert_array_equal(median, net.predict(X_new))


@pytest.mark.parametrize(
    "module",
    [
        {},
        {"module": TwoHeads, "module__positive": F.softplus},
        {"module": TwoHeads, "module__positive": torch.exp, "module__as_dict": True},
        {"module": TwoHeads, "module__positive": torch.clone},
    ],
)
def test_a_gaussian_head_covers_held_out_rows_with_uneven_noise(module):
    (X, y, _), (X_new, y_new, true_std) = uneven(4000), uneven(4000, 1)
    net = regressor(**module, **GAUSSIAN, scale_target=True, max_epochs=20, lr=0.005).fit(X, y)
    mean, std = net.predict(X_new, return_std=True)
    assert_covers(mean - 1.645 * std, mean + 1.645 * std, X_new, y_new)
    assert np.median(np.abs(np.log(std / true_std))) < 0.15
    np.testing.assert_allclose(net.predict(X_new[:1], return_std=True), [mean[:1], std[:1]], 1e-4)


@KINDS
def test_training_equals_a_plain_loop(kind):
    X, y = (torch.tensor(x).float() for x in (uneven(64)[0], np.linspace(-1, 1, 64)))
    module = Wide(3, 3 if "quantiles" in kind else 2)
    net = regressor(module, **kind, batch_size=None, max_epochs=10, device="cpu", valid_split=None)
    net.fit(X, y)
    optimizer = torch.optim.Adam(module.parameters(), 0.01)
    for _ in range(10):
        optimizer.zero_grad()
        output = module(X)
        if "quantiles" in kind:
            errors, levels = y[:, None] - output, torch.tensor(LEVELS)
            torch.maximum(levels * errors, (levels - 1) * errors).mean().backward()
        else:
            F.gaussian_nll_loss(output[:, 0], y, F.softplus(output[:, 1]) ** 2).backward()
        optimizer.step()
    torch.testing.assert_close(net.forward(X), module(X).detach(), atol=1e-4, rtol=0)


def test_the_weighted_loss_is_scikit_learns_pinball_loss():
    X, y, weight = uneven(200)
    net = regressor(quantiles=LEVELS).fit(X, y, weight)
    raw = net.forward(X).numpy() * net.target_scale_ + net.target_mean_
    each = [
        mean_pinball_loss(y, x, alpha=q, sample_weight=weight)
        for q, x in zip(LEVELS, raw.T, strict=True)
    ]
    assert net.evaluate(X, y, weight)["loss"] * net.target_scale_ == pytest.approx(
        np.mean(each), 1e-3
    )


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("shape", [(), (1,), (2,)])
def test_shapes_follow_y_and_untrained_quantiles_do_not_cross(shape):
    X, y = uneven(40)[0], np.random.default_rng(0).normal(size=(40, *shape))
    net = regressor(quantiles=[0.1, 0.2, 0.9], lr=0).fit(X, y)
    quantiles = net.predict_quantiles(100 * X)
    assert quantiles.shape == (40, *shape, 3) and (np.diff(quantiles) >= 0).all()
    assert (quantiles[..., 1] <= net.predict(100 * X)).all()
    assert net.predict_quantiles(X[:1]).shape == (1, *shape, 3)
    mean, std = regressor(**GAUSSIAN).fit(X, y).predict(X, return_std=True)
    assert mean.shape == std.shape == y.shape and (std > 0).all()


@KINDS
def test_files_and_pickles_predict_the_same(kind, path):
    X, y, _ = uneven(100)
    net = regressor(**kind).fit(X, y)
    net.save(path)
    for twin in (regressor(**kind).load(path), pickle.loads(pickle.dumps(net)), copy.deepcopy(net)):
        if "quantiles" in kind:
            np.testing.assert_array_equal(twin.predict_quantiles(X), net.predict_quantiles(X))
        else:
            np.testing.assert_array_equal(twin.predict(X, True), net.predict(X, True))
    for other in ({}, {"quantiles": [0.1, 0.5, 0.9]}):
        with pytest.raises(ValueError, match="another architecture"):
            regressor(**other).load(path)


@KINDS
def test_a_packed_search_equals_scikit_learns(kind):
    X, y, _ = uneven(150)
    grid = {"lr": [0.01, 0.03]} | (
        {"quantiles": [LEVELS, [0.3, 0.5, 0.7]]} if "quantiles" in kind else {}
    )
    net = regressor(Wide, **kind, scale_target=True, precision="64")
    ours, theirs = (search(net, grid, cv=3).fit(X, y) for search in (GridSearchCV, PlainSearch))
    assert {row["how"] for row in ours.plan_} == {"packed"}
    np.testing.assert_allclose(*(each.cv_results_["mean_test_score"] for each in (ours, theirs)))


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"quantiles": [0.9, 0.1]}, "rising list"),
        ({"quantiles": [5, 95]}, "between 0 and 1"),
        ({"quantiles": 0.5}, "list"),
        ({"quantiles": LEVELS, "criterion": nn.L1Loss}, "leave criterion unset"),
        ({"quantiles": [0.1, 0.9], "module": nn.Linear(3, 2)}, r"needs 3: .*\[0.1, 0.5, 0.9\]"),
        ({**GAUSSIAN, "module": nn.Linear(3, 1)}, "a mean and a spread"),
    ],
)
def test_what_cannot_work_is_refused(params, message):
    with pytest.raises(ValueError, match=message):
        regressor(**params).fit(*uneven(20)[:2])


@pytest.mark.parametrize(
    "kind", [{"quantiles": LEVELS, "module": Wide}, {**GAUSSIAN, "module": TwoHeads(F.softplus)}]
)
def test_a_fit_no_better_than_a_constant_warns(kind):
    with pytest.warns(ConvergenceWarning, match="scale_target=True"):
        regressor(**kind, scale_target=False).fit(*uneven(100)[:2])
    X, y = uneven(300)[:2]
    assert regressor(**kind).fit(X, y).target_scale_ == pytest.approx(y.std(), rel=0.1)


def test_a_plain_regressor_names_what_it_lacks():
    X, y, _ = uneven(50)
    net = regressor().fit(X, y)
    with pytest.raises(ValueError, match="GaussianNLLLoss"):
        net.predict(X, return_std=True)
    with pytest.raises(ValueError, match="quantiles="):
        net.predict_quantiles(X)


def test_the_standardization_is_public():
    X, y, _ = uneven(50)
    net = regressor().fit(X, y)
    assert (net.target_mean_, net.target_scale_) == pytest.approx((y.mean(), y.std()))
    plain = regressor(scale_target=False).fit(X, X[:, :2])
    assert (plain.target_mean_.tolist(), plain.target_scale_.tolist()) == ([0, 0], [1, 1])


class OwnGaussian(NeuralNetRegressor):
    def get_loss(self, y_pred, batch):
        return self.criterion_(y_pred[0], batch.y, y_pred[1])


class HandsOn(NeuralNetRegressor):
    def __init__(self, module=None, *, quantiles=None, **kwargs):
        super().__init__(module, quantiles=quantiles, **kwargs)


def test_a_subclass_may_call_the_gaussian_loss_or_hand_on_quantiles():
    X, y = uneven(50)[0], uneven(50)[0][:, 0]
    net = OwnGaussian(TwoHeads(F.softplus), **GAUSSIAN, max_epochs=1).fit(X, y)
    np.testing.assert_array_equal(net.predict(X), net.forward(X)[0])
    net = HandsOn(max_epochs=1).set_params(quantiles=LEVELS)
    assert net.fit(X, y).predict_quantiles(X).shape == (50, 3)


class OfTwo(nn.GaussianNLLLoss):
    def forward(self, output, y):
        return super().forward(output, y, torch.ones_like(y))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_gaussian_losses_of_one_output_and_changed_quantiles():
    X, y = uneven(50)[0], uneven(50)[0][:, 0] + 3
    for criterion in (OfTwo, functools.partial(F.gaussian_nll_loss, var=1.0)):
        assert regressor(nn.Linear(3, 1), criterion=criterion).fit(X, y).predict(X).shape == (50,)
    with pytest.raises(ValueError, match="quantiles changed"):
        regressor(quantiles=LEVELS).fit(X, y).set_params(quantiles=[0.2, 0.5, 0.8]).partial_fit(
            X, y
        )


class SpreadFirst(nn.Linear):
    def forward(self, X):
        mean, spread = super().forward(X).chunk(2, 1)
        return self.pack(var=spread.exp(), mean=mean)


@pytest.mark.parametrize("pack", [dict, collections.namedtuple("Both", "var mean")])
def test_the_mean_is_found_by_its_name(pack):
    X, module = uneven(20)[0], SpreadFirst(3, 2)
    module.pack = pack
    net = NeuralNetRegressor(module, max_epochs=1, valid_split=None, **GAUSSIAN).fit(X, X[:, 0])
    raw = (
        F.linear(torch.tensor(X), net.module_.weight.cpu(), net.module_.bias.cpu()).detach().numpy()
    )
    expected = raw[:, 0], np.exp(raw[:, 1] / 2)
    np.testing.assert_allclose(net.predict(X, return_std=True), expected, atol=1e-5)
