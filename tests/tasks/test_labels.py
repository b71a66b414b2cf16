"""Labels that are ignored, and the columns of `y`."""

import functools
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from sklearn.base import clone
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import netwrap
from netwrap import NeuralNet, NeuralNetClassifier, NeuralNetRegressor
from netwrap.callbacks import Metric
from tests.checks.support import QUIET, refused
from tests.support import classifier, stack, weights
from tests.tasks.test_positions import Items, Segmenter, images, padded, sentences

pytestmark = QUIET


@pytest.mark.parametrize(
    "criterion",
    [
        {"criterion": nn.CrossEntropyLoss(ignore_index=0)},
        {"criterion": functools.partial(F.cross_entropy, ignore_index=0)},
        {"criterion": nn.NLLLoss, "criterion__ignore_index": 0},
        {"criterion__ignore_index": 0},
    ],
)
def test_an_ignore_index_that_is_no_label_ignores_nothing(criterion, blobs):
    X, y = blobs[0], blobs[1] + 1
    net = classifier(stack(), **criterion).fit(X, y)
    np.testing.assert_allclose(
        net.predict_proba(X), classifier(stack()).fit(X, y).predict_proba(X), atol=1e-4
    )


@pytest.mark.parametrize("ignored", [-1, 0, 2, 255])
@pytest.mark.parametrize("params", [{}, {"class_weight": "balanced"}])
def test_rows_of_the_ignored_label_are_neither_trained_nor_scored(ignored, params, blobs, path):
    X, y = blobs[0], 1 + 2 * blobs[1]
    y = np.where(np.arange(300) % 4 == 0, ignored, y)
    kept = y != ignored
    criterion = nn.CrossEntropyLoss(ignore_index=ignored)
    params = {"scoring": "accuracy", "max_epochs": 3, **params}
    net = classifier(criterion=criterion, **params).fit(X, y)
    expected = classifier(**params).fit(X[kept], y[kept])
    assert net.classes_.tolist() == [1, 3, 5] and criterion.ignore_index == ignored
    np.testing.assert_allclose(weights(net.module_), weights(expected.module_), atol=1e-5)
    assert net.history_[:, "valid_accuracy"] == expected.history_[:, "valid_accuracy"]
    net.save(path)
    dataset = TensorDataset(torch.tensor(X), torch.tensor(y))
    for each in (net, netwrap.load(path), pickle.loads(pickle.dumps(net))):
        assert each.score(X, y) == pytest.approx(expected.score(X[kept], y[kept]))
        for data in ((X, y), (dataset,)):
            assert each.evaluate(*data) == pytest.approx(expected.evaluate(X[kept], y[kept]), 1e-4)
    assert clone(net).set_params(max_epochs=8).fit(dataset).score(X, y) > 0.95


def test_a_datasets_ignored_rows_reach_no_metric(blobs):
    X, y = blobs[0], np.where(np.arange(300) % 3 == 0, -1, blobs[1])
    dataset = TensorDataset(torch.tensor(X), torch.tensor(y))
    hits = Metric("hits", lambda y_pred, y: (y_pred.argmax(1) == y).float().mean())
    net = classifier(criterion__ignore_index=-1, callbacks=[hits], classes=[0, 1, 2])
    assert net.fit(dataset, X_val=dataset).history_[-1, "valid_hits"] == pytest.approx(
        net.score(X, y)
    )


def test_it_names_a_label_and_no_position(blobs):
    with pytest.raises(ValueError, match="not its position"):
        classifier(criterion__ignore_index=0).fit(blobs[0], blobs[1].astype(str))


def test_it_serves_as_ignore_label_for_pixels_and_is_no_output_of_a_general_net():
    X, y = images()
    net = classifier(Segmenter, criterion__ignore_index=255, max_epochs=2).fit(X, y)
    expected = classifier(Segmenter, ignore_label=255, max_epochs=2).fit(X, y)
    np.testing.assert_array_equal(weights(net.module_), weights(expected.module_))
    with pytest.raises(ValueError, match="only one of the two"):
        classifier(Segmenter, criterion__ignore_index=255, ignore_label=0).fit(X, y)
    general = NeuralNet(Segmenter, criterion=nn.CrossEntropyLoss(ignore_index=255), max_epochs=1)
    assert general.fit(X, y).predict(X).shape == (24, 3, 6, 6)


class Tagger(nn.Embedding):
    def __init__(self, out_features=3):
        super().__init__(20, out_features)

    def forward(self, input_ids, attention_mask):
        return super().forward(input_ids)


def tagged(fill):
    rows, tags = sentences()
    ids = padded(rows, 0)
    y = padded(tags, -100)
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}, y, y.where(y >= 0, fill)


@pytest.mark.parametrize(
    "fill", [0, torch.randint(3, (60, 8), generator=torch.Generator().manual_seed(0))]
)
@pytest.mark.parametrize("params", [{}, {"class_weight": "balanced"}])
@pytest.mark.parametrize("form", ["arrays", "dataset", "loader"])
def test_labels_under_the_attention_mask_are_ignored(form, params, fill, path):
    X, marked, filled = tagged(fill)

    def data(y):
        if form == "arrays":
            return X, y
        dataset = Items(
            {key: x[row] for key, x in (X | {"labels": y}).items()} for row in range(60)
        )
        return (dataset if form == "dataset" else DataLoader(dataset, 128),)

    net = classifier(Tagger, max_epochs=3, **params).fit(*data(filled))
    expected = classifier(Tagger, max_epochs=3, **params).fit(*data(marked))
    np.testing.assert_allclose(weights(net.module_), weights(expected.module_), atol=1e-5)
    net.save(path)
    for each in (net, clone(net).load(path)):
        assert each.score(*data(filled)) == expected.score(*data(marked))


def test_so_they_are_by_an_ensemble_and_a_search():
    X, marked, filled = tagged(0)
    net = classifier(Tagger, max_epochs=1)
    ensemble = netwrap.NeuralNetEnsemble(net, 2).fit(X, filled)
    assert ensemble.score(X, filled) == ensemble.score(X, marked)
    scores = [
        netwrap.model_selection.cross_val_score(net, X, y, cv=2, scoring="f1_macro")
        for y in (filled, marked)
    ]
    np.testing.assert_allclose(*scores)


def test_a_mask_that_marks_what_to_predict_hides_nothing():
    X, marked, _ = tagged(0)
    X["attention_mask"] = 1 - X["attention_mask"]
    assert classifier(Tagger, lr=0.3).fit(X, marked).score(X, marked) > 0.9


def test_a_general_net_refuses_them():
    X, marked, filled = tagged(0)
    with refused("masked_labels", "attention_mask is 0"):
        NeuralNet(Tagger, max_epochs=1).fit(X, filled)
    NeuralNet(Tagger, max_epochs=1).fit(X, filled.masked_fill(X["attention_mask"] == 0, -100))


@pytest.mark.xdist_group("transformers")
def test_an_encoder_decoders_target_may_be_longer_than_its_source():
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    module = T5ForConditionalGeneration(T5Config(vocab_size=20, **sizes, decoder_start_token_id=0))
    X = tagged(0)[0]
    labels = torch.randint(1, 20, X["input_ids"].shape)
    net = NeuralNet(module, criterion="module", max_epochs=1, device="cpu").fit(X, labels)
    assert -net.score(X, labels) == pytest.approx(net.module_(**X, labels=labels).loss.item(), 1e-4)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("kind", [NeuralNetRegressor, NeuralNetClassifier, NeuralNet])
def test_the_columns_of_y_are_matched_by_name(kind, frame, blobs, path):
    X = blobs[0]
    values = (X[:, :3] > 1).astype(int) if kind is NeuralNetClassifier else X[:, :3]
    y = frame(dict(zip("abc", values.T, strict=True)))
    moved = y[["c", "a", "b"]]
    net = kind(module__hidden=(16,), lr=0.03, max_epochs=4, random_state=0)
    expected = clone(net).fit(X, y, X_val=X, y_val=y).partial_fit(X, y)
    net.fit(X, y, X_val=X, y_val=moved).partial_fit(X, moved).save(path)
    assert net.history_[:4, "valid_loss"] == expected.history_[:4, "valid_loss"]
    for each in (net, netwrap.load(path)):
        # scikit-learn's sums round by the order of the columns, and by their layout.
        scores = [each.score(X, moved), each.score(X, values)]
        assert scores == pytest.approx([expected.score(X, y)] * 2, abs=1e-14)
    assert net.score(X, frame(dict(zip("xyz", values.T, strict=True)))) == net.score(X, y)
    with pytest.raises(ValueError, match="fitted on"):
        net.score(X, frame(dict(zip("bax", values.T, strict=True))))


def test_so_they_are_by_a_table_estimator(blobs):
    X = blobs[0]
    y = pd.DataFrame(X[:, :2], columns=["a", "b"])
    model = netwrap.TabularRegressor(n_members=2, max_epochs=5).fit(X, y)
    assert model.score(X, y[["b", "a"]]) == model.score(X, y) > 0.5
