"""A net as a step of a Pipeline."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from netwrap import NeuralNet, NeuralNetRegressor, NeuralNetTransformer, TabularMLP, pad_sequences
from netwrap.callbacks import Callback
from tests.support import classifier, loader, weights

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


class Tangled(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.shared, self.unused = nn.Linear(5, 6), nn.Tanh(), nn.Linear(1, 1)
        self.drop, self.rnn, self.head = nn.Dropout(0.5), nn.GRU(1, 2), nn.Linear(2, 3)

    def forward(self, x):
        hidden = self.drop(F.relu(self.first(self.shared(x)), inplace=True))
        return self.head(self.shared(self.rnn(hidden.T[..., None])[1][0])), hidden


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn = nn.Embedding(9, 4), nn.LSTM(4, 2, batch_first=True)
        self.pooled, self.head = nn.Identity(), nn.Linear(2, 2)

    def forward(self, tokens):
        return self.head(self.pooled(self.rnn(self.embed(tokens))[0][:, 0]))


class NoTraining(Callback):
    def on_train_begin(self, ctx):
        raise AssertionError


class Sparse(NeuralNet):
    def compute_loss(self, batch):
        code = self.module_[:2](batch.X)
        return {"loss": F.mse_loss(self.module_[2:](code), batch.X) + code.abs().mean()}


def autoencoder(kind=NeuralNet, **params):
    defaults = {"module__hidden": 3, "max_epochs": 2, "lr": 0.03, "random_state": 0}
    return NeuralNetTransformer(kind(**defaults | params), layer=0, target="X")


def hooks(module):
    return sum(len(x._forward_hooks) + len(x._forward_pre_hooks) for x in module.modules())


def test_the_output_is_the_layers_before_an_activation_changes_it_in_place(blobs):
    X, y = blobs
    transformer = NeuralNetTransformer(classifier(Tangled, max_epochs=1), "first").fit(X, y)
    module = transformer.estimator_.module_
    weight, bias = (each.detach().cpu().numpy() for each in module.first.parameters())
    np.testing.assert_allclose(transformer.transform(X), np.tanh(X) @ weight.T + bias, atol=1e-5)
    assert transformer.transform(X).min() < 0 and hooks(module) == 0
    plain = classifier(Tangled, max_epochs=1).fit(X, y)
    np.testing.assert_array_equal(weights(module), weights(plain.module_))
    restored = pickle.loads(pickle.dumps(transformer))
    np.testing.assert_array_equal(restored.transform(X), transformer.transform(X))


def test_a_fitted_net_is_used_as_it_is(blobs):
    net = classifier(Tangled, max_epochs=1).fit(*blobs)
    logits, hidden = net.forward(blobs[0])
    for layer, expected in ((None, logits), ("drop", hidden)):
        pipeline = make_pipeline(NeuralNetTransformer(FrozenEstimator(net), layer))
        np.testing.assert_array_equal(pipeline.fit(blobs[0][:1]).transform(blobs[0]), expected)
    assert net.n_iter_ == 1 and net.predict_batch_size == "auto"


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ("frist", r"Did you mean 'first'\? Its layers are \['first', 'shared'"),
        ("shared", "called 2 times"),
        ("unused", "called 0 times"),
        ("rnn", r"shape \(6, 3, 2\) for 3 rows"),
    ],
)
def test_a_layer_that_cannot_serve_is_refused_before_training(blobs, layer, message):
    with pytest.raises(ValueError, match=message):
        NeuralNetTransformer(classifier(Tangled, callbacks=[NoTraining()]), layer).fit(*blobs)
    net = classifier(Tangled).initialize(*blobs)
    with pytest.raises(ValueError, match=message):
        NeuralNetTransformer(FrozenEstimator(net), layer).fit(blobs[0])
    assert hooks(net.module_) == 0


@given(st.integers(1, 9), st.integers(1, 4), st.integers(1, 5))
def test_further_axes_are_flattened(n_rows, length, size):
    X = np.random.default_rng(0).integers(9, size=(n_rows, length))
    net = NeuralNet(Reader, predict_batch_size=size, device="cpu").initialize(X)
    expected = net.module_.rnn(net.module_.embed(torch.tensor(X)))[0].flatten(1).detach()
    transformer = NeuralNetTransformer(FrozenEstimator(net), "rnn")
    np.testing.assert_allclose(transformer.fit_transform(X), expected, atol=1e-6)


def test_ragged_rows_need_a_layer_that_pools():
    X, y = [[1, 2], [3], [4, 5], [6, 7, 8]], [0, 1, 0, 1]
    net = classifier(Reader, loader__collate_fn=pad_sequences, max_epochs=1)
    with pytest.raises(ValueError, match="one that pools"):
        NeuralNetTransformer(net, "rnn").fit_transform(X, y)
    assert NeuralNetTransformer(net, "pooled").fit_transform(X, y).shape == (4, 2)


def test_a_taggers_features_are_not_cut_to_its_tokens():
    X, y = [[1, 2], [3], [4, 5]], [[0, 1], [1], [0, 0]]
    net = classifier(nn.Embedding(9, 2), loader__collate_fn=pad_sequences, max_epochs=1)
    assert NeuralNetTransformer(net).fit_transform(X, y).shape == (3, 4)


def test_threads_that_meet_inside_the_module_get_their_own_rows(blobs):
    X, meeting = blobs[0], threading.Barrier(3, timeout=20)
    transformer = NeuralNetTransformer(classifier(), "1").fit(*blobs)
    expected = [transformer.transform(part) for part in (X[:10], X[10:20])]

    def meet(*_):
        meeting.wait()

    for layer in transformer.estimator_.module_:
        layer.register_forward_pre_hook(meet)
    with ThreadPoolExecutor(3) as pool:
        other = pool.submit(transformer.estimator_.predict, X[20:30])
        np.testing.assert_array_equal(
            list(pool.map(transformer.transform, (X[:10], X[10:20]))), expected
        )
    assert len(other.result()) == 10


def test_frames_keep_their_index_and_a_search_reaches_the_module(blobs):
    frame = pd.DataFrame(blobs[0], np.arange(300) + 7, list("abcde"))
    pipeline = make_pipeline(NeuralNetTransformer(classifier(), "1"), LogisticRegression())
    grid = {"neuralnettransformer__estimator__module__hidden": [4]}
    search = GridSearchCV(pipeline.set_output(transform="pandas"), grid, cv=2).fit(frame, blobs[1])
    features = search.best_estimator_[0].transform(frame)
    assert list(features) == [f"neuralnettransformer{i}" for i in range(4)]
    assert features.index.equals(frame.index) and search.best_score_ > 0.9
    assert not hasattr(pipeline[0], "score_samples")


@pytest.mark.parametrize("kind", ["ints", "frame", "sparse", "tensor", "dataset"])
def test_an_autoencoder_learns_its_input_in_any_container(kind):
    counts = np.random.default_rng(0).poisson(2, (40, 5))
    X, y = counts.astype(np.float32), np.arange(40)
    data = {
        "ints": counts,
        "frame": pd.DataFrame(counts, columns=list("abcde")),
        "sparse": sparse.csr_array(counts),
        "tensor": torch.tensor(counts),
        "dataset": TensorDataset(torch.tensor(X), torch.tensor(y)),
    }[kind]
    transformer = autoencoder(module__out_features=5).fit(data, y, X_val=data)
    plain = autoencoder().estimator.fit(X, X)
    net = transformer.estimator_
    np.testing.assert_allclose(weights(net.module_), weights(plain.module_), atol=1e-5)
    errors = np.square(plain.predict(X) - X).mean(1)
    np.testing.assert_allclose(transformer.score_samples(data), -errors, 1e-4)
    assert transformer.score(data) == pytest.approx(-net.history_[-1, "valid_loss"], 1e-4)


@pytest.mark.parametrize(
    "params",
    [
        {"criterion": nn.L1Loss(reduction="sum")},
        {"criterion": F.binary_cross_entropy_with_logits},
        {"criterion": lambda output, y: (output - y).norm(dim=1).mean()},
        {"kind": NeuralNetRegressor},
        {"kind": Sparse},
    ],
)
def test_a_rows_score_is_minus_its_loss_by_itself(params):
    X = np.random.default_rng(0).random((8, 5))
    transformer = autoencoder(**params).fit(X)
    losses = [transformer.estimator_.evaluate(row[None], row[None])["loss"] for row in X]
    np.testing.assert_allclose(-transformer.score_samples(X), losses, 1e-4)


def test_rows_off_the_learned_plane_score_lowest():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 2)) @ rng.normal(size=(2, 8))
    transformer = autoencoder(module__hidden=2, module__activation=nn.Identity, max_epochs=60).fit(
        X[:300]
    )
    shuffled = rng.permuted(X[300:], axis=0)
    scores = transformer.score_samples(np.concatenate([X[300:], shuffled]))
    assert roc_auc_score(np.arange(200) < 100, scores) > 0.95


def test_what_cannot_work_is_refused(blobs):
    with pytest.raises(ValueError, match="target must be"):
        NeuralNetTransformer(classifier(), target="x").fit(*blobs)
    with pytest.raises(TypeError, match="one netwrap net, got Pipeline"):
        NeuralNetTransformer(make_pipeline(classifier())).fit(*blobs)
    with pytest.raises(ValueError, match="Pass the loader's dataset"):
        autoencoder().fit(loader(*blobs, 32))


@pytest.mark.parametrize(
    "transformer",
    [
        autoencoder(precision="64"),
        pytest.param(NeuralNetTransformer(classifier(precision="64"), "1"), marks=pytest.mark.slow),
    ],
)
def test_the_checks_of_scikit_learn(transformer):
    results = estimator_checks.check_estimator(transformer, on_fail=None, on_skip=None)
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}
    assert len(results) > 40
    estimator_checks.check_dataframe_column_names_consistency("it", transformer)
    estimator_checks.check_transformer_get_feature_names_out_pandas("it", transformer)
    estimator_checks.check_get_feature_names_out_error("it", transformer)
    estimator_checks.check_set_output_transform("it", transformer)


def test_an_autoencoder_refuses_a_raw_table():
    """Its inputs would be matched by name, and its targets by position."""
    with pytest.raises(ValueError, match="cannot rebuild a raw table"):
        NeuralNetTransformer(NeuralNet(TabularMLP), target="X").fit(pd.DataFrame(np.eye(3)))
