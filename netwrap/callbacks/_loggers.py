"""Sending the history to experiment trackers."""

import os
import time
import uuid
from pathlib import Path
from typing import Any

import numpy as np

from netwrap._history.rendering import numbers
from netwrap._training.callback import Callback
from netwrap._training.context import Context
from netwrap._utils.errors import import_extra


class _Logger(Callback):
    """Gives each fit a run, which a continued or resumed fit goes on with."""

    run_stage = "report"
    _client: Any = None  # open only while the main worker trains
    _run_id: str | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"run_id": self._run_id}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._run_id = state["run_id"]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_client"}


class TensorBoard(_Logger):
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

    _loaded = False

    def __init__(self, dirname: str | os.PathLike[str] = "runs") -> None:
        self.dirname = dirname

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._loaded = True

    def on_train_begin(self, ctx: Context) -> None:
        writer = import_extra("torch.utils.tensorboard", "tensorboard").SummaryWriter
        if not isinstance(self.dirname, str | os.PathLike):
            raise TypeError(f"TensorBoard's dirname must be a path, got {self.dirname!r}.")
        if not ctx.is_main:
            return
        if self._run_id is None or not ctx.epoch:
            self._run_id = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}"
        # The id may come from a file, and must not lead out of `dirname`.
        root, name = os.path.expanduser(self.dirname), Path(self._run_id).name.lstrip(".")
        self.run_dir_ = f"{root.removesuffix('/')}/{name}" if "://" in root else Path(root, name)
        # Epochs that were logged after the stored one are about to be trained again.
        purge_step, self._loaded = ctx.epoch + 1 if self._loaded else None, False
        self._client = writer(str(self.run_dir_), purge_step=purge_step)

    def on_epoch_end(self, ctx: Context) -> None:
        if self._client is None:
            return
        for name, value in numbers(ctx.history[-1]).items():
            if name != "epoch":
                self._client.add_scalar(name, value, ctx.epoch)
        self._client.flush()

    def on_train_end(self, ctx: Context) -> None:
        if self._client is not None:
            vars(self).pop("_client").close()


class WandB(_Logger):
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

    def __init__(self, project: str | None = None, **kwargs: Any) -> None:
        self._store(locals())

    def on_train_begin(self, ctx: Context) -> None:
        wandb = import_extra("wandb", "wandb")
        if not ctx.is_main:
            return
        given = {name: value for name, value in self.get_params().items() if value is not None}
        if "dir" in given:
            given["dir"] = os.path.expanduser(given["dir"])
        self._borrowed = wandb.run is not None and not given
        if self._borrowed:
            self._client = wandb.run
            return
        config = {name: _described(value) for name, value in ctx.params.items()}
        config.update(given.pop("config", {}))
        resumed = {"id": self._run_id, "resume": "allow"} if self._run_id and ctx.epoch else {}
        self._client = wandb.init(**{"reinit": "create_new", **resumed, **given}, config=config)
        self._run_id = self._client.id
        self._client.define_metric("*", step_metric="epoch")

    def on_epoch_end(self, ctx: Context) -> None:
        if self._client is not None:
            self._client.log(numbers(ctx.history[-1]))

    def on_train_end(self, ctx: Context) -> None:
        run = vars(self).pop("_client", None)
        if run is not None and not self._borrowed:
            run.finish(exit_code=int(ctx.interrupted))


def _described(value: Any) -> Any:
    """Keep plain settings. Other objects go by their names, since they may hold data."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, list | tuple):
        return [_described(item) for item in value]
    return getattr(value, "__name__", type(value).__name__)
