"""The same values in any type and library give the same inputs."""

import datetime as dt
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse as sp
import torch
from numpy.testing import assert_array_equal

from netwrap._data.tables.encoding import TableEncoding
from tests.data.tables.support import encode, learn, table

pytestmark = pytest.mark.filterwarnings("error")


def forms(values):
    arrow = pa.array(values)
    return [
        pd.Series(values),
        pd.Series(values, dtype=object),
        pd.Series(pd.array(values)),
        pd.Series(arrow, dtype=pd.ArrowDtype(arrow.type)),
        pl.Series(values),
        arrow,
        pa.chunked_array([arrow[:2], arrow[2:]]),
    ]


def categorical_forms(values):
    levels = sorted({value for value in values if value is not None}, reverse=True)
    arrow = pa.array(values).dictionary_encode()
    return [
        pd.Categorical(values, levels),
        arrow,
        pd.Series(arrow, dtype=pd.ArrowDtype(arrow.type)),
    ]


def each(function, values):
    return [None if value is None else function(value) for value in values]


INTS = [3, 1, 1, None, 3, 20, 20, None, 7, 1]
BOOLS = [True, False, None, True, True, False, None]
WORDS = each("w{}".format, INTS)
DATES = each(lambda i: dt.datetime(2020, 1, 1) + dt.timedelta(days=40 * i), INTS)
INSTANTS = each(lambda x: x.replace(hour=x.month, microsecond=1000, tzinfo=dt.UTC), DATES)
SAME = {
    "numbers": [
        *forms(INTS),
        *forms(each(float, INTS)),
        *forms(each(lambda i: Decimal(f"{i}.00"), INTS)),
        pd.Series(INTS, dtype="float32"),
        pd.Series(INTS, dtype="Sparse[float]"),
        pl.Series(INTS, dtype=pl.UInt8),
    ],
    "bools": [*forms(BOOLS), *forms(each(int, BOOLS))],
    "words": [
        *forms(WORDS),
        *categorical_forms(WORDS),
        *forms(each(str.encode, WORDS))[-3:],
        [f" {word or ''} " for word in WORDS],
        pd.Categorical(WORDS, ["w7", "unused", "w3", "w1", "w20"], ordered=True),
        pl.Series(WORDS, dtype=pl.Categorical),
        pl.Series(WORDS, dtype=pl.Enum(["w7", "unused", "w3", "w1", "w20"])),
    ],
    "dates": [
        *forms(DATES),
        *forms(each(dt.datetime.date, DATES)),
        *(pd.Series(DATES, dtype=f"datetime64[{unit}]") for unit in ("s", "ms", "ns")),
        pd.Series(DATES).dt.to_period("D"),
    ],
    "instants": [
        *forms(INSTANTS),
        pd.Series(INSTANTS).dt.tz_convert("America/New_York").dt.as_unit("ns"),
        pd.Series(INSTANTS).dt.tz_convert("Asia/Kolkata").astype(object),
        pl.Series(INSTANTS).dt.convert_time_zone("Asia/Tokyo"),
        pa.array(INSTANTS, pa.timestamp("ms", "Europe/Berlin")),
    ],
    "times": forms(each(lambda i: dt.time(i, 30), INTS)),
    "durations": forms(each(lambda i: dt.timedelta(hours=i), INTS)),
}


@pytest.mark.parametrize("categorical", [False, True])
@pytest.mark.parametrize("kind", SAME)
def test_the_type_matters_neither_in_fit_nor_later(kind, categorical):
    first = learn(SAME[kind][0], categorical)
    expected = encode(first, SAME[kind][0])
    assert len(np.unique(expected, axis=0)) >= 3
    for column in SAME[kind]:
        assert learn(column, categorical) == first, column
        assert_array_equal(encode(first, column), expected)
        for i in 0, 2, 3:
            assert_array_equal(encode(first, column[i : i + 1]), expected[i : i + 1])


@pytest.mark.parametrize("kind", SAME)
def test_long_pandas_columns_read_as_short_ones(kind):
    for column in (x for x in SAME[kind] if isinstance(x, pd.Series)):
        for encoding in learn(column), learn(column, categorical=True):
            expected = np.tile(encode(encoding, column), (20, 1))
            assert_array_equal(encode(encoding, pd.concat([column] * 20)), expected)


@pytest.mark.parametrize("categorical", [False, True])
def test_a_categorical_type_is_read_by_value_later(categorical):
    encoding = learn(INTS, categorical)
    for column in categorical_forms(INTS):
        assert learn(column) == learn(INTS, categorical=True)
        assert_array_equal(encode(encoding, column), encode(encoding, INTS))


@pytest.mark.parametrize("kind", SAME)
def test_gaps_of_any_type_are_gaps(kind):
    column = SAME[kind][0]
    encoding = learn(column)
    gap = encode(encoding, column)[column.isna()][:1]
    blanks = [[None], [np.nan], [pd.NA], [pd.NaT], [""], pd.Categorical([None]), pl.Series([None])]
    types = pa.null(), pa.string(), pa.int8(), pa.timestamp("s", "UTC"), pa.list_(pa.int8())
    for blank in *blanks, *(pa.array([None], dtype) for dtype in types):
        assert_array_equal(encode(encoding, blank), gap)


def test_long_ids_keep_every_digit():
    for column in forms([2**60, 2**60 + 1, None] * 2)[1:]:
        assert len(np.unique(encode(learn(column, categorical=True), column))) == 3


def test_arrays_and_lists_are_tables():
    rows = [[1.5, "a", True], [None, "b", False], [4, "a", True], [0, "b", True]]
    expected = TableEncoding.learn(pd.DataFrame(rows))
    assert (expected.in_features, expected.cardinalities) == (3, [3])
    assert TableEncoding.learn(rows) == TableEncoding.learn(np.array(rows, object)) == expected
    X = np.array([[1, 2], [np.nan, 5], [3, 7.0]])
    for other in torch.tensor(X), np.ma.masked_equal(np.nan_to_num(X), 0), np.asfortranarray(X):
        assert TableEncoding.learn(other) == TableEncoding.learn(X)


def test_the_index_that_arrow_keeps_is_no_column():
    frame = pd.DataFrame({"x": [1.0, 2.0, 4.0]}, index=[7, 2, 3])
    assert TableEncoding.learn(pa.table(frame)) == TableEncoding.learn(frame)


@pytest.mark.parametrize(
    ("X", "error", "words"),
    [
        (table([[1], [2]]), TypeError, "'x' holds nested"),
        (table(["a", (1, 2)]), TypeError, "'x' holds nested"),
        (table(pl.Series([{"a": 1}])), TypeError, "'x' holds nested"),
        (table(pa.array([[1], [2]])), TypeError, "'x' holds nested"),
        (np.array([[{"a": 1}]]), TypeError, "argument must be .* string.* number"),
        (table([1j, 2]), ValueError, "Complex data not supported.*'x'"),
        (np.ones((2, 2), complex), ValueError, "Complex data not supported"),
        (table([DATES[0], INSTANTS[0]]), ValueError, "'x' mixes dates with"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), ValueError, r"named \['a'\]"),
        (pd.DataFrame({"a;b;c": ["1;2;3"]}), ValueError, "sep=';'"),
        (table([]), ValueError, "0 sample"),
        (np.ones((3, 0)), ValueError, "0 feature"),
        (np.ones(3), ValueError, "Reshape your data"),
        (sp.eye(3, format="csr"), TypeError, "toarray"),
        (pl.LazyFrame({"x": [1]}), ValueError, "collect"),
        ({"x": [1], "z": [1, 2]}, ValueError, "inconsistent numbers"),
        ([{"x": 1}, [1]], TypeError, "no dicts"),
        (np.ones((1, 10_001)), ValueError, "may have 10,000"),
    ],
)
def test_what_is_no_table_is_refused(X, error, words):
    with pytest.raises(error, match=words):
        TableEncoding.learn(X)


@pytest.mark.slow
def test_polars_needs_neither_pandas_nor_pyarrow():
    program = """
import datetime as dt, sys
class Absent:
    def find_spec(self, name, *args):
        if name in ("pandas", "pyarrow"):
            raise ModuleNotFoundError(name)
import polars as pl
sys.meta_path.insert(0, Absent())
from netwrap._data.tables.encoding import TableEncoding
X = pl.DataFrame({"a": [1, None], "b": ["x", "x"], "c": [dt.datetime.now(dt.UTC), None]})
print(*(part.shape for part in TableEncoding.learn(X).transform(X)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "(2, 4) (2, 1)\n"
