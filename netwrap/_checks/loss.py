"""Checks of the user's loss. Each returns the cause and a remedy, or `None`."""

import dataclasses
from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional as F

from netwrap._checks.dry_run import DryRun
from netwrap._data.batch import tensors
from netwrap._data.sequences import IGNORED
from netwrap._model.means import as_output
from netwrap._model.module_loss import ModuleLoss
from netwrap._model.perturbation import on_cpu
from netwrap._tasks.classification import Classification
from netwrap._tasks.loss import Loss
from netwrap._tasks.regression import Regression
from netwrap._utils.nested import leaves, map_tensors, to_device

USE_MODULE_LOSS = "To train on the module's loss, use NeuralNet(module, criterion='module')."

_SURE_LOGIT = 5.0  # of a made-up output that is sure of its class
_NUDGE = 0.003  # by which an output is moved, to see whether the loss rises on both sides
_MOST_ANGLE = 0.02  # between two gradients that count as the same
_CLEARLY_LOWER = 0.5  # of the loss of a constant, for that of the targets themselves
# Transformations of the targets that a loss may expect of the output.
_LINKS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "log(y)": torch.log,
    "log(1 + y)": torch.log1p,
    "logit(y)": torch.logit,
}


def loss_on_cpu(run: DryRun, output: torch.Tensor, y: torch.Tensor) -> float:
    """Return the loss of made-up values, which must not reach a GPU. Call it in an attempt."""
    model = run.model
    batch = dataclasses.replace(to_device(run.batch, "cpu"), y=y, weight=None)
    if run.steps and model.config.overrides("get_loss"):
        return float(as_output(run.steps.get_loss(output, batch))["loss"])
    criterion = model.loss.criterion
    if isinstance(criterion, nn.Module):
        criterion = on_cpu(criterion)
    return float(as_output(model.task.loss(Loss(criterion), output, batch))["loss"])


def has_an_output_per_target(run: DryRun) -> bool:
    """Tell whether a plain regressor's module returns one tensor, of the targets' size."""
    if type(run.model.task) is not Regression or not torch.is_tensor(run.output):
        return False
    return torch.is_tensor(run.rows.y) and run.output.numel() == run.rows.y.numel()


def broadcast(run: DryRun) -> str | None:
    """A loss that compares each row's output with the targets of all rows."""
    shapes = run.training_pass.broadcast
    if not shapes:
        return None
    if not run.model.config.overrides("get_loss") and _prefers_the_targets(run):
        return None
    return (
        f"The loss combines shapes {tuple(shapes[0])} and {tuple(shapes[1])}, which would "
        "broadcast to a matrix over all pairs of rows. Match the output to the target, as by "
        "output.reshape(y.shape)."
    )


def _prefers_the_targets(run: DryRun) -> bool:
    """Tell a loss between two sets, such as an MMD, from a slip, under which a constant is best."""
    with run.attempt():
        # Values between 0 and 1 suit any loss. The constant is their mean.
        y = torch.linspace(0.1, 0.9, run.rows.y.numel(), dtype=run.output.dtype)
        exact = y.reshape(run.output.shape)
        targets = y.reshape(run.rows.y.shape)
        constant = torch.full_like(exact, 0.5)
        exact_loss = loss_on_cpu(run, exact, targets)
        return exact_loss < _CLEARLY_LOWER * loss_on_cpu(run, constant, targets)
    return False


def ignored_class(run: DryRun) -> str | None:
    """An `ignore_index` inside the user's loss, which gets positions and not labels."""
    task = run.model.task
    if not isinstance(task, Classification) or task.multilabel or run.has_stock_loss:
        return None
    labels = task.classes.tolist()
    for index in sorted(run.training_pass.ignored):
        is_position = 0 <= index < len(labels)
        # It skips another label by its position, or fails to skip the one that it means.
        is_misread = labels[index] != index if is_position else index in labels
        if is_misread and index != IGNORED:
            return (
                f"The loss has ignore_index={index}, but it gets positions in classes_, "
                f"{labels[:10]}, and not labels. Take it out of the loss. Leave the rows of that "
                "label out of X and y; for tokens or pixels, set the classifier's ignore_label."
            )
    return None


def double_softmax(run: DryRun) -> str | None:
    """A loss of the user's that takes the module's probabilities for logits."""
    if run.model.task.output != "probabilities" or not run.training_pass.treats_output_as_logits:
        return None
    if run.model.config.overrides("get_loss"):
        return (
            "The module returns probabilities, but get_loss passes them to a loss that takes "
            "logits or log-probabilities. Call super().get_loss, which converts them."
        )
    return (
        "The module's output counts as probabilities, but the criterion treats it as logits. "
        "Leave out the module's last softmax or sigmoid. If it has none, derive the criterion "
        "from nn.Module, not from nn.BCELoss."
    )


def single_column(run: DryRun) -> str | None:
    """A cross-entropy over one column, which is 0 whatever the output is."""
    if run.model.task.kind != "general" or run.model.config.overrides("get_loss"):
        return None
    for head in run.heads:
        is_column = torch.is_tensor(head.y) and head.y.shape[1:] == (1,)
        if head.loss.takes_classes and is_column and head.y.is_floating_point():
            return (
                "A cross-entropy over a single column is always 0. For targets from 0 to 1, set "
                "criterion=nn.BCEWithLogitsLoss."
            )
    return None


def untrained_output(run: DryRun) -> str | None:
    """A loss that trains something other than what `predict` reads."""
    config = run.model.config
    is_predicted = run.model.task.kind in ("classification", "regression")
    if not is_predicted or run.has_stock_loss or config.overrides("compute_loss", "train_step"):
        return None
    if run.training_pass.trains_other_output:
        return (
            "The loss trains another of the module's outputs than the one that predictions come "
            "from, which is the entry `logits`, or else the first. Return the trained one first."
        )
    if _rewards_low_logits(run):
        return (
            "The loss falls when the output for the right class is the lowest, but predict takes "
            "the highest. Let the module return logits: negate its output, and not in the loss."
        )
    if link := _link_of_loss(run):
        return (
            f"The loss is least where the output is {link}, but predict returns the output as it "
            "is. Undo the transformation at the end of the module, so that it returns y; or "
            "transform y, as TransformedTargetRegressor does."
        )
    return None


def _rewards_low_logits(run: DryRun) -> bool:
    task = run.model.task
    if type(task) is not Classification or task.multilabel or task.output != "logits":
        return False
    with run.attempt():
        y = run.rows.y.cpu()
        signs = 2 * F.one_hot(y, len(task.classes)) - 1  # 1 for the right class, and else -1
        if task.n_columns:  # a single column stands for the second of two classes
            signs = signs[:, -task.n_columns :]
        sure_output = (_SURE_LOGIT * signs.reshape(run.output.shape)).to(run.output.dtype)
        # The labels vary and the output stays, so a term without labels, as a teacher's, cancels.
        wrong_y = (y + 1) % len(task.classes)
        return loss_on_cpu(run, sure_output, wrong_y) < loss_on_cpu(run, sure_output, y)
    return False


def _link_of_loss(run: DryRun) -> str | None:
    """Name the function of the targets at which a regressor's loss has its minimum, if any."""
    if not has_an_output_per_target(run) or run.model.loss.takes_log_rates:
        return None
    if run.model.task.output == "logits":
        return None
    with run.attempt():
        # Each of the links is defined between 0 and 1.
        y = torch.linspace(0.2, 0.8, run.output.numel(), dtype=run.rows.y.dtype)
        targets = y.reshape(run.rows.y.shape)

        def loss_at(values: torch.Tensor) -> float:
            return loss_on_cpu(run, values.reshape(run.output.shape), targets)

        at_targets = loss_at(y)
        for name, link in _LINKS.items():
            best = link(y)
            least = loss_at(best)
            nudged = (best + _NUDGE, best - _NUDGE, best * (1 + _NUDGE), best * (1 - _NUDGE))
            if least < at_targets and all(least < loss_at(values) for values in nudged):
                return name
    return None


def weighted_criterion(run: DryRun) -> str | None:
    """A criterion that is another loss under `reduction="none"`, as a root of a mean is."""
    model = run.model
    if run.rows.weight is None or run.output is None or model.loss.is_torchs:
        return None
    if model.loss.criterion is None or model.config.overrides("get_loss"):
        return None

    def direction(weight: torch.Tensor | None) -> torch.Tensor:
        """Return the gradient of the loss by the output, scaled to length 1."""
        output = map_tensors(lambda x: x.clone().requires_grad_(x.is_floating_point()), run.output)
        batch = dataclasses.replace(run.batch, weight=weight)
        loss = as_output(model.loss_of(output, batch))["loss"]
        inputs = [x for x in leaves(output) if getattr(x, "requires_grad", False)]
        parts = torch.autograd.grad(loss, inputs, materialize_grads=True)
        gradient = torch.cat([part.flatten() for part in parts]).float()
        return gradient / gradient.norm()  # a factor changes no minimum

    with run.attempt(), torch.enable_grad():
        ones = torch.ones_like(run.rows.weight, device=model.runtime.device)
        if torch.dist(direction(None), direction(ones)) > _MOST_ANGLE:
            return (
                "Weights apply to the criterion's losses under reduction='none', but the mean of "
                "those is another loss than its own: an RMSE, for one, becomes the mean absolute "
                "error. Override get_loss, and apply batch.weight there."
            )
    return None


def shifted_labels(run: DryRun) -> str | None:
    """A causal model, which shifts its labels itself, where each output meets its own label."""
    model = run.model
    y = run.rows.y
    if run.output is None or not torch.is_tensor(y) or y.is_floating_point() or y.ndim != 2:
        return None
    if isinstance(model.loss, ModuleLoss):
        if not model.loss.skipped:
            return None
        return (
            "The module's loss compares each output with the next label, as a language model's "
            f"does, so a classifier's predictions and scores would not match y. {USE_MODULE_LOSS}"
        )
    module_loss = ModuleLoss(run.module)
    takes_labels = "labels" in module_loss.names or module_loss.takes_more
    if not takes_labels or model.config.overrides("get_loss"):
        return None
    if not _labels_are_the_inputs(run):
        return None
    with run.attempt():
        batch = run.batch
        module_loss.learn(dataclasses.replace(batch, y=_labels(run, batch.y), weight=None))
    if not module_loss.skipped:
        return None
    return (
        "y equals the input, and the criterion compares each output with the label at its own "
        "position, so the module would learn to copy. Its own loss shifts the labels, as a "
        f"language model needs. {USE_MODULE_LOSS}"
    )


def _labels_are_the_inputs(run: DryRun) -> bool:
    """Tell whether the labels that count are the tokens that the module gets."""
    labels = _labels(run, run.rows.y).cpu().long()
    is_counted = labels != IGNORED
    same_shape = [x.cpu().long() for x in tensors(run.rows.X) if x.shape == labels.shape]
    return any(bool((x == labels)[is_counted].all()) for x in same_shape)


def _labels(run: DryRun, y: torch.Tensor) -> torch.Tensor:
    """Turn a classifier's positions in `classes_` back into its labels, if those are numbers."""
    task = run.model.task
    if not isinstance(task, Classification) or task.classes.dtype.kind not in "iu":
        return y
    classes = torch.as_tensor(task.classes.astype(int), device=y.device)
    return classes[y.clamp(min=0)].where(y >= 0, IGNORED)
