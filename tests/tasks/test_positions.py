import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.metrics import accuracy_score, f1_score, jaccard_score, log_loss, make_scorer
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import _safe_indexing as take
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader, Dataset, TensorDataset

from netwrap import NeuralNet, NeuralNetClassifier, pack_sequences, pad_sequences
from netwrap.callbacks import Checkpoint, EarlyStopping
from netwrap.model_selection import GridSearchCV, cross_val_predict, cross_val_score
from tests.support import Interrupt, weights

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
TAGS = np.array(["DET", "NOUN", "VERB"])


class Tagger(nn.Module):
    def __init__(self, out_features=3):
        super().__init__()
        self.embedding, self.rnn = (
            nn.Embedding(20, 8, padding_idx=0),
            nn.GRU(8, 8, batch_first=True),
        )
        self.head = nn.Linear(8, out_features)

    def forward(self, tokens):
        if not torch.is_tensor(tokens):
            tokens = pad_packed_sequence(tokens, batch_first=True)[0]
        return self.head(self.rnn(self.embedding(tokens))[0])


class Segmenter(nn.Module):
    def __init__(self, out_features=3, last=False):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, out_features, 1)
        self.last = last

    def forward(self, images):
        logits = self.second(F.relu(self.first(images)))
        return logits.permute(0, 2, 3, 1) if self.last else logits


class Items(Dataset):
    def __init__(self, items):
        self.items = list(items)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, row):
        return self.items[row]


def sentences(n=60, seed=0):
    rng = np.random.default_rng(seed)
    X = [rng.integers(1, 20, rng.integers(1, 9)).tolist() for _ in range(n)]
    return X, [[token % 3 for token in row] for row in X]


def images(n=24, size=6):
    X = np.random.default_rng(0).normal(size=(n, 3, size, size)).astype("f")
    y = X.argmax(1).astype(np.uint8)
    y[X[:, 0] * X[:, 1] > 0.5] = 255
    return X, y


def net(module, **params):
    defaults = {"max_epochs": 3, "lr": 0.03, "batch_size": 16, "random_state": 0}
    return NeuralNetClassifier(module, **defaults | params)


def tagger(module=Tagger, **params):
    return net(module, **{"loader__collate_fn": pad_sequences} | params)


def padded(rows, value):
    return pad_sequence([torch.tensor(row).long() for row in rows], True, value)


def plain_loop(module, batches, epochs=3, **options):
    module = copy.deepcopy(module)
    optimizer = torch.optim.Adam(module.parameters(), 0.03)
    for X, y in batches * epochs:
        optimizer.zero_grad()
        output = module(X)
        F.cross_entropy(output.mT if output.ndim == 3 else output, y, **options).backward()
        optimizer.step()
    return module


FORMS = {
    "lists": lambda X, y: (X, y),
    "series": lambda X, y: (pd.Series(X), pd.Series(y)),
    "tensors": lambda X, y: ([*map(torch.tensor, X)], [*map(torch.tensor, y)]),
    "pairs": lambda X, y: (Items(zip(X, y, strict=True)),),
    "dicts": lambda X, y: (Items({"tokens": a, "labels": b} for a, b in zip(X, y, strict=True)),),
}


@pytest.mark.cpu
@pytest.mark.parametrize("text", [False, True])
@pytest.mark.parametrize("form", [*FORMS, "loader", "packed"])
def test_a_tagger_trains_as_in_a_plain_loop_and_predicts_ragged(form, text):
    (X, y), module = sentences(49), Tagger()
    batches = [(padded(X[i : i + 16], 0), padded(y[i : i + 16], -100)) for i in range(0, 49, 16)]
    reference = plain_loop(module, batches)
    labels = [TAGS[row].tolist() for row in y] if text and form != "tensors" else y
    data, params = FORMS.get(form, FORMS["dicts"])(X, labels), {"shuffle": False}
    if form == "loader":
        fitted = net(module).fit(*(data := [DataLoader(data[0], 16, collate_fn=pad_sequences)]))
    else:
        params |= {"loader__collate_fn": pack_sequences} if form == "packed" else {}
        fitted = tagger(module, **params).fit(*data)
    np.testing.assert_allclose(weights(fitted.module_), weights(reference), atol=1e-4)
    shares, predicted = fitted.predict_proba(data[0]), fitted.predict(data[0])
    for row, own, tags in zip(X, shares, predicted, strict=True):
        expected = reference(torch.tensor([row]))[0].softmax(1).detach()
        np.testing.assert_allclose(own, expected, atol=1e-3)
        np.testing.assert_array_equal(tags, fitted.classes_[own.argmax(1)])
    flat = np.concatenate(labels), np.concatenate(predicted)
    assert fitted.score(*data) == pytest.approx(accuracy_score(*flat))


@pytest.mark.cpu
@pytest.mark.parametrize("form", ["pairs", "dicts", "lists"])
def test_a_general_net_does_not_train_on_padding_either(form):
    (X, y), module = sentences(32), Tagger()
    params = {"batch_size": None, "max_epochs": 3, "lr": 0.03, "loader__collate_fn": pad_sequences}
    fitted = NeuralNet(module, **params).fit(*FORMS[form](X, y))
    reference = plain_loop(module, [(padded(X, 0), padded(y, -100))])
    np.testing.assert_allclose(weights(fitted.module_), weights(reference), atol=1e-4)


@pytest.mark.cpu
def test_who_ignores_label_0_still_gets_padding_of_0():
    (X, y), module = sentences(32), Tagger()
    params = {"criterion__ignore_index": 0, "loader__collate_fn": pad_sequences}
    fitted = NeuralNet(module, batch_size=None, max_epochs=3, lr=0.03, **params)
    reference = plain_loop(module, [(padded(X, 0), padded(y, 0))], ignore_index=0)
    fitted.fit(*FORMS["dicts"](X, y))
    np.testing.assert_allclose(weights(fitted.module_), weights(reference), atol=1e-4)


@pytest.mark.cpu
@pytest.mark.parametrize("as_dataset", [False, True])
def test_a_segmenter_trains_as_in_a_plain_loop(as_dataset):
    (X, y), module = images(), Segmenter()
    tensors = torch.tensor(X), torch.tensor(y)
    reference = plain_loop(module, [(tensors[0], tensors[1].long())], ignore_index=255)
    data = [TensorDataset(*tensors)] if as_dataset else (X, y)
    fitted = net(module, ignore_label=255, batch_size=None).fit(*data)
    np.testing.assert_allclose(weights(fitted.module_), weights(reference), atol=1e-4)
    assert fitted.classes_.tolist() == [0, 1, 2] and fitted.predict(X).dtype == np.uint8
    expected = reference(tensors[0]).softmax(1).movedim(1, -1).detach()
    np.testing.assert_allclose(fitted.predict_proba(X), expected, atol=1e-3)
    assert fitted.predict(images(2, 9)[0]).shape == (2, 9, 9)


@pytest.mark.parametrize("last", [False, True])
def test_the_class_axis_is_found_where_all_sizes_coincide(last):
    X, y = images(200, size=3)
    fitted = net(Segmenter, module__last=last, ignore_label=255, max_epochs=10).fit(X, y)
    assert fitted.score(X, y) > 0.9


def test_a_module_of_one_size_needs_the_class_axis():
    X, y = images(200, size=3)
    module = nn.Sequential(nn.Flatten(), nn.Linear(27, 27), nn.Unflatten(1, (3, 3, 3)))
    with pytest.raises(ValueError, match="Set class_axis"):
        net(module, ignore_label=255).fit(X, y)
    assert net(module, ignore_label=255, class_axis=1, max_epochs=10).fit(X, y).score(X, y) > 0.9


@pytest.mark.parametrize("as_dataset", [False, True])
def test_scorers_see_the_labels_that_are_not_ignored(as_dataset):
    X, y = images()
    weight, counts = np.arange(24) % 3 + 1.0, y != 255
    scoring = {
        "iou": "jaccard_macro",
        "log": "neg_log_loss",
        "f1": make_scorer(f1_score, average="macro"),
    }
    scoring["own"] = lambda net, X, y, sample_weight: float(net.predict(X).ndim)
    valid = {"X_val": X, "y_val": y, "sample_weight_val": weight}
    if as_dataset:
        valid = {"X_val": TensorDataset(*map(torch.tensor, (X, y, weight)))}
        del scoring["own"]
    fitted = net(Segmenter, ignore_label=255, scoring=scoring)
    row = fitted.fit(X, y, **valid).history_[-1]
    flat = {
        "y_true": y[counts],
        "sample_weight": np.broadcast_to(weight[:, None, None], y.shape)[counts],
    }
    labels = {"y_pred": fitted.predict(X)[counts], "average": "macro"}
    assert row["valid_iou"] == pytest.approx(jaccard_score(**flat, **labels))
    assert row["valid_f1"] == pytest.approx(f1_score(**flat, **labels))
    expected = log_loss(
        y[counts], fitted.predict_proba(X)[counts], sample_weight=flat["sample_weight"]
    )
    assert (-row["valid_log"], row["valid_loss"]) == pytest.approx((expected, expected), 1e-4)
    assert row.get("valid_own", 3) == 3


@given(st.integers(1, 20), st.integers(0, 5), st.sampled_from([None, "balanced", {0: 3.0}]))
def test_the_mean_over_tokens_does_not_depend_on_the_batches(size, seed, class_weight):
    X, y = sentences(20, seed)
    fitted = tagger(lr=0.0, max_epochs=1, batch_size=size, class_weight=class_weight).fit(X, y)
    flat = np.concatenate(y)
    by_class = np.ones(3) if class_weight is None else np.array([3, 1, 1])
    by_class = 1 / np.bincount(flat) if class_weight == "balanced" else by_class
    expected = log_loss(flat, np.concatenate(fitted.predict_proba(X)), sample_weight=by_class[flat])
    found = fitted.history_[-1, "train_loss"], fitted.evaluate(X, y)["loss"]
    assert found == pytest.approx((expected, expected), 1e-4)


def test_accumulated_batches_equal_one_large_batch():
    X, y = sentences(32)
    options = {"optimizer": torch.optim.SGD, "lr": 0.5, "shuffle": False}
    whole = tagger(batch_size=32, **options).fit(X, y)
    parts = tagger(batch_size=4, accumulate_batches=8, **options).fit(X, y)
    np.testing.assert_allclose(weights(parts.module_), weights(whole.module_), atol=1e-5)


def focal(logits, labels):
    losses = F.cross_entropy(logits, labels, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


@pytest.mark.parametrize("criterion", [None, focal, nn.NLLLoss, nn.BCEWithLogitsLoss])
def test_a_batch_of_ignored_labels_is_harmless_and_a_fit_of_them_an_error(criterion):
    X, y = images(48)
    y[:16] = 255
    params = {"ignore_label": 255, "shuffle": False, "criterion": criterion, "max_epochs": 15}
    assert net(Segmenter, **params).fit(X, y).score(X, y) > 0.8
    for classes in (None, [0, 1, 2]):
        with pytest.raises(ValueError, match="ignored"):
            net(Segmenter, **params, classes=classes).fit(X[:16], y[:16])


def test_a_general_net_treats_ignored_labels_alike():
    X, y = images(48)
    y = np.where(y == 255, -100, y.astype(int))
    y[:16] = -100
    general = NeuralNet(Segmenter(), shuffle=False, batch_size=16, max_epochs=2)
    assert np.isfinite(general.fit(X, y).history_[-1, "train_loss"])
    with pytest.raises(ValueError, match="ignored"):
        general.fit(X[:16], y[:16])


@pytest.mark.parametrize("n_outputs", [None, 1])
def test_binary_labels_per_token_are_told_from_multilabel_targets(n_outputs):
    X = np.random.default_rng(0).integers(1, 20, (64, 7))
    fitted = net(Tagger(n_outputs) if n_outputs else Tagger, max_epochs=10).fit(X, X % 2)
    assert fitted.predict_proba(X).shape == (64, 7, 2) and fitted.score(X, X % 2) > 0.95
    pooled = nn.Sequential(nn.Embedding(20, 3), nn.Flatten(), nn.Linear(21, 7))
    assert net(pooled).fit(X, X % 2).predict_proba(X).shape == (64, 7)


def test_a_binary_mask_takes_one_channel():
    X = images(64)[0]
    fitted = net(Segmenter(1), criterion=nn.BCEWithLogitsLoss, max_epochs=15).fit(X, X[:, 0] > 0)
    assert fitted.predict(X).dtype == bool and fitted.score(X, X[:, 0] > 0) > 0.9


def test_files_pickles_and_resumed_fits(path, tmp_path):
    class Stop(Interrupt):
        run_stage = "report"

    def make(folder, *more):
        callbacks = [EarlyStopping("valid_f1_macro"), Checkpoint(tmp_path / folder, resume=True)]
        return tagger(scoring="f1_macro", callbacks=[*callbacks, *more])

    X, y = sentences()
    whole = make("whole").fit(X, y)
    whole.save(path)
    with pytest.raises(KeyboardInterrupt):
        make("broken", Stop()).fit(X, y)
    resumed = make("broken").fit(X, y)
    assert resumed.callbacks_["Checkpoint"].resumed_from_
    for twin in (resumed, tagger().load(path), pickle.loads(pickle.dumps(whole))):
        np.testing.assert_array_equal(weights(twin.module_), weights(whole.module_))
        np.testing.assert_allclose(*(np.vstack(x.predict_proba(X)) for x in (twin, whole)), 1e-5)
    assert len(tagger().load(path).partial_fit(X[:5], y[:5]).history_) == 4


@pytest.mark.parametrize("form", ["ragged", "binary"])
def test_searches_score_and_predict_the_labels_that_count(form):
    X, y = sentences()
    base = tagger(lr=0.1, max_epochs=1)
    if form == "binary":
        X = np.random.default_rng(0).integers(1, 20, (60, 7))
        base, y = make_pipeline(FunctionTransformer(), net(Tagger, max_epochs=1)), X % 2
    scores, predicted = [], []
    for train, test in KFold(3).split(X):
        predicted += [*clone(base).fit(take(X, train), take(y, train)).predict(take(X, test))]
        flat = np.concatenate(take(y, test)), np.concatenate(predicted[-20:])
        scores.append(f1_score(*flat, average="macro"))
    assert cross_val_score(base, X, y, cv=3, scoring="f1_macro") == pytest.approx(scores)
    search = GridSearchCV(base, {}, cv=3, scoring=["f1_macro", "neg_log_loss"], refit="f1_macro")
    assert search.fit(X, y).best_score_ == pytest.approx(np.mean(scores))
    assert 0 < pickle.loads(pickle.dumps(search)).score(X, y) <= 1
    found = cross_val_predict(base, X, y, cv=3)
    assert [row.tolist() for row in found] == [row.tolist() for row in predicted]


@pytest.mark.xdist_group("transformers")
def test_a_dataset_of_hugging_faces_equals_lists():
    import datasets

    X, y = sentences()
    data = datasets.Dataset.from_dict({"tokens": X, "labels": y})
    expected = tagger(scoring="f1_macro").fit(X, y)
    for rows in ([data], [data.with_format("torch")], [data["tokens"], data["labels"]]):
        fitted = tagger(scoring="f1_macro").fit(*rows)
        np.testing.assert_allclose(weights(fitted.module_), weights(expected.module_), atol=1e-6)
        assert list(map(len, fitted.predict(rows[0]))) == list(map(len, X))
    scores = [cross_val_score(tagger(), *rows, cv=2) for rows in ([data], (X, y))]
    np.testing.assert_allclose(*scores)


def dice(logits, y):
    shares, truth = logits.softmax(1), F.one_hot(y, 3).permute(0, 3, 1, 2)
    return 1 - (2 * (shares * truth).sum((2, 3)) / (shares + truth).sum((2, 3))).mean()


def test_a_criterion_for_images_gets_images():
    X, y = images()
    fitted = net(Segmenter, criterion=dice, ignore_label=255, batch_size=None).fit(X, y)
    logits, whole, counts = fitted.forward(X), torch.tensor(X.argmax(1)), torch.tensor(y != 255)
    assert fitted.evaluate(X, whole)["loss"] == pytest.approx(dice(logits, whole).item())
    pixels = logits.movedim(1, 0)[None, :, counts, None], whole[None, counts, None]
    assert fitted.evaluate(X, y)["loss"] == pytest.approx(dice(*pixels).item())


def test_a_criterion_gets_auxiliary_heads():
    class Auxiliary(Segmenter):
        def forward(self, images):
            return {"out": super().forward(images), "aux": super().forward(2 * images)}

    def both(output, y, **options):
        return sum(F.cross_entropy(x, y, **options) for x in output.values())

    X, y = images()
    fitted = net(Auxiliary, criterion=both, ignore_label=255, batch_size=None).fit(X, y)
    expected = both(fitted.forward(X), torch.tensor(y).long(), ignore_index=255)
    assert fitted.evaluate(X, y)["loss"] == pytest.approx(expected.item(), 1e-5)


def test_masks_may_have_a_channel_axis():
    X, y = images()
    flat, deep = (
        net(Segmenter, ignore_label=255, scoring="accuracy").fit(X, x) for x in (y, y[:, None])
    )
    np.testing.assert_array_equal(deep.predict(X), flat.predict(X)[:, None])
    assert deep.history_[:, "valid_accuracy"] == flat.history_[:, "valid_accuracy"]


def test_255_is_not_taken_for_a_class_in_silence():
    X, y = images()
    with pytest.raises(ValueError, match="ignore_label=255.*void_label"):
        net(Segmenter).fit(X, y)
    assert net(Segmenter, classes=[0, 1, 2, 255]).fit(X, y).classes_[-1] == 255
    for levels in ([0, 128, 255], [0, 255, 255], [0, 85, 255]):
        gray = np.array(levels)[X.argmax(1)]
        assert net(Segmenter).fit(X, gray).classes_.tolist() == sorted(set(levels))


def test_labels_that_a_collate_function_pads_with_a_class_are_refused():
    def collate(items, value):
        return [padded(x, v) for x, v in zip(zip(*items, strict=True), (0, value), strict=True)]

    data = FORMS["pairs"](*sentences())[0]
    with pytest.raises(ValueError, match="pads labels with 0"):
        tagger(loader__collate_fn=lambda items: collate(items, 0)).fit(data)
    assert tagger(loader__collate_fn=lambda items: collate(items, -100)).fit(data).score(data) > 0.6


def in_front(rows):
    return pad_sequences([row[::-1] for row in rows]).flip(1)


def test_a_token_that_is_added_in_front_is_refused_unless_the_module_drops_it():
    class Dropping(Tagger):
        def forward(self, tokens):
            return super().forward(tokens)[:, 1:]

    def with_start(rows):
        return pad_sequences([[1, *row] for row in rows])

    X, y = sentences()
    tagger(loader__collate_fn=lambda rows: pad_sequences([[*row, 1] for row in rows])).fit(X, y)
    with pytest.raises(ValueError, match="adds entries.*collate_shift"):
        tagger(loader__collate_fn=with_start).fit(X, y)
    dropping = net(Dropping, loader__collate_fn=with_start, max_epochs=10)
    assert dropping.fit(X, y).score(X, y) > 0.9


@pytest.mark.parametrize("library, name", [("polars", "Series"), ("pyarrow", "array")])
def test_columns_of_lists_are_sequences(library, name):
    column = getattr(pytest.importorskip(library), name)
    X, y = ([np.asarray(row).tolist() for row in rows] for rows in sentences())
    found = tagger().fit(column(X), column(y)).predict_proba(column(X))
    expected = tagger().fit(X, y).predict_proba(X)
    np.testing.assert_array_equal(np.concatenate(found), np.concatenate(expected))


def test_labels_that_do_not_fit_are_refused():
    (X, y), (pixels, masks) = sentences(), images()
    with pytest.raises(ValueError, match=r"\(8, 3, 6, 6\) for labels of shape \(8, 5, 6\)"):
        net(Segmenter, ignore_label=255).fit(pixels, masks[:, :5])
    with pytest.raises(ValueError, match=r"\[0, 1, 2, 255\].* set ignore_label"):
        net(Segmenter()).fit(pixels, masks)
    with pytest.raises(ValueError, match="cannot occur"):
        net(Segmenter, ignore_label="255").fit(pixels, masks)
    with pytest.raises(ValueError, match="takes a label per token or pixel"):
        net(Segmenter, class_axis=1).fit(pixels, masks[:, 0, 0])
    with pytest.raises(ValueError, match=f"Row 59 of X has {len(X[59])} entries"):
        tagger().fit(X, [*y[:-1], [*y[-1], 0]])
    with pytest.raises(ValueError, match="Row 0 of X"):
        tagger().fit(X, y).score(X[:2], [[*y[0], 0] * 3, y[1]])
    with pytest.raises(ValueError, match="pads in front"):
        tagger(loader__collate_fn=in_front).fit(X, y)
    with pytest.raises(ValueError, match="pad y alike"):
        net(Tagger).fit(padded(X, 0), y)
    assert (
        net(Tagger, max_epochs=10)
        .fit(padded(X, 0), padded(y, -100))
        .score(padded(X, 0), padded(y, -100))
        > 0.9
    )


def test_a_collate_function_may_pad_further():
    X, y = sentences()
    further = lambda rows: F.pad(pad_sequences(rows), (0, 3))  # noqa: E731
    both = [tagger(loader__collate_fn=each).fit(X, y) for each in (further, pad_sequences)]
    np.testing.assert_allclose(*(np.vstack(x.predict_proba(X)) for x in both), atol=1e-3)
