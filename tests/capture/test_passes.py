"""Each pass leaves a tape's results as they were, and does what it says."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from netwrap._capture import passes
from netwrap._capture.memory import assign_memory
from netwrap._capture.recorder import Recorder
from netwrap._capture.tape import Ref

aten = torch.ops.aten
CPU = torch.device("cpu")

# Each takes the newest tensor and an earlier one, all of 4 by 4.
MOVES = {
    "transpose": lambda x, earlier: x.t(),
    "detach": lambda x, earlier: x.detach(),
    "reshape": lambda x, earlier: x.reshape(2, 8).reshape(4, 4),
    "broadcast a row": lambda x, earlier: x[1].expand(4, 4),
    "add": lambda x, earlier: x + earlier,
    "add its transpose": lambda x, earlier: x + x.t(),
    "scale": lambda x, earlier: x * 0.5,
    "tanh": lambda x, earlier: x.tanh(),
    "product": lambda x, earlier: x @ earlier,
    "change a copy": lambda x, earlier: x.clone().mul_(earlier),
    "relu": lambda x, earlier: x.relu(),
    "softmax": lambda x, earlier: x.softmax(0),
    "round trip": lambda x, earlier: (x * 9).to(torch.int32).float(),
    "bits": lambda x, earlier: (x * 2).contiguous().view(torch.int16)[:, 1::2] / 2**15,
    "fill a part": lambda x, earlier: torch.zeros_like(x).index_copy_(0, torch.arange(1), x[2:3]),
    "split": lambda x, earlier: torch.cat(x.chunk(2)[::-1]),
}


def record(function, *inputs):
    recorder = Recorder()
    recorder.refer(inputs)
    with recorder:
        results = function(*inputs)
    recorder.tape.outputs = recorder.refer(results)
    return recorder.tape


def kernels(tape):
    return [operation.kernel for operation in tape.operations]


def for_replay(tape, weight):
    return passes.use_python_bindings(passes.drop_idle_views(tape))


def with_memory(tape, weight):
    assert passes.can_fold_views(tape)
    tape, memory = assign_memory(tape, weight.device)
    return passes.use_python_bindings(passes.fold_views(tape, {Ref(True, 1): weight, **memory}))


@pytest.mark.parametrize("rewrite", [for_replay, with_memory])
@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from(list(MOVES)), st.integers(0, 9)), max_size=9))
def test_any_chain_of_views_and_arithmetic_keeps_its_bits(rewrite, moves):
    def function(x, weight):
        tensors = [weight, x]
        for name, back in moves:
            tensors.append(MOVES[name](tensors[-1], tensors[back % len(tensors)]))
        return [tensors[-1], tensors[len(tensors) // 2]]

    first, second, weight = torch.randn(3, 4, 4, generator=torch.Generator().manual_seed(0))
    first, weight = first.clone(), weight.clone()  # `second` stays a part of a block, as a batch is
    program = rewrite(record(function, first, weight), weight).program()
    expected = function(second.clone(), weight.clone())
    untouched = [second.clone(), weight.clone()]
    results = program([second, weight])
    program([first, weight])  # which must not overwrite them
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    torch.testing.assert_close([second, weight], untouched, rtol=0, atol=0)


def test_a_layers_gradients_need_no_idle_view():
    def function(x, weight):
        return torch.autograd.grad(F.linear(x, weight).tanh().sum(), weight)

    inputs = [torch.randn(5, 3), torch.randn(2, 3, requires_grad=True)]
    tape = record(function, *inputs)
    shorter = passes.drop_idle_views(tape)
    assert aten.detach.default in kernels(tape) and aten.detach.default not in kernels(shorter)
    assert kernels(shorter).count(aten.t.default) < kernels(tape).count(aten.t.default)
    with torch.no_grad():
        results = shorter.program()(inputs)
    torch.testing.assert_close(results, list(function(*inputs)), rtol=0, atol=0)


def test_only_what_is_not_read_again_is_overwritten():
    def function(x):
        hidden = x + 1
        return [(hidden * 2).relu() + hidden]

    _, memory = assign_memory(record(function, torch.ones(3)), CPU)
    hidden, doubled, rectified = (block.data_ptr() for block in memory.values())
    assert hidden != doubled == rectified


def test_views_of_a_fixed_input_are_made_once_and_follow_its_values():
    weight = torch.arange(6.0)
    tape = record(lambda x, weight: [x * weight.view(2, 3).t()[1]], torch.ones(2), weight)
    folded = passes.fold_views(tape, {Ref(True, 1): weight})
    assert kernels(folded) == [aten.mul.Tensor]
    weight.mul_(10)
    assert folded.program()([torch.ones(2)])[0].tolist() == [10, 40]


def test_a_long_chain_needs_two_blocks_of_memory():
    def function(x, weight):
        for _ in range(10):
            x = (x @ weight).tanh() + 1
        return [x.sum()]

    _, memory = assign_memory(record(function, torch.ones(4, 4), torch.ones(4, 4)), CPU)
    assert len(memory) == 30 and len({block.data_ptr() for block in memory.values()}) == 2


def test_views_of_inputs_that_share_memory_are_not_folded():
    block = torch.arange(8.0)
    assert not passes.can_fold_views(record(lambda x, y: [x + y], block[:2], block[4:6]))
