"""Small estimators, modules and references that several test files share."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from netwrap import NeuralNetClassifier
from netwrap.callbacks import Callback


def classifier(*module, **params):
    """A classifier that learns the `blobs` in a few milliseconds."""
    defaults = {"max_epochs": 8, "lr": 0.03, "random_state": 0}
    if not module:
        defaults["module__hidden"] = (16,)
    return NeuralNetClassifier(*module, **defaults | params)


def stack(*last, in_features=5, out_features=3, middle=()):
    """A seeded two-layer module, with `middle` layers inside and `last` layers on top."""
    torch.manual_seed(0)
    hidden = [nn.Linear(in_features, 16), *middle, nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(16, out_features), *last)


def weights(module):
    return np.concatenate(
        [v.detach().cpu().double().flatten() for v in module.state_dict().values()]
    )


class Spy(Callback):
    """Keeps every training batch."""

    def __init__(self):
        self.batches = []

    def on_batch_begin(self, ctx, batch):
        self.batches.append(batch)


def seen(net):
    return net.callbacks_["Spy"].batches


class Interrupt(Callback):
    def on_batch_end(self, ctx, batch, output):
        if ctx.epoch == 2:
            raise KeyboardInterrupt


def loader(X, y, size):
    return DataLoader(TensorDataset(torch.tensor(X), torch.tensor(y)), size)


def noisy(**params):
    return classifier(module__dropout=0.3, scoring="accuracy", batch_size=64, **params)
