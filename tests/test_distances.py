import copy
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from netwrap.distances import JensenShannon, Wasserstein

REAL = torch.tensor([[1.0, 2.0], [0.0, 1.0], [2.0, 0.0]])
FAKE = torch.tensor([[0.0, 0.0], [1.0, -1.0], [-1.0, 0.5]])
# The linear critic below gives these scores, and its gradient has the norm 5 everywhere.
ON_REAL, ON_FAKE = np.array([11.0, 4.0, 6.0]), np.array([0.0, -1.0, -1.0])


def linear(x):
    return x @ torch.tensor([[3.0], [4.0]])


def half_square(x):
    """Its gradient is the point itself."""
    return x.reshape(len(x), -1).square().sum(1) / 2


@pytest.mark.parametrize("weight", [None, [3.0, 0.0, 1.0]])
@torch.no_grad()
def test_values_follow_the_formulas(weight):
    arguments = linear, REAL, FAKE, weight and torch.tensor(weight)

    def mean(values):
        return np.average(values, weights=weight)

    gap = mean(ON_REAL - ON_FAKE)
    assert Wasserstein().estimate(*arguments) == pytest.approx(gap)
    assert Wasserstein().gradient_penalty(*arguments) == pytest.approx(16)
    assert Wasserstein().critic_loss(*arguments) == pytest.approx(160 - gap)
    assert Wasserstein(0.5).critic_loss(*arguments) == pytest.approx(8 - gap)
    assert Wasserstein(0).critic_loss(*arguments) == pytest.approx(-gap)
    assert Wasserstein().generator_loss(*arguments) == pytest.approx(-mean(ON_FAKE))

    p_real, p_fake = 1 / (1 + np.exp(-ON_REAL)), 1 / (1 + np.exp(-ON_FAKE))
    loss = -mean(np.log(p_real) + np.log(1 - p_fake))
    assert JensenShannon().critic_loss(*arguments) == pytest.approx(loss)
    assert JensenShannon(0.1).critic_loss(*arguments) == pytest.approx(loss + 0.1 * 25)
    assert JensenShannon(0.1).estimate(*arguments) == pytest.approx(math.log(2) - loss / 2)
    assert JensenShannon().generator_loss(*arguments) == pytest.approx(-mean(np.log(p_fake)))


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4))
def test_penalty_mixes_each_row_once_and_takes_the_norm_over_all_other_axes(shape):
    torch.manual_seed(0)
    real, fake = torch.randn(2, *shape, dtype=torch.float64)
    torch.manual_seed(1)
    shares = torch.rand(shape[0], dtype=torch.float64).numpy()
    points = [r + s * (f - r) for r, f, s in zip(real.numpy(), fake.numpy(), shares, strict=True)]
    expected = np.mean([(np.sqrt(np.sum(point**2)) - 1) ** 2 for point in points])
    torch.manual_seed(1)
    with torch.no_grad():
        assert Wasserstein().gradient_penalty(half_square, real, fake) == pytest.approx(expected)


def test_penalty_trains_the_critic_and_not_the_generator():
    w, fake = torch.tensor([3.0, 4.0], requires_grad=True), FAKE.clone().requires_grad_()
    Wasserstein().gradient_penalty(lambda x: x @ w, REAL, fake).backward()
    np.testing.assert_allclose(w.grad, 2 * (5 - 1) * np.array([3, 4]) / 5, rtol=1e-6)
    assert fake.grad is None


def test_penalty_of_a_flat_critic_has_a_finite_gradient():
    w = torch.zeros(2, requires_grad=True)
    Wasserstein().gradient_penalty(lambda x: x @ w, REAL, FAKE).backward()
    assert w.grad.isfinite().all()


def test_jensen_shannon_is_stable_and_does_not_saturate():
    real, fake = torch.tensor([[-1e4]]), torch.tensor([[-1e4]], requires_grad=True)
    assert JensenShannon().critic_loss(nn.Identity(), real, -fake).item() == 2e4
    JensenShannon().generator_loss(nn.Identity(), real, fake).backward()
    assert fake.grad.item() == -1


def test_jensen_shannon_estimate_is_exact_for_the_best_critic():
    p, q = np.array([0.75, 0.25]), np.array([0.25, 0.75])
    real, fake = torch.tensor([0, 0, 0, 1]), torch.tensor([0, 1, 1, 1])
    divergence = (p @ np.log(2 * p / (p + q)) + q @ np.log(2 * q / (p + q))) / 2
    best = torch.tensor(np.log(p / q))
    assert JensenShannon().estimate(lambda x: best[x], real, fake) == pytest.approx(divergence)


@pytest.mark.parametrize("distance", [Wasserstein(), JensenShannon(), JensenShannon(1)], ids=repr)
def test_several_scores_a_row_are_averaged(distance):
    def patches(x):
        return linear(x)[:, :, None].expand(-1, 2, 3)

    for weight in (None, torch.tensor([1.0, 2.0, 3.0])):
        expected = distance.critic_loss(linear, REAL, FAKE, weight)
        torch.testing.assert_close(distance.critic_loss(patches, REAL, FAKE, weight), expected)
    assert distance.critic_loss(linear, REAL, FAKE, torch.zeros(3)) == 0


@pytest.mark.parametrize(
    ("critic", "message"),
    [
        (nn.Sequential(nn.Linear(2, 1), nn.Sigmoid()), "Remove that last layer"),
        (nn.Sequential(nn.Linear(2, 1), nn.Sigmoid(), nn.Flatten(0)), "Remove that last layer"),
        (lambda x: x.mean(), "each of 3 rows"),
        (lambda x: (x, x), "got tuple"),
    ],
)
def test_a_critic_without_unbounded_scores_per_row_is_refused(critic, message):
    with pytest.raises(ValueError, match=message):
        JensenShannon().critic_loss(critic, REAL, FAKE)


@pytest.mark.parametrize("weight", [-1, math.nan, "10"])
def test_bad_penalty_weight(weight):
    with pytest.raises(ValueError, match="penalty_weight"):
        Wasserstein(weight)


class Critic(nn.Linear):
    def __init__(self, end):
        super().__init__(2, 2)
        self.end = end

    def forward(self, X):
        return self.end(super().forward(X))


@pytest.mark.parametrize(
    "end", [lambda z: z.sigmoid()[:, [0]], lambda z: 1 / (1 + z.exp()), lambda z: z.softmax(1)]
)
def test_a_squashed_critic_is_refused_however_it_is_written(end):
    with pytest.raises(ValueError, match="Remove that last layer"):
        Wasserstein().critic_loss(Critic(end), REAL, FAKE)


@pytest.mark.parametrize("end", [torch.tanh, torch.relu, lambda z: z / 1000])
def test_a_critic_whose_scores_are_only_small_is_taken(end):
    critic = Critic(end)
    expected = (critic(FAKE) - critic(REAL)).mean()
    torch.testing.assert_close(Wasserstein(0).critic_loss(critic, REAL, FAKE), expected)


def test_only_a_recurrent_critics_penalty_goes_without_cudnn():
    class Recurrent(nn.GRU):
        def forward(self, X):
            return super().forward(X[:, :, None])[0][:, -1]

    enabled = []
    for critic in (Recurrent(1, 1, batch_first=True), nn.Linear(2, 1)):
        critic.register_forward_hook(lambda *_: enabled.append(torch.backends.cudnn.enabled))
        Wasserstein().gradient_penalty(critic, REAL, FAKE).backward()
    assert enabled == [False, True] and torch.backends.cudnn.enabled


@pytest.mark.parametrize("distance", [JensenShannon, Wasserstein])
def test_a_function_is_checked_as_a_module_is_and_its_layers_stay(distance):
    torch.manual_seed(0)
    real, fake = torch.randn(2, 16, 2)
    layers = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    for squashed in (lambda x: layers(x).sigmoid(), lambda x: x.sum(1).sigmoid()):
        with pytest.raises(ValueError, match="Remove that last layer"):
            distance().critic_loss(squashed, real, fake)
    once, twin = distance(), copy.deepcopy(layers)
    for _ in range(2):
        torch.manual_seed(0)
        loss = once.critic_loss(lambda x: layers(x), real, fake)
        torch.manual_seed(0)
        assert loss == distance().critic_loss(twin, real, fake)
    torch.testing.assert_close(layers.state_dict(), twin.state_dict())
