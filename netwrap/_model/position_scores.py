"""Scoring labels per token or pixel: scikit-learn's scorers see those that are not ignored."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin

from netwrap._data.batch import Batch
from netwrap._data.columns import on_host
from netwrap._data.source import Source
from netwrap._model.means import Observer, Output
from netwrap._model.validation import Scorers, Validation
from netwrap._tasks.general import Task
from netwrap._tasks.positions import PositionLabels
from netwrap._utils.accumulators import Collector
from netwrap._utils.errors import ignoring_warnings
from netwrap._utils.workers import ALONE, Workers


def validation_for(
    task: Task, source: Source, scorers: Scorers, workers: Workers = ALONE
) -> Validation:
    """Return the validation that suits the task."""
    kind = PositionValidation if isinstance(task, PositionLabels) and scorers else Validation
    return kind(task, source, scorers, workers)


class PositionValidation(Validation):
    """Keeps a predicted label for each position; its probabilities only if a scorer needs them.

    A plain function gets the estimator and the rows as they are, and predicts again.
    """

    task: PositionLabels
    collects_targets = False

    @contextlib.contextmanager
    def observed(self, others: Sequence[Observer]) -> Iterator[None]:
        self._kept = Collector()
        with super().observed(others):
            yield

    def _observe(self, batch: Batch, output: Output) -> None:
        if "y_pred" not in output:
            raise ValueError("Scores of tokens or pixels need 'y_pred' from the validation step.")
        shares, y = self.task.counted_probabilities(output["y_pred"], batch.y)
        weight = batch.weight
        if weight is not None:
            weight = weight.repeat_interleave((batch.y >= 0).flatten(1).sum(1))
        predicted = shares if self._needs_probabilities else shares.argmax(1).int()
        self._kept.update((predicted, y.int(), weight), len(y) if batch.n_rows else 0)

    def _arguments(self, predictor: Callable[[Any], Any]) -> Callable[[Any], tuple[Any, ...]]:
        kept, self._kept = self._kept.compute(), Collector()
        predicted, y, weight = on_host(kept)
        flat = _Predicted(self.task.classes, predicted), None, self.task.classes[y], weight
        return lambda scorer: flat if _is_sklearns(scorer) else (predictor(None), *self._rows)

    @functools.cached_property
    def _needs_probabilities(self) -> bool:
        """Try the scorers on a classifier that gives only labels."""
        classes = self.task.classes
        try:
            with ignoring_warnings():
                for scorer in filter(_is_sklearns, self.scorers.values()):
                    scorer(_Predicted(classes, np.arange(len(classes))), None, classes)
        except Exception:  # each scorer has its own way to miss predict_proba
            return True
        return False


def _is_sklearns(scorer: Any) -> bool:
    return hasattr(scorer, "get_metadata_routing")


class _Predicted(ClassifierMixin, BaseEstimator):
    """A classifier whose answers are known: positions in `classes`, or probabilities."""

    def __init__(self, classes: np.ndarray, known: np.ndarray) -> None:
        self.classes, self.classes_, self.known = classes, classes, known
        if known.ndim == 2:
            self.predict_proba = self._probabilities

    def predict(self, X: None) -> np.ndarray:
        return self.classes[self.known.argmax(1) if self.known.ndim == 2 else self.known]

    def _probabilities(self, X: None) -> np.ndarray:
        return self.known

    _probabilities.__name__ = "predict_proba"  # scikit-learn goes by it
