"""Following one value of the history: its name, its direction and its best so far."""

import math
import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from netwrap._checks.names import refuse
from netwrap._training.context import Context
from netwrap._utils.errors import did_you_mean

_GAN_LOSS = re.compile(r"(train|valid)_(adversarial_|critic_)?loss")
# By scikit-learn's convention, a metric's name ends in "score" if more of it is better.
_SCORER = re.compile(r"make_scorer\((?!neg)\w+_(?P<ending>score|error|loss|deviance)\b")
# A value of unknown meaning is taken to be backwards if it gets worse at each of the first
# validations, while the loss falls at each, and in all to this share of its first value.
_FIRST_VALIDATIONS = 5
_CLEARLY_LOWER = 0.8


class Monitor:
    """Reads a value at each validation that gives it, and otherwise once an epoch."""

    def __init__(self, ctx: Context, owner: str, name: Any, mode: Any) -> None:
        if not isinstance(name, str):
            raise ValueError(f"{owner}'s monitor must be a name in the history, got {name!r}.")
        if mode not in ("auto", "min", "max"):
            raise ValueError(f"{owner}'s mode must be 'auto', 'min' or 'max', got {mode!r}.")
        self.owner, self.name = owner, name
        names = ctx.history_entries
        # Whether a metric gives one value or several shows only once it has run.
        stems = [each[:-1] for each in names or () if each.endswith("_*")]
        is_part = name.startswith(tuple(stems)) and name not in (names or ())
        if names is not None and name not in names and not is_part:
            raise self._missing(names)
        if ctx.task == "generation" and _GAN_LOSS.fullmatch(name):
            refuse(
                ctx.params,
                "gan_monitor",
                f"{owner} monitors {name!r}, which in a GAN moves with the critic and does not "
                "measure the samples. Set scoring=NeuralNetGAN.score and monitor 'valid_score'.",
            )
        self.mode = self._direction(ctx, is_part) if mode == "auto" else mode
        better = None if is_part else _known_direction(ctx, name)
        if better not in (None, self.mode):
            self._refuse_direction(ctx, f"{'more' if better == 'max' else 'less'} is better")
        self._is_direction_open = better is None and ctx.task != "generation"
        self._first: list[tuple[float, float]] = []  # values, each with its validation's loss
        self._validated_in = 0
        self._seen = names is not None and not is_part and f"{name}_" not in stems

    def after_validation(self, ctx: Context, scores: dict[str, float]) -> float | None:
        """Return the value if this validation gave it."""
        if self.name not in scores:
            return None
        self._validated_in = ctx.epoch
        value = self._number(scores[self.name])
        self._compare_with_loss(ctx, value, scores.get("valid_loss"))
        return value

    def after_epoch(self, ctx: Context) -> float | None:
        """Return the epoch's value, unless a validation gave it or the epoch has none."""
        row = ctx.history[-1]
        if self._validated_in == ctx.epoch:
            return None
        if self.name in row:
            value = self._number(row[self.name])
            self._compare_with_loss(ctx, value, row.get("valid_loss"))
            return value
        if not self._seen and not any(self.name in earlier for earlier in ctx.history):
            raise self._missing(list(row))
        return None

    def improves(self, value: float, best: float | None, min_delta: float = 0) -> bool:
        """Tell whether `value` beats `best` by more than `min_delta`."""
        if best is None or not math.isfinite(value):
            return math.isfinite(value)
        return (best - value if self.mode == "min" else value - best) > min_delta

    def _compare_with_loss(self, ctx: Context, value: float, loss: float | None) -> None:
        """Refuse a measure of the validation rows that gets worse whenever their loss improves."""
        if loss is None or not (self._is_direction_open and comes_from_validation(self.name)):
            return
        self._first.append((value, loss))
        if len(self._first) < _FIRST_VALIDATIONS:
            return
        self._is_direction_open = False
        values, losses = zip(*self._first, strict=True)
        worsens = all(self.improves(earlier, later) for earlier, later in pairwise(values))
        loss_falls = all(later < earlier for earlier, later in pairwise(losses))
        if worsens and loss_falls and losses[-1] < _CLEARLY_LOWER * losses[0]:
            self._refuse_direction(
                ctx,
                f"it went from {values[0]:.3g} to {values[-1]:.3g} while valid_loss fell from "
                f"{losses[0]:.3g} to {losses[-1]:.3g}",
            )

    def _refuse_direction(self, ctx: Context, evidence: str) -> None:
        wanted, other = ("highest", "min") if self.mode == "max" else ("lowest", "max")
        remedy = f"Give it mode={other!r}."
        if ctx.mode_of(self.name) == self.mode == "max":
            remedy += " Or negate the scorer, as searches need, by greater_is_better."
        refuse(
            ctx.params,
            "monitor_direction",
            f"{self.owner} looks for the {wanted} {self.name!r}, but {evidence}. So it would take "
            f"the worst model for the best. {remedy}",
        )

    def _number(self, value: Any) -> float:
        self._seen = True
        try:
            return math.nan if value is None else float(value)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{self.owner} monitors {self.name!r}, which must be a number; got {value!r}."
            ) from error

    def _direction(self, ctx: Context, is_part: bool) -> str:
        if not is_part and (found := ctx.mode_of(self.name)):  # a class may be called "loss"
            return found
        raise ValueError(
            f"{self.owner} cannot tell whether a lower or a higher {self.name!r} is better. "
            "Pass mode='min' or mode='max'."
        )

    def _missing(self, names: list[str]) -> ValueError:
        names = [name for name in names if not name.endswith("_*")]
        hint = did_you_mean(self.name, names)
        if self.name.startswith("val_"):  # Keras's and Lightning's; it has held out no rows
            hint = f" Did you mean {self.name.replace('val', 'valid', 1)!r}?"
        return ValueError(
            f"{self.owner} monitors {self.name!r}, which this fit does not record. It records "
            f"{', '.join(names)}.{hint} scoring='accuracy', say, adds valid_accuracy."
        )


def _known_direction(ctx: Context, name: str) -> str | None:
    """Tell which way a loss or a scorer is better; `None` if only the user knows."""
    if ctx.mode_of(name) != "max":
        return ctx.mode_of(name)
    scoring, key = ctx.params["scoring"], name.removeprefix("valid_")
    if isinstance(scoring, Mapping):
        scorer = scoring.get(key)
    elif key == "score":
        listed = scoring if isinstance(scoring, list | tuple | set) else [scoring]
        scorer = next(filter(callable, listed), None)
    else:
        scorer = key
    if isinstance(scorer, str):  # all of scikit-learn's named scorers are maximized
        return "max"
    shown = repr(scorer)  # the one public view of a scorer's metric and sign
    match = _SCORER.match(shown)
    if match is None:
        return None
    is_negated = "greater_is_better=False" in shown
    return "max" if (match["ending"] == "score") != is_negated else "min"


def comes_from_validation(name: Any) -> bool:
    """Tell whether monitoring `name` needs held-out rows."""
    return isinstance(name, str) and name.startswith("valid_")
