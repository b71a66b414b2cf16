"""Finding parameters by name, and keeping optimizers in step with the modules."""

import contextlib
import fnmatch
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import LBFGS, Optimizer

_MOST_NAMES_SHOWN = 20  # in an error; a large module has hundreds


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


# Following changes of the modules. `fresh` is an optimizer that was just built for them.


def exchange_parameters(
    optimizer: Optimizer, fresh: Optimizer, gone: set[nn.Parameter], new: set[nn.Parameter]
) -> None:
    """Exchange parameters in place, as `fresh` groups them. The others keep their state."""
    for parameter in gone:
        optimizer.state.pop(parameter, None)

    groups = optimizer.param_groups
    if len(groups) == len(fresh.param_groups):
        for group, wanted in zip(groups, fresh.param_groups, strict=True):
            group["params"][:] = wanted["params"]
    else:  # the user has added a group, so the groups stay. New parameters in none join the first.
        for group in groups:
            group["params"][:] = [p for p in group["params"] if p not in gone]
        missing = new - set(parameters_of(optimizer))
        groups[0]["params"] += [p for p in parameters_of(fresh) if p in missing]
    optimizer.state.update({p: fresh.state[p] for p in new if p in fresh.state})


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
