"""The class that all nets derive from."""

import contextlib
import contextvars
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self, SupportsIndex, cast

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags
from torch import nn

from netwrap._checks.catalog import before_evaluating, before_predicting, refuse
from netwrap._checks.module import unsorted_classes
from netwrap._data.batch import Batch
from netwrap._data.columns import on_host
from netwrap._data.features import FEATURES
from netwrap._data.graphs import with_node_targets
from netwrap._data.schema import Schema
from netwrap._data.source import Source
from netwrap._estimators import pickling
from netwrap._estimators.parameter_errors import check_params
from netwrap._estimators.portable import Portable
from netwrap._estimators.reporting import reporting_callbacks, set_sklearn_callbacks
from netwrap._estimators.views import View
from netwrap._history.history import History
from netwrap._model.components import Component, Recipe
from netwrap._model.config import Config
from netwrap._model.copying import copy_callback, copy_instance
from netwrap._model.inference import Outputs
from netwrap._model.means import Output
from netwrap._model.model import Model, Plan, Progress
from netwrap._model.runtime import resolve_device
from netwrap._model.seeds import draw_seed
from netwrap._model.validation import Scorers, build_scorers, validation_for
from netwrap._storage.absent import refuse_absent
from netwrap._tasks.general import Task
from netwrap._tasks.loss import main_distribution
from netwrap._training.callback import given_callbacks
from netwrap._training.loop import Trainer
from netwrap._training.setup import build_without_rows, set_up_fit, trainer_outside_a_fit
from netwrap._training.state import STEPS, FitCall, Host, LossFunction
from netwrap._utils.errors import no_filters_left_behind
from netwrap._utils.params import assign_params, collect_params, with_prefix
from netwrap._utils.types import Nested, Params, State, UserData
from netwrap._utils.workers import ALONE

# The arguments of `fit` that scikit-learn's metadata routing passes on without being asked to.
ROUTED = {"X_val": True, "y_val": True, "sample_weight_val": True, "groups": True}

# Set while pickle or `copy` asks for an estimator's state. skops asks for it directly.
_IS_PICKLING = contextvars.ContextVar("is_pickling", default=False)


class BaseNet(Portable, BaseEstimator):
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
        Built with the ``optimizer__*`` parameters. ``torch.optim.Muon`` leaves what is no matrix to
        AdamW. One that needs a second pass, as SAM does, or a Hessian, gets it.
    lr : float, optional
        The learning rate; by default the optimizer's own.
    param_groups : list of (pattern, dict), optional
        Optimizer options by parameter name, as in ``[("*.bias", {"weight_decay": 0})]``. The
        first pattern that matches counts. With the option ``"optimizer"``, a group has its own, and
        its other options are that optimizer's arguments.
    max_epochs : int or "auto", default="auto"
        ``"auto"`` is 20, or as many as give 200 steps.
    batch_size : int or None, default=128
        ``None`` is all rows.
    shuffle : bool, default=True
        Whether each epoch takes the rows in a new order.
    batch_groups : bool, default=False
        Whether the rows of each of ``fit``'s ``groups`` share a batch, as a ranking loss needs. A
        criterion or a scorer with an argument ``groups`` gets their codes.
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
    text_features : list of str, int or bool, optional
        For a module that asks for a table: the columns of free text. By default they are found by
        their values.
    allow_nan : bool, default=False
        Let NaN through, and infinity in ``X``, for modules and losses that handle them.
    skip_checks : list of str or "all", optional
        The checks to turn off. Each check's error ends with its name.
    compile : bool or "auto", default="auto"
        ``"auto"`` uses cheaper kernels, and compiles the training step once a fit is long enough to
        repay that. ``True`` compiles from the start. ``False`` keeps torch's kernels and masks.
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
        (arguments of ``DataLoader``) and ``callbacks__<name>__*``. A sampler may be a function of
        any of ``dataset``, ``y`` and ``groups``, which each fit calls for its training rows.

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
    plan_ : dict
        ``"how"`` the last fit's steps ran: ``"plain"``, ``"replayed"`` or ``"compiled"``. ``"why"``
        names what kept them from a faster way.
    columns_ : list of dict
        For a module that asks for a table: what each column has become.
    n_features_in_ : int
        Set if ``X`` was one array or frame.
    feature_names_in_ : ndarray of str
        Set if ``X`` was a frame with text column names.
    """

    components: ClassVar[dict[str, Component]] = {"module": Component(), "criterion": Component()}

    module: object
    max_epochs: int | str
    batch_size: int | None
    predict_batch_size: int | str | None
    scoring: object
    device: str | torch.device
    skip_checks: Sequence[str] | str | None
    random_state: int | np.random.RandomState | None
    warm_start: bool
    verbose: int

    module_: nn.Module
    history_: History

    _extra_params: Params = {}
    _model: Model | None = None
    _trainer: Trainer | None = None  # only while `fit` runs
    _requires_y: ClassVar[bool] = False

    __metadata_request__fit = ROUTED
    __metadata_request__partial_fit = ROUTED

    def __init_subclass__(cls, **kwargs: object) -> None:
        """Give each component and optimizer its fitted attribute, such as `module_`."""
        super().__init_subclass__(**kwargs)
        names = [*_parts(cls), "history", "callbacks"]
        for attribute in [f"{name}_" for name in names] + list(FEATURES):
            if getattr(cls, attribute, None) is None:
                setattr(cls, attribute, View(attribute))

    # Fitting and predicting

    def fit(
        self,
        X: UserData,
        y: UserData = None,
        sample_weight: UserData = None,
        *,
        X_val: UserData = None,
        y_val: UserData = None,
        sample_weight_val: UserData = None,
        groups: UserData = None,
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
        with self._set_up(data, continued=self.warm_start) as trainer:
            trainer.run()
        return self

    def partial_fit(
        self,
        X: UserData,
        y: UserData = None,
        sample_weight: UserData = None,
        *,
        X_val: UserData = None,
        y_val: UserData = None,
        sample_weight_val: UserData = None,
        groups: UserData = None,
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
        with self._set_up(data, continued=True) as trainer:
            trainer.run()
        return self

    def initialize(self, X: UserData = None, y: UserData = None) -> Self:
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
            with self._set_up(FitCall(X, y, trains=False), continued=False):
                return self
        config = self._configure()
        task = self._new_task(config.params)
        progress = Progress(draw_seed(config.random_state))
        task.learn(None if y is None else task.read(y), None)
        model = build_without_rows(config, task, Schema(None, {}), progress)
        self._check_model(model)
        if problem := unsorted_classes(model):
            refuse(config.params, "class_order", problem)
        model.add_optimizers()
        self._model = model
        return self

    def forward(
        self, X: UserData, *, dropout: bool = False, method: str = "forward", **kwargs: object
    ) -> Nested:
        """Return the module's raw outputs for all rows, in eval mode.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict, tuple, Dataset or DataLoader
        dropout : bool, default=False
            Switch dropout on, and nothing else, so that each call draws another output.
            ``torch.manual_seed`` fixes the draws.
        method : str, default="forward"
            The method or submodule to call on each batch, such as ``"generate"`` or ``"encoder"``.
        **kwargs
            Further arguments of that method, the same for each batch.

        Returns
        -------
        tensor, or the module's tuple, dict or namedtuple of tensors
            On the CPU, with one entry per row. Rows of unequal length come as a list. A
            distribution is that of all rows, which run as one batch, and stays on the net's device.
        """
        outputs = self._outputs_of(X, method, kwargs, dropout)
        rest = iter(outputs.chunks)
        first = list(itertools.islice(rest, 1))
        if not any(main_distribution(output) is not None for output, _ in first):
            return outputs._replace(chunks=itertools.chain(first, rest)).join()
        # Distributions cannot be joined, so all rows run again as one batch.
        whole = self._on(self._ready().view()).set_params(predict_batch_size=None)
        distribution, *others = whole.forward_iter(X, dropout=dropout, method=method, **kwargs)
        if others:
            raise ValueError("The distributions of several batches have no join. Use forward_iter.")
        return distribution

    def forward_iter(
        self, X: UserData, *, dropout: bool = False, method: str = "forward", **kwargs: object
    ) -> Iterator[Nested]:
        """Yield the module's raw outputs batch by batch, in the order of the rows.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict, tuple, Dataset or DataLoader
        dropout, method, **kwargs
            As for `forward`.

        Returns
        -------
        iterator
            What the module returns for each batch, on the CPU.
        """
        return (output for output, _ in self._outputs_of(X, method, kwargs, dropout).chunks)

    def evaluate(
        self,
        X: UserData,
        y: UserData = None,
        sample_weight: UserData = None,
        *,
        groups: UserData = None,
    ) -> dict[str, float]:
        """Measure the loss and the ``scoring`` scores in one pass.

        Parameters
        ----------
        X, y, sample_weight, groups
            As for `fit`. ``groups`` count only with ``batch_groups=True``.

        Returns
        -------
        dict
            ``"loss"``, the other entries of `get_loss`, and each score by its name.
        """
        return self._evaluate(X, y, sample_weight, build_scorers(self.scoring), groups)

    @property
    def n_iter_(self) -> int:
        """The number of epochs trained."""
        return len(self._fitted().history)

    @property
    def columns_(self) -> list[dict[str, object]]:
        """What each column of a raw table has become."""
        table = self._fitted().reader.table
        if table is None:
            raise AttributeError("columns_ is set for a module that asks for a table.")
        return table.describe()

    @property
    def plan_(self) -> Plan:
        """How the steps of the last fit ran, and what kept them from a faster way."""
        plan = self._fitted().progress.plan
        if plan is None:
            raise AttributeError("plan_ is set at the end of a fit.")
        return plan

    # The steps, which subclasses override

    def get_loss(self, y_pred: Nested, batch: Batch) -> torch.Tensor | Output:
        """Compute a batch's loss from the module's output. Override it for a loss of your own.

        Parameters
        ----------
        y_pred : object
            What the module returned.
        batch : Batch

        Returns
        -------
        tensor or dict
            A scalar, or a dict with ``"loss"`` whose other entries go to the history.
        """
        return self._fitted().loss_of(y_pred, batch)

    def compute_loss(self, batch: Batch) -> Output:
        """Run the module and `get_loss`. An override must have no side effects.

        Parameters
        ----------
        batch : Batch

        Returns
        -------
        dict
            ``"loss"``, ``"y_pred"`` and the other entries of `get_loss`.
        """
        model = self._fitted()
        y_pred = model.output_for(batch)
        if self._trainer is not None and self._trainer.hooks.forward_end:
            batch = self._trainer.after_forward(batch, y_pred)
        return model.step_output(self.get_loss(y_pred, batch), y_pred)

    def optimize(
        self, loss_fn: LossFunction, batch: Batch, *, optimizer: str = "optimizer"
    ) -> Output:
        """Take one optimizer step, with autocast, accumulation, clipping and the hooks.

        Parameters
        ----------
        loss_fn : callable
            ``loss_fn(batch)`` returns a loss, or a dict with ``"loss"``. Optimizers such as
            L-BFGS call it several times.
        batch : Batch
        optimizer : str, default="optimizer"
            The name of the optimizer to step. Only its parameters get gradients.

        Returns
        -------
        dict
            What ``loss_fn`` returned, detached.
        """
        return self._running().stepper.optimize(loss_fn, batch, optimizer)

    def train_step(self, batch: Batch) -> Output:
        """Train on one batch: ``self.optimize(self.compute_loss, batch)``.

        Parameters
        ----------
        batch : Batch

        Returns
        -------
        dict
            As from `compute_loss`.
        """
        return self.optimize(self.compute_loss, batch)

    def valid_step(self, batch: Batch) -> Output:
        """Measure one batch, in eval mode and without gradients: ``self.compute_loss(batch)``.

        Parameters
        ----------
        batch : Batch

        Returns
        -------
        dict
            As from `compute_loss`.
        """
        return self.compute_loss(batch)

    def train_epoch(self, batches: Iterable[Batch]) -> dict[str, float]:
        """Run `train_step` and the ``on_batch_end`` hooks over one epoch.

        Parameters
        ----------
        batches : iterable of Batch

        Returns
        -------
        dict
            The mean of each entry of the steps, which the history gets as ``train_<name>``.
        """
        return self._running().train_epoch(batches)

    def valid_epoch(self, batches: Iterable[Batch]) -> dict[str, float]:
        """Run `valid_step` over the validation rows, and keep its outputs for the scorers.

        Parameters
        ----------
        batches : iterable of Batch

        Returns
        -------
        dict
            The mean of each entry of the steps, which the history gets as ``valid_<name>``.
        """
        return self._fitted().valid_epoch(batches, self.valid_step)

    # Parameters

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Get the parameters, the prefixed ones included.

        Parameters
        ----------
        deep : bool, default=True
            Has no effect: prefixed parameters are listed once they are set.

        Returns
        -------
        dict
            Values by parameter name.
        """
        return collect_params(self)

    def set_params(self, **params: object) -> Self:
        """Store parameters. They are checked and take effect in the next fit.

        Parameters
        ----------
        **params
            Values by parameter name, plain or prefixed.

        Returns
        -------
        self
        """
        assign_params(self, params)
        return self

    def set_callbacks(self, *callbacks: object) -> Self:
        """Set scikit-learn callbacks, such as its ``ProgressBar``. Each epoch is one task.

        Needs scikit-learn 1.9. netwrap's own callbacks go in the ``callbacks`` parameter.

        Parameters
        ----------
        *callbacks : instances that follow ``sklearn.callback.FitCallback``
            They replace those set before.

        Returns
        -------
        self
        """
        set_sklearn_callbacks(self, callbacks)
        return self

    # What the estimators do differently

    def _new_task(self, params: Params) -> Task:
        """Return what gives this estimator's targets and outputs their meaning."""
        return Task()

    def _config(self, params: Params) -> Config:
        """Read the parameters, without checking them."""
        recipes = {
            name: Recipe(params.get(name), with_prefix(params, name), component.optimizer)
            for name, component in _components(type(self)).items()
        }
        return Config.of(
            params,
            type(self),
            recipes=recipes,
            overridden=self._overridden_steps(),
            requires_y=self._requires_y,
            given_callbacks=given_callbacks(params),
        )

    def _configure(self) -> Config:
        """Check the parameters, and read them."""
        params = self.get_params()
        refuse_absent(params)
        check_params(type(self), params, _parts(type(self)))
        return self._config(params)

    def _check_model(self, model: Model) -> None:
        """Refuse components that do not go together."""

    # The way to the engine

    @contextlib.contextmanager
    def _set_up(self, data: FitCall, *, continued: bool) -> Iterator[Trainer]:
        """Set up a fit, and yield the trainer that runs it."""
        with no_filters_left_behind():
            config = self._configure()
            X, y = with_node_targets(data.X, data.y)
            X_val, y_val = with_node_targets(data.X_val, data.y_val)
            data = replace(data, X=X, y=y, X_val=X_val, y_val=y_val)
            earlier = self._model if continued else None
            pickling.check_lost_hooks(self, config, earlier)
            if earlier is not None:
                task = earlier.task
            elif data.classes is not None:
                task = self._new_task({**config.params, "classes": data.classes})
            else:
                task = self._new_task(config.params)
            with set_up_fit(
                config,
                task,
                data,
                earlier,
                host=self._host(),
                serving=self._serving,
                more_callbacks=reporting_callbacks(self),
            ) as trainer:
                yield trainer

    def _host(self) -> Host:
        return Host(self, predictor=self._on, save=self.save, check_model=self._check_model)

    @contextlib.contextmanager
    def _serving(self, trainer: Trainer) -> Iterator[None]:
        """Let the steps, and the attributes that they read, be those of a running fit.

        The estimator keeps the fit's model, unless the fit fails before its first step.
        """
        model = trainer.model
        with model.lock.exclusive():
            self._trainer = trainer
            try:
                yield
                self._model = model
            finally:
                if model.progress.step > 0:
                    self._model = model
                del self._trainer

    def _overridden_steps(self) -> frozenset[str]:
        """Name the steps that user code replaces."""
        overridden = set()
        for name in (*STEPS, "optimize"):
            # Unlike `__module__`, a function's globals do not follow `functools.wraps`.
            namespace = getattr(getattr(self, name), "__globals__", {})
            if not namespace.get("__name__", "").startswith("netwrap."):
                overridden.add(name)
        return frozenset(overridden)

    def _current(self) -> Model | None:
        """Return the model of the running fit, or else of the last one."""
        return self._model if self._trainer is None else self._trainer.model

    def _fitted(self) -> Model:
        """Return the `_current` model, which must be there."""
        model = self._model if self._trainer is None else self._trainer.model
        if model is None:
            raise NotFittedError(
                f"This {type(self).__name__} instance is not fitted yet. Call 'fit', 'load' or "
                "'initialize' first."
            )
        return model

    def _running(self) -> Trainer:
        """Return the fit's trainer, or one for a step that the user takes outside a fit."""
        if self._trainer is not None:
            return self._trainer
        return trainer_outside_a_fit(self._fitted(), self._host())

    def _on(self, model: Model | None) -> Self:
        """Return a shallow copy of the estimator, on another model."""
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self))
        twin.__dict__.pop("_trainer", None)
        twin._model = model
        return twin

    def _ready(self) -> Model:
        """Return the model, after passing on the parameters that need no new fit."""
        model = self._fitted()
        config = model.config
        if (
            self.batch_size != config.batch_size
            or self.predict_batch_size != config.predict_batch_size
        ):
            model.config = replace(
                config, batch_size=self.batch_size, predict_batch_size=self.predict_batch_size
            )
        if self.skip_checks is not config.params.get("skip_checks"):
            params = {**config.params, "skip_checks": self.skip_checks}
            model.config = replace(model.config, params=params)
        if self.device != config.device:
            with model.lock.exclusive():
                model.move(resolve_device(self.device, model.runtime.dtype))
                model.config = replace(model.config, device=self.device)
        return model

    def _outputs(self, X: UserData, dropout: bool = False) -> Outputs:
        """Run the module on `X`, a chunk at a time."""
        model = self._ready()
        if model.known is not None and not dropout:  # a scorer asks for the validation rows
            rows, outputs = model.known
            if X is rows:
                return outputs
        data = X if isinstance(X, Source) else model.read(X)
        before_predicting(model, data.inputs if isinstance(data, Source) else data)
        return model.outputs(data, dropout)

    def _predictions(self, X: UserData) -> Nested:
        return self._outputs(X).join(self._fitted().task.predictions)

    def _outputs_of(self, X: UserData, method: str, arguments: Params, dropout: bool) -> Outputs:
        if method == "forward" and not arguments:
            return self._outputs(X, dropout)
        return self._ready().method_outputs(X, method, arguments, dropout)

    def _evaluate(
        self,
        X: UserData,
        y: UserData,
        sample_weight: UserData,
        scorers: Scorers,
        groups: UserData = None,
    ) -> dict[str, float]:
        model = self._ready()
        source = model.source(*with_node_targets(X, y), sample_weight)
        if model.config.batch_groups:
            if groups is None:
                raise ValueError(
                    "With batch_groups=True, the loss needs groups: call evaluate(X, y, "
                    "groups=...). In cross-validation, set scoring."
                )
            source.batch_by(groups)
            source = source.in_order_of_groups()
        before_evaluating(model, source)
        validation = validation_for(model.task, source, scorers)
        with ALONE.active():  # a callback of one worker may call this
            return model.evaluate(validation, self._on(model).valid_epoch, self._on)

    def _score(
        self, X: UserData, y: UserData, sample_weight: UserData, metric: Callable[..., float]
    ) -> float:
        """Score the predictions against `y`, or against a dataset's own targets."""

        def scorer(estimator: Self, X: UserData, y: UserData, **weights: object) -> float:
            return float(metric(y, estimator.predict(X), **weights))

        if y is None:
            return self._evaluate(X, None, sample_weight, {"score": scorer})["score"]
        task = self._fitted().task
        weight = on_host(sample_weight)
        is_counted = task.counted_rows(y)
        if is_counted is not None:  # rows with an ignored label get no weight
            weight = is_counted * (1.0 if weight is None else np.asarray(weight))
        return scorer(self, X, on_host(task.read(y)), sample_weight=weight)

    # The protocols of scikit-learn, copy and pickle

    def __sklearn_clone__(self) -> Self:
        # scikit-learn's plain `deepcopy` would refuse or spoil modules and callbacks' settings.
        copies = {}
        for name, value in self.get_params().items():
            if name.startswith("callbacks__"):
                copies[name] = copy_callback(value)
            elif isinstance(value, nn.Module):
                copies[name] = copy_instance(value)
        without_them = self._on(None).set_params(**dict.fromkeys(copies))
        twin: Self = super(BaseNet, without_them).__sklearn_clone__()
        return twin.set_params(**copies)

    def __sklearn_is_fitted__(self) -> bool:
        return self._current() is not None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        recipe = Recipe(self.module, with_prefix(self.get_params(), "module"), None)
        takes_table = recipe.asks_for_table
        tags.input_tags.sparse = not takes_table
        tags.input_tags.three_d_array = not takes_table
        tags.input_tags.allow_nan = takes_table or bool(getattr(self, "allow_nan", False))
        return tags

    def __copy__(self) -> Self:
        model = self._current()
        return self._on(None if model is None else model.view())

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        # A plain `deepcopy` would leave a closure, as a hook often is, tied to the original.
        twin = object.__new__(type(self))
        memo[id(self)] = twin
        state = cast(State, self.__reduce_ex__(pickle.HIGHEST_PROTOCOL)[2])
        twin.__setstate__(copy_instance(state, memo=memo))
        return twin

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        token = _IS_PICKLING.set(True)
        try:
            return super().__reduce_ex__(protocol)
        finally:
            _IS_PICKLING.reset(token)

    def __getstate__(self) -> State:
        return pickling.get_state(self, BaseNet, for_skops=not _IS_PICKLING.get())

    def __setstate__(self, state: State) -> None:
        pickling.set_state(self, state)


def _components(cls: type) -> dict[str, Component]:
    """Collect `components` along the class hierarchy."""
    components: dict[str, Component] = {}
    for base in reversed(cls.__mro__):
        components.update(vars(base).get("components", {}))
    return components


def _parts(cls: type) -> list[str]:
    """Name an estimator's components, and then their optimizers."""
    components = _components(cls)
    optimizers = [each.optimizer for each in components.values() if each.optimizer]
    return list(dict.fromkeys([*components, *optimizers]))
