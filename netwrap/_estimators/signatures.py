"""What the estimators' signatures share: the parameters' types, and their descriptions."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol, TypeAlias, TypeVar

import numpy as np
from torch.optim import Optimizer

from netwrap._training.callback import Callback
from netwrap._utils.params import named_parameters
from netwrap._utils.types import UserData


class Splitter(Protocol):
    """One of scikit-learn's splitters, such as `TimeSeriesSplit`."""

    def split(
        self, X: UserData, y: UserData, groups: UserData
    ) -> Iterable[tuple[np.ndarray, np.ndarray]]: ...


# A class, a function or an instance of any type; for a criterion, also a dict or "module".
ComponentSpec: TypeAlias = object
OptimizerSpec: TypeAlias = Callable[..., Optimizer]
Callbacks: TypeAlias = Sequence[Callback | tuple[str, Callback]] | None
RandomState: TypeAlias = int | np.random.RandomState | None
Scorer: TypeAlias = str | Callable[..., float]
Scoring: TypeAlias = Scorer | Sequence[str] | Mapping[str, Scorer] | None

_T = TypeVar("_T", bound=type)


def documented(cls: _T) -> _T:
    """Complete the parameters and attributes in a docstring from those of the base classes."""
    if cls.__doc__ is None:  # python -OO
        return cls
    bases = [base for base in reversed(cls.__mro__) if _is_estimator(base)]
    summary, own_sections = _parse(cls)
    parameters = _entries(bases, "Parameters")
    attributes = _entries(bases, "Attributes")
    names = (*named_parameters(cls), "**kwargs")
    sections = {
        "Parameters": "\n".join(parameters[name] for name in names),
        "Attributes": "\n".join(attributes.values()),
    }
    for title, text in own_sections.items():
        sections.setdefault(title, text)
    texts = [f"{title}\n{'-' * len(title)}\n{text}" for title, text in sections.items()]
    cls.__doc__ = "\n\n".join([summary, *texts])
    return cls


def _is_estimator(cls: type) -> bool:
    return hasattr(cls, "_extra_params")


def _parse(cls: type) -> tuple[str, dict[str, str]]:
    """Return the summary of a class's own docstring, and its sections by title."""
    docstring = inspect.cleandoc(vars(cls).get("__doc__") or "")
    summary, *rest = re.split(r"\n\n(\w+)\n-+\n", docstring)
    return summary, dict(zip(rest[::2], rest[1::2], strict=True))


def _entries(classes: list[type], title: str) -> dict[str, str]:
    """Collect one section's entries by name; a later class has the last word."""
    entries = {}
    for cls in classes:
        _, sections = _parse(cls)
        if title in sections:
            for entry in re.split(r"\n(?=\S)", sections[title]):  # each starts unindented
                entries[entry.split()[0]] = entry
    return entries
