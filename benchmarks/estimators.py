"""A task as each library's estimator, all starting from the same weights."""

import numpy as np
import skorch
from sklearn.neural_network import MLPClassifier
from torch import nn

import netwrap


def _shared_parameters(task, seed):
    return {
        "module": task.module(seed),
        "criterion": task.criterion,
        "optimizer": task.optimizer,
        "lr": task.lr,
        "max_epochs": task.epochs,
        "batch_size": task.batch_size,
        "device": "cpu",
        "verbose": 0,
    }


def netwrap_net(task, seed, **parameters):
    return netwrap.NeuralNetClassifier(
        **_shared_parameters(task, seed), shuffle=task.shuffle, random_state=seed, **parameters
    )


def skorch_net(task, seed):
    # Its default validation split would be work that the others do not do.
    return skorch.NeuralNetClassifier(
        **_shared_parameters(task, seed), iterator_train__shuffle=task.shuffle, train_split=None
    )


def sklearn_mlp(task, seed):
    """Only for tasks whose module is linear layers and ReLUs, trained by Adam."""
    layers = [layer for layer in task.module(seed).children() if isinstance(layer, nn.Linear)]
    model = MLPClassifier(
        [layer.out_features for layer in layers[:-1]],
        alpha=0,
        batch_size=task.batch_size,
        learning_rate_init=task.lr,
        max_iter=task.epochs,
        n_iter_no_change=task.epochs,
        shuffle=task.shuffle,
        random_state=seed,
    )
    # It takes no initial weights, but a warm start continues from whatever it holds.
    first = slice(task.batch_size)
    model.partial_fit(task.X[first], task.y[first], classes=np.unique(task.y))
    model.coefs_ = [layer.weight.detach().numpy().T.copy() for layer in layers]
    model.intercepts_ = [layer.bias.detach().numpy().copy() for layer in layers]
    return model.set_params(warm_start=True)


def fitting(build, **parameters):
    """The contender that times ``fit`` on the estimator from ``build``."""

    def contender(task, seed, watch):
        estimator = build(task, seed, **parameters)
        with watch:
            estimator.fit(task.X, task.y)
        return estimator.score(task.X_test, task.y_test)

    return contender
