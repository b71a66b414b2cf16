"""The record of a fit: one plain dict per epoch."""

import math
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from netwrap._history import rendering
from netwrap._utils.errors import did_you_mean, import_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame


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
        if isinstance(key, slice):
            part = History(super().__getitem__(key))
            part._score_names = self._score_names
            return part
        if not isinstance(key, tuple):
            return super().__getitem__(key)

        epochs, name = key
        # From the end, for speed: callbacks ask for the last epoch's entries.
        if self and not any(name in row for row in reversed(self)):
            raise self._unknown_name(name)
        if isinstance(epochs, slice):
            return [row.get(name) for row in super().__getitem__(epochs)]
        return super().__getitem__(epochs).get(name)

    def record(self, name: str, value: object) -> None:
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
        self[-1][name] = _json_safe(value)

    def to_frame(self, name: str | None = None) -> "DataFrame":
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
            if entry is None:
                continue
            if not isinstance(entry, list) or not all(isinstance(row, dict) for row in entry):
                raise ValueError(f"{name!r} holds no rows. Use to_frame()[{name!r}] for a column.")
            rows += [{"epoch": epoch, **row} for row in entry]
        return pandas.DataFrame(rows)

    def plot(self, *names: str, ax: "Axes | None" = None) -> "Axes":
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
        if not names:
            names = ("loss",)
        entries = [entry for name in names for entry in self._entries_for(name)]
        return rendering.draw_curves(self, entries, ax)

    def _entries_for(self, name: str) -> list[str]:
        """List the entries that a name in `plot` stands for."""
        if not isinstance(name, str):
            raise TypeError(f"Pass each name on its own, as in plot('a', 'b'); got {name!r}.")
        known = self._names()
        if name in known:
            return [name]
        entries = [entry for entry in (f"train_{name}", f"valid_{name}") if entry in known]
        if not entries:
            raise self._unknown_name(name)
        return entries

    def _repr_html_(self) -> str | None:
        return rendering.html_table(self, self._mode_of) if self else None

    def _mode_of(self, name: str) -> str | None:
        return infer_mode(name, self._score_names)

    def _unknown_name(self, name: object) -> KeyError:
        names = self._names()
        hint = did_you_mean(str(name), names)
        return KeyError(f"No {name!r} in the history: it has {names}.{hint}")

    def _names(self) -> list[str]:
        """List the entries of all epochs, in the order in which they first appear."""
        return list(dict.fromkeys(name for row in self for name in row))


def infer_mode(name: str, score_names: Collection[str]) -> str | None:
    """Tell which way an entry is better: "max" for a score, "min" for a loss, or else `None`."""
    if name in score_names:  # scikit-learn's scorers, "neg_log_loss" included
        return "max"
    words = name.split("_")
    if words[-1] == "loss" and "neg" not in words:
        return "min"
    return None


def _json_safe(value: object) -> object:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, list | tuple):
        return [_json_safe(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): _json_safe(item) for key, item in value.items()}
    raise TypeError(f"The history holds JSON-safe values only, got a {type(value).__name__}.")
