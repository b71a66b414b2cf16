"""The optimizers whose arithmetic netwrap knows, and can therefore run faster.

Every other optimizer takes its own `step`, which is always right.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW
from torch.optim.sgd import sgd

Options = Mapping[str, Any]  # one of an optimizer's `param_groups`
WeightState = Mapping[str, Tensor]  # what an optimizer keeps for one weight
GradientStep = Callable[[Sequence[Tensor]], None]


class Group(NamedTuple):
    """Weights that step with the same options."""

    weights: list[Tensor]
    grads: list[Tensor]
    states: list[WeightState]
    options: Options


class OptimizerRule:
    """One kind of optimizer. A rule needs the first four methods; a kernel is optional."""

    # The formula, which `compile=True` makes part of its graph.

    def switches(self, options: Options) -> tuple[str, ...]:
        """Name the branches of the formula that are on. Each set of them is compiled once."""
        raise NotImplementedError

    def numbers(self, options: Options) -> tuple[float, ...]:
        """Return the hyperparameters. They are inputs of the graph, so that they may change."""
        raise NotImplementedError

    def state_names(self, switches: Sequence[str]) -> list[str]:
        """Name the tensors that the optimizer's own first step makes for each weight."""
        raise NotImplementedError

    def formula(
        self,
        weight: Tensor,
        grad: Tensor,
        state: WeightState,
        numbers: Tensor,
        switches: Sequence[str],
    ) -> None:
        """Update one weight and its state in place, without reading a tensor's value."""
        raise NotImplementedError

    # The kernel, with which a pack steps many fits in one call. It must give the bits of `step`.

    kernel_options: tuple[str, ...] = ()  # all that the kernel reads

    def can_fuse(self) -> bool:
        """Tell whether to build it with `fused=True`. A single fit then calls the kernel too."""
        return False

    def has_kernel(self, options: Options) -> bool:
        """Tell whether `kernel` can step a group with these options."""
        return False

    def kernel(self, groups: Sequence[Group]) -> None:
        """Step weights whose state exists, without the bookkeeping of `Optimizer.step`."""
        raise NotImplementedError

    def bind(self, group: Group) -> GradientStep | None:
        """Return a still cheaper `kernel` for one group, which takes only the new gradients.

        It must read the group's hyperparameters at each call.
        """
        return None


class _SGDRule(OptimizerRule):
    kernel_options = ("lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize")

    def switches(self, options: Options) -> tuple[str, ...]:
        return tuple(name for name in ("maximize", "nesterov", "momentum") if options[name])

    def numbers(self, options: Options) -> tuple[float, ...]:
        return options["lr"], options["weight_decay"], options["momentum"], options["dampening"]

    def state_names(self, switches: Sequence[str]) -> list[str]:
        return ["momentum_buffer"] if "momentum" in switches else []

    def formula(
        self,
        weight: Tensor,
        grad: Tensor,
        state: WeightState,
        numbers: Tensor,
        switches: Sequence[str],
    ) -> None:
        if "maximize" in switches:
            grad = -grad
        lr, decay, momentum, dampening = numbers.to(weight.dtype).unbind()
        direction = grad + decay * weight
        if "momentum" in switches:
            velocity = state["momentum_buffer"]
            velocity.copy_(momentum * velocity + (1 - dampening) * direction)
            direction = direction + momentum * velocity if "nesterov" in switches else velocity
        weight.sub_(lr * direction)

    def has_kernel(self, options: Options) -> bool:
        return True

    def kernel(self, groups: Sequence[Group]) -> None:
        for weights, grads, states, options in groups:
            buffers = [state.get("momentum_buffer") for state in states]
            sgd(weights, grads, buffers, **{name: options[name] for name in self.kernel_options})


class _AdamRule(OptimizerRule):
    """Adam and AdamW, which differ by the option `decoupled_weight_decay`."""

    kernel_options = ("lr", "betas", "eps", "weight_decay", "decoupled_weight_decay", "maximize")

    def switches(self, options: Options) -> tuple[str, ...]:
        names = ("maximize", "amsgrad", "decoupled_weight_decay")
        return tuple(name for name in names if options[name])

    def numbers(self, options: Options) -> tuple[float, ...]:
        return options["lr"], options["weight_decay"], *options["betas"], options["eps"]

    def state_names(self, switches: Sequence[str]) -> list[str]:
        names = ["step", "exp_avg", "exp_avg_sq"]
        if "amsgrad" in switches:
            names.append("max_exp_avg_sq")
        return names

    def formula(
        self,
        weight: Tensor,
        grad: Tensor,
        state: WeightState,
        numbers: Tensor,
        switches: Sequence[str],
    ) -> None:
        if "maximize" in switches:
            grad = -grad
        dtype = weight.dtype  # the numbers are in float64, and each is rounded once, at the end
        count = state["step"].add_(1).to(numbers)
        lr, decay, beta1, beta2, eps = numbers.unbind()
        # Stacking makes the compiler work these out once, and not for every weight.
        corrections = torch.stack([lr / (1 - beta1**count), (1 - beta2**count).rsqrt()])
        step_size, unbias = corrections.to(dtype).unbind()

        if "decoupled_weight_decay" in switches:
            weight.mul_((1 - lr * decay).to(dtype))
        else:
            grad = grad + decay.to(dtype) * weight
        mean = state["exp_avg"]
        mean.add_((1 - beta1).to(dtype) * (grad - mean))
        square = state["exp_avg_sq"]
        square.copy_(beta2.to(dtype) * square + (1 - beta2).to(dtype) * grad * grad)
        if "amsgrad" in switches:
            largest = state["max_exp_avg_sq"]
            square = largest.copy_(torch.maximum(largest, square))
        weight.sub_(step_size * mean / (square.sqrt() * unbias + eps.to(dtype)))

    def can_fuse(self) -> bool:
        return all(_adam_kernel(decoupled) for decoupled in (False, True))

    def has_kernel(self, options: Options) -> bool:
        is_plain = options["fused"] and not options["amsgrad"]
        return bool(is_plain and _adam_kernel(options["decoupled_weight_decay"]))

    def kernel(self, groups: Sequence[Group]) -> None:
        counts = [state["step"] for group in groups for state in group.states]
        with torch.set_grad_enabled(False):
            for_each("add_", counts, _one(counts[0].device), alpha=1.0)
            for group in groups:
                _fused_adam(group.weights, group.states, group.options)(group.grads)

    def bind(self, group: Group) -> GradientStep | None:
        if not all(state["step"].is_cpu for state in group.states):
            return None
        weights = [weight.detach() for weight in group.weights]
        update = _fused_adam(weights, group.states, group.options)
        # Counting through torch would take 4% of a small step.
        counts = [state["step"].numpy().data for state in group.states]

        def step(grads: Sequence[Tensor]) -> None:
            for count in counts:
                count[()] += 1
            update(grads)

        return step


_ADAM = _AdamRule()

# By exact type, as a subclass may step in any way.
RULES: dict[type, OptimizerRule] = {SGD: _SGDRule(), Adam: _ADAM, AdamW: _ADAM}


def for_each(method: str, tensors: list[Tensor], *others: object, **options: float) -> None:
    """Call a method on each tensor: in one call, where torch has its private function for that.

    A list among the `others` has an argument for each tensor.
    """
    together = getattr(torch, f"_foreach_{method}", None)
    if together is not None:
        together(tensors, *others, **options)
        return
    for position, tensor in enumerate(tensors):
        arguments = [other[position] if isinstance(other, list) else other for other in others]
        getattr(tensor, method)(*arguments, **options)


def _adam_kernel(decoupled_weight_decay: bool) -> Any:
    """Return torch's private kernel for AdamW or Adam; `None` if it is not there."""
    return getattr(torch, "_fused_adamw_" if decoupled_weight_decay else "_fused_adam_", None)


_adam_state = operator.itemgetter("exp_avg", "exp_avg_sq", "step")


def _fused_adam(weights: list[Tensor], states: list[WeightState], options: Options) -> GradientStep:
    """Bind torch's fused kernel, which expects the steps to be counted already."""
    means, squares, counts = zip(*map(_adam_state, states), strict=True)
    kernel = _adam_kernel(options["decoupled_weight_decay"])
    return lambda grads: kernel(
        weights,
        grads,
        means,
        squares,
        (),  # the largest squares, for amsgrad
        counts,
        lr=options["lr"],
        beta1=options["betas"][0],
        beta2=options["betas"][1],
        weight_decay=options["weight_decay"],
        eps=options["eps"],
        amsgrad=False,
        maximize=options["maximize"],
    )


@functools.cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), dtype=torch.float32, device=device)
