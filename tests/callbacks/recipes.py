"""What the tests of Mixup, PseudoLabel and SignalAnnealing share."""

import torch
from torch import nn

from netwrap import NeuralNetClassifier
from netwrap.callbacks import Callback


class Seen(Callback):
    """Keeps each training batch as the loss gets it, by epoch."""

    def __init__(self):
        self.epochs = []

    def on_epoch_begin(self, ctx):
        self.epochs.append([])

    def on_forward_end(self, ctx, batch, y_pred):
        self.epochs[-1].append(batch)


def linear(n_in=5, n_out=3):
    torch.manual_seed(0)
    return nn.Linear(n_in, n_out)


def sgd(module, *callbacks, kind=NeuralNetClassifier, **params):
    defaults = dict(optimizer=torch.optim.SGD, lr=0.3, max_epochs=1, random_state=0, device="cpu")
    return kind(module, callbacks=[*callbacks, Seen()], **defaults | params)


def seen(net, epoch=-1):
    return net.callbacks_["Seen"].epochs[epoch]


def joined(batches, field):
    return torch.cat([getattr(batch, field) for batch in batches]).numpy()


def descend(module, loss, lr=0.3):
    module.zero_grad()
    loss.backward()
    with torch.no_grad():
        for parameter in module.parameters():
            parameter -= lr * parameter.grad


def assert_same(net, module, **tolerance):
    torch.testing.assert_close(net.module_.state_dict(), module.state_dict(), **tolerance)
