"""Small networks for sequences, large enough for each cheaper kernel."""

import numpy as np
import torch
from torch import nn


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(4, 8), nn.Linear(8, 3)
        self.layer = nn.TransformerEncoderLayer(8, 2, 4, batch_first=True)

    def forward(self, X):
        padding = (X[:, :, 0] > 1.5) & (torch.arange(8, device=X.device) > 0)
        return self.head(self.layer(self.embed(X), src_key_padding_mask=padding).mean(1))


class Recurring(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.rnn = kind(4, 8, batch_first=True, **options)
        self.head = nn.Linear(8 * (1 + self.rnn.bidirectional), 3)

    def forward(self, X):
        return self.head(self.rnn(X)[0][:, -1])


class Convolving(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv1d(4, 32, 3, padding=1, bias=False),
            nn.BatchNorm1d(32),
            nn.ReLU(inplace=True),
            nn.MaxPool1d(2),
            nn.Dropout(0.2),
        )
        self.head = nn.Linear(32 * 4, 3)

    def forward(self, X):
        return self.head(self.features(X.mT).view(len(X), -1))


SEQUENCE_MODELS = {
    "transformer": Attending,
    "GRU": lambda: Recurring(nn.GRU),
    "deep GRU": lambda: Recurring(nn.GRU, num_layers=2, dropout=0.2, bidirectional=True),
    "LSTM": lambda: Recurring(nn.LSTM),
    "deep LSTM": lambda: Recurring(nn.LSTM, num_layers=2, dropout=0.2),
    "Conv1d": Convolving,
}


def sequences():
    """300 rows of 8 steps, whose mean tells the class."""
    rng = np.random.default_rng(0)
    y = rng.permutation(np.arange(300) % 3)
    return (np.eye(3, 4)[y, None] + rng.normal(size=(300, 8, 4))).astype(np.float32), y
