"""The states that a captured step goes through, with each back end."""

import collections
import functools

import pytest
import torch
from torch import nn

from netwrap._capture import compiler
from netwrap._capture.call import Call
from netwrap._capture.captured_step import CapturedStep
from netwrap._capture.inductor import CompiledFit, Inductor
from netwrap._capture.replay import Replay
from netwrap._data.batch import Batch
from netwrap._model.update import backward


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(3, 1)
        self.factor = 2.0

    def loss(self, batch):
        return (self.factor * nn.functional.dropout(self(batch.X), 0.5)).square().mean()

    def forward_backward(self, batch):
        self.zero_grad()
        loss = self.loss(batch)
        backward(loss, None)
        return {"loss": loss.detach()}


def replay(optimizer):
    return Replay(optimizer, torch.device("cpu"), steps_left=lambda: 1000, row_bytes=16)


def inductor(optimizer):
    return Inductor(
        "o", optimizer, None, CompiledFit(), exchanges_gradients=True, update_obstacle=None
    )


@pytest.mark.parametrize(
    ("backend", "states"),
    [(replay, ["CHECK", "VERIFY", "RUN", "RUN"]), (inductor, ["VERIFY"] + ["RUN"] * 3)],
)
def test_each_call_takes_one_step_and_a_change_starts_again(backend, states, monkeypatch):
    monkeypatch.setattr(compiler, "compile_function", lambda function, *_: function)
    monkeypatch.setattr(compiler, "_programs", collections.OrderedDict())
    module = Scaled()
    parameters = list(module.parameters())
    captured = CapturedStep(backend(torch.optim.SGD(parameters)), torch.device("cpu"))
    seen = []
    for number in range(8):
        module.factor = 2.0 if number < 4 else 3.0
        batch = Batch(torch.full((16, 3), 1.0 + number), None, None, 16)
        python_step = functools.partial(module.forward_backward, batch)

        torch.manual_seed(number)
        expected = [python_step()["loss"], module.weight.grad, torch.get_rng_state()]
        torch.manual_seed(number)
        output = captured.step(python_step, Call(module.forward_backward, batch), parameters)
        torch.testing.assert_close(
            [output["loss"], module.weight.grad, torch.get_rng_state()], expected
        )
        (capture,) = captured._captures.values()
        seen.append(capture.state.name)
    assert seen == states * 2
