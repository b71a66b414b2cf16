"""The estimator for any module, loss and output."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch.optim import Adam

from netwrap._estimators.adversarial import AdversarialNet
from netwrap._estimators.signatures import (
    Callbacks,
    ComponentSpec,
    OptimizerSpec,
    RandomState,
    Scoring,
    Splitter,
    documented,
)
from netwrap._model.config import Config
from netwrap._tasks.general import Task
from netwrap._tasks.heads import Heads, are_heads
from netwrap._utils.params import store_arguments
from netwrap._utils.types import Nested, Params, UserData


@documented
class NeuralNet(AdversarialNet):
    """A scikit-learn estimator for any PyTorch module, loss and output; the base to subclass.

    Parameters
    ----------
    criterion : class, instance, function, dict or "module", optional
        By default cross-entropy for integer targets, and the mean squared error for others. A
        dict has a criterion for each head of a module that returns a dict. With ``"module"``
        the module gets the targets, as ``labels`` or ``targets``, and returns its own loss.
    loss_weights : dict, optional
        The factor of each head's loss; by default 1.

    Examples
    --------
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(200, 5))
    >>> autoencoder = NeuralNet(module__hidden=(32, 3, 32), random_state=0).fit(X, X)
    >>> autoencoder.predict(X).shape
    (200, 5)
    """

    def __init__(
        self,
        module: ComponentSpec = None,
        *,
        criterion: ComponentSpec = None,
        loss_weights: Mapping[str, float] | None = None,
        optimizer: OptimizerSpec = Adam,
        lr: float | None = None,
        critic: ComponentSpec = None,
        distance: ComponentSpec = None,
        critic_optimizer: OptimizerSpec = Adam,
        critic_steps: int = 1,
        adversarial_weight: float = 1.0,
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

    def predict(self, X: UserData) -> Nested:
        """Return the module's outputs as NumPy arrays.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict, tuple, Dataset or DataLoader

        Returns
        -------
        ndarray, or the module's tuple, dict or namedtuple of arrays
        """
        return self._predictions(X)

    def score(self, X: UserData, y: UserData = None, sample_weight: UserData = None) -> float:
        """Return minus the loss, so that higher is better.

        A critic's adversarial term is left out, as it cannot be compared between fits.

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`.

        Returns
        -------
        float
        """
        means = self._evaluate(X, y, sample_weight, {})
        if self.critic_ is not None and "task_loss" in means:
            return -means["task_loss"]
        return -means["loss"]

    def _config(self, params: Params) -> Config:
        config = super()._config(params)
        heads = list(params["criterion"]) if are_heads(params["criterion"]) else []
        for name in config.loss_weights or ():
            if name not in heads:
                raise ValueError(f"loss_weights has {name!r}, but the criterion has no such head.")
        if not heads:
            return config
        entries = tuple(f"{name}_loss" for name in heads)
        return replace(
            config,
            train_entries=config.train_entries + entries,
            valid_entries=config.valid_entries + entries,
        )

    def _new_task(self, params: Params) -> Task:
        config = self._config(params)
        criterion = params["criterion"]
        settings = config.recipes["criterion"].settings
        if are_heads(criterion):
            if params["module"] is None and config.has_stock_loss:
                raise ValueError(f"Heads need a module that returns a dict of {list(criterion)}.")
            return Heads(criterion, settings, config.has_stock_loss)
        task = Task()
        task.takes_objects = True
        if config.has_stock_loss:
            task.expect(criterion, settings)
        if isinstance(criterion, str):  # "module"
            task.is_in_module = True
            task.skips_padding = True
        return task
