"""The estimator for any module, loss and output."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.optim import Adam

from netwrap._estimators.adversarial import AdversarialNet
from netwrap._estimators.docstrings import documented
from netwrap._model.config import Config
from netwrap._tasks.general import Task
from netwrap._tasks.heads import Heads, are_heads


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

    loss_weights: Mapping[str, float] | None = None

    def __init__(
        self,
        module: Any = None,
        *,
        criterion: Any = None,
        loss_weights: Mapping[str, float] | None = None,
        optimizer: Any = Adam,
        lr: float | None = None,
        critic: Any = None,
        distance: Any = None,
        critic_optimizer: Any = Adam,
        critic_steps: int = 1,
        adversarial_weight: float = 1.0,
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
        categorical_features: Any = None,
        allow_nan: bool = False,
        skip_checks: Sequence[str] | str | None = None,
        compile: bool = False,
        distributed: bool = False,
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int = 0,
        **kwargs: Any,
    ) -> None:
        self._store(locals())

    def predict(self, X: Any) -> Any:
        """Return the module's outputs as NumPy arrays.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict, tuple, Dataset or DataLoader

        Returns
        -------
        ndarray, or the module's tuple, dict or namedtuple of arrays
        """
        return self._predictions(X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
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
        return -(means["loss"] if self.critic_ is None else means.get("task_loss", means["loss"]))

    def _config(self, params: Mapping[str, Any]) -> Config:
        config, criterion = super()._config(params), params["criterion"]
        heads = list(criterion) if are_heads(criterion) else []
        for name in (name for name in config.later["loss_weights"] or () if name not in heads):
            raise ValueError(f"loss_weights has {name!r}, but the criterion has no such head.")
        entries = tuple(f"{name}_loss" for name in heads)
        both = {k: getattr(config, k) + entries for k in ("train_entries", "valid_entries")}
        return replace(config, **both) if heads else config

    def _new_task(self, params: Mapping[str, Any]) -> Task:
        config, criterion = self._config(params), params["criterion"]
        is_stock = not config.overrides("get_loss", "compute_loss", "train_step")
        settings = config.recipes["criterion"].settings
        if are_heads(criterion):
            if params["module"] is None and is_stock:
                raise ValueError(f"Heads need a module that returns a dict of {list(criterion)}.")
            return Heads(criterion, settings, is_stock)
        task = Task()
        task.takes_objects = True
        if is_stock:
            task.expect(criterion, settings)
        if isinstance(criterion, str):
            task.is_in_module = task.skips_padding = True
        return task
