"""Checks of a regressor's targets against what its module and its loss can take."""

import itertools
import math
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import IterableDataset

from netwrap._checks.dry_run import DryRun
from netwrap._checks.loss import has_an_output_per_target, loss_on_cpu
from netwrap._checks.output import Limits, limits_of
from netwrap._data.columns import to_numpy
from netwrap._tasks.distributions import Distribution
from netwrap._tasks.general import moments
from netwrap._tasks.loss import setting_of
from netwrap._tasks.regression import Regression
from netwrap._tasks.scanning import scan_targets

# Targets within these bounds train well as they are.
_LARGEST = 3.0  # mean or standard deviation
_LEAST_SPREAD = 0.1
# How an untrained module's outputs compare with targets outside them.
_UNTRAINED_SIZE = 2.0
_FAR_BELOW = 0.25  # of the targets' size, for an output of untrained size
_VERY_FAR_BELOW = 0.01  # for any output
_FAR_BESIDE = 5.0  # standard deviations of the targets

_STANDARD_REACH = 4.0  # that an output must have to serve standardized targets
_MOST_LOST = 0.05  # of the targets' variance, that may lie beyond the output's limits
_THRESHOLDS: dict[Any, str] = {
    nn.HuberLoss: "delta",
    F.huber_loss: "delta",
    nn.SmoothL1Loss: "beta",
    F.smooth_l1_loss: "beta",
}


def target_scale(run: DryRun) -> None:
    """Repair: standardize targets that lie far from the outputs of an untrained module."""
    config = run.model.config
    task = run.model.task
    if not isinstance(task, Regression) or config.params.get("scale_target") != "auto":
        return
    task.awaits_scale = False
    has_link = task.log_rates or task.output != "auto"
    if task.scaled or has_link or config.overrides("get_loss", "compute_loss", "train_step"):
        return
    if not (isinstance(task, Distribution) or has_an_output_per_target(run)):
        return
    # A dataset is read for its targets only if its first ones call for it.
    known = to_numpy(run.rows.y) if run.source.y is None else run.source.y
    mean, variance = moments(known, None)
    spread = math.sqrt(variance.max())
    if abs(mean).max() <= _LARGEST and not spread:
        task.awaits_scale = True
        return
    if abs(mean).max() <= _LARGEST and _LEAST_SPREAD <= spread <= _LARGEST:
        return
    if not (_is_far_from_targets(run, task, spread) and _reaches_standard_values(run, task)):
        return
    threshold = _threshold_name(run)
    if not (isinstance(task, Distribution) or threshold or _is_free_of_units(run)):
        return
    if threshold:
        recipe = config.recipes["criterion"]
        is_set = threshold in recipe.settings
        task.keeps_threshold = is_set or setting_of(recipe.spec, {}, threshold, 1.0) != 1.0
    # A scale for each pixel or time step would tie the net to one size, and to each position.
    is_spatial = len(task.row_shape) > 1 or len(run.model.schema.row_shape or ()) > 1
    task.shares_scale = is_spatial or task.keeps_threshold or not run.has_stock_loss
    y, weight = _targets(run, task)
    task.scaled = True
    _learn_scale(run, task, y, weight)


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
    if task.output == "logits":
        limits = Limits(0.0, 1.0)
    else:
        outputs = map(task.centre, run.heads[0].trials(False))
        limits = limits_of(outputs, float(np.nanmin(y)), float(np.nanmax(y)))
    if _are_within(y, limits):
        return None
    if task.scaled:
        raw, weight = _targets(run, task)
        task.stays_positive = True
        _learn_scale(run, task, raw, weight)
        if _are_within(task.encode(raw), limits):
            return None
        is_chosen = run.model.config.params["scale_target"] != "auto"
        if _are_within(raw, limits) and is_chosen:
            return (
                f"scale_target takes the targets out of the range from {limits.floor:.3g} to "
                f"{limits.ceiling:.3g}, to which the module's last function keeps its output. Set "
                "scale_target=False, or leave out that function."
            )
        task.drop_scale()
        run.encode_again()
        y = raw
        if _are_within(y, limits):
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
    with run.trial():
        y = torch.linspace(-2, -1, run.output.numel(), dtype=run.rows.y.dtype)
        exact = y.reshape(run.output.shape)
        near = loss_on_cpu(run, exact, y.reshape(run.rows.y.shape))
        far = loss_on_cpu(run, exact - 1000, y.reshape(run.rows.y.shape))
        if far < near - 10 or (math.isnan(near) and math.isnan(far)):
            return (
                "scale_target makes some targets negative, and this loss is not made for those, as "
                "a Poisson loss is not. Set scale_target=False."
            )
    return None


def _is_far_from_targets(run: DryRun, task: Regression, spread: float) -> bool:
    """Tell an untrained module from one whose outputs are in the units of the targets already."""
    y = to_numpy(run.rows.y).astype(float).ravel()
    output = to_numpy(task.centre(run.output)).astype(float).ravel()
    if 0 < spread < _LEAST_SPREAD:
        return _size(output - y) > _FAR_BESIDE * spread
    share = _FAR_BELOW if _size(output) < _UNTRAINED_SIZE else _VERY_FAR_BELOW
    return _size(output) < share * max(_size(y), spread)


def _size(values: np.ndarray) -> float:
    known = values[~np.isnan(values)]
    return math.sqrt(np.square(known).mean()) if len(known) else 0.0


def _reaches_standard_values(run: DryRun, task: Regression) -> bool:
    """Tell whether the output can grow, as that of a last sigmoid or tanh cannot."""
    outputs = map(task.centre, itertools.islice(run.heads[0].trials(False), 6))
    return run.is_plain_mlp or any(values.max() > _STANDARD_REACH for values in outputs)


def _threshold_name(run: DryRun) -> str | None:
    """Name the argument at which a Huber loss turns from squared to absolute errors."""
    criterion = run.model.loss.criterion
    kind = type(criterion) if isinstance(criterion, nn.Module) else criterion
    function = getattr(kind, "func", kind)
    return next((name for known, name in _THRESHOLDS.items() if known is function), None)


def _is_free_of_units(run: DryRun) -> bool:
    """Tell whether the loss ranks outputs alike in any unit, as a relative error does not."""
    generator = torch.Generator().manual_seed(0)
    y = 1 + torch.rand(run.rows.y.shape, generator=generator, dtype=run.rows.y.dtype)
    errors = torch.rand(3, *y.shape, generator=generator, dtype=y.dtype) - 0.5

    def ratio(unit: float, offset: float) -> float:
        outputs = [(y + size * errors[index]) for index, size in enumerate((0.1, 1.0, 2.0))]
        outputs = [(values * unit + offset).reshape(run.output.shape) for values in outputs]
        small, medium, large = (loss_on_cpu(run, x, y * unit + offset) for x in outputs)
        return (medium - small) / (large - small)

    with run.trial():
        return math.isclose(ratio(1, 0), ratio(100, -150), rel_tol=1e-3)
    return False


def _are_within(y: np.ndarray, limits: Limits) -> bool:
    if limits == Limits():
        return True
    lost = np.nanmean(np.square(y - y.clip(limits.floor, limits.ceiling)))
    return bool(lost <= _MOST_LOST * np.nanvar(y) + 1e-9)


def _encoded_targets(run: DryRun) -> np.ndarray:
    return to_numpy(run.rows.y) if run.source.all_y is None else run.source.all_y


def _targets(run: DryRun, task: Regression) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the targets in their own units, with their weights; of a stream, the first ones."""
    source = run.source
    if source.raw_y is not None:
        return task.read(source.raw_y), source.sample_weight
    given = source.inputs.original
    if source.scanned[0] is None and not isinstance(
        getattr(given, "dataset", given), IterableDataset
    ):
        source.scanned = scan_targets(source.inputs, task, run.model.config.batch_size, None)
    if source.scanned[0] is None:
        return task.decode(run.rows.y), None
    return source.scanned


def _learn_scale(run: DryRun, task: Regression, y: np.ndarray, weight: np.ndarray | None) -> None:
    task.learn(y, weight)
    run.encode_again()
