"""Fine-tuning without a subclass. The slow tests download two models from Hugging Face."""

import re
import runpy
from collections import UserDict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.datasets import load_sample_images
from sklearn.model_selection import cross_val_score
from torch import nn

from netwrap import NeuralNetClassifier, Rows
from netwrap.callbacks import Freeze

EXAMPLE = Path(__file__).parents[2] / "examples" / "fine_tune.py"


@dataclass
class Output:
    pooled: torch.Tensor
    logits: torch.Tensor
    loss: None = None


class TextClassifier(nn.Module):
    """Takes and returns what a Hugging Face sequence classifier does."""

    def __init__(self):
        super().__init__()
        self.embeddings = nn.Embedding(10, 8)
        self.encoder = nn.Linear(8, 8)
        self.classifier = nn.Linear(8, 2)

    def forward(self, input_ids, attention_mask):
        assert input_ids.dtype == attention_mask.dtype == torch.int64
        hidden = self.encoder(self.embeddings(input_ids)).tanh() * attention_mask[..., None]
        pooled = hidden.sum(1) / attention_mask.sum(1, keepdim=True)
        return Output(pooled, self.classifier(pooled))


@pytest.fixture
def encoded():
    """As from a tokenizer. The padding holds the other class's words."""
    rng = np.random.default_rng(0)
    y = np.arange(60) % 2
    mask = np.arange(6) < rng.integers(1, 4, size=(60, 1))
    ids = rng.integers(5, size=(60, 6)) + 5 * (y[:, None] == mask)
    fields = {"input_ids": torch.tensor(ids), "attention_mask": torch.tensor(mask).long()}
    return UserDict(fields), np.array(["bad", "good"])[y]


def fine_tuner(module, frozen, **params):
    defaults = {
        "optimizer": torch.optim.AdamW,
        "callbacks": [Freeze(frozen)],
        "precision": "bf16-mixed",
        "random_state": 0,
    }
    return NeuralNetClassifier(module, **defaults | params)


def changed(net, module):
    before = module.state_dict()
    return {k for k, v in net.module_.state_dict().items() if not v.cpu().equal(before[k])}


def test_fine_tuning_equals_a_plain_loop(encoded):
    X, y = encoded
    module = TextClassifier()
    options = {"lr": 0.01, "param_groups": [("classifier.*", {"lr": 0.1})], "device": "cpu"}
    net = fine_tuner(module, "embeddings.*", max_epochs=30, shuffle=False, **options).fit(X, y)
    assert {name.partition(".")[0] for name in changed(net, module)} == {"encoder", "classifier"}

    head = {"params": module.classifier.parameters(), "lr": 0.1}
    optimizer = torch.optim.AdamW([{"params": module.encoder.parameters()}, head], lr=0.01)
    for _ in range(30):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = nn.functional.cross_entropy(module(**X).logits, torch.tensor(y == "good").long())
        loss.backward()
        optimizer.step()
    torch.testing.assert_close(net.module_.state_dict(), module.state_dict(), atol=1e-3, rtol=0)
    assert net.forward(X).logits.dtype == torch.bfloat16
    assert net.predict_proba(X).dtype == np.float32
    np.testing.assert_array_equal(net.predict(X), y)


def test_tokenized_text_is_validated_and_cross_validated(encoded):
    X, y = encoded
    net = fine_tuner(TextClassifier, "encoder.*", lr=0.1, max_epochs=15, scoring="accuracy")
    assert net.fit(X, y).history_[-1, "valid_accuracy"] == 1
    assert cross_val_score(net, Rows(X), y, cv=2).min() > 0.9


@pytest.mark.slow
def test_distilbert(tmp_path):
    pytest.importorskip("transformers")
    script = runpy.run_path(str(EXAMPLE), run_name="__main__")
    net, module, X = script["net"], script["module"], script["X_test"]
    assert net.score(X, script["y_test"]) > 0.85
    moved = changed(net, module)
    assert all(re.match(r"distilbert.transformer.layer.5|pre_class|class", k) for k in moved)
    assert {"classifier.weight", "distilbert.transformer.layer.5.ffn.lin1.weight"} <= moved
    assert net.forward(X).logits.shape == (len(X["input_ids"]), 2)
    net.save(tmp_path / "model.pt")
    loaded = NeuralNetClassifier(**net.get_params()).load(tmp_path / "model.pt")
    np.testing.assert_array_equal(loaded.predict_proba(X), net.predict_proba(X))


@pytest.mark.slow
def test_resnet():
    transformers = pytest.importorskip("transformers")
    module = transformers.AutoModelForImageClassification.from_pretrained(
        "microsoft/resnet-50", num_labels=2, ignore_mismatched_sizes=True
    )
    # Patches of scikit-learn's two photographs, a temple and a flower.
    photos, rng = load_sample_images().images, np.random.default_rng(0)
    corners = rng.integers((100, 180), (260, 380), size=(48, 2))
    X = np.array([photos[i % 2][r : r + 64, c : c + 64] for i, (r, c) in enumerate(corners)])
    X = ((X / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(0, 3, 1, 2)
    y = np.array(["temple", "flower"] * 24)

    frozen = ["resnet.embedder.*", "resnet.encoder.stages.[0-2].*"]
    options = {"lr": 1e-4, "param_groups": [("classifier.*", {"lr": 1e-2})], "batch_size": 8}
    net = fine_tuner(module, frozen, max_epochs=4, **options).fit(X[:32], y[:32])
    accuracy = net.score(X[32:], y[32:])
    print(f"Accuracy on new patches: {accuracy:.2f}")
    assert accuracy > 0.85
    moved = changed(net, module)  # running statistics included
    assert all(name.startswith(("resnet.encoder.stages.3", "classifier")) for name in moved)
    assert "resnet.encoder.stages.3.layers.0.layer.0.convolution.weight" in moved
