"""The course of a member's training, and the members' joint choice of where it ends."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim.swa_utils import get_ema_multi_avg_fn

from netwrap._data.batch import Batch
from netwrap._training.callback import Callback
from netwrap._training.context import Context

_WARMUP_STEPS, _DECAY_SHARE = 200, 1 / 3
_AVERAGING = 8  # step n enters the average with the share 8 / n
_SPACING = 1.3  # between the epochs that are candidates
_PATIENCE = 3  # candidates
_SHARPNESS = 2 ** (np.arange(-12, 4) / 8)  # factors on the logits: inverse temperatures


@dataclass(eq=False)
class Record:
    """A member's weights at each candidate epoch, and its validation loss at each sharpness."""

    epochs: list[int] = field(default_factory=list)
    weights: list[list[Tensor]] = field(default_factory=list)
    losses: list[np.ndarray] = field(default_factory=list)


class Jury:
    """Judges epochs by the loss on all folds: one fold is too small to tell."""

    def __init__(self, on_epoch: Callable[[], object]) -> None:
        self.records: dict[int, Record] = {}  # by the member's seed
        self.on_epoch, self.most = on_epoch, np.inf

    def has_seen_enough(self, count: int) -> bool:
        """Tell whether to stop after `count` candidates. Later packs stop there too."""
        if count > _PATIENCE and self._losses(count).min(1).argmin() < count - _PATIENCE:
            self.most = min(self.most, count)
        return count >= self.most

    def verdict(self, n_rows: int) -> tuple[int, float]:
        """Return the number of the candidate to keep, and the factor that calibrates its output."""
        losses = self._losses(min(len(each.losses) for each in self.records.values()))
        if losses.shape[1] == 1:
            # A mean of members overfits later than each does: of near ties, take the last.
            return int(np.flatnonzero(losses <= losses.min() * (1 + 8 / max(n_rows, 500)))[-1]), 1.0
        number, sharpness = np.unravel_index(losses.argmin(), losses.shape)
        # Taking the mean tempers the members already, so half of their correction is enough.
        return int(number), float(_SHARPNESS[sharpness]) ** 0.5

    def _losses(self, count: int) -> np.ndarray:
        curves = [each.losses[:count] for each in self.records.values()]
        return np.asarray(np.sum([each for each in curves if len(each) == count], 0))

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # each member gets a copy of its callback, and all report here


class Course(Callback):
    """Schedules the rate, averages the weights, and shows the averages to the `jury`.

    The average is about as good at any step as a schedule that ends there. So one run serves a
    noisy table, which is best after 50 steps, and a clean one, which takes thousands.
    """

    _wants_pack = True  # there the jury sees all folds in time; weights change only in place

    def __init__(self, jury: Jury) -> None:
        self.jury = jury

    @property
    def depends_on_max_epochs(self) -> bool:
        return True

    def on_train_begin(self, ctx: Context) -> None:
        self._record = self.jury.records[ctx.seed] = Record()
        self._weights: list[Any] = list(ctx.modules["module"].parameters())
        self._spare = [weight.detach().clone() for weight in self._weights]
        self._options = ctx.optimizers["optimizer"].param_groups[0]
        if ctx.task == "regression":  # a mean over more targets has fainter gradients
            self._options["eps"] /= len(self._weights[-1]) ** 0.5  # the last bias: one per target
        self._rate, self._steps = self._options["lr"], ctx.last_epoch * (ctx.steps_per_epoch or 1)
        self._candidates = {round(ctx.last_epoch / _SPACING**i) for i in range(100)}
        self._schedule(0)

    def on_epoch_begin(self, ctx: Context) -> None:
        self._outputs: list[tuple[Tensor, Batch]] = []
        if self.jury.has_seen_enough(len(self._record.losses)):
            ctx.stop()

    def on_step_end(self, ctx: Context, optimizer_name: str) -> None:
        step = ctx.step
        get_ema_multi_avg_fn(max(0, 1 - _AVERAGING / step))(self._spare, self._weights, step)
        self._schedule(step)

    def on_steps_pause(self, ctx: Context) -> None:
        self._swap()

    def on_valid_batch_end(self, ctx: Context, batch: Batch, output: dict[str, Any]) -> None:
        self._outputs.append((output["y_pred"], batch))

    def on_epoch_end(self, ctx: Context) -> None:
        self._swap()
        if ctx.epoch in self._candidates and len(self._record.losses) < self.jury.most:
            self._record.epochs.append(ctx.epoch)
            self._record.weights.append([each.to("cpu", copy=True) for each in self._spare])
            self._record.losses.append(np.sum([_losses(ctx, *each) for each in self._outputs], 0))
        self.jury.on_epoch()

    def _schedule(self, step: int) -> None:
        rise = (step + 1) / min(_WARMUP_STEPS, self._steps * _DECAY_SHARE)
        self._options["lr"] = self._rate * min(rise, 1, (1 - step / self._steps) / _DECAY_SHARE)

    @torch.no_grad()
    def _swap(self) -> None:
        for i, (weight, spare) in enumerate(zip(self._weights, self._spare, strict=True)):
            self._spare[i] = weight.clone()
            weight.copy_(spare)


def _losses(ctx: Context, output: Tensor, batch: Batch) -> Any:
    """Return a batch's summed loss; for a classifier, at each sharpness."""
    if ctx.task == "regression":
        each = [(output - batch.y.reshape(output.shape)).square()]
    else:
        loss: Any = F.binary_cross_entropy_with_logits if ctx.classes is None else F.cross_entropy
        each = [loss(output * factor, batch.y, reduction="none") for factor in _SHARPNESS]
    rows = torch.stack(each).reshape(len(each), batch.n_rows, -1).mean(2)
    return (rows if batch.weight is None else rows * batch.weight).sum(1).cpu().numpy()
