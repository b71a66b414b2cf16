"""Training on the CPU what fails on the GPU that `device="auto"` took."""

from typing import Any

import torch

from netwrap._model.model import Model
from netwrap._training.callback import Callback
from netwrap._training.context import Context
from netwrap._utils.errors import warn


class CPUFallback(Callback):
    """Around a try of a fit, it takes in such a failure. In the next try, it warns of it."""

    is_on = False
    _reason: str | None = None
    _model: Model | None = None

    def watch(self, model: Model) -> None:
        """Note the model of this try."""
        is_chosen = model.config.device == "auto" and not model.config.distributed
        self._model = model if is_chosen and model.runtime.device.type != "cpu" else None
        self._step = model.progress.step

    def on_batch_end(self, ctx: Context, batch: Any, output: Any) -> None:
        if self._reason is not None:
            reason, self._reason = self._reason, None
            warn(
                f"device='auto' took the GPU, where the first step failed ({reason}), so the fit "
                "runs on the CPU. Make the module work on the GPU, or set device='cpu'."
            )

    def __enter__(self) -> None:
        self._model = None

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        # A model too large for the GPU would take days on the CPU.
        if not isinstance(error, RuntimeError | TypeError) or isinstance(
            error, torch.OutOfMemoryError
        ):
            return False
        if self._model is None or self._model.progress.step != self._step:
            return False
        self.is_on, self._reason = True, str(error).partition("\n")[0]
        return True
