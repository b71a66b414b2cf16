"""Noticing what changes between a pack's epochs, when the recorded step no longer looks."""

import operator
from collections.abc import Iterable, Mapping
from types import CodeType
from typing import Any

from torch import nn

from netwrap._capture.guard import Guard, same
from netwrap._capture.observer import is_library
from netwrap._model.modes import layers_of


class ModuleSnapshot:
    """What one member's layers hold, and where its tensors are. Comparing takes microseconds."""

    def __init__(self, module: nn.Module) -> None:
        self._layers = layers_of([module])
        self._tensors = [*module.parameters(), *module.buffers()]
        # Beside its attributes, a layer has tables of parameters, buffers, layers and hooks.
        self._tables = [vars(layer) for layer in self._layers]
        self._tables += [x for own in self._tables for x in own.values() if isinstance(x, dict)]
        places = [(table, key) for table in self._tables for key in table if key != "training"]
        self._holders = [table for table, _ in places]
        self._keys = [key for _, key in places]
        self._values = self._read()
        self._layout = self._read_layout()
        # Only such code runs in every member, and so can change what lies deeper.
        self.has_own_train = any(
            not is_library(type(layer).train.__module__) for layer in self._layers
        )

    def modes(self) -> tuple[bool, ...]:
        """Tell which layers are in training mode."""
        return tuple(layer.training for layer in self._layers)

    def has_changed(self) -> bool:
        """Tell whether anything but the modes and the tensors' values differs."""
        values = self._read()
        is_same = all(map(operator.is_, values, self._values))
        if not (is_same or all(map(same, values, self._values))):
            return True
        return self._read_layout() != self._layout

    def _read(self) -> list[Any]:
        return list(map(dict.get, self._holders, self._keys))

    def _read_layout(self) -> tuple[list[int], list[tuple[int, bool]]]:
        tensors = [(tensor.data_ptr(), tensor.requires_grad) for tensor in self._tensors]
        return list(map(len, self._tables)), tensors


def guard_shared_state(components: Iterable[Any], code: Mapping[CodeType, dict[str, Any]]) -> Guard:
    """Watch what a step's `code` reads outside the members: globals, classes and closures."""
    components = list(components)
    layers = layers_of(part for part in components if isinstance(part, nn.Module))
    held = [*components, *(value for layer in layers for value in vars(layer).values())]
    functions = [x for x in held if callable(x) and not isinstance(x, nn.Module)]
    return Guard([*map(type, layers), *functions], code, tensor_attributes=["_version"])
