"""Building optimizers, and stepping them at the least cost."""

import fnmatch
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Adagrad, Adam, AdamW, Optimizer

from netwrap._model.components import check_keywords


def match_parameters(modules: Mapping[str, nn.Module], pattern: str) -> list[nn.Parameter]:
    """Find parameters by `component.name`; those of the component "module" also by `name`."""
    named = [
        (alias, parameter)
        for component, module in modules.items()
        for name, parameter in module.named_parameters(remove_duplicate=False)
        for alias in ([name] if component == "module" else []) + [f"{component}.{name}"]
    ]
    found = unique(parameter for alias, parameter in named if fnmatch.fnmatchcase(alias, pattern))
    if not found:
        names = [alias for alias, _ in named if not alias.startswith("module.")]
        raise ValueError(
            f"The pattern {pattern!r} matches no parameter. Their names are: "
            f"{', '.join(names[:20])}{', ...' if len(names) > 20 else ''}"
        )
    return found


def unique(parameters: Iterable[nn.Parameter]) -> list[nn.Parameter]:
    """Drop repeats, as of tied weights."""
    return list({id(parameter): parameter for parameter in parameters}.values())


def build_optimizer(
    name: str,
    spec: Any,
    settings: Mapping[str, Any],
    modules: Sequence[nn.Module],
    groups: Sequence[tuple[list[nn.Parameter], Mapping[str, Any]]],
) -> Optimizer:
    """Make the optimizer of `modules`. A parameter joins the first of `groups` that holds it."""
    if not callable(spec):
        raise ValueError(
            f"{name} must be a class such as torch.optim.Adam, got {spec!r}. It is built in fit, "
            f"from {name}__* parameters."
        )
    check_keywords(name, spec, settings)
    left = {id(p): p for module in modules for p in module.parameters()}
    if not left:
        raise ValueError(f"{name} has nothing to train: its modules have no parameters.")
    arguments = dict(settings)
    if spec in (Adam, AdamW, Adagrad) and _can_fuse(modules, arguments):
        arguments["fused"] = True
    chosen = [
        {"params": [left.pop(id(p)) for p in members if id(p) in left], **options}
        for members, options in groups
    ]
    chosen = [group for group in [{"params": list(left.values())}, *chosen] if group["params"]]
    optimizer: Optimizer = spec(chosen if groups else chosen[0]["params"], **arguments)
    for key in {key for group in chosen for key in group} - {"params", *optimizer.defaults}:
        raise ValueError(f"param_groups sets {key!r}; {name} has only {list(optimizer.defaults)}.")
    return optimizer


def _can_fuse(modules: Sequence[nn.Module], settings: Mapping[str, Any]) -> bool:
    parts = [part for module in modules for part in module.modules()]
    return (
        not {"fused", "foreach", "differentiable", "capturable"} & settings.keys()
        and not any(getattr(part, "sparse", False) is True for part in parts)
        and all(
            p.is_floating_point() and (p.is_cpu or p.is_cuda) and p.is_contiguous()
            for module in modules
            for p in module.parameters()
        )
    )


def fast_step(optimizer: Optimizer) -> Callable[[], Any]:
    """Return the equivalent of `optimizer.step`."""
    if type(optimizer) not in (Adam, AdamW):
        return optimizer.step
    has_stepped = False

    def step() -> None:
        nonlocal has_stepped
        # Schedulers warn unless they have seen one real step.
        if not (has_stepped and _step_adam_directly(optimizer)):
            optimizer.step()
        has_stepped = True

    return step


def _step_adam_directly(optimizer: Optimizer) -> bool:
    """Call a fused Adam's kernel without `step`'s bookkeeping, which costs more than the kernel.

    Return `False`, having done nothing, if the case is not plain.
    """
    work, state = [], optimizer.state
    for group in optimizer.param_groups:
        parameters = [p for p in group["params"] if p.grad is not None]
        states = [state[p] for p in parameters]
        if not group["fused"] or group["amsgrad"] or not all(states):
            return False
        if parameters:
            moments = [[each[key] for each in states] for key in _ADAM_STATE]
            work.append((parameters, [p.grad for p in parameters], moments, group))
    if has_step_hooks(optimizer):
        return False
    for arguments in work:
        fused_adam(*arguments)
    return True


_ADAM_STATE = ("exp_avg", "exp_avg_sq", "step")


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Read torch's private hook tables."""
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def fused_adam(
    parameters: list[Any], grads: list[Any], moments: list[list[Any]], options: dict[str, Any]
) -> None:
    """Run torch's private Adam kernel, as `Adam.step` does."""
    first, second, steps = moments
    kernel = torch._fused_adamw_ if options["decoupled_weight_decay"] else torch._fused_adam_
    with torch.no_grad():
        torch._foreach_add_(steps, _one(steps[0].device), alpha=1.0)
        kernel(
            parameters,
            grads,
            first,
            second,
            [],
            steps,
            lr=options["lr"],
            beta1=options["betas"][0],
            beta2=options["betas"][1],
            weight_decay=options["weight_decay"],
            eps=options["eps"],
            amsgrad=False,
            maximize=options["maximize"],
        )


@functools.cache
def _one(device: torch.device) -> torch.Tensor:
    return torch.ones((), dtype=torch.float32, device=device)
