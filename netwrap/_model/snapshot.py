"""Taking state, running users' code, and putting the state back."""

import contextlib
import copy
import random
import types
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor, nn

from netwrap._model.seeds import preserved_generators, set_torch_state, torch_state
from netwrap._utils.errors import ignoring_warnings

_MACHINERY = frozenset(vars(nn.Module()))
_MOST_ITEMS = 100  # of a container that is searched for state; a longer one is a log or a table
_STEP_COPIES = 3  # of the trained weights that a step of Adam holds: gradients and two moments


class Snapshot:
    """State to put back. Each `keep_*` method adds some; `restore` takes it in reverse order.

    As a context manager, it restores at the end of the block. One that is no longer needed can
    simply be dropped, unless it has set memory aside.
    """

    def __init__(self) -> None:
        self._undo = contextlib.ExitStack()

    def keep_values(self, tensors: Iterable[Tensor]) -> None:
        """Copy the tensors' values. They stay at their addresses, on which a tape relies."""
        for tensor in tensors:
            self._undo.callback(_copy_back, tensor, tensor.detach().clone())

    def keep_gradient(self, tensor: Tensor) -> None:
        """Note which tensor is the gradient of a leaf, if any is."""
        if tensor.requires_grad and tensor.is_leaf:
            self._undo.callback(setattr, tensor, "grad", tensor.grad)

    def keep_memory(self, tensors: Sequence[Tensor]) -> None:
        """Set the tensors' memory aside, and let them work on copies, which may even be resized."""
        copies = (tensor.detach().clone() for tensor in tensors)
        self._undo.enter_context(holding(tensors, copies))

    def keep_generators(self, device: torch.device) -> None:
        """Note torch's global generators, of the CPU and of `device`."""
        for each in _with_cpu(device):
            self._undo.callback(set_torch_state, each, torch_state(each))

    def keep_attributes(self, owners: Sequence[object]) -> None:
        """Note the objects' attributes, also those that change in place, as a list does."""
        for value in (*map(vars, owners), *_attributes(owners)):
            if type(value) in (list, deque, dict, set):
                self._undo.callback(_refill, value, copy.copy(value))
            elif isinstance(value, torch.Generator | np.random.RandomState):
                self._undo.callback(value.set_state, cast(Any, value.get_state()))
            elif isinstance(value, np.random.Generator):
                bits = value.bit_generator
                self._undo.callback(setattr, bits, "state", bits.state)
            elif type(value) is random.Random:
                self._undo.callback(value.setstate, value.getstate())

    def keep_buffer_names(self, layers: Iterable[nn.Module]) -> None:
        """Note which tensor each buffer is, which an assignment changes."""
        for layer in layers:
            self._undo.callback(_assign_buffers, layer, _buffers(layer))

    def restore(self) -> None:
        """Put everything back. The snapshot is then empty."""
        self._undo.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.restore()


def generator_states(device: torch.device) -> list[Tensor]:
    """Return the states of torch's global generators, of the CPU and of `device`."""
    return [torch_state(each) for each in _with_cpu(device)]


def _with_cpu(device: torch.device) -> list[torch.device]:
    return [device] if device.type == "cpu" else [torch.device("cpu"), device]


@contextlib.contextmanager
def preserved_state(
    modules: Iterable[nn.Module], device: torch.device, *others: object
) -> Iterator[None]:
    """Give the modules, the generators and `others` their state back.

    A module that makes its parameters in its first call, as a lazy one does, keeps what it made.
    """
    modules = list(modules)
    layers = [layer for module in modules for layer in module.modules()]
    parameters = _parameters(modules)
    buffers = [buffer for layer in layers for buffer in _buffers(layer).values()]
    with preserved_attributes(*others), Snapshot() as snapshot:
        snapshot.keep_memory([x for x in buffers if not nn.parameter.is_lazy(x)])
        if any(map(nn.parameter.is_lazy, parameters)):
            yield
            return
        snapshot.keep_memory(_plain_tensors(layers))
        structure = Snapshot()
        structure.keep_attributes([*layers, *_settings_of(layers)])
        structure.keep_buffer_names(layers)
        try:
            with preserved_generators(device):  # NumPy's and Python's too
                yield
        finally:
            has_grown = len(_parameters(modules)) > len(parameters)
            if not has_grown:
                structure.restore()


@contextlib.contextmanager
def preserved_attributes(*owners: object) -> Iterator[None]:
    """Give objects their attributes back, and the tensors among these their values."""
    with Snapshot() as snapshot:
        snapshot.keep_attributes(owners)
        snapshot.keep_memory(_plain_tensors(owners))
        yield


@contextlib.contextmanager
def preserved_weights(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Undo what a forward pass in training mode does to weights, as a moving average does.

    A large frozen part is left out, as its copy would need more memory than a step.
    """
    weights = [p for p in _parameters(modules) if is_ordinary_float(p)]
    trained = [weight for weight in weights if weight.requires_grad]
    if _n_bytes(weights) > _STEP_COPIES * _n_bytes(trained):
        weights = trained
    with Snapshot() as snapshot:
        snapshot.keep_memory(weights)
        yield


@contextlib.contextmanager
def ignoring_errors() -> Iterator[None]:
    """Let a dry run fail in silence: if the fault is real, it shows in the first step."""
    with contextlib.suppress(Exception), ignoring_warnings():
        yield


@contextlib.contextmanager
def holding(tensors: Sequence[Tensor], values: Iterable[Tensor]) -> Iterator[None]:
    """Swap the tensors' values. Unlike `functional_call`, this also serves a scripted module."""
    before = [tensor.data for tensor in tensors]
    try:
        for tensor, value in zip(tensors, values, strict=True):
            tensor.data = value
        yield
    finally:
        for tensor, value in zip(tensors, before, strict=True):
            tensor.data = value


def is_ordinary_float(weight: Tensor) -> bool:
    """Tell whether a weight has floating-point values, unlike a quantized or a lazy one."""
    return weight.is_floating_point() and not nn.parameter.is_lazy(weight)


def _parameters(modules: Iterable[nn.Module]) -> list[nn.Parameter]:
    return list(dict.fromkeys(p for module in modules for p in module.parameters()))


def _n_bytes(tensors: Iterable[Tensor]) -> int:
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


def _plain_tensors(owners: Sequence[object]) -> list[Tensor]:
    """List the tensors that objects hold as plain attributes, and that could change in place."""
    tensors = [x for x in _attributes(owners) if type(x) is Tensor and x.layout is torch.strided]
    return [x for x in tensors if not (x.requires_grad or x.is_inference())]


def _copy_back(tensor: Tensor, before: Tensor) -> None:
    # Writing to a weight that has not changed would spoil the graphs that have saved it.
    with torch.no_grad():
        if not torch.allclose(tensor, before, rtol=0, atol=0, equal_nan=True):
            tensor.copy_(before)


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


def _buffers(layer: nn.Module) -> dict[str, Tensor]:
    return dict(layer.named_buffers(recurse=False, remove_duplicate=False))


def _assign_buffers(layer: nn.Module, before: dict[str, Tensor]) -> None:
    for name, now in _buffers(layer).items():
        if now is not before.get(name):
            setattr(layer, name, before.get(name))
