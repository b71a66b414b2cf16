"""Building optimizers, and keeping them in step with the modules."""

import contextlib
import fnmatch
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import LBFGS, Optimizer

from netwrap._model.optimizer_rules import RULES
from netwrap._utils.params import check_keywords
from netwrap._utils.types import Params

_MOST_NAMES_SHOWN = 20  # in an error; a large module has hundreds
# With any of these settings, the user has chosen how Adam computes.
_IMPLEMENTATION_SETTINGS = {"fused", "foreach", "differentiable", "capturable"}

Group = tuple[list[nn.Parameter], Params]  # an entry of `param_groups`: its matches and options


def match_parameters(modules: Mapping[str, nn.Module], pattern: str) -> list[nn.Parameter]:
    """Find parameters by `component.name`; those of the component "module" also by `name`."""
    named = []
    for component, module in modules.items():
        for name, parameter in module.named_parameters(remove_duplicate=False):
            if component == "module":
                named.append((name, parameter))
            named.append((f"{component}.{name}", parameter))

    # By id, as tied weights match under several names.
    found = {id(p): p for name, p in named if fnmatch.fnmatchcase(name, pattern)}
    if not found:
        names = [name for name, _ in named if not name.startswith("module.")]
        shown = ", ".join(names[:_MOST_NAMES_SHOWN])
        if len(names) > _MOST_NAMES_SHOWN:
            shown += ", ..."
        raise ValueError(f"The pattern {pattern!r} matches no parameter. Their names are: {shown}")
    return list(found.values())


def build_optimizer(
    name: str,
    spec: object,
    settings: Params,
    modules: Sequence[nn.Module],
    groups: Sequence[Group],
) -> Optimizer:
    """Make the optimizer of `modules`. A parameter joins the first of `groups` that holds it."""
    if not callable(spec):
        raise ValueError(
            f"{name} must be a class such as torch.optim.Adam, got {spec!r}. It is built in fit, "
            f"from {name}__* parameters."
        )
    check_keywords(name, spec, settings)
    by_id = {id(p): p for module in modules for p in module.parameters()}
    parameters = list(by_id.values())
    if not parameters:
        raise ValueError(f"{name} has nothing to train: its modules have no parameters.")

    arguments = dict(settings)
    given = set(settings)
    for _, options in groups:
        given.update(options)
    if _can_fuse(spec, parameters, given):
        arguments["fused"] = True
    if not groups:
        return spec(parameters, **arguments)

    param_groups = _param_groups(parameters, groups)
    optimizer: Optimizer = spec(param_groups, **arguments)
    # Not every wrapper of an optimizer has `defaults`, so they are read only where needed.
    for key in {key for group in param_groups for key in group} - {"params"}:
        if key not in optimizer.defaults:
            known = list(optimizer.defaults)
            raise ValueError(f"param_groups sets {key!r}; {name} has only {known}.")
    return optimizer


def _param_groups(parameters: list[nn.Parameter], groups: Sequence[Group]) -> list[Params]:
    """Divide `parameters` as torch takes them: first those that no group holds, none empty."""
    ungrouped = {id(p): p for p in parameters}
    param_groups = []
    for matches, options in groups:
        members = [ungrouped.pop(id(p)) for p in matches if id(p) in ungrouped]
        param_groups.append({"params": members, **options})
    param_groups.insert(0, {"params": list(ungrouped.values())})
    return [group for group in param_groups if group["params"]]


def _can_fuse(spec: object, parameters: Iterable[nn.Parameter], settings: set[str]) -> bool:
    """Tell whether the fused kernel is known to work. Adam never takes sparse gradients anyway."""
    rule = RULES.get(spec) if isinstance(spec, type) else None
    if rule is None or not rule.can_fuse() or settings & _IMPLEMENTATION_SETTINGS:
        return False
    return all(
        p.is_floating_point() and (p.is_cpu or p.is_cuda) and p.is_contiguous() for p in parameters
    )


# Following changes of the modules. `fresh` is an optimizer that was just built for them.


def exchange_parameters(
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
    # The user has added a group, so the groups stay. New parameters in none join the first.
    for group in groups:
        group["params"][:] = [p for p in group["params"] if p not in gone]
    missing = new - set(parameters_of(optimizer))
    groups[0]["params"] += [p for p in parameters_of(fresh) if p in missing]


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


def add_thawed_parameters(
    optimizer: Optimizer, fresh: Optimizer, offered: set[nn.Parameter]
) -> None:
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


# Optimizers with a training and an eval mode


def has_modes(optimizer: Optimizer) -> bool:
    """Tell whether an optimizer has a `train` and an `eval`, as schedule-free ones do.

    Such a one steps at other weights than it evaluates at, and each call moves the module there.
    """
    train = getattr(optimizer, "train", None)
    return callable(train) and callable(getattr(optimizer, "eval", None))


@contextlib.contextmanager
def at_eval_weights(stepping: list[Any]) -> Iterator[None]:
    """Put the `stepping` optimizers, which are in training mode, in eval mode for a while."""
    if not stepping:
        yield
        return
    optimizers = list(stepping)
    held = [p for optimizer in optimizers for p in parameters_of(optimizer)]
    parameters = [p for p in held if p.is_floating_point() or p.is_complex()]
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
                parameter.detach().copy_(value)  # switching there and back has rounded it
            stepping.extend(optimizers)


def _unnoticed_by_autograd(
    tensors: Sequence[torch.Tensor],
) -> contextlib.AbstractContextManager[None]:
    """Let a pending backward pass go on after edits in place that are undone. Private in torch."""
    return torch.autograd._unsafe_preserve_version_counter(tuple(tensors))
