import copy

import numpy as np
import pytest
import torch
from sklearn.model_selection import GridSearchCV
from torch import nn
from torch.nn import functional as F

from netwrap import MLP, NeuralNet
from netwrap.callbacks import Callback, EarlyStopping, LRScheduler
from netwrap.distances import JensenShannon, Wasserstein
from tests.support import stack, weights

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

rng = np.random.default_rng(0)
X = rng.normal(size=(48, 5)).astype(np.float32)
Y = np.tanh(X[:, :3] + X[:, 2:])
W = rng.integers(1, 4, size=48)


def net(cls=NeuralNet, **params):
    defaults = {"module": stack(), "critic": stack(in_features=3, out_features=1), "lr": 0.05}
    defaults |= {"optimizer": torch.optim.SGD, "critic_optimizer": torch.optim.SGD}
    defaults |= {"distance": JensenShannon, "max_epochs": 2, "batch_size": None, "shuffle": False}
    return cls(**defaults | params, random_state=0)


def both(fitted):
    return np.concatenate([weights(fitted.module_), weights(fitted.critic_)])


class LeastSquares:
    def critic_loss(self, critic, real, fake):
        return (critic(real) - 1).square().mean() + critic(fake).square().mean()

    def generator_loss(self, critic, real, fake):
        return (critic(fake) - 1).square().mean()


def test_matches_a_plain_loop():
    fitted = net(batch_size=24, critic_steps=3, adversarial_weight=0.3, critic_optimizer__lr=0.1)
    module, critic = copy.deepcopy((fitted.module, fitted.critic))
    fitted.fit(X, Y, X_val=X[:10], y_val=Y[:10])

    def update(part, lr, loss):
        part.zero_grad()
        loss.backward()
        torch.optim.SGD(part.parameters(), lr).step()
        return loss.item()

    def bce(rows, label):
        return F.binary_cross_entropy_with_logits(critic(rows), torch.full((len(rows), 1), label))

    x, y, losses = torch.from_numpy(X), torch.from_numpy(Y), []
    for rows in [slice(24), slice(24, 48)] * 2:
        for _ in range(3):
            judged = update(critic, 0.1, bce(y[rows], 1.0) + bce(module(x[rows]).detach(), 0.0))
        fake = module(x[rows])
        loss = update(module, 0.05, F.mse_loss(fake, y[rows]) + 0.3 * bce(fake, 1.0))
        losses.append((judged, loss))

    np.testing.assert_allclose(weights(fitted.module_), weights(module), atol=1e-6)
    np.testing.assert_allclose(weights(fitted.critic_), weights(critic), atol=1e-6)
    (judged, loss), last = np.mean(losses[2:], axis=0), fitted.history_[-1]
    assert (last["train_critic_loss"], last["train_loss"]) == pytest.approx((judged, loss))
    assert last["train_distance"] == pytest.approx(np.log(2) - judged / 2, abs=1e-6)
    held_out = (bce(y[:10], 1.0) + bce(module(x[:10]), 0.0)).item()
    assert last["valid_distance"] == pytest.approx(np.log(2) - held_out / 2, abs=1e-6)
    assert fitted.score(X, Y) == pytest.approx(-F.mse_loss(module(x), y).item())


def test_the_entries_are_known_before_the_first_epoch():
    net = NeuralNet(critic=MLP, max_epochs=1, valid_split=0.2)
    names = ", ".join(net.fit(X, Y).history_[-1])
    with pytest.raises(ValueError, match="It records") as error:
        net.set_params(callbacks=[EarlyStopping("valid_los")]).fit(X, Y)
    assert set(str(error.value).split("records ")[1].split(".")[0].split(", ")) == {
        *names.split(", ")
    }
    assert net.n_iter_ == 1


def test_built_lazily_and_sized_from_the_targets():
    unfitted = NeuralNet(critic=MLP, critic__hidden=(7,), distance__penalty_weight=2, max_epochs=1)
    assert not hasattr(unfitted, "critic_")
    fitted = unfitted.fit(X, Y[:, 0])
    assert [p.shape for p in fitted.critic_.parameters()] == [(7, 1), (7,), (1, 7), (1,)]
    assert type(fitted.distance_) is Wasserstein and fitted.distance_.penalty_weight == 2
    assert not fitted.critic_.training
    plain = net(critic=None, distance=None).fit(X, Y)
    assert plain.critic_ is plain.critic_optimizer_ is None


def test_a_lazy_critic_trains():
    fitted = net(critic=nn.LazyLinear(1), lr=0, critic_optimizer__lr=0.05).fit(X, Y)
    assert fitted.history_[1, "train_critic_loss"] < fitted.history_[0, "train_critic_loss"]


def test_weight_zero_trains_as_without_a_critic():
    plain = net(critic=None, distance=None).fit(X, Y)
    assert (weights(net(adversarial_weight=0).fit(X, Y).module_) == weights(plain.module_)).all()


@pytest.mark.parametrize("distance", [JensenShannon, JensenShannon(1), Wasserstein(0)])
def test_sample_weights_equal_repeated_rows(distance):
    weighted = net(distance=distance).fit(X, Y, W)
    repeated = net(distance=distance).fit(X.repeat(W, 0), Y.repeat(W, 0))
    np.testing.assert_allclose(both(weighted), both(repeated), atol=1e-6)


def test_accumulation_gives_the_critic_the_step_of_a_whole_batch():
    whole = net(max_epochs=1).fit(X, Y)
    parts = net(max_epochs=1, batch_size=20, accumulate_batches=3).fit(X, Y)
    np.testing.assert_allclose(weights(parts.critic_), weights(whole.critic_), atol=1e-6)


@pytest.mark.cpu
def test_own_distance_and_subclass_of_a_stock_one():
    fitted = net(distance=LeastSquares()).fit(X, Y, X_val=X, y_val=Y)
    last = fitted.history_[-1]
    assert last["train_distance"] == -last["train_critic_loss"]
    loss = LeastSquares().critic_loss(fitted.critic_, torch.from_numpy(Y), fitted.forward(X))
    assert last["valid_distance"] == pytest.approx(-loss.item())

    class Doubled(JensenShannon):
        def critic_loss(self, critic, real, fake, weight=None):
            return 2 * super().critic_loss(critic, real, fake, weight)

    doubled, faster = net(distance=Doubled), net(critic_optimizer__lr=0.1)
    np.testing.assert_allclose(both(doubled.fit(X, Y, W)), both(faster.fit(X, Y, W)), atol=1e-6)


class Absolute(NeuralNet):
    def get_loss(self, y_pred, batch):
        return F.l1_loss(y_pred, batch.y)


class Bare(NeuralNet):
    def compute_loss(self, batch):
        return F.l1_loss(self.module_(batch.X), batch.y)


def test_an_overridden_get_loss_keeps_the_adversarial_term():
    assert (both(net(Absolute).fit(X, Y)) == both(net(criterion=nn.L1Loss).fit(X, Y))).all()


def test_clipping_hooks_and_schedulers_reach_both_networks():
    class Steps(Callback):
        names = ()

        def on_step_end(self, ctx, optimizer_name):
            self.names += (optimizer_name,)

    halve = {"policy": torch.optim.lr_scheduler.ExponentialLR, "gamma": 0.5}
    callbacks = [Steps(), LRScheduler(**halve), LRScheduler(**halve, optimizer="critic_optimizer")]
    fitted = net(max_epochs=1, clip_grad_norm=0.01, lr=1, callbacks=callbacks).fit(X, Y)
    assert fitted.callbacks_["Steps"].names == ("critic_optimizer", "optimizer")
    for before, after in [(fitted.module, fitted.module_), (fitted.critic, fitted.critic_)]:
        assert np.linalg.norm(weights(after) - weights(before)) == pytest.approx(0.01, rel=1e-3)
    for optimizer in (fitted.optimizer_, fitted.critic_optimizer_):
        assert optimizer.param_groups[0]["lr"] == 0.5


def test_search_reaches_the_critic():
    search = GridSearchCV(net(critic=MLP), {"critic__hidden": [3, 5]}, cv=2).fit(X, Y)
    assert len(set(search.cv_results_["mean_test_score"])) == 2
    assert search.best_estimator_.critic_[0].out_features == search.best_params_["critic__hidden"]


@pytest.mark.parametrize(
    ("estimator", "data", "message"),
    [
        (net(critic=None), (Y,), "distance is set, but critic is None"),
        (NeuralNet(critic_optimizer__lr=0.1), (Y,), "critic_optimizer__lr is set"),
        (NeuralNet(critic__hidden=3), (Y,), "critic__hidden is set"),
        (net(critic_steps=2, accumulate_batches=2), (Y,), "Set one of them to 1"),
        (net(critic_steps=0), (Y,), "critic_steps must be"),
        (net(distance=nn.MSELoss), (Y,), "distance must have the methods"),
        (net(criterion__reduction="sum"), (Y,), "reduction='mean'"),
        (net(), (np.arange(48) % 3,), "one-hot"),
        (net(), (None,), "y is None"),
        (net(distance=LeastSquares), (Y, W), "LeastSquares.critic_loss cannot apply"),
        (net(Absolute), (Y, W), "never reads batch.weight"),
        (net(Bare), (Y,), "leaves out the critic's adversarial term"),
        (net(critic=stack(nn.Sigmoid(), in_features=3, out_features=1)), (Y,), "sigmoid"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(estimator, data, message):
    with pytest.raises((ValueError, TypeError), match=message):
        estimator.fit(X, *data)
