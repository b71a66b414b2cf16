"""What a pack adds to the recorder of `netwrap._capture`.

That one needs a private module of torch, so this file is imported only when a step is recorded.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from netwrap._capture.recorder import Recorder
from netwrap._capture.tape import Kernel

_BMM = torch.ops.aten.bmm.default


class _Call:
    """A Python function on a tape, which passes take for a kernel that they do not know."""

    namespace = "netwrap"

    def __init__(self, function: Callable[[], Tensor]) -> None:
        self._function = function

    def __call__(self) -> Tensor:
        return self._function()


class PackRecorder(Recorder):
    """Records some calls as a whole, and computes weights' gradients in their own layout."""

    def __init__(self) -> None:
        super().__init__()
        self._is_paused = False
        # The memory of the left operands of the forward pass's matrix products: layers' inputs.
        self._layer_inputs: set[torch.UntypedStorage] = set()

    def as_one_call(self, make: Callable[[], Tensor]) -> Tensor:
        """Put `make` itself on the tape, and not the kernels that it runs."""
        self._is_paused = True
        try:
            result = make()
        finally:
            self._is_paused = False
        self.append(_Call(make), [], {}, result)
        return result

    def record(self, kernel: Kernel, args: Sequence[Any], kwargs: dict[str, object]) -> Any:
        """Run one operation, and add it to the tape."""
        if self._is_paused:
            return kernel(*args, **kwargs)
        if kernel is _BMM:
            left, right = args
            is_forward_pass = torch.is_grad_enabled()
            if is_forward_pass:
                self._layer_inputs.add(left.untyped_storage())
            elif left.untyped_storage() in self._layer_inputs:
                # Autograd makes a weight's gradient transposed, which is slow to compute and to
                # copy. This changes the result's layout, so it cannot be a pass over the tape.
                operands = (self._transposed(right), self._transposed(left))
                return self._transposed(super().record(kernel, operands, {}))
        return super().record(kernel, args, kwargs)

    def _transposed(self, matrices: Tensor) -> Tensor:
        return super().record(torch.ops.aten.transpose.int, (matrices, 1, 2), {})
