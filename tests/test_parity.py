"""The loop against a plain PyTorch loop, and the options that must not change its result."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.utils.class_weight import compute_sample_weight
from torch import nn, optim
from torch.nn import functional as F

from netwrap import NeuralNet
from netwrap.callbacks import Callback
from tests.support import Spy, classifier, seen, stack, weights

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def plain_loop(module, optimizer, X, y, weight=None, *, epochs=3, clip=None, before_epoch=None):
    X, y, losses = torch.tensor(X), torch.tensor(y), []
    weight = torch.ones(len(X)) if weight is None else torch.tensor(weight).float()
    for epoch in range(epochs):
        if before_epoch:
            before_epoch(module, optimizer, epoch + 1)
        total = 0.0
        for rows, labels, w in zip(X.split(64), y.split(64), weight.split(64), strict=True):
            optimizer.zero_grad()
            loss = (F.cross_entropy(module(rows), labels, reduction="none") * w).sum() / w.sum()
            loss.backward()
            if clip:
                nn.utils.clip_grad_norm_(module.parameters(), clip)
            optimizer.step()
            total += loss.item() * w.sum().item()
        losses.append(total / weight.sum().item())
    return losses


def unshuffled(module, **params):
    return classifier(module, **{"shuffle": False, "batch_size": 64, "max_epochs": 3} | params)


def assert_same(net, module, losses):
    np.testing.assert_allclose(net.history_[:, "train_loss"], losses, atol=1e-5)
    np.testing.assert_allclose(weights(net.module_), weights(module), atol=1e-5)


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (optim.SGD, {"momentum": 0.9}),
        (optim.Adam, {}),
        (optim.Adam, {"weight_decay": 0.1, "betas": (0.5, 0.9), "eps": 1e-3}),
        (optim.Adam, {"amsgrad": True}),
        (optim.AdamW, {"weight_decay": 0.1}),
        (optim.Adadelta, {}),
        (optim.Adagrad, {}),
    ],
)
def test_equals_a_plain_loop(optimizer, options, blobs):
    module, settings = stack(), {f"optimizer__{key}": value for key, value in options.items()}
    net = unshuffled(module, optimizer=optimizer, lr=0.01, **settings).fit(*blobs)
    losses = plain_loop(module, optimizer(module.parameters(), lr=0.01, **options), *blobs)
    assert_same(net, module, losses)


@pytest.mark.parametrize("optimizer", [optim.Adam, optim.AdamW])
def test_the_direct_kernel_call_is_torchs_fused_step_bit_for_bit(optimizer, blobs):
    module = stack()
    net = unshuffled(module, optimizer=optimizer).fit(*blobs)
    plain_loop(module, optimizer(module.parameters(), lr=0.03, fused=True), *blobs)
    assert (weights(net.module_) == weights(module)).all()


def test_weights_clipping_groups_and_batch_norm_equal_a_plain_loop(blobs):
    X, y = blobs[0], np.minimum(blobs[1], 1)
    module, weight = stack(out_features=2, middle=[nn.BatchNorm1d(16)]), 0.1 + X[:, 4] ** 2
    net = unshuffled(
        module,
        optimizer=optim.SGD,
        optimizer__weight_decay=0.1,
        param_groups=[("*.bias", {"weight_decay": 0, "lr": 0.1})],
        clip_grad_norm=0.5,
        class_weight={0: 3, 1: 1},
    ).fit(X, y, weight)
    biases = [module[i].bias for i in (0, 1, 3)]
    groups = [{"params": [module[i].weight for i in (0, 1, 3)], "weight_decay": 0.1}]
    optimizer = optim.SGD([*groups, {"params": biases, "lr": 0.1}], lr=0.03)
    losses = plain_loop(module, optimizer, X, y, weight * np.where(y, 1, 3), clip=0.5)
    assert_same(net, module, losses)


def test_adam_follows_what_callbacks_do_to_it(blobs):
    def meddle(module, optimizer, epoch):
        module[0].requires_grad_(epoch != 2)
        optimizer.param_groups[0]["lr"] = 0.01 * epoch
        if epoch == 4:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        if epoch == 5:
            optimizer.state.clear()
        if epoch == 6:
            optimizer.register_step_pre_hook(lambda *_: module[2].bias.grad.zero_() is None or None)

    class Meddle(Callback):
        def on_epoch_begin(self, ctx):
            meddle(ctx.modules["module"], ctx.optimizers["optimizer"], ctx.epoch)

    module = stack()
    net = unshuffled(module, callbacks=[Meddle()], max_epochs=6).fit(*blobs)
    losses = plain_loop(
        module, optim.Adam(module.parameters()), *blobs, epochs=6, before_epoch=meddle
    )
    assert_same(net, module, losses)


OPTIMIZERS = [
    kind
    for kind in vars(optim).values()
    if isinstance(kind, type) and issubclass(kind, optim.Optimizer) and kind is not optim.Optimizer
]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_optimizer_trains(optimizer, blobs):
    X, y = blobs
    module = nn.Linear(5, 3, bias=False)  # Muon takes matrices only
    if optimizer in (optim.SparseAdam, optim.Adagrad):
        X, module = y, nn.Embedding(3, 3, sparse=True)
    lr = {optim.Adadelta: 10.0, optim.LBFGS: 1.0}.get(optimizer, 0.1)  # Adadelta starts slowly
    size = None if optimizer is optim.LBFGS else 32
    net = classifier(module, optimizer=optimizer, lr=lr, batch_size=size, max_epochs=12)
    assert net.fit(X, y).score(X, y) > 0.95


@given(
    st.integers(10, 70),
    st.integers(2, 9),
    st.integers(2, 4),
    st.booleans(),
    st.sampled_from(
        [{}, {"weight": torch.tensor([1.0, 5, 2])}, {"reduction": "sum"}, {"ignore_index": 1}]
    ),
)
def test_accumulation_equals_one_larger_batch(n_rows, size, k, weighted, options):
    rng = np.random.default_rng(n_rows)
    X, y = rng.normal(size=(n_rows, 5)), np.arange(n_rows) % 3
    weight = rng.random(n_rows) if weighted else None
    if "ignore_index" in options and not weighted:
        y[::2] = 0  # torch's own mean over nothing is NaN, so keep a row in each batch
        y[-1] = 2
    shared = {"criterion": nn.CrossEntropyLoss(**options), "optimizer": optim.SGD, "lr": 0.05}
    small, large = (
        NeuralNet(stack(), **shared, **batches, shuffle=False, max_epochs=2, precision="64").fit(
            X, y, weight
        )
        for batches in ({"batch_size": size, "accumulate_batches": k}, {"batch_size": size * k})
    )
    np.testing.assert_allclose(weights(small.module_), weights(large.module_), atol=1e-10)
    np.testing.assert_allclose(small.history_[:, "train_loss"], large.history_[:, "train_loss"])


def test_weights_follow_their_rows_through_split_and_shuffle(blobs):
    X, y = blobs[0], np.minimum(blobs[1], 1)
    X[:, 4] = weight = np.arange(300) % 7
    net = classifier(class_weight="balanced", valid_split=0.3, callbacks=[Spy()]).fit(
        X, y, np.ones(300)
    )
    by_class = torch.tensor(compute_sample_weight("balanced", y)[[y.argmin(), y.argmax()]]).float()
    for batch in seen(net):
        torch.testing.assert_close(batch.weight, by_class[batch.y])
    for batch in seen(net.set_params(class_weight=None).fit(X, y, weight)):
        assert torch.equal(batch.weight, batch.X[:, 4]) and batch.weight.all()


def test_weights_that_the_loss_cannot_apply_are_refused(blobs):
    class OwnLoss(NeuralNet):
        def get_loss(self, y_pred, batch):
            return F.cross_entropy(y_pred, batch.y)

    for net, message in [
        (classifier(criterion=lambda output, y: F.cross_entropy(output, y)), "one loss per row"),
        (OwnLoss(), "never reads batch.weight"),
        (classifier(batch_size=1), "batch_size=1"),
    ]:
        with pytest.raises(ValueError, match=message):
            net.fit(*blobs, np.arange(300))
    with pytest.raises(ValueError, match="Negative"):
        classifier().fit(*blobs, np.arange(300) - 1)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_mixed_precision_tracks_float32(precision, blobs):
    class Watch(Callback):
        def on_forward_end(self, ctx, batch, y_pred):
            self.dtype = y_pred.dtype

    net = classifier(precision=precision, callbacks=[Watch()], clip_grad_norm=1.0).fit(*blobs)
    assert net.callbacks_["Watch"].dtype.itemsize == 2 and net.module_[0].weight.dtype.itemsize == 4
    expected = classifier(clip_grad_norm=1.0).fit(*blobs).predict_proba(blobs[0])
    np.testing.assert_allclose(net.predict_proba(blobs[0]), expected, atol=0.1)


def test_auto_precision_follows_the_instance(blobs):
    assert classifier(stack().double()).fit(*blobs).predict_proba(blobs[0]).dtype == np.float64
    with pytest.warns(UserWarning, match="half-precision"):
        assert classifier(stack().half()).fit(*blobs).module_[0].weight.dtype == torch.float32
