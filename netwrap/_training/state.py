"""What the loop, the step and the callbacks of one fit share."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from netwrap._data.arguments import check_arguments
from netwrap._data.batch import Batch
from netwrap._data.batches import Batching
from netwrap._data.source import Source
from netwrap._model.means import Output, StepResult
from netwrap._model.model import Model
from netwrap._model.validation import Validation
from netwrap._storage.file import PathLike
from netwrap._utils.types import Nested, UserData
from netwrap._utils.workers import ALONE, Workers

STEPS = ("get_loss", "compute_loss", "train_step", "valid_step", "train_epoch", "valid_epoch")

LossFunction = Callable[[Batch], StepResult]


class Steps(Protocol):
    """The methods that users override, from the innermost out."""

    def get_loss(self, y_pred: Nested, batch: Batch) -> StepResult: ...
    def compute_loss(self, batch: Batch) -> Output: ...
    def train_step(self, batch: Batch) -> Output: ...
    def valid_step(self, batch: Batch) -> Output: ...
    def train_epoch(self, batches: Iterable[Batch]) -> dict[str, float]: ...
    def valid_epoch(self, batches: Iterable[Batch]) -> dict[str, float]: ...


@dataclass(frozen=True)
class Host:
    """The code above the engine that a fit calls, and that users may have replaced."""

    steps: Steps
    predictor: Callable[[Model], Any]  # makes what scorers and callbacks predict with
    save: Callable[[PathLike], None]
    check_model: Callable[[Model], None]  # refuses components that do not go together


@dataclass(frozen=True)
class FitCall:
    """The arguments of `fit`, `partial_fit` or `initialize`."""

    X: UserData
    y: UserData = None
    sample_weight: UserData = None
    X_val: UserData = None
    y_val: UserData = None
    sample_weight_val: UserData = None
    groups: UserData = None
    classes: UserData = None
    partial: bool = False  # whether it is `partial_fit`
    trains: bool = True  # false for `initialize`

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

    epochs_before = 0  # that earlier calls have trained; not those of a checkpoint that it resumes
    steps_before = 0
    continued = False  # whether the model was built before this call
    interrupted = False
    accumulating = False  # whether more batches follow for the same optimizer step
    replacement: Batch | None = None  # the batch that the loss got from `on_forward_end`

    def __init__(self, model: Model, host: Host, data: FitCall, workers: Workers = ALONE) -> None:
        self.model = model
        self.host = host
        self.data = data
        self.workers = workers

    def train_on(self, source: Source) -> None:
        """Take the rows of the next epochs from `source`."""
        self.source = source
        n_batches = self.batching.count(source)
        if n_batches is None:
            self.steps_per_epoch = None
        else:
            self.steps_per_epoch = math.ceil(n_batches / self.model.config.accumulate_batches)

    def sources(self) -> list[Source]:
        """List the training rows, and the validation rows if there are any."""
        if self.validation is None:
            return [self.source]
        return [self.source, self.validation.source]

    def loss_batch(self, batch: Batch) -> Batch:
        """Return the current training batch as the loss got it."""
        return batch if self.replacement is None else self.replacement

    def total_weight(self, batch: Batch) -> torch.Tensor | float:
        """Return the share of the current training batch among others."""
        model = self.model
        weight = model.task.total_weight(model.loss, self.replacement or batch)
        return weight if isinstance(weight, (int, float)) else weight.to(model.runtime.dtype)

    def expected_weight(self, batch: Batch) -> torch.Tensor | float:
        """Return the `total_weight` that the batch would have, if each row had the mean weight."""
        assert self.mean_weight is not None
        model = self.model
        total = model.task.unweighted_total(model.loss, self.loss_batch(batch))
        if isinstance(total, torch.Tensor):
            total = total.to(model.runtime.dtype)
        return total * self.mean_weight


class Parallel:
    """The points of a fit at which workers exchange tensors. `distributed.py` has the ways."""

    def begin(self) -> None:
        """Run before the first step, once a checkpoint is resumed."""

    @contextlib.contextmanager
    def exchanging(self, optimizer_name: str, loss_fn: LossFunction) -> Iterator[LossFunction]:
        """Enclose one forward and backward pass, and yield the loss function to use for it."""
        yield loss_fn

    def finish_gradients(self, parameters: list[torch.Tensor]) -> None:
        """Run before an update. Afterwards, each gradient is the mean over the workers."""

    def synchronize(self) -> None:
        """Run before the model is validated or stored."""
