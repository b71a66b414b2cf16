"""Which way a value of the history is better."""

from collections.abc import Collection


def infer_mode(name: str, score_names: Collection[str]) -> str | None:
    """Return "max" for a scorer's entry, "min" for a loss, and `None` for anything else."""
    if name in score_names:  # scikit-learn's scorers, "neg_log_loss" included
        return "max"
    words = name.split("_")
    return "min" if words[-1] == "loss" and "neg" not in words else None
