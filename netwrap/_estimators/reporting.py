"""The callbacks that an estimator adds by itself: for `verbose`, and for scikit-learn's own."""

import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import Protocol

import sklearn

from netwrap._model.model import Model
from netwrap._training.callback import Callback
from netwrap._training.context import Context
from netwrap.callbacks._display import EpochTable, EpochTableWithBar


class _Net(Protocol):
    verbose: int

    def _fitted(self) -> Model: ...


def set_sklearn_callbacks(net: _Net, callbacks: Sequence[object]) -> None:
    """Do what `CallbackSupportMixin.set_callbacks` does, without deriving from that class."""
    for callback in callbacks:
        if isinstance(callback, Callback):
            raise TypeError(
                f"set_callbacks takes scikit-learn's callbacks. Pass {type(callback).__name__} "
                "in the callbacks parameter instead."
            )
    _sklearn_callback().CallbackSupportMixin.set_callbacks(net, *callbacks)


def has_sklearn_callbacks(estimator: object) -> bool:
    """Tell whether `set_callbacks` has given `estimator` scikit-learn callbacks."""
    return bool(getattr(estimator, "_skl_callbacks", None))


def reporting_callbacks(net: _Net) -> list[Callback]:
    """Return the callbacks that `verbose` and `set_callbacks` ask for."""
    callbacks: list[Callback] = []
    if net.verbose == 1:
        callbacks.append(EpochTable())
    elif net.verbose > 1:
        callbacks.append(EpochTableWithBar())
    if has_sklearn_callbacks(net):
        callbacks.append(_FitTasks(net))
    return callbacks


class _FitTasks(Callback):
    """Tells scikit-learn's callbacks of a fit, as a task with one subtask per epoch."""

    run_stage = "report"

    def __init__(self, net: _Net) -> None:
        self.net = net

    def on_train_begin(self, ctx: Context) -> None:
        if not ctx.is_main:
            return
        try:
            self._fit = _sklearn_callback().CallbackSupportMixin._init_callback_context(
                self.net,
                task_name="partial_fit" if ctx.is_partial else "fit",
                max_subtasks=max(ctx.last_epoch - ctx.epoch, 0),
            )
            self._fit.call_on_fit_task_begin(**self._arguments(ctx))
        except BaseException:
            self._tear_down()
            raise

    def on_epoch_begin(self, ctx: Context) -> None:
        if ctx.is_main:
            self._epoch = self._fit.subcontext(task_name="epoch")
            self._epoch.call_on_fit_task_begin(**self._arguments(ctx))

    def on_epoch_end(self, ctx: Context) -> None:
        if ctx.is_main and self._epoch.call_on_fit_task_end(**self._arguments(ctx)):
            ctx.stop()

    def on_train_end(self, ctx: Context) -> None:
        try:
            if ctx.is_main and not ctx.interrupted:
                self._fit.call_on_fit_task_end(**self._arguments(ctx))
        finally:
            self._tear_down()

    def _tear_down(self) -> None:
        """Run the callbacks' `teardown`, which scikit-learn offers only as a decorator."""
        _sklearn_callback().with_callbacks(lambda net: None)(self.net)

    def _arguments(self, ctx: Context) -> dict[str, object]:
        given = ctx.arguments
        weight = given["sample_weight"]
        return {
            "estimator": self.net,
            # scikit-learn calls what is callable, and only if a callback asks for it.
            "X": lambda: given["X"],
            "y": lambda: given["y"],
            "metadata": None if weight is None else {"sample_weight": weight},
            "reconstruction_attributes": lambda: {"_model": self.net._fitted().snapshot()},
        }


def _sklearn_callback() -> ModuleType:
    """Import `sklearn.callback` when it is used: it is new, and slow to import."""
    try:
        return importlib.import_module("sklearn.callback")
    except ImportError as error:
        raise ImportError(
            f"set_callbacks needs scikit-learn 1.9 or newer; this is {sklearn.__version__}."
        ) from error
