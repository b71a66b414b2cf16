"""Errors and warnings, and filters for warnings that are safe among threads."""

import contextlib
import difflib
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from importlib import import_module
from types import ModuleType
from typing import cast

import numpy as np

# A warning points at the first caller outside these.
_LIBRARIES = ("netwrap", "torch", "sklearn", "imblearn", "joblib", "contextlib", "functools")


class NonFiniteLossError(ArithmeticError):
    """The training loss became NaN or infinite, so the model is of no use.

    Attributes
    ----------
    step : int or None
        The optimizer step, counted from 1, whose loss or gradient was the first not to be finite.
    layer : str or None
        The name of the first layer whose output or gradient was not. Both are known for a single
        fit on the CPU; the layer, unless the step was compiled or the fault is in the loss.
    """

    def __init__(self, *args: object, step: int | None = None, layer: str | None = None) -> None:
        super().__init__(*args)
        self.step = step
        self.layer = layer


class NetwrapWarning(UserWarning):
    """Something beside the model went otherwise than asked, as when a tracker fails.

    The result is still right. What would give a wrong one is an error.
    """


def did_you_mean(name: str, choices: Iterable[str], prefix: str = "") -> str:
    """Return a sentence that offers the choice nearest to `name`, if one is near."""
    nearest = difflib.get_close_matches(name, list(choices), n=1)
    if not nearest:
        return ""
    return f" Did you mean {prefix + nearest[0]!r}?"


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional library, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This feature needs the {extra!r} extra ({error}). In netwrap's source folder, "
            f'run: pip install ".[{extra}]"'
        ) from error


def warn(message: str, category: type[Warning] = NetwrapWarning) -> None:
    """Warn at the user's line: the nearest caller outside netwrap and the libraries around it."""
    frame = sys._getframe(1)
    level = 2  # the stacklevel of that frame
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
        level += 1
    warnings.warn(message, category, stacklevel=level)


# Filters


def ignoring_warnings(category: type[Warning] = Warning) -> contextlib.AbstractContextManager[None]:
    """Drop this thread's warnings of a `category`, and leave those of other threads alone."""
    return filtering_warnings("ignore", category)


@contextlib.contextmanager
def filtering_warnings(action: str, category: type[Warning], start: str = "") -> Iterator[None]:
    """Apply a filter's `action` to this thread's warnings whose text begins with `start`.

    `warnings.catch_warnings` puts back the whole list of filters that it found, so two threads
    that overlap in it leave each other's filters behind. This adds one filter and removes it.
    """
    pattern = _InThisThread(start)
    added = (action, pattern, category, None, 0)  # for any module and any line
    filters = cast(list[object], warnings.filters)
    filters.insert(0, added)
    try:
        yield
    finally:
        pattern.thread = None  # other code may have copied the list in the meantime
        with contextlib.suppress(ValueError):  # the code inside may have reset the filters
            filters.remove(added)


class _InThisThread:
    """Takes the place of a filter's pattern for the message."""

    def __init__(self, start: str) -> None:
        self.start = start
        self.thread: int | None = threading.get_ident()

    def match(self, message: str) -> bool:
        return threading.get_ident() == self.thread and message.startswith(self.start)


# scikit-learn sets these while it checks an array.
_SKLEARN_FILTERS = [
    ("error", None, category, None, 0)
    for category in (np.exceptions.ComplexWarning, np.exceptions.VisibleDeprecationWarning)
]

_blocks_lock = threading.Lock()
_open_blocks: list[list[object]] = []  # each holds the filters from before the first one opened


@contextlib.contextmanager
def no_filters_left_behind() -> Iterator[None]:
    """Remove the filters that overlapping threads leave behind, once the last such block ends.

    scikit-learn checks each array under `warnings.catch_warnings`, which puts back the list of
    filters that it found. If two threads overlap in it, the filter of the first stays for good.
    Filters that the user adds meanwhile are kept.
    """
    with _blocks_lock:
        before: list[object] = _open_blocks[0] if _open_blocks else [*warnings.filters]
        _open_blocks.append(before)
    try:
        yield
    finally:
        with _blocks_lock:
            _open_blocks.pop()
            if not _open_blocks:
                filters = cast(list[tuple[object, ...]], warnings.filters)
                for entry in list(filters):
                    if entry not in before and _is_left_behind(entry):
                        filters.remove(entry)


def _is_left_behind(entry: tuple[object, ...]) -> bool:
    """Tell whether a filter is scikit-learn's, or from a `filtering_warnings` that has ended."""
    if entry in _SKLEARN_FILTERS:
        return True
    pattern = entry[1]
    return isinstance(pattern, _InThisThread) and pattern.thread is None
