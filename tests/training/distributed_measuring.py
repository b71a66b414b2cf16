"""Run by torchrun: each worker compares a distributed fit's history with a fit of its own."""

import sys

import numpy as np
import torch
from torchmetrics.classification import MulticlassStatScores
from torchmetrics.wrappers import MinMaxMetric

from netwrap.callbacks import BatchHistory, Metric, TensorBoard
from tests.support import classifier, stack


class Hits(MulticlassStatScores):
    """A count, so a row that is taken twice shows."""

    def compute(self):
        return super().compute()[0]


class RawHits(MinMaxMetric):
    """A metric that holds another."""

    def compute(self):
        return super().compute()["raw"]


def by_position(y_pred, y):
    return (y_pred[:, 0] * y * torch.arange(len(y))).mean()


def fitted(*loggers, **params):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(67, 5)), np.arange(67) % 3  # the last 3 rows are too few to share
    callbacks = [BatchHistory(), *loggers]
    for on in ("train", "valid"):
        hits = RawHits(Hits(3, average="micro"))
        callbacks += [Metric("order", by_position, on), Metric("hits", hits, on)]
    net = classifier(stack(), callbacks=callbacks, batch_size=16, predict_batch_size=16, **params)
    net.set_params(max_epochs=3, optimizer=torch.optim.SGD, lr=0.3)
    return net.fit(X, y, rng.random(67), X_val=X, y_val=y).history_


if __name__ == "__main__":
    together, alone = fitted(TensorBoard(sys.argv[1]), distributed=True, verbose=2), fitted()
    for name in ("train_order", "valid_order", "train_hits", "valid_hits"):
        np.testing.assert_allclose(together[:, name], alone[:, name], rtol=1e-4, err_msg=name)
    np.testing.assert_allclose(together.to_frame("batches"), alone.to_frame("batches"), rtol=1e-4)
    print("agreed")
