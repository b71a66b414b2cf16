"""Errors and warnings."""

import difflib
import sys
import warnings
from collections.abc import Iterable
from importlib import import_module
from typing import Any

_LIBRARIES = ("netwrap", "torch", "sklearn", "imblearn", "joblib", "contextlib", "functools")


class NonFiniteLossError(ArithmeticError):
    """The training loss became NaN or infinite, so the model is of no use."""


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


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the user's line: the nearest caller outside netwrap and the libraries around it."""
    frame, level = sys._getframe(1), 2
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
