import copy

import pytest
import torch
from torch import nn

from netwrap._model.batched_muon import BatchedMuon

OPTIONS = {"betas": (0.9, 0.95), "eps": 1e-3, "weight_decay": 0.1}


def loss_of(layer, seed):
    X = torch.randn(30, 8, generator=torch.Generator().manual_seed(seed))
    return (layer(X) - X[:, :4].sin()).square().mean()


@pytest.mark.parametrize("rates", [[0.02], [0.02, 0.02], [0.02, 0.005]])
def test_it_is_torchs_muon_and_adamw(rates):
    layers = [nn.Linear(8, 4) for _ in rates]
    twins = copy.deepcopy(layers)
    ours, theirs = [], []
    for layer, twin, lr in zip(layers, twins, rates, strict=True):
        groups = [{"params": [layer.bias]}, {"params": [layer.weight], "orthogonalize": True}]
        ours.append(BatchedMuon(groups, lr, **OPTIONS))
        theirs.append(torch.optim.AdamW([twin.bias], lr, **OPTIONS))
        theirs.append(torch.optim.Muon([twin.weight], 1.5 * lr, weight_decay=0.1 / 1.5, ns_steps=4))
    start = [layer.weight.detach().clone() for layer in layers]
    for step in range(5):
        for layer in layers + twins:
            layer.zero_grad()
            loss_of(layer, step).backward()
        BatchedMuon.step_together(ours)
        for optimizer in theirs:
            optimizer.step()
    for layer, twin, before in zip(layers, twins, start, strict=True):
        torch.testing.assert_close(layer.bias, twin.bias, atol=1e-4, rtol=0)
        # torch computes in bfloat16.
        assert (layer.weight - twin.weight).norm() < 0.05 * (twin.weight - before).norm()
