"""The members' weights as the rows of one matrix, and the optimizers' steps on those rows."""

import itertools
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from netwrap._model.batched_muon import BatchedMuon
from netwrap._model.optimizer_rules import RULES, Group, OptimizerRule
from netwrap._packs.fits import Unpackable
from netwrap._packs.member import Member
from netwrap._packs.vmap import named_tensors


class WeightMatrix:
    """Has a row for each member, in `weights` and in `grads`, and a block for each parameter.

    A member's parameters become views of its row. So its callbacks, optimizer and validation work
    on it as in a plain fit.

    With a `padded_width`, the members' inputs differ in width, and so do the weights that take
    them. Their blocks have room for the largest, and a smaller one lies at the start of its block.
    """

    def __init__(self, members: Sequence[Member], padded_width: int | None) -> None:
        self._padded_width = padded_width
        self._tensors = [named_tensors(member.module) for member in members]
        first = self._tensors[0]
        self.trained_names = [name for name, tensor in first.items() if tensor.requires_grad]
        if not self.trained_names:
            raise Unpackable("the module has nothing to train")

        self._shapes: dict[str, list[torch.Size]] = {}  # of each parameter, in each member
        self._block_sizes: list[int] = []
        self.padded_names: list[str] = []
        for name in self.trained_names:
            shapes = [tensors[name].shape for tensors in self._tensors]
            self._shapes[name] = shapes
            self._block_sizes.append(max(shape.numel() for shape in shapes))
            if len(set(shapes)) > 1:
                self.padded_names.append(name)
        if self.padded_names and padded_width is None:
            raise Unpackable("the members' weights differ in shape")

        with torch.no_grad():
            self.weights = first[self.trained_names[0]].new_zeros(
                len(members), sum(self._block_sizes)
            )
            self.grads = torch.zeros_like(self.weights)
            self.updates = [
                self._move_in(position, member.optimizer) for position, member in enumerate(members)
            ]
            # Frozen parameters and buffers
            self._fixed = {name: self._stack(name) for name in first if name not in self._shapes}

    def _move_in(self, position: int, optimizer: Optimizer) -> "Update":
        """Make a member's trained parameters and their gradients views of its rows."""
        parameters = [self._tensors[position][name] for name in self.trained_names]
        weights = self.weights[position]
        grads = self.grads[position]
        weight_views = _views(weights, self._block_sizes, parameters)
        grad_views = _views(grads, self._block_sizes, parameters)
        for parameter, weight, grad in zip(parameters, weight_views, grad_views, strict=True):
            weight.copy_(parameter)
            parameter.data = weight
            parameter.grad = grad
        return Update(optimizer, parameters, weights, grads, self._block_sizes)

    def _stack(self, name: str) -> Tensor:
        """Stack the members' tensors of this name, and make each a view of the stack."""
        stack = torch.stack([tensors[name] for tensors in self._tensors])
        for tensors, view in zip(self._tensors, stack, strict=True):
            tensors[name].data = view
        return stack

    def stacked_tensors(self, start: int, stop: int) -> dict[str, Tensor]:
        """Return all tensors of some members by name, each with a first axis for the members."""
        tensors = {name: stack[start:stop] for name, stack in self._fixed.items()}
        blocks = self.weights[start:stop].split(self._block_sizes, 1)
        for name, block in zip(self.trained_names, blocks, strict=True):
            shapes = self._shapes[name][start:stop]
            if name in self.padded_names:
                assert self._padded_width is not None
                stack = block.new_zeros(len(block), shapes[0][0], self._padded_width)
                for in_block, in_stack in _matching_views(block, stack, shapes):
                    in_stack.copy_(in_block)
            else:
                stack = block.view(len(block), *shapes[0])
            tensors[name] = stack.detach().requires_grad_()
        return tensors

    def store_gradients(self, start: int, stop: int, stacks: Sequence[Tensor]) -> None:
        """Copy the gradients of the trained ones among `stacked_tensors` into `grads`."""
        blocks = self.grads[start:stop].split(self._block_sizes, 1)
        for name, stack, block in zip(self.trained_names, stacks, blocks, strict=True):
            if name in self.padded_names:
                shapes = self._shapes[name][start:stop]
                for in_block, in_stack in _matching_views(block, stack, shapes):
                    in_block.copy_(in_stack)
            else:
                block.view(stack.shape).copy_(stack)

    def release(self) -> None:
        """Give the members and their optimizers separate tensors again."""
        for update, tensors in zip(self.updates, self._tensors, strict=True):
            update.release()
            for tensor in tensors.values():
                tensor.data = tensor.data.clone()
                tensor.grad = None


def _views(row: Tensor, block_sizes: Sequence[int], like: Sequence[Tensor]) -> list[Tensor]:
    """Cut `row` into blocks, and view the start of each in the shape of a tensor of `like`."""
    blocks = row.split_with_sizes(block_sizes)
    return [
        block[: tensor.numel()].view(tensor.shape)
        for block, tensor in zip(blocks, like, strict=True)
    ]


def _matching_views(
    block: Tensor, padded: Tensor, shapes: Sequence[torch.Size]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the matrices of neighbours with one shape: as `block` and as `padded` holds them."""
    stop = 0
    for shape, neighbours in itertools.groupby(shapes):
        start = stop
        stop += len(list(neighbours))
        in_block = block[start:stop, : shape.numel()].unflatten(1, shape)
        in_padded = padded[start:stop, :, : shape[1]]
        yield in_block, in_padded


class Update:
    """One member's optimizer, whose parameters and gradients are views of `weights` and `grads`.

    The optimizer's `step` is always right. After the first, which creates the state, one whose
    rule has a kernel gets that state laid out in rows too. It then updates one tensor, not many.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        parameters: list[Tensor],
        weights: Tensor,
        grads: Tensor,
        block_sizes: list[int],
    ) -> None:
        self.optimizer = optimizer
        self.parameters = parameters
        self.weights = weights
        self.grads = grads
        self.block_sizes = block_sizes
        self.options = optimizer.param_groups[0]
        self.state: dict[str, Tensor] | None = None  # in rows
        self.rule: OptimizerRule | None = None
        rule = RULES.get(type(optimizer))
        if rule is not None and len(optimizer.param_groups) == 1 and rule.has_kernel(self.options):
            self.rule = rule
            self.kernel_options = operator.itemgetter(*rule.kernel_options)
        if all(optimizer.state.get(parameter) for parameter in parameters):  # from an earlier pack
            self._lay_out_state()

    def step_alone(self) -> None:
        """Call the optimizer's `step`."""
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
                views = _views(row, self.block_sizes, self.parameters)
            self.state[name] = row
            for state, view in zip(states, views, strict=True):
                view.copy_(state[name])
                state[name] = view

    def release(self) -> None:
        """Give the optimizer separate tensors again."""
        if self.state:
            for state in self.optimizer.state.values():
                state.update({name: value.clone() for name, value in state.items()})


def take_steps(updates: Sequence[Update]) -> None:
    """Step all, in one call for those that have the same options now."""
    optimizers = [update.optimizer for update in updates]
    if type(optimizers[0]) is BatchedMuon:
        BatchedMuon.step_together(cast(list[BatchedMuon], optimizers))
        return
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
