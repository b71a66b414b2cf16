import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from sklearn.base import clone
from sklearn.datasets import load_digits, load_iris
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from netwrap import NeuralNetGAN, Rows
from netwrap.callbacks import Callback, Checkpoint
from netwrap.distances import JensenShannon, Wasserstein
from tests.support import stack, weights

IRIS = load_iris().data.astype(np.float32)
ANGLES = np.arange(8) * np.pi / 4
CENTRES = np.column_stack([np.cos(ANGLES), np.sin(ANGLES)])
SLOW = pytest.mark.slow


def gan(**params):
    small = {f"{name}__hidden": 16 for name in ("module", "critic") if name not in params}
    return NeuralNetGAN(**{"max_epochs": 2, "random_state": 0} | small | params)


def both(fitted):
    return np.concatenate([weights(fitted.module_), weights(fitted.critic_)])


def mode_shares(**params):
    """Train on a ring of Gaussians; return the share of samples within 3 sigma of each."""
    rng = np.random.default_rng(0)
    ring = rng.normal(CENTRES[rng.integers(8, size=2048)], 0.05)
    samples = NeuralNetGAN(**params).fit(ring).sample(2000, random_state=0)
    return (np.linalg.norm(samples[:, None] - CENTRES, axis=2) < 0.15).mean(0)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=SLOW) for seed in range(1, 5))])
def test_the_defaults_cover_all_modes_of_a_ring(seed):
    shares = mode_shares(random_state=seed)
    assert shares.min() > 0.04 and shares.sum() > 0.75


@SLOW
def test_wasserstein_covers_all_modes_of_a_ring():
    shares = mode_shares(distance=Wasserstein(0.1), critic_steps=5, random_state=0)
    assert shares.min() > 0.04 and shares.sum() > 0.6


def convolutional_generator(in_features):
    return nn.Sequential(
        nn.Linear(in_features, 16 * 4 * 4),
        nn.ReLU(),
        nn.Unflatten(1, (16, 4, 4)),
        nn.ConvTranspose2d(16, 1, 4, stride=2, padding=1),
        nn.Sigmoid(),
    )


def convolutional_critic():
    convolution = nn.Conv2d(1, 16, 4, stride=2, padding=1)
    head = [nn.Flatten(), nn.Linear(16 * 4 * 4, 64), nn.ReLU(), nn.Linear(64, 1)]
    return nn.Sequential(convolution, nn.ReLU(), *head)


@pytest.mark.parametrize("distance", [None, pytest.param(Wasserstein, marks=SLOW)])
def test_a_convolutional_gan_learns_digits(distance):
    pixels, labels = load_digits(return_X_y=True)
    images = pixels.reshape(-1, 1, 8, 8) / 16
    net = gan(module=convolutional_generator, critic=convolutional_critic, distance=distance)
    net.set_params(max_epochs=40, batch_size=64, lr=0.002)
    untrained = net.initialize(images).score(images)
    samples = net.fit(images).sample(500, random_state=0)
    assert samples.shape == (500, 1, 8, 8)
    assert net.score(images) > untrained / 5
    judge = LogisticRegression(max_iter=300).fit(pixels / 16, labels)
    assert len(set(judge.predict(samples.reshape(500, 64)))) == 10


def test_matches_a_plain_loop():
    class Reseed(Callback):
        def on_batch_begin(self, ctx, batch):
            torch.manual_seed(ctx.step)

    generator, critic = stack(in_features=3, out_features=4), stack(in_features=4, out_features=1)
    net = gan(module=generator, critic=critic, latent_dim=3, batch_size=None, shuffle=False)
    net.set_params(distance=JensenShannon, callbacks=[Reseed()], max_epochs=5).fit(IRIS)
    optimizers = [torch.optim.Adam(m.parameters(), betas=(0.0, 0.99)) for m in (generator, critic)]

    def update(optimizer, loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    for step in range(5):
        torch.manual_seed(step)
        scores = critic(torch.from_numpy(IRIS)), critic(generator(torch.randn(150, 3)).detach())
        update(optimizers[1], -(F.logsigmoid(scores[0]) + F.logsigmoid(-scores[1])).mean())
        update(optimizers[0], -F.logsigmoid(critic(generator(torch.randn(150, 3)))).mean())
    np.testing.assert_allclose(weights(net.module_), weights(generator), atol=1e-5)
    np.testing.assert_allclose(weights(net.critic_), weights(critic), atol=1e-5)


def test_samples_come_in_the_units_of_the_table():
    table = pd.DataFrame(IRIS * [1e-3, 1, 1e4, 1] + [0, 1e6, 0, 0], columns=list("abcd"))
    table["e"] = 1e-4
    net = NeuralNetGAN(max_epochs=300, random_state=0).fit(table)
    samples, spread = net.sample(2000, random_state=0), table.to_numpy().std(0)[:4]
    assert (abs(samples.mean(0) - table.to_numpy().mean(0))[:4] < 0.4 * spread).all()
    np.testing.assert_allclose(samples.std(0)[:4], spread, rtol=0.4)
    np.testing.assert_allclose(samples[:, 4], 1e-4)
    assert np.corrcoef(samples[:, 2], samples[:, 3])[0, 1] > 0.8
    assert list(net.feature_names_in_) == list("abcde")
    with pytest.raises(ValueError, match="same order"):
        net.score(table[list("bacde")])


@pytest.mark.parametrize("distance", [None, Wasserstein])
def test_a_split_run_equals_an_unbroken_one(distance, tmp_path):
    def new(**params):
        return gan(distance=distance, critic_steps=2, valid_split=0.2, batch_size=50, **params)

    whole, half = new(max_epochs=4).fit(IRIS), new(warm_start=True).fit(IRIS)
    half.save(tmp_path / "half.pt")
    checkpoint = Checkpoint(tmp_path / "run", resume=True)
    new(callbacks=[checkpoint]).fit(IRIS)
    loaded = new(warm_start=True).load(tmp_path / "half.pt")
    assert (loaded.sample(5, random_state=0) == half.sample(5, random_state=0)).all()
    resumed = new(max_epochs=4, callbacks=[checkpoint])
    for rest in (pickle.loads(pickle.dumps(half)), half, loaded, resumed):
        assert (both(rest.fit(IRIS)) == both(whole)).all()
        assert rest.history_[:, "valid_distance"] == whole.history_[:, "valid_distance"]
    assert (both(clone(whole).fit(IRIS)) == both(whole)).all()
    assert (both(clone(whole).set_params(random_state=1).fit(IRIS)) != both(whole)).any()


def test_sampling_is_fresh_unless_seeded_and_measuring_draws_nothing():
    net = gan().fit(IRIS)
    assert (net.sample(3) != net.sample(3)).all()
    state = torch.get_rng_state()
    assert (net.sample(3, random_state=1) == net.sample(3, random_state=1)).all()
    assert (net.score(IRIS), net.evaluate(IRIS)) == (net.score(IRIS), net.evaluate(IRIS))
    assert (torch.get_rng_state() == state).all()
    noise = torch.randn(300, 16)
    torch.testing.assert_close(net.forward(noise), net.module_(noise))


class Constant(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = nn.Parameter(torch.tensor([value]))

    def forward(self, noise):
        return self.value.expand(len(noise), 1)


def test_score_is_the_wasserstein_distance_in_one_dimension_whatever_the_critic():
    column, weight = IRIS[:, :1].astype(float), np.arange(150) % 3
    for seed in (0, 1):
        net = gan(module=Constant(5.0), random_state=seed).initialize(column)
        assert net.score(column) == pytest.approx(-abs(column - 5).mean() / column.std())
    assert net.score(column, None, weight) == pytest.approx(net.score(column.repeat(weight, 0)))


def test_sample_weights_choose_what_is_imitated():
    rows = np.random.default_rng(0).normal(np.repeat([[-3], [3]], 128, axis=0), 0.5)
    net = gan(module=stack(in_features=16, out_features=1), max_epochs=150, lr=0.005)
    samples = net.fit(rows, sample_weight=np.repeat([0.01, 1], 128)).sample(500, random_state=0)
    assert (samples > 0).mean() > 0.9


def test_search_scoring_and_pipeline():
    search = GridSearchCV(gan(lr=0.005), {"max_epochs": [1, 60], "critic__hidden": [32]}, cv=2)
    assert search.fit(IRIS[np.arange(150) * 7 % 150]).best_params_["max_epochs"] == 60
    net = gan(scoring=NeuralNetGAN.score).fit(IRIS[::2], X_val=IRIS[1::2])
    assert net.history_[-1, "valid_score"] == net.score(IRIS[1::2])
    labels = load_iris().target
    pipeline = make_pipeline(StandardScaler(), gan()).fit(IRIS, labels)
    assert pipeline.score(IRIS, labels) == pipeline.score(IRIS)


def test_data_as_it_comes():
    settings = {"shuffle": False, "scoring": NeuralNetGAN.score}
    reference = gan(**settings).fit(IRIS)
    dataset = TensorDataset(torch.from_numpy(IRIS), torch.arange(150))
    for X in (IRIS.tolist(), sp.csr_array(IRIS), torch.from_numpy(IRIS), dataset, Rows(dataset)):
        net = gan(**settings).fit(X)
        np.testing.assert_allclose(both(net), both(reference), atol=1e-5)
        expected = reference.history_[-1, "valid_score"]
        assert net.history_[-1, "valid_score"] == pytest.approx(expected, rel=1e-4)
    loader = DataLoader(dataset, 128)
    net = gan().fit(loader)
    assert net.score(loader) == pytest.approx(net.score(IRIS))
    assert gan().partial_fit(IRIS.astype(np.uint8).reshape(150, 2, 2)).sample().shape == (1, 2, 2)


@pytest.mark.parametrize("precision", ["64", "bf16-mixed"])
def test_precisions(precision):
    net = gan(precision=precision, distance=Wasserstein).fit(IRIS)
    assert -2 < net.score(IRIS) < 0


def test_a_named_optimizer_keeps_its_defaults_and_a_criterion_adds_to_the_loss():
    net = gan(optimizer=torch.optim.Adam, criterion=lambda fake, real: fake.new_tensor(7.0))
    last = net.fit(IRIS).history_[-1]
    assert net.optimizer_.defaults["betas"] == (0.9, 0.999)
    assert last["train_loss"] == pytest.approx(7 + last["train_adversarial_loss"])


def test_refusals():
    fitted = gan(warm_start=True).fit(IRIS)
    with pytest.raises(NotFittedError):
        gan().sample(1)
    with pytest.raises(ValueError, match="n_samples must be"):
        fitted.sample(0)
    with pytest.raises(ValueError, match="latent_dim=16"):
        fitted.forward(IRIS)
    with pytest.raises(ValueError, match="latent_dim changed"):
        copy.deepcopy(fitted).set_params(latent_dim=3).fit(IRIS)
    with pytest.raises(TypeError, match="one array of rows"):
        gan().fit({"a": IRIS})
    with pytest.raises(ValueError, match="X contains NaN"):
        gan().fit(IRIS * np.nan)
    with pytest.raises(ValueError, match=r"real rows of shape \(4,\)"):
        gan(module=nn.Linear(16, 1)).fit(IRIS)
