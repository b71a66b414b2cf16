"""Noticing a constructor that changes what other fits can read, as `args.dropout = dropout` does.

A pack builds all its members before it trains any, so each would run with the last one's value.
"""

import contextlib
import functools
import inspect
import logging
import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch
from torch import nn

from netwrap._capture.guard import Guard
from netwrap._capture.observer import Observer, is_library
from netwrap._packs.fits import params_key
from netwrap._utils.exports import is_installed

_MAX_ITEMS = 1000  # a larger container is data, such as a vocabulary, and holds no settings


class Builders:
    """Watches the user's classes and factories, once for each of their settings."""

    def __init__(self) -> None:
        self._change: str | None = None
        self._seen: dict[Hashable, object] = {}  # it holds the settings, as keys have their ids

    def obstacle(self, params: Mapping[str, Any]) -> str:
        """Say why a net with these parameters must be built only when it trains, if it must."""
        if self._change and _users_builders(params):
            return f"building a module changes what other fits can read ({self._change})"
        return ""

    @contextlib.contextmanager
    def watching(self, params: Mapping[str, Any]) -> Iterator[None]:
        """Watch the builders among a net's parameters while its fit is set up."""
        builders = _users_builders(params)
        settings = {k: v for k, v in params.items() if k.startswith(("module", "criterion"))}
        key = params_key(settings)
        if not builders or key in self._seen:
            yield
            return
        self._seen[key] = settings
        observer = _BuildObserver(builders)
        try:
            with observer.active():
                yield
        finally:
            self._change = self._change or observer.change


def _users_builders(params: Mapping[str, Any]) -> dict[int, Any]:
    """Find the user's callables that build a component, by the id of the code they start in."""
    specs = [params["module"]]
    if isinstance(params["criterion"], type):  # a function is the loss itself
        specs.append(params["criterion"])
    builders = {}
    for spec in specs:
        if callable(spec) and not isinstance(spec, nn.Module):
            function = _function_of(spec)
            if hasattr(function, "__code__") and not is_library(function.__module__):
                builders[id(function.__code__)] = spec
    return builders


def _function_of(spec: Any) -> Any:
    while isinstance(spec, functools.partial):
        spec = spec.func
    if isinstance(spec, type):
        return inspect.unwrap(spec.__init__)  # type: ignore[misc]
    spec = inspect.unwrap(spec)
    return spec if inspect.isroutine(spec) else type(spec).__call__


class _BuildObserver(Observer):
    """Takes a snapshot as each function of a builder starts, and compares when the builder ends."""

    def __init__(self, builders: dict[int, Any]) -> None:
        super().__init__()
        self.change: str | None = None
        self._builders = builders
        self._running: FrameType | None = None
        self._package = ""
        self._snapshots: dict[CodeType, Guard] = {}

    def notice(self, frame: FrameType, event: str, function: Any) -> None:
        if self._running is None and id(frame.f_code) not in self._builders:
            return
        try:
            if event == "call":
                self._enter(frame)
            elif event == "return" and frame is self._running:
                self._compare()
        except Exception:  # it would be raised in the user's code
            self.change = "something that cannot be watched"

    def _enter(self, frame: FrameType) -> None:
        code, home = frame.f_code, str(frame.f_globals.get("__name__"))
        if self._running is None:
            self._running = frame
            self._package = home.partition(".")[0]
            self._snapshots[code] = _Snapshot([self._builders.pop(id(code))], frame)
        elif code not in self._snapshots:
            is_users = not (is_library(home) or is_installed(home))
            if is_users or home.partition(".")[0] == self._package:
                self._snapshots[code] = _Snapshot(self._captured(frame), frame)

    def _captured(self, frame: FrameType) -> list[Any]:
        """List a function's captured values, unless the builder has only just made them."""
        if any(frame.f_code in outer.co_consts for outer in self._snapshots):
            return []
        return [frame.f_locals.get(name) for name in frame.f_code.co_freevars]

    def _compare(self) -> None:
        for snapshot in self._snapshots.values():
            self.change = self.change or snapshot.change()
        self._snapshots.clear()
        self._running = None
        if not self._builders:
            sys.setprofile(None)  # the rest of the setup runs at full speed


class _Snapshot(Guard):
    """A guard on all attributes, and on tensors' contents. It skips what it cannot watch."""

    def __init__(self, roots: Iterable[Any], frame: FrameType) -> None:
        super().__init__(roots, {frame.f_code: frame.f_globals}, tensor_attributes=["_version"])

    def _visit(self, value: Any) -> None:
        is_table = hasattr(type(value), "shape") and not isinstance(
            value, torch.Tensor | np.ndarray
        )
        is_large = isinstance(value, dict | list | set | tuple) and len(value) > _MAX_ITEMS
        # Frames and loggers fill their caches when they are merely read.
        if not (is_table or is_large or isinstance(value, logging.Logger)):
            super()._visit(value)
        self.problem = None

    def _named(self, owner: type, names: Iterable[str]) -> list[str]:
        if str(owner.__module__).startswith("netwrap"):
            return super()._named(owner, names)
        return [name for name in names if name in self._names or not name.startswith("__")]
