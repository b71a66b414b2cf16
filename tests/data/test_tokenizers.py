"""Raw strings reach a Hugging Face tokenizer, in a Pipeline and a search."""

import functools

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import BertConfig, BertForSequenceClassification, PreTrainedTokenizerFast

from netwrap import NeuralNetClassifier

TEXTS = ["Very GOOD film", "bad film", "good", "very very bad"] * 8
LABELS = np.array(["yes", "no"] * 16)


def lowered(texts):
    return [text.lower() for text in np.ravel(texts)]


@pytest.fixture(scope="module")
def net():
    words = {word: i for i, word in enumerate(["[PAD]", "[UNK]", "good", "bad", "film", "very"])}
    backend = Tokenizer(models.WordLevel(words, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = BertConfig(vocab_size=6, intermediate_size=16, **sizes)
    return NeuralNetClassifier(
        functools.partial(BertForSequenceClassification, config),
        loader__collate_fn=functools.partial(tokenizer, padding=True, return_tensors="pt"),
        lr=0.02,
        max_epochs=20,
        random_state=0,
    )


def test_a_search_over_a_pipeline_of_strings(net):
    pipeline = make_pipeline(FunctionTransformer(lowered), net)
    search = GridSearchCV(pipeline, {"neuralnetclassifier__lr": [0.0, 0.02]}, cv=2)
    assert search.fit(pd.Series(TEXTS), LABELS).best_score_ == 1


def test_any_column_of_strings_will_do(net):
    texts = lowered(TEXTS)
    frames = [pd.DataFrame({"review": texts}), pl.DataFrame({"review": texts})]
    expected = net.fit(frames[0], LABELS).predict_proba(texts)
    for X in np.array(texts), pd.Series(texts), *frames:
        np.testing.assert_array_equal(net.predict_proba(X), expected)
    pairs = pd.DataFrame({"a": ["very good"], "b": ["film"]})
    net.fit(pd.DataFrame({"a": texts, "b": texts}), LABELS)
    assert net.encode(pairs)["input_ids"].tolist() == [[5, 2, 4]]
