"""The rules that the stock callbacks apply to their parameters.

Each check raises a `ValueError`. `owner` is the callback's name, and `name` the parameter's.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral, Real

from netwrap._training.context import Context


def check_count(owner: str, name: str, value: object, *, none_ok: bool = False) -> None:
    """Require a positive integer."""
    if value is None and none_ok:
        return
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        wanted = "a positive integer or None" if none_ok else "a positive integer"
        raise _invalid(owner, name, wanted, value)


def check_positive(owner: str, name: str, value: object, *, advice: str) -> None:
    """Require a finite number above 0."""
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise _invalid(owner, name, "a positive number", value, advice)


def check_non_negative(owner: str, name: str, value: object, *, below: float = math.inf) -> None:
    """Require a number in [0, `below`)."""
    if not isinstance(value, Real) or not 0 <= float(value) < below:
        wanted = "a number of 0 or more"
        if below < math.inf:
            wanted += f", below {below}"
        raise _invalid(owner, name, wanted, value)


def check_probability(owner: str, name: str, value: object) -> None:
    """Require a number in [0, 1]."""
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise _invalid(owner, name, "a number from 0 to 1", value)


def check_choice(owner: str, name: str, value: object, choices: Collection[str]) -> None:
    """Require one of the strings in `choices`, of which there are at least two."""
    if not isinstance(value, str) or value not in choices:
        *others, last = [repr(choice) for choice in choices]
        raise _invalid(owner, name, f"{', '.join(others)} or {last}", value)


def check_fields(
    owner: str, name: str, value: object, fields: Sequence[str | int], X: object
) -> None:
    """Require `fields`, read from `value`, to be keys of a dict `X` or positions in a tuple."""
    present: Sequence[object] = []
    if isinstance(X, Mapping):
        present = list(X)
    elif type(X) is list or type(X) is tuple:  # a subclass reaches the module as one argument
        present = list(range(len(X)))
    if fields and all(field in present for field in fields):
        return
    wanted = "a field" if name == "field" else "fields"
    available = str(present) if present else f"none: leave {name} unset"
    raise ValueError(f"{owner}'s {name}={value!r} must name {wanted} of X, which has {available}.")


def check_only_one(ctx: Context, kind: type, message: str) -> None:
    """Refuse a fit with several callbacks of one kind."""
    if sum(isinstance(callback, kind) for callback in ctx.callbacks.values()) > 1:
        raise ValueError(message)


def _invalid(owner: str, name: str, wanted: str, value: object, advice: str = "") -> ValueError:
    return ValueError(f"{owner}'s {name} must be {wanted}, got {value!r}. {advice}".rstrip())
