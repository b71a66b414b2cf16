"""Probabilities are told from logits, and outputs pair with targets of other axes of length 1."""

import pickle
import warnings

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.metrics import log_loss
from torch import nn
from torch.nn import functional as F

from netwrap import NeuralNet, NeuralNetClassifier, NeuralNetRegressor
from tests.support import classifier, stack

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


class Ending(nn.Module):
    def __init__(self, end, width=3, norm=nn.Identity, start=None):
        super().__init__()
        self.hidden, self.norm, self.head = nn.Linear(5, 16), norm(16), nn.Linear(16, width)
        self.end = end
        if start is not None:
            nn.init.zeros_(self.head.weight), nn.init.constant_(self.head.bias, start)

    def forward(self, X):
        return self.end(self.head(F.relu(self.norm(self.hidden(X)))))


PROBABILITIES = {
    "indexed": lambda z: z.sigmoid()[:, [0]],
    "gathered": lambda z: z.softmax(1).gather(1, torch.ones(len(z), 1).long()),
    "averaged": lambda z: z.sigmoid().sum(1) / 3,
    "clamped": lambda z: z[:, 0].sigmoid().clamp(0.01, 0.99),
    "by hand": lambda z: 1 / (1 + torch.exp(-z[:, :1])),
    "product": lambda z: z.sigmoid().prod(1),
    "complement": lambda z: 1 - z.sigmoid().amax(1),
    "from tanh": lambda z: (z[:, 0].tanh() + 1) / 2,
    "overflowing": lambda z: z[:, 0].exp() / (1 + z[:, 0].exp()),
}
LOGITS = {
    "linear": lambda z: z[:, 0],
    "small": lambda z: 1e-3 * z[:, 0],
    "tanh": lambda z: z[:, 0].tanh(),
    "mean of tanh": lambda z: z.tanh().mean(1),
    "relu": lambda z: z[:, 0].relu(),
    "softplus": lambda z: F.softplus(z[:, 0]),
    "scaled sigmoid": lambda z: 1.5 * z[:, 0].sigmoid(),
}


def found(module, blobs):
    with warnings.catch_warnings(action="error"):
        return classifier(module).initialize(blobs[0], blobs[1] == 0).output_


@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm1d, nn.LayerNorm])
@pytest.mark.parametrize("start", [None, 0.0, 0.3])
def test_the_kind_of_output_is_found(norm, start, blobs):
    for expected, ends in (("probabilities", PROBABILITIES), ("logits", LOGITS)):
        kinds = {name: found(Ending(end, 3, norm, start), blobs) for name, end in ends.items()}
        assert kinds == dict.fromkeys(ends, expected)


def test_an_indexed_sigmoid_trains(blobs):
    X, y = blobs[0], blobs[1] == 0
    assert classifier(Ending(PROBABILITIES["indexed"])).fit(X, y).score(X, y) > 0.98


@pytest.mark.parametrize("last", [nn.Sigmoid(), nn.Tanh()])
def test_frozen_scripted_and_deep_modules(last, blobs):
    expected = "probabilities" if isinstance(last, nn.Sigmoid) else "logits"
    block = [(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU()) for _ in range(40)]
    deep = stack(last, out_features=1, middle=[layer for layers in block for layer in layers])
    plain = stack(last, out_features=1)
    with warnings.catch_warnings(action="ignore"):
        scripted = torch.jit.script(plain)
    for module in (deep, scripted, plain.requires_grad_(False)):
        assert found(module, blobs) == expected


def test_an_output_that_cannot_be_told_is_refused(blobs):
    module = Ending(lambda z: 0.5 + 0.001 * z[:, 0].tanh())
    with pytest.raises(ValueError, match="Set `output`"):
        classifier(module).initialize(blobs[0], blobs[1] == 0)
    with warnings.catch_warnings(action="error"):
        net = classifier(module, output="probabilities").initialize(blobs[0], blobs[1] == 0)
    np.testing.assert_allclose(net.predict_proba(blobs[0]), 0.5, atol=0.002)


def test_the_trials_leave_no_trace(blobs):
    class Tracking(nn.Linear):
        def __init__(self):
            super().__init__(5, 1)
            self.register_buffer("peak", torch.zeros(()))
            self.calls = 0

        def forward(self, X):
            z = super().forward(X) + 0 * torch.randn(())
            self.peak.copy_(self.peak.maximum(z.detach().abs().max()))
            self.calls += 1
            return z.sigmoid()

    module, X = Tracking(), blobs[0]
    net = classifier(module, classes=[0, 1]).initialize()
    torch.manual_seed(0)
    net.predict(X[:8])
    drawn = torch.get_rng_state()
    torch.manual_seed(0)
    module(torch.tensor(X[:8]))
    assert torch.equal(drawn, torch.get_rng_state()) and net.module_.calls <= 2
    assert torch.equal(net.module_.weight, module.weight) and net.module_.peak <= module.peak
    assert net.output_ == "probabilities" and not net.module_.training


@pytest.mark.parametrize(
    ("last", "criterion"),
    [
        (nn.Softmax(1), None),
        (nn.LogSoftmax(1), None),
        (nn.LogSoftmax(1), nn.NLLLoss),
        (nn.Identity(), nn.CrossEntropyLoss),
    ],
)
def test_one_hot_rows_train_as_plain_labels(last, criterion, blobs, path):
    X, y = blobs[0], np.eye(3, dtype=int)[blobs[1]]
    net = classifier(stack(last), criterion=criterion, max_epochs=2).fit(X, y)
    plain = classifier(stack(), max_epochs=2).fit(*blobs)
    net.save(path)
    for each in (net, clone(net).load(path), pickle.loads(pickle.dumps(net))):
        np.testing.assert_allclose(each.predict_proba(X), plain.predict_proba(X), atol=1e-4)
        np.testing.assert_array_equal(each.predict(0 * X), np.eye(3)[plain.predict(0 * X)])
        assert each.evaluate(X, y)["loss"] == pytest.approx(plain.evaluate(*blobs)["loss"], 1e-3)


@pytest.mark.parametrize("last", [nn.Softmax(1), nn.LogSoftmax(1)])
def test_one_hot_rows_under_binary_cross_entropy(last, blobs):
    X, y = blobs[0], np.eye(3, dtype=int)[blobs[1]]
    net = classifier(stack(last), criterion=nn.BCEWithLogitsLoss).fit(X, y)
    assert net.score(X, y) > 0.95 and (net.predict(0 * X).sum(1) == 1).all()


def test_independent_labels_stay_independent(blobs):
    X, y = blobs[0], np.eye(2, dtype=int)[blobs[1] % 2]
    net = classifier(Ending(torch.sigmoid, 2, start=0.0)).fit(X, y)
    np.testing.assert_allclose(net.predict_proba(X), net.forward(X))
    assert isinstance(net.criterion_, nn.BCEWithLogitsLoss)
    several = (X[:, :3] > 0).astype(int)
    with pytest.raises(ValueError, match="Leave the softmax out"):
        classifier(stack(nn.Softmax(1))).fit(X, several)
    assert (classifier(stack(), max_epochs=20).fit(X, several).predict(X) == several).mean() > 0.9


@pytest.mark.parametrize(
    ("last", "criterion"),
    [(nn.Softmax(1), None), (nn.Softmax(1), nn.NLLLoss), (nn.Identity(), nn.NLLLoss)],
)
def test_a_general_net_has_the_classifiers_loss(last, criterion, blobs, path):
    settings = {"max_epochs": 3, "lr": 0.03, "random_state": 0}
    net = NeuralNet(stack(last), criterion=criterion, **settings).fit(*blobs)
    losses = NeuralNetClassifier(stack(), **settings).fit(*blobs).history_[:, "train_loss"]
    assert net.history_[:, "train_loss"] == pytest.approx(losses, 1e-3)
    net.save(path)
    assert clone(net).load(path).score(*blobs) == net.score(*blobs)


def test_a_general_net_finds_probabilities_per_token_and_per_pixel():
    X = np.random.default_rng(0).normal(size=(40, 6, 5)).astype("f")
    tokens = NeuralNet(stack(nn.Softmax(-1)), max_epochs=1).fit(X, X[..., :3].argmax(-1))
    expected = log_loss(X[..., :3].argmax(-1).ravel(), tokens.predict(X).reshape(-1, 3))
    assert -tokens.score(X, X[..., :3].argmax(-1)) == pytest.approx(expected, 1e-4)
    module, masks = stack(nn.Sigmoid(), out_features=5), X > 0
    pixels = NeuralNet(module, criterion=nn.BCEWithLogitsLoss, max_epochs=1).fit(X, masks)
    expected = log_loss(masks.ravel(), pixels.predict(X).ravel())
    assert -pixels.score(X, masks) == pytest.approx(expected, 1e-4)


IMAGES = np.random.default_rng(0).normal(size=(40, 1, 8, 8)).astype("f")
MASKS = (IMAGES[:, 0] > 0.3).astype("f")
QUICK = {"max_epochs": 3, "lr": 0.3, "batch_size": 16, "random_state": 0}


def pixels(width=1):
    torch.manual_seed(0)
    return nn.Conv2d(1, width, 1)


def dice(output, y, axes=None):
    p = output.sigmoid()
    return (1 - 2 * (p * y).sum(axes) / (p.sum(axes) + y.sum(axes))).mean()


@pytest.mark.parametrize("kind", [NeuralNet, NeuralNetRegressor])
@pytest.mark.parametrize(
    ("criterion", "axes"),
    [
        (dice, None),
        (lambda output, y: dice(output, y, (1, 2)), (2, 3)),
        (lambda output, y: dice(output, y, (1, 2, 3)), (2, 3)),
        (lambda output, y: dice(output[:, 0], y), None),
        (lambda output, y: dice(output, y.unsqueeze(1)), None),
    ],
)
def test_an_own_criterion_gets_axes_that_suit_it(criterion, axes, kind, path):
    net = kind(pixels(), criterion=criterion, **QUICK).fit(IMAGES, MASKS)
    same = NeuralNet(pixels(), criterion=dice, criterion__axes=axes, **QUICK)
    same.fit(IMAGES, MASKS[:, None])
    torch.testing.assert_close(net.forward(IMAGES), same.forward(IMAGES))
    net.save(path)
    assert clone(net).load(path).evaluate(IMAGES, MASKS) == net.evaluate(IMAGES, MASKS)


def test_an_overridden_loss_that_broadcasts_images_is_refused():
    class Dice(NeuralNet):
        def get_loss(self, y_pred, batch):
            return dice(y_pred, batch.y.float())

    with pytest.raises(ValueError, match="would broadcast"):
        Dice(pixels(), **QUICK).fit(IMAGES, MASKS > 0)
    assert Dice(pixels(), **QUICK).fit(IMAGES, MASKS[:, None]).score(IMAGES, MASKS[:, None]) > -0.5


def test_a_loss_over_pairs_of_rows_is_not_refused(blobs):
    class Ranking(NeuralNetRegressor):
        def get_loss(self, y_pred, batch):
            order = (batch.y[:, None] - batch.y).sign()
            return F.softplus(-order * (y_pred - y_pred[:, 0])).mean()

    X = blobs[0]
    net = Ranking(nn.Linear, lr=0.1, max_epochs=10).fit(X, X[:, 0])
    assert np.corrcoef(net.predict(X), X[:, 0])[0, 1] > 0.9


def test_integer_masks_name_their_remedy():
    masks = MASKS[:, None].astype(int)
    with pytest.raises(ValueError, match=r"y.squeeze\(1\)"):
        NeuralNet(pixels(3), **QUICK).fit(IMAGES, masks)
    net = NeuralNet(pixels(3), **QUICK).fit(IMAGES, masks.squeeze(1))
    assert (net.predict(IMAGES).argmax(1) == MASKS).mean() > 0.8
    for y in (masks, masks[:, 0].astype(np.uint8)):
        with pytest.raises(ValueError, match="BCEWithLogitsLoss"):
            NeuralNet(pixels(), **QUICK).fit(IMAGES, y)
        net = NeuralNet(pixels(), criterion=nn.BCEWithLogitsLoss, **QUICK).fit(IMAGES, y)
        assert ((net.predict(IMAGES) > 0) == masks).mean() > 0.8


@pytest.mark.parametrize(
    "data",
    [
        (IMAGES, MASKS > 0),
        (IMAGES, torch.tensor(MASKS > 0)),
        (torch.utils.data.TensorDataset(torch.tensor(IMAGES), torch.tensor(MASKS > 0)),),
    ],
)
def test_bool_masks_take_any_criterion(data):
    for criterion in (None, nn.BCEWithLogitsLoss, nn.MSELoss):
        with warnings.catch_warnings(action="error"):
            NeuralNet(pixels(), criterion=criterion, **QUICK).fit(*data)


class Squeezing(nn.Linear):
    def forward(self, X):
        return super().forward(X).squeeze()


@pytest.mark.parametrize("batch_size", [1, 20])
@pytest.mark.parametrize(
    ("kind", "targets", "params"),
    [
        (NeuralNetRegressor, lambda X, y: X[:, :2], {"scoring": "r2"}),
        (NeuralNet, lambda X, y: X[:, :2], {"criterion": lambda a, b: (a[:, 0] - b[:, 0]) ** 2}),
        (NeuralNet, lambda X, y: y, {}),
        (classifier, lambda X, y: y, {"scoring": "accuracy"}),
        (classifier, lambda X, y: X[:, :2] > 1, {}),
    ],
)
def test_a_squeezed_row_keeps_its_axis(kind, targets, params, batch_size, blobs):
    X, y = blobs[0][:21], targets(*blobs)[:21]
    net = kind(Squeezing, batch_size=batch_size, predict_batch_size=20, max_epochs=1, **params)
    net.fit(X, y, X_val=X, y_val=y)
    np.testing.assert_allclose(net.predict(X[:1]), net.predict(X)[:1], atol=1e-6, strict=True)
    assert net.forward(X[:1]).shape == (1, net.module_.out_features)
