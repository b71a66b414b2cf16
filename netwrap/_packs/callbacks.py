"""Watches users' callbacks, for what would go wrong where the epochs of many fits alternate.

A callback may keep state of its own, stop its fit, and change weights or optimizer options in
place. Anything else is an *effect*: on what all fits share, or on what a pack has recorded.
"""

import contextlib
import functools
import inspect
import operator
import random
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, Literal

from netwrap._capture.guard import Guard
from netwrap._capture.observer import Observer, is_library
from netwrap._model.seeds import torch_state
from netwrap._packs.eligibility import is_users_callback, kind_of
from netwrap._packs.fits import Unpackable
from netwrap._packs.member import Member
from netwrap._packs.safeguards import ModuleGuard, SharedStateGuard, global_random_state
from netwrap._training.context import Context
from netwrap._utils.origins import is_installed

# Other packages may keep state, as a tracker keeps its run.
_STATELESS_PACKAGES = {"sklearn", "scipy", "pandas", "narwhals", "joblib", "threadpoolctl"}
# What leads out of the process: functions in C by name and by module, and modules in Python.
_OUTPUT_FUNCTIONS = {"print", "input", "open", "write", "writelines", "tofile"}
_OUTPUT_MODULES = {"_socket", "_ssl", "_sqlite3", "sqlite3", "_posixsubprocess"}
_OUTPUT_CODE = ("torch.serialization", "shutil", "subprocess", "threading.Thread")
_DRAWS = "draws from a global random generator"
_PYTHONS_GENERATOR = vars(random)["random"].__self__
# A pack has its own copy of the rows.
_REACH_THE_ROWS = (vars(Context)["arguments"].fget.__code__, Context.set_extra_rows.__code__)


class CallbackWatch(Observer):
    """Notes the first effect of the users' callbacks of some members.

    With `mode="refuse"`, as in a pack, an effect also raises `Unpackable`.
    """

    def __init__(self, mode: Literal["ignore", "note", "refuse"]) -> None:
        super().__init__()
        self.effect = ""
        self._mode = mode
        self._guards: dict[CodeType, Guard] = {}  # each from before its function first ran
        self._running: FrameType | None = None  # the outermost frame of the user's
        self._callbacks: list[object] = []

    def attach(self, member: Member) -> None:
        """Watch the hooks that run at each of a member's epochs."""
        hooks = member.trainer.hooks
        for bound in (hooks.epoch_begin, hooks.valid_end, hooks.epoch_end):
            for index, hook in enumerate(bound):
                if is_users_callback(getattr(hook.func, "__self__", hook.func)):
                    may_stop = bound is not hooks.epoch_begin
                    bound[index] = functools.partial(self._call_hook, member, hook, may_stop)

    def _call_hook(
        self, member: Member, hook: Callable[..., object], may_stop: bool, *args: object
    ) -> None:
        with self.watching(member):
            hook(*args)
        if member.model.progress.stopped and not may_stop:  # a plain fit would take one step
            self._note("stops its fit as an epoch begins")

    def raise_effect(self) -> None:
        """Raise `Unpackable` if there has been an effect that is to be refused."""
        if self.effect and self._mode == "refuse":
            raise Unpackable(self.effect)

    @contextlib.contextmanager
    def watching(self, member: Member, *, trains_on: bool = True) -> Iterator[None]:
        """Watch the user's code in the block. Unless it `trains_on`, the model may change."""
        if self._mode == "ignore" or self.effect or not member.has_users_callbacks:
            yield
            return
        self._callbacks = list(filter(is_users_callback, member.trainer.hooks.callbacks))
        self._running = None
        random_state = _random_state(member)
        module_guard = ModuleGuard(member.module)
        optimizer_parts = _parts_of_optimizer(member)
        with self.active():
            yield

        if _random_state(member) != random_state:
            self._note(_DRAWS)
        for guard in self._guards.values():
            if change := guard.change():
                self._note(f"changes what other fits can read ({change})")
        if not trains_on:
            return
        if module_guard.has_changed() or not _has_its_kind(member):
            self._note("changes the module or the criterion, other than its weights in place")
        if not _are_identical(_parts_of_optimizer(member), optimizer_parts):
            self._note("replaces gradients or a part of the optimizer")

    def notice(self, frame: FrameType, event: str, function: Any) -> None:
        """Take one event of `sys.setprofile`."""
        try:
            if event == "call":
                self._enter(frame)
            elif event == "return" and frame is self._running:
                self._running = None
            elif event == "c_call" and self._running is not None:
                self._enter_builtin(function)
        except Exception:  # it would be raised in the user's code
            self._note("does something that cannot be watched")
        if self.effect:
            sys.setprofile(None)

    def _enter(self, frame: FrameType) -> None:
        code = frame.f_code
        module_name = str(frame.f_globals.get("__name__"))
        if is_library(module_name):
            if self._running is None:
                return
            if code in _REACH_THE_ROWS:
                self._note(f"uses ctx.{code.co_name}")
            elif f"{module_name}.{code.co_qualname}".startswith(_OUTPUT_CODE):
                self._note(f"uses {module_name}")
            return

        package = module_name.partition(".")[0]
        if package in _STATELESS_PACKAGES:
            return
        if self._running is None:
            self._running = frame
        own_packages = {type(each).__module__.partition(".")[0] for each in self._callbacks}
        if is_installed(module_name) and package not in own_packages:
            self._note(f"uses {package}, which may keep state")
        elif code not in self._guards:
            self._guards[code] = SharedStateGuard(self._shared_by_copies(frame), frame)

    def _shared_by_copies(self, frame: FrameType) -> list[object]:
        """List what the callbacks' copies have in common, and what a function has captured."""
        shared: list[object] = []
        for callback in self._callbacks:
            shared.append(type(callback))
            shared += [value for value in vars(callback).values() if _is_function(value)]
        is_made_in_hook = any(frame.f_code in outer.co_consts for outer in self._guards)
        if not is_made_in_hook:
            shared += [frame.f_locals.get(name) for name in frame.f_code.co_freevars]
        return shared

    def _enter_builtin(self, function: Any) -> None:
        home = function.__module__ or type(function.__self__).__module__
        if function.__name__ in _OUTPUT_FUNCTIONS or home in _OUTPUT_MODULES:
            self._note(f"calls {function.__name__}()")
        elif function.__self__ is _PYTHONS_GENERATOR:  # other threads change its state too
            self._note(_DRAWS)

    def _note(self, effect: str) -> None:
        self.effect = self.effect or f"a callback {effect}"


def _random_state(member: Member) -> tuple[bytes, bytes]:
    on_device = torch_state(member.model.runtime.device)
    return global_random_state(), on_device.numpy().tobytes()


def _is_function(value: object) -> bool:
    return inspect.isroutine(value) or isinstance(value, functools.partial)


def _has_its_kind(member: Member) -> bool:
    try:
        return kind_of(member.trainer) == member.kind
    except Unpackable:
        return False


def _parts_of_optimizer(member: Member) -> list[object]:
    """List the objects on which a pack steps."""
    optimizer = member.model.optimizers["optimizer"]
    parts: list[object] = [optimizer, member.model.components["module"]]
    for group in optimizer.param_groups:
        parts.append(group)
        for parameter in group["params"]:
            parts += [parameter, parameter.grad, *optimizer.state.get(parameter, {}).values()]
    return parts


def _are_identical(one: list[object], other: list[object]) -> bool:
    return len(one) == len(other) and all(map(operator.is_, one, other))
