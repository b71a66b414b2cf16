"""The public methods and the parameters that all estimators share."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

from torch import nn

from netwrap._checks.names import refuse
from netwrap._checks.output import unsorted_classes
from netwrap._data.schema import Schema
from netwrap._estimators.exporting import Exporting
from netwrap._estimators.storing import Storing
from netwrap._history.history import History
from netwrap._model.parts import Progress
from netwrap._model.seeds import draw_seed
from netwrap._model.validation import build_scorers
from netwrap._training import preparation
from netwrap._training.state import FitCall

_ROUTED = {"X_val": True, "y_val": True, "sample_weight_val": True, "groups": True}


class BaseNet(Exporting, Storing):
    """What every netwrap estimator has. Its docstring completes theirs.

    Parameters
    ----------
    module : class, function or torch.nn.Module, optional
        A class or function is called in ``fit`` with the ``module__*`` parameters, and with
        ``in_features`` and ``out_features`` if it declares them. One that requires
        ``cardinalities`` asks for a raw table, and is called as ``module(numbers, categories)``.
        An instance is copied with its weights. By default the built-in `MLP`.
    criterion : class, instance or function, optional
        By default cross-entropy for class labels, binary cross-entropy for multilabel targets,
        and the mean squared error for others.
    optimizer : class, default=torch.optim.Adam
        Built with the ``optimizer__*`` parameters.
    lr : float, optional
        The learning rate; by default the optimizer's own.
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
        while the activations stay within a few megabytes, if no row's result depends on the others.
    max_batches_per_epoch : int, optional
        Bounds an epoch, which makes an endless stream usable.
    valid_split : float, splitter, None or "auto", default="auto"
        The rows to hold out. ``"auto"`` is a stratified 20% if ``scoring``, a callback or a
        regressor's intervals need validation and no ``X_val`` came; otherwise none. Of rows in time
        order, a fraction holds out the latest, and it keeps an oversampler's copies together.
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
        ``"auto"`` takes CUDA if it is there and the module works on it, and otherwise the CPU.
    precision : {"auto", "32", "64", "bf16-mixed", "16-mixed"}, default="auto"
        ``"auto"`` is 32, or 64 for a module instance with float64 weights.
    input_dtype : {"auto", "float", "keep"}, default="auto"
        Whether integer input becomes floats. ``"auto"`` tries the module on the first rows, and
        gives it whole numbers in the type that it takes.
    categorical_features : list of str, int or bool, optional
        For a module that asks for a table: the columns to treat as categories whatever their
        type, by name, by position or as a mask.
    allow_nan : bool, default=False
        Let NaN through, and infinity in ``X``, for modules and losses that handle them.
    skip_checks : list of str or "all", optional
        The checks to turn off. Each check's error ends with its name.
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
        Prefixed parameters: ``module__*``, ``criterion__*``, ``optimizer__*``, ``loader__*``
        (arguments of ``DataLoader``) and ``callbacks__<name>__*``.

    Attributes
    ----------
    module_ : torch.nn.Module
        The trained module, in eval mode.
    criterion_ : callable
    optimizer_ : torch.optim.Optimizer
    callbacks_ : dict
        The fit's copies of the callbacks, by name.
    history_ : History
    n_iter_ : int
        The number of epochs trained.
    n_features_in_ : int
        Set if ``X`` was one array or frame.
    feature_names_in_ : ndarray of str
        Set if ``X`` was a frame with text column names.
    """

    scoring: Any
    warm_start: bool
    categorical_features: Any = None
    skip_checks: Sequence[str] | str | None = None
    module_: nn.Module
    history_: History

    __metadata_request__fit = _ROUTED
    __metadata_request__partial_fit = _ROUTED

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        groups: Any = None,
    ) -> Self:
        """Build the components and train them. With ``warm_start``, train the last ones further.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict, tuple, Dataset or DataLoader
            A dict gives the module keyword arguments, and a tuple positional ones.
        y : array-like, optional
            The targets, unless ``X`` is a dataset that yields them.
        sample_weight : array-like of shape (n_samples,), optional
            The loss is the weighted mean over the rows. Rows of weight 0 are left out.
        X_val, y_val, sample_weight_val : optional
            Validation data, used in place of ``valid_split``.
        groups : array-like of shape (n_samples,), optional
            The validation split keeps each group on one side.

        Returns
        -------
        self
        """
        data = FitCall(X, y, sample_weight, X_val, y_val, sample_weight_val, groups)
        return self._fit(data, continued=self.warm_start)

    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        groups: Any = None,
    ) -> Self:
        """Train for one more epoch, on these rows.

        Parameters
        ----------
        X, y, sample_weight, X_val, y_val, sample_weight_val, groups
            As for `fit`.

        Returns
        -------
        self
        """
        data = FitCall(X, y, sample_weight, X_val, y_val, sample_weight_val, groups, partial=True)
        return self._fit(data, continued=True)

    def initialize(self, X: Any = None, y: Any = None) -> Self:
        """Build the components without training, as for a module that is already trained.

        Parameters
        ----------
        X, y : optional
            As for `fit`. They are needed where sizes or classes come from the data.

        Returns
        -------
        self
        """
        if X is not None:
            with self._prepared(FitCall(X, y, trains=False), continued=False):
                return self
        config = self._configure()
        task, seed = self._new_task(config.params), draw_seed(config.random_state)
        task.learn(None if y is None else task.read(y), None)
        model = preparation.build_without_rows(config, task, Schema(None, {}), Progress(seed))
        self._check_model(model)
        if problem := unsorted_classes(model):
            refuse(config.params, "class_order", problem)
        model.add_optimizers()
        self._model = model
        return self

    def forward(self, X: Any, *, dropout: bool = False) -> Any:
        """Return the module's raw outputs for all rows.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict, tuple, Dataset or DataLoader
        dropout : bool, default=False
            Switch dropout on, and nothing else, so that each call draws another output.
            ``torch.manual_seed`` fixes the draws.

        Returns
        -------
        tensor, or the module's tuple, dict or namedtuple of tensors
            On the CPU, with one entry per row.
        """
        return self._outputs(X, dropout).join()

    def forward_iter(self, X: Any, *, dropout: bool = False) -> Iterator[Any]:
        """Yield the module's raw outputs batch by batch, in the order of the rows.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict, tuple, Dataset or DataLoader
        dropout : bool, default=False
            As for `forward`.

        Returns
        -------
        iterator
            What the module returns for each batch, on the CPU.
        """
        return (output for output, _ in self._outputs(X, dropout).chunks)

    def evaluate(self, X: Any, y: Any = None, sample_weight: Any = None) -> dict[str, float]:
        """Measure the loss and the ``scoring`` scores in one pass.

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`.

        Returns
        -------
        dict
            ``"loss"``, the other entries of `get_loss`, and each score by its name.
        """
        return self._evaluate(X, y, sample_weight, build_scorers(self.scoring))

    @property
    def n_iter_(self) -> int:
        """The number of epochs trained."""
        return len(self._fitted().history)
