"""`NonFiniteLossError` names the step and the layer."""

import pickle

import numpy as np
import pytest
import torch
from pytorch_optimizer import SAM, AdaHessian
from torch import nn

from netwrap import NeuralNetRegressor, NonFiniteLossError

pytestmark = pytest.mark.cpu

X = np.random.default_rng(0).uniform(1, 2, (200, 3)).astype("f4")
SETTINGS = {"batch_size": 10, "shuffle": False, "max_epochs": 2, "random_state": 0}


class Distance(nn.Module):
    """The gradient of the square root is infinite where two columns are equal."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(1, 1)
        self.embed = nn.Linear(4, 4)
        self.first = nn.Linear(1, 4)

    def forward(self, x):
        a, b = (self.embed(self.first(x[:, i : i + 1])) for i in (0, 1))
        return self.head((a - b).square().sum(1, keepdim=True).sqrt())


class Log(nn.Module):
    def forward(self, x):
        return x.log()


def failure(module, rows, **params):
    net = NeuralNetRegressor(module, **SETTINGS | params)
    with pytest.raises(NonFiniteLossError) as caught:
        net.fit(rows, rows[:, 2])
    return caught.value, net


@pytest.mark.parametrize("params", [{}, {"compile": False}, {"clip_grad_norm": 1.0}])
@pytest.mark.parametrize(("row", "step"), [(0, 1), (155, 16), (199, 20)])
def test_a_gradient_that_is_nan(params, row, step):
    rows = X.copy()
    rows[row, 1] = rows[row, 0]
    error, _ = failure(Distance, rows, **params)
    assert (error.step, error.layer) == (step, "embed")
    assert (
        "'embed' (Linear)" in str(error) and "sqrt" in str(error) and "Lower lr" not in str(error)
    )


@pytest.mark.parametrize("params", [{"max_epochs": 1}, {"X_val": X, "y_val": X[:, 2]}])
def test_a_gradient_of_the_last_step_before_a_pause(params):
    rows = X.copy()
    rows[199, 1] = rows[199, 0]
    net = NeuralNetRegressor(Distance, **SETTINGS | {"max_epochs": 1})
    with pytest.raises(NonFiniteLossError, match="in step 20, the first.*'embed'"):
        net.fit(rows, rows[:, 2], **{k: x for k, x in params.items() if k != "max_epochs"})


def test_an_output_that_is_nan_spoils_no_weight():
    rows = X.copy()
    rows[173, 0] = -1
    error, net = failure(nn.Sequential(nn.Identity(), Log(), nn.Linear(3, 1)), rows)
    assert (
        "at step 18. The first values that are not finite come from log, in the layer '1'"
        in str(error)
    )
    assert net.module_[2].weight.isfinite().all()
    twin = pickle.loads(pickle.dumps(error))
    assert (twin.step, twin.layer, str(twin)) == (18, "1", str(error))


def test_a_loss_that_is_nan():
    error, _ = failure(nn.Linear(3, 1), X, criterion=lambda out, y: (out - 100).sqrt().mean())
    assert "from sqrt, in the loss" in str(error) and (error.step, error.layer) == (1, None)


def test_divergence_gets_the_advice_to_lower_the_rate():
    error, _ = failure(None, X, optimizer=torch.optim.SGD, lr=10.0)
    assert "Lower lr" in str(error) and error.step < 20


def test_anomaly_detection_names_the_operation():
    rows = X.copy()
    rows[155, 1] = rows[155, 0]
    with (
        torch.autograd.set_detect_anomaly(True),
        pytest.warns(UserWarning, match="sqrt"),
        pytest.raises(RuntimeError, match="returned nan"),
    ):
        NeuralNetRegressor(Distance, **SETTINGS).fit(rows, rows[:, 2])


class Rooted(nn.Module):
    def __init__(self, finish=torch.clone):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 1)
        self.finish = finish

    def forward(self, x):
        hidden = self.b(self.a(x))
        return self.finish(self.c((hidden * 0).sqrt() + hidden))


@pytest.mark.cpu
@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": SAM, "optimizer__base_optimizer": torch.optim.SGD, "lr": 0.01},
        {"optimizer": torch.optim.LBFGS},
        {"optimizer": AdaHessian},
        {"module__finish": lambda mean: torch.distributions.Normal(mean, 1.0)},
    ],
)
def test_the_layer_is_found_under_any_optimizer_and_behind_a_distribution(settings):
    with pytest.raises(NonFiniteLossError) as caught:
        NeuralNetRegressor(Rooted, **settings).fit(X[:, :3], X[:, 0])
    assert (caught.value.step, caught.value.layer) == (1, "b")
