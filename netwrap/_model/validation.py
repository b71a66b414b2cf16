"""One forward pass over held-out rows, whose outputs feed every scorer."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from sklearn import config_context

from netwrap._data.batch import Batch
from netwrap._data.batches import in_order
from netwrap._data.columns import on_host, to_numpy
from netwrap._data.inputs import Arrays, Stream
from netwrap._data.rows import select_fields
from netwrap._data.source import Source
from netwrap._model.formulas import quickened
from netwrap._model.inference import Outputs
from netwrap._model.means import Observer, Output
from netwrap._model.runtime import Runtime
from netwrap._tasks.general import Task
from netwrap._utils.accumulators import Collector
from netwrap._utils.errors import warn
from netwrap._utils.nested import concatenate
from netwrap._utils.params import keywords
from netwrap._utils.workers import ALONE, Workers

Scorers = Mapping[str, Callable[..., Any]]

_WEIGHTLESS = (
    "No validation row has any weight, so there is nothing to measure. Pass rows whose sample "
    "weight and class weight are above 0."
)
# An overridden `valid_epoch` may wrap the batches, so its observers reach it on the side.
_observers: ContextVar[Sequence[Observer]] = ContextVar("observers", default=())
current_observers = _observers.get


def build_scorers(scoring: Any) -> Scorers:
    """Turn the `scoring` parameter into scorers by name."""
    if scoring is None:
        return {}
    from sklearn.metrics import get_scorer  # slow to import

    if not isinstance(scoring, Mapping):
        listed = scoring if isinstance(scoring, list | tuple | set) else [scoring]
        scoring = {each if isinstance(each, str) else "score": each for each in listed}
        if len(scoring) < len(listed):
            raise ValueError("Several scorers need a name each: pass scoring as a dict.")
    if "loss" in scoring or None in scoring.values():
        raise ValueError(f"scoring needs scorers under names other than 'loss', got {scoring}.")
    if any(callable(each) and keywords(each)[0][:1] == ["y_true"] for each in scoring.values()):
        raise ValueError("scoring takes scorers, not metrics: wrap the function in make_scorer.")
    return {name: quickened(get_scorer(scorer), scorer) for name, scorer in scoring.items()}


class Validation:
    """Held-out rows and their scorers."""

    collects_targets = True  # of a dataset, for the scorers

    def __init__(
        self, task: Task, source: Source, scorers: Scorers | None = None, workers: Workers = ALONE
    ) -> None:
        self.task, self.source, self.scorers, self.workers = task, source, scorers or {}, workers
        self._unweighted: set[str] = set()  # the scorers that take no weights
        self._has_weight = False  # a dataset's own weights show only in a pass
        if source.weight is not None and not source.weight[source.rows()].any():
            raise ValueError(_WEIGHTLESS)

    @contextlib.contextmanager
    def observed(self, others: Sequence[Observer]) -> Iterator[None]:
        """Begin a pass, whose steps' outputs go to the scorers and to `others`."""
        self._outputs, self._targets = Collector(), Collector()
        self._n_batches = self._n_observed = 0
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
        source, has_weight = self.source, self._has_weight
        # Scorers weigh rows by sample and not by class, so class weights come in afterwards.
        collects = self.collects_targets and bool(self.scorers) and source.y is None
        source = source.without_class_weights() if collects else source
        for batch in in_order(source, size, runtime.place, self.workers):
            self._n_batches += 1
            if collects:
                self._targets.update((batch.y, batch.weight), batch.n_rows)
                batch = _with_class_weights(batch, self.task, runtime.dtype)
            has_weight = has_weight or batch.weight is None or bool(batch.weight.any())
            yield batch
        if not self._n_batches:
            raise ValueError("The validation data gave no rows.")
        self._has_weight = self._has_weight or bool(self.workers.total(has_weight))
        if not self._has_weight:
            raise ValueError(_WEIGHTLESS)

    def scores(self, predictor: Callable[[tuple[Any, Outputs] | None], Any]) -> dict[str, float]:
        """Score what `predictor` makes of the rows and the outputs that the pass has kept."""
        if not self.scorers:
            return {}
        arguments, scores = self._arguments(predictor), {}
        with config_context(enable_metadata_routing=False, skip_parameter_validation=True):
            for name, scorer in self.scorers.items():
                *given, weight = arguments(scorer)
                scores[name] = float(self._score(name, tuple(given), weight))
        return scores

    def _arguments(self, predictor: Callable[[Any], Any]) -> Callable[[Any], tuple[Any, ...]]:
        """Return what gives a scorer its estimator, `X`, `y` and weights."""
        X, y, weight = self._rows
        if self.source.y is None:
            y, weight = self._collected_targets()
        known = None
        if self._n_observed == self._n_batches:  # not so if an overridden step kept no outputs
            chunks = self._outputs.batches()
            known = X, Outputs(chunks, sum(n_rows for _, n_rows in chunks))
        estimator, self._outputs = predictor(known), Collector()
        return lambda scorer: (estimator, X, y, weight)

    def _score(self, name: str, arguments: tuple[Any, ...], weight: np.ndarray | None) -> Any:
        scorer = self.scorers[name]
        if weight is None or name in self._unweighted:
            return scorer(*arguments)
        try:
            return scorer(*arguments, sample_weight=weight)
        except TypeError as error:
            if "sample_weight" not in str(error):
                raise
        self._unweighted.add(name)
        warn(
            f"The scorer {name!r} takes no sample_weight, so it counts all rows alike. To weigh "
            "them, use a metric that takes sample_weight."
        )
        return scorer(*arguments)

    def _collected_targets(self) -> tuple[Any, np.ndarray | None]:
        encoded, weight = concatenate([x for x, _ in self._targets.batches()], uneven=True)
        y = None if encoded is None else self.task.decode(encoded)
        return y, None if weight is None else to_numpy(weight)

    @functools.cached_property
    def _rows(self) -> tuple[Any, Any, np.ndarray | None]:
        """The inputs, targets and sample weights as a scorer takes them."""
        source, inputs = self.source, self.source.inputs
        y = None if source.raw_y is None else on_host(self.task.read(source.raw_y))
        if isinstance(inputs, Stream) or len(source.rows()) == len(inputs):
            return inputs.original, y, source.sample_weight
        rows, in_memory = source.rows(), isinstance(inputs, Arrays) and not inputs.on_disk
        X = select_fields(inputs.original, rows) if in_memory else source
        return X, select_fields(y, rows), select_fields(source.sample_weight, rows)


def _with_class_weights(batch: Batch, task: Task, dtype: torch.dtype) -> Batch:
    if task.weight_of_class is None:
        return batch
    weight = torch.as_tensor(task.weight_of_class, dtype=dtype, device=batch.y.device)[batch.y]
    return dataclasses.replace(
        batch, weight=weight if batch.weight is None else weight * batch.weight
    )
