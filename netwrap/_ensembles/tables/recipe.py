"""How the table estimators train: batch size, schedule with EMA, and the selection of an epoch."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from netwrap._data.batch import Batch
from netwrap._estimators.base import BaseNet
from netwrap._model.batched_muon import BatchedMuon
from netwrap._model.means import Output
from netwrap._model.optimizer_rules import for_each
from netwrap._modules.tabular import TabularMLP
from netwrap._training.callback import Callback
from netwrap._training.context import Context
from netwrap._utils.types import Params

_MODULE_SETTINGS = {"dropout": 0.04, "n_waves": 8, "n_mixtures": 3}
_CLASSIFIER_LAYERS = (48, 48, 48)
_REGRESSOR_LAYERS = (48, 48)
_MUON_EPOCHS = 0.6  # as a share of those that AdamW needs
LEARNING_RATE = 0.02
EPSILON = 3e-3  # Adam's: weights with faint gradients, mostly noise, move slowly
# The parameters of each member that the table estimators do not offer.
NET_PARAMS = {
    "optimizer": torch.optim.AdamW,
    "optimizer__betas": (0.9, 0.95),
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
_PATIENCE = 2  # candidates without a lower loss
# A regressor's losses tie if they differ by the share of 8 rows, of at least 500.
_TIE_ROWS = 8
_TIE_MIN_ROWS = 500

INVERSE_TEMPERATURES = 2 ** (np.arange(-12, 4) / 8)  # factors on the logits, from 0.35 to 1.3


class TimeIsUp(KeyboardInterrupt):
    """Ends the training of all members at once, as Ctrl-C does."""


def params_for_tabular_mlp(settings: Params, *, is_regressor: bool) -> Params:
    """Return a member's parameters that suit the built-in module, given the user's `settings`."""
    hidden = _REGRESSOR_LAYERS if is_regressor else _CLASSIFIER_LAYERS
    settings = {"hidden": hidden, **_MODULE_SETTINGS, **settings}
    params = {f"module__{name}": value for name, value in settings.items()}
    n_hidden = np.size(settings["hidden"])
    if is_regressor and n_hidden:  # Muon lowers a regressor's error, and raises a classifier's
        matrices = [(f"layers.{2 * i}.weight", {"orthogonalize": True}) for i in range(n_hidden)]
        params |= {"optimizer": BatchedMuon, "param_groups": matrices}
    return params


class Budget(NamedTuple):
    batch_size: int
    max_epochs: int


def budget_for(
    row_weights: np.ndarray, batch_size: int | None = None, optimizer: object = None
) -> Budget:
    """Return the batch size and the most epochs, for the weights of a member's training rows."""
    n_rows = len(row_weights)
    if batch_size is None:
        min_batch = np.clip(n_rows / _SMALL_TABLE_BATCHES, *_SMALL_TABLE_BATCH_RANGE)
        wanted = np.clip(_BATCH_PER_ROOT * math.sqrt(n_rows), min_batch, _MAX_BATCH)
        rows_per_effective_row = np.mean(np.square(row_weights / row_weights.mean()))
        wanted = max(wanted, _MIN_EFFECTIVE_ROWS * rows_per_effective_row)
        batch_size = n_rows // max(round(n_rows / wanted), 1)  # so that few rows are left over
    batch_size = min(batch_size, n_rows)
    steps_per_epoch = n_rows // batch_size

    epochs = np.clip(_EPOCHS_TIMES_ROOT / math.sqrt(n_rows), *_EPOCH_RANGE)
    min_steps = np.clip(n_rows, *_MIN_STEPS_RANGE)
    epochs = max(epochs, min_steps / steps_per_epoch)
    return Budget(batch_size, round(epochs * (_MUON_EPOCHS if optimizer is BatchedMuon else 1)))


@dataclass(eq=False)
class Candidates:
    """One member's candidate epochs, with its averaged weights and validation losses at each.

    A classifier has a loss for each of `INVERSE_TEMPERATURES`, and a regressor has one.
    """

    epochs: list[int] = field(default_factory=list)
    weights: list[list[Tensor]] = field(default_factory=list)  # the parameters, then the buffers
    losses: list[np.ndarray] = field(default_factory=list)


class Selected(NamedTuple):
    candidate: int  # a position in each member's `Candidates`
    inverse_temperature: float


class EpochSelection:
    """Selects one epoch for all members, by the loss on all folds: one is too small to tell."""

    def __init__(
        self, loss: str, on_epoch: Callable[[], object], deadline: float = math.inf
    ) -> None:
        self.by_seed: dict[int, Candidates] = {}  # each member has another seed
        self.loss = loss  # a regressor's, by its name
        self.on_epoch = on_epoch  # advances the progress bar
        self.deadline = deadline  # by `time.monotonic`
        self.max_candidates = math.inf
        self.patience = _PATIENCE

    def stop_at(self, selected: Selected) -> None:
        """Train up to a candidate that other members have selected, whatever the losses are."""
        self.max_candidates = selected.candidate + 1
        self.patience = _MAX_CANDIDATES

    def should_stop(self, n_candidates: int) -> bool:
        """Tell whether to stop after so many candidates. Later packs stop there too."""
        if n_candidates > self.patience:
            best = self._summed_losses(n_candidates).min(1).argmin()
            if best < n_candidates - self.patience:
                self.max_candidates = min(self.max_candidates, n_candidates)
        return n_candidates >= self.max_candidates

    def drop_stragglers(self) -> None:
        """Forget the members that an early end has left behind the others, or untrained."""
        most = max((len(member.losses) for member in self.by_seed.values()), default=0)
        fewest = max(most - 1, 1)  # the end may have come while a pack was being validated
        self.by_seed = {k: x for k, x in self.by_seed.items() if len(x.losses) >= fewest}

    def select(self, n_rows: int, *, calibrates: bool = True) -> Selected:
        """Select the candidate to keep, for members that have trained on `n_rows` each."""
        losses = self._summed_losses(min(len(member.losses) for member in self.by_seed.values()))
        is_regression = losses.shape[1] == 1
        if is_regression:
            # A mean of members overfits later than each does: of near ties, take the last.
            tolerance = _TIE_ROWS / max(n_rows, _TIE_MIN_ROWS)
            ties = np.flatnonzero(losses <= losses.min() * (1 + tolerance))
            return Selected(int(ties[-1]), 1.0)
        if not calibrates or not losses.any():
            return Selected(int(losses[:, INVERSE_TEMPERATURES == 1].argmin()), 1.0)
        candidate, column = np.unravel_index(losses.argmin(), losses.shape)
        # Taking the mean tempers the members already, so half of their correction is enough.
        return Selected(int(candidate), float(INVERSE_TEMPERATURES[column]) ** 0.5)

    def apply(self, selected: Selected, net: BaseNet) -> None:
        """Give a member its weights of the selected epoch, and calibrate its last layer."""
        candidates = self.by_seed[net._fitted().progress.seed]
        module = net.module_
        kept_weights = candidates.weights[selected.candidate]
        tensors = (*module.parameters(), *module.buffers())
        for tensor, kept in zip(tensors, kept_weights, strict=True):
            # Not in place: after an early end, a tensor is still a view of its pack's matrix.
            tensor.data = kept.to(tensor.device, copy=True)
        if type(module) is TabularMLP:
            for parameter in module.layers[-1].parameters():
                parameter.data *= selected.inverse_temperature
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
        self._param_groups = ctx.optimizers["optimizer"].param_groups
        self._peak_lr = self._param_groups[0]["lr"]
        self._n_steps = ctx.last_epoch * (ctx.steps_per_epoch or 1)
        self._set_lr(0)

    def on_epoch_begin(self, ctx: Context) -> None:
        self._validated: list[tuple[Tensor, Batch]] = []
        if self.selection.should_stop(len(self._candidates.losses)):
            ctx.stop()

    def on_step_end(self, ctx: Context, optimizer_name: str) -> None:
        step = ctx.step
        with torch.no_grad():
            for_each("lerp_", self._averages, self._weights, min(1.0, _EMA_RECENCY / step))
        self._set_lr(step)
        if time.monotonic() > self.selection.deadline:
            raise TimeIsUp

    def on_train_end(self, ctx: Context) -> None:
        if not self._candidates.losses and ctx.step:  # training has ended within its first epoch
            n_losses = 1 if ctx.task == "regression" else len(INVERSE_TEMPERATURES)
            self._add_candidate(ctx, np.zeros(n_losses))

    def on_steps_pause(self, ctx: Context) -> None:
        self._swap_with_averages()  # for validation

    def on_valid_batch_end(self, ctx: Context, batch: Batch, output: Output) -> None:
        self._validated.append((output["y_pred"], batch))

    def on_epoch_end(self, ctx: Context) -> None:
        self._swap_with_averages()  # back, for training
        has_room = len(self._candidates.losses) < self.selection.max_candidates
        if ctx.epoch in self._candidate_epochs and has_room:
            loss = self.selection.loss
            losses = [_batch_losses(ctx, loss, *validated) for validated in self._validated]
            self._add_candidate(ctx, np.sum(losses, 0))
        self.selection.on_epoch()

    def _add_candidate(self, ctx: Context, losses: np.ndarray) -> None:
        tensors = (*self._averages, *ctx.modules["module"].buffers())
        self._candidates.epochs.append(len(ctx.history))
        self._candidates.weights.append([each.to("cpu", copy=True) for each in tensors])
        self._candidates.losses.append(losses)

    def _set_lr(self, step: int) -> None:
        """Rise in a line, stay at the peak, and fall in a line to 0."""
        warm_up = (step + 1) / min(_WARMUP_STEPS, self._n_steps * _DECAY_SHARE)
        decay = (1 - step / self._n_steps) / _DECAY_SHARE
        for group in self._param_groups:
            group["lr"] = self._peak_lr * min(warm_up, 1, decay)

    @torch.no_grad()
    def _swap_with_averages(self) -> None:
        for position, weight in enumerate(self._weights):
            average = self._averages[position]
            self._averages[position] = weight.clone()
            weight.copy_(average)


def _batch_losses(ctx: Context, loss: str, y_pred: Tensor, batch: Batch) -> np.ndarray:
    """Return a batch's summed loss; for a classifier, at each of `INVERSE_TEMPERATURES`."""
    if ctx.task == "regression":
        losses = [_regression_losses(loss, y_pred, batch.y.reshape(y_pred.shape))]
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


def _regression_losses(loss: str, y_pred: Tensor, y: Tensor) -> Tensor:
    if loss == "poisson":  # the deviance, which is 0 for a perfect prediction as the others are
        return y_pred.exp() - y - y * y_pred + torch.xlogy(y, y)
    return (y_pred - y).abs() if loss == "absolute_error" else (y_pred - y).square()
