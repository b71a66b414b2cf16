"""A tagger and a segmenter against the loops that people write for them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from benchmarks.harness import Target, Workload
from netwrap import NeuralNetClassifier, pad_sequences


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(500, 32, padding_idx=0)
        self.lstm = nn.LSTM(32, 64, batch_first=True, bidirectional=True)
        self.head = nn.Linear(128, 9)

    def forward(self, tokens):
        return self.head(self.lstm(self.embedding(tokens))[0])


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.middle, self.up = self.block(3, 16), self.block(16, 32), self.block(48, 16)
        self.head = nn.Conv2d(16, 4, 1)

    @staticmethod
    def block(*channels):
        conv = nn.Conv2d(*channels, 3, padding=1, bias=False)
        return nn.Sequential(conv, nn.BatchNorm2d(channels[1]), nn.ReLU())

    def forward(self, images):
        skip = self.down(images)
        coarse = F.interpolate(self.middle(F.max_pool2d(skip, 2)), scale_factor=2)
        return self.head(self.up(torch.cat([skip, coarse], 1)))


@dataclass(frozen=True)
class Job:
    architecture: type
    X: Any
    y: Any
    ignored: int
    batch_size: int
    epochs: int = 2

    @property
    def is_text(self):
        return self.architecture is Tagger

    def module(self, seed):
        torch.manual_seed(seed)
        return self.architecture()

    def loader(self, shuffle):
        def collate(rows):
            tokens, tags = ([torch.tensor(x) for x in field] for field in zip(*rows, strict=True))
            return pad_sequence(tokens, True), pad_sequence(tags, True, self.ignored)

        rows = list(zip(self.X, self.y, strict=True))
        return DataLoader(
            rows, self.batch_size, shuffle, collate_fn=collate if self.is_text else None
        )

    def logits(self, module, X):
        return module(X).transpose(1, 2) if self.is_text else module(X)

    @torch.no_grad()
    def accuracy(self, module):
        pairs = ((self.logits(module.eval(), X).argmax(1), y) for X, y in self.loader(False))
        return torch.cat([(a == y)[y != self.ignored] for a, y in pairs]).float().mean()


def tagging():
    """A token's tag depends on it and on its neighbour."""
    rng = np.random.default_rng(0)
    X = [rng.integers(1, 500, rng.integers(5, 40)) for _ in range(2000)]
    y = [row % 3 + 3 * (np.r_[0, row[:-1]] % 3) for row in X]
    return Job(Tagger, [row.tolist() for row in X], [row.tolist() for row in y], -100, 32, 3)


def segmentation():
    """Noisy patches of four colours, a tenth of them unlabelled."""
    rng = np.random.default_rng(0)
    y = rng.integers(4, size=(256, 6, 6)).repeat(8, 1).repeat(8, 2)
    X = np.eye(4, 3)[y].transpose(0, 3, 1, 2) + 0.3 * rng.normal(size=(256, 3, 48, 48))
    y = np.where(rng.random(y.shape) < 0.1, 255, y).astype(np.uint8)
    return Job(UNet, np.ascontiguousarray(X, "f"), y, 255, 16, 3)


def plain_loop(job, seed, watch):
    module = job.module(seed)
    with watch:
        loader, optimizer = job.loader(True), torch.optim.Adam(module.parameters(), 0.01)
        for _ in range(job.epochs):
            total = 0.0
            for X, y in loader:
                optimizer.zero_grad()
                loss = F.cross_entropy(job.logits(module, X), y.long(), ignore_index=job.ignored)
                loss.backward()
                optimizer.step()
                total += loss.item()
    return job.accuracy(module)


def netwrap_fit(job, seed, watch):
    own = {"loader__collate_fn": pad_sequences} if job.is_text else {"ignore_label": job.ignored}
    sizes = {"max_epochs": job.epochs, "batch_size": job.batch_size}
    net = NeuralNetClassifier(
        job.module(seed), lr=0.01, random_state=seed, device="cpu", **own, **sizes
    )
    with watch:
        net.fit(job.X, job.y)
    return job.accuracy(net.module_)


def workloads():
    for title, job in (
        ("Tagging: 2,000 sentences of 5 to 39 tokens, BiLSTM 64, batch 32, 3 epochs", tagging()),
        ("Segmenting: 256 images of 3 × 48 × 48, a U-Net, batch 16, 3 epochs", segmentation()),
    ):
        yield Workload(
            title,
            job,
            {"plain loop": plain_loop, "netwrap": netwrap_fit},
            [Target("netwrap", "plain loop", 1)],
            warm_up_task=replace(job, X=job.X[:64], y=job.y[:64], epochs=1),
            repeats=3,
        )
