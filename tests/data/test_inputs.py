"""Data as users have it gives the result of clean data, or an error that names the cause."""

import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
import torch
from sklearn.model_selection import cross_val_score
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.utils import data as td

from netwrap import Rows
from tests.data.support import COLUMNS, Pairs, Stream
from tests.support import classifier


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
        (lambda X, y: (td.DataLoader(Pairs(X, y)), y), "its own targets"),
        (lambda X, y: (Pairs(X, X, y), None), "Nest several inputs"),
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


@pytest.mark.parametrize(
    ("input_dtype", "embeds", "wrap", "expected"),
    [
        ("auto", False, lambda X: X, torch.float32),
        ("auto", True, lambda X: X, torch.int64),
        ("auto", False, lambda X: {"X": X}, torch.int32),
        ("keep", False, lambda X: X, torch.int32),
        ("float", True, lambda X: (X,), torch.float32),
    ],
)
def test_integer_input(input_dtype, embeds, wrap, expected, blobs):
    class Module(nn.Linear):
        def forward(self, X):
            self.saw = X.dtype
            return super().forward(X.float())

    module = Module(5, 3)
    module.table = nn.Embedding(2, 2) if embeds else None
    net = classifier(module, input_dtype=input_dtype).fit(wrap(blobs[0].astype(np.int32)), blobs[1])
    assert net.module_.saw == expected
