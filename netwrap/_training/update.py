"""Backward, clipping and the update, each at the least cost.

Every private name of torch here has a public fallback.
"""

import functools
import itertools
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer
from torch.optim.lr_scheduler import LRScheduler

from netwrap._model.optimizers import adam_kernel

Group = tuple[
    list[Tensor], list[Any], list[Any], Mapping[str, Any]
]  # weights, grads, states, options

_adam_state = operator.itemgetter("exp_avg", "exp_avg_sq", "step")
_grad = operator.attrgetter("grad")


def backward(loss: Tensor, inputs: list[Tensor] | None) -> None:
    """`loss.backward(inputs=inputs)`, which spends a tenth of a small step on its arguments."""
    engine = getattr(torch.autograd.Variable, "_execution_engine", None)
    run = getattr(engine, "run_backward", None)
    if run is None or type(loss) is not Tensor or not loss.is_cpu:
        return loss.backward(inputs=inputs)
    seeds, wanted = (torch.ones_like(loss),), tuple(inputs or ())
    run((loss,), seeds, False, False, wanted, allow_unreachable=True, accumulate_grad=True)


def clip_factor(norm: Tensor, limit: Tensor | float) -> Tensor:
    """Return what scales gradients of this `norm` down to `limit`."""
    return (limit / (norm + 1e-6)).clamp(max=1.0)


def clip(parameters: Sequence[Tensor], limit: float) -> None:
    """Clip the norm of all gradients together."""
    if grads := [_gradient_values(each) for each in parameters if each.grad is not None]:
        with torch.no_grad():
            _for_each("mul_", grads, clip_factor(torch.nn.utils.get_total_norm(grads), limit))


def _gradient_values(parameter: Any) -> Tensor:
    if not parameter.grad.is_sparse:
        return parameter.grad
    parameter.grad = parameter.grad.coalesce()  # a row may occur twice
    return parameter.grad.values()


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Tell whether `optimizer.step` does more than step; where torch does not say, it may."""
    own, everyones = optimizer.__dict__, sys.modules[Optimizer.__module__].__dict__
    return bool(
        own.get("_optimizer_step_pre_hooks", True)
        or own.get("_optimizer_step_post_hooks", True)
        or everyones.get("_global_optimizer_pre_hooks", True)
        or everyones.get("_global_optimizer_post_hooks", True)
        or ("step" in own and not _is_a_schedulers_wrapper(own["step"], optimizer))
    )


def _is_a_schedulers_wrapper(step: Any, optimizer: Optimizer) -> bool:
    """A scheduler wraps `step` only to count its calls."""
    home = getattr(step, "__globals__", {}).get("__name__")
    return home == LRScheduler.__module__ and step.__wrapped__ is type(optimizer).step


def fast_step(optimizer: Optimizer) -> Callable[[], Any]:
    """Return the equivalent of `optimizer.step`."""
    if type(optimizer) not in (Adam, AdamW):
        return optimizer.step
    has_stepped = False

    def step() -> None:
        nonlocal has_stepped
        # Schedulers warn unless they have seen one real step.
        if has_stepped and (groups := _adam_groups(optimizer)):
            step_adam(groups)
        else:
            _unfuse_mixed_layouts(optimizer)
            optimizer.step()
        has_stepped = True

    return step


def step_on_gradients(optimizer: Optimizer, parameters: list[Tensor]) -> Callable[..., None] | None:
    """Return a step that is handed the gradients of `parameters`, if the optimizer is plain Adam.

    It checks nothing again, so it holds only until other code runs.
    """
    groups = _adam_groups(optimizer) if type(optimizer) in (Adam, AdamW) else []
    if len(groups) != 1 or list(map(id, groups[0][0])) != list(map(id, parameters)):
        return None
    weights, _, states, options = groups[0]
    if not all(state["step"].is_cpu for state in states):
        return None
    call = _adam_call([weight.detach() for weight in weights], states, options)
    counts = [memoryview(state["step"].numpy()) for state in states]  # torch adds far more slowly

    def step(grads: Any) -> None:
        for count in counts:
            count[()] += 1
        call(grads)

    return step


def is_plain_adam(options: Mapping[str, Any]) -> bool:
    """Tell whether `step_adam` can step a parameter group of Adam or AdamW."""
    return bool(options["fused"] and not options["amsgrad"] and adam_kernel(options))


def step_adam(groups: Sequence[Group]) -> None:
    """Call the kernel of `Adam.step` without its bookkeeping, which costs more than the kernel."""
    counts = [state["step"] for _, _, states, _ in groups for state in states]
    if not counts:
        return
    with torch.set_grad_enabled(False):
        _for_each("add_", counts, _one(counts[0].device), alpha=1.0)
        for weights, grads, states, options in groups:
            _adam_call(weights, states, options)(grads)


def _adam_call(
    weights: list[Tensor], states: list[Any], options: Mapping[str, Any]
) -> Callable[[Any], Any]:
    first, second, steps = zip(*map(_adam_state, states), strict=True)
    kernel, (beta1, beta2) = adam_kernel(options), options["betas"]
    return lambda grads: kernel(
        *(weights, grads, first, second, (), steps),
        lr=options["lr"],
        beta1=beta1,
        beta2=beta2,
        weight_decay=options["weight_decay"],
        eps=options["eps"],
        amsgrad=False,
        maximize=options["maximize"],
    )


def _adam_groups(optimizer: Optimizer) -> list[Group]:
    """List the work for `step_adam`; none if the case is not plain."""
    work: list[Group] = []
    state = optimizer.state
    for group in optimizer.param_groups:
        parameters, grads = group["params"], list(map(_grad, group["params"]))
        if any(map(operator.is_, grads, itertools.repeat(None))):
            parameters = [p for p in parameters if p.grad is not None]
            grads = list(map(_grad, parameters))
        # Looking a tensor up calls its hash, which is written in Python.
        is_all = len(state) == len(parameters) and all(map(operator.is_, state, parameters))
        states = list(state.values()) if is_all else [state[p] for p in parameters]
        is_dense = all(map(Tensor.is_contiguous, parameters + grads))
        if not (all(states) and is_dense and is_plain_adam(group)):
            return []
        if parameters:
            work.append((parameters, grads, states, group))
    return [] if has_step_hooks(optimizer) else work


def _unfuse_mixed_layouts(optimizer: Optimizer) -> None:
    """The fused kernel pairs values by their place in memory, which an assignment can change."""
    for group in optimizer.param_groups:
        for p in (p for p in group["params"] if group["fused"] and p.grad is not None):
            tensors = p, p.grad, optimizer.state.get(p, {}).get("exp_avg", p)
            if not all(map(Tensor.is_contiguous, tensors)):
                group["fused"] = len({x.stride() for x in tensors}) == 1


def _for_each(method: str, tensors: list[Tensor], other: Tensor, **options: float) -> None:
    if together := getattr(torch, f"_foreach_{method}", None):
        together(tensors, other, **options)
    else:
        for tensor in tensors:
            getattr(tensor, method)(other, **options)


@functools.cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), dtype=torch.float32, device=device)
