"""Parameters with prefixes, for estimators and callbacks alike."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, Protocol, Self

import numpy as np
import torch

from netwrap._utils.errors import did_you_mean
from netwrap._utils.origins import is_from_netwrap
from netwrap._utils.types import Params

_CACHED_CLASSES = 256  # a notebook defines its classes anew in each run of a cell


class HasParams(Protocol):
    """An object whose `__init__` takes named parameters, and any others as `**kwargs`."""

    # The others are kept apart from the attributes: `module__lambda_` would pass for a fitted one.
    _extra_params: Params

    def get_params(self, deep: bool = True) -> dict[str, Any]: ...
    def set_params(self, **params: object) -> Self: ...


def store_arguments(owner: HasParams, arguments: Params) -> None:
    """Store the `locals()` of an `__init__` that ends in `**kwargs`."""
    for name, value in arguments.items():
        if name not in ("self", "kwargs", "__class__"):
            setattr(owner, name, value)
    owner._extra_params = dict(arguments["kwargs"])


def collect_params(owner: HasParams) -> dict[str, Any]:
    """Return the named parameters, and the prefixed ones that are set."""
    params = {name: getattr(owner, name) for name in named_parameters(type(owner))}
    params.update(owner._extra_params)
    for name, value in vars(owner).items():
        if "__" in name and not name.startswith("_"):  # as after `net.module__hidden = ...`
            params[name] = value
    return params


def assign_params(owner: HasParams, params: Params) -> None:
    """Store parameters without checking them."""
    named = named_parameters(type(owner))
    for name, value in params.items():
        if name in named:
            setattr(owner, name, value)
            continue
        if "__" in name:
            vars(owner).pop(name, None)  # an assigned attribute would hide the new value
        # A new dict, as shallow copies of the owner share the old one.
        owner._extra_params = {**owner._extra_params, name: value}


def named_parameters(cls: type) -> tuple[str, ...]:
    """List what `cls.__init__` takes by name, following `**kwargs` up the class hierarchy."""
    return _named_parameters(cls)


@functools.lru_cache(maxsize=_CACHED_CLASSES)
def _named_parameters(cls: type) -> tuple[str, ...]:
    names: list[str] = []
    for base in cls.__mro__[:-1]:
        if "__init__" not in vars(base):
            continue
        declared, takes_more = keywords(vars(base)["__init__"])
        names += declared[1:]  # without `self`
        if not takes_more:
            break
    return tuple(dict.fromkeys(names))


def stock_defaults(cls: type) -> Mapping[str, object]:
    """Return the parameters of the netwrap class that `cls` is or derives from, with defaults."""
    return _stock_defaults(cls)


@functools.lru_cache(maxsize=_CACHED_CLASSES)
def _stock_defaults(cls: type) -> Mapping[str, object]:
    stock = next(filter(is_from_netwrap, cls.__mro__))
    parameters = signature(stock).parameters.values()
    return MappingProxyType({p.name: p.default for p in parameters if p.default is not p.empty})


def signature(function: Callable[..., object]) -> inspect.Signature:
    """Return the signature, also if an annotation names what only a type checker imports."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def keywords(function: Callable[..., object]) -> tuple[list[str], bool]:
    """Return the names that `function` takes, and whether it takes `**kwargs`."""
    try:
        parameters = signature(function).parameters.values()
    except ValueError:  # built-in functions have no signature
        return [], True
    names = [p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    return names, any(p.kind is p.VAR_KEYWORD for p in parameters)


def with_prefix(params: Params, prefix: str) -> dict[str, Any]:
    """Select the parameters named `prefix__name`, by `name`."""
    start = prefix + "__"
    return {key[len(start) :]: value for key, value in params.items() if key.startswith(start)}


def check_keywords(prefix: str, target: Callable[..., object], settings: Params) -> None:
    """Refuse a `prefix__name` that `target` does not take."""
    if not settings:
        return
    names, takes_more = keywords(target)
    if takes_more:
        return
    for key in settings:
        if key not in names:
            raise ValueError(
                f"Unknown parameter {prefix}__{key}: {getattr(target, '__name__', prefix)} takes "
                f"{', '.join(names) or 'no arguments'}."
                + did_you_mean(key, names, prefix=f"{prefix}__")
            )


def same_value(a: object, b: object) -> bool:
    """Tell whether two values of a parameter are equal, also if they are arrays."""
    if a is b:
        return True
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return np.array_equal(a, b)
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return a.shape == b.shape and bool((a == b).all())
    if isinstance(a, np.ndarray | torch.Tensor) or isinstance(b, np.ndarray | torch.Tensor):
        return False
    return bool(a == b)
