"""Noticing a fit that cannot give, or has not given, a useful model."""

import itertools
from typing import Any

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning

from netwrap._checks.names import refuse
from netwrap._data.batch import Batch
from netwrap._data.batches import Batching, cut, in_order
from netwrap._data.columns import to_numpy
from netwrap._data.inputs import Stream
from netwrap._data.source import Source
from netwrap._model.config import Config
from netwrap._model.inference import call
from netwrap._model.means import as_output
from netwrap._model.module_loss import ModuleLoss
from netwrap._model.trials import ignoring_faults, undisturbed
from netwrap._model.validation import Validation
from netwrap._tasks.regression import Regression
from netwrap._training.state import FitState
from netwrap._utils.errors import NonFiniteLossError, warn
from netwrap._utils.nested import leaves, map_tensors
from netwrap._utils.workers import ALONE

_MOST_BATCHES = 64  # that a diagnosis reads


def check_batching(source: Source, batching: Batching, config: Config) -> None:
    """Refuse batch settings that would do nothing, or leave rows out for good."""
    if names := batching.overruled(source):
        refuse(
            config.params,
            "batch_settings",
            f"{' and '.join(names)} would have no effect on training: a DataLoader or a batch "
            "sampler makes its own batches. Set that there and not on the net, or pass the dataset "
            "alone. predict_batch_size sets the batches of validation and prediction.",
        )
    options = source.inputs.reader.loader
    in_order = not (batching.shuffle or {"sampler", "batch_sampler"} & options.keys())
    if not (in_order and batching.limit and batching.size) or isinstance(source.inputs, Stream):
        return
    if len(source.rows()) > batching.limit * batching.size + 1:
        raise ValueError(
            "With shuffle=False, max_batches_per_epoch would train on the first rows only. "
            "Shuffle, or pass a DataLoader, which goes on where the last epoch ended."
        )


def remedy_for_nan(fit: FitState, usual: str) -> str:
    """Name the NaN in the data as the cause of a NaN in training; if there is none, the `usual`."""
    sources = [fit.source, *([fit.validation.source] if fit.validation else [])]
    for source in sources if fit.model.config.allow_nan else ():
        batches = in_order(source, fit.batching.size, lambda batch: batch)
        is_stream = isinstance(source.inputs, Stream)
        with ignoring_faults():
            for batch in itertools.islice(batches, _MOST_BATCHES if is_stream else None):
                if _has_nan(batch.X):
                    return (
                        "With allow_nan=True, NaN in X reached the module, which must replace it "
                        "before its first layer; the built-in MLP does not. Impute it, as with "
                        "SimpleImputer, or use a module that calls torch.nan_to_num."
                    )
                if _has_nan(batch.y):
                    return (
                        "With allow_nan=True, NaN in y reached the loss. Drop those rows, or use "
                        "a criterion that selects the known targets before it computes with them."
                    )
    return usual


def _has_nan(data: Any) -> bool:
    return any(isinstance(x, torch.Tensor) and bool(x.isnan().any()) for x in leaves(data))


def check_result(fit: FitState) -> None:
    """Refuse weights that the last step broke, and warn of a model that learned nothing."""
    model, config = fit.model, fit.model.config
    parameters = (p for module in model.modules.values() for p in module.parameters())
    if any(parameter.detach().sum().isnan() for parameter in parameters):
        remedy = remedy_for_nan(fit, "Lower lr, or scale the data.")
        raise NonFiniteLossError(f"The last step made the weights NaN. {remedy}")
    has_terms = len(config.train_entries) > 1 or isinstance(model.loss, ModuleLoss)
    if fit.data.partial or has_terms or config.overrides("compute_loss", "train_step"):
        return
    recipe = config.recipes["criterion"]
    is_default = recipe.spec in (None, model.task.default_criterion()) and not recipe.settings
    is_default = is_default and model.loss.criterion is not None
    is_known = is_default and not config.overrides("get_loss") and fit.own_rows.all_y is not None
    with ALONE.active():
        losses = _beaten_by_formula(fit) if is_known else _beaten_in_trial(fit)
    if losses:
        unscaled = isinstance(model.task, Regression) and not model.task.scaled
        warn(
            f"The training loss ended at {losses[0]:.4g}, no better than predicting a constant "
            f"({losses[1]:.4g}). Scale the inputs, {'set scale_target=True, ' * unscaled}change lr "
            "or raise max_epochs.",
            ConvergenceWarning,
        )


def _beaten_by_formula(fit: FitState) -> tuple[float, float] | None:
    """Return the default criterion's loss and the best constant's, unless the first is lower."""
    model, source = fit.model, fit.own_rows
    y = to_numpy(source.all_y) if isinstance(source.all_y, torch.Tensor) else source.all_y
    weight = model.task.class_weights(y) if source.weight is None else to_numpy(source.weight)
    is_stream = isinstance(source.inputs, Stream)
    if not is_stream and hasattr(y, "shape") and len(source.rows()) < y.shape[0]:
        weight = np.bincount(source.rows(), minlength=y.shape[0]) * (
            1.0 if weight is None else weight
        )
    constant, loss = model.task.constant_loss(y, weight), model.history[-1]["train_loss"]
    if not constant or loss < 0.99 * constant:
        return None
    if not is_stream:  # the epoch's mean lags behind the final weights, so measure those
        loss = model.evaluate(Validation(model.task, source), fit.host.steps.valid_epoch)["loss"]
    return (loss, constant) if loss >= 0.999 * constant else None


def _beaten_in_trial(fit: FitState) -> tuple[float, float] | None:
    """Return any loss beside that of a constant output, unless the first is lower."""
    model, source, runtime = fit.model, fit.own_rows, fit.model.runtime
    if isinstance(source.inputs, Stream):
        return None
    rows, module = np.random.default_rng(0).permutation(source.rows()), model.components["module"]
    size = fit.batching.size or len(rows)
    # A loss of unknown meaning may hold a large term that no output changes.
    margin = 1e-3 if model.loss.kind and not model.config.overrides("get_loss") else 0

    def measure(batch: Batch) -> list[float]:
        output = call(module, batch.X)
        main = model.task.main_output(output)
        row = model.task.constant_output(y, main)
        fits = row.numel() == main[0].numel()
        same = (row.reshape(main.shape[1:]) if fits else row).to(main).expand_as(main).contiguous()
        is_part = any(x is main for x in leaves(output))  # else it is joined from several
        outputs = (
            output,
            map_tensors(lambda x: same if x is main else x, output) if is_part else same,
        )
        return [float(as_output(fit.host.steps.get_loss(x, batch))["loss"]) for x in outputs]

    with ignoring_faults(), undisturbed(model.modules.values(), runtime.device, fit.host.steps):
        batches = (runtime.place(source.take(some)) for some in cut(rows, size))
        first = next(batches)
        y, totals = first.y, np.zeros(3)
        if source.y is not None:
            enough = rows[: max(size, 2**18 // y[0].numel())]
            y = source.take_from(source.y, enough).to(y.device)
        for batch in itertools.islice(itertools.chain([first], batches), _MOST_BATCHES):
            with model.evaluating(), runtime.autocast():
                totals += float(model.total_weight(batch)) * np.array([*measure(batch), 1])
            loss, constant = totals[:2] / totals[2]
            # More rows decide only where the first do not speak for the module.
            if loss < constant - 0.02 * abs(constant):
                return None
        if constant and loss > constant - margin * abs(constant):
            return loss, constant
    return None
