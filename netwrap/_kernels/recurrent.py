"""Recurrent networks of several layers and two directions, from a function for one of each."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from netwrap._kernels.conditions import is_replaceable
from netwrap._kernels.dropout import dropout
from netwrap._kernels.gru import gru_layer, one_layer

_FEWEST_STEPS = 6  # of a sequence, that repay the work which `gru_layer` does at once

# Takes (steps, rows, features), the first states and the four weights. Returns the output of each
# step, and the last states.
Layer = Callable[[Tensor, list[Tensor], list[Tensor]], tuple[Tensor, list[Tensor]]]


class _Options(NamedTuple):
    """What `nn.GRU` and `nn.LSTM` pass to torch after the input and the first states."""

    weights: list[Tensor]
    has_biases: bool
    n_layers: int
    dropout: float
    training: bool
    bidirectional: bool
    batch_first: bool


def gru(x: Tensor, h0: Tensor, *options: object) -> tuple[Tensor, ...] | None:
    """Replace `torch.gru`."""
    if len(options) == len(_Options._fields):
        named = _Options._make(options)
        if x.shape[1 if named.batch_first else 0] < _FEWEST_STEPS and not named.dropout:
            return None
    return _network(_gru_layer, x, [h0], options)


def lstm(x: Tensor, states: Sequence[Tensor], *options: object) -> tuple[Tensor, ...] | None:
    """Replace the dropout between the layers of `torch.lstm`. Its own kernel is fast."""
    if len(options) != len(_Options._fields) or not _Options._make(options).dropout:
        return None
    return _network(_lstm_layer, x, list(states), options)


def gru_by_formula(x: Tensor, h0: Tensor, *options: object) -> tuple[Tensor, ...] | None:
    """Replace `torch.gru` for the compiler, which makes more of a formula than of work in place."""
    return _network(_gru_formula, x, [h0], options)


def lstm_by_formula(
    x: Tensor, states: Sequence[Tensor], *options: object
) -> tuple[Tensor, ...] | None:
    """Replace `torch.lstm` for the compiler, which cannot take torch's fused kernel."""
    return _network(_lstm_formula, x, list(states), options)


def _gru_layer(
    x: Tensor, states: list[Tensor], weights: list[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    output = gru_layer(x, states[0], weights)
    return output, [output[-1]]


def _lstm_layer(
    x: Tensor, states: list[Tensor], weights: list[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    first = [state[None] for state in states]
    output, h, c = torch.lstm(x, first, *one_layer(weights))
    return output, [h[0], c[0]]


def _gru_formula(
    x: Tensor, states: list[Tensor], weights: list[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    (h,) = states
    w_ih, w_hh, b_ih, b_hh = weights
    outputs = []
    for from_input in F.linear(x, w_ih, b_ih).unbind():
        input_r, input_z, input_n = from_input.chunk(3, 1)
        state_r, state_z, state_n = F.linear(h, w_hh, b_hh).chunk(3, 1)
        r = (input_r + state_r).sigmoid()
        z = (input_z + state_z).sigmoid()
        n = (input_n + r * state_n).tanh()
        h = n + z * (h - n)
        outputs.append(h)
    return torch.stack(outputs), [h]


def _lstm_formula(
    x: Tensor, states: list[Tensor], weights: list[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    h, c = states
    w_ih, w_hh, b_ih, b_hh = weights
    outputs = []
    for from_input in F.linear(x, w_ih, b_ih + b_hh).unbind():
        i, f, g, o = (from_input + h @ w_hh.T).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        outputs.append(h)
    return torch.stack(outputs), [h, c]


def _network(
    layer: Layer, x: Tensor, states: list[Tensor], arguments: Sequence[object]
) -> tuple[Tensor, ...] | None:
    # A packed sequence comes as a matrix, and with other arguments.
    if x.ndim != 3 or not x.numel() or len(arguments) != len(_Options._fields):
        return None
    options = _Options._make(arguments)
    n_directions = 2 if options.bidirectional else 1
    n_each = 4 if options.has_biases else 2
    if len(options.weights) != n_each * n_directions * options.n_layers:  # it has projections
        return None
    if not is_replaceable(x, *states, *options.weights):
        return None

    if options.batch_first:
        x = x.transpose(0, 1)
    last_states = []
    for depth in range(options.n_layers):
        if depth:
            x = _between_layers(x, options)
        outputs = []
        for direction in range(n_directions):
            index = depth * n_directions + direction
            weights = options.weights[index * n_each : (index + 1) * n_each]
            if not options.has_biases:
                no_bias = x.new_zeros(len(weights[0]))
                weights = [*weights, no_bias, no_bias]
            first = [state[index] for state in states]
            output, last = layer(x.flip(0) if direction else x, first, weights)
            outputs.append(output.flip(0) if direction else output)
            last_states.append(last)
        x = torch.cat(outputs, 2) if options.bidirectional else outputs[0]
    if options.batch_first:
        x = x.transpose(0, 1)
    return x, *(torch.stack(kind) for kind in zip(*last_states, strict=True))


def _between_layers(x: Tensor, options: _Options) -> Tensor:
    dropped = dropout(x, options.dropout, options.training)
    return F.dropout(x, options.dropout, options.training) if dropped is None else dropped
