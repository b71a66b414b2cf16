"""Each rule's formula and kernel, against the optimizer's own step."""

import copy

import pytest
import torch
from torch.optim import SGD, Adam, AdamW

from netwrap._model.optimizer_rules import RULES, Group

OPTIONS = {
    SGD: [
        {"momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1},
        {"momentum": 0.8, "nesterov": True, "maximize": True},
    ],
    Adam: [{"fused": True, "weight_decay": 0.1, "maximize": True}, {"amsgrad": True}],
    AdamW: [{"fused": True, "betas": (0.5, 0.9)}],
}
CASES = [(kind, options) for kind in RULES for options in [{}, *OPTIONS.get(kind, [])]]


def after_one_step(kind, options):
    """Return two equal optimizers that have made their state, and further gradients."""
    first, *gradients = torch.randn(4, 5, generator=torch.Generator().manual_seed(0)).double()
    weight = torch.linspace(-1, 1, 5, dtype=torch.float64, requires_grad=True)
    optimizer = kind([weight], lr=0.1, **options)
    weight.grad = first
    optimizer.step()
    return optimizer, copy.deepcopy(optimizer), gradients


def final_weight(optimizer, gradients):
    (weight,) = optimizer.param_groups[0]["params"]
    for gradient in gradients:
        weight.grad = gradient.clone()
        optimizer.step()
    return weight


@pytest.mark.parametrize(("kind", "options"), CASES)
def test_the_formula_is_the_optimizers_step(kind, options):
    optimizer, reference, gradients = after_one_step(kind, options)
    rule = RULES[kind]
    group = optimizer.param_groups[0]
    (weight,) = group["params"]
    switches = rule.switches(group)
    state = {name: optimizer.state[weight][name] for name in rule.state_names(switches)}
    numbers = torch.tensor(rule.numbers(group), dtype=torch.float64)
    with torch.no_grad():
        for gradient in gradients:
            rule.formula(weight, gradient, state, numbers, switches)
    torch.testing.assert_close(weight, final_weight(reference, gradients), rtol=1e-12, atol=0)


def has_kernel(kind, options):
    return RULES[kind].has_kernel(kind([torch.zeros(1)], lr=0.1, **options).param_groups[0])


@pytest.mark.parametrize(("kind", "options"), [case for case in CASES if has_kernel(*case)])
def test_the_kernel_gives_the_bits_of_the_optimizers_step(kind, options):
    optimizer, reference, gradients = after_one_step(kind, options)
    group = optimizer.param_groups[0]
    (weight,) = group["params"]
    for gradient in gradients:
        work = Group([weight.detach()], [gradient.clone()], [optimizer.state[weight]], group)
        RULES[kind].kernel([work])
    assert torch.equal(weight, final_weight(reference, gradients))
