"""A default fit equals a plain loop, whatever its code does with layouts and fast paths."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from netwrap import NeuralNetClassifier, NeuralNetRegressor
from tests.support import weights

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
    pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors"),
]
Y = np.arange(7) % 3


def stock_loss(module, X, y):
    return F.cross_entropy(module(X), y)


def assert_as_in_a_loop(module, shape, loss=stock_loss, batch_size=3, **params):
    """Seven rows, so that a batch of three is followed by one of a single row."""

    class Own(NeuralNetClassifier):
        def compute_loss(self, batch):
            if not torch.is_grad_enabled():
                return super().compute_loss(batch)
            return {"loss": loss(self.module_, batch.X, batch.y)}

    X = np.random.default_rng(0).normal(size=(7, *shape)).astype(np.float32)
    batches = [list(range(7))[start : start + batch_size] for start in range(0, 7, batch_size)]
    kind = NeuralNetClassifier if loss is stock_loss else Own
    options = {"optimizer": torch.optim.SGD, "lr": 0.05, "max_epochs": 1, "random_state": 0}
    net = kind(module, loader__batch_sampler=batches, **options, **params).fit(X, Y)

    plain = copy.deepcopy(module)
    optimizer = torch.optim.SGD(plain.parameters(), 0.05)
    for rows in batches:
        optimizer.zero_grad()
        loss(plain, torch.from_numpy(X[rows]), torch.from_numpy(Y[rows])).backward()
        optimizer.step()
    np.testing.assert_allclose(weights(net.module_), weights(plain), atol=2e-5)
    return net


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, X):
        return self.function(X)


def with_head(*layers):
    pool = Function(lambda x: x.tanh().flatten(2).mean(2))
    return nn.Sequential(*layers, pool, nn.Linear(8, 3))


NORMALIZED = {
    "sequences": lambda: (
        with_head(nn.Conv1d(4, 8, 3), nn.BatchNorm1d(8), nn.Conv1d(8, 8, 3)),
        (4, 40),
    ),
    "images": lambda: (
        with_head(nn.Conv2d(4, 8, 3), nn.InstanceNorm2d(8, affine=True), nn.Conv2d(8, 8, 3)),
        (4, 32, 32),
    ),
    "columns": lambda: (
        with_head(nn.BatchNorm2d(4), Function(lambda x: x.squeeze(3)), nn.Conv1d(4, 8, 3)),
        (4, 40, 1),
    ),
}


@pytest.mark.parametrize("compile", ["auto", False])
@pytest.mark.parametrize("name", NORMALIZED)
def test_norms_get_right_gradients_beside_axes_of_length_one(name, compile):
    assert_as_in_a_loop(*NORMALIZED[name](), compile=compile)


def with_input_gradient(module, X, y):
    X = X.clone().requires_grad_()
    loss = stock_loss(module, X, y)
    (slope,) = torch.autograd.grad(loss, X, create_graph=True)
    return loss + slope.view(len(X), -1).square().sum()


def with_weight_gradients(module, X, y):
    loss = stock_loss(module, X, y)
    slopes = torch.autograd.grad(loss, list(module.parameters()), create_graph=True)
    return loss + nn.utils.parameters_to_vector(slopes).square().sum()


def after_an_inner_step(module, X, y):
    def loss_at(values):
        return F.cross_entropy(torch.func.functional_call(module, values, X), y)

    values = dict(module.named_parameters())
    slopes = torch.func.grad(loss_at)(values)
    return loss_at({name: value - 0.1 * slopes[name] for name, value in values.items()})


def with_a_tangent(module, X, y):
    logits, tangent = torch.func.jvp(module, (X,), (torch.ones_like(X),))
    return F.cross_entropy(logits, y) + tangent.square().mean()


def checkpointed(module, X, y):
    return F.cross_entropy(checkpoint(module, X, use_reentrant=False), y)


def with_a_residual(module, X, y):
    hidden = module[0](X).movedim(1, -1).contiguous().movedim(-1, 1)
    flat = (hidden + module[2](hidden)).movedim(1, -1).view(len(X), -1)
    return stock_loss(module, X, y) + flat.square().mean()


@pytest.mark.parametrize(
    "loss",
    [
        with_input_gradient,
        with_weight_gradients,
        after_an_inner_step,
        with_a_tangent,
        checkpointed,
        with_a_residual,
    ],
)
@pytest.mark.parametrize(("kind", "shape"), [(nn.Conv1d, (4, 40)), (nn.Conv2d, (4, 8, 8))])
def test_losses_that_look_at_gradients_and_strides(kind, shape, loss):
    module = with_head(kind(4, 8, 3, padding=1), nn.ELU(), kind(8, 8, 3, padding=1))
    assert_as_in_a_loop(module, shape, loss)


class OnFrozenEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1).requires_grad_(False).eval()
        self.head = nn.Linear(8, 3)

    def forward(self, X):
        padding = (torch.arange(6) > 3).expand(len(X), -1)
        return self.head(self.encoder(X, src_key_padding_mask=padding).mean(1))


class CallingEval(OnFrozenEncoder):
    def forward(self, X):
        self.encoder.eval()
        return super().forward(X)


@pytest.mark.parametrize("compile", ["auto", True])
@pytest.mark.parametrize("make", [OnFrozenEncoder, lambda: CallingEval().train()])
def test_a_frozen_encoder_zeroes_its_padding_as_in_predict(make, compile):
    net = assert_as_in_a_loop(make(), (6, 8), compile=compile)
    assert net.plan_["how"] == "plain" and "TransformerEncoder" in net.plan_["why"]


class LateDropout(nn.Linear):
    """From its third step on, it drops inputs."""

    def __init__(self):
        super().__init__(64, 1)
        self.register_buffer("n_steps", torch.tensor(0))

    def forward(self, x):
        self.n_steps += self.training
        if self.n_steps > 2:
            x = F.dropout(x, 0.5, self.training)
        return super().forward(x)


def test_a_model_whose_first_step_has_no_use_for_them_keeps_torchs_kernels(path):
    X = np.random.default_rng(0).normal(size=(256, 64)).astype(np.float32)

    def new(**params):
        return NeuralNetRegressor(LateDropout, **{"max_epochs": 4, "random_state": 0} | params)

    expected = weights(new(compile=False).fit(X, X[:, 0]).module_)
    np.testing.assert_array_equal(weights(new().fit(X, X[:, 0]).module_), expected)
    new(max_epochs=2).fit(X, X[:, 0]).save(path)
    continued = new(max_epochs=2, warm_start=True).load(path).fit(X, X[:, 0])
    np.testing.assert_array_equal(weights(continued.module_), expected)
