"""The dry run is cheap, leaves no trace, and keeps made-up input off a GPU."""

import copy
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from netwrap import NeuralNet, NeuralNetClassifier, NeuralNetRegressor
from netwrap.callbacks import Callback
from tests import simulated_device
from tests.checks.support import QUIET
from tests.support import classifier, stack, weights

pytestmark = QUIET


class Reached(Exception):
    pass


class BeforeTheFirstStep(Callback):
    """Shows the fit's modules to a function, and ends the fit."""

    def __init__(self, function):
        self.function = function

    def on_batch_begin(self, ctx, batch):
        self.function(ctx.modules["module"])
        raise Reached


def set_up(net, *data, then=lambda module: None):
    with pytest.raises(Reached):
        net.set_params(callbacks=[BeforeTheFirstStep(then)]).fit(*data)


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(10, 4)
        self.rnn = nn.LSTM(4, 4, batch_first=True)
        self.head = nn.Linear(4, 2)

    def forward(self, tokens):
        return self.head(self.rnn(self.embedding(tokens))[0][:, -1])


@pytest.mark.parametrize(
    ("kind", "module", "most"),
    [
        (NeuralNetClassifier, stack(out_features=2), 3),
        (NeuralNetClassifier, stack(out_features=2, middle=[nn.BatchNorm1d(16)]), 4),
        (NeuralNetClassifier, stack(nn.Softmax(1), out_features=2), 5),
        (NeuralNetClassifier, stack(nn.Sigmoid(), out_features=1), 6),
        (NeuralNetClassifier, stack(out_features=1), 5),
        (NeuralNetClassifier, Words(), 6),
        (NeuralNetRegressor, stack(out_features=1), 5),
    ],
)
def test_the_module_runs_only_a_few_times_before_its_first_step(kind, module, most, blobs):
    calls = []
    module = copy.deepcopy(module)
    module.register_forward_pre_hook(lambda layer, inputs: calls.append(len(inputs[0])))
    X = (
        np.random.default_rng(0).integers(10, size=(300, 5))
        if isinstance(module, Words)
        else blobs[0]
    )
    set_up(kind(module), X, blobs[1] % 2)
    assert 0 < len(calls) <= most and max(calls) == 8


class Restless(nn.Module):
    """Changes all kinds of state in training mode, as contrastive models do."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(5, 3)
        self.teacher = nn.Linear(5, 3).requires_grad_(False)
        self.norm = nn.BatchNorm1d(3)
        self.config = types.SimpleNamespace(calls=0)
        self.encoder.weight.register_hook(self.note_gradient)
        self.gradients = []
        self.state = {"sizes": [], "total": torch.zeros(())}

    def note_gradient(self, gradient):
        self.gradients.append(gradient)

    def forward(self, X):
        self.config.calls += 1
        self.state["sizes"].append(len(X))
        self.state["total"].add_(len(X))
        if self.training:
            self.teacher.weight.data.lerp_(self.encoder.weight.data, 0.1)
            self.encoder.bias.data = self.encoder.bias.data + 1
        return self.norm(self.encoder(X.mul_(2)) + self.teacher(X)).softmax(1)


def test_no_state_changes_before_the_first_step(blobs):
    module = Restless()

    def compare(built):
        np.testing.assert_array_equal(weights(built), weights(module))
        assert built.state == {"sizes": [], "total": 0}
        assert built.config.calls == 0 and built.gradients == []
        assert all(parameter.grad is None for parameter in built.parameters())

    set_up(classifier(module, criterion=lambda p, y: F.nll_loss(p.log(), y)), *blobs, then=compare)


def saved_bytes(function):
    """Return how much a function's autograd graphs save for their backward passes."""
    sizes = []

    def pack(tensor):
        if not isinstance(tensor, nn.Parameter):
            sizes.append(tensor.nbytes)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        function()
    return sum(sizes)


@pytest.mark.cpu
@pytest.mark.xdist_group("transformers")
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_model_that_checkpoints_saves_no_more_than_in_a_step(is_frozen):
    from peft import PromptTuningConfig, get_peft_model
    from transformers import GPT2Config, GPT2ForSequenceClassification

    sizes = {"n_embd": 16, "n_layer": 4, "n_head": 2, "vocab_size": 20, "n_positions": 80}
    config = GPT2Config(**sizes, pad_token_id=0, use_cache=False)
    module = GPT2ForSequenceClassification(config).eval()  # as from_pretrained leaves it
    module.gradient_checkpointing_enable({"use_reentrant": False})
    if is_frozen:
        module = get_peft_model(
            module, PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2)
        )
    X, y = {"input_ids": torch.randint(1, 20, (8, 64))}, torch.arange(8) % 2
    plain = copy.deepcopy(module).train()
    of_step = saved_bytes(lambda: F.cross_entropy(plain(**X).logits, y))
    assert saved_bytes(lambda: plain.eval()(**X)) > 5 * of_step
    net = NeuralNetClassifier(module, batch_size=8, max_epochs=1, lr=0.1)
    assert saved_bytes(lambda: set_up(net, X, y)) <= of_step
    assert saved_bytes(lambda: net.set_params(callbacks=None).fit(X, y)) <= 2 * of_step


def test_a_large_frozen_part_is_never_copied(blobs):
    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone = nn.Sequential(nn.Linear(5, 200), nn.Linear(200, 200))
            self.backbone.requires_grad_(False)
            self.head = nn.Linear(200, 1)

        def forward(self, X):
            addresses.add(self.backbone[1].weight.data_ptr())
            return self.head(self.backbone(X)).sigmoid()

    addresses = set()
    net = classifier(Adapted, max_epochs=1).fit(blobs[0], blobs[1] == 0)
    assert net.output_ == "probabilities" and len(addresses) == 1


class TimeFirst(nn.Module):
    """Picks each row's last step by its length, which a cut along the first axis would break."""

    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(2, 4)
        self.head = nn.Linear(4, 2)

    def forward(self, steps, lengths):
        states = self.rnn(steps)[0]
        return self.head(states[lengths - 1, torch.arange(len(lengths), device=steps.device)])


class Positions(nn.Module):
    """Has as many classes as positions, so that only a longer input tells their axis."""

    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(10, 3)
        self.positions = nn.Embedding(3, 3)

    def forward(self, tokens):
        return self.tokens(tokens) + self.positions(
            torch.arange(tokens.shape[1], device=tokens.device)
        )


@pytest.mark.cuda
def test_made_up_input_never_reaches_the_gpu():
    def time_first(rows):
        lengths = torch.tensor([len(row) for row in rows])
        return nn.utils.rnn.pad_sequence([torch.as_tensor(row) for row in rows]), lengths

    rows = [np.full((8 - row % 3, 2), row % 2, "f") for row in range(32)]
    net = classifier(TimeFirst(), loader__collate_fn=time_first, device="cuda", max_epochs=1)
    net.fit(rows, np.arange(32) % 2)

    tokens = torch.randint(10, (32, 3))
    with pytest.raises(ValueError, match="class_axis"):
        classifier(Positions(), device="cuda").fit(tokens, tokens % 3)
    classifier(Positions(), class_axis=-1, device="cuda", max_epochs=1).fit(tokens, tokens % 3)
    assert not simulated_device.has_asserted()


@pytest.mark.cpu
def test_a_loader_of_time_first_windows_passes():
    class Language(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(10, 4)
            self.rnn = nn.GRU(4, 10)

        def forward(self, words):
            return self.rnn(self.embedding(words))[0]

    words = (torch.arange(400) % 10).view(4, -1).T
    windows = list(zip(words[:-1].split(9), words[1:].split(9), strict=True))
    net = NeuralNet(Language(), lr=0.1, max_epochs=5).fit(DataLoader(windows, batch_size=None))
    assert net.history_[-1, "train_loss"] < net.history_[0, "train_loss"]
