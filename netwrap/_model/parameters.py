"""The one table of the estimators' parameters: what each accepts, and what depends on it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, TypeGuard

import numpy as np

from netwrap._utils.params import same_value, stock_defaults
from netwrap._utils.types import Params


@dataclass(frozen=True)
class Rule:
    """The values that a parameter accepts."""

    description: str  # completes "<name> must be ..."
    accepts: Callable[[object], bool]

    def or_one_of(self, *options: str | None) -> "Rule":
        """Return a rule that also accepts these words, or `None`."""
        listed = one_of(*options)
        return Rule(
            f"{self.description} or {listed.description}",
            lambda value: listed.accepts(value) or self.accepts(value),
        )

    def check(self, name: str, value: object) -> None:
        """Refuse a value that breaks the rule."""
        if not self.accepts(value):
            raise ValueError(f"{name} must be {self.description}, got {value!r}.")


def one_of(*options: str | None) -> Rule:
    """Return a rule that accepts only these words, or `None`."""
    return Rule(
        " or ".join(map(repr, options)),
        # The type is asked first, as an array would compare entry by entry.
        lambda value: isinstance(value, str | None) and value in options,
    )


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _is_count(value: object) -> bool:
    return _is_number(value) and isinstance(value, Integral) and value > 0


def _is_split(value: object) -> bool:
    if _is_number(value):
        return 0 < value < 1
    return hasattr(value, "split") and not isinstance(value, str)


def _are_groups(value: object) -> bool:
    if not isinstance(value, list | tuple):
        return False
    are_pairs = all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in value)
    return are_pairs and all(isinstance(options, Mapping) for _, options in value)


def _are_levels(value: Any) -> bool:
    if np.ndim(value) != 1 or len(value) == 0 or not all(map(_is_number, value)):
        return False
    return bool(min(np.diff([0, *value, 1])) > 0)


def _are_loss_weights(value: object) -> bool:
    return isinstance(value, Mapping) and all(map(NOT_NEGATIVE.accepts, value.values()))


ANYTHING = Rule("anything", lambda value: True)  # it is checked where it is used
COUNT = Rule("a positive integer", _is_count)
FLAG = Rule("True or False", lambda value: isinstance(value, bool | np.bool_))
POSITIVE = Rule("a positive number", lambda value: _is_number(value) and value > 0)
NOT_NEGATIVE = Rule("a number of 0 or more", lambda value: _is_number(value) and value >= 0)
_AXIS = Rule("1 or -1", lambda value: _is_number(value) and value in (1, -1))
_DICT = Rule("a dict", lambda value: isinstance(value, Mapping))
_GROUPS = Rule("a list of (pattern, options) pairs", _are_groups)
_LABEL = Rule("a label", lambda value: isinstance(value, str) or _is_number(value))
_LEVELS = Rule("a rising list of numbers between 0 and 1", _are_levels)
_LOSS_WEIGHTS = Rule("a dict of numbers of 0 or more", _are_loss_weights)
_SPLIT = Rule("a fraction between 0 and 1 or a scikit-learn splitter", _is_split)
_VERBOSITY = Rule("0, 1 or 2", lambda value: isinstance(value, Integral) and int(value) >= 0)
_PRECISIONS = one_of("auto", "32", "64", "bf16-mixed", "16-mixed")
_PRECISION = Rule(_PRECISIONS.description, lambda value: _PRECISIONS.accepts(str(value)))


@dataclass(frozen=True)
class Parameter:
    """One row of the table. Each default is the safe answer, which costs at most time."""

    rule: Rule = ANYTHING
    # Whether a fit that sets it can train in a pack, with others of a search. A pack takes its
    # own steps, so it knows nothing of a parameter that only `Stepper` reads.
    packs: bool = False
    # Whether `partial_fit` and a warm start take over a new value. If not, they refuse it.
    may_change: bool = False
    # Whether it is part of a checkpoint folder's name. If not, a fit with another value resumes.
    names_checkpoint: bool = True
    # Whether predicting may need it. If not, `netwrap.load` opens a file that could not hold it.
    predicts: bool = True
    # Whether a captured step may update the weights by itself, in a fit that sets it. That skips
    # what `Stepper` does between the backward pass and the update. A row that packs allows it too.
    fuses_update: bool = False


# "name__*" stands for the parameters with that prefix which have no row of their own.
PARAMETERS: dict[str, Parameter] = {
    # Components
    "module": Parameter(packs=True),
    "module__*": Parameter(packs=True),
    "criterion": Parameter(packs=True),
    "criterion__*": Parameter(packs=True),
    "loss_weights": Parameter(_LOSS_WEIGHTS.or_one_of(None), may_change=True, fuses_update=True),
    # Optimizers
    "optimizer": Parameter(packs=True, predicts=False),
    "optimizer__*": Parameter(packs=True, may_change=True, predicts=False),
    "lr": Parameter(NOT_NEGATIVE.or_one_of(None), packs=True, may_change=True, predicts=False),
    "param_groups": Parameter(_GROUPS.or_one_of(None), packs=True, predicts=False),
    # The critic
    "critic": Parameter(fuses_update=True),
    "critic__*": Parameter(fuses_update=True),
    "distance": Parameter(fuses_update=True),
    "distance__*": Parameter(fuses_update=True),
    "critic_optimizer": Parameter(predicts=False, fuses_update=True),
    "critic_optimizer__*": Parameter(may_change=True, predicts=False, fuses_update=True),
    "critic_steps": Parameter(COUNT, may_change=True, fuses_update=True),
    "adversarial_weight": Parameter(NOT_NEGATIVE, may_change=True, fuses_update=True),
    "latent_dim": Parameter(COUNT, fuses_update=True),
    # What targets and outputs mean
    "class_weight": Parameter(
        _DICT.or_one_of("balanced", None), packs=True, may_change=True, predicts=False
    ),
    "output": Parameter(one_of("auto", "logits", "probabilities"), packs=True),
    "classes": Parameter(packs=True),
    "ignore_label": Parameter(_LABEL.or_one_of(None), packs=True),
    "class_axis": Parameter(_AXIS.or_one_of("auto"), packs=True),
    "quantiles": Parameter(_LEVELS.or_one_of(None), packs=True),
    "scale_target": Parameter(FLAG.or_one_of("auto"), packs=True),
    # Inputs
    "input_dtype": Parameter(one_of("auto", "float", "keep"), packs=True),
    "categorical_features": Parameter(packs=True),
    "text_features": Parameter(packs=True),
    "allow_nan": Parameter(FLAG, packs=True, may_change=True),
    # Batches
    "batch_size": Parameter(COUNT.or_one_of(None), packs=True, may_change=True),
    "shuffle": Parameter(FLAG, packs=True, may_change=True),
    "batch_groups": Parameter(FLAG, may_change=True, fuses_update=True),
    "predict_batch_size": Parameter(COUNT.or_one_of("auto", None), packs=True, may_change=True),
    "max_batches_per_epoch": Parameter(COUNT.or_one_of(None), packs=True, may_change=True),
    "loader__*": Parameter(may_change=True, fuses_update=True),
    "loader__drop_last": Parameter(packs=True, may_change=True),
    "loader__pin_memory": Parameter(may_change=True, names_checkpoint=False, fuses_update=True),
    "loader__prefetch_factor": Parameter(
        may_change=True, names_checkpoint=False, fuses_update=True
    ),
    "loader__timeout": Parameter(may_change=True, names_checkpoint=False, fuses_update=True),
    # Steps and epochs
    "accumulate_batches": Parameter(COUNT, may_change=True),
    "clip_grad_norm": Parameter(POSITIVE.or_one_of(None), packs=True, may_change=True),
    "max_epochs": Parameter(
        COUNT.or_one_of("auto"), packs=True, may_change=True, names_checkpoint=False
    ),
    "random_state": Parameter(packs=True, may_change=True),
    "warm_start": Parameter(FLAG, packs=True, may_change=True, names_checkpoint=False),
    # Validation and callbacks
    "valid_split": Parameter(
        _SPLIT.or_one_of("auto", None), packs=True, may_change=True, predicts=False
    ),
    "validate_every_steps": Parameter(COUNT.or_one_of(None), may_change=True, fuses_update=True),
    "scoring": Parameter(packs=True, may_change=True, predicts=False),
    "callbacks": Parameter(packs=True, may_change=True, predicts=False),
    "callbacks__*": Parameter(packs=True, may_change=True, predicts=False),
    # Where, how fast and how visibly a fit runs
    "device": Parameter(packs=True, may_change=True, names_checkpoint=False),
    "precision": Parameter(_PRECISION, packs=True, may_change=True),  # if the weights' type stays
    "compile": Parameter(  # it packs unless it is true
        FLAG.or_one_of("auto"),
        packs=True,
        may_change=True,
        names_checkpoint=False,
    ),
    "distributed": Parameter(FLAG, may_change=True, names_checkpoint=False, fuses_update=True),
    "skip_checks": Parameter(packs=True, may_change=True, names_checkpoint=False),
    "verbose": Parameter(_VERBOSITY, may_change=True, names_checkpoint=False, fuses_update=True),
}

# A parameter that the user's subclass adds. Only the subclass's own code reads it, which
# packs look at by themselves.
_OF_A_SUBCLASS = Parameter(packs=True, may_change=True)


def describe_parameter(estimator_type: type, name: str) -> Parameter:
    """Return the row of one of an estimator's parameters, plain or prefixed."""
    prefix, separator, _ = name.partition("__")
    if prefix != "loader" and prefix not in stock_defaults(estimator_type):
        return _OF_A_SUBCLASS
    if name in PARAMETERS:
        return PARAMETERS[name]
    if separator:
        return PARAMETERS.get(f"{prefix}__*", Parameter())
    return Parameter()


def setting_that_needs_plain_updates(estimator_type: type, params: Params) -> str | None:
    """Name a parameter that is set, and of which the table does not say that updates may fuse."""
    return first_setting(estimator_type, params, unless=lambda row: row.packs or row.fuses_update)


def first_setting(
    estimator_type: type, params: Params, *, unless: Callable[[Parameter], bool]
) -> str | None:
    """Name the first parameter that is set, leaving out those whose row `unless` accepts."""
    defaults = stock_defaults(estimator_type)
    for name, value in params.items():
        if unless(describe_parameter(estimator_type, name)):
            continue
        # A prefixed one, such as `loader__sampler`, has no default.
        if name not in defaults or not same_value(value, defaults[name]):
            return name
    return None
