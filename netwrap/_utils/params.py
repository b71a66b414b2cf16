"""Parameters with prefixes, for estimators and callbacks alike."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from netwrap._utils.errors import did_you_mean
from netwrap._utils.exports import is_own

# The estimators' parameters that came after the first release, with their defaults. Older pickles
# and the names of checkpoint folders lack them, and a user's subclass may have one of its own.
LATER: dict[str, Any] = {
    **dict.fromkeys(("categorical_features", "quantiles", "ignore_label", "loss_weights")),
    "class_axis": "auto",
    "skip_checks": None,
}


class Parameters:
    """`get_params` and `set_params` for a class whose `__init__` also takes any other name."""

    # Kept apart from the attributes: `module__lambda_` would pass for a fitted one.
    _extra_params: Mapping[str, Any] = {}
    _later_given: tuple[str, ...] = ()  # those of `LATER` that came by `__init__` or `set_params`

    def _store(self, arguments: dict[str, Any]) -> None:
        """Store the `locals()` of an `__init__` that ends in `**kwargs`."""
        for name, value in arguments.items():
            if name in LATER and hasattr(type(self), name):
                if value is LATER[name]:
                    continue  # the class has that default
                self._later_given += (name,)
            if name not in ("self", "kwargs", "__class__"):
                setattr(self, name, value)
        self._extra_params = dict(arguments["kwargs"])

    def _is_users(self, name: str) -> bool:
        """Tell whether a subclass has an attribute of its own under one of the `LATER` names."""
        if name not in LATER or name in self._later_given or is_own(type(self)):
            return False
        bases = (base for base in type(self).__mro__ if not is_own(base))
        return name in vars(self) or any(name in vars(base) for base in bases)

    def _later_value(self, params: Mapping[str, Any], name: str) -> Any:
        """Read one of the `LATER` parameters, unless a subclass keeps that name for itself."""
        return LATER[name] if self._is_users(name) else params.get(name, LATER[name])

    def _parameter_names(self) -> Sequence[str]:
        """List the named parameters, but for a `LATER` one that a plain attribute hides."""
        names = named_parameters(type(self))
        if is_own(type(self)):
            return names
        declared = users_parameters(type(self))
        return [name for name in names if name in declared or not self._is_users(name)]

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Get the parameters, the prefixed ones included.

        Parameters
        ----------
        deep : bool, default=True
            Has no effect: prefixed parameters are listed once they are set.

        Returns
        -------
        dict
            Values by parameter name.
        """
        named = {name: getattr(self, name) for name in self._parameter_names()}
        assigned = {k: v for k, v in vars(self).items() if "__" in k and not k.startswith("_")}
        return {**named, **self._extra_params, **assigned}

    def set_params(self, **params: Any) -> Self:
        """Store parameters. They are checked and take effect in the next fit.

        Parameters
        ----------
        **params
            Values by parameter name, plain or prefixed.

        Returns
        -------
        self
        """
        named = self._parameter_names()
        for name, value in params.items():
            if name in named:
                if name in LATER and hasattr(type(self), name) and not self._is_users(name):
                    self._later_given = tuple({*self._later_given, name})
                setattr(self, name, value)
            else:
                if "__" in name:
                    vars(self).pop(name, None)
                self._extra_params = {**self._extra_params, name: value}
        return self


def named_parameters(cls: type) -> tuple[str, ...]:
    """List what `cls.__init__` takes by name, following `**kwargs` up the class hierarchy."""
    return _named_parameters(cls)


@functools.lru_cache(maxsize=256)
def _named_parameters(cls: type) -> tuple[str, ...]:
    names: dict[str, None] = {}
    for base in cls.__mro__[:-1]:
        if "__init__" in vars(base):
            own, takes_more = keywords(vars(base)["__init__"])
            names.update(dict.fromkeys(own[1:]))
            if not takes_more:
                break
    return tuple(names)


def users_parameters(cls: type) -> set[str]:
    """Name the parameters that the user's own subclasses declare."""
    inits = [vars(base).get("__init__") for base in cls.__mro__[:-1] if not is_own(base)]
    return {name for init in inits if init for name in keywords(init)[0]}


def signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature, also if an annotation names what only a type checker imports."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def keywords(function: Any) -> tuple[list[str], bool]:
    """Return the names that `function` takes, and whether it takes `**kwargs`."""
    try:
        parameters = signature(function).parameters.values()
    except ValueError:  # built-in functions have no signature
        return [], True
    names = [p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    return names, any(p.kind is p.VAR_KEYWORD for p in parameters)


def with_prefix(params: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Select the parameters named `prefix__name`, by `name`."""
    start = prefix + "__"
    return {key[len(start) :]: value for key, value in params.items() if key.startswith(start)}


def check_keywords(prefix: str, target: Any, settings: Mapping[str, Any]) -> None:
    """Refuse a `prefix__name` that `target` does not take."""
    if not settings:
        return
    names, takes_more = keywords(target)
    for key in settings:
        if key not in names and not takes_more:
            raise ValueError(
                f"Unknown parameter {prefix}__{key}: {getattr(target, '__name__', prefix)} takes "
                f"{', '.join(names) or 'no arguments'}."
                + did_you_mean(key, names, prefix=f"{prefix}__")
            )
