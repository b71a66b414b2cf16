"""The training loop."""

import collections
import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from netwrap._data.batch import Batch
from netwrap._data.batches import Batching
from netwrap._data.source import Source
from netwrap._model.model import Model
from netwrap._model.seeds import enter_stream
from netwrap._model.validation import Validation
from netwrap._training.callback import MEASURE, Callback, Hooks, overrides
from netwrap._training.context import Context
from netwrap._training.step import Stepper, as_output
from netwrap._utils.accumulators import WeightedMean
from netwrap._utils.errors import NonFiniteLossError
from netwrap._utils.workers import ALONE, Workers


class Trainer:
    """One call of `fit`. The estimator `net` supplies the steps and epochs that users override."""

    # Set once the rows are split. A callback may call `train_on` between epochs.
    source: Source
    batching: Batching
    last_epoch: int
    steps_per_epoch: int | None
    validation: Validation | None = None

    def __init__(
        self,
        net: Any,
        model: Model,
        callbacks: Sequence[Callback] = (),
        workers: Workers = ALONE,
        stepper: type[Stepper] = Stepper,
    ) -> None:
        self.net, self.model, self.workers = net, model, workers
        self.hooks, self.ctx = Hooks(callbacks), Context(self)
        self.stepper = stepper(model, self.hooks, self.ctx, workers)
        self.arguments: dict[str, Any] = {}  # the data, as it was passed to `fit`
        self.continued = False  # whether the model was built before this call
        self.interrupted = False
        self._validated: tuple[int, dict[str, float]] = (-1, {})
        self._unseen_forward = [
            type(callback).__name__
            for callback in callbacks
            if overrides(callback, "on_forward_end") and callback._stage != MEASURE
        ]

    def train_on(self, source: Source) -> None:
        """Take the rows of the next epochs from `source`."""
        n_batches, per_step = self.batching.count(source), self.model.params["accumulate_batches"]
        self.source, self.steps_per_epoch = source, n_batches and math.ceil(n_batches / per_step)

    def run(self) -> None:
        """Train until `last_epoch`, or until a callback stops."""
        with self.running():
            while self.has_epochs_left():
                self.end_epoch(self.train(self.begin_epoch()))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Open and close training; whatever happens inside, the model is left usable."""
        model, begun = self.model, []
        self._epochs_done = len(model.history)
        try:
            self.stepper.begin()
            for callback in self.hooks.callbacks:
                callback.on_train_begin(self.ctx)
                begun.append(callback)
            yield
        except BaseException:
            self.interrupted = True
            del model.history[self._epochs_done :]
            raise
        finally:
            try:
                for callback in begun:
                    callback.on_train_end(self.ctx)
            finally:
                model.eval()
                for optimizer in model.optimizers.values():
                    optimizer.zero_grad()

    def has_epochs_left(self) -> bool:
        """Tell whether another epoch follows."""
        return len(self.model.history) < self.last_epoch and not self._stopped()

    def begin_epoch(self) -> np.random.Generator:
        """Open an epoch, and return the generator that orders its rows."""
        model, epoch, start = self.model, self.ctx.epoch + 1, time.perf_counter()
        model.history.append({"epoch": epoch})
        rng = enter_stream(model.progress.seed, epoch, model.runtime.device, self.workers.rank)
        model.train()
        for hook in self.hooks.epoch_begin:
            hook(self.ctx)
        lr = model.optimizers["optimizer"].param_groups[0].get("lr")
        self._began = (None if lr is None else float(lr), start)
        return rng

    def train(self, rng: np.random.Generator) -> dict[str, float]:
        """Run an epoch's steps, and return their means."""
        return self.net.train_epoch(self._training_batches(rng))

    def end_epoch(self, summary: dict[str, float]) -> None:
        """Validate and record an epoch."""
        history, (lr, start) = self.model.history, self._began
        self._check(summary["loss"], "training")
        for name, value in summary.items():
            history.record(f"train_{name}", value)
        self.stepper.synchronize()
        for name, value in self._validate().items():
            history.record(name, value)
        history[-1].update(lr=lr, dur=time.perf_counter() - start)
        self._epochs_done += 1
        for hook in self.hooks.epoch_end:
            hook(self.ctx)

    def _training_batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        """Yield an epoch's batches; what happens between steps happens here."""
        model, stepper = self.model, self.stepper
        every = model.params["validate_every_steps"]
        batches = self.batching.epoch(self.source, rng, model.runtime.place, self.workers)
        batch = None
        for batch, stepper.window_ends in _windows(batches, model.params["accumulate_batches"]):
            stepper.replacement = None
            for hook in self.hooks.batch_begin:
                batch = hook(self.ctx, batch) or batch
            yield batch
            if not stepper.window_ends:
                continue
            if every and model.progress.step % every == 0:
                self._validate_within_epoch()
            if self._stopped():
                break
        if batch is None:
            raise ValueError(
                f"Epoch {self.ctx.epoch} has no batch to train on: the data is empty, a stream is "
                "used up, or drop_last dropped every row."
            )
        if self._unseen_forward:
            raise ValueError(
                f"{self._unseen_forward[0]} needs on_forward_end, which only the default "
                "compute_loss calls. Override get_loss instead, or call super().compute_loss."
            )

    def forward_ended(self, batch: Batch, y_pred: Any) -> Batch:
        """Offer a training forward pass to the callbacks."""
        if self.hooks.forward_end and self.stepper.in_loss:
            for hook in self.hooks.forward_end:
                batch = hook(self.ctx, batch, y_pred) or batch
            self.stepper.replacement, self._unseen_forward = batch, []
            batch = self.stepper.watched(batch)
        return batch

    def train_epoch(self, batches: Iterable[Batch]) -> dict[str, float]:
        """Run `train_step` over `batches`."""
        return self._average(
            self.net.train_step, batches, self.stepper.total_weight, self.hooks.batch_end
        )

    def valid_epoch(self, batches: Iterable[Batch]) -> dict[str, float]:
        """Run `valid_step` over `batches`."""
        hooks, model, validation = self.hooks.valid_batch, self.model, self.validation
        if validation is not None:
            hooks = [*hooks, lambda ctx, batch, output: validation.observe(batch, output)]
        return self._average(
            self.net.valid_step,
            batches,
            lambda b: model.loss.total_weight(b, model.task.plain_labels),
            hooks,
        )

    def _average(
        self,
        step: Callable[[Batch], Any],
        batches: Iterable[Batch],
        weight_of: Callable[[Batch], Any],
        hooks: Sequence[Callable[..., Any]],
    ) -> dict[str, float]:
        means: dict[str, WeightedMean] = collections.defaultdict(WeightedMean)
        for batch in batches:
            output = as_output(step(batch))
            mass = weight_of(batch)
            for name, value in output.items():
                if name == "loss" and self.model.loss.sums:
                    value = value / (mass + (mass == 0))
                if name != "y_pred":
                    means[name].update(self._scalar(name, value), mass)
            for hook in hooks:
                hook(self.ctx, batch, output)
        return {name: mean.compute() for name, mean in means.items()}

    def _scalar(self, name: str, value: Any) -> torch.Tensor:
        if not isinstance(value, torch.Tensor):
            if not isinstance(value, int | float | np.number):
                raise TypeError(f"A step's {name!r} goes to the history, so it must be a number.")
            return torch.tensor(float(value), device=self.model.runtime.device)
        value = value.detach() if value.requires_grad else value
        return value.float().mean() if value.ndim else value

    def _validate(self) -> dict[str, float]:
        for hook in self.hooks.pause:
            hook(self.ctx)
        if self.validation is None:
            return {}
        step, scores = self._validated
        if step != self.model.progress.step:  # else the epoch's last step has just been validated
            scores = {f"valid_{k}": value for k, value in self.validation.run(self.net).items()}
            self._check(scores.get("valid_loss", 0.0), "validation")
            for hook in self.hooks.valid_end:
                hook(self.ctx, scores)
        self._validated = (-1, {})
        return scores

    def _validate_within_epoch(self) -> None:
        self.stepper.synchronize()
        self._validated = (-1, {})
        step, scores = self._validated = (self.model.progress.step, self._validate())
        history = self.model.history
        history.record(
            "validations", [*history[-1].get("validations", []), {"step": step, **scores}]
        )

    def _stopped(self) -> bool:
        progress = self.model.progress
        progress.stopped = bool(self.workers.total(progress.stopped))
        return progress.stopped

    def _check(self, loss: Any, kind: str) -> None:
        if not math.isfinite(loss):
            raise NonFiniteLossError(
                f"The {kind} loss is {loss} in epoch {self.ctx.epoch}. Lower lr, scale the inputs "
                "and targets, or set clip_grad_norm."
            )


def _windows(batches: Iterator[Batch], size: int) -> Iterator[tuple[Batch, bool]]:
    """Pair each batch with whether the optimizer steps after it."""
    if size == 1:
        return zip(batches, itertools.repeat(True))
    pairs = enumerate(itertools.pairwise(itertools.chain(batches, [None])), 1)
    return ((batch, after is None or count % size == 0) for count, (batch, after) in pairs if batch)
