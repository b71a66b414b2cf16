"""The errors that are netwrap's own."""

import difflib
from collections.abc import Iterable
from importlib import import_module
from typing import Any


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
