"""A column of numbers or of time as scaled inputs without gaps."""

import re
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from netwrap._data.tables.reading import AWARE, GAP, NAIVE, NOTHING, NUMBERS, TEXT, TIMES, Column
from netwrap._data.tables.text import PLAIN_NUMBER
from netwrap._utils.errors import warn

_PERIODS = {"day": 86_400, "week": 604_800, "year": 31_556_952}  # seconds
_CLIP = 3.0
_ID = re.compile(
    r"(.*[\W_])?(?i:id)|.*[a-z]I[dD]|(?i:id[\W_].*|index|row_?names?|unnamed: 0|)|__index_level_0__"
)
_FEWEST_IDS = 20


@dataclass(frozen=True)
class NumberEncoder:
    """Gives the scaled value, a sine and a cosine for each cycle, and a flag for gaps."""

    name: str | int
    kind: str  # a column that holds `NOTHING` of use is never read again
    cycles: tuple[str, ...] = ()
    has_gaps: bool = False
    center: float = 0.0
    scale: float = 0.0  # 0 where the training rows are all alike: the module cannot know others
    learned_gaps: bool = False

    @classmethod
    def lay_out(cls, name: str | int, kind: str, values: np.ndarray) -> Self:
        """Decide on the outputs, from all rows."""
        _refuse_infinity(name, values)
        present = values[~np.isnan(values)]
        if kind == NOTHING:
            return cls(name, NOTHING)
        if _ID.fullmatch(str(name)) and kind == NUMBERS and _are_ids(values):
            warn(
                f"Column {name!r} is ignored: by its name and its distinct whole numbers, it holds "
                "row ids. Drop it, or rename it if it is a quantity."
            )
            return cls(name, NOTHING)
        # Within one turn of a cycle, the value itself says as much.
        cycles = [
            cycle
            for cycle, period in _PERIODS.items()
            if kind in (NAIVE, AWARE) and np.ptp(present) > period and np.ptp(present % period)
        ]
        return cls(
            name, kind, ("day",) if kind == TIMES else (*cycles,), len(present) < len(values)
        )

    def learn(self, column: Column, rows: np.ndarray | slice) -> Self:
        """Take the center and the scale from the training `rows`."""
        from sklearn.preprocessing import RobustScaler

        values = self._read(column)[rows]
        present = values[~np.isnan(values)]
        center, scale = float(np.median(present)) if len(present) else 0.0, 0.0
        distances = np.abs(present - center)
        distances = distances[distances > 2 * np.spacing(abs(center))]  # more than rounding
        if len(distances):
            # Where the quartiles are equal, RobustScaler keeps the unit: make it a typical step.
            unit = np.median(distances)
            scaler = RobustScaler(with_centering=False).fit(_scaled(present, center, unit)[:, None])
            scale = float(unit * scaler.scale_[0])
        return replace(
            self, center=center, scale=scale, learned_gaps=0 < len(present) < len(values)
        )

    def names(self) -> list[str]:
        """Name the outputs."""
        waves = [f"_{cycle}_{wave}" for cycle in self.cycles for wave in ("sin", "cos")]
        return [f"{self.name}{end}" for end in ["", *waves, *["_missing"] * self.has_gaps]]

    def transform(self, column: Column) -> list[np.ndarray]:
        """Return the outputs, in float64."""
        values = self._read(column)
        gaps = np.isnan(values)
        outputs = [np.zeros(len(values))] * (1 + 2 * len(self.cycles))
        if self.scale:
            scaled = _scaled(values, self.center, self.scale)
            outputs = [scaled / np.sqrt(1 + (scaled / _CLIP) ** 2)]  # RealMLP's smooth clip
            for cycle in self.cycles:
                angle = values % _PERIODS[cycle] * (2 * np.pi / _PERIODS[cycle])
                outputs += [np.sin(angle), np.cos(angle)]
            for output in outputs:
                output[gaps] = 0.0
        return outputs + [gaps & self.learned_gaps] * self.has_gaps

    def _read(self, column: Column) -> np.ndarray:
        if self.kind == NOTHING:
            return np.full(len(column.data), np.nan)
        kind, values = column.quantities()
        if kind not in (self.kind, NOTHING):
            sample, remedy = "", f"Convert it to {self.kind}."
            if kind == TEXT:
                labels = [label for label in column.labels()[0] if label != GAP]
                odd = (label for label in labels if not PLAIN_NUMBER.fullmatch(label))
                sample = f", such as {next(odd, labels[0])[:50]!r}"
            elif {kind, self.kind} == {NAIVE, AWARE}:
                remedy = "Add or remove the zone, as with pandas' dt.tz_localize."
            raise ValueError(
                f"Column {column.name!r} held {self.kind} in fit, but now holds {kind}{sample}. "
                + remedy
            )
        _refuse_infinity(column.name, values)
        return values


def _scaled(values: np.ndarray, center: float, scale: float) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.clip((values - center) / scale, -1e100, 1e100)


def _are_ids(values: np.ndarray) -> bool:
    return not (values % 1).any() and len(np.unique(values)) == len(values) >= _FEWEST_IDS


def _refuse_infinity(name: str | int, values: np.ndarray) -> None:
    if np.isinf(values).any():
        raise ValueError(
            f"Input X contains infinity in column {name!r}. Replace it with NaN, which counts as "
            "missing, or with a number."
        )
