import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression

from netwrap._data.tables import text
from netwrap._data.tables.encoding import TableEncoding
from tests.data.tables.support import encode, learn, table

pytestmark = pytest.mark.filterwarnings("error")

WORDS = [a + b + c for a in "bdgklm" for b in "aeiou" for c in "nrt"]


def sentences(n_rows, n_words, words=WORDS, space=" "):
    """Random texts, of which every other one starts with the same words."""
    rng = np.random.default_rng(0)
    chosen = rng.choice(words[1:], (n_rows, n_words))
    chosen[::2, : 1 + n_words // 4] = words[: 1 + n_words // 4]
    return [space.join(row) for row in chosen]


@pytest.mark.parametrize(
    "texts",
    [
        sentences(400, 12),
        sentences(400, 3),
        sentences(400, 6, list(map(chr, range(0x4E00, 0x4E30))), ""),
    ],
)
def test_free_text_is_found_and_its_words_can_be_learned(texts):
    encoding = learn(texts, rows=range(300))
    assert encoding.describe()[0]["kind"] == "text"
    numbers, y = encode(encoding, texts), np.arange(400) % 2
    assert LogisticRegression().fit(numbers[:300], y[:300]).score(numbers[300:], y[300:]) > 0.85
    assert encoding.plain_features == list(range(encoding.in_features))


def test_the_outputs_are_the_main_directions_of_tf_idf():
    texts = sentences(100, 12)
    matrix = TfidfVectorizer(min_df=2, ngram_range=(1, 2), sublinear_tf=True).fit_transform(texts)
    first = matrix @ np.linalg.svd(matrix.toarray())[2][0]
    assert abs(np.corrcoef(encode(learn(texts), texts)[:, 0], first)[0, 1]) > 0.99


def test_case_accents_blocks_and_json_change_nothing(monkeypatch):
    texts = [f"{each} café" for each in sentences(100, 12)] + [None]
    encoding = learn(texts)
    expected = encode(encoding, texts)
    loaded = TableEncoding.from_state(json.loads(json.dumps(encoding.state())))
    monkeypatch.setitem(text._SAMPLE_CHARACTERS, "word", 500)
    respelled = [each and each.upper().replace("É", "E\u0301") for each in texts]
    assert_allclose(encode(loaded, respelled), expected, atol=1e-6)
    assert_array_equal(encode(encoding, ["unknown words"]), expected[-1:])


@pytest.mark.parametrize("form", ["user {}", "{:08x}-e29b-41d4", "name{}@example.org"])
def test_ids_stay_ignored_unless_they_are_named(form):
    X = table([form.format(i * 7919) for i in range(100)])
    with pytest.warns(UserWarning, match="ignored.*text_features"):
        assert TableEncoding.learn(X).describe()[0]["kind"] == "ignored"
    assert TableEncoding.learn(X, text_features=["x"]).describe()[0]["kind"] == "text"


def test_frequent_phrases_are_categories():
    assert learn(sentences(40, 5) * 10).cardinalities == [41]


def test_text_features_replaces_the_search():
    X = pd.DataFrame({"a": sentences(50, 9), "b": sentences(50, 10)})
    with pytest.warns(UserWarning, match="'a' are ignored"):
        kinds = [each["kind"] for each in TableEncoding.learn(X, None, ["b"]).describe()]
    assert kinds == ["ignored", "text"]
    with pytest.raises(ValueError, match="in both"):
        TableEncoding.learn(X, ["b"], ["b"])


@pytest.mark.parametrize("column", [[None] * 3, ["", "a", "b"], ["same words"] * 3])
def test_named_text_may_have_nothing_to_learn(column):
    encoding = TableEncoding.learn(table(column), text_features=["x"])
    assert np.isfinite(encode(encoding, [*column, "other words"])).all()


def test_too_much_text_is_refused_before_any_is_learned(monkeypatch):
    texts = sentences(50, 9)
    encoding = learn(texts)
    monkeypatch.delattr(text.TextEncoder, "_new_vectorizer")
    long = [*texts, "word " * 20_001]
    for call in (lambda: learn(long), lambda: encode(encoding, long)):
        with pytest.raises(ValueError, match="'x' has a text of 100,004 characters"):
            call()
    with pytest.raises(ValueError, match="21 columns of free text"):
        TableEncoding.learn(pd.DataFrame(dict.fromkeys(range(21), texts)))


def test_a_stock_phrase_in_most_rows_does_not_hide_the_text():
    words = np.random.default_rng(0).choice(["slow", "kind", "late", "cold", "good"], (200, 6))
    texts = [*map(" ".join, words), *["No comment"] * 1800]
    assert learn(texts).describe()[0]["kind"] == "text"
