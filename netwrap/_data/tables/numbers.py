"""A column of numbers or of time, as scaled inputs without missing values."""

import re
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from netwrap._data.tables.reading import (
    AWARE,
    MISSING,
    NAIVE,
    NOTHING,
    NUMBERS,
    PLAIN_NUMBER,
    TEXT,
    TIMES,
    TableColumn,
)
from netwrap._utils.errors import warn

_PERIODS = {"day": 86_400, "week": 604_800, "year": 31_556_952}  # seconds
_CLIP = 3.0  # the size that scaled outliers approach
_LARGEST_SCALED = 1e100  # whose square is still finite

_ID_NAME = re.compile(
    r"(.*[\W_])?(?i:id)"  # id, user_id
    r"|.*[a-z]I[dD]"  # userId
    r"|(?i:id[\W_].*|index|row_?names?|unnamed: 0|)"  # id_user, and indices that were written out
    r"|__index_level_0__"
)
_FEWEST_IDS = 20  # fewer whole numbers may be distinct by chance


@dataclass(frozen=True)
class NumberEncoder:
    """Gives the scaled value, a sine and a cosine for each cycle, and a flag for missing values.

    The names of its fields are stored.
    """

    name: str | int
    kind: str  # a column that holds `NOTHING` of use is never read again
    cycles: tuple[str, ...] = ()  # keys of `_PERIODS`
    has_gaps: bool = False  # whether any row had a missing value, so that there is a flag
    center: float = 0.0
    scale: float = 0.0  # 0 where the training rows are all alike: the module cannot know others
    learned_gaps: bool = False  # whether the flag varied in training; if not, it stays 0

    @classmethod
    def lay_out(cls, name: str | int, kind: str, values: np.ndarray) -> Self:
        """Decide on the outputs, from all rows."""
        _refuse_infinity(name, values)
        if kind == NOTHING:
            return cls(name, NOTHING)
        if _ID_NAME.fullmatch(str(name)) and kind == NUMBERS and _are_ids(values):
            warn(
                f"Column {name!r} is ignored: by its name and its distinct whole numbers, it holds "
                "row ids. Drop it, or rename it if it is a quantity."
            )
            return cls(name, NOTHING)
        present = values[~np.isnan(values)]
        return cls(name, kind, _cycles(kind, present), has_gaps=len(present) < len(values))

    def learn(self, column: TableColumn, rows: np.ndarray | slice) -> Self:
        """Take the center and the scale from the training `rows`."""
        values = self._read(column)[rows]
        present = values[~np.isnan(values)]
        center = float(np.median(present)) if len(present) else 0.0
        scale = _robust_scale(present, center)
        flag_varies = 0 < len(present) < len(values)
        return replace(self, center=center, scale=scale, learned_gaps=flag_varies)

    def names(self) -> list[str]:
        """Name the outputs."""
        names = [str(self.name)]
        for cycle in self.cycles:
            names += [f"{self.name}_{cycle}_sin", f"{self.name}_{cycle}_cos"]
        if self.has_gaps:
            names.append(f"{self.name}_missing")
        return names

    def transform(self, column: TableColumn) -> list[np.ndarray]:
        """Return the outputs, in float64 or as bools."""
        values = self._read(column)
        is_missing = np.isnan(values)
        if self.scale:
            scaled = _scaled(values, self.center, self.scale)
            outputs = [scaled / np.sqrt(1 + (scaled / _CLIP) ** 2)]  # RealMLP's smooth clip
            for cycle in self.cycles:
                period = _PERIODS[cycle]
                angle = values % period * (2 * np.pi / period)
                outputs += [np.sin(angle), np.cos(angle)]
            for output in outputs:
                output[is_missing] = 0.0
        else:
            n_outputs = 1 + 2 * len(self.cycles)
            outputs = [np.zeros(len(values))] * n_outputs
        if self.has_gaps:
            outputs.append(is_missing & self.learned_gaps)
        return outputs

    def _read(self, column: TableColumn) -> np.ndarray:
        if self.kind == NOTHING:
            return np.full(len(column.data), np.nan)
        kind, values = column.quantities()
        if kind not in (self.kind, NOTHING):
            raise self._other_kind_error(column, kind)
        _refuse_infinity(column.name, values)
        return values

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


def _cycles(kind: str, seconds: np.ndarray) -> tuple[str, ...]:
    """Name the cycles in which the position of a date or time says something."""
    if kind == TIMES:
        return ("day",)
    if kind not in (NAIVE, AWARE):
        return ()
    cycles = []
    for cycle, period in _PERIODS.items():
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


def _scaled(values: np.ndarray, center: float, scale: float) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.clip((values - center) / scale, -_LARGEST_SCALED, _LARGEST_SCALED)


def _are_ids(values: np.ndarray) -> bool:
    are_whole = not (values % 1).any()
    return are_whole and len(values) >= _FEWEST_IDS and len(np.unique(values)) == len(values)


def _refuse_infinity(name: str | int, values: np.ndarray) -> None:
    if np.isinf(values).any():
        raise ValueError(
            f"Input X contains infinity in column {name!r}. Replace it with NaN, which counts as "
            "missing, or with a number."
        )
