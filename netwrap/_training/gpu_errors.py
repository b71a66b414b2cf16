"""Hints for the errors of a fit on a GPU."""

import contextlib
from collections.abc import Iterator

from netwrap._model.model import Model

# Only torch's allocator raises `torch.OutOfMemoryError`. The driver, cuBLAS and cuDNN report a full
# GPU as another `RuntimeError`, in these words.
_LACK_OF_MEMORY = ("out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED")


@contextlib.contextmanager
def explaining_gpu_errors(model: Model) -> Iterator[None]:
    """Add a remedy to a lack of memory, and to a first step that fails where "auto" has put it."""
    steps_before = model.progress.step
    try:
        yield
    except (RuntimeError, TypeError) as error:
        if model.runtime.device.type == "cpu":
            raise
        if any(words in str(error) for words in _LACK_OF_MEMORY):
            error.add_note(
                "The GPU is out of memory. Lower batch_size and raise accumulate_batches to match, "
                "set precision='bf16-mixed', or set device='cpu'."
            )
        elif model.config.device == "auto" and model.progress.step == steps_before:
            error.add_note(
                "device='auto' took the GPU. If the module works only on the CPU, set device='cpu'."
            )
        raise
