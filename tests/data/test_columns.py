import copy
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from sklearn import model_selection
from sklearn.model_selection import GroupKFold, StratifiedKFold
from torch import nn
from torch.nn import functional as F
from torch.utils import data as td

from netwrap import NeuralNet, NeuralNetClassifier, NeuralNetRegressor
from netwrap.model_selection import GridSearchCV
from tests.fresh_process import in_fresh_process
from tests.support import Spy, classifier, seen, stack, weights

# Array-likes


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
        pa.table({"x": [1.0, 2.0], "odd": ["1", "2"]}),
        pa.table({"x": [1.0, 2.0], "odd": pd.date_range("2020", periods=2)}),
    ],
)
def test_a_column_that_is_not_numeric_is_named(frame):
    with pytest.raises(ValueError, match="'odd'.*ColumnTransformer"):
        classifier().fit(frame, [0, 1])


@pytest.mark.parametrize("kind", [NeuralNet, NeuralNetRegressor, NeuralNetClassifier])
def test_targets_may_be_a_series_of_arrays(kind, blobs):
    X, y = blobs[0], (blobs[0][:, :2] > 1).astype(float)
    nets = [kind(max_epochs=2, random_state=0).fit(X, each) for each in (y, pd.Series(list(y)))]
    np.testing.assert_array_equal(*(net.forward(X) for net in nets))


@pytest.mark.cuda
@pytest.mark.parametrize("form", [np.float32, np.float64, np.uint8, "fortran"])
@in_fresh_process
def test_an_array_goes_to_the_device_without_a_whole_copy_on_the_host(form):
    X = np.random.randint(2, size=(20_000, 1000), dtype=np.uint8)
    X = X.astype(np.float32, order="F") if form == "fortran" else X.astype(form)
    y = X[:, 0].astype(int)
    net = classifier(nn.Linear(1000, 2), device="cuda", max_epochs=1).fit(X[:9], y[:9])
    tracemalloc.start()
    net.fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 3 and net.score(X, y) > 0.9


@pytest.mark.cuda
@pytest.mark.parametrize("how", [0.2, GroupKFold(3), StratifiedKFold(3)])
@pytest.mark.parametrize("kind", [NeuralNet, NeuralNetRegressor, NeuralNetClassifier])
@pytest.mark.filterwarnings("ignore:The groups parameter is ignored")
def test_targets_weights_and_groups_may_be_on_the_device(kind, how, blobs):
    scoring = "accuracy" if kind is NeuralNetClassifier else "r2"
    net = kind(scoring=scoring, valid_split=how, max_epochs=2, random_state=0, device="cuda")
    given = (*blobs, np.linspace(0, 2, 300), np.arange(300) // 10)
    results = []
    for convert in (np.asarray, lambda x: torch.tensor(x, device="cuda")):
        X, y, weight, groups = (convert(x * 1.0 if x is blobs[1] else x) for x in given)
        results.append(
            [
                net.fit(X, y, weight, groups=groups).history_[-1, f"valid_{scoring}"],
                net.fit(X, y, X_val=X, y_val=y, sample_weight_val=weight).score(X, y, weight),
                net.evaluate(X, y, weight)[scoring],
            ]
        )
    np.testing.assert_allclose(*results, atol=1e-5)


def test_a_dataset_or_a_loader_without_torchs_base_class_is_told_of_it(blobs):
    class Items:
        def __len__(self):
            return 300

        def __getitem__(self, row):
            return blobs[0][row], blobs[1][row]

    class Batches:
        def __iter__(self):
            return zip(*(torch.tensor(x).split(100) for x in blobs), strict=True)

    for X in (Items(), Batches()):
        with pytest.raises((TypeError, ValueError), match="Derive a dataset"):
            classifier().fit(X)
    batches = type("Batches", (Batches, td.IterableDataset), {})()
    for X in (type("Items", (Items, td.Dataset), {})(), td.DataLoader(batches, batch_size=None)):
        assert classifier().fit(X).score(*blobs) > 0.9


@pytest.mark.parametrize("library", ["pyarrow", "polars"])
def test_the_stored_index_of_a_pandas_frame_is_no_feature(library, blobs):
    frame = pd.DataFrame(blobs[0], columns=list("abcde"), index=np.argsort(blobs[1]))
    table = pa.Table.from_pandas(frame)
    assert "__index_level_0__" in table.column_names
    table = pl.from_arrow(table) if library == "polars" else table
    net = classifier(scoring="accuracy").fit(table, blobs[1])
    assert net.feature_names_in_.tolist() == list("abcde")
    expected = classifier(scoring="accuracy").fit(frame, blobs[1]).predict_proba(frame)
    for X in (table, frame):
        np.testing.assert_allclose(net.predict_proba(X), expected, atol=1e-6)
    assert classifier(stack()).fit((table,), blobs[1]).score((frame,), blobs[1]) > 0.95


# Targets that only the loss understands


def cox(output, y):
    risk = output.flatten()
    at_risk = y["time"][None] >= y["time"][:, None]
    return ((risk.exp() * at_risk).sum(1).log() - risk)[y["event"]].mean()


def concordance(net, X, y):
    risk, (event, time) = net.predict(X).ravel(), (y["event"], y["time"])
    return (risk[:, None] > risk)[(time[:, None] < time) & event[:, None]].mean()


@pytest.fixture
def survival():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(120, 3)).astype("f"), np.empty(120, [("event", "?"), ("time", "f8")])
    y["event"], y["time"] = rng.random(120) < 0.7, rng.exponential(np.exp(-2 * X[:, 0]))
    return X, y


def small_net(*module, **params):
    return NeuralNet(*module, **{"max_epochs": 5, "lr": 0.1, "random_state": 0} | params)


@pytest.mark.cpu
def test_named_fields_reach_the_loss_as_in_a_plain_loop(survival):
    (X, y), module = survival, nn.Linear(3, 1, bias=False)
    fitted, reference = small_net(module, criterion=cox).fit(X, y), copy.deepcopy(module)
    optimizer = torch.optim.Adam(reference.parameters(), 0.1)
    for _ in range(5):
        optimizer.zero_grad()
        fields = {name: torch.tensor(y[name].copy()) for name in y.dtype.names}
        cox(reference(torch.tensor(X)), fields).backward()
        optimizer.step()
    np.testing.assert_allclose(weights(fitted.module_), weights(reference), atol=1e-5)


def test_searches_and_scorers_get_them_as_they_came(survival):
    base = small_net(criterion=cox, module__out_features=1, lr=0.01, scoring={"c": concordance})
    options = {"param_grid": {"lr": [0.0, 0.01]}, "cv": 3, "scoring": concordance}
    ours, theirs = (
        x(base, **options).fit(*survival) for x in (GridSearchCV, model_selection.GridSearchCV)
    )
    assert ours.best_score_ == pytest.approx(theirs.best_score_) and ours.best_score_ > 0.7
    assert ours.best_estimator_.history_[-1, "valid_c"] > 0.7


def test_rows_of_any_length_or_kind_reach_the_loss_as_a_list(survival):
    def any_of(output, y):
        shares = F.log_softmax(output, 1)
        labels = [row["ok"] if isinstance(row, dict) else row for row in y]
        return -torch.stack(
            [x[row].logsumexp(0) for x, row in zip(shares, labels, strict=True)]
        ).mean()

    X, sets = survival[0], [[0, 1] if x > 0 else [2] for x in survival[0][:, 0]]
    for y in (sets, [{"ok": np.array(row), "note": "a"} for row in sets]):
        net = small_net(nn.Linear(3, 3), criterion=any_of, shuffle=False, callbacks=[Spy()])
        fitted = net.fit(X, y)
        rows = [row["ok"] if isinstance(row, dict) else row for row in seen(fitted)[0].y]
        assert [row.tolist() for row in rows] == sets


def test_refusals_name_the_way(survival):
    X, y = survival
    for target in (y, np.c_[y["time"], y["event"]]):
        with pytest.raises(ValueError, match="use NeuralNet"):
            NeuralNetRegressor(nn.Linear(3, 1), criterion=cox).fit(X, target)
    y["time"][3] = np.nan
    with pytest.raises(ValueError, match="y contains NaN"):
        small_net(nn.Linear(3, 1), criterion=cox).fit(X, y)
