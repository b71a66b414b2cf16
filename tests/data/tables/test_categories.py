import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tests.data.tables.support import encode, learn

pytestmark = pytest.mark.filterwarnings("error")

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
