"""A step that is recorded once as the kernels that it runs, and then replayed.

The record is taken below `vmap` and autograd, so a replay pays for neither of them, nor for the
module's Python code. That is right for code that has no side effects and reads no tensor's value,
which is all that a pack admits.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from netwrap._training.observer import RECORDING

Outside = Callable[[Callable[[], Tensor]], Tensor]  # calls what a replay must call as a whole
Step = Callable[[Tensor, Outside], list[Tensor]]


class Replayed:
    """Calls `step` on tensors of one shape. All other tensors that it uses must stay in place.

    It records the second call, as many steps come only once; or else the first, `at_once`.
    """

    def __init__(self, step: Step, at_once: bool = False) -> None:
        self.step, self.calls = step, int(at_once)
        self.replay: Callable[[Tensor], list[Tensor]] | None = None

    def __call__(self, rows: Tensor) -> list[Tensor]:
        rows = rows.clone(memory_format=torch.contiguous_format)  # one layout for all calls
        if self.replay is not None:
            with torch.inference_mode():
                return self.replay(rows)
        self.calls += 1
        recorder = _recorder(rows) if self.calls == 2 else None
        if recorder is None:
            return self.step(rows, lambda make: make())
        with RECORDING, recorder:
            results = self.step(rows, recorder.outside)
        self.replay = recorder.function(results)
        return results


def _recorder(rows: Tensor) -> Any:
    try:
        from netwrap._packs.recording import Recorder
    except ImportError:  # each step then runs the module's code
        return None
    return Recorder(rows)
