"""What an optimizer needs beside gradients, as a step on a toy shows."""

import enum
from collections.abc import Callable

import torch
from torch import nn
from torch.optim import Optimizer

from netwrap._model.combined import parts_of
from netwrap._model.optimizer_building import build_optimizer
from netwrap._model.seeds import preserved_generators
from netwrap._model.snapshot import ignoring_errors
from netwrap._utils.params import signature
from netwrap._utils.types import Params


class Needs(enum.Enum):
    """Each value completes "The optimizer ... " in a message."""

    GRADIENTS = "takes the gradients"
    CLOSURE = "evaluates the loss several times a step"  # as L-BFGS
    SECOND_PASS = "takes a second pass in each step"  # as SAM: the gradients, and a closure
    GRAPH = "differentiates the gradients"  # as AdaHessian


def needs_of(optimizer: Optimizer, spec: object, settings: Params) -> Needs:
    """Find out how to step `optimizer`, which `spec` has built from `settings`."""
    parts = parts_of(optimizer)
    if len(parts) == 1:
        return _needs_of_one(optimizer, spec, settings)
    found = [_needs_of_one(part, type(part), {}) for part in parts]
    found[0] = _needs_of_one(parts[0], spec, settings)
    for part, needs in zip(parts, found, strict=True):
        if needs in (Needs.CLOSURE, Needs.SECOND_PASS):
            raise ValueError(
                f"{type(part).__name__} {needs.value}, so it must be the only optimizer. Give no "
                "group in param_groups an optimizer of its own."
            )
    return Needs.GRAPH if Needs.GRAPH in found else Needs.GRADIENTS


def _needs_of_one(optimizer: Optimizer, spec: object, settings: Params) -> Needs:
    closure = signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        return Needs.CLOSURE
    if closure is None or type(optimizer).__module__.startswith(("torch.optim.", "netwrap.")):
        return Needs.GRADIENTS

    def new_optimizer(toy: nn.Module) -> Optimizer:
        built = build_optimizer("optimizer", spec, settings, [toy], [])
        return built if type(built) is type(optimizer) else type(optimizer)(toy.parameters())  # type: ignore[call-arg]

    with preserved_generators(torch.device("cpu")), torch.enable_grad():
        for needs in (Needs.GRADIENTS, Needs.SECOND_PASS, Needs.GRAPH):
            if _can_step(new_optimizer, needs):
                return needs
    return Needs.GRADIENTS  # it may work on the real module, or else its first step says why not


def _can_step(new_optimizer: Callable[[nn.Module], Optimizer], needs: Needs) -> bool:
    toy = nn.Linear(2, 2, device="cpu")

    def closure() -> torch.Tensor:
        loss = toy(torch.eye(2, device="cpu")).exp().sum()
        loss.backward(create_graph=needs is Needs.GRAPH)
        return loss

    with ignoring_errors():
        optimizer = new_optimizer(toy)
        getattr(optimizer, "train", lambda: None)()  # a schedule-free one steps only in that mode
        closure()
        if needs is Needs.SECOND_PASS:
            optimizer.step(closure)  # type: ignore[arg-type]
        else:
            optimizer.step()
        return True
    return False
