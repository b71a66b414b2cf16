"""The record of a fit: one plain dict per epoch."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from netwrap._history import rendering
from netwrap._history.direction import infer_mode
from netwrap._utils.errors import did_you_mean, import_extra


class History(list[dict[str, Any]]):
    """A list with one JSON-safe dict per epoch.

    ``history[-1]`` is the last epoch, ``history[:, "train_loss"]`` a column and
    ``history[-1, "train_loss"]`` one value. A value that an epoch lacks reads as ``None``.
    A notebook shows the history as a table, with the best value of each column in bold.

    Examples
    --------
    >>> history = History([{"epoch": 1, "train_loss": 0.9}, {"epoch": 2, "train_loss": 0.5}])
    >>> history.record("note", "last")
    >>> history[:, "note"]
    [None, 'last']
    """

    _score_names: Collection[str] = ()  # the entries that come from scorers; a fit sets them

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, tuple):
            found = super().__getitem__(key)
            if isinstance(key, slice):
                found = History(found)
                found._score_names = self._score_names
            return found
        epochs, name = key
        if self and not any(name in row for row in reversed(self)):
            raise self._missing(name)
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
        if not isinstance(name, str):
            raise TypeError(f"A name in the history must be a string, got {name!r}.")
        self[-1][name] = _plain(value)

    def to_frame(self, name: str | None = None) -> Any:
        """Return the history as a pandas frame. Needs the ``pandas`` extra.

        Parameters
        ----------
        name : str, optional
            An entry that holds a list of rows in each epoch, such as ``"batches"`` or
            ``"validations"``. The frame then has those rows, each with its ``epoch``.

        Returns
        -------
        pandas.DataFrame
            By default one row per epoch and one column per entry.

        Examples
        --------
        >>> History([{"epoch": 1, "train_loss": 0.9}, {"epoch": 2, "train_loss": 0.5}]).to_frame()
           epoch  train_loss
        0      1         0.9
        1      2         0.5
        """
        pandas = import_extra("pandas", "pandas")
        if name is None:
            return pandas.DataFrame(list(self))
        rows = []
        for epoch, entry in zip(self[:, "epoch"], self[:, name], strict=True):
            parts = [] if entry is None else entry
            if not isinstance(parts, list) or not all(isinstance(part, dict) for part in parts):
                raise ValueError(f"{name!r} holds no rows. Use to_frame()[{name!r}] for a column.")
            rows += [{"epoch": epoch, **part} for part in parts]
        return pandas.DataFrame(rows)

    def plot(self, *names: str, ax: Any = None) -> Any:
        """Draw learning curves. Needs the ``plot`` extra.

        Parameters
        ----------
        *names : str
            The entries to draw; by default ``"loss"``. A name such as ``"loss"`` stands for
            whichever of ``"train_loss"`` and ``"valid_loss"`` the history has.
        ax : matplotlib.axes.Axes, optional
            Where to draw. By default in a new figure.

        Returns
        -------
        matplotlib.axes.Axes
        """
        if not self:
            raise ValueError("The history is empty: there is nothing to plot before a fit.")
        known, chosen = self._names(), []
        for name in names or ["loss"]:
            if not isinstance(name, str):
                raise TypeError(f"Pass each name on its own, as in plot('a', 'b'); got {name!r}.")
            meant = [name] if name in known else [f"train_{name}", f"valid_{name}"]
            if not set(meant) & set(known):
                raise self._missing(name)
            chosen += [each for each in meant if each in known]
        return rendering.draw_curves(self, chosen, ax)

    def _repr_html_(self) -> str | None:
        return rendering.html_table(self, self._mode_of) if self else None

    def _mode_of(self, name: str) -> str | None:
        return infer_mode(name, self._score_names)

    def _missing(self, name: Any) -> KeyError:
        names = self._names()
        hint = did_you_mean(str(name), names)
        return KeyError(f"No {name!r} in the history: it has {names}.{hint}")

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
