"""History rows as text, HTML and curves."""

import html
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from netwrap._utils.errors import import_extra

Row = Mapping[str, Any]
_HTML_ENDS = 15  # a long table shows this many epochs at each end, and the best ones


def columns(rows: Sequence[Row]) -> list[str]:
    """Name the entries that fit in a cell: the epoch first, rates and seconds last."""
    cells = (k for row in rows for k, value in row.items() if not isinstance(value, list | dict))
    return sorted(dict.fromkeys(cells), key=_place)


def _place(name: str) -> int:
    return 2 if _is_seconds(name) else {"epoch": -1, "lr": 1}.get(name, 0)


def _is_seconds(name: str) -> bool:
    return name.partition("_")[0] == "dur"


def numbers(row: Row) -> dict[str, float]:
    """Select the entries that a curve can show."""
    return {name: value for name, value in row.items() if isinstance(value, int | float)}


def cell(name: str, value: Any) -> str:
    """Format one value for one line."""
    if isinstance(value, float):
        if name == "lr":
            return f"{value:.3g}"
        fixed = value == 0 or 1e-3 <= abs(value) < 1e5 or _is_seconds(name)
        return f"{value:.4f}" if fixed else f"{value:.2e}"
    text = "" if value is None or isinstance(value, list | dict) else str(value)
    return text if text.isprintable() else repr(text)[1:-1]


class Records:
    """The best value so far of each entry whose name says which way is better."""

    def __init__(self, mode_of: Callable[[str], str | None]) -> None:
        self._mode_of = mode_of
        self._best: dict[str, float] = {}

    def broken_by(self, row: Row) -> list[str]:
        """Take in the next epoch, and name the entries in which it beats all before it."""
        broken = []
        for name, value in numbers(row).items():
            mode = None if _is_seconds(name) else self._mode_of(name)
            signed = value if mode == "max" else -value
            if mode is not None and signed > self._best.get(name, -math.inf):
                self._best[name] = signed
                broken.append(name)
        return broken


def html_table(rows: Sequence[Row], mode_of: Callable[[str], str | None]) -> str:
    """Lay out the epochs, with the best value of each column in bold."""
    names, records = columns(rows), Records(mode_of)
    best = {name: index for index, row in enumerate(rows) for name in records.broken_by(row)}
    everything = range(len(rows))
    shown = {*everything[:_HTML_ENDS], *everything[-_HTML_ENDS:], *best.values()}

    def text(index: int, name: str) -> str:
        safe = html.escape(cell(name, rows[index].get(name)))
        return f"<b>{safe}</b>" if best.get(name) == index else safe

    lines = []
    for index in sorted(shown):
        if index and index - 1 not in shown:
            lines.append("<td>&hellip;</td>" * len(names))
        lines.append("".join(f"<td>{text(index, name)}</td>" for name in names))
    head = "".join(f"<th>{html.escape(name)}</th>" for name in names)
    body = "".join(f"<tr>{line}</tr>\n" for line in lines)
    return f"<table>\n<thead><tr>{head}</tr></thead>\n<tbody>\n{body}</tbody>\n</table>"


def draw_curves(rows: Sequence[Row], names: Sequence[str], ax: Any) -> Any:
    """Draw each entry against the epoch."""
    curves = [[(row["epoch"], row[name]) for row in rows if name in numbers(row)] for name in names]
    for name, points in zip(names, curves, strict=True):
        if not points:
            raise ValueError(f"Cannot plot {name!r}: the history holds no number under that name.")
    if ax is None:
        _, ax = import_extra("matplotlib.pyplot", "plot").subplots(layout="constrained")
    for name, points in zip(names, curves, strict=True):
        marker = "." if len(points) <= 30 else None
        ax.plot(*zip(*points, strict=True), marker=marker, label=name.replace("$", r"\$"))
    ax.set_xlabel("epoch")
    ax.xaxis.set_major_locator(
        import_extra("matplotlib.ticker", "plot").MaxNLocator(
            "auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1
        )
    )
    ax.legend()
    return ax
