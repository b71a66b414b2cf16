"""Data as users have it gives the result of clean data, or an error that names the cause."""

import functools
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import cross_val_score
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.utils import data as td

from netwrap import NeuralNet, NeuralNetRegressor, Rows, pack_sequences, pad_sequences
from tests.support import Spy, classifier, seen, stack

COLUMNS = list("abcde")


class Pairs(td.Dataset):
    def __init__(self, *fields):
        self.fields = fields

    def __len__(self):
        return len(self.fields[0])

    def __getitem__(self, row):
        return tuple(field[row] for field in self.fields)


class Stream(td.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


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


@pytest.mark.parametrize("library", ["pandas", "nullable", "polars"])
def test_frames_with_bool_and_integer_columns(library, blobs):
    X, y = blobs
    columns = {"x": X[:, 0].astype(float), "flag": X[:, 1] > 1, "count": X[:, 2].astype(int)}
    frame = pl.DataFrame(columns) if library == "polars" else pd.DataFrame(columns)
    frame = frame.convert_dtypes() if library == "nullable" else frame
    array = np.column_stack(list(columns.values()))
    expected = classifier().fit(array, y).predict_proba(array)
    np.testing.assert_array_equal(classifier().fit(frame, y).predict_proba(frame), expected)


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame({"x": [1.0, 2.0], "odd": ["1", "2"]}),
        pd.DataFrame({"x": [1.0, 2.0], "odd": pd.Categorical([1, 2])}),
        pd.DataFrame({"x": [1.0, 2.0], "odd": pd.date_range("2020", periods=2)}),
        pl.DataFrame({"x": [1.0, 2.0], "odd": ["1", "2"]}),
    ],
)
def test_a_column_that_is_not_numeric_is_named(frame):
    with pytest.raises(ValueError, match="'odd'.*ColumnTransformer"):
        classifier().fit(frame, [0, 1])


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


def test_a_module_that_works_in_place_cannot_change_the_data(blobs):
    X, y = blobs
    for data in (X.copy(), torch.tensor(X)):
        classifier(nn.Sequential(nn.ReLU(inplace=True), stack())).fit(data, y).predict(data)
        np.testing.assert_array_equal(data, X)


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


def test_a_lone_last_row_joins_the_batch_before_it(blobs):
    X, y = blobs[0][:129], blobs[1][:129]
    for data in ((X, y), (Pairs(X, y),), (td.DataLoader(Pairs(X, y), 128),)):
        net = classifier(stack(middle=[nn.BatchNorm1d(16)]), callbacks=[Spy()]).fit(*data)
        assert {batch.n_rows for batch in seen(net)} == {129}


def test_rows_sorted_by_class(blobs):
    order = np.argsort(blobs[1])
    X, y = blobs[0][order], blobs[1][order]
    net = classifier(batch_size=16, scoring="accuracy", max_epochs=2).fit(X, y)
    assert net.score(X, y) > 0.92 and net.history_[-1, "valid_accuracy"] > 0.92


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


@pytest.mark.parametrize(
    "wrap",
    [
        lambda X, y: Pairs(X.astype(float), np.array(list("abc"))[y]),
        lambda X, y: td.TensorDataset(torch.tensor(X), torch.tensor(y).int()),
        lambda X, y: td.DataLoader(Pairs(X, y), 128),
        lambda X, y: Stream(list(zip(X, y, strict=True))),
    ],
)
def test_datasets_and_streams_give_the_model_of_the_arrays(wrap, blobs):
    expected = classifier(shuffle=False).fit(*blobs)
    net = classifier(shuffle=False, scoring="accuracy").fit(wrap(*blobs), X_val=wrap(*blobs))
    np.testing.assert_allclose(
        net.predict_proba(wrap(*blobs)), expected.predict_proba(blobs[0]), atol=1e-6
    )
    assert net.score(wrap(*blobs)) == net.history_[-1, "valid_accuracy"] == expected.score(*blobs)


def test_a_datasets_own_weights_count_like_sample_weights(blobs):
    weight = 1.0 + 4 * blobs[1]
    net = classifier(class_weight="balanced")
    expected = net.fit(*blobs, weight).predict_proba(blobs[0])
    np.testing.assert_allclose(
        net.fit(Pairs(*blobs, weight)).predict_proba(blobs[0]), expected, atol=1e-5
    )


def test_a_dataset_is_read_afresh_each_epoch(blobs):
    rows = list(zip(*blobs, strict=True))
    dataset = td.Subset(rows, list(range(100)))

    class Grow(Spy):
        def on_epoch_end(self, ctx):
            dataset.indices += range(len(dataset), len(dataset) + 10)

    net = classifier(callbacks=[("Spy", Grow())], max_epochs=3, valid_split=0.2).fit(dataset)
    assert [batch.n_rows for batch in seen(net)] == [80, 90, 100]


def test_a_stream_that_runs_once_loses_no_row_and_then_fails_clearly(blobs):
    X, y = blobs
    net = classifier(classes=[0, 1, 2], callbacks=[Spy()], max_epochs=2)
    with pytest.raises(ValueError, match="Epoch 2 has no batch"):
        net.fit(Stream(zip(X, y, strict=True)))
    assert sum(batch.n_rows for batch in seen(net)) == 300
    with pytest.raises(ValueError, match="only once.*classes"):
        classifier(max_epochs=1).fit(Stream(zip(X, y, strict=True)))


def test_an_endless_stream(blobs):
    class Endless(td.IterableDataset):
        def __iter__(self):
            while True:
                yield from zip(*blobs, strict=True)

    net = classifier(max_batches_per_epoch=4, callbacks=[Spy()]).fit(Endless())
    rows = torch.cat([batch.X for batch in seen(net)])
    np.testing.assert_array_equal(rows, np.resize(blobs[0], (32 * 128, 5)))


@given(st.integers(1, 40), st.integers(1, 50) | st.none(), st.booleans())
def test_one_prediction_per_row_in_order_whatever_the_loader(n_rows, size, drop_last):
    X = torch.arange(float(n_rows))[:, None]
    net = NeuralNet(nn.Linear(1, 1), predict_batch_size=size, loader__drop_last=drop_last)
    net.initialize()
    dataset, expected = td.TensorDataset(X, X), net.module_(X).detach()
    batches = td.BatchSampler(td.RandomSampler(dataset), 7, drop_last)
    for data in (
        X,
        dataset,
        td.DataLoader(dataset, 7, shuffle=True, drop_last=drop_last),
        td.DataLoader(dataset, batch_sampler=batches),
        td.DataLoader(dataset, 7, sampler=td.WeightedRandomSampler(torch.ones(n_rows), 99)),
    ):
        torch.testing.assert_close(net.forward(data), expected)
        torch.testing.assert_close(torch.cat(list(net.forward_iter(data))), expected)


def test_a_sampler_never_draws_held_out_rows():
    X = np.arange(100.0)[:, None]
    sampler = td.WeightedRandomSampler(np.arange(100) >= 50, 400)
    split = type("Split", (), {"split": lambda *_: [(np.arange(80), np.arange(80, 100))]})()
    net = NeuralNetRegressor(
        loader__sampler=sampler, valid_split=split, callbacks=[Spy()], max_epochs=2
    )
    drawn = torch.cat([batch.X for batch in seen(net.fit(X / 100, X[:, 0]))]) * 100
    assert set(drawn.round().flatten().tolist()) == set(range(50, 80))


class Recurrent(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.rnn, self.head = nn.GRU(in_features, 8, batch_first=True), nn.Linear(8, out_features)

    def forward(self, sequences):
        return self.head(self.rnn(sequences)[1][-1])


@pytest.mark.parametrize("collate", [pack_sequences, pad_sequences])
def test_sequences_of_unequal_length_are_rows(collate, blobs):
    X, y = blobs
    sequences = [np.tile(row.astype(float), (1 + i % 4, 1)) for i, row in enumerate(X)]
    net = classifier(Recurrent, loader__collate_fn=collate, callbacks=[Spy()], max_epochs=12)
    for data in ((sequences, y), (Pairs(sequences, y),)):
        assert net.fit(*data).score(*data) > 0.95
        assert [batch.n_rows for batch in seen(net)[:3]] == [128, 128, 44]


def test_padding_keeps_fractions_and_pads_each_field():
    pad = functools.partial(pad_sequences, padding_value=-1)
    batch = pad([{"a": [1, 2], "n": 5}, {"a": [0.5], "n": 6}])
    assert batch["a"].tolist() == [[1, 2], [0.5, -1]] and batch["n"].tolist() == [5, 6]
    assert pad([[], [3]]).tolist() == [[-1], [3]] and pad([[], [3]]).dtype == torch.int64


def test_frames_in_a_dict_are_checked_by_their_key(blobs):
    class Two(nn.Linear):
        def forward(self, a, b):
            return super().forward(torch.cat([a, b], 1))

    frame, y = pd.DataFrame(blobs[0], columns=COLUMNS), blobs[1]
    a, b = frame[["a", "b"]], frame[["c", "d", "e"]]
    net = classifier(Two(5, 3)).fit({"a": a, "b": b}, y)
    assert net.score({"b": b, "a": a}, y) == net.score({"a": a, "b": b}, y)
    with pytest.raises(ValueError, match="Out of place"):
        net.predict({"a": a[["b", "a"]], "b": b.to_numpy()})


def test_a_sampler_for_other_rows_is_refused_and_its_generator_is_left_alone(blobs):
    generator = torch.Generator()
    net = classifier(loader__sampler=td.RandomSampler(range(300), generator=generator))
    before = generator.get_state()
    assert (
        net.fit(*blobs).predict_proba(blobs[0]) == net.fit(*blobs).predict_proba(blobs[0])
    ).all()
    assert torch.equal(generator.get_state(), before)
    with pytest.raises(ValueError, match="made for other data"):
        cross_val_score(net, *blobs, error_score="raise")


@pytest.mark.parametrize("wrap", [lambda X: X, lambda X: (X,)])
def test_a_module_may_add_to_its_input_in_place(wrap, blobs):
    class Shifting(nn.Linear):
        def forward(self, X):
            X += self.weight[0]
            return super().forward(X)

    assert classifier(Shifting(5, 3), max_epochs=30).fit(wrap(blobs[0]), blobs[1]).n_iter_ == 30


def test_a_datasets_first_rows_do_not_set_the_number_of_classes(blobs):
    with pytest.raises(ValueError, match="Set module__out_features"):
        NeuralNet().fit(Pairs(blobs[0], np.arange(300) % 20))
