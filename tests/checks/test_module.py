import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from netwrap import NeuralNet, NeuralNetClassifier
from tests.checks.support import QUIET, one, refused
from tests.support import classifier, stack

pytestmark = QUIET


# Weights and layers


class Holding(nn.Module):
    def __init__(self, hold):
        super().__init__()
        self.layers = hold(nn.Linear(5, 5))
        self.head = nn.Linear(5, 3)

    def forward(self, X):
        return self.head(self.layers[0](X + X.new_zeros(5, requires_grad=True)))


@pytest.mark.cpu
@pytest.mark.parametrize("hold", [lambda layer: [layer], lambda layer: {0: layer}])
def test_weights_that_nothing_trains_are_refused(hold, blobs):
    with refused("unregistered_weights", "never be trained"):
        classifier(Holding(hold), max_epochs=1).fit(*blobs)
    for remedy in (lambda x: nn.ModuleList([x]), lambda x: hold(x.requires_grad_(False))):
        assert classifier(Holding(remedy)).fit(*blobs).score(*blobs) > 0.9


@pytest.mark.cpu
def test_so_is_a_layer_that_each_call_makes_anew_but_not_one_that_the_first_call_makes(blobs):
    class Late(nn.Module):
        def __init__(self, once):
            super().__init__()
            self.once = once
            self.head = None

        def forward(self, X):
            if self.head is None or not self.once:
                self.head = nn.Linear(X.shape[1], 3)
            return self.head(X)

    with refused("unregistered_weights"):
        classifier(Late(once=False)).fit(*blobs)
    assert classifier(Late(once=True)).fit(*blobs).score(*blobs) > 0.95


class Blocks(nn.Module):
    """Runs two blocks in a way of the test's, and has a head that it never uses."""

    def __init__(self, run_first, run_second=lambda block, x: block(x)):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(5, 16), nn.ReLU())
        self.second = nn.Sequential(nn.Linear(16, 16), nn.ReLU())
        self.head = nn.Linear(16, 3)
        self.pooler = nn.Linear(16, 16)
        self.run_first = run_first
        self.run_second = run_second

    def forward(self, X):
        if not self.training:
            return self.head(self.second(self.first(X)))
        return self.head(self.run_second(self.second, self.run_first(self.first, X)))


def reentrant(block, x):
    return checkpoint(block, x, use_reentrant=True)


def without_gradients(block, x):
    with torch.no_grad():
        return block(x)


@pytest.mark.cpu
def test_a_reentrant_checkpoint_on_the_first_block_is_refused(blobs):
    for module in (Blocks(reentrant), Blocks(reentrant, reentrant)):
        with refused("no_gradient", "'first.0.weight' would never get a gradient"):
            classifier(module).fit(*blobs)
    module = Blocks(lambda block, x: checkpoint(block, x, use_reentrant=False))
    trained = classifier(module).fit(*blobs).module_
    assert not trained.first[0].weight.equal(module.first[0].weight)


@pytest.mark.cpu
@pytest.mark.parametrize(
    "runs",
    [
        (lambda block, x: block(x), reentrant),
        (lambda block, x: reentrant(block, x.requires_grad_()),),
        (without_gradients,),
        (lambda block, x: block(x).detach(),),
    ],
)
def test_later_checkpoints_stopped_gradients_and_unused_heads_pass(runs, blobs):
    assert classifier(Blocks(*runs)).fit(*blobs).score(*blobs) > 0.95


@pytest.mark.cpu
@pytest.mark.xdist_group("transformers")
def test_adapters_behind_frozen_embeddings_and_the_remedy():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_embd=8, n_layer=1, n_head=2, n_positions=8, vocab_size=9, use_cache=False)
    module = GPT2LMHeadModel(config)
    module.gradient_checkpointing_enable({"use_reentrant": True})
    module.disable_input_require_grads()
    module.transformer.wte.requires_grad_(False)
    module.transformer.wpe.requires_grad_(False)
    ids = torch.randint(9, (8, 6))
    with refused("no_gradient", "transformer.h.0"):
        NeuralNet(module, criterion="module", max_epochs=1).fit(ids, ids)
    module.gradient_checkpointing_enable({"use_reentrant": False})
    trained = NeuralNet(module, criterion="module", max_epochs=1).fit(ids, ids).module_
    assert not trained.transformer.h[0].mlp.c_fc.weight.equal(
        module.transformer.h[0].mlp.c_fc.weight
    )


class Sequential(nn.Module):
    def __init__(self, layer, run):
        super().__init__()
        self.layer = layer
        self.run = run
        self.head = nn.LazyLinear(3)

    def forward(self, X):
        return self.head(self.run(self.layer, X).flatten(1))


def steps(X):
    """As many steps as the dry run has rows."""
    return X[:, None].expand(-1, 8, -1)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("layer", "run"),
    [
        (nn.GRU(5, 4), lambda layer, X: layer(steps(X)[:, :3])[0][:, -1]),
        (nn.LSTM(5, 4), lambda layer, X: layer(steps(X))[0]),
        (nn.GRU(5, 4, batch_first=True), lambda layer, X: layer(X)[0]),
        (nn.TransformerEncoderLayer(5, 1, 4), lambda layer, X: layer(steps(X))),
    ],
)
def test_a_sequence_that_runs_over_shuffled_rows_is_refused(layer, run, blobs):
    net = classifier(Sequential(layer, run), max_epochs=1)
    dataset = TensorDataset(*map(torch.tensor, blobs))
    for data in (blobs, [dataset], [DataLoader(dataset, 16, shuffle=True)]):
        with refused("batch_first", "batch_first=True"):
            net.fit(*data)
    net.fit(DataLoader(dataset, 16))
    net.set_params(shuffle=False).fit(*blobs)


def along_both_axes(layers, X):
    within = layers[0](steps(X).transpose(0, 1)).transpose(0, 1)
    return layers[1](within)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("layer", "run"),
    [
        (nn.LSTM(5, 4, batch_first=True), lambda layer, X: layer(steps(X))[0]),
        (nn.GRU(5, 4), lambda layer, X: layer(steps(X).transpose(0, 1))[0][-1]),
        (nn.MultiheadAttention(5, 1), lambda layer, X: layer(X, *[torch.eye(5).to(X)] * 2)[0]),
        # Attention between rows, as in a set transformer and in SAINT.
        (nn.MultiheadAttention(5, 1), lambda layer, X: layer(X, X, X)[0]),
        (nn.TransformerEncoderLayer(5, 1, 4), lambda layer, X: layer(X[:, None])),
        (nn.TransformerEncoderLayer(5, 1, 4, batch_first=True), lambda layer, X: layer(X[None])[0]),
        (nn.ModuleList(nn.TransformerEncoderLayer(5, 1, 4) for _ in range(2)), along_both_axes),
    ],
)
def test_sequences_within_a_row_and_attention_between_rows_pass(layer, run, blobs):
    assert classifier(Sequential(layer, run), max_epochs=1).fit(*blobs).n_iter_ == 1


@pytest.mark.cpu
def test_so_does_a_batch_that_is_collated_with_time_first(blobs):
    module = Sequential(nn.GRU(5, 4), lambda layer, X: layer(X)[0][-1])
    net = classifier(module, loader__collate_fn=nn.utils.rnn.pad_sequence)
    sequences = list(steps(torch.tensor(blobs[0])))
    assert net.fit(sequences, blobs[1]).score(sequences, blobs[1]) > 0.9


# The output


@pytest.mark.parametrize("last", [nn.Softmax(0), nn.LogSoftmax(0)])
def test_a_softmax_across_rows_is_refused(last, blobs):
    for kind in (NeuralNet, NeuralNetClassifier):
        with refused("softmax_axis", "does not run over the classes"):
            kind(stack(last), max_epochs=1).fit(*blobs)
    with refused("softmax_axis"):
        classifier(stack(last), criterion=lambda out, y: F.cross_entropy(out, y)).fit(*blobs)
    assert classifier(stack(type(last)(1))).fit(*blobs).score(*blobs) > 0.95


@pytest.mark.parametrize("criterion", [nn.MSELoss, nn.L1Loss, F.huber_loss])
def test_classes_under_a_regression_loss_need_probabilities(criterion, blobs):
    with refused("output_kind", "End the module in a softmax"):
        classifier(criterion=criterion).fit(*blobs)
    net = classifier(stack(nn.Softmax(1)), criterion=criterion, max_epochs=15).fit(*blobs)
    assert net.score(*blobs) > 0.95
    assert np.median(net.predict_proba(blobs[0]).max(1)) > 0.9


@pytest.mark.parametrize("last", [nn.LogSigmoid(), nn.ReLU(), nn.Softplus()])
def test_a_logit_that_keeps_its_sign_is_refused(last, blobs):
    X, y = blobs
    with refused("one_sided_logit", "never (positive|negative)"):
        classifier(one(last)).fit(X, y == 0)
    with refused("one_sided_logit"):
        classifier(stack(last)).fit(X, (X[:, :3] > 1).astype(int))
    assert classifier(stack(last)).fit(X, y).score(X, y) > 0.6  # a softmax takes any sign


@pytest.mark.parametrize("start", [-5.0, 0.0, 5.0])
@pytest.mark.parametrize("last", [nn.Identity(), nn.Tanh(), nn.Sigmoid(), nn.LeakyReLU(0.3)])
def test_a_single_output_that_only_begins_on_one_side_passes(last, start, blobs):
    module = one(last)
    nn.init.constant_(module[2].bias, start)
    assert classifier(module, max_epochs=1).fit(blobs[0], blobs[1] == 0).n_iter_ == 1


class Reordered(nn.Module):
    def __init__(self, module, classes):
        super().__init__()
        self.module = module
        self.order = np.argsort(classes).tolist()

    def forward(self, X):
        return self.module(X)[:, self.order]


@pytest.mark.parametrize("classes", [["spam", "ham"], ["b", "c", "a"], [2, 1, 0]])
def test_a_trained_module_with_unsorted_classes(classes, blobs):
    X = blobs[0]
    columns = blobs[1] % len(classes)
    y = np.array(classes)[columns]
    trained = classifier(stack(out_features=len(classes))).fit(X, columns).module_
    net = classifier(trained, classes=classes, max_epochs=1)
    for call in (net.initialize, lambda: net.initialize(X, y), lambda: net.fit(X, y)):
        with refused("class_order", "not sorted"):
            call()
    remedy = classifier(Reordered(trained, classes), classes=sorted(classes)).initialize()
    assert remedy.score(X, y) > 0.95


def test_an_untrained_module_takes_classes_in_any_order(blobs, path):
    X, y = blobs
    for seed in range(5):
        torch.manual_seed(seed)
        net = classifier(nn.Linear(5, 3), classes=[2, 0, 1]).fit(X, y)
        assert net.score(X, y) > 0.9
    net.save(path)
    assert classifier(nn.Linear(5, 3), classes=[2, 0, 1]).load(path).score(X, y) > 0.9
    classifier(stack()).partial_fit(X, y, classes=[2, 0, 1])
