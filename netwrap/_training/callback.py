"""The base class of callbacks, and the table of hooks that a fit calls."""

import functools
import reprlib
from collections.abc import Collection, Sequence
from typing import Any, ClassVar, Self

from netwrap._data.batch import Batch
from netwrap._model.copying import copy_callback
from netwrap._training.context import Context
from netwrap._utils.exports import is_own
from netwrap._utils.params import Parameters, named_parameters

_STAGES = ("prepare", "measure", "default", "control", "report")


class Callback(Parameters):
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
        return () if is_own(type(self)) else None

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

    def on_forward_end(self, ctx: Context, batch: Batch, y_pred: Any) -> Batch | None:
        """Run between a training forward pass and its loss; may return a batch to use instead."""
        return None

    def on_loss_computed(self, ctx: Context) -> None:
        """Run between a training loss and its backward pass."""

    def on_grad_computed(self, ctx: Context, optimizer_name: str) -> None:
        """Run when the gradients of a step are complete, before they are clipped."""

    def on_step_end(self, ctx: Context, optimizer_name: str) -> None:
        """Run after an optimizer's step."""

    def on_batch_end(self, ctx: Context, batch: Batch, output: dict[str, Any]) -> None:
        """Run after a training step, with what ``train_step`` returned."""

    def on_steps_pause(self, ctx: Context) -> None:
        """Run after an epoch's last step, and before each validation within an epoch."""

    def on_valid_batch_end(self, ctx: Context, batch: Batch, output: dict[str, Any]) -> None:
        """Run after a validation step, with what ``valid_step`` returned."""

    def state_dict(self) -> dict[str, Any]:
        """Return what ``save`` must keep: tensors, arrays, numbers, text, lists and dicts.

        Without an override, the attributes that changed during the fit are kept.
        """
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what ``state_dict`` returned. Runs before ``on_train_begin``."""

    def __sklearn_clone__(self) -> Self:
        return copy_callback(self)

    def __repr__(self) -> str:
        names = [name for name in named_parameters(type(self)) if hasattr(self, name)]
        params = {**{name: getattr(self, name) for name in names}, **self._extra_params}
        shown = (f"{name}={reprlib.repr(value)}" for name, value in params.items())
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
            having = (each for each in self.callbacks if overrides(each, hook))
            return [functools.partial(getattr(each, hook), ctx) for each in having]

        self.fit_setup = bound("on_fit_setup")
        self.epoch_begin, self.epoch_end = bound("on_epoch_begin"), bound("on_epoch_end")
        self.batch_begin, self.batch_end = bound("on_batch_begin"), bound("on_batch_end")
        self.forward_end, self.loss_computed = bound("on_forward_end"), bound("on_loss_computed")
        self.grad_computed, self.step_end = bound("on_grad_computed"), bound("on_step_end")
        self.steps_pause = bound("on_steps_pause")
        self.valid_batch_end, self.valid_end = bound("on_valid_batch_end"), bound("on_valid_end")
