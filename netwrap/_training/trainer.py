"""The training loop."""

import contextlib
import itertools
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from netwrap._data.batch import Batch
from netwrap._model.half import half_layers, widen_thawed
from netwrap._model.means import epoch_means
from netwrap._model.seeds import enter_stream
from netwrap._storage import counters
from netwrap._training.callback import Callback, Hooks, overrides
from netwrap._training.context import Context
from netwrap._training.diagnosis import remedy_for_nan
from netwrap._training.own_step import OwnStepWatch
from netwrap._training.state import FitState
from netwrap._training.step import LossFunction, Stepper
from netwrap._training.unused_methods import check_methods
from netwrap._utils.errors import NonFiniteLossError
from netwrap._utils.exports import is_own


class Trainer:
    """Runs the epochs of one fit, through the steps that users override."""

    stepper: Stepper

    def __init__(self, fit: FitState) -> None:
        self.fit, self.model, self.steps, self.ctx = fit, fit.model, fit.host.steps, Context(fit)
        self.hooks = Hooks((), self.ctx)
        self._is_first_epoch = True
        self._own_step: OwnStepWatch | None = None
        self._validated: tuple[int, dict[str, float]] = (-1, {})

    def attach(self, callbacks: Sequence[Callback] = (), stepper: type[Stepper] = Stepper) -> Self:
        """Take the callbacks and the way to step, once the model has its optimizers."""
        self.hooks = Hooks(callbacks, self.ctx)
        self.stepper = stepper(self.fit, self.hooks)
        self._has_user_code = not all(is_own(type(callback)) for callback in callbacks)
        self._unseen_forward = [
            type(callback).__name__
            for callback in callbacks
            if overrides(callback, "on_forward_end") and callback.run_stage != "measure"
        ]
        return self

    def run(self) -> None:
        """Train until `last_epoch`, or until a callback stops."""
        with self.running():
            while self.has_epochs_left():
                self.end_epoch(self.train(self.begin_epoch()))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Open and close training; whatever happens inside, the model is left usable."""
        model, begun = self.model, []
        check_methods(model.config.params, model.config.estimator_type, self.hooks.callbacks)
        self._epochs_done, self._frozen = len(model.history), model.frozen_modes()
        self._half_layers = half_layers(model.modules.values())
        interrupt: KeyboardInterrupt | None = None
        try:
            self.stepper.begin()
            for callback in self.hooks.callbacks:
                with counters.beginning(model, callback):
                    callback.on_train_begin(self.ctx)
                begun.append(callback)
            yield
        except BaseException as error:
            interrupt = error if isinstance(error, KeyboardInterrupt) else None
            self.fit.interrupted = True
            del model.history[self._epochs_done :]
            raise
        finally:
            try:
                model.eval_optimizers()
                for callback in begun:
                    callback.on_train_end(self.ctx)
            except Exception as error:
                if interrupt is None:
                    raise
                raise interrupt from error  # or a search would take it for a failed fit, and go on
            finally:
                model.eval()
                for optimizer in model.optimizers.values():
                    optimizer.zero_grad()

    def has_epochs_left(self) -> bool:
        """Tell whether another epoch follows."""
        return len(self.model.history) < self.fit.last_epoch and not self._stopped()

    def begin_epoch(self) -> np.random.Generator:
        """Open an epoch, and return the generator that orders its rows."""
        model, epoch, start = self.model, len(self.model.history) + 1, time.perf_counter()
        model.history.append({"epoch": epoch})
        rng = enter_stream(model.progress.seed, epoch, model.runtime.device, self.fit.workers.rank)
        self._frozen = model.train(self._frozen)
        for hook in self.hooks.epoch_begin:
            hook()
        widen_thawed(self._half_layers)
        if self._has_user_code:
            model.follow_modules()
        lr = model.optimizers["optimizer"].param_groups[0].get("lr")
        self._began = (None if lr is None else float(lr), start)
        return rng

    def train(self, rng: np.random.Generator) -> dict[str, float]:
        """Run an epoch's steps, and return their means."""
        if self._is_first_epoch and self.model.config.overrides("train_step", "train_epoch"):
            self._own_step = OwnStepWatch(self.fit, self.hooks.callbacks)
        means = self.steps.train_epoch(self._training_batches(rng))
        if self._own_step:
            self._own_step.check()
        self._is_first_epoch = False
        self._own_step = None
        return means

    def end_epoch(self, summary: dict[str, float]) -> None:
        """Validate and record an epoch."""
        history, (lr, start) = self.model.history, self._began
        self._check(summary["loss"], "training")
        for name, value in summary.items():
            history.record(f"train_{name}", value)
        for name, value in self._validate().items():
            history.record(name, value)
        history[-1].update(lr=lr, dur=time.perf_counter() - start)
        self._epochs_done += 1
        for hook in self.hooks.epoch_end:
            hook()

    def _training_batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        """Yield an epoch's batches; what happens between steps happens here."""
        fit, model, every = self.fit, self.model, self.model.config.validate_every_steps
        number = len(model.history) - 1
        batches = fit.batching.epoch(fit.source, rng, model.runtime.place, fit.workers, number)
        batch = None
        has_modes = bool(model.optimizers_with_modes())
        for batch, fit.accumulating in _windows(batches, model.config.accumulate_batches):
            fit.replacement = None
            for hook in self.hooks.batch_begin:
                batch = hook(batch) or batch
            # After the hooks, which may thaw parameters or exchange the weights.
            model.follow_thawing()
            if has_modes:
                model.train_optimizers()
            yield batch
            if fit.accumulating:
                continue
            if every and model.progress.step % every == 0:
                self._validate_within_epoch()
            if (model.progress.stopped or fit.workers.count > 1) and self._stopped():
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
        if self.stepper.in_loss:
            for hook in self.hooks.forward_end:
                batch = hook(batch, y_pred) or batch
            self.fit.replacement, self._unseen_forward = batch, []
            batch = self.stepper.watched(batch)
        return batch

    def train_epoch(self, batches: Iterable[Batch]) -> dict[str, float]:
        """Run `train_step` over `batches`."""
        train_step: LossFunction = self.steps.train_step
        if self._own_step:
            train_step = self._own_step.watching(train_step)
        steps = self.stepper.steps(train_step, batches)
        loss, weight_of = self.model.loss, self.fit.total_weight
        drops_rows = bool(self.hooks.forward_end)  # SignalAnnealing may leave out all of an epoch's
        return epoch_means(steps, loss, weight_of, self.hooks.batch_end, drops_rows)

    def _validate(self) -> dict[str, float]:
        """Pause the steps, and measure the validation rows if there are any."""
        self.stepper.synchronize()
        self.model.eval_optimizers()
        for hook in self.hooks.steps_pause:
            hook()
        if self.hooks.steps_pause:  # each worker's hooks may have changed its buffers
            self.stepper.synchronize()
        validation, host = self.fit.validation, self.fit.host
        if validation is None:
            return {}
        step, scores = self._validated
        if step != self.model.progress.step:  # else the epoch's last step has just been validated
            hooks = self.hooks.valid_batch_end
            means = self.model.evaluate(validation, self.steps.valid_epoch, host.predictor, hooks)
            scores = {f"valid_{name}": value for name, value in means.items()}
            self._check(scores.get("valid_loss", 0.0), "validation")
            for hook in self.hooks.valid_end:
                hook(scores)
        self._validated = (-1, {})
        return scores

    def _validate_within_epoch(self) -> None:
        self._validated = (-1, {})
        step, scores = self._validated = (self.model.progress.step, self._validate())
        history = self.model.history
        history.record(
            "validations", [*history[-1].get("validations", []), {"step": step, **scores}]
        )

    def _stopped(self) -> bool:
        progress = self.model.progress
        progress.stopped = bool(self.fit.workers.total(progress.stopped))
        return progress.stopped

    def _check(self, loss: Any, kind: str) -> None:
        if not math.isfinite(loss):
            usual = "Lower lr, scale the inputs and targets, or set clip_grad_norm."
            remedy = remedy_for_nan(self.fit, usual)
            raise NonFiniteLossError(
                f"The {kind} loss is {loss} in epoch {self.ctx.epoch}. {remedy}"
            )


def _windows(batches: Iterator[Batch], size: int) -> Iterator[tuple[Batch, bool]]:
    """Pair each batch with whether more follow before the optimizer steps."""
    if size == 1:
        return zip(batches, itertools.repeat(False))
    pairs = enumerate(itertools.pairwise(itertools.chain(batches, [None])), 1)
    return ((batch, bool(after and count % size)) for count, (batch, after) in pairs if batch)
