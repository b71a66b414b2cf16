"""The callbacks that an estimator adds by itself."""

from typing import Any

from netwrap._training.callback import Callback


class CallbackSupport:
    """scikit-learn's `set_callbacks`, where it has one."""


def own_callbacks(net: Any) -> list[Callback]:
    """Return the callbacks that `verbose` and `set_callbacks` ask for."""
    return []
