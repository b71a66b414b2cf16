"""The learning-rate range test."""

import math
from dataclasses import dataclass, field
from numbers import Integral
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, clone

from netwrap._data.batch import Batch
from netwrap._estimators.base import BaseNet
from netwrap._model.means import Output
from netwrap._model.seeds import preserved_generators
from netwrap._training.callback import Callback, build_callbacks
from netwrap._training.context import Context
from netwrap._utils.errors import NonFiniteLossError, import_extra, warn
from netwrap._utils.types import UserData
from netwrap.callbacks import Augment, Freeze, Mixup

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BASELINE_STEPS = 10  # the first steps, which show where the loss starts
_MIN_STEPS = 2 * _BASELINE_STEPS  # fewer give no curve to read
_DIVERGENCE = 3  # how far above its baseline a loss has diverged, in multiples of its scale
_SMOOTHING = 1 / 40  # the Gaussian kernel's standard deviation, as a share of the steps
_SAFETY_FACTOR = 5  # the rate of the lowest loss is close to diverging, so suggest a fifth
_OFF = {
    "scoring": None,
    "valid_split": None,
    "validate_every_steps": None,
    "verbose": 0,
    "compile": False,
    "distributed": False,
}


@dataclass(frozen=True, eq=False)
class RangeTest:
    """The result of `find_lr`."""

    lrs: np.ndarray = field(repr=False)
    losses: np.ndarray = field(repr=False)
    smoothed: np.ndarray = field(repr=False)
    suggestion: float | None

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the loss against the rate, on the matplotlib axes `ax` or new ones; return them."""
        if ax is None:
            _, ax = import_extra("matplotlib.pyplot", "plot").subplots()
        ax.semilogx(self.lrs, self.losses, color="C0", alpha=0.3, label="each step")
        ax.semilogx(self.lrs, self.smoothed, color="C0", label="smoothed")
        if self.suggestion:
            ax.axvline(self.suggestion, color="C1", ls="--", label=f"lr={self.suggestion:.2g}")
        lowest = self.losses.min()
        baseline = self.losses[:_BASELINE_STEPS].max()
        fall = baseline - lowest
        if fall > 0:  # zoom in on the fall, which the divergence would flatten
            ax.set_ylim(lowest - 0.05 * fall, baseline + 0.5 * fall)
        ax.set(xlabel="learning rate", ylabel="training loss")
        ax.legend()
        return ax


class _Finished(BaseException):
    """Leaves `fit` through all the estimators around the net, which catch an `Exception`."""


class _Sweep(Callback):
    """Sets each step's rate, and records its loss and the weight of its rows."""

    def __init__(self, lrs: np.ndarray) -> None:
        self.lrs = lrs
        self.losses: list[float] = []
        self.weights: list[float] = []

    def __deepcopy__(self, memo: object) -> Self:
        return self  # so that `find_lr` sees what the fit's copy records

    def on_train_begin(self, ctx: Context) -> None:
        optimizer = ctx.optimizers["optimizer"]
        base_lr = optimizer.defaults.get("lr")
        if not base_lr:
            raise ValueError(f"{type(optimizer).__name__} has lr={base_lr}. Set lr above 0.")
        self._ratios = [float(group["lr"] / base_lr) for group in optimizer.param_groups]
        self.losses = []
        self.weights = []
        self._begin_step()

    def on_batch_begin(self, ctx: Context, batch: Batch) -> None:
        lr = float(self.lrs[len(self.losses)])
        groups = ctx.optimizers["optimizer"].param_groups
        for group, ratio in zip(groups, self._ratios, strict=True):
            group["lr"] = ratio * lr

    def on_batch_end(self, ctx: Context, batch: Batch, output: Output) -> None:
        means, weight = ctx.batch_means(batch, output)
        if weight:  # a batch without weight has no mean
            self._step_loss += float(means["loss"] * weight)
            self._step_weight += float(weight)
        if ctx.accumulating or not self._step_weight:
            return
        self._record(self._step_loss / self._step_weight, self._step_weight)
        self._begin_step()

    def _begin_step(self) -> None:
        """Reset the sums over the batches of one optimizer step."""
        self._step_loss = 0.0
        self._step_weight = 0.0

    def _record(self, loss: float, weight: float) -> None:
        if not math.isfinite(loss):  # on an accelerator, where `fit` does not look at each step
            if self.losses:
                raise _Finished
            return  # at the first step the rate is not the cause, and `fit` names what is
        self.losses.append(loss)
        self.weights.append(weight)
        if len(self.losses) == len(self.lrs) or self._has_diverged():
            raise _Finished

    def _has_diverged(self) -> bool:
        baseline = max(self.losses[:_BASELINE_STEPS])
        recent = min(self.losses[-2:])  # a single spike is no divergence
        scale = max(abs(baseline), baseline - min(self.losses))  # a loss may start at 0, or below
        return recent > baseline + _DIVERGENCE * scale


def find_lr(
    estimator: BaseEstimator,
    X: UserData,
    y: UserData = None,
    *,
    min_lr: float = 1e-6,
    max_lr: float = 10.0,
    n_steps: int = 100,
    **fit_params: object,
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
    if not isinstance(n_steps, Integral) or n_steps < _MIN_STEPS:
        raise ValueError(f"n_steps must be an integer of {_MIN_STEPS} or more, got {n_steps!r}.")
    cloned = clone(estimator)
    sweep = _Sweep(np.geomspace(min_lr, max_lr, n_steps))
    _set_up_sweep(_net_to_train(cloned, estimator), sweep)
    try:
        with preserved_generators(torch.device("cpu")):
            cloned.fit(X, y, **fit_params)
    except _Finished:
        pass
    except NonFiniteLossError:
        if not sweep.losses:  # then the rate is not the cause
            raise
    except (RuntimeError, ValueError) as error:  # a module or a loss may refuse NaN by itself
        if len(sweep.losses) < _MIN_STEPS:
            raise
        warn(f"The range test ended at lr={sweep.lrs[len(sweep.losses)]:.2g}, on: {error}")
    return _result(sweep)


def _net_to_train(cloned: BaseEstimator, original: BaseEstimator) -> BaseNet:
    # A net inside a `FrozenEstimator` is not cloned, so both estimators have it.
    originals = _nets_by_id(original)
    nets = [net for key, net in _nets_by_id(cloned).items() if key not in originals]
    if len(nets) != 1:
        raise ValueError(
            f"find_lr needs an estimator with one netwrap net to train, and found {len(nets)} in "
            f"this {type(original).__name__}. Pass the net itself, with the rows that it gets."
        )
    return nets[0]


def _nets_by_id(estimator: BaseEstimator) -> dict[int, BaseNet]:
    parts = [estimator, *estimator.get_params().values()]
    return {id(part): part for part in parts if isinstance(part, BaseNet)}


def _set_up_sweep(net: BaseNet, sweep: _Sweep) -> None:
    """Leave `net` with only what shapes a step, and with the `sweep`."""
    callbacks = build_callbacks(net.get_params()).values()
    kept = [each for each in callbacks if isinstance(each, Augment | Freeze | Mixup)]
    # The kept callbacks have their `callbacks__*` settings already, and the others are gone.
    net.set_params(**net.get_params())  # gathers all prefixed parameters in `_extra_params`
    net._extra_params = {
        name: value for name, value in net._extra_params.items() if "callbacks__" not in name
    }
    if hasattr(net, "_skl_callbacks"):  # those of `set_callbacks`
        del net._skl_callbacks
    net.set_params(callbacks=[*kept, sweep], max_epochs=len(sweep.lrs), **_OFF)


def _result(sweep: _Sweep) -> RangeTest:
    from scipy.ndimage import gaussian_filter1d  # slow to import

    losses = np.array(sweep.losses)
    weights = np.array(sweep.weights)
    lrs = sweep.lrs[: len(losses)]
    baseline = losses[:_BASELINE_STEPS]
    # A spike counts only so much, or it would hide the lowest point just before it.
    capped = np.minimum(losses, baseline.max())
    sigma = len(sweep.lrs) * _SMOOTHING
    smoothed_sums = gaussian_filter1d(capped * weights, sigma, mode="nearest")
    smoothed = smoothed_sums / gaussian_filter1d(weights, sigma, mode="nearest")
    has_fallen = smoothed.min() < baseline.mean() - baseline.std()  # by more than the noise
    if has_fallen:
        return RangeTest(lrs, losses, smoothed, float(lrs[smoothed.argmin()] / _SAFETY_FACTOR))
    warn(
        f"The loss did not clearly fall at any rate from {lrs[0]:.2g} to {lrs[-1]:.2g}, so there "
        "is no suggestion. Scale the data, or raise n_steps or batch_size."
    )
    return RangeTest(lrs, losses, smoothed, None)
