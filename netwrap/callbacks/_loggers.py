"""Sending the history to experiment trackers: TensorBoard, Weights & Biases and MLflow."""

import contextlib
import hashlib
import os
import re
import sys
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, TypedDict

import numpy as np

from netwrap._history.rendering import numbers
from netwrap._training.callback import Callback
from netwrap._training.context import Context
from netwrap._utils.errors import import_extra, warn
from netwrap._utils.params import store_arguments
from netwrap._utils.types import State

_MLFLOW_LONGEST_VALUE = 500  # that all of MLflow's stores take
_MLFLOW_LONGEST_KEY = 250
_MLFLOW_DEFAULT_EXPERIMENT = "0"
_SUFFIX_LENGTH = 8  # hexadecimal digits that keep otherwise equal names apart


class Logger(Callback):
    """Gives each fit a run, which a continued or resumed fit goes on with.

    A tracker that fails gets one warning and no further rows; the fit goes on.
    """

    run_stage = "report"
    _library: ClassVar[tuple[str, str]]  # the module to import, and the extra that installs it
    _client: Any = None  # the tracker's object; open only while the main worker trains
    _run_id: str | None = None
    _has_failed = False

    def on_train_begin(self, ctx: Context) -> None:
        library = import_extra(*self._library)
        self._has_failed = False
        if ctx.is_main:
            with self._warning_on_failure():
                self._open(ctx, library)

    def on_epoch_end(self, ctx: Context) -> None:
        if self._client is not None and not self._has_failed:
            with self._warning_on_failure():
                self._log(numbers(ctx.history[-1]), ctx.epoch)

    def on_train_end(self, ctx: Context) -> None:
        if self._client is not None:
            with self._warning_on_failure():
                self._close(ctx)
            del self._client

    def state_dict(self) -> State:
        return {"run_id": self._run_id}

    def load_state_dict(self, state: State) -> None:
        self._run_id = state["run_id"]

    def __getstate__(self) -> State:
        return {name: value for name, value in vars(self).items() if name != "_client"}

    def _open(self, ctx: Context, library: ModuleType) -> None:
        """Start or reopen the run, and set `_client`."""

    def _log(self, values: dict[str, float], epoch: int) -> None:
        """Send an epoch's row."""

    def _close(self, ctx: Context) -> None:
        """End the run."""

    @contextlib.contextmanager
    def _warning_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each tracker has other kinds of errors
            if not self._has_failed:
                self._has_failed = True
                warn(f"{type(self).__name__} failed ({error!r}). The fit goes on without it.")


def _loggable(value: object) -> object:
    """Keep plain settings. Other objects go by their names, since they may hold data."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, list | tuple):
        return [_loggable(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): _loggable(item) for key, item in value.items()}
    return getattr(value, "__name__", type(value).__name__)


def _random_suffix() -> str:
    """Draw from the system, since all fits of a search seed the global generators alike."""
    return uuid.uuid4().hex[:_SUFFIX_LENGTH]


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
    _loaded = False  # whether the state is from a file, which may be older than the event files

    def __init__(self, dirname: str | os.PathLike[str] = "runs") -> None:
        self.dirname = dirname

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._loaded = True

    def on_train_begin(self, ctx: Context) -> None:
        if not isinstance(self.dirname, str | os.PathLike):
            raise TypeError(f"TensorBoard's dirname must be a path, got {self.dirname!r}.")
        super().on_train_begin(ctx)

    def _open(self, ctx: Context, library: ModuleType) -> None:
        if self._run_id is None or ctx.epoch == 0:
            self._run_id = f"{time.strftime('%Y%m%d-%H%M%S')}-{_random_suffix()}"
        root = os.path.expanduser(self.dirname)
        # The id may come from a file, and must not lead out of `dirname`.
        name = Path(self._run_id).name.lstrip(".")
        is_address = "://" in root
        self.run_dir_ = f"{root.removesuffix('/')}/{name}" if is_address else Path(root, name)
        self._client = _EventFile(str(self.run_dir_))
        if self._loaded:  # the epochs after the stored one are about to be trained again
            self._client.discard_from(ctx.epoch + 1)
        self._loaded = False

    def _log(self, values: dict[str, float], epoch: int) -> None:
        scalars = {name: value for name, value in values.items() if name != "epoch"}
        self._client.add_scalars(scalars, epoch)

    def _close(self, ctx: Context) -> None:
        self._client.close()


class _EventFile:
    """A new TensorBoard event file in `folder`, which may be an address.

    TensorBoard reads a folder's files in the order of their names, and a point replaces those of
    later steps that it has read before. So the names must sort in the order of writing. Those of
    torch's `SummaryWriter` do not: within one second, its tenth file sorts before its ninth.
    """

    def __init__(self, folder: str) -> None:
        from tensorboard.compat import tf
        from tensorboard.summary.writer.record_writer import RecordWriter

        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        name = f"events.out.tfevents.{seconds:010d}.{nanoseconds:09d}.{_random_suffix()}"
        tf.io.gfile.makedirs(folder)
        self._writer = RecordWriter(tf.io.gfile.GFile(f"{folder}/{name}", "wb"))
        self._write(file_version="brain.Event:2")

    def discard_from(self, step: int) -> None:
        """Hide the points of earlier files from `step` on."""
        self._write(step=step, session_log={"status": "START"})

    def add_scalars(self, scalars: Mapping[str, float], step: int) -> None:
        """Write one point for each curve."""
        values = [{"tag": name, "simple_value": float(value)} for name, value in scalars.items()]
        self._write(step=step, summary={"value": values})

    def close(self) -> None:
        self._writer.close()

    def _write(self, **fields: object) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._writer.flush()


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
    _borrowed: bool  # whether the run is the user's, which stays open

    def __init__(self, project: str | None = None, **kwargs: object) -> None:
        store_arguments(self, locals())

    def _open(self, ctx: Context, wandb: ModuleType) -> None:
        given = {name: value for name, value in self.get_params().items() if value is not None}
        if "dir" in given:
            given["dir"] = os.path.expanduser(given["dir"])
        self._borrowed = wandb.run is not None and not given
        if self._borrowed:
            self._client = wandb.run
            return
        config = {name: _loggable(value) for name, value in ctx.params.items()}
        config.update(given.pop("config", {}))
        options = {"reinit": "create_new"}
        if self._run_id and ctx.epoch > 0:
            options.update(id=self._run_id, resume="allow")
        options.update(given)
        self._client = wandb.init(**options, config=config)
        self._run_id = self._client.id
        self._client.define_metric("*", step_metric="epoch")

    def _log(self, values: dict[str, float], epoch: int) -> None:
        self._client.log(values)

    def _close(self, ctx: Context) -> None:
        if not self._borrowed:
            self._client.finish(exit_code=int(ctx.interrupted))


class _MLflowSettings(TypedDict):
    """What MLflow keeps for each process or thread, and a search's workers therefore lack."""

    at: list[int | str]  # the id of the process, and the name of the thread, that these are from
    uri: str | None  # of the tracking store
    parent: str | None  # the active run
    id: str | None  # of the experiment
    name: str | None  # of the experiment


class MLflow(Logger):
    """Logs the estimator's parameters, and each number in the history, to MLflow.

    Needs the ``mlflow`` extra. It logs where ``mlflow.set_tracking_uri`` points. Each fit gets a
    run of its own, nested under the active run if there is one, also in the workers of a search.
    A continued or resumed fit goes on with the same run.

    Parameters
    ----------
    experiment : str, optional
        The experiment's name; it is created if need be. By default the active run's, or the one
        from ``mlflow.set_experiment``.
    run_name : str, optional
        By default the estimator's class and a random suffix.
    tags : dict, optional

    Attributes
    ----------
    run_id_ : str or None
        This fit's run.

    Examples
    --------
    >>> from netwrap import NeuralNetClassifier
    >>> net = NeuralNetClassifier(callbacks=[MLflow("digits", tags={"data": "v2"})])
    """

    _library = "mlflow", "mlflow"
    _origin: _MLflowSettings | None = None  # of the thread that copied or pickled this callback

    def __init__(
        self,
        experiment: str | None = None,
        *,
        run_name: str | None = None,
        tags: Mapping[str, object] | None = None,
    ) -> None:
        self.experiment = experiment
        self.run_name = run_name
        self.tags = tags

    @property
    def run_id_(self) -> str | None:
        return self._run_id

    def __getstate__(self) -> State:
        # A search copies the callback first in the user's thread, and later in others, which
        # pass on what the first copy has noted.
        origin = self._current_settings()
        self._origin = origin
        return {**super().__getstate__(), "_origin": origin}

    def _current_settings(self) -> _MLflowSettings | None:
        """Return this thread's settings or, in a worker without an active run, its sender's."""
        mlflow = sys.modules.get("mlflow")
        active_run = None if mlflow is None else mlflow.active_run()
        here: list[int | str] = [os.getpid(), threading.current_thread().name]
        origin = self._origin
        if origin is not None and active_run is None:
            # Settings from any other process are those of a stored pickle, and out of date.
            is_from_sender = origin["at"][0] in (os.getpid(), os.getppid())
            if is_from_sender and origin["at"] != here:
                return origin
        if mlflow is None:
            return None

        uri = mlflow.get_tracking_uri()
        # A password must not reach a pickle. Workers inherit the address in their environment.
        may_hold_password = re.search("[@?]", uri) is not None
        settings = _MLflowSettings(
            at=here,
            uri=None if may_hold_password else uri,
            parent=None,
            id=os.getenv("MLFLOW_EXPERIMENT_ID"),
            name=os.getenv("MLFLOW_EXPERIMENT_NAME"),
        )
        if active_run is not None:
            settings["parent"] = active_run.info.run_id
            settings["id"] = active_run.info.experiment_id
        return settings

    def _open(self, ctx: Context, mlflow: ModuleType) -> None:
        settings = self._current_settings()
        assert settings is not None, "mlflow has been imported"
        client = mlflow.MlflowClient(settings["uri"])
        params = {
            _mlflow_key(name): str(_loggable(value))[:_MLFLOW_LONGEST_VALUE]
            for name, value in ctx.params.items()
        }
        if self._run_id and ctx.epoch > 0:
            was_reopened = self._reopen_run(client, params)
            if was_reopened:
                return

        tags = {}
        if self.tags:
            tags = {key: str(value) for key, value in self.tags.items()}
        if settings["parent"]:
            tags["mlflow.parentRunId"] = settings["parent"]
        run_name = self.run_name
        if not run_name:  # MLflow would draw one from `random`, which a search's fits seed alike
            run_name = f"{_loggable(ctx.estimator_type)}-{_random_suffix()}"
        run = client.create_run(self._experiment_id(client, settings), tags=tags, run_name=run_name)
        self._client = client
        self._run_id = run.info.run_id
        entities = [mlflow.entities.Param(name, value) for name, value in params.items()]
        client.log_batch(self._run_id, params=entities)

    def _reopen_run(self, client: Any, params: dict[str, str]) -> bool:
        """Go on with the earlier fit's run, and tell whether the store still has it."""
        try:
            run = client.get_run(self._run_id)
        except Exception as error:
            if getattr(error, "error_code", None) != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False  # the net has come from another store
        if run.info.lifecycle_stage != "active":  # it was deleted
            return False
        client.update_run(self._run_id, "RUNNING")
        self._client = client
        # A run's parameters cannot change, so new values become tags.
        for name, value in params.items():
            tag = _mlflow_key(f"continued.{name}")
            last_logged = run.data.tags.get(tag, run.data.params.get(name))
            if value != last_logged:
                client.set_tag(self._run_id, tag, value)
        return True

    def _experiment_id(self, client: Any, settings: _MLflowSettings) -> str:
        if self.experiment:
            name = self.experiment
        elif settings["id"]:
            return settings["id"]
        elif settings["name"] is not None:
            name = settings["name"]
        else:
            return _MLFLOW_DEFAULT_EXPERIMENT
        try:
            return str(client.create_experiment(name))
        except Exception:  # it exists, perhaps since a parallel fit created it a moment ago
            existing = client.get_experiment_by_name(name)
            if existing is None:
                raise
            return str(existing.experiment_id)

    def _log(self, values: dict[str, float], epoch: int) -> None:
        entities = sys.modules["mlflow"].entities
        milliseconds = int(1000 * time.time())
        points = [
            entities.Metric(_mlflow_key(name), float(value), milliseconds, epoch)
            for name, value in values.items()
            if name != "epoch"
        ]
        self._client.log_batch(self._run_id, metrics=points)

    def _close(self, ctx: Context) -> None:
        error = sys.exception()
        if not ctx.interrupted:
            status = "FINISHED"
        elif isinstance(error, KeyboardInterrupt) or type(error).__name__ == "TrialPruned":
            status = "KILLED"
        else:
            status = "FAILED"
        self._client.set_terminated(self._run_id, status)


def _mlflow_key(name: str) -> str:
    """Make a name that MLflow takes. A class's label may put anything into it."""
    # Other characters go by their code, as do leading dots, which MLflow reads as a path.
    key = re.sub(r"^\.(?=\.|$)|[^\w.\- ]", lambda found: f".{ord(found[0]):X}", name)
    if len(key) <= _MLFLOW_LONGEST_KEY:
        return key
    suffix = "-" + hashlib.sha256(key.encode()).hexdigest()[:_SUFFIX_LENGTH]
    return key[: _MLFLOW_LONGEST_KEY - len(suffix)] + suffix
