import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F

from netwrap.callbacks import Callback
from tests.support import classifier

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


OPTIMIZERS = [
    kind
    for kind in vars(optim).values()
    if isinstance(kind, type) and issubclass(kind, optim.Optimizer) and kind is not optim.Optimizer
]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_optimizer_trains(optimizer, blobs):
    X, y = blobs
    module = nn.Linear(5, 3, bias=False)  # Muon takes matrices only
    device = "auto"
    if optimizer in (optim.SparseAdam, optim.Adagrad):
        X, module = y, nn.Embedding(3, 3, sparse=True)
        device = "cpu"  # the simulated device has no sparse tensors
    lr = {optim.Adadelta: 10.0, optim.LBFGS: 1.0}.get(optimizer, 0.1)  # Adadelta starts slowly
    size = None if optimizer is optim.LBFGS else 32
    net = classifier(module, optimizer=optimizer, lr=lr, batch_size=size, max_epochs=12)
    assert net.set_params(device=device).fit(X, y).score(X, y) > 0.95


class Table(nn.Module):
    def __init__(self, look_up):
        super().__init__()
        self.weight, self.look_up = nn.Parameter(torch.randn(3, 3)), look_up

    def forward(self, ids):
        return self.look_up(ids.long(), self.weight)


@pytest.mark.cpu
@pytest.mark.parametrize(
    "look_up",
    [
        lambda ids, weight: F.embedding(ids, weight, sparse=True),
        lambda ids, weight: F.embedding_bag(ids[:, None], weight, sparse=True),
        lambda ids, weight: weight.gather(0, ids[:, None].expand(-1, 3), sparse_grad=True),
    ],
)
def test_adagrad_takes_sparse_gradients_from_any_function(look_up, blobs):
    _, y = blobs
    net = classifier(Table(look_up), optimizer=optim.Adagrad, lr=0.5)
    assert net.fit(y, y).score(y, y) == 1


def test_a_parameter_group_may_choose_its_own_implementation(blobs):
    net = classifier(param_groups=[("*.bias", {"foreach": True})]).fit(*blobs)
    assert not any(group["fused"] for group in net.optimizer_.param_groups)


class Orthogonal(Callback):
    def on_step_end(self, ctx, optimizer_name):
        weight = ctx.modules["module"][0].weight
        weight.data = torch.linalg.qr(weight.data).Q  # column by column in memory


class Projected(Callback):
    def on_grad_computed(self, ctx, optimizer_name):
        weight = ctx.modules["module"][0].weight
        weight.grad = (weight.grad.T @ weight.new_ones(16, 16).triu()).T


class Averaged(Callback):
    def on_grad_computed(self, ctx, optimizer_name):
        if ctx.step > 3:
            weight = ctx.modules["module"][0].weight
            weight.grad = weight.grad[:1].expand(16, -1)


@pytest.mark.parametrize("callback", [Orthogonal, Projected, Averaged])
def test_adam_is_right_for_any_layout_in_memory(callback, blobs):
    default, unfused = (
        classifier(callbacks=[callback()], max_epochs=2, **settings).fit(*blobs).module_
        for settings in ({}, {"optimizer__fused": False})
    )
    torch.testing.assert_close(default.state_dict(), unfused.state_dict())


def test_the_default_adam_stays_fused(blobs):
    net = classifier(module__hidden=(1, 4))  # the stride of an axis of length 1 is arbitrary
    assert net.fit(*blobs).optimizer_.param_groups[0]["fused"]
