"""Numbers that arrive as text are refused, and what only looks like them is not."""

import io

import numpy as np
import pandas as pd
import pytest

from netwrap._data.tables.encoding import TableEncoding
from tests.data.tables.support import learn

pytestmark = pytest.mark.filterwarnings("error")

# fmt: off
NUMBERS = ["1", "1,5", "12 %", "1 234", "1\u202f234,5", "1.234,50 €", "$3", "-$1,200.50", "(3.5)",
           "3.5-", "\u22122", "1'234", "1e-3", "USD 12", "R$ 5,00"]
CATEGORIES = [["1st", "2nd"], ["18-25", "26-35"], ["1", "2", "3+"], ["January", "May"],
              ["<5", ">5"], ["02139", "10001"], ["36 months", "60 months"], ["2024 Q1", "2024 Q2"],
              ["1.2.3", "1.10.0"], ["10.0.0.1", "192.168.1.100"], [*"23456789JQKA", "10"],
              ["True", "False"], [f"A{i}" for i in range(30)], ["n/a", "?"], ["2010-11", "2011-12"]]
# fmt: on


@pytest.mark.parametrize("value", [*NUMBERS, "2 days 01:00:00"])
def test_numbers_as_text_are_refused_unless_declared(value):
    column = [value, "n/a", None] * 2
    with pytest.raises(ValueError, match="'x' holds .* as text") as caught:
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


def test_many_measures_are_refused():
    with pytest.raises(ValueError, match="'x' holds numbers as text"):
        learn([f"{i} kg" for i in range(40, 90)])


def test_one_error_names_all_columns_and_its_remedies_give_the_clean_table():
    clean = pd.DataFrame({"price": np.arange(9) * 100.5, "day": pd.date_range("2024", periods=9)})
    clean["due"] = clean["day"] + pd.Timedelta(days=1)
    text = clean.to_csv(index=False, sep=";", decimal=",", date_format="%d.%m.%Y")
    named = r"(?s)'price' holds numbers.*'day' holds dates.*'due'.*decimal=.*to_datetime"
    with pytest.raises(ValueError, match=named):
        TableEncoding.learn(pd.read_csv(io.StringIO(text), sep=";"))
    X = pd.read_csv(io.StringIO(text), sep=";", decimal=",")
    for name in ("day", "due"):
        X[name] = pd.to_datetime(X[name], format="%d.%m.%Y")
    assert TableEncoding.learn(X) == TableEncoding.learn(clean)
