"""Checks of a regressor's targets against what its module and its loss can take."""

import math

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from netwrap._checks.dry_run import DryRun
from netwrap._checks.loss import has_an_output_per_target, loss_on_cpu
from netwrap._checks.module import Limits, limits_of
from netwrap._data.batch import tensors
from netwrap._data.columns import to_numpy
from netwrap._data.inputs import has_iterable_dataset
from netwrap._model.snapshot import holding
from netwrap._tasks.distributions import Distribution
from netwrap._tasks.general import scan_targets
from netwrap._tasks.loss import setting_of
from netwrap._tasks.regression import Regression

# Targets within these bounds train well as they are.
_LARGEST = 3.0  # mean or standard deviation
_LEAST_SPREAD = 0.1
# How an untrained module's outputs compare with targets outside them.
_UNTRAINED_SIZE = 2.0  # the largest root mean square of such outputs
_LARGEST_INPUT = 10.0  # from larger inputs, even an untrained module computes large outputs
_FAR_BELOW = 0.25  # of the targets' size
_FAR_BESIDE = 5.0  # standard deviations of the targets

_LAST_LAYERS = 4  # that may be the head, in the order of their definition
_ROUNDING = 0.02  # which covers mixed precision
_MOST_LOST = 0.05  # of the targets' variance, that may lie beyond the output's limits
_NO_VARIANCE = 1e-9  # lets constant targets pass in spite of rounding

# A loss without a minimum falls by more than `_FALL` when the output is lowered by `_PLUNGE`.
_PLUNGE = 1000
_FALL = 10

# The argument at which a Huber loss turns from squared to absolute errors.
_THRESHOLDS: dict[object, str] = {
    nn.HuberLoss: "delta",
    F.huber_loss: "delta",
    nn.SmoothL1Loss: "beta",
    F.smooth_l1_loss: "beta",
}
# The losses that depend only on the difference of output and target.
_OF_DIFFERENCES = (nn.MSELoss, F.mse_loss, nn.L1Loss, F.l1_loss, *_THRESHOLDS)


def target_scale(run: DryRun) -> None:
    """Repair: standardize targets that lie far from the outputs of an untrained module.

    That must change nothing but how fast the module learns. So the loss must be one of torch's,
    and the module must end in a linear layer with a bias, which can take up any mean and scale.
    """
    task = run.model.task
    if not isinstance(task, Regression) or task.scaled:
        return
    task.awaits_scale = False
    if not _may_scale(run, task):
        return
    # A dataset is read for its targets only if its first ones call for it.
    known = to_numpy(run.rows.y) if run.source.y is None else run.source.y
    task.see(known, None)
    assert task.seen is not None
    _, mean, variance = task.seen
    spread = math.sqrt(variance.max())
    is_constant = spread == 0
    if abs(mean).max() <= _LARGEST and (is_constant or _LEAST_SPREAD <= spread <= _LARGEST):
        # Constant or few targets say too little, so a later call's may still be scaled.
        task.awaits_scale = is_constant or (run.source.y is not None and task.has_seen_few)
        return
    if not (_is_far_from_targets(run, task, spread) and _ends_in_linear_layer(run, task)):
        return
    if threshold := _threshold_name(run):
        recipe = run.model.config.recipes["criterion"]
        # A threshold that the user has chosen is in the targets' units. torch's default is 1.
        is_set = threshold in recipe.settings
        task.keeps_threshold = is_set or setting_of(recipe.spec, {}, threshold, 1.0) != 1.0
    # A scale for each pixel or time step would tie the net to one size, and to each position.
    is_spatial = len(task.row_shape) > 1 or len(run.model.schema.row_shape or ()) > 1
    task.shares_scale = is_spatial or task.keeps_threshold
    y, weight = _targets(run, task)
    task.scaled = True
    _learn_scale(run, task, y, weight)


def _may_scale(run: DryRun, task: Regression) -> bool:
    """Tell whether nothing of the user's counts on the targets' original units."""
    config = run.model.config
    if config.params.get("scale_target") != "auto" or config.overridden or run.shows_targets:
        return False
    if config.params["optimizer"] is torch.optim.SGD:  # its steps grow with the targets already
        return False
    if isinstance(task, Distribution):
        return run.has_stock_loss or run.model.loss.is_torchs
    return _function_of(run) in _OF_DIFFERENCES and has_an_output_per_target(run)


def output_range(run: DryRun) -> str | None:
    """Targets that the module's last activation cannot reach. Repair: another scale, or none."""
    task = run.model.task
    if not isinstance(task, Regression) or task.kind != "regression" or task.log_rates:
        return None
    if not (isinstance(task, Distribution) or task.output_shape is not None):
        return None
    if not (task.scaled or run.has_stock_loss):  # the loss may take the output in other units
        return None
    y = _encoded_targets(run)
    if task.output == "logits":  # of a binary cross-entropy
        limits = Limits(0.0, 1.0)
    else:
        outputs = map(task.centre, run.heads[0].perturbed_outputs(False))
        limits = limits_of(outputs, float(np.nanmin(y)), float(np.nanmax(y)))
    if _are_within(y, limits):
        return None
    if task.scaled:
        # Try a scale that keeps the targets positive, and then none.
        y, weight = _targets(run, task)
        task.stays_positive = True
        _learn_scale(run, task, y, weight)
        if _are_within(task.encode(y), limits):
            return None
        fits_unscaled = _are_within(y, limits)
        if fits_unscaled and run.model.config.params["scale_target"] != "auto":
            return (
                f"scale_target takes the targets out of the range from {limits.floor:.3g} to "
                f"{limits.ceiling:.3g}, to which the module's last function keeps its output. Set "
                "scale_target=False, or leave out that function."
            )
        task.drop_scale()
        run.encode_again()
        if fits_unscaled:
            return None
    if task.output != "auto":
        return (
            f"The targets run from {np.nanmin(y):.3g} to {np.nanmax(y):.3g}, but a binary "
            "cross-entropy takes shares from 0 to 1. Rescale y, or use the default criterion."
        )
    return (
        f"The targets run from {np.nanmin(y):.3g} to {np.nanmax(y):.3g}, but the module's output "
        f"stays between {limits.floor:.3g} and {limits.ceiling:.3g}, as after a ReLU, softplus, "
        "sigmoid or tanh. Leave out that last function."
    )


def negative_targets(run: DryRun) -> str | None:
    """Standardized targets under a loss that has no minimum for those below 0."""
    config = run.model.config
    task = run.model.task
    is_default = config.params["criterion"] is None and not config.overrides("get_loss")
    if is_default or not (isinstance(task, Regression) and task.scaled):
        return None
    if not has_an_output_per_target(run):
        return None
    with run.attempt():
        y = torch.linspace(-2, -1, run.output.numel(), dtype=run.rows.y.dtype)
        exact = y.reshape(run.output.shape)
        targets = y.reshape(run.rows.y.shape)
        near = loss_on_cpu(run, exact, targets)
        far = loss_on_cpu(run, exact - _PLUNGE, targets)
        is_undefined = math.isnan(near) and math.isnan(far)
        if far < near - _FALL or is_undefined:
            return (
                "scale_target makes some targets negative, and this loss is not made for those, as "
                "a Poisson loss is not. Set scale_target=False."
            )
    return None


def _is_far_from_targets(run: DryRun, task: Regression, spread: float) -> bool:
    """Tell an untrained module from one whose outputs are in the units of the targets already."""
    inputs = [to_numpy(x) for x in tensors(run.batch.X) if x.is_floating_point()]
    if any(_root_mean_square(x) > _LARGEST_INPUT for x in inputs):
        return False
    y = to_numpy(run.rows.y).astype(float).ravel()
    output = to_numpy(task.centre(run.output)).astype(float).ravel()
    if _root_mean_square(output) > _UNTRAINED_SIZE:
        return False
    if 0 < spread < _LEAST_SPREAD and _root_mean_square(y) <= _LARGEST:
        return _root_mean_square(output - y) > _FAR_BESIDE * spread
    return _root_mean_square(output) < _FAR_BELOW * max(_root_mean_square(y), spread)


def _root_mean_square(values: np.ndarray) -> float:
    known = values[~np.isnan(values)]
    return math.sqrt(np.square(known).mean()) if len(known) else 0.0


def _ends_in_linear_layer(run: DryRun, task: Regression) -> bool:
    """Tell whether doubling a layer, and adding 1 to its bias, does the same to the output."""
    if run.is_plain_mlp:
        return True
    expected = 2 * task.centre(run.output) + 1
    layers = [layer for layer in run.module.modules() if _only_bias(layer) is not None]
    for layer in reversed(layers[-_LAST_LAYERS:]):
        with run.attempt():
            bias = _only_bias(layer)
            tensors = list(layer.parameters())
            with holding(tensors, [2 * x + 1 if x is bias else 2 * x for x in tensors]):
                found = task.centre(run.forward(run.batch))
            if torch.allclose(found, expected, atol=_ROUNDING):
                return True
    return False


def _only_bias(layer: nn.Module) -> nn.Parameter | None:
    """Return the one bias of a trained layer. A graph layer has its weights in sublayers."""
    named = {name: p for name, p in layer.named_parameters() if p.requires_grad}
    biases = [p for name, p in named.items() if name.rpartition(".")[2] == "bias"]
    return biases[0] if len(biases) == 1 < len(named) else None


def _function_of(run: DryRun) -> object:
    """Return the criterion's class, or its function."""
    criterion = run.model.loss.criterion
    if isinstance(criterion, nn.Module):
        return type(criterion)
    return getattr(criterion, "func", criterion)  # of a `functools.partial`


def _threshold_name(run: DryRun) -> str | None:
    """Name the argument at which a Huber loss turns from squared to absolute errors."""
    function = _function_of(run)  # the user's may not be hashable
    return next((name for known, name in _THRESHOLDS.items() if known is function), None)


def _are_within(y: np.ndarray, limits: Limits) -> bool:
    if limits == Limits():
        return True
    lost = np.nanmean(np.square(y - y.clip(limits.floor, limits.ceiling)))
    return bool(lost <= _MOST_LOST * np.nanvar(y) + _NO_VARIANCE)


def _encoded_targets(run: DryRun) -> np.ndarray:
    return to_numpy(run.rows.y) if run.source.all_y is None else run.source.all_y


def _targets(run: DryRun, task: Regression) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the targets unscaled, with their weights; of a stream, the first ones."""
    source = run.source
    if source.raw_y is not None:
        return task.read(source.raw_y), source.sample_weight
    if source.scanned[0] is None and not has_iterable_dataset(source.inputs):
        source.scanned = scan_targets(source.inputs, task, run.model.config.batch_size, None)
    if source.scanned[0] is None:
        return task.decode(run.rows.y), None
    return source.scanned


def _learn_scale(run: DryRun, task: Regression, y: np.ndarray, weight: np.ndarray | None) -> None:
    task.learn(y, weight)
    run.encode_again()
