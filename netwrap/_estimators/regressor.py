"""The regressor."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from sklearn.base import RegressorMixin
from sklearn.utils import Tags
from torch.optim import Adam

from netwrap._estimators.base import BaseNet
from netwrap._estimators.signatures import (
    Callbacks,
    ComponentSpec,
    OptimizerSpec,
    RandomState,
    Scoring,
    Splitter,
    documented,
)
from netwrap._tasks.distributions import Gaussian, Quantiles
from netwrap._tasks.loss import is_gaussian
from netwrap._tasks.regression import Regression
from netwrap._utils.params import store_arguments
from netwrap._utils.types import Params, UserData


@documented
class NeuralNetRegressor(RegressorMixin, BaseNet):
    """A scikit-learn regressor for one or many targets, around a PyTorch module.

    Parameters
    ----------
    criterion : class, instance or function, optional
        By default the mean squared error. With ``nn.GaussianNLLLoss`` the module gives all
        targets' means and then their spreads, as one tensor or as a pair. A spread that is
        positive whatever the weights are is the variance; the softplus of any other is the
        standard deviation. For a module that returns a distribution, the default is the negative
        log-likelihood.
    quantiles : list of float, optional
        Learn these quantiles, and the median, by the pinball loss. The module gives one output
        for each of them, per target. Held-out rows calibrate them, as they do a Gaussian spread.
    scale_target : bool or "auto", default="auto"
        Train on standardized targets. Predictions and scores are in the units of ``y``; losses
        are not. ``"auto"`` standardizes for the built-in module and table modules, and otherwise
        where the targets are far from 1 in size and from the untrained module's outputs.

    Attributes
    ----------
    target_mean_ : ndarray
        What standardization subtracts, in the shape of a row of ``y``; 0 without one.
    target_scale_ : ndarray
        What it divides by; 1 without one. A prediction is the output times this, plus the mean.

    Examples
    --------
    >>> from sklearn.datasets import make_regression
    >>> X, y = make_regression(300, n_features=4, random_state=0)
    >>> NeuralNetRegressor(random_state=0).fit(X, y).score(X, y) > 0.99
    True
    """

    _requires_y = True

    def __init__(
        self,
        module: ComponentSpec = None,
        *,
        criterion: ComponentSpec = None,
        optimizer: OptimizerSpec = Adam,
        lr: float | None = None,
        quantiles: Sequence[float] | None = None,
        scale_target: bool | str = "auto",
        param_groups: Sequence[tuple[str, Params]] | None = None,
        max_epochs: int | str = "auto",
        batch_size: int | None = 128,
        shuffle: bool = True,
        batch_groups: bool = False,
        predict_batch_size: int | str | None = "auto",
        max_batches_per_epoch: int | None = None,
        valid_split: float | str | Splitter | None = "auto",
        validate_every_steps: int | None = None,
        scoring: Scoring = None,
        callbacks: Callbacks = None,
        accumulate_batches: int = 1,
        clip_grad_norm: float | None = None,
        device: str | torch.device = "auto",
        precision: str = "auto",
        input_dtype: str = "auto",
        categorical_features: Sequence[str | int] | np.ndarray | None = None,
        text_features: Sequence[str | int] | np.ndarray | None = None,
        allow_nan: bool = False,
        skip_checks: Sequence[str] | str | None = None,
        compile: bool | str = "auto",
        distributed: bool = False,
        random_state: RandomState = None,
        warm_start: bool = False,
        verbose: int = 0,
        **kwargs: object,
    ) -> None:
        store_arguments(self, locals())

    def predict(
        self, X: UserData, return_std: bool = False
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """Predict targets; with ``quantiles``, their medians.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict, tuple, Dataset or DataLoader
        return_std : bool, default=False
            Also return the standard deviations, which needs ``criterion=nn.GaussianNLLLoss``, or a
            module that returns a ``torch.distributions.Distribution``.

        Returns
        -------
        y : ndarray
            One entry per row, in the shape of the rows of ``y``.
        std : ndarray
            Only with ``return_std``; in the same shape and units.
        """
        if not return_std:
            return self._predictions(X)
        task = cast(Regression, self._fitted().task)
        if not task.knows_spread:
            raise ValueError(
                "return_std needs a net that has learned its spread. Fit with "
                "criterion=torch.nn.GaussianNLLLoss, let the module return a distribution, or use "
                "a NeuralNetEnsemble."
            )
        return self._outputs(X).join(task.mean_and_std)

    def predict_quantiles(self, X: UserData) -> np.ndarray:
        """Predict the ``quantiles`` of the targets. They never cross.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict, tuple, Dataset or DataLoader

        Returns
        -------
        ndarray of shape (n_samples, n_quantiles) or (n_samples, n_targets, n_quantiles)
            In the units of ``y``.
        """
        task = self._fitted().task
        if not isinstance(task, Quantiles):
            raise ValueError(
                "This net has learned no quantiles. Fit NeuralNetRegressor(quantiles=[...]); "
                "for a raw table, with module=TabularMLP."
            )
        return self._outputs(X).join(task.predict_quantiles)

    def score(self, X: UserData, y: UserData = None, sample_weight: UserData = None) -> float:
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

    @property
    def target_mean_(self) -> np.ndarray:
        """What standardization subtracts from the targets."""
        task = cast(Regression, self._fitted().task)
        return _in_row_shape(task.mean, task)

    @property
    def target_scale_(self) -> np.ndarray:
        """What standardization divides the targets by."""
        task = cast(Regression, self._fitted().task)
        return _in_row_shape(task.scale, task)

    def _new_task(self, params: Params) -> Regression:
        config = self._config(params)
        criterion = params["criterion"]
        # A loss that the user's own step calls has outputs of the user's own meaning.
        learns_spread = config.has_stock_loss and is_gaussian(
            criterion, config.recipes["criterion"].settings
        )
        if params["scale_target"] == "auto":
            # For other modules and losses, the dry run decides.
            is_untrained = params["module"] is None or config.recipes["module"].asks_for_table
            scaled = is_untrained and (learns_spread or criterion is None)
        else:
            scaled = bool(params["scale_target"])

        if params.get("quantiles") is not None:
            if criterion is not None:
                raise ValueError(
                    "quantiles are learned by the pinball loss, so leave criterion unset."
                )
            return Quantiles(scaled, params["quantiles"])
        return Gaussian(scaled) if learns_spread else Regression(scaled)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def _in_row_shape(values: np.ndarray | float, task: Regression) -> np.ndarray:
    """Return a copy in the shape of a row of `y`; for a single target, a NumPy scalar."""
    return np.array(np.broadcast_to(values, task.row_shape))[()]
