"""Fitted estimators with modules as users write them, each with rows to predict."""

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from sklearn.exceptions import ConvergenceWarning
from torch import nn
from torch.nn import functional as F

from netwrap import (
    NeuralNet,
    NeuralNetClassifier,
    NeuralNetEnsemble,
    NeuralNetRegressor,
    TabularClassifier,
    TabularRegressor,
    pad_sequences,
)
from netwrap._data.rows import select_fields
from netwrap._utils.nested import leaves

RNG = np.random.default_rng(0)
TABLE = RNG.normal(size=(60, 5))
TOKENS = RNG.integers(1, 20, (60, 6))
IMAGES = RNG.normal(size=(60, 1, 8, 8))
LABELS = np.array(["ant", "bee", "cat"])[np.arange(60) % 3]
MASK = (np.arange(6) < RNG.integers(2, 7, (60, 1))).astype(int)
FRAME = pd.DataFrame(
    {
        "age": np.where(np.arange(60) % 7, 40 + 9 * TABLE[:, 0], np.nan),
        "town": RNG.choice(["Rome", "Oslo", "Bern", None], 60),
        "pay": np.exp(TABLE[:, 1]),
        "job": RNG.choice(list("abcdefghijklmnop"), 60),
    }
)


class Custom(nn.Module):
    """A linear layer, and a function of it and the input."""

    def __init__(self, function, out_features):
        super().__init__()
        self.linear, self.function = nn.Linear(5, out_features), function

    def forward(self, x):
        return self.function(self.linear, x)


class Squeezed(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.BatchNorm1d(5), nn.Linear(5, 1)

    def forward(self, x):
        return self.linear(F.dropout(self.norm(x), 0.2, self.training)).squeeze()


class Recurrent(nn.Module):
    def __init__(self, kind=nn.LSTM):
        super().__init__()
        self.embedding, self.out = nn.Embedding(20, 4), nn.Linear(6, 3)
        self.rnn = kind(4, 6, batch_first=True)

    def forward(self, tokens):
        states, last = self.rnn(self.embedding(tokens))
        return self.out(states[:, -1]), states.mean(1)


class Attention(nn.Module):
    def __init__(self, nested=False):
        super().__init__()
        self.embedding, self.out = nn.Embedding(20, 8), nn.Linear(8, 3)
        self.position = nn.Parameter(torch.randn(16, 8))
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1, enable_nested_tensor=nested)

    def forward(self, tokens):
        x = self.embedding(tokens) + self.position[: tokens.size(1)]
        return self.out(self.encoder(x, src_key_padding_mask=tokens == 0).mean(1))


class Convolutional(nn.Module):
    def __init__(self, pooled):
        super().__init__()
        self.conv, self.norm, self.pooled = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), pooled
        self.out = nn.Linear(4 if pooled else 36, 3)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.norm(self.conv(x))), 2)
        return self.out(F.adaptive_avg_pool2d(x, 1).squeeze() if self.pooled else x.view(-1, 36))


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.linear = nn.Embedding(20, 3), nn.Linear(5, 3)

    def forward(self, user, amounts):
        return {"logits": self.embedding(user) + self.linear(amounts), "size": amounts.sum(1)}


class OnTables(nn.Module):
    def __init__(self, in_features, cardinalities, out_features):
        super().__init__()
        self.embeddings = nn.ModuleList(nn.Embedding(n, 2) for n in cardinalities)
        self.linear = nn.Linear(in_features + 2 * len(cardinalities), out_features)

    def forward(self, numbers, categories):
        parts = [each(categories[:, i]) for i, each in enumerate(self.embeddings)]
        return self.linear(torch.cat([numbers, *parts], 1))


class Heads(NamedTuple):
    value: torch.Tensor
    more: dict


class Doubled(NeuralNetRegressor):
    def predict(self, X):
        return 2 * super().predict(X)


def bert():
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
    config = BertConfig(vocab_size=20, num_hidden_layers=1, num_labels=3, **sizes)
    return BertForSequenceClassification(config)


def fitted(kind, X, y, *module, **params):
    net = kind(*module, **{"max_epochs": 2, "lr": 0.02, "random_state": 0} | params)
    return quietly_fitted(net, X, y), X


def quietly_fitted(estimator, X, y):
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return estimator.fit(X, y)


def classifier(*module, X=TABLE, y=LABELS, **params):
    return fitted(NeuralNetClassifier, X, y, *module, **params)


def regressor(*module, X=TABLE, y=TABLE[:, 0], **params):
    return fitted(NeuralNetRegressor, X, y, *module, **params)


def custom(function, make=classifier, **params):
    return make(Custom, module__function=function, **params)


def ensemble(kind, X, y, **params):
    net = kind(max_epochs=2, **params)
    return quietly_fitted(NeuralNetEnsemble(net, 2, folds=True, random_state=0), X, y), X


def tabular(kind, y):
    return quietly_fitted(kind(n_members=2, random_state=0), FRAME, y), FRAME


def rows(X, positions):
    return select_fields(X, np.asarray(positions))


def expected(net, X, method):
    result = getattr(net, method)(X)
    is_labels = method == "predict" and hasattr(net, "classes_") and result.dtype.kind == "U"
    return np.searchsorted(net.classes_, result) if is_labels else result


def methods(net):
    quantiles = getattr(getattr(net, "estimators_", [net])[0], "quantiles", None)
    more = ["predict_proba"] * hasattr(net, "predict_proba")
    return ["predict", *more, *["predict_quantiles"] * bool(quantiles)]


def called(module, inputs):
    if isinstance(inputs, dict):
        return module(**inputs)
    return module(*inputs) if isinstance(inputs, tuple) else module(inputs)


def assert_same(got, wanted):
    """Compare to 1e-4, and more strictly where the values are tiny."""
    for a, b in zip(leaves(got), leaves(wanted), strict=True):
        a, b = (x.detach().numpy() if torch.is_tensor(x) else x for x in (a, b))
        assert a.shape == b.shape
        atol, rtol = 1e-4 * min(1, 10 * float(abs(b).max())), 1e-5 * (b.dtype == np.float32)
        np.testing.assert_allclose(a, b, rtol=rtol, atol=atol)


CASES = {
    "mlp": classifier,
    "one column": lambda: classifier(Squeezed, y=np.where(LABELS == "ant", "yes", "no")),
    "multilabel": lambda: classifier(y=(TABLE[:, :3] > 0).astype(int)),
    "probabilities": lambda: custom(lambda linear, x: linear(x).softmax(1)),
    "len": lambda: custom(lambda linear, x: linear(x.view(len(x), -1))),
    "in place": lambda: custom(lambda linear, x: linear(x.mul_(2))),
    "float64": lambda: classifier(precision="64"),
    "whole numbers": lambda: classifier(X=TOKENS),
    "large mean": lambda: regressor(y=1e9 + TABLE[:, 0]),
    "small scale": lambda: regressor(y=1e-9 * TABLE[:, :2]),
    "constant target": lambda: regressor(y=np.c_[TABLE[:, 0], np.full(60, 7)]),
    "rates": lambda: regressor(y=TOKENS[:, 0], criterion=nn.PoissonNLLLoss),
    "squeezed": lambda: regressor(Squeezed),
    "general": lambda: fitted(NeuralNet, TABLE, TABLE[:, 0], Squeezed),
    "heads": lambda: fitted(
        NeuralNet,
        TABLE,
        TABLE[:, :2],
        Custom,
        module__function=lambda linear, x: Heads(linear(x), {"sign": x > 0, "none": None}),
    ),
    "dict": lambda: classifier(TwoInputs, X={"amounts": TABLE, "user": TOKENS[:, 0]}),
    "tuple": lambda: classifier(TwoInputs, X=(TOKENS[:, 0].astype("uint8"), TABLE)),
    "lstm": lambda: classifier(Recurrent, X=TOKENS),
    "gru": lambda: classifier(Recurrent, X=TOKENS, module__kind=nn.GRU),
    "ids as floats": lambda: classifier(nn.EmbeddingBag(20, 3), X=TOKENS.astype(float)),
    "tokens": lambda: classifier(nn.Embedding(20, 3), X=TOKENS, y=LABELS[TOKENS]),
    "pixels": lambda: classifier(nn.Conv2d(1, 2, 1), X=IMAGES, y=(IMAGES[:, 0] > 0).astype(int)),
    "own loss": lambda: classifier(bert, X={"input_ids": TOKENS}, criterion="module"),
    "TabularClassifier": lambda: tabular(TabularClassifier, LABELS),
    "TabularRegressor": lambda: tabular(TabularRegressor, 1e6 + TABLE[:, 0]),
    "attention": lambda: classifier(
        Attention,
        X=[row[: 2 + i % 5] for i, row in enumerate(TOKENS)],
        loader__collate_fn=pad_sequences,
    ),
    "view": lambda: classifier(Convolutional, X=IMAGES, module__pooled=False),
    "pooled": lambda: classifier(Convolutional, X=IMAGES, module__pooled=True),
    "bert": lambda: classifier(bert, X={"input_ids": TOKENS, "attention_mask": MASK}),
    "quantiles": lambda: regressor(y=500 + TABLE[:, :2], quantiles=[0.1, 0.9]),
    "gaussian": lambda: regressor(y=500 + TABLE[:, 0], criterion=nn.GaussianNLLLoss),
    "denoiser": lambda: regressor(nn.Conv2d(1, 1, 3, padding=1), X=IMAGES, y=IMAGES[:, 0]),
    "table": lambda: classifier(OnTables, X=FRAME),
    "only numbers": lambda: regressor(OnTables, X=FRAME[["age", "pay"]]),
    "only categories": lambda: classifier(OnTables, X=FRAME[["town", "job"]]),
    "table ensemble": lambda: ensemble(NeuralNetClassifier, FRAME, LABELS, module=OnTables),
    "ensemble of quantiles": lambda: ensemble(
        NeuralNetRegressor, TABLE, TABLE[:, 0], quantiles=[0.2, 0.5]
    ),
    "ensemble of multilabel": lambda: ensemble(NeuralNetClassifier, TABLE, TABLE[:, :3] > 0),
    "ensemble": lambda: ensemble(NeuralNetClassifier, TABLE, LABELS),
    "ensemble of regressors": lambda: ensemble(NeuralNetRegressor, TABLE, 1e6 + TABLE[:, :2]),
}
