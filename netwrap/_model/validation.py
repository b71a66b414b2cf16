"""One forward pass over held-out rows, whose outputs feed every scorer."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np
import torch
from sklearn import config_context
from sklearn.base import BaseEstimator, ClassifierMixin

from netwrap._data.batch import Batch
from netwrap._data.batches import in_order
from netwrap._data.columns import on_host, to_numpy
from netwrap._data.inputs import Arrays, Stream
from netwrap._data.rows import select_fields
from netwrap._data.source import Source
from netwrap._model.inference import Outputs
from netwrap._model.means import Observer, Output
from netwrap._model.runtime import Runtime
from netwrap._tasks.general import Task
from netwrap._tasks.positions import PositionLabels
from netwrap._utils.accumulators import Collector
from netwrap._utils.errors import ignoring_warnings, warn
from netwrap._utils.nested import concatenate
from netwrap._utils.params import keywords
from netwrap._utils.types import UserData
from netwrap._utils.workers import ALONE, Workers

Scorer = Callable[..., float]  # called as scikit-learn's: with an estimator, `X` and `y`
Scorers = Mapping[str, Scorer]
# Makes the estimator that scorers get. Given an `X` with its outputs, that need not run `X` again.
EstimatorFactory = Callable[[tuple[UserData, Outputs] | None], object]

_WEIGHTLESS = (
    "No validation row has any weight, so there is nothing to measure. Pass rows whose sample "
    "weight and class weight are above 0."
)
# An overridden `valid_epoch` may wrap the batches, so the observers cannot travel with these.
_observers: ContextVar[Sequence[Observer]] = ContextVar("observers", default=())
current_observers = _observers.get


# Scorers


def build_scorers(scoring: object) -> Scorers:
    """Turn the `scoring` parameter into scorers by name."""
    if scoring is None:
        return {}
    from sklearn.metrics import get_scorer  # slow to import

    given = _by_name(scoring)
    if "loss" in given or None in given.values():
        raise ValueError(f"scoring needs scorers under names other than 'loss', got {given}.")
    if any(map(_is_metric, given.values())):
        raise ValueError("scoring takes scorers, not metrics: wrap the function in make_scorer.")

    scorers = {}
    for name, spec in given.items():
        scorer = get_scorer(spec)
        if isinstance(spec, str) and spec in _FORMULAS:
            scorer = _with_formula(scorer, _FORMULAS[spec])
        scorers[name] = scorer
    return scorers


def _by_name(scoring: object) -> Mapping[str, object]:
    """Name each scorer: a string by itself, and a function "score"."""
    if isinstance(scoring, Mapping):
        return scoring
    specs = scoring if isinstance(scoring, list | tuple | set) else [scoring]
    named = {}
    for spec in specs:
        name = spec if isinstance(spec, str) else "score"
        named[name] = spec
    if len(named) < len(specs):
        raise ValueError("Several scorers need a name each: pass scoring as a dict.")
    return named


def _is_metric(spec: object) -> bool:
    if not callable(spec):
        return False
    names, _ = keywords(spec)
    return names[:1] == ["y_true"]


def _is_sklearns(scorer: Scorer) -> bool:
    return hasattr(scorer, "get_metadata_routing")


# The commonest scorers as formulas, for speed: scikit-learn spends most of their time on checking
# the labels, which are the same in every epoch.


def _accuracy(estimator: BaseEstimator, X: UserData, y: np.ndarray) -> float:
    return np.mean(estimator.predict(X) == y)


def _neg_log_loss(estimator: BaseEstimator, X: UserData, y: np.ndarray) -> float:
    probabilities = estimator.predict_proba(X)
    if probabilities.shape[1] == 2:  # scikit-learn reads only the second column, and rounds so
        positive = probabilities[:, 1]
        probabilities = np.c_[1 - positive, positive]
    of_true_class = probabilities[y[:, None] == estimator.classes_]
    eps = np.finfo(probabilities.dtype).eps
    return np.log(of_true_class.clip(eps, 1 - eps)).mean()


_FORMULAS: Scorers = {"accuracy": _accuracy, "neg_log_loss": _neg_log_loss}


def _with_formula(scorer: Scorer, formula: Scorer) -> Scorer:
    """Return a scorer that uses `formula` for its first targets, once both have agreed on them."""
    is_compared = False
    agreed_targets: object = None

    @functools.wraps(scorer, ["get_metadata_routing"], [])  # for `_is_sklearns`
    def score(estimator: BaseEstimator, X: UserData, y: UserData, **weights: np.ndarray) -> float:
        nonlocal is_compared, agreed_targets
        if agreed_targets is not None and y is agreed_targets:
            value = formula(estimator, X, np.asarray(y))
            if np.isfinite(value):  # or else scikit-learn says what is wrong
                return value
        value = scorer(estimator, X, y, **weights)
        if not is_compared and not weights and np.ndim(y) == 1:
            if value == formula(estimator, X, np.asarray(y)):
                agreed_targets = y
            is_compared = True
        return value

    return score


# The pass


class _ScorerArguments(NamedTuple):
    estimator: object
    X: UserData
    y: UserData
    sample_weight: np.ndarray | None


class Validation:
    """Held-out rows and their scorers.

    A pass runs the `batches` inside `observed`, and then asks for the `scores`.
    """

    collects_targets = True  # of a dataset, for the scorers

    def __init__(
        self, task: Task, source: Source, scorers: Scorers | None = None, workers: Workers = ALONE
    ) -> None:
        self.task = task
        self.source = source
        self.scorers: Scorers = {} if scorers is None else scorers
        self.workers = workers
        self._unweighted: set[str] = set()  # the scorers that take no weights
        self._has_weight = False  # the weights inside a dataset show only in a pass
        if source.weight is not None and not source.weight[source.rows()].any():
            raise ValueError(_WEIGHTLESS)

    @contextlib.contextmanager
    def observed(self, others: Sequence[Observer]) -> Iterator[None]:
        """Begin a pass, whose steps' outputs go to the scorers and to `others`."""
        self._outputs = Collector()
        self._targets = Collector()
        self._n_batches = 0
        self._n_observed = 0  # the batches whose outputs were kept
        token = _observers.set([*others, self._observe] if self.scorers else others)
        try:
            yield
        finally:
            _observers.reset(token)

    def _observe(self, batch: Batch, output: Output) -> None:
        if "y_pred" in output and self.task.keeps_outputs(batch.y):
            self._outputs.update(output["y_pred"], batch.n_rows)
            self._n_observed += 1

    def batches(self, size: int | None, runtime: Runtime) -> Iterator[Batch]:
        """Yield this worker's share of the rows."""
        source = self.source
        collects = self.collects_targets and bool(self.scorers) and source.y is None
        if collects:
            # Scorers weigh rows by sample and not by class, so class weights come in afterwards.
            source = source.without_class_weights()

        has_weight = self._has_weight
        for batch in in_order(source, size, runtime.place, self.workers):
            self._n_batches += 1
            if collects:
                self._targets.update((batch.y, batch.weight), batch.n_rows)
                batch = _with_class_weights(batch, self.task, runtime.dtype)
            if not has_weight:
                has_weight = batch.weight is None or bool(batch.weight.any())
            yield batch

        if not self._n_batches:
            raise ValueError("The validation data gave no rows.")
        if not self._has_weight:
            if not self.workers.total(has_weight):
                raise ValueError(_WEIGHTLESS)
            self._has_weight = True

    def scores(self, make_estimator: EstimatorFactory) -> dict[str, float]:
        """Score an estimator that predicts from the outputs that the pass has kept."""
        if not self.scorers:
            return {}
        arguments = self._scorer_arguments(make_estimator)
        # With routing, a scorer would refuse weights that it has not requested.
        with config_context(enable_metadata_routing=False, skip_parameter_validation=True):
            return {name: float(self._score(name, arguments[name])) for name in self.scorers}

    def _scorer_arguments(self, make_estimator: EstimatorFactory) -> dict[str, _ScorerArguments]:
        """Return what each scorer gets, and let go of the outputs of the pass."""
        X, y, weight = self._rows
        if self.source.y is None:
            y, weight = self._collected_targets()
        known = None
        if self._n_observed == self._n_batches:  # not so if an overridden step kept no outputs
            chunks = self._outputs.batches()
            total = sum(n_rows for _, n_rows in chunks)
            known = (X, Outputs(chunks, total))
        self._outputs = Collector()
        return dict.fromkeys(self.scorers, _ScorerArguments(make_estimator(known), X, y, weight))

    def _score(self, name: str, arguments: _ScorerArguments) -> float:
        scorer = self.scorers[name]
        if self.source.groups is not None and "groups" in keywords(scorer)[0]:
            scorer = functools.partial(scorer, groups=self.source.groups[self.source.rows()])
        estimator, X, y, weight = arguments
        if weight is None or name in self._unweighted:
            return scorer(estimator, X, y)
        try:
            return scorer(estimator, X, y, sample_weight=weight)
        except TypeError as error:
            if "sample_weight" not in str(error):
                raise
        self._unweighted.add(name)
        warn(
            f"The scorer {name!r} takes no sample_weight, so it counts all rows alike. To weigh "
            "them, use a metric that takes sample_weight."
        )
        return scorer(estimator, X, y)

    def _collected_targets(self) -> tuple[UserData, np.ndarray | None]:
        """Return the targets and sample weights that a dataset gave in the pass."""
        batches = [targets for targets, _ in self._targets.batches()]
        encoded, weight = concatenate(batches, uneven=True)
        y = None if encoded is None else self.task.decode(encoded)
        sample_weight = None if weight is None else to_numpy(weight)
        return y, sample_weight

    @functools.cached_property
    def _rows(self) -> tuple[UserData, UserData, np.ndarray | None]:
        """The inputs, targets and sample weights as a scorer takes them."""
        source = self.source
        inputs = source.inputs
        y = None if source.raw_y is None else on_host(self.task.read(source.raw_y))
        if isinstance(inputs, Stream) or (
            source.groups is None and len(source.rows()) == len(inputs)
        ):
            return inputs.original, y, source.sample_weight
        rows = source.rows()
        is_in_memory = isinstance(inputs, Arrays) and not inputs.on_disk
        # Other rows would have to be loaded, and `predict` takes a source as well.
        X = select_fields(inputs.original, rows) if is_in_memory else source
        return X, select_fields(y, rows), select_fields(source.sample_weight, rows)


def _with_class_weights(batch: Batch, task: Task, dtype: torch.dtype) -> Batch:
    if task.weight_of_class is None:
        return batch
    by_class = torch.as_tensor(task.weight_of_class, dtype=dtype, device=batch.y.device)
    weight = by_class[batch.y]
    if batch.weight is not None:
        weight = weight * batch.weight
    return dataclasses.replace(batch, weight=weight)


class PositionValidation(Validation):
    """Scores labels per token or pixel. scikit-learn's scorers see those that are not ignored.

    It keeps a predicted label for each position; its probabilities only if a scorer needs them.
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
        probabilities, y = self.task.counted_probabilities(output["y_pred"], batch.y)
        weight = batch.weight
        if weight is not None:
            labels_per_row = (batch.y >= 0).flatten(1).sum(1)
            weight = weight.repeat_interleave(labels_per_row)
        predicted = probabilities if self._needs_probabilities else probabilities.argmax(1).int()
        n_labels = len(y) if batch.n_rows else 0  # a worker may run a batch only to keep in step
        self._kept.update((predicted, y.int(), weight), n_labels)

    def _scorer_arguments(self, make_estimator: EstimatorFactory) -> dict[str, _ScorerArguments]:
        predicted, y, weight = on_host(self._kept.compute())
        self._kept = Collector()
        classes = self.task.classes
        flat = _ScorerArguments(_Predicted(classes, predicted), None, classes[y], weight)
        arguments = {}
        for name, scorer in self.scorers.items():
            if _is_sklearns(scorer):
                arguments[name] = flat
            else:
                arguments[name] = _ScorerArguments(make_estimator(None), *self._rows)
        return arguments

    @functools.cached_property
    def _needs_probabilities(self) -> bool:
        """Try the scorers on a classifier that gives only labels."""
        classes = self.task.classes
        labels_only = _Predicted(classes, np.arange(len(classes)))
        try:
            with ignoring_warnings():
                for scorer in filter(_is_sklearns, self.scorers.values()):
                    scorer(labels_only, None, classes)
        except Exception:  # each scorer fails in another way without predict_proba
            return True
        return False


class _Predicted(ClassifierMixin, BaseEstimator):
    """A classifier whose answers are known: positions in `classes`, or probabilities."""

    def __init__(self, classes: np.ndarray, known: np.ndarray) -> None:
        self.classes = classes
        self.classes_ = classes
        self.known = known
        if known.ndim == 2:
            self.predict_proba = self._probabilities

    def predict(self, X: None) -> np.ndarray:
        positions = self.known.argmax(1) if self.known.ndim == 2 else self.known
        return self.classes[positions]

    def _probabilities(self, X: None) -> np.ndarray:
        return self.known

    _probabilities.__name__ = "predict_proba"  # scikit-learn reads the method's name


def validation_for(
    task: Task, source: Source, scorers: Scorers, workers: Workers = ALONE
) -> Validation:
    """Return the validation that suits the task."""
    if isinstance(task, PositionLabels) and scorers:
        return PositionValidation(task, source, scorers, workers)
    return Validation(task, source, scorers, workers)
