"""Parameters with prefixes, for estimators and callbacks alike."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, Self

from netwrap._utils.errors import did_you_mean
from netwrap._utils.exports import is_own

# The estimators' parameters that came after the first release, with their defaults. Older pickles
# and the names of checkpoint folders lack them, and a user's subclass may have one of its own.
LATER: dict[str, Any] = {
    **dict.fromkeys(("categorical_features", "quantiles", "ignore_label", "loss_weights")),
    "class_axis": "auto",
}


class Parameters:
    """`get_params` and `set_params` for a class whose `__init__` also takes any other name."""

    # Kept apart from the attributes: `module__lambda_` would pass for a fitted one.
    _extra_params: Mapping[str, Any] = {}
    _stored_later: Sequence[str] = ()  # those of `LATER` that `__init__` got a value for

    def _store(self, arguments: dict[str, Any]) -> None:
        """Store the `locals()` of an `__init__` that ends in `**kwargs`."""
        for name, value in arguments.items():
            if name in LATER and value is LATER[name] and hasattr(self, name):
                continue  # the class has that default, unless a subclass has set its own value
            if name not in ("self", "kwargs", "__class__"):
                setattr(self, name, value)
        self._extra_params = dict(arguments["kwargs"])
        if given := [k for k in LATER if arguments.get(k, LATER[k]) is not LATER[k]]:
            self._stored_later = given

    def _later(self, params: Mapping[str, Any], name: str) -> Any:
        """Read one of the `LATER` parameters, unless a subclass keeps that name for itself."""
        value, cls = params.get(name, LATER[name]), type(self)
        users = [base for base in cls.__mro__[:-1] if not is_own(base)]
        if value is LATER[name] or any(name in vars(base) for base in users):
            return LATER[name]
        is_declared = any(name in keywords(base.__init__)[0] for base in users)  # type: ignore
        if is_declared:  # see whether it hands the value on
            return value if name in cls(**params)._stored_later else LATER[name]
        return value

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
        named = {name: getattr(self, name) for name in named_parameters(type(self))}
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
        named = named_parameters(type(self))
        for name, value in params.items():
            if name in named:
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


def keywords(function: Any) -> tuple[list[str], bool]:
    """Return the names that `function` takes, and whether it takes `**kwargs`."""
    try:
        parameters = inspect.signature(function).parameters.values()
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
