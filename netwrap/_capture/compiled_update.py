"""Clipping and an optimizer's update as part of a graph, in a form that compiles once.

torch's functional optimizers branch on their hyperparameters, which would bake them into the
graph. Here they are one input tensor.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from netwrap._capture.guard import Guard
from netwrap._capture.tape import Layout, layout
from netwrap._model.optimizer_rules import RULES, OptimizerRule
from netwrap._model.update import clip_factor


@dataclass(frozen=True)
class Formula:
    """The arithmetic of an update. It holds no tensor, so equal formulas share compiled code."""

    rule: OptimizerRule
    clips: bool
    switches: tuple[tuple[str, ...], ...]  # by parameter group
    groups: tuple[int, ...]  # by parameter
    inputs: tuple[Layout, ...]

    def apply(
        self, parameters: list[Tensor], gradients: list[Tensor], inputs: Sequence[Tensor]
    ) -> list[Tensor]:
        """Update the parameters and the state in place. Return the clipped gradients.

        The first input has a row for each group: the limit of the norm, and the rule's numbers.
        The others are the state of each parameter in turn.
        """
        numbers = inputs[0]
        state_tensors = iter(inputs[1:])
        if self.clips:
            norm = torch.stack([gradient.norm() for gradient in gradients]).norm()
            factor = clip_factor(norm, numbers[0, 0].to(norm.dtype))
            gradients = [gradient * factor for gradient in gradients]
        for parameter, gradient, group in zip(parameters, gradients, self.groups, strict=True):
            switches = self.switches[group]
            state = {name: next(state_tensors) for name in self.rule.state_names(switches)}
            self.rule.formula(parameter, gradient, state, numbers[group, 1:], switches)
        return gradients


class CompiledUpdate:
    """Binds a `Formula` to the state and the hyperparameters of a real optimizer."""

    def __init__(self, optimizer: Optimizer, parameters: list[Tensor], clip: float | None) -> None:
        self._optimizer = optimizer
        self._clip = clip
        self._rule = RULES[type(optimizer)]
        self._all_state = optimizer.state
        self._switches = self._read_switches()
        self._numbers = self._read_numbers()

        group_of = {}
        for index, group in enumerate(optimizer.param_groups):
            group_of.update(dict.fromkeys(map(id, group["params"]), index))
        groups = tuple(group_of[id(parameter)] for parameter in parameters)
        found = [
            optimizer.state.get(parameter, {}).get(name)
            for parameter, group in zip(parameters, groups, strict=True)
            for name in self._rule.state_names(self._switches[group])
        ]
        self.state = [tensor for tensor in found if isinstance(tensor, Tensor)]
        self.is_ready = len(self.state) == len(found)  # the optimizer's own first step makes it

        device = parameters[0].device
        dtype = torch.float32 if device.type == "mps" else torch.float64
        self.inputs = [torch.tensor(self._numbers, dtype=dtype, device=device), *self.state]
        self._guard = Guard([optimizer.state], {}, tensor_attributes=())
        layouts = tuple(map(layout, self.inputs))
        self.formula = Formula(self._rule, clip is not None, self._switches, groups, layouts)

    def refresh(self) -> bool:
        """Pass on the current hyperparameters. Return whether formula and state still fit."""
        if self._read_switches() != self._switches or self._optimizer.state is not self._all_state:
            return False
        numbers = self._read_numbers()
        if numbers != self._numbers:
            self._numbers = numbers
            self.inputs[0].copy_(torch.tensor(numbers, dtype=self.inputs[0].dtype))
        return not self._guard.change()

    def _read_switches(self) -> tuple[tuple[str, ...], ...]:
        return tuple(map(self._rule.switches, self._optimizer.param_groups))

    def _read_numbers(self) -> list[list[float]]:
        limit = float(self._clip or 0)
        groups = self._optimizer.param_groups
        return [[limit, *map(float, self._rule.numbers(group))] for group in groups]
