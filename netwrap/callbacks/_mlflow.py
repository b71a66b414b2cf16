"""Tracking with MLflow."""

import hashlib
import os
import re
import sys
import threading
import time
import uuid
from collections.abc import Mapping
from typing import Any

from netwrap._training.context import Context
from netwrap.callbacks._loggers import Logger, described

_LONGEST_VALUE = 500  # that all of MLflow's stores take
_LONGEST_KEY = 250
_DIGEST_LENGTH = 8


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
    _origin: dict[str, Any] | None = None

    def __init__(
        self,
        experiment: str | None = None,
        *,
        run_name: str | None = None,
        tags: Mapping[str, Any] | None = None,
    ) -> None:
        self.experiment = experiment
        self.run_name = run_name
        self.tags = tags

    @property
    def run_id_(self) -> str | None:
        return self._run_id

    def __getstate__(self) -> dict[str, Any]:
        # A search copies the callback first in the user's thread, and later in others.
        self._origin = origin = self._where()
        return {**super().__getstate__(), "_origin": origin}

    def _where(self) -> dict[str, Any] | None:
        """Return MLflow's settings and active run, which a worker must take from its sender."""
        mlflow, origin = sys.modules.get("mlflow"), self._origin
        active = mlflow and mlflow.active_run()
        here = [os.getpid(), threading.current_thread().name]
        is_sent = origin and origin["at"] != here and origin["at"][0] in (here[0], os.getppid())
        if is_sent and not active:
            return origin
        if mlflow is None:
            return None
        uri = mlflow.get_tracking_uri()
        return {
            "at": here,
            # A password must not reach a pickle. Workers inherit the address in their environment.
            "uri": None if re.search("[@?]", uri) else uri,
            "parent": active and active.info.run_id,
            "id": active.info.experiment_id if active else os.getenv("MLFLOW_EXPERIMENT_ID"),
            "name": os.getenv("MLFLOW_EXPERIMENT_NAME"),
        }

    def _open(self, ctx: Context, mlflow: Any) -> None:
        where = self._where() or {}
        client = mlflow.MlflowClient(where["uri"])
        params = {_key(k): str(described(v))[:_LONGEST_VALUE] for k, v in ctx.params.items()}
        earlier = self._earlier_run(client) if self._run_id and ctx.epoch else None
        if earlier is not None:
            client.update_run(self._run_id, "RUNNING")
            self._client = client
            for name, value in params.items():  # a run's parameters cannot change
                tag = _key(f"continued.{name}")
                if value != earlier.tags.get(tag, earlier.params.get(name)):
                    client.set_tag(self._run_id, tag, value)
            return
        tags = {key: str(value) for key, value in (self.tags or {}).items()}
        tags |= {"mlflow.parentRunId": where["parent"]} if where["parent"] else {}
        # MLflow would draw the name from `random`, which all fits of a search seed alike.
        name = self.run_name or f"{described(ctx.estimator_type)}-{uuid.uuid4().hex[:8]}"
        run = client.create_run(self._experiment_id(client, where), tags=tags, run_name=name)
        self._client, self._run_id = client, run.info.run_id
        client.log_batch(self._run_id, params=[mlflow.entities.Param(*x) for x in params.items()])

    def _earlier_run(self, client: Any) -> Any:
        try:
            run = client.get_run(self._run_id)
        except Exception as error:
            if getattr(error, "error_code", None) != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None  # the net has come from another store
        return run.data if run.info.lifecycle_stage == "active" else None

    def _experiment_id(self, client: Any, where: dict[str, Any]) -> str:
        name = self.experiment or (None if where["id"] else where["name"])
        if name is None:
            return where["id"] or "0"
        try:
            return client.create_experiment(name)
        except Exception:  # it is there, perhaps from a parallel fit just now
            if found := client.get_experiment_by_name(name):
                return found.experiment_id
            raise

    def _log(self, values: dict[str, float], epoch: int) -> None:
        metric, now = sys.modules["mlflow"].entities.Metric, int(1000 * time.time())
        points = [metric(_key(k), float(v), now, epoch) for k, v in values.items() if k != "epoch"]
        self._client.log_batch(self._run_id, metrics=points)

    def _close(self, ctx: Context) -> None:
        error = sys.exception() if ctx.interrupted else None
        is_wanted = isinstance(error, KeyboardInterrupt) or type(error).__name__ == "TrialPruned"
        status = "KILLED" if is_wanted else "FAILED" if ctx.interrupted else "FINISHED"
        self._client.set_terminated(self._run_id, status)


def _key(name: str) -> str:
    """Make a name that MLflow takes. A class's label may put anything into it."""
    # MLflow reads leading dots as a path.
    key = re.sub(r"^\.(?=\.|$)|[^\w.\- ]", lambda found: f".{ord(found[0]):X}", name)
    if len(key) <= _LONGEST_KEY:
        return key
    digest = hashlib.sha256(key.encode()).hexdigest()[:_DIGEST_LENGTH]  # keeps long names apart
    return f"{key[: _LONGEST_KEY - _DIGEST_LENGTH - 1]}-{digest}"
