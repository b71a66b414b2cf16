"""The record of a fit: one plain dict per epoch."""

import math
from collections.abc import Mapping
from typing import Any

from netwrap._exceptions import did_you_mean


class History(list[dict[str, Any]]):
    """A list with one JSON-safe dict per epoch.

    ``history[-1]`` is the last epoch, ``history[:, "train_loss"]`` a column and
    ``history[-1, "train_loss"]`` one value. A value that an epoch lacks reads as ``None``.

    Examples
    --------
    >>> history = History([{"epoch": 1, "train_loss": 0.9}, {"epoch": 2, "train_loss": 0.5}])
    >>> history.record("note", "last")
    >>> history[:, "note"]
    [None, 'last']
    """

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, tuple):
            found = super().__getitem__(key)
            return History(found) if isinstance(key, slice) else found
        epochs, name = key
        if self and not any(name in row for row in reversed(self)):
            names = self._names()
            raise KeyError(
                f"No {name!r} in the history: it has {names}.{did_you_mean(name, names)}"
            )
        rows: Any = super().__getitem__(epochs)
        return [row.get(name) for row in rows] if isinstance(epochs, slice) else rows.get(name)

    def record(self, name: str, value: Any) -> None:
        """Store a value in the row of the current epoch.

        Parameters
        ----------
        name : str
        value : number, str, tensor, array, or a list or dict of these
            Stored as plain Python values; NaN and infinity become ``None``.
        """
        if not self:
            raise ValueError(f"Cannot record {name!r}: no epoch has begun.")
        self[-1][name] = _plain(value)

    def _names(self) -> list[str]:
        return list(dict.fromkeys(name for row in self for name in row))


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    raise TypeError(f"The history holds JSON-safe values only, got a {type(value).__name__}.")
