"""The estimator for any module, loss and output."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Adam

from netwrap._estimators.adversarial import AdversarialNet
from netwrap._estimators.docstrings import documented


@documented
class NeuralNet(AdversarialNet):
    """A scikit-learn estimator for any PyTorch module, loss and output; the base to subclass.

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
        module: Any = None,
        *,
        criterion: Any = None,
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
        return self._ready().predict(X)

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
