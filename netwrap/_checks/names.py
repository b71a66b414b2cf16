"""The names of all checks, and the error that each ends in."""

from collections.abc import Mapping
from typing import Any, TypeVar

from netwrap._utils.errors import did_you_mean
from netwrap._utils.params import Parameters

Estimator = TypeVar("Estimator", bound=Parameters)

# docs/promises.md describes each.
NAMES = (
    # On the dry run, before the first step. `catalog.py` has the functions of these names.
    "softmax_axis",
    "output_kind",
    "class_order",
    "collate_order",
    "collate_shift",
    "merged_ids",
    "void_label",
    "masked_labels",
    "unregistered_weights",
    "no_gradient",
    "batch_first",
    "one_sided_logit",
    "broadcast",
    "ignored_class",
    "double_softmax",
    "single_column",
    "shifted_labels",
    "weighted_criterion",
    "negative_targets",
    "untrained_output",
    "target_scale",
    "output_range",
    # When rows are held out: `leaks.py` and `pipelines.py`.
    "time_order",
    "oversampling",
    "untransformed_rows",
    # Where their evidence first appears: in the loop, a callback, an ensemble or `save`.
    "own_step",
    "same_start",
    "batch_settings",
    "eval_dropout",
    "monitor_direction",
    "gan_monitor",
    "schedule_length",
    "augment_targets",
    "augment_scale",
    "extra_rows_scale",
    "unused_method",
    "overridden_method",
    "unsaved_state",
    "averaged_weights",
)


def is_skipped(params: Mapping[str, Any], name: str) -> bool:
    """Tell whether an estimator's parameters turn the check `name` off."""
    assert name in NAMES, name
    skipped = params.get("skip_checks") or ()
    return skipped == "all" or name in skipped


def refuse(params: Mapping[str, Any], name: str, cause_and_remedy: str) -> None:
    """Raise the error of the check `name`, unless the estimator's parameters turn it off."""
    if not is_skipped(params, name):
        raise ValueError(f"{cause_and_remedy} If it is meant, set skip_checks=[{name!r}]")


def also_skipping(net: Estimator, skip_checks: Any) -> Estimator:
    """Add a wrapper's `skip_checks` to those of its own copy of a net."""
    check_names(skip_checks)
    if not skip_checks:
        return net
    own = net.get_params().get("skip_checks") or []
    check_names(own)
    both = "all" if "all" in (own, skip_checks) else [*own, *skip_checks]
    return net.set_params(skip_checks=both)


def check_names(skip_checks: object) -> None:
    """Refuse a value of `skip_checks` that names no checks."""
    if skip_checks is None or (isinstance(skip_checks, str) and skip_checks == "all"):
        return
    if not isinstance(skip_checks, list | tuple | set | frozenset):
        raise ValueError(
            f"skip_checks must be a list of names, 'all' or None, got {skip_checks!r}."
        )
    for name in skip_checks:
        if name not in NAMES:
            hint = did_you_mean(str(name), NAMES) or f" The checks are {', '.join(NAMES)}."
            raise ValueError(f"skip_checks has {name!r}, which is no check.{hint}")
