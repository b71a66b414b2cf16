"""Mixup, against its formula."""

import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from netwrap import NeuralNet, NeuralNetRegressor
from netwrap.callbacks import Mixup
from tests.callbacks.recipes import assert_same, descend, linear, seen, sgd

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.embed = nn.Linear(5, 3), nn.Embedding(300, 3)

    def forward(self, x, ids):
        return self.dense(x) + 0.01 * self.embed(ids)


def unmix(mixed):
    """Read each row's own share and its partner from mixed rows of an identity matrix."""
    others = mixed - torch.diag(mixed.diag())
    rows = torch.arange(len(mixed))
    return mixed.diag().min(), torch.where(others.any(1), others.argmax(1), rows)


@pytest.mark.parametrize("criterion", [None, nn.NLLLoss])
@pytest.mark.parametrize("weighted", [False, True])
def test_mixup_step_is_the_two_term_loss(criterion, weighted):
    X, y, module = torch.eye(12), torch.arange(12) % 3, linear(12)
    w = torch.linspace(0.5, 3, 12) if weighted else torch.ones(12)
    net = sgd(module, Mixup(4.0), shuffle=False, criterion=criterion)
    net.fit(X, y, w if weighted else None)
    share, partners = unmix(seen(net)[0].X)
    assert 0.5 <= share < 1
    output = module(share * X + (1 - share) * X[partners])
    own, other = (F.cross_entropy(output, t, reduction="none") for t in (y, y[partners]))
    loss = (w * (share * own + (1 - share) * other)).sum() / w.sum()
    assert net.history_[0, "train_loss"] == pytest.approx(loss.item(), rel=1e-5)
    descend(module, loss)
    assert_same(net, module)


@given(st.integers(2, 9), st.lists(st.integers(1, 3), min_size=1, max_size=3), st.integers(1, 3))
def test_mixup_keeps_a_linear_relation_in_any_shape(n_rows, shape, n_targets):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, *shape))
    slope = rng.normal(size=(X[0].size, n_targets))
    net = sgd(None, Mixup(2.0), kind=NeuralNetRegressor, scale_target=False, lr=0.0)
    net.fit(X, X.reshape(n_rows, -1) @ slope, rng.uniform(1, 5, n_rows))
    (batch,) = seen(net)
    np.testing.assert_allclose(batch.X.flatten(1).numpy() @ slope, batch.y, atol=1e-5)


def test_mixup_draws_from_the_folded_beta_with_probability_p():
    net = sgd(linear(8, 2), Mixup(0.7, p=0.75), max_epochs=400, shuffle=False, lr=0.0)
    epochs = net.fit(torch.eye(8), np.arange(8) % 2).callbacks_["Seen"].epochs
    mixed = [batch for (batch,) in epochs if batch.y.is_floating_point()]
    assert len(mixed) / 400 == pytest.approx(0.75, abs=0.06)
    shares, beta = [unmix(batch.X)[0].item() for batch in mixed], scipy.stats.beta(0.7, 0.7)
    assert scipy.stats.kstest(shares, lambda x: 2 * beta.cdf(x) - 1).pvalue > 0.01
    for batch in mixed:  # a permutation: every row is used once in all
        torch.testing.assert_close(batch.X.sum(0), torch.ones(8))


def test_mixup_draws_partners_by_weight():
    weight = torch.tensor([0.0, 1, 1, 4, 0, 2, 0, 0])
    data = TensorDataset(torch.eye(8), torch.arange(8) % 2, weight)
    net = sgd(linear(8, 2), Mixup(4.0), shuffle=False).fit(data)
    np.testing.assert_array_equal(np.bincount(unmix(seen(net)[0].X)[1], minlength=8), weight)


def test_mixup_with_equal_weights_is_mixup_without(blobs):
    net = sgd(linear(), Mixup(1.0), max_epochs=2)
    assert_same(clone(net).fit(*blobs, np.full(300, 0.1)), net.fit(*blobs).module_)


@pytest.mark.parametrize("as_tuple", [False, True])
def test_mixup_mixes_only_the_chosen_fields(blobs, as_tuple):
    X, y = blobs
    data, field = ((X, np.arange(300)), 0) if as_tuple else ({"x": X, "ids": np.arange(300)}, "x")
    net = sgd(TwoInputs, Mixup(4.0, fields=[field]), shuffle=False, batch_size=None).fit(data, y)
    (batch,) = seen(net)
    x, ids = batch.X if as_tuple else batch.X.values()
    assert ids.tolist() == list(range(300))
    assert not np.allclose(x, X)
    np.testing.assert_array_equal(batch.y.argmax(1), y)  # unmixed fields suit the larger part
    with pytest.raises(ValueError, match=r"torch.int64.*Mixup\(fields"):
        sgd(TwoInputs, Mixup()).fit(data, y)
    with pytest.raises(ValueError, match="must name fields of X"):
        sgd(TwoInputs, Mixup(fields=["nope"])).fit(data, y)


def test_mixup_leaves_validation_and_the_data_alone(blobs):
    X, y = torch.tensor(blobs[0]), torch.tensor(blobs[1])
    net = sgd(linear(), Mixup(4.0)).fit(X, y, X_val=X, y_val=y)
    plain = F.cross_entropy(net.module_(X), y).item()
    assert net.history_[-1, "valid_loss"] == pytest.approx(plain, rel=1e-5)
    np.testing.assert_array_equal(X, blobs[0])


@pytest.mark.parametrize("multilabel", [False, True])
def test_mixup_under_binary_cross_entropy(multilabel):
    X, y = torch.eye(6), torch.tensor([[0, 1], [1, 1], [1, 0], [0, 0], [0, 1], [1, 0]])
    y = y if multilabel else y[:, 0]
    module = linear(6, 2 if multilabel else 1)
    net = sgd(module, Mixup(4.0), criterion=nn.BCEWithLogitsLoss, shuffle=False).fit(X, y)
    mixed = seen(net)[0].X
    target = mixed @ y.float().reshape(6, -1)
    descend(module, F.binary_cross_entropy_with_logits(module(mixed), target))
    assert_same(net, module)


def test_mixup_refuses_integer_targets_that_it_cannot_soften(blobs):
    with pytest.raises(ValueError, match="NeuralNetClassifier"):
        sgd(linear(), Mixup(), kind=NeuralNet).fit(*blobs)
