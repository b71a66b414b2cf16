"""Errors and warnings."""

import contextlib
import difflib
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from importlib import import_module
from typing import Any, cast

_LIBRARIES = ("netwrap", "torch", "sklearn", "imblearn", "joblib", "contextlib", "functools")


class NonFiniteLossError(ArithmeticError):
    """The training loss became NaN or infinite, so the model is of no use."""


class NetwrapWarning(UserWarning):
    """Something beside the model went otherwise than asked, as when a tracker fails.

    The result is still right. What would give a wrong one is an error.
    """


def did_you_mean(name: str, choices: Iterable[str], prefix: str = "") -> str:
    """Return a sentence that offers the choice nearest to `name`, if one is near."""
    nearest = difflib.get_close_matches(name, list(choices), n=1)
    return f" Did you mean {prefix + nearest[0]!r}?" if nearest else ""


def import_extra(module: str, extra: str) -> Any:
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
    frame, level = sys._getframe(1), 2
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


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
    added = (action, pattern, category, None, 0)
    filters = cast(list[object], warnings.filters)
    filters.insert(0, added)
    try:
        yield
    finally:
        pattern.thread = None  # other code may have copied the list in the meantime
        with contextlib.suppress(ValueError):  # the code inside may have reset the filters
            filters.remove(added)


def is_spent_filter(entry: Any) -> bool:
    """Tell whether an entry of `warnings.filters` is from an `ignoring_warnings` that has ended."""
    pattern = entry[1]
    return isinstance(pattern, _InThisThread) and pattern.thread is None


class _InThisThread:
    """Takes the place of a filter's pattern for the message."""

    def __init__(self, start: str) -> None:
        self.start = start
        self.thread: int | None = threading.get_ident()

    def match(self, message: str) -> bool:
        return threading.get_ident() == self.thread and message.startswith(self.start)
