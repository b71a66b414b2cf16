"""A step that is recorded once as the kernels that it runs, and then replayed.

The record is taken below `vmap` and autograd, so a replay pays for neither of them, nor for the
module's Python code. That is right for code that has no side effects and reads no tensor's value,
which is all that a pack admits.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from netwrap._capture import passes
from netwrap._capture.memory import assign_memory
from netwrap._capture.observer import RECORDING
from netwrap._capture.tape import Program, Ref
from netwrap._packs.fits import Unpackable

# Calls a function that makes a tensor. A replay calls it again, instead of repeating its kernels.
AsOneCall = Callable[[Callable[[], Tensor]], Tensor]
Step = Callable[[Tensor, AsOneCall], list[Tensor]]


def call_directly(make: Callable[[], Tensor]) -> Tensor:
    """Serve as the `AsOneCall` of a step that is not being recorded."""
    return make()


class Replayed:
    """Calls `step` on tensors of one shape. All other tensors that it uses must stay in place.

    Many steps come only once, so it records the second call; or the first, with `at_once`.
    """

    def __init__(self, step: Step, at_once: bool = False) -> None:
        self.step = step
        self.replay: Program | None = None
        self._n_calls = 0
        self._call_to_record = 1 if at_once else 2

    def __call__(self, rows: Tensor) -> list[Tensor]:
        rows = rows.clone(memory_format=torch.contiguous_format)  # one layout for all calls
        if self.replay is not None:
            try:
                with torch.inference_mode():
                    return self.replay([rows])
            except passes.LayoutError as error:
                raise Unpackable(str(error)) from error
        self._n_calls += 1
        if self._n_calls == self._call_to_record:
            return self._record(rows)
        return self.step(rows, call_directly)

    def _record(self, rows: Tensor) -> list[Tensor]:
        """Take the step, and keep its tape as `replay` if that can stand for later steps."""
        try:
            from netwrap._packs.recorder import PackRecorder
        except ImportError:  # each step then runs the module's code
            return self.step(rows, call_directly)

        recorder = PackRecorder()
        recorder.refer(rows)  # the first input, and the only one that changes
        with RECORDING, recorder:
            results = self.step(rows, recorder.as_one_call)
        tape = recorder.tape
        tape.outputs = recorder.refer(results)
        if recorder.problem is None and passes.can_fold_views(tape):
            fixed_inputs = {
                Ref(True, index): tensor
                for index, tensor in enumerate(recorder.inputs)
                if index > 0
            }
            tape, memory = assign_memory(tape, rows.device)
            self.replay = passes.fold_views(tape, fixed_inputs | memory).program()
        return results
