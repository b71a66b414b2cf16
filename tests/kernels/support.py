"""Comparing a cheaper kernel with the function of torch's that it replaces."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from netwrap._kernels.mode import FOR_KERNELS, CheaperKernels
from netwrap._utils.nested import leaves


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.seen.append(operation.overloadpacket.__name__)
        return operation(*args, **kwargs or {})


def run(function, tensors, mode, order=1):
    """Return the outputs, the gradients of a random projection of them, and the kernels' names."""
    with Operations() as operations, mode:
        outputs = [x for x in leaves(function()) if x is not None]
    generator = torch.Generator().manual_seed(1)
    total = sum((x * torch.randn(x.shape, generator=generator)).sum() for x in outputs)
    gradients = torch.autograd.grad(total, tensors, create_graph=order > 1)
    if order > 1:
        penalty = sum(gradient.square().sum() for gradient in gradients)
        gradients = torch.autograd.grad(penalty, tensors)
    return outputs, gradients, operations.seen


def assert_replaced_alike(function, tensors, replacements=FOR_KERNELS, order=1):
    """Expect other kernels than torch's, and the same values, layouts and gradients in float64."""
    outputs, gradients, kernels = run(function, tensors, CheaperKernels(replacements), order)
    expected = run(function, tensors, contextlib.nullcontext(), order)
    assert kernels != expected[2]
    torch.testing.assert_close((outputs, gradients), expected[:2], rtol=1e-11, atol=1e-11)
    for ours, theirs in zip(outputs, expected[0], strict=True):
        assert long_strides(ours) == long_strides(theirs)


def assert_left_to_torch(function):
    seen = []
    for mode in (CheaperKernels(FOR_KERNELS), contextlib.nullcontext()):
        torch.manual_seed(0)
        with Operations() as operations, mode:
            seen.append((function(), operations.seen))
    assert seen[0][1] == seen[1][1]
    torch.testing.assert_close(seen[0][0], seen[1][0], rtol=0, atol=0)


def long_strides(x):
    return [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]


def random(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)
