"""Returning an average of the weights that training passed through."""

import zlib
from typing import Any

import torch
from torch.optim.swa_utils import get_ema_multi_avg_fn, get_swa_multi_avg_fn

from netwrap._training.callback import Callback
from netwrap._training.context import Context
from netwrap.callbacks._checks import check_count, check_range
from netwrap.callbacks._stopping import EarlyStopping


class WeightAveraging(Callback):
    """Average the weights over training, as an exponential (EMA) or an equal (SWA) mean.

    The module holds the average whenever no step is running. So validation, early stopping,
    checkpoints and the fitted net all have it, while training goes on from the raw weights.
    It covers what the main optimizer trains (a GAN's generator, not its critic), with float
    buffers such as BatchNorm's statistics.

    Parameters
    ----------
    method : {"ema", "swa"}, default="ema"
        ``"ema"`` takes in the weights after each step. ``"swa"`` does so after each epoch, and
        before each validation inside one.
    decay : float, default=0.999
        The share of the old average in each update of ``"ema"``.
    warmup : bool, default=True
        Cap the decay of update ``n`` at ``(n + 1) / (n + 10)``, so that a short fit does not
        return mostly its first weights. ``False`` gives torch's ``AveragedModel``.
    start_epoch : int, default=1
        The first epoch that is averaged. SWA is usually started late in training.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from netwrap import NeuralNetClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> averaging = WeightAveraging("swa", start_epoch=40)
    >>> net = NeuralNetClassifier(callbacks=[averaging], lr=0.01, max_epochs=50, random_state=0)
    >>> net.fit(X, y).score(X, y) > 0.9
    True
    """

    run_stage = "prepare"  # the other callbacks find the weights already exchanged

    _count = 0
    _showing = False  # whether the module holds the average, and `_spare` the raw weights
    _spare: dict[str, torch.Tensor] = {}
    _left: frozenset[tuple[str, int]] = frozenset()  # checksums of the weights as a fit left them

    def __init__(
        self,
        method: str = "ema",
        *,
        decay: float = 0.999,
        warmup: bool = True,
        start_epoch: int = 1,
    ) -> None:
        self.method = method
        self.decay = decay
        self.warmup = warmup
        self.start_epoch = start_epoch

    def on_train_begin(self, ctx: Context) -> None:
        if self.method not in ("ema", "swa"):
            raise ValueError(f"WeightAveraging's method is 'ema' or 'swa', got {self.method!r}.")
        check_range("WeightAveraging", "decay", self.decay, below=1)
        check_count("WeightAveraging", "start_epoch", self.start_epoch)
        if sum(isinstance(each, WeightAveraging) for each in ctx.callbacks.values()) > 1:
            raise ValueError("A fit returns one model, so it takes only one WeightAveraging.")
        before, self._spare = self._spare, {}
        for name, live in _weights(ctx).items() if self._count else ():
            is_edited = self._left and (name, _checksum(live)) not in self._left
            is_new = is_edited or name not in before or before[name].shape != live.shape
            self._spare[name] = live.detach().clone() if is_new else before[name].to(live)

    def on_epoch_begin(self, ctx: Context) -> None:
        self._show(ctx, average=False)

    def on_batch_begin(self, ctx: Context, batch: Any) -> None:
        self._show(ctx, average=False)

    def on_step_end(self, ctx: Context, optimizer_name: str) -> None:
        if self.method == "ema" and optimizer_name == "optimizer":
            self._take_in(ctx)

    def on_steps_pause(self, ctx: Context) -> None:
        if self._showing:
            return
        if self.method == "swa":
            self._take_in(ctx)
        self._show(ctx, average=True)

    def on_train_end(self, ctx: Context) -> None:
        self._show(ctx, average=True)
        self._spare = {name: spare.cpu() for name, spare in self._spare.items()}  # for pickles
        left = [*_weights(ctx).items()]
        for each in ctx.callbacks.values():  # it is about to restore its best, which is no edit
            best = each.state_dict()["weights"] if isinstance(each, EarlyStopping) else None
            for part, state in (best or {}).items():
                left += [(f"{part}.{key}", tensor) for key, tensor in state.items()]
        self._left = frozenset((name, _checksum(x)) for name, x in left if name in self._spare)

    def state_dict(self) -> dict[str, Any]:
        return {
            "count": self._count,
            "holds": "raw" if self._showing else "average",
            "weights": {name: tensor.cpu() for name, tensor in self._spare.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._count, self._showing = state["count"], state["holds"] == "raw"
        self._spare = {name: tensor.clone() for name, tensor in state["weights"].items()}
        self._left = frozenset()

    def _take_in(self, ctx: Context) -> None:
        if ctx.epoch < self.start_epoch:
            return
        live, n = _weights(ctx), self._count
        if not n:
            self._spare = {name: tensor.detach().clone() for name, tensor in live.items()}
        else:
            decay = min(self.decay, (n + 1) / (n + 10)) if self.warmup else self.decay
            update = get_ema_multi_avg_fn(decay) if self.method == "ema" else get_swa_multi_avg_fn()
            update(list(self._spare.values()), [live[name] for name in self._spare], n)
        self._count += 1

    def _show(self, ctx: Context, *, average: bool) -> None:
        if self._showing == average or not self._count:
            return
        live = _weights(ctx)
        with torch.no_grad():
            for name, spare in self._spare.items():
                self._spare[name] = live[name].clone()
                live[name].copy_(spare)
        self._showing = average


def _weights(ctx: Context) -> dict[str, torch.Tensor]:
    """Look the tensors up afresh, since a module may replace a buffer as it runs."""
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for component, module in ctx.trained_by("optimizer").items():
        for name, tensor in module.state_dict(prefix=f"{component}.", keep_vars=True).items():
            if torch.is_tensor(tensor) and (tensor.is_floating_point() or tensor.is_complex()):
                found.setdefault(id(tensor), (name, tensor))  # tied weights count once
    return dict(found.values())


def _checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(tensor.numpy(force=True).tobytes())
