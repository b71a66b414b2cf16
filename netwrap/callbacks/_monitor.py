"""Following one value of the history: its name, and which direction is better."""

import math
import re
from collections.abc import Mapping
from itertools import pairwise
from typing import SupportsFloat

from netwrap._checks.catalog import refuse
from netwrap._training.context import Context
from netwrap._utils.errors import did_you_mean
from netwrap.callbacks._rules import check_choice

_GAN_LOSS = re.compile(r"(train|valid)_(adversarial_|critic_)?loss")
# By scikit-learn's convention, a metric's name ends in "score" if more of it is better.
_SCORER = re.compile(r"make_scorer\((?!neg)\w+_(?P<ending>score|error|loss|deviance)\b")
# A value of unknown meaning is taken to be monitored backwards if it gets worse at each of the
# first validations, while the loss falls at each, and in all to this share of its first value.
_FIRST_VALIDATIONS = 5
_CLEARLY_LOWER = 0.8


class Monitor:
    """Reads a value at each validation that gives it, and otherwise once an epoch.

    `owner` is the name of the callback, for errors. `mode` is "min", "max" or "auto".
    """

    def __init__(self, ctx: Context, owner: str, name: str, mode: str) -> None:
        if not isinstance(name, str):
            raise ValueError(f"{owner}'s monitor must be a name in the history, got {name!r}.")
        check_choice(owner, "mode", mode, ("auto", "min", "max"))
        self.owner = owner
        self.name = name

        # A Metric announces "name" and "name_*", as only running it shows whether it gives one
        # value or several. The name of one of several says nothing about its direction: a class
        # may be called "loss".
        announced = ctx.history_entries
        is_one_of_several = False
        is_sure_to_come = False
        if announced is not None:
            prefixes = tuple(each.removesuffix("*") for each in announced if each.endswith("_*"))
            if name in announced:
                is_sure_to_come = f"{name}_" not in prefixes
            elif name.startswith(prefixes):
                is_one_of_several = True
            else:
                raise self._not_recorded(announced)
        self._check_not_gan_loss(ctx)

        self.mode = self._infer_mode(ctx, is_one_of_several) if mode == "auto" else mode
        known_mode = None if is_one_of_several else _known_mode(ctx, name)
        if known_mode is not None and known_mode != self.mode:
            evidence = "more is better" if known_mode == "max" else "less is better"
            self._refuse_direction(ctx, evidence)

        # Whether the first validations still have to confirm the mode.
        self._is_direction_open = known_mode is None and ctx.task != "generation"
        self._first: list[tuple[float, float]] = []  # values, each with its validation's loss
        self._validated_in = 0  # the last epoch in which a validation gave the value
        self._seen = is_sure_to_come  # if so, an epoch without the value is no error

    def after_validation(self, ctx: Context, scores: dict[str, float]) -> float | None:
        """Return the value if this validation gave it."""
        if self.name not in scores:
            return None
        self._validated_in = ctx.epoch
        value = self._as_number(scores[self.name])
        self._compare_with_loss(ctx, value, scores.get("valid_loss"))
        return value

    def after_epoch(self, ctx: Context) -> float | None:
        """Return the epoch's value, unless a validation gave it or the epoch has none."""
        row = ctx.history[-1]
        if self._validated_in == ctx.epoch:
            return None
        if self.name in row:
            value = self._as_number(row[self.name])
            self._compare_with_loss(ctx, value, row.get("valid_loss"))
            return value
        if not self._seen and not any(self.name in earlier for earlier in ctx.history):
            raise self._not_recorded(list(row))
        return None

    def improves(self, value: float, best: float | None, min_delta: float = 0) -> bool:
        """Tell whether `value` beats `best` by more than `min_delta`."""
        if not math.isfinite(value):
            return False
        if best is None:
            return True
        gain = best - value if self.mode == "min" else value - best
        return gain > min_delta

    def _as_number(self, value: SupportsFloat | None) -> float:
        self._seen = True
        try:
            return math.nan if value is None else float(value)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{self.owner} monitors {self.name!r}, which must be a number; got {value!r}."
            ) from error

    def _infer_mode(self, ctx: Context, is_one_of_several: bool) -> str:
        mode = None if is_one_of_several else ctx.mode_of(self.name)
        if mode is None:
            raise ValueError(
                f"{self.owner} cannot tell whether a lower or a higher {self.name!r} is better. "
                "Pass mode='min' or mode='max'."
            )
        return mode

    def _check_not_gan_loss(self, ctx: Context) -> None:
        if ctx.task == "generation" and _GAN_LOSS.fullmatch(self.name):
            refuse(
                ctx.params,
                "gan_monitor",
                f"{self.owner} monitors {self.name!r}, which in a GAN moves with the critic and "
                "does not measure the samples. Set scoring=NeuralNetGAN.score and monitor "
                "'valid_score'.",
            )

    def _compare_with_loss(self, ctx: Context, value: float, loss: float | None) -> None:
        """Refuse a measure of the validation rows that gets worse whenever their loss improves."""
        if loss is None or not self._is_direction_open or not comes_from_validation(self.name):
            return
        self._first.append((value, loss))
        if len(self._first) < _FIRST_VALIDATIONS:
            return
        self._is_direction_open = False
        values, losses = zip(*self._first, strict=True)
        value_worsens = all(self.improves(earlier, later) for earlier, later in pairwise(values))
        loss_falls = all(later < earlier for earlier, later in pairwise(losses))
        if value_worsens and loss_falls and losses[-1] < _CLEARLY_LOWER * losses[0]:
            self._refuse_direction(
                ctx,
                f"it went from {values[0]:.3g} to {values[-1]:.3g} while valid_loss fell from "
                f"{losses[0]:.3g} to {losses[-1]:.3g}",
            )

    def _refuse_direction(self, ctx: Context, evidence: str) -> None:
        if self.mode == "max":
            sought = "highest"
            remedy = "Give it mode='min'."
            if ctx.mode_of(self.name) == "max":  # it is one of `scoring`
                remedy += " Or negate the scorer, as searches need, by greater_is_better."
        else:
            sought = "lowest"
            remedy = "Give it mode='max'."
        refuse(
            ctx.params,
            "monitor_direction",
            f"{self.owner} looks for the {sought} {self.name!r}, but {evidence}. So it would take "
            f"the worst model for the best. {remedy}",
        )

    def _not_recorded(self, names: list[str]) -> ValueError:
        names = [name for name in names if not name.endswith("_*")]
        hint = did_you_mean(self.name, names)
        # "val_" is Keras's and Lightning's prefix. It has not made the fit hold out rows, so the
        # name that was meant is not among the recorded ones.
        if self.name.startswith("val_"):
            hint = f" Did you mean {self.name.replace('val', 'valid', 1)!r}?"
        return ValueError(
            f"{self.owner} monitors {self.name!r}, which this fit does not record. It records "
            f"{', '.join(names)}.{hint} scoring='accuracy', say, adds valid_accuracy."
        )


def comes_from_validation(name: object) -> bool:
    """Tell whether monitoring `name` needs held-out rows."""
    return isinstance(name, str) and name.startswith("valid_")


def _known_mode(ctx: Context, name: str) -> str | None:
    """Tell which way a loss or a scorer is better; `None` if only the user knows."""
    mode = ctx.mode_of(name)
    if mode != "max":
        return mode
    # The history maximizes every scorer, but the user may have forgotten to negate an error.
    scorer = _find_scorer(ctx.params["scoring"], name.removeprefix("valid_"))
    if isinstance(scorer, str):  # all of scikit-learn's named scorers are maximized
        return "max"
    description = repr(scorer)  # the one public view of a scorer's metric and sign
    match = _SCORER.match(description)
    if match is None:
        return None
    metric_is_maximized = match["ending"] == "score"
    is_negated = "greater_is_better=False" in description
    return "max" if metric_is_maximized != is_negated else "min"


def _find_scorer(scoring: object, key: str) -> object:
    """Return the scorer, or its name, that the history records as `valid_<key>`."""
    if isinstance(scoring, Mapping):
        return scoring.get(key)
    if key != "score":
        return key
    # A callable without a name is recorded as "score".
    scorers = scoring if isinstance(scoring, list | tuple | set) else [scoring]
    return next(filter(callable, scorers), None)
