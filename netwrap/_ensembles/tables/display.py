"""What a notebook shows of a fitted table estimator."""

import html
from collections.abc import Mapping, Sequence

from netwrap._history.history import History

_MOST_COLUMNS = 100  # that are listed
_WIDTH = 360  # of the curves, in pixels
_HEIGHT = 120
_MARGIN = 50
_CURVES = {"train_loss": ("training", "#999"), "valid_loss": ("held out", "#1f77b4")}


def summary_html(
    headline: str, columns: Sequence[Mapping[str, object]], history: History, best_epoch: int
) -> str:
    """Lay out the score, the learning curves and what each column became."""
    parts = [f"<p>{html.escape(headline)}</p>", _curves(history, best_epoch), _table(columns)]
    return f"<div>{''.join(parts)}</div>"


def _table(columns: Sequence[Mapping[str, object]]) -> str:
    keys = ("name", "kind", "detail", "missing")
    head = "".join(f"<th>{title}</th>" for title in ("column", "became", "", "missing values"))
    lines = []
    for column in columns[:_MOST_COLUMNS]:
        texts = ["" if column[key] is None else html.escape(str(column[key])) for key in keys]
        lines.append("".join(f'<td style="text-align:left">{text}</td>' for text in texts))
    if len(columns) > _MOST_COLUMNS:
        lines.append(f'<td colspan="4">and {len(columns) - _MOST_COLUMNS:,} more in columns_</td>')
    body = "".join(f"<tr>{line}</tr>" for line in lines)
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


def _curves(history: History, best_epoch: int) -> str:
    """Draw the losses as SVG, which needs no plotting library."""
    if len(history) < 2:
        return ""
    values = {name: history[:, name] for name in _CURVES}
    low = min(map(min, values.values()))
    high = max(map(max, values.values()))

    def x_of(epoch: int) -> float:
        return _MARGIN + _WIDTH * (epoch - 1) / (len(history) - 1)

    def y_of(value: float) -> float:
        return 10 + _HEIGHT * (high - value) / (high - low or 1)

    def text(x: float, y: float, words: str, anchor: str, color: str = "currentColor") -> str:
        return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{color}">{words}</text>'

    shapes = []
    for number, (name, (label, color)) in enumerate(_CURVES.items()):
        points = " ".join(f"{x_of(i):.1f},{y_of(x):.1f}" for i, x in enumerate(values[name], 1))
        shapes.append(f'<polyline points="{points}" fill="none" stroke="{color}"/>')
        shapes.append(text(_MARGIN + _WIDTH + 8, 20 + 15 * number, f"{label} loss", "start", color))
    kept = x_of(best_epoch)
    shapes += [
        f'<path d="M{kept:.1f} 10v{_HEIGHT}" stroke="currentColor" stroke-dasharray="2 3"/>',
        text(kept, _HEIGHT + 25, f"epoch {best_epoch} of {len(history)}", "middle"),
        text(_MARGIN - 5, y_of(high) + 4, f"{high:.3g}", "end"),
        text(_MARGIN - 5, y_of(low) + 4, f"{low:.3g}", "end"),
    ]
    size = f'width="{_WIDTH + _MARGIN + 100}" height="{_HEIGHT + 32}"'
    return f'<svg {size} font-size="11" role="img">{"".join(shapes)}</svg>'
