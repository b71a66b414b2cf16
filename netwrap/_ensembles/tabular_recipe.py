"""How the table estimators train: batch size, schedule with EMA, and the selection of an epoch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Self, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim.swa_utils import get_ema_multi_avg_fn

from netwrap._data.batch import Batch
from netwrap._estimators.base import BaseNet
from netwrap._model.means import Output
from netwrap._modules.tabular import TabularMLP
from netwrap._training.callback import Callback
from netwrap._training.context import Context

# The parameters of each member, beside its sizes.
NET_PARAMS = {
    "module": TabularMLP,
    "optimizer": torch.optim.AdamW,
    "lr": 0.02,
    "optimizer__betas": (0.9, 0.95),
    "optimizer__eps": 3e-3,  # weights with faint gradients, mostly noise, move slowly
    "optimizer__weight_decay": 0.04,
    "loader__drop_last": True,  # all steps of all members then have one shape
}

# The batch size grows, and the number of epochs falls, with the square root of the rows.
_BATCH_PER_ROOT = 3
_MAX_BATCH = 1024
_SMALL_TABLE_BATCHES = 6  # a small table is cut into so many batches,
_SMALL_TABLE_BATCH_RANGE = (8, 128)  # as long as their size is in this range
_MIN_EFFECTIVE_ROWS = 8  # in a batch: steps are steady only if each has some of the heavy rows
_EPOCHS_TIMES_ROOT = 6000
_EPOCH_RANGE = (10, 75)
_MIN_STEPS_RANGE = (300, 700)  # a small table gets more epochs, for about a step per row

_WARMUP_STEPS = 200
_DECAY_SHARE = 1 / 3  # of the steps, at the end; the warm-up takes no more than that either
_EMA_RECENCY = 8  # step n enters the average with the share 8 / n

# Only some epochs are candidates to keep, as each costs a copy of the weights.
_CANDIDATE_RATIO = 1.3  # between an epoch and the candidate before it
_MAX_CANDIDATES = 100  # enough to reach the first epoch of any fit
_PATIENCE = 3  # candidates without a lower loss
# A regressor's losses tie if they differ by the share of 8 rows, of at least 500.
_TIE_ROWS = 8
_TIE_MIN_ROWS = 500

INVERSE_TEMPERATURES = 2 ** (np.arange(-12, 4) / 8)  # factors on the logits, from 0.35 to 1.3


class Budget(NamedTuple):
    batch_size: int
    max_epochs: int


def budget_for(row_weights: np.ndarray) -> Budget:
    """Return the batch size and the most epochs, for the weights of a member's training rows."""
    n_rows = len(row_weights)
    min_batch = np.clip(n_rows / _SMALL_TABLE_BATCHES, *_SMALL_TABLE_BATCH_RANGE)
    batch_size = np.clip(_BATCH_PER_ROOT * math.sqrt(n_rows), min_batch, _MAX_BATCH)
    rows_per_effective_row = np.mean(np.square(row_weights / row_weights.mean()))
    batch_size = max(batch_size, _MIN_EFFECTIVE_ROWS * rows_per_effective_row)
    steps_per_epoch = max(round(n_rows / batch_size), 1)

    epochs = np.clip(_EPOCHS_TIMES_ROOT / math.sqrt(n_rows), *_EPOCH_RANGE)
    min_steps = np.clip(n_rows, *_MIN_STEPS_RANGE)
    return Budget(n_rows // steps_per_epoch, round(max(epochs, min_steps / steps_per_epoch)))


@dataclass(eq=False)
class Candidates:
    """One member's candidate epochs, with its averaged weights and validation losses at each.

    A classifier has a loss for each of `INVERSE_TEMPERATURES`, and a regressor has one.
    """

    epochs: list[int] = field(default_factory=list)
    weights: list[list[Tensor]] = field(default_factory=list)
    losses: list[np.ndarray] = field(default_factory=list)


class Selected(NamedTuple):
    candidate: int  # a position in each member's `Candidates`
    inverse_temperature: float


class EpochSelection:
    """Selects one epoch for all members, by the loss on all folds: one is too small to tell."""

    def __init__(self, on_epoch: Callable[[], object]) -> None:
        self.by_seed: dict[int, Candidates] = {}  # each member has another seed
        self.on_epoch = on_epoch  # advances the progress bar
        self.max_candidates = math.inf

    def should_stop(self, n_candidates: int) -> bool:
        """Tell whether to stop after so many candidates. Later packs stop there too."""
        if n_candidates > _PATIENCE:
            best = self._summed_losses(n_candidates).min(1).argmin()
            if best < n_candidates - _PATIENCE:
                self.max_candidates = min(self.max_candidates, n_candidates)
        return n_candidates >= self.max_candidates

    def select(self, n_rows: int) -> Selected:
        """Select the candidate to keep, for members that have trained on `n_rows` each."""
        losses = self._summed_losses(min(len(member.losses) for member in self.by_seed.values()))
        is_regression = losses.shape[1] == 1
        if is_regression:
            # A mean of members overfits later than each does: of near ties, take the last.
            tolerance = _TIE_ROWS / max(n_rows, _TIE_MIN_ROWS)
            ties = np.flatnonzero(losses <= losses.min() * (1 + tolerance))
            return Selected(int(ties[-1]), 1.0)
        candidate, column = np.unravel_index(losses.argmin(), losses.shape)
        # Taking the mean tempers the members already, so half of their correction is enough.
        return Selected(int(candidate), float(INVERSE_TEMPERATURES[column]) ** 0.5)

    def apply(self, selected: Selected, net: BaseNet) -> None:
        """Give a member its weights of the selected epoch, and calibrate its last layer."""
        candidates = self.by_seed[net._fitted().progress.seed]
        module = cast(TabularMLP, net.module_)
        kept_weights = candidates.weights[selected.candidate]
        with torch.no_grad():
            for parameter, kept in zip(module.parameters(), kept_weights, strict=True):
                parameter.copy_(kept)
            for parameter in module.layers[-1].parameters():
                parameter.mul_(selected.inverse_temperature)
        net._fitted().progress.restored_epoch = candidates.epochs[selected.candidate]

    def _summed_losses(self, n_candidates: int) -> np.ndarray:
        """Sum the first losses of the members that have come so far; a row for each candidate."""
        curves = [
            member.losses[:n_candidates]
            for member in self.by_seed.values()
            if len(member.losses) >= n_candidates
        ]
        return np.asarray(np.sum(curves, 0))

    def __deepcopy__(self, memo: object) -> Self:
        return self  # each member gets a copy of its callback, and all report here


class ScheduleWithEMA(Callback):
    """Schedules the learning rate, and validates a moving average of the weights for `selection`.

    The average is about as good at any step as a schedule that ends there. So one run serves a
    noisy table, which is best after 50 steps, and a clean one, which takes thousands.
    """

    # In a pack, `selection` sees all folds in time to stop. That is safe, as the weights change
    # only in place.
    _wants_pack = True

    def __init__(self, selection: EpochSelection) -> None:
        self.selection = selection

    @property
    def depends_on_max_epochs(self) -> bool:
        return True

    def on_train_begin(self, ctx: Context) -> None:
        self._candidates = Candidates()
        self.selection.by_seed[ctx.seed] = self._candidates
        self._candidate_epochs = {
            round(ctx.last_epoch / _CANDIDATE_RATIO**power) for power in range(_MAX_CANDIDATES)
        }
        self._weights: list[Tensor] = list(ctx.modules["module"].parameters())
        self._averages = [weight.detach().clone() for weight in self._weights]
        self._param_group = ctx.optimizers["optimizer"].param_groups[0]
        if ctx.task == "regression":  # a mean over more targets has fainter gradients
            n_targets = len(self._weights[-1])  # the last layer's bias
            self._param_group["eps"] /= n_targets**0.5
        self._peak_lr = self._param_group["lr"]
        self._n_steps = ctx.last_epoch * (ctx.steps_per_epoch or 1)
        self._set_lr(0)

    def on_epoch_begin(self, ctx: Context) -> None:
        self._validated: list[tuple[Tensor, Batch]] = []
        if self.selection.should_stop(len(self._candidates.losses)):
            ctx.stop()

    def on_step_end(self, ctx: Context, optimizer_name: str) -> None:
        step = ctx.step
        update_averages = get_ema_multi_avg_fn(max(0, 1 - _EMA_RECENCY / step))
        update_averages(self._averages, self._weights, step)
        self._set_lr(step)

    def on_steps_pause(self, ctx: Context) -> None:
        self._swap_with_averages()  # for validation

    def on_valid_batch_end(self, ctx: Context, batch: Batch, output: Output) -> None:
        self._validated.append((output["y_pred"], batch))

    def on_epoch_end(self, ctx: Context) -> None:
        self._swap_with_averages()  # back, for training
        candidates = self._candidates
        has_room = len(candidates.losses) < self.selection.max_candidates
        if ctx.epoch in self._candidate_epochs and has_room:
            losses = [_batch_losses(ctx, y_pred, batch) for y_pred, batch in self._validated]
            candidates.epochs.append(ctx.epoch)
            candidates.weights.append([each.to("cpu", copy=True) for each in self._averages])
            candidates.losses.append(np.sum(losses, 0))
        self.selection.on_epoch()

    def _set_lr(self, step: int) -> None:
        """Rise in a line, stay at the peak, and fall in a line to 0."""
        warm_up = (step + 1) / min(_WARMUP_STEPS, self._n_steps * _DECAY_SHARE)
        decay = (1 - step / self._n_steps) / _DECAY_SHARE
        self._param_group["lr"] = self._peak_lr * min(warm_up, 1, decay)

    @torch.no_grad()
    def _swap_with_averages(self) -> None:
        for position, weight in enumerate(self._weights):
            average = self._averages[position]
            self._averages[position] = weight.clone()
            weight.copy_(average)


def _batch_losses(ctx: Context, y_pred: Tensor, batch: Batch) -> np.ndarray:
    """Return a batch's summed loss; for a classifier, at each of `INVERSE_TEMPERATURES`."""
    if ctx.task == "regression":
        losses = [(y_pred - batch.y.reshape(y_pred.shape)).square()]
    else:
        criterion: Callable[..., Tensor] = F.cross_entropy
        if ctx.classes is None:  # multilabel
            criterion = F.binary_cross_entropy_with_logits
        losses = [
            criterion(y_pred * factor, batch.y, reduction="none") for factor in INVERSE_TEMPERATURES
        ]
    by_row = torch.stack(losses).reshape(len(losses), batch.n_rows, -1).mean(2)
    if batch.weight is not None:
        by_row = by_row * batch.weight
    return by_row.sum(1).cpu().numpy()
