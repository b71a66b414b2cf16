"""Refusing a file whose entries are missing, or are not what they should be."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

_SIGNS_OF_DAMAGE = (LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)
_FLAGS = """multilabel exclusive one_vs_rest log_rates class_targets has_floats is_probed
    row_wise_outputs row_wise_loss stopped scaled shares_scale stays_positive keeps_threshold
    awaits_scale splits_at_random""".split()  # noqa: SIM905
_TABLES = "task schema features progress layers components attributes built optimizers callbacks"
# By name, at the top of a file or among the facts of its task, schema, features and progress.
_TYPES: dict[str, Any] = {
    **dict.fromkeys(_FLAGS, bool),
    **dict.fromkeys(
        (*_TABLES.split(), "callback_attributes", "estimator", "frame_columns", "scalers"), dict
    ),
    "table": dict | None,
    **dict.fromkeys(("history", "probed_shapes"), list),
    **dict.fromkeys(("dtype", "kind", "output"), str),
    **dict.fromkeys(("seed", "step", "frozen_bytes", "n_features_in_"), int),
    **dict.fromkeys(
        ("out_features", "n_columns", "activation_bytes", "restored_epoch"), int | None
    ),
    **dict.fromkeys(("row_shape", "output_shape", "casts", "seen"), tuple | None),
    **dict.fromkeys(("classes", "weight_of_class", "feature_names_in_"), np.ndarray | None),
    **dict.fromkeys(("mean", "scale"), np.ndarray | float),
    **dict.fromkeys(("offsets", "spread_factor"), np.ndarray | None),
    "target_names": list | None,
    "label_mask": str | None,
    "weights_seen": tuple,
    "calibrated_on": float,
    "constant": np.ndarray | bool,
}


def check_types(state: Mapping[str, Any]) -> None:
    """Raise a `TypeError` for an entry of the wrong type."""
    for part in (state, *(state[name] for name in ("task", "schema", "features", "progress"))):
        for name, value in part.items():
            if not isinstance(value, _TYPES.get(name, object)):
                raise TypeError(f"its entry {name!r} is a {type(value).__name__}")
    if not all(isinstance(row, dict) for row in state["history"]):
        raise TypeError("its history is no list of epochs")
    sizes = (*(state["schema"]["row_shape"] or ()), state["task"]["out_features"] or 0)
    if not all(type(n) is int and n >= 0 for n in (*sizes, state["progress"]["seed"])):
        raise TypeError("a size or its seed is no count")


@contextlib.contextmanager
def reading(name: object, *more: type[Exception]) -> Iterator[None]:
    """Report as damage what goes wrong while entries are taken apart."""
    signs: tuple[type[Exception], ...] = (*_SIGNS_OF_DAMAGE, *more)
    try:
        yield
    except signs as error:
        reason = f"it lacks the entry {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{name} is damaged: {reason}.") from error
