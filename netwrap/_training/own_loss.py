"""Catching the slips in a user's own loss that train a poor model without any error."""

import contextlib
import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from netwrap._data.batch import Batch
from netwrap._data.targets import IGNORED
from netwrap._model.means import as_output
from netwrap._model.model import Model
from netwrap._model.module_loss import ModuleLoss
from netwrap._model.trials import ignoring_faults, undisturbed
from netwrap._tasks.loss import Loss
from netwrap._tasks.regression import Regression
from netwrap._tasks.shapes import Broadcasts
from netwrap._training.state import Steps
from netwrap._utils.errors import warn
from netwrap._utils.nested import leaves

_ON_LOGITS = {"cross_entropy", "nll_loss", "binary_cross_entropy_with_logits"}
_ON_LOGITS |= {"softmax", "log_softmax", "sigmoid", "log_sigmoid"}
_USE_MODULE = "To train on the module's loss, use NeuralNet(module, criterion='module')."
_NOT_ALIGNED = "Then predict and the scores do not match y either; NeuralNet has the raw outputs."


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


def check_own_loss(steps: Steps, model: Model, output: Any, batch: Batch) -> None:
    """Watch the torch calls of one `get_loss`, unless it only calls one of torch's criteria."""
    loss, is_overridden = model.loss, model.config.overrides("get_loss")
    if output is None or (loss.kind and loss.is_torchs and not is_overridden):
        return
    watch = _Watch(leaves(output)[0] if model.task.output == "probabilities" else None)
    # A subclass may build something at its first call, or need what callbacks set up later.
    trial = undisturbed(model.modules.values(), model.runtime.device)
    with ignoring_faults(), contextlib.nullcontext() if is_overridden else trial, watch:
        steps.get_loss(output, batch)
    for pair in watch.found:
        # All pairs of outputs, or of targets, are what a ranking loss means to compare.
        fixed = [x.shape for x in pair if not x.requires_grad]
        if len(fixed) == 1 and fixed[0] in [getattr(y, "shape", None) for y in leaves(batch.y)]:
            message = (
                f"The loss combines shapes {tuple(pair[0].shape)} and {tuple(pair[1].shape)}, "
                "which would broadcast to a matrix over all pairs of rows. Match the output to the "
                "target, as by output.reshape(y.shape)."
            )
            if is_overridden or not (loss.kind or torch.is_tensor(output)):
                raise ValueError(message)
            warn(message)  # it got them aligned, so it may mean to
    if watch.takes_probabilities and is_overridden:
        warn(
            "The module returns probabilities, but get_loss passes them to a loss that takes "
            "logits or log-probabilities. Call super().get_loss, which converts them."
        )
    elif watch.takes_probabilities:
        warn(
            "The module's output counts as probabilities, but the criterion treats it as logits. "
            "Leave out the module's last softmax or sigmoid. If it has none, derive the criterion "
            "from nn.Module, not from nn.BCELoss."
        )


def check_weighted_loss(model: Model, output: Any, batch: Batch) -> None:
    """Warn of a criterion that is another loss under `reduction="none"`, as a root of a mean is."""
    if batch.weight is None or model.loss.is_torchs or model.config.overrides("get_loss"):
        return
    outputs, slopes = [x for x in leaves(output) if getattr(x, "requires_grad", False)], []
    for weight in (None, torch.ones_like(batch.weight)):
        with ignoring_faults(), undisturbed(model.modules.values(), model.runtime.device):
            loss = as_output(model.loss_of(output, replace(batch, weight=weight)))["loss"]
            parts = torch.autograd.grad(loss, outputs, retain_graph=True, materialize_grads=True)
            slope = torch.cat([part.flatten() for part in parts]).float()
            slopes.append(slope / slope.norm())  # a factor changes no minimum
    if len(slopes) == 2 and torch.dist(*slopes) > 0.02:
        warn(
            "Weights apply to the criterion's losses under reduction='none', but the mean of those "
            "is another loss than its own: an RMSE, for one, becomes the mean absolute error. "
            "Override get_loss, and apply batch.weight there."
        )


def compare_with_module_loss(model: Model, output: Any, batch: Batch) -> None:
    """Warn if the module has a loss of its own, which is not about each output and its target."""
    module, task = model.components["module"], model.task
    own, is_used = ModuleLoss(module), isinstance(model.loss, ModuleLoss)
    if (
        output is None
        or not ("labels" in own.names or own.takes_more)
        or model.config.overrides("get_loss")
    ):
        return
    batch, message = replace(batch, weight=None), ""
    with ignoring_faults(), undisturbed([module], model.runtime.device), torch.no_grad():
        plain = copy.copy(task)
        plain.weight_of_class, found = None, float(own.of(own.output(batch), batch)["loss"])
        # Class weights or label smoothing differ on purpose, so the default criterion may agree.
        losses = [*[model.loss] * (not is_used), Loss(task.default_criterion()())]
        given = [float(plain.loss(loss, output, batch)) for loss in losses]
        tolerance = 1e-4 if model.runtime.mixed_dtype is None else 1e-2
        if not found or any(math.isclose(found, x, rel_tol=tolerance) for x in given):
            return
        message = (
            f"The module's own loss on the first rows is {found:.6g}, but comparing each output "
            f"with its target gives {given[0]:.6g}. A language model, for one, shifts its labels. "
        )
    if message:
        warn(message + (_NOT_ALIGNED if is_used else _USE_MODULE))


def check_masked_labels(model: Model, batch: Batch) -> None:
    """Warn of labels at the positions that a tokenizer's mask calls padding."""
    mask, y = batch.X.get("attention_mask") if isinstance(batch.X, Mapping) else None, batch.y
    y = batch.X.get("labels") if y is None and mask is not None else y
    if not (torch.is_tensor(mask) and torch.is_tensor(y)) or y.shape != mask.shape:
        return
    ignored = {IGNORED, model.loss.option("ignore_index")}
    is_stock = not (y.is_floating_point() or model.config.overrides("get_loss", "compute_loss"))
    if is_stock and set(y[mask == 0].tolist()) - ignored:
        warn(
            "y has labels where attention_mask is 0, so the padding is trained and scored. Mark "
            "it, as by y.masked_fill(attention_mask == 0, -100)."
        )


@contextlib.contextmanager
def suggesting_module_loss(model: Model) -> Iterator[None]:
    """Add to an error that the module takes labels: an encoder-decoder cannot run without."""
    try:
        yield
    except Exception as error:
        own = ModuleLoss(model.components["module"])
        if "labels" in own.names and not isinstance(model.loss, ModuleLoss):
            error.add_note(f"The module can compute its own loss. {_USE_MODULE}")
        raise


class _Watch(Broadcasts):
    def __init__(self, probabilities: torch.Tensor | None) -> None:
        super().__init__()
        self.probabilities, self.takes_probabilities = probabilities, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.probabilities is not None and getattr(func, "__name__", "") in _ON_LOGITS:
            self.takes_probabilities |= args[0].data_ptr() == self.probabilities.data_ptr()
        return super().__torch_function__(func, types, args, kwargs)
