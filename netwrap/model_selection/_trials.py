"""Each candidate on each split, as a fit of the net on what the earlier steps give it."""

import itertools
from collections.abc import Hashable, Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any, cast

import joblib
import numpy as np
import torch
from scipy.sparse import issparse
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.utils import _safe_indexing, get_tags, indexable

from netwrap._estimators.watching import is_watched
from netwrap._model.seeds import draw_seed
from netwrap._packs.eligibility import is_net
from netwrap._packs.fits import Fit, Unpackable, held_bytes, keeping_interrupts, params_key, timing
from netwrap._packs.many import examine, fit_many
from netwrap.model_selection._pipelines import configured, ending_in, fit_earlier_steps, last_step


@dataclass(eq=False, kw_only=True)
class Trial(Fit):
    """One candidate on one split."""

    candidate: int
    split: int
    setting: int  # the first candidate with the same earlier steps
    family: int  # the first candidate that can share its run
    pending: BaseEstimator | None  # the whole estimator, until it has trained or is left alone
    fitted: BaseEstimator | None = None
    scores_training_rows: bool = False


def list_trials(base: BaseEstimator, grid: Iterable, n_splits: int, watched: bool) -> Iterator:
    """Yield the trials of the numbered candidates in scikit-learn's order, and draw their seeds."""
    first: dict[Hashable, int] = {}
    for number, parameters in grid:
        estimator = configured(base, parameters)
        prefix, net = last_step(estimator)
        steps = params_key({k: v for k, v in parameters.items() if not k.startswith(prefix)})
        why, family = examine(net)
        if watched or is_watched(estimator) or is_watched(net):
            estimator, why = None, "scikit-learn callbacks watch each fit"
        elif not is_net(net) or get_tags(estimator).input_tags.pairwise:
            estimator, why = None, why or "X is pairwise"
        setting, family = (first.setdefault(key, number) for key in (steps, (steps, family)))
        for split in range(n_splits):
            where = {"candidate": number, "split": split, "setting": setting, "family": family}
            trial = Trial(net, {}, name=f"candidate {number}", why=why, pending=estimator, **where)
            if is_net(net) and net.random_state is None:
                trial.generator_state = torch.get_rng_state()
                draw_seed(None)
            yield trial


def fit_trials(trials: list[Trial], data: dict, splits: list, alone: bool) -> Iterator[Trial]:
    """Train `trials` on their rows of `data`, the arguments of the whole estimator's `fit`."""
    for trial in cast(Iterator[Trial], fit_many(_with_data(trials, data, splits), alone=alone)):
        trial.fitted = ending_in(trial.pending, trial.net) if trial.done else None
        trial.pending, trial.data = None, {}
        yield trial


def _with_data(trials: list[Trial], data: dict, splits: list) -> Iterator[Trial]:
    """Fit the earlier steps. A fold is kept for its later trials if `working_memory` has room."""
    later: dict[Hashable, list[Trial]] = {}
    kept: dict[Hashable, tuple[BaseEstimator, dict]] = {}
    for trial in trials:
        later.setdefault((trial.setting, trial.split), []).append(trial)
    for fold, group in itertools.groupby(trials, key=lambda trial: (trial.setting, trial.split)):
        batch = list(group)
        try:
            if fold not in kept:
                with timing(later[fold]), keeping_interrupts():
                    kept[fold] = _fit_fold(batch[0], _rows(data, splits[fold[1]]))
        except Exception as error:  # scikit-learn meets it again, and applies `error_score`
            for trial in batch:
                trial.pending = None
                trial.why = str(error) if type(error) is Unpackable else "an earlier step failed"
            continue
        for trial in batch:
            trial.pending, trial.data = kept[fold]
        del later[fold][: len(batch)]
        mebibytes = sum(held_bytes(rows) for _, rows in kept.values()) / 2**20
        if not later[fold] or mebibytes > get_config()["working_memory"]:
            del kept[fold]
        yield from batch


def _fit_fold(trial: Trial, rows: dict[str, Any]) -> tuple[BaseEstimator, dict]:
    """Fit the earlier steps on a fold's rows."""
    if not (trial.scores_training_rows and last_step(trial.pending)[0]):
        return fit_earlier_steps(trial.pending, rows)
    before = _digest(rows)
    fitted = fit_earlier_steps(trial.pending, rows)
    # scikit-learn scores the very rows that it has fitted on, as a step with copy=False left them.
    if _digest(rows) != before:
        raise Unpackable("an earlier step changes the training rows, which are scored too")
    return fitted


def _digest(rows: dict[str, Any]) -> str:
    X = rows["X"]
    # Reading a sparse matrix may sort it and set its flags, which changes no value.
    return joblib.hash([np.sort(X.tocoo().data) if issparse(X) else X, rows["y"]])


def _rows(data: dict[str, Any], split: tuple) -> dict[str, Any]:
    """Select the training rows of each argument that is as long as `X`."""

    def length(x: Any) -> tuple[int, ...]:
        return x.shape[:1] if hasattr(x, "shape") else (len(x),) if isinstance(x, Sized) else ()

    per_row = {k: v for k, v in data.items() if length(v) == length(data["X"])}
    return data | {k: _safe_indexing(indexable(v)[0], split[0]) for k, v in per_row.items()}
