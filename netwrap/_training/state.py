"""What the loop, the step and the callbacks of one fit share."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from netwrap._data.arguments import check_arguments
from netwrap._data.batch import Batch
from netwrap._data.batches import Batching
from netwrap._data.source import Source
from netwrap._model.model import Model
from netwrap._model.validation import Validation
from netwrap._storage.file import PathLike
from netwrap._utils.workers import ALONE, Workers

STEPS = ("get_loss", "compute_loss", "train_step", "valid_step", "train_epoch", "valid_epoch")


class Steps(Protocol):
    """The methods that users override, from the innermost out."""

    def get_loss(self, y_pred: Any, batch: Batch) -> Any: ...
    def compute_loss(self, batch: Batch) -> dict[str, Any]: ...
    def train_step(self, batch: Batch) -> dict[str, Any]: ...
    def valid_step(self, batch: Batch) -> dict[str, Any]: ...
    def train_epoch(self, batches: Iterable[Batch]) -> dict[str, float]: ...
    def valid_epoch(self, batches: Iterable[Batch]) -> dict[str, float]: ...


@dataclass(frozen=True)
class Host:
    """The code above the engine that a fit calls, and that users may have replaced."""

    steps: Steps
    predictor: Callable[[Model], Any]  # makes what scorers and callbacks predict with
    save: Callable[[PathLike], None]


@dataclass(frozen=True)
class FitCall:
    """The arguments of `fit`, `partial_fit` or `initialize`."""

    X: Any
    y: Any = None
    sample_weight: Any = None
    X_val: Any = None
    y_val: Any = None
    sample_weight_val: Any = None
    groups: Any = None
    classes: Any = None
    partial: bool = False
    trains: bool = True

    def __post_init__(self) -> None:
        check_arguments(self.X, self.y)
        check_arguments(self.X_val, self.y_val)


class FitState:
    """One call of `fit`."""

    whole: Source  # the rows that `fit` got
    first: Batch | None = None  # the first of them, for a new model

    # Set once the rows are split.
    own_rows: Source  # the training rows among those that `fit` got
    source: Source  # those of the next epoch, to which a callback may add
    batching: Batching
    last_epoch: int
    steps_per_epoch: int | None
    validation: Validation | None = None
    mean_weight: float | None = None  # of the training rows, if batches differ in theirs

    continued = False  # whether the model was built before this call
    interrupted = False
    accumulating = False  # whether more batches follow for the same optimizer step
    replacement: Batch | None = None  # the batch that the loss got from `on_forward_end`

    def __init__(self, model: Model, host: Host, data: FitCall, workers: Workers = ALONE) -> None:
        self.model, self.host, self.data, self.workers = model, host, data, workers

    def train_on(self, source: Source) -> None:
        """Take the rows of the next epochs from `source`."""
        n_batches, per_step = self.batching.count(source), self.model.config.accumulate_batches
        self.source, self.steps_per_epoch = source, n_batches and math.ceil(n_batches / per_step)

    def total_weight(self, batch: Batch) -> Any:
        """Return the share of the current training batch among others."""
        model = self.model
        weight: Any = model.task.total_weight(model.loss, self.replacement or batch)
        return weight if type(weight) is int else weight.to(model.runtime.dtype)

    def expected_weight(self, batch: Batch) -> Any:
        """Return the `total_weight` that the batch would have, if each row had the mean weight."""
        model = self.model
        total: Any = model.task.unweighted_total(model.loss, self.replacement or batch)
        total = total if type(total) is int else total.to(model.runtime.dtype)
        return total * self.mean_weight
