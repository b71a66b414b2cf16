"""Building optimizers, and stepping them at the least cost."""

import fnmatch
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Adagrad, Adam, AdamW, Optimizer

from netwrap._components import check_keywords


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
    return _DirectAdam(optimizer) if type(optimizer) in (Adam, AdamW) else optimizer.step


class _DirectAdam:
    """Calls the kernel of a fused Adam without `step`'s bookkeeping, which costs more than it.

    `step` itself still runs first, to create the state, and whenever the case is not plain.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._state: Any = None
        self._groups: list[tuple[dict[str, Any], list[Any], list[bool], list[list[Any]]]] = []

    def __call__(self) -> None:
        optimizer = self.optimizer
        # `load_state_dict` replaces `state`; freezing changes which parameters have a gradient.
        same = optimizer.state is self._state and len(optimizer.param_groups) == len(self._groups)
        if same and not _has_step_hooks(optimizer):
            gradients = [[p.grad for p in group[0]["params"]] for group in self._groups]
            pairs = list(zip(self._groups, gradients, strict=True))
            if all([g is not None for g in grads] == group[2] for group, grads in pairs):
                for (options, parameters, _, moments), grads in pairs:
                    if parameters:
                        _fused_adam(
                            parameters, [g for g in grads if g is not None], moments, options
                        )
                return
        optimizer.step()
        self._remember()

    def _remember(self) -> None:
        state, groups = self.optimizer.state, self.optimizer.param_groups
        plain = all(group["fused"] and not group["amsgrad"] for group in groups)
        self._state, self._groups = state if plain and state else None, []
        for group in groups if plain else []:
            active = [p.grad is not None for p in group["params"]]
            parameters = [p for p in group["params"] if p.grad is not None]
            moments = [[state[p][key] for p in parameters] for key in _ADAM_STATE]
            self._groups.append((group, parameters, active, moments))


_ADAM_STATE = ("exp_avg", "exp_avg_sq", "step")


def _has_step_hooks(optimizer: Optimizer) -> bool:
    """Read torch's private hook tables."""
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def _fused_adam(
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
