"""Sending the history to experiment trackers."""

import contextlib
import os
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from netwrap._history.rendering import numbers
from netwrap._training.callback import Callback
from netwrap._training.context import Context
from netwrap._utils.errors import import_extra, warn
from netwrap.callbacks._event_file import EventFile


class Logger(Callback):
    """Gives each fit a run, which a continued or resumed fit goes on with.

    A tracker that fails gets one warning and no further rows; the fit goes on.
    """

    run_stage = "report"
    _library: ClassVar[tuple[str, str]]  # the module and its extra
    _client: Any = None  # open only while the main worker trains
    _run_id: str | None = None
    _has_failed = False

    def on_train_begin(self, ctx: Context) -> None:
        library, self._has_failed = import_extra(*self._library), False
        if ctx.is_main:
            with self._may_fail():
                self._open(ctx, library)

    def on_epoch_end(self, ctx: Context) -> None:
        if self._client is not None and not self._has_failed:
            with self._may_fail():
                self._log(numbers(ctx.history[-1]), ctx.epoch)

    def on_train_end(self, ctx: Context) -> None:
        if self._client is not None:
            with self._may_fail():
                self._close(ctx)
            del self._client

    def _open(self, ctx: Context, library: Any) -> None:
        """Start or reopen the run, and set `_client`."""

    def _log(self, values: dict[str, float], epoch: int) -> None:
        """Send an epoch's row."""

    def _close(self, ctx: Context) -> None:
        """End the run."""

    @contextlib.contextmanager
    def _may_fail(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each client fails with errors of its own choice
            if not self._has_failed:
                self._has_failed = True
                warn(f"{type(self).__name__} failed ({error!r}). The fit goes on without it.")

    def state_dict(self) -> dict[str, Any]:
        return {"run_id": self._run_id}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._run_id = state["run_id"]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_client"}


class TensorBoard(Logger):
    """Writes each number in the history to a TensorBoard event file, against the epoch.

    Needs the ``tensorboard`` extra. Each fit gets its own subfolder, so the folds of a search
    stay apart. A continued or resumed fit goes on in the same one.

    Parameters
    ----------
    dirname : str or path-like, default="runs"
        The folder to give ``tensorboard --logdir``. An address such as ``s3://bucket/logs`` is
        passed on to TensorBoard.

    Attributes
    ----------
    run_dir_ : pathlib.Path or str
        This fit's subfolder; text for an address.

    Examples
    --------
    >>> import tempfile
    >>> from sklearn.datasets import load_iris
    >>> from netwrap import NeuralNetClassifier
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     net = NeuralNetClassifier(callbacks=[TensorBoard(folder)])
    ...     run_dir = net.fit(*load_iris(return_X_y=True)).callbacks_["TensorBoard"].run_dir_
    ...     len(list(run_dir.glob("events.*")))
    1
    """

    _library = "torch.utils.tensorboard", "tensorboard"
    _loaded = False

    def __init__(self, dirname: str | os.PathLike[str] = "runs") -> None:
        self.dirname = dirname

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._loaded = True

    def on_train_begin(self, ctx: Context) -> None:
        if not isinstance(self.dirname, str | os.PathLike):
            raise TypeError(f"TensorBoard's dirname must be a path, got {self.dirname!r}.")
        super().on_train_begin(ctx)

    def _open(self, ctx: Context, library: Any) -> None:
        if self._run_id is None or not ctx.epoch:
            self._run_id = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}"
        # The id may come from a file, and must not lead out of `dirname`.
        root, name = os.path.expanduser(self.dirname), Path(self._run_id).name.lstrip(".")
        self.run_dir_ = f"{root.removesuffix('/')}/{name}" if "://" in root else Path(root, name)
        self._client = EventFile(str(self.run_dir_))
        if self._loaded:  # the epochs after the stored one are about to be trained again
            self._client.discard_from(ctx.epoch + 1)
        self._loaded = False

    def _log(self, values: dict[str, float], epoch: int) -> None:
        scalars = {name: value for name, value in values.items() if name != "epoch"}
        self._client.add_scalars(scalars, epoch)

    def _close(self, ctx: Context) -> None:
        self._client.close()


class WandB(Logger):
    """Logs each number in the history to Weights & Biases, against the epoch.

    Needs the ``wandb`` extra. Each fit starts and finishes its own run, with the estimator's
    parameters as its config. A continued or resumed fit goes on with the same run. Given no
    arguments while a run of yours is active, as in a sweep, it logs there and leaves it open.

    Parameters
    ----------
    project : str, optional
    **kwargs
        Passed to ``wandb.init``, such as ``name``, ``group``, ``dir`` or ``mode="offline"``.

    Examples
    --------
    >>> from netwrap import NeuralNetClassifier
    >>> net = NeuralNetClassifier(callbacks=[WandB("digits", mode="offline")])
    """

    _library = "wandb", "wandb"

    def __init__(self, project: str | None = None, **kwargs: Any) -> None:
        self._store(locals())

    def _open(self, ctx: Context, wandb: Any) -> None:
        given = {name: value for name, value in self.get_params().items() if value is not None}
        if "dir" in given:
            given["dir"] = os.path.expanduser(given["dir"])
        self._borrowed = wandb.run is not None and not given
        if self._borrowed:
            self._client = wandb.run
            return
        config = {name: described(value) for name, value in ctx.params.items()}
        config.update(given.pop("config", {}))
        resumed = {"id": self._run_id, "resume": "allow"} if self._run_id and ctx.epoch else {}
        self._client = wandb.init(**{"reinit": "create_new", **resumed, **given}, config=config)
        self._run_id = self._client.id
        self._client.define_metric("*", step_metric="epoch")

    def _log(self, values: dict[str, float], epoch: int) -> None:
        self._client.log(values)

    def _close(self, ctx: Context) -> None:
        if not self._borrowed:
            self._client.finish(exit_code=int(ctx.interrupted))


def described(value: Any) -> Any:
    """Keep plain settings. Other objects go by their names, since they may hold data."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, list | tuple):
        return [described(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): described(item) for key, item in value.items()}
    return getattr(value, "__name__", type(value).__name__)
