"""Between scikit-learn and the engine: parameters in, a model out, and copies of both."""

import contextlib
import contextvars
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self, SupportsIndex, cast

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from torch import nn

from netwrap._checks.catalog import before_evaluating, before_predicting
from netwrap._data.columns import on_host
from netwrap._data.features import FEATURES
from netwrap._data.source import Source
from netwrap._estimators.checks import check_later, check_params
from netwrap._estimators.views import View
from netwrap._estimators.watching import CallbackSupport, own_callbacks
from netwrap._model.components import Component, Recipe
from netwrap._model.config import Config
from netwrap._model.copying import (
    copy_callback,
    copy_instance,
    hooked_tensors,
    outside_objects,
    reachable,
    register_hooks,
)
from netwrap._model.inference import Outputs
from netwrap._model.model import Model
from netwrap._model.position_scores import validation_for
from netwrap._model.runtime import resolve_device
from netwrap._model.validation import Scorers
from netwrap._storage import form, plain
from netwrap._storage.absent import refuse_absent
from netwrap._storage.file import PathLike
from netwrap._storage.migrations import from_pickle_of_1
from netwrap._tasks.general import Task
from netwrap._training import preparation
from netwrap._training.calibration import calibrate
from netwrap._training.callback_list import given_callbacks, pass_on_new_parameters
from netwrap._training.diagnosis import check_result
from netwrap._training.gpu_errors import explaining_gpu_errors
from netwrap._training.state import FitCall, Host
from netwrap._training.trainer import Trainer
from netwrap._utils.filters import no_filters_left_behind
from netwrap._utils.params import LATER, Parameters, with_prefix
from netwrap._utils.workers import ALONE

_IS_PICKLING = contextvars.ContextVar("is_pickling", default=False)


class Bridge(Parameters, CallbackSupport, BaseEstimator):
    """An estimator without its public methods."""

    components: ClassVar[dict[str, Component]] = {"module": Component(), "criterion": Component()}

    module: Any
    batch_size: int | None
    predict_batch_size: int | str | None
    device: str | torch.device
    verbose: int
    skip_checks: Sequence[str] | str | None

    _traits: ClassVar[dict[str, Any]] = {}  # the fields of `Config` that are not its defaults

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        declared = _declared(cls)
        parts = [*declared, *_optimizers(declared), "history", "callbacks"]
        for attribute in (*(f"{name}_" for name in parts), *FEATURES):
            if getattr(cls, attribute, None) is None:
                setattr(cls, attribute, View(attribute))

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
        kind["later"] = {name: self._later_value(params, name) for name in LATER}
        return Config.of(params, recipes=recipes, given_callbacks=given_callbacks(params), **kind)

    def _configure(self) -> Config:
        """Check the parameters, and read them."""
        params, declared = self.get_params(), _declared(type(self))
        refuse_absent(params)
        check_params(type(self), params, [*declared, *_optimizers(declared)])
        check_later({name: self._later_value(params, name) for name in LATER})
        return self._config(params)

    def _check_model(self, model: Model) -> None:
        """Refuse components that do not go together."""

    # Plumbing.

    @no_filters_left_behind()
    def _fit(self, data: FitCall, *, continued: bool) -> Self:
        with self._prepared(data, continued=continued) as trainer:
            trainer.run()
            check_result(trainer.fit)
            calibrate(trainer.fit)
        return self

    @contextlib.contextmanager
    def _prepared(self, data: FitCall, *, continued: bool) -> Iterator[Trainer]:
        """Set up a fit. Its model is kept unless it fails before the first step."""
        config, earlier, is_done = self._configure(), self._model if continued else None, False
        given = {} if data.classes is None else {"classes": data.classes}
        task = earlier.task if earlier else self._new_task({**config.params, **given})
        opening = preparation.opened(config, task, data, self._host(), earlier)
        with opening as (trainer, first), explaining_gpu_errors(trainer.model):
            try:
                with self._serving(trainer):
                    self._check_model(trainer.model)
                    preparation.prepare(trainer, first, own_callbacks(self, self.verbose))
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

    def save(self, path: PathLike) -> None:
        raise NotImplementedError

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
        if self.skip_checks is not config.params.get("skip_checks"):
            params = {**config.params, "skip_checks": self.skip_checks}
            model.config = replace(model.config, params=params)
        if self.device != config.device:
            with model.lock.exclusive():
                model.move(resolve_device(self.device, model.runtime.dtype))
                model.config = replace(model.config, device=self.device)
        return model

    def _outputs(self, X: Any, dropout: bool = False) -> Outputs:
        model = self._ready()
        if model.known is not None and X is model.known[0] and not dropout:
            return model.known[1]
        data = X if isinstance(X, Source) else model.read(X)
        before_predicting(model, data.inputs if isinstance(data, Source) else data)
        return model.outputs(data, dropout)

    def _predictions(self, X: Any) -> Any:
        return self._outputs(X).join(self._fitted().task.predictions)

    def _evaluate(self, X: Any, y: Any, sample_weight: Any, scorers: Scorers) -> dict[str, float]:
        model = self._ready()
        source = model.source(X, y, sample_weight)
        before_evaluating(model, source)
        validation = validation_for(model.task, source, scorers)
        with ALONE.active():
            return model.evaluate(validation, self._on(model).valid_epoch, self._on)

    def _score(self, X: Any, y: Any, sample_weight: Any, metric: Callable[..., Any]) -> float:
        """Score the predictions against `y`, or against a dataset's own targets."""

        def scorer(estimator: Any, X: Any, y: Any, **weights: Any) -> float:
            return float(metric(y, estimator.predict(X), **weights))

        if y is None:
            return self._evaluate(X, None, sample_weight, {"score": scorer})["score"]
        task = self._fitted().task
        weight = on_host(sample_weight)
        if (is_counted := task.counted_rows(y)) is not None:
            weight = is_counted * (1.0 if weight is None else np.asarray(weight))
        return scorer(self, X, on_host(task.read(y)), sample_weight=weight)

    def __sklearn_clone__(self) -> Self:
        # scikit-learn's plain `deepcopy` would refuse or spoil these.
        params = self.get_params()
        own = {k: copy_instance(v) for k, v in params.items() if isinstance(v, nn.Module)}
        own |= {k: copy_callback(v) for k, v in params.items() if k.startswith("callbacks__")}
        bare = self._on(None).set_params(**dict.fromkeys(own))
        twin: Self = super(Bridge, bare).__sklearn_clone__()
        return twin.set_params(**own)

    def __sklearn_is_fitted__(self) -> bool:
        return self._current() is not None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        is_table = Recipe(
            self.module, with_prefix(self.get_params(), "module"), None
        ).asks_for_table
        tags.input_tags.sparse = tags.input_tags.three_d_array = not is_table
        tags.input_tags.allow_nan = is_table or bool(getattr(self, "allow_nan", False))
        return tags

    def __copy__(self) -> Self:
        model = self._current()
        return self._on(model and model.view())

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # A plain `deepcopy` would leave a closure, as a hook often is, tied to the original.
        twin = memo[id(self)] = object.__new__(type(self))
        state = self.__reduce_ex__(pickle.HIGHEST_PROTOCOL)[2]
        twin.__setstate__(copy_instance(cast(dict[str, Any], state), memo=memo))
        return twin

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        token = _IS_PICKLING.set(True)
        try:
            return super().__reduce_ex__(protocol)
        finally:
            _IS_PICKLING.reset(token)

    def __getstate__(self) -> dict[str, Any]:
        # skops asks for the state directly, unlike pickle and copy, and cannot store a tensor.
        state = self._pickled_state()
        return state if _IS_PICKLING.get() else {"_plain": plain.for_skops(state)}

    def _pickled_state(self) -> dict[str, Any]:
        state = {k: v for k, v in vars(self).items() if k not in ("_model", "_trainer")}
        if model := self._current():
            pass_on_new_parameters(model)  # the unpickled net could not tell which are new
            state["_stored"] = form.for_pickle(model)
        parts = reachable(state, lambda part: not isinstance(part, Bridge))
        tensors = [part for part in parts if isinstance(part, torch.Tensor)]
        if hooked := hooked_tensors(tensors):  # torch's pickle of a tensor leaves them out
            state["_tensor_hooks"] = hooked
        if all(tensor.is_leaf and tensor.device.type in ("cpu", "meta") for tensor in tensors):
            return state
        nets = [part for part in parts if isinstance(part, Bridge)]  # each moves by itself
        return copy_instance(state, nets + outside_objects(state), to_cpu=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_plain" in state:
            more = {name: value for name, value in state.items() if name != "_plain"}
            state = plain.from_skops(*state["_plain"]) | more
        self.__dict__.update(state)
        for tensor, hooks in self.__dict__.pop("_tensor_hooks", ()):
            register_hooks(tensor, hooks)
        if isinstance(state.get("_model"), Model):  # a subclass has stored its plain `__dict__`
            return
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
