"""What all estimators share: fitting, outputs, storage and scikit-learn's protocols."""

import copy
import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, Self

import torch
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from torch import nn

from netwrap._data.schema import Schema
from netwrap._data.source import Source
from netwrap._estimators import building, fitting, state
from netwrap._estimators.checks import read_inputs
from netwrap._estimators.fitting import FitCall
from netwrap._estimators.probing import probe
from netwrap._estimators.steps import Steps
from netwrap._estimators.watching import CallbackSupport
from netwrap._history.history import History
from netwrap._model import inference
from netwrap._model.components import Component
from netwrap._model.copying import copy_instance
from netwrap._model.model import Model
from netwrap._model.validation import Scorers, Validation, build_scorers
from netwrap._modules.mlp import MLP
from netwrap._storage import file
from netwrap._tasks.general import Task
from netwrap._training.trainer import Trainer
from netwrap._utils.params import Parameters, named_parameters, with_prefix
from netwrap._utils.workers import ALONE

_ROUTED = {"X_val": True, "y_val": True, "sample_weight_val": True, "groups": True}


class BaseNet(Parameters, Steps, CallbackSupport, BaseEstimator):
    """The methods that every netwrap estimator has."""

    components: ClassVar[dict[str, Component]] = {"module": Component(), "criterion": Component()}

    module: Any
    criterion: Any
    batch_size: int | None
    predict_batch_size: Any
    scoring: Any
    warm_start: bool
    verbose: int
    history_: History

    __metadata_request__fit = _ROUTED
    __metadata_request__partial_fit = _ROUTED

    _fixed_parameters: ClassVar[tuple[str, ...]] = ()  # that a continued fit cannot change
    _min_steps: ClassVar[int] = 200  # for max_epochs="auto"
    _generates: ClassVar[bool] = False  # whether the inputs are the targets
    _cached: tuple[Any, list[tuple[Any, int]]] | None = None  # only on the copy that scorers get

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
        fitting.fit(self, data, continued=self.warm_start)
        return self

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
        fitting.fit(self, data, continued=True)
        return self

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
        fitting.initialize(self, X, y)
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
        return inference.stack(*self._outputs(X))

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
        return (output for output, _ in self._outputs(X)[0])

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
        source = fitting.validation_source(self, self._fitted(), X, y, sample_weight)
        return self._evaluate(source, build_scorers(self.scoring))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted state to one file, which is replaced only once the new one is whole.

        In a distributed fit, only the main worker writes.

        Parameters
        ----------
        path : str or path-like
        """
        model = self._fitted()
        if model.is_main:
            file.write(state.collect(self, model), path)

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
        state.load(self, path)
        return self

    @property
    def n_iter_(self) -> int:
        """The number of epochs trained."""
        return len(self._fitted().history)

    # What the estimators do differently.

    def _settle(self, params: dict[str, Any]) -> dict[str, Any]:
        """Refuse combinations of parameters, and fill in those that depend on others."""
        return params

    def _new_task(self, classes: Any) -> Task:
        return Task()

    def _recipe(self, name: str, task: Task) -> tuple[Any, dict[str, Any]]:
        """Return a component's class or instance, and its settings."""
        params = self.get_params()
        default = {"module": MLP, "criterion": task.default_criterion()}.get(name)
        spec = params.get(name)
        return default if spec is None else spec, with_prefix(params, name)

    def _sizes(self, name: str, spec: Any, schema: Schema, task: Task) -> dict[str, int | None]:
        flattens = getattr(spec, "func", spec) is MLP
        return {"in_features": schema.in_features(flattens), "out_features": task.out_features}

    def _has_default_loss(self) -> bool:
        params = self.get_params()
        is_default = self.criterion in (None, self._fitted().task.default_criterion())
        configured = not is_default or with_prefix(params, "criterion")
        return not configured and not self._overrides("get_loss", "compute_loss", "train_step")

    # Plumbing.

    def _own_parameters(self) -> tuple[str, ...]:
        own = next(base for base in type(self).__mro__ if base.__module__.startswith("netwrap."))
        return named_parameters(own)

    def _attach(self, model: Model) -> None:
        self._model, self.history_, self.callbacks_ = model, model.history, model.callbacks
        parts = model.components | model.optimizers
        for name in (*building.declared_components(self), *building.optimizer_names(self)):
            setattr(self, f"{name}_", parts.get(name))

    def _forget(self) -> None:
        for name in ("_model", *state.FEATURES):
            self.__dict__.pop(name, None)

    def _resume(self, path: str | os.PathLike[str]) -> None:
        state.restore(self._fitted(), file.read(path), path)

    def _twin(self) -> Self:
        """Return a shallow copy, which shares the fitted state."""
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def _outputs(self, X: Any) -> tuple[Iterable[tuple[Any, int]], int | None]:
        """Return the module's outputs for `X` with their row counts, and the total if known."""
        model = self._fitted()
        if self._cached is not None and X is self._cached[0]:
            return self._cached[1], sum(n_rows for _, n_rows in self._cached[1])
        data = X if isinstance(X, Source) else read_inputs(self, model.reader, X, model)
        inputs = data.inputs if isinstance(data, Source) else data
        if not model.task.knows_output:  # built by `initialize` without rows
            probe(self, model, Source(inputs))
        size = model.schema.chunk_rows(inputs, self.predict_batch_size, self.batch_size)
        return inference.outputs(self.module_, data, size, model.runtime), inference.count_rows(
            data
        )

    def _predict(self, X: Any, convert: Callable[[Any], Any]) -> Any:
        """Convert each chunk's output to arrays, and join them."""
        outputs, total = self._outputs(X)
        return inference.stack(((convert(output), n_rows) for output, n_rows in outputs), total)

    def _evaluate(self, source: Source, scorers: Scorers) -> dict[str, float]:
        twin, model = self._twin(), self._fitted()
        twin._trainer = Trainer(twin, model)
        twin._trainer.validation = Validation(model, source, scorers, ALONE)
        with ALONE.active():
            return twin._trainer.validation.run(twin)

    def _score(self, X: Any, y: Any, sample_weight: Any, metric: Callable[..., Any]) -> float:
        """Score the predictions against `y`, or against a dataset's own targets."""

        def scorer(net: Any, X: Any, y: Any, **weights: Any) -> float:
            return float(metric(y, net.predict(X), **weights))

        if y is not None:
            return scorer(self, X, self._fitted().task.read(y), sample_weight=sample_weight)
        source = fitting.validation_source(self, self._fitted(), X, None, sample_weight)
        return self._evaluate(source, {"score": scorer})["score"]

    def __sklearn_clone__(self) -> Self:
        # torch cannot deep-copy lazy buffers, so scikit-learn must not meet module instances.
        modules = {k: v for k, v in self.get_params().items() if isinstance(v, nn.Module)}
        bare = self._twin().set_params(**dict.fromkeys(modules))
        twin: Self = super(BaseNet, bare).__sklearn_clone__()
        return twin.set_params(**{name: copy_instance(part) for name, part in modules.items()})

    def __sklearn_is_fitted__(self) -> bool:
        return self._model is not None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.three_d_array = True
        tags.input_tags.allow_nan = bool(getattr(self, "allow_nan", False))
        return tags

    def __getstate__(self) -> dict[str, Any]:
        attributes = {k: v for k, v in super().__getstate__().items() if k != "_trainer"}
        if self._model is not None and self._model.runtime.device.type != "cpu":
            attributes = copy.deepcopy(attributes)  # so that it opens where there is no GPU
            model = attributes["_model"]
            model.move(dataclasses.replace(model.runtime, device=torch.device("cpu")))
        return attributes
