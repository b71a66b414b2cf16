"""Data as users have it gives the result of clean data, or an error that names the cause."""

import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse as sp
import torch
from sklearn import config_context
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import OrdinalEncoder, PolynomialFeatures, StandardScaler
from torch import nn
from torch.utils import data as td

from netwrap import NeuralNet, NeuralNetClassifier, NeuralNetRegressor, Rows
from tests.data.support import COLUMNS, Pairs, Stream
from tests.fresh_process import in_fresh_process
from tests.support import classifier, stack


def read_only(X):
    X = X.copy()
    X.flags.writeable = False
    return X


FORMS = {
    "float64": lambda X: X.astype(np.float64),
    "big-endian": lambda X: X.astype(">f4"),
    "objects": lambda X: X.astype(object),
    "fortran": np.asfortranarray,
    "negative strides": lambda X: X[::-1].copy()[::-1],
    "read-only": read_only,
    "lists": lambda X: X.tolist(),
    "tuples": lambda X: tuple(map(tuple, X.tolist())),
    "list of tensors": lambda X: list(torch.tensor(X)),
    "tensor": lambda X: torch.tensor(X, dtype=torch.float64, requires_grad=True),
    "sparse tensor": lambda X: torch.tensor(X).to_sparse(),
    "csr": sp.csr_matrix,
    "coo": sp.coo_array,
    "dok": sp.dok_array,
    "pandas": lambda X: pd.DataFrame(X, columns=COLUMNS),
    "nullable": lambda X: pd.DataFrame(X, columns=COLUMNS).astype("Float64"),
    "arrow": lambda X: pd.DataFrame(X, columns=COLUMNS).astype("float32[pyarrow]"),
    "polars": lambda X: pl.DataFrame(X, schema=COLUMNS),
    "table": lambda X: pa.table(list(X.T), names=COLUMNS),
    "batch": lambda X: pa.record_batch(list(X.T), names=COLUMNS),
    "series of arrays": lambda X: pd.Series(list(X), index=np.arange(len(X))[::-1]),
    "series of lists": lambda X: pd.Series(X.tolist()),
    "polars series of lists": lambda X: pl.Series(X.tolist()),
    "arrow lists": lambda X: pa.array(X.tolist()),
    "rows": Rows,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_X_gives_the_same_model(form, blobs):
    X, y = blobs
    expected = classifier(scoring="accuracy").fit(X, y)
    net = classifier(scoring="accuracy").fit(FORMS[form](X), y)
    np.testing.assert_array_equal(net.predict_proba(FORMS[form](X)), expected.predict_proba(X))
    assert net.history_[:, "valid_accuracy"] == expected.history_[:, "valid_accuracy"]


@pytest.mark.parametrize("form", ["pandas", "polars"])
def test_columns_in_another_order_are_named(form, blobs):
    frame = FORMS[form](blobs[0])
    net = classifier().fit(frame, blobs[1])
    reference = StandardScaler().fit(frame)  # older versions do not know newer polars frames
    names = [list(getattr(each, "feature_names_in_", [])) for each in (net, reference)]
    assert names[0] == names[1]
    with pytest.raises(ValueError, match="z"):
        net.predict(type(frame)(dict(zip("abcdz", blobs[0].T, strict=True))))
    with pytest.raises(ValueError, match=r"\['b', 'a'\]"):
        net.predict(frame[list("bacde")])


def test_rows_match_by_position_not_by_index(blobs):
    X, y = blobs
    index = np.random.default_rng(0).permutation(300)
    frame, series = pd.DataFrame(X, index=index), pd.Series(y, index=index[::-1])
    net = classifier(scoring="accuracy").fit(frame, series, pd.Series(1.0, index=index))
    assert net.score(X, y) > 0.95 and net.history_[-1, "valid_accuracy"] > 0.95


@in_fresh_process
def test_a_memory_map_and_an_array_are_never_copied_whole(tmp_path):
    X = np.lib.format.open_memmap(tmp_path / "X.npy", "w+", np.float32, (20_000, 400))
    X[:, 0] = y = np.arange(20_000) % 2
    net = classifier(max_epochs=1, batch_size=512).fit(X[:600], y[:600])
    for data in (X, np.array(X)):
        tracemalloc.start()
        accuracy = net.fit(data, y).score(data, y)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert accuracy == 1 and peak < X.nbytes / 3


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda X, y: (np.where(X[7, 1] == X, np.nan, X), y), "X contains NaN"),
        (lambda X, y: (sp.csr_array(np.where(X[7, 1] == X, np.inf, X)), y), "infinity"),
        (lambda X, y: (X.astype(float) * 1e300, y), "too large"),
        (lambda X, y: (np.ma.masked_greater(X, 4), y), "NaN"),
        (lambda X, y: (pl.DataFrame({"a": [1, None]}), [0, 1]), "NaN"),
        (lambda X, y: (pd.DataFrame({"a": pd.array([1, None])}), [0, 1]), "NaN"),
        (lambda X, y: (Pairs(np.where(X[77, 1] == X, np.nan, X), y), None), "NaN"),
        (lambda X, y: (X[:0], y[:0]), "no rows"),
        (lambda X, y: (Stream([]), None), "no rows"),
        (lambda X, y: (X, y[:-1]), r"\[300, 299\]"),
        (lambda X, y: (X, None), "y is None"),
        (lambda X, y: (X, y + 0.5), "continuous"),
        (lambda X, y: (X[:3], ["a", None, "b"]), "missing"),
        (lambda X, y: (X[:3], pd.Series(["a", None, "b"])), "missing"),
        (lambda X, y: (X, y * 0), "one class"),
        (lambda X, y: ([[1.0], [1.0, 2.0]], [0, 1]), "pad_sequences"),
        (lambda X, y: (pd.Series([X[0], X[1, :2]]), [0, 1]), "pad_sequences"),
        (lambda X, y: (pa.table({"a": [1, None]}), [0, 1]), "NaN"),
        (lambda X, y: (td.DataLoader(Pairs(X, y)), y), "its own targets"),
        (lambda X, y: (Pairs(X, X, y), None), "several inputs, nest those"),
    ],
)
def test_bad_data_is_refused_and_the_last_model_stays(spoil, message, blobs):
    net = classifier(batch_size=None).fit(*blobs)
    expected = net.predict_proba(blobs[0])
    with pytest.raises(ValueError, match=message):
        net.set_params(batch_size=300).fit(*spoil(*blobs))
    np.testing.assert_array_equal(net.predict_proba(blobs[0]), expected)


def test_allow_nan(blobs):
    class Imputing(nn.Linear):
        def forward(self, X):
            return super().forward(X.nan_to_num())

    X, y = blobs
    X[::7, 4] = np.nan
    assert classifier(Imputing, allow_nan=True, max_epochs=30).fit(X, y).score(X, y) > 0.95


class TwoInputs(nn.Module):
    def __init__(self, out_features):
        super().__init__()
        self.linear, self.table = nn.Linear(5, out_features), nn.Embedding(4, out_features)

    def forward(self, numbers, ids):
        return self.linear(numbers) + 0.1 * self.table(ids)


def test_dicts_tuples_and_datasets_give_one_model_and_can_be_cross_validated(blobs):
    X, y = blobs
    ids = np.arange(300, dtype=np.uint8) % 4
    fields = {"ids": ids, "numbers": pd.DataFrame(X, columns=COLUMNS)}
    items = [{"numbers": X[i], "ids": ids[i], "labels": y[i]} for i in range(300)]
    net = classifier(TwoInputs, max_epochs=30, scoring="accuracy")
    results = [
        cross_val_score(net, Rows(data), labels, cv=[(np.arange(200), np.arange(200, 300))])
        for data, labels in [
            (fields, y),
            ((sp.csr_array(X), ids.tolist()), y),
            (Pairs(list(zip(X, ids, strict=True)), y), None),
            (td.Subset(items, range(300)), None),
        ]
    ]
    assert results[0] > 0.95 and np.ptp(results) == 0
    with pytest.raises(ValueError, match=r"\['b', 'a'\]"):
        net.fit(fields, y).predict({**fields, "numbers": fields["numbers"][list("bacde")]})


@pytest.mark.parametrize("later", ["table", "batch", "pandas", "polars"])
@pytest.mark.parametrize("first", ["table", "pandas"])
@pytest.mark.parametrize("wrap", [lambda X: X, lambda X: (X,)])
def test_columns_are_checked_across_libraries(first, later, wrap, blobs):
    X, y = blobs
    net = classifier(stack(), max_epochs=1).fit(wrap(FORMS[first](X)), y)
    frame = FORMS[later](X)
    np.testing.assert_array_equal(net.predict(wrap(frame)), net.predict(wrap(FORMS[first](X))))
    with pytest.raises(ValueError, match=r"\['b', 'a'\]"):
        net.predict(wrap(getattr(frame, "select", frame.__getitem__)(list("bacde"))))


@pytest.mark.parametrize("wrap", [lambda X: X, lambda X: {"input": X}, lambda X: (X,)])
def test_a_lazy_frame_is_to_be_collected(wrap, blobs):
    lazy, net = FORMS["polars"](blobs[0]).lazy(), classifier(stack())
    with pytest.raises(ValueError, match="collect"):
        net.fit(wrap(lazy), blobs[1])
    assert net.fit(wrap(lazy.collect()), blobs[1]).score(wrap(lazy.collect()), blobs[1]) > 0.95
    with pytest.raises(ValueError, match="collect"):
        net.predict(wrap(lazy))


class Masked(nn.Linear):
    def forward(self, X, mask):
        return super().forward(X * (X + mask).softmax(1))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda X, mask: {"X": X, "mask": mask},
        lambda X, mask: (X, pd.DataFrame(mask)),
        lambda X, mask: (X, torch.tensor(mask).bfloat16()),
        lambda X, mask: Pairs(list(zip(X, mask, strict=True))),
    ],
)
def test_an_additive_mask_reaches_the_module(wrap, blobs):
    X, y = blobs
    mask = np.where(np.arange(5) < 4, 0, -np.inf) * np.ones((300, 1))
    net = classifier(Masked(5, 3), max_epochs=1)
    with pytest.raises(ValueError, match="infinity.*allow_nan=True"):
        net.fit(wrap(X, mask), y)
    net.set_params(allow_nan=True).fit(wrap(X, mask), y, X_val=wrap(X, mask), y_val=y)
    expected = net.module_(torch.tensor(X), torch.tensor(mask).float())
    torch.testing.assert_close(net.forward(wrap(X, mask)), expected)
    mask[0, 0] = 1e300
    with pytest.raises(ValueError, match="too large"):
        net.predict((X, mask))


class Sum(nn.Linear):
    def forward(self, a, b):
        return super().forward(a + b.reshape(len(a), -1))


@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: td.DataLoader(data, 128)])
@pytest.mark.parametrize("kind", [NeuralNet, NeuralNetRegressor, NeuralNetClassifier])
@pytest.mark.parametrize("width", [(), (5,)])
@pytest.mark.parametrize("low", [0.0, -1.0])
def test_items_with_two_inputs_are_told_to_nest(wrap, kind, width, low, blobs):
    a, b = blobs[0], np.random.rand(300, *width)
    label = np.where(blobs[1], 1.0, low)
    net = kind(Sum(5, 1), max_epochs=1)
    with pytest.raises((TypeError, ValueError), match=r"\(\(a, b\), y\)"):
        net.fit(wrap(Pairs(a, b, label)))
    assert net.fit(wrap(Pairs(list(zip(a, b, strict=True)), label))).n_iter_ == 1


@pytest.mark.parametrize(
    ("step", "spoil"),
    [
        (PCA(3), lambda X: X),
        (PolynomialFeatures(), FORMS["pandas"]),
        (OrdinalEncoder(), lambda X: FORMS["pandas"](X > 1).astype(str)),
        (SimpleImputer(), lambda X: np.where(X > 4, np.nan, X)),
    ],
)
@pytest.mark.filterwarnings("ignore:X has feature names")
def test_a_raw_X_val_in_a_pipeline_is_named(step, spoil, blobs):
    X, y = spoil(blobs[0]), blobs[1]
    pipeline = Pipeline([("step", step), ("net", classifier(max_epochs=1))])
    with pytest.raises(ValueError, match="(?s)X_val.*transform_input"):
        pipeline.fit(X, y, net__X_val=X, net__y_val=y)
    with config_context(enable_metadata_routing=True):
        pipeline.set_params(transform_input=["X_val"]).fit(X, y, X_val=X, y_val=y)
    assert pipeline[-1].history_[-1, "valid_loss"] > 0


@pytest.mark.parametrize(
    ("make", "hint"),
    [
        (lambda X, y: ({"a": X, "b": X}, y), "by name: a, b"),
        (lambda X, y: ((X, X), y), "an argument each"),
        (lambda X, y: (torch.utils.data.StackDataset(image=X, label=y),), "by name: image"),
    ],
)
def test_a_forward_that_does_not_take_the_fields_is_told_how_they_arrive(make, hint, blobs):
    with pytest.raises(TypeError, match=hint):
        classifier(nn.Linear(5, 3)).fit(*make(*blobs))


class Refilling(td.IterableDataset):
    """Yields batches of 20 rows, all in the same two tensors if `reuses`."""

    def __init__(self, X, y, reuses):
        self.data, self.reuses = (torch.as_tensor(X).float(), torch.as_tensor(y)), reuses

    def __iter__(self):
        buffers = [torch.empty_like(x[:20]) for x in self.data]
        for parts in zip(*(x.split(20) for x in self.data), strict=True):
            yield tuple(map(torch.Tensor.copy_, buffers, parts)) if self.reuses else parts


@pytest.mark.parametrize("settings", [{}, {"accumulate_batches": 2}])
def test_a_stream_may_fill_one_buffer_again_and_again(blobs, settings):
    def results(reuses):
        torch.manual_seed(0)
        module = nn.Sequential(nn.Linear(blobs[0].shape[1], 8), nn.BatchNorm1d(8), nn.Linear(8, 3))
        stream = td.DataLoader(Refilling(*blobs, reuses), batch_size=None)
        net = classifier(module, max_epochs=2, scoring="accuracy", **settings)
        net.fit(stream, X_val=stream)
        return *net.predict_proba(stream).ravel(), net.history_[-1]["valid_accuracy"]

    assert results(reuses=True) == results(reuses=False)
