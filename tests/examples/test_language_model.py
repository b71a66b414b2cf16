"""A word-level language model: a stream cut into columns, with state carried between batches."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from netwrap import NeuralNet

N_WORDS, COLUMNS, STEPS = 12, 4, 5


class WordModel(nn.Module):
    def __init__(self, n_words=N_WORDS, width=16):
        super().__init__()
        self.embed = nn.Embedding(n_words, width)
        self.rnn = nn.LSTM(width, width, batch_first=True)
        self.out = nn.Linear(width, n_words)
        self.out.weight = self.embed.weight

    def forward(self, words, state=None):
        hidden, state = self.rnn(self.embed(words), state)
        return self.out(hidden), state


class LanguageModel(NeuralNet):
    """The subclass that docs/guides/custom-steps.md shows."""

    def train_epoch(self, batches):
        self._train_state = None
        return super().train_epoch(batches)

    def valid_epoch(self, batches):
        self._valid_state = None
        return super().valid_epoch(batches)

    def train_step(self, batch):
        output = super().train_step(dataclasses.replace(batch, X=(batch.X, self._train_state)))
        self._train_state = output["y_pred"][1]
        return output

    def valid_step(self, batch):
        output = super().valid_step(dataclasses.replace(batch, X=(batch.X, self._valid_state)))
        self._valid_state = output["y_pred"][1]
        return output


def windows(words):
    """Batches of (words, next words); the last one is shorter."""
    columns = torch.as_tensor(words[: len(words) // COLUMNS * COLUMNS]).view(COLUMNS, -1)
    return list(zip(columns[:, :-1].split(STEPS, 1), columns[:, 1:].split(STEPS, 1), strict=True))


def loader(words):
    return DataLoader(windows(words), batch_size=None)


def plain_pass(module, words, optimizer=None):
    state, total, count = None, 0.0, 0
    for x, y in windows(words):
        logits, state = module(x, state)
        state = tuple(part.detach() for part in state)
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), y.flatten())
        total, count = total + loss.item() * y.numel(), count + y.numel()
        if optimizer:
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(module.parameters(), 0.5)
            optimizer.step()
    return total / count


@pytest.fixture
def text():
    words = np.random.default_rng(0).integers(N_WORDS, size=330)
    return words[:235], words[235:]


@pytest.mark.parametrize("validate_every_steps", [None, 5])
def test_it_trains_as_a_plain_loop_does(text, validate_every_steps):
    train, valid = text
    module = WordModel()
    options = {"optimizer": torch.optim.SGD, "lr": 1.0, "clip_grad_norm": 0.5, "device": "cpu"}
    net = LanguageModel(module, max_epochs=3, validate_every_steps=validate_every_steps, **options)
    net.fit(loader(train), X_val=loader(valid))

    optimizer = torch.optim.SGD(module.parameters(), lr=1.0)
    for row in net.history_:
        assert row["train_loss"] == pytest.approx(plain_pass(module, train, optimizer), abs=1e-5)
        assert row["valid_loss"] == pytest.approx(plain_pass(module, valid), abs=1e-5)
    torch.testing.assert_close(net.module_.state_dict(), module.state_dict())
    assert net.module_.out.weight is net.module_.embed.weight
    assert net.score(loader(valid)) == pytest.approx(-plain_pass(module, valid), abs=1e-5)


def test_carried_state_remembers_past_the_edge_of_a_batch():
    # Each phrase is a coin toss, a zero, and the toss again in other words.
    tosses = np.random.default_rng(0).integers(1, 3, 600)
    data = loader(np.ravel([[toss, 0, toss + 2] for toss in tosses]))
    options = {"max_epochs": 3, "lr": 0.02, "random_state": 0, "device": "cpu"}
    carried, forgetful = (
        kind(WordModel, **options).fit(data) for kind in (LanguageModel, NeuralNet)
    )
    best = np.log(2) / 3
    assert -carried.score(data) < 1.1 * best
    assert -forgetful.score(data) > 1.15 * best  # at best 1.2: a window may start mid-phrase


def test_a_saved_model_goes_on_as_an_unbroken_one(text, tmp_path):
    def build(epochs):
        return LanguageModel(
            WordModel, max_epochs=epochs, warm_start=True, random_state=0, device="cpu"
        )

    data = loader(text[0])
    build(2).fit(data).save(tmp_path / "model.pt")
    split = build(2).load(tmp_path / "model.pt").fit(data)
    expected = build(4).fit(data).module_.state_dict()
    torch.testing.assert_close(split.module_.state_dict(), expected, rtol=0, atol=0)


def test_targets_of_shape_batch_by_time_need_no_subclass(text):
    X = text[0][:230].reshape(-1, STEPS)
    y = np.where(X == 3, -100, (X + 1) % N_WORDS)  # as padding is marked
    module = nn.Sequential(nn.Embedding(N_WORDS, 16), nn.Linear(16, N_WORDS))
    net = NeuralNet(module, lr=0.03, max_epochs=6, batch_size=16, random_state=0).fit(X, y)
    logits = net.forward(X)
    np.testing.assert_array_equal(logits.argmax(2).numpy()[y >= 0], y[y >= 0])
    expected = nn.functional.cross_entropy(logits.flatten(0, 1), torch.tensor(y).flatten())
    assert -net.score(X, y) == pytest.approx(expected.item(), abs=1e-6)
