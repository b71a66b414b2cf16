"""Returning an average of the weights that training passed through."""

import zlib
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn, get_swa_multi_avg_fn

from netwrap._training.callback import Callback
from netwrap._training.context import Context
from netwrap.callbacks._checks import check_count, check_range
from netwrap.callbacks._surgery import is_pruning_mask, runs_users_code


class WeightAveraging(Callback):
    """Average the weights over training, as an exponential (EMA) or an equal (SWA) mean.

    The module holds the average whenever no step is running. So validation, early stopping,
    checkpoints and the fitted net all have it, while training goes on from the raw weights.
    It covers what the main optimizer trains (a GAN's generator, not its critic), with float
    buffers such as BatchNorm's statistics. Weights that you edit, prune or replace stay so.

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
    _left: frozenset[tuple[str, int]] = frozenset()  # checksums of the average as it was left
    # Only while a fit runs:
    _live: dict[str, torch.Tensor] = {}  # the module's tensors, as last seen
    _shown: dict[str, torch.Tensor] = {}  # a copy of the average that the user's code may edit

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
        if not self._count:
            return
        self._follow(ctx)
        for name, live in self._live.items():
            if self._left and (name, _checksum(live)) not in self._left:  # it was edited
                self._spare[name] = live.detach().clone()
            self._spare[name] = self._spare[name].to(live)
        if self._showing and runs_users_code(ctx):
            self._shown = {name: live.detach().clone() for name, live in self._live.items()}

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
        if self._count:
            self._follow(ctx)
        self._spare = self._stored_weights()
        self._left = self._checksums()
        self._live = {}
        self._shown = {}

    def state_dict(self) -> dict[str, Any]:
        return {
            "count": self._count,
            "holds": "raw" if self._showing else "average",
            "weights": self._stored_weights(),
            "checksums": dict(sorted(self._checksums())),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._count = state["count"]
        self._showing = state["holds"] == "raw"
        self._spare = {name: tensor.clone() for name, tensor in state["weights"].items()}
        self._left = frozenset(state.get("checksums", {}).items())

    def _take_in(self, ctx: Context) -> None:
        if ctx.epoch < self.start_epoch:
            return
        self._follow(ctx)
        n = self._count
        if n:
            decay = min(self.decay, (n + 1) / (n + 10)) if self.warmup else self.decay
            update = get_ema_multi_avg_fn(decay) if self.method == "ema" else get_swa_multi_avg_fn()
            update(list(self._spare.values()), list(self._live.values()), n)
        self._count += 1

    def _show(self, ctx: Context, *, average: bool) -> None:
        if self._showing == average or not self._count:
            return
        self._follow(ctx)
        incoming = {name: self._with_edits(name) for name in self._live}
        self._shown = incoming if average and runs_users_code(ctx) else {}
        with torch.no_grad():
            for name, live in self._live.items():
                self._spare[name] = live.clone()
                live.copy_(incoming[name])
        self._showing = average

    def _follow(self, ctx: Context) -> None:
        """Keep a spare for each tensor that the modules have now, and for no other.

        A parameter keeps its spare when it is renamed, as by pruning. A new one starts afresh.
        """
        live = _weights(ctx)
        same_types = all(x.dtype == self._spare.get(name, x).dtype for name, x in live.items())
        if same_types and _identities(live) == _identities(self._live):
            return
        names_before = {id(tensor): name for name, tensor in self._live.items()}
        spare = {}
        shown = {}
        for name, tensor in live.items():
            # A buffer goes by its name, since a module may replace it as it runs.
            by_identity = self._live and isinstance(tensor, nn.Parameter)
            before = names_before.get(id(tensor)) if by_identity else name
            if before in self._spare and self._spare[before].shape == tensor.shape:
                spare[name] = self._spare[before].to(tensor.dtype)  # thawing may widen it
                if before in self._shown:
                    shown[name] = self._shown[before]
            else:
                spare[name] = tensor.detach().clone()
        self._live = live
        self._spare = spare
        self._shown = shown

    def _with_edits(self, name: str) -> torch.Tensor:
        """Return a spare, with the values that the user's code has changed in the average."""
        if name not in self._shown:
            return self._spare[name]
        live = self._live[name].detach()
        return torch.where(live == self._shown[name], self._spare[name], live)

    def _stored_weights(self) -> dict[str, torch.Tensor]:
        return {name: self._with_edits(name).cpu() for name in self._spare}

    def _checksums(self) -> frozenset[tuple[str, int]]:
        """Describe the modules' weights, so that a continued fit can tell which were edited."""
        if not self._live:
            return self._left
        return frozenset((name, _checksum(tensor)) for name, tensor in self._live.items())


def _weights(ctx: Context) -> dict[str, torch.Tensor]:
    """Find the tensors to average, by name."""
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for component, module in ctx.trained_by("optimizer").items():
        state = module.state_dict(prefix=f"{component}.", keep_vars=True)
        for name, tensor in state.items():
            if not torch.is_tensor(tensor) or is_pruning_mask(name, state):
                continue
            if tensor.is_floating_point() or tensor.is_complex():
                found.setdefault(id(tensor), (name, tensor))  # tied weights count once
    return dict(found.values())


def _identities(tensors: dict[str, torch.Tensor]) -> list[tuple[str, int]]:
    return list(zip(tensors, map(id, tensors.values()), strict=True))


def _checksum(tensor: torch.Tensor) -> int:
    as_bytes = tensor.detach().contiguous().flatten().view(torch.uint8)  # NumPy lacks bfloat16
    return zlib.crc32(as_bytes.numpy(force=True).data)
