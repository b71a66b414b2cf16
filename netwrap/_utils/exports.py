"""Public objects under their public names."""

import inspect
from collections.abc import Mapping
from typing import Any


def export(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """Make a package the `__module__` of its `__all__`, so that pickles name no private file."""
    public = {k: namespace[k] for k in namespace["__all__"] if callable(namespace.get(k))}
    for value in public.values():
        members = vars(value).values() if isinstance(value, type) else ()
        for each in (*filter(inspect.isfunction, members), value):
            each.__module__ = namespace["__name__"]
    return public


def is_own(value: Any) -> bool:
    """Tell whether netwrap defines a class or function."""
    return str(value.__module__).partition(".")[0] == "netwrap"
