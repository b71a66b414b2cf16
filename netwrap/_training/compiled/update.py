"""Clipping and the update of SGD, Adam and AdamW, in a form that compiles once.

torch's functional optimizers branch on their hyperparameters, which would bake them into the
graph. Here they are one input tensor.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from netwrap._training.compiled.tape import layout
from netwrap._training.guard import Guard
from netwrap._training.update import clip_factor

OPTIMIZERS = (SGD, Adam, AdamW)
_SWITCHES = ("maximize", "nesterov", "amsgrad", "decoupled_weight_decay")


@dataclass(frozen=True)
class Rule:
    """The arithmetic of an update. It holds no tensor, so equal rules share compiled code."""

    is_sgd: bool
    clips: bool
    switches: tuple[tuple[str, ...], ...]  # the options that are on, by group
    groups: tuple[int, ...]  # by parameter
    inputs: tuple[tuple[Any, ...], ...]

    def apply(
        self, parameters: list[Tensor], gradients: list[Tensor], inputs: Sequence[Tensor]
    ) -> list[Tensor]:
        """Update the parameters and the state in place. Return the clipped gradients."""
        numbers, state = inputs[0], iter(inputs[1:])
        if self.clips:
            norm = torch.stack([gradient.norm() for gradient in gradients]).norm()
            factor = clip_factor(norm, numbers[0, 0].to(norm.dtype))
            gradients = [gradient * factor for gradient in gradients]
        for parameter, gradient, group in zip(parameters, gradients, self.groups, strict=True):
            on = self.switches[group]
            signed = -gradient if "maximize" in on else gradient
            (_sgd if self.is_sgd else _adam)(parameter, signed, state, numbers[group, 1:], on)
        return gradients


class Update:
    """Binds a `Rule` to the state and the hyperparameters of a real optimizer."""

    def __init__(self, optimizer: Optimizer, parameters: list[Tensor], clip: float | None) -> None:
        self.optimizer, self.clip = optimizer, clip
        self._is_sgd, self._state = type(optimizer) is SGD, optimizer.state
        self._switches, self._numbers = self._read()
        groups = optimizer.param_groups
        group_of = {id(p): index for index, group in enumerate(groups) for p in group["params"]}
        self.state = [
            optimizer.state.get(parameter, {}).get(name)
            for parameter in parameters
            for name in self._state_names(self._switches[group_of[id(parameter)]])
        ]
        # The optimizer's own first step creates its state.
        self.is_ready = all(isinstance(tensor, Tensor) for tensor in self.state)
        device = parameters[0].device
        dtype = torch.float32 if device.type == "mps" else torch.float64
        self.inputs = [torch.tensor(self._numbers, dtype=dtype, device=device), *self.state]
        self._guard = Guard([optimizer.state], {}, tensor_attributes=())
        self.rule = Rule(
            self._is_sgd,
            clip is not None,
            tuple(self._switches),
            tuple(group_of[id(parameter)] for parameter in parameters),
            tuple(map(layout, self.inputs)) if self.is_ready else (),
        )

    def refresh(self) -> bool:
        """Pass on the current hyperparameters. Return whether the rule and the state still fit."""
        switches, numbers = self._read()
        if switches != self._switches or self.optimizer.state is not self._state:
            return False
        if numbers != self._numbers:
            self._numbers = numbers
            self.inputs[0].copy_(torch.tensor(numbers, dtype=self.inputs[0].dtype))
        return not self._guard.change()

    def _read(self) -> tuple[list[tuple[str, ...]], list[list[float]]]:
        switches, numbers = [], []
        for group in self.optimizer.param_groups:
            on = tuple(filter(group.get, _SWITCHES))
            if self._is_sgd:
                on += ("momentum",) if group["momentum"] else ()
                own = (group["momentum"], group["dampening"])
            else:
                own = (*group["betas"], group["eps"])
            switches.append(on)
            shared = (self.clip or 0, group["lr"], group["weight_decay"])
            numbers.append(list(map(float, shared + own)))
        return switches, numbers

    def _state_names(self, on: tuple[str, ...]) -> list[str]:
        if self._is_sgd:
            return ["momentum_buffer"] * ("momentum" in on)
        return ["step", "exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * ("amsgrad" in on)


def _sgd(
    parameter: Tensor, gradient: Tensor, state: Iterator[Tensor], numbers: Tensor, on: Sequence[str]
) -> None:
    lr, decay, momentum, dampening = numbers.to(parameter.dtype).unbind()
    direction = gradient + decay * parameter
    if "momentum" in on:
        velocity = next(state)
        velocity.copy_(momentum * velocity + (1 - dampening) * direction)
        direction = direction + momentum * velocity if "nesterov" in on else velocity
    parameter.sub_(lr * direction)


def _adam(
    parameter: Tensor, gradient: Tensor, state: Iterator[Tensor], numbers: Tensor, on: Sequence[str]
) -> None:
    step, mean, square = next(state), next(state), next(state)
    count = step.add_(1).to(numbers)
    lr, decay, beta1, beta2, eps = numbers.unbind()
    # Stacking makes the compiler work these out once, and not for every weight.
    corrections = torch.stack([lr / (1 - beta1**count), (1 - beta2**count).rsqrt()])
    size, unbias = corrections.to(parameter.dtype).unbind()
    shrink, decay, rest1, beta2, rest2, eps = (
        x.to(parameter.dtype) for x in (1 - lr * decay, decay, 1 - beta1, beta2, 1 - beta2, eps)
    )
    if "decoupled_weight_decay" in on:
        parameter.mul_(shrink)
    else:
        gradient = gradient + decay * parameter
    mean.add_(rest1 * (gradient - mean))
    square.copy_(beta2 * square + rest2 * gradient * gradient)
    if "amsgrad" in on:
        largest = next(state)
        square = largest.copy_(torch.maximum(largest, square))
    parameter.sub_(size * mean / (square.sqrt() * unbias + eps))
