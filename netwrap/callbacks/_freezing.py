"""Holding parameters still, as for fine-tuning."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from netwrap._model.optimizers import match_parameters
from netwrap._training.callback import Callback
from netwrap._training.context import Context
from netwrap.callbacks._checks import check_count


class Freeze(Callback):
    """Keep parameters as they are, for the whole fit or for its first epochs.

    A pattern whose parameters all came frozen thaws them after ``until_epoch``; among others that
    train, frozen ones stay frozen. When the fit ends, each has the ``requires_grad`` it began with.

    Parameters
    ----------
    patterns : str or list of str
        Shell-style patterns of parameter names, such as ``"encoder.*"``. Another component's
        names begin with its own, as in ``"critic.*"``. A pattern that matches nothing is an error.
    until_epoch : int, optional
        The last frozen epoch, counted from 1 across continued fits. By default all are.
    freeze_statistics : bool, default=True
        Run a normalization layer whose parameters are all frozen in eval mode, so that its
        running statistics stay too.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from torch import nn
    >>> from netwrap import NeuralNetClassifier
    >>> module = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 3))
    >>> net = NeuralNetClassifier(module, callbacks=[Freeze("0.*")], lr=0.05)
    >>> net.fit(*load_iris(return_X_y=True)).module_[0].weight.cpu().equal(module[0].weight)
    True
    """

    def __init__(
        self,
        patterns: str | Sequence[str],
        until_epoch: int | None = None,
        *,
        freeze_statistics: bool = True,
    ) -> None:
        self.patterns = patterns
        self.until_epoch = until_epoch
        self.freeze_statistics = freeze_statistics

    def on_fit_setup(self, ctx: Context) -> None:
        check_count("Freeze", "until_epoch", self.until_epoch, none_ok=True)
        given: Any = self.patterns
        patterns = given if isinstance(given, list | tuple) else [given]
        if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
            raise ValueError(f"Freeze's patterns must be one or more str, got {self.patterns!r}.")
        groups = [match_parameters(ctx.modules, pattern) for pattern in patterns]
        self._matched = {p: p.requires_grad for group in groups for p in group}
        self._thawing = [p for g in groups for p in [p for p in g if p.requires_grad] or g]
        self._in_eval_mode: list[nn.Module] = []

    def on_train_begin(self, ctx: Context) -> None:
        if self.until_epoch is not None and ctx.epoch >= self.until_epoch:
            self._thaw()

    def on_epoch_begin(self, ctx: Context) -> None:
        # Done each epoch, since another Freeze may have let go of the same parameters.
        if self.until_epoch is not None and ctx.epoch > self.until_epoch:
            return
        for parameter in self._matched:
            parameter.requires_grad, parameter.grad = False, None
        matched = set(self._matched) if self.freeze_statistics else set()
        for layer in (layer for module in ctx.modules.values() for layer in module.modules()):
            if layer.training and getattr(layer, "track_running_stats", False):
                own = set(layer.parameters())
                if own & matched and not any(parameter.requires_grad for parameter in own):
                    self._in_eval_mode.append(layer.eval())

    def on_epoch_end(self, ctx: Context) -> None:
        if ctx.epoch == self.until_epoch:
            self._thaw()

    def on_train_end(self, ctx: Context) -> None:
        for parameter, requires_grad in self._matched.items():
            parameter.requires_grad = requires_grad
        self._matched, self._thawing, self._in_eval_mode = {}, [], []

    def _thaw(self) -> None:
        for parameter in self._thawing:
            parameter.requires_grad = parameter.is_floating_point() or parameter.is_complex()
        while self._in_eval_mode:
            self._in_eval_mode.pop().train()
