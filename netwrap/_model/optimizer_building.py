"""Building an optimizer from its parameters: groups, their own optimizers, and Muon's partner."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import nn
from torch.optim import AdamW, Optimizer

from netwrap._model.combined import CombinedOptimizer
from netwrap._model.optimizer_rules import RULES
from netwrap._utils.params import check_keywords, keywords
from netwrap._utils.types import Params

# With any of these settings, the user has chosen how Adam computes.
_IMPLEMENTATION_SETTINGS = {"fused", "foreach", "differentiable", "capturable"}
_MUON_FLAG = "use_muon"  # which the Muons of other packages need in each group
_SHARED_WITH_ADAMW = ("lr", "weight_decay")  # of Muon's settings

Spec = Callable[..., Optimizer]


class Group(NamedTuple):
    """An entry of `param_groups`: the parameters that its pattern matches, and its options."""

    matches: list[nn.Parameter]
    options: Params


def build_optimizer(
    name: str,
    spec: object,
    settings: Params,
    modules: Sequence[nn.Module],
    groups: Sequence[Group],
    lr: float | None = None,
) -> Optimizer:
    """Make the optimizer of `modules`. A parameter joins the first of `groups` that takes it.

    `lr` is for a group with its own optimizer, if it has no rate.
    """
    by_id = {id(p): p for module in modules for p in module.parameters()}
    if not by_id:
        raise ValueError(f"{name} has nothing to train: its modules have no parameters.")
    spec = _checked(name, spec, settings)

    of_main = []
    own_parts = []
    for matches, options in groups:
        free = [p for p in matches if id(p) in by_id]
        if "optimizer" in options:
            own_settings = {key: x for key, x in options.items() if key != "optimizer"}
            own_spec = _checked("param_groups' optimizer", options["optimizer"], own_settings)
            if lr is not None:
                own_settings.setdefault("lr", lr)
            free = [p for p in free if _takes(own_spec, p)]
            if free:
                own_parts.append(_build(name, own_spec, own_settings, free, []))
        else:
            of_main.append(Group(free, options))
        for parameter in free:
            del by_id[id(parameter)]

    rest = list(by_id.values())
    parts = []
    if taken := _select(rest, of_main, lambda p: _takes(spec, p)):
        parts.append(_build(name, spec, settings, *taken))
    if left := _select(rest, of_main, lambda p: not _takes(spec, p)):
        ungrouped, left_groups = left
        shared = {key: settings[key] for key in _SHARED_WITH_ADAMW if key in settings}
        # Options that only Muon has are for the matrices.
        foreign = set(keywords(spec)[0]) - set(keywords(AdamW)[0])
        left_groups = [
            Group(matches, {key: x for key, x in options.items() if key not in foreign})
            for matches, options in left_groups
        ]
        parts.append(_build(name, AdamW, shared, ungrouped, left_groups))
    parts += own_parts
    return parts[0] if len(parts) == 1 else CombinedOptimizer(parts)


def _checked(name: str, spec: object, settings: Params) -> Spec:
    if not callable(spec):
        raise ValueError(
            f"{name} must be a class such as torch.optim.Adam, got {spec!r}. It is built in fit, "
            f"from {name}__* parameters."
        )
    check_keywords(name, spec, settings)
    return spec


def _takes(spec: Spec, parameter: nn.Parameter) -> bool:
    """Tell whether an optimizer can train a parameter: torch's Muon takes only matrices."""
    kind = getattr(spec, "func", spec)  # of a `functools.partial`
    is_muon = isinstance(kind, type) and issubclass(kind, torch.optim.Muon)
    return not is_muon or parameter.ndim == 2


def _select(
    ungrouped: list[nn.Parameter], groups: list[Group], wanted: Callable[[nn.Parameter], bool]
) -> tuple[list[nn.Parameter], list[Group]] | None:
    """Keep the `wanted` parameters; return `None` if there are none."""
    ungrouped = list(filter(wanted, ungrouped))
    groups = [Group(list(filter(wanted, matches)), options) for matches, options in groups]
    return (ungrouped, groups) if ungrouped or any(group.matches for group in groups) else None


def _build(
    name: str, spec: Spec, settings: Params, ungrouped: list[nn.Parameter], groups: list[Group]
) -> Optimizer:
    """Call one optimizer's class or function."""
    parameters = [*ungrouped, *(p for group in groups for p in group.matches)]
    arguments = dict(settings)
    if _can_fuse(spec, parameters, set(settings).union(*(group.options for group in groups))):
        arguments["fused"] = True
    filled = [group for group in (Group(ungrouped, {}), *groups) if group.matches]
    given = [{"params": list(matches), **options} for matches, options in filled]
    try:
        optimizer = spec(given if groups else parameters, **arguments)
    except Exception:
        flagged = None
        with contextlib.suppress(Exception):
            flagged = spec(_with_muon_flags(filled), **arguments)
        if flagged is None:
            raise
        optimizer = flagged
    _check_options(name, spec, optimizer, filled)
    return optimizer


def _with_muon_flags(groups: list[Group]) -> list[Params]:
    """Say for all parameters whether Muon takes them: unless the user has chosen, the matrices."""
    has_chosen = any(group.options.get(_MUON_FLAG) for group in groups)
    flagged: list[Params] = []
    for flag in (True, False):
        for matches, options in groups:
            if has_chosen or _MUON_FLAG in options:
                members = [p for p in matches if flag == bool(options.get(_MUON_FLAG))]
            else:
                members = [p for p in matches if flag == (p.ndim > 1)]
            if members:
                flagged.append({"params": members, **options, _MUON_FLAG: flag})
    return flagged


def _check_options(name: str, spec: Spec, optimizer: Optimizer, groups: list[Group]) -> None:
    """Refuse an option that the optimizer would carry along, and never read."""
    # Not every wrapper of an optimizer has `defaults`, so they are read only where needed.
    for key in {key for group in groups for key in group.options}:
        inner = [x for x in vars(optimizer).values() if isinstance(x, Optimizer)]  # as SAM has
        known = [option for each in (optimizer, *inner) for option in each.defaults]
        # Another package's Muon keeps no defaults.
        is_flagged = all(_MUON_FLAG in group for group in optimizer.param_groups)
        if is_flagged and not type(optimizer).__module__.startswith("torch."):
            known += [_MUON_FLAG, *(each.removeprefix("adamw_") for each in keywords(spec)[0])]
        if key not in known:
            raise ValueError(f"param_groups sets {key!r}; {name} has only {known}.")


def _can_fuse(spec: object, parameters: Iterable[nn.Parameter], settings: set[str]) -> bool:
    """Tell whether the fused kernel is known to work. Adam never takes sparse gradients anyway."""
    rule = RULES.get(spec) if isinstance(spec, type) else None
    if rule is None or not rule.can_fuse() or settings & _IMPLEMENTATION_SETTINGS:
        return False
    return all(
        p.is_floating_point() and (p.is_cpu or p.is_cuda) and p.is_contiguous() for p in parameters
    )
