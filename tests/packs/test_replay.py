"""A replayed step against the step itself."""

import pytest
import torch
from torch.nn import functional as F

from netwrap._packs.replay import Replayed
from netwrap.model_selection import cross_validate
from tests.packs.test_packs import Residual, X, Y, classifier


def used_again_through_a_view(x, state):
    h = x + 1
    view = h[1:]
    return (h * 2).relu() + view.sum()


def overlapping(x, state):
    h = x + 1
    return h + h.T


def changing_a_literal(x, state):
    total = torch.tensor([1.0, 2, 3])
    total += x[0]
    return total


def changing_state(x, state):
    state[1:].mul_(0.5).add_(x[0, 1:])
    return state * x


def changing_a_part(x, state):
    h = x * 3
    h[1].zero_()
    return h[1:] * 2 + h[:2].sigmoid()


def with_gradients(x, state):
    w = (x * state).expand(2, 3, 3).clone().requires_grad_()
    return torch.autograd.grad(F.gelu(w.mT @ (w @ w).tanh()).relu().sum(), w)[0]


def reading_a_value(x, state):
    return x * x.sum().item()


def reshaping_in_place(x, state):
    return (x + 1).t_() + x


def into_state(x, state):
    return torch.add(state, x[0], out=state) * 2


def as_other_bits(x, state):
    return (x + 1).view(torch.int32) // 2


REPLAYED = [
    used_again_through_a_view,
    overlapping,
    changing_a_literal,
    changing_state,
    changing_a_part,
    with_gradients,
    into_state,
    as_other_bits,
]


@pytest.mark.parametrize("function", [*REPLAYED, reading_a_value, reshaping_in_place])
def test_results_and_effects_are_the_steps_own(function):
    state, expected_state, calls = torch.ones(3), torch.ones(3), []
    step = Replayed(lambda x, outside: calls.append(1) or [function(x, state)])
    for x in torch.randn(5, 3, 3, generator=torch.Generator().manual_seed(0)):
        torch.testing.assert_close(step(x)[0], function(x, expected_state))
        torch.testing.assert_close(state, expected_state)
    assert len(calls) == (2 if function in REPLAYED else 5)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_longer_fit_runs_no_more_python_code(monkeypatch):
    calls, call = [], Replayed.__call__
    monkeypatch.setattr(Replayed, "__call__", lambda s, x: calls.append(s.replay) or call(s, x))
    counts = []
    for epochs in (2, 6):
        calls.clear()
        cross_validate(classifier(Residual(0.2), max_epochs=epochs), X, Y, cv=3)
        counts.append(calls.count(None))
    assert 0 < counts[0] == counts[1] < len(calls)
