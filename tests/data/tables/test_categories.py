import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from netwrap._data.tables.encoding import TableEncoding
from tests.data.tables.support import encode, learn

pytestmark = pytest.mark.filterwarnings("error")


# Codes

LABELS = [None, "a", "b", "c", "d", "7", "07", "7.0"]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(LABELS), st.booleans()), min_size=1, max_size=25))
def test_only_codes_of_training_rows_are_ever_given(pairs):
    column = [label for label, _ in pairs]
    rows = [i for i, (_, trains) in enumerate(pairs) if trains or not i]
    encoding = learn(column, True, rows=rows)
    assert encoding.cardinalities == learn(column, True).cardinalities
    trained = set(encode(encoding, column)[rows, 0])
    assert trained <= set(range(encoding.cardinalities[0]))
    assert set(encode(encoding, [*LABELS, "new"])[:, 0]) == trained


def test_a_new_value_joins_the_rare_ones_or_else_the_most_frequent():
    later = ["a", "b", "c", "new", None]
    assert_array_equal(encode(learn(list("aabbbc")), later)[:, 0], [1, 2, 0, 0, 0])
    assert_array_equal(encode(learn(list("aabbbcc"), rows=range(5)), later)[:, 0], [1, 2, 2, 2, 2])


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (["1", "2"], [1, 2]),
        (["1.0", "2.50"], [1, 2.5]),
        (["02139", "10001"], [2139, 10001]),
        (["TRUE", "false"], [True, False]),
        ([0.1, 0.7], list(np.float32([0.1, 0.7]))),
        (["K\u00f6ln", "Z\u00fcrich"], ["Ko\u0308ln", "Zu\u0308rich"]),
    ],
)
def test_another_spelling_of_a_value_is_recognized(one, other):
    for fitted, later in (one, other), (other, one):
        encoding = learn(fitted * 2 + [None], categorical=True)
        assert sorted(encode(encoding, later)[:, 0]) == [1, 2]
        assert_array_equal(encode(encoding, later), encode(encoding, fitted))


@pytest.mark.parametrize("later", [["Yes", "No"] * 10, [True], [1, 2] * 10])
def test_values_written_another_way_are_refused(later):
    encoding = learn(["yes", "no"] * 5)
    encode(encoding, ["maybe"] * 50)
    with pytest.raises(ValueError, match="'x' has only values that fit did not learn"):
        encode(encoding, later)


@pytest.mark.parametrize(
    ("fitted", "later"),
    [
        (["Jan", "Feb", "Mar"] * 9 + ["rare"], ["Apr", "May"] * 20),
        (["2023-01", "2023-02"] * 9 + ["rare"], ["2023-03", "2023-04"] * 20),
        ([202301, 202302] * 9 + [0], [202303, 202304] * 20),
        (["yes", "no"] * 9 + ["1"], ["1"]),
        (["yes", "no"] * 9 + ["Yes"], ["Yes"]),
        (["yes", "no"] * 9 + ["rare"], [None] * 30),
    ],
)
def test_values_that_are_merely_new_share_the_code_of_rare_ones(fitted, later):
    assert not encode(learn(fitted, categorical=True), later).any()


@pytest.mark.parametrize("repeats", [1, 2])
def test_ids_are_not_learned_by_heart(repeats):
    ids = [f"user {i}" for i in range(100_000 // repeats)] * repeats + [None] * 9
    with pytest.warns(UserWarning, match="column 'x' are ignored") as caught:
        encoding = learn(ids)
        learn(ids, rows=range(500), like=encoding)
        codes = encode(encoding, ids)[:, 0]
    assert len(caught) == 1 and encoding.cardinalities == [2]
    assert not codes[:-9].any() and codes[-9:].all()


def test_the_most_frequent_of_many_values_get_the_codes():
    values = np.random.default_rng(0).zipf(1.1, 200_000)
    encoding = learn(values, categorical=True)
    distinct, counts = np.unique(values, return_counts=True)
    has_code = encode(encoding, distinct)[:, 0] > 0
    assert encoding.cardinalities == [1000] and has_code.sum() == 999
    assert counts[has_code].min() >= counts[~has_code].max()


# Numbers and dates that arrive as text

# fmt: off
NUMBERS = ["1", "1,5", "12 %", "1 234", "1\u202f234,5", "1.234,50 €", "$3", "-$1,200.50", "(3.5)",
           "3.5-", "\u22122", "1'234", "1e-3", "USD 12", "R$ 5,00"]
DATES = ["2024-01-31", "31.01.2024", "1/31/24", "2024/01/31 10:15", "2024-01-31T10:15:00+01:00",
         "31 Jan 2024", "January 31st, 2024", "31-Jan-24", "Wed, 31 Jan 2024 10:15:00 GMT", "10:15",
         "3:15 PM", "2 days 01:00:00"]
CATEGORIES = [["1st", "2nd"], ["18-25", "26-35"], ["1", "2", "3+"], ["January", "May"],
              ["<5", ">5"], ["02139", "10001"], ["36 months", "60 months"], ["2024 Q1", "2024 Q2"],
              ["1.2.3", "1.10.0"], ["10.0.0.1", "192.168.1.100"], [*"23456789JQKA", "10"],
              ["True", "False"], [f"A{i}" for i in range(30)], ["n/a", "?"], ["2010-11", "2011-12"]]
# fmt: on


@pytest.mark.parametrize("value", NUMBERS + DATES)
def test_numbers_and_dates_as_text_are_refused_unless_declared(value):
    column = [value, "n/a", None] * 2
    with pytest.raises(ValueError, match="'x' holds " + "dates" * (value in DATES)) as caught:
        learn(column)
    assert repr(value) in str(caught.value) and "categorical_features=['x']" in str(caught.value)
    assert learn(column, categorical=True) == learn(pd.Categorical(column))


@pytest.mark.parametrize("values", CATEGORIES)
def test_categories_that_look_like_numbers_pass(values):
    assert learn(values * 3).cardinalities == [len(values) + 1]


@pytest.mark.parametrize("word", ["n/a", "#DIV/0!", "call us", "12 or so"])
@pytest.mark.parametrize("convert", [str, float])
def test_the_one_word_among_numbers_is_shown(word, convert):
    with pytest.raises(ValueError, match=f"'x' holds numbers as text.*{word}"):
        learn([*map(convert, np.arange(5000) / 4), word])


@pytest.mark.parametrize("form", ["{} kg", "19{} Q1", "Jan 19{}", "19{}-01"])
def test_many_measures_or_periods_are_refused(form):
    with pytest.raises(ValueError, match=r"'x' holds .* as text"):
        learn([form.format(i) for i in range(40, 90)])


def test_the_remedies_give_the_clean_table():
    days = pd.date_range("2024-01-20", periods=30)
    clean = pd.DataFrame({"price": np.arange(30) * 100.5, "day": days})
    text = clean.to_csv(index=False, sep=";", decimal=",", date_format="%d.%m.%Y")
    with pytest.raises(ValueError, match=r"'price' holds numbers.*decimal="):
        TableEncoding.learn(pd.read_csv(io.StringIO(text), sep=";"))
    X = pd.read_csv(io.StringIO(text), sep=";", decimal=",")
    with pytest.raises(ValueError, match=r"'day' holds dates.*to_datetime"):
        TableEncoding.learn(X)
    X["day"] = pd.to_datetime(X["day"], format="%d.%m.%Y")
    assert TableEncoding.learn(X) == TableEncoding.learn(clean)
