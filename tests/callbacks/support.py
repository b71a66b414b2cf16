"""Plain loops and metrics that the tests of several callbacks share."""

import torch
from torch import nn

from tests.support import classifier


def plain_loop(module, data, epochs, before_epoch=None, after_step=None, after_epoch=None):
    X, y = map(torch.as_tensor, data)
    optimizer = torch.optim.AdamW(module.parameters(), lr=0.03, fused=True)
    for epoch in range(1, epochs + 1):
        before_epoch and before_epoch(epoch)
        for inputs, targets in zip(X.split(128), y.split(128), strict=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(module(inputs), targets).backward()
            optimizer.step()
            after_step and after_step(epoch)
        after_epoch and after_epoch(epoch)


def in_order(module, *callbacks, **params):
    params = {"max_epochs": 4, "shuffle": False, "optimizer": torch.optim.AdamW} | params
    return classifier(module, callbacks=list(callbacks), **params)


def floats(module):
    return torch.cat([v.flatten() for v in module.state_dict().values() if v.is_floating_point()])


def accuracy(y_pred, y):
    return (y_pred.argmax(1) == y).double().mean()
