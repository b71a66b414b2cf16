"""Noting which Python code a step runs, and what it does that no graph could repeat."""

import contextlib
import datetime
import dis
import functools
import gc
import itertools
import logging
import random
import sys
import threading
from collections.abc import Iterator, Mapping
from types import ClassMethodDescriptorType, CodeType, FrameType, MethodDescriptorType
from typing import Any

import numpy as np
import torch

_LIBRARIES = sys.stdlib_module_names | {"netwrap", "numpy", "torch"}
# These read a tensor's values without an operation that a tape would see.
_READERS = {"tolist", "numpy", "item", "apply_", "_pack_padded_sequence", "ctc_loss"}
# Packages, and built-in functions, that keep no state which a guard would miss.
_STATELESS = {
    *("torch", "netwrap", "math", "_operator", "builtins", "abc", "collections", "contextlib"),
    *("copy", "dataclasses", "enum", "functools", "typing", "abs", "all", "any", "callable"),
    *("divmod", "getattr", "hasattr", "isinstance", "iter", "len", "max", "min", "next", "pow"),
    *("copyreg", "round", "sorted", "sum", "weakref", "_weakrefset"),
}
READS_VALUES = "the loss reads a tensor's values in Python or has shapes that depend on them"
# torch's dispatch modes set flags of the whole process, which threads would restore out of turn.
RECORDING = threading.RLock()
_READS_LOG_LEVEL = logging.Logger.getEffectiveLevel.__code__  # as `torch.autograd.grad` does
_MONITORS = ("DEBUGGER_ID", "COVERAGE_ID")  # the tools of `sys.monitoring` that follow each line
DRAWS = "the loss uses random numbers that are not from torch's global generator, or reseeds it"

Code = Mapping[CodeType, dict[str, Any]]  # functions that have run, each with its globals


def is_library(module_name: object) -> bool:
    """Tell whether a module's globals and classes can be taken as constant."""
    return str(module_name).partition(".")[0] in _LIBRARIES


def is_traced() -> bool:
    """Tell whether a debugger or a coverage tool expects the step's Python code to run."""
    monitoring = getattr(sys, "monitoring", None)  # from Python 3.12 on
    if monitoring and any(monitoring.get_tool(getattr(monitoring, name)) for name in _MONITORS):
        return True
    return sys.gettrace() is not None


class Observer:
    """Collects the functions that run, each with its globals."""

    def __init__(self) -> None:
        self.code: dict[CodeType, dict[str, Any]] = {}
        self.problem: str | None = None
        self._called: set[str] = set()  # by the user's code: builtins, and others' packages

    def reject(self, problem: str) -> None:
        """Keep the first reason why the step cannot be replayed."""
        self.problem = self.problem or problem

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Observe this thread, and keep the backward pass on it."""
        previous: Any = sys.getprofile()
        numpy_state = _numpy_state()
        collects = gc.isenabled()
        gc.disable()  # finalizers would pass for the step's own code
        sys.setprofile(self.notice)
        try:
            with torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            if hasattr(previous, "enable"):  # cProfile is no profile function
                previous.enable()
            else:
                sys.setprofile(previous)
            if collects:
                gc.enable()
        if _numpy_state() != numpy_state:
            self.reject(DRAWS)

    def notice(self, frame: FrameType, event: str, function: Any) -> None:
        """Take one event of `sys.setprofile`."""
        if event == "call":
            if frame.f_code is not _READS_LOG_LEVEL:
                self.code[frame.f_code] = frame.f_globals
        elif event == "c_call":
            owner = function.__self__
            name = function.__name__
            if issubclass(type(owner), random.Random | torch.Generator):
                self.reject(DRAWS)
            elif name in _READERS and (owner is None or isinstance(owner, torch.Tensor)):
                self.reject(f"{READS_VALUES} ({name})")
            elif is_library(frame.f_globals.get("__name__")):
                return
            elif _is_clock(function) or name in ("print", "write", "open"):
                self.reject(f"the loss calls {name}()")
            else:
                home = str(function.__module__ or _defining_class(owner, name).__module__)
                is_builtin = function.__module__ == "builtins"
                self._called.add(name if is_builtin else home.partition(".")[0])

    def may_catch(self) -> bool:
        """Tell whether the user's observed code could catch an error that is raised now."""
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            is_users = frame.f_code in self.code and not is_library(frame.f_globals.get("__name__"))
            if is_users and _has_handler(frame.f_code):
                return True
            frame = frame.f_back
        return False

    def problem_in_libraries(self) -> str | None:
        """Return `problem`; or else say what ran, of libraries and of C, that may keep state."""
        if self.problem:
            return self.problem
        modules = {str(namespace.get("__name__")) for namespace in self.code.values()}
        if any(name.startswith("torch._dynamo") for name in modules):
            return "the loss runs code that torch.compile has compiled"
        used = self._called | {name.partition(".")[0] for name in filter(is_library, modules)}
        if unknown := used - _STATELESS:
            return f"the loss uses {min(unknown)}, which may keep state"
        return None


def _defining_class(owner: object, name: str) -> type:
    """Find the class that has a method in C, as `apply` of the user's autograd function is."""
    kind = owner if isinstance(owner, type) else type(owner)
    for base in kind.__mro__:
        if isinstance(vars(base).get(name), MethodDescriptorType | ClassMethodDescriptorType):
            return base
    return kind


def _is_clock(function: Any) -> bool:
    owner = function.__self__
    is_date = isinstance(owner, type) and issubclass(owner, datetime.date)
    return is_date or function.__module__ == "time"


@functools.lru_cache(1024)
def _has_handler(code: CodeType) -> bool:
    """Tell whether a function has `except` or `suppress`. `finally` and `with` raise again."""
    steps = [each.opname for each in dis.get_instructions(code)]
    has_bare_except = ("PUSH_EXC_INFO", "POP_TOP") in itertools.pairwise(steps)
    has_except = "CHECK_EXC_MATCH" in steps or "CHECK_EG_MATCH" in steps
    return has_except or has_bare_except or "suppress" in code.co_names


def _numpy_state() -> bytes:
    state: Any = np.random.get_state(legacy=False)
    parts = [*state.pop("state").values(), *state.values()]
    return b"".join(x.tobytes() if isinstance(x, np.ndarray) else repr(x).encode() for x in parts)
