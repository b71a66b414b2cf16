"""What a fit learns from its held-out rows, once the members are trained."""

from dataclasses import asdict, dataclass
from typing import Self

import numpy as np

from netwrap._data.tables.encoding import Encoded
from netwrap._ensembles.tables.held_out import HeldOut
from netwrap._ensembles.tables.intervals import Intervals, fit_intervals
from netwrap._ensembles.tables.linear_path import CLASSES, LABELS, LinearPath, fit_linear_path
from netwrap._ensembles.tables.stacked import StackedMembers
from netwrap._utils.types import State


@dataclass
class Findings:
    """A model of format 2 has none of them."""

    linear_path: LinearPath | None = None
    intervals: Intervals | None = None
    background: Encoded | None = None
    score: float | None = None  # the accuracy or R² on the held-out rows

    # Derived on first use, and never stored.
    importances: np.ndarray | None = None
    stacked: StackedMembers | None = None

    @classmethod
    def of(cls, held: HeldOut, loss: str) -> tuple[Self, np.ndarray]:
        """Return all but the background, and the held-out predictions with the linear path."""
        linear_path, held = fit_linear_path(held, loss)
        intervals = None if loss in (CLASSES, LABELS) else fit_intervals(held)
        findings = cls(linear_path, intervals, score=_score(held, loss))
        return findings, held.predictions

    def state(self) -> State:
        """Return plain values and arrays."""
        return {
            "linear_path": self.linear_path and asdict(self.linear_path),
            "intervals": self.intervals and asdict(self.intervals),
            "background": self.background and tuple(self.background),
            "score": self.score,
        }

    @classmethod
    def from_state(cls, state: State) -> Self:
        """Rebuild the findings that gave `state`."""
        return cls(
            state["linear_path"] and LinearPath(**state["linear_path"]),
            state["intervals"] and Intervals(**state["intervals"]),
            state["background"] and Encoded(*state["background"]),
            state["score"],
        )


def _score(held: HeldOut, loss: str) -> float:
    from sklearn.metrics import r2_score  # slow to import

    rows = ~np.isnan(held.predictions[:, 0])
    targets = held.targets[rows]
    predictions = held.predictions[rows]
    weight = held.sample_weight[rows]
    if loss == CLASSES:
        return float(np.average(predictions.argmax(1) == targets.argmax(1), weights=weight))
    if loss == LABELS:
        return float(np.average(((predictions > 0.5) == targets).all(1), weights=weight))
    return float(r2_score(targets, predictions, sample_weight=weight))
