"""``NeuralNetGAN`` against the plain loop for the same GAN."""

from functools import partial

import numpy as np
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import netwrap
from benchmarks.harness import Target, Workload
from benchmarks.tasks import MLP
from netwrap.distances import JensenShannon, Wasserstein

LATENT_DIM, BATCH_SIZE, EPOCHS, LR = 8, 128, 4, 1e-3


def ring(n_rows):
    rng = np.random.default_rng(0)
    angles = rng.integers(8, size=n_rows) * np.pi / 4
    centres = np.column_stack([np.cos(angles), np.sin(angles)])
    return rng.normal(centres, 0.05).astype(np.float32)


def networks(seed):
    torch.manual_seed(seed)
    return MLP(LATENT_DIM, 64, 2), MLP(2, 64, 1)


def sliced_distance(real, fake):
    angles = np.linspace(0, np.pi, 16, endpoint=False)
    directions = np.stack([np.cos(angles), np.sin(angles)])
    return np.abs(np.sort(real @ directions, 0) - np.sort(fake @ directions, 0)).mean()


def wasserstein_critic_loss(critic, real, fake):
    mixed = torch.lerp(real, fake, torch.rand(len(real), 1)).requires_grad_()
    (gradient,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
    penalty = (gradient.norm(dim=1) - 1).square().mean()
    return critic(fake).mean() - critic(real).mean() + 10 * penalty


def wasserstein_generator_loss(critic, fake):
    return -critic(fake).mean()


def jensen_shannon_critic_loss(critic, real, fake):
    return F.softplus(-critic(real)).mean() + F.softplus(critic(fake)).mean()


def jensen_shannon_generator_loss(critic, fake):
    return F.softplus(-critic(fake)).mean()


def plain_gan(critic_loss, generator_loss, X, seed, watch):
    def update(optimizer, loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    generator, critic = networks(seed)
    with watch:
        loader = DataLoader(TensorDataset(torch.from_numpy(X)), BATCH_SIZE, shuffle=True)
        generator_optimizer = torch.optim.Adam(generator.parameters(), lr=LR)
        critic_optimizer = torch.optim.Adam(critic.parameters(), lr=LR)
        for _ in range(EPOCHS):
            for (real,) in loader:
                fake = generator(torch.randn(len(real), LATENT_DIM))
                update(critic_optimizer, critic_loss(critic, real, fake.detach()))
                update(generator_optimizer, generator_loss(critic, fake))
    return sliced_distance(X, generator(torch.randn(len(X), LATENT_DIM)).detach().numpy())


def netwrap_gan(distance, X, seed, watch):
    generator, critic = networks(seed)
    gan = netwrap.NeuralNetGAN(
        generator,
        critic=critic,
        distance=distance,
        critic_steps=1,
        latent_dim=LATENT_DIM,
        optimizer=torch.optim.Adam,
        lr=LR,
        critic_optimizer=torch.optim.Adam,
        critic_optimizer__lr=LR,
        batch_size=BATCH_SIZE,
        max_epochs=EPOCHS,
        device="cpu",
        random_state=seed,
    )
    with watch:
        gan.fit(X)
    return sliced_distance(X, gan.sample(len(X)))


def workloads():
    losses = {
        Wasserstein: (wasserstein_critic_loss, wasserstein_generator_loss),
        JensenShannon: (jensen_shannon_critic_loss, jensen_shannon_generator_loss),
    }
    X = ring(8000)
    for distance, pair in losses.items():
        yield Workload(
            f"GAN, {distance.__name__}: 8,000 points on a ring, two MLPs 64-64, {EPOCHS} epochs",
            X,
            {"plain loop": partial(plain_gan, *pair), "netwrap": partial(netwrap_gan, distance)},
            [Target("netwrap", "plain loop", 1)],
            warm_up_task=X[:256],
            repeats=3,
            metric="sliced distance",
            check=None,  # Two runs of one GAN with different noise differ by far more than 1%.
        )
