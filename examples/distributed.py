"""Train a small CNN on scikit-learn's digits, data-parallel.

    torchrun --standalone --nproc-per-node=2 --max-restarts=3 examples/distributed.py

If a worker dies, torchrun starts all of them again and they go on from the last checkpoint.
"""

import torch.distributed as dist
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

from netwrap import NeuralNetClassifier
from netwrap.callbacks import Checkpoint, EarlyStopping


def cnn(out_features):
    return nn.Sequential(
        nn.Conv2d(1, 32, 3),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(64 * 4 * 4, out_features),
    )


def main():
    X, y = load_digits(return_X_y=True)
    # Every worker loads all rows, and the seed gives all of them the same split.
    X, X_test, y, y_test = train_test_split(X.reshape(-1, 1, 8, 8) / 16, y, random_state=0)
    net = NeuralNetClassifier(
        cnn,
        lr=3e-3,
        max_epochs=15,
        batch_size=64,  # over all workers together
        scoring="accuracy",
        callbacks=[EarlyStopping(), Checkpoint("checkpoints", resume=True)],
        distributed=True,
        random_state=0,
        verbose=1,
    )
    net.fit(X, y)
    net.save("digits.pt")  # only the main worker writes
    if dist.get_rank() == 0:
        print(f"Test accuracy: {net.score(X_test, y_test):.3f}")


if __name__ == "__main__":
    main()
