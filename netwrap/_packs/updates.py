"""Each member's optimizer step, on its row of a pack's weights and gradients."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.sgd import sgd

from netwrap._training.update import Group, is_plain_adam, step_adam

_ADAM_OPTIONS = ("lr", "betas", "eps", "weight_decay", "decoupled_weight_decay", "maximize")
_SGD_OPTIONS = ("lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize")
_adam_options, _sgd_options = (
    operator.itemgetter(*_ADAM_OPTIONS),
    operator.itemgetter(*_SGD_OPTIONS),
)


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
        self.is_sgd = type(optimizer) is SGD
        self.state: dict[str, Tensor] | None = None
        is_adam = type(optimizer) in (Adam, AdamW) and is_plain_adam(self.options)
        self._fits_in_rows = len(optimizer.param_groups) == 1 and (is_adam or self.is_sgd)
        if all(map(optimizer.state.get, parameters)):  # from an earlier pack
            self._lay_out_state()

    def step_alone(self) -> None:
        """Take the optimizer's own step."""
        self.optimizer.step()
        self._lay_out_state()

    def _lay_out_state(self) -> None:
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
    adams: dict[Any, Group] = {}
    sgds: dict[Any, Group] = {}
    for update in updates:
        options = update.options
        if update.state is None or (options.get("momentum") and not update.state):
            update.step_alone()
            continue
        groups, key = (sgds, _sgd_options) if update.is_sgd else (adams, _adam_options)
        weights, grads, states, _ = groups.setdefault(key(options), ([], [], [], options))
        weights.append(update.weights)
        grads.append(update.grads)
        states.append(update.state)
    step_adam(list(adams.values()))
    for values, (weights, grads, states, _) in sgds.items():
        buffers = [state.get("momentum_buffer") for state in states]
        sgd(weights, grads, buffers, **dict(zip(_SGD_OPTIONS, values, strict=True)))
