"""Training on blends of two rows."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F

from netwrap._data.batch import Batch
from netwrap._training.callback import Callback
from netwrap._training.context import Context
from netwrap._utils.nested import leaves, map_leaves


class Mixup(Callback):
    """Train on blends of two rows, and on the same blends of their targets.

    Each training batch draws a share from Beta(alpha, alpha), and each row keeps the larger of
    that share and the rest. A classifier's ``batch.y`` becomes soft labels of shape
    ``(n_rows, n_classes)``. A row keeps its weight, and is drawn as a partner in proportion to
    it, so weights act as repeats do. Validation and prediction see the rows unmixed.

    Parameters
    ----------
    alpha : float, default=0.2
        Near 0 the rows stay almost pure; at 1 all shares are equally likely.
    p : float, default=1.0
        The probability that a batch is mixed.
    fields : list of str or int, optional
        The keys of a dict, or the positions in a tuple, to mix; by default all of ``X``. Only
        floats can be mixed.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from netwrap import NeuralNetClassifier
    >>> X, y = load_iris(return_X_y=True)
    >>> net = NeuralNetClassifier(callbacks=[Mixup(alpha=0.4)], random_state=0)
    >>> net.fit(X, y).score(X, y) > 0.9
    True
    """

    def __init__(
        self, alpha: float = 0.2, p: float = 1.0, *, fields: Sequence[str | int] | None = None
    ) -> None:
        self.alpha = alpha
        self.p = p
        self.fields = fields

    def on_train_begin(self, ctx: Context) -> None:
        if not (isinstance(self.alpha, Real) and 0 < self.alpha < math.inf):
            raise ValueError(
                f"Mixup's alpha must be a positive number, got {self.alpha!r}. To mix nothing, "
                "set p=0."
            )
        if not (isinstance(self.p, Real) and 0 <= self.p <= 1):
            raise ValueError(f"Mixup's p must be a number from 0 to 1, got {self.p!r}.")

    def on_batch_begin(self, ctx: Context, batch: Batch) -> Batch | None:
        if not batch.n_rows or np.random.random() >= self.p:
            return None
        X, y = batch.X, batch.y
        if ctx.classes is not None and not y.is_floating_point():
            y = F.one_hot(y, len(ctx.classes)).to(ctx.dtype)
        keys = self._keys(X)
        chosen = X if keys is None else [X[key] for key in keys]
        _check(chosen, batch.n_rows, "X", "Name the float inputs in Mixup(fields=...).")
        _check(y, batch.n_rows, "y", "Pass floats, or one label a row to NeuralNetClassifier.")

        drawn = np.random.beta(self.alpha, self.alpha)
        share = min(drawn, 1 - drawn)  # the partner's: fields left unmixed suit the larger part
        partners = _draw_partners(batch.n_rows, batch.weight, ctx.device)

        def mix(data: Any) -> Any:
            return map_leaves(lambda x: x if x is None else x.lerp(x[partners], share), data)

        if keys is None:
            X = mix(X)
        elif isinstance(X, Mapping):
            X = {key: mix(field) if key in keys else field for key, field in X.items()}
        else:
            X = tuple(mix(field) if key in keys else field for key, field in enumerate(X))
        return Batch(X, mix(y), batch.weight, batch.n_rows)

    def _keys(self, X: Any) -> list[Any] | None:
        if self.fields is None:
            return None
        keys = [self.fields] if isinstance(self.fields, str | int) else list(self.fields)
        present: list[Any] = []
        if isinstance(X, Mapping):
            present = list(X)
        elif type(X) in (list, tuple):
            present = list(range(len(X)))
        if not keys or not all(key in present for key in keys):
            raise ValueError(
                f"Mixup's fields={self.fields!r} must name fields of X, which has "
                f"{present or 'none: leave fields unset'}."
            )
        return keys


def _check(data: Any, n_rows: int, name: str, advice: str) -> None:
    for leaf in leaves(data):
        is_tensor = isinstance(leaf, torch.Tensor)
        if not (is_tensor and leaf.is_floating_point() and leaf.shape[:1] == (n_rows,)):
            got = f"{leaf.dtype} of shape {tuple(leaf.shape)}" if is_tensor else type(leaf).__name__
            raise ValueError(
                f"Mixup blends float tensors with rows on the first axis, but {name} holds {got} "
                f"for {n_rows} rows. {advice}"
            )


def _draw_partners(n_rows: int, weight: torch.Tensor | None, device: torch.device) -> torch.Tensor:
    """Draw rows in proportion to their weights; for equal weights, that is a permutation."""
    order, offset = torch.randperm(n_rows, device=device), np.random.uniform(0.001, 0.999)
    if weight is None:
        return order
    # Evenly spaced points on the line of weights, in random order (systematic sampling).
    edges = weight.cumsum(0)
    points = (order + offset) * (edges[-1] / n_rows)
    return torch.searchsorted(edges, points, right=True).clamp_max(n_rows - 1)
