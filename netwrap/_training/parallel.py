"""What a step needs from a way to train on several workers. `distributed.py` has those ways."""

import contextlib
from collections.abc import Iterator

from torch import Tensor

from netwrap._training.state import LossFunction


class Parallel:
    """The points of a fit at which workers exchange weights or gradients."""

    def begin(self) -> None:
        """Run before the first step, once a checkpoint is resumed."""

    @contextlib.contextmanager
    def exchanging(self, optimizer_name: str, loss_fn: LossFunction) -> Iterator[LossFunction]:
        """Enclose one forward and backward pass, and yield the loss function to use for it."""
        yield loss_fn

    def finish_gradients(self, parameters: list[Tensor]) -> None:
        """Run before an update. Afterwards, each gradient is the mean over the workers."""

    def synchronize(self) -> None:
        """Run before the model is validated or stored."""
