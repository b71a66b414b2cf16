"""The callbacks that an estimator adds by itself."""

import copy
import functools
from typing import Any, Self

import sklearn

from netwrap._training.callback import REPORT, Callback
from netwrap._training.context import Context
from netwrap.callbacks._display import EpochTable, EpochTableWithBar


class CallbackSupport:
    """scikit-learn's `CallbackSupportMixin`, imported when used: it is new, and slow to import."""

    def set_callbacks(self, *callbacks: Any) -> Self:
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
        for callback in callbacks:
            if isinstance(callback, Callback):
                raise TypeError(
                    f"set_callbacks takes scikit-learn's callbacks. Pass {type(callback).__name__} "
                    "in the callbacks parameter instead."
                )
        _protocol().CallbackSupportMixin.set_callbacks(self, *callbacks)
        return self


def is_watched(estimator: Any) -> bool:
    """Tell whether `set_callbacks` has given `estimator` scikit-learn callbacks."""
    return bool(getattr(estimator, "_skl_callbacks", None))


def own_callbacks(net: Any) -> list[Callback]:
    """Return the callbacks that `verbose` and `set_callbacks` ask for."""
    callbacks: list[Callback] = []
    if net.verbose:
        callbacks.append(EpochTable() if net.verbose == 1 else EpochTableWithBar())
    if is_watched(net):
        callbacks.append(_FitTasks())
    return callbacks


class _FitTasks(Callback):
    """Tells scikit-learn's callbacks of a fit, as a task with one subtask per epoch."""

    _stage = REPORT

    def on_train_begin(self, ctx: Context) -> None:
        if not ctx.is_main:
            return
        net, trainer = ctx._trainer.net, ctx._trainer
        try:
            self._fit = _protocol().CallbackSupportMixin._init_callback_context(
                net,
                task_name="partial_fit" if trainer.arguments["partial"] else "fit",
                max_subtasks=max(trainer.last_epoch - ctx.epoch, 0),
            )
            self._fit.call_on_fit_task_begin(**_task_arguments(ctx))
        except BaseException:
            _tear_down(net)
            raise

    def on_epoch_begin(self, ctx: Context) -> None:
        if ctx.is_main:
            self._epoch = self._fit.subcontext(task_name="epoch")
            self._epoch.call_on_fit_task_begin(**_task_arguments(ctx))

    def on_epoch_end(self, ctx: Context) -> None:
        if ctx.is_main and self._epoch.call_on_fit_task_end(**_task_arguments(ctx)):
            ctx.stop()

    def on_train_end(self, ctx: Context) -> None:
        try:
            if ctx.is_main and not ctx._trainer.interrupted:
                self._fit.call_on_fit_task_end(**_task_arguments(ctx))
        finally:
            _tear_down(ctx._trainer.net)


def _protocol() -> Any:
    try:
        import sklearn.callback as protocol
    except ImportError as error:
        raise ImportError(
            f"set_callbacks needs scikit-learn 1.9 or newer; this is {sklearn.__version__}."
        ) from error
    return protocol


def _tear_down(net: Any) -> None:
    """Run the callbacks' `teardown`, which scikit-learn offers only as a method's decorator."""
    _protocol().with_callbacks(lambda net: None)(net)


def _task_arguments(ctx: Context) -> dict[str, Any]:
    given = ctx._trainer.arguments
    weight = given["sample_weight"]
    return {
        "estimator": ctx._trainer.net,
        # scikit-learn calls what is callable, and only if a callback asks for it.
        "X": lambda: given["X"],
        "y": lambda: given["y"],
        "metadata": None if weight is None else {"sample_weight": weight},
        "reconstruction_attributes": functools.partial(_snapshot, ctx),
    }


def _snapshot(ctx: Context) -> dict[str, Any]:
    """Copy the fitted attributes, so that they predict in eval mode and stay as they are now."""
    model, net = ctx._model, ctx._trainer.net
    fitted = {k: v for k, v in vars(net).items() if k == "_model" or k.endswith("_")}
    shared = [model.params, model.reader, *model.callbacks.values()]
    fitted = copy.deepcopy(fitted, {id(each): each for each in shared})
    fitted["_model"].eval()
    return fitted
