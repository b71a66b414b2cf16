"""Catching the slips in a user's own loss that train a poor model without any error."""

from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional as F

from netwrap._data.batch import Batch
from netwrap._model.means import as_output
from netwrap._model.model import Model
from netwrap._model.trials import ignoring_faults, undisturbed
from netwrap._tasks.general import Task
from netwrap._tasks.regression import Regression
from netwrap._tasks.shapes import Broadcasts
from netwrap._training.state import Steps
from netwrap._utils.errors import warn
from netwrap._utils.nested import leaves

_ON_LOGITS = (F.cross_entropy, F.nll_loss, F.binary_cross_entropy_with_logits)


def check_scaled_targets(steps: Steps, model: Model, output: Any, batch: Batch) -> None:
    """Refuse standardized targets under a loss that has no minimum for those below 0."""
    task, y = model.task, batch.y
    is_default = model.config.params["criterion"] is None and not model.config.overrides("get_loss")
    if is_default or type(task) is not Regression or not task.scaled:
        return
    is_unfit = False
    with ignoring_faults(), undisturbed(model.modules.values(), y.device, steps), torch.no_grad():
        y = torch.linspace(-2, -1, y.numel()).to(y).reshape(y.shape)
        batch, exact = replace(batch, y=y, weight=None), y.reshape(output.shape)
        near, far = (as_output(steps.get_loss(exact - d, batch))["loss"] for d in (0, 1000))
        is_unfit = bool(far < near - 10 or (near.isnan() and far.isnan()))
    if is_unfit:
        raise ValueError(
            "scale_target makes some targets negative, and this loss is not made for those, as "
            "a Poisson loss is not. Set scale_target=False."
        )


def check_own_loss(steps: Steps, task: Task, output: Any, batch: Batch) -> None:
    """Watch the torch calls of one `get_loss`."""
    watch = _Watch(leaves(output)[0] if task.output == "probabilities" else None)
    with ignoring_faults(), watch:  # it may need what callbacks set up later
        steps.get_loss(output, batch)
    for pair in watch.found:
        # All pairs of outputs, or of targets, are what a ranking loss means to compare.
        fixed = [x.shape for x in pair if not x.requires_grad]
        if len(fixed) == 1 and fixed[0] in [getattr(y, "shape", None) for y in leaves(batch.y)]:
            raise ValueError(
                f"The loss combines shapes {tuple(pair[0].shape)} and {tuple(pair[1].shape)}, "
                "which would broadcast to a matrix over all pairs of rows. Match the output to the "
                "target, as by output.reshape(y.shape)."
            )
    if watch.takes_probabilities:
        warn(
            "The module returns probabilities, but get_loss passes them to a loss that takes "
            "logits or log-probabilities. Call super().get_loss, which converts them."
        )


class _Watch(Broadcasts):
    def __init__(self, probabilities: torch.Tensor | None) -> None:
        super().__init__()
        self.probabilities, self.takes_probabilities = probabilities, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _ON_LOGITS and args[0] is self.probabilities:
            self.takes_probabilities = True
        return super().__torch_function__(func, types, args, kwargs)
