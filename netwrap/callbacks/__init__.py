"""Callbacks: pass instances in an estimator's ``callbacks``."""

from netwrap._training.callback import Callback
from netwrap._training.context import Context

__all__ = [
    "Callback",
    "Context",
]
