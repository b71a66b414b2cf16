"""Other methods of the module, and outputs of unequal lengths."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Dataset
from transformers import T5Config, T5ForConditionalGeneration

from netwrap import NeuralNet, NeuralNetRegressor, NeuralNetTransformer, pad_sequences

RNG = np.random.default_rng(0)
X = RNG.normal(size=(50, 6)).astype("f4")


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(6, 2), nn.Dropout(0.5))
        self.decoder = nn.Linear(2, 6)

    def forward(self, x, factor=1):
        return factor * self.decode(self.encoder(x))

    def decode(self, z):
        return self.decoder(z)

    def positives(self, x, limit):
        return [row[row > limit] for row in x]

    def pair(self, x):
        return [x, -x]

    def padded(self, x):
        return x[:, : len(x)]


def test_a_method_or_a_submodule_runs_in_batches_and_in_eval_mode():
    net = NeuralNet(Autoencoder, max_epochs=1, predict_batch_size=4).fit(X, X)
    net.module_.train()
    codes = net.forward(X, method="encoder")
    assert codes.shape == (50, 2) and not codes.requires_grad and net.module_.training
    torch.testing.assert_close(net.forward(codes, method="decode"), net.forward(X))
    torch.testing.assert_close(net.forward(X, factor=2), 2 * net.forward(X))
    assert [len(x) for x in net.forward_iter(X[:9], method="encoder")] == [4, 4, 1]
    assert not net.forward(X, method="encoder", dropout=True).equal(codes)
    with pytest.raises(ValueError, match="no method 'decod'. Did you mean 'decode'"):
        net.forward(X, method="decod")


def test_unequal_lengths_come_back_by_row():
    net = NeuralNet(Autoencoder, max_epochs=1, predict_batch_size=4).fit(X, X)
    rows = net.forward(X, method="positives", limit=torch.tensor(0.5))
    assert [row.tolist() for row in rows] == [row[row > 0.5].tolist() for row in X]
    assert [len(row) for row in net.forward(X[:6], method="padded")] == [4] * 4 + [2] * 2
    pair = net.set_params(predict_batch_size=2).forward(X[:6], method="pair")
    np.testing.assert_array_equal(pair, [X[:6], -X[:6]])


def test_a_transformer_generates_as_by_itself():
    config = T5Config(vocab_size=12, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    config.decoder_start_token_id = 0
    ids = RNG.integers(2, 12, (10, 5))
    net = NeuralNet(T5ForConditionalGeneration(config), criterion="module", max_epochs=1)
    net.set_params(batch_size=4, device="cpu").fit({"input_ids": ids}, ids)
    options = {"max_new_tokens": 4, "min_new_tokens": 4}
    generated = net.forward({"input_ids": ids}, method="generate", **options)
    assert generated.equal(net.module_.generate(torch.tensor(ids), **options))


QUERIES = [
    torch.randn(n, 4, generator=torch.Generator().manual_seed(n)) for n in [3, 7, 2, 5, 1] * 4
]
TARGETS = [query[:, 0] for query in QUERIES]


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)

    def forward(self, x):
        if isinstance(x, list):
            return [self.layer(row)[:, 0] for row in x]
        return self.layer(x)[..., 0]


class Pairs(Dataset):
    def __len__(self):
        return len(QUERIES)

    def __getitem__(self, row):
        return QUERIES[row], TARGETS[row]


def by_row(output, y):
    return sum(
        (row[: len(wanted)] - wanted).square().sum() for row, wanted in zip(output, y, strict=True)
    )


def joined(items):
    return torch.cat([x for x, _ in items]), torch.cat([y for _, y in items])


@pytest.mark.parametrize(
    ("net", "data"),
    [
        (NeuralNet(Scorer, criterion=by_row, loader__collate_fn=pad_sequences), (QUERIES, TARGETS)),
        (NeuralNet(Scorer, criterion=by_row, loader__collate_fn=lambda x: [x]), (QUERIES, TARGETS)),
        (NeuralNet(Scorer, loader__collate_fn=joined), (Pairs(),)),
        (NeuralNetRegressor(Scorer, loader__collate_fn=joined), (Pairs(),)),
    ],
)
@pytest.mark.parametrize("predict_batch_size", [None, 3, 1])
def test_ragged_rows_predict(net, data, predict_batch_size, path):
    net.set_params(max_epochs=1, predict_batch_size=predict_batch_size).fit(*data).save(path)
    predicted = net.load(path).predict(data[0])
    module = copy.deepcopy(net.module_).cpu()
    for row, query in zip(predicted, QUERIES, strict=True):
        np.testing.assert_allclose(row, module(query).detach(), atol=1e-5)


class Siamese(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(3, 2)
        self.relu = nn.ReLU()

    def forward(self, a, b):
        return (self.relu(self.encoder(a)) - self.relu(self.encoder(b))).square().sum(1)


def test_a_shared_encoder_transforms_both_inputs():
    pairs = (X[:, :3], X[:, 3:])
    transformer = NeuralNetTransformer(NeuralNet(Siamese, max_epochs=1), "encoder")
    both = transformer.fit_transform(pairs, X[:, 0] ** 2)
    each = [transformer.estimator_.forward(x, method="encoder") for x in pairs]
    np.testing.assert_allclose(both, np.hstack(each), atol=1e-6)
    with pytest.raises(ValueError, match="'relu' is called 2 times"):
        transformer.set_params(layer="relu").fit(pairs, X[:, 0] ** 2)
