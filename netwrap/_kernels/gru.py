"""One layer of a GRU, in one direction, with its backward pass written out.

torch runs a GRU on a CPU as about forty small kernels for each time step. Here, all that does not
depend on the step before is computed for the whole sequence at once, which leaves eight.

    r, z = sigmoid(W_irz x + b_irz + W_hrz h + b_hrz)
    n = tanh(W_in x + b_in + r * (W_hn h + b_hn))
    h' = n + z * (h - n)

Tensors are (steps, features, rows) here, so that each gate of a step is one block of memory.
"""

from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def gru_layer(x: Tensor, h0: Tensor, weights: list[Tensor]) -> Tensor:
    """Return the states as (steps, rows, width), for `x` as (steps, rows, features)."""
    return _Layer.apply(x, h0, *weights)  # type: ignore[no-untyped-call, unused-ignore]


def one_layer(weights: list[Tensor]) -> tuple[list[Tensor], bool, int, float, bool, bool, bool]:
    """Return the options of `torch.gru` and `torch.lstm` for what `gru_layer` takes."""
    has_biases = training = True
    bidirectional = batch_first = False
    return weights, has_biases, 1, 0.0, training, bidirectional, batch_first


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, h0: Tensor, *weights: Tensor) -> Tensor:
        states, gates, candidates = _forward(x, h0, *weights)
        ctx.save_for_backward(x, h0, *weights, states, gates, candidates)
        return _swap_rows_and_features(states[1:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, states, gates, candidates = ctx.saved_tensors
        if torch.is_grad_enabled() or _is_batched(grad):
            return _gradients_by_torch(inputs, ctx.needs_input_grad, grad)
        x, _, w_ih, w_hh, _, _ = inputs
        width = w_hh.shape[1]
        d_gates, d_candidates, d_h0 = _backward(grad, states, gates, candidates, w_hh)
        d_rz = d_gates[:, : 2 * width]
        d_x = None
        if ctx.needs_input_grad[0]:
            d_x = d_rz.mT @ w_ih[: 2 * width] + d_candidates.mT @ w_ih[2 * width :]
        d_w_ih = torch.cat([_sum_of_products(d_rz, x), _sum_of_products(d_candidates, x)])
        d_w_hh = _sum_of_products(d_gates, states[:-1].mT)
        d_b_hh = d_gates.sum(0).sum(1)
        d_b_ih = torch.cat([d_b_hh[: 2 * width], d_candidates.sum(0).sum(1)])
        return d_x, d_h0, d_w_ih, d_w_hh, d_b_ih, d_b_hh


def _is_batched(grad: Tensor) -> bool:
    """Tell whether `grad` stands for many, as in a vectorized Jacobian. It then has no memory."""
    try:
        grad.untyped_storage()
    except RuntimeError:
        return True
    return False


def _sum_of_products(left: Tensor, right: Tensor) -> Tensor:
    """Multiply two matrices for each step, and add the products up."""
    _, n_rows, n_columns = right.shape
    if n_columns <= n_rows:  # then all products together take no more memory than `left`
        return torch.bmm(left, right).sum(0)
    return left.transpose(0, 1).flatten(1) @ right.flatten(0, 1)


def _gradients_by_torch(
    inputs: list[Tensor], are_needed: tuple[bool, ...], grad: Tensor
) -> tuple[Tensor | None, ...]:
    """Run torch's own layer, whose gradients have gradients, as a gradient penalty needs."""

    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Through views, so that a tensor that is passed twice gets a gradient for each place.
        x, h0, *weights = inputs = [each.view_as(each) for each in inputs]
        output, _ = torch.gru(x, h0[None], *one_layer(weights))
    wanted = [each for each, is_needed in zip(inputs, are_needed, strict=True) if is_needed]
    gradients = iter(torch.autograd.grad(output, wanted, grad, create_graph=create_graph))
    return tuple(next(gradients) if is_needed else None for is_needed in are_needed)


def _forward(
    x: Tensor, h0: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor, b_hh: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the states, from `h0` on; the gates r, z and W_hn h + b_hn; and the candidates n."""
    n_steps, n_rows, _ = x.shape
    width = w_hh.shape[1]
    rz = slice(2 * width)
    n = slice(2 * width, None)

    # The input's part. Zero weights leave the third block of the gates to its bias.
    weight = torch.cat([w_ih[rz], torch.zeros_like(w_ih[n])])
    bias = torch.cat([b_ih[rz] + b_hh[rz], b_hh[n]])
    gates = torch.baddbmm(bias[:, None], weight.expand(n_steps, -1, -1), x.mT)
    candidates = torch.baddbmm(b_ih[n, None], w_ih[n].expand(n_steps, -1, -1), x.mT)

    states = x.new_empty(n_steps + 1, width, n_rows)
    state = states[0].copy_(h0.T)
    blocks = (gates, gates[:, rz], *gates.chunk(3, 1), candidates, states[1:])
    for all_gates, both, r, z, from_state, candidate, following in zip(*blocks, strict=True):
        all_gates.addmm_(w_hh, state)
        both.sigmoid_()
        candidate.addcmul_(r, from_state).tanh_()
        state = torch.lerp(candidate, state, z, out=following)
    return states, gates, candidates


def _backward(
    grad: Tensor, states: Tensor, gates: Tensor, candidates: Tensor, w_hh: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the gates and the candidates, before their activations, and of h0."""
    r, z, from_state = gates.chunk(3, 1)

    # Each is the gradient of its step's new state times a factor, which is known beforehand.
    d_candidates = aten.tanh_backward(1 - z, candidates)
    d_gates = torch.empty_like(gates)
    d_r, d_z, d_from_state = d_gates.chunk(3, 1)
    aten.sigmoid_backward(torch.mul(d_candidates, from_state, out=d_r), r, grad_input=d_r)
    aten.sigmoid_backward(torch.sub(states[:-1], candidates, out=d_z), z, grad_input=d_z)
    torch.mul(d_candidates, r, out=d_from_state)

    d_states = torch.empty_like(states)
    d_states[0].zero_()
    d_states[1:].copy_(grad.mT)
    w_hh_transposed = w_hh.T.contiguous()
    d_state = d_states[-1]
    blocks = (d_gates, d_gates.unflatten(1, (3, -1)), z, d_states[:-1])
    for stacked, by_gate, kept, d_previous in reversed(list(zip(*blocks, strict=True))):
        by_gate.mul_(d_state)
        d_state = d_previous.addcmul_(d_state, kept).addmm_(w_hh_transposed, stacked)
    return d_gates, d_candidates.mul_(d_states[1:]), _swap_rows_and_features(d_state)


def _swap_rows_and_features(x: Tensor) -> Tensor:
    return x.mT.clone(memory_format=torch.contiguous_format)
