import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_equal

from netwrap._data.tables.encoding import TableEncoding

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def X():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "city": rng.choice(["Oslo", "Lima", "Pune", None], 60),
            "size": np.where(np.arange(60) == 59, np.nan, rng.normal(size=60)),
            "zone": rng.integers(3, size=60),
            "day": pd.date_range("2024-01-01", periods=60),
        }
    )


def test_the_outputs_are_named_and_ready_for_torch(X):
    encoding = TableEncoding.learn(X, ["zone"])
    numbers, categories = encoding.transform(X)
    names = ["size", "size_missing", "day", "day_week_sin", "day_week_cos", "city", "zone"]
    assert encoding.feature_names() == names
    assert (encoding.in_features, encoding.cardinalities) == (5, [5, 4])
    assert (numbers.shape, numbers.dtype, numbers.flags.c_contiguous) == ((60, 5), "f4", True)
    assert (categories.shape, categories.dtype) == ((60, 2), "i8")


def test_other_rows_decide_the_layout_and_nothing_else(X):
    encoding = TableEncoding.learn(X, rows=np.arange(40))
    assert encoding.feature_names() == TableEncoding.learn(X).feature_names()
    assert encoding == TableEncoding.learn(X, rows=np.arange(40), like=TableEncoding.learn(X))
    changed = X.copy()
    changed.loc[40:, ["size", "zone"]] *= 100
    changed.loc[40:, "city"] = "Rome"
    other = TableEncoding.learn(changed, rows=np.arange(40))
    assert_equal(other.transform(changed), encoding.transform(changed))


def test_the_state_goes_through_json(X):
    encoding = TableEncoding.learn(X)
    expected = encoding.transform(X)
    loaded = TableEncoding.from_state(json.loads(json.dumps(encoding.state(), allow_nan=False)))
    assert loaded == encoding
    assert_equal(loaded.transform(X), expected)


@pytest.mark.parametrize(
    "features", [[2], np.array([0, 2]), pd.Index(["zone"]), pd.Series([False, False, True, False])]
)
def test_categorical_features_in_each_form(X, features):
    assert TableEncoding.learn(X, features) == TableEncoding.learn(X, ["zone"])


@pytest.mark.parametrize("features", [["zones"], "zone", [4], [-1], [True], [0.0], ["zone", 0]])
def test_wrong_categorical_features_are_refused(X, features):
    with pytest.raises(ValueError, match=r"categorical_features (must be|.*Did you mean 'zone')"):
        TableEncoding.learn(X, features)


def test_columns_are_matched_by_name(X):
    encoding = TableEncoding.learn(X)
    assert_equal(encoding.transform(X.iloc[:, ::-1]), encoding.transform(X))
    with pytest.raises(ValueError, match="missing:\n- zone"):
        encoding.transform(X.drop(columns="zone"))
    with pytest.raises(ValueError, match=r"unseen at fit time:\n- area\n.*missing:\n- size"):
        encoding.transform(X.rename(columns={"size": "area"}))


@pytest.mark.parametrize(
    "change",
    [
        lambda X: X.assign(more=1, lists=[[1]] * len(X)),
        lambda X: X.rename(columns=lambda name: f" {name.upper()} "),
        lambda X: X.to_dict("records"),
        lambda X: [{k: x for k, x in row.items() if x == x} for row in X.to_dict("records")],
        lambda X: X.to_dict("list"),
        lambda X: dict(X.items()),
        lambda X: X.astype(str),
    ],
)
def test_rows_as_people_send_them(X, change):
    encoding = TableEncoding.learn(X)
    assert_equal(encoding.transform(change(X)), encoding.transform(X))


def test_one_row_may_be_a_dict_or_a_series(X):
    encoding = TableEncoding.learn(X)
    for row in X.iloc[59], X.iloc[59].to_dict(), X[59:]:
        assert_equal(tuple(encoding.transform(row)), tuple(x[59:] for x in encoding.transform(X)))


def test_headers_that_differ_only_in_case_are_not_guessed(X):
    encoding = TableEncoding.learn(X)
    with pytest.raises(ValueError, match="missing:\n- size"):
        encoding.transform(X.rename(columns={"size": "Size"}).assign(SIZE=1))


def test_an_array_goes_by_position_also_after_numbered_columns():
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(9, 2)) * [1, 100], columns=[1, 0])
    encoding = TableEncoding.learn(X)
    assert_equal(encoding.transform(X[[0, 1]]), encoding.transform(X))
    with pytest.warns(UserWarning, match="feature names"):
        assert_equal(encoding.transform(X.to_numpy()), encoding.transform(X))


def test_each_column_is_described(X):
    with pytest.warns(UserWarning, match="ignored"):
        columns = TableEncoding.learn(X.assign(id=range(60), one=1)).describe()
    kinds = ["category", "number", "number", "date", "ignored", "ignored"]
    assert [each["kind"] for each in columns] == kinds
    assert [each["missing"] for each in columns] == [*X.isna().sum(), 0, 0]
    assert columns[-2]["detail"].startswith("ids") and columns[-1]["detail"] == "constant"


def test_flags_and_the_time_of_a_series_are_plain(X):
    X = X.assign(is_big=X["zone"] > 1, week=np.arange(60) // 7)
    plain = {}
    for order, rows in {"sorted": X, "shuffled": X.sample(frac=1, random_state=0)}.items():
        encoding = TableEncoding.learn(rows)
        plain[order] = [encoding.feature_names()[at] for at in encoding.plain_features]
    assert plain["shuffled"] == ["size_missing", "is_big"]
    assert plain["sorted"] == ["size_missing", "day", "is_big", "week"]


def test_an_array_is_matched_by_position(X):
    encoding = TableEncoding.learn(X)
    with pytest.warns(UserWarning, match="X does not have valid feature names"):
        assert_equal(encoding.transform(X.to_numpy()), encoding.transform(X))
    with pytest.raises(ValueError, match=r"X has 3 features, but \w+ is expecting 4"):
        encoding.transform(X.to_numpy()[:, :3])


def test_too_many_categories_are_refused():
    X = np.arange(999).repeat(4)[:, None].repeat(101, axis=1)
    with pytest.raises(ValueError, match="may have 100,000"):
        TableEncoding.learn(X, range(101))


def test_rows_may_spell_keys_in_their_own_ways_and_lack_an_ignored_column():
    frame = pd.DataFrame({"id": range(30), "age": np.arange(30) % 7, "city": [*"abc"] * 10})
    with pytest.warns(UserWarning, match="'id' is ignored"):
        encoding = TableEncoding.learn(frame)
    rows = [{"age": ".0", "city": "a"}, {"Age": "1e0", "CITY": "b"}]
    for got, expected in zip(encoding.transform(rows), encoding.transform(frame[:2]), strict=True):
        np.testing.assert_array_equal(got, expected)
