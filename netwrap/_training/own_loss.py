"""Catching the two slips in a user's own loss that train a poor model without any error."""

import contextlib
import warnings
from typing import Any

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from netwrap._data.batch import Batch
from netwrap._tasks.general import Task
from netwrap._training.state import Steps
from netwrap._utils.errors import warn
from netwrap._utils.nested import leaves

_ELEMENTWISE = ("sub", "__sub__", "__rsub__", "mul", "__mul__", "div", "__truediv__")


def check_own_loss(steps: Steps, task: Task, output: Any, batch: Batch) -> None:
    """Watch the torch calls of one `get_loss`."""
    watch = _Watch(output, batch, getattr(task, "output", None) == "probabilities")
    # It may need what callbacks set up later; a real fault shows in the first step.
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"), watch:
        steps.get_loss(output, batch)
    if watch.broadcast:
        raise ValueError(
            "The loss combines shapes {} and {}, which would broadcast to a matrix over all pairs "
            "of rows. Match the output to the target, as by output.reshape(y.shape).".format(
                *watch.broadcast
            )
        )
    if watch.takes_probabilities:
        warn(
            "The module returns probabilities, but get_loss passes them to a loss that takes "
            "logits or log-probabilities. Call super().get_loss, which converts them."
        )


class _Watch(TorchFunctionMode):
    def __init__(self, output: Any, batch: Batch, are_probabilities: bool) -> None:
        super().__init__()
        self.probabilities = leaves(output)[0] if are_probabilities else None
        self.y, self.spare = batch.y, {(batch.n_rows,), (batch.n_rows, 1)}
        self.broadcast: list[tuple[int, ...]] = []
        self.takes_probabilities = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, pair = (
            getattr(func, "__name__", ""),
            [x for x in args[:2] if isinstance(x, torch.Tensor)],
        )
        if func in (F.cross_entropy, F.nll_loss) and args[0] is self.probabilities:
            self.takes_probabilities = True
        if name in _ELEMENTWISE or name.endswith("_loss"):
            shapes = [tuple(x.shape) for x in pair]
            against_y = any(x is self.y for x in pair) and any(x.requires_grad for x in pair)
            if against_y and set(shapes) == self.spare and (1,) not in shapes:
                self.broadcast = shapes
        return func(*args, **(kwargs or {}))
