"""Saying why a fit on a GPU has failed, and noticing one that has not given a useful model."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning

from netwrap._data.batch import Batch
from netwrap._data.batches import cut
from netwrap._data.columns import to_numpy
from netwrap._data.inputs import Stream
from netwrap._model.inference import call
from netwrap._model.means import as_output
from netwrap._model.model import Model
from netwrap._model.module_loss import ModuleLoss
from netwrap._model.snapshot import ignoring_errors, preserved_state
from netwrap._model.validation import Validation
from netwrap._tasks.regression import Regression
from netwrap._training.state import FitState
from netwrap._utils.errors import warn
from netwrap._utils.nested import leaves, map_tensors
from netwrap._utils.types import Nested
from netwrap._utils.workers import ALONE

_MOST_BATCHES = 64  # that a diagnosis reads
_MOST_TARGETS = 2**18  # numbers, from which the best constant is found
_CLEAR_GAIN = 0.01  # over a constant's loss, from which an epoch's mean needs no second look
_CLEAR_GAIN_ON_SAMPLE = 0.02  # the same for a few batches, whose mean is less sure
_LEAST_GAIN = 0.001  # below which the model is no better than a constant
# Only torch's allocator raises `torch.OutOfMemoryError`. The driver, cuBLAS and cuDNN report a full
# GPU as another `RuntimeError`, in these words.
_LACK_OF_MEMORY = ("out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED")


class _Losses(NamedTuple):
    of_model: float
    of_constant: float  # of the best output that is the same for all rows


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


def check_result(fit: FitState) -> None:
    """Warn of a model that has learned nothing."""
    model = fit.model
    # A constant is a baseline only for a loss that compares one output with the targets.
    has_terms = len(model.config.train_entries) > 1 or isinstance(model.loss, ModuleLoss)
    if fit.data.partial or has_terms or model.config.overrides("compute_loss", "train_step"):
        return
    with ALONE.active():
        if _has_default_loss(model) and fit.own_rows.all_y is not None:
            losses = _no_better_by_formula(fit)
        else:
            losses = _no_better_when_measured(fit)
    if losses is None:
        return
    remedies = ["Scale the inputs"]
    if isinstance(model.task, Regression) and not model.task.scaled:
        remedies.append("set scale_target=True")
    warn(
        f"The training loss ended at {losses.of_model:.4g}, no better than predicting a constant "
        f"({losses.of_constant:.4g}). {', '.join(remedies)}, change lr or raise max_epochs.",
        ConvergenceWarning,
    )


def _has_default_loss(model: Model) -> bool:
    recipe = model.config.recipes["criterion"]
    return (
        recipe.spec in (None, model.task.default_criterion())
        and not recipe.settings
        and model.loss.criterion is not None
        and not model.config.overrides("get_loss")
    )


def _no_better_by_formula(fit: FitState) -> _Losses | None:
    """Return the default criterion's losses, unless the model beats the constant."""
    model = fit.model
    source = fit.own_rows
    y = to_numpy(source.all_y) if isinstance(source.all_y, torch.Tensor) else source.all_y
    weight = model.task.class_weights(y) if source.weight is None else to_numpy(source.weight)
    is_stream = isinstance(source.inputs, Stream)
    if not is_stream and hasattr(y, "shape") and len(source.rows()) < y.shape[0]:
        counts = np.bincount(source.rows(), minlength=y.shape[0])  # 0 for held-out rows
        weight = counts * (1.0 if weight is None else weight)
    constant = model.task.constant_loss(y, weight)
    loss = model.history[-1]["train_loss"]
    if not constant or loss < (1 - _CLEAR_GAIN) * constant:
        return None
    if not is_stream:  # the epoch's mean lags behind the final weights, so measure those
        loss = model.evaluate(Validation(model.task, source), fit.host.steps.valid_epoch)["loss"]
    return _Losses(loss, constant) if loss >= (1 - _LEAST_GAIN) * constant else None


def _no_better_when_measured(fit: FitState) -> _Losses | None:
    """Return any criterion's losses on some batches, unless the model beats the constant."""
    model = fit.model
    source = fit.own_rows
    runtime = model.runtime
    if isinstance(source.inputs, Stream):
        return None
    rows = np.random.default_rng(0).permutation(source.rows())
    size = fit.batching.size or len(rows)
    # A loss of unknown meaning may hold a large term that no output changes.
    is_known = model.loss.kind and not model.config.overrides("get_loss")
    least_gain = _LEAST_GAIN if is_known else 0

    with ignoring_errors(), preserved_state(model.modules.values(), runtime.device, fit.host.steps):
        batches = (runtime.place(source.take(some)) for some in cut(rows, size))
        first = next(batches)
        y = first.y
        if source.y is not None:
            enough = rows[: max(size, _MOST_TARGETS // y[0].numel())]
            y = source.take_from(source.y, enough).to(y.device)
        totals = np.zeros(2)
        total_weight = 0.0
        for batch in itertools.islice(itertools.chain([first], batches), _MOST_BATCHES):
            with model.evaluating(), runtime.autocast():
                weight = float(model.total_weight(batch))
                totals += weight * np.array(_batch_losses(fit, batch, y))
            total_weight += weight
            loss, constant = totals / total_weight
            # More rows decide only where the first do not speak for the module.
            if loss < constant - _CLEAR_GAIN_ON_SAMPLE * abs(constant):
                return None
        if constant and loss > constant - least_gain * abs(constant):
            return _Losses(loss, constant)
    return None


def _batch_losses(fit: FitState, batch: Batch, y: Nested) -> _Losses:
    """Measure a batch with the module's output, and with the best constant for the targets `y`."""
    task = fit.model.task
    output = call(fit.model.components["module"], batch.X)
    main = task.main_output(output)
    row = task.constant_output(y, main)
    if row.numel() == main[0].numel():
        row = row.reshape(main.shape[1:])
    constant: Nested = row.to(main).expand_as(main).contiguous()
    if any(part is main for part in leaves(output)):  # else it is joined from several
        in_its_place = constant
        constant = map_tensors(lambda part: in_its_place if part is main else part, output)

    def loss_of(y_pred: Nested) -> float:
        return float(as_output(fit.host.steps.get_loss(y_pred, batch))["loss"])

    return _Losses(loss_of(output), loss_of(constant))
