"""Modules that draw random numbers, against scikit-learn's own search."""

import pytest
import torch
from torch.nn import functional as F

from tests.packs.test_packs import (
    assert_one_pack,
    classifier,
    compare,
    packs_of_two,  # noqa: F401
    pytestmark,  # noqa: F401
)
from tests.packs.test_vmap import assert_one_by_one, between


def when_training(draw):
    """Scoring runs without gradients, and must draw nothing to be comparable."""
    return between(lambda h: draw(h) if torch.is_grad_enabled() else h)


NOISES = {
    "randn_like": lambda h: h + torch.randn_like(h),
    "rand_like": lambda h: h * torch.rand_like(h),
    "transposed": lambda h: h + torch.randn_like(h.T).T,
    "with gaps": lambda h: h + torch.randn_like(h[:, ::2]).repeat(1, 2),
    "another dtype": lambda h: h + torch.randn_like(h, dtype=torch.float32),
    "randn": lambda h: h + torch.randn(len(h), 12, dtype=h.dtype),
    "rand": lambda h: h * (torch.rand(len(h), 1) > 0.3),
    "randint": lambda h: h * torch.randint(1, 4, h.shape),
    "randperm": lambda h: h + h[torch.randperm(len(h))],
    "normal_": lambda h: h + torch.empty_like(h).normal_(0, 0.5),
    "uniform_": lambda h: h * h.new_empty(12).uniform_(0.5, 1.5),
    "bernoulli_": lambda h: h * h.new_empty(len(h), 1).bernoulli_(0.8).div_(0.8),
    "among dropout": lambda h: F.dropout(F.dropout(h, 0.2) + torch.randn_like(h), 0.3),
}


@pytest.mark.parametrize("name", NOISES)
def test_each_member_draws_its_own_noise(name):
    net = classifier(when_training(NOISES[name]), max_epochs=2)
    assert_one_pack(compare(net, {"random_state": [0, 1]}))


@pytest.mark.parametrize(
    "draw, why",
    [
        (lambda h: h * torch.empty_like(h).bernoulli_(h.detach().sigmoid()), "a tensor or a"),
        (lambda h: h + torch.randn(12, generator=torch.default_generator), "a generator"),
        (lambda h: h + torch.empty(12).normal_(), "vmap"),
        (lambda h: F.rrelu(h, training=True), "rrelu"),
    ],
)
def test_other_draws_run_one_by_one(draw, why):
    assert_one_by_one(compare(classifier(when_training(draw)), {}, atol=0), why)
