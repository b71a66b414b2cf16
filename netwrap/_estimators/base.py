"""What all estimators share: fitting, outputs, storage and scikit-learn's protocols."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from torch import nn

from netwrap._data.columns import on_host
from netwrap._data.features import FEATURES
from netwrap._data.schema import Schema
from netwrap._estimators.checks import check_params
from netwrap._estimators.views import View
from netwrap._estimators.watching import CallbackSupport, own_callbacks
from netwrap._history.history import History
from netwrap._model.components import Component, Recipe
from netwrap._model.config import Config
from netwrap._model.copying import (
    copy_callback,
    copy_instance,
    hooks_of,
    outside_objects,
    reachable,
)
from netwrap._model.inference import Outputs
from netwrap._model.model import Model, Progress
from netwrap._model.runtime import resolve_device
from netwrap._model.seeds import draw_seed
from netwrap._model.validation import Scorers, Validation, build_scorers
from netwrap._storage import form
from netwrap._storage.migrations import from_pickle_of_1
from netwrap._tasks.general import Task
from netwrap._training import preparation
from netwrap._training.diagnosis import check_result
from netwrap._training.fallback import CPUFallback
from netwrap._training.state import FitCall, Host
from netwrap._training.trainer import Trainer
from netwrap._utils.errors import warn
from netwrap._utils.params import Parameters, with_prefix
from netwrap._utils.workers import ALONE

_ROUTED = {"X_val": True, "y_val": True, "sample_weight_val": True, "groups": True}


class BaseNet(Parameters, CallbackSupport, BaseEstimator):
    """What every netwrap estimator has. Its docstring completes theirs.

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
        ``"auto"`` takes CUDA if it is there and the module works on it, and otherwise the CPU.
    precision : {"auto", "32", "64", "bf16-mixed", "16-mixed"}, default="auto"
        ``"auto"`` is 32, or 64 for a module instance with float64 weights.
    input_dtype : {"auto", "float", "keep"}, default="auto"
        Whether integer input becomes floats. ``"auto"`` tries the module on the first rows, and
        gives it whole numbers in the type that it takes.
    allow_nan : bool, default=False
        Let NaN through, and infinity in ``X``, for modules and losses that handle them.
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

    components: ClassVar[dict[str, Component]] = {"module": Component(), "criterion": Component()}

    module: Any
    batch_size: int | None
    predict_batch_size: int | str | None
    device: str | torch.device
    scoring: Any
    warm_start: bool
    verbose: int
    module_: nn.Module
    history_: History

    __metadata_request__fit = _ROUTED
    __metadata_request__partial_fit = _ROUTED

    _traits: ClassVar[dict[str, Any]] = {}  # the fields of `Config` that are not its defaults

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        declared = _declared(cls)
        parts = [*declared, *_optimizers(declared), "history", "callbacks"]
        for attribute in (*(f"{name}_" for name in parts), *FEATURES):
            if getattr(cls, attribute, None) is None:
                setattr(cls, attribute, View(attribute))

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
            Each batch's loss is the weighted mean over its rows. Rows of weight 0 are left out.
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
        model.add_optimizers()
        self._model = model
        return self

    def forward(self, X: Any) -> Any:
        """Return the module's raw outputs for all rows.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict, tuple, Dataset or DataLoader

        Returns
        -------
        tensor, or the module's tuple, dict or namedtuple of tensors
            On the CPU, with one entry per row.
        """
        return self._outputs(X).join()

    def forward_iter(self, X: Any) -> Iterator[Any]:
        """Yield the module's raw outputs batch by batch, in the order of the rows.

        Parameters
        ----------
        X : array-like, sparse matrix, frame, dict, tuple, Dataset or DataLoader

        Returns
        -------
        iterator
            What the module returns for each batch, on the CPU.
        """
        return (output for output, _ in self._outputs(X).chunks)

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

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted state to one file, which is replaced only once the new one is whole.

        In a distributed fit, only the main worker writes.

        Parameters
        ----------
        path : str or path-like
        """
        model = self._fitted()
        if model.is_main:
            form.write(model, path)

    def load(self, path: str | os.PathLike[str]) -> Self:
        """Take the fitted state from a file that `save` or a checkpoint wrote.

        No code from the file runs, so this estimator must describe the same architecture.

        Parameters
        ----------
        path : str or path-like

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If the file is truncated, damaged, of a newer format or for another architecture.
            The estimator is then unchanged.
        """
        state, config = form.read(path), self._configure()
        task = self._new_task(config.params)
        schema = form.read_data(state, task, config, path)
        model = preparation.build_without_rows(config, task, schema, form.read_progress(state))
        self._check_model(model)
        form.restore(model, state, path)
        self._model = model
        return self

    @property
    def n_iter_(self) -> int:
        """The number of epochs trained."""
        return len(self._fitted().history)

    # What the estimators do differently.

    def _new_task(self, params: Mapping[str, Any]) -> Task:
        return Task()

    def _config(self, params: Mapping[str, Any]) -> Config:
        """Read the parameters, without checking them."""
        recipes = {
            name: Recipe(params.get(name), with_prefix(params, name), component.optimizer)
            for name, component in _declared(type(self)).items()
        }
        kind = {"estimator_type": type(self), "overridden": self._overridden(), **self._traits}
        return Config.of(params, recipes=recipes, **kind)

    def _configure(self) -> Config:
        """Check the parameters, and read them."""
        params, declared = self.get_params(), _declared(type(self))
        check_params(type(self), params, [*declared, *_optimizers(declared)])
        return self._config(params)

    def _check_model(self, model: Model) -> None:
        """Refuse components that do not go together."""

    # Plumbing.

    def _fit(self, data: FitCall, *, continued: bool) -> Self:
        fallback = CPUFallback()
        for _ in range(2):  # the second try is on the CPU
            with fallback, self._prepared(data, continued=continued, fallback=fallback) as trainer:
                trainer.run()
                check_result(trainer.fit)
                break
        return self

    @contextlib.contextmanager
    def _prepared(
        self, data: FitCall, *, continued: bool, fallback: CPUFallback | None = None
    ) -> Iterator[Trainer]:
        """Set up a fit. Its model is kept unless it fails before the first step."""
        config, earlier, is_done = self._configure(), self._model if continued else None, False
        if self.__dict__.pop("_lost_hooks", False) and (
            earlier or isinstance(self.module, nn.Module)
        ):
            warn(
                "This net was pickled or deep-copied, which drops the hooks on parameters. "
                "Register them again; or pass the module's class, and use save and load."
            )
        given = {} if data.classes is None else {"classes": data.classes}
        task = earlier.task if earlier else self._new_task({**config.params, **given})
        fallback, more = fallback or CPUFallback(), own_callbacks(self, self.verbose)
        opening = preparation.opened(config, task, data, self._host(), earlier, fallback.is_on)
        with opening as (trainer, first):
            fallback.watch(trainer.model)
            try:
                with self._serving(trainer):
                    self._check_model(trainer.model)
                    preparation.prepare(trainer, first, more + [fallback] * fallback.is_on)
                    yield trainer
                is_done = True
            finally:
                if is_done or trainer.model.progress.step:
                    self._model = trainer.model

    @contextlib.contextmanager
    def _serving(self, trainer: Trainer) -> Iterator[None]:
        """Let the steps, and the attributes that they read, be those of a running fit."""
        with trainer.model.lock.exclusive():
            self._trainer = trainer
            try:
                yield
            finally:
                del self._trainer

    def _host(self) -> Host:
        return Host(self, self._on, self.save)

    def _on(self, model: Model | None) -> Self:
        """Return a shallow copy of the estimator, on another model."""
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self), _model=model)
        twin.__dict__.pop("_trainer", None)
        return twin

    def _ready(self) -> Model:
        """Return the model, after passing on the parameters that need no new fit."""
        model = self._fitted()
        config, size, predict_size = model.config, self.batch_size, self.predict_batch_size
        if size != config.batch_size or predict_size != config.predict_batch_size:
            model.config = replace(config, batch_size=size, predict_batch_size=predict_size)
        if self.device != config.device:
            with model.lock.exclusive():
                model.move(
                    resolve_device(self.device, model.runtime.dtype, model.progress.needs_cpu)
                )
                model.config = replace(model.config, device=self.device)
        return model

    def _outputs(self, X: Any) -> Outputs:
        return self._ready().outputs(X)

    def _evaluate(self, X: Any, y: Any, sample_weight: Any, scorers: Scorers) -> dict[str, float]:
        model = self._ready()
        validation = Validation(model.task, model.source(X, y, sample_weight), scorers)
        with ALONE.active():
            return model.evaluate(validation, self._on(model).valid_epoch, self._on)

    def _score(self, X: Any, y: Any, sample_weight: Any, metric: Callable[..., Any]) -> float:
        """Score the predictions against `y`, or against a dataset's own targets."""

        def scorer(estimator: Any, X: Any, y: Any, **weights: Any) -> float:
            return float(metric(y, estimator.predict(X), **weights))

        if y is None:
            return self._evaluate(X, None, sample_weight, {"score": scorer})["score"]
        y = on_host(self._fitted().task.read(y))
        return scorer(self, X, y, sample_weight=on_host(sample_weight))

    def __sklearn_clone__(self) -> Self:
        # scikit-learn's plain `deepcopy` would refuse or spoil these.
        params = self.get_params()
        own = {k: copy_instance(v) for k, v in params.items() if isinstance(v, nn.Module)}
        own |= {k: copy_callback(v) for k, v in params.items() if k.startswith("callbacks__")}
        bare = self._on(None).set_params(**dict.fromkeys(own))
        twin: Self = super(BaseNet, bare).__sklearn_clone__()
        return twin.set_params(**own)

    def __sklearn_is_fitted__(self) -> bool:
        return self._current() is not None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.three_d_array = True
        tags.input_tags.allow_nan = bool(getattr(self, "allow_nan", False))
        return tags

    def __copy__(self) -> Self:
        model = self._current()
        return self._on(model and model.view())

    def __getstate__(self) -> dict[str, Any]:
        state = {k: v for k, v in vars(self).items() if k not in ("_model", "_trainer")}
        if model := self._current():
            state["_stored"] = form.for_pickle(model)
        parts = reachable(state, lambda part: not isinstance(part, BaseNet))
        tensors = [part for part in parts if isinstance(part, torch.Tensor)]
        state |= {"_lost_hooks": True} if any(map(hooks_of, tensors)) else {}
        if all(tensor.is_leaf and tensor.device.type in ("cpu", "meta") for tensor in tensors):
            return state
        nets = [part for part in parts if isinstance(part, BaseNet)]  # each moves by itself
        return copy_instance(state, nets + outside_objects(state), to_cpu=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        stored, released = self.__dict__.pop("_stored", None), self.__dict__.pop("_model", None)
        if stored := stored or (released and from_pickle_of_1(released)):
            params = stored["params"]
            self._model = form.from_pickle(stored, self._config(params), self._new_task(params))
        for name in state if released else ():  # format 1 held the fitted attributes themselves
            if isinstance(getattr(type(self), name, None), View):
                setattr(self, name, self.__dict__.pop(name))


def _declared(cls: type) -> dict[str, Component]:
    """Collect `components` along the class hierarchy."""
    tables = (vars(base).get("components", {}) for base in reversed(cls.__mro__))
    return {name: component for table in tables for name, component in table.items()}


def _optimizers(declared: Mapping[str, Component]) -> list[str]:
    return list(dict.fromkeys(each.optimizer for each in declared.values() if each.optimizer))
