"""The estimator for any module, loss and output."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Adam

from netwrap._data.columns import to_numpy
from netwrap._estimators.adversarial import AdversarialNet
from netwrap._estimators.fitting import validation_source
from netwrap._utils.nested import map_tensors


class NeuralNet(AdversarialNet):
    """A scikit-learn estimator for any PyTorch module, loss and output; the base to subclass.

    Parameters
    ----------
    module : class, function or torch.nn.Module, optional
        A class or function is called in ``fit`` with the ``module__*`` parameters, and with
        ``in_features`` and ``out_features`` if it declares them. An instance is copied with its
        weights. By default the built-in `MLP`.
    criterion : class, instance or function, optional
        By default cross-entropy for class labels, binary cross-entropy for multilabel targets,
        and the mean squared error for others.
    optimizer : class, default=torch.optim.Adam
        Built with the ``optimizer__*`` parameters.
    lr : float, optional
        The learning rate; by default the optimizer's own. It also serves the critic, unless
        ``critic_optimizer__lr`` is set.
    critic : class, function or torch.nn.Module, optional
        A network that learns to tell ``y`` from the module's outputs, by one unbounded score a
        row. It is built as ``module`` is; its ``in_features`` is the number of targets.
    distance : class or instance, optional
        The losses of the critic and the adversarial term; see `netwrap.distances`. By default
        ``Wasserstein``.
    critic_optimizer : class, default=torch.optim.Adam
        Built with the ``critic_optimizer__*`` parameters.
    critic_steps : int, default=1
        The critic's steps on each batch, before the module's step.
    adversarial_weight : float, default=1.0
        The module's loss gains this times the adversarial term.
    param_groups : list of (pattern, dict), optional
        Optimizer options by parameter name, as in ``[("*.bias", {"weight_decay": 0})]``. The
        first pattern that matches counts.
    max_epochs : int or "auto", default="auto"
        ``"auto"`` is 20, or as many as give 200 steps.
    batch_size : int or None, default=128
        ``None`` is all rows.
    shuffle : bool, default=True
        Whether each epoch takes the rows in a new order.
    predict_batch_size : int, None or "auto", default="auto"
        The rows per batch in validation and prediction. ``"auto"`` grows past ``batch_size``
        while the activations stay within a few megabytes.
    max_batches_per_epoch : int, optional
        Bounds an epoch, which makes an endless stream usable.
    valid_split : float, splitter, None or "auto", default="auto"
        The rows to hold out. ``"auto"`` is a stratified 20% if ``scoring`` or a callback needs
        validation and no ``X_val`` came; otherwise none.
    validate_every_steps : int, optional
        Also validate every so many optimizer steps.
    scoring : str, scorer, list or dict, optional
        scikit-learn scorers, recorded each epoch as ``valid_<name>``.
    callbacks : list, optional
        `Callback` instances, or ``(name, instance)`` pairs.
    accumulate_batches : int, default=1
        The batches per optimizer step.
    clip_grad_norm : float, optional
        The largest norm of each optimizer's gradients.
    device : str or torch.device, default="auto"
        ``"auto"`` takes an accelerator if there is one.
    precision : {"auto", "32", "64", "bf16-mixed", "16-mixed"}, default="auto"
        ``"auto"`` is 32, or 64 for a module instance with float64 weights.
    input_dtype : {"auto", "float", "keep"}, default="auto"
        Whether integer input becomes floats. ``"auto"`` keeps integers in dicts and tuples, and
        for modules that hold an embedding.
    allow_nan : bool, default=False
        Let NaN through, for modules and losses that handle missing values.
    compile : bool, default=False
        Compile the whole training step into one graph.
    distributed : bool, default=False
        Train data-parallel, in a script started by ``torchrun``.
    random_state : int, RandomState or None, default=None
        Fixes initialization, split, order and dropout. With ``None``, ``torch.manual_seed`` does.
    warm_start : bool, default=False
        Make ``fit`` train the fitted components for ``max_epochs`` more.
    verbose : int, default=0
        1 prints a row per epoch; 2 adds a progress bar.
    **kwargs
        Prefixed parameters: ``module__*``, ``criterion__*``, ``optimizer__*``, ``critic__*``,
        ``distance__*``, ``critic_optimizer__*``, ``loader__*`` (arguments of ``DataLoader``) and
        ``callbacks__<name>__*``.

    Attributes
    ----------
    module_ : torch.nn.Module
        The trained module, in eval mode.
    criterion_ : callable
    optimizer_ : torch.optim.Optimizer
    critic_ : torch.nn.Module or None
    distance_ : object or None
    critic_optimizer_ : torch.optim.Optimizer or None
    callbacks_ : dict
        The fit's copies of the callbacks, by name.
    history_ : History
    n_iter_ : int
        The number of epochs trained.
    n_features_in_ : int
        Set if ``X`` was one array or frame.
    feature_names_in_ : ndarray of str
        Set if ``X`` was a frame with text column names.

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
        return self._predict(X, lambda output: map_tensors(to_numpy, output))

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
        source = validation_source(self, self._fitted(), X, y, sample_weight)
        means = self._evaluate(source, {})
        return -(means["loss"] if self.critic_ is None else means.get("task_loss", means["loss"]))
