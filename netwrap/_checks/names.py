"""The names of all checks, and the error that each ends in."""

from collections.abc import Mapping
from typing import Any

from netwrap._utils.errors import did_you_mean

NAMES = (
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
