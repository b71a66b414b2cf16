"""Small networks of each kind, as users write them, with data that they can learn."""

from functools import partial

import numpy as np
import torch
from rtdl_revisiting_models import FTTransformer, ResNet
from sklearn.model_selection import train_test_split
from tabm import TabM
from torch import nn
from torch.nn import functional as F

from benchmarks.tasks import Task, mnist, table_task

CHANNELS = 8
CLASSES = 3


class Transformer(nn.Module):
    def __init__(self, width, length):
        super().__init__()
        self.embed = nn.Linear(CHANNELS, width)
        self.position = nn.Parameter(0.02 * torch.randn(length, width))
        layer = nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0.1, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(width, CLASSES)

    def forward(self, X):
        return self.head(self.encoder(self.embed(X) + self.position).mean(1))


class Recurrent(nn.Module):
    def __init__(self, kind, width):
        super().__init__()
        self.rnn = kind(CHANNELS, width, batch_first=True)
        self.head = nn.Linear(width, CLASSES)

    def forward(self, X):
        states, _ = self.rnn(X)
        return self.head(states[:, -1])


class Conv1dNet(nn.Module):
    def __init__(self, width, length):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv1d(CHANNELS, width, 5, padding=2),
            nn.BatchNorm1d(width),
            nn.ReLU(),
            nn.MaxPool1d(2),
            nn.Dropout(0.1),
            nn.Conv1d(width, 2 * width, 3, padding=1),
            nn.BatchNorm1d(2 * width),
            nn.ReLU(),
            nn.MaxPool1d(2),
            nn.Dropout(0.1),
        )
        self.head = nn.Linear(2 * width * (length // 4), CLASSES)

    def forward(self, X):
        return self.head(self.features(X.transpose(1, 2)).flatten(1))


class Conv2dNet(nn.Module):
    def __init__(self, width, side):
        super().__init__()
        self.first = nn.Conv2d(1, width, 3, padding=1)
        self.second = nn.Conv2d(width, 2 * width, 3, padding=1)
        self.hidden = nn.Linear(2 * width * (side // 4) ** 2, 64)
        self.head = nn.Linear(64, 10)

    def forward(self, X):
        X = F.max_pool2d(F.relu(self.first(X)), 2)
        X = F.max_pool2d(F.relu(self.second(X)), 2)
        X = F.dropout(X.view(len(X), -1), 0.25, self.training)
        return self.head(F.dropout(F.relu(self.hidden(X)), 0.25, self.training))


def wide_mlp(width):
    layers = []
    for n_in in (20, width):
        layers += [nn.Linear(n_in, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.1)]
    return nn.Sequential(*layers, nn.Linear(width, CLASSES))


class FeatureTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {**FTTransformer.get_default_kwargs(n_blocks=2), "d_block": 32, "d_out": CLASSES}
        self.model = FTTransformer(n_cont_features=20, cat_cardinalities=[], **sizes)

    def forward(self, X):
        return self.model(X, None)


def table_resnet():
    sizes = {"n_blocks": 2, "d_block": 64, "d_hidden": None, "d_hidden_multiplier": 2}
    return ResNet(d_in=20, d_out=CLASSES, dropout1=0.15, dropout2=0.0, **sizes)


class MeanTabM(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = TabM.make(n_num_features=20, d_out=CLASSES, d_block=64, n_blocks=2, k=16)

    def forward(self, X):
        return self.model(X).mean(1)


def sequence_task(architecture, length, epochs=8):
    """Noisy waves, whose frequency is the class. 2,000 rows are 32 batches, the last one short."""
    rng = np.random.default_rng(0)
    y = rng.integers(CLASSES, size=4000)
    angles = (0.3 + 0.5 * y[:, None]) * np.arange(length) + rng.uniform(0, 1, (len(y), 1))
    waves = np.sin(angles[:, :, None] + np.arange(CHANNELS))
    X = (waves + 1.5 * rng.normal(size=waves.shape)).astype(np.float32)
    split = train_test_split(X, y, test_size=2000, random_state=0)
    return Task(architecture, *split, epochs=epochs, batch_size=64)


def image_task(width, side, epochs=8):
    """MNIST digits, shrunk to `side` pixels."""
    X, y = mnist()
    images = F.adaptive_avg_pool2d(torch.from_numpy(X).view(-1, 1, 28, 28), side).numpy()
    split = train_test_split(images, y, train_size=2000, random_state=0)
    return Task(partial(Conv2dNet, width, side), *split, epochs=epochs, batch_size=64, lr=3e-3)


def rows_task(architecture, batch_size=64):
    table = table_task(n_rows=2000 * batch_size // 64, n_test=10_000)
    data = (table.X, table.X_test, table.y, table.y_test)
    return Task(architecture, *data, epochs=8, batch_size=batch_size)


# Each kind at its usual size, and then at others.
USUAL = {
    "transformer 32": lambda: sequence_task(partial(Transformer, 32, 12), 12),
    "GRU 32": lambda: sequence_task(partial(Recurrent, nn.GRU, 32), 24),
    "LSTM 32": lambda: sequence_task(partial(Recurrent, nn.LSTM, 32), 24),
    "Conv1d 16-32": lambda: sequence_task(partial(Conv1dNet, 16, 64), 64),
    "Conv2d 16-32": lambda: image_task(16, 12),
    "MLP 256-256": lambda: rows_task(partial(wide_mlp, 256), 256),
}
OTHERS = {
    "transformer 16": lambda: sequence_task(partial(Transformer, 16, 8), 8),
    "transformer 64": lambda: sequence_task(partial(Transformer, 64, 32), 32, epochs=3),
    "GRU 16": lambda: sequence_task(partial(Recurrent, nn.GRU, 16), 12),
    "GRU 64": lambda: sequence_task(partial(Recurrent, nn.GRU, 64), 48),
    "LSTM 16": lambda: sequence_task(partial(Recurrent, nn.LSTM, 16), 12),
    "LSTM 64": lambda: sequence_task(partial(Recurrent, nn.LSTM, 64), 48),
    "Conv1d 32-64": lambda: sequence_task(partial(Conv1dNet, 32, 128), 128, epochs=5),
    "Conv2d 32-64": lambda: image_task(32, 20, epochs=5),
    "MLP 64-64": lambda: rows_task(partial(wide_mlp, 64)),
    "rtdl ResNet": lambda: rows_task(table_resnet),
    "rtdl FT-Transformer": lambda: rows_task(FeatureTransformer),
    "TabM": lambda: rows_task(MeanTabM),
}
