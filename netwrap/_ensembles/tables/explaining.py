"""Shapley values of an ensemble by raw column, estimated by walks from background rows.

A walk starts at a background row, and gives it the explained row's values one column at a time.
Each step's change in the prediction is that column's contribution, so they add up exactly. Shapley
values are linear in the model, so each member needs only its own few of the walks.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from netwrap._data.tables.encoding import Encoded, TableEncoding
from netwrap._ensembles.tables.held_out import HeldOut

Predict = Callable[[Encoded], np.ndarray]

_BACKGROUND_ROWS = 64
_CANDIDATES = 1000  # rows, among which those are chosen
_STEPS = 800  # for each explained row: the more columns, the fewer walks
_FEWEST_PAIRS = 8  # of walks
_STEPS_FOR_IMPORTANCES = 200_000  # in all: a notebook's display asks for them
_FEWEST_ROWS = 12
_BLOCK_CELLS = 2**20  # numbers that a member gets at once


def choose_background(held: HeldOut, predict: Predict) -> Encoded:
    """Pick rows so that any first few are, on average, like all rows: kernel herding."""
    counted = np.flatnonzero(held.is_trained_on & (held.weight > 0))
    rows = np.random.default_rng(0).permutation(counted)[:_CANDIDATES]
    linear = held.design(rows)
    n_numbers = held.inputs.numbers.shape[1]
    targets = predict(Encoded(*(part[rows] for part in held.inputs))).reshape(len(rows), -1)
    spread = np.where(targets.std(0) > 0, targets.std(0), 1)
    # The mean prediction matters as much as all columns together.
    targets = targets / spread * np.sqrt(linear.var(0).sum())
    features = np.hstack([linear, abs(linear[:, :n_numbers]), targets])
    features -= np.average(features, 0, held.weight[rows])

    half_norms = np.square(features).sum(1) / 2
    total = np.zeros(features.shape[1])
    chosen = []
    for number in range(_BACKGROUND_ROWS):
        if number % len(rows) == 0:  # a tiny table gives its rows several times
            is_taken = np.zeros(len(rows), bool)
        # The row that brings the sum closest to 0.
        best = np.where(is_taken, np.inf, features @ total + half_norms).argmin()
        is_taken[best] = True
        total += features[best]
        chosen.append(rows[best])
    return Encoded(*(part[chosen] for part in held.inputs))


@dataclass(frozen=True)
class Explainer:
    """Explains the mean of `members`."""

    members: Sequence[Predict]
    encoding: TableEncoding
    background: Encoded

    def expected_value(self) -> np.ndarray:
        """Return the mean prediction at the starts of the walks."""
        return np.asarray(np.mean([x(start)[0] for x, start in self._starts()], 0, np.float64))

    def contributions(self, rows: Encoded) -> np.ndarray:
        """Return `(rows, columns)`, followed by the axes of a row's prediction."""
        columns = self._used_columns()
        shape = self.members[0](self._row(0)).shape[1:]
        total = np.zeros((len(self.encoding.columns), len(rows.numbers), *shape))
        rng = np.random.default_rng(0)
        n_walks = 0
        for member, start in self._starts():
            order = rng.permutation(columns)
            # With its reverse, an order shares each interaction of two columns exactly.
            for each in (order, order[::-1]):
                total[each] += self._walk(member, start, rows, each)
                n_walks += 1
        return np.moveaxis(total / n_walks, 0, 1)

    def importances(self) -> np.ndarray:
        """Return each column's share of the absolute contributions, on the background rows."""
        n_steps = 2 * self._n_pairs() * len(self.encoding.columns)  # for each row
        n_rows = max(_FEWEST_ROWS, _STEPS_FOR_IMPORTANCES // n_steps)
        rows = Encoded(*(part[:n_rows] for part in self.background))
        sizes = abs(self.contributions(rows)).mean(0).reshape(len(self.encoding.columns), -1)
        totals = sizes.sum(0)  # several targets count alike, whatever their units
        return np.asarray((sizes / np.where(totals > 0, totals, 1)).mean(1))

    def _used_columns(self) -> np.ndarray:
        # Of ids, the model still sees whether one is missing.
        is_used = [x["kind"] != "ignored" or bool(x["missing"]) for x in self.encoding.describe()]
        return np.flatnonzero(is_used)

    def _n_pairs(self) -> int:
        wanted = _STEPS / max(len(self._used_columns()), 1)
        n_pairs = np.clip(wanted, _FEWEST_PAIRS, _BACKGROUND_ROWS)
        return len(self.members) * max(1, math.floor(n_pairs / len(self.members)))

    def _starts(self) -> Iterator[tuple[Predict, Encoded]]:
        for number in range(self._n_pairs()):
            yield self.members[number % len(self.members)], self._row(number % _BACKGROUND_ROWS)

    def _row(self, position: int) -> Encoded:
        return Encoded(*(part[position : position + 1] for part in self.background))

    def _walk(
        self, member: Predict, start: Encoded, rows: Encoded, order: np.ndarray
    ) -> np.ndarray:
        """Return the change at each step, for each of `rows`."""
        step_of_column = np.zeros(len(self.encoding.columns), int)
        step_of_column[order] = 1 + np.arange(len(order))
        steps = np.arange(len(order) + 1)[:, None, None]
        sources = (self.encoding.number_sources, self.encoding.category_sources)
        are_taken = [step_of_column[each] <= steps for each in sources]  # (steps, 1, outputs)

        block_rows = max(1, _BLOCK_CELLS // sum(mask.size for mask in are_taken))
        changes = []
        for first in range(0, len(rows.numbers), block_rows):
            mixed = []
            for is_taken, values, start_values in zip(are_taken, rows, start, strict=True):
                block = np.where(is_taken, values[first : first + block_rows], start_values)
                mixed.append(block.reshape(block.shape[0] * block.shape[1], block.shape[2]))
            predictions = member(Encoded(*mixed)).astype(np.float64)
            by_step = predictions.reshape(len(steps), -1, *predictions.shape[1:])
            changes.append(np.diff(by_step, axis=0))
        return np.concatenate(changes, 1)
