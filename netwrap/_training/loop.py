"""The training loop."""

import contextlib
import itertools
import math
import time
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from netwrap._data.batch import Batch
from netwrap._data.columns import to_numpy
from netwrap._data.tables.encoding import Encoded
from netwrap._model.combined import rates_of
from netwrap._model.half import half_layers, widen_thawed
from netwrap._model.means import EpochMeans, as_output
from netwrap._model.seeds import enter_stream
from netwrap._storage import counters
from netwrap._training import non_finite
from netwrap._training.calibration import calibrate
from netwrap._training.callback import Callback, Hooks, overrides
from netwrap._training.context import Context
from netwrap._training.diagnosis import check_result
from netwrap._training.overrides import OwnStepWatch, check_methods
from netwrap._training.state import FitState, LossFunction, Parallel
from netwrap._training.step import Stepper
from netwrap._training.unknown_categories import center_unknown_categories
from netwrap._utils.origins import is_from_netwrap
from netwrap._utils.types import Nested


class Trainer:
    """Runs the epochs of one fit, through the steps that users override."""

    stepper: Stepper  # from `attach` on

    def __init__(self, fit: FitState) -> None:
        self.fit = fit
        self.model = fit.model
        self.steps = fit.host.steps  # the estimator
        self.ctx = Context(fit)
        self.hooks = Hooks((), self.ctx)
        self._own_step: OwnStepWatch | None = None  # only in the first epoch
        self._last_validation: tuple[int, dict[str, float]] | None = None  # its step and scores

    def attach(self, callbacks: Sequence[Callback], parallel: Parallel | None = None) -> None:
        """Take the callbacks and the way to step, once the model has its optimizers."""
        self.hooks = Hooks(callbacks, self.ctx)
        self.stepper = Stepper(self.fit, self.hooks, parallel)
        self._has_users_callback = not all(
            is_from_netwrap(type(callback)) for callback in callbacks
        )
        # Those that change the loss from `on_forward_end`, until that hook has been called.
        self._awaiting_forward = [
            type(callback).__name__
            for callback in callbacks
            if overrides(callback, "on_forward_end") and callback.run_stage != "measure"
        ]

    # The loop. A user's `train_epoch` gets the batches, and takes the place of the second method.

    def run(self) -> None:
        """Train until `last_epoch`, or until a callback stops."""
        with self.running(), non_finite.explaining_refused_values(self.fit):
            while self.has_epochs_left():
                rng = self.begin_epoch()
                means = self.steps.train_epoch(self.batches(rng))
                self.end_epoch(means)
        finish_fit(self.fit)

    def train_epoch(self, batches: Iterable[Batch]) -> dict[str, float]:
        """Take a step on each batch, and return the steps' means."""
        train_step = self._train_step()
        means = EpochMeans(self.model.loss)
        with self.stepper.repeating():
            for batch in batches:
                # A captured step repeats by itself, where no other code runs between the steps.
                output = self.stepper.repeat(batch)
                if output is None:
                    output = as_output(train_step(batch))
                means.add(batch, output, self.fit.total_weight(batch))
                for hook in self.hooks.batch_end:
                    hook(batch, output)
        # From `on_forward_end`, a callback may leave out all of an epoch's rows.
        return means.compute(may_be_empty=bool(self.hooks.forward_end))

    def batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        """Yield an epoch's batches. What happens between two steps happens here."""
        fit = self.fit
        model = self.model
        every = model.config.validate_every_steps
        has_modes = bool(model.optimizers_with_modes())
        batch = None
        for batch, more_follow in self._draw_batches(rng):
            fit.accumulating = more_follow
            fit.replacement = None
            for hook in self.hooks.batch_begin:
                batch = hook(batch) or batch
            model.follow_thawing()  # after the hooks, which may thaw or exchange the weights
            if has_modes:
                model.train_optimizers()
            yield batch
            if more_follow:
                continue
            if every and model.progress.step % every == 0:
                self._validate_within_epoch()
            if self._is_stopped():
                break
        self._check_epoch(had_batches=batch is not None)

    # Around the epochs

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Open and close training; whatever happens inside, the model is left usable."""
        model = self.model
        check_methods(model.config.params, model.config.estimator_type, self.hooks.callbacks)
        self._first_epoch = len(model.history) + 1
        self._epochs_done = len(model.history)
        self._frozen = model.frozen_modes()
        self._half_layers = half_layers(model.modules.values())
        begun = []
        interrupt = None
        try:
            self.stepper.begin()
            for callback in self.hooks.callbacks:
                with counters.beginning(model, callback):
                    callback.on_train_begin(self.ctx)
                begun.append(callback)
            yield
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):
                interrupt = error
            self.fit.interrupted = True
            del model.history[self._epochs_done :]  # the row of an unfinished epoch
            raise
        finally:
            self._end_training(begun, interrupt)

    def _end_training(self, begun: list[Callback], interrupt: KeyboardInterrupt | None) -> None:
        try:
            self.stepper.end()
            self.model.eval_optimizers()
            for callback in begun:
                callback.on_train_end(self.ctx)
        except Exception as error:
            if interrupt is None:
                raise
            raise interrupt from error  # or a search would take it for a failed fit, and go on
        finally:
            self.model.eval()
            for optimizer in self.model.optimizers.values():
                optimizer.zero_grad()

    def has_epochs_left(self) -> bool:
        """Tell whether another epoch follows."""
        return len(self.model.history) < self.fit.last_epoch and not self._is_stopped()

    def begin_epoch(self) -> np.random.Generator:
        """Open an epoch, and return the generator that orders its rows."""
        model = self.model
        self._start_time = time.perf_counter()
        epoch = len(model.history) + 1
        model.history.append({"epoch": epoch})
        rng = enter_stream(model.progress.seed, epoch, model.runtime.device, self.fit.workers.rank)
        self._frozen = model.train(self._frozen)
        for hook in self.hooks.epoch_begin:
            hook()
        widen_thawed(self._half_layers)
        if self._has_users_callback:  # it may have replaced layers
            model.follow_modules()
        self._rates = rates_of(model.optimizers["optimizer"])
        if epoch == self._first_epoch and model.config.overrides("train_step", "train_epoch"):
            self._own_step = OwnStepWatch(self.fit, self.hooks.callbacks)
        return rng

    def end_epoch(self, means: dict[str, float]) -> None:
        """Validate and record an epoch."""
        if self._own_step is not None:
            self._own_step.check()
            self._own_step = None
        self._require_finite(means["loss"], "training")
        history = self.model.history
        for name, value in means.items():
            history.record(f"train_{name}", value)
        for name, value in self._validate().items():
            history.record(name, value)
        history[-1].update(self._rates, dur=time.perf_counter() - self._start_time)
        self._epochs_done += 1
        for hook in self.hooks.epoch_end:
            hook()

    # Around the steps

    def _train_step(self) -> LossFunction:
        if self._own_step is None:
            return self.steps.train_step
        return self._own_step.watching(self.steps.train_step)

    def _draw_batches(self, rng: np.random.Generator) -> Iterator[tuple[Batch, bool]]:
        """Pair each of an epoch's batches with whether more follow before the optimizer steps."""
        fit = self.fit
        model = self.model
        epochs_before = len(model.history) - 1
        batches = fit.batching.epoch(
            fit.source, rng, model.runtime.place, fit.workers, epochs_before
        )
        if model.config.accumulate_batches == 1:
            return zip(batches, itertools.repeat(False))
        return _in_windows(batches, model.config.accumulate_batches)

    def after_forward(self, batch: Batch, y_pred: Nested) -> Batch:
        """Offer a training forward pass to the callbacks, and return the batch for the loss."""
        if self.stepper.in_loss is None:  # it is a validation step, or the user's own call
            return batch
        for hook in self.hooks.forward_end:
            batch = hook(batch, y_pred) or batch
        self.fit.replacement = batch
        self._awaiting_forward = []
        return self.stepper.watched(batch)

    def _check_epoch(self, *, had_batches: bool) -> None:
        if not had_batches:
            raise ValueError(
                f"Epoch {self.ctx.epoch} has no batch to train on: the data is empty, a stream is "
                "used up, or drop_last dropped every row."
            )
        if self._awaiting_forward:
            raise ValueError(
                f"{self._awaiting_forward[0]} needs on_forward_end, which only the default "
                "compute_loss calls. Override get_loss instead, or call super().compute_loss."
            )

    def _is_stopped(self) -> bool:
        """Tell whether a callback has stopped the fit, on any worker."""
        progress = self.model.progress
        if self.fit.workers.count > 1:
            progress.stopped = bool(self.fit.workers.total(progress.stopped))
        return progress.stopped

    # Validation

    def _validate(self) -> dict[str, float]:
        """Pause the steps, and measure the validation rows if there are any."""
        self.stepper.synchronize()
        self.model.eval_optimizers()
        for hook in self.hooks.steps_pause:
            hook()
        if self.hooks.steps_pause:  # each worker's hooks may have changed its buffers
            self.stepper.synchronize()
        if self.fit.validation is None:
            return {}

        last = self._last_validation
        self._last_validation = None
        if last is not None and last[0] == self.model.progress.step:
            return last[1]  # the epoch's last step has just been validated
        means = self.model.evaluate(
            self.fit.validation,
            self.steps.valid_epoch,
            self.fit.host.predictor,
            self.hooks.valid_batch_end,
        )
        scores = {f"valid_{name}": value for name, value in means.items()}
        self._require_finite(scores.get("valid_loss", 0.0), "validation")
        for hook in self.hooks.valid_end:
            hook(scores)
        return scores

    def _validate_within_epoch(self) -> None:
        step = self.model.progress.step
        self._last_validation = None
        scores = self._validate()
        self._last_validation = (step, scores)
        history = self.model.history
        earlier = history[-1].get("validations", [])
        history.record("validations", [*earlier, {"step": step, **scores}])

    def _require_finite(self, loss: float, kind: str) -> None:
        if not math.isfinite(loss):
            raise non_finite.error_of_epoch(self.fit, kind, loss)


def finish_fit(fit: FitState) -> None:
    """Judge the final weights, and give them what no step teaches."""
    non_finite.check_weights(fit)
    check_result(fit)
    if fit.model.reader.table and not fit.continued:
        rows = fit.own_rows.take(fit.own_rows.rows()).X
        center_unknown_categories(fit.model, Encoded(*map(to_numpy, rows)))
    calibrate(fit)


def _in_windows(batches: Iterator[Batch], size: int) -> Iterator[tuple[Batch, bool]]:
    """Pair each batch with whether more follow in its window. The last window may be short."""
    batch = next(batches, None)
    count = 0
    while batch is not None:
        following = next(batches, None)
        count += 1
        yield batch, following is not None and count % size != 0
        batch = following
