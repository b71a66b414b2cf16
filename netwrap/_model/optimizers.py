"""Building optimizers, and keeping them in step with the modules."""

import contextlib
import fnmatch
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import LBFGS, Adam, AdamW, Optimizer

from netwrap._utils.params import check_keywords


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
    named = {*settings, *(key for _, options in groups for key in options)}
    if _can_fuse(spec, left.values(), named):
        arguments["fused"] = True
    chosen = [
        {"params": [left.pop(id(p)) for p in members if id(p) in left], **options}
        for members, options in groups
    ]
    chosen = [group for group in [{"params": list(left.values())}, *chosen] if group["params"]]
    optimizer: Optimizer = spec(chosen if groups else chosen[0]["params"], **arguments)
    # Not every wrapper of an optimizer has `defaults`, so they are read only where needed.
    for key in {key for group in chosen for key in group} - {"params"}:
        if key not in optimizer.defaults:
            known = list(optimizer.defaults)
            raise ValueError(f"param_groups sets {key!r}; {name} has only {known}.")
    return optimizer


def _can_fuse(spec: Any, parameters: Iterable[nn.Parameter], settings: set[str]) -> bool:
    """Tell whether the fused kernel is known to work. Adam never takes sparse gradients anyway."""
    return (
        spec in (Adam, AdamW)
        and not {"fused", "foreach", "differentiable", "capturable"} & settings
        and all(adam_kernel({"decoupled_weight_decay": each}) for each in (False, True))
        and all(
            p.is_floating_point() and (p.is_cpu or p.is_cuda) and p.is_contiguous()
            for p in parameters
        )
    )


def follow(
    optimizer: Optimizer, fresh: Optimizer, gone: set[nn.Parameter], new: set[nn.Parameter]
) -> None:
    """Exchange parameters in place, as `fresh` groups them. The others keep their state."""
    for parameter in gone:
        optimizer.state.pop(parameter, None)
    optimizer.state.update({p: fresh.state[p] for p in new if p in fresh.state})
    groups = optimizer.param_groups
    if len(groups) == len(fresh.param_groups):
        for group, wanted in zip(groups, fresh.param_groups, strict=True):
            group["params"][:] = wanted["params"]
        return
    for group in groups:  # the user has added one
        group["params"][:] = [p for p in group["params"] if p not in gone]
    missing = new - {p for group in groups for p in group["params"]}
    groups[0]["params"] += [p for g in fresh.param_groups for p in g["params"] if p in missing]


def parameters_of(optimizer: Optimizer) -> list[nn.Parameter]:
    """List the parameters of all groups."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@contextlib.contextmanager
def requiring_gradients(parameters: Iterable[nn.Parameter]) -> Iterator[None]:
    """Thaw parameters for a while, as for a function that picks those that train."""
    frozen = [p for p in parameters if not p.requires_grad and p.is_floating_point()]
    try:
        for parameter in frozen:
            parameter.requires_grad = True
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad = False


def take_in(optimizer: Optimizer, fresh: Optimizer, offered: set[nn.Parameter]) -> None:
    """Add those of the `offered` parameters that `fresh` has, in its groups and its order."""
    position = {parameter: index for index, parameter in enumerate(parameters_of(fresh))}
    if offered.isdisjoint(position):
        return
    # A schedule has a rate for each group, and L-BFGS one flat history for all parameters.
    if len(fresh.param_groups) > len(optimizer.param_groups) or isinstance(optimizer, LBFGS):
        raise ValueError(
            f"Parameters have thawed that {type(optimizer).__name__} was built without, and it "
            "cannot take them in now. Build it from all parameters, the frozen ones too."
        )
    for group, wanted in zip(optimizer.param_groups, fresh.param_groups, strict=False):
        group["params"] += [p for p in wanted["params"] if p in offered]
        # A stored state goes by position, so the order must not depend on when each one thawed.
        group["params"].sort(key=lambda p: position.get(p, len(position)))
    optimizer.state.update({p: fresh.state[p] for p in offered if p in fresh.state})


def has_modes(optimizer: Optimizer) -> bool:
    """Tell whether an optimizer has a `train` and an `eval`, as schedule-free ones do.

    Such a one steps at other weights than it evaluates at, and each call moves the module there.
    """
    train = getattr(optimizer, "train", None)
    return callable(train) and callable(getattr(optimizer, "eval", None))


@contextlib.contextmanager
def at_eval_weights(stepping: list[Any]) -> Iterator[None]:
    """Put optimizers that are in training mode in eval mode for a while, and leave no trace."""
    if not stepping:
        yield
        return
    optimizers = list(stepping)
    parameters = [p for optimizer in optimizers for p in parameters_of(optimizer)]
    parameters = [p for p in parameters if p.is_floating_point() or p.is_complex()]
    before = [parameter.detach().clone() for parameter in parameters]
    with _unnoticed_by_autograd(parameters):
        try:
            stepping.clear()  # so that nothing inside switches them again
            for optimizer in optimizers:
                optimizer.eval()
            yield
        finally:
            for optimizer in optimizers:
                optimizer.train()
            for parameter, value in zip(parameters, before, strict=True):
                parameter.detach().copy_(value)  # the way there and back rounds
            stepping.extend(optimizers)


def _unnoticed_by_autograd(tensors: Sequence[torch.Tensor]) -> Any:
    """Let a pending backward pass go on after edits in place that are undone. Private in torch."""
    return torch.autograd._unsafe_preserve_version_counter(tuple(tensors))


def adam_kernel(options: Mapping[str, Any]) -> Any:
    """Return torch's private kernel for a parameter group of Adam or AdamW, if it is there."""
    name = "_fused_adamw_" if options["decoupled_weight_decay"] else "_fused_adam_"
    return getattr(torch, name, None)
