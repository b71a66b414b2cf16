"""One description of each parameter, for all estimators that take it."""

import inspect
import re
from typing import TypeVar

from netwrap._utils.params import named_parameters

_T = TypeVar("_T", bound=type)


def documented(cls: _T) -> _T:
    """Complete the parameters and attributes in a docstring from those of the base classes."""
    if cls.__doc__ is None:  # python -OO
        return cls
    bases = [base for base in reversed(cls.__mro__) if hasattr(base, "components")]
    summary, *_ = parts = _split(cls)
    sections = dict(zip(parts[1::2], parts[2::2], strict=True))
    parameters, attributes = (_entries(bases, title) for title in ("Parameters", "Attributes"))
    listed = [parameters[name] for name in (*named_parameters(cls), "**kwargs")]
    merged = {"Parameters": "\n".join(listed), "Attributes": "\n".join(attributes.values())}
    merged |= {title: text for title, text in sections.items() if title not in merged}
    texts = (f"{title}\n{'-' * len(title)}\n{text}" for title, text in merged.items())
    cls.__doc__ = "\n\n".join([summary, *texts])
    return cls


def _split(cls: type) -> list[str]:
    """Return the summary, then each section's title and text."""
    return re.split(r"\n\n(\w+)\n-+\n", inspect.cleandoc(vars(cls).get("__doc__") or ""))


def _entries(classes: list[type], title: str) -> dict[str, str]:
    """Collect one section's entries by name; a later class has the last word."""
    texts = [parts[parts.index(title) + 1] for parts in map(_split, classes) if title in parts]
    return {entry.split()[0]: entry for text in texts for entry in re.split(r"\n(?=\S)", text)}
