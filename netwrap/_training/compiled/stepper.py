"""Deciding, step by step, between the compiled program, a new recording and an ordinary step."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from netwrap._data.batch import Batch
from netwrap._training.callback import Hooks
from netwrap._training.compiled.call import Call
from netwrap._training.compiled.program import program_for
from netwrap._training.compiled.recording import Recording
from netwrap._training.compiled.tape import Recorder
from netwrap._training.compiled.update import OPTIMIZERS, Update
from netwrap._training.distributed import AveragingStepper
from netwrap._training.guard import Guard
from netwrap._training.state import FitState
from netwrap._training.step import LossFunction, Stepper, Updater
from netwrap._training.update import backward, has_step_hooks, step_on_gradients
from netwrap._utils.errors import warn
from netwrap._utils.nested import leaves, map_tensors

_AUDIT_EVERY = 500  # steps between recordings that look for what the guard cannot see
_MAX_RECORDINGS = 12  # in a row
_MAX_PROGRAMS = 6  # for one optimizer in one fit
_MAX_KEPT = 16
_ADVICE = "keep a value that changes in a buffer, and change that in place"


@dataclass
class Track:
    """What has been captured for one optimizer."""

    kept: dict[Any, Recording] = field(default_factory=dict)  # by the signature of the call
    keys: set[Any] = field(default_factory=set)
    recordings: int = 0
    abandoned: bool = False


class CompiledStepper(Stepper):
    """Runs full batches through compiled code.

    A recording is undone and then replayed by its program. So a step's rounding does not depend on
    whether it was recorded, and a split run equals an unbroken one.
    """

    def __init__(self, fit: FitState, hooks: Hooks) -> None:
        super().__init__(fit, hooks)
        self._tracks = {name: Track() for name in self.updaters}
        self._sizes: list[int] = []  # of the batches; the first is the one that is compiled
        self._updated = False  # whether the program has already clipped and updated
        self._warned: set[str] = set()
        self._replayed: tuple[Recording, Call] | None = None  # in the last step

    def steps(
        self, train_step: LossFunction, batches: Iterable[Batch]
    ) -> Iterator[tuple[Batch, Any]]:
        """Where no other code runs between steps, one check and one call serve a run of them."""
        hooks, config = self.hooks, self.model.config
        has_hooks = hooks.batch_begin or hooks.batch_end or hooks.grad_computed or hooks.step_end
        is_short = self.fit.steps_per_epoch in (1, 2)  # opening a run would cost more than it saves
        has_runs = not (is_short or self._tracks["optimizer"].abandoned)
        if has_runs and not (has_hooks or config.validate_every_steps) and self._owns_the_steps():
            return self._in_runs(train_step, batches)
        return super().steps(train_step, batches)

    def _in_runs(
        self, train_step: LossFunction, batches: Iterable[Batch]
    ) -> Iterator[tuple[Batch, Any]]:
        for _, alike in itertools.groupby(batches, operator.attrgetter("n_rows")):
            for batch in alike:
                self._replayed = None
                yield batch, train_step(batch)
                tensors = leaves((batch.X, batch.y, batch.weight))
                if self._replayed is not None and _are(self._replayed[1].tensors, tensors):
                    recording, call = self._replayed
                    update = None if recording.update else self._update_in_run(recording)
                    for step in recording.run_many(call, alike, update):
                        self.model.progress.step += 1
                        yield step

    def _owns_the_steps(self) -> bool:
        """Tell whether netwrap and torch make the batches and take the steps, one for each."""
        updater = self.updaters["optimizer"]
        return (
            bool(self.fit.source.row_size)  # else a dataset or a collate function makes them
            and not self.model.config.overrides("train_step", "train_epoch", "optimize")
            and not (len(self.updaters) > 1 or self.combines or updater.needs_closure)
            and type(updater.optimizer).__module__.startswith("torch.optim.")
            and not has_step_hooks(updater.optimizer)
        )

    def _update_in_run(self, recording: Recording) -> Callable[[Any], None]:
        """Return what takes a replayed step's gradients, and updates the weights."""
        updater = self.updaters["optimizer"]

        def update(gradients: Any) -> None:
            recording.leave_gradients(gradients)
            self._finish_gradients(updater)
            self._update(updater)

        direct = step_on_gradients(updater.optimizer, recording.trained)
        return direct if direct and self.clip is None else update

    def _backward(self, updater: Updater, loss_fn: LossFunction, batch: Batch) -> dict[str, Any]:
        self._updated, track = False, self._tracks[updater.name]
        if not self._applies(updater, track, batch):
            return super()._backward(updater, loss_fn, batch)
        parameters = updater.parameters()
        gathered = (
            None if updater.gathered is None else [parameter.grad for parameter in parameters]
        )
        for parameter in parameters:
            parameter.grad = None
        call, whole = Call(loss_fn, batch), self._can_update(updater)
        recording = track.kept.get(call.signature)
        if (
            recording is not None
            and recording.steps_left > 1
            and _fits(recording, parameters, whole)
        ):
            recording.steps_left -= 1
            track.recordings, self._updated = 0, whole
            output, self._replayed = recording.run(call), (recording, call)
        else:
            output = self._record(updater, loss_fn, batch, call, whole)
        if self.combines:
            self._gather(updater, batch, gathered)
        return output

    def _finish_gradients(self, updater: Updater) -> None:
        if not self._updated:
            super()._finish_gradients(updater)

    def _update(self, updater: Updater) -> None:
        if not self._updated:
            super()._update(updater)

    def _applies(self, updater: Updater, track: Track, batch: Batch) -> bool:
        if track.abandoned:
            return False
        if self.hooks.forward_end or self.hooks.loss_computed:
            hook: Any = (self.hooks.forward_end or self.hooks.loss_computed)[0]
            self._abandon(
                updater, f"{type(hook.func.__self__).__name__} runs in the middle of the step"
            )
        elif updater.scaler is not None:
            self._abandon(updater, "precision='16-mixed' scales the loss; 'bf16-mixed' compiles")
        elif batch.n_rows not in self._sizes[:3]:
            self._sizes = [*self._sizes[:2], batch.n_rows]
            if len(self._sizes) == 3:
                self._warn("compiles only batches of the first size", "the batch size varies")
        full = not track.abandoned and batch.n_rows == self._sizes[0]
        return full and any(map(_requires_grad, updater.parameters()))

    def _can_update(self, updater: Updater) -> bool:
        """Tell whether clipping and the update can be part of the program."""
        if self.model.config.distributed:  # the workers exchange gradients in between
            return False
        if type(updater.optimizer) not in OPTIMIZERS:
            reason = f"{type(updater.optimizer).__name__} is not SGD, Adam or AdamW"
        elif self.combines:
            reason = "accumulate_batches gathers gradients over several batches"
        elif self.hooks.grad_computed:
            reason = "a callback has on_grad_computed"
        elif has_step_hooks(updater.optimizer):
            reason = "the optimizer has step hooks"
        else:
            return True
        self._warn("compiles the forward and backward passes, but not the update", reason)
        return False

    def _record(
        self, updater: Updater, loss_fn: LossFunction, batch: Batch, call: Call, whole: bool
    ) -> dict[str, Any]:
        """Run the Python code. If it proves fit to be compiled, take the step with its program."""
        track, parameters = self._tracks[updater.name], updater.parameters()
        if whole and not track.keys:
            updater.optimizer.step()  # idle without gradients; schedulers warn until they see one
        last = track.kept.pop(call.signature, None)
        unchanged = last is not None and not last.guard.change()
        before = None
        if last is not None:
            before = last.guard if unchanged else Guard(call.objects, last.code)
        addresses = before.addresses() if before else []
        recorder = Recorder(self.model.runtime.device)
        with recorder.recording():
            output = self._evaluate(updater, loss_fn, batch)
            if output["loss"].requires_grad:
                own = list(filter(_requires_grad, parameters)) if len(self.updaters) > 1 else None
                backward(output["loss"], own)  # unlike the method, it leaves the recorder on
        if not output["loss"].requires_grad:
            return super()._backward(updater, lambda _: output, batch)  # which says what is wrong
        recording = Recording(recorder, call, output, parameters)
        output = map_tensors(Tensor.detach, output)

        problem = recording.problem or side_effect(before, addresses, call, Call(loss_fn, batch))
        familiar = last is not None and recording.code.keys() <= last.code.keys()
        if not problem:
            guard = before if before and familiar else Guard(call.objects, recording.code)
            recording.protect(guard, call, batch)
            problem = recording.problem
        track.recordings += 1
        if last is not None and not problem:
            if recording.repeats(last):
                recording.steps_left = _AUDIT_EVERY if familiar else 0
            elif unchanged and last.steps_left and _are(recording.parameters, last.parameters):
                raise ValueError(
                    "The loss depends on something that changed where compile=True cannot see it, "
                    f"so up to {_AUDIT_EVERY} steps used its old value. Fit again with "
                    "compile=False, or keep that value in an attribute or a buffer."
                )
        if track.recordings > _MAX_RECORDINGS:
            problem = problem or f"its shapes or Python values change at every step; {_ADVICE}"
        if not problem and recording.trained:
            track.kept[call.signature] = recording
            if len(track.kept) > _MAX_KEPT:
                del track.kept[next(iter(track.kept))]
            recording.update = (
                Update(updater.optimizer, recording.trained, self.clip) if whole else None
            )
            if recording.update and not recording.update.is_ready:
                recording.steps_left = 0
                return output
            problem = self._compile(track, recording, call)
            if not problem:
                recorder.undo()
                self._updated = whole
                return recording.run(call)
        if problem:
            self._abandon(updater, problem)
        return output

    def _compile(self, track: Track, recording: Recording, call: Call) -> str | None:
        """Give `recording` its program, or say why there is none."""
        key, rule = recording.key(), recording.update.rule if recording.update else None
        track.keys.add(key)
        if len(track.keys) > _MAX_PROGRAMS:
            return f"changing shapes or Python values gave {_MAX_PROGRAMS} graphs; {_ADVICE}"
        inputs, device = recording.inputs(call), self.model.runtime.device
        static = recording.static_inputs()
        program = program_for(key, recording.tape, rule, inputs, static, device)
        if isinstance(program, str):
            return program
        recording.program = program
        return None

    def _gather(self, updater: Updater, batch: Batch, gathered: list[Any] | None) -> None:
        """Weigh a batch's gradients by its share, and add those of the batches before it."""
        share = self._share(updater, batch)
        updater.gathered = share if updater.gathered is None else updater.gathered + share
        for index, parameter in enumerate(updater.parameters()):
            earlier = gathered[index] if gathered else None
            if parameter.grad is None:
                parameter.grad = earlier
            else:
                weighed = parameter.grad * share
                parameter.grad = weighed if earlier is None else earlier.add_(weighed)

    def _abandon(self, updater: Updater, reason: str) -> None:
        self._tracks[updater.name].abandoned = True
        self._tracks[updater.name].kept.clear()
        self._warn(f"runs the steps of {updater.name!r} uncompiled", reason)

    def _warn(self, outcome: str, reason: str) -> None:
        if outcome not in self._warned:
            self._warned.add(outcome)
            warn(f"compile=True {outcome}: {reason}.")


class CompiledWorkerStepper(AveragingStepper, CompiledStepper):
    """Runs each worker's forward and backward passes through compiled code."""


_requires_grad = operator.attrgetter("requires_grad")


def _fits(recording: Recording, parameters: list[Any], whole: bool) -> bool:
    if recording.guard.change() or not _are(parameters, recording.parameters):
        return False
    return whole and recording.update.refresh() if recording.update else not whole


def _are(these: list[Any], those: list[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def side_effect(before: Guard | None, addresses: list[int], call: Call, after: Call) -> str | None:
    """Say what the loss has done to Python state, which a program would leave undone."""
    change = before.change() if before else None
    if call.signature != after.signature or not _are(call.tensors, after.tensors):
        change = "its batch or a captured variable"
    elif before and addresses != before.addresses():
        change = change or "a tensor's .data"
    return change and f"the loss has a side effect (it changes {change})"
