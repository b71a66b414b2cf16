"""What one call of `optimize` brings along: the batch, and what the loss function captured."""

import contextlib
import functools
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor

from netwrap._data.batch import Batch
from netwrap._training.compiled.tape import layout
from netwrap._training.guard import PLAIN

_MAX_DEPTH, _MAX_LENGTH = 6, 64  # larger containers count as objects


class Call:
    """Splits a call into `tensors`, which may differ between steps, and a `signature` of the rest.

    `objects` are in the signature by identity, so a guard must watch their insides.
    """

    def __init__(self, loss_fn: Any, batch: Batch) -> None:
        self.tensors: list[Tensor] = []
        self.objects: list[Any] = []
        self.positions: dict[int, int] = {}  # of the tensors, by identity
        self.signature = self._describe(batch, 0), self._describe_function(loss_fn)

    def _describe_function(self, function: Any) -> Any:
        """Look inside, as a `train_step` may make a new lambda or partial for every batch."""
        kind = type(function)
        if kind is MethodType:
            return self._identify(function.__func__), self._identify(function.__self__)
        if kind is functools.partial:
            arguments = self._describe((function.args, function.keywords), 0)
            return self._describe_function(function.func), arguments
        if kind is not FunctionType:
            return self._identify(function)
        captured = [function.__defaults__, function.__kwdefaults__]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # a variable that has no value yet
                captured.append(cell.cell_contents)
        return self._identify(function.__code__), *[self._describe(x, 0) for x in captured]

    def _describe(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is Tensor:
            position = self.positions.setdefault(id(value), len(self.tensors))
            if position == len(self.tensors):
                self.tensors.append(value)
            return position, value.requires_grad, layout(value)
        if value is None:
            return None
        if kind in PLAIN:
            return kind, value
        if kind is Batch:
            X, y = self._describe(value.X, depth), self._describe(value.y, depth)
            return kind, value.n_rows, X, y, self._describe(value.weight, depth)
        if isinstance(value, dict | list | tuple) and depth < _MAX_DEPTH:
            bare = not getattr(value, "__dict__", None)
            if bare and len(value) <= _MAX_LENGTH:
                items = value.items() if isinstance(value, dict) else value
                return kind, *[self._describe(item, depth + 1) for item in items]
        if kind in (MethodType, functools.partial):
            return self._describe_function(value)
        return self._identify(value)

    def _identify(self, value: Any) -> int:
        self.objects.append(value)
        return id(value)
