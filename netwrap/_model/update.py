"""Backward, clipping and the update, each at the least cost.

Every private name of torch here has a public fallback.
"""

import itertools
import operator
import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from netwrap._model.optimizer_rules import RULES, GradientStep, Group, OptimizerRule, for_each

_CLIP_EPSILON = 1e-6  # as in torch's `clip_grad_norm_`
_grad = operator.attrgetter("grad")
_values = operator.methodcaller("values")


def backward(loss: Tensor, inputs: list[Tensor] | None) -> None:
    """`loss.backward(inputs=inputs)`, which spends a tenth of a small step on its arguments.

    Unlike that method, it also leaves a `TorchFunctionMode` on, which a recording needs.
    """
    engine = getattr(torch.autograd.Variable, "_execution_engine", None)
    run = getattr(engine, "run_backward", None)
    if run is None or type(loss) is not Tensor or not loss.is_cpu:
        loss.backward(inputs=inputs)
        return
    keep_graph = False
    create_graph = False
    run(
        (loss,),
        (torch.ones_like(loss),),
        keep_graph,
        create_graph,
        tuple(inputs or ()),
        allow_unreachable=True,
        accumulate_grad=True,
    )


def backward_with_graph(loss: Tensor, parameters: list[Tensor]) -> None:
    """Add gradients that can be differentiated again. `Tensor.backward` would warn of that."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    grads = torch.autograd.grad(loss, trained, create_graph=True, allow_unused=True)
    for parameter, grad in zip(trained, grads, strict=True):
        if grad is not None:
            parameter.grad = grad if parameter.grad is None else parameter.grad + grad


def clip_factor(norm: Tensor, limit: Tensor | float) -> Tensor:
    """Return what scales gradients of this `norm` down to `limit`."""
    # A NaN is not spread over all gradients, so that an error can say which layer it is from.
    return (limit / (norm + _CLIP_EPSILON)).clamp(max=1.0).nan_to_num(1.0)


def clip(parameters: Sequence[Tensor], limit: float) -> None:
    """Clip the norm of all gradients together."""
    grads = []
    for parameter in parameters:
        if parameter.grad is None:
            continue
        if parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()  # a row may occur twice
            grads.append(parameter.grad.values())
        else:
            grads.append(parameter.grad)
    if grads:
        with torch.no_grad():
            for_each("mul_", grads, clip_factor(torch.nn.utils.get_total_norm(grads), limit))


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Tell whether `optimizer.step` does more than step; where torch does not say, it may."""
    attributes = vars(optimizer)
    torch_globals = vars(sys.modules[Optimizer.__module__])
    return bool(
        attributes.get("_optimizer_step_pre_hooks", True)
        or attributes.get("_optimizer_step_post_hooks", True)
        or torch_globals.get("_global_optimizer_pre_hooks", True)
        or torch_globals.get("_global_optimizer_post_hooks", True)
        or ("step" in attributes and not _is_a_schedulers_wrapper(attributes["step"], optimizer))
    )


def _is_a_schedulers_wrapper(step: object, optimizer: Optimizer) -> bool:
    """A scheduler wraps `step` only to count its calls."""
    home = getattr(step, "__globals__", {}).get("__name__")
    wrapped = getattr(step, "__wrapped__", None)
    return home == LRScheduler.__module__ and wrapped is type(optimizer).step


def fast_step(optimizer: Optimizer) -> Callable[[], object]:
    """Return the equivalent of `optimizer.step`, whose bookkeeping costs more than its kernel."""
    rule = RULES.get(type(optimizer))
    if rule is None or not rule.can_fuse():
        return optimizer.step
    has_stepped = False
    kernel = _BoundKernel(rule)

    def step() -> None:
        nonlocal has_stepped
        # Schedulers warn unless they have seen one real step.
        groups = _groups_for_kernel(optimizer, rule) if has_stepped else []
        if groups:
            kernel.step(groups)
        else:
            _unfuse_mixed_layouts(optimizer)
            optimizer.step()
        has_stepped = True

    return step


class _BoundKernel:
    """Keeps a rule's kernel bound, for as long as it is called on the same tensors."""

    def __init__(self, rule: OptimizerRule) -> None:
        self._rule = rule
        self._bound: GradientStep | None = None
        self._objects: list[object] = []  # held, so that their ids stay theirs
        self._key: list[int] = []

    def step(self, groups: list[Group]) -> None:
        if len(groups) > 1:
            self._rule.kernel(groups)
            return
        weights, grads, states, options = groups[0]
        objects = [options, *weights, *itertools.chain.from_iterable(map(_values, states))]
        key = [*map(id, objects), *map(Tensor.data_ptr, weights), *map(Tensor.numel, weights)]
        if key != self._key:
            self._objects = objects
            self._key = key
            self._bound = self._rule.bind(groups[0])
        if self._bound is None:
            self._rule.kernel(groups)
        else:
            self._bound(grads)


def step_on_gradients(optimizer: Optimizer, parameters: list[Tensor]) -> GradientStep | None:
    """Return a step that is handed the gradients of `parameters`, if the optimizer has one.

    It checks nothing again, so it holds only until other code runs.
    """
    rule = RULES.get(type(optimizer))
    if rule is None or not rule.can_fuse():
        return None
    groups = _groups_for_kernel(optimizer, rule)
    if len(groups) != 1 or list(map(id, groups[0].weights)) != list(map(id, parameters)):
        return None
    return rule.bind(groups[0])


def _groups_for_kernel(optimizer: Optimizer, rule: OptimizerRule) -> list[Group]:
    """List the work for the rule's kernel; none if it cannot do all of it.

    This runs at every step, so its loops are `map`s.
    """
    groups = []
    state = optimizer.state
    for options in optimizer.param_groups:
        weights = options["params"]
        grads = list(map(_grad, weights))
        if any(map(operator.is_, grads, itertools.repeat(None))):
            weights = [weight for weight in weights if weight.grad is not None]
            grads = list(map(_grad, weights))
        # Looking a tensor up calls its hash, which is written in Python.
        is_in_order = len(state) == len(weights) and all(map(operator.is_, state, weights))
        states = list(state.values()) if is_in_order else [state[weight] for weight in weights]
        is_dense = all(map(Tensor.is_contiguous, weights + grads))
        if not (all(states) and is_dense and rule.has_kernel(options)):
            return []
        if weights:
            groups.append(Group(weights, grads, states, options))
    return [] if has_step_hooks(optimizer) else groups


def _unfuse_mixed_layouts(optimizer: Optimizer) -> None:
    """The fused kernel pairs values by their place in memory, which an assignment can change."""
    for options in optimizer.param_groups:
        for weight in options["params"]:
            if not options["fused"] or weight.grad is None:
                continue
            moment = optimizer.state.get(weight, {}).get("exp_avg", weight)
            tensors = (weight, weight.grad, moment)
            if not all(map(Tensor.is_contiguous, tensors)):
                options["fused"] = len({tensor.stride() for tensor in tensors}) == 1
