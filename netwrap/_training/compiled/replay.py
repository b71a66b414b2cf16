"""Without `compile`: a small step's kernels, called again without its Python code and autograd.

Nobody asked for it, so it must give an ordinary step's bits, and it steps aside without a word.
"""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from netwrap._data.batch import Batch
from netwrap._training.compiled.call import Call
from netwrap._training.compiled.recording import Recording
from netwrap._training.compiled.rewrites import bound
from netwrap._training.compiled.stepper import CompiledStepper, Track, side_effect
from netwrap._training.compiled.tape import Recorder, is_ordinary
from netwrap._training.guard import Guard
from netwrap._training.observer import Observer, is_traced
from netwrap._training.step import LossFunction, Stepper, Updater
from netwrap._training.update import backward
from netwrap._utils.exports import is_own
from netwrap._utils.nested import leaves, map_tensors

_FEWEST_STEPS = 100  # that repay a recording
_MAX_BYTES = 2**20  # of weights and activations; beyond it, the kernels are most of a step
_MAX_VALUES = 2000  # to watch; comparing more would cost what a replay saves
_MAX_RECORDINGS = 5  # in a fit


class ReplayingStepper(CompiledStepper):
    """Observes an ordinary step, looks for side effects in the next, and records in the third."""

    def begin(self) -> None:
        """Step aside wherever the user's code runs between steps, or a debugger may."""
        super().begin()
        runtime, self._recordings = self.model.runtime, 0
        self._observed: dict[Any, tuple[Guard, bool]] = {}  # and whether free of side effects
        applies = (
            self._owns_the_steps()
            and all(is_own(type(callback)) for callback in self.hooks.callbacks)
            and not (self.hooks.forward_end or self.hooks.loss_computed or self._layout)
            and not (runtime.mixed_dtype or is_traced())
            and runtime.device.type == "cpu"
        )
        for track in self._tracks.values():
            track.abandoned = not applies

    def _applies(self, updater: Updater, track: Track, batch: Batch) -> bool:
        if not track.abandoned and batch.n_rows not in self._sizes:
            fit, model, is_full = self.fit, self.model, batch.n_rows == self.fit.batching.size
            in_epoch = max((fit.steps_per_epoch or 0) - 1, 1) if is_full else 1
            steps = in_epoch * (fit.last_epoch - len(model.history) + 1)
            size = batch.n_rows * (model.schema.activation_bytes or _MAX_BYTES)
            if steps >= _FEWEST_STEPS and size + _bytes(updater.parameters()) <= _MAX_BYTES:
                self._sizes.append(batch.n_rows)
            track.abandoned = is_full and not self._sizes
        return not track.abandoned and batch.n_rows in self._sizes

    def _can_update(self, updater: Updater) -> bool:
        return False

    def _record(
        self, updater: Updater, loss_fn: LossFunction, batch: Batch, call: Call, whole: bool
    ) -> dict[str, Any]:
        track = self._tracks[updater.name]
        ordinary = functools.partial(Stepper._backward, self, updater, loss_fn, batch)
        track.kept.pop(call.signature, None)
        guard, is_pure = self._observed.pop(call.signature, (None, False))
        if guard is None or guard.change():
            observer, self._recordings = Observer(), self._recordings + 1
            with observer.active():
                output = ordinary()
            goes_on = False
            if observer.is_plain() and self._recordings <= _MAX_RECORDINGS:
                with contextlib.suppress(Exception):  # as from an object that cannot be looked at
                    guard = Guard(call.objects, observer.code)
                    self._observed[call.signature] = guard, False
                    is_small = _bytes(guard.tensors.values()) <= 4 * _MAX_BYTES
                    goes_on = (
                        is_small
                        and guard.size <= _MAX_VALUES
                        and not (guard.problem or guard.unseen_closures)
                    )
        elif not is_pure:
            addresses, output = guard.addresses(), ordinary()
            goes_on = not side_effect(guard, addresses, call, Call(loss_fn, batch))
            self._observed[call.signature] = guard, True
        else:
            output = self._compare(updater, loss_fn, batch, call, guard)
            goes_on = call.signature in track.kept
        track.abandoned = not goes_on
        return output

    def _compare(
        self, updater: Updater, loss_fn: LossFunction, batch: Batch, call: Call, guard: Guard
    ) -> dict[str, Any]:
        """Record, replay, and take an ordinary step, all from one state. Keep what is equal."""
        tensors, parameters = [*call.tensors, *guard.tensors.values()], updater.parameters()
        recorder, replayed = Recorder(self.model.runtime.device, tensors), None

        def bits(output: dict[str, Any]) -> list[Any]:
            found = leaves([output, tensors, [p.grad for p in parameters], torch.get_rng_state()])
            return [x.numpy(force=True).tobytes() if isinstance(x, Tensor) else x for x in found]

        with contextlib.suppress(Exception):  # the ordinary step raises what is not our doing
            with recorder.recording():
                output = self._evaluate(updater, loss_fn, batch)
                backward(output["loss"], None)
            if guard.change():  # a side effect of this batch's, which must not happen twice
                return map_tensors(Tensor.detach, output)
            recording = Recording(recorder, call, output, parameters)
            recording.protect(guard, call, batch)
            if not recording.problem:
                recorder.undo()
                recording.program, recording.steps_left = recording.tape.function(bound), 2**62
                replayed = bits(recording.run(call))
        recorder.undo()
        output = Stepper._backward(self, updater, loss_fn, batch)
        if replayed is not None and replayed == bits(output):
            self._tracks[updater.name].kept[call.signature] = recording
        return output


def _bytes(tensors: Iterable[Tensor]) -> float:
    return sum(x.nbytes if is_ordinary(x) and x.is_cpu else torch.inf for x in tensors)
