"""Running a module to see how it behaves, and leaving no trace."""

import contextlib
import copy
import math
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from netwrap._model.inference import call, with_gradients_if_needed
from netwrap._model.seeds import preserved_generators
from netwrap._tasks.general import TRIALS
from netwrap._tasks.loss import main_output
from netwrap._utils.errors import ignoring_warnings
from netwrap._utils.nested import map_tensors

_MACHINERY = frozenset(vars(nn.Module()))


@contextlib.contextmanager
def undisturbed(
    modules: Iterable[nn.Module], device: torch.device, *others: object
) -> Iterator[None]:
    """Give the modules, the generators and `others` their state back.

    Lazy layers are left to take their shapes, and to draw their weights as they otherwise would.
    """
    layers = [layer for module in modules for layer in module.modules()]
    is_lazy = any(nn.parameter.is_lazy(x) for m in layers for x in m.parameters(recurse=False))
    states = [(layer, _buffers(layer)) for layer in layers]
    buffers = [x for _, own in states for x in own.values() if not nn.parameter.is_lazy(x)]
    owners = others if is_lazy else (*others, *layers)
    with contextlib.nullcontext() if is_lazy else preserved_generators(device):
        try:
            copies = (buffer.detach().clone() for buffer in buffers)
            with preserved_attributes(*owners), _holding(buffers, copies):
                yield
        finally:
            for layer, own in () if is_lazy else states:
                for name, now in _buffers(layer).items():
                    if now is not own.get(name):
                        setattr(layer, name, own.get(name))


@contextlib.contextmanager
def preserved_attributes(*owners: object) -> Iterator[None]:
    """Give objects their attributes back, also those that change in place, as a list does."""
    tables = [vars(owner) for owner in owners]
    held = [x for table in tables for name, x in table.items() if name not in _MACHINERY]
    tensors = [x for x in held if type(x) is torch.Tensor and x.layout is torch.strided]
    tensors = [x for x in tensors if not (x.requires_grad or x.is_inference())]
    with contextlib.ExitStack() as undo, _holding(tensors, map(torch.clone, tensors)):
        for x in (*tables, *held):
            if type(x) in (list, deque, dict, set):
                undo.callback(_refill, x, copy.copy(x))
            elif isinstance(x, torch.Generator | np.random.RandomState):
                undo.callback(x.set_state, cast(Any, x.get_state()))
            elif isinstance(x, np.random.Generator):
                undo.callback(setattr, x.bit_generator, "state", x.bit_generator.state)
            elif type(x) is random.Random:
                undo.callback(x.setstate, x.getstate())
        yield


def _refill(container: Any, before: Any) -> None:
    if isinstance(container, dict):  # other threads may read these two, so they are never emptied
        for key in container.keys() - before.keys():
            del container[key]
        container.update(before)
    elif isinstance(container, list):
        container[:] = before
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(before)


def _buffers(layer: nn.Module) -> dict[str, torch.Tensor]:
    return dict(layer.named_buffers(recurse=False, remove_duplicate=False))


@contextlib.contextmanager
def ignoring_faults() -> Iterator[None]:
    """Let a trial fail in silence: if the fault is real, it shows in the first step."""
    with contextlib.suppress(Exception), ignoring_warnings():
        yield


def float_parameters(module: nn.Module) -> list[torch.Tensor]:
    """List the weights that noise can be added to."""
    return [p for p in module.parameters() if p.is_floating_point() and not nn.parameter.is_lazy(p)]


def shaken(
    tensors: Sequence[torch.Tensor], gain: float, rng: np.random.Generator
) -> contextlib.AbstractContextManager[None]:
    """Add noise to weights for a while, so that each layer amplifies by about `gain`."""

    def noisy(tensor: torch.Tensor) -> torch.Tensor:
        # Repeating a short draw is much faster than drawing for a large layer.
        noise = rng.standard_normal(min(tensor.numel(), 4099), "f")
        noise = noise if noise.size == tensor.numel() else np.resize(noise, tensor.numel())
        step = torch.from_numpy(noise.reshape(tensor.shape)).to(tensor)
        return tensor.detach().add(step, alpha=gain / math.sqrt(math.prod(tensor.shape[1:]) or 1))

    return _holding(tensors, map(noisy, tensors))


def under_stress(
    module: nn.Module, X: Any, main: Callable[[Any], torch.Tensor] = main_output
) -> Iterator[torch.Tensor]:
    """Yield the module's main output for weights far from its own; if it has none, for inputs."""
    weights, rng, gain, share = float_parameters(module), np.random.default_rng(0), 100.0, 1.0

    def stressed(x: torch.Tensor) -> torch.Tensor:
        if weights or not x.is_floating_point():
            return x.detach().clone()
        return x + gain * torch.from_numpy(rng.standard_normal(x.shape, "f")).to(x)

    left = TRIALS
    for _ in range(2 * TRIALS):
        values = None
        some = [weight for weight in weights if rng.random() < share]
        with ignoring_faults(), shaken(some, gain, rng), torch.no_grad():
            values = main(with_gradients_if_needed(call, module, map_tensors(stressed, X)))
            values = values.clone()  # it may be a view of a weight
        if values is None or values.isnan().any():  # an overflow, or the root of a weight
            gain, share = gain / 2, share * 0.8
            continue
        yield values
        if not (left := left - 1):
            return


@contextlib.contextmanager
def _holding(tensors: Sequence[torch.Tensor], values: Iterable[torch.Tensor]) -> Iterator[None]:
    """Swap the tensors' values. Unlike `functional_call`, this also serves a scripted module."""
    before = [tensor.data for tensor in tensors]
    try:
        for tensor, value in zip(tensors, values, strict=True):
            tensor.data = value
        yield
    finally:
        for tensor, value in zip(tensors, before, strict=True):
            tensor.data = value
