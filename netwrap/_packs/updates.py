"""Each member's optimizer step, on its row of a pack's weights and gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.sgd import sgd

from netwrap._training.update import is_plain_adam, step_adam

_ADAM_OPTIONS = ("lr", "betas", "eps", "weight_decay", "decoupled_weight_decay", "maximize")
_SGD_OPTIONS = ("lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize")


def scatter(row: Tensor, sizes: Sequence[int], like: Sequence[Tensor]) -> list[Tensor]:
    """Cut `row` into parts of `sizes`, and view the start of each in the shape of `like`."""
    parts = zip(row.split_with_sizes(sizes), like, strict=True)
    return [part[: tensor.numel()].view(tensor.shape) for part, tensor in parts]


class Update:
    """One member's optimizer, whose parameters and gradients are views of `weights` and `grads`.

    The optimizer's own `step` is always right. After the first, which creates the state, a plain
    Adam or SGD has that state laid out in rows too, so that it updates one tensor instead of many.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        parameters: list[Any],
        weights: Any,
        grads: Any,
        sizes: list[int],
    ) -> None:
        self.optimizer, self.parameters = optimizer, parameters
        self.weights, self.grads, self.sizes = weights, grads, sizes
        self.options = optimizer.param_groups[0]
        self.names = _SGD_OPTIONS if type(optimizer) is SGD else _ADAM_OPTIONS
        self.state: dict[str, Tensor] | None = None
        is_adam = type(optimizer) in (Adam, AdamW) and is_plain_adam(self.options)
        self._fits_in_rows = len(optimizer.param_groups) == 1 and (
            is_adam or type(optimizer) is SGD
        )

    def step_alone(self) -> None:
        """Take the optimizer's own step."""
        self.optimizer.step()
        if not self._fits_in_rows:
            return
        states = [self.optimizer.state.get(parameter, {}) for parameter in self.parameters]
        self.state = {}
        for name, value in states[0].items():
            if name == "step":
                row, views = value, [value] * len(states)
            else:
                row = torch.zeros_like(self.weights)
                views = scatter(row, self.sizes, self.parameters)
            self.state[name] = row
            for state, view in zip(states, views, strict=True):
                state[name] = view.copy_(state[name])

    def release(self) -> None:
        """Give the optimizer tensors of its own again."""
        for state in self.optimizer.state.values() if self.state else ():
            state.update({name: value.clone() for name, value in state.items()})


def take_steps(updates: Sequence[Update]) -> None:
    """Step all, in one call for those that have the same options now."""
    groups: dict[Any, list[Update]] = {}
    for update in updates:
        if update.state is None or (update.options.get("momentum") and not update.state):
            update.step_alone()
        else:
            key = tuple([update.options[name] for name in update.names])
            groups.setdefault(key, []).append(update)
    for key, group in groups.items():
        first = group[0]
        options = dict(zip(first.names, key, strict=True))
        weights, grads = [each.weights for each in group], [each.grads for each in group]
        states: list[Any] = [each.state for each in group]
        if first.names is _ADAM_OPTIONS:
            step_adam(weights, grads, states, options)
        else:
            sgd(weights, grads, [state.get("momentum_buffer") for state in states], **options)
