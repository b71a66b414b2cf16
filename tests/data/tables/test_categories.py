import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tests.data.tables.support import encode, learn

pytestmark = pytest.mark.filterwarnings("error")


# Codes

LABELS = [None, "a", "b", "c", "d", "7", "07", "7.0"]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(LABELS), st.booleans()), min_size=1, max_size=25))
def test_a_value_has_a_code_of_its_own_only_if_it_trained(pairs):
    column = [label for label, _ in pairs]
    rows = [i for i, (_, trains) in enumerate(pairs) if trains or not i]
    encoding = learn(column, True, rows=rows)
    assert encoding.cardinalities == learn(column, True).cardinalities
    trained = set(encode(encoding, column)[rows, 0])
    assert trained <= set(range(encoding.cardinalities[0]))
    assert set(encode(encoding, [*LABELS, "new"])[:, 0]) == trained | {0}
    assert encoding.encoders[0].has_rare_values == (0 in trained) or encoding.cardinalities == [1]


def test_new_rare_and_newly_missing_values_are_unknown():
    later = ["a", "b", "c", "new", None]
    for encoding in learn(list("aabbbc")), learn(list("aabbbcc"), rows=range(5)):
        assert_array_equal(encode(encoding, later)[:, 0], [1, 2, 0, 0, 0])


def test_the_case_matters_only_if_fit_saw_both():
    later = ["verified", "VERIFIED", "Verified", "STRASSE", "us", "US", "Us"]
    encoding = learn(["Verified", "Straße", "US", "us"] * 2)
    assert_array_equal(encode(encoding, later)[:, 0], [3, 3, 3, 1, 4, 2, 0])


@pytest.mark.parametrize("n_rows", [6, 600])
def test_bins_are_the_same_beside_a_missing_value(n_rows):
    values = np.resize([5.0, 15, 25], n_rows)
    encoding = learn(pd.cut(values, [0, 10, 20, 30]))
    later = pd.cut([5, 15, np.nan, 25], [0, 10, 20, 30])
    assert_array_equal(encode(encoding, later)[:, 0], [1, 2, 0, 3])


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


@pytest.mark.parametrize("later", [[True], [1, 2] * 10])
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
