"""The default back end: a small step's kernels, called again without Python code and autograd.

It is on without being asked for. So it must give the bits of an ordinary step, and where it cannot
be used, the fit takes ordinary steps without a warning.
"""

import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.optim import Optimizer

from netwrap._capture import passes
from netwrap._capture.captured_step import Attempt, Backend, PythonStep, Verdict
from netwrap._capture.guard import Guard
from netwrap._capture.tape import is_ordinary
from netwrap._data.batch import Batch
from netwrap._model.means import Output
from netwrap._model.optimizers import parameters_of
from netwrap._model.snapshot import Snapshot
from netwrap._utils.nested import leaves

if TYPE_CHECKING:
    from netwrap._capture.recorder import CheckingRecorder

_FEWEST_STEPS = 100  # that repay a recording
_MAX_BYTES = 2**20  # of weights and activations; beyond it, the kernels are most of a step
_MAX_WATCHED_BYTES = 4 * _MAX_BYTES  # of all tensors in reach, which verifying copies and compares
_MAX_VALUES = 2000  # to watch; comparing more would cost what a replay saves
_MAX_GUARDS = 5  # in a fit; if something changes more often, recording does not pay
_PASSES = (passes.drop_idle_views, passes.use_python_bindings)


class Replay(Backend):
    """Trusts a tape that gives the very bits of an ordinary step from the same state."""

    gives_same_bits = True

    def __init__(
        self, optimizer: Optimizer, steps_left: Callable[[int], int], row_bytes: int | None
    ) -> None:
        """`steps_left` counts the steps by batch size; `row_bytes` are a row's activations."""
        self._optimizer = optimizer
        self._steps_left = steps_left
        self._row_bytes = row_bytes or _MAX_BYTES
        self._takes: dict[int, bool] = {}  # by batch size
        self._n_guards = 0

    def takes(self, batch: Batch) -> bool:
        n_rows = batch.n_rows
        if n_rows not in self._takes:
            self._takes[n_rows] = self._steps_left(n_rows) >= _FEWEST_STEPS and self._is_small(
                n_rows
            )
        return self._takes[n_rows]

    def _is_small(self, n_rows: int) -> bool:
        return n_rows * self._row_bytes + _bytes(parameters_of(self._optimizer)) <= _MAX_BYTES

    def problem_with(self, guard: Guard) -> str | None:
        self._n_guards += 1
        if self._n_guards > _MAX_GUARDS:
            return "what the loss reads changes too often"
        if guard.unseen_closures:
            return "the loss calls a function whose captured variables cannot be watched"
        if guard.size > _MAX_VALUES or _bytes(guard.tensors.values()) > _MAX_WATCHED_BYTES:
            return "the loss can read too much to watch"
        return None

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
            found = leaves([output, tensors, gradients, torch.get_rng_state()])
            return [x.numpy(force=True).tobytes() if isinstance(x, Tensor) else x for x in found]

        attempt.recorder.undo()
        with Snapshot() as before:
            before.keep_generators(torch.device("cpu"))
            before.keep_values(tensors)
            try:
                tape = recording.tape
                for apply in _PASSES:
                    tape = apply(tape)
                recording.program = tape.program()
                replayed = bits(recording.run(attempt.call))
            except Exception:  # whatever it is, the ordinary step below is right
                replayed = None

        output = attempt.python_step()
        if replayed is None or replayed != bits(output):
            return Verdict(output, problem="a replay differs from the step itself")
        return Verdict(output, is_verified=True)


def _bytes(tensors: Iterable[Tensor]) -> float:
    """Return the tensors' size; infinite if one cannot be on a tape for the CPU."""
    return sum(x.nbytes if is_ordinary(x) and x.is_cpu else math.inf for x in tensors)
