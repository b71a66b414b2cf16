"""Noticing a fit that cannot give, or has not given, a useful model."""

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from torch.utils.data import DataLoader

from netwrap._data.batches import Batching
from netwrap._data.columns import to_numpy
from netwrap._data.inputs import Stream
from netwrap._data.source import Source
from netwrap._model.config import Config
from netwrap._model.model import Model
from netwrap._model.validation import Validation
from netwrap._tasks.general import moments
from netwrap._tasks.regression import Regression
from netwrap._training.state import FitState
from netwrap._utils.errors import NonFiniteLossError, warn
from netwrap._utils.workers import ALONE

_MOST_SHIFTED_WEIGHT = 0.15


def check_batching(source: Source, batching: Batching) -> None:
    """Notice batch settings that would do nothing, or leave rows out for good."""
    given, options = source.inputs.original, source.inputs.reader.loader
    if isinstance(given, DataLoader):
        idle = [f"loader__{name}" for name in options]
        if batching.size not in (128, given.batch_size):  # 128 is the default
            idle.append("batch_size")
        if idle:
            warn(f"{idle[0]} has no effect: a DataLoader makes its own batches.")
    in_order = not (batching.shuffle or {"sampler", "batch_sampler"} & options.keys())
    if not (in_order and batching.limit and batching.size) or isinstance(source.inputs, Stream):
        return
    if len(source.rows()) > batching.limit * batching.size + 1:
        raise ValueError(
            "With shuffle=False, max_batches_per_epoch would train on the first rows only. "
            "Shuffle, or pass a DataLoader, which goes on where the last epoch ended."
        )


def check_weights(weight: np.ndarray, config: Config) -> None:
    """Notice weights that cancel out, since each batch's loss is divided by its own weight."""
    batch_size = config.batch_size and config.batch_size * config.accumulate_batches
    if batch_size is None or len(weight) <= batch_size or not np.ptp(weight):
        return
    if batch_size == 1:
        raise ValueError("Weights compare the rows of a batch, so batch_size=1 cannot apply them.")
    n_used = len(weight) // batch_size * batch_size
    batches = np.random.default_rng(0).permutation(weight)[:n_used].reshape(-1, batch_size)
    applied = batches / batches.sum(1, keepdims=True) / len(batches)
    lost = (batches / batches.sum() - applied).ravel()[np.argsort(-batches.ravel(), kind="stable")]
    if (shifted := np.cumsum(lost).max()) > _MOST_SHIFTED_WEIGHT:
        warn(
            f"The heaviest rows are so rare that most batches of {batch_size} lack them, so "
            f"{shifted:.0%} of the total weight goes to lighter rows instead. Raise batch_size, or "
            "draw rows by weight: loader__sampler=WeightedRandomSampler(weights, len(weights))."
        )


def check_target_scale(source: Source) -> None:
    """Warn if a continued fit's targets lie far outside the first fit's, which set their scale."""
    task, y = source.encoder, source.y
    if isinstance(task, Regression) and task.scaled and y is not None and np.abs(y).mean() > 30:
        warn(
            "These targets lie far outside those of the first fit, which fixed their scale. Start "
            "with rows that cover the range of y, or scale y yourself and set scale_target=False."
        )


def check_result(fit: FitState) -> None:
    """Refuse weights that the last step broke, and warn of a model that learned nothing."""
    model, source = fit.model, fit.own_rows
    parameters = (p for module in model.modules.values() for p in module.parameters())
    if any(parameter.detach().sum().isnan() for parameter in parameters):
        raise NonFiniteLossError("The last step made the weights NaN. Lower lr, or scale the data.")
    constant = None if fit.data.partial else _constant_loss(model, source)
    loss = model.history[-1]["train_loss"]
    if not constant or loss < 0.99 * constant:
        return
    # The epoch's mean lags behind the final weights, so measure those before warning.
    if not isinstance(source.inputs, Stream):
        with ALONE.active():
            rows = Validation(model.task, source)
            loss = model.evaluate(rows, fit.host.steps.valid_epoch)["loss"]
    if loss >= 0.999 * constant:
        unscaled = isinstance(model.task, Regression) and not model.task.scaled
        warn(
            f"The training loss ended at {loss:.4g}, no better than predicting a constant "
            f"({constant:.4g}). Scale the inputs, {'set scale_target=True, ' * unscaled}change lr "
            "or raise max_epochs.",
            ConvergenceWarning,
        )


def _constant_loss(model: Model, source: Source) -> float | None:
    """Return the loss of a constant prediction, for the losses whose meaning is known."""
    y, task, loss, config = source.all_y, model.task, model.loss, model.config
    if y is None or len(config.train_entries) > 1:  # a critic adds a term
        return None
    y = to_numpy(y) if isinstance(y, torch.Tensor) else y
    weight = task.class_weights(y) if source.weight is None else to_numpy(source.weight)
    recipe = config.recipes["criterion"]
    is_default = recipe.spec in (None, task.default_criterion()) and not recipe.settings
    if is_default and not config.overrides("get_loss", "compute_loss", "train_step"):
        return task.constant_loss(y, weight)
    is_distance = loss.kind == "elementwise" and not (loss.takes_log_rates or loss.sums)
    if type(task) is not Regression or not is_distance or config.overridden or y.size > 2**22:
        return None
    mean, targets = torch.tensor(moments(y, weight)[0]), torch.tensor(y, dtype=torch.float64)
    return float(
        loss(mean.expand_as(targets), targets, None if weight is None else torch.tensor(weight))
    )
