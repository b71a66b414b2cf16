"""Columns of numbers or of time, as scaled inputs without missing values."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from netwrap._data.tables import dates
from netwrap._data.tables.disguised import find_disguised
from netwrap._data.tables.reading import (
    AWARE,
    DURATIONS,
    MISSING,
    NAIVE,
    NOTHING,
    NUMBERS,
    PLAIN_NUMBER,
    TEXT,
    TIMES,
    TableColumn,
    as_plain_numbers,
)
from netwrap._utils.errors import warn

PERIODS = {"day": 86_400, "week": 604_800, "year": 31_556_952}  # seconds
CLIP = 3.0  # the size that scaled outliers approach
LARGEST_SCALED = 1e100  # whose square is still finite

_ID_NAME = re.compile(
    r"(.*[\W_])?(?i:id)"  # id, user_id
    r"|.*[a-z]I[dD]"  # userId
    r"|(?i:id[\W_].*|index|row_?names?|unnamed: 0|)"  # id_user, and indices that were written out
    r"|__index_level_0__"
)
_FEWEST_IDS = 20  # fewer whole numbers may be distinct by chance
_BLOCK_SIZE = 2**18  # numbers that are scaled at once
_WORD_FOR_KIND = {
    NUMBERS: "number",
    NAIVE: "date",
    AWARE: "date",
    TIMES: "time of day",
    DURATIONS: "duration",
}


@dataclass(frozen=True)
class NumberEncoder:
    """Gives the scaled value, a sine and a cosine for each cycle, and a flag for missing values.

    The names of its fields are stored, and a field's default is what it means if a file lacks it.
    """

    name: str | int
    kind: str  # a column that holds `NOTHING` of use is never read again
    cycles: tuple[str, ...] = ()  # keys of `PERIODS`
    has_gaps: bool = False  # whether any row had a missing value, so that there is a flag
    center: float = 0.0
    scale: float = 0.0  # 0 where the training rows are all alike: the module cannot know others
    learned_gaps: bool = False  # whether the flag varied in training; if not, it stays 0
    # The least and the greatest training value. What a net does beyond them is arbitrary, so later
    # values are held there.
    bounds: tuple[float, ...] = ()
    date_format: str | None = None  # of dates that came as text
    is_binary: bool = False
    is_sorted: bool = False
    is_ids: bool = False
    n_missing: int | None = None

    @classmethod
    def lay_out(
        cls, name: str | int, kind: str, values: np.ndarray, date_format: str | None = None
    ) -> Self:
        """Decide on the outputs, from all rows."""
        _refuse_infinity(name, values)
        present = values[~np.isnan(values)]
        n_missing = len(values) - len(present)
        if kind == NOTHING:
            return cls(name, NOTHING, n_missing=n_missing)
        if _ID_NAME.fullmatch(str(name)) and kind == NUMBERS and _are_ids(values):
            warn(
                f"Column {name!r} is ignored: by its name and its distinct whole numbers, it holds "
                "row ids. Drop it, or rename it if it is a quantity."
            )
            return cls(name, NOTHING, is_ids=True, n_missing=n_missing)
        return cls(
            name,
            kind,
            _cycles(kind, present),
            has_gaps=n_missing > 0,
            date_format=date_format,
            is_binary=bool(np.isin(present, (present.min(), present.max())).all()),
            is_sorted=_is_sorted(present),
            n_missing=n_missing,
        )

    def learn(self, column: TableColumn, rows: np.ndarray | slice) -> Self:
        """Take the center, the scale and the bounds from the training `rows`."""
        values = self.read(column)[rows]
        present = values[~np.isnan(values)]
        center = float(np.median(present)) if len(present) else 0.0
        return replace(
            self,
            center=center,
            scale=_robust_scale(present, center),
            learned_gaps=0 < len(present) < len(values),
            bounds=(float(present.min(initial=center)), float(present.max(initial=center))),
        )

    def widened(self, column: TableColumn) -> Self:
        """Let the bounds take in the values of more training rows."""
        if not self.bounds:
            return self
        values = np.append(self.read(column), self.bounds)
        return replace(self, bounds=(float(np.nanmin(values)), float(np.nanmax(values))))

    @property
    def width(self) -> int:
        """The number of outputs."""
        return 1 + 2 * len(self.cycles) + self.has_gaps

    @property
    def is_ignored(self) -> bool:
        """Whether the column is never read."""
        return self.kind == NOTHING

    def names(self) -> list[str]:
        """Name the outputs."""
        names = [str(self.name)]
        for cycle in self.cycles:
            names += [f"{self.name}_{cycle}_sin", f"{self.name}_{cycle}_cos"]
        if self.has_gaps:
            names.append(f"{self.name}_missing")
        return names

    def describe(self) -> dict[str, object]:
        """Say what the column has become."""
        if self.is_ids:
            return {"kind": "ignored", "detail": "ids: distinct whole numbers, and its name"}
        if self.kind == NOTHING:
            return {"kind": "ignored", "detail": "no values, or row ids"}
        if not self.scale and not self.learned_gaps:
            return {"kind": "ignored", "detail": "constant"}
        details = [f"format {self.date_format}"] if self.date_format else []
        if self.cycles:
            details.append(f"cycles: {', '.join(self.cycles)}")
        return {"kind": _WORD_FOR_KIND[self.kind], "detail": "; ".join(details)}

    def read(self, column: TableColumn) -> np.ndarray:
        """Return the column's values, with NaN for missing ones. Time is in seconds."""
        if self.kind == NOTHING:
            return np.full(len(column.data), np.nan)
        kind, values = column.quantities()
        if kind == TEXT:
            kind, values = self._read_text(column)
        if kind not in (self.kind, NOTHING):
            raise self._other_kind_error(column, kind)
        _refuse_infinity(column.name, values)
        return values

    def _read_text(self, column: TableColumn) -> tuple[str, np.ndarray]:
        labels, positions = column.labels()
        if self.kind in (NAIVE, AWARE, TIMES):
            try:
                form = self.date_format or _format_of_later_text(labels)
                kind, seconds = dates.read_dates(column.name, labels, form)
            except dates.UnreadableDates as error:
                raise ValueError(f"Column {column.name!r} {error}. {dates.DATE_REMEDY}") from None
            return kind, seconds[positions]
        if all(label == MISSING or PLAIN_NUMBER.fullmatch(label) for label in labels):
            # As from a web form.
            return NUMBERS, np.array([float(label or "nan") for label in labels])[positions]
        return TEXT, np.full(len(positions), np.nan)

    def _other_kind_error(self, column: TableColumn, kind: str) -> ValueError:
        example = ""
        remedy = f"Convert it to {self.kind}."
        if kind == TEXT:
            labels, _ = column.labels()
            texts = [label for label in labels if label != MISSING]
            no_numbers = (text for text in texts if not PLAIN_NUMBER.fullmatch(text))
            example = f", such as {next(no_numbers, texts[0])[:50]!r}"
        elif {kind, self.kind} == {NAIVE, AWARE}:
            remedy = "Add or remove the zone, as with pandas' dt.tz_localize."
        return ValueError(
            f"Column {column.name!r} held {self.kind} in fit, but now holds {kind}{example}. "
            + remedy
        )


class NumberBlock:
    """Applies many encoders at once: for a few rows, a call for each column would take too long."""

    def __init__(self, encoders: Sequence[NumberEncoder], starts: Sequence[int]) -> None:
        self.encoders = encoders
        self.starts = np.array(starts, int)  # of each encoder's outputs, in a row of all numbers
        self.center = np.array([encoder.center for encoder in encoders], float)
        self.scale = np.array([encoder.scale or np.inf for encoder in encoders], float)
        bounds = [encoder.bounds or (-np.inf, np.inf) for encoder in encoders]
        self.low, self.high = np.array(bounds, float).reshape(-1, 2).T
        self.flags = self.starts + [encoder.width - 1 for encoder in encoders]
        self.is_flagged = np.array([encoder.learned_gaps for encoder in encoders], bool)
        self.is_plain = np.array([encoder.kind == NUMBERS for encoder in encoders], bool)
        self.is_cyclic = np.array([bool(x.cycles and x.scale) for x in encoders], bool)

    def write(self, columns: Sequence[TableColumn], numbers: np.ndarray) -> None:
        """Write the outputs for `columns`, one for each encoder, into the zeros of `numbers`."""
        step = max(1, _BLOCK_SIZE // len(numbers))
        for first in range(0, len(columns), step):
            part = slice(first, first + step)
            values = self._read(columns[part], part)
            is_missing = np.isnan(values)
            held = np.minimum(np.maximum(values, self.low[part]), self.high[part])
            scaled = _scaled(held, self.center[part], self.scale[part])
            scaled /= np.sqrt(1 + (scaled / CLIP) ** 2)  # RealMLP's smooth clip
            scaled[is_missing] = 0.0
            numbers[:, self.starts[part]] = scaled
            is_flagged = self.is_flagged[part]
            numbers[:, self.flags[part][is_flagged]] = is_missing[:, is_flagged]
            for position in np.flatnonzero(self.is_cyclic[part]).tolist():
                self._write_cycles(first + position, values[:, position], numbers)

    def _read(self, columns: Sequence[TableColumn], part: slice) -> np.ndarray:
        values = np.empty((len(columns[0].data), len(columns)))
        is_read = self.is_plain[part]
        plain = as_plain_numbers([x for x, wanted in zip(columns, is_read, strict=True) if wanted])
        if plain is None:
            is_read = np.zeros_like(is_read)
        else:
            values[:, is_read] = plain
        encoders = self.encoders[part]
        for position in np.flatnonzero(~is_read).tolist():
            values[:, position] = encoders[position].read(columns[position].uncached())
        return values

    def _write_cycles(self, position: int, seconds: np.ndarray, numbers: np.ndarray) -> None:
        start = self.starts[position] + 1
        for cycle in self.encoders[position].cycles:
            period = PERIODS[cycle]
            angle = seconds % period * (2 * np.pi / period)
            waves = np.array([np.sin(angle), np.cos(angle)])
            waves[np.isnan(waves)] = 0.0
            numbers[:, start : start + 2] = waves.T
            start += 2


def _format_of_later_text(labels: list[str]) -> str:
    """Settle the format of text in a column that held real dates in fit."""
    return dates.ISO if find_disguised(labels) is None else dates.settle_format(labels)


def _cycles(kind: str, seconds: np.ndarray) -> tuple[str, ...]:
    """Name the cycles in which the position of a date or time says something."""
    if kind == TIMES:
        return ("day",)
    if kind not in (NAIVE, AWARE):
        return ()
    cycles = []
    for cycle, period in PERIODS.items():
        # Within one turn of a cycle, the value itself says as much.
        spans_a_turn = np.ptp(seconds) > period
        if spans_a_turn and np.ptp(seconds % period) > 0:
            cycles.append(cycle)
    return tuple(cycles)


def _robust_scale(values: np.ndarray, center: float) -> float:
    """Return the interquartile range; where that is 0, a typical distance from `center`."""
    from sklearn.preprocessing import RobustScaler  # slow to import

    distances = np.abs(values - center)
    distances = distances[distances > 2 * np.spacing(abs(center))]  # more than rounding
    if not len(distances):
        return 0.0
    # Where the quartiles are equal, RobustScaler keeps the unit of what it is given.
    unit = np.median(distances)
    scaler = RobustScaler(with_centering=False).fit(_scaled(values, center, unit)[:, None])
    return float(unit * scaler.scale_[0])


def _scaled(
    values: np.ndarray, center: float | np.ndarray, scale: float | np.ndarray
) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        return np.clip((values - center) / scale, -LARGEST_SCALED, LARGEST_SCALED)


def _is_sorted(values: np.ndarray) -> bool:
    later = values[1:]
    earlier = values[:-1]
    return bool((later > earlier).any() != (later < earlier).any())


def _are_ids(values: np.ndarray) -> bool:
    are_whole = not (values % 1).any()
    return are_whole and len(values) >= _FEWEST_IDS and len(np.unique(values)) == len(values)


def _refuse_infinity(name: str | int, values: np.ndarray) -> None:
    if np.isinf(values).any():
        raise ValueError(
            f"Input X contains infinity in column {name!r}. Replace it with NaN, which counts as "
            "missing, or with a number."
        )
