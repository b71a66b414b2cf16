"""Making a regressor's intervals cover as many held-out rows as they claim.

A net's own quantiles and spreads fit its training rows, on which its errors are smaller than on
new ones. Split conformal prediction corrects them by the errors on the validation rows.
"""

import functools
import math

import numpy as np

from netwrap._data.batches import in_order
from netwrap._data.columns import to_numpy
from netwrap._data.inputs import Stream
from netwrap._model.inference import call, with_gradients_if_needed
from netwrap._model.modes import IN_PREDICTION
from netwrap._model.seeds import preserved_generators
from netwrap._tasks.distributions import Distribution
from netwrap._tasks.outputs import with_row_axis
from netwrap._training.state import FitState
from netwrap._utils.nested import map_leaves

_FEWEST_ROWS = 10  # whose errors say more than the net's own estimate
_FEWEST_TO_SPLIT = 2 * _FEWEST_ROWS


def wants_held_out_rows(fit: FitState) -> bool:
    """Tell whether `valid_split="auto"` holds out rows to calibrate on."""
    if not isinstance(fit.model.task, Distribution) or fit.model.config.valid_split != "auto":
        return False
    if fit.data.partial:  # a chunk's rows may have been trained on in an earlier call
        return False
    return isinstance(fit.source.inputs, Stream) or len(fit.source.rows()) >= _FEWEST_TO_SPLIT


def share_to_calibrate(fit: FitState, usual: float) -> float:
    """Return the share of rows to hold out: the `usual` one, or more if that is too few."""
    if isinstance(fit.source.inputs, Stream):
        return usual
    return max(usual, _FEWEST_ROWS / len(fit.source.rows()))


def calibrate(fit: FitState) -> None:
    """Calibrate the present weights. Each worker of a distributed fit does so by itself."""
    model = fit.model
    task = model.task
    if not isinstance(task, Distribution) or fit.validation is None:
        return
    source = fit.validation.source
    errors = []
    weights = []
    checksum = 0.0
    module = model.components["module"]
    device = model.runtime.device
    forward = functools.partial(with_gradients_if_needed, call, module)
    with preserved_generators(device), model.evaluating(), model.runtime.autocast():
        for batch in in_order(source, model.chunk_rows(source.inputs), model.runtime.place):
            output = IN_PREDICTION.run(module, forward, batch.X, device, model.config.params)
            if batch.n_rows == 1:
                output = map_leaves(with_row_axis, output)
            errors.append(to_numpy(task.errors(output, batch.y)))
            weight = np.ones(batch.n_rows) if batch.weight is None else to_numpy(batch.weight)
            weights.append(weight)
            checksum += float(to_numpy(batch.y).sum(dtype=np.float64))
    if sum(map(np.count_nonzero, weights)) < _FEWEST_ROWS:
        return
    # A continued fit that splits off other rows than before may have trained on them. Their
    # errors are then too small, so they may widen the intervals, but not narrow them.
    progress = model.progress
    are_same_rows = math.isclose(checksum, progress.calibrated_on, rel_tol=1e-9, abs_tol=1e-9)
    are_unseen = not fit.continued or fit.data.X_val is not None or are_same_rows
    progress.calibrated_on = checksum if are_unseen else math.inf
    weight = np.concatenate(weights).astype(np.float64)
    task.calibrate(np.concatenate(errors)[weight > 0], weight[weight > 0], may_narrow=are_unseen)
