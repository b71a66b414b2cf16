"""All members' `TabularMLP` in one pass: for a few rows, the time is that of the calls."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from netwrap._capture.guard import TENSOR_VERSION, Guard
from netwrap._capture.observer import Observer
from netwrap._modules.tabular import TabularMLP

MOST_ROWS = 64  # from where on the members are as fast one by one


class StackedMembers:
    """A copy of the modules' weights, with the members on the first axis."""

    def __init__(self, modules: Sequence[nn.Module], numbers: Tensor, categories: Tensor) -> None:
        self.modules: list[Any] = list(modules)
        self.is_usable = all(map(_is_as_built, modules)) and len(set(map(repr, modules))) == 1
        observer = Observer()
        if self.is_usable:
            self._stack()
            with torch.no_grad(), observer.active():
                expected = [module(numbers, categories) for module in modules]
            # A user may have put hooks on them.
            got = self.outputs(numbers, categories)
            self.is_usable = torch.allclose(got, torch.stack(expected), rtol=1e-3, atol=1e-4)
        self._guard = Guard(modules, observer.code, tensor_attributes=TENSOR_VERSION)

    def is_of(self, modules: Sequence[nn.Module]) -> bool:
        """Tell whether these are the stacked modules, and nothing has changed them."""
        return self.modules == list(modules) and not (self.is_usable and self._guard.change())

    @torch.no_grad()
    def _stack(self) -> None:
        def stacked(get: Callable[[Any], Tensor]) -> Tensor:
            return torch.stack([get(module) for module in self.modules])

        first = self.modules[0]
        self._waves = None
        if first.numbers is not None:
            by_module = [module.numbers.waves() for module in self.modules]
            self._waves = [torch.stack(parts) for parts in zip(*by_module, strict=True)]
        self._table = None
        if first.categories is not None and first.categories.table is not None:
            self._table = stacked(lambda x: x.categories.table)
        self._factors = stacked(lambda x: x._input_factors()[None])
        self._layers = []
        for layers in zip(*(module.layers for module in self.modules), strict=True):
            if isinstance(layers[0], nn.Linear):
                weight = torch.stack([layer.weight.T for layer in layers])
                self._layers.append((weight, torch.stack([layer.bias[None] for layer in layers])))

    def outputs(self, numbers: Tensor, categories: Tensor) -> Tensor:
        """Return what each module would in eval mode: `(members, rows, outputs)`."""
        first = self.modules[0]
        n_members = len(self.modules)
        parts = [numbers.expand(n_members, -1, -1)]
        if self._waves is not None:
            phase, frequency, weight = self._waves
            waves = torch.addcmul(phase, frequency, first.numbers.measurements(numbers)).cos_()
            parts.append((weight @ waves).flatten(1, 2).mT)
        if first.categories is not None:
            one_hot, many = first.categories.split(categories, numbers)
            parts += [each.expand(n_members, -1, -1) for each in one_hot]
            if self._table is not None:
                parts.append(self._table[:, many].flatten(2))
        hidden = torch.cat(parts, 2).mul_(self._factors)
        for weight, bias in self._layers[:-1]:
            hidden = F.silu(torch.baddbmm(bias, hidden, weight))
        weight, bias = self._layers[-1]
        return torch.baddbmm(bias, hidden, weight)


def _is_as_built(module: nn.Module) -> bool:
    """Tell whether a module has the layers that `outputs` computes, on the CPU."""
    if type(module) is not TabularMLP:
        return False
    kinds = [type(layer) for layer in module.layers]
    has_its_layers = kinds == [nn.Linear, nn.SiLU] * (len(kinds) // 2) + [nn.Linear]
    is_plain = all(x.is_cpu and x.dtype == torch.float32 for x in module.parameters())
    return has_its_layers and is_plain and not any(x.training for x in module.modules())
