"""Modules as users write them, assembled at random from blocks that each keep the width."""

import torch
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

WIDTH, N_CODES = 6, 5


class Dense(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, h, codes):
        return F.gelu(super().forward(h))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.gate = (
            nn.Parameter(torch.randn(WIDTH, WIDTH)),
            nn.Parameter(torch.zeros(())),
        )

    def forward(self, h, codes):
        return h + self.gate * F.linear(F.layer_norm(h, (WIDTH,)), self.weight).tanh()


class Layers(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, h, codes):
        return self.layers(h)


class FunctionalDropout(nn.Module):
    def forward(self, h, codes):
        return F.dropout(h, 0.2, self.training)


class Noise(nn.Module):
    def forward(self, h, codes):
        return h + 0.1 * torch.randn_like(h) if self.training else h


class Embedded(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.table = nn.Embedding(N_CODES, WIDTH, **options)

    def forward(self, h, codes):
        return h + self.table(codes)


class RunningMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(WIDTH))

    def forward(self, h, codes):
        if self.training:
            self.mean.mul_(0.8).add_(0.2 * h.detach().mean(0))
        return h - self.mean


class RandomFeatures(nn.Module):
    def __init__(self):
        super().__init__()
        self.projection = torch.randn(WIDTH, WIDTH)  # neither a parameter nor a buffer

    def forward(self, h, codes):
        return h + (h @ self.projection.to(h)).sin()


class Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.second.weight, self.again = self.first.weight, self.first

    def forward(self, h, codes):
        return self.again(self.second(self.first(h).tanh()).relu())


class Masked(Dense):
    def __init__(self):
        super().__init__()
        self.weight.register_hook(torch.triu)


def halved(layer, args, output):
    return output / 2


class Hooked(Dense):
    def __init__(self):
        super().__init__()
        self.register_forward_hook(halved)


class ClipsGradients(nn.Module):
    def forward(self, h, codes):
        if h.requires_grad:
            h.register_hook(lambda grad: grad.clamp(-0.02, 0.02))
        return h


def dense_and(layer):
    return Layers(nn.Linear(WIDTH, WIDTH), layer)


BLOCKS = {
    "dense": Dense,
    "residual": Residual,
    "batch norm": lambda: Layers(nn.BatchNorm1d(WIDTH)),
    "group norm": lambda: Layers(nn.GroupNorm(2, WIDTH)),
    "convolution": lambda: Layers(nn.Unflatten(1, (2, 3)), nn.Conv1d(2, 2, 3, 1, 1), nn.Flatten()),
    "dropout": lambda: dense_and(nn.Dropout(0.3)),
    "functional dropout": FunctionalDropout,
    "embedding": Embedded,
    "padding": lambda: Embedded(padding_idx=1),
    "buffer": RunningMean,
    "plain tensor": RandomFeatures,
    "shared": Shared,
    "frozen": lambda: Dense().requires_grad_(False),
    "frozen norm": lambda: dense_and(nn.BatchNorm1d(WIDTH)).requires_grad_(False).eval(),
    "max norm": lambda: Embedded(max_norm=1.0),
    "noise": Noise,
    "weight hook": Masked,
    "forward hook": Hooked,
    "hook in forward": ClipsGradients,
}


class Assembled(nn.Module):
    """Takes four numbers and a code per row."""

    def __init__(self, blocks):
        super().__init__()
        self.first, self.last = nn.Linear(4, WIDTH), nn.Linear(WIDTH, 3)
        self.blocks = nn.ModuleList(BLOCKS[name]() for name in blocks)

    def forward(self, X):
        h, codes = self.first(X[:, :4]), X[:, 4].long()
        for block in self.blocks:
            h = block(h, codes)
        return self.last(h)


blocks = st.lists(st.sampled_from(list(BLOCKS)), min_size=1, max_size=4).map(tuple)
