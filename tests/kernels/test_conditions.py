"""Code that runs its layers in unusual ways keeps torch's kernels, and its right gradients."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from netwrap._kernels.mode import FOR_KERNELS, CheaperKernels
from tests.kernels.support import random


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpointed_block_is_recomputed_with_the_same_mask(use_reentrant):
    x = random(128, 64)
    with CheaperKernels(FOR_KERNELS):
        y = checkpoint(lambda x: F.dropout(x, 0.5) ** 2, x, use_reentrant=use_reentrant)
    y.sum().backward()
    torch.testing.assert_close(x.grad, 2 * y / x)


def test_function_transforms_and_forward_mode():
    gru, x = nn.GRU(3, 4).double(), random(6, 2, 3)

    def derivatives():
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, torch.ones_like(x))
            tangent = forward_ad.unpack_dual(gru(dual)[0]).tangent
        jacobian = torch.autograd.functional.jacobian(lambda x: gru(x)[1], x, vectorize=True)
        output = gru(x)[1]
        (rows,) = torch.autograd.grad(output, x, torch.ones(2, 1, 2, 4), is_grads_batched=True)
        return tangent, torch.func.jacrev(lambda x: gru(x)[1])(x), jacobian, rows

    with CheaperKernels(FOR_KERNELS):
        ours = derivatives()
    torch.testing.assert_close(ours, derivatives())


def test_each_row_of_a_vmap_gets_its_own_mask():
    with CheaperKernels(FOR_KERNELS):
        masks = torch.vmap(F.dropout, randomness="different")(torch.ones(2, 5000))
    assert not torch.equal(*masks)


def test_a_part_that_the_user_has_compiled_stays_one_graph():
    part = torch.compile(
        lambda x: F.dropout(x, 0.5).softmax(-1), backend="aot_eager", fullgraph=True
    )
    results = []
    for replacements in (FOR_KERNELS, {}):
        torch.manual_seed(0)
        with CheaperKernels(replacements):
            results.append(part(torch.ones(1000, 5)))
    assert torch.equal(*results)
