"""The learning-rate range test."""

import math
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np
import torch
from sklearn.base import clone

from netwrap._data.batch import Batch
from netwrap._estimators.base import BaseNet
from netwrap._model.seeds import preserved_generators
from netwrap._training.callback import Callback, build_callbacks
from netwrap._training.context import Context
from netwrap._utils.errors import import_extra, warn
from netwrap.callbacks import Augment, Freeze, Mixup

_FIRST = 10  # the steps that show where the loss starts
_OFF = {"scoring": None, "valid_split": None, "validate_every_steps": None, "verbose": 0}
_OFF |= {"compile": False, "distributed": False}


@dataclass(frozen=True, eq=False)
class RangeTest:
    """The result of `find_lr`."""

    lrs: np.ndarray = field(repr=False)
    losses: np.ndarray = field(repr=False)
    smoothed: np.ndarray = field(repr=False)
    suggestion: float | None

    def plot(self, ax: Any = None) -> Any:
        """Draw the loss against the rate, on the matplotlib axes `ax` or new ones; return them."""
        ax = ax or import_extra("matplotlib.pyplot", "plot").subplots()[1]
        ax.semilogx(self.lrs, self.losses, color="C0", alpha=0.3, label="each step")
        ax.semilogx(self.lrs, self.smoothed, color="C0", label="smoothed")
        if self.suggestion:
            ax.axvline(self.suggestion, color="C1", ls="--", label=f"lr={self.suggestion:.2g}")
        low, start = self.losses.min(), self.losses[:_FIRST].max()
        if start > low:  # the divergence would flatten the rest
            ax.set_ylim(low - 0.05 * (start - low), start + 0.5 * (start - low))
        ax.set(xlabel="learning rate", ylabel="training loss")
        ax.legend()
        return ax


class _Finished(BaseException):
    """Leaves `fit` through all the estimators around the net, which catch an `Exception`."""


class _Sweep(Callback):
    """Sets each step's rate, and notes its loss and the weight of its rows."""

    def __init__(self, lrs: np.ndarray) -> None:
        self.lrs = lrs
        self.losses: list[float] = []
        self.weights: list[float] = []

    def __deepcopy__(self, memo: Any) -> "_Sweep":
        return self  # so that `find_lr` sees what the fit's copy notes

    def on_train_begin(self, ctx: Context) -> None:
        optimizer = ctx.optimizers["optimizer"]
        if not (base := optimizer.defaults.get("lr")):
            raise ValueError(f"{type(optimizer).__name__} has lr={base}. Set lr above 0.")
        self._ratios = [float(group["lr"] / base) for group in optimizer.param_groups]
        self.losses, self.weights, self._sums = [], [], np.zeros(2)

    def on_batch_begin(self, ctx: Context, batch: Batch) -> None:
        groups = ctx.optimizers["optimizer"].param_groups
        for group, ratio in zip(groups, self._ratios, strict=True):
            group["lr"] = ratio * float(self.lrs[len(self.losses)])

    def on_batch_end(self, ctx: Context, batch: Batch, output: dict[str, Any]) -> None:
        means, weight = ctx.batch_means(batch, output)
        self._sums += [means["loss"] * weight if weight else 0, weight]
        if ctx.accumulating or not self._sums[1]:
            return
        (total, weight), self._sums = self._sums.tolist(), np.zeros(2)
        if not math.isfinite(total):
            if self.losses:
                raise _Finished
            return  # the rate is not the cause, and `fit` names it
        self.losses.append(total / weight)
        self.weights.append(weight)
        if len(self.losses) == len(self.lrs) or self._has_diverged():
            raise _Finished

    def _has_diverged(self) -> bool:
        start, recent = max(self.losses[:_FIRST]), min(self.losses[-2:])
        return recent > start + 3 * max(abs(start), start - min(self.losses))


def find_lr(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    min_lr: float = 1e-6,
    max_lr: float = 10.0,
    n_steps: int = 100,
    **fit_params: Any,
) -> RangeTest:
    """Train a clone while its learning rate rises step by step, and suggest a rate.

    The test ends early once the loss diverges. It runs without validation, and of the callbacks
    keeps only `Freeze`, `Mixup` and `Augment`. The estimator and the global random generators
    stay as they were.

    Parameters
    ----------
    estimator : netwrap estimator, or a Pipeline or other estimator with one net inside
        Rates in its ``param_groups`` keep their ratio to ``lr``, so scale them with it afterwards.
    X, y
        As for ``fit``. Few rows are used over and over.
    min_lr, max_lr : float, default=1e-6 and 10.0
        The first and the last rate. Those between rise by a constant factor.
    n_steps : int, default=100
        The optimizer steps from one to the other.
    **fit_params
        Further arguments of ``fit``, such as ``sample_weight``.

    Returns
    -------
    result
        ``suggestion`` is a fifth of the rate at which the smoothed loss is lowest, or ``None``
        if the loss never fell. The arrays ``lrs``, ``losses`` and ``smoothed`` have an entry per
        step, with the loss before its update. ``plot(ax=None)`` draws them and returns the axes;
        it needs the ``plot`` extra.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from netwrap import NeuralNetClassifier
    >>> X, y = load_digits(return_X_y=True)
    >>> net = NeuralNetClassifier(max_epochs=5, random_state=0)
    >>> result = find_lr(net, X / 16, y)
    >>> 0.001 < result.suggestion < 0.1
    True
    >>> net.set_params(lr=result.suggestion).fit(X / 16, y).score(X / 16, y) > 0.95
    True
    """
    if not 0 < min_lr < max_lr < math.inf:
        raise ValueError(f"find_lr needs 0 < min_lr < max_lr, got {min_lr} and {max_lr}.")
    if not isinstance(n_steps, Integral) or n_steps < 2 * _FIRST:
        raise ValueError(f"n_steps must be an integer of {2 * _FIRST} or more, got {n_steps!r}.")
    twin, sweep = clone(estimator), _Sweep(np.geomspace(min_lr, max_lr, n_steps))
    nets = [net for key, net in _nets(twin).items() if key not in _nets(estimator)]  # not frozen
    if len(nets) != 1:
        raise ValueError(
            f"find_lr needs an estimator with one netwrap net to train, and found {len(nets)} in "
            f"this {type(estimator).__name__}. Pass the net itself, with the rows that it gets."
        )
    _prepare(nets[0], sweep)
    try:
        with preserved_generators(torch.device("cpu")):
            twin.fit(X, y, **fit_params)
    except _Finished:
        pass
    except (RuntimeError, ValueError) as error:  # a module or a loss may refuse NaN by itself
        if len(sweep.losses) < 2 * _FIRST:
            raise
        warn(f"The range test ended at lr={sweep.lrs[len(sweep.losses)]:.2g}, on: {error}")
    return _result(sweep)


def _nets(estimator: Any) -> dict[int, BaseNet]:
    parts = [estimator, *estimator.get_params().values()]
    return {id(part): part for part in parts if isinstance(part, BaseNet)}


def _prepare(net: BaseNet, sweep: _Sweep) -> None:
    """Leave `net` with only what shapes a step."""
    callbacks = build_callbacks(net.get_params()).values()
    kept = [each for each in callbacks if isinstance(each, Augment | Freeze | Mixup)]
    net.set_params(**net.get_params())  # which gathers the prefixed ones in one place
    net._extra_params = {k: v for k, v in net._extra_params.items() if "callbacks__" not in k}
    net.__dict__.pop("_skl_callbacks", None)
    net.set_params(callbacks=[*kept, sweep], max_epochs=len(sweep.lrs), **_OFF)


def _result(sweep: _Sweep) -> RangeTest:
    from scipy.ndimage import gaussian_filter1d  # slow to import

    losses, weights = np.array(sweep.losses), np.array(sweep.weights)
    lrs, first = sweep.lrs[: len(losses)], losses[:_FIRST]
    # A spike counts only so much, or it would hide the lowest point just before it.
    sums = np.array([np.minimum(losses, first.max()) * weights, weights])
    smoothed = np.divide(*gaussian_filter1d(sums, len(sweep.lrs) / 40, mode="nearest"))
    if smoothed.min() < first.mean() - first.std():
        return RangeTest(lrs, losses, smoothed, float(lrs[smoothed.argmin()] / 5))
    warn(
        f"The loss did not clearly fall at any rate from {lrs[0]:.2g} to {lrs[-1]:.2g}, so there "
        "is no suggestion. Scale the data, or raise n_steps or batch_size."
    )
    return RangeTest(lrs, losses, smoothed, None)
