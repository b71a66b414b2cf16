"""The regressor."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from sklearn.base import RegressorMixin
from sklearn.utils import Tags
from torch.optim import Adam

from netwrap._estimators.base import BaseNet
from netwrap._estimators.docstrings import documented
from netwrap._tasks.regression import Regression


@documented
class NeuralNetRegressor(RegressorMixin, BaseNet):
    """A scikit-learn regressor for one or many targets, around a PyTorch module.

    Parameters
    ----------
    criterion : class, instance or function, optional
        By default the mean squared error.
    scale_target : bool or "auto", default="auto"
        Train on standardized targets. Predictions and scores are in the units of ``y``; losses
        are not. ``"auto"`` standardizes when ``module`` and ``criterion`` are both ``None``.

    Examples
    --------
    >>> from sklearn.datasets import make_regression
    >>> X, y = make_regression(300, n_features=4, random_state=0)
    >>> NeuralNetRegressor(random_state=0).fit(X, y).score(X, y) > 0.99
    True
    """

    _traits = {"fixed": ("scale_target",), "requires_y": True}

    def __init__(
        self,
        module: Any = None,
        *,
        criterion: Any = None,
        optimizer: Any = Adam,
        lr: float | None = None,
        scale_target: bool | str = "auto",
        param_groups: Sequence[tuple[str, dict[str, Any]]] | None = None,
        max_epochs: int | str = "auto",
        batch_size: int | None = 128,
        shuffle: bool = True,
        predict_batch_size: int | str | None = "auto",
        max_batches_per_epoch: int | None = None,
        valid_split: Any = "auto",
        validate_every_steps: int | None = None,
        scoring: Any = None,
        callbacks: Sequence[Any] | None = None,
        accumulate_batches: int = 1,
        clip_grad_norm: float | None = None,
        device: str | torch.device = "auto",
        precision: str = "auto",
        input_dtype: str = "auto",
        allow_nan: bool = False,
        compile: bool = False,
        distributed: bool = False,
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int = 0,
        **kwargs: Any,
    ) -> None:
        self._store(locals())

    def predict(self, X: Any) -> np.ndarray:
        """Predict targets.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict, tuple, Dataset or DataLoader

        Returns
        -------
        ndarray
            One entry per row, in the shape of the rows of ``y``.
        """
        return self._ready().predict(X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the coefficient of determination, R².

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`.

        Returns
        -------
        float
        """
        from sklearn.metrics import r2_score  # slow to import

        return self._score(X, y, sample_weight, r2_score)

    def _new_task(self, params: Mapping[str, Any]) -> Regression:
        if params["scale_target"] == "auto":
            return Regression(scaled=params["module"] is None and params["criterion"] is None)
        return Regression(scaled=bool(params["scale_target"]))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
