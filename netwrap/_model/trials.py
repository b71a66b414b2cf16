"""Running a module to see how it behaves, and leaving no trace."""

import contextlib
import copy
import math
import random
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from netwrap._model.copying import copy_instance
from netwrap._model.inference import call, with_gradients_if_needed
from netwrap._model.seeds import preserved_generators
from netwrap._tasks.loss import main_output
from netwrap._utils.errors import ignoring_warnings
from netwrap._utils.nested import map_tensors

_MACHINERY = frozenset(vars(nn.Module()))
_PERTURBATIONS = 16  # a tanh passes for a probability in each with a chance of at most a half
_GAIN = 100.0  # by which a perturbed layer amplifies: enough to saturate any activation
_NOISE_LENGTH = 4099  # a prime, so that the repeats do not line up with the rows of a matrix
_MOST_ITEMS = 100  # of a container that is searched for state; a longer one is a log or a table
_STEP_COPIES = 3  # of the trained weights that a step of Adam holds: gradients and two moments


@contextlib.contextmanager
def undisturbed(
    modules: Iterable[nn.Module], device: torch.device, *others: object
) -> Iterator[None]:
    """Give the modules, the generators and `others` their state back.

    A module that makes its parameters in its first call, as a lazy one does, keeps what it made.
    """
    modules = list(modules)
    layers = [layer for module in modules for layer in module.modules()]
    parameters = _parameters(modules)
    own_buffers = [(layer, _buffers(layer)) for layer in layers]
    buffers = [x for _, own in own_buffers for x in own.values() if not nn.parameter.is_lazy(x)]
    copies = (buffer.detach().clone() for buffer in buffers)
    with preserved_attributes(*others), holding(buffers, copies):
        if any(map(nn.parameter.is_lazy, parameters)):
            yield
            return
        with preserved_generators(device), _holding_tensors_of(layers):
            undo = _undoing_changes([*layers, *_settings_of(layers)])
            undo.callback(_put_back_buffers, own_buffers)
            try:
                yield
            finally:
                if len(_parameters(modules)) <= len(parameters):
                    undo.close()


@contextlib.contextmanager
def preserved_attributes(*owners: object) -> Iterator[None]:
    """Give objects their attributes back, also those that change in place, as a list does."""
    with _undoing_changes(owners), _holding_tensors_of(owners):
        yield


def preserved_weights(modules: Iterable[nn.Module]) -> contextlib.AbstractContextManager[None]:
    """Undo what a forward pass in training mode does to weights, as a moving average does.

    A large frozen part is left out, as its copy would need more memory than a step.
    """
    weights = [p for p in _parameters(modules) if _is_ordinary_float(p)]
    trained = [weight for weight in weights if weight.requires_grad]
    if _n_bytes(weights) > _STEP_COPIES * _n_bytes(trained):
        weights = trained
    return holding(weights, (weight.detach().clone() for weight in weights))


@contextlib.contextmanager
def ignoring_faults() -> Iterator[None]:
    """Let a trial fail in silence: if the fault is real, it shows in the first step."""
    with contextlib.suppress(Exception), ignoring_warnings():
        yield


def on_cpu(module: nn.Module) -> nn.Module:
    """Return `module`, or its copy on the CPU, to run made-up input.

    Such input can hold a bad index. On a CPU that is an exception. On CUDA it is a device assert,
    which ends all use of the GPU in the process.
    """
    if all(x.is_cpu for x in (*module.parameters(), *module.buffers())):
        return module
    return copy_instance(module, to_cpu=True).cpu()


def weights_to_perturb(module: nn.Module) -> list[torch.Tensor]:
    """List the weights that training can change, and those of the last layer."""
    weights: list[torch.Tensor] = [p for p in module.parameters() if _is_ordinary_float(p)]
    if not any(weight.requires_grad for weight in weights):
        return weights
    last = _last_layer(module)
    return [weight for weight in weights if weight.requires_grad or weight in last]


def perturbed(
    weights: Sequence[torch.Tensor], gains: Sequence[float], seed: int
) -> contextlib.AbstractContextManager[None]:
    """Add noise to weights for a while, so that each layer amplifies by about its gain."""
    rng = np.random.default_rng(seed)

    def noisy(weight: torch.Tensor, gain: float) -> torch.Tensor:
        # Repeating a short draw is much faster than drawing for a large layer.
        noise = rng.standard_normal(min(weight.numel(), _NOISE_LENGTH), "f")
        if noise.size < weight.numel():
            noise = np.resize(noise, weight.numel())
        step = torch.from_numpy(noise.reshape(weight.shape)).to(weight)
        fan_in = math.prod(weight.shape[1:]) or 1
        return weight.detach().add(step, alpha=gain / math.sqrt(fan_in))

    return holding(weights, map(noisy, weights, gains))


def under_stress(
    module: nn.Module, X: Any, main: Callable[[Any], torch.Tensor] = main_output
) -> Iterator[torch.Tensor]:
    """Yield the module's main output for weights far from its own.

    The second output mirrors the first: the noise is the same, with the other sign in the last
    layer. So these two mostly show both ends of the last activation.
    """
    weights = weights_to_perturb(module)
    if not weights:
        yield from _for_other_inputs(module, X, main)
        return
    last = _last_layer(module)
    rng = np.random.default_rng(0)
    gain = _GAIN
    share = 1.0  # of the weights that are perturbed

    def run(gains: list[float], seed: int) -> torch.Tensor | None:
        with ignoring_faults(), perturbed(weights, gains, seed), torch.no_grad():
            output = with_gradients_if_needed(call, module, map_tensors(torch.clone, X))
            values = main(output).clone()  # it may be a view of a weight
            return None if values.isnan().any() else values
        return None

    count = 0
    for seed in range(2 * _PERTURBATIONS):
        gains = [gain if rng.random() < share else 0.0 for _ in weights]
        values = run(gains, seed)
        if values is None:  # an overflow, or the root of a negative weight
            gain /= 2
            share *= 0.8
            continue
        yield values
        count += 1
        if count == 1:
            pairs = zip(weights, gains, strict=True)
            mirrored = run([-own if weight in last else own for weight, own in pairs], seed)
            if mirrored is not None and not mirrored.equal(values):
                yield mirrored
        if count == _PERTURBATIONS:
            return


def _for_other_inputs(
    module: nn.Module, X: Any, main: Callable[[Any], torch.Tensor]
) -> Iterator[torch.Tensor]:
    """Stress a module that has no weights by noise on its input."""
    rng = np.random.default_rng(0)

    def noisy(x: torch.Tensor) -> torch.Tensor:
        x = x.detach().to("cpu", copy=True)
        if not x.is_floating_point():
            return x
        return x + _GAIN * torch.from_numpy(rng.standard_normal(x.shape, "f")).to(x)

    for _ in range(_PERTURBATIONS):
        values = None
        with ignoring_faults(), torch.no_grad():
            values = main(call(on_cpu(module), map_tensors(noisy, X)))
        if values is not None and not values.isnan().any():
            yield values


def _last_layer(module: nn.Module) -> set[torch.Tensor]:
    """Return the weights of the layer that was defined last, which is mostly the head."""
    for layer in reversed(list(module.modules())):
        if own := list(layer.parameters(recurse=False)):
            return set(own)
    return set()


def _parameters(modules: Iterable[nn.Module]) -> list[nn.Parameter]:
    return list({p: None for module in modules for p in module.parameters()})


def _is_ordinary_float(weight: torch.Tensor) -> bool:
    return weight.is_floating_point() and not nn.parameter.is_lazy(weight)


def _n_bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def _attributes(owners: Iterable[object]) -> list[Any]:
    """List what objects hold, also inside their small lists and dicts."""
    found = [x for owner in owners for name, x in vars(owner).items() if name not in _MACHINERY]
    entered = set()
    for value in found:
        if type(value) in (list, dict) and len(value) <= _MOST_ITEMS and id(value) not in entered:
            entered.add(id(value))
            found += value.values() if type(value) is dict else value
    return found


def _settings_of(layers: Iterable[nn.Module]) -> list[object]:
    """List the plain objects that layers hold, such as a config that a forward pass may edit."""
    found: dict[int, object] = {}
    for value in _attributes(layers):
        is_other = callable(value) or isinstance(value, torch.Tensor | types.ModuleType)
        if type(getattr(value, "__dict__", None)) is dict and not is_other:
            found[id(value)] = value
    return list(found.values())


def _undoing_changes(owners: Sequence[object]) -> contextlib.ExitStack[Any]:
    """Note the objects' attributes. Closing the result puts them back."""
    undo: contextlib.ExitStack[Any] = contextlib.ExitStack()
    for x in (*map(vars, owners), *_attributes(owners)):
        if type(x) in (list, deque, dict, set):
            undo.callback(_refill, x, copy.copy(x))
        elif isinstance(x, torch.Generator | np.random.RandomState):
            undo.callback(x.set_state, cast(Any, x.get_state()))
        elif isinstance(x, np.random.Generator):
            undo.callback(setattr, x.bit_generator, "state", x.bit_generator.state)
        elif type(x) is random.Random:
            undo.callback(x.setstate, x.getstate())
    return undo


def _refill(container: Any, before: Any) -> None:
    if isinstance(container, dict):  # other threads may read these two, so they are never emptied
        for key in container.keys() - before.keys():
            del container[key]
        container.update(before)
    elif isinstance(container, list):
        container[:] = before
    elif isinstance(container, set):
        container.clear()
        container.update(before)
    else:
        container.clear()
        container.extend(before)


def _buffers(layer: nn.Module) -> dict[str, torch.Tensor]:
    return dict(layer.named_buffers(recurse=False, remove_duplicate=False))


def _put_back_buffers(own_buffers: list[tuple[nn.Module, dict[str, torch.Tensor]]]) -> None:
    """Undo assignments to buffers."""
    for layer, before in own_buffers:
        for name, now in _buffers(layer).items():
            if now is not before.get(name):
                setattr(layer, name, before.get(name))


def _holding_tensors_of(owners: Sequence[object]) -> contextlib.AbstractContextManager[None]:
    """Let plain tensor attributes change in place for a while."""
    tensors = [x for x in _attributes(owners) if type(x) is torch.Tensor]
    tensors = [x for x in tensors if x.layout is torch.strided]
    tensors = [x for x in tensors if not (x.requires_grad or x.is_inference())]
    return holding(tensors, map(torch.clone, tensors))


@contextlib.contextmanager
def holding(tensors: Sequence[torch.Tensor], values: Iterable[torch.Tensor]) -> Iterator[None]:
    """Swap the tensors' values. Unlike `functional_call`, this also serves a scripted module."""
    before = [tensor.data for tensor in tensors]
    try:
        for tensor, value in zip(tensors, values, strict=True):
            tensor.data = value
        yield
    finally:
        for tensor, value in zip(tensors, before, strict=True):
            tensor.data = value
