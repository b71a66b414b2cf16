"""History rows as text, HTML and curves."""

import html
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from netwrap._utils.errors import import_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Row = Mapping[str, object]

# Outside this range, four decimals would show too few digits or too many.
_SMALLEST_FIXED_POINT = 1e-3
_LARGEST_FIXED_POINT = 1e5
_HTML_ENDS = 15  # a long table shows this many epochs at each end, and the best ones
_MOST_MARKERS = 30  # on a longer curve they would hide the line


def columns(rows: Sequence[Row]) -> list[str]:
    """Name the entries that fit in a cell: the epoch first, rates and seconds last."""
    names = []
    for row in rows:
        names += [name for name, value in row.items() if not isinstance(value, list | dict)]
    return sorted(dict.fromkeys(names), key=_column_rank)


def _column_rank(name: str) -> int:
    if name == "epoch":
        return 0
    if _is_rate(name):
        return 2
    if _is_seconds(name):
        return 3
    return 1


def _is_rate(name: str) -> bool:
    return name.partition("_")[0] == "lr"


def _is_seconds(name: str) -> bool:
    return name.partition("_")[0] == "dur"


def numbers(row: Row) -> dict[str, float]:
    """Select the entries that a curve can show."""
    return {name: value for name, value in row.items() if isinstance(value, int | float)}


def cell(name: str, value: object) -> str:
    """Format one value for one line."""
    if isinstance(value, float):
        if _is_rate(name):
            return f"{value:.3g}"
        is_moderate = value == 0 or _SMALLEST_FIXED_POINT <= abs(value) < _LARGEST_FIXED_POINT
        if is_moderate or _is_seconds(name):
            return f"{value:.4f}"
        return f"{value:.2e}"
    if value is None or isinstance(value, list | dict):
        return ""
    text = str(value)
    if not text.isprintable():
        return repr(text)[1:-1]  # with escapes, but without the quotes
    return text


class Records:
    """The best value so far of each entry whose name says which way is better."""

    def __init__(self, mode_of: Callable[[str], str | None]) -> None:
        self._mode_of = mode_of
        self._best: dict[str, float] = {}  # with the sign that makes larger better

    def broken_by(self, row: Row) -> list[str]:
        """Take in the next epoch, and name the entries in which it beats all before it."""
        improved = []
        for name, value in numbers(row).items():
            mode = None if _is_seconds(name) else self._mode_of(name)
            if mode is None:
                continue
            signed = value if mode == "max" else -value
            if signed > self._best.get(name, -math.inf):
                self._best[name] = signed
                improved.append(name)
        return improved


def html_table(rows: Sequence[Row], mode_of: Callable[[str], str | None]) -> str:
    """Lay out the epochs, with the best value of each column in bold."""
    names = columns(rows)
    best_row = _best_rows(rows, mode_of)
    indices = range(len(rows))
    shown = {*indices[:_HTML_ENDS], *indices[-_HTML_ENDS:], *best_row.values()}

    def html_cell(index: int, name: str) -> str:
        text = html.escape(cell(name, rows[index].get(name)))
        if best_row.get(name) == index:
            text = f"<b>{text}</b>"
        return f"<td>{text}</td>"

    lines = []
    for index in sorted(shown):
        if index > 0 and index - 1 not in shown:
            lines.append("<td>&hellip;</td>" * len(names))
        lines.append("".join(html_cell(index, name) for name in names))
    head = "".join(f"<th>{html.escape(name)}</th>" for name in names)
    body = "".join(f"<tr>{line}</tr>\n" for line in lines)
    return f"<table>\n<thead><tr>{head}</tr></thead>\n<tbody>\n{body}</tbody>\n</table>"


def _best_rows(rows: Sequence[Row], mode_of: Callable[[str], str | None]) -> dict[str, int]:
    """Find, by entry, the index of the row that has its best value."""
    records = Records(mode_of)
    best_row = {}
    for index, row in enumerate(rows):
        for name in records.broken_by(row):
            best_row[name] = index
    return best_row


def draw_curves(rows: Sequence[Row], names: Sequence[str], ax: "Axes | None") -> "Axes":
    """Draw each entry against the epoch."""
    curves = [_curve(rows, name) for name in names]  # an error comes before any figure opens
    if ax is None:
        pyplot = import_extra("matplotlib.pyplot", "plot")
        ax = pyplot.subplots(layout="constrained")[1]
    for name, points in zip(names, curves, strict=True):
        epochs, values = zip(*points, strict=True)
        marker = "." if len(points) <= _MOST_MARKERS else None
        label = name.replace("$", r"\$")  # matplotlib would start a formula there
        ax.plot(epochs, values, marker=marker, label=label)

    ticker = import_extra("matplotlib.ticker", "plot")
    whole_numbers = ticker.MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)
    ax.xaxis.set_major_locator(whole_numbers)
    ax.set_xlabel("epoch")
    ax.legend()
    return ax


def _curve(rows: Sequence[Row], name: str) -> list[tuple[object, object]]:
    """List the epochs that have a number under `name`, each with that number."""
    points = [(row["epoch"], row[name]) for row in rows if name in numbers(row)]
    if not points:
        raise ValueError(f"Cannot plot {name!r}: the history holds no number under that name.")
    return points
