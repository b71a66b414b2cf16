"""Files without frozen weights or training state."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from sklearn.base import clone
from torch import nn

import netwrap
from netwrap import NeuralNetClassifier
from netwrap.callbacks import EarlyStopping, Freeze, LRScheduler, WeightAveraging
from tests.support import classifier, weights

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
BACKBONE = 4 * 128 * 128  # bytes


class Tuned(nn.Module):
    def __init__(self, seed=0, frozen=True, table=None):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.stem, self.norm = nn.Linear(5, 128), nn.BatchNorm1d(128)
            self.wide, self.again = nn.Linear(128, 128), nn.Linear(128, 128, bias=False)
            table = torch.randn(128, 128) if table is None else torch.as_tensor(table)
            self.register_buffer("table", table, persistent=False)
        self.again.weight = self.wide.weight
        self.requires_grad_(not frozen).norm.requires_grad_()
        self.head = nn.Linear(128, 3)

    def forward(self, X):
        hidden = self.wide(self.norm(self.stem(X)).relu())
        return self.head(self.again(hidden) + hidden @ self.table / 100)


def saved(net, **options):
    net.save(buffer := io.BytesIO(), **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "params",
    [
        {"module": Tuned},
        {"module": Tuned()},
        {"module": Tuned, "module__table": np.eye(128, dtype=np.float32)[::-1].copy() * 2},
        {"module": Tuned(frozen=False), "callbacks": [Freeze(["stem.*", "wide.*"])]},
        {"module": Tuned, "callbacks": [EarlyStopping(), WeightAveraging()]},
    ],
)
def test_the_backbone_is_left_out_and_training_goes_on_exactly(blobs, params):
    net = NeuralNetClassifier(max_epochs=2, random_state=0, **params).fit(*blobs)
    content = saved(net, frozen=False)
    assert len(content) < BACKBONE < len(saved(net)) / 2
    loaded = clone(net).load(io.BytesIO(content))
    assert np.array_equal(loaded.predict_proba(blobs[0]), net.predict_proba(blobs[0]))
    assert loaded.module_.again.weight is loaded.module_.wide.weight
    for each in (net, loaded):
        each.partial_fit(*blobs)
    assert np.array_equal(weights(loaded.module_), weights(net.module_))


def test_other_frozen_weights_are_refused(blobs):
    content = saved(classifier(Tuned, max_epochs=1).fit(*blobs), frozen=False)
    with pytest.raises(ValueError, match="has others: module.stem.weight"):
        classifier(Tuned(seed=1)).load(io.BytesIO(content))
    with pytest.raises(ValueError, match="has others: a buffer"):
        classifier(Tuned(table=torch.eye(128))).load(io.BytesIO(content))
    with pytest.raises(ValueError, match="has others: module.wide.bias\\."):
        module = Tuned()
        module.wide.bias[3] += 1e-6
        classifier(module).load(io.BytesIO(content))


def test_weights_that_were_trained_and_then_frozen_stay(blobs):
    net = classifier(Tuned, module__frozen=False, max_epochs=1).fit(*blobs)
    net.module_.requires_grad_(False)
    loaded = netwrap.load(io.BytesIO(saved(net, frozen=False)), module=Tuned)
    assert np.array_equal(weights(loaded.module_), weights(net.module_))


def test_a_large_backbone_is_not_taken_for_a_lie(blobs):
    def large():
        module = nn.Linear(5, 3)
        module.register_buffer("backbone", torch.zeros(17 * 2**20))
        return module

    net = classifier(large, max_epochs=1).fit(*blobs)
    loaded = netwrap.load(io.BytesIO(saved(net, frozen=False)), module=large)
    assert loaded.score(*blobs) == net.score(*blobs)


def test_lora_is_within_twice_its_adapters(path):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 99}
    config = transformers.BertConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)

    def adapted(seed):
        torch.manual_seed(seed)
        base = transformers.BertForSequenceClassification(copy.deepcopy(config))
        torch.manual_seed(next(draws))  # as in each process that adds a head to a pretrained net
        base.classifier.reset_parameters()
        return peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", r=8))

    draws, tokens = iter(range(9)), np.random.default_rng(0).integers(0, 99, (32, 6))
    X, y = {"input_ids": tokens}, tokens[:, 0] % 2
    net = classifier(adapted(0), max_epochs=2).fit(X, y)
    adapters = sum(x.nbytes for name, x in net.module_.named_parameters() if "lora_" in name)
    net.save(path, training_state=False, frozen=False)
    assert path.stat().st_size < 2 * adapters
    loaded = netwrap.load(path, module=adapted(0))
    assert np.array_equal(loaded.predict_proba(X), net.predict_proba(X))
    with pytest.raises(ValueError, match="frozen weights were left out, and this net has others"):
        netwrap.load(path, module=adapted(1))


@pytest.mark.parametrize("route", ["save", "trim", "trim and pickle", "trim and save"])
def test_without_training_state_a_net_predicts_and_trains_on_afresh(blobs, route):
    callbacks = [WeightAveraging(), LRScheduler("StepLR", step_size=1, gamma=0.5)]
    net = classifier(max_epochs=2, module__hidden=(128, 128), callbacks=callbacks).fit(*blobs)
    expected = net.predict_proba(blobs[0])
    if route == "save":
        content = saved(net, training_state=False)
    else:
        content = (saved if "save" in route else pickle.dumps)(net.trim())
        assert net.optimizer_ is None and not net.callbacks_
    assert len(content) < 1.4 * BACKBONE
    if route != "trim":
        net = netwrap.load(io.BytesIO(content)) if "save" in route else pickle.loads(content)
    assert np.array_equal(net.predict_proba(blobs[0]), expected)
    net.partial_fit(*blobs)
    assert net.n_iter_ == 3 and all(x["step"] == 3 for x in net.optimizer_.state.values())
    assert net.history_[-1, "lr"] == 0.03
