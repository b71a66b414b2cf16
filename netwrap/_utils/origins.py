"""Where a class or function is from: netwrap's public names, a library, or the user's own code."""

import functools
import inspect
import site
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any


def export(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """Make a package the `__module__` of its `__all__`, so that pickles name no private file."""
    public = {k: namespace[k] for k in namespace["__all__"] if callable(namespace.get(k))}
    for value in public.values():
        members = vars(value) if isinstance(value, type) else {}
        # The manual leaves out a method behind scikit-learn's wrappers unless it moves too.
        inner = (inspect.unwrap(getattr(value, k, value)) for k in members if k[0] != "_")
        functions = filter(inspect.isfunction, (*members.values(), *inner))
        for each in (*filter(is_from_netwrap, functions), value):
            each.__module__ = namespace["__name__"]
    return public


def is_from_netwrap(value: Any) -> bool:
    """Tell whether netwrap defines a class or function."""
    return str(value.__module__).partition(".")[0] == "netwrap"


@functools.cache
def is_installed(module: str | None) -> bool:
    """Tell a library from the user's own code."""
    if module not in sys.modules or module in ("__main__", "__mp_main__"):
        return False
    if module.partition(".")[0] in ("netwrap", "torch", *sys.builtin_module_names):
        return True
    file = getattr(sys.modules[module], "__file__", None) or ""
    homes = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return any(PurePath(file).is_relative_to(home) for home in homes)
