"""The first example of each research guide, against the plain loop for the same model."""

import re
import types
from pathlib import Path

import gpytorch
import numpy as np
import torch
from sklearn.base import clone
from sklearn.metrics import accuracy_score, ndcg_score
from torch.nn import functional as F
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.harness import Target, Workload

GUIDES = Path(__file__).parents[1] / "docs" / "guides"


def first_example(name):
    """Run a guide's first block, and return its variables."""
    block = re.search(r"```python\n(.*?)```", (GUIDES / f"{name}.md").read_text(), re.DOTALL)[1]
    variables = {"__name__": name}
    exec(block, variables)
    return types.SimpleNamespace(**variables)


def fit_net(guide, seed, watch, **arguments):
    net = clone(guide.net).set_params(random_state=seed, device="cpu")
    with watch:
        return net.fit(guide.X, guide.y, **arguments)


def loader_of(*arrays, batch_size=128):
    tensors = map(torch.as_tensor, arrays)
    return DataLoader(TensorDataset(*tensors), batch_size, shuffle=True)


def train(optimizer, loader, loss_of, n_epochs):
    for _ in range(n_epochs):
        for batch in loader:
            optimizer.zero_grad()
            loss = loss_of(*batch)
            loss.backward()
            optimizer.step()
            loss.item()


# Learning to rank


def ndcg(guide, scores):
    return ndcg_score(guide.y.reshape(-1, 8), scores.reshape(-1, 8))


def plain_ranking(guide, seed, watch):
    torch.manual_seed(seed)
    with watch:
        module = guide.Ranker(6)
        by_query = (x.reshape(400, 8, *x.shape[1:]) for x in (guide.X, guide.y, guide.queries))

        def loss_of(X, y, groups):
            return guide.pairwise_loss(module(X.flatten(0, 1)), y.flatten(), groups.flatten())

        optimizer = torch.optim.Adam(module.parameters(), guide.net.lr)
        train(optimizer, loader_of(*by_query, batch_size=16), loss_of, guide.net.max_epochs)
    return ndcg(guide, module(torch.tensor(guide.X)).detach().numpy())


def netwrap_ranking(guide, seed, watch):
    return ndcg(guide, fit_net(guide, seed, watch, groups=guide.queries).predict(guide.X))


# A Gaussian process, by GPyTorch's own loss


def coverage(guide, mean, std):
    return np.mean(abs(guide.y_test - mean) < 1.645 * std)


def plain_process(guide, seed, watch):
    torch.manual_seed(seed)
    with watch:
        module = guide.GPRegression()
        process = module.process
        mll = gpytorch.mlls.PredictiveLogLikelihood(module.likelihood, process, len(guide.X))
        optimizer = torch.optim.Adam(module.parameters(), guide.net.lr)
        loader = loader_of(guide.X, guide.y)
        train(optimizer, loader, lambda X, y: -mll(process(X), y), guide.net.max_epochs)
    with torch.no_grad():
        normal, _ = module.eval()(torch.tensor(guide.X_test))
    return coverage(guide, normal.mean.numpy(), normal.stddev.numpy())


def netwrap_process(guide, seed, watch):
    return coverage(guide, *fit_net(guide, seed, watch).predict(guide.X_test, return_std=True))


# Muon with AdamW


def accuracy(guide, module):
    logits = module.eval()(torch.tensor(guide.X_test, dtype=torch.float32))
    return accuracy_score(guide.y_test, logits.argmax(1))


def plain_muon(guide, seed, watch):
    torch.manual_seed(seed)
    n_epochs = guide.net.max_epochs
    with watch:
        module = guide.Residual()
        matrices = [block[1].weight for block in module.blocks]
        others = [p for p in module.parameters() if not any(p is each for each in matrices)]
        optimizers = [torch.optim.AdamW(others, guide.net.lr), torch.optim.Muon(matrices, 0.02)]
        schedulers = [CosineAnnealingLR(optimizer, n_epochs) for optimizer in optimizers]
        loader = loader_of(guide.X.astype(np.float32), guide.y)
        for _ in range(n_epochs):
            for X, y in loader:
                module.zero_grad()
                loss = F.cross_entropy(module(X), y)
                loss.backward()
                torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
                for optimizer in optimizers:
                    optimizer.step()
                loss.item()
            for scheduler in schedulers:
                scheduler.step()
    return accuracy(guide, module)


def netwrap_classifier(guide, seed, watch):
    return accuracy(guide, fit_net(guide, seed, watch).module_)


# Sequence to sequence


def plain_generation(guide, seed, watch):
    torch.manual_seed(seed)
    with watch:
        module = guide.Seq2Seq()
        optimizer = torch.optim.Adam(module.parameters(), guide.net.lr)
        train(optimizer, loader_of(guide.X, guide.y), module, guide.net.max_epochs)
    generated = module.eval().generate(torch.tensor(guide.X_test), 5)
    return np.mean((generated.numpy() == guide.y_test).all(1))


def netwrap_generation(guide, seed, watch):
    return guide.exact_match(fit_net(guide, seed, watch), guide.X_test, guide.y_test)


# A net under `LayerStats`, against a loop that records nothing


def plain_digits(guide, seed, watch):
    torch.manual_seed(seed)
    with watch:
        module = guide.stack(torch.nn.ReLU, 3)
        optimizer = torch.optim.Adam(module.parameters(), guide.net.lr)
        loader = loader_of(guide.X.astype(np.float32), guide.y)
        train(optimizer, loader, lambda X, y: F.cross_entropy(module(X), y), 20)
    return accuracy(guide, module)


def workloads():
    def workload(title, guide, plain, ours, metric):
        contenders = {"plain loop": plain, "netwrap": ours}
        targets = [Target("netwrap", "plain loop", 1)]
        return Workload(title, guide, contenders, targets, metric=metric, tolerance=0.02)

    ranking, process, muon, generation, digits = map(
        first_example, ("ranking", "distributions", "optimizers", "generation", "debugging")
    )
    yield workload("Learning to rank", ranking, plain_ranking, netwrap_ranking, "NDCG")
    yield workload("A Gaussian process", process, plain_process, netwrap_process, "coverage")
    yield workload("Muon with AdamW", muon, plain_muon, netwrap_classifier, "accuracy")
    yield workload(
        "Sequence to sequence", generation, plain_generation, netwrap_generation, "exact matches"
    )
    digits.net.set_params(lr=0.003)  # the guide's own rate fails, by chance more or less
    yield workload("With `LayerStats`", digits, plain_digits, netwrap_classifier, "accuracy")
