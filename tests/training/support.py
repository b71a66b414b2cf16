"""A plain PyTorch loop, as the reference for a fit."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from tests.support import classifier, weights


def plain_loop(module, optimizer, X, y, weight=None, *, epochs=3, clip=None, before_epoch=None):
    X, y, losses = torch.tensor(X), torch.tensor(y), []
    weight = torch.ones(len(X)) if weight is None else torch.tensor(weight).float()
    for epoch in range(epochs):
        if before_epoch:
            before_epoch(module, optimizer, epoch + 1)
        total = 0.0
        for rows, labels, w in zip(X.split(64), y.split(64), weight.split(64), strict=True):
            optimizer.zero_grad()
            loss = (F.cross_entropy(module(rows), labels, reduction="none") * w).sum() / w.sum()
            loss.backward()
            if clip:
                nn.utils.clip_grad_norm_(module.parameters(), clip)
            optimizer.step()
            total += loss.item() * w.sum().item()
        losses.append(total / weight.sum().item())
    return losses


def unshuffled(module, **params):
    return classifier(module, **{"shuffle": False, "batch_size": 64, "max_epochs": 3} | params)


def assert_same(net, module, losses):
    np.testing.assert_allclose(net.history_[:, "train_loss"], losses, atol=1e-5)
    np.testing.assert_allclose(weights(net.module_), weights(module), atol=1e-5)
