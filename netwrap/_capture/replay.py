"""The default back end: a small step's kernels, called again without Python code and autograd.

It is on without being asked for. So it must give the bits of an ordinary step, and where it cannot
be used, the fit takes ordinary steps without a warning.
"""

import collections
import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.optim import Optimizer

from netwrap._capture import passes
from netwrap._capture.call import Shapes, shapes_of
from netwrap._capture.captured_step import ADVICE, Attempt, Backend, PythonStep, Verdict
from netwrap._capture.guard import Guard
from netwrap._capture.memory import assign_memory
from netwrap._capture.recording import Recording
from netwrap._capture.tape import Program, Tape, is_ordinary
from netwrap._data.batch import Batch
from netwrap._model.means import Output
from netwrap._model.optimizers import parameters_of
from netwrap._model.snapshot import Snapshot, generator_states
from netwrap._utils.nested import leaves

if TYPE_CHECKING:
    from netwrap._capture.recorder import CheckingRecorder

_FEWEST_STEPS = 100  # that repay a recording
_FEWEST_SIGHTINGS = 3  # of a shape among others, before its share of the steps is believed
_MAX_SHAPES = 8  # that are replayed in a fit
_MAX_COUNTED_SHAPES = 1000
_MAX_BYTES = 2**24  # of weights and activations; beyond it, the kernels are nearly all of a step
_ACTIVATIONS_PER_INPUT = 32  # a guess, where the dry run has not measured them
_MAX_WATCHED_BYTES = 2 * _MAX_BYTES  # of all tensors in reach, which verifying copies and compares
_MAX_VALUES = 10_000  # to watch; comparing more would cost what a replay saves
_FREE_GUARDS = 4  # for each shape's first, and then for changes that no replays have paid for
_STEPS_PER_GUARD = 40  # replayed steps that pay for one more recording


class Replay(Backend):
    """Trusts a tape that gives the very bits of an ordinary step from the same state."""

    gives_same_bits = True

    def __init__(
        self,
        optimizer: Optimizer,
        device: torch.device,
        steps_left: Callable[[], float],
        row_bytes: int | None,
        on_verified: Callable[[Tape, Shapes], None] | None = None,
    ) -> None:
        """`row_bytes` are a row's activations. `on_verified` learns of the most usual step."""
        self._optimizer = optimizer
        self._device = device
        self._steps_left = steps_left
        self._row_bytes = row_bytes
        self._on_verified = on_verified
        self._sightings: collections.Counter[Shapes] = collections.Counter()
        self._n_steps = 0
        self._taken: set[Shapes] = set()
        self._n_guards = 0

    # Which steps are worth it

    def takes(self, batch: Batch) -> bool:
        shapes = shapes_of(batch)
        self._n_steps += 1
        n_sightings = self._sightings.get(shapes, 0) + 1
        if n_sightings > 1 or len(self._sightings) < _MAX_COUNTED_SHAPES:
            self._sightings[shapes] = n_sightings
        if shapes in self._taken:
            return True
        refusal = self._refusal(batch, n_sightings)
        if refusal is None:
            self._taken.add(shapes)
        else:
            self.remark = refusal
        return refusal is None

    def count_repeats(self, batch: Batch, n_steps: int) -> None:
        self._n_steps += n_steps
        self._sightings[shapes_of(batch)] += n_steps

    def _refusal(self, batch: Batch, n_sightings: int) -> str | None:
        is_believed = n_sightings >= min(_FEWEST_SIGHTINGS, self._n_steps)
        expected = self._steps_left() * n_sightings / self._n_steps
        if not is_believed or expected < _FEWEST_STEPS or len(self._taken) == _MAX_SHAPES:
            return self.remark or f"fewer than {_FEWEST_STEPS} steps have batches of one shape"
        if self._row_bytes:
            activations: float = batch.n_rows * self._row_bytes
        else:
            inputs = [x for x in leaves(batch.X) if isinstance(x, Tensor)]
            activations = _ACTIVATIONS_PER_INPUT * _bytes(inputs)
        if activations + _bytes(parameters_of(self._optimizer)) > _MAX_BYTES:
            return f"weights and activations are sparse, or take over {_MAX_BYTES >> 20} MiB"
        return None

    def problem_with(self, guard: Guard, n_runs: int) -> str | None:
        self._n_guards += 1
        if self._n_guards > len(self._taken) + _FREE_GUARDS + n_runs / _STEPS_PER_GUARD:
            return f"what the loss reads changes too often; {ADVICE}"
        if guard.unseen_closures:
            return "the loss calls a function whose captured variables cannot be watched"
        if guard.size > _MAX_VALUES or _bytes(guard.tensors.values()) > _MAX_WATCHED_BYTES:
            return "the loss can read too much to watch"
        return None

    # Judging a tape

    def still_fits(self, recording: Recording) -> bool:
        return not recording.state_has_moved()

    def fall_back(
        self, recorder: "CheckingRecorder", output: Output, python_step: PythonStep
    ) -> Output:
        recorder.undo()  # a recorded step may round otherwise than an ordinary one
        return python_step()

    def verify(self, attempt: Attempt) -> Verdict:
        """Replay, and then take an ordinary step, both from the state before the recording."""
        recording = attempt.recording
        tensors = [*attempt.call.tensors, *attempt.guard.tensors.values()]

        def bits(output: Output) -> list[object]:
            gradients = [parameter.grad for parameter in recording.parameters]
            found = leaves([output, tensors, gradients, generator_states(self._device)])
            return [_bits(x) if isinstance(x, Tensor) else x for x in found]

        attempt.recorder.undo()
        with Snapshot() as before:
            before.keep_generators(self._device)
            before.keep_values(tensors)
            try:
                recording.program = _below_autograd(_optimized(recording).program())
                replayed = bits(recording.run(attempt.call))
            except Exception:  # whatever it is, the ordinary step below is right
                replayed = None

        output = attempt.python_step()
        if replayed is None or replayed != bits(output):
            return Verdict(output, problem="a replay differs from the step itself")
        shapes = shapes_of(attempt.call.batch)
        if self._on_verified is not None and 2 * self._sightings[shapes] >= self._n_steps:
            self._on_verified(recording.tape, shapes)
        return Verdict(output, is_verified=True)


def _optimized(recording: Recording) -> Tape:
    tape = recording.tape
    if passes.can_fold_views(tape):
        tape, memory = assign_memory(tape, recording.parameters[0].device)
        tape = passes.fold_views(tape, {**recording.fixed_inputs(), **memory})
    else:
        tape = passes.drop_idle_views(tape)
    return passes.use_python_bindings(tape)


def _below_autograd(program: Program) -> Program:
    """Skip autograd's bookkeeping, a microsecond for each kernel, by a private guard of torch's.

    Gradients stay enabled, as torch's LSTM kernel otherwise keeps nothing for its backward pass.
    """
    skipping_autograd = torch._C._AutoDispatchBelowADInplaceOrView

    def run(inputs: list[Tensor]) -> list[Tensor]:
        with skipping_autograd():
            return program(inputs)

    return run


def _bits(x: Tensor) -> bytes:
    """Return a tensor's values. Unlike numbers, these also compare equal for NaN."""
    flat = x.detach().cpu().clone(memory_format=torch.contiguous_format).view(-1)
    return flat.view(torch.uint8).numpy().tobytes()


def _bytes(tensors: Iterable[Tensor]) -> float:
    """Return the tensors' size; infinite if one cannot be on a tape."""
    return sum(x.nbytes if is_ordinary(x) else math.inf for x in tensors)
