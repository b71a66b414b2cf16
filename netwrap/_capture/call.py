"""What one call of `optimize` brings along: the batch, and what the loss function captured."""

import contextlib
import functools
import operator
from collections.abc import Sequence
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor

from netwrap._capture.guard import PLAIN, Guard
from netwrap._capture.tape import layout
from netwrap._data.batch import Batch
from netwrap._utils.nested import leaves

# Deeper or longer containers count as objects.
_MAX_DEPTH = 6
_MAX_LENGTH = 64

Shapes = tuple[torch.Size, ...]


class Call:
    """Splits a call into `tensors`, which may differ between steps, and a `signature` of the rest.

    `objects` are in the signature by identity, so a guard must watch their insides.
    """

    def __init__(self, loss_fn: object, batch: Batch, share: object = None) -> None:
        """`share` multiplies the loss, where one step combines several batches."""
        self.loss_fn = loss_fn
        self.batch = batch
        self.share = share
        self.tensors: list[Tensor] = []
        self.objects: list[object] = []
        self.positions: dict[int, int] = {}  # of the tensors, by identity
        self.closures: set[CodeType] = set()  # whose captured variables the signature has
        self.signature = (
            self._describe(batch, 0),
            self._describe_function(loss_fn),
            self._describe(share, 0),
            torch.is_grad_enabled(),
            torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"),
        )

    def _describe_function(self, function: Any) -> object:
        """Look inside, as a `train_step` may make a new lambda or partial for every batch."""
        kind = type(function)
        if kind is MethodType:
            return self._identify(function.__func__), self._identify(function.__self__)
        if kind is functools.partial:
            arguments = self._describe((function.args, function.keywords), 0)
            return self._describe_function(function.func), arguments
        if kind is not FunctionType:
            return self._identify(function)
        self.closures.add(function.__code__)
        captured = [function.__defaults__, function.__kwdefaults__]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # a variable that has no value yet
                captured.append(cell.cell_contents)
        return self._identify(function.__code__), *[self._describe(x, 0) for x in captured]

    def _describe(self, value: Any, depth: int) -> object:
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
            X = self._describe(value.X, depth)
            y = self._describe(value.y, depth)
            weight = self._describe(value.weight, depth)
            if value.groups is None and value.index is None:
                return kind, value.n_rows, X, y, weight
            codes = self._describe((value.groups, value.index), depth)
            return kind, value.n_rows, X, y, weight, codes
        if isinstance(value, dict | list | tuple) and depth < _MAX_DEPTH:
            has_attributes = bool(getattr(value, "__dict__", None))
            if not has_attributes and len(value) <= _MAX_LENGTH:
                items = value.items() if isinstance(value, dict) else value
                return kind, *[self._describe(item, depth + 1) for item in items]
        if kind in (MethodType, functools.partial):
            return self._describe_function(value)
        return self._identify(value)

    def _identify(self, value: object) -> int:
        self.objects.append(value)
        return id(value)


class SideEffects:
    """Finds what the code of one call does to Python state, which a tape would leave undone."""

    def __init__(self, call: Call, guard: Guard | None) -> None:
        self._call = call
        self._guard = guard
        self._addresses = [] if guard is None else guard.addresses()

    def found(self) -> str | None:
        """Say what has changed since this object was made, if anything has."""
        change = self._change()
        return None if change is None else f"the loss has a side effect (it changes {change})"

    def _change(self) -> str | None:
        before = self._call
        now = Call(before.loss_fn, before.batch, before.share)
        if before.signature != now.signature or not are_same(before.tensors, now.tensors):
            return "its batch or a captured variable"
        if self._guard is None:
            return None
        change = self._guard.change()
        if change is None and self._guard.addresses() != self._addresses:
            return "a tensor's .data"
        return change


def shapes_of(batch: Batch) -> Shapes:
    """Tell kinds of batches apart, at less cost than a signature."""
    if type(batch.X) is type(batch.y) is Tensor:  # the walk would take a tenth of a small step
        return batch.X.shape, batch.y.shape
    tensors = [x for x in leaves((batch.X, batch.y)) if isinstance(x, Tensor) and not x.is_nested]
    return tuple(x.shape for x in tensors)


def are_same(these: Sequence[object], those: Sequence[object]) -> bool:
    """Tell whether two lists hold the very same objects."""
    return len(these) == len(those) and all(map(operator.is_, these, those))
