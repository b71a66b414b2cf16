"""Checks of parameters that several callbacks make."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np

from netwrap._training.callback import Callback
from netwrap._training.context import Context


def check_count(owner: str, name: str, value: Any, *, none_ok: bool = False) -> None:
    """Refuse a callback's parameter that is not a positive integer."""
    if value is None and none_ok:
        return
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        wanted = "a positive integer" + " or None" * none_ok
        raise ValueError(f"{owner}'s {name} must be {wanted}, got {value!r}.")


def check_range(owner: str, name: str, value: Any, below: float = math.inf) -> None:
    """Refuse a callback's parameter that is not a number in [0, `below`)."""
    if not isinstance(value, Real) or not 0 <= float(value) < below:
        wanted = "a number of 0 or more" + (f", below {below}" if below < math.inf else "")
        raise ValueError(f"{owner}'s {name} must be {wanted}, got {value!r}.")


def single_labels(ctx: Context, callback: Callback) -> np.ndarray:
    """Return the fit's classes, if it has one per row."""
    if ctx.classes is None:
        name = type(callback).__name__
        raise ValueError(f"{name} needs a NeuralNetClassifier with one label per row.")
    return ctx.classes
