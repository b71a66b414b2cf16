"""The base class of callbacks, the table of hooks that a fit calls, and the fit's own copies."""

import functools
import reprlib
from collections.abc import Collection, Sequence
from typing import Any, ClassVar, Self

from netwrap._data.batch import Batch
from netwrap._model.copying import copy_callback
from netwrap._model.means import Output
from netwrap._model.model import Model
from netwrap._training.context import Context
from netwrap._utils.errors import did_you_mean
from netwrap._utils.origins import is_from_netwrap
from netwrap._utils.params import (
    assign_params,
    collect_params,
    keywords,
    named_parameters,
    with_prefix,
)
from netwrap._utils.types import Nested, Params, State

_STAGES = ("prepare", "measure", "default", "control", "report")


class Callback:
    """The base class of callbacks: override the hooks you need.

    A hook that no callback overrides costs nothing. ``fit`` works on a copy of each callback,
    found afterwards in ``callbacks_``. Store the arguments of ``__init__`` under their own
    names, and ``callbacks__<name>__<argument>`` can set and search them.

    Every hook gets a `Context`.

    Attributes
    ----------
    run_stage : {"prepare", "measure", "default", "control", "report"}
        A class attribute. Callbacks run in this order of stages, then in the order given: so a
        value is measured before anything acts on it, and is reported once all have acted.

    Examples
    --------
    >>> class StopAtLoss(Callback):
    ...     def __init__(self, loss=0.1):
    ...         self.loss = loss
    ...
    ...     def on_epoch_end(self, ctx):
    ...         if ctx.history[-1, "train_loss"] < self.loss:
    ...             ctx.stop()
    """

    run_stage: ClassVar[str] = "default"
    _extra_params: Params = {}  # what `__init__` took as `**kwargs`

    @property
    def needs_validation(self) -> bool:
        """Whether ``valid_split="auto"`` holds out rows: true if ``on_valid_end`` is overridden."""
        return overrides(self, "on_valid_end")

    @property
    def depends_on_max_epochs(self) -> bool:
        """Whether the first epochs go otherwise when ``max_epochs`` changes, as in a schedule."""
        return False

    def history_entries(self, ctx: Context) -> Collection[str] | None:
        """Name what this callback adds to the history; ``None`` if only running it can tell.

        If all callbacks do, a misspelled ``monitor`` is refused before the first epoch.
        """
        return () if is_from_netwrap(type(self)) else None

    def on_fit_setup(self, ctx: Context) -> None:
        """Run before the validation split and ``on_train_begin``: the moment to resume."""

    def on_train_begin(self, ctx: Context) -> None:
        """Run at the start of each ``fit`` or ``partial_fit``, continued ones too."""

    def on_train_end(self, ctx: Context) -> None:
        """Run when training ends, also by an error or Ctrl-C."""

    def on_epoch_begin(self, ctx: Context) -> None:
        """Run once the epoch's row is in the history."""

    def on_epoch_end(self, ctx: Context) -> None:
        """Run once the epoch's row holds its losses and scores."""

    def on_valid_end(self, ctx: Context, scores: dict[str, float]) -> None:
        """Run after each validation. ``scores`` has ``valid_loss``; entries added are recorded."""

    def on_batch_begin(self, ctx: Context, batch: Batch) -> Batch | None:
        """Run before a training step; may return a batch to use instead."""
        return None

    def on_forward_end(self, ctx: Context, batch: Batch, y_pred: Nested) -> Batch | None:
        """Run between a training forward pass and its loss; may return a batch to use instead."""
        return None

    def on_loss_computed(self, ctx: Context) -> None:
        """Run between a training loss and its backward pass."""

    def on_grad_computed(self, ctx: Context, optimizer_name: str) -> None:
        """Run when the gradients of a step are complete, before they are clipped."""

    def on_step_end(self, ctx: Context, optimizer_name: str) -> None:
        """Run after an optimizer's step."""

    def on_batch_end(self, ctx: Context, batch: Batch, output: Output) -> None:
        """Run after a training step, with what ``train_step`` returned."""

    def on_steps_pause(self, ctx: Context) -> None:
        """Run after an epoch's last step, and before each validation within an epoch."""

    def on_valid_batch_end(self, ctx: Context, batch: Batch, output: Output) -> None:
        """Run after a validation step, with what ``valid_step`` returned."""

    def state_dict(self) -> State:
        """Return what ``save`` must keep: tensors, arrays, numbers, text, lists and dicts.

        Without an override, the attributes that changed during the fit are kept.
        """
        return {}

    def load_state_dict(self, state: State) -> None:
        """Take back what ``state_dict`` returned. Runs before ``on_train_begin``."""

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

    def __sklearn_clone__(self) -> Self:
        return copy_callback(self)

    def __repr__(self) -> str:
        shown = (f"{name}={reprlib.repr(value)}" for name, value in _parameters_of(self).items())
        return f"{type(self).__name__}({', '.join(shown)})"


def overrides(callback: Callback, hook: str) -> bool:
    """Tell whether `callback` has its own version of `hook`."""
    return getattr(getattr(callback, hook), "__func__", None) is not getattr(Callback, hook)


class Hooks:
    """For each hook, the methods that override it, bound to the context."""

    def __init__(self, callbacks: Sequence[Callback], ctx: Context) -> None:
        for each in callbacks:
            if each.run_stage not in _STAGES:
                raise ValueError(f"{type(each).__name__}.run_stage must be one of {_STAGES}.")
        self.callbacks = sorted(callbacks, key=lambda each: _STAGES.index(each.run_stage))

        def bound(hook: str) -> list[functools.partial[Any]]:
            having = [each for each in self.callbacks if overrides(each, hook)]
            return [functools.partial(getattr(each, hook), ctx) for each in having]

        self.fit_setup = bound("on_fit_setup")
        self.epoch_begin = bound("on_epoch_begin")
        self.batch_begin = bound("on_batch_begin")
        self.forward_end = bound("on_forward_end")
        self.loss_computed = bound("on_loss_computed")
        self.grad_computed = bound("on_grad_computed")
        self.step_end = bound("on_step_end")
        self.batch_end = bound("on_batch_end")
        self.steps_pause = bound("on_steps_pause")
        self.valid_batch_end = bound("on_valid_batch_end")
        self.valid_end = bound("on_valid_end")
        self.epoch_end = bound("on_epoch_end")


def build_callbacks(params: Params, model: Model | None = None) -> dict[str, Callback]:
    """Copy the callbacks, with their `callbacks__*`. Those that `model` runs keep their state."""
    specs = named_callbacks(params["callbacks"])
    settings = with_prefix(params, "callbacks")
    for key in settings:
        _check_setting(key, specs)
    built = {}
    for name, spec in specs.items():
        callback = None if model is None else _running_copy(model, name, spec)
        if callback is None:
            callback = copy_callback(spec)
        built[name] = callback.set_params(**copy_callback(with_prefix(settings, name)))
    return built


def _check_setting(key: str, specs: dict[str, Callback]) -> None:
    """Refuse a `callbacks__<key>` that names no parameter of a callback."""
    name, separator, parameter = key.partition("__")
    if name not in specs:
        raise ValueError(
            f"callbacks__{key} must be callbacks__<name>__<parameter>, with a name among "
            f"{list(specs)}.{did_you_mean(name, specs)}"
        )
    if not separator:
        raise ValueError(f"To replace or remove {name}, set the whole list `callbacks`.")
    kind = type(specs[name])
    names = named_parameters(kind)
    _, takes_more = keywords(kind)
    if parameter not in names and not takes_more:
        raise ValueError(
            f"Unknown parameter callbacks__{key}: {kind.__name__} takes "
            f"{list(names)}.{did_you_mean(parameter, names)}"
        )


def given_callbacks(params: Params) -> dict[str, tuple[Callback, dict[str, object]]]:
    """Pair each of the user's callback objects with the parameters that it has now."""
    specs = named_callbacks(params.get("callbacks"))
    return {name: (spec, _parameters_of(spec)) for name, spec in specs.items()}


def pass_on_new_parameters(model: Model) -> None:
    """Give the fit's copies what the user has set on the callback objects since that fit."""
    for name, (spec, _) in model.config.given_callbacks.items():
        _running_copy(model, name, spec)


def _running_copy(model: Model, name: str, spec: Callback) -> Callback | None:
    """Return the model's copy of `spec`, if it has one, with the parameters that `spec` has got.

    Only those that changed are set, as the copy may count in one, or have been set itself.
    """
    original, before = model.config.given_callbacks.get(name, (None, {}))
    running: Callback | None = model.callbacks.get(name)
    if original is not spec or running is None:
        return None
    for key, value in _parameters_of(spec).items():
        if key not in before or value is not before[key]:
            running.set_params(**{key: copy_callback([value])[0]})
            before[key] = value
    return running


def _parameters_of(spec: Callback) -> dict[str, object]:
    """Like `get_params`, for a callback that may not store every argument under its name."""
    names = [name for name in named_parameters(type(spec)) if hasattr(spec, name)]
    return {**{name: getattr(spec, name) for name in names}, **spec._extra_params}


def named_callbacks(callbacks: Any) -> dict[str, Callback]:
    """Read the parameter `callbacks`. A callback without a name gets that of its class."""
    if not callbacks:
        return {}
    if isinstance(callbacks, Callback | type):  # one alone; a class is refused below
        callbacks = [callbacks]
    named: dict[str, Callback] = {}
    for entry in callbacks:
        name, callback = entry if isinstance(entry, tuple) else (None, entry)
        if not isinstance(callback, Callback):
            raise TypeError(
                "callbacks must be instances of netwrap.callbacks.Callback, or (name, instance) "
                f"pairs; got {callback!r}."
            )
        if name is None:
            name = type(callback).__name__
            if name in named:
                count = sum(type(other) is type(callback) for other in named.values())
                name = f"{name}_{count + 1}"
        if name in named or "__" in name:
            raise ValueError(f"The callback name {name!r} is used twice, or contains '__'.")
        named[name] = callback
    return named
