"""Each member's optimizer step, on its row of a pack's weights and gradients."""

import operator
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from netwrap._model.optimizer_rules import RULES, Group, OptimizerRule


def scatter(row: Tensor, sizes: Sequence[int], like: Sequence[Tensor]) -> list[Tensor]:
    """Cut `row` into parts of `sizes`, and view the start of each in the shape of `like`."""
    parts = zip(row.split_with_sizes(sizes), like, strict=True)
    return [part[: tensor.numel()].view(tensor.shape) for part, tensor in parts]


class Update:
    """One member's optimizer, whose parameters and gradients are views of `weights` and `grads`.

    The optimizer's own `step` is always right. After the first, which creates the state, one whose
    rule has a kernel gets that state laid out in rows too. It then updates one tensor, not many.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        parameters: list[Tensor],
        weights: Tensor,
        grads: Tensor,
        sizes: list[int],
    ) -> None:
        self.optimizer = optimizer
        self.parameters = parameters
        self.weights = weights
        self.grads = grads
        self.sizes = sizes
        self.options = optimizer.param_groups[0]
        self.state: dict[str, Tensor] | None = None  # in rows
        self.rule: OptimizerRule | None = None
        rule = RULES.get(type(optimizer))
        if rule is not None and len(optimizer.param_groups) == 1 and rule.has_kernel(self.options):
            self.rule = rule
            self.kernel_options = operator.itemgetter(*rule.kernel_options)
        if all(map(optimizer.state.get, parameters)):  # from an earlier pack
            self._lay_out_state()

    def step_alone(self) -> None:
        """Take the optimizer's own step."""
        self.optimizer.step()
        self._lay_out_state()

    def _lay_out_state(self) -> None:
        if self.rule is None:
            return
        states = [self.optimizer.state.get(parameter, {}) for parameter in self.parameters]
        self.state = {}
        for name, value in states[0].items():
            if name == "step":  # one count serves all parameters
                row = value
                views = [value] * len(states)
            else:
                row = torch.zeros_like(self.weights)
                views = scatter(row, self.sizes, self.parameters)
            self.state[name] = row
            for state, view in zip(states, views, strict=True):
                state[name] = view.copy_(state[name])

    def release(self) -> None:
        """Give the optimizer tensors of its own again."""
        if self.state:
            for state in self.optimizer.state.values():
                state.update({name: value.clone() for name, value in state.items()})


def take_steps(updates: Sequence[Update]) -> None:
    """Step all, in one call for those that have the same options now."""
    groups: dict[OptimizerRule, dict[Hashable, Group]] = {}
    for update in updates:
        rule = update.rule
        state = update.state
        options = update.options
        # A schedule may switch SGD's momentum on, whose state only the optimizer can make.
        if (
            rule is None
            or state is None
            or (not state and rule.state_names(rule.switches(options)))
        ):
            update.step_alone()
            continue
        by_options = groups.setdefault(rule, {})
        key = update.kernel_options(options)
        if key not in by_options:
            by_options[key] = Group([], [], [], options)
        group = by_options[key]
        group.weights.append(update.weights)
        group.grads.append(update.grads)
        group.states.append(state)
    for rule, by_options in groups.items():
        rule.kernel(list(by_options.values()))
