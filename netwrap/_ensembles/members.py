"""Finding an ensemble's checkpoints, and giving each its weight."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import clone

from netwrap._estimators.base import BaseNet
from netwrap._history.direction import infer_mode
from netwrap._model.validation import build_scorers
from netwrap.callbacks._checkpoint import BEST


def load_members(estimator: BaseNet, checkpoints: Any) -> dict[Path, BaseNet]:
    """Load a copy of `estimator` from each file, and each checkpoint only once."""
    entries = [checkpoints] if isinstance(checkpoints, str | os.PathLike) else checkpoints
    paths = dict.fromkeys(path for entry in entries for path in _files(entry))
    if not paths:
        raise ValueError("checkpoints is empty: name at least one file or folder.")
    members = {path: clone(estimator).load(path) for path in paths}
    epochs = {_moment(path, member) for path, member in members.items() if path.name != BEST}
    return {
        path: member
        for path, member in members.items()
        if path.name != BEST or _moment(path, member) not in epochs
    }


def _moment(path: Path, member: BaseNet) -> tuple[Path, int, int]:
    progress = member._fitted().progress
    return path.parent, progress.seed, progress.step


def _files(entry: str | os.PathLike[str]) -> list[Path]:
    named = os.path.expanduser(entry)
    matches = [named] if os.path.exists(named) else sorted(glob.glob(named, recursive=True))
    files: list[Path] = []
    for path in map(Path, matches):
        files += sorted(path.rglob("*.pt")) if path.is_dir() else [path]
    if not files:
        raise FileNotFoundError(
            f"No checkpoint at {named!r}: it must be a file, a folder with .pt files in or below "
            "it, or a pattern that matches some."
        )
    return [Path(os.path.normpath(path)) for path in files]


def given_weights(weights: Any, paths: Sequence[Path]) -> np.ndarray:
    """Check the weights that the user listed."""
    try:
        values = np.array(weights, np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"weights must be 'uniform', 'score' or a list of numbers, got {weights!r}."
        ) from error
    if values.shape != (len(paths),):
        raise ValueError(
            f"weights={weights!r} must have one number for each of the {len(paths)} checkpoints: "
            f"{[str(path) for path in paths]}."
        )
    if not np.isfinite(values).all() or values.min() < 0 or not values.any():
        raise ValueError(f"weights must be 0 or more, and not all 0; got {weights!r}.")
    return values


def score_weights(members: dict[Path, BaseNet], monitor: str, mode: str) -> np.ndarray:
    """Weigh by a gain, or by the inverse of a cost."""
    scores = np.array([_stored_score(path, member, monitor) for path, member in members.items()])
    if mode not in ("auto", "min", "max"):
        raise ValueError(f"mode must be 'auto', 'min' or 'max', got {mode!r}.")
    better = _direction(monitor, next(iter(members.values()))) if mode == "auto" else mode
    if better is None:
        raise ValueError(f"Is a higher {monitor!r} better? Say so with mode='max' or mode='min'.")
    if better == "max" and scores.min() >= 0:
        return scores if scores.any() else np.ones(len(scores))
    costs = scores if better == "min" else -scores  # scikit-learn's neg_* scores are costs
    if costs.min() < 0:
        raise ValueError(
            f"The stored {monitor!r} values {scores.tolist()} give no weights, as some are "
            "negative. Monitor another score, or list the weights."
        )
    return costs.min() / costs if costs.all() else (costs == 0).astype(np.float64)


def _direction(monitor: str, member: BaseNet) -> str | None:
    from sklearn.metrics import get_scorer_names  # slow to import

    scorers = [*build_scorers(member.scoring), *get_scorer_names()]
    return infer_mode(monitor, [f"valid_{name}" for name in scorers])


def epoch_of(member: BaseNet) -> int:
    """Return the epoch that the weights are from: the last, unless a better one was restored."""
    return int(member._fitted().progress.restored_epoch or member.n_iter_)


def _stored_score(path: Path, member: BaseNet, monitor: str) -> float:
    row = member.history_[epoch_of(member) - 1] if member.history_ else {}
    if not isinstance(row.get(monitor), int | float):
        raise ValueError(
            f"weights='score' needs {monitor!r}, but the epoch stored in {path} has only "
            f"{[name for name, value in row.items() if value is not None]}. Set monitor to one of "
            "these, or train with validation."
        )
    return float(row[monitor])
