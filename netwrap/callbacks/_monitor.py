"""Following one value of the history: its name, its direction and its best so far."""

import math
import re
from collections.abc import Mapping
from typing import Any

from netwrap._training.context import Context
from netwrap._utils.errors import did_you_mean, warn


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
        if ctx.task == "generation" and name in ("train_loss", "valid_loss"):
            warn(
                f"{owner} monitors {name!r}, which in a GAN moves with the critic and does not "
                "measure the samples. Set scoring=NeuralNetGAN.score and monitor 'valid_score'."
            )
        self.mode = self._direction(ctx, is_part) if mode == "auto" else mode
        if remedy := _remedy_if_backwards(ctx, name, self.mode):
            warn(f"{owner} takes the worst {name!r} for the best. {remedy}")
        self._validated_in = 0
        self._seen = names is not None and not is_part and f"{name}_" not in stems

    def after_validation(self, ctx: Context, scores: dict[str, float]) -> float | None:
        """Return the value if this validation gave it."""
        if self.name not in scores:
            return None
        self._validated_in = ctx.epoch
        return self._number(scores[self.name])

    def after_epoch(self, ctx: Context) -> float | None:
        """Return the epoch's value, unless a validation gave it or the epoch has none."""
        row = ctx.history[-1]
        if self._validated_in == ctx.epoch:
            return None
        if self.name in row:
            return self._number(row[self.name])
        if not self._seen and not any(self.name in earlier for earlier in ctx.history):
            raise self._missing(list(row))
        return None

    def improves(self, value: float, best: float | None, min_delta: float = 0) -> bool:
        """Tell whether `value` beats `best` by more than `min_delta`."""
        if best is None or not math.isfinite(value):
            return math.isfinite(value)
        return (best - value if self.mode == "min" else value - best) > min_delta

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


def _remedy_if_backwards(ctx: Context, name: str, mode: str) -> str | None:
    if (name, mode) == ("valid_loss", "max"):
        return "Leave out mode='max', or monitor a score."
    if name.startswith("valid_neg_") and mode == "min":
        return "Leave out mode='min': the score is already negated."
    scoring = ctx.params["scoring"]
    scorer = scoring.get(name.removeprefix("valid_")) if isinstance(scoring, Mapping) else None
    shown = repr(scoring if name == "valid_score" and scorer is None else scorer)
    # scikit-learn names so the metrics of which less is better.
    is_error = re.search(r"make_scorer\(\w+_(error|loss|deviance)\b", shown)
    if mode == "max" and is_error and "greater_is_better=False" not in shown:
        return "Give make_scorer greater_is_better=False."
    return None


def comes_from_validation(name: Any) -> bool:
    """Tell whether monitoring `name` needs held-out rows."""
    return isinstance(name, str) and name.startswith("valid_")
